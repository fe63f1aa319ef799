"""The mean of a fitted ensemble's members, as learners, equals the ensemble's own prediction."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, load
from dynens.pool.sub_estimators import AVERAGING_ENSEMBLES

N_SAMPLES = 240
N_TRAIN_SAMPLES = 120
N_MEMBERS = 3
CATEGORICAL_INPUTS = {
    "integers": lambda codes: 10 * codes + 3,
    "large_integers": lambda codes: 2**40 + codes,
    "floats": lambda codes: codes / 10 + 0.1,
    "strings": lambda codes: pd.Series(np.array(list("uvwxyz"))[codes]).mask(codes == 1),
    "categories": lambda codes: pd.Categorical.from_codes(codes - 1, list("zyxwv")),
}
NUMERIC_INPUTS = {
    "nan": lambda X: X.mask(X > 1.2),
    "nullable": lambda X: X.assign(x=X["x"].astype("Float64").mask(X["x"] > 1), z=X["z"] > 0),
    "array": lambda X: X.to_numpy(),
    "sparse": lambda X: sparse.csr_array(X.clip(lower=0).to_numpy()),
}


def make_data(ensemble_class):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(N_SAMPLES, 2)), columns=["x", "z"])
    X.insert(1, "store", rng.integers(6, size=N_SAMPLES))
    # The ensemble has not seen the last category.
    X.loc[: N_TRAIN_SAMPLES - 1, "store"] %= 5
    y = np.array([5, -3, 8, 1, -6, 4])[X["store"]] + 3 * X["x"].to_numpy()
    return X, np.where(y > 2, "high", "low") if is_classifier(ensemble_class()) else y


def check_members(parent, X, y, directory, X_model=None):
    """Fit `parent` on the first rows of `X`, and compare it with a model that receives `X_model`."""
    X_model = X if X_model is None else X_model
    parent.fit(X[:N_TRAIN_SAMPLES], y[:N_TRAIN_SAMPLES])
    estimator_class = DynamicEnsembleClassifier if is_classifier(parent) else DynamicEnsembleRegressor
    model = estimator_class(parent, "mean", cv="prefit").fit(X_model[N_TRAIN_SAMPLES:], y[N_TRAIN_SAMPLES:])
    model.save(directory)

    method_name = "predict_proba" if is_classifier(parent) else "predict"
    expected = getattr(parent, method_name)(X)
    for candidate in (model, load(directory)):
        np.testing.assert_allclose(getattr(candidate, method_name)(X_model), expected, atol=1e-4)
        np.testing.assert_allclose(getattr(candidate, method_name)(X_model[-1:]), expected[-1:], atol=1e-4)
    if is_classifier(parent):
        assert set(model.learners_["member_0"].predict(X_model)) == set(y)


@pytest.mark.parametrize(
    "input_name",
    [
        name if name == "strings" else pytest.param(name, marks=pytest.mark.slow)
        for name in CATEGORICAL_INPUTS
    ],
)
@pytest.mark.parametrize("ensemble_class", AVERAGING_ENSEMBLES)
def test_members_with_categorical_features_reproduce_the_ensemble(ensemble_class, input_name, tmp_path):
    X, y = make_data(ensemble_class)
    X["store"] = CATEGORICAL_INPUTS[input_name](X["store"].to_numpy())
    parent = ensemble_class(n_estimators=N_MEMBERS, random_state=0)
    if "categorical_features" in parent.get_params():
        parent.set_params(categorical_features="from_dtype" if input_name == "categories" else ["store"])
    else:
        tree_class = DecisionTreeClassifier if is_classifier(parent) else DecisionTreeRegressor
        parent.set_params(estimator=tree_class(categorical_features=[1]))
    # The model receives another column order, and a column that the ensemble does not use.
    check_members(parent, X, y, tmp_path, X[["z", "x", "store"]].assign(extra=X["x"] ** 2))


@pytest.mark.parametrize(
    "input_name",
    [name if name == "nullable" else pytest.param(name, marks=pytest.mark.slow) for name in NUMERIC_INPUTS],
)
@pytest.mark.parametrize("ensemble_class", AVERAGING_ENSEMBLES)
def test_members_with_numeric_features_reproduce_the_ensemble(ensemble_class, input_name, tmp_path):
    X, y = make_data(ensemble_class)
    parent = ensemble_class(n_estimators=N_MEMBERS, max_features=2, random_state=0)
    check_members(parent, NUMERIC_INPUTS[input_name](X), y, tmp_path)


@pytest.mark.parametrize(
    "ensemble_class, linear_class",
    [(ensemble.BaggingClassifier, RidgeClassifier), (ensemble.BaggingRegressor, Ridge)],
)
def test_bagged_pipelines_on_strings_reproduce_the_ensemble(ensemble_class, linear_class, tmp_path):
    X, y = make_data(ensemble_class)
    X["store"] = CATEGORICAL_INPUTS["strings"](X["store"].to_numpy())
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [1]), remainder="passthrough")
    parent = ensemble_class(make_pipeline(encoder, linear_class()), N_MEMBERS, random_state=0)
    check_members(parent, X, y, tmp_path)
