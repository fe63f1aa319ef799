"""Validation of the arguments of `fit` and `predict`."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit
from sklearn.utils import check_random_state

from dynens.data.checks import iter_leakage_notes
from dynens.data.frame_inference import parse_training_frame
from dynens.data.frame_parser import parse_frame, replace_columns
from dynens.data.input_notes import InputSummary
from dynens.data.learner_formats import add_learner_formats
from dynens.data.learner_input import build_learner_input
from dynens.data.schema import Schema
from dynens.data.stored_categories import select_categories
from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.model import CPU, FittedEnsemble
from dynens.pool.encoded import Encoded
from dynens.pool.validation import resolve_learners
from dynens.preprocessing.column_cache import ColumnCache
from dynens.preprocessing.distinct_rows import compute_row_ids, select_distinct_rows
from dynens.preprocessing.encoding import select_columns
from dynens.splits import check_cv, is_prefit
from dynens.utils.checks import as_list
from dynens.utils.devices import check_problem_size
from dynens.utils.input_warnings import warn_about_input
from dynens.validation.alignment import check_index_alignment
from dynens.validation.column_types import (
    as_frame,
    as_frame_or_empty,
    as_table,
    find_unused_columns,
    is_id_name,
    is_index_name,
)
from dynens.validation.dataset import Dataset
from dynens.validation.frames import (
    ARROW_FRAME_TYPES,
    collect_frame,
    convert_records,
    is_records,
)
from dynens.validation.labels import find_extra_classes
from dynens.validation.precomputed import PrecomputedPool, as_outputs, check_required_inputs

MAX_SEED = 2**31 - 1
MAX_LISTED_COLUMNS = 10


def build_dataset(
    config: EnsembleConfig,
    X: Any,
    y: Any,
    outputs: Any,
    sample_weight: Any = None,
    groups: Any = None,
    time: Any = None,
    file_schema: Schema | None = None,
) -> Dataset:
    """Validate and parse the training input, and draw the seed that every later step derives from.

    Args:
        file_schema: the schema by which `X` was parsed, if it was read from a file.
    """
    check_cv(config.cv)
    check_required_inputs(X, outputs, config.is_precomputed, requires_features=not config.is_precomputed)
    random_state = np.random.RandomState() if config.random_state is None else config.random_state
    seed = int(check_random_state(random_state).randint(MAX_SEED))

    source = collect_frame(X)
    table = None if source is None else _convert_training_table(config, source)
    _check_column_count(config, table)
    frame = None
    if file_schema is None and isinstance(table, pd.DataFrame):
        frame = parse_training_frame(table, as_outputs(outputs), config.has_raw_input_learners)
    dataset = Dataset.from_arrays(
        source,
        y,
        config.task,
        outputs,
        sample_weight,
        groups,
        time,
        seed,
        parsed_table=table if frame is None else frame.X,
        column_types=None if frame is None else frame.column_types,
    )
    dataset.schema = _build_stored_schema(config, dataset, file_schema if frame is None else frame.schema)
    if config.has_raw_input_learners and isinstance(table, pd.DataFrame):
        dataset.schema = add_learner_formats(dataset.schema, source, table, dataset.X, is_prefit(config.cv))
        is_arrow_frame = dataset.schema.frame_type in ARROW_FRAME_TYPES
        if source is not dataset.X:
            dataset.learner_input = source if is_arrow_frame else as_table(source)
    if frame is not None:
        leakage_notes = iter_leakage_notes(frame.X, pd.Series(dataset.y), config.task, remedy="drop it")
        for note in (*frame.notes, *leakage_notes):
            warn_about_input(note)

    if isinstance(config.cv, TimeSeriesSplit):  # the inner splits must then keep the order too
        dataset.folds = dataset.folds.as_time_series()
    return dataset.extend_classes(_find_unobserved_classes(config, dataset))


def _convert_training_table(config: EnsembleConfig, X: Any) -> Any:
    """Return the result of `as_table`, with records as a DataFrame."""
    if is_records(X):
        names = list(dict.fromkeys(name for record in X for name in record))
        # Records with different keys are not a table, but a learner with a `DictVectorizer` accepts them.
        if not config.has_raw_input_learners or all(len(record) == len(names) for record in X):
            return convert_records(X, names)
    return as_table(X)


def _check_column_count(config: EnsembleConfig, X: Any) -> None:
    """Check the limit on encoded features against the numeric columns, before any column is read."""
    if config.features is not None:
        return
    if isinstance(X, pd.DataFrame):
        feature_count = sum(
            dtype.kind in "fb" or (dtype.kind in "iu" and not (is_id_name(name) or is_index_name(name)))
            for name, dtype in X.dtypes.items()
        )
    elif isinstance(X, np.ndarray) and X.dtype.kind in "fiub":
        feature_count = int(np.prod(X.shape[1:]))
    else:
        return
    check_problem_size(n_samples=0, n_features=feature_count, n_classes=0, n_learners=0, device=CPU)


def _build_stored_schema(config: EnsembleConfig, dataset: Dataset, schema: Schema | None) -> Schema | None:
    """Return `schema`, or else that of the array in `dataset`, with only the categories that are needed."""
    schema = schema or Schema.from_arrays(dataset.X, dataset.outputs)
    if schema is None or not schema.features:
        return schema
    distinct_rows = select_distinct_rows(compute_row_ids(dataset.folds.duplicate_ids, dataset.y))
    frame = as_frame(dataset.X)
    names = frame.columns.tolist()
    selected_names = set() if config.features is None else set(select_columns(config.feature_columns, names))
    encodes_all_columns = config.features is None or _has_encoded_learners(config)
    return select_categories(
        schema,
        frame,
        dataset.column_types,
        distinct_rows,
        config.has_raw_input_learners,
        selected_names,
        set(names) if encodes_all_columns else selected_names,
    )


def _has_encoded_learners(config: EnsembleConfig) -> bool:
    learners = {} if config.is_precomputed else resolve_learners(config.learners, config.task)
    return any(isinstance(learner, Encoded) for learner in learners.values())


def _find_unobserved_classes(config: EnsembleConfig, dataset: Dataset) -> list[Any]:
    """Return classes that a prefit or precomputed pool predicts, and that `y` may lack."""
    classes = dataset.classes
    if classes is None:
        return []
    if not config.is_precomputed:
        is_fitted = is_prefit(config.cv)
        return (
            find_extra_classes(resolve_learners(config.learners, config.task), classes) if is_fitted else []
        )
    has_class_axis = dataset.outputs.ndim == 3
    labels_are_indices = classes.dtype.kind in "iu" and classes[0] == 0
    if has_class_axis and labels_are_indices and classes[-1] < dataset.outputs.shape[2]:
        return list(range(dataset.outputs.shape[2]))
    return []


def find_dropped_columns(config: EnsembleConfig, dataset: Dataset) -> dict[Any, str]:
    """Return the non-constant columns that neither a learner nor the method reads, with the reasons."""
    if config.has_raw_input_learners:
        return {}
    table = as_frame_or_empty(dataset.X)
    if not table.size:
        return {}
    selected_columns = as_list(config.features)
    return {
        name: reason
        for name, reason in find_unused_columns(table, dataset.column_types).items()
        if reason != "constant" and name not in selected_columns
    }


def validate_prediction_input(
    ensemble: FittedEnsemble, X: Any, outputs: Any, estimator_name: str
) -> tuple[ColumnCache, Any]:
    """Return `X` parsed as in training, and `outputs` in the order of the pool."""
    has_features = ensemble.sample_shape != (0,)
    check_required_inputs(
        X, outputs, isinstance(ensemble.pool, PrecomputedPool), requires_features=has_features
    )
    check_index_alignment(outputs, X)
    if isinstance(ensemble.pool, PrecomputedPool):
        outputs = ensemble.pool.validate_outputs(outputs, getattr(ensemble.target, "labels", None))
    source = collect_frame(X)
    if not has_features:
        X = as_table(None, len(outputs))
    elif ensemble.columns and is_records(source):
        X = convert_records(source, ensemble.columns)
    else:
        X = _align_columns(ensemble, as_table(source), estimator_name)
    if outputs is not None and len(outputs) != X.shape[0]:
        raise ValueError(f"outputs has {len(outputs)} rows, but X has {X.shape[0]}. Give one for each row.")
    if X.shape[0] == 0:
        raise ValueError("X has no rows, so there is nothing to predict.")
    if ensemble.schema is None or not isinstance(X, pd.DataFrame):
        return ColumnCache(X), outputs
    table = apply_schema(X, ensemble.schema, source)
    _report_input(table, ensemble.schema)
    return table, outputs


def apply_schema(X: pd.DataFrame, schema: Schema, source: Any = None) -> ColumnCache:
    """Parse `X`, which has the training columns in order, for the encoders and for the user's learners.

    Args:
        source: the table from which `X` was converted, if any.
    """
    table = ColumnCache(X)
    parsed_frame = replace_columns(X, parse_frame(table, schema))
    # If no column changed, the encoders reuse what parsing has cached.
    parsed_table = table if parsed_frame is X else ColumnCache(parsed_frame)
    if any(column.learner_format for column in schema.features.values()):
        parsed_table.learner_input = build_learner_input(source, table, parsed_frame, schema)
    return parsed_table


def _report_input(table: ColumnCache, schema: Schema) -> None:
    summary = InputSummary(schema)
    # In a single row, an empty column is an ordinary missing value.
    if table.shape[0] > 1:
        summary.find_empty_columns(table)
    summary.find_unseen_labels(table)
    for note in summary.iter_notes():
        warn_about_input(f"In X, {note}")


def _align_columns(ensemble: FittedEnsemble, X: Any, estimator_name: str) -> Any:
    if isinstance(X, pd.DataFrame) and ensemble.columns is not None:
        if X.columns.tolist() == ensemble.columns:
            return X
        missing_columns = [name for name in ensemble.columns if name not in X.columns]
        if missing_columns:
            raise ValueError(
                f"X lacks the columns {missing_columns[:MAX_LISTED_COLUMNS]}, which the model was fitted on. "
                "Add them."
            )
        return X[ensemble.columns]
    if X.shape[1:] != ensemble.sample_shape:
        raise ValueError(
            f"X has {int(np.prod(X.shape[1:]))} features, but {estimator_name} is expecting "
            f"{ensemble.n_features} features as input."
        )
    if isinstance(X, pd.DataFrame):
        return X.to_numpy()
    if ensemble.columns is not None and isinstance(X, np.ndarray):
        return pd.DataFrame(X, columns=ensemble.columns).infer_objects()
    return X
