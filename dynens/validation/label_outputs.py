"""Conversion of a learner's predicted labels, with or without a confidence, to probabilities."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from dynens.utils.text import format_names, normalize_spelling
from dynens.validation.answers import build_class_matcher
from dynens.validation.score_outputs import is_missing_text, mask_missing_values

ANSWER_PREFIX = "answer_"
CONFIDENCE_PREFIX = "confidence_"

# The codes that `encode_labels` returns in place of a class index.
MISSING_LABEL = -1
INVALID_LABEL = -2

# A label with zero confidence must still be the most probable class.
MIN_CONFIDENCE = 0.01
CONFIDENCE_TOLERANCE = 1e-6

MAX_INSPECTED_SAMPLES = 10_000
MAX_INSPECTED_VALUES = 100
MAX_REPORTED_LEARNERS = 10


def encode_labels(labels: pd.Series, classes: np.ndarray) -> np.ndarray:
    """Return (n,) the index of each label in `classes`, or `MISSING_LABEL`, or `INVALID_LABEL`.

    >>> encode_labels(pd.Series(["(Cat)", None, "1.0", "no idea", ""]), np.array(["1", "cat"]))
    array([ 1, -1,  0, -2, -1])
    """
    matcher = build_class_matcher(*classes.tolist())

    def encode_label(label: Any) -> int:
        class_index = matcher.find_index(label)
        if class_index is not None:
            return class_index
        return INVALID_LABEL if normalize_spelling(label) else MISSING_LABEL

    codes, uniques = labels.array.factorize()
    unique_labels = np.asarray(uniques, dtype=object).tolist()
    # The code of a missing value is -1, which selects the last entry.
    return np.array([*map(encode_label, unique_labels), MISSING_LABEL])[codes]


def _is_label_column(column: pd.Series, classes: np.ndarray) -> bool:
    """Return whether `column` has strings or categories, or is named answer_*.

    It has scores instead if most of its distinct values are non-integer numbers that are not in `classes`.
    So do strings such as "0.0" and "1.0" under another name, unless `classes` are written exactly like that.
    """
    unique_values = pd.Series(column.dropna().iloc[:MAX_INSPECTED_SAMPLES].unique(), dtype=object)
    is_answer = str(column.name).startswith(ANSWER_PREFIX)
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    has_strings = any(isinstance(value, str) for value in unique_values[:MAX_INSPECTED_VALUES])
    if not (is_categorical or has_strings or is_answer):
        return False
    is_class = encode_labels(unique_values, classes) >= 0
    is_present = is_class | ~unique_values.map(is_missing_text).astype(bool)
    present_values = unique_values[is_present]
    numbers = pd.to_numeric(present_values, errors="coerce").astype(float)
    if has_strings and not is_answer and numbers.between(0, 1).all():
        return set(present_values) <= set(map(str, classes.tolist()))
    is_score = (numbers % 1 > 0) & ~is_class[is_present]
    return bool(is_score.sum() <= len(numbers) / 2)


def group_label_columns(frame: pd.DataFrame, classes: np.ndarray) -> dict[str, list[Any]]:
    """Return, by learner name, its label column followed by its confidence column, if it has one."""
    columns_by_learner: dict[str, list[Any]] = {}
    for column in frame.columns:
        if not str(column).startswith(CONFIDENCE_PREFIX) and _is_label_column(frame[column], classes):
            learner_name = str(column).removeprefix(ANSWER_PREFIX)
            columns_by_learner.setdefault(learner_name, []).append(column)
    if not columns_by_learner:
        return {}
    for columns in columns_by_learner.values():
        if len(columns) > 1:
            raise ValueError(f"The columns {format_names(columns)} are labels of the same learner. Drop one.")
    for column in frame.columns:
        if not str(column).startswith(CONFIDENCE_PREFIX):
            continue
        learner_name = str(column).removeprefix(CONFIDENCE_PREFIX)
        if learner_name not in columns_by_learner:
            label_column = ANSWER_PREFIX + learner_name
            raise ValueError(f"{column!r} has no matching label column. Add {label_column!r}, or drop it.")
        columns_by_learner[learner_name].append(column)
    return columns_by_learner


def _parse_confidences(column: pd.Series) -> np.ndarray:
    """Return (n,) floats in [0, 1], with NaN for a missing confidence."""
    numbers = column
    if column.dtype.kind != "f":
        column = pd.Series(mask_missing_values(column.to_numpy(dtype=object)), name=column.name)
        numbers = pd.to_numeric(column, errors="coerce")
    confidences = numbers.to_numpy(dtype=float, na_value=np.nan)
    is_in_range = (confidences >= 0) & (confidences <= 1 + CONFIDENCE_TOLERANCE)
    invalid_indices = np.flatnonzero(~column.array.isna() & ~is_in_range)
    if len(invalid_indices):
        example = format_names(column.iloc[invalid_indices[:1]].tolist())
        raise ValueError(
            f"A confidence must be a number from 0 to 1, but {column.name!r} has {example}. "
            "Divide percentages by 100, exponentiate log probabilities, or leave the value missing."
        )
    return confidences.clip(max=1)


def compute_default_confidence(columns: pd.DataFrame) -> float:
    """Compute the value to impute for a missing confidence: the median, or 1 if there is none.

    Args:
        columns: one learner's label column and optional confidence column.
    """
    if columns.shape[1] == 1:
        return 1.0
    confidences = _parse_confidences(columns.iloc[:, 1])
    return float(np.nanmedian(confidences)) if np.isfinite(confidences).any() else 1.0


def convert_labels_to_probabilities(
    columns: list[pd.Series], classes: np.ndarray, default_confidence: float, invalid_label_limit: int | None
) -> np.ndarray:
    """Return (n, C) float32 probabilities, which are NaN where the label is missing or invalid.

    Args:
        columns: one learner's label column and optional confidence column.
        default_confidence: imputed for a missing confidence.
        invalid_label_limit: raise if at least this many labels are invalid and none is valid.
            None never raises.

    >>> convert_labels_to_probabilities([pd.Series(["y", "?"])], np.array(["n", "y"]), 1.0, 1)
    array([[ 0.,  1.],
           [nan, nan]], dtype=float32)
    """
    labels = columns[0]
    n_samples = len(labels)
    n_classes = len(classes)
    class_indices = encode_labels(labels, classes)
    is_valid = class_indices >= 0
    is_invalid = class_indices == INVALID_LABEL
    if invalid_label_limit is not None and is_invalid.sum() >= invalid_label_limit and not is_valid.any():
        invalid_labels = labels[is_invalid].unique().tolist()
        raise ValueError(
            f"No label in {labels.name!r} is a valid class: it has {format_names(invalid_labels)}, "
            f"and the classes are {format_names(classes.tolist())}. Map its labels to the classes, "
            "or drop it."
        )
    if len(columns) > 1:
        confidences = np.nan_to_num(_parse_confidences(columns[1]), nan=default_confidence)
    else:
        confidences = np.full(n_samples, default_confidence)
    confidences = np.where(is_valid, MIN_CONFIDENCE + (1 - MIN_CONFIDENCE) * confidences, np.nan)

    # Label smoothing: the remaining probability is distributed uniformly over all classes.
    uniform_probability = ((1 - confidences) / n_classes).astype(np.float32)
    probabilities = np.repeat(uniform_probability[:, None], n_classes, axis=1)
    probabilities[np.arange(n_samples), class_indices.clip(0)] += confidences
    return probabilities


def format_invalid_label_notes(invalid_counts: Counter[str]) -> list[str]:
    """Return a list with one note on the invalid labels of each learner, or no note if there are none."""
    nonzero_counts = [(name, count) for name, count in invalid_counts.most_common() if count]
    if not nonzero_counts:
        return []
    summary = ", ".join(f"{count:,} of {name!r}" for name, count in nonzero_counts[:MAX_REPORTED_LEARNERS])
    n_omitted = len(nonzero_counts) - MAX_REPORTED_LEARNERS
    if n_omitted > 0:
        summary += f", and more of {n_omitted} other learners"
    return [f"Labels that are not a valid class are treated as missing: {summary}."]
