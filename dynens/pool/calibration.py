"""Platt scaling of decision function scores, for any number of classes."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from dynens.splits import draw_random_indices

# The score of a class that was not in a learner's training set.
UNSEEN_CLASS_SCORE = -1e30
# Averaging over splits scales that value, so it is detected with this threshold.
MIN_VALID_SCORE = UNSEEN_CLASS_SCORE / 1e9
# The limit on n_samples * n_classes. There are few parameters, so a subsample is sufficient.
MAX_CALIBRATION_ELEMENTS = 2_000_000
PARAMETER_BOUNDS = (-10, 10)


def fit_calibration(scores: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None) -> np.ndarray:
    """Fit a slope and class biases by minimizing the L2-regularized log loss.

    Args:
        scores: (n, C) out-of-fold decision function scores.
        y: (n,) class indices.

    Returns:
        (1 + C,) the slope, followed by the biases.
    """
    # Drop samples whose true class the learner never saw: no slope gives them a reasonable loss.
    indices = np.flatnonzero(scores[np.arange(len(y)), y] > MIN_VALID_SCORE)
    n_classes = scores.shape[1]
    indices = np.sort(indices[draw_random_indices(len(indices), MAX_CALIBRATION_ELEMENTS // n_classes)])
    n_samples = len(indices)
    scores = scores[indices].astype(float)
    y = y[indices]

    normalized_weight = np.ones(n_samples)
    score_scale = 1.0
    if n_samples > 0:
        score_scale = scores[scores > MIN_VALID_SCORE].std() or 1.0
        if sample_weight is not None:
            normalized_weight = sample_weight[indices] / sample_weight[indices].mean()

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_slope = parameters[0]
        biases = parameters[1:]
        scaled_scores = scores * (np.exp(log_slope) / score_scale)
        log_probabilities = log_softmax(scaled_scores + biases, axis=1)
        log_likelihood = normalized_weight @ log_probabilities[np.arange(n_samples), y]

        logit_gradient = np.exp(log_probabilities)
        logit_gradient[np.arange(n_samples), y] -= 1
        logit_gradient *= normalized_weight[:, None]
        gradient = np.append((logit_gradient * scaled_scores).sum(), logit_gradient.sum(axis=0))
        return parameters @ parameters / 2 - log_likelihood, gradient + parameters

    bounds = [PARAMETER_BOUNDS] * (1 + n_classes)
    result = minimize(
        compute_loss_and_gradient, np.zeros(1 + n_classes), jac=True, method="L-BFGS-B", bounds=bounds
    )
    return np.append(np.exp(result.x[0]) / score_scale, result.x[1:])


def apply_calibration(raw_outputs: np.ndarray, calibration: np.ndarray | None) -> np.ndarray:
    """Convert (n, C) scores to probabilities. Return `raw_outputs` unchanged if `calibration` is None."""
    if calibration is None:
        return raw_outputs
    slope = calibration[0]
    biases = calibration[1:]
    return softmax(slope * raw_outputs.astype(float) + biases, axis=1).astype(np.float32)
