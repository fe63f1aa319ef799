"""Checks that precomputed outputs match the target in row order and class order, and are out-of-sample."""

from collections.abc import Container, Iterable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

from dynens.splits import draw_random_indices
from dynens.utils.text import format_names

# The checks run on a subsample of the outputs.
MIN_CHECKED_SAMPLES = 500
MAX_CHECKED_SAMPLES = 20_000
MAX_CHECKED_ELEMENTS = 30_000_000
MAX_CHECKED_COLUMNS = 50

# Row order
MAX_INDEX_OVERLAP = 0.5
MAX_PERMUTATIONS = 2
ROW_ORDER_Z_SCORE = 4
SAMPLES_PER_TARGET_BIN = 30
TARGET_BIN_COUNT_RANGE = (2, 10)

# Class order
CHANCE_AUC = 0.5
CHANCE_Z_SCORE = 2
CLASS_ORDER_Z_SCORE = 3
REQUIRED_AUC_RANGE = (0.6, 0.7)

# In-sample classifiers
NEAR_TIE_RATIO = 0.8
MIN_BASELINE_ERROR_RATIO = 100
MIN_PEER_ERROR_RATIO = 10

# In-sample regressors. Residuals and mean squared errors (MSE) are those of the standardized target.
MIN_REGRESSION_SAMPLES = 50
MAX_RESIDUAL = 10
ZERO_MSE = 1e-10
MAX_IN_SAMPLE_MSE = 0.3
MIN_PEER_MSE = 0.01
MAX_PEER_MSE = 0.95
MIN_PEER_MSE_RATIO = 3
MIN_RESIDUAL_SLOPE = 1.6
MIN_RESIDUAL_CORRELATION = 0.5


class _ClassPermutation(NamedTuple):
    """A reordering of a learner's probability columns, with the mean AUC of the classes that it moves."""

    learner_name: str
    column_indices: np.ndarray
    original_auc: float
    permuted_auc: float


def check_index_alignment(outputs: Any, X: Any, y: Any = None, **other_arguments: Any) -> None:
    """Raise if the pandas indexes of two arguments contradict matching their rows by position.

    Pass the arguments as the user did. A frame that is converted from another library gets an index, which
    is no evidence of the row order.
    """
    arguments = {"X": X, "y": y, **other_arguments, "outputs": outputs}
    indexes = {
        name: values.index
        for name, values in arguments.items()
        if isinstance(values, pd.DataFrame | pd.Series)
    }
    for (first_name, first), (name, index) in combinations(indexes.items(), 2):
        if len(first) != len(index) or first.equals(index):
            continue
        # Unlike `equals`, the codes do not depend on the dtype or the time zone.
        first_codes, codes = first.append(index).factorize()[0].reshape(2, -1)
        if (first_codes == codes).all():
            continue
        is_shared = np.isin(first_codes, codes)
        if is_shared.all() and np.isin(codes, first_codes).all():
            problem = f"the same labels as that of {first_name}, in a different order"
        elif (
            name == "outputs"
            and is_shared.mean() > MAX_INDEX_OVERLAP
            # An index that was reset overlaps with another integer index by chance.
            and not (_is_default_index(first) or _is_default_index(index))
        ):
            problem = f"different rows than that of {first_name}"
        else:
            continue
        remedies = [
            f"by index, pass {name}.loc[{first_name}.index]",
            f"by position, pass {name}.set_axis({first_name}.index)",
        ]
        # A default index is usually the result of a conversion that kept the row order.
        if isinstance(first, pd.RangeIndex) or isinstance(index, pd.RangeIndex):
            remedies.reverse()
        raise ValueError(f"The index of {name} has {problem}. To match the rows {'; '.join(remedies)}.")


def check_row_order(outputs: Any, X: Any, y: Any, labels: np.ndarray, task: str) -> None:
    """Raise if `outputs` predict the target significantly better after a shuffled index is sorted.

    Args:
        outputs, X, y: as passed by the user, with any pandas index.
        labels: (n,) the values of `y`.
    """
    if outputs is None:
        return
    n_samples = len(outputs)
    output_indexes = _get_indexes([outputs], n_samples)
    table_indexes = _get_indexes((X, y), n_samples)
    if any(index.equals(output_index) for output_index in output_indexes for index in table_indexes):
        return
    permutations = [index.argsort() for index in output_indexes if _is_shuffled(index)]
    permutations += [index.argsort().argsort() for index in table_indexes if _is_shuffled(index)]
    if not permutations:
        return

    sample_indices = draw_random_indices(n_samples, MAX_CHECKED_SAMPLES)
    target = pd.Series(labels[sample_indices]).infer_objects()
    if task == "regression" and target.dtype.kind in "fiu":
        n_bins = np.clip(n_samples // SAMPLES_PER_TARGET_BIN, *TARGET_BIN_COUNT_RANGE)
        target = np.ceil(target.rank(pct=True) * n_bins)
    frame = outputs if isinstance(outputs, pd.DataFrame) else pd.DataFrame(outputs.reshape(n_samples, -1))
    column_indices = draw_random_indices(frame.shape[1], MAX_CHECKED_COLUMNS)
    values = np.column_stack([_encode_ordinal(frame.iloc[:, index]) for index in column_indices])

    original_statistic = _compute_kruskal_wallis(values[sample_indices], target)
    group_count = target.nunique()
    for permutation in permutations[:MAX_PERMUTATIONS]:
        permuted_statistic = _compute_kruskal_wallis(values[permutation[sample_indices]], target)
        if is_significant_increase(permuted_statistic, original_statistic, group_count):
            raise ValueError(
                "The rows of the table and of outputs are in different orders: outputs match y by index, "
                "not by position. Put both in the same order, as with outputs.loc[y.index]."
            )


def _get_indexes(tables: Iterable[Any], n_samples: int) -> list[pd.Index]:
    """Return the index of each pandas object in `tables` that has `n_samples` rows."""
    return [
        table.index
        for table in tables
        if isinstance(table, pd.DataFrame | pd.Series) and len(table) == n_samples
    ]


def _is_default_index(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def _is_shuffled(index: pd.Index) -> bool:
    return index.dtype.kind in "iuM" and index.is_unique and not index.is_monotonic_increasing


def _encode_ordinal(column: pd.Series) -> np.ndarray:
    """Return numbers that sort like the values of `column`, which may be labels."""
    if column.dtype.kind in "fiub":
        return column.to_numpy(dtype=float, na_value=np.nan)
    return pd.factorize(column.astype(str), sort=True)[0]


def is_significant_increase(statistic: float, baseline_statistic: float, group_count: int) -> bool:
    """Return whether a Kruskal-Wallis statistic on `group_count` groups clearly exceeds the baseline's."""
    # The standard deviation of a noncentral chi-squared distribution.
    standard_error = (2 * group_count + 4 * baseline_statistic) ** 0.5
    return statistic - baseline_statistic > ROW_ORDER_Z_SCORE * standard_error


def _compute_kruskal_wallis(values: np.ndarray, target: pd.Series) -> float:
    """Compute the mean Kruskal-Wallis statistic of the columns, which is near `n_classes` under the null."""
    ranks = pd.DataFrame(values).rank()
    ranks_by_class = ((ranks - ranks.mean()) / ranks.std()).groupby(target)
    return float(np.nan_to_num(ranks_by_class.size() @ ranks_by_class.mean() ** 2).mean())


def _sample_row_indices(outputs: np.ndarray) -> np.ndarray:
    max_samples = np.clip(MAX_CHECKED_ELEMENTS // outputs[0].size, MIN_CHECKED_SAMPLES, MAX_CHECKED_SAMPLES)
    return draw_random_indices(len(outputs), int(max_samples))


def check_class_order(
    outputs: np.ndarray,
    y: np.ndarray,
    learner_names: list[str],
    classes: list[Any],
    label_learners: Container[str] = (),
) -> None:
    """Raise if a learner's probabilities are at chance level, but accurate with the classes permuted.

    Args:
        outputs: (n, M, C) probabilities.
        y: (n,) indices into `classes`.
        label_learners: the names of the learners that output labels. They are not checked.
    """
    sample_indices = _sample_row_indices(outputs)
    observed_classes, y, class_counts = np.unique(y[sample_indices], return_inverse=True, return_counts=True)
    if len(observed_classes) < 2:
        return
    # The standard error of each class's one-vs-rest AUC under the null hypothesis.
    standard_errors = np.sqrt((len(y) + 1) / (12 * class_counts * (len(y) - class_counts)))
    best_auc = 0.0
    permutations = []
    for name, learner_outputs in zip(learner_names, outputs.swapaxes(0, 1)):
        probabilities = learner_outputs[sample_indices]
        # A learner that outputs hard labels may really confuse two classes.
        if name in label_learners or not (probabilities % 1 > 0).any():
            continue
        auc = _compute_auc_matrix(probabilities, y, class_counts)
        class_auc = auc[np.arange(len(observed_classes)), observed_classes]
        best_auc = max(best_auc, class_auc.mean())
        _, column_indices = linear_sum_assignment(-auc)
        mismatches = np.flatnonzero(column_indices != observed_classes)
        if not len(mismatches):
            continue
        original_auc = class_auc[mismatches]
        permuted_auc = auc[mismatches, column_indices[mismatches]]
        if _is_significant_permutation(original_auc, permuted_auc, standard_errors[mismatches], len(classes)):
            permutations.append(
                _ClassPermutation(name, column_indices, original_auc.mean(), permuted_auc.mean())
            )

    required_auc = np.clip(best_auc, *REQUIRED_AUC_RANGE)
    permutations = [permutation for permutation in permutations if permutation.permuted_auc >= required_auc]
    if permutations:
        raise ValueError(_format_class_order_error(permutations, classes, observed_classes))


def _compute_auc_matrix(probabilities: np.ndarray, y: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
    """Compute the (n_observed_classes, C) one-vs-rest AUC of each class, with each column as its score."""
    imputed = np.where(np.isnan(probabilities), np.nanmean(probabilities, axis=0), probabilities)
    mean_ranks = pd.DataFrame(rankdata(imputed, axis=0)).groupby(y).mean().to_numpy()
    return (mean_ranks - (class_counts[:, None] + 1) / 2) / (len(y) - class_counts[:, None])


def _is_significant_permutation(
    original_auc: np.ndarray, permuted_auc: np.ndarray, standard_errors: np.ndarray, n_classes: int
) -> bool:
    """Return whether the permuted classes were at chance level before, and are significantly above it now."""
    sqrt_count = len(original_auc) ** 0.5
    is_chance_level = original_auc.mean() < CHANCE_AUC + CHANCE_Z_SCORE * standard_errors.mean() / sqrt_count
    # The first term corrects for selecting the best of many permutations.
    min_z_score = (2 * np.log(n_classes)) ** 0.5 + CLASS_ORDER_Z_SCORE / sqrt_count
    z_scores = (permuted_auc - CHANCE_AUC) / standard_errors
    return bool(is_chance_level and z_scores.mean() > min_z_score)


def _format_class_order_error(
    permutations: list[_ClassPermutation], classes: list[Any], observed_classes: np.ndarray
) -> str:
    first = permutations[0]
    class_order = [classes[index] for index in observed_classes[np.argsort(first.column_indices)]]
    learner_names = [permutation.learner_name for permutation in permutations]
    if len(classes) > 2:
        remedy = f"Put the columns in sorted class order, or name them as in 'svm_{classes[0]}'."
    else:
        remedy = "Pass 1 - p for such a score, or swap the two columns."
    return (
        f"The probabilities of {format_names(learner_names)} are no better than chance "
        f"(AUC {first.original_auc:.2f}), but reach AUC {first.permuted_auc:.2f} if the classes are "
        f"in the order {format_names(class_order, 12)}. {remedy}"
    )


def detect_in_sample_predictions(outputs: np.ndarray, y: np.ndarray) -> list[int]:
    """Return the indices of the learners whose outputs appear to be in-sample, compared with the others.

    Args:
        outputs: (n, M, C) probabilities, or (n, M) regression predictions.
        y: (n,) class indices or target values.
    """
    sample_indices = _sample_row_indices(outputs)
    outputs = outputs[sample_indices]
    y = y[sample_indices]
    is_complete = ~np.isnan(outputs).reshape(len(y), -1).any(axis=1)
    if not is_complete.any():
        return []
    if outputs.ndim == 3:
        return _detect_in_sample_classifiers(outputs[is_complete], y[is_complete])
    return _detect_in_sample_regressors(outputs[is_complete], y[is_complete])


def _detect_in_sample_classifiers(outputs: np.ndarray, y: np.ndarray) -> list[int]:
    """Return the learners that make almost no errors, while all others make many times more."""
    n_samples = len(y)
    true_class_probabilities = np.take_along_axis(outputs, y[:, None, None], axis=2)[:, :, 0]
    # A near tie does not count as an error.
    error_counts = (true_class_probabilities < NEAR_TIE_RATIO * outputs.max(axis=2)).sum(axis=0)
    majority_error_count = n_samples - np.bincount(y).max()
    is_near_perfect = error_counts <= majority_error_count / MIN_BASELINE_ERROR_RATIO
    if is_near_perfect.all():
        return []
    peer_error_count = error_counts[~is_near_perfect].min()
    outperforms_peers = MIN_PEER_ERROR_RATIO * (error_counts + 1) <= peer_error_count
    return np.flatnonzero(is_near_perfect & outperforms_peers).tolist()


def _detect_in_sample_regressors(outputs: np.ndarray, y: np.ndarray) -> list[int]:
    """Return the learners whose residuals are a scaled-down copy of another learner's.

    The residuals of a learner that is simply more accurate correlate less with the other's.
    """
    n_samples = len(y)
    if n_samples < MIN_REGRESSION_SAMPLES:
        return []
    target_mean = y.mean()
    target_std = y.std() or 1
    outputs = (outputs - target_mean) / target_std
    y = (y[:, None] - target_mean) / target_std
    residuals = (outputs - y).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
    mse = np.square(residuals).mean(axis=0)

    # An over-regularized peer's residuals would be a scaled-up copy of an accurate learner's, so the peers
    # are first rescaled by least squares.
    centered = outputs.clip(y.min(), y.max())
    centered -= centered.mean(axis=0)
    peer_residuals = centered * (centered * y).mean(axis=0) / (centered.var(axis=0) + 1e-12) - y
    peer_mse = np.square(peer_residuals).mean(axis=0)

    in_sample_indices = []
    for index in np.flatnonzero(mse < MAX_IN_SAMPLE_MSE):
        is_less_accurate = peer_mse > max(MIN_PEER_MSE_RATIO * mse[index], MIN_PEER_MSE)
        peer_indices = np.flatnonzero(is_less_accurate & (peer_mse < MAX_PEER_MSE))
        if not len(peer_indices):
            continue
        peer_index = peer_indices[peer_mse[peer_indices].argmin()]
        covariance = residuals[:, index] @ peer_residuals[:, peer_index] / n_samples
        min_covariance = max(
            MIN_RESIDUAL_SLOPE * mse[index],
            MIN_RESIDUAL_CORRELATION * (mse[index] * peer_mse[peer_index]) ** 0.5,
        )
        if mse[index] < ZERO_MSE or covariance > min_covariance:
            in_sample_indices.append(int(index))
    return in_sample_indices


def format_in_sample_warning(learner_names: list[str]) -> str:
    """Return the warning for the learners that `detect_in_sample_predictions` reports."""
    return (
        f"The outputs of {format_names(learner_names)} appear to be in-sample. "
        "If so, scores on new data will be worse; pass out-of-fold predictions."
    )
