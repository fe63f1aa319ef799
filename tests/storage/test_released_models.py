"""The fixtures in tests/saved, which released versions wrote, load as complete and unchanged models."""

import json
from collections import defaultdict
from dataclasses import fields
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import SGDClassifier, SGDRegressor

from dynens import load
from dynens.data.schema import Column, Layout, Schema
from dynens.storage.directory import read_manifest
from dynens.storage.migrations import SKOPS_SCHEMA_FILENAME, Migrator, iter_instances
from dynens.storage.migrations.renamed_v3 import CLASS_PATH_TAGS
from dynens.storage.registry import LEARNERS, MODULES, RECORDS, get_import_path, import_object
from tests.saved import make
from tests.storage.helpers import TASK_METHOD_PAIRS, check_round_trip, make_numeric_data

FIXTURE_DIRECTORIES = sorted(path.parent for path in make.FIXTURES_DIRECTORY.glob("*/*/manifest.json"))
FORMAT_1_DIRECTORY = make.FIXTURES_DIRECTORY / "0.1.0"

parametrize_fixtures = pytest.mark.parametrize(
    "directory", FIXTURE_DIRECTORIES, ids=lambda directory: f"{directory.parent.name}/{directory.name}"
)


def read_expected(directory):
    """Return the content of a fixture's expected.json, with `X` as a DataFrame or a sparse matrix."""
    expected = json.loads((directory / "expected.json").read_text())
    is_frame = isinstance(expected["X"], dict)
    return expected | {"X": pd.DataFrame(expected["X"]) if is_frame else sparse.csr_array(expected["X"])}


def parse_json_objects(text):
    """Return every JSON object in `text`, at any depth."""
    json_objects = []

    def record_object(json_object):
        json_objects.append(json_object)
        return json_object

    json.loads(text, object_hook=record_object)
    return json_objects


def read_skops_class_paths(directory):
    paths = set()
    for skops_path in directory.glob("*.skops"):
        with ZipFile(skops_path) as archive:
            nodes = parse_json_objects(archive.read(SKOPS_SCHEMA_FILENAME))
        paths |= {f"{node['__module__']}.{node['__class__']}" for node in nodes if "__loader__" in node}
    return paths


def find_learner_instances(estimator):
    return [value for value in iter_instances(estimator) if get_import_path(type(value)) in LEARNERS.values()]


def get_field_names(cls):
    return {field.name for field in fields(cls)}


@pytest.fixture(scope="module")
def current_attribute_sets():
    """By class, the sets of attribute names that the current code creates, before and after `fit`.

    A class has several, as its attributes depend on the task and on its parameters.
    """
    attribute_sets = defaultdict(set)
    for fixture in (*make.fit_pool_fixtures(), *make.fit_pipeline_fixtures()):
        for learner in find_learner_instances(fixture.model):
            attribute_sets[type(learner)].add(frozenset(vars(learner)))
    return attribute_sets


@parametrize_fixtures
def test_fixture_reproduces_its_recorded_predictions(directory):
    expected = read_expected(directory)
    predictions = load(directory).predict_frame(expected["X"], expected["outputs"], weights=True)
    pd.testing.assert_frame_equal(predictions, pd.DataFrame(expected[make.PREDICTIONS_KEY]), atol=1e-6)


@parametrize_fixtures
def test_loaded_learners_have_exactly_the_attributes_of_new_ones(directory, current_attribute_sets):
    learners = find_learner_instances(load(directory))
    assert learners
    for learner in learners:
        assert set(vars(learner)) in current_attribute_sets[type(learner)], type(learner)


@parametrize_fixtures
def test_migrated_dataclasses_have_exactly_the_current_fields(directory):
    """The saved fields are checked, because in a loaded object a default would hide a missing one."""
    manifest = read_manifest(directory)
    migrator = Migrator(manifest["format"])
    migrator.migrate_manifest(manifest["model"])
    dataclass_paths = RECORDS | MODULES

    for node in parse_json_objects(json.dumps(manifest["model"])):
        if "fields" in node and node["type"] in dataclass_paths:
            cls = import_object(dataclass_paths[node["type"]])
            assert set(migrator.migrate_state(cls, node["fields"])) == get_field_names(cls), cls

    schema = manifest["model"]["schema"]
    if schema is not None:
        assert set(schema) == get_field_names(Schema)
        assert set(schema["layout"]) == get_field_names(Layout)
        for column in (*schema["features"], *schema["outputs"]):
            assert set(column) == {"name", *get_field_names(Column)}


@pytest.mark.parametrize(
    "name",
    [
        "0.1.0/classification-gate",
        "0.1.0/passive_aggressive_classifier",
        "0.1.0/pipelines",
        "0.1.0/trees_and_splines",
        "0.2.0/pipelines_regression",
        "0.2.0/pipelines_text",
    ],
)
def test_migrated_model_round_trips_in_the_current_format(name, tmp_path):
    directory = make.FIXTURES_DIRECTORY / name
    expected = read_expected(directory)
    check_round_trip(load(directory), tmp_path, expected["X"], expected["outputs"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["category_means", "trees_and_splines", "retired_defaults"])
def test_learners_of_an_older_sklearn_refit_without_warnings(name):
    X, y = make_numeric_data()
    assert load(FORMAT_1_DIRECTORY / name).fit(X, y).score(X, y) > 0.75


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name, sgd_class",
    [("passive_aggressive_classifier", SGDClassifier), ("passive_aggressive_regressor", SGDRegressor)],
)
def test_passive_aggressive_loads_as_sgd_that_refits_to_the_same_coefficients(name, sgd_class):
    expected = read_expected(FORMAT_1_DIRECTORY / name)
    loaded = load(FORMAT_1_DIRECTORY / name)

    refitted = clone(loaded).fit(expected["X"], expected["y"])

    pa1 = loaded.learners_["pa1"]
    pa2 = loaded.learners_["pa2"][-1]
    assert type(pa1) is type(pa2) is sgd_class
    assert (pa1.learning_rate, pa1.eta0) == ("pa1", 1.0)
    assert (pa2.learning_rate, pa2.eta0) == ("pa2", 0.05)
    assert vars(pa1).keys() == vars(refitted.learners_["pa1"]).keys()
    np.testing.assert_allclose(refitted.learners_["pa1"].coef_, pa1.coef_)
    np.testing.assert_allclose(refitted.learners_["pa2"][-1].coef_, pa2.coef_)


def test_fixtures_cover_every_registry_tag():
    manifests = "".join((directory / "manifest.json").read_text() for directory in FIXTURE_DIRECTORIES)
    # "one_thread" is only a base class.
    tags = {*LEARNERS, *MODULES} - {"one_thread"}
    assert [tag for tag in tags if f'"type": "{tag}"' not in manifests] == []
    assert "dynens.storage.objects.StandIn" in manifests


def test_fixtures_cover_every_method():
    fixture_names = {directory.name for directory in FIXTURE_DIRECTORIES}
    assert {f"{task}-{name}" for task, name in TASK_METHOD_PAIRS} <= fixture_names, "run make.py"


def test_format_2_fixtures_hold_every_learner_class_by_path():
    directories = (make.FIXTURES_DIRECTORY / "0.2.0").glob("pipelines_*")
    paths = set().union(*map(read_skops_class_paths, directories))
    assert {CLASS_PATH_TAGS[path] for path in paths & CLASS_PATH_TAGS.keys()} == set(CLASS_PATH_TAGS.values())
    assert set(CLASS_PATH_TAGS.values()) <= LEARNERS.keys()
