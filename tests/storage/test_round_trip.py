"""A saved and loaded model equals the original."""

import datetime
import json
import pkgutil
import re
import subprocess
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    BaggingClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV, PredefinedSplit, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, SplineTransformer, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from dynens import DynamicEnsembleClassifier, load
from dynens.estimators import ESTIMATORS
from dynens.fusion import METHODS, Fitted, Fusion, NeighborAccuracy
from dynens.fusion.base import SequentialFusion, SinglePassFusion
from dynens.fusion.gate.method import MIN_SAMPLES
from dynens.fusion.module import CachingModule, IndexedModule
from dynens.pool.builtin import BUILTIN_POOLS, make_builtin_pool
from dynens.pool.encoded import Encoded
from dynens.preprocessing.encoding import TableEncoder
from dynens.storage.directory import MANIFEST_FILENAME
from dynens.storage.migrations import Migrator
from dynens.storage.objects import StandIn, dump_objects, load_objects
from dynens.storage.registry import LEARNERS, MODULES, get_import_path, import_object, is_trusted_by_default
from tests.storage.helpers import (
    N_SAMPLES,
    TASK_METHOD_PAIRS,
    check_round_trip,
    edit_manifest,
    fit_model,
    make_numeric_data,
    make_table,
    read_files,
)

# Saves the predictions of each model in a directory, and prints the slow imports that this needed.
PREDICT_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from dynens import load

directory = Path(sys.argv[1])
inputs = np.load(directory / "inputs.npz")
for path in directory.glob("*-*"):
    predictions = load(path).predict_frame(inputs["X"], inputs.get(path.name.split("-")[0]), weights=True)
    np.save(path / "predictions.npy", predictions.to_numpy(float))
print(*{"skops", "lightning", "hydra"} & set(sys.modules))
"""


def find_subclasses(cls):
    """Return `cls` and all of its direct and indirect subclasses."""
    return {cls}.union(*map(find_subclasses, cls.__subclasses__()))


def make_numeric_pipeline(X, *steps):
    """Return a Pipeline that applies `steps` to the three numeric columns of `make_table`."""
    return make_pipeline(make_column_transformer(("passthrough", X.columns[:3])), *steps)


def test_every_method_predicts_identically_in_a_new_process_without_skops_or_lightning(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(MIN_SAMPLES + 50, 5))
    targets = {"classification": X[:, :3].argmax(axis=1), "regression": X[:, 0] * X[:, 1]}
    logits = torch.tensor(X[:, None, :3] + rng.normal(size=(len(X), 4, 3)))
    outputs = {
        "classification": logits.softmax(dim=2).numpy(),
        "regression": targets["regression"][:, None] + rng.normal(size=(len(X), 4)),
    }
    n_test_samples = 30
    X_test = X[:n_test_samples]
    test_outputs = {task: task_outputs[:n_test_samples] for task, task_outputs in outputs.items()}
    np.savez(tmp_path / "inputs.npz", X=X_test, **test_outputs)
    expected = {}
    for task, name in TASK_METHOD_PAIRS:
        train = slice(n_test_samples, None if name == "gate" else 150)
        method = METHODS[name](list(range(outputs[task].shape[1]))) if name == "cascade" else name
        model = ESTIMATORS[task]("precomputed", method, trainer={"max_epochs": 2}, random_state=0)
        model.fit(X[train], targets[task][train], outputs[task][train]).save(tmp_path / f"{task}-{name}")
        expected[f"{task}-{name}"] = model.predict_frame(X_test, test_outputs[task], weights=True)
        # Once per task, also cover the default pool.
        if name == "mean":
            model = ESTIMATORS[task](None, name, cv=0.3).fit(X[train], targets[task][train])
            model.save(tmp_path / f"strong-{task}")
            expected[f"strong-{task}"] = model.predict_frame(X_test, weights=True)

    process = subprocess.run([sys.executable, "-c", PREDICT_SCRIPT, tmp_path], capture_output=True, text=True)

    assert (process.returncode, process.stdout.strip(), process.stderr) == (0, "", "")
    for name, predictions in expected.items():
        actual = np.load(tmp_path / name / "predictions.npy")
        np.testing.assert_array_equal(actual, predictions.to_numpy(float), name)


@pytest.mark.parametrize(
    "package, base_class, registry",
    [("fusion", Fitted, MODULES), ("pool", BaseEstimator, LEARNERS)],
    ids=["fusion", "pool"],
)
def test_every_serializable_class_has_a_registry_tag(package, base_class, registry):
    prefix = f"dynens.{package}."
    for module in pkgutil.walk_packages(import_module(f"dynens.{package}").__path__, prefix):
        import_module(module.name)
    concrete_classes = find_subclasses(base_class) - {
        CachingModule,
        Fitted,
        Fusion,
        IndexedModule,
        SequentialFusion,
        SinglePassFusion,
    }
    paths = {get_import_path(cls) for cls in concrete_classes if cls.__module__.startswith(prefix)}

    assert paths - set(registry.values()) == set(), "add them to dynens/storage/registry.py"
    assert all(get_import_path(import_object(path)) == path for path in registry.values())


@pytest.mark.parametrize("task", ESTIMATORS)
@pytest.mark.parametrize("pool", BUILTIN_POOLS)
def test_built_in_pools_round_trip_under_registry_tags(pool, task, tmp_path):
    if pool == "boosters":
        pytest.importorskip("catboost")
    X, labels = make_table()
    X["town"] = [f"town {index % 35}" for index in range(len(X))]
    learners = dict(list(make_builtin_pool(pool, task).items())[:8])
    for learner in learners.values():
        size_params = [key for key in learner.get_params() if key.endswith(("n_estimators", "max_iter"))]
        learner.set_params(**dict.fromkeys(size_params, 3))
    model = ESTIMATORS[task](learners, "mean", cv=0.4).fit(X, labels if task == "classification" else X.a)

    check_round_trip(model.set_params(learners=pool), tmp_path, X)

    dynens_paths = re.findall(r"dynens\.[\w.]+", (tmp_path / "manifest.json").read_text())
    assert set(dynens_paths) <= {get_import_path(StandIn)}


@pytest.mark.filterwarnings("ignore")
def test_common_sklearn_pipelines_load_without_trusted(tmp_path):
    X, y = make_table()
    X["note"] = np.where(X.a > 0, "good stuff", "bad stuff")
    X["when"] = pd.Timestamp("2024-01-01")
    X["size"] = pd.array(np.where(X.b > 0, "big", None), dtype="string")
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include=np.number)),
        (OneHotEncoder(handle_unknown="ignore"), X.select_dtypes("category").columns),
        (TfidfVectorizer(), "note"),
    )
    selector = make_column_transformer(("passthrough", ["a", "color"])).set_output(transform="pandas")
    with config_context(enable_metadata_routing=True):
        routed_learner = LogisticRegression().set_fit_request(sample_weight=True)
    search = GridSearchCV(DecisionTreeClassifier(), {"max_depth": [1, None]}, scoring="roc_auc")
    learners = [
        make_numeric_pipeline(X, routed_learner),
        make_pipeline(preprocessor, LogisticRegression(class_weight={"spam": 3, "ham": 1})),
        make_pipeline(selector, HistGradientBoostingClassifier(max_iter=3)),
        make_pipeline(TableEncoder(), LinearSVC()),
        make_numeric_pipeline(X, SelectKBest(k=2), FunctionTransformer(np.tanh), SGDClassifier()),
        make_numeric_pipeline(X, SplineTransformer(), CalibratedClassifierCV(LinearSVC(), cv=2)),
        make_numeric_pipeline(X, search),
        make_numeric_pipeline(X, GradientBoostingClassifier(n_estimators=2)),
        make_numeric_pipeline(X, GaussianProcessClassifier(optimizer=None)),
    ]

    loaded = check_round_trip(fit_model(learners, X, y), tmp_path, X)

    np.testing.assert_array_equal(clone(loaded).fit(X, y).predict_proba(X), loaded.predict_proba(X))


@pytest.mark.parametrize("labels", [["ham", "spam"], [False, True], [10, 20]], ids=str)
def test_boosters_round_trip_without_pickle(labels, tmp_path):
    xgboost, lightgbm, catboost = map(pytest.importorskip, ("xgboost", "lightgbm", "catboost"))
    X, _ = make_table()
    y = np.array(labels)[make_numeric_data()[1]]
    class_weight = dict(zip(labels, [1, 3]))
    learners = {
        "xgb": xgboost.XGBClassifier(n_estimators=3, enable_categorical=True, scale_pos_weight=3),
        "lgb": lightgbm.LGBMClassifier(n_estimators=3, class_weight=class_weight, verbose=-1),
        "cat": catboost.CatBoostClassifier(
            3, cat_features=["color"], class_weights=class_weight, verbose=0, allow_writing_files=False
        ),
        "pipeline": make_pipeline(TableEncoder(), xgboost.XGBClassifier(n_estimators=3)),
        "encoded": Encoded(lightgbm.LGBMClassifier(n_estimators=3, verbose=-1)),
    }

    loaded = check_round_trip(fit_model(learners, X, y), tmp_path, X)

    assert loaded.learners_.lgb.class_weight == class_weight
    np.testing.assert_array_equal(clone(loaded).fit(X, y).predict_proba(X), loaded.predict_proba(X))

    unpickled_classes = []

    def record_unpickling(event, arguments):
        if event == "pickle.find_class":
            unpickled_classes.append(arguments)

    sys.addaudithook(record_unpickling)
    load(tmp_path).predict(X)
    assert not unpickled_classes


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-1, 1], dtype=np.int8),
        np.array([2**63 + 1, 2**63 + 2], dtype=np.uint64),
        np.array([1, 2], dtype=np.float32),
        np.array([False, True]),
        np.array(["007", "NA"]),
        np.array(["=é", "名"], dtype=object),
        np.array([b"a", b"b"]),
        np.array(["2024-01-01", "2024-06-01"], dtype="datetime64[s]"),
        np.array([datetime.date(2024, 1, 1), datetime.date(2024, 6, 1)]),
        pd.Categorical(["high", "low"]),
        pd.cut([1, 3], [0, 2, 4]),
    ],
    ids=str,
)
def test_labels_keep_their_type(labels, tmp_path):
    X, y = make_numeric_data()
    outputs = 1 / (1 + np.exp(-X[:, :2]))
    model = DynamicEnsembleClassifier("precomputed", "mean", threshold=0.3, positive=labels[0])

    loaded = check_round_trip(model.fit(X, labels[y], outputs), tmp_path, X, outputs)

    np.testing.assert_array_equal(loaded.classes_, model.classes_, strict=True)
    assert [type(label) for label in loaded.classes_] == [type(label) for label in model.classes_]
    assert (loaded.threshold_, loaded.positive) == (0.3, labels[0])


@pytest.mark.parametrize(
    "value",
    [
        {False: 1, True: 3},
        {1: "number", "1": "text", None: 0, (1, 2): 0},
        pd.Index(["a", "b"], name="columns"),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
        pd.Series([0.5, np.nan], index=["a", "b"], name="means"),
        pd.Series(pd.Categorical(["b", "a"], ["b", "a", "c"], ordered=True)),
        pd.DataFrame({"n": pd.array([1, None], "Int64"), 2: pd.to_datetime(["2024-01-01", None], utc=True)}),
        np.array(["a", pd.NA], dtype=object),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_that_skops_does_not_support_round_trip(value):
    transformer = FunctionTransformer(kw_args={"value": value})
    content, type_paths = dump_objects([transformer])

    loaded_value = load_objects(content, type_paths, pytest.fail, Migrator())[0].kw_args["value"]

    assert type(loaded_value) is type(value)
    assert repr(loaded_value) == repr(value)
    assert all(map(is_trusted_by_default, type_paths))
    assert transformer.kw_args["value"] is value


def test_a_learner_on_raw_text_is_saved_with_probe_outputs(tmp_path):
    _, y = make_numeric_data()
    texts = np.where(y == 1, "good stuff", "bad stuff").tolist()

    fit_model([make_pipeline(TfidfVectorizer(), LogisticRegression())], texts, y).save(tmp_path)

    manifest = json.loads((tmp_path / MANIFEST_FILENAME).read_text())
    assert manifest["model"]["learners"][0]["probe"] is not None


def test_models_on_text_sparse_and_non_string_columns_round_trip(tmp_path):
    X, y = make_numeric_data()
    X_text = pd.Series(np.where(X[:, 0] > 0, "good stuff", "bad stuff"))
    X_sparse = sparse.random_array((len(y), 600), density=0.05, format="csr", rng=0)
    X_frame = pd.DataFrame(X, columns=[("a", 1), 7, "7 "])
    for X_train, learner in [
        (X_text, make_pipeline(TfidfVectorizer(), LogisticRegression())),
        (X_sparse, LogisticRegression()),
        (X_sparse, make_builtin_pool("strong", "classification")["linear"]),
        (X_frame, Encoded(GaussianNB())),
    ]:
        check_round_trip(fit_model([learner], X_train, y, "knora_u"), tmp_path, X_train)


def test_prefit_learners_stay_fitted_through_load_clone_and_fit(tmp_path):
    X, y = make_numeric_data()
    for pool in (
        RandomForestClassifier(3).fit(X[:50], y[:50]),
        BaggingClassifier(n_estimators=3, max_features=2).fit(X[:50], y[:50]),
        [FrozenEstimator(GaussianNB().fit(X[:50], y[:50]))],
    ):
        model = fit_model(pool, X[50:], y[50:], cv="prefit")
        refitted = clone(check_round_trip(model, tmp_path, X)).fit(X[50:], 1 - y[50:])
        np.testing.assert_array_equal(refitted.predict_proba(X), model.predict_proba(X))


def test_loaded_model_keeps_its_params_except_machine_specific_ones(tmp_path):
    X, y = make_numeric_data()
    local_path = tmp_path / "secret"
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=3), memory=str(local_path))
    model = fit_model(
        [("pipe", pipeline)],
        method=NeighborAccuracy(k=9),
        cv=TimeSeriesSplit(3),
        features=[0, 1],
        cache_dir=local_path,
    )
    machine_params = {"default_root_dir": str(local_path), "callbacks": [object()], "accelerator": "cpu"}
    model.set_params(trainer={"max_epochs": 2} | machine_params)

    loaded = check_round_trip(check_round_trip(model, tmp_path / "first", X), tmp_path / "second", X)

    params = loaded.get_params()
    assert (params["pipe__logisticregression__alpha"], params["method__k"]) == (3, 9)
    assert (loaded.cv.n_splits, loaded.features, loaded.trainer) == (3, [0, 1], {"max_epochs": 2})
    assert not hasattr(loaded, "outputs_")
    assert pipeline.memory == str(local_path)
    assert not any(b"secret" in content for content in read_files(tmp_path / "first").values())
    np.testing.assert_array_equal(clone(loaded).fit(X, y).predict_proba(X), model.predict_proba(X))


def test_refit_raises_if_the_splits_were_not_saved(tmp_path):
    X, y = make_numeric_data()
    loaded = check_round_trip(fit_model(cv=PredefinedSplit(np.arange(len(y)) % 2 - 1)), tmp_path, X)
    with pytest.raises(ValueError, match="PredefinedSplit, which was not saved"):
        loaded.fit(X, y)


def test_model_configured_for_a_gpu_loads_on_any_machine(tmp_path):
    X, _ = make_numeric_data()
    model = fit_model()
    expected = model.predict_proba(X)
    model.set_params(device="cuda:7", trainer={"accelerator": "gpu", "devices": [7]}).save(tmp_path)
    np.testing.assert_allclose(load(tmp_path).predict_proba(X), expected)


def test_save_rejects_a_learner_whose_outputs_change_after_loading(tmp_path, monkeypatch):
    def get_corrupt_state(self):
        return vars(self) | ({"theta_": self.theta_ * 0} if hasattr(self, "theta_") else {})

    model = fit_model([("bayes", GaussianNB())])
    monkeypatch.setattr(GaussianNB, "__getstate__", get_corrupt_state)
    with pytest.raises(ValueError, match=r"'bayes' cannot be saved.*outputs change"):
        model.save(tmp_path)


@pytest.mark.parametrize(
    "broken_predict_proba",
    [lambda self, X: self.renamed_, lambda self, X: np.full((len(X), 2), 0.5)],
    ids=["raises", "differs"],
)
def test_load_probes_the_learners_if_the_sklearn_version_differs(
    broken_predict_proba, model_directory, monkeypatch
):
    X, _ = make_numeric_data()
    edit_manifest(model_directory, lambda manifest: manifest["versions"].update({"scikit-learn": "1.8.0"}))
    assert load(model_directory).predict(X).shape == (N_SAMPLES,)

    monkeypatch.setattr(GaussianNB, "predict_proba", broken_predict_proba)
    with pytest.raises(ValueError, match=r"'bayes' cannot be loaded.*scikit-learn 1.8.0 \(now"):
        load(model_directory)
