"""Inference of the task (classification or regression) from the target, and detection of ambiguous cases."""

import re

import numpy as np
import pandas as pd

from dynens.splits import draw_random_indices
from dynens.validation.column_types import is_id_name, normalize_column_name

CLASSIFICATION = "classification"
REGRESSION = "regression"

_CLASS_NAME_PATTERN = re.compile(r"(.* )?(class|label|category|code|type|cluster|segment)")
_QUANTITY_NAME_PATTERN = re.compile(r"(.* )?(age|amount|count|price|quantity|year)|(n|num|number) .*")

# Limits on the number of distinct target values.
MIN_REGRESSION_CARDINALITY = 5
MAX_LOW_CARDINALITY = 10
MAX_AMBIGUOUS_CARDINALITY = 100

# Limits on the mean number of samples per distinct value.
MIN_MEAN_COUNT = 2
MIN_CLASS_MEAN_COUNT = 5
MIN_AMBIGUOUS_MEAN_COUNT = 8

# Class indices: the largest ratio of the mean count to the smallest count, and of the modal count to the
# count of the largest value.
MAX_CLASS_IMBALANCE = 4
MAX_CLASS_DECAY = 10
# Count data: the smallest ratio of the modal count to the count of the largest value, and the count up to
# which a value is ignored as noise.
MIN_COUNT_DATA_DECAY = 50
MAX_NOISE_COUNT = 5

# Arbitrary codes: frequent values that cover most samples and are irregularly spaced.
MIN_FREQUENT_COUNT = 3
MIN_FREQUENT_FRACTION = 0.95
MAX_MEAN_STEP = 2
STEP_TOLERANCE = 0.05

# Inference from the features
MAX_SAMPLES = 50_000
MAX_FEATURES = 100
MIN_SIGNAL_TO_NOISE = 4
MAX_REGRESSION_ROUGHNESS = 0.35
MIN_CLASSIFICATION_ROUGHNESS = 0.65


def infer_task(y: pd.Series) -> str:
    """Return the more likely task. An integer target can be ambiguous, which `check_task` detects.

    Class codes are few, or are consecutive from 0 or 1 with no rare class. Counts and ratings become less
    frequent toward their largest value.

    >>> infer_task(pd.Series([10, 20, 30] * 9)), infer_task(pd.Series([0.5, 1.2, 3.0]))
    ('classification', 'regression')
    """
    y = y.dropna().infer_objects()
    if y.dtype.kind not in "iuf":
        return CLASSIFICATION
    values, counts = np.unique(y.to_numpy(dtype=float), return_counts=True)
    if len(values) <= 2:
        return CLASSIFICATION
    if (values % 1 != 0).any() or counts.mean() < MIN_MEAN_COUNT:
        return REGRESSION
    task_from_name = _infer_task_from_name(y.name)
    if task_from_name is not None:
        return task_from_name
    return CLASSIFICATION if _has_class_distribution(values, counts) else REGRESSION


def check_task(y: pd.Series, task: str, X: pd.DataFrame) -> None:
    """Raise if the values and name of `y` and the features `X` leave the inferred `task` ambiguous."""
    if y.dtype.kind not in "iuf":
        return
    values, counts = np.unique(y.to_numpy(dtype=float), return_counts=True)
    if len(values) <= 2 or counts.mean() < MIN_MEAN_COUNT:
        return
    if not _is_task_confirmed(task, y, X, values, counts):
        raise ValueError(
            f"The target {y.name!r} has {len(values):,} distinct values, from {values[0]:g} to "
            f"{values[-1]:g}, which may be class labels or a continuous target. "
            f"Set data.task to {CLASSIFICATION} or {REGRESSION}."
        )


def _is_task_confirmed(
    task: str, y: pd.Series, X: pd.DataFrame, values: np.ndarray, counts: np.ndarray
) -> bool:
    """Return whether the evidence supports `task`. `values` and `counts` are the histogram of `y`."""
    task_from_name = _infer_task_from_name(y.name)
    has_class_indices = _has_class_distribution(values, counts) and not (values % 1).any()
    can_be_classes = has_class_indices or _has_arbitrary_codes(values, counts)
    if len(values) <= MAX_LOW_CARDINALITY:
        if task == CLASSIFICATION:
            return can_be_classes
        return not can_be_classes and task_from_name != CLASSIFICATION

    has_many_values = len(values) > MAX_AMBIGUOUS_CARDINALITY or counts.mean() < MIN_AMBIGUOUS_MEAN_COUNT
    if task == REGRESSION and has_many_values and not can_be_classes:
        return True
    task_from_features = _infer_task_from_features(y, X)
    if task_from_features is not None:
        return task == task_from_features
    return task == (task_from_name if can_be_classes else REGRESSION)


def _has_arbitrary_codes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether almost all samples have one of a few irregularly spaced values, like postal codes."""
    is_frequent = counts >= MIN_FREQUENT_COUNT
    min_frequent_samples = MIN_FREQUENT_FRACTION * counts.sum()
    return bool(
        _is_irregularly_spaced(values[is_frequent])
        and counts[is_frequent].sum() > min_frequent_samples
        and min_frequent_samples > MIN_AMBIGUOUS_MEAN_COUNT * len(values)
    )


def _is_irregularly_spaced(values: np.ndarray) -> bool:
    """Return whether sorted `values` do not fill a regular grid, as those of a discrete quantity would."""
    if len(values) < 3:
        return False
    differences = np.diff(values)
    steps = differences / differences.min()
    return bool(steps.mean() > MAX_MEAN_STEP or abs(steps - steps.round()).max() > STEP_TOLERANCE)


def _infer_task_from_name(name: object) -> str | None:
    normalized_name = normalize_column_name(name)
    if is_id_name(name) or _CLASS_NAME_PATTERN.fullmatch(normalized_name):
        return CLASSIFICATION
    return REGRESSION if _QUANTITY_NAME_PATTERN.fullmatch(normalized_name) else None


def _has_class_distribution(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the histogram of sorted `values` and their `counts` is typical of class labels."""
    n_values = len(values)
    if n_values < MIN_REGRESSION_CARDINALITY:
        return True
    range_size = values[-1] - values[0] + 1
    is_consecutive = values[0] in (0, 1) and range_size == n_values
    if n_values > MAX_LOW_CARDINALITY:
        is_balanced = MAX_CLASS_IMBALANCE * counts.min() >= counts.mean()
        return bool(is_consecutive and is_balanced and counts.mean() >= MIN_CLASS_MEAN_COUNT)
    if _is_count_data(values, counts):
        return False
    is_sparse_range = range_size > 2 * n_values
    has_frequent_maximum = MAX_CLASS_DECAY * counts[-1] > counts.max()
    return bool(is_consecutive or is_sparse_range or has_frequent_maximum)


def _is_count_data(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether `values` start at 0, and their `counts` decay steeply and steadily after the mode."""
    tail_counts = counts[counts.argmax() :]
    is_steep = MIN_COUNT_DATA_DECAY * tail_counts[-1] < tail_counts[0]
    is_decreasing = (np.diff(tail_counts[tail_counts > MAX_NOISE_COUNT]) < 0).all()
    return bool(values[0] == 0 and is_steep and is_decreasing)


def _infer_task_from_features(y: pd.Series, X: pd.DataFrame) -> str | None:
    """Infer the task from how smoothly the feature means vary with `y`. Return None if inconclusive.

    Adjacent values of a continuous target have similar features; adjacent class codes do not. The roughness
    (half the von Neumann ratio, corrected for noise) is near 0 for the former, and near 1 for the latter.
    """
    sample_indices = draw_random_indices(len(y), MAX_SAMPLES)
    numeric_features = X.select_dtypes("number").iloc[:, :MAX_FEATURES]
    ranks = numeric_features.iloc[sample_indices].rank()
    ranks_by_value = ((ranks - ranks.mean()) / ranks.std()).groupby(y.iloc[sample_indices])
    means = ranks_by_value.mean()
    noise_variance = (1 / ranks_by_value.count().clip(lower=1)).mean() * ranks_by_value.var().mean()
    is_informative = means.var() > MIN_SIGNAL_TO_NOISE * noise_variance
    if not is_informative.any():
        return None
    local_variance = (means.diff() ** 2).mean() / 2 - noise_variance
    total_variance = means.var() - noise_variance
    roughness = local_variance[is_informative].sum() / total_variance[is_informative].sum()
    if roughness < MAX_REGRESSION_ROUGHNESS:
        return REGRESSION
    if roughness > MIN_CLASSIFICATION_ROUGHNESS:
        return CLASSIFICATION
    return None
