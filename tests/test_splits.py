import numpy as np
import pytest

from dynens.evaluation import Protocol
from dynens.splits import Folds, make_cv_splits, subsample_stratified

N_SAMPLES = 600
rng = np.random.default_rng(0)
Y = (rng.random(N_SAMPLES) < 0.1).astype(int)
GROUPS = rng.integers(60, size=N_SAMPLES)
UNIQUE_GROUPS = np.arange(N_SAMPLES)


@pytest.mark.parametrize("protocol", ["holdout", "kfold", "repeated_kfold", "loo", "bootstrap"])
def test_train_and_test_groups_are_disjoint(protocol):
    for train, test in Protocol(protocol).generate_splits(Folds(GROUPS, Y)):
        assert len(test) > 0
        assert set(GROUPS[train]).isdisjoint(GROUPS[test])


@pytest.mark.parametrize(("protocol", "expected_count"), [("kfold", 1), ("repeated_kfold", 3), ("loo", 1)])
def test_every_sample_is_tested_equally_often(protocol, expected_count):
    splits = Protocol(protocol).generate_splits(Folds(UNIQUE_GROUPS, Y))
    test_indices = np.concatenate([test for _, test in splits])
    assert (np.bincount(test_indices) == expected_count).all()


@pytest.mark.parametrize("protocol", ["holdout", "kfold"])
def test_test_sets_are_stratified(protocol):
    for _, test in Protocol(protocol).generate_splits(Folds(UNIQUE_GROUPS, Y)):
        assert len(test) == N_SAMPLES / 5
        assert abs(Y[test].sum() - Y.sum() / 5) <= 1


def test_repeats_differ_and_are_reproducible():
    (_, first_test), (_, second_test) = Protocol("holdout", repeats=2).generate_splits(
        Folds(UNIQUE_GROUPS, Y)
    )
    (_, reproduced_test), _ = Protocol("holdout", repeats=2).generate_splits(Folds(UNIQUE_GROUPS, Y))
    np.testing.assert_array_equal(first_test, reproduced_test)
    assert (first_test != second_test).any()


def test_bootstrap_duplicates_stay_in_one_inner_fold():
    folds = Folds(UNIQUE_GROUPS, Y)
    train, test = folds.make_bootstrap_split()
    assert len(train) == N_SAMPLES
    assert len(test) == pytest.approx(N_SAMPLES / np.e, rel=0.15)
    for inner_train, validation in folds.take(train).split(5):
        assert set(train[inner_train]).isdisjoint(train[validation])


def test_training_samples_strictly_precede_validation_samples():
    timestamps = rng.integers(50, size=N_SAMPLES)
    folds = Folds(UNIQUE_GROUPS, Y, timestamps)
    for train, test in [*folds.split(5), folds.make_holdout_split(0.2)]:
        assert timestamps[train].max() < timestamps[test].min()
        for inner_train, validation in folds.take(train).make_inner_splits(3):
            assert timestamps[train][inner_train].max() < timestamps[train][validation].min()


def test_splits_respect_both_time_order_and_groups():
    timestamps = np.arange(N_SAMPLES)
    groups = timestamps // 7
    for train, test in Folds(groups, timestamps=timestamps).split(4):
        assert train.max() < test.min()
        assert set(groups[train]).isdisjoint(groups[test])


def test_groups_that_span_all_timestamps_are_rejected():
    timestamps = np.arange(N_SAMPLES)
    with pytest.raises(ValueError, match=r"data\.group=false"):
        Folds(timestamps % 7, timestamps=timestamps).split(4)


def test_split_accepts_classes_with_fewer_samples_than_folds():
    assert len(Folds(np.arange(6), np.array([0, 0, 1, 1, 2, 3])).split(5)) == 5


def test_split_rejects_more_folds_than_groups():
    with pytest.raises(ValueError, match="9 folds were requested, but 12 samples in 4 groups"):
        Folds(np.arange(12) % 4).split(9)


def test_subsample_is_stratified_with_a_minimum_for_rare_classes():
    y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [75_000, 24_869, 130, 1]))
    indices, weights = subsample_stratified(y, 10_000, seed=0, min_samples_per_class=50)
    assert np.bincount(y[indices]).tolist() == [7472, 2477, 50, 1]
    np.testing.assert_allclose(np.bincount(y[indices], weights), np.bincount(y), rtol=1e-3)
    assert (np.diff(indices) > 0).all()


@pytest.mark.parametrize(
    ("folds", "expected_n_splits"),
    [
        pytest.param(Folds(np.arange(5000)), 3, id="large"),
        pytest.param(Folds(np.arange(4999)), 5, id="small"),
        pytest.param(Folds(np.arange(5000) // 2), 5, id="grouped"),
        pytest.param(Folds(np.arange(5000), timestamps=np.arange(5000)), 5, id="time_series"),
    ],
)
def test_auto_cv_uses_three_folds_only_for_many_independent_samples(folds, expected_n_splits):
    splits, _ = make_cv_splits("auto", folds, None, np.arange(len(folds)))
    assert len(splits) == expected_n_splits
