"""Cache keys: library code is identified by its version, and user code only by its `cache_version`."""

import functools
import importlib
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dynens import DynamicEnsembleRegressor, evaluate
from dynens.pool.builtin import make_strong_pool
from dynens.pool.cloning import clone_with_seed
from dynens.pool.fingerprint import _get_library_version, compute_fingerprint

X = np.arange(60.0)[:, None]
LEARNER_TEMPLATE = """
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
{module_statement}
class ConstantRegressor(RegressorMixin, BaseEstimator):
    {class_statement}
    def fit(self, X, y):
        from helper import value
        self.value_ = value
        return self
    def predict(self, X):
        return np.full(len(X), self.value_)
"""


def write_distribution(directory, name, version, install_type, file_hash=""):
    """Write the metadata of a distribution that consists of the module `name`.

    Args:
        install_type: "index", "direct" (built from a source directory), "editable", or "egg-info" (the
            metadata that setuptools leaves in a source checkout).
    """
    metadata = f"Name: {name}\nVersion: {version}\n"
    if install_type == "egg-info":
        metadata_directory = directory / f"{name}.egg-info"
        files = {"PKG-INFO": metadata, "SOURCES.txt": f"{name}.py"}
    else:
        metadata_directory = directory / f"{name}-{version}.dist-info"
        installed_file = f"__editable__.{name}.pth" if install_type == "editable" else f"{name}.py"
        files = {"METADATA": metadata, "RECORD": f"{installed_file},{file_hash},"}
    if install_type == "direct":
        files["direct_url.json"] = json.dumps({"url": directory.as_uri(), "dir_info": {}})
    metadata_directory.mkdir()
    for filename, content in files.items():
        (metadata_directory / filename).write_text(content)


@pytest.fixture
def predict_after_edit(tmp_path, monkeypatch):
    """Return a function that edits a learner's helper module to predict `value`, and fits with a cache.

    The function returns the prediction, which is an earlier `value` after a cache hit.
    """
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    module_name = tmp_path.name

    def predict_value(value, class_statement="pass", module_statement="", **distribution_params):
        directory = tmp_path / f"source_{value}"
        directory.mkdir()
        sys.path.insert(0, str(directory))
        source = LEARNER_TEMPLATE.format(class_statement=class_statement, module_statement=module_statement)
        (directory / f"{module_name}.py").write_text(source)
        (directory / "helper.py").write_text(f"value = {value}")
        if distribution_params:
            write_distribution(directory, module_name, **distribution_params)

        # Simulate a new process.
        sys.modules.pop(module_name, None)
        sys.modules.pop("helper", None)
        _get_library_version.cache_clear()

        learner = importlib.import_module(module_name).ConstantRegressor()
        model = DynamicEnsembleRegressor([learner], "mean", cache_dir=tmp_path / "cache", random_state=0)
        return round(model.fit(X, X[:, 0]).predict(X)[0])

    return predict_value


def test_unversioned_user_learner_is_always_refitted(predict_after_edit, tmp_path):
    assert predict_after_edit(1) == 1
    assert predict_after_edit(2) == 2
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("install_type", ["editable", "egg-info"])
def test_editable_install_is_user_code(predict_after_edit, install_type):
    assert predict_after_edit(1, version="1.0", install_type=install_type) == 1
    assert predict_after_edit(2, version="1.0", install_type=install_type) == 2


def test_learner_is_cached_until_cache_version_changes(predict_after_edit):
    assert predict_after_edit(1, "cache_version = 1") == 1
    assert predict_after_edit(2, "cache_version = 1  # edited") == 1
    assert predict_after_edit(3, "cache_version = 2") == 3


def test_library_in_any_directory_is_cached_until_its_version_changes(predict_after_edit):
    assert predict_after_edit(1, version="1", install_type="index") == 1
    assert predict_after_edit(2, version="1", install_type="index") == 1
    assert predict_after_edit(3, version="2", install_type="index") == 3


def test_library_built_from_directory_is_cached_until_its_files_change(predict_after_edit):
    predict = functools.partial(
        predict_after_edit, module_statement="__version__ = '1'", version="1", install_type="direct"
    )
    assert predict(1, file_hash="sha256=aaaa") == 1
    assert predict(2, file_hash="sha256=aaaa") == 1
    assert predict(3, file_hash="sha256=bbbb") == 3


def test_pipeline_cache_version_covers_its_steps(tmp_path):
    def count_cache_hits(cache_version):
        pipeline = make_pipeline(FunctionTransformer(scale_features), Ridge())
        pipeline.cache_version = cache_version
        model = DynamicEnsembleRegressor([pipeline], "mean", cache_dir=tmp_path, random_state=0)
        return evaluate(model, X, X[:, 0]).fit_counts["cached"]

    assert [count_cache_hits(cache_version) for cache_version in (1, 1, 2)] == [0, 6, 0]


def scale_features(X):
    return 2 * X


@functools.cache
def return_memoized_input(X):
    return X


class VersionedRidge(Ridge):
    cache_version = 1


class VersionedRidgeSubclass(VersionedRidge):
    pass


def test_cache_version_is_not_inherited_and_instance_can_override_it():
    def hash_learner(learner):
        return compute_fingerprint(clone_with_seed(make_pipeline(learner), 0))

    overriding_learner = VersionedRidge()
    overriding_learner.cache_version = 2
    assert hash_learner(VersionedRidge()).is_persistent
    assert hash_learner(overriding_learner).is_persistent
    assert hash_learner(overriding_learner) != hash_learner(VersionedRidge())
    assert not hash_learner(VersionedRidgeSubclass()).is_persistent


@pytest.mark.parametrize(
    "user_code",
    [
        functools.wraps(np.sum)(lambda X: X),
        scale_features,
        return_memoized_input,
        functools.partial(scale_features),
        {scale_features},
        lambda X: X,
    ],
)
def test_user_code_is_detected_inside_wrappers_and_containers(user_code):
    assert not compute_fingerprint(make_pipeline(FunctionTransformer(user_code), Ridge())).is_persistent


def test_builtin_and_library_learners_are_persistent():
    library_learner = make_pipeline(FunctionTransformer(np.log1p), Ridge())
    assert compute_fingerprint(make_strong_pool(is_classification=True), library_learner).is_persistent


def test_closures_with_same_name_are_distinguished_even_if_unpicklable():
    def make_closure(value):
        return lambda: value

    assert compute_fingerprint(make_closure(1)) == compute_fingerprint(make_closure(1))
    assert compute_fingerprint(make_closure(1)) != compute_fingerprint(make_closure(2))
    assert compute_fingerprint(make_closure(threading.Lock())) != compute_fingerprint(
        make_closure(threading.Lock())
    )


def test_unpickling_cached_learner_does_not_modify_class_in_main():
    script = """
import pickle
from dynens.pool.cache import serialize_object
global_value = 1
class UserLearner:
    def fit(self):
        return global_value
pickle.loads(serialize_object(UserLearner())["pickle"].data)
global_value = 5
print(UserLearner().fit())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "5\n"
