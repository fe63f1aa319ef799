"""Tests of the cascade, mostly on precomputed outputs of three learners.

`small` is cheap, and is confident and correct on the easy samples. `noise` predicts at random. `large` is
expensive and almost always correct.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge

from dynens import Cascade, DynamicEnsembleClassifier, DynamicEnsembleRegressor, evaluate, load

RNG = np.random.default_rng(0)
N_SAMPLES = 6000
N_CLASSES = 4
TRAIN = slice(3000)
TEST = slice(3000, None)
Y = RNG.integers(N_CLASSES, size=N_SAMPLES)
IS_HARD = RNG.random(N_SAMPLES) < 0.25
COSTS = {"small": 1, "noise": 5, "large": 30}
TRAINER = {"max_epochs": 24}


def make_labels(signal_probability):
    """Return the true label with `signal_probability`, and else a random one."""
    return np.where(RNG.random(N_SAMPLES) < signal_probability, Y, RNG.integers(N_CLASSES, size=N_SAMPLES))


OUTPUTS = pd.DataFrame(
    {
        "answer_small": make_labels(np.where(IS_HARD, 0.1, 0.99)),
        "confidence_small": np.where(IS_HARD, 0.2, 0.8) + RNG.uniform(-0.15, 0.15, N_SAMPLES),
        "answer_noise": make_labels(0),
        "answer_large": np.where(RNG.random(N_SAMPLES) < 0.02, np.nan, make_labels(0.95)),
    }
)


def make_classifier(method):
    return DynamicEnsembleClassifier("precomputed", method, trainer=TRAINER, random_state=0)


@pytest.fixture(scope="module")
def fitted_model():
    return make_classifier(Cascade(COSTS)).fit(None, Y[TRAIN], OUTPUTS[TRAIN])


def predict_with_budget(model, budget):
    """Set `budget` on `model`, and return its prediction frame for the test samples."""
    return model.set_params(method__budget=budget).predict_frame(None, OUTPUTS[TEST], weights=True)


def compute_accuracy(labels):
    return (labels == Y[TEST]).mean()


def test_expensive_learner_is_queried_only_on_hard_samples(fitted_model):
    # A mean cost of 1 + 0.25 * 30 is sufficient.
    frame = predict_with_budget(fitted_model, 9)
    assert compute_accuracy(frame.prediction) > 0.96
    assert ((frame.cost > 30) == IS_HARD[TEST]).mean() > 0.97
    assert frame.w_noise.mean() < 0.02


@pytest.mark.parametrize("budget", [1, 4, 6, 8])
def test_mean_test_cost_is_close_to_budget(fitted_model, budget):
    assert predict_with_budget(fitted_model, budget).cost.mean() == pytest.approx(budget, rel=0.12)


def test_default_budget_matches_best_learner_at_lower_cost(fitted_model):
    frame = predict_with_budget(fitted_model, None)
    assert compute_accuracy(frame.prediction) > compute_accuracy(OUTPUTS.answer_large[TEST]) - 0.02
    assert frame.cost.mean() < 8.5


def test_frontier_scores_match_test_accuracy(fitted_model):
    frontier = fitted_model.frontier_
    assert frontier.budget.is_monotonic_increasing
    assert (frontier.cost <= frontier.budget * 1.0001).all()
    for point in frontier.iloc[:: len(frontier) // 4].itertuples():
        frame = predict_with_budget(fitted_model, point.budget)
        assert compute_accuracy(frame.prediction) == pytest.approx(point.score, abs=0.03)


@pytest.mark.parametrize("cached_columns", [[], ["answer_noise"]])
def test_ask_loop_gives_same_predictions_as_complete_outputs(fitted_model, cached_columns):
    expected = predict_with_budget(fitted_model, 9)
    outputs = OUTPUTS[TEST]
    observed_outputs = outputs * np.nan
    observed_outputs[cached_columns] = outputs[cached_columns]
    queried_mask = np.zeros((len(outputs), len(COSTS)), bool)

    while any(next_learners := fitted_model.ask(None, observed_outputs, queried_mask)):
        for learner_index, name in enumerate(fitted_model.learners_):
            is_requested = next_learners == name
            assert not queried_mask[is_requested, learner_index].any()
            queried_mask[is_requested, learner_index] = True
            learner_outputs = outputs.filter(like=name)
            observed_outputs.loc[is_requested, learner_outputs.columns] = learner_outputs[is_requested]

    pd.testing.assert_frame_equal(fitted_model.predict_frame(None, observed_outputs, weights=True), expected)
    cached_cost = COSTS["noise"] * len(cached_columns)
    np.testing.assert_allclose(queried_mask @ list(COSTS.values()), expected.cost, atol=cached_cost)


def test_frontier_is_accurate_with_sample_weights_and_rare_class():
    y = (Y[TRAIN] == 1) & IS_HARD[TRAIN]
    outputs = pd.DataFrame(
        {
            "answer_small": OUTPUTS.answer_small[TRAIN] == 1,
            "confidence_small": OUTPUTS.confidence_small[TRAIN],
            "answer_large": y,
        }
    )
    sample_weight = np.where(IS_HARD[TRAIN], 1, 3)
    model = make_classifier(Cascade([0.3, 30], budget=4)).fit(None, y, outputs, sample_weight)

    frame = model.predict_frame(None, outputs)

    point = model.frontier_.query("budget <= 4").iloc[-1]
    assert frame.cost.mean() == pytest.approx(point.cost, rel=0.05)
    assert np.average(frame.prediction == y, weights=sample_weight) == pytest.approx(point.score, abs=0.01)


def test_invalid_label_counts_as_queried(fitted_model):
    outputs = pd.DataFrame({"answer_small": [None, "Sorry", 2], "confidence_small": [None, None, 0.9]})
    assert fitted_model.set_params(method__budget=9).ask(None, outputs).tolist() == ["small", "large", None]


def test_loaded_cascade_keeps_its_budget_and_accepts_a_new_one(fitted_model, tmp_path):
    expected = predict_with_budget(fitted_model, 4)
    fitted_model.save(tmp_path / "model")
    loaded_model = load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded_model.predict_frame(None, OUTPUTS[TEST], weights=True), expected)
    pd.testing.assert_frame_equal(predict_with_budget(loaded_model, 8), predict_with_budget(fitted_model, 8))


class CountingRegressor(RegressorMixin, BaseEstimator):
    """A regressor that counts the samples that it predicts.

    It predicts X[:, 1], with X[:, 2] as noise. The noise is large where X[:, 0] exceeds `threshold`.
    """

    def __init__(self, threshold):
        self.threshold = threshold

    def fit(self, X, y):
        self.n_predicted_ = 0
        return self

    def predict(self, X):
        self.n_predicted_ += len(X)
        return X[:, 1] + X[:, 2] * np.where(X[:, 0] > self.threshold, 1, 0.05)


def test_fitted_learner_predicts_only_the_samples_that_query_it():
    X = RNG.normal(size=(4000, 3))
    pool = [("cheap", CountingRegressor(0.7)), ("expensive", CountingRegressor(9))]
    method = Cascade([1, 10], budget=4)
    model = DynamicEnsembleRegressor(pool, method, features=[0], trainer=TRAINER, random_state=0)
    expensive_learner = model.fit(X[:2000], X[:2000, 1]).learners_.expensive
    expensive_learner.n_predicted_ = 0

    frame = model.predict_frame(X[2000:])

    assert expensive_learner.n_predicted_ == (frame.cost >= 10).sum()
    assert expensive_learner.n_predicted_ < 750
    assert np.square(frame.prediction - X[2000:, 1]).mean() < 0.03


def test_default_costs_are_prediction_times_in_seconds():
    X = RNG.normal(size=(200, 3))
    model = DynamicEnsembleRegressor([Ridge(), CountingRegressor(0)], "cascade", trainer={"max_epochs": 1})
    assert 0 < model.fit(X, X[:, 1]).predict_frame(X).cost.mean() < 0.01


def test_evaluation_reports_costs_and_a_baseline_within_budget(tmp_path):
    model = make_classifier(Cascade(COSTS, budget=9))
    result = evaluate(model, None, Y[TRAIN], OUTPUTS[TRAIN], folder=tmp_path)
    assert result.table.cost[["large", "mean", "best_single"]].tolist() == [30, 36, 30]
    assert result.table.cost["cascade"] == pytest.approx(result.predictions.cost.mean())
    assert "beats the best learner within the budget, small" in result.verdict
    assert "Score against cost" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Cascade(COSTS | {"huge": 1}), "unknown learners: 'huge'"),
        (Cascade({"small": 1}), "is missing 'noise', 'large'"),
        (Cascade([1, 2]), "one number for each"),
        (Cascade(COSTS | {"small": -1}), "'small' must be a non-negative"),
        (Cascade(COSTS, budget=0.5), "cheapest learner costs 1"),
        (Cascade(COSTS, budget="8"), "mean cost of a row"),
        (Cascade(), "needs their costs"),
    ],
)
def test_invalid_costs_or_budget_raise_before_training(method, message, monkeypatch):
    monkeypatch.delattr(Cascade, "learn")
    with pytest.raises(ValueError, match=message):
        DynamicEnsembleClassifier("precomputed", method).fit(None, Y, OUTPUTS)
