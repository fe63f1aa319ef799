"""Chunked prediction for `dynens predict`: from the rows of the input file to the rows of the output."""

import sys
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from dynens.cli.precomputed import ArrayOutputReader, OutputReader, TableOutputReader
from dynens.data.chunks import Chunk, apply_header_names, read_chunks
from dynens.data.input_notes import InputSummary
from dynens.data.schema import Column, Schema
from dynens.ensemble.model import FittedEnsemble
from dynens.estimators import DynamicEnsemble
from dynens.preprocessing.column_cache import ColumnCache
from dynens.utils.input_warnings import InputWarning
from dynens.validation.column_types import is_id_name
from dynens.validation.label_outputs import format_invalid_label_notes
from dynens.validation.precomputed import PrecomputedPool

# Limits on the size of one chunk of the output.
MAX_CHUNK_SAMPLES = 50_000
MAX_CHUNK_ELEMENTS = 2_000_000


def iter_predictions(estimator: DynamicEnsemble, args: Namespace) -> Iterator[pd.DataFrame]:
    """Yield the output one chunk at a time, and then print any notes to standard error."""
    ensemble = estimator.model_
    schema = _build_input_schema(ensemble, args)
    output_reader = _open_output_reader(ensemble, schema, args)
    # A model that was fitted on a DataFrame may have ID columns among its features.
    id_columns = [*args.id_columns, *filter(is_id_name, schema.features)]
    id_columns += [name for name in schema.join_keys if name in schema.features]

    next_row_index = 0
    unknown_label_counts = Counter[str]()
    summary = InputSummary(schema)
    for chunk in _iter_chunks(ensemble, schema, output_reader, args):
        table = ColumnCache(chunk.X)
        summary.find_empty_columns(table)
        summary.find_unseen_labels(table)
        ids = _select_ids(chunk, id_columns)
        outputs = chunk.outputs if output_reader is None else output_reader.read_chunk(ids)
        if output_reader is not None and outputs is None:
            # The outputs are exhausted. The remaining rows are only counted, for the error message.
            continue
        outputs = _restore_column_names(ensemble, outputs)
        X = chunk.X if ensemble.columns is None else chunk.X.set_axis(ensemble.columns, axis=1)
        # These warnings describe one chunk, while `summary` describes the whole file.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            predictions = estimator.predict_frame(X, outputs, args.weights, args.coverage)
        predictions = predictions.set_axis(chunk.X.index)
        if isinstance(ensemble.pool, PrecomputedPool):
            unknown_label_counts.update(ensemble.pool.count_invalid_labels(outputs))

        # The reader skips empty rows. Reindexing restores them, so the output aligns with the input.
        row_indices = range(next_row_index, predictions.index[-1] + 1)
        next_row_index = row_indices.stop
        yield pd.concat([ids, predictions], axis=1).reindex(row_indices)

    notes = []
    if output_reader is not None:
        output_reader.check_row_count()
        notes += output_reader.get_notes()
    notes += format_invalid_label_notes(unknown_label_counts)
    notes += summary.iter_notes()
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def _build_input_schema(ensemble: FittedEnsemble, args: Namespace) -> Schema:
    """Return the columns to read: the model's, plus those of --id, minus those that --outputs replaces."""
    schema = ensemble.schema
    if schema is None:
        raise ValueError(
            "The model was fitted on a sparse matrix, raw text or images, so it cannot read a table. "
            "Predict in Python: dynens.load(MODEL).predict(X)."
        )
    model_columns = (*schema.ids, *schema.features, *schema.outputs)
    extra_ids = [name for name in args.id_columns if name not in model_columns]
    # Without a template, the strings that a learner needs could not be restored from their parsed values.
    features = {
        name: Column("raw")
        for name, column in schema.features.items()
        if column.is_parsed_from_strings and column.learner_format and not column.learner_format.template
    }
    schema = replace(schema, features=schema.features | features)
    return replace(schema, ids=[*schema.ids, *extra_ids], outputs={} if args.outputs else schema.outputs)


def _open_output_reader(ensemble: FittedEnsemble, schema: Schema, args: Namespace) -> OutputReader | None:
    """Return the reader for --outputs, or None if that option is not set."""
    is_precomputed = isinstance(ensemble.pool, PrecomputedPool)
    if args.outputs and not is_precomputed:
        raise ValueError("The model contains its learners, so it does not accept --outputs. Omit the option.")
    if is_precomputed and not args.outputs and not schema.outputs:
        raise ValueError("The model fuses precomputed outputs. Pass those of the new rows: --outputs FILE.")
    if args.learner_paths:
        return TableOutputReader.from_args(args, ensemble, schema)
    if args.outputs:
        return ArrayOutputReader.from_path(args.outputs, ensemble)
    return None


def _iter_chunks(
    ensemble: FittedEnsemble, schema: Schema, output_reader: OutputReader | None, args: Namespace
) -> Iterator[Chunk]:
    """Yield chunks of the input file or, for a model without features, of the precomputed outputs' IDs."""
    n_output_columns = ensemble.pool.n_classes + len(ensemble.pool.names)
    chunk_size = max(1, min(MAX_CHUNK_SAMPLES, MAX_CHUNK_ELEMENTS // n_output_columns))
    if args.input_path:
        if ensemble.columns is None and schema.features:
            schema = apply_header_names(args.input_path, schema, **args.reader_options)
        yield from read_chunks(args.input_path, schema, chunk_size, **args.reader_options)
    elif schema.features or output_reader is None:
        raise ValueError("The model needs a file with the rows to predict: dynens predict MODEL FILE.")
    else:
        for ids in output_reader.iter_ids(chunk_size):
            yield Chunk(ids, ids.iloc[:, :0], None)


def _restore_column_names(ensemble: FittedEnsemble, outputs: Any) -> Any:
    """Map a file's column names, which are strings, to the pool's, which may have any type."""
    if not isinstance(outputs, pd.DataFrame):
        return outputs
    pool_columns = {str(name): name for name in getattr(ensemble.pool, "columns", None) or ()}
    column_names = [pool_columns.get(name, name) for name in outputs]
    return outputs.set_axis(column_names, axis=1).reset_index(drop=True)


def _select_ids(chunk: Chunk, id_columns: list[str]) -> pd.DataFrame:
    """Return the chunk's IDs, followed by those `id_columns` that were read as features or outputs."""
    extra_columns = [name for name in dict.fromkeys(id_columns) if name not in chunk.ids]
    if not extra_columns:
        return chunk.ids
    table = pd.concat([chunk.X, chunk.outputs], axis=1)
    for name in extra_columns:
        if name not in table:
            raise ValueError(f"The file has no column {name!r}. Check the value of --id.")
    return pd.concat([chunk.ids, table[extra_columns]], axis=1)
