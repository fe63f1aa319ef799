"""Robustness to outliers in the target and in the learners' outputs."""

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_squared_error

from dynens.fusion import Fusion, Method, Stacking
from dynens.pool.builtin import make_builtin_pool
from dynens.validation.outliers import shrink_outliers
from tests.ensemble.factories import make_regression_data, make_regressor
from tests.fitting import fit_method

OUTLIER_INDEX = 7


@pytest.mark.parametrize("method", ["gate", "stacking"])
def test_one_outlier_output_or_target_barely_increases_the_test_error(method, rng):
    X, y, outputs = make_regression_data(rng, 1000)
    X_test, y_test, test_outputs = make_regression_data(rng)
    test_outputs[3, 0] = -1e12
    corrupted_outputs = outputs.copy()
    corrupted_outputs[OUTLIER_INDEX, 0] = 1e300
    corrupted_y = y.copy()
    corrupted_y[OUTLIER_INDEX] *= 1000

    def measure_test_mse(y_train, train_outputs):
        model = make_regressor(method=method).fit(X, y_train, train_outputs)
        return mean_squared_error(y_test, model.predict(X_test, test_outputs))

    clean_mse = measure_test_mse(y, outputs)

    assert clean_mse < 0.022
    assert measure_test_mse(y, corrupted_outputs) < 1.1 * clean_mse
    assert measure_test_mse(corrupted_y, outputs) < 1.1 * clean_mse


def test_strong_pool_learners_are_robust_to_one_outlier_target(rng):
    X, y, _ = make_regression_data(rng, 400)
    X_test, y_test, _ = make_regression_data(rng)
    y[OUTLIER_INDEX] *= 10

    for name, learner in make_builtin_pool("strong", "regression").items():
        learner.set_params(random_state=0).fit(X, y)
        assert mean_squared_error(y_test, learner.predict(X_test)) < 0.1, name


def test_outlier_shrinkage_preserves_the_mean_of_a_heavy_tailed_target(rng):
    # Each column is a zero-inflated log-normal target, like insurance claims.
    targets = rng.lognormal(sigma=1.5, size=(2000, 200)) * (rng.random((2000, 200)) < 0.3)
    assert shrink_outliers(targets).mean() == pytest.approx(targets.mean(), rel=0.01)

    target_subset = torch.tensor(targets[:, :30].T).float()
    outputs = torch.randn(2000, 2) / 100
    mean_predictions = []
    for y in target_subset:
        fusion = fit_method(Stacking(), outputs, outputs, y)
        mean_predictions.append(fusion(outputs, outputs).mean())
    assert np.mean(mean_predictions) == pytest.approx(target_subset.mean().item(), rel=0.02)


def test_non_finite_fit_raises_and_names_the_learner_with_the_outlier(rng):
    class ProportionalFusion(Fusion):
        scores: torch.Tensor

        def weights(self, features, outputs):
            return (self.scores / self.scores.sum()).expand(len(outputs), -1)

    class OverflowingMethod(Method):
        def learn(self, data):
            return ProportionalFusion(data.mean(data.outputs**3))

    X, y, outputs = make_regression_data(rng, 100)
    outputs[50, 1] = 1e30

    with pytest.raises(ValueError, match=r"not finite\. Learner 'learner_1'"):
        make_regressor(method=OverflowingMethod()).fit(X, y, outputs)
