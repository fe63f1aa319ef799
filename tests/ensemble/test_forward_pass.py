"""One forward pass gives an evaluation everything that it reports about a method."""

from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from dynens import DynamicEnsembleClassifier, KnoraU, NeighborAccuracy, evaluate
from dynens.estimators import ESTIMATORS
from dynens.evaluation import split
from dynens.fusion import METHODS
from dynens.fusion.gate.kernel import KernelNeighbors
from dynens.neighbors.index import NeighborIndex

SHORT_TRAINING = {"max_epochs": 2}


def make_classification_data(group_size):
    """Return 800 samples in groups of `group_size` near-duplicates that share a label."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(800 // group_size, 4))
    labels = (centers[:, 0] * centers[:, 1] + rng.normal(size=len(centers)) / 4 > 0).astype(int)
    X = centers.repeat(group_size, axis=0) + rng.normal(size=(800, 4)) / 100
    return X, labels.repeat(group_size)


def count_searched_samples(monkeypatch):
    """Return a counter of the samples that each search structure is queried with during test prediction."""
    counts = Counter()
    predict_test_set = split.predict_test_set

    def wrap_search(search):
        def count_queries(self, queries, *args, **kwargs):
            counts[id(self)] += len(queries)
            return search(self, queries, *args, **kwargs)

        return count_queries

    def predict_and_count(*args):
        with monkeypatch.context() as patch:
            patch.setattr(NeighborIndex, "search", wrap_search(NeighborIndex.search))
            patch.setattr(KernelNeighbors, "forward", wrap_search(KernelNeighbors.forward))
            patch.setattr(
                KernelNeighbors,
                "compute_nearest_distances",
                wrap_search(KernelNeighbors.compute_nearest_distances),
            )
            return predict_test_set(*args)

    monkeypatch.setattr(split, "predict_test_set", predict_and_count)
    return counts


@pytest.mark.parametrize(
    ("method", "group_size", "expected_structure_count"),
    [
        ("gate", 1, 1),
        # The near-duplicate detector, and one gate each for seen and unseen groups.
        ("gate", 4, 3),
        (KnoraU(hardness=0.3), 1, 1),
        (NeighborAccuracy(exact=True), 1, 1),
    ],
)
def test_an_evaluation_searches_for_each_test_sample_once(
    method, group_size, expected_structure_count, monkeypatch
):
    counts = count_searched_samples(monkeypatch)
    pool = [KNeighborsClassifier(3), LogisticRegression()]
    model = DynamicEnsembleClassifier(pool, method, cv=2, trainer=SHORT_TRAINING, random_state=0)

    result = evaluate(model, *make_classification_data(group_size))

    assert list(counts.values()) == [len(result.predictions)] * expected_structure_count


@pytest.mark.parametrize(
    ("name", "task"), [(name, task) for name, method in METHODS.items() for task in method.tasks]
)
def test_the_combined_output_equals_the_separate_calls(name, task):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 2))
    scores = X[:, :1] + rng.normal(size=(150, 3))
    y = X[:, 0] if task == "regression" else X[:, 0] > 0
    outputs = scores if task == "regression" else 1 / (1 + np.exp(-scores))
    method = METHODS[name]([1, 2, 3]) if name == "cascade" else name
    model = ESTIMATORS[task]("precomputed", method, trainer={"max_epochs": 1}, random_state=0)
    fusion = model.fit(X, y, outputs).fusion_
    batch = torch.from_numpy(X), model.outputs_.double()

    output = fusion.compute_output(*batch, return_weights=True)

    torch.testing.assert_close(output.prediction, fusion(*batch))
    torch.testing.assert_close(output.weights, fusion.weights(*batch))


def test_a_missing_output_does_not_trigger_a_search_for_unanimous_samples(monkeypatch):
    X, y = make_classification_data(group_size=1)
    outputs = np.column_stack([X[:, 0] > 0, X[:, 0] > 0, X[:, 0] > 0]) * 0.6 + 0.2
    model = DynamicEnsembleClassifier("precomputed", "knora_u", random_state=0).fit(X, y, outputs)
    outputs[0, 0] = np.nan
    query_counts = []
    search = NeighborIndex.search

    def count_queries(self, queries, *args):
        query_counts.append(len(queries))
        return search(self, queries, *args)

    monkeypatch.setattr(NeighborIndex, "search", count_queries)
    model.predict(X, outputs)

    assert query_counts == [1]
