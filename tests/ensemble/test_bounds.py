"""The `bounds` parameter, which clips a regressor's predictions."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsRegressor

from dynens import evaluate, load
from tests.ensemble.factories import make_regression_data, make_regressor


@pytest.mark.parametrize(
    ("distribution", "offset", "expected"),
    [
        ("poisson", 0, 0),
        ("exponential", 0, 0),
        ("uniform", 0, -1),
        ("standard_normal", 0, -1),
        ("exponential", 50, -1),
    ],
)
def test_auto_bounds_clip_at_zero_only_if_the_target_is_concentrated_near_zero(
    distribution, offset, expected, rng
):
    y = offset + getattr(rng, distribution)(size=300).astype(float)

    model = make_regressor(method="mean").fit(None, y, y[:, None])

    assert model.predict(None, [[-1.0]]) == pytest.approx([expected])


def test_bounds_apply_in_evaluation_and_after_loading_and_can_change_after_fit(rng, tmp_path):
    _, y, outputs = make_regression_data(rng, 200)

    result = evaluate(make_regressor(method="mean", bounds=(None, 50)), None, y, outputs, folder=tmp_path)

    assert result.predictions.prediction.max() == 50
    assert load(tmp_path).predict_frame(None, outputs).prediction.max() == 50
    # A learner is scored on its unclipped outputs.
    assert result.table.rmse["learner_0"] < 0.2

    model = result.model.set_params(bounds=[49.5, None])
    assert model.predict(None, [[0.0] * 3, [99.0] * 3]) == pytest.approx([49.5, 99])


@pytest.mark.parametrize("bounds", [(2, 1), 0, "none", (0, "a"), (0, 1, 2), (np.nan, 1)])
def test_invalid_bounds_raise(bounds, rng):
    X, y, _ = make_regression_data(rng, 50)
    with pytest.raises(ValueError, match="bounds must be"):
        make_regressor([KNeighborsRegressor()], bounds=bounds).fit(X, y)
