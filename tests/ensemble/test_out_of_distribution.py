"""The gate's stored reference samples, and its fallback for samples that are far from all of them."""

import numpy as np
import pytest
import torch

from dynens import Gate
from tests.ensemble.factories import make_regression_data, make_regressor
from tests.fitting import fit_method

X_OUT_OF_DISTRIBUTION = np.array([[90.0, -90, 90, -90]])


def make_heavy_tailed_features(X):
    return np.c_[X, X[:, 0]] ** 3


def test_fallback_is_a_winsorized_mean_that_excludes_a_biased_learner(rng):
    X, y, outputs = make_regression_data(rng, 500)
    biased_outputs = outputs[:, 0] + 9
    model = make_regressor().fit(make_heavy_tailed_features(X), y, np.c_[outputs, biased_outputs])
    test_outputs = [[49.0, 50.0, 55.0, 59.0]]

    y_pred = model.predict(X_OUT_OF_DISTRIBUTION, test_outputs)
    weights = model.predict_weights(X_OUT_OF_DISTRIBUTION, test_outputs)

    assert y_pred == pytest.approx([50.0])
    assert weights[0] == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0])


def test_fallback_with_two_learners_ignores_an_outlier_output(rng):
    X, y, outputs = make_regression_data(rng, 500)
    model = make_regressor().fit(make_heavy_tailed_features(X), y, outputs[:, :2])

    assert model.predict(X_OUT_OF_DISTRIBUTION, [[51.0, 1e12]]) == pytest.approx([51.0])


@pytest.mark.usefixtures("rng")
def test_reference_set_includes_every_sample_of_a_rare_class():
    n_samples = 30_000
    n_rare = 12
    y = (torch.arange(n_samples) < n_rare).long()
    scores = torch.rand(n_samples, 1).sigmoid()
    outputs = torch.stack([1 - scores, scores], dim=2)

    fusion = fit_method(Gate(), torch.randn(n_samples, 2), outputs, y, trainer={"max_epochs": 1})

    # The references are sorted by class, so those of class 1 come last.
    kernel_neighbors = fusion.auxiliary_learners.neighbor_models[0].kernel_neighbors
    assert len(kernel_neighbors.references) - kernel_neighbors.class_offsets[1] == n_rare
