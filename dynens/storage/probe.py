"""Synthetic probe samples, on which a loaded learner must reproduce the outputs recorded when it was saved.

A learner that was saved with another scikit-learn version may load and then fail or predict differently.
Saved models hold the outputs but not the samples, so the samples for a given schema must never change.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from dynens.data.schema import Column
from dynens.ensemble.inputs import apply_schema
from dynens.ensemble.model import FittedEnsemble
from dynens.pool.fitted_learner import FittedLearner
from dynens.utils.input_warnings import InputWarning

N_PROBE_SAMPLES = 4
PROBE_TEXT = "a b"
PROBE_START_DATE = pd.Timestamp("2020-01-01")
# The difference between consecutive values: days for dates, and seconds for durations.
TIME_STEP = 100
# Arbitrary constants that keep numeric values non-integer and different in each column.
SAMPLE_STEP = 0.7321
COLUMN_STEP = 0.0123
# Another processor or library version may round differently.
RELATIVE_TOLERANCE = 1e-3
MIN_ABSOLUTE_TOLERANCE = 1e-6


def make_probe_table(model: FittedEnsemble) -> Any:
    """Return the probe samples as prediction passes them to the learners."""
    X = make_probe_samples(model)
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        return apply_schema(X, model.schema) if model.schema and isinstance(X, pd.DataFrame) else X


def make_probe_samples(model: FittedEnsemble) -> Any:
    # There is no schema for a sparse matrix, a list of texts, or an array with more than two axes.
    if model.schema is None:
        if not model.sample_shape:
            return np.full(N_PROBE_SAMPLES, PROBE_TEXT, dtype=object)
        n_elements = N_PROBE_SAMPLES * np.prod(model.sample_shape)
        return np.arange(n_elements).reshape(N_PROBE_SAMPLES, *model.sample_shape) % 3.0
    frame = pd.DataFrame(
        {
            name: _make_probe_column(column, column_index)
            for column_index, (name, column) in enumerate(model.schema.features.items())
        }
    )
    return frame.to_numpy() if model.columns is None else frame.set_axis(model.columns, axis=1)


def compute_probe_outputs(learner: FittedLearner, X: Any, n_classes: int) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        return learner.predict_raw_outputs(X, n_classes)


def compute_reference_outputs(learner: FittedLearner, X: Any, n_classes: int) -> np.ndarray | None:
    """Return the outputs to record, or None if the learner rejects `X` or is nondeterministic."""
    try:
        outputs = compute_probe_outputs(learner, X, n_classes)
        repeated_outputs = compute_probe_outputs(learner, X, n_classes)
    except ValueError:
        return None
    return outputs if are_outputs_close(outputs, repeated_outputs) else None


def are_outputs_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    absolute_tolerance = RELATIVE_TOLERANCE * np.median(abs(expected)) + MIN_ABSOLUTE_TOLERANCE
    return np.allclose(actual, expected, RELATIVE_TOLERANCE, absolute_tolerance)


def _make_probe_column(column: Column, column_index: int) -> Any:
    steps = (np.arange(N_PROBE_SAMPLES) + column_index) % N_PROBE_SAMPLES
    if column.is_parsed_from_strings and column.learner_format and not column.learner_format.template:
        cells = column.learner_format.cells or [None]
        return [cells[step % len(cells)] for step in steps]
    match column.kind:
        case "text" | "category":
            categories = column.values or [PROBE_TEXT]
            values = [categories[step % len(categories)] for step in steps]
            return values if column.kind == "text" else pd.Categorical(values, categories)
        case "raw":
            # The encoders of an older model may read such a column as numbers or dates.
            is_string = column.learner_format is not None and column.learner_format.value_type == "string"
            return [PROBE_TEXT if is_string else None] * N_PROBE_SAMPLES
        case "date":
            return PROBE_START_DATE + pd.to_timedelta(steps * TIME_STEP, "D")
        case "duration":
            return pd.to_timedelta(steps * TIME_STEP, "s")
        case "integer":
            return steps
        case "boolean":
            return steps % 2 == 1
    return steps * SAMPLE_STEP + COLUMN_STEP * column_index
