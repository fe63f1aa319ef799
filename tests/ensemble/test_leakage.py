"""No target leakage through ID columns, target encoding or early stopping."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import TimeSeriesSplit

from dynens import evaluate
from dynens.evaluation import Protocol
from dynens.pool.builtin import make_builtin_pool
from dynens.splits import Folds
from tests.ensemble.factories import make_classifier


def test_row_number_column_is_dropped_as_an_id_in_bootstrap_splits(rng):
    X = pd.DataFrame({"index": np.arange(300), "noise": rng.normal(size=300)})
    y = np.arange(300) // 150

    result = evaluate(make_classifier("paper", cv=2), X, y, eval=Protocol("bootstrap", repeats=1))

    assert result.table.accuracy.drop("oracle").max() < 0.7


@pytest.mark.parametrize("structure", ["groups", "time"])
def test_target_encoding_uses_only_other_groups_or_earlier_samples(structure, rng):
    shop_ids = np.arange(2000) // 20
    X = pd.DataFrame({"shop": shop_ids.astype(str)})
    y = rng.normal(size=100)[shop_ids]
    folds = Folds(shop_ids) if structure == "groups" else Folds(np.arange(2000), timestamps=shop_ids)
    learner = make_builtin_pool("strong", "regression")["linear"]

    learner.fit(X, y)
    # A category without a one-hot column is represented by its target encoding alone.
    _, one_hot_categories = learner.preprocessor_.encoder_.vocabularies_[0]
    X_infrequent = X[~X.shop.isin(list(one_hot_categories))]
    assert learner.predict(X_infrequent).std() > 0.5

    learner.fit(X, y, folds=folds)
    assert learner.predict(X_infrequent).std() < 0.01


@pytest.mark.parametrize("structure", ["groups", "duplicates", "time"])
def test_boosting_validation_set_is_independent_and_contains_every_class(structure, rng, monkeypatch):
    fit_calls = []
    original_fit = HistGradientBoostingClassifier.fit

    def record_fit(self, X, y, *args, **kwargs):
        fit_calls.append({"X": X, **kwargs})
        return original_fit(self, X, y, *args, **kwargs)

    monkeypatch.setattr(HistGradientBoostingClassifier, "fit", record_fit)
    n_samples = 24_000
    group_ids = np.arange(n_samples) // 3
    X = np.c_[group_ids, rng.normal(size=n_samples // 3)[group_ids]]
    is_rare_class = group_ids % 2000 == 1990
    y = np.where(is_rare_class, 2, rng.integers(2, size=n_samples))
    if structure != "duplicates":
        X[:, 1] += rng.random(n_samples)
    learner = make_builtin_pool("strong", "classification")["shallow_boosting"].set_params(max_samples=None)
    model = make_classifier([learner], cv=TimeSeriesSplit(2) if structure == "time" else 0.1)

    model.fit(X, y, groups=group_ids if structure == "groups" else None)

    train_group_ids = fit_calls[0]["X"][:, 0]
    validation_group_ids = fit_calls[0]["X_val"][:, 0]
    assert set(fit_calls[0]["y_val"]) == {0, 1, 2}
    if structure == "time":
        assert train_group_ids.max() <= validation_group_ids.min()
        # The second call refits on all samples, so that the model includes the latest ones.
        assert len(fit_calls[1]["X"]) == n_samples
    else:
        assert not np.isin(validation_group_ids, train_group_ids).any()
