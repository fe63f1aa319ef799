"""The hash of user code changes with every module that the code imports, and with no other."""

import importlib
import sys
from types import ModuleType

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from dynens import DynamicEnsembleRegressor, evaluate
from dynens.evaluation import Protocol
from dynens.pool.user_code import hash_user_code

SCORER_SOURCE = """
from sklearn.metrics import make_scorer
calls = []
def compute_score(y, predictions):
    from project.nested import constants
    calls.append(None)
    return constants.value
scorer = make_scorer(compute_score)
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Return a function that writes a module of the package `project`, which has a namespace subpackage."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "project/nested").mkdir(parents=True)
    (tmp_path / "project/__init__.py").touch()

    def write_source(name, source):
        (tmp_path / "project" / f"{name}.py").write_text(source)
        importlib.invalidate_caches()

    yield write_source
    unload_project()


def unload_project():
    for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
        del sys.modules[name]


def hash_in_new_process():
    unload_project()
    importlib.import_module("project.learner")
    return hash_user_code("project.learner")


@pytest.mark.parametrize(
    "source",
    [
        "import project.helper",
        "from project.helper import value",
        "from . import helper",
        "from .helper import *",
        "def fit():\n    from .helper import value",
        "def fit():\n    __import__('project.helper')",
        "import importlib\nhelper = importlib.import_module('project.' + 'helper')",
    ],
)
def test_hash_depends_on_indirect_imports_only(write_module, source):
    write_module("learner", source)
    write_module("helper", "import numpy, project.learner\nfrom .nested.constants import value")
    write_module("nested/constants", "value = 1")
    original_hash = hash_in_new_process()

    write_module("unrelated", "value = 2")
    assert hash_in_new_process() == original_hash
    importlib.import_module("project.helper")
    importlib.import_module("project.unrelated")
    assert hash_user_code("project.learner") == original_hash

    write_module("nested/constants", "value = 2")
    assert hash_in_new_process() != original_hash


@pytest.mark.parametrize(
    ("template", "is_hashed_before_edit"),
    [
        ("value = [{}]", True),
        ("VALUE = {}", False),
        ("class Learner:\n    def fit(self): return {}", False),
    ],
)
def test_code_that_was_edited_but_not_reloaded_has_another_hash(
    write_module, template, is_hashed_before_edit
):
    write_module("learner", template.format(1))
    importlib.import_module("project.learner")
    if is_hashed_before_edit:
        hash_user_code("project.learner")
    write_module("learner", template.format(2))
    assert hash_user_code("project.learner") != hash_in_new_process()


def test_imports_of_a_notebook_function_are_hashed(write_module, monkeypatch):
    notebook = ModuleType("notebook")
    exec("def fit():\n    from project import helper", vars(notebook))
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    write_module("helper", "value = 1")
    original_hash = hash_user_code("notebook")
    write_module("helper", "value = 2")
    assert hash_user_code("notebook") != original_hash


@pytest.mark.parametrize("new_value", [1, 2])
def test_splits_are_resumed_only_if_the_scorers_import_is_unchanged(
    write_module, tmp_path, monkeypatch, new_value
):
    def evaluate_in_new_process():
        unload_project()
        scorer = importlib.import_module("project.scoring").scorer
        X = np.arange(40.0)[:, None]
        model = DynamicEnsembleRegressor([Ridge()], "mean", cv=2, random_state=0)
        protocol = Protocol("kfold", folds=2)
        return evaluate(model, X, X[:, 0], eval=protocol, folder=tmp_path / "run", metric=scorer, refit=False)

    write_module("scoring", SCORER_SOURCE)
    write_module("nested/constants", "value = 1")
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr("dynens.runs.run_directory.RunDirectory.write_results")
        evaluate_in_new_process()
    write_module("nested/constants", f"value = {new_value}")

    result = evaluate_in_new_process()

    assert result.scores["mean"][result.metric]["values"] == [new_value, new_value]
    assert (result.fit_counts["fitted"] == 0) == (new_value == 1)
