"""The public names that the manual, saved models and run configs depend on."""

from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.utils.validation import validate_data

import dynens
from dynens.fusion import METHODS
from dynens.pool.encoded import Encoded

PUBLIC_NAMES = [
    "data.read_table",
    "data.builtin.paper",
    "data.builtin.regions",
    "data.builtin.bundled",
    "evaluation.Protocol",
    "pool.builtin.Encoded",
    "storage.objects.StandIn",
    "fusion.Method",
    "fusion.Fusion",
    "fusion.classic.Classic",
    "fusion.classic.selection.above",
    *dynens.__all__,
]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_is_importable(name):
    assert resolve_name(f"dynens.{name}").__name__ == name.rpartition(".")[2]


def test_every_method_class_is_exported_from_dynens_and_dynens_fusion():
    for method_class in METHODS.values():
        assert resolve_name(f"dynens.{method_class.__name__}") is method_class
        assert resolve_name(f"dynens.fusion.{method_class.__name__}") is method_class


def test_user_subclasses_can_override_constructors_and_fit():
    class CustomMethod(dynens.NeighborAccuracy):
        def __init__(self, k=5):
            super().__init__(k)

    class DerivedMethod(CustomMethod):
        pass

    class CustomLearner(Encoded):
        def fit(self, X, y, sample_weight=None, **kwargs):
            return super().fit(X, y, sample_weight, **kwargs)

    class ValidatingRegressor(dynens.DynamicEnsembleRegressor):
        def fit(self, X, y):
            validate_data(self, X, y)
            return super().fit(X, y)

    X = pd.DataFrame({"x": np.arange(60.0)})
    y = 2 * X.x
    model = ValidatingRegressor(
        [CustomLearner(LinearRegression())], DerivedMethod(), trainer={"max_epochs": 1}
    )

    model.fit(X, y)

    assert DerivedMethod().k == 5
    assert model.score(X, y) > 0.999
