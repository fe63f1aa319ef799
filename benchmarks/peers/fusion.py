"""Fusion methods on cached outputs. Each fits on `train` and returns its predictions for `test`."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import lightgbm
import numpy as np
from deskit.des.lwsei import LWSEI
from deslib.des import KNORAU, METADES
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import train_test_split

from benchmarks.datasets import FusionData
from benchmarks.metrics import compute_loss
from benchmarks.peers.classic import patch_deslib

N_GREEDY_ROUNDS = 50


def predict_best_single(
    train: FusionData, test: FusionData, metric: Callable[[np.ndarray, np.ndarray], float]
) -> np.ndarray:
    """Predict with the learner that has the lowest `metric` on `train`."""
    scores = [metric(outputs, train.y) for outputs in train.outputs.swapaxes(0, 1)]
    return test.outputs[:, np.argmin(scores)]


def predict_greedy_selection(train: FusionData, test: FusionData) -> np.ndarray:
    """Select learners with replacement (Caruana et al., 2004), as AutoGluon and auto-sklearn do."""
    outputs_by_learner = train.outputs.swapaxes(0, 1)
    output_sum = 0
    selected_indices = []
    losses = []
    for size in range(1, N_GREEDY_ROUNDS + 1):
        candidate_losses = [
            compute_loss((output_sum + outputs) / size, train.y) for outputs in outputs_by_learner
        ]
        selected_indices.append(np.argmin(candidate_losses))
        losses.append(min(candidate_losses))
        output_sum = output_sum + outputs_by_learner[selected_indices[-1]]
    best_size = np.argmin(losses) + 1
    return test.outputs[:, selected_indices[:best_size]].mean(axis=1)


def flatten_outputs(data: FusionData) -> np.ndarray:
    return data.outputs.reshape(len(data.y), -1)


def predict_sklearn_stack(train: FusionData, test: FusionData) -> np.ndarray:
    """Use the default final estimator of StackingClassifier or StackingRegressor, with the same inputs."""
    if train.is_regression:
        return RidgeCV().fit(train.outputs, train.y).predict(test.outputs)
    is_binary = train.outputs.shape[2] == 2
    X_train, X_test = (data.outputs[..., 1] if is_binary else flatten_outputs(data) for data in (train, test))
    return LogisticRegression(max_iter=1000).fit(X_train, train.y).predict_proba(X_test)


def predict_lightgbm_stack(train: FusionData, test: FusionData) -> np.ndarray:
    """Use LightGBM on the features and outputs, with early stopping on a fifth of the samples."""
    X, X_test = (np.hstack([data.features, flatten_outputs(data)]) for data in (train, test))
    X_train, X_validation, y_train, y_validation = train_test_split(
        X, train.y, test_size=0.2, stratify=None if train.is_regression else train.y, random_state=0
    )
    model_class = lightgbm.LGBMRegressor if train.is_regression else lightgbm.LGBMClassifier
    model = model_class(
        n_estimators=1000, learning_rate=0.05, num_leaves=15, colsample_bytree=0.5, n_jobs=1, verbose=-1
    )
    early_stopping = lightgbm.early_stopping(30, verbose=False)
    model.fit(X_train, y_train, eval_X=X_validation, eval_y=y_validation, callbacks=[early_stopping])
    return model.predict(X_test) if train.is_regression else model.predict_proba(X_test)


class PrecomputedClassifier(BaseEstimator):
    """A learner for DESlib that ignores `X` and returns the outputs that were last passed to `fit`."""

    def fit(self, outputs: np.ndarray) -> PrecomputedClassifier:
        self.outputs_ = outputs
        self.classes_ = np.arange(outputs.shape[1])
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.outputs_

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.outputs_.argmax(axis=1)


def predict_deslib(selector_class: Any, train: FusionData, test: FusionData) -> np.ndarray:
    pool = [PrecomputedClassifier().fit(outputs) for outputs in train.outputs.swapaxes(0, 1)]
    model = patch_deslib(selector_class(pool, voting="soft", n_jobs=1, random_state=0))
    model.fit(train.features, train.y)
    for learner, outputs in zip(pool, test.outputs.swapaxes(0, 1)):
        learner.fit(outputs)
    return model.predict_proba(test.features)


def predict_deskit_lwse(train: FusionData, test: FusionData) -> np.ndarray:
    # deskit prints its configuration.
    with contextlib.redirect_stdout(io.StringIO()):
        model = LWSEI("regression" if train.is_regression else "classification", k=30)
        model.fit(train.features, train.y, dict(enumerate(train.outputs.swapaxes(0, 1))))
        return model.predict(test.features, dict(enumerate(test.outputs.swapaxes(0, 1))))


CLASSIFICATION_ONLY_PEERS = {
    "DESlib META-DES": partial(predict_deslib, METADES),
    "DESlib KNORA-U": partial(predict_deslib, KNORAU),
}
PEERS = {
    "LightGBM stack": predict_lightgbm_stack,
    "scikit-learn stack": predict_sklearn_stack,
    "greedy selection": predict_greedy_selection,
    **CLASSIFICATION_ONLY_PEERS,
    "deskit LWSE-I": predict_deskit_lwse,
}
