"""Loading imports only the types that are trusted by default or by the user."""

import sys
from importlib import import_module

import numpy as np
import pytest
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from dynens import load
from dynens.storage.registry import is_trusted_by_default
from tests.storage.helpers import check_round_trip, edit_manifest, fit_model, make_numeric_data

USER_MODULE_SOURCE = """
import numpy as np, torch
from sklearn.base import BaseEstimator, ClassifierMixin
from dynens.fusion import Fusion, Method

class SignClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return self.classes_[(np.asarray(X)[:, 0] > 0).astype(int)]

class SoftmaxFusion(Fusion):
    slopes: torch.Tensor

    def weights(self, features, outputs):
        return (features[:, :1] * self.slopes).softmax(dim=1)

class SoftmaxMethod(Method):
    def __init__(self, scale=1.0):
        self.scale = scale

    def learn(self, oof):
        return SoftmaxFusion(self.scale * oof.mean(oof.losses))
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "user_code.py").write_text(USER_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("user_code")
    sys.modules.pop("user_code", None)


def clear_type_lists(manifest):
    for entry in (manifest["model"], *manifest["model"]["learners"]):
        entry["types"] = []


def test_user_classes_are_reported_and_not_imported_until_trusted(user_module, tmp_path):
    X, _ = make_numeric_data()
    directory = tmp_path / "model"
    learners = [("sign", user_module.SignClassifier()), ("bayes", GaussianNB())]
    model = fit_model(learners, method=user_module.SoftmaxMethod(scale=2.0))
    trusted = [user_module.SignClassifier, user_module.SoftmaxMethod, "user_code.SoftmaxFusion"]
    assert check_round_trip(model, directory, X, trusted=trusted).method.scale == 2.0
    del sys.modules["user_code"]

    pattern = r"'user_code.SignClassifier' in learner 'sign'.*trusted=.*--trust=user_code.SoftmaxFusion"
    with pytest.raises(ValueError, match=pattern):
        load(directory)
    with pytest.raises(ValueError, match=r"trusted=\['user_code.SoftmaxFusion', 'user_code.SoftmaxMethod'\]"):
        load(directory, "user_code.SignClassifier")

    edit_manifest(directory, clear_type_lists)
    with pytest.raises(ValueError, match=r"--trust=user_code.SignClassifier"):
        load(directory)
    assert "user_code" not in sys.modules


def test_unlisted_type_loads_if_it_is_trusted_by_default(tmp_path):
    """A type is unlisted if the skops version that saved it trusted it, and the installed one does not."""
    X, _ = make_numeric_data()
    model = fit_model([DecisionTreeClassifier()])
    model.save(tmp_path)
    edit_manifest(tmp_path, clear_type_lists)
    np.testing.assert_array_equal(load(tmp_path).predict(X), model.predict(X))


def test_error_for_an_unimportable_trusted_class_mentions_pythonpath(user_module, tmp_path):
    fit_model([("sign", user_module.SignClassifier())]).save(tmp_path / "model")
    del sys.modules["user_code"]
    sys.path.remove(str(tmp_path))
    with pytest.raises(ValueError, match=r"'sign' cannot be loaded.*user_code.*PYTHONPATH"):
        load(tmp_path / "model", ["user_code.SignClassifier"])


@pytest.mark.parametrize(
    "path",
    [
        "dynens.pool.cache.Cache",
        "sklearn.datasets._base.load_iris",
        "sklearn.pipeline.deepcopy",
        "sklearn.metrics._scorer.partial",
        "sklearn.tree._export.export_graphviz",
        "xgboost.core.DMatrix",
        "scipy.stats._continuous_distns.uniform_gen",
        "sklearn",
    ],
)
def test_no_library_is_trusted_entirely(path):
    assert not is_trusted_by_default(path)
