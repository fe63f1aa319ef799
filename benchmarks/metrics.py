"""The metrics that several suites share. Predictions are (n, C) probabilities, or (n,) in regression."""

import numpy as np

# Probabilities are clipped to this, so that one confident error does not dominate a dataset's log loss.
MIN_PROBABILITY = 1e-4
# Added to both sides of a ratio, so that nearly perfect datasets do not dominate the mean of the ratios.
LOG_LOSS_OFFSET = 0.01
ERROR_RATE_OFFSET = 0.005


def compute_loss(predictions: np.ndarray, y: np.ndarray) -> float:
    """Compute the log loss, or the mean squared error in regression."""
    if predictions.ndim == 1:
        return float(np.mean((predictions - y) ** 2))
    return float(-np.log(predictions[np.arange(len(y)), y].clip(min=MIN_PROBABILITY)).mean())


def compute_error_rate(probabilities: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(probabilities.argmax(axis=1) != y))
