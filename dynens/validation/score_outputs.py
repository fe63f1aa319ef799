"""Parsing of a learner's scores: probabilities or logits, in one column or in one column per class."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

# Probabilities that were rounded, or saved in half precision, sum to one within this tolerance.
SUM_TOLERANCE = 0.02
STRICT_SUM_TOLERANCE = 1e-4
# The interval [0, 1], widened for rounding errors.
MIN_VALID_PROBABILITY = -1e-6
MAX_VALID_PROBABILITY = 1 + 1e-3

# Logits have a value below this threshold; log probabilities also have many between it and zero.
NEGATIVE_LOGIT_THRESHOLD = -0.5
MAX_NEAR_ZERO_FRACTION = 0.05
# Fewer logits of a single column may all lie in [0, 1] by chance.
MIN_PROBABILITY_SAMPLES = 20

CORRELATION_Z_SCORE = 3

# In lower case, the strings that denote a missing value among numbers that are held as text.
MISSING_TEXTS = frozenset({"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})


def is_missing_text(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in MISSING_TEXTS


def mask_missing_values(values: np.ndarray) -> np.ndarray:
    """Replace None, `pd.NA` and `MISSING_TEXTS` by NaN in an array of Python objects."""
    is_missing = pd.isna(values)
    if pd.api.types.infer_dtype(values.ravel()) not in ("floating", "integer", "empty"):
        is_missing |= np.vectorize(is_missing_text, otypes=[bool])(values)
    return np.where(is_missing, np.nan, values)


def as_float_array(values: Any) -> np.ndarray:
    """Convert a DataFrame or an array to floats, with NaN for missing values. Raise on infinity."""
    try:
        if isinstance(values, pd.DataFrame):
            values = _convert_frame(values)
        if values.dtype.kind in "OU":
            values = mask_missing_values(values.astype(object, copy=False))
        if values.dtype.kind != "f":
            values = values.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"outputs must be one array of numbers, rows first ({error}). Only a classifier takes labels."
        ) from None
    is_infinite = np.isinf(values)
    if is_infinite.any():
        row_indices = np.unique(is_infinite.nonzero()[0])
        raise ValueError(
            f"outputs contains infinity on {len(row_indices)} rows, first on row {row_indices[0]}. "
            "Correct them, or use NaN for a missing output."
        )
    return values


def _convert_frame(frame: pd.DataFrame) -> np.ndarray:
    """Return the values as floats, or as Python objects if any string is not a number."""
    try:
        return frame.to_numpy(dtype=float, na_value=np.nan)
    except TypeError, ValueError:
        return frame.to_numpy(dtype=object)


def is_logit_array(scores: np.ndarray) -> bool:
    """Return whether one learner's (n,) or (n, C) scores appear to be logits."""
    negative_scores = scores[scores < 0]
    if not (negative_scores < NEGATIVE_LOGIT_THRESHOLD).any():
        return False
    # Negative integers are more likely labels, or sentinels for a missing score.
    if not (negative_scores % 1).any():
        return False
    if scores.ndim > 1 or (scores > 0).any():
        return True
    # The log probabilities of one class are never positive, and are concentrated just below zero.
    return bool((negative_scores > NEGATIVE_LOGIT_THRESHOLD).mean() < MAX_NEAR_ZERO_FRACTION)


def is_probability_array(scores: np.ndarray) -> bool:
    """Return whether one learner's (n,) or (n, C) scores are clearly probabilities rather than logits."""
    if (scores < 0).any() or (scores > 1).any():
        return False
    scores = scores[~np.isnan(scores).any(axis=tuple(range(1, scores.ndim)))]
    if not len(scores):
        return False
    if scores.ndim == 1:
        return len(scores) >= MIN_PROBABILITY_SAMPLES
    return bool(_find_probability_rows(scores).all())


def _find_probability_rows(scores: np.ndarray) -> np.ndarray:
    """Return (n,) bool, true where the (n, C) scores are non-negative and sum to one."""
    is_probability = abs(scores.sum(axis=1) - 1) < STRICT_SUM_TOLERANCE
    is_probability[is_probability] = (scores[is_probability] >= 0).all(axis=1)
    return is_probability


def convert_logits_to_probabilities(logits: np.ndarray) -> np.ndarray:
    """Apply the sigmoid to one learner's (n,) logits, or the softmax to its (n, C) logits.

    A row that already is a probability distribution is kept. A single score cannot be recognized as one.

    >>> convert_logits_to_probabilities(np.array([[2.0, 2.0], [0.1, 0.9]]))
    array([[0.5, 0.5],
           [0.1, 0.9]])
    """
    if logits.ndim == 1:
        return expit(logits)
    logits = logits.astype(float)
    probabilities = softmax(logits, axis=1)
    is_probability = _find_probability_rows(logits)
    probabilities[is_probability] = logits[is_probability]
    return probabilities


def validate_probabilities(scores: np.ndarray, learner_names: list[str], class_index: int) -> np.ndarray:
    """Validate `scores`, and return (n, M, C) float32 probabilities that sum to one.

    Args:
        scores: (n, M, C) probabilities, or (n, M) probabilities of one of two classes.
        class_index: the class that (n, M) scores refer to.
    """
    is_out_of_range = (scores < MIN_VALID_PROBABILITY) | (scores > MAX_VALID_PROBABILITY)
    if is_out_of_range.any():
        first_index = tuple(np.argwhere(is_out_of_range)[0])
        raise ValueError(
            "outputs must be probabilities, or logits both in training and at prediction, but "
            f"{learner_names[first_index[1]]!r} has {scores[first_index]:.3g}. "
            "Divide percentages by 100, exponentiate log probabilities, "
            "use NaN for a missing output, and name label columns answer_*."
        )
    if scores.ndim == 2:
        scores = np.stack([1 - scores, scores] if class_index else [scores, 1 - scores], axis=2)
    probabilities = scores.clip(0, 1, dtype=np.float32)
    # One missing class makes the sum NaN, and the division then makes all classes missing.
    sums = probabilities.sum(axis=2, keepdims=True)
    is_unnormalized = abs(sums - 1) > SUM_TOLERANCE
    if is_unnormalized.any():
        row_index, learner_index, _ = np.argwhere(is_unnormalized)[0]
        raise ValueError(
            f"outputs must be probabilities, but those of {learner_names[learner_index]!r} sum to "
            f"{sums[row_index, learner_index, 0]:.3g} on a row. Pass a normalized column for each class."
        )
    return np.divide(probabilities, sums, out=probabilities)


def group_score_columns(
    frame: pd.DataFrame, classes: np.ndarray | None, n_learners: int | None = None
) -> dict[str, list[Any]]:
    """Return, by learner name, its single column or its columns in class order.

    A column for one learner and class is named like ("svm", "cat") or "svm_cat".

    Args:
        n_learners: the size of the fitted pool. If it is given, the result does not depend on the values.
    """
    class_groups: dict[str, list[Any]] = {}
    if classes is not None and (len(classes) > 2 or frame.shape[1] != n_learners):
        groupings = [_group_by_class_suffix(frame.columns, labels) for labels in list_label_formats(classes)]
        if len(classes) == 2 and n_learners is None:
            # "model_0" and "model_1" could also be two learners.
            groupings = [
                {name: columns for name, columns in groups.items() if _is_complementary_pair(frame[columns])}
                for groups in groupings
            ]
        class_groups = max(groupings, key=len)
    grouped_columns = {column for columns in class_groups.values() for column in columns}
    single_columns = [column for column in frame.columns if column not in grouped_columns]
    if single_columns and classes is not None and len(classes) > 2:
        raise ValueError(
            f"With {len(classes)} classes, outputs needs a column for each learner and class, named like "
            f"'svm_{classes[0]}', but it has {single_columns[:6]}. Rename them, or pass an array. "
            "If they contain labels, name them answer_*."
        )
    for column in single_columns:
        if str(column) in class_groups:
            raise ValueError(f"{column!r} has both a single column and one column per class. Drop either.")
    return class_groups | {str(column): [column] for column in single_columns}


def list_label_formats(classes: np.ndarray) -> list[list[str]]:
    """Return the three ways that column names may write `classes`: as is, as integers, and as indices."""
    integer_classes = classes.astype(int) if classes.dtype.kind == "f" else classes
    class_indices = np.arange(len(classes))
    return [[str(label) for label in labels.tolist()] for labels in (classes, integer_classes, class_indices)]


def _group_by_class_suffix(columns: pd.Index, labels: list[str]) -> dict[str, list[Any]]:
    """Return the columns of the learners that have one column for each of `labels`."""
    pattern = re.compile(rf"(.+?)[\W_]+?({'|'.join(map(re.escape, labels))})[\])]?", re.DOTALL)
    columns_by_learner: dict[str, dict[str, Any]] = {}
    for column in columns:
        if isinstance(column, tuple):
            columns_by_learner.setdefault(str(column[0]), {})[str(column[-1])] = column
        elif match := pattern.fullmatch(str(column)):
            name, label = match.groups()
            columns_by_learner.setdefault(name, {})[label] = column
    return {
        name: [column_by_label[label] for label in labels]
        for name, column_by_label in columns_by_learner.items()
        if column_by_label.keys() == set(labels)
    }


def _is_complementary_pair(columns: pd.DataFrame) -> bool:
    """Return whether two columns are probabilities that sum to one, or negatively correlated logits."""
    scores = as_float_array(columns)
    first, second = scores[~np.isnan(scores).any(axis=1)].T
    if is_logit_array(first) and (first - second).var() > 2 * (first + second).var():
        return True
    return bool((abs(first + second - 1) <= SUM_TOLERANCE).all())


def is_first_class_score(scores: np.ndarray, y: np.ndarray) -> bool:
    """Return whether more of the (n, M) columns correlate significantly with class 0 than with class 1.

    For example, a fraud score refers to class 0 if the sorted classes are "fraud" and "ok".
    """
    centered_scores = np.nan_to_num(scores - pd.DataFrame(scores).mean().to_numpy())
    centered_y = y - y.mean()
    cross_products = centered_y @ centered_scores
    threshold = CORRELATION_Z_SCORE * centered_scores.std(axis=0) * centered_y.std() * len(y) ** 0.5
    return bool((cross_products < -threshold).sum() > (cross_products > threshold).sum())
