"""The public estimators: the scikit-learn contract, accepted inputs, errors and side effects."""

import os
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.datasets import make_classification, make_friedman1
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, NeighborAccuracy
from dynens.fusion import METHODS
from dynens.utils import devices

X, Y = make_classification(400, 6, n_informative=4, n_classes=3, class_sep=2, random_state=0)
X_FRAME = pd.DataFrame(X).add_prefix("x")
POOL = [("nb", GaussianNB()), ("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(max_depth=4))]
SHORT_TRAINING = {"max_epochs": 2}
# The random probabilities of two learners for three classes.
OUTPUTS = np.random.default_rng(0).dirichlet(np.ones(3), (400, 2))

# A sample weight is not equivalent to repetition: repeated samples can fall into different folds.
EXPECTED_FAILED_CHECKS = dict.fromkeys(
    ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
    "the samples are split into folds",
)


def make_mean_classifier():
    return DynamicEnsembleClassifier("precomputed", "mean")


def make_output_frame(separator):
    """Return `OUTPUTS` with one column per learner and class, in reverse column order.

    The column names are joined by `separator`, or form a MultiIndex if it is None.
    """
    pairs = [(learner, label) for learner in "ab" for label in range(3)]
    if separator is None:
        columns = pd.MultiIndex.from_tuples(pairs)
    else:
        columns = [f"{learner}{separator}{label}" for learner, label in pairs]
    return pd.DataFrame(OUTPUTS.reshape(400, 6), columns=columns).iloc[:, ::-1]


def get_global_state():
    """Return the process-wide state that a fit must leave unchanged."""
    return {
        "signal_handlers": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": np.random.get_state()[1].tolist(),
        "python_rng": random.getstate(),
        "n_threads": torch.get_num_threads(),
        "is_deterministic": torch.are_deterministic_algorithms_enabled(),
        "environment": dict(os.environ),
    }


# The scikit-learn contract


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator_class", [DynamicEnsembleClassifier, DynamicEnsembleRegressor])
@pytest.mark.slow
def test_sklearn_estimator_checks_pass(estimator_class):
    estimator = estimator_class("paper", cv=2, trainer=SHORT_TRAINING)

    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILED_CHECKS, on_fail=None)

    assert len(results) > 40
    failures = {check["check_name"]: check["exception"] for check in results if check["status"] == "failed"}
    assert failures == {}


def test_grid_search_sets_method_and_learner_parameters_inside_a_pipeline():
    pipeline = make_pipeline(
        StandardScaler(), DynamicEnsembleClassifier(POOL, NeighborAccuracy(exact=True), cv=2)
    )
    grid = {"dynamicensembleclassifier__method__k": [3, 9], "dynamicensembleclassifier__linear__alpha": [7]}

    search = GridSearchCV(pipeline, grid, cv=2).fit(X, Y)

    best_model = search.best_estimator_[-1]
    assert best_model.fusion_.competence.k == search.best_params_["dynamicensembleclassifier__method__k"]
    assert best_model.learners_["linear"].alpha == 7
    assert dict(POOL)["linear"].alpha != 7
    assert cross_val_score(pipeline, X, Y, cv=2).min() > 0.8


@pytest.mark.parametrize(
    "y",
    [
        np.array([-1, 1, 1])[Y],
        10 * Y + 10,
        Y.astype(float),
        np.array(["NA", "None", "007"])[Y].tolist(),
        Y == 0,
        pd.Series(Y == 0, dtype="boolean"),
        pd.Series(pd.Categorical.from_codes(Y, ["low", "mid", "high", "unused"])),
        torch.tensor(Y),
    ],
)
def test_predictions_have_the_type_and_values_of_the_labels(y):
    y_true = np.asarray(y)

    y_pred = DynamicEnsembleClassifier(POOL, "majority", cv=2).fit(X, y).predict(X)

    assert type(y_pred.tolist()[0]) is type(y_true.tolist()[0])
    assert (y_pred == y_true).mean() > 0.85


# Invariances


@pytest.mark.parametrize("method", METHODS)
def test_probabilities_are_valid_and_invariant_to_batching_column_order_and_pickling(method):
    model = DynamicEnsembleClassifier(POOL, method, cv=0.75, trainer=SHORT_TRAINING, random_state=0)
    model.fit(X_FRAME, Y)
    X_test = X_FRAME[:8] + 0.1
    X_reordered = X_test.iloc[:, ::-1].assign(extra="ignored")

    probabilities = model.predict_proba(X_test)
    weights = model.predict_weights(X_test)
    unbatched = np.vstack([model.predict_proba(X_test[index : index + 1]) for index in range(8)])
    unpickled_model = pickle.loads(pickle.dumps(model))

    np.testing.assert_allclose(unbatched, probabilities, atol=1e-6)
    np.testing.assert_allclose(unpickled_model.predict_proba(X_reordered), probabilities, atol=1e-6)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-6)
    assert probabilities.min() > 0
    assert weights.min() >= 0
    assert weights.shape == (8, 3)


@pytest.mark.parametrize("method", ["stacking", "greedy", "loss_predictor", "neighbor_acc", "gate"])
@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_regressor_is_equivariant_to_affine_transforms_of_the_target(method, scale, shift):
    features, y = make_friedman1(400, random_state=0)
    pool = [Ridge(), KNeighborsRegressor()]
    model = DynamicEnsembleRegressor(pool, method, trainer=SHORT_TRAINING, random_state=0)
    expected = model.fit(features, y).predict(features)

    y_pred = model.fit(features, y * scale + shift).predict(features)

    np.testing.assert_allclose((y_pred - shift) / scale, expected, atol=0.05)


def test_zero_weight_sample_does_not_affect_feature_or_target_scaling():
    X_clean = X[:-1]
    y_clean = X_clean[:, 0]
    X_with_outlier = np.vstack([X_clean, np.full(6, 1e9)])
    y_with_outlier = np.append(y_clean, 1e12)
    sample_weight = np.append(np.ones(len(y_clean)), 0)
    model = DynamicEnsembleRegressor([Ridge()], "stacking", features=[True] + [False] * 5)

    model.fit(X_with_outlier, y_with_outlier, sample_weight=sample_weight)

    assert model.score(X_clean, y_clean) > 0.999
    assert model.model_.encoder.center_ == pytest.approx([X_clean[:, 0].mean()])


# Decision thresholds


@pytest.mark.parametrize("rare_label", ["fraud", "scam"], ids=["sorts_first", "sorts_last"])
def test_auto_threshold_improves_f1_of_the_rare_class(rare_label):
    features, is_rare = make_classification(6000, 6, weights=[0.97], class_sep=0.5, random_state=1)
    y = np.where(is_rare, rare_label, "ok")

    scores = {}
    for threshold in (None, "auto"):
        model = DynamicEnsembleClassifier(POOL[1:2], "mean", threshold=threshold, random_state=0)
        model.fit(features[:4000], y[:4000])
        scores[threshold] = f1_score(y[4000:], model.predict(features[4000:]), pos_label=rare_label)

    assert scores["auto"] > scores[None] + 0.1


@pytest.mark.parametrize(("positive", "expected_index"), [(None, 1), (False, 0)])
def test_numeric_threshold_applies_to_the_second_class_unless_positive_is_set(positive, expected_index):
    model = DynamicEnsembleClassifier(POOL, "mean", threshold=0.2, positive=positive).fit(X, Y == 0)

    is_positive = model.predict(X) == bool(expected_index)

    np.testing.assert_array_equal(is_positive, model.predict_proba(X)[:, expected_index] >= 0.2)


# Precomputed outputs


@pytest.mark.parametrize(
    "outputs",
    [OUTPUTS, torch.tensor(OUTPUTS), OUTPUTS.tolist(), make_output_frame("_"), make_output_frame(None)],
    ids=["array", "tensor", "list", "dataframe", "multiindex"],
)
def test_precomputed_outputs_are_accepted_in_any_container(outputs):
    model = make_mean_classifier().fit(None, Y, outputs)
    np.testing.assert_allclose(model.predict_proba(None, outputs), OUTPUTS.mean(axis=1), atol=1e-5)


@pytest.mark.parametrize("scored_label", ["fraud", "ok"])
def test_single_score_column_is_assigned_to_the_class_it_correlates_with(scored_label):
    y = np.where(Y == 0, "fraud", "ok")
    values = 0.5 * OUTPUTS[:, :, 0] + 0.5 * (y == scored_label)[:, None]
    scores = pd.DataFrame(values, columns=["model_0", "model_1"])

    model = make_mean_classifier().fit(None, y, scores)

    assert list(model.learners_) == ["model_0", "model_1"]
    np.testing.assert_array_equal(model.predict(None, scores[["model_1", "model_0"]]), y)


def test_uninformative_score_does_not_invert_the_other_scores():
    y = np.where(Y == 0, "fraud", "ok")
    scores = np.column_stack([Y == 0, OUTPUTS[:, 0, 0]])

    model = make_mean_classifier().fit(None, y, scores)

    np.testing.assert_array_equal(model.predict(None, scores), y)


@pytest.mark.parametrize("y", [(Y == 0).astype(float), Y == 0, np.where(Y == 0, "yes", "no")])
def test_two_class_probability_columns_are_parsed_as_one_learner(y):
    scores = pd.DataFrame({"a_0": 0.9 - 0.8 * (Y == 0), "a_1": 0.1 + 0.8 * (Y == 0)})

    model = make_mean_classifier().fit(None, y, scores)

    assert list(model.learners_) == ["a"]
    np.testing.assert_array_equal(model.predict(None, scores), y)


def test_outputs_can_include_a_class_that_is_missing_from_y():
    model = make_mean_classifier().fit(None, np.where(Y == 0, 2, 0), OUTPUTS)
    assert model.classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("method", ["loss_predictor", "neighbor_acc", "gate", "knora_u"])
def test_dynamic_method_fits_without_features(method):
    accurate_outputs = 0.9 * np.eye(3)[Y] + 0.1 / 3
    outputs = np.stack([accurate_outputs, OUTPUTS[:, 0]], axis=1)
    model = DynamicEnsembleClassifier("precomputed", method, trainer=SHORT_TRAINING, random_state=0)

    model.fit(None, Y, outputs)

    assert (model.predict(None, outputs) == Y).mean() > 0.95


# Errors


@pytest.mark.parametrize(
    ("params", "fit_arguments", "message"),
    [
        ({}, {"outputs": None}, "pass its outputs"),
        ({"learners": POOL}, {}, 'set the pool to "precomputed"'),
        ({}, {"outputs": OUTPUTS[:9]}, "outputs has 9 rows, but y has 400"),
        ({}, {"outputs": OUTPUTS[:, :, :2]}, r"expected \(400, 2, 3\)"),
        ({}, {"outputs": OUTPUTS[:, 0, 0]}, r"shape \(400,\)"),
        ({}, {"outputs": np.where(OUTPUTS > 0.9, np.inf, OUTPUTS)}, "contains infinity"),
        ({}, {"outputs": 100 * OUTPUTS}, "Divide percentages"),
        ({}, {"outputs": OUTPUTS / 2}, r"sum to 0\.5"),
        ({}, {"outputs": pd.DataFrame(OUTPUTS[:, 0])}, "a column for each learner and class"),
        ({}, {"y": np.zeros(400)}, "only one class"),
        ({}, {"y": X[:, 0]}, "continuous"),
        ({}, {"y": np.where(Y, Y, np.nan)}, "missing on"),
        ({}, {"sample_weight": -np.ones(400)}, "non-negative"),
        ({"threshold": 0.3}, {}, "two classes"),
        ({"device": "cuda:99"}, {}, "CUDA devices"),
        ({"trainer": {"devices": 2}}, {}, "sweep"),
        ({"trainer": {"max_epoch": 2}}, {}, "no parameter 'max_epoch'"),
        ({"learners": POOL}, {"X": X[:4], "y": [0, 1, 0, 1], "outputs": None}, "5 folds .* but 4 samples"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(params, fit_arguments, message):
    model = DynamicEnsembleClassifier(**{"learners": "precomputed", "method": "mean", **params})
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": Y, "outputs": OUTPUTS, **fit_arguments})


def test_classification_only_method_raises_in_regression():
    with pytest.raises(ValueError, match="does not support regression"):
        DynamicEnsembleRegressor([DecisionTreeRegressor()], "confidence").fit(X, X[:, 0])


def test_outputs_whose_index_order_differs_from_x_raise():
    reversed_outputs = make_output_frame("_")[::-1]
    with pytest.raises(ValueError, match="a different order"):
        make_mean_classifier().fit(X_FRAME, Y, reversed_outputs)


def test_missing_column_at_prediction_is_named_in_the_error():
    model = DynamicEnsembleClassifier(POOL, "mean").fit(X_FRAME, Y)
    with pytest.raises(ValueError, match=r"lacks the columns \['x3'\]"):
        model.predict(X_FRAME.drop(columns="x3"))


def test_failed_refit_preserves_the_fitted_model():
    model = DynamicEnsembleClassifier(POOL, "mean").fit(X_FRAME, Y)
    expected = model.predict(X_FRAME)

    with pytest.raises(ValueError, match="Learner 'nb'"):
        model.fit(X_FRAME.assign(text="words"), Y)

    np.testing.assert_array_equal(model.predict(X_FRAME), expected)


def test_class_and_memory_limits_are_checked_before_any_learner_is_fitted(monkeypatch):
    # Fitting this learner would raise a different error.
    invalid_pool = [LogisticRegression(alpha=-1)]
    with pytest.raises(ValueError, match="6,000 classes, and the limit is 5,000"):
        DynamicEnsembleClassifier(invalid_pool).fit(np.ones((12_000, 1)), np.arange(12_000) // 2)

    monkeypatch.setattr(devices, "get_available_memory", lambda device: 1000)
    with pytest.raises(ValueError, match=r"cv=0\.1"):
        DynamicEnsembleClassifier(invalid_pool).fit(X, Y)


# Side effects


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["neighbor_acc", "gate"])
def test_fit_is_deterministic_and_has_no_side_effects(method, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    initial_state = get_global_state()

    first_model, second_model = (
        DynamicEnsembleClassifier(POOL, method, trainer=SHORT_TRAINING, random_state=0).fit(X, Y)
        for _ in range(2)
    )

    np.testing.assert_array_equal(first_model.predict_proba(X), second_model.predict_proba(X))
    assert get_global_state() == initial_state
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert b"lightning" not in pickle.dumps(first_model)


def test_keyboard_interrupt_in_training_propagates_and_restores_global_state():
    class InterruptCallback(Callback):
        def on_train_batch_end(self, *_):
            raise KeyboardInterrupt

    model = DynamicEnsembleClassifier(POOL, "loss_predictor", trainer={"callbacks": [InterruptCallback()]})
    initial_state = get_global_state()

    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)

    assert get_global_state() == initial_state


def test_importing_dynens_does_not_import_slow_dependencies():
    slow_modules = {"torch", "lightning", "hydra", "matplotlib"}
    code = f"import sys, dynens, dynens.cli; print({slow_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("n_jobs", "expected_n_threads"), [(None, 1), (1, 2)])
def test_method_trains_on_one_thread_unless_n_jobs_is_set(n_jobs, expected_n_threads):
    rng = np.random.default_rng(0)
    thread_counts = set()
    callback = LambdaCallback(on_train_start=lambda *_: thread_counts.add(torch.get_num_threads()))
    trainer = {"max_epochs": 1, "callbacks": callback}
    model = DynamicEnsembleRegressor("precomputed", "loss_predictor", trainer=trainer, n_jobs=n_jobs)

    with threadpool_limits(2, "openmp"):
        model.fit(rng.normal(size=(50, 2)), rng.normal(size=50), rng.normal(size=(50, 2)))
        assert torch.get_num_threads() == 2

    assert thread_counts == {expected_n_threads}
