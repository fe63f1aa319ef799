"""Paired significance tests of a method against a baseline.

A gain is the method's score minus the baseline's, signed so that a positive gain is an improvement. A margin
is the half-width of the gain's 95% confidence interval, or NaN if no interval can be estimated.
"""

from dataclasses import dataclass
from math import isnan, nan

import numpy as np
from scipy import stats

from dynens.metrics.functions import Predictions
from dynens.metrics.scorer import Metric
from dynens.splits import Folds, Split

# The probability in each tail of a 95% confidence interval.
TAIL_PROBABILITY = 0.025
# With fewer independent groups, the bootstrap interval is too narrow.
MIN_EFFECTIVE_SAMPLE_SIZE = 8
# A spread below this fraction of the gain is floating-point error.
RELATIVE_TOLERANCE = 1e-9

MIN_RESAMPLES = 50
MAX_RESAMPLES = 400
# MAX_RESAMPLES is divided among the test sets, but by no more than this.
MAX_RESAMPLE_DIVISOR = 4
# The array elements scored over all resamples, so a large test set gets fewer resamples.
MAX_RESAMPLED_ELEMENTS = 200_000_000
MIN_ELEMENTS_PER_SAMPLE = 10


@dataclass
class PairedPredictions:
    """The predictions of a candidate and of a baseline for the same test rows.

    Attributes:
        groups: (n,) group IDs. Rows of different groups are treated as independent.
    """

    candidate: Predictions
    baseline: Predictions
    groups: np.ndarray

    def select_rows(self, indices: np.ndarray) -> PairedPredictions:
        return PairedPredictions(
            self.candidate.take(indices), self.baseline.take(indices), self.groups[indices]
        )

    def compute_gain(self, metric: Metric) -> float:
        return metric.compute_signed_score(self.candidate) - metric.compute_signed_score(self.baseline)


# The fields are the keys of "comparisons" in metrics.json.
@dataclass
class Comparison:
    """The method's gain over a baseline, with its 95% confidence interval.

    Attributes:
        rival: a description of the baseline, such as "the best learner, svm".
        gain: positive if the method scored better, also when the metric is a loss.
        low, high: the confidence bounds of the gain. NaN if there is too little test data.
        name: the baseline's row in the score table.
    """

    rival: str
    gain: float
    low: float
    high: float
    name: str = ""

    @property
    def outcome(self) -> str:
        """The result of the significance test: "better", "worse" or "unclear"."""
        return classify_interval(self.low, self.high)


def classify_interval(low: float, high: float) -> str:
    """Return "better" if the interval is above zero, "worse" if it is below, and otherwise "unclear"."""
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "unclear"


def estimate_gain(
    pairs: list[PairedPredictions], metric: Metric, splits: list[Split], test_folds: Folds
) -> tuple[float, float]:
    """Estimate the mean gain and its margin, with the test that is valid for these splits.

    Args:
        pairs: one for each split, or one for the pooled test rows of all splits.
        test_folds: the splitter of the test rows, which gives the seed and any timestamps.
    """
    is_time_series = test_folds.timestamps is not None
    gains = np.array([] if is_time_series else [pair.compute_gain(metric) for pair in pairs])
    gains = gains[~np.isnan(gains)]
    if len(gains) > 1 and np.ptp(gains) > RELATIVE_TOLERANCE * abs(gains).max():
        test_train_ratio = np.mean([len(test) / len(np.unique(train)) for train, test in splits])
        gain, margin = compute_corrected_t_interval(gains, float(test_train_ratio))
    else:
        gain, margin = compute_bootstrap_interval(pairs, metric, test_folds.seed)

    if margin <= RELATIVE_TOLERANCE * abs(gain):
        return gain, nan
    # Overlapping splits test the same groups repeatedly, so count them across splits. In a time series, group
    # IDs are local to a split and cannot be counted this way.
    if not is_time_series and compute_effective_sample_size(pairs, metric) < MIN_EFFECTIVE_SAMPLE_SIZE:
        return gain, nan
    return gain, margin


def compute_effective_sample_size(pairs: list[PairedPredictions], metric: Metric) -> int:
    """Count the distinct groups, or those of the minority class for a metric such as average precision."""
    groups = np.concatenate([pair.groups for pair in pairs])
    if pairs[0].candidate.n_classes != 2 or metric.name in ("accuracy", "log_loss"):
        return len(np.unique(groups))
    y = np.concatenate([pair.candidate.y_true for pair in pairs])
    return min(len(np.unique(groups[y == label])) for label in (0, 1))


def compute_bootstrap_interval(
    pairs: list[PairedPredictions], metric: Metric, seed: int
) -> tuple[float, float]:
    """Compute the mean gain over disjoint test sets, and its margin, by a cluster bootstrap within each set.

    The test sets are not pooled: an offset between the scores of two fits would bias a ranking metric.
    """
    rng = np.random.default_rng(seed)
    n_elements = sum(
        len(pair.groups) * max(pair.candidate.n_classes, MIN_ELEMENTS_PER_SAMPLE) for pair in pairs
    )
    max_resamples = MAX_RESAMPLES // min(len(pairs), MAX_RESAMPLE_DIVISOR)
    n_resamples = np.clip(MAX_RESAMPLED_ELEMENTS // n_elements, MIN_RESAMPLES, max_resamples)

    gains = []
    variances = []
    sample_size = 0
    for pair in pairs:
        if len(np.unique(pair.groups)) < 2:
            continue
        gain = pair.compute_gain(metric)
        if isnan(gain):
            continue
        gains.append(gain)
        variances.append(_compute_bootstrap_variance(pair, metric, n_resamples, rng))
        sample_size += compute_effective_sample_size([pair], metric)

    mean_gain = float(np.mean(gains)) if gains else nan
    if sample_size < MIN_EFFECTIVE_SAMPLE_SIZE:
        return mean_gain, nan
    # A t interval on the bootstrap standard error: percentile intervals are too narrow with few groups.
    margin = _compute_critical_value(sample_size) * float(np.sqrt(sum(variances))) / len(gains)
    return mean_gain, margin


def _compute_bootstrap_variance(
    pair: PairedPredictions, metric: Metric, n_resamples: int, rng: np.random.Generator
) -> float:
    """Estimate the variance of the gain by resampling whole groups with replacement."""
    unique_groups, group_indices = np.unique(pair.groups, return_inverse=True)
    n_groups = len(unique_groups)
    all_indices = np.arange(len(pair.groups))
    gains = []
    for _ in range(n_resamples):
        group_counts = np.bincount(rng.integers(n_groups, size=n_groups), minlength=n_groups)
        resample = pair.select_rows(np.repeat(all_indices, group_counts[group_indices]))
        gains.append(resample.compute_gain(metric))
    return float(np.nanvar(gains, ddof=1) * n_groups / (n_groups - 1))


def compute_corrected_t_interval(gains: np.ndarray, test_train_ratio: float) -> tuple[float, float]:
    """Compute the mean gain over splits with overlapping training sets, and its margin.

    This is the corrected resampled t-test of Nadeau and Bengio (2003).

    >>> [round(value, 3) for value in compute_corrected_t_interval(np.array([1.0, 2.0, 3.0]), 0.5)]
    [2.0, 3.928]
    """
    variance = (1 / len(gains) + test_train_ratio) * gains.var(ddof=1)
    return float(gains.mean()), _compute_critical_value(len(gains)) * float(np.sqrt(variance))


def _compute_critical_value(sample_size: int) -> float:
    return float(stats.t.ppf(1 - TAIL_PROBABILITY, sample_size - 1))
