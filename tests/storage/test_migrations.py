"""The migration index, and the individual migrations."""

import json
from functools import partial
from inspect import signature

import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LassoCV, LogisticRegression, LogisticRegressionCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils import all_estimators

from dynens import load
from dynens.pool.encoded import Encoded
from dynens.storage.directory import FORMAT, read_manifest
from dynens.storage.migrations import MIGRATION_INDEX, Migrator
from dynens.storage.migrations.from_v1 import RETIRED_DEFAULTS
from dynens.storage.migrations.renamed_v3 import RENAMED_FIELDS
from dynens.storage.objects import dump_objects, load_objects
from dynens.storage.registry import CLASS_PATHS, LEARNERS, get_import_path, import_object
from dynens.storage.serialization import Deserializer, Serializer
from tests.saved.make import FIXTURES_DIRECTORY
from tests.storage.helpers import edit_manifest, fit_model

SWAPPED_NAMES = {"first_": "second_", "second_": "first_"}


class UserClassifier(GaussianNB):
    def __init__(self, on_error="ignore"):
        super().__init__()
        self.on_error = on_error


class UserEstimator(BaseEstimator):
    def __init__(self, alphas="ignore"):
        self.alphas = alphas


class UserLogisticRegression(LogisticRegression):
    def __init__(self, C=2):
        super().__init__(C=C)


class UserEncoded(Encoded):
    pass


def load_in_format(value, saved_format):
    """Save `value` with skops, and load it as if the file were in `saved_format`."""
    content, type_paths = dump_objects([value])
    return load_objects(content, type_paths, pytest.fail, Migrator(saved_format))[0]


def make_learner_to_rename(cls):
    learner = cls(GaussianNB())
    learner.first_ = 1
    learner.second_ = 2
    return learner


def test_every_earlier_format_has_a_migration():
    assert list(MIGRATION_INDEX) == list(range(1, FORMAT))


def test_save_writes_the_current_format(model_directory):
    assert read_manifest(model_directory)["format"] == FORMAT == 3


def test_renamed_fields_has_known_tags_and_distinct_new_names():
    assert RENAMED_FIELDS.keys() <= {*CLASS_PATHS, "schema", "column", "layout"}
    for tag, new_names in RENAMED_FIELDS.items():
        assert len(set(new_names.values())) == len(new_names), tag


@pytest.mark.parametrize("saved_format, expected", [(1, (2, 1)), (2, (2, 1)), (3, (1, 2))])
def test_learner_attributes_in_a_manifest_are_renamed_simultaneously(saved_format, expected, monkeypatch):
    monkeypatch.setitem(RENAMED_FIELDS, "encoded", SWAPPED_NAMES)
    serializer = Serializer({})
    # This class inherits the renames of "encoded".
    node = serializer.serialize(make_learner_to_rename(import_object(LEARNERS["neighbors"])))

    learner = Deserializer({}, serializer.objects, [], Migrator(saved_format)).deserialize(node)

    assert (learner.first_, learner.second_) == expected


@pytest.mark.parametrize("cls", [Encoded, UserEncoded])
@pytest.mark.parametrize("saved_format, expected", [(1, (2, 1)), (2, (2, 1)), (3, (1, 2))])
def test_learner_attributes_in_a_skops_file_are_renamed_once(cls, saved_format, expected, monkeypatch):
    monkeypatch.setitem(RENAMED_FIELDS, "encoded", SWAPPED_NAMES)
    shared_learner = make_learner_to_rename(cls)
    bound_method = make_learner_to_rename(Encoded).predict
    function = partial(max, default=make_learner_to_rename(cls))
    pipeline = make_pipeline(FunctionTransformer(bound_method, function), shared_learner)

    pipeline, shared_learner = load_in_format([pipeline, shared_learner], saved_format)

    assert pipeline[1] is shared_learner
    for learner in (shared_learner, pipeline[0].func.__self__, pipeline[0].inverse_func.keywords["default"]):
        assert (learner.first_, learner.second_) == expected


def test_dataclass_fields_are_renamed_before_construction(monkeypatch):
    cls = import_object(CLASS_PATHS["scale"])
    first_name, second_name, *_ = signature(cls).parameters
    monkeypatch.setitem(RENAMED_FIELDS, "scale", {"old_name": first_name, first_name: second_name})
    node = {"type": "scale", "fields": {"old_name": 1.0, first_name: 2.0}}

    assert Deserializer({}, [], [], Migrator(2)).deserialize(node) == cls(1.0, 2.0)


def test_schema_fields_are_renamed(monkeypatch):
    monkeypatch.setitem(RENAMED_FIELDS, "schema", {"layout": "new_layout", "features": "new_features"})
    monkeypatch.setitem(RENAMED_FIELDS, "layout", {"percent": "new_percent"})
    monkeypatch.setitem(RENAMED_FIELDS, "column", {"kind": "new_kind"})
    model_section = read_manifest(FIXTURES_DIRECTORY / "0.1.0" / "members")["model"]

    Migrator(1).migrate_manifest(model_section)

    assert model_section["schema"]["new_layout"]["new_percent"] is None
    assert model_section["schema"]["new_features"][0]["new_kind"] == "number"


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_class_paths_follow_the_registry(release, monkeypatch):
    new_path = get_import_path(UserEncoded)
    monkeypatch.setitem(CLASS_PATHS, "encoded", new_path)
    directory = FIXTURES_DIRECTORY / release / "pipelines"

    with pytest.raises(ValueError, match=f"--trust={new_path}"):
        load(directory)
    assert type(load(directory, [new_path]).learners_["encoded"][0]) is UserEncoded


def test_library_upgrade_does_not_change_parameters(tmp_path):
    def set_older_versions(manifest):
        manifest["versions"] = dict.fromkeys(manifest["versions"], "0.0.1")

    fit_model([("custom", UserClassifier(on_error="warn"))]).save(tmp_path)
    edit_manifest(tmp_path, set_older_versions)

    loaded = load(tmp_path, [UserClassifier])

    assert loaded.learners_["custom"].on_error == "warn"
    assert loaded.get_params()["custom__on_error"] == "warn"


@pytest.mark.parametrize(
    "estimator, saved_format, name, expected",
    [
        (LassoCV(alphas="warn"), 1, "alphas", LassoCV().alphas),
        (LassoCV(alphas=7), 1, "alphas", 7),
        (LogisticRegression(C=1.0), 1, "C", LogisticRegression().C),
        (LogisticRegression(C=3.0), 1, "C", 3.0),
        (LogisticRegressionCV(Cs=[1, 10]), 1, "Cs", [1, 10]),
        (OneHotEncoder(handle_unknown="warn"), 1, "handle_unknown", "warn"),
        (UserClassifier(on_error="warn"), 1, "on_error", "warn"),
        (UserEstimator(alphas="warn"), 1, "alphas", "warn"),
        (UserLogisticRegression(C=1), 1, "C", 1),
        # 0.2.0 required scikit-learn 1.10, in which this value is the user's choice and not a default.
        (LogisticRegression(C=1.0), 2, "C", 1.0),
    ],
)
def test_only_retired_sklearn_defaults_in_format_1_are_replaced(estimator, saved_format, name, expected):
    assert getattr(load_in_format(estimator, saved_format), name) == expected


def test_retired_defaults_name_sklearn_parameters_with_other_defaults():
    estimator_classes = dict(all_estimators())
    for class_name, retired_defaults in RETIRED_DEFAULTS.items():
        parameters = signature(estimator_classes[class_name]).parameters
        for name, retired_default in retired_defaults.items():
            assert parameters[name].default != retired_default, (class_name, name)


def test_format_2_fixtures_were_saved_with_sklearn_1_10():
    """The migration from format 2 relies on this: it does not convert scikit-learn's objects."""
    for path in (FIXTURES_DIRECTORY / "0.2.0").glob("*/manifest.json"):
        manifest = json.loads(path.read_text())
        assert (manifest["format"], manifest["versions"]["scikit-learn"]) == (2, "1.10.0")


def test_a_user_subclass_keeps_its_old_attribute_names_as_well():
    state = Migrator(2).migrate_state(UserEncoded, {"rows": 50})
    assert state == {"rows": 50, "max_samples": 50}
