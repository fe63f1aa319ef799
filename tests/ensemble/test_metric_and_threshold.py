"""The `metric` parameter: its effect on the decision threshold, the training loss and the evaluation."""

import json
from functools import partial

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import (
    fbeta_score,
    get_scorer,
    jaccard_score,
    make_scorer,
    matthews_corrcoef,
    precision_score,
    recall_score,
)

from dynens import evaluate, load
from dynens.metrics.scorer import Metric
from tests.ensemble.factories import SHORT_TRAINING, make_classifier, make_regressor
from tests.ensemble.synthetic import (
    BINARY_OUTPUTS,
    BINARY_Y,
    REGRESSION_OUTPUTS,
    REGRESSION_Y,
    TEST,
    TRAIN,
    X,
)

FALSE_NEGATIVE_COST = 8  # a false positive costs 1


def compute_cost(y_true, y_pred):
    is_false_negative = (y_true == "bad") & (y_pred == "good")
    is_false_positive = (y_true == "good") & (y_pred == "bad")
    return np.mean(FALSE_NEGATIVE_COST * is_false_negative + is_false_positive)


COST_SCORER = make_scorer(compute_cost, greater_is_better=False)


def make_threshold_classifier(metric, method="mean", threshold="auto", positive="bad"):
    return make_classifier(
        method=method, metric=metric, threshold=threshold, positive=positive, trainer=SHORT_TRAINING
    )


@pytest.mark.parametrize("method", ["mean", "gate"])
def test_cost_scorer_gives_the_bayes_optimal_threshold(method):
    optimal_threshold = 1 / (1 + FALSE_NEGATIVE_COST)
    optimal_predictions = np.where(BINARY_OUTPUTS[:, 0] > optimal_threshold, "bad", "good")

    model = make_threshold_classifier(COST_SCORER, method).fit(None, BINARY_Y, BINARY_OUTPUTS)

    y_pred = model.predict(None, BINARY_OUTPUTS)
    assert compute_cost(BINARY_Y, y_pred) < 1.01 * compute_cost(BINARY_Y, optimal_predictions)
    assert 0.07 < model.threshold_ < 0.16


def test_threshold_maximizes_recall_subject_to_a_minimum_precision():
    min_precision = 0.7

    def compute_constrained_recall(y_true, y_pred):
        if precision_score(y_true, y_pred, pos_label="bad") < min_precision:
            return 0.0
        return recall_score(y_true, y_pred, pos_label="bad")

    y = BINARY_Y[:2000]
    outputs = BINARY_OUTPUTS[:2000]

    model = make_threshold_classifier(make_scorer(compute_constrained_recall)).fit(None, y, outputs)

    assert min_precision <= precision_score(y, model.predict(None, outputs), pos_label="bad") < 0.72


@pytest.mark.parametrize("metric", ["f1", "auc", "neg_log_loss"])
def test_f1_and_threshold_independent_metrics_give_the_default_threshold(metric):
    y = BINARY_Y[:500]
    outputs = BINARY_OUTPUTS[:500]
    expected = make_threshold_classifier(None).fit(None, y, outputs).threshold_

    assert make_threshold_classifier(metric).fit(None, y, outputs).threshold_ == expected


@pytest.mark.parametrize("positive", ["bad", "good"])
def test_sklearn_metric_name_refers_to_the_positive_class_under_sample_weights(positive):
    y = BINARY_Y[:600]
    outputs = BINARY_OUTPUTS[:600]
    sample_weight = np.ones(600)
    sample_weight[0] = 1e-12

    scores = {}
    for metric in ("jaccard", "f1"):
        model = make_threshold_classifier(metric, positive=positive).fit(None, y, outputs, sample_weight)
        scores[metric] = jaccard_score(y, model.predict(None, outputs), pos_label=positive)

    # The Jaccard index is a monotone function of F1, so both have the same optimal threshold.
    assert scores["jaccard"] == pytest.approx(scores["f1"], abs=0.01)


@pytest.mark.parametrize("rare_label", [0, 1])
def test_threshold_set_after_fit_equals_threshold_set_before_fit(rare_label, rng):
    rare_scores = expit(rng.normal(-3, 1.5, size=(600, 2)))
    y = np.where(rng.random(600) < rare_scores[:, 0] / 2, rare_label, 1 - rare_label)
    outputs = rare_scores if rare_label == 1 else 1 - rare_scores
    reference = make_classifier(threshold=0.2).fit(None, y, outputs)
    expected = reference.predict(None, outputs)

    model = make_classifier(threshold=None).fit(None, y, outputs).set_params(threshold=0.2)

    np.testing.assert_array_equal(model.predict(None, outputs), expected)
    np.testing.assert_array_equal(expected, reference.predict_proba(None, outputs)[:, 1] >= 0.2)
    with pytest.raises(ValueError, match="Fit again"):
        model.set_params(threshold="auto").predict(None, outputs)


@pytest.mark.parametrize(
    ("metric", "metric_name", "compute_score"),
    [
        ("matthews_corrcoef", "matthews_corrcoef", matthews_corrcoef),
        (COST_SCORER, "neg_compute_cost", lambda y_true, y_pred: -compute_cost(y_true, y_pred)),
    ],
)
def test_evaluate_scores_by_the_requested_metric(metric, metric_name, compute_score, tmp_path):
    model = make_threshold_classifier(None, threshold=0.3)

    result = evaluate(model, X[:400], BINARY_Y[:400], BINARY_OUTPUTS[:400], folder=tmp_path, metric=metric)

    expected = compute_score(result.predictions.target, result.predictions.prediction)
    assert result.metric == metric_name
    assert result.table[metric_name]["mean"] == pytest.approx(expected)
    assert json.loads((tmp_path / "metrics.json").read_text())["metric"] == metric_name
    assert load(tmp_path).threshold_ == 0.3


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("acuracy", "Choose from accuracy"),
        ("mae", "is invalid"),
        (matthews_corrcoef, "make_scorer"),
        (make_scorer(fbeta_score, beta=2), "pos_label"),
    ],
)
def test_invalid_metric_raises(metric, message):
    with pytest.raises(ValueError, match=message):
        make_threshold_classifier(metric).fit(None, BINARY_Y, BINARY_OUTPUTS)


@pytest.mark.parametrize("method", ["stacking", "gate"])
@pytest.mark.parametrize(("metric", "compute_center"), [("mae", np.median), (None, np.mean)])
def test_regressor_predicts_the_median_under_mae_and_the_mean_by_default(metric, compute_center, method):
    model = make_regressor(method=method, metric=metric, trainer=SHORT_TRAINING)
    model.fit(None, REGRESSION_Y[TRAIN], REGRESSION_OUTPUTS[TRAIN])

    residuals = REGRESSION_Y[TEST] - model.predict(None, REGRESSION_OUTPUTS[TEST])

    assert abs(compute_center(residuals)) < 0.07


def test_a_scorer_in_a_partial_keeps_its_name_and_its_response_method():
    metric = Metric.from_spec(partial(get_scorer("neg_log_loss")), np.array([0, 1, 0, 1]), np.array([0, 1]))
    assert (metric.name, metric.is_rank_based) == ("neg_log_loss", True)
