"""Any valid estimator works as a learner: it fits, receives the metadata that it supports, and saves."""

import ast
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
import torch
from catboost import CatBoostClassifier
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_resampling_pipeline
from lightgbm import LGBMClassifier
from sklearn import ensemble, linear_model, model_selection, multiclass
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import RFE, RFECV
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags
from skorch import NeuralNetClassifier, NeuralNetRegressor
from xgboost import XGBClassifier

import dynens
from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor
from dynens.pool.encoded import Encoded

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3)).astype("float32")
y = np.where(X[:, 0] + rng.normal(size=200) > 0, "yes", "no")
SAMPLE_WEIGHT = np.where(y == "yes", 50.0, 1)
GROUPS = np.arange(200) // 10

PARAM_GRID = {"alpha": [2, 1]}
LINEAR = LogisticRegression()
SCALED_LINEAR = make_pipeline(StandardScaler(), LogisticRegression())
BASE_ESTIMATORS = [("linear", LINEAR), ("tree", DecisionTreeClassifier(max_depth=2))]
MAX_TRUSTED_TYPES = 50


class SingleLayerModule(torch.nn.Module):
    def __init__(self, n_outputs=2):
        super().__init__()
        self.layer = torch.nn.Linear(3, n_outputs)

    def forward(self, x):
        return self.layer(x).softmax(-1) if self.layer.out_features > 1 else self.layer(x)[:, 0]


class RandomClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that draws its probability from NumPy's global generator, and records `groups`."""

    def fit(self, X, y, groups=None):
        self.classes_ = np.unique(y)
        self.probability_ = np.random.random()
        self.groups_ = groups
        return self

    def predict_proba(self, X):
        return np.tile([self.probability_, 1 - self.probability_], (len(X), 1))


NEURAL_NET = NeuralNetClassifier(SingleLayerModule, max_epochs=5, lr=0.5, verbose=0, train_split=None)
# skorch needs this to copy a fitted network.
NEURAL_NET.torch_load_kwargs = {"weights_only": False}

WEIGHTED_LEARNERS = {
    "soft voting": ensemble.VotingClassifier(BASE_ESTIMATORS, voting="soft"),
    "hard voting": ensemble.VotingClassifier(BASE_ESTIMATORS),
    "voting with pipeline": ensemble.VotingClassifier(
        [("a", SCALED_LINEAR), *BASE_ESTIMATORS], voting="soft"
    ),
    "voting with adaboost": ensemble.VotingClassifier(
        [("a", ensemble.AdaBoostClassifier(n_estimators=3)), *BASE_ESTIMATORS]
    ),
    "stacking": ensemble.StackingClassifier(BASE_ESTIMATORS, cv=2),
    "stacking with pipeline": ensemble.StackingClassifier([("a", SCALED_LINEAR)], LINEAR, cv=2),
    "encoded stacking": Encoded(ensemble.StackingClassifier(BASE_ESTIMATORS, cv=2)),
    "encoded pipeline": Encoded(SCALED_LINEAR),
    "one-vs-rest": multiclass.OneVsRestClassifier(LINEAR),
    "fixed threshold": model_selection.FixedThresholdClassifier(LINEAR),
    "calibration": CalibratedClassifierCV(SVC(), cv=2),
    "RFE": RFE(LINEAR, n_features_to_select=2),
    "pipeline with catboost": make_pipeline(
        StandardScaler(), CatBoostClassifier(30, verbose=0, allow_writing_files=False)
    ),
    "grouped search": GridSearchCV(LINEAR, PARAM_GRID, cv=GroupKFold(2), scoring="neg_log_loss"),
    "search in pipeline": make_pipeline(StandardScaler(), GridSearchCV(LINEAR, PARAM_GRID, cv=GroupKFold(2))),
    "encoded search": Encoded(GridSearchCV(LINEAR, PARAM_GRID, cv=GroupKFold(2))),
    "grouped stacking": ensemble.StackingClassifier(BASE_ESTIMATORS, cv=GroupKFold(2)),
    "multi-metric search": GridSearchCV(
        ensemble.VotingClassifier([("a", SCALED_LINEAR)], voting="soft"),
        {},
        scoring=["f1_macro"],
        refit="f1_macro",
        cv=2,
    ),
    "halving search": model_selection.HalvingGridSearchCV(LINEAR, PARAM_GRID, cv=2),
    "grouped calibration": CalibratedClassifierCV(LINEAR, cv=GroupKFold(2)),
    "grouped RFECV": make_pipeline(RFECV(LINEAR, cv=GroupKFold(2), scoring="roc_auc"), LINEAR),
    "grouped RidgeClassifierCV": linear_model.RidgeClassifierCV(cv=GroupKFold(2)),
}
UNWEIGHTED_LEARNERS = {
    "resampling": make_resampling_pipeline(SMOTE(), LINEAR),
    "search with resampling": GridSearchCV(
        make_resampling_pipeline(SMOTE(), LINEAR), {"smote__k_neighbors": [3]}, cv=GroupKFold(2)
    ),
    "encoded knn": Encoded(KNeighborsClassifier(15)),
    "encoded label-only": Encoded(multiclass.OutputCodeClassifier(KNeighborsClassifier(15), code_size=5)),
    "voting with knn": ensemble.VotingClassifier([("knn", KNeighborsClassifier(15))], voting="soft"),
    "search over estimators": GridSearchCV(
        Pipeline([("classifier", LINEAR)]), {"classifier": [KNeighborsClassifier(15)]}, cv=2
    ),
    "neural net": NEURAL_NET,
    "encoded neural net": Encoded(NEURAL_NET),
}
ALL_LEARNERS = WEIGHTED_LEARNERS | UNWEIGHTED_LEARNERS


def make_ensemble(*learners, method="mean", cv=2, random_state=0, **params):
    return DynamicEnsembleClassifier(list(learners), method, cv=cv, random_state=random_state, **params)


def reload_model(model, directory):
    """Save and load `model`, trusting each type that a load error lists."""
    model.save(directory)
    trusted = []
    while True:
        try:
            return dynens.load(directory, trusted)
        except ValueError as error:
            assert "trusted=" in str(error)
            assert len(trusted) < MAX_TRUSTED_TYPES
            listed_types = str(error).partition("trusted=")[2].partition("]")[0] + "]"
            trusted += ast.literal_eval(listed_types)


@pytest.mark.parametrize("name", ALL_LEARNERS)
def test_learner_fits_with_supported_metadata_and_reloads(name, tmp_path):
    model = make_ensemble(ALL_LEARNERS[name]).fit(X, y, sample_weight=SAMPLE_WEIGHT, groups=GROUPS)
    [learner] = model.learners_.values()
    if name in WEIGHTED_LEARNERS:
        assert np.mean(learner.predict(X) == "yes") > 0.7
    else:
        assert model.score(X, y) > 0.65
    np.testing.assert_array_equal(reload_model(model, tmp_path).predict_proba(X), model.predict_proba(X))


def test_custom_estimator_receives_groups_only_if_they_are_passed():
    ungrouped_model = make_ensemble(RandomClassifier()).fit(X, y)
    assert ungrouped_model.learners_.randomclassifier.groups_ is None
    grouped_model = make_ensemble(RandomClassifier()).fit(X, y, groups=GROUPS)
    np.testing.assert_array_equal(grouped_model.learners_.randomclassifier.groups_, GROUPS)


@pytest.mark.parametrize(
    "learner",
    [
        NEURAL_NET,
        RandomClassifier(),
        CalibratedClassifierCV(LINEAR, cv=KFold(2, shuffle=True)),
        GridSearchCV(
            Pipeline([("classifier", LINEAR)]),
            {"classifier": [ensemble.ExtraTreesClassifier(3, max_depth=3)]},
            cv=2,
        ),
    ],
)
def test_random_state_seeds_learner_and_preserves_global_rng_state(learner):
    numpy_state = np.random.get_state()[1:3]
    torch_state = torch.get_rng_state()

    outputs, same_seed_outputs, other_seed_outputs = (
        make_ensemble(learner, random_state=seed).fit(X, y).outputs_ for seed in (0, 0, 1)
    )

    assert (outputs == same_seed_outputs).all()
    assert (outputs != other_seed_outputs).any()
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_torch_regressor_receives_float32_target():
    regressor = NeuralNetRegressor(SingleLayerModule(1), max_epochs=20, lr=0.1, verbose=0, train_split=None)
    model = DynamicEnsembleRegressor([regressor], "mean", cv=2).fit(X, X[:, 0])
    assert model.score(X, X[:, 0]) > 0.95


@pytest.mark.parametrize(("initial_estimator", "selected_estimator"), [(LINEAR, SVC()), (SVC(), LINEAR)])
def test_search_can_switch_between_probabilities_and_scores(initial_estimator, selected_estimator):
    search = GridSearchCV(
        Pipeline([("classifier", initial_estimator)]), {"classifier": [selected_estimator]}, cv=2
    )
    expected = make_ensemble(selected_estimator).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(make_ensemble(search).fit(X, y).predict_proba(X), expected)


def test_class_weight_inside_encoded_uses_original_labels():
    labels = np.where(y == "yes", 2, 1)
    model = make_ensemble(Encoded(LogisticRegression(class_weight={1: 50}))).fit(X, labels)
    assert np.mean(model.predict(X) == 1) > 0.8


@pytest.mark.parametrize(
    "booster",
    [
        XGBClassifier(early_stopping_rounds=5),
        LGBMClassifier(early_stopping_round=5, verbose=-1),
        CatBoostClassifier(use_best_model=True, allow_writing_files=False),
    ],
)
def test_missing_eval_set_error_suggests_prefit(booster):
    with pytest.raises(ValueError, match='cv="prefit"'):
        make_ensemble(booster).fit(X, y)


def test_xgboost_is_saved_in_its_stable_format(tmp_path, monkeypatch):
    is_positive = y == "yes"
    booster = XGBClassifier(early_stopping_rounds=3, learning_rate=0.5)
    booster.fit(X[:100], is_positive[:100], eval_set=[(X[100:], is_positive[100:])], verbose=False)
    model = make_ensemble(booster, cv="prefit").fit(X[100:], is_positive[100:])
    # This method reads the version-dependent format.
    monkeypatch.delattr("xgboost.Booster.__setstate__")
    model.save(tmp_path)
    np.testing.assert_allclose(dynens.load(tmp_path).predict_proba(X), booster.predict_proba(X), atol=1e-5)


def test_generated_learner_names_do_not_collide_with_explicit_names():
    named_learner = ("logisticregression_1", LogisticRegression(alpha=3))
    model = make_ensemble(LINEAR, clone(LINEAR), named_learner).fit(X, y)
    assert [learner.alpha == 3 for learner in model.learners_.values()] == [False, False, True]


@pytest.mark.parametrize(
    ("learners", "allows_nan", "allows_strings"),
    [
        (None, True, True),
        (["paper", Encoded(LINEAR)], True, True),
        ([DecisionTreeClassifier()], True, False),
        ([("a", SCALED_LINEAR), "paper"], False, False),
        ([make_pipeline(SimpleImputer(), LINEAR)], True, False),
    ],
)
def test_input_tags_are_derived_from_pool(learners, allows_nan, allows_strings):
    tags = get_tags(DynamicEnsembleClassifier(learners)).input_tags
    assert tags.allow_nan == allows_nan
    assert tags.string == allows_strings


def assert_threaded_fits_equal_serial_fits():
    def fit_with_seed(seed):
        learners = ["strong", NEURAL_NET, SVC(), LogisticRegression(solver="liblinear", l1_ratio=1)]
        model = make_ensemble(
            *learners, method="loss_predictor", trainer={"max_epochs": 2}, random_state=seed
        )
        return model.fit(X, y)

    seeds = [0, 1]
    serial_models = [fit_with_seed(seed) for seed in seeds]
    initial_threadpool_info = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(2) as executor:
        threaded_models = list(executor.map(fit_with_seed, seeds))
    for threaded_model, serial_model in zip(threaded_models, serial_models):
        np.testing.assert_array_equal(threaded_model.predict_proba(X), serial_model.predict_proba(X))
    assert threadpoolctl.threadpool_info() == initial_threadpool_info


def test_seeded_fits_in_two_threads_equal_serial_fits():
    script = (
        "from tests.pool import test_any_learner; test_any_learner.assert_threaded_fits_equal_serial_fits()"
    )
    process = subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert process.returncode == 0
