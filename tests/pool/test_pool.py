"""Pools of user-provided learners, fitted through the public estimators."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    KFold,
    PredefinedSplit,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor

X, Y = make_classification(300, 6, n_informative=4, n_classes=3, class_sep=2, random_state=0)
STRING_LABELS = np.array(["ham", "spam", "eggs"])[Y]
# Class "a" has a single sample, so one training split lacks it.
LABELS_WITH_SINGLETON = np.where(np.arange(300) == 0, "a", STRING_LABELS)
REVIEWS = [f"review {index} of {label}" for index, label in enumerate(STRING_LABELS)]


def fit_classifier(learners, X=X, y=Y, method="mean", cv=3, **fit_params):
    return DynamicEnsembleClassifier(learners, method, cv=cv, random_state=0).fit(X, y, **fit_params)


def test_outputs_equal_cross_val_predict():
    learners = [GaussianNB(), LogisticRegression()]
    cv = KFold(4, shuffle=True, random_state=1)
    model = fit_classifier(learners, cv=cv)
    for index, learner in enumerate(learners):
        expected = cross_val_predict(learner, X, Y, cv=cv, method="predict_proba")
        np.testing.assert_allclose(model.outputs_[:, index], expected, atol=1e-6)
    np.testing.assert_allclose(model.learners_["gaussiannb"].theta_, GaussianNB().fit(X, Y).theta_)


@pytest.mark.parametrize(
    ("cv", "n_oof_samples", "n_train_samples"),
    [
        (3, 300, 300),
        (0.25, 75, 225),
        (TimeSeriesSplit(2), 200, 300),
        (PredefinedSplit(np.where(np.arange(300) < 250, -1, 0)), 50, 250),
        ([(np.arange(100), np.arange(100, 300))], 200, 100),
    ],
)
def test_cv_determines_training_and_out_of_fold_samples(cv, n_oof_samples, n_train_samples):
    model = fit_classifier([("nb", GaussianNB())], method="stacking", cv=cv)
    assert len(model.held_out_) == len(model.outputs_) == n_oof_samples
    assert model.learners_["nb"].class_count_.sum() == n_train_samples
    assert (model.outputs_[:, 0].argmax(1).numpy() == Y[model.held_out_]).mean() > 0.75


def test_outputs_are_averaged_over_overlapping_validation_sets():
    model = fit_classifier([GaussianNB()], cv=ShuffleSplit(6, test_size=0.5))
    np.testing.assert_allclose(model.outputs_.sum(2), 1, rtol=1e-5)


@pytest.mark.parametrize("cv", [3, 0.3, GroupKFold(3)])
def test_groups_prevent_leakage_between_splits(cv):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 4)
    features = rng.normal(size=(150, 3))[groups]
    labels = rng.integers(2, size=150)[groups]
    model = fit_classifier([KNeighborsClassifier(1)], features, labels, cv=cv, groups=groups)
    assert (model.outputs_[:, 0].argmax(1).numpy() == labels[model.held_out_]).mean() < 0.7


def test_splitter_that_divides_a_group_is_rejected():
    with pytest.raises(ValueError, match="GroupKFold"):
        fit_classifier([GaussianNB()], cv=KFold(3), groups=np.arange(300) % 10)


@pytest.mark.parametrize("y", [Y, Y == 0])
@pytest.mark.parametrize("learner", [SVC(), RidgeClassifier()])
def test_decision_function_scores_are_calibrated(learner, y):
    model = fit_classifier([learner], X[:200], y[:200])
    baseline = LogisticRegression().fit(X[:200], y[:200])
    baseline_loss = log_loss(y[200:], baseline.predict_proba(X[200:]))
    assert log_loss(y[200:], model.predict_proba(X[200:])) < baseline_loss + 0.15


@pytest.mark.parametrize("learner", [GaussianNB(), SVC(), XGBClassifier(n_estimators=5)])
def test_class_missing_from_training_split_gets_zero_probability(learner):
    model = fit_classifier([learner], y=LABELS_WITH_SINGLETON)
    assert model.outputs_[0, 0, 0] == 0
    assert (model.predict(X) == LABELS_WITH_SINGLETON).mean() > 0.8


def test_training_split_with_single_class_is_supported():
    model = fit_classifier([LogisticRegression(), SVC()], y=np.arange(300) == 0)
    assert model.outputs_[0, :, 1].tolist() == [0, 0]


def test_prefit_learners_are_preserved_by_clone_and_never_refitted():
    learner = LogisticRegression().fit(X[:100], Y[:100])
    coefficients = learner.coef_.copy()
    model = DynamicEnsembleClassifier(
        [("fitted", learner), ("frozen", FrozenEstimator(learner))], cv="prefit"
    )
    search = GridSearchCV(clone(model), {"method": ["mean", "greedy"]}, cv=2).fit(X[100:], Y[100:])
    np.testing.assert_array_equal(search.best_estimator_.learners_["fitted"].coef_, coefficients)
    np.testing.assert_allclose(search.predict_proba(X), learner.predict_proba(X), atol=1e-5)


def test_fitted_state_must_match_cv():
    with pytest.raises(ValueError, match="'gaussiannb' is already fitted"):
        fit_classifier([GaussianNB().fit(X, Y)])
    with pytest.raises(ValueError, match="'gaussiannb' is not fitted"):
        fit_classifier([GaussianNB()], cv="prefit")


def test_prefit_learners_may_have_different_classes_than_y():
    two_class_learner = GaussianNB().fit(X[Y > 0], STRING_LABELS[Y > 0])
    three_class_learner = GaussianNB().fit(X, STRING_LABELS)
    learners = [two_class_learner, three_class_learner]
    model = fit_classifier(learners, X[Y < 2], STRING_LABELS[Y < 2], cv="prefit")
    padded_probabilities = np.insert(two_class_learner.predict_proba(X), 1, 0, axis=1)
    expected = (padded_probabilities + three_class_learner.predict_proba(X)) / 2
    assert model.classes_.tolist() == ["eggs", "ham", "spam"]
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)


def test_predict_proba_takes_precedence_over_predict():
    thresholded_learner = FixedThresholdClassifier(LogisticRegression(), threshold=0.999)
    model = fit_classifier([thresholded_learner], y=Y == 0, method="majority")
    expected = LogisticRegression().fit(X, Y == 0).predict(X)
    assert (model.predict(X) == expected).all()


class LabelOnlyClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.tree_ = DecisionTreeClassifier(random_state=0).fit(X, y)
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return self.tree_.predict(X)


class DuckTypedClassifier:
    """A classifier without a base class or `get_params`, whose `fit` returns None."""

    def __init__(self):
        self.model = GaussianNB()
        self.classes_ = None

    def fit(self, X, y):
        self.classes_ = self.model.fit(X, y).classes_

    def predict_proba(self, X):
        return self.model.predict_proba(X)


def test_duck_typed_learner_works_unfitted_and_prefit():
    prefit_learner = DuckTypedClassifier()
    prefit_learner.fit(X, Y)
    del prefit_learner.classes_
    expected = GaussianNB().fit(X, Y).predict_proba(X)
    for learner, cv in [(DuckTypedClassifier(), 3), (prefit_learner, "prefit")]:
        model = clone(DynamicEnsembleClassifier([learner], "mean", cv=cv)).fit(X, Y)
        np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)


def test_label_only_learner_is_supported():
    assert (fit_classifier([LabelOnlyClassifier()], y=STRING_LABELS).predict(X) == STRING_LABELS).all()


@pytest.mark.parametrize(
    "parent",
    [
        BaggingClassifier(max_features=0.5, n_estimators=7, random_state=0),
        BaggingClassifier(KNeighborsClassifier(1), max_samples=4, n_estimators=7, random_state=0),
        RandomForestClassifier(7, random_state=0),
    ],
)
def test_mean_of_sub_estimators_equals_parent_classifier(parent):
    frame = pd.DataFrame(X).add_prefix("x")
    model = fit_classifier(parent.fit(frame, STRING_LABELS), frame, STRING_LABELS, cv="prefit")
    assert len(model.learners_) == 7
    np.testing.assert_allclose(model.predict_proba(frame), parent.predict_proba(frame), atol=1e-5)


def test_mean_of_sub_estimators_equals_parent_regressor():
    forest = RandomForestRegressor(5, random_state=0).fit(X, X[:, 0])
    model = DynamicEnsembleRegressor(forest, "mean", cv="prefit").fit(X, X[:, 0])
    np.testing.assert_allclose(model.predict(X), forest.predict(X), atol=1e-6)


@pytest.mark.parametrize("y", [STRING_LABELS, Y == 1])
def test_boosters_support_categorical_features_and_class_weights(y):
    frame = pd.DataFrame(X).add_prefix("x").assign(color=pd.Categorical(np.where(X[:, 0] > 0, "red", "blue")))
    class_weight = dict.fromkeys(np.unique(y).tolist(), 1) | {y.tolist()[0]: 3}
    learners = [
        XGBClassifier(n_estimators=10, enable_categorical=True),
        LGBMClassifier(n_estimators=20, class_weight=class_weight, verbose=-1),
        CatBoostClassifier(
            iterations=20,
            cat_features=["color"],
            class_weights=class_weight,
            verbose=0,
            allow_writing_files=False,
        ),
    ]
    model = clone(DynamicEnsembleClassifier(learners, "mean", cv=2, random_state=0)).fit(frame, y)
    oof_accuracies = (model.classes_[model.outputs_.argmax(2)] == y[:, None]).mean(0)
    assert (oof_accuracies > 0.75).all()
    assert model.score(frame, y) > 0.85


def test_pipelines_can_select_columns_including_raw_text():
    frame = pd.DataFrame({"size": X[:, 0], "review": REVIEWS})
    text_learner = make_pipeline(make_column_transformer((CountVectorizer(), "review")), MultinomialNB())
    numeric_learner = make_pipeline(make_column_transformer((StandardScaler(), ["size"])), GaussianNB())
    model = fit_classifier([text_learner, numeric_learner], frame, STRING_LABELS, "stacking")
    assert model.score(frame, STRING_LABELS) == 1


def test_list_of_strings_is_valid_input():
    learner = make_pipeline(CountVectorizer(), MultinomialNB())
    model = fit_classifier([learner], REVIEWS, STRING_LABELS, "neighbor_acc")
    assert model.predict(["more spam"]).tolist() == ["spam"]


def test_sample_weight_is_passed_to_learners_inside_pipelines_and_searches():
    dummy = DummyClassifier()
    learners = [
        dummy,
        make_pipeline(StandardScaler(), dummy),
        GridSearchCV(dummy, {"random_state": [0]}, cv=2),
    ]
    sample_weight = np.where(Y == 0, 8.0, 1.0)
    model = DynamicEnsembleClassifier(learners, "mean", cv=3)
    make_pipeline(StandardScaler(), model).fit(X, Y, dynamicensembleclassifier__sample_weight=sample_weight)
    expected_prior = sample_weight[Y == 0].sum() / sample_weight.sum()
    np.testing.assert_allclose(model.outputs_[:, :, 0], expected_prior, atol=0.01)


def test_zero_weight_samples_are_dropped_for_learner_without_sample_weight():
    model = fit_classifier([KNeighborsClassifier()], sample_weight=(Y < 2).astype(float))
    assert (Y[model.held_out_] < 2).all()
    assert 2 not in model.predict(X)


def test_wide_sparse_matrix_is_never_densified():
    class SparseOnlyArray(sparse.csr_array):
        def toarray(self, *_):
            raise AssertionError("toarray was called")

    X_wide = sparse.hstack([sparse.csr_array(X), sparse.eye_array(300, 20_000)]).tocsr()
    model = fit_classifier([LogisticRegression()], SparseOnlyArray(X_wide), method="neighbor_acc")
    assert model.score(SparseOnlyArray(X_wide), Y) > 0.85


def test_outputs_are_independent_of_n_jobs():
    serial_model, parallel_model = (
        DynamicEnsembleClassifier([RandomForestClassifier(3)], "mean", n_jobs=n_jobs, random_state=0).fit(
            X, Y
        )
        for n_jobs in (1, 2)
    )
    assert (serial_model.outputs_ == parallel_model.outputs_).all()


@pytest.mark.parametrize(
    ("learners", "message"),
    [
        (
            [("valid", GaussianNB()), ("invalid", LogisticRegression(alpha=-1))],
            "Learner 'invalid' failed to fit",
        ),
        ([], "pool is empty"),
        ([SVC], "cannot predict"),
        ([SVC(decision_function_shape="ovo")], '"ovr"'),
        ([("a", SVC(), [0])], "use a Pipeline"),
        ([LinearRegression()], "is a regressor"),
        ([("a", SVC()), ("a", SVC())], "named 'a'"),
        (RandomForestClassifier(), "not a pool"),
        ("strongest", "Unknown pool 'strongest'"),
    ],
)
def test_invalid_pool_raises_specific_error(learners, message):
    with pytest.raises(ValueError, match=message):
        fit_classifier(learners)


def test_in_place_learner_does_not_modify_shared_input():
    X_shifted = X + 100
    mutating_learner = make_pipeline(StandardScaler(copy=False), GaussianNB())
    tree = DecisionTreeClassifier(random_state=0)
    model = fit_classifier([mutating_learner, tree], X_shifted, method="majority")
    assert model.score(X_shifted, Y) > 0.9
    assert (X_shifted == X + 100).all()


def test_predict_proba_that_returns_logits_is_rejected():
    with pytest.raises(ValueError, match="not probabilities"):
        fit_classifier([XGBClassifier(n_estimators=9, objective="binary:logitraw")], y=Y == 0)


def test_object_with_only_predict_is_valid_prefit_learner():
    class ThresholdRule:
        def predict(self, X):
            return np.where(X[:, 0] > 0, "spam", "ham")

    model = fit_classifier([ThresholdRule()], y=STRING_LABELS, cv="prefit")
    assert (model.predict(X) == ThresholdRule().predict(X)).all()


def test_prefit_integer_labels_are_not_treated_as_class_indices():
    learner = GaussianNB().fit(X[Y < 2], Y[Y < 2])
    model = fit_classifier([learner], X[Y > 0], Y[Y > 0], cv="prefit")
    assert (model.predict(X) == learner.predict(X)).all()


def test_xgboost_class_indices_map_to_sorted_labels_or_are_rejected():
    learner = XGBClassifier(n_estimators=5).fit(X, Y)
    assert (fit_classifier([learner], X, Y + 1, cv="prefit").predict(X) == learner.predict(X) + 1).all()
    with pytest.raises(ValueError, match="labels that the learner was fitted on"):
        fit_classifier([learner], X[Y < 2], Y[Y < 2] + 1, cv="prefit")


def test_sub_estimators_select_columns_by_name():
    frame = pd.DataFrame(X).add_prefix("x")
    forest = RandomForestClassifier(5, random_state=0).fit(frame, Y)
    model = fit_classifier(forest, frame.iloc[:, ::-1], cv="prefit")
    np.testing.assert_allclose(model.predict_proba(frame), forest.predict_proba(frame), atol=1e-5)


def test_parameters_may_refer_to_class_missing_from_training_split():
    class_weight = {"a": 2, "eggs": 1, "ham": 1, "spam": 1}
    learners = [
        XGBClassifier(n_estimators=5, objective="multi:softprob", num_class=4),
        LGBMClassifier(n_estimators=10, class_weight=class_weight, verbose=-1),
        CatBoostClassifier(iterations=10, class_weights=class_weight, verbose=0, allow_writing_files=False),
    ]
    assert fit_classifier(learners, y=LABELS_WITH_SINGLETON).score(X, LABELS_WITH_SINGLETON) > 0.8


def test_meta_estimator_without_sample_weight_parameter_fits():
    model = fit_classifier([OneVsRestClassifier(LogisticRegression())], sample_weight=1.0 + Y)
    assert model.score(X, Y) > 0.8
