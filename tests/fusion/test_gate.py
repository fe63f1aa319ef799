import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist
from scipy.special import softmax

from dynens.fusion import Gate, Stacking
from dynens.fusion.gate.auxiliary import fit_auxiliary_learners
from dynens.fusion.gate.effort import EFFORT_LEVELS, EffortLevel, TrainingBudget
from dynens.fusion.gate.fusion import GateFusion
from dynens.fusion.gate.kernel import (
    KernelAttention,
    augment_queries,
    augment_references,
    build_kernel_neighbors,
    quantize_embeddings,
    split_query_norms,
    split_reference_norms,
)
from dynens.fusion.gate.neighborhood import NeighborModel
from dynens.fusion.nets import create_mlp_ensemble
from dynens.fusion.stacking import (
    Stack,
    compute_ablation_effects,
    compute_stack_logits,
    get_theta_sizes,
    make_learner_slices,
    move_samples_last,
)
from dynens.splits import Folds
from tests.fitting import fit_method, make_oof_data

# A small random search over three configurations of each auxiliary learner.
SEARCH_EFFORT = EffortLevel(
    neighbor_budget=TrainingBudget(n_configs=3, max_selected_configs=2, n_epochs=4, batch_size=192, width=16),
    mlp_budget=TrainingBudget(
        n_configs=3, max_selected_configs=2, n_epochs=4, batch_size=64, width=32, depth=2
    ),
    max_samples=10_000,
    max_references=10_000,
)


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def to_binary_probabilities(logits):
    """Convert (n, M) logits to (n, M, 2) probabilities."""
    return torch.stack([(-logits).sigmoid(), logits.sigmoid()], dim=2)


def make_noisy_pool_data(n_samples, n_features=3, is_regression=False):
    """Return features, outputs and targets. Three learners observe the only relevant feature with noise."""
    features = torch.randn(n_samples, n_features)
    noisy_logits = 2 * features[:, :1] + torch.randn(n_samples, 3) / 2
    if is_regression:
        return features, noisy_logits / 2, features[:, 0] + torch.randn(n_samples) / 3
    y = torch.bernoulli((2 * features[:, 0]).sigmoid()).long()
    return features, to_binary_probabilities(noisy_logits), y


def make_interaction_data(n_samples, is_regression=False):
    """Return features, outputs and targets. The target is a product of two features; outputs are noise."""
    features = torch.randn(n_samples, 6)
    outputs = torch.randn(n_samples, 2)
    product = features[:, 0] * features[:, 1]
    if is_regression:
        return features, outputs, product
    return features, to_binary_probabilities(outputs), (product > 0).long()


def make_high_frequency_data(n_samples):
    """Return features, outputs and targets. The class alternates rapidly along the first feature."""
    features = torch.rand(n_samples, 2)
    moving_sum = torch.randn(4200).unfold(0, 200, 1).sum(dim=1)
    outputs = to_binary_probabilities(torch.randn(n_samples, 2))
    y = (moving_sum[(4000 * features[:, 0]).long()] > 0).long()
    return 3.4 * features - 1.7, outputs, y


def split_tensors(tensors, n_train):
    """Split each tensor into its first `n_train` samples and the rest."""
    return [tensor[:n_train] for tensor in tensors], [tensor[n_train:] for tensor in tensors]


def compute_loss(fusion, features, outputs, y):
    prediction = fusion(features, outputs)
    loss = F.mse_loss(prediction, y) if y.is_floating_point() else F.nll_loss(prediction.log(), y)
    return loss.item()


def compare_with_stacking(gate, tensors, n_train, folds=None):
    """Return the test losses of `gate` and of `Stacking`, both fitted on the first `n_train` samples."""
    train_tensors, test_tensors = split_tensors(tensors, n_train)
    fusions = [fit_method(method, *train_tensors, folds=folds) for method in (gate, Stacking())]
    return [compute_loss(fusion, *test_tensors) for fusion in fusions]


def count_references(model: NeighborModel):
    return len(model.kernel_neighbors.references)


def get_neighbor_model(fusion: GateFusion):
    return fusion.auxiliary_learners.best_neighbor_model


def test_highest_weight_goes_to_the_specialist_of_each_region():
    features = torch.randn(3000, 2)
    y = torch.randint(2, (3000,))
    region = 2 * (features[:, 0] > 0) + (features[:, 1] > 0)
    predicted_labels = torch.randint(2, (3000, 4)).scatter(1, region[:, None], y[:, None])
    outputs = to_binary_probabilities(4.0 * predicted_labels - 2)

    fusion = fit_method(Gate(), features[:2000], outputs[:2000], y[:2000])

    test_inputs = features[2000:], outputs[2000:]
    assert (fusion.weights(*test_inputs).argmax(dim=1) == region[2000:]).float().mean() > 0.9
    assert (fusion(*test_inputs).argmax(dim=1) == y[2000:]).float().mean() > 0.95


def test_gating_network_uses_a_learner_that_is_inverted_in_one_half_space():
    features = torch.randn(1500, 2)
    y = torch.randint(2, (1500,))
    sign = 2.0 * y - 1
    logits = torch.stack([sign / 2 + torch.randn(1500), 2 * sign * features[:, 0].sign()], dim=1)
    tensors = features, to_binary_probabilities(logits), y

    gate_loss, stacking_loss = compare_with_stacking(Gate(neighbors=False), tensors, 1000)

    assert gate_loss < stacking_loss / 3


@pytest.mark.parametrize("is_regression", [False, True])
def test_auxiliary_learners_fit_an_interaction_that_the_pool_misses_and_get_the_weight(is_regression):
    train_tensors, (features, outputs, y) = split_tensors(make_interaction_data(1200, is_regression), 800)

    fusion = fit_method(Gate(), *train_tensors)
    stack = fit_method(Stacking(), *train_tensors)

    assert compute_loss(fusion, features, outputs, y) < compute_loss(stack, features, outputs, y) / 3
    output = fusion.compute_output(features, outputs, return_weights=True)
    assert output.auxiliary_weights["neighborhood"].mean() > 0.8


@pytest.mark.parametrize("is_regression", [False, True])
def test_learner_that_outputs_noise_gets_a_low_weight(is_regression):
    features, outputs, y = make_noisy_pool_data(1000, is_regression=is_regression)
    noise = torch.randn(1000, 1)
    outputs = torch.cat([outputs, noise if is_regression else to_binary_probabilities(noise)], dim=1)

    weights = fit_method(Gate(), features, outputs, y).weights(features, outputs)

    assert weights[:, -1].mean() < 0.05
    torch.testing.assert_close(weights.sum(dim=1), torch.ones(1000))


def test_declared_groups_are_not_memorized():
    groups = np.arange(3600) // 6
    features, outputs, y = (tensor[groups] for tensor in make_noisy_pool_data(600, n_features=8))
    tensors = features + torch.randn_like(features) / 100, outputs, y

    gate_loss, stacking_loss = compare_with_stacking(Gate(), tensors, 1800, folds=Folds(groups[:1800]))

    assert gate_loss < 1.03 * stacking_loss


@pytest.mark.parametrize("split_by", ["groups", "time"])
def test_auxiliary_outputs_ignore_the_labels_of_the_same_group_and_of_later_samples(split_by):
    features, outputs, y = make_noisy_pool_data(200)
    indices = np.arange(200)
    folds = Folds(indices // 4) if split_by == "groups" else Folds(indices, timestamps=indices)
    splits = folds.split(4)
    # One group, or the earliest samples that get auxiliary outputs.
    probe_indices = splits[0][1][:4]
    flipped_y = y.clone()
    flipped_y[probe_indices if split_by == "groups" else slice(probe_indices[0], None)] ^= 1

    def compute_augmented_outputs(y):
        torch.manual_seed(0)
        data = make_oof_data(features, outputs, y, folds=folds)
        return fit_auxiliary_learners(data, splits, EFFORT_LEVELS["low"]).augmented_data.outputs

    original_outputs = compute_augmented_outputs(y)
    flipped_outputs = compute_augmented_outputs(flipped_y)

    torch.testing.assert_close(original_outputs[:4], flipped_outputs[:4], atol=1e-3, rtol=0)
    assert (original_outputs - flipped_outputs).abs().max() > 0.05


def test_sample_weights_shift_the_predicted_class_prior():
    features = torch.randn(600, 2)
    y = torch.arange(600) % 2
    outputs = to_binary_probabilities(torch.randn(600, 2))
    data = make_oof_data(features, outputs, y, sample_weight=0.4 + 1.2 * y)

    fusion = Gate(neighbors=False).fit(data).fusion
    auxiliary_learners = fit_auxiliary_learners(data, data.folds.split(4), SEARCH_EFFORT).auxiliary_learners

    test_features = torch.randn(500, 2)
    auxiliary_outputs, _ = auxiliary_learners(test_features)
    assert fusion(test_features, outputs[:500])[:, 1].mean() == pytest.approx(0.8, abs=0.03)
    assert auxiliary_outputs[:, :, 1].mean(dim=0).tolist() == pytest.approx([0.8] * 3, abs=0.04)


@pytest.mark.parametrize("feature_scale", [1.0, 0.0], ids=["noise features", "constant features"])
def test_random_labels_give_the_class_prior(feature_scale):
    features, outputs, _ = make_noisy_pool_data(1600)
    features = feature_scale * features
    y = (torch.rand(800) < 0.3).long()

    fusion = fit_method(Gate(), features[:800], outputs[:800], y)

    assert (fusion(features[800:], outputs[800:])[:, 1] - y.float().mean()).abs().mean() < 0.04


EDGE_CASES = {
    "identical learners": lambda features, outputs: (features, outputs[:, [0, 0, 0]]),
    "one learner": lambda features, outputs: (features, outputs[:, :1]),
    "hard labels": lambda features, outputs: (features, outputs.round()),
    "no features": lambda features, outputs: (features[:, :0], outputs),
    "outliers": lambda features, outputs: (features.where(features.abs() < 2.5, 1e6), outputs),
    "2,000 features": lambda features, outputs: (torch.randn(len(features), 2000), outputs),
}


@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.slow
def test_loss_on_edge_cases_is_close_to_stacking(case):
    features, outputs, y = make_noisy_pool_data(900)
    features, outputs = EDGE_CASES[case](features, outputs)

    gate_loss, stacking_loss = compare_with_stacking(Gate(), (features, outputs, y), 200)

    assert gate_loss < 1.08 * stacking_loss < 0.69


def test_learner_that_is_always_wrong_is_inverted():
    features, _, y = make_noisy_pool_data(300)
    outputs = F.one_hot(1 - y).float()[:, None]

    fusion = fit_method(Gate(), features[:200], outputs[:200], y[:200])

    assert torch.equal(fusion(features[200:], outputs[200:]).argmax(dim=1), y[200:])


@pytest.mark.parametrize(("n_samples", "n_groups"), [(40, 40), (200, 1)])
def test_gate_equals_stacking_without_enough_validation_data(n_samples, n_groups):
    tensors = make_noisy_pool_data(n_samples)

    fusion = fit_method(Gate(), *tensors, folds=Folds(np.arange(n_samples) % n_groups))

    assert isinstance(fusion, Stack)
    stack: Stack = fit_method(Stacking(), *tensors)
    assert torch.equal(fusion.theta, stack.theta)


@pytest.mark.parametrize("is_regression", [False, True])
def test_prediction_does_not_depend_on_the_batch(is_regression, monkeypatch):
    # Lightning's `log` creates tensors on the default device.
    monkeypatch.setattr("lightning.pytorch.LightningModule.log", lambda *_: None)
    features, outputs, y = make_interaction_data(400, is_regression)
    # Any tensor that the gate creates on the default device causes an error.
    with torch.device("meta"):
        fusion: GateFusion = fit_method(Gate(), features, outputs, y).double()
        features = features.double()
        outputs = outputs.double()
        unbatched = torch.cat([fusion(*sample) for sample in zip(features.split(1), outputs.split(1))])

    assert fusion.auxiliary_learners.mlps is not None, "the test must cover the auxiliary outputs"
    torch.testing.assert_close(unbatched, fusion(features, outputs), atol=1e-7, rtol=0)


def test_fusion_limits_its_references_and_predicts_without_lightning(monkeypatch):
    effort: EffortLevel = EFFORT_LEVELS["low"]
    monkeypatch.setitem(EFFORT_LEVELS, "low", replace(effort, max_references=50))
    features, outputs, y = make_interaction_data(400)
    fusion = fit_method(Gate(), features, outputs, y)
    script = (
        "import pickle, sys; fusion, *inputs = pickle.load(sys.stdin.buffer); fusion(*inputs); "
        "print('lightning' in sys.modules)"
    )

    process = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((fusion, features, outputs)), capture_output=True
    )

    assert process.stdout.strip() == b"False", process.stderr
    assert count_references(get_neighbor_model(fusion)) == 50


@pytest.mark.parametrize(("name", "value"), [("neighbors", 30), ("effort", "most")])
def test_invalid_hyperparameter_raises(name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        fit_method(Gate(**{name: value}), *make_noisy_pool_data(10))


def test_high_frequency_target_is_learned_and_keeps_more_references():
    train_tensors, (features, outputs, y) = split_tensors(make_high_frequency_data(18_000), 17_000)

    high_frequency_fusion = fit_method(Gate(), *train_tensors)
    smooth_fusion = fit_method(Gate(), *make_noisy_pool_data(17_000))

    assert (high_frequency_fusion(features, outputs).argmax(dim=1) == y).float().mean() > 0.97
    assert count_references(get_neighbor_model(high_frequency_fusion)) == 16_384
    assert count_references(get_neighbor_model(smooth_fusion)) == 2048


def test_random_search_reduces_the_references_if_more_do_not_lower_the_loss():
    data = make_oof_data(*make_noisy_pool_data(4000))
    effort = replace(SEARCH_EFFORT, min_references=100)

    auxiliary_learners = fit_auxiliary_learners(data, data.folds.split(4), effort).auxiliary_learners

    assert all(count_references(model) in (100, 200, 400) for model in auxiliary_learners.neighbor_models)


@pytest.mark.parametrize("is_regression", [False, True])
def test_random_search_keeps_only_the_selected_configs(is_regression, monkeypatch):
    monkeypatch.setitem(EFFORT_LEVELS, "medium", SEARCH_EFFORT)
    tensors = make_interaction_data(1200, is_regression)
    data = make_oof_data(*tensors)

    gate_loss, stacking_loss = compare_with_stacking(Gate(effort="medium"), tensors, 800)
    auxiliary_learners = fit_auxiliary_learners(data, data.folds.split(4), SEARCH_EFFORT).auxiliary_learners

    assert gate_loss < stacking_loss / 2
    assert len(auxiliary_learners.neighbor_models) <= 2
    assert auxiliary_learners.mlps.n_networks in (4, 8)
    assert float(auxiliary_learners.neighbor_weights.sum()) == pytest.approx(1)
    assert float(auxiliary_learners.mlp_weights.sum()) == pytest.approx(1)


def test_rejected_auxiliary_learners_keep_only_the_distance_model():
    features, _, y = make_noisy_pool_data(600)
    optimal_outputs = to_binary_probabilities(2 * features[:, :1])

    fusion: GateFusion = fit_method(Gate(), features, optimal_outputs, y)

    assert fusion.auxiliary_learners.mlps is None
    assert len(fusion.auxiliary_learners.neighbor_models) == 1


def test_quantized_distances_are_exact_under_tf32():
    def truncate_to_tf32(values):
        return (values.view(torch.int32) & ~0x1FFF).view(torch.float32)

    def multiply_in_tf32(queries, references):
        return truncate_to_tf32(queries) @ truncate_to_tf32(references).T

    embeddings = quantize_embeddings(torch.randn(200, 48), torch.tensor(0.003))
    queries = augment_queries(embeddings[:50])
    references = augment_references(embeddings)
    expected = torch.tensor(cdist(embeddings[:50], embeddings, "sqeuclidean")).float()

    assert torch.equal(
        multiply_in_tf32(split_query_norms(queries), split_reference_norms(references)), expected
    )
    assert not torch.equal(multiply_in_tf32(queries, references), expected)


def test_kernel_means_match_scipy_with_an_outlier_and_an_empty_class():
    embeddings = 3 * torch.randn(300, 5)
    queries = 3 * torch.randn(200, 5)
    sample_weight = torch.rand(300) + 0.5
    embeddings[0] = 1e5
    y = torch.tensor([0, 1, 3]).repeat_interleave(100)
    data = make_oof_data(embeddings, torch.zeros(300, 1, 4), y, sample_weight)
    neighbors = build_kernel_neighbors(data, embeddings, torch.zeros(300, 4))

    kernel_means, distances = neighbors(queries)

    expected_distances = cdist(queries, embeddings)
    np.testing.assert_allclose(distances, expected_distances.min(axis=1), atol=0.05)
    torch.testing.assert_close(neighbors.compute_nearest_distances(queries), distances)
    for index, inverse_bandwidth in enumerate((1, 2)):
        kernel = softmax(sample_weight.log().numpy() - inverse_bandwidth * expected_distances, axis=1)
        np.testing.assert_allclose(kernel_means[:, index], kernel @ np.eye(4)[y], atol=0.02)


def test_single_query_allocates_far_less_memory_than_the_references():
    embeddings = torch.randn(5000, 48)
    data = make_oof_data(embeddings, torch.zeros(5000, 1, 2), torch.arange(5000) // 2500)
    neighbors = build_kernel_neighbors(data, embeddings, torch.zeros(5000, 0)).double()
    query = embeddings[:1].double()
    # The first call builds the cache.
    neighbors(query)

    with torch.profiler.profile(profile_memory=True) as profile:
        neighbors(query)

    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < neighbors.references.nbytes / 10


def test_kernel_attention_gradient_matches_finite_differences():
    inputs = [torch.randn(2, *shape).double().requires_grad_() for shape in ((3, 4), (5, 4), (5, 2))]
    exclusion_mask = torch.eye(3, 5, dtype=torch.bool).expand(2, -1, -1)

    assert torch.autograd.gradcheck(KernelAttention.apply, (*inputs, exclusion_mask))


@pytest.mark.parametrize("shape", [(7, 4), (7, 4, 3)], ids=["regression", "classification"])
def test_effect_equals_the_logit_change_when_an_output_is_replaced_by_its_mean(shape):
    outputs = torch.rand(shape).double()
    mean_outputs = outputs.mean(dim=0)
    theta = torch.randn(sum(get_theta_sizes(move_samples_last(outputs))), 7).double()

    learner_effects = compute_ablation_effects(
        theta, move_samples_last(outputs), mean_outputs, make_learner_slices(4)
    )

    for learner_index in range(4):
        ablated_outputs = outputs.clone()
        ablated_outputs[:, learner_index] = mean_outputs[learner_index]
        logit_change = compute_stack_logits(theta, move_samples_last(ablated_outputs)) - compute_stack_logits(
            theta, move_samples_last(outputs)
        )
        expected = logit_change[0].abs() if len(shape) == 2 else logit_change.std(dim=0)
        torch.testing.assert_close(learner_effects[:, learner_index], expected)


def test_one_overconfident_gating_network_cannot_dominate_the_ensemble():
    features = torch.zeros(1, 0)
    outputs = torch.full((1, 1, 2), 0.5)
    stack = Stack(torch.zeros(6), outputs[0])
    network = create_mlp_ensemble([4, 6], outputs, n_members=5)
    # The first network's offset to the bias of the second class.
    network.layers[0].bias.data[0, 0, -1] = 100.0

    prediction = GateFusion(stack, network, offset_scale=torch.ones(6))(features, outputs)

    torch.testing.assert_close(prediction, torch.tensor([[0.4, 0.6]]))
