"""Conversion between the user's target and the representation that fusion methods use."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.metrics import precision_recall_curve

from dynens.validation.outliers import shrink_outliers

# The lower bound on predicted probabilities, which keeps the log loss finite.
MIN_PROBABILITY = 1e-6
# Accuracy is uninformative if the minority of two classes has a smaller fraction of the samples.
RARE_CLASS_FRACTION = 0.1

# Rounding makes values equal that differ only by floating-point error.
TIE_DECIMALS = 12
SCORE_DECIMALS = 9
DEFAULT_THRESHOLD = 0.5

# A non-negative target is concentrated near zero if both of these ratios are small.
MAX_MINIMUM_TO_STD_RATIO = 0.25
MAX_MEDIAN_TO_MAXIMUM_RATIO = 0.4


@dataclass
class LabelEncoding:
    """The classes of a classification target.

    Attributes:
        labels: (C,) sorted class labels.
        positive_index: in binary classification, the class that the decision threshold applies to.
        default_positive_index: the `positive_index` if the user names no class. None in format 1.
        class_proportions: (C,) weighted class frequencies in the training data. None in format 1.
    """

    labels: np.ndarray
    positive_index: int = 1
    default_positive_index: int | None = None
    class_proportions: np.ndarray | None = None

    @classmethod
    def from_target(
        cls, y: np.ndarray, labels: np.ndarray, positive: Any, threshold: Any, sample_weight: Any = None
    ) -> Self:
        """Build the encoding from `y`, which holds (n,) indices into `labels`."""
        rare_index = find_rare_class(y, labels)
        default_positive_index = 1 if rare_index is None else rare_index
        class_counts = np.bincount(y, sample_weight, len(labels))
        encoding = cls(labels, 1, default_positive_index, class_counts / class_counts.sum())
        return encoding.select_positive_class(positive, threshold)

    @property
    def prior(self) -> np.ndarray:
        """(C,) the prediction for a sample without any outputs."""
        return (
            np.full(len(self.labels), 1 / len(self.labels))
            if self.class_proportions is None
            else self.class_proportions
        )

    def select_positive_class(self, positive: Any, threshold: Any) -> Self:
        """Return a copy whose positive class is the label `positive`; else the rare class; else class 1.

        With non-string labels, a numeric `threshold` applies to class 1, as in scikit-learn, even if class 0
        is rare.
        """
        if positive is not None:
            return replace(self, positive_index=self._find_label_index(positive))
        if threshold in (None, "auto") or self.labels.dtype.kind in "OUS":
            return replace(
                self,
                positive_index=self.positive_index
                if self.default_positive_index is None
                else self.default_positive_index,
            )
        return replace(self, positive_index=1)

    def _find_label_index(self, positive: Any) -> int:
        """Return the index of the label `positive`, by exact match or else as a case-insensitive string."""
        labels = self.labels.tolist()
        if len(labels) != 2:
            raise ValueError(
                f"A positive class needs two classes, but there are {len(labels)}. Leave it unset."
            )
        if positive in labels:
            return labels.index(positive)
        lowercase_labels = [str(label).lower() for label in labels]
        if str(positive).lower() in lowercase_labels:
            return lowercase_labels.index(str(positive).lower())
        raise ValueError(f"The positive class {positive!r} is not in the target. Choose from {labels}.")

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return `values` unchanged: class indices and probabilities need no scaling."""
        return values

    def decode(self, probabilities: np.ndarray) -> np.ndarray:
        """Normalize (n, C) `probabilities`, with `MIN_PROBABILITY` as their lower bound.

        The result is rounded, so that tied votes are equal regardless of the summation order.
        """
        scale = (1 - MIN_PROBABILITY * len(self.labels)) / probabilities.sum(axis=1, keepdims=True)
        return (probabilities * scale + MIN_PROBABILITY).round(TIE_DECIMALS)

    def predict_class_indices(self, probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
        """Return (n,) class indices: by `threshold` on the positive class, or the argmax if it is None."""
        if threshold is None:
            return probabilities.argmax(axis=1)
        return np.where(
            probabilities[:, self.positive_index] >= threshold, self.positive_index, 1 - self.positive_index
        )


@dataclass
class TargetScaler:
    """The standardization of a regression target.

    It runs in float64, so that targets near 1e9 or 1e-9 keep their precision in the methods' float32.

    Attributes:
        mean, std: of the training target, after shrinking outliers.
        clip_at_zero: whether `bounds="auto"` clips at zero. True if the training target was non-negative
            and concentrated near zero, as counts are.
    """

    mean: float
    std: float
    clip_at_zero: bool = False

    @classmethod
    def from_target(cls, y: np.ndarray) -> Self:
        """Compute the statistics of the (n,) training target."""
        robust_y = shrink_outliers(y)
        starts_at_zero = 0 <= y.min() <= MAX_MINIMUM_TO_STD_RATIO * robust_y.std()
        clip_at_zero = starts_at_zero and np.median(y) < MAX_MEDIAN_TO_MAXIMUM_RATIO * robust_y.max()
        return cls(float(robust_y.mean()), float(robust_y.std()) or 1.0, bool(clip_at_zero))

    @property
    def prior(self) -> np.ndarray:
        """The standardized prediction for a sample without any outputs."""
        return np.zeros(())

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Standardize `values`."""
        return (values - self.mean) / self.std

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Convert standardized `values` to the units of the target."""
        return values * self.std + self.mean

    def clip_to_bounds(self, values: np.ndarray, bounds: Any) -> np.ndarray:
        """Clip `values` to `bounds`, which is "auto", None or (low, high)."""
        check_bounds(bounds, None)
        if isinstance(bounds, str):
            bounds = (0, None) if self.clip_at_zero else None
        return values if bounds is None else values.clip(*bounds)


def check_bounds(bounds: Any, classes: np.ndarray | None) -> None:
    """Raise unless `bounds` is "auto", None, or a valid (low, high) pair for a regression target."""
    if bounds is None or (isinstance(bounds, str) and bounds == "auto"):
        return
    if classes is not None:
        raise ValueError("bounds are for regression, and this target has classes. Leave them unset.")
    if not _is_valid_interval(bounds):
        raise ValueError(
            f'bounds must be "auto", None, or a (low, high) pair, as in (0, None); got {bounds!r}.'
        )


def _is_valid_interval(bounds: Any) -> bool:
    if np.shape(bounds) != (2,):
        return False
    low, high = bounds
    low = -np.inf if low is None else low
    high = np.inf if high is None else high
    return isinstance(low, Real) and isinstance(high, Real) and low <= high


def check_threshold(threshold: Any, classes: np.ndarray | None) -> None:
    """Raise unless `threshold` is None, or is "auto" or in [0, 1] for a binary target."""
    if threshold is None:
        return
    if classes is None or len(classes) != 2:
        raise ValueError("threshold requires a target with two classes. Leave it unset.")
    if threshold != "auto" and not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
        raise ValueError(f'threshold must be a number from 0 to 1, or "auto"; got {threshold!r}.')


def find_rare_class(y: np.ndarray, classes: np.ndarray | None) -> int | None:
    """Return the index of a binary target's minority class if it is below `RARE_CLASS_FRACTION`, or None."""
    if classes is None or len(classes) != 2:
        return None
    proportions = np.bincount(y, minlength=2) / len(y)
    return int(proportions.argmin()) if proportions.min() < RARE_CLASS_FRACTION else None


def find_best_f1_threshold(scores: np.ndarray, is_positive: np.ndarray, sample_weight: np.ndarray) -> float:
    """Return the decision threshold that maximizes F1, as the midpoint of two adjacent scores.

    >>> is_positive = np.array([False, False, True, True])
    >>> find_best_f1_threshold(np.array([0.1, 0.2, 0.4, 0.5]), is_positive, np.ones(4))
    0.30000000000000004
    """
    if not is_positive.any():
        return DEFAULT_THRESHOLD
    precision, recall, thresholds = precision_recall_curve(
        is_positive, scores.round(SCORE_DECIMALS), sample_weight=sample_weight
    )
    half_f1 = precision * recall / (precision + recall).clip(min=1e-12)
    # The last point of the curve has no threshold.
    best_index = half_f1[:-1].round(TIE_DECIMALS).argmax()
    previous_threshold = thresholds[best_index - 1] if best_index else 0
    return float((thresholds[best_index] + previous_threshold) / 2)
