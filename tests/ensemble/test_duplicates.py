"""Exact duplicates are detected, and stay on one side of every split."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import KFold, LeaveOneGroupOut, TimeSeriesSplit
from sklearn.neighbors import KNeighborsClassifier

from dynens import evaluate
from dynens.data import read_table
from dynens.evaluation import Protocol
from dynens.runs.evaluate import evaluate_table
from dynens.validation.duplicates import find_duplicate_groups
from tests.ensemble.factories import make_classifier

# On random labels, 1-NN is accurate only for samples that have a duplicate in its training set.
NEAREST_NEIGHBOR_POOL = [("nearest", KNeighborsClassifier(1))]
MAX_ACCURACY_WITHOUT_LEAKAGE = 0.62
MIN_ACCURACY_WITH_LEAKAGE = 0.7

CONVERTERS = {
    "dataframe": lambda X: X,
    "array": lambda X: X.to_numpy(),
    "sparse": lambda X: sparse.csr_matrix(X.to_numpy()),
    "images": lambda X: X.to_numpy().reshape(-1, 2, 2),
    "text": lambda X: X.x0.map("text {}".format),
    "one_column": lambda X: X[["x0"]],
    "missing_values_and_lists": lambda X: X.assign(x0=X.x0.where(X.x0 > 0), x1=[[value] for value in X.x1]),
}


def make_duplicated_noise(rng, n_unique=200):
    """Return X, random labels and duplicate IDs. Every sample occurs twice, in shuffled order.

    A learner can exceed an accuracy of 0.5 only if a split separates the duplicates.
    """
    duplicate_ids = rng.permutation(2 * n_unique) % n_unique
    X = pd.DataFrame(rng.normal(size=(n_unique, 4))[duplicate_ids]).add_prefix("x")
    y = rng.integers(2, size=n_unique)[duplicate_ids]
    return X, y, duplicate_ids


def measure_oof_accuracy(X, y, cv, groups=None):
    """Fit 1-NN under `cv` and `groups`, and return its out-of-fold accuracy."""
    model = make_classifier(NEAREST_NEIGHBOR_POOL, cv=cv).fit(X, y, groups=groups)
    y_pred = model.outputs_[:, 0].argmax(dim=1).numpy()
    return (y_pred == y[model.held_out_]).mean()


@pytest.mark.parametrize("container", CONVERTERS)
def test_duplicates_are_detected_in_every_container(container, rng):
    X, _, duplicate_ids = make_duplicated_noise(rng)
    assert adjusted_rand_score(duplicate_ids, find_duplicate_groups(CONVERTERS[container](X))) == 1


@pytest.mark.parametrize(
    ("n_features", "n_categories", "n_samples"), [(1, 100, 2000), (3, 3, 600), (5, 4, 2000), (8, 2, 300)]
)
def test_chance_collisions_of_categorical_rows_are_not_duplicates(n_features, n_categories, n_samples, rng):
    X = pd.DataFrame(rng.integers(n_categories, size=(n_samples, n_features))).astype(str)

    assert X.duplicated().mean() > 0.3
    assert find_duplicate_groups(X) is None
    assert find_duplicate_groups(pd.get_dummies(X)) is None
    assert find_duplicate_groups(X.assign(name="no. " + X[0])) is None


def test_continuous_rows_are_duplicates_at_any_repeat_count(rng):
    X = np.tile(rng.normal(size=(100, 4)), (40, 1))
    assert len(set(find_duplicate_groups(X))) == 100


def test_row_that_makes_up_a_large_fraction_of_the_data_is_not_grouped(rng):
    X, _, duplicate_ids = make_duplicated_noise(rng)
    X[duplicate_ids < 80] = 0.0
    assert np.bincount(find_duplicate_groups(X)).max() == 2


@pytest.mark.parametrize("cv", [5, 0.5, KFold(5, shuffle=True, random_state=0)])
def test_cross_validation_groups_duplicates_unless_groups_is_false(cv, rng):
    X, y, _ = make_duplicated_noise(rng)
    assert measure_oof_accuracy(X, y, cv) < MAX_ACCURACY_WITHOUT_LEAKAGE
    assert measure_oof_accuracy(X, y, cv, groups=False) > MIN_ACCURACY_WITH_LEAKAGE


@pytest.mark.parametrize("protocol", ["holdout", "kfold", "bootstrap"])
def test_evaluation_groups_duplicates_whose_ids_and_targets_differ(protocol, rng):
    X, _, duplicate_ids = make_duplicated_noise(rng)
    X = X.assign(id=np.arange(400))
    y = rng.integers(2, size=400)

    result = evaluate(make_classifier([LogisticRegression()], cv=2), X, y, eval=Protocol(protocol, repeats=1))

    for train_indices, test_indices in result.splits:
        assert set(duplicate_ids[train_indices]).isdisjoint(duplicate_ids[test_indices])


@pytest.mark.parametrize("cv", [4, LeaveOneGroupOut()])
def test_duplicates_across_groups_neither_leak_nor_merge_the_groups(cv, rng):
    X, y, _ = make_duplicated_noise(rng)
    assert measure_oof_accuracy(X, y, cv, groups=np.arange(400) % 4) < MAX_ACCURACY_WITHOUT_LEAKAGE


@pytest.mark.parametrize("cv", [KFold(2), KFold(4).split(np.arange(800))], ids=["splitter", "generator"])
def test_splitter_that_separates_all_duplicates_is_accepted_and_does_not_leak(cv, rng):
    X = np.tile(rng.normal(size=(200, 4)), (4, 1))
    y = np.tile(rng.integers(2, size=200), 4)
    assert measure_oof_accuracy(X, y, cv) < MAX_ACCURACY_WITHOUT_LEAKAGE


@pytest.mark.parametrize("cv", [5, 0.3, LeaveOneGroupOut()])
def test_groups_with_identical_rows_are_split_by_group_only(cv, rng):
    X = np.tile(rng.normal(size=(100, 4)), (10, 1))
    y = (X[:, 0] > 0).astype(int)
    assert measure_oof_accuracy(X, y, cv, groups=np.arange(1000) // 100) == 1


def test_time_series_splits_do_not_group_duplicates(rng):
    X, y, _ = make_duplicated_noise(rng)
    assert measure_oof_accuracy(X, y, TimeSeriesSplit(3)) > MIN_ACCURACY_WITH_LEAKAGE


@pytest.mark.parametrize(("group", "expects_leakage"), [(None, False), (False, True)])
def test_read_table_with_group_false_disables_duplicate_grouping(group, expects_leakage, rng, tmp_path):
    X, y, _ = make_duplicated_noise(rng)
    path = tmp_path / "table.csv"
    X.assign(y=y).to_csv(path, index=False)

    result = evaluate_table(make_classifier(NEAREST_NEIGHBOR_POOL), read_table(path, "y", group=group))

    assert (result.table.accuracy["nearest"] > 0.75) == expects_leakage
