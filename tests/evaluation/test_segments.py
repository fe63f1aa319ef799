"""Segment analysis, and the report sections of evaluations on the same synthetic data."""

import numpy as np
import pandas as pd
import pytest

from dynens import DynamicEnsembleRegressor, evaluate
from dynens.evaluation.segments import assign_segments, compute_segment_gains
from dynens.evaluation.significance import PairedPredictions
from dynens.metrics.functions import Predictions
from dynens.metrics.scorer import Metric

N_SAMPLES = 3000


def make_regional_data():
    """Return X, y and two learners' outputs. The second learner is the better one only in "<north>"."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(N_SAMPLES, 8))).add_prefix("x")
    X["region"] = rng.choice(["<north>", "south", "west"], N_SAMPLES)
    y = rng.normal(size=N_SAMPLES)
    error_stds = np.where(X[["region"]] == "<north>", [0.5, 0.05], [0.05, 0.5])
    return X, y, y[:, None] + rng.normal(size=(N_SAMPLES, 2)) * error_stds


X, Y, OUTPUTS = make_regional_data()


def make_model(method):
    return DynamicEnsembleRegressor("precomputed", method, trainer={"max_epochs": 12}, random_state=0)


def read_report(run_directory):
    return (run_directory / "report.html").read_text(encoding="utf-8")


def test_column_that_determines_the_gain_is_selected_first(tmp_path):
    result = evaluate(make_model("loss_predictor"), X, Y, OUTPUTS, folder=tmp_path)
    regions = result.segments[:3].set_index("segment")

    north_indices = np.intersect1d(result.test_indices, np.flatnonzero(X.region == "<north>"))
    y_pred = result.predictions.set_index("row").prediction[north_indices]
    learner_rmse = np.mean((OUTPUTS[north_indices, 0] - Y[north_indices]) ** 2) ** 0.5
    method_rmse = np.mean((y_pred - Y[north_indices]) ** 2) ** 0.5
    assert regions.gain["<north>"] == pytest.approx(learner_rmse - method_rmse)
    assert (regions.low > 0).tolist() == [True, False, False]
    page = read_report(tmp_path)
    assert "&lt;north&gt;" in page
    assert "<north>" not in page
    assert "fitted on 80% of the rows" in page


def test_requested_columns_are_used_and_an_unknown_one_is_rejected():
    segments = evaluate(make_model("mean"), X, Y, OUTPUTS, segments=["x1"]).segments
    assert segments.column.tolist() == ["x1"] * 4
    assert segments["rows"].tolist() == [150] * 4
    with pytest.raises(ValueError, match="Did you mean 'region'"):
        evaluate(make_model("mean"), X, Y, OUTPUTS, segments="regoin")


@pytest.mark.parametrize(
    "values", [52.52 + np.arange(40) / 1e4, pd.date_range("2024-01-01", periods=40, freq="min")]
)
def test_values_that_are_equal_after_rounding_get_distinct_segments(values):
    assert assign_segments(pd.Series(values)).value_counts().tolist() == [10] * 4


def test_segment_intervals_control_the_family_wise_error_rate():
    rng = np.random.default_rng(0)
    y = Y[:400]
    false_positive_count = 0
    for _ in range(100):
        candidate = Predictions(y, y + rng.normal(size=400))
        baseline = Predictions(y, y + rng.normal(size=400))
        pair = PairedPredictions(candidate, baseline, np.arange(400))
        segments = compute_segment_gains(X.iloc[:400, -3:], pair, Metric("mae"))
        false_positive_count += (segments.low > 0).any()
    assert false_positive_count <= 6


def test_gate_that_falls_back_to_stacking_gets_no_scatter_plot(tmp_path):
    outputs = Y[:100, None] + np.random.default_rng(1).normal(size=(100, 2))
    result = evaluate(make_model("gate"), X[:100], Y[:100], outputs, folder=tmp_path)
    page = read_report(tmp_path)
    assert "fell back to stacking" in page
    assert "Top-weighted learner" not in page
    assert "member" not in result.roles.values()


def test_auxiliary_learners_of_the_gate_are_scored():
    y = X.x0[:600]
    errors = Y[:600, None] + np.random.default_rng(1).normal(size=(600, 2))
    result = evaluate(make_model("gate"), X[:600], y, y.to_numpy()[:, None] + errors)
    assert result.table.rmse["gate's nets"] < result.table.rmse["learner_0"] / 2
    assert "alone beat" in result.verdict


def test_time_series_gets_a_forecast_plot_and_its_empirical_coverage(tmp_path):
    timestamps = pd.date_range("2020-01-01", periods=N_SAMPLES)
    result = evaluate(make_model("mean"), X, Y, OUTPUTS, time=timestamps, folder=tmp_path)
    test_indices = result.test_indices
    y_test = Y[test_indices]
    lower, upper = result.model.predict_interval(X.iloc[test_indices], OUTPUTS[test_indices]).T
    assert result.coverage["covered"] == np.mean((lower <= y_test) & (y_test <= upper))
    assert "Actual and forecast" in read_report(tmp_path)
