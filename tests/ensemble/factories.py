"""Factories for seeded estimators and small synthetic data sets."""

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor

SHORT_TRAINING = {"max_epochs": 6}


def make_classifier(learners="precomputed", method="mean", **params):
    return DynamicEnsembleClassifier(learners, method, random_state=0, **params)


def make_regressor(learners="precomputed", method="gate", **params):
    return DynamicEnsembleRegressor(learners, method, random_state=0, **params)


def make_regression_data(rng, n_samples=2000):
    """Return X, y and the outputs of three learners, whose noise increases with their index."""
    X = rng.normal(size=(n_samples, 3))
    y = 50 + X[:, 0] + rng.normal(size=n_samples) / 10
    outputs = 50 + X[:, :1] + rng.normal(size=(n_samples, 3)) * [0.1, 0.3, 0.5]
    return X, y, outputs
