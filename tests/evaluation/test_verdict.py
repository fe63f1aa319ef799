"""The verdict's advice, number formatting and caveats."""

from dataclasses import asdict
from math import inf, nan

import numpy as np
import pytest

from dynens import DynamicEnsembleRegressor, evaluate
from dynens.evaluation import Protocol
from dynens.evaluation.significance import Comparison
from dynens.evaluation.verdict import describe_comparisons, format_advice, format_difference, format_estimate

N_SAMPLES = 3000
Y = np.random.default_rng(1).normal(size=N_SAMPLES)
# With timestamps, the holdout protocol tests on the latest 20% of the rows.
TIMESTAMPS = np.arange(N_SAMPLES)
IS_TEST = np.arange(N_SAMPLES) >= 0.8 * N_SAMPLES


def make_model(method):
    return DynamicEnsembleRegressor("precomputed", method, random_state=0)


def make_errors(*stds):
    """Return the (N_SAMPLES, M) errors of learners with these standard deviations."""
    return np.random.default_rng(0).normal(size=(N_SAMPLES, len(stds))) * stds


@pytest.mark.parametrize(
    ("learner_gain", "baseline_gain", "expected"),
    [
        (0.3, 0.2, "Use gate: fusion helped."),
        (0.3, 0.05, "Use gate or the simpler mean:"),
        (0.05, 0.2, "Use svm alone, or test on more rows: no gain was shown."),
        (-0.05, 0.0, "Use svm alone: no gain was shown."),
        (0.3, -0.2, "Use mean: no gain was shown, and gate did worse."),
    ],
)
def test_advice_requires_a_significant_gain_over_both_baselines(learner_gain, baseline_gain, expected):
    gains = {"svm": learner_gain, "mean": baseline_gain}
    comparisons = [Comparison(name, gain, gain - 0.1, gain + 0.1, name) for name, gain in gains.items()]
    assert format_advice("gate", comparisons, better_models={}).startswith(expected)


def test_advice_names_a_static_baseline_that_scored_better():
    comparisons = [Comparison(name, 0.3, 0.2, 0.4, name) for name in ("svm", "stacking")]
    advice = format_advice("gate", comparisons, better_models={"baseline": "mean"})
    assert advice.startswith("Use gate or the simpler mean:")


def test_sign_of_a_difference_follows_the_verb():
    comparisons = [Comparison("the best learner, svm", 0.2, 0.1, 0.3), Comparison("mean", -11.1, -22.4, 0.2)]
    assert describe_comparisons("gate", "rmse", comparisons) == (
        "On RMSE, gate beats the best learner, svm, by 0.200 (95% CI 0.100 to 0.300). "
        "It is behind mean, by 11.1 (95% CI -0.2 to 22.4), which is not significant."
    )


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        ("auc", (0.0123, 0.00456, 0.02), "0.0123 (95% CI 0.0046 to 0.0200)"),
        ("accuracy", (0.0028, -0.0071, 0.0127), "0.28 points (95% CI -0.71 to 1.27 points)"),
        ("accuracy", (0.0028, -1e-6, 0.0056), "0.28 points (95% CI 0.00 to 0.56 points)"),
        ("rmse", (0.379, 0.14, 0.618), "0.379 (95% CI 0.140 to 0.618)"),
        ("rmse", (12345.6, 45.6, 24645.6), "12346 (95% CI 46 to 24646)"),
        ("rmse", (3.031e-5, 1e-6, 5.962e-5), "0.0000303 (95% CI 0.0000010 to 0.0000596)"),
        # An estimate that is small beside its interval, and an interval that is narrow beside its estimate.
        ("rmse", (0.002, -4.998, 5.002), "0.002 (95% CI -4.998 to 5.002)"),
        ("rmse", (1000, 999.98, 1000.02), "1000.00 (95% CI 999.98 to 1000.02)"),
        ("rmse", (8e-10, -4e-10, 2e-9), "0.80e-09 (95% CI -0.40e-09 to 2.00e-09)"),
        ("mse", (9e11, 3e11, 1.5e12), "0.90e+12 (95% CI 0.30e+12 to 1.50e+12)"),
    ],
)
def test_difference_and_interval_have_one_unit_and_precision(metric, values, expected):
    assert format_difference(*values, metric) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.0, nan, nan), ["0.00", "n/a", "n/a"]),
        ((nan, nan, nan), ["n/a", "n/a", "n/a"]),
        ((inf, nan, nan), ["n/a", "n/a", "n/a"]),
        ((1e-17, -0.5, 0.5), ["0.000000", "-0.500000", "0.500000"]),
    ],
)
def test_degenerate_estimate_is_formatted(values, expected):
    assert format_estimate(*values, "log_loss") == expected


def test_verdict_names_a_learner_that_beats_the_selected_one_on_the_test_rows():
    outputs = Y[:, None] + make_errors(0.3, 0.4)
    outputs[IS_TEST] = outputs[IS_TEST, ::-1]
    verdict = evaluate(make_model("mean"), None, Y, outputs, time=TIMESTAMPS).verdict
    assert "the best learner, learner_0" in verdict
    assert "on the test rows, learner_1 " in verdict


def test_advice_claims_no_gain_if_another_learner_scored_better():
    errors = make_errors(0.3, 0.3, 0.5)
    errors[IS_TEST, 2] /= 10
    result = evaluate(make_model("mean"), None, Y, Y[:, None] + errors, time=TIMESTAMPS)
    assert result.comparisons[0].outcome == "better"
    assert result.advice == "Test on more rows: no gain was shown, as learner_2 scored better than mean."


def test_static_baseline_that_equals_the_best_learner_is_not_called_stronger():
    errors = make_errors(0.3, 0.4)
    errors[IS_TEST, 1] *= 10
    result = evaluate(make_model("mean"), None, Y, Y[:, None] + errors, time=TIMESTAMPS)
    assert result.table.rmse["best_single"] < result.table.rmse[result.comparisons[1].name]
    assert "would have been stronger" not in result.verdict


def test_negligible_difference_is_a_tie():
    outputs = Y[:, None] + make_errors(1.0) * [1, 1 + 2e-5]
    result = evaluate(make_model("mean"), None, Y, outputs)
    assert result.comparisons[0].gain == 0
    assert "ties with the best learner" in result.verdict
    # This spelling is valid both in Python and on the command line.
    assert "set refit=True." in repr(result)


@pytest.mark.parametrize(
    ("selected_learners", "expected_description", "has_caveat"),
    [
        (["learner_0", "learner_0", "learner_0"], "the best learner, learner_0", False),
        (["learner_1", "learner_0", "learner_0"], "the best learner, mostly learner_0", True),
    ],
)
def test_verdict_notes_a_baseline_that_varies_by_split(selected_learners, expected_description, has_caveat):
    outputs = Y[:300, None] + make_errors(0.3, 0.4)[:300]
    result = evaluate(make_model("mean"), None, Y[:300], outputs, eval=Protocol("kfold", folds=3))
    for split_result, learner in zip(result.split_results, selected_learners):
        split_result.best_learner = learner
        split_result.best_baseline = "stacking"

    assert result.comparisons[0].rival == expected_description
    assert ("varies by split" in result.verdict) == has_caveat
    # These are the keys in metrics.json.
    assert list(asdict(result.comparisons[0])) == ["rival", "gain", "low", "high", "name"]
