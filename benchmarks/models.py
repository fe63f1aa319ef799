"""Helpers that construct and call dynens' estimators for either task."""

from typing import Any

import numpy as np

from benchmarks.datasets import Split
from benchmarks.metrics import compute_loss
from dynens import Cascade, DynamicEnsembleClassifier, DynamicEnsembleRegressor

# The costs of the three learners in the synthetic timing problems.
CASCADE_COSTS = [1, 3, 10]


def make_estimator(is_regression: bool, *args: Any, **params: Any) -> Any:
    estimator_class = DynamicEnsembleRegressor if is_regression else DynamicEnsembleClassifier
    return estimator_class(*args, **params)


def make_method(name: str) -> str | Cascade:
    """Return the `method` argument for three learners. Only the cascade has a required parameter."""
    return Cascade(CASCADE_COSTS) if name == "cascade" else name


def predict_scores(model: Any, X: Any, **params: Any) -> np.ndarray:
    """Return a classifier's probabilities or a regressor's predictions."""
    return getattr(model, "predict_proba", model.predict)(X, **params)


def predict_pool_outputs(model: Any, X: Any) -> np.ndarray:
    """Return the outputs of a fitted ensemble's learners: (n, M, C), or (n, M) in regression."""
    return np.stack([predict_scores(learner, X) for learner in model.learners_.values()], axis=1)


def import_training_libraries() -> None:
    """Fit a tiny default model, so that the imports of a first fit are not part of any timing."""
    y = np.arange(120.0)
    X = np.eye(len(y))[:, :2] + y[:, None]
    DynamicEnsembleRegressor(device="cpu").fit(X, y)


def compute_precomputed_loss(
    method: str, split: Split, oof_outputs: np.ndarray, test_outputs: np.ndarray, seed: int
) -> float:
    """Fit `method` on precomputed outputs, and return its test loss."""
    model = make_estimator(split.is_regression, "precomputed", method, random_state=seed)
    model.fit(split.X_train, split.y_train, oof_outputs)
    return compute_loss(predict_scores(model, split.X_test, outputs=test_outputs), split.y_test)
