"""Fitting and prediction with missing outputs."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from dynens import Cascade, DynamicEnsembleClassifier, evaluate
from dynens.estimators import ESTIMATORS
from dynens.fusion import METHODS

N_SAMPLES = 2000
N_LEARNERS = 4
TRAIN = slice(None, 1000)
TEST = slice(1000, None)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(N_SAMPLES, 3))
TARGETS = {"classification": RNG.choice(3, N_SAMPLES, p=[0.5, 0.3, 0.2]), "regression": 50 + 10 * X[:, 0]}
NOISE = RNG.normal(size=(N_SAMPLES, N_LEARNERS, 3))
OUTPUTS = {
    "classification": softmax(1.5 * np.eye(3)[TARGETS["classification"]][:, None] + NOISE, axis=2),
    "regression": TARGETS["regression"][:, None] + 3 * NOISE[:, :, 0],
}
MISSING_MASK = RNG.random((N_SAMPLES, N_LEARNERS)) < 0.15
MISSING_MASK[0] = [True, True, True, True]
MISSING_MASK[1] = [True, True, False, True]


def make_incomplete_outputs(task, missing_index=MISSING_MASK):
    outputs = OUTPUTS[task].copy()
    outputs[missing_index] = np.nan
    return outputs


def predict_values(model, X, outputs):
    """Return probabilities in classification, and predictions in regression."""
    return getattr(model, "predict_proba", model.predict)(X, outputs)


@pytest.mark.parametrize(("name", "task"), [(name, task) for name in METHODS for task in METHODS[name].tasks])
def test_missing_output_has_zero_weight_and_empty_sample_gets_the_prior(name, task):
    n_samples = 150
    features = X[:n_samples]
    y = TARGETS[task][:n_samples]
    outputs = make_incomplete_outputs(task)[:n_samples]
    missing_mask = MISSING_MASK[:n_samples]
    method = Cascade([1, 2, 3, 4]) if name == "cascade" else name
    model = ESTIMATORS[task]("precomputed", method, trainer={"max_epochs": 1}, random_state=0)
    model.fit(features, y, outputs)

    predictions = predict_values(model, features, outputs)
    weights = model.predict_weights(features, outputs)

    assert np.isfinite(predictions).all()
    assert not weights[missing_mask].any()
    # A cascade may stop after it has queried only missing outputs.
    has_output = weights.any(axis=1) if name == "cascade" else ~missing_mask.all(axis=1)
    np.testing.assert_allclose(weights.sum(axis=1), has_output, atol=1e-6)
    prior = y.mean() if task == "regression" else np.bincount(y) / n_samples
    np.testing.assert_allclose(predictions[0], prior, atol=1e-5)
    single_prediction = predict_values(model, features[1:2], outputs[1:2])
    np.testing.assert_allclose(single_prediction, predictions[1:2], atol=1e-6)


@pytest.mark.parametrize("task", TARGETS)
def test_mean_averages_the_observed_outputs(task):
    outputs = make_incomplete_outputs(task)
    model = ESTIMATORS[task]("precomputed", "mean").fit(None, TARGETS[task], outputs)
    nonempty_outputs = outputs[~MISSING_MASK.all(axis=1)]

    expected = np.nanmean(nonempty_outputs, axis=1)
    np.testing.assert_allclose(predict_values(model, None, nonempty_outputs), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["gate", "stacking"])
@pytest.mark.parametrize("task", TARGETS)
def test_learner_missing_only_at_prediction_costs_little_more_than_fitting_without_it(name, task):
    y = TARGETS[task]

    def compute_test_loss(fit_outputs, predict_outputs):
        model = ESTIMATORS[task]("precomputed", name, random_state=0).fit(None, y[TRAIN], fit_outputs[TRAIN])
        predictions = predict_values(model, None, predict_outputs[TEST])
        if task == "regression":
            return np.square(predictions - y[TEST]).mean()
        return log_loss(y[TEST], predictions)

    loss_with_missing_learner = compute_test_loss(OUTPUTS[task], make_incomplete_outputs(task, np.s_[:, 0]))
    other_outputs = OUTPUTS[task][:, 1:]
    loss_without_learner = compute_test_loss(other_outputs, other_outputs)

    assert loss_with_missing_learner < 1.12 * loss_without_learner


@pytest.mark.parametrize("name", ["gate", "stacking"])
def test_informative_missingness_is_learned(name):
    """The first learner's output is missing exactly for the samples of class 2."""
    y = TARGETS["classification"]
    outputs = make_incomplete_outputs("classification", np.s_[y == 2, 0])
    model = DynamicEnsembleClassifier("precomputed", name, random_state=0).fit(None, y[TRAIN], outputs[TRAIN])

    y_pred = model.predict(None, outputs[TEST])

    assert ((y_pred == 2) == (y[TEST] == 2)).mean() > 0.98


def test_outlier_output_does_not_affect_imputed_values():
    model = ESTIMATORS["regression"]("precomputed", "stacking")
    model.fit(None, TARGETS["regression"], make_incomplete_outputs("regression"))

    assert abs(model.predict(None, [[1e12, 55, np.nan, np.nan]])[0] - 55) < 3


def test_evaluation_scores_missing_outputs_of_a_learner_as_the_prior():
    y = TARGETS["classification"]
    outputs = make_incomplete_outputs("classification")

    result = evaluate(DynamicEnsembleClassifier("precomputed", "stacking", random_state=0), None, y, outputs)

    # The argmax of zeros is class 0, which is the most frequent class.
    y_pred = np.nan_to_num(outputs[result.test_indices, 0]).argmax(axis=1)
    assert result.table.accuracy["learner_0"] == pytest.approx((y_pred == y[result.test_indices]).mean())
