"""The selection of a baseline in `evaluate`, and the confidence interval of the difference from it."""

import numpy as np
import pandas as pd

from dynens import evaluate
from dynens.evaluation import Protocol
from tests.ensemble.factories import make_classifier


def assert_no_confidence_interval(result):
    comparison = result.comparisons[0]
    assert np.isnan([comparison.low, comparison.high]).all()
    assert "no gain was shown" in result.verdict


def test_best_learner_is_selected_under_the_true_class_prior(rng, monkeypatch):
    # A subsample of this size overrepresents the rare class by a factor of five.
    monkeypatch.setattr("dynens.ensemble.fit_fusion.MAX_VALIDATION_SAMPLES", 500)
    y = (rng.random(20_000) < 0.01).astype(int)
    is_false_positive = rng.random(20_000) < 0.025
    outputs = pd.DataFrame(
        {"high_recall": np.maximum(y, is_false_positive), "always_negative": np.zeros(20_000)}
    )

    result = evaluate(make_classifier(threshold=0.5), None, y, outputs, metric="accuracy")

    assert result.split_results[0].best_learner == "always_negative"


def test_six_test_samples_give_no_confidence_interval(rng):
    y = np.arange(30) % 2
    outputs = rng.random((30, 3))
    protocol = Protocol("holdout", test=0.1, repeats=2)

    result = evaluate(make_classifier(method="confidence"), None, y, outputs, eval=protocol)

    assert_no_confidence_interval(result)


def test_differences_with_zero_variance_give_no_confidence_interval():
    y = np.arange(400) % 2
    # Both learners are always wrong, and stacking is always right.
    outputs = np.c_[1 - y, 1 - y].astype(float)
    protocol = Protocol("holdout", test=0.2, repeats=2)

    result = evaluate(make_classifier(method="stacking"), None, y, outputs, eval=protocol)

    assert_no_confidence_interval(result)
