"""Shrinkage of isolated outliers that leaves heavy tails unchanged."""

import numpy as np

# An outlier's distance from the median is more than OUTLIER_FACTOR times the REFERENCE_RANK-th largest.
REFERENCE_RANK = 5
OUTLIER_FACTOR = 10
MIN_SAMPLES = 30


def shrink_outliers(values: np.ndarray) -> np.ndarray:
    """Shrink the outliers in (n, ...) `values` toward the column median; the more extreme, the closer.

    At most `REFERENCE_RANK - 1` values of a column change. A heavy tail has no gap as large as
    `OUTLIER_FACTOR`, so its mean is preserved.

    >>> shrink_outliers(np.append(np.arange(-20.0, 21), [150, 1e9]))[-3:].round()
    array([ 20., 150.,   1.])
    """
    if len(values) < MIN_SAMPLES:
        return values
    median = np.median(values, axis=0)
    deviations = values - median
    threshold = OUTLIER_FACTOR * np.partition(abs(deviations), -REFERENCE_RANK, axis=0)[-REFERENCE_RANK]
    # A zero threshold means that all but a few values are equal. Those few carry all the signal.
    is_outlier = (abs(deviations) > threshold) & (threshold > 0)
    shrunk_values = median + threshold * (threshold / np.where(is_outlier, deviations, 1))
    return np.where(is_outlier, shrunk_values, values)
