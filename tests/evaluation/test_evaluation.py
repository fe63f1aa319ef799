"""`evaluate`: its metrics, its protocols and its input validation."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import make_classification, make_friedman1
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, PredefinedSplit, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dynens import Cascade, DynamicEnsembleClassifier, DynamicEnsembleRegressor, NeighborAccuracy, evaluate
from dynens.data import builtin, read_table
from dynens.evaluation import Protocol
from dynens.metrics.functions import Predictions
from dynens.runs.evaluate import evaluate_table

POOL = [("nb", GaussianNB()), ("knn", KNeighborsClassifier(1)), ("tree", DecisionTreeClassifier())]


def make_classifier(method="mean", learners=POOL, **params):
    return DynamicEnsembleClassifier(learners, method, **{"cv": 2, "random_state": 0, **params})


def compute_reference_scores(predictions):
    """Compute every classification metric with scikit-learn, from rows of predictions.csv."""
    y_true = predictions.target
    y_pred = predictions.prediction
    probabilities = predictions.filter(like="p_").to_numpy()
    is_binary = probabilities.shape[1] == 2
    y_score = probabilities[:, 1] if is_binary else probabilities
    average = "binary" if is_binary else "macro"
    confusion_matrices = sklearn_metrics.multilabel_confusion_matrix(y_true, y_pred)
    if is_binary:
        confusion_matrices = confusion_matrices[1:]
    tn, fp, fn, _ = confusion_matrices.reshape(-1, 4).T
    return {
        "accuracy": sklearn_metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y_true, y_pred),
        "auc": sklearn_metrics.roc_auc_score(y_true, y_score, multi_class="ovr"),
        "average_precision": sklearn_metrics.average_precision_score(y_true, y_score),
        "log_loss": sklearn_metrics.log_loss(y_true, probabilities),
        "top_5": None if is_binary else sklearn_metrics.top_k_accuracy_score(y_true, probabilities, k=5),
        "precision": sklearn_metrics.precision_score(y_true, y_pred, average=average),
        "recall": sklearn_metrics.recall_score(y_true, y_pred, average=average),
        "specificity": np.mean(tn / (tn + fp)),
        "f1": sklearn_metrics.f1_score(y_true, y_pred, average=average),
        "npv": np.mean(tn / (tn + fn)),
    }


@pytest.mark.parametrize(("n_classes", "method"), [(2, "stacking"), (8, "confidence")])
def test_classification_metrics_match_scikit_learn_on_the_predictions_file(n_classes, method, tmp_path):
    X, y = make_classification(900, 10, n_informative=6, n_classes=n_classes, random_state=0)
    evaluate(make_classifier(method), X, y, eval=Protocol("kfold", folds=2), folder=tmp_path, refit=False)
    method_scores = json.loads((tmp_path / "metrics.json").read_text())["models"][method]
    predictions = pd.read_csv(tmp_path / "predictions.csv")

    assert (predictions.target == y[predictions.row]).all()
    for split_index, split_predictions in predictions.groupby("split"):
        scores = {metric: summary["values"][split_index] for metric, summary in method_scores.items()}
        assert scores == pytest.approx(compute_reference_scores(split_predictions), abs=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e9)])
def test_regression_metrics_match_scikit_learn_at_any_scale(scale, offset):
    X, y = make_friedman1(300, random_state=0)
    model = DynamicEnsembleRegressor([Ridge(), DecisionTreeRegressor()], "stacking", random_state=0)
    result = evaluate(model, X, y * scale + offset)

    y_true = result.predictions.target
    y_pred = result.predictions.prediction
    mae = sklearn_metrics.mean_absolute_error(y_true, y_pred)
    mse = sklearn_metrics.mean_squared_error(y_true, y_pred)
    r2 = sklearn_metrics.r2_score(y_true, y_pred)
    # There are 60 test rows and 10 features.
    adjusted_r2 = 1 - (1 - r2) * 59 / 49
    np.testing.assert_allclose(result.table.loc["stacking"], [mae, mse, mse**0.5, r2, adjusted_r2], rtol=1e-6)
    assert r2 > 0.6
    assert result.table.rmse["oracle"] < result.table.rmse[result.learners].min()


def test_undefined_metric_is_nan():
    predictions = Predictions(np.zeros(4, int), np.zeros(4, int), np.tile([0.9, 0.1], (4, 1)))
    for metric in ("auc", "average_precision", "precision", "recall", "f1", "top_5"):
        assert np.isnan(predictions.score(metric))
    assert np.isnan(Predictions(np.ones(3), np.arange(3.0)).score("r2"))


@pytest.mark.parametrize(
    "protocol",
    [Protocol("kfold", folds=2), Protocol("bootstrap", repeats=2), Protocol("time", folds=2), "holdout"],
)
@pytest.mark.slow
def test_only_the_oracle_beats_chance_on_random_labels(protocol):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    y = rng.integers(2, size=1500)
    model = make_classifier("gate", trainer={"max_epochs": 5})
    result = evaluate(model, X, y, eval=protocol, also=["knora_e"])

    accuracy = result.table.accuracy
    standard_error = 0.5 / len(set(result.test_indices)) ** 0.5
    assert accuracy.drop("oracle").max() < 0.5 + 4 * standard_error < accuracy["oracle"]
    assert "no gain was shown" in result.verdict


def test_leave_one_out_splits_by_group_and_scores_pooled_predictions():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(16), 3)
    X = rng.normal(size=(16, 3))[groups]
    result = evaluate(make_classifier(), X, groups % 2, groups=groups, eval="loo")

    assert len(result.splits) == 16
    assert result.table.accuracy["knn"] < 0.8
    expected_auc = sklearn_metrics.roc_auc_score(result.predictions.target, result.predictions.p_1)
    assert result.table.auc["mean"] == pytest.approx(expected_auc)


class TimeOrderCheckingRegressor(RegressorMixin, BaseEstimator):
    """A regressor that asserts that the timestamps in column 0 are later than those that it was fitted on."""

    def fit(self, X, y):
        self.max_timestamp_ = X[:, 0].max()
        return self

    def predict(self, X):
        assert X[:, 0].min() > self.max_timestamp_
        return np.full(len(X), self.max_timestamp_)


@pytest.mark.parametrize("protocol", ["time", "holdout"])
def test_time_series_learners_are_fitted_only_on_earlier_rows(protocol):
    timestamps = np.random.default_rng(0).permutation(300) // 2
    model = DynamicEnsembleRegressor([TimeOrderCheckingRegressor()], "mean")
    result = evaluate(model, timestamps[:, None], timestamps, eval=protocol, time=timestamps)
    assert (result.predictions.prediction < result.predictions.target).all()


def test_test_targets_affect_neither_predictions_nor_baseline_selection():
    X, y = make_friedman1(400, random_state=0)
    model = DynamicEnsembleRegressor([Ridge(), DecisionTreeRegressor()], "neighbor_acc", random_state=0)
    result = evaluate(model, X, y)
    corrupted_y = np.where(np.isin(np.arange(400), result.test_indices), -1e6, y)
    corrupted_result = evaluate(model, X, corrupted_y)

    assert (result.predictions.prediction == corrupted_result.predictions.prediction).all()
    baselines = [comparison.rival for comparison in result.comparisons]
    assert [comparison.rival for comparison in corrupted_result.comparisons] == baselines


def test_returned_model_is_the_tested_one_unless_refit_is_set():
    X, y = make_classification(300, random_state=0)
    result = evaluate(make_classifier("stacking"), X, y)
    np.testing.assert_allclose(
        result.model.predict_proba(X[result.test_indices])[:, 1], result.predictions.p_1
    )
    assert len(evaluate(make_classifier(), X, y, refit=True).model.held_out_) == 300


def test_imbalanced_target_uses_average_precision_and_a_tuned_threshold():
    X, y = make_classification(6000, 6, weights=[0.98], flip_y=0, class_sep=0.8, random_state=1)
    pool = [GaussianNB(), LogisticRegression()]
    result = evaluate(make_classifier("stacking", pool), X, np.where(y, "fraud", "ok"))

    assert "On average precision" in result.verdict
    assert result.positive_class == "fraud"
    assert result.table.recall["stacking"] > 0.2
    assert 0 < result.model.threshold_ < 0.5


def test_unlabeled_rows_are_counted_and_an_unpredicted_class_is_reported():
    X, y = make_classification(300, random_state=0)
    labels = pd.Series(np.array(["a", "b"])[y], index=np.arange(300)[::-1])
    labels.iloc[:10] = None
    labels.iloc[10] = "singleton"
    model = make_classifier(learners=POOL[:1])
    result = evaluate(model, X, labels, groups=pd.Series(range(300), labels.index), eval="kfold")

    assert result.data.get_summary()["unlabeled"] == 10
    assert sorted(result.predictions.row) == list(range(10, 300))
    assert "never predicted: 'singleton'" in result.notes[-1]


def test_model_names_in_the_table_are_unique():
    X, y = make_classification(300, random_state=0)
    model = make_classifier(NeighborAccuracy(exact=True), [("mean", GaussianNB()), ("oracle", GaussianNB())])
    names = evaluate(model, X, y, also=[NeighborAccuracy(5, exact=True)]).table.index.tolist()
    assert names[:2] == ["mean (learner)", "oracle (learner)"]
    assert names[-3:] == ["NeighborAccuracy(exact=True, k=5)", "neighbor_acc", "oracle"]


def test_dynamic_methods_beat_majority_vote_if_competence_varies_by_region():
    model = make_classifier("neighbor_acc", "paper", cv=0.5)
    accuracy = evaluate_table(model, builtin.regions(), also=["loss_predictor"]).table.accuracy
    assert min(accuracy["loss_predictor"], accuracy["neighbor_acc"]) > accuracy["majority"] + 0.05


@pytest.mark.parametrize("name", ["nursery", "soybean"])
def test_datasets_with_very_small_classes_are_evaluated(name, shared):
    table = read_table(shared / "data" / "edge" / f"{name}.parquet", "target")
    result = evaluate_table(make_classifier("stacking", "paper", cv=0.7), table)
    assert result.table.accuracy["stacking"] > 0.8
    assert result.table.auc["stacking"] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval": "kfolds"}, "kfold"),
        ({"eval": Protocol("kfold", folds=50)}, "50 folds were requested, but 40 samples"),
        ({"eval": "bootstrap", "time": np.arange(40)}, "ordered in time"),
        ({"eval": KFold()}, "holdout, kfold"),
        ({"time": ["week 5"] * 40}, "Convert it to dates"),
        ({"time": "day"}, "Pass the column"),
        ({"metric": "rmse"}, "accuracy"),
        ({"groups": [1, 2]}, "groups has 2 rows"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(make_classifier(), *make_classification(40), **options)


def test_class_prior_drift_gives_no_spurious_gain():
    rng = np.random.default_rng(0)
    y = rng.random(1800) < np.linspace(0.03, 0.6, 1800)
    random_outputs = rng.random((1800, 2))
    model = make_classifier("stacking", "precomputed")
    result = evaluate(model, None, y, random_outputs, eval="time", metric="auc")

    assert "no gain was shown" in result.verdict
    assert abs(result.comparisons[0].gain) < 0.05


@pytest.mark.parametrize("learners", [[TimeOrderCheckingRegressor()], "precomputed"])
def test_time_series_cv_makes_the_latest_rows_the_test_set(learners):
    timestamps = np.arange(100.0)
    outputs = timestamps[:, None] if learners == "precomputed" else None
    model = DynamicEnsembleRegressor(learners, "mean", cv=TimeSeriesSplit(2))
    result = evaluate(model, timestamps[:, None], timestamps, outputs)
    assert result.test_indices.tolist() == list(range(80, 100))


def test_ordered_categorical_timestamps_are_split_in_category_order():
    months = np.arange(240) // 20
    month_names = pd.Series(pd.Categorical.from_codes(months, list("zyxwvutsrqpo"), ordered=True))
    model = DynamicEnsembleRegressor([TimeOrderCheckingRegressor()], "mean")
    result = evaluate(model, months[:, None], months, eval="time", time=month_names)
    assert months[result.test_indices].min() == 2


def test_explicit_threshold_applies_to_the_minority_class():
    X, y = make_classification(1000, weights=[0.94], random_state=0)
    model = make_classifier(learners=POOL[:1], threshold=np.float32(0.25))
    predictions = evaluate(model, X, np.where(y, "fraud", "ok")).predictions
    assert ((predictions.prediction == "fraud") == (predictions.p_fraud >= 0.25)).all()


def test_invalid_target_splitter_or_output_directory_is_rejected(tmp_path):
    X, y = make_classification(40)
    (tmp_path / "run.json").write_text('{"by": "another program"}')
    for model, target, output_directory, message in [
        (make_classifier(), np.eye(2)[y], None, "1d array"),
        (make_classifier(), np.arange(40), None, "looks like an ID"),
        (make_classifier(cv=PredefinedSplit(y)), y, None, "names fixed rows"),
        (make_classifier(), y, tmp_path, "would be overwritten"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(model, X, target, folder=output_directory)


def test_also_compares_methods_whose_parameters_are_arrays():
    rng = np.random.default_rng(0)
    y = rng.normal(size=100)
    outputs = y[:, None] + rng.normal(size=(100, 2))
    model = DynamicEnsembleRegressor("precomputed", "mean", trainer={"max_epochs": 1}, random_state=0)
    costs = np.array([1.0, 3.0])

    result = evaluate(model, None, y, outputs, also=[Cascade(costs)])
    cascade_result = evaluate(
        model.set_params(method=Cascade(costs)), None, y, outputs, also=[Cascade(costs.copy())]
    )

    assert list(result.roles.values()).count("method") == 1
    assert list(cascade_result.roles.values()).count("method") == 1
