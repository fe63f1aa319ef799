"""A dynens estimator inside a skops file: another model's, or one that the user writes."""

import copy
import json
import pickle
import sys
import threading
from io import BytesIO
from zipfile import ZipFile

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skops.io.exceptions import UntrustedTypesFoundException

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, load
from dynens.fusion import METHODS
from dynens.storage.migrations import SKOPS_SCHEMA_FILENAME
from dynens.storage.registry import ESTIMATOR_PATHS, get_import_path
from tests.storage.helpers import (
    TASK_METHOD_PAIRS,
    check_round_trip,
    edit_manifest,
    fit_model,
    make_numeric_data,
    make_table,
)

X, Y = make_numeric_data()
CLASSIFIER_PATH = get_import_path(DynamicEnsembleClassifier)


class CustomBayes(GaussianNB):
    pass


class CustomMean(METHODS["mean"]):
    pass


class LockedClassifier(DynamicEnsembleClassifier):
    def __getstate__(self):
        return {name: value for name, value in super().__getstate__().items() if name != "lock"}


def make_inner_model(learner=None, method="stacking", **params):
    learners = [("first", learner or GaussianNB()), ("logistic", LogisticRegression())]
    return DynamicEnsembleClassifier(learners, method, **({"cv": 0.4, "random_state": 0} | params))


def reload_with_skops(estimator, trusted=()):
    return skops.io.loads(skops.io.dumps(estimator), [*ESTIMATOR_PATHS, *trusted])


def replace_in_schema(content, old, new):
    """Return the skops file `content` with the text `old` replaced in its schema."""
    buffer = BytesIO()
    with ZipFile(BytesIO(content)) as source, ZipFile(buffer, "w") as destination:
        assert old.encode() in source.read(SKOPS_SCHEMA_FILENAME)
        for name in source.namelist():
            data = source.read(name)
            is_schema = name == SKOPS_SCHEMA_FILENAME
            destination.writestr(name, data.replace(old.encode(), new.encode()) if is_schema else data)
    return buffer.getvalue()


WRAPPERS = {
    "plain": lambda inner: inner,
    "pipeline": lambda inner: make_pipeline(StandardScaler(), inner),
    "search": lambda inner: GridSearchCV(inner, {"method": [METHODS["mean"](), "stacking"]}, cv=2),
    "two_levels": lambda inner: make_inner_model(inner, "mean"),
}


@pytest.mark.parametrize("cv", [0.4, "prefit"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_nested_estimator_round_trips_and_refits(wrapper, cv, tmp_path):
    learner = WRAPPERS[wrapper](make_inner_model())
    if cv == "prefit":
        learner.fit(X[:60], Y[:60])
    model = fit_model([("inner", learner)], X[60:], Y[60:], cv=cv)

    loaded = check_round_trip(model, tmp_path, X)

    refitted = clone(loaded).fit(X[60:], Y[60:])
    np.testing.assert_allclose(refitted.predict_proba(X), model.predict_proba(X), atol=1e-6)


def test_nested_estimator_keeps_its_prefit_learners_and_drops_its_cache_directory(tmp_path):
    inner = DynamicEnsembleClassifier(
        [GaussianNB().fit(X, Y)], "mean", cv="prefit", cache_dir=tmp_path / "cache"
    )
    model = fit_model([("inner", inner)])

    loaded = check_round_trip(model, tmp_path / "model", X)

    assert loaded.learners_["inner"].cache_dir is None
    np.testing.assert_allclose(clone(loaded).fit(X, Y).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    "task, method",
    [
        pair if pair[1] in ("stacking", "knora_u") else pytest.param(*pair, marks=pytest.mark.slow)
        for pair in TASK_METHOD_PAIRS
    ],
)
def test_method_round_trips_through_skops_with_one_trusted_type(task, method):
    params = {"cv": 0.6, "trainer": {"max_epochs": 1}, "random_state": 0}
    if task == "classification":
        model = DynamicEnsembleClassifier([GaussianNB(), LogisticRegression()], method, **params).fit(X, Y)
    else:
        model = DynamicEnsembleRegressor([Ridge(), Ridge(50)], method, **params).fit(X, X[:, 0] + Y)

    loaded = skops.io.loads(skops.io.dumps(model), [get_import_path(type(model))])

    options = {"weights": True, "coverage": 0.8}
    pd.testing.assert_frame_equal(
        loaded.predict_frame(X, **options), model.predict_frame(X, **options), check_exact=True
    )


def test_default_pool_in_a_pipeline_round_trips_through_skops_with_one_trusted_type():
    table, labels = make_table()
    table["note"] = [f"order {index} is {label}" for index, label in enumerate(labels)]
    model = DynamicEnsembleClassifier(method="stacking", cv=0.4, random_state=0)
    pipeline = make_pipeline(FunctionTransformer(), model).fit(table, labels)
    content = skops.io.dumps(pipeline)

    loaded = skops.io.loads(content, [CLASSIFIER_PATH])

    np.testing.assert_array_equal(loaded.predict_proba(table), pipeline.predict_proba(table))
    assert loaded.classes_.tolist() == ["ham", "spam"]
    assert loaded[-1].feature_names_in_.tolist() == table.columns.tolist()


def test_unfitted_estimator_round_trips_through_skops():
    weights = {False: 1, True: 3}
    model = make_inner_model(LogisticRegression(class_weight=weights), METHODS["neighbor_acc"](k=3))
    loaded = reload_with_skops(model, ["dynens.storage.objects.StandIn"])
    assert (loaded.method.k, loaded.learners[0][1].class_weight) == (3, weights)
    assert not hasattr(loaded, "model_")


@pytest.mark.parametrize(
    "inner, custom_class",
    [
        (make_inner_model(CustomBayes()), CustomBayes),
        (make_inner_model(method=CustomMean()), CustomMean),
        (LockedClassifier([GaussianNB()], "mean", cv=0.4), LockedClassifier),
    ],
)
def test_nested_custom_class_requires_trust(inner, custom_class, tmp_path):
    path = get_import_path(custom_class)
    model = fit_model([("inner", inner)])

    check_round_trip(model, tmp_path, X, trusted=[path])
    np.testing.assert_array_equal(reload_with_skops(model, [path]).predict_proba(X), model.predict_proba(X))

    with pytest.raises(UntrustedTypesFoundException, match=path):
        reload_with_skops(model)
    with pytest.raises(ValueError, match=f"--trust={path}"):
        load(tmp_path)

    def clear_types(manifest):
        for entry in (manifest["model"], *manifest["model"]["learners"]):
            entry["types"] = []

    edit_manifest(tmp_path, clear_types)
    with pytest.raises(ValueError, match=f"--trust={path}"):
        load(tmp_path)


def test_class_that_only_the_embedded_manifest_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "unlisted_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    path = get_import_path(CustomMean)
    content = skops.io.dumps(make_inner_model(method=CustomMean()).fit(X, Y))

    with pytest.raises(ValueError, match="unlisted_module"):
        skops.io.loads(replace_in_schema(content, path, "unlisted_module.Method"), [CLASSIFIER_PATH, path])

    assert "unlisted_module" not in sys.modules


def test_newer_embedded_format_is_rejected():
    state = make_inner_model().__getstate__()
    embedded_state = state["_embedded_state"]
    embedded_state["manifest"] = json.dumps(json.loads(embedded_state["manifest"]) | {"format": 99})
    with pytest.raises(ValueError, match="format 99"):
        DynamicEnsembleClassifier().__setstate__(state)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(cloudpickle.dumps(model))]
)
def test_copy_and_pickle_keep_what_saving_omits(duplicate, tmp_path):
    learner = make_pipeline(FunctionTransformer(lambda values: 2 * values), GaussianNB())
    model = LockedClassifier([learner], "mean", cv=0.4, cache_dir=tmp_path).fit(X, Y)
    model.lock = threading.Lock()

    copied = duplicate(model)

    np.testing.assert_array_equal(copied.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(copied.outputs_, model.outputs_)
    assert copied.cache_dir == tmp_path
