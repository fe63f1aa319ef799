"""Training of embeddings in which a sample's kernel-weighted neighbors predict its target.

The objective is that of neighborhood components analysis (Goldberger et al. 2004) and ModernNCA (Ye et al.
2025). `NeighborAccuracy`, in contrast, finds neighbors by the distance between raw features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.batches import STEPS_PER_EPOCH, RandomBatchSampler, split_by_step
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.batched_networks import (
    N_FREQUENCIES,
    BatchedNetworks,
    LearningRateMultipliers,
    SearchSpace,
    init_networks,
    train_networks,
)
from dynens.fusion.gate.effort import TrainingBudget
from dynens.fusion.gate.kernel import KernelAttention, augment_queries, augment_references
from dynens.fusion.gate.mlp import compute_gaussian_nll
from dynens.fusion.gate.quantile import QuantileTransform
from dynens.splits import Split
from dynens.utils.chunking import split_into_chunks

SEARCH_SPACE = SearchSpace(
    frequency_scale=(0.08, 1.1),
    learning_rate=(0.02, 0.08),
    weight_decay=(0.01, 0.25),
    sparsity_penalty=(0.04, 1),
)
LEARNING_RATE_MULTIPLIERS = LearningRateMultipliers(
    feature_scale=3, frequencies_and_phases=0.2, projection=0.7, first_layer=1, head_layers=0.2
)
REGRESSION_HEAD_WIDTHS = [64, 64]
MAX_PASSES = 150
MIN_EPOCHS = 12
# The whole batch serves as references, and its first 1 / 6 as queries.
REFERENCES_PER_QUERY = 6
PROBABILITY_EPSILON = 1e-4
CLUSTER_SIZE = 64


class NeighborBatchSampler(RandomBatchSampler):
    """A sampler whose batches contain the queries' nearest neighbors, which random batches rarely do.

    Two thirds of a batch are clusters: the nearest neighbors of a random center, under the network's current
    embedding. They are interleaved by rank, so the centers come first and are among the queries. The last
    third is random, with importance weights so that it represents all other samples. During the first third
    of the epochs, while the embedding is still poor, the whole batch is random.

    Attributes:
        importance_weights: (batch_size,) the weight of the reference at each position of a batch.
        n_candidates: the number of samples that are searched for clusters. It is at most the number of
            stored references, so that neighbors are no nearer in training than in prediction.
    """

    def __init__(
        self,
        networks: BatchedNetworks,
        inputs: Tensor,
        splits: list[Split],
        budget: TrainingBudget,
        n_references: int,
    ) -> None:
        super().__init__(splits, min(budget.batch_size, len(inputs)), inputs.device)
        self.networks = networks
        self.inputs = inputs
        self.budget = budget
        self.importance_weights = inputs.new_ones(self.batch_size)
        self.n_candidates = min(n_references, self.train_indices.shape[1])

    def draw_epoch(self, epoch: int) -> None:
        super().draw_epoch(epoch)
        is_warmup = 3 * epoch < self.budget.n_epochs
        if is_warmup or self.n_candidates <= self.batch_size:
            return
        n_clusters = 2 * self.batch_size // (3 * CLUSTER_SIZE)
        n_clustered = n_clusters * CLUSTER_SIZE
        candidate_offsets = torch.randperm(self.train_indices.shape[1], device=self.train_indices.device)[
            : self.n_candidates
        ]
        start = 0
        for train_indices in split_into_chunks(self.train_indices, self.n_candidates * self.budget.width):
            network_slice = slice(start, start + len(train_indices))
            start = network_slice.stop
            candidates = train_indices.gather(1, candidate_offsets % self.train_counts[network_slice])
            clusters = self._find_clusters(
                self.networks.select_networks(network_slice), candidates, n_clusters
            )
            self.batch_indices[:, network_slice, :n_clustered] = split_by_step(clusters)
        self.importance_weights[n_clustered:] = self.n_candidates / (self.batch_size - n_clustered)

    def _find_clusters(self, networks: BatchedNetworks, candidates: Tensor, n_clusters: int) -> Tensor:
        """Find `n_clusters` for each step of an epoch, among (n_networks, n_candidates) shuffled indices.

        Returns:
            (n_networks, n_steps * CLUSTER_SIZE * n_clusters) sample indices.
        """
        n_networks = len(candidates)
        references = self.inputs.new_empty(n_networks, self.n_candidates, self.budget.width + 2)
        elements_per_candidate = n_networks * self.inputs.shape[1] * N_FREQUENCIES
        chunks = split_into_chunks(candidates, elements_per_candidate, dim=1)
        for chunk, reference_chunk in zip(chunks, references.split(chunks[0].shape[1], dim=1)):
            embeddings, _ = networks.apply_first_layer(F.embedding(chunk, self.inputs))
            reference_chunk.copy_(augment_references(embeddings))

        center_indices = (
            torch.arange(STEPS_PER_EPOCH * n_clusters, device=candidates.device) % self.n_candidates
        )
        centers = augment_queries(references[:, center_indices, : self.budget.width])
        neighbor_chunks = [
            (chunk @ references.mT).topk(CLUSTER_SIZE, largest=False).indices
            for chunk in split_into_chunks(centers, n_networks * self.n_candidates // 4, dim=1)
        ]
        neighbors = torch.cat(neighbor_chunks, dim=1).view(
            n_networks, STEPS_PER_EPOCH, n_clusters, CLUSTER_SIZE
        )
        return candidates.gather(1, neighbors.mT.flatten(1))


def train_embedding_networks(
    quantile_transform: QuantileTransform,
    inputs: Tensor,
    data: OutOfFoldData,
    splits: list[Split],
    budget: TrainingBudget,
    n_references: int,
) -> BatchedNetworks:
    """Train an embedding network for each configuration and split.

    Args:
        inputs: the transformed features of `data`.
        n_references: the number of reference samples that prediction will search.
    """
    budget = budget.limit_epochs(len(inputs), MAX_PASSES, MIN_EPOCHS)
    hyperparameters = SEARCH_SPACE.sample_hyperparameters(budget.n_configs, len(splits), like=inputs)
    networks = init_networks(
        quantile_transform,
        hyperparameters.frequency_scale,
        embedding_dim=budget.width,
        hidden_widths=REGRESSION_HEAD_WIDTHS if data.task.is_regression else [],
        n_outputs=1,
    )
    sampler = NeighborBatchSampler(networks, inputs, splits * budget.n_configs, budget, n_references)
    groups = torch.as_tensor(data.folds.groups, device=inputs.device)
    n_queries = budget.batch_size // REFERENCES_PER_QUERY

    def compute_nll(indices: Tensor) -> Tensor:
        """Compute the loss of predicting each query from the batch's samples of other groups."""
        embeddings, head_predictions = networks(F.embedding(indices, inputs))
        y = data.y[indices, None]
        sample_weight = data.sample_weight[indices]
        batch_groups = groups[indices]
        # The neighbors predict the head's residual, or the one-hot class.
        if data.task.is_regression:
            targets = y - head_predictions
        else:
            targets = y.new_zeros(*indices.shape, data.task.n_classes).scatter_(2, y, 1)

        # An appended column of ones yields the total weight, which normalizes the weighted sums.
        values = F.pad(targets, (0, 1), value=1) * (sample_weight * sampler.importance_weights)[:, :, None]
        is_same_group = batch_groups[:, :n_queries, None] == batch_groups[:, None]
        sums = KernelAttention.apply(embeddings[:, :n_queries], embeddings, values, is_same_group)
        predictions = sums[:, :, :-1] / sums[:, :, -1:]

        query_targets = targets[:, :n_queries]
        query_weight = sample_weight[:, :n_queries]
        if data.task.is_regression:
            return compute_gaussian_nll((predictions - query_targets)[:, :, 0], query_weight)
        likelihoods = (predictions * query_targets).sum(dim=2)
        return -((likelihoods + PROBABILITY_EPSILON).log() * query_weight).mean(dim=1)

    return train_networks(
        "neighborhood",
        networks,
        compute_nll,
        hyperparameters,
        sampler,
        budget.n_epochs,
        data,
        LEARNING_RATE_MULTIPLIERS,
    )
