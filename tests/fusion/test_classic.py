"""Tests of the classic methods: hand-computed cases, and properties that all of them must have."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from omegaconf import OmegaConf

from dynens.fusion.classic import CLASSIC_METHODS, base, meta, regions
from dynens.neighbors import index
from dynens.splits import Folds
from tests.fitting import fit_method

CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf"
METHODS_AND_TASKS = [(name, task) for name, cls in CLASSIC_METHODS.items() for task in cls.tasks]
parametrize_methods = pytest.mark.parametrize(("name", "task"), METHODS_AND_TASKS)


def make_problem(task, n_samples=150):
    """Return features, outputs and y. Learners 0 and 1 are each accurate on one half; 2 and 3 are random."""
    rng = np.random.default_rng(n_samples)
    features = torch.tensor(rng.normal(size=(n_samples, 2)))
    is_expert = torch.zeros(n_samples, 4, dtype=torch.bool)
    is_expert[:, 0] = features[:, 0] < 0
    is_expert[:, 1] = features[:, 0] >= 0
    if task == "regression":
        y = torch.tensor(rng.normal(size=n_samples))
        noise = torch.tensor(rng.normal(size=(n_samples, 4))) * torch.where(is_expert, 0.05, 2)
        return features, y[:, None] + noise, y
    y = torch.tensor(rng.integers(3, size=n_samples))
    signal = 5 * is_expert[:, :, None] * F.one_hot(y)[:, None]
    logits = torch.tensor(rng.normal(size=(n_samples, 4, 3))) + signal
    return features, logits.softmax(2), y


def fit_on_line(name, predicted_labels, y, **params):
    """Fit on samples at x = 1, 2, 3, ..., whose outputs are `predicted_labels`, one-hot in three classes."""
    features = torch.arange(1.0, len(y) + 1, dtype=torch.float64)[:, None]
    outputs = F.one_hot(torch.tensor(predicted_labels), 3).double()
    return fit_method(CLASSIC_METHODS[name](**params), features, outputs, torch.tensor(y))


def make_query(predicted_labels):
    """Return the features and the one-hot outputs of one query at x = 0."""
    return torch.zeros(1, 1, dtype=torch.float64), F.one_hot(torch.tensor([predicted_labels]), 3).double()


def compute_competence(fusion: base.SelectionFusion, features, outputs):
    """Compute (M,) the learners' competence for the first query."""
    return fusion.method.competence(fusion.find_region(features, outputs))[0]


def get_meta_coefficients(fusion: base.SelectionFusion):
    meta_classifier = fusion.reference_set.meta_classifier
    assert isinstance(meta_classifier, meta.NaiveBayes)
    return meta_classifier.coefficients


def test_des_mi_weights_neighbors_by_their_local_class_frequency():
    # Two of the three neighbors have class 0, and one has class 1. The 900 distant samples must not count.
    fusion = fit_on_line("des_mi", [[0, 1], [0, 1], [0, 1]] + [[2, 2]] * 900, [0, 0, 1] + [1] * 900, k=3)
    majority_weight = 1 / (1 + math.exp(1.8))
    minority_weight = 1 / (1 + math.exp(0.9))

    expected = np.array([2 * majority_weight, minority_weight]) / (2 * majority_weight + minority_weight)

    np.testing.assert_allclose(compute_competence(fusion, *make_query([0, 1])), expected)
    assert fusion.weights(*make_query([0, 1])).tolist() == [[0, 1]]


def test_des_kl_negates_divergence_from_uniform_for_wrong_predictions():
    features = torch.tensor([[1.0], [2.0]]).double()
    outputs = torch.tensor([[[1, 0], [0.5, 0.5], [0.25, 0.75]], [[0, 1], [0.5, 0.5], [0.75, 0.25]]]).double()
    fusion = fit_method(CLASSIC_METHODS["des_kl"](), features, outputs, torch.tensor([0, 0]))
    query = torch.zeros(1, 1).double(), outputs[:1]
    divergence = 0.25 * math.log2(0.5) + 0.75 * math.log2(1.5)
    potential_difference = (math.exp(-1) - math.exp(-4)) / (math.exp(-1) + math.exp(-4))

    expected = [potential_difference, 0, -divergence * potential_difference]

    np.testing.assert_allclose(compute_competence(fusion, *query), expected, atol=1e-12)
    assert fusion.weights(*query).tolist() == [[1, 0, 0]]


def test_potential_method_uses_nearest_sample_for_distant_query():
    fusion = fit_on_line("exponential", [[0, 1], [1, 0]], [0, 0])
    features, outputs = make_query([0, 1])
    assert fusion.weights(features + 1000, outputs).tolist() == [[0, 1]]


def test_des_knn_selects_most_diverse_of_most_accurate_learners():
    # Learners 0 and 1 make one error each. Learner 0 has two double faults, and learner 1 has none.
    fusion = fit_on_line("des_knn", [[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 1, 1]], [0, 0, 0], k=3, diverse=0.25)
    assert fusion.weights(*make_query([0, 1, 2, 2])).tolist() == [[0, 1, 0, 0]]


def test_regression_hit_is_an_error_within_twice_the_minimum():
    outputs = torch.tensor([[1.0, -2.0, 3.0], [5.0, 1.0, -9.0]])
    fusion = fit_method(
        CLASSIC_METHODS["knora_iu"](k=2), torch.tensor([[1.0], [2.0]]), outputs, torch.zeros(2)
    )
    np.testing.assert_allclose(fusion.weights(torch.zeros(1, 1), outputs[:1]), [[0.4, 0.6, 0]])


def test_lwse_gives_duplicate_learners_equal_weights():
    fusion = fit_on_line("lwse_u", [[0, 2, 0], [1, 2, 1]], [0, 1], k=2)
    np.testing.assert_allclose(fusion.weights(*make_query([0, 1, 2])), [[0.5, 0, 0.5]])


def test_tied_votes_give_exactly_equal_probabilities():
    # Of 10 votes, class 0 gets 3 and class 1 gets 1 + 2. In floating point, 0.1 + 0.2 > 0.3.
    fusion = fit_on_line("knora_u", [[0, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 1, 1, 1, 0]], [0, 0, 0], k=3)
    probabilities = fusion(*make_query([0, 1, 1, 2, 2]))
    assert probabilities[0, 0] == probabilities[0, 1]


@pytest.mark.parametrize(
    "name", ["knora_u", "knora_e", "knop", "des_p", "knora_iu", "rrc", "dews_v", "lwse_u"]
)
@pytest.mark.parametrize("mode", ["selection", "weighting", "hybrid"])
def test_weights_are_uniform_where_no_learner_is_competent(name, mode):
    fusion = fit_on_line(name, [[1, 2]] * 3, [0] * 3, k=3, mode=mode)
    np.testing.assert_allclose(fusion.weights(*make_query([1, 2])), [[0.5, 0.5]])


def test_hardness_uses_and_reports_knn_vote_only_where_learners_disagree():
    fusion = fit_on_line("ola", [[1, 2]] * 4, [0, 0, 0, 1], k=4, hardness=0.3)
    output = fusion.compute_output(*make_query([1, 2]), return_weights=True)
    assert output.auxiliary_weights["neighbors"].tolist() == [1]
    assert fusion(*make_query([1, 2])).tolist() == [[0.75, 0.25, 0]]
    assert fusion(*make_query([2, 2])).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("name", ["ola", "knora_u", "dews_u", "lwse_u", "exponential", "static_selection"])
def test_sample_weight_is_equivalent_to_repeating_samples(name):
    features, outputs, y = make_problem("classification", 12)
    repeats = torch.tensor([1, 9, 1, 1, 2, 1, 7, 1, 1, 3, 1, 1])
    repeated_problem = [tensor.repeat_interleave(repeats, dim=0) for tensor in (features, outputs, y)]

    def make_method(k):
        return CLASSIC_METHODS[name]() if name == "static_selection" else CLASSIC_METHODS[name](k=k)

    weighted_fusion = fit_method(make_method(len(y)), features, outputs, y, repeats.double())
    repeated_fusion = fit_method(make_method(int(repeats.sum())), *repeated_problem)

    np.testing.assert_allclose(
        weighted_fusion.weights(features, outputs), repeated_fusion.weights(features, outputs), atol=1e-9
    )


@pytest.mark.parametrize("max_small_group_size", [2, 256])
def test_meta_des_neighbors_exclude_the_group_of_the_query(max_small_group_size, monkeypatch):
    monkeypatch.setattr(meta, "MAX_SMALL_GROUP_SIZE", max_small_group_size)
    points, _, _ = make_problem("regression")
    groups = (points[:, 0] * 15).long()
    distances = torch.cdist(points, points).masked_fill(groups[:, None] == groups, torch.inf)
    assert torch.equal(meta.find_neighbors_outside_group(points, groups, 7), distances.argsort(dim=1)[:, :7])


def test_meta_des_has_no_leakage_from_duplicates_within_a_group():
    features, outputs, y = (tensor.repeat_interleave(3, dim=0) for tensor in make_problem("classification"))
    random_outputs = outputs[:, 2:]
    method = CLASSIC_METHODS["meta_des"](k=2, k_outputs=2)

    ungrouped_fusion = fit_method(method, features, random_outputs, y)
    grouped_fusion = fit_method(method, features, random_outputs, y, folds=Folds(np.arange(len(y)) // 3))

    # The first meta-feature is the hit on the nearest neighbor.
    assert get_meta_coefficients(ungrouped_fusion)[0] > 1
    assert get_meta_coefficients(grouped_fusion)[0].abs() < 0.5


def test_meta_des_ignores_a_group_that_contains_all_samples():
    problem = make_problem("classification")
    method = CLASSIC_METHODS["meta_des"]()
    grouped_fusion = fit_method(method, *problem, folds=Folds(np.zeros(150, dtype=int)))
    ungrouped_fusion = fit_method(method, *problem)
    assert torch.equal(get_meta_coefficients(grouped_fusion), get_meta_coefficients(ungrouped_fusion))


def test_meta_des_quantization_is_equal_in_float32_and_float64():
    tenths = torch.arange(11, dtype=torch.float64) / 10
    expected = np.digitize(tenths, np.linspace(0.1, 1, 10))
    for probabilities in (tenths, tenths.float(), tenths.float().double()):
        np.testing.assert_array_equal(meta.quantize_probabilities(probabilities), expected)


@pytest.mark.parametrize("name", CLASSIC_METHODS)
def test_hyperparameters_accept_numpy_scalars(name):
    features, outputs, y = make_problem("classification")
    method = CLASSIC_METHODS[name]()
    numpy_params = {
        key: np.array(value)[()] for key, value in method.get_params().items() if type(value) in (int, float)
    }
    expected = fit_method(method, features, outputs, y)(features, outputs)

    fusion = fit_method(CLASSIC_METHODS[name](**numpy_params), features, outputs, y)

    assert torch.equal(fusion(features, outputs), expected)


@parametrize_methods
def test_prediction_after_float32_fit_is_independent_of_batch_and_chunk_size(name, task, monkeypatch):
    features, outputs, y = make_problem(task)
    y = y.float() if task == "regression" else y
    fusion = fit_method(CLASSIC_METHODS[name](), features.float(), outputs.float(), y)
    fusion = pickle.loads(pickle.dumps(fusion.double()))
    query_features, query_outputs, _ = make_problem(task, 40)
    expected = fusion(query_features, query_outputs)
    weights = fusion.weights(query_features, query_outputs)

    assert (weights >= 0).all()
    np.testing.assert_allclose(weights.sum(1), 1)
    single_predictions = [fusion(query_features[row, None], query_outputs[row, None]) for row in range(8)]
    np.testing.assert_allclose(torch.cat(single_predictions), expected[:8], atol=1e-9)
    monkeypatch.setattr("dynens.utils.chunking.CPU_CHUNK_SIZE", 50)
    np.testing.assert_allclose(fusion(query_features, query_outputs), expected, atol=1e-9)


@parametrize_methods
def test_local_expert_gets_more_than_uniform_weight(name, task):
    features, outputs, _ = make_problem(task, 100)
    weights = fit_method(CLASSIC_METHODS[name](), *make_problem(task)).weights(features, outputs)
    expert_weights = weights.gather(1, (features[:, :1] >= 0).long())
    assert expert_weights.mean() > 0.3  # the uniform weight is 0.25


@parametrize_methods
def test_method_creates_no_tensor_on_default_device(name, task):
    features, outputs, y = make_problem(task)
    expected = fit_method(CLASSIC_METHODS[name](), features, outputs, y)(features, outputs)
    with torch.device("meta"):
        fusion = fit_method(CLASSIC_METHODS[name](), features, outputs, y)
        assert torch.equal(fusion(features, outputs), expected)


@parametrize_methods
def test_single_learner_without_features_returns_its_outputs(name, task):
    features, outputs, y = make_problem(task)
    fusion = fit_method(CLASSIC_METHODS[name](combine="soft"), features[:, :0], outputs[:, :1], y)
    np.testing.assert_allclose(fusion(features[:, :0], outputs[:, :1]), outputs[:, 0])


def test_shared_index_preserves_predictions_and_avoids_repeated_searches(monkeypatch):
    fusions = [
        fit_method(cls(), *make_problem("classification")).double() for cls in CLASSIC_METHODS.values()
    ]
    features, outputs, _ = make_problem("classification", 40)
    expected = [fusion(features, outputs) for fusion in fusions]
    query_counts = []
    original_function = index.rank_candidates

    def record_query_count(queries, *args):
        query_counts.append(len(queries))
        return original_function(queries, *args)

    monkeypatch.setattr(index, original_function.__name__, record_query_count)

    regions.share_neighbor_indexes(fusions)

    torch.testing.assert_close([fusion(features, outputs) for fusion in fusions], expected)
    # By features and by output profiles, for all samples and for those on which the learners disagree.
    assert sum(query_counts) <= 4 * len(features)


def test_set_params_after_fit_does_not_change_fusion():
    method = CLASSIC_METHODS["ola"](k=3)
    fusion = fit_method(method, *make_problem("classification"))
    method.set_params(k=50)
    assert isinstance(fusion, base.SelectionFusion)
    assert fusion.method.k == 3


@pytest.mark.parametrize(
    ("name", "params", "task", "message"),
    [
        ("ola", {"k": 21}, "classification", r"k=21 exceeds .* \(20\)"),
        ("knop", {"k": 21}, "classification", r"k=21 exceeds .* \(20\)"),
        ("rrc", {"k": 21, "frienemy": True}, "classification", r"k=21 exceeds .* \(20\)"),
        ("meta_des", {"k": 20}, "classification", r"must be less than .* \(20\)"),
        ("des_clustering", {"cells": 21}, "classification", r"cells=21 exceeds .* \(20\)"),
        ("knora_u", {"k": 0}, "classification", "positive integer"),
        ("knora_u", {"mode": "both"}, "classification", "Choose from selection"),
        ("knora_u", {"hardness": True}, "classification", "from 0 to 1"),
        ("knora_u", {"safe_k": 8}, "classification", "safe_k=8 exceeds k=7"),
        ("des_knn", {"accurate": 50}, "classification", "from 0 to 1"),
        ("dews_u", {"temperature": 0}, "regression", "positive finite number"),
        ("dews_u", {"temperature": True}, "regression", "positive finite number"),
        ("lca", {}, "regression", "does not support regression"),
        ("ola", {"frienemy": True}, "regression", "require classification"),
    ],
)
def test_invalid_hyperparameters_raise_without_data(name, params, task, message):
    with pytest.raises(ValueError, match=message):
        CLASSIC_METHODS[name](**params).validate_params(task, n_samples=20, n_learners=4)


def test_each_config_instantiates_its_method_and_lists_all_defaults():
    for name, cls in CLASSIC_METHODS.items():
        config = OmegaConf.load(CONFIG_DIRECTORY / "model" / f"{name}.yaml")
        assert type(instantiate(config)) is cls
        assert {key: value for key, value in config.items() if key != "_target_"} == cls().get_params()
    assert set(CLASSIC_METHODS) <= set(
        OmegaConf.load(CONFIG_DIRECTORY / "experiment" / "all_methods.yaml").also
    )


@pytest.mark.parametrize("name", CLASSIC_METHODS)
def test_tie_breaking_with_one_hot_outputs_is_independent_of_batch_size(name):
    rng = np.random.default_rng(0)
    features = torch.tensor(rng.normal(size=(130, 6)))
    y = torch.tensor(rng.integers(3, size=130))
    random_labels = torch.tensor(rng.integers(3, size=(130, 37)))
    uses_true_label = torch.tensor(rng.random((130, 37)) < 0.5)
    outputs = F.one_hot(torch.where(uses_true_label, y[:, None], random_labels)).double()
    fusion = fit_method(CLASSIC_METHODS[name](), features[30:], outputs[30:], y[30:])
    expected = fusion.weights(features[:30], outputs[:30])

    single_weights = [fusion.weights(features[row, None], outputs[row, None]) for row in range(30)]

    np.testing.assert_allclose(torch.cat(single_weights), expected, atol=1e-8)
