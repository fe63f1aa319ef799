"""Outputs that are misaligned with the target are rejected, and aligned outputs never are."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_digits, make_friedman1
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVC

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, evaluate

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:The target is predicted almost perfectly"
)

N_SAMPLES = 400
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(N_SAMPLES, 2)), columns=["a", "b"])
Y_CONTINUOUS = X.a + 0.5 * RNG.normal(size=N_SAMPLES)
Y_BINARY = (Y_CONTINUOUS > 0).astype(int)
SCORES = pd.DataFrame(
    {name: expit(3 * X.a + RNG.normal(size=N_SAMPLES)) for name in ("first", "second", "third")}
)
PERMUTATION = RNG.permutation(N_SAMPLES)
IN_SAMPLE_WARNING = "The outputs of 'forest' appear to be in-sample"


def make_ensemble(estimator_class=DynamicEnsembleClassifier):
    return estimator_class("precomputed", "mean", random_state=0)


def make_probabilities(n_classes, n_samples=N_SAMPLES, margin=2):
    """Return class indices, and the probabilities of two learners whose true-class logit gains `margin`."""
    y = RNG.integers(n_classes, size=n_samples)
    logits = RNG.normal(size=(n_samples, 2, n_classes)) + margin * np.eye(n_classes)[y, None]
    return y, softmax(logits, axis=2)


def test_predict_rejects_mismatched_index():
    model = make_ensemble().fit(X, Y_BINARY, SCORES)
    with pytest.raises(ValueError, match="The index of outputs has different rows"):
        model.predict(X[10:110], SCORES[20:120])
    indices = PERMUTATION[:100]
    probabilities = model.predict_proba(X.loc[indices].reset_index(drop=True), SCORES.loc[indices])
    np.testing.assert_array_equal(probabilities, model.predict_proba(X, SCORES)[indices])


@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray])
@pytest.mark.parametrize(
    ("estimator_class", "y"),
    [(DynamicEnsembleClassifier, Y_BINARY), (DynamicEnsembleRegressor, Y_CONTINUOUS)],
)
def test_shuffled_table_requires_identically_shuffled_outputs(convert, estimator_class, y):
    y_shuffled = y[PERMUTATION]
    y_with_missing = y.mask(y.index < 5)[PERMUTATION]
    for run in (
        lambda outputs: make_ensemble(estimator_class).fit(
            X.loc[PERMUTATION], y_shuffled.to_numpy(), outputs
        ),
        lambda outputs: make_ensemble(estimator_class).fit(None, y_shuffled, outputs),
        lambda outputs: evaluate(make_ensemble(estimator_class), None, y_with_missing, outputs),
    ):
        with pytest.raises(ValueError, match=r"by index, not by position|in a different order"):
            run(convert(SCORES))
        run(convert(SCORES.loc[PERMUTATION]))


def test_shuffling_only_the_outputs_or_only_the_table_is_rejected():
    for table, y, outputs in [
        (None, Y_BINARY.to_numpy(), SCORES.sort_values("first")),
        (X.set_axis(3 * X.index + 1).iloc[PERMUTATION], Y_BINARY[PERMUTATION].to_numpy(), SCORES),
    ]:
        with pytest.raises(ValueError, match="in different orders"):
            make_ensemble().fit(table, y, outputs)
    make_ensemble().fit(X.loc[PERMUTATION], Y_BINARY[PERMUTATION].to_numpy(), SCORES.loc[PERMUTATION])


@pytest.mark.parametrize("method_name", ["predict", "predict_proba", "predict_set", "predict_frame"])
def test_prediction_rejects_the_same_labels_in_another_order(method_name):
    predict = getattr(make_ensemble().fit(X, Y_BINARY, SCORES), method_name)
    for table, outputs in [(X, SCORES[::-1]), (X[::-1], SCORES), (X[5:][::-1], SCORES[5:])]:
        with pytest.raises(ValueError, match="index of outputs has the same labels as that of X"):
            predict(table, outputs)
    # Each remedy in the message is accepted.
    predict(X[::-1], SCORES.loc[X.index[::-1]])
    predict(X[::-1], SCORES.set_axis(X.index[::-1]))


@pytest.mark.parametrize("run", [DynamicEnsembleClassifier.fit, evaluate])
def test_target_in_another_order_than_the_table_is_rejected(run):
    model = DynamicEnsembleClassifier([GaussianNB()], "mean")
    with pytest.raises(ValueError, match="index of y has the same labels as that of X"):
        run(model, X.sort_values("b"), Y_BINARY)


@pytest.mark.parametrize("name", ["sample_weight", "groups"])
def test_weights_or_groups_in_another_order_are_rejected(name):
    with pytest.raises(ValueError, match=f"index of {name} has the same labels as that of X"):
        make_ensemble().fit(X, Y_BINARY, SCORES, **{name: pd.Series(np.arange(N_SAMPLES), PERMUTATION)})


@pytest.mark.parametrize("index", [PERMUTATION, PERMUTATION // 2, PERMUTATION.astype(str)])
def test_cross_validation_of_shuffled_frames_is_accepted(index):
    model = DynamicEnsembleClassifier([GaussianNB()], "mean", cv=2)
    params = {"sample_weight": pd.Series(1.0, index), "groups": pd.Series(np.arange(N_SAMPLES) // 4, index)}
    splitter = KFold(2, shuffle=True, random_state=0)
    predictions = cross_val_predict(
        model, X.set_axis(index), Y_BINARY.set_axis(index), cv=splitter, params=params
    )
    assert (predictions == Y_BINARY).mean() > 0.8


def test_equal_indexes_may_differ_in_dtype_or_time_zone():
    dates = pd.date_range("2020-01-01", periods=N_SAMPLES, tz="UTC")
    for index, other_index in [(dates, dates.tz_convert("Asia/Tokyo")), (X.index, X.index.astype("Int64"))]:
        assert make_ensemble().fit(X.set_axis(index), Y_BINARY.set_axis(other_index), SCORES.set_axis(index))


def test_over_regularized_peer_triggers_no_in_sample_warning():
    outputs = np.column_stack([0.8 * X.a, 0.4 * X.a])
    make_ensemble(DynamicEnsembleRegressor).fit(X, X.a + 0.1 * X.b, outputs)


def test_random_outputs_are_accepted():
    n_learners = 5
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n_samples = rng.choice([30, 300])
        n_classes = rng.choice([2, 3, 10])
        y = pd.Series(np.arange(n_samples) % n_classes, rng.permutation(n_samples))
        outputs = rng.dirichlet(np.ones(n_classes), (n_samples, n_learners))
        assert len(make_ensemble().fit(None, y, outputs).learners_) == n_learners


def test_unsorted_class_order_is_rejected_and_reported():
    y, outputs = make_probabilities(3)
    with pytest.raises(ValueError, match="in the order 'low', 'medium', 'high'"):
        make_ensemble().fit(None, np.array(["low", "medium", "high"])[y], outputs)


@pytest.mark.parametrize(
    ("n_classes", "n_samples", "class_order"), [(2, 100, [1, 0]), (6, 400, [0, 1, 3, 2, 4, 5])]
)
def test_error_names_the_learner_with_swapped_columns(n_classes, n_samples, class_order):
    y, outputs = make_probabilities(n_classes, n_samples)
    outputs[:, 1] = outputs[:, 1, class_order]
    with pytest.raises(ValueError, match=f"of 'learner_1' .* order {', '.join(map(str, class_order))}"):
        make_ensemble().fit(None, y, outputs)
    # Hard labels are exempt, because such a learner may really confuse two classes.
    one_hot_outputs = np.eye(n_classes)[outputs.argmax(axis=2)]
    assert make_ensemble().fit(None, y, one_hot_outputs)


def test_permutation_of_many_classes_is_rejected():
    y, outputs = make_probabilities(200, 3000, margin=5)
    with pytest.raises(ValueError, match="in the order '0', '1', '2', '3'"):
        make_ensemble().fit(None, y.astype(str), outputs)


def test_error_names_the_learner_with_an_inverted_score():
    with pytest.raises(ValueError, match=r"of 'third' .* Pass 1 - p"):
        make_ensemble().fit(X, Y_BINARY, SCORES.assign(third=1 - SCORES.third))


def test_columns_are_matched_by_name_after_fitting_on_an_array():
    y, outputs = make_probabilities(3)
    model = make_ensemble().fit(None, np.array(["high", "low", "medium"])[y], outputs)
    columns = [f"{learner}_{label}" for learner in "ab" for label in ("low", "medium", "high")]
    frame = pd.DataFrame(outputs[:, :, [1, 2, 0]].reshape(N_SAMPLES, -1), columns=columns)
    with pytest.warns(UserWarning, match="'a', 'b', .* matched by position"):
        probabilities = model.predict_proba(None, frame)
    np.testing.assert_array_equal(probabilities, model.predict_proba(None, outputs))


def test_in_sample_classifier_triggers_a_warning():
    forest = RandomForestClassifier(30, random_state=0).fit(X, Y_BINARY)
    outputs = SCORES.assign(forest=forest.predict_proba(X)[:, 1])
    assert IN_SAMPLE_WARNING in evaluate(make_ensemble(), X, Y_BINARY, outputs).verdict
    with pytest.warns(UserWarning, match=f"^{IN_SAMPLE_WARNING}"):
        make_ensemble().fit(X, Y_BINARY, outputs)
    pool = {"forest": forest, "linear": LogisticRegression().fit(X, Y_BINARY)}
    with pytest.warns(UserWarning, match=f"^{IN_SAMPLE_WARNING}"):
        DynamicEnsembleClassifier(pool, "mean", cv="prefit").fit(X, Y_BINARY)


@pytest.mark.parametrize("forest_class", [RandomForestRegressor, ExtraTreesRegressor])
def test_in_sample_regressor_triggers_a_warning_but_an_accurate_one_does_not(forest_class):
    X, y = make_friedman1(500, 5, noise=2.5, random_state=0)
    _, y_noiseless = make_friedman1(500, 5, random_state=0)
    pool = {"linear": Ridge(), "knn": KNeighborsRegressor(), "forest": forest_class(30, random_state=0)}
    outputs = pd.DataFrame({name: cross_val_predict(learner, X, y, cv=3) for name, learner in pool.items()})
    make_ensemble(DynamicEnsembleRegressor).fit(X, y, outputs.assign(noiseless=y_noiseless))

    in_sample_predictions = pool["forest"].fit(X, y).predict(X)
    with pytest.warns(UserWarning, match=f"^{IN_SAMPLE_WARNING}"):
        make_ensemble(DynamicEnsembleRegressor).fit(X, y, outputs.assign(forest=in_sample_predictions))


def test_accurate_classifier_with_a_weak_peer_triggers_no_warning():
    X, y = load_digits(return_X_y=True)
    predictions = np.column_stack([cross_val_predict(learner, X, y) for learner in (SVC(), GaussianNB())])
    assert make_ensemble().fit(None, y, np.eye(10)[predictions])
