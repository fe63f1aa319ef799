"""The array representations of fitted estimators reproduce scikit-learn's predictions."""

import numpy as np
import pytest
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor

from dynens.pool.dense_network import DenseNetwork
from dynens.pool.trees import BoostingArrays, ForestArrays, convert_boosting_to_arrays

# The last feature is constant.
X = np.random.default_rng(0).normal(size=(3000, 4)).round(2) * [1, 1, 1, 0]
CONTINUOUS_TARGET = X[:, 0] * X[:, 1] + np.sin(5 * X[:, 2])


def make_target(n_classes):
    """Return a target with `n_classes` classes, or a continuous one if `n_classes` is 0."""
    return np.digitize(CONTINUOUS_TARGET, range(n_classes - 1)) if n_classes else CONTINUOUS_TARGET


def assert_same_predictions(arrays, estimator, inputs):
    method_name = "predict_proba" if hasattr(estimator, "predict_proba") else "predict"
    for X_test in inputs:
        expected = getattr(estimator, method_name)(X_test)
        np.testing.assert_allclose(getattr(arrays, method_name)(X_test), expected, atol=1e-12)


@pytest.mark.parametrize("n_leaves", [2, 63])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_boosting_arrays_match_sklearn_including_at_thresholds(n_classes, n_leaves):
    make_boosting = HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    estimator = make_boosting(max_iter=40, max_leaf_nodes=n_leaves).fit(X, make_target(n_classes))
    arrays = BoostingArrays.from_estimator(estimator)
    X_at_thresholds = np.nan_to_num(arrays.bin_edges.T, posinf=0)
    assert_same_predictions(arrays, estimator, [X, X[:1], 100 * X, X_at_thresholds])


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_forest_mlp_and_linear_arrays_match_sklearn(n_classes):
    y = make_target(n_classes)
    make_forest = ExtraTreesClassifier if n_classes else ExtraTreesRegressor
    make_mlp = MLPClassifier if n_classes else MLPRegressor
    make_linear = LogisticRegression if n_classes else Ridge
    forest = make_forest(9).fit(X, y)
    single_leaf_forest = make_forest(2, min_samples_split=9999).fit(X, y)
    mlp = make_mlp(hidden_layer_sizes=(8, 4), max_iter=2).fit(X, y)
    linear_model = make_linear().fit(X, y)

    inputs = [X + 0.003, X[:1], 100 * X]
    assert_same_predictions(ForestArrays.from_estimator(forest), forest, inputs)
    assert_same_predictions(ForestArrays.from_estimator(single_leaf_forest), single_leaf_forest, inputs)
    assert_same_predictions(DenseNetwork(mlp.coefs_, mlp.intercepts_), mlp, inputs)
    assert_same_predictions(DenseNetwork.from_linear_model(linear_model), linear_model, inputs)


def test_boosting_arrays_without_splits_predict_the_mean():
    estimator = HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=3000).fit(X, CONTINUOUS_TARGET)
    predictions = BoostingArrays.from_estimator(estimator).predict(X[:2])
    np.testing.assert_allclose(predictions, CONTINUOUS_TARGET.mean(), atol=1e-6)


def test_boosting_is_converted_only_if_arrays_reproduce_it():
    squared_error_estimator = HistGradientBoostingRegressor(max_iter=3).fit(X, CONTINUOUS_TARGET)
    assert isinstance(convert_boosting_to_arrays(squared_error_estimator, X), BoostingArrays)
    poisson_estimator = HistGradientBoostingRegressor(loss="poisson", max_iter=3).fit(
        X, abs(CONTINUOUS_TARGET)
    )
    assert convert_boosting_to_arrays(poisson_estimator, X) is poisson_estimator
