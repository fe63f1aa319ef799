"""Synthetic data and estimators for the CUDA tests."""

import numpy as np
from scipy.special import softmax

from dynens.estimators import ESTIMATORS


def make_data(task, n_samples=400, n_learners=4, seed=0):
    """Return X, y and outputs. Probabilities are rounded, to cause ties in votes and distances."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_samples, 6))
    noise = rng.normal(size=(n_samples, n_learners, 3))
    if task == "regression":
        return X, X[:, 0] + np.sin(3 * X[:, 1]), X[:, :1] + noise[:, :, 0]
    outputs = softmax(X[:, None, :3] + noise, axis=2).round(1)
    return X, X[:, :3].argmax(axis=1), outputs / outputs.sum(axis=2, keepdims=True)


def make_model(task, method, device, **params):
    """Return a seeded estimator for precomputed outputs, which by default trains for two epochs."""
    params = {"trainer": {"max_epochs": 2}, "random_state": 0} | params
    return ESTIMATORS[task]("precomputed", method, device=device, **params)
