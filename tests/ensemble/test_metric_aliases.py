"""The abbreviations of metrics."""

import numpy as np
import pytest
from sklearn import metrics

from dynens.metrics.functions import METRICS, Predictions
from dynens.metrics.scorer import METRIC_ALIASES, Metric


@pytest.mark.parametrize(
    ("alias", "function"),
    [
        ("mape", metrics.mean_absolute_percentage_error),
        ("RMSLE", metrics.root_mean_squared_log_error),
        ("MedAE", metrics.median_absolute_error),
        ("MAE", metrics.mean_absolute_error),
        ("max_error", metrics.max_error),
    ],
)
def test_abbreviated_loss_is_minimized(alias, function):
    y_true, y_pred = np.random.default_rng(0).uniform(1, 9, (2, 30))
    score = Metric.from_spec(alias, y_true, None).compute_signed_score(Predictions(y_true, y_pred))
    assert score == pytest.approx(-function(y_true, y_pred))


def test_aliases_refer_to_metrics_and_hide_none():
    names = {*METRICS, *metrics.get_scorer_names()}
    assert METRIC_ALIASES.keys() <= names
    assert names.isdisjoint(alias for aliases in METRIC_ALIASES.values() for alias in aliases)
