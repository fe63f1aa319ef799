"""Conformal prediction intervals and sets."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import TimeSeriesSplit

from dynens import Cascade, load
from tests.ensemble.factories import SHORT_TRAINING, make_classifier, make_regressor
from tests.ensemble.synthetic import (
    MULTICLASS_OUTPUTS,
    MULTICLASS_Y,
    N_SAMPLES,
    N_TRAIN,
    REGRESSION_OUTPUTS,
    REGRESSION_Y,
    TEST,
    TRAIN,
    X,
)

UNCALIBRATED_MODEL_DIRECTORY = Path(__file__).parents[1] / "saved" / "0.1.0" / "regression-mean"


def make_fast_regressor(method="stacking", **params):
    return make_regressor(method=method, trainer=SHORT_TRAINING, **params)


def is_covered(intervals, y):
    return (intervals[:, 0] <= y) & (y <= intervals[:, 1])


@pytest.mark.parametrize("method", ["gate", "stacking", "knora_u", Cascade([1, 2, 3], 2)], ids=str)
def test_intervals_have_nominal_coverage_and_adapt_to_noise_scale_and_skew(method, tmp_path):
    model = make_fast_regressor(method).fit(X[TRAIN], REGRESSION_Y[TRAIN], REGRESSION_OUTPUTS[TRAIN])
    is_low_noise = X[TEST, 1] < -0.5
    is_high_noise = X[TEST, 1] > 0.5

    for coverage, conditional_tolerance in [(0.5, 0.1), (0.9, 0.05)]:
        intervals = model.predict_interval(X[TEST], REGRESSION_OUTPUTS[TEST], coverage)
        covered_mask = is_covered(intervals, REGRESSION_Y[TEST])
        assert covered_mask.mean() == pytest.approx(coverage, abs=0.03)
        assert covered_mask[is_low_noise].mean() == pytest.approx(coverage, abs=conditional_tolerance)
        assert covered_mask[is_high_noise].mean() == pytest.approx(coverage, abs=conditional_tolerance)

    # The noise is right-skewed, so the 90% intervals extend further above the prediction than below it.
    y_pred = model.predict(X[TEST], REGRESSION_OUTPUTS[TEST])
    lower_margin, upper_margin = abs(intervals - y_pred[:, None]).mean(axis=0)
    assert upper_margin > 1.6 * lower_margin

    model.save(tmp_path / "model")
    single_sample = load(tmp_path / "model").predict_frame(X[-1:], REGRESSION_OUTPUTS[-1:], coverage=0.9)
    np.testing.assert_allclose(single_sample[["lower", "upper"]], intervals[-1:])


def test_intervals_respect_bounds_and_are_robust_to_an_outlier_target():
    y = REGRESSION_Y[TRAIN].copy()
    y[5] = 1e9
    model = make_fast_regressor(bounds=(18, None)).fit(X[TRAIN], y, REGRESSION_OUTPUTS[TRAIN])

    intervals = model.predict_interval(X[TEST], REGRESSION_OUTPUTS[TEST])

    assert intervals.min() == 18
    assert np.diff(intervals).mean() < 3


def test_intervals_are_narrow_and_valid_with_zero_residuals_and_one_dominant_group():
    y = np.where(X[:600, 0] > 0, 9.99, 19.99)
    outputs = y[:, None]
    groups = np.arange(600).clip(min=150)
    model = make_fast_regressor("best_single").fit(None, y, outputs, groups=groups)

    intervals = model.predict_interval(None, outputs)

    assert is_covered(intervals, y).all()
    assert np.diff(intervals).max() < 1e-3


def test_interval_is_infinite_if_there_are_too_few_groups_for_the_coverage():
    groups = np.arange(N_TRAIN) % 25
    model = make_fast_regressor().fit(X[TRAIN], REGRESSION_Y[TRAIN], REGRESSION_OUTPUTS[TRAIN], groups=groups)

    assert np.isfinite(model.predict_interval(X[:1], REGRESSION_OUTPUTS[:1], coverage=0.9)).all()
    assert not np.isfinite(model.predict_interval(X[:1], REGRESSION_OUTPUTS[:1], coverage=0.95)).all()


def test_time_series_intervals_are_calibrated_on_the_latest_residuals(rng):
    noise_scale = np.where(np.arange(N_SAMPLES) < 2200, 1, 3)
    y = REGRESSION_OUTPUTS.mean(axis=1) + noise_scale * rng.normal(size=N_SAMPLES)
    model = make_fast_regressor(cv=TimeSeriesSplit()).fit(None, y[TRAIN], REGRESSION_OUTPUTS[TRAIN])

    intervals = model.predict_interval(None, REGRESSION_OUTPUTS[TEST])

    assert is_covered(intervals, y[TEST]).mean() > 0.87


@pytest.mark.parametrize("method", ["gate", "stacking", "mean"])
def test_sets_have_nominal_coverage_and_contain_the_predicted_class(method):
    model = make_classifier(method=method, trainer=SHORT_TRAINING)
    model.fit(None, MULTICLASS_Y[TRAIN], MULTICLASS_OUTPUTS[TRAIN])
    y = MULTICLASS_Y[TEST]
    outputs = MULTICLASS_OUTPUTS[TEST]

    sets = model.predict_set(None, outputs, coverage=0.9)
    minimal_sets = model.predict_set(None, outputs, coverage=0.1)

    assert sets[np.arange(len(y)), y].mean() == pytest.approx(0.9, abs=0.02)
    np.testing.assert_array_equal(minimal_sets.argmax(axis=1), model.predict(None, outputs))


def test_coverage_outside_the_unit_interval_raises():
    with pytest.raises(ValueError, match=r"coverage must be a float in \(0, 1\)"):
        load(UNCALIBRATED_MODEL_DIRECTORY).predict_interval(X, REGRESSION_OUTPUTS, coverage=90)


def test_model_saved_without_calibration_raises_for_intervals():
    with pytest.raises(ValueError, match="must be fitted again"):
        load(UNCALIBRATED_MODEL_DIRECTORY).predict_interval(X, REGRESSION_OUTPUTS, coverage=0.9)
