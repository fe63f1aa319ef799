"""The default configuration, unshortened: the strong pool with the gate, against scikit-learn's boosting."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification, make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, load

pytestmark = pytest.mark.slow

N_TRAIN = 1500
N_TEST = 4000
COVERAGE = 0.9
# Calibration and test samples together give the empirical coverage a standard error of about 0.01.
COVERAGE_TOLERANCE = 0.03


def assert_save_and_load_preserve_predictions(model, X, directory):
    model.save(directory)
    expected = model.predict_frame(X, weights=True, coverage=COVERAGE)
    actual = load(directory).predict_frame(X, weights=True, coverage=COVERAGE)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_default_classifier_outperforms_boosting_and_has_nominal_coverage(tmp_path):
    # The classes overlap. Otherwise the top class alone would exceed the nominal coverage.
    X, y = make_classification(
        N_TRAIN + N_TEST, 12, n_informative=6, n_classes=3, class_sep=0.7, flip_y=0.05, random_state=0
    )
    X_train, X_test, y_train, y_test = train_test_split(X, y, train_size=N_TRAIN, random_state=0)
    baseline = HistGradientBoostingClassifier(early_stopping=True, random_state=0).fit(X_train, y_train)

    model = DynamicEnsembleClassifier(random_state=0).fit(X_train, y_train)

    assert model.score(X_test, y_test) >= baseline.score(X_test, y_test)
    assert log_loss(y_test, model.predict_proba(X_test)) <= log_loss(y_test, baseline.predict_proba(X_test))
    is_covered = model.predict_set(X_test, coverage=COVERAGE)[np.arange(N_TEST), y_test]
    assert is_covered.mean() == pytest.approx(COVERAGE, abs=COVERAGE_TOLERANCE)
    assert_save_and_load_preserve_predictions(model, X_test, tmp_path)


def test_default_regressor_outperforms_boosting_and_has_nominal_coverage(tmp_path):
    X, y = make_friedman1(N_TRAIN + N_TEST, noise=1.0, random_state=0)
    X_train, X_test, y_train, y_test = train_test_split(X, y, train_size=N_TRAIN, random_state=0)
    baseline = HistGradientBoostingRegressor(random_state=0).fit(X_train, y_train)

    model = DynamicEnsembleRegressor(random_state=0).fit(X_train, y_train)

    baseline_mse = mean_squared_error(y_test, baseline.predict(X_test))
    assert mean_squared_error(y_test, model.predict(X_test)) <= baseline_mse
    lower, upper = model.predict_interval(X_test, coverage=COVERAGE).T
    is_covered = (lower <= y_test) & (y_test <= upper)
    assert is_covered.mean() == pytest.approx(COVERAGE, abs=COVERAGE_TOLERANCE)
    assert_save_and_load_preserve_predictions(model, X_test, tmp_path)
