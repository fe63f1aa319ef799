"""Model selection on autocorrelated data."""

import numpy as np
import pytest
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import TimeSeriesSplit

from dynens.splits import Folds
from tests.ensemble.factories import make_regressor


@pytest.mark.slow
def test_gate_does_not_overfit_block_correlated_noise(rng):
    n_blocks = 24
    block_size = 100
    n_samples = n_blocks * block_size
    train = slice(2000)
    test = slice(2000, None)

    for _ in range(4):
        signal = rng.normal(size=n_samples)
        y = signal + rng.normal(size=n_blocks).repeat(block_size)
        # Both features identify the block, but neither predicts the noise of a later block.
        X = np.c_[np.arange(n_samples), rng.normal(size=n_blocks).repeat(block_size)]
        outputs = rng.normal(signal[:, None], 0.3, (n_samples, 3))

        mse = {}
        for method in ("gate", "greedy"):
            model = make_regressor(method=method, cv=TimeSeriesSplit(5))
            model.fit(X[train], y[train], outputs[train])
            mse[method] = mean_squared_error(y[test], model.predict(X[test], outputs[test]))

        assert mse["gate"] < 1.03 * mse["greedy"]


def test_long_run_of_one_class_is_one_resampling_group():
    y = np.r_[np.arange(20) % 2, np.ones(50, dtype=int), np.zeros(30, dtype=int)]

    groups = Folds(np.arange(100), y, timestamps=np.arange(100)).compute_independent_groups()

    assert np.bincount(groups).tolist() == [10, 10, 50, 30]


@pytest.mark.parametrize(("n_biased", "expected_correction"), [(1500, 2), (600, 0)])
def test_bias_is_corrected_only_if_it_persists_to_the_latest_samples(n_biased, expected_correction, rng):
    y = 3 * rng.normal(size=1500)
    outputs = rng.normal(y[:, None], 0.5, (1500, 2))
    outputs[:n_biased] -= 2

    model = make_regressor(cv=TimeSeriesSplit(5)).fit(None, y, outputs)

    assert model.predict(None, [[0.0, 0.0]]) == pytest.approx([expected_correction], abs=0.1)
