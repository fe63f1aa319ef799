"""The confidence intervals of the paired comparison."""

import numpy as np
import pytest
from scipy import stats

from dynens.evaluation.significance import (
    PairedPredictions,
    compute_bootstrap_interval,
    compute_corrected_t_interval,
)
from dynens.metrics.functions import Predictions
from dynens.metrics.scorer import Metric


def make_predictions(y, is_correct):
    y_pred = np.where(is_correct, y, 1 - y)
    return Predictions(y, y_pred, np.eye(2)[y_pred])


def test_bootstrap_interval_matches_the_paired_t_test():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=800)
    candidate_correct = rng.random(800) < 0.85
    baseline_correct = rng.random(800) < 0.8
    pair = PairedPredictions(
        make_predictions(y, candidate_correct), make_predictions(y, baseline_correct), np.arange(800)
    )

    gain, margin = compute_bootstrap_interval([pair], Metric("accuracy"), seed=0)

    t_test = stats.ttest_rel(candidate_correct.astype(float), baseline_correct.astype(float))
    low, high = t_test.confidence_interval()
    assert gain == pytest.approx((low + high) / 2, abs=1e-6)
    assert margin == pytest.approx((high - low) / 2, rel=0.1)


@pytest.mark.parametrize("group_size", [1, 20])
def test_bootstrap_interval_controls_the_false_positive_rate(group_size, monkeypatch):
    # Fewer resamples are faster, and only add noise.
    monkeypatch.setattr("dynens.evaluation.significance.MAX_RESAMPLES", 100)
    rng = np.random.default_rng(0)
    groups = np.arange(300) // group_size
    false_positive_count = 0
    for seed in range(100):
        y = rng.integers(2, size=300)
        candidate = make_predictions(y, (rng.random(300) < 0.7)[groups])
        baseline = make_predictions(y, (rng.random(300) < 0.7)[groups])
        pair = PairedPredictions(candidate, baseline, groups)
        gain, margin = compute_bootstrap_interval([pair], Metric("accuracy"), seed)
        false_positive_count += gain > margin
    assert false_positive_count <= 5


def test_bootstrap_interval_is_undefined_with_few_positives():
    y = (np.arange(200) < 4).astype(int)
    pair = PairedPredictions(
        make_predictions(y, np.full(200, True)), make_predictions(y, y == 0), np.arange(200)
    )
    _, margin = compute_bootstrap_interval([pair], Metric("average_precision"), seed=0)
    assert np.isnan(margin)


def test_corrected_t_interval_is_wider_by_the_nadeau_bengio_factor():
    gains = np.random.default_rng(0).normal(size=15)
    low, high = stats.ttest_1samp(gains, 0).confidence_interval()
    _, margin = compute_corrected_t_interval(gains, test_train_ratio=1 / 4)
    assert margin == pytest.approx((high - low) / 2 * (1 + 15 / 4) ** 0.5)
