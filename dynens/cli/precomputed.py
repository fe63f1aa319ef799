"""Chunked readers for the precomputed outputs that `dynens predict --outputs` names."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import pandas as pd
import pyarrow as pa

from dynens.data.array_files import read_outputs
from dynens.data.chunks import make_layout_hints
from dynens.data.formats import read_raw_table
from dynens.data.join_table import JoinTable
from dynens.data.names import UNNAMED_INDEX, normalize_name
from dynens.data.options import make_layout
from dynens.data.output_files import OutputFile, read_output_files, split_by_model
from dynens.data.output_join import JoinedOutputs, join_outputs
from dynens.data.output_names import is_metadata_name, is_row_number_name
from dynens.data.output_parsing import OutputSpec
from dynens.data.raw_rows import CellOptions, RawRows
from dynens.data.schema import Layout, Schema
from dynens.ensemble.model import FittedEnsemble
from dynens.validation.column_types import is_id_name
from dynens.validation.precomputed import PrecomputedPool

# An Arrow table needs a column to have rows.
_PLACEHOLDER_NAME = "(row)"


@dataclass
class ArrayOutputReader:
    """A reader of one array file, whose rows match those of the input by position."""

    path: Path
    learner_names: list[str]
    outputs: Any
    n_samples_requested: int = 0

    @classmethod
    def from_path(cls, path: Path, ensemble: FittedEnsemble) -> Self:
        learner_names = ensemble.pool.names
        return cls(path, learner_names, read_outputs(path, learner_names)[0])

    def iter_ids(self, chunk_size: int) -> Iterator[pd.DataFrame]:
        """Yield the row indices as frames without columns, for use when there is no input file."""
        n_samples = len(self.outputs)
        for start in range(0, n_samples, chunk_size):
            yield pd.DataFrame(index=range(start, min(start + chunk_size, n_samples)))

    def read_chunk(self, ids: pd.DataFrame) -> Any:
        """Return the outputs for the next `len(ids)` rows, or None if fewer remain."""
        start = self.n_samples_requested
        stop = start + len(ids)
        self.n_samples_requested = stop
        is_memory_mapped = bool(getattr(self.outputs, "filename", None))
        if is_memory_mapped:
            # Mapping the file again releases the pages of the previous chunks.
            self.outputs = read_outputs(self.path, self.learner_names)[0]
        return self.outputs[start:stop] if stop <= len(self.outputs) else None

    def check_row_count(self) -> None:
        """Raise ValueError unless the array has exactly as many rows as were requested."""
        if self.n_samples_requested != len(self.outputs):
            raise ValueError(
                f"{self.path.name!r} has {len(self.outputs)} rows, but the table has "
                f"{self.n_samples_requested}. Provide outputs for every row, in the same order."
            )

    def get_notes(self) -> list[str]:
        return []


@dataclass
class TableOutputReader:
    """A reader of files of predictions, which are joined to the input as they are in training.

    Attributes:
        ids: the IDs in the files if there is no input file, and otherwise a frame without columns.
    """

    joined: JoinedOutputs
    ids: pd.DataFrame
    n_samples_requested: int = 0

    @classmethod
    def from_args(cls, args: Namespace, ensemble: FittedEnsemble, schema: Schema) -> Self:
        spec = OutputSpec(
            schema.target or "",
            getattr(ensemble.target, "labels", None),
            args.prediction_columns or schema.prediction_columns,
            schema.target_copies,
            cast(PrecomputedPool, ensemble.pool),
        )
        user_layout = make_layout(**args.reader_options)
        options = CellOptions(user_layout.decimal, args.reader_options["dayfirst"], schema.missing)
        known_names = [*schema.features, *schema.ids, *schema.outputs]
        code_page = user_layout.code_page or schema.layout.code_page
        files = read_output_files(args.outputs, known_names, spec.classes, code_page, options)
        if args.input_path:
            rows = _read_shared_columns(args.input_path, files, schema, user_layout, options)
            ids = pd.DataFrame()
        else:
            ids = _collect_ids(files, schema)
            raw_table = pa.Table.from_pandas(ids.assign(**{_PLACEHOLDER_NAME: 0}), preserve_index=False)
            rows = RawRows(Path("the outputs"), Layout(header=True), raw_table, options)

        # The input may spell the training file's column names in another letter case.
        source_names = rows.match_columns([*schema.features, *schema.ids, *schema.join_keys])
        table = JoinTable(
            rows,
            id_names=[source_names[name] for name in schema.ids if name in source_names],
            feature_names=[source_names.get(name, name) for name in schema.features],
            join_keys=[source_names.get(name, name) for name in schema.join_keys],
        )
        return cls(join_outputs(table, files, spec), ids)

    def iter_ids(self, chunk_size: int) -> Iterator[pd.DataFrame]:
        """Yield the union of the files' IDs, for use when there is no input file."""
        for start in range(0, len(self.ids), chunk_size):
            yield self.ids.iloc[start : start + chunk_size]

    def read_chunk(self, ids: pd.DataFrame) -> Any:
        """Return the outputs for the next `len(ids)` rows of the input."""
        start = self.n_samples_requested
        self.n_samples_requested += len(ids)
        return self.joined.outputs.iloc[start : self.n_samples_requested]

    def check_row_count(self) -> None:
        """Raise ValueError unless the input had as many rows for prediction as for the join."""
        if self.n_samples_requested != len(self.joined.outputs):
            raise ValueError("The input file changed while it was being read. Run the command again.")

    def get_notes(self) -> list[str]:
        """Return the messages about unmatched rows."""
        return self.joined.notes


def _read_shared_columns(
    path: Path, files: list[OutputFile], schema: Schema, user_layout: Layout, options: CellOptions
) -> RawRows:
    """Read those columns of the input that can identify or confirm the rows of `files`."""
    names = [schema.target or "", *schema.ids, *(name for file in files for name in file.rows.names)]
    normalized_names = set(map(normalize_name, names))
    block = read_raw_table(
        path,
        user_layout,
        make_layout_hints(schema),
        lambda name: normalize_name(name) in normalized_names or is_row_number_name(name),
    )
    if block.layout.separator == schema.layout.separator:
        # As for the features, the training file resolves an ambiguous date or decimal mark.
        training_orders = {column.dayfirst for column in schema.features.values()} - {None}
        if options.dayfirst is None and len(training_orders) == 1:
            options = replace(options, dayfirst=training_orders.pop())
        options = replace(options, decimal=options.decimal or schema.layout.decimal)
    rows = RawRows.from_block(path, block, options)
    rows.restore_parquet_index()
    return rows


def _collect_ids(files: list[OutputFile], schema: Schema) -> pd.DataFrame:
    """Return the union of the files' IDs, or as many rows as the first learner has if there are none."""
    files = [learner_file for file in files for learner_file in split_by_model(file, ())]
    first_rows = files[0].rows
    id_names = [name for name in first_rows.names if is_id_name(name) and not is_metadata_name(name)]
    for names in (schema.join_keys, [*schema.ids, *id_names]):
        names = [name for name in names if all(file.rows.match_columns([name]) for file in files)]
        names = list({normalize_name(name): name for name in names if name != UNNAMED_INDEX}.values())
        if not names:
            continue
        frames = []
        for file in files:
            source_names = file.rows.match_columns(names)
            frame = pd.DataFrame({name: file.rows.get_strings(source_names[name]) for name in names})
            frames.append(
                frame.set_axis(file.rows.build_keys(list(source_names.values()), is_normalized=True))
            )
        # The first file's rows are all kept, in case its IDs differ only in letter case.
        ids = pd.concat(frames)
        is_new = ~ids.index.duplicated()
        is_new[: len(first_rows)] = True
        return ids[is_new].reset_index(drop=True)
    return pd.DataFrame(index=range(len(first_rows)))


type OutputReader = ArrayOutputReader | TableOutputReader
