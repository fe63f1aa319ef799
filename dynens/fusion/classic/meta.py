"""META-DES, in which a meta-classifier predicts whether a learner is correct on a query."""

import numpy as np
import torch
from torch import Tensor

from dynens.fusion.classic.base import Classic
from dynens.fusion.classic.regions import ReferenceSet, Region
from dynens.fusion.classic.selection import above
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.task import CLASSIFICATION
from dynens.neighbors import NeighborIndex, knn
from dynens.utils.checks import PositiveInt, Proportion
from dynens.utils.chunking import split_into_chunks

BIN_EDGES = np.linspace(0.1, 1, 10)
ROUNDING_DECIMALS = 7  # so that a fraction such as 7 / 10 falls into the same bin in float32 and float64
MIN_CLASS_WEIGHT = 1e-30  # keeps the log prior finite
MAX_SMALL_GROUP_SIZE = 256


class NaiveBayes(Fitted):
    """Multinomial naive Bayes for two classes, whose log odds are linear in the F count features.

    Attributes:
        coefficients: (F,).
        intercept: the log odds of the class prior.
    """

    coefficients: Tensor
    intercept: Tensor

    def forward(self, counts: Tensor) -> Tensor:
        """Predict the probability that each learner is correct: (n, F, M) -> (n, M)."""
        log_odds = (self.coefficients[None] @ counts.to(self.coefficients.dtype))[:, 0] + self.intercept
        return log_odds.sigmoid()


class MetaDES(Classic):
    """META-DES (Cruz et al. 2015): naive Bayes estimates competence from meta-features of the region.

    Attributes:
        k_outputs: the number of neighbors by output profile, in addition to the `k` in feature space.
        threshold: a learner is selected if its predicted probability of being correct exceeds this value.
    """

    k_outputs: PositiveInt = 5
    threshold: Proportion = 0.5

    tasks = (CLASSIFICATION,)

    @property
    def n_profile_neighbors(self) -> int:
        return self.k_outputs

    def validate_params(self, task: str, n_samples: int, n_learners: int) -> None:
        super().validate_params(task, n_samples, n_learners)
        if max(self.k, self.k_outputs) >= n_samples:
            raise ValueError(
                f"k={self.k} and k_outputs={self.k_outputs} must be less than the number of out-of-fold rows "
                f"({n_samples}), because a row is not its own neighbor. Reduce them, or fit on more rows."
            )

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return quantize_probabilities(data.truth)

    def build_reference_set(self, data: OutOfFoldData) -> ReferenceSet:
        """Also fit the meta-classifier. A sample's region excludes its own group, to prevent leakage."""
        reference_set = super().build_reference_set(data)
        groups = torch.as_tensor(data.folds.effective_groups, device=data.y.device)
        groups = split_dominant_groups(groups, max(self.k, self.k_outputs))
        indices = find_neighbors_outside_group(reference_set.embeddings, groups, self.k)
        profile_indices = find_neighbors_outside_group(reference_set.profiles, groups, self.k_outputs)
        no_distances = indices[:, :0]
        region = Region(
            reference_set, reference_set.embeddings, data.outputs, no_distances, indices, profile_indices
        )
        reference_set.meta_classifier = fit_meta_classifier(region)
        return reference_set

    def competence(self, region: Region) -> Tensor:
        assert region.reference_set.meta_classifier is not None
        return region.reference_set.meta_classifier(compute_meta_features(region))

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return above(competence, self.threshold)


def quantize_probabilities(probabilities: Tensor) -> Tensor:
    """Count the `BIN_EDGES` that each probability reaches, because multinomial naive Bayes takes counts."""
    probabilities = probabilities.double().round(decimals=ROUNDING_DECIMALS)
    return torch.bucketize(probabilities, probabilities.new_tensor(BIN_EDGES), right=True).to(torch.uint8)


def compute_meta_features(region: Region) -> Tensor:
    """Compute (n, 2k + k_outputs + 2, M) quantized meta-features for each pair of a query and a learner.

    They are the hits on both sets of neighbors, the probabilities of the neighbors' true classes, the local
    accuracy, and the confidence on the query.
    """
    hits = torch.cat([region.hits, region.profile_region.hits], dim=1).view(torch.uint8) * len(BIN_EDGES)
    local_accuracy = region.mean(region.hits)
    confidence = region.outputs.amax(dim=2)
    query_features = quantize_probabilities(torch.stack([local_accuracy, confidence], dim=1))
    return torch.cat([hits, region.evidence, query_features], dim=1)


def fit_meta_classifier(region: Region) -> NaiveBayes:
    """Fit naive Bayes, with add-one smoothing, on every pair of a reference sample and a learner.

    Args:
        region: its queries must be the reference samples, in their order.
    """
    reference_set = region.reference_set
    feature_counts: list[Tensor] = []
    class_weights: list[Tensor] = []
    start = 0
    for chunk in region.iter_chunks():
        stop = start + len(chunk.outputs)
        hits = reference_set.hits[start:stop]
        # (n, M, 2) weighted one-hot targets, whose classes are miss and hit.
        targets = torch.stack([~hits, hits], dim=2) * reference_set.sample_weight[start:stop, None, None]
        meta_features = compute_meta_features(chunk).to(targets.dtype)
        feature_counts.append((meta_features @ targets).sum(dim=0, dtype=torch.float64))
        class_weights.append(targets.sum(dim=(0, 1), dtype=torch.float64))
        start = stop

    smoothed_counts = torch.stack(feature_counts).sum(dim=0) + 1  # (F, 2)
    log_likelihoods = (smoothed_counts / smoothed_counts.sum(dim=0)).log()
    log_prior = torch.stack(class_weights).sum(dim=0).clamp(min=MIN_CLASS_WEIGHT).log()
    coefficients = log_likelihoods[:, 1] - log_likelihoods[:, 0]
    intercept = log_prior[1] - log_prior[0]
    return NaiveBayes(coefficients, intercept).to(region.outputs.dtype)


def split_dominant_groups(groups: Tensor, k: int) -> Tensor:
    """Return (n,) group ids, where a group with fewer than `k` samples outside it is split into singletons.

    >>> split_dominant_groups(torch.tensor([0, 0, 0, 1, 1]), k=3)
    tensor([-1, -2, -3,  1,  1])
    """
    _, groups, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    singleton_ids = -1 - torch.arange(len(groups), device=groups.device)
    n_outside = len(groups) - group_sizes[groups]
    return torch.where(n_outside < k, singleton_ids, groups)


def find_neighbors_outside_group(points: Tensor, groups: Tensor, k: int) -> Tensor:
    """Return (n, k) the indices of each point's nearest neighbors among the points of other groups.

    >>> points = torch.tensor([[0.0], [1.0], [3.0], [4.0]])
    >>> find_neighbors_outside_group(points, torch.tensor([0, 0, 1, 2]), k=1).flatten()
    tensor([2, 2, 3, 2])
    """
    _, groups, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    neighbor_indices = groups.new_empty(len(points), k)

    # Large groups are few, so each gets its own search over the points outside it.
    for group in (group_sizes > MAX_SMALL_GROUP_SIZE).nonzero()[:, 0]:
        in_group = groups == group
        outside_indices = (~in_group).nonzero()[:, 0]
        _, nearest = knn(points[in_group], points[~in_group], k)
        neighbor_indices[in_group] = outside_indices[nearest]

    # Small groups use one index, with enough candidates that k remain outside the query's group.
    query_indices = (group_sizes[groups] <= MAX_SMALL_GROUP_SIZE).nonzero()[:, 0]
    if len(query_indices) == 0:
        return neighbor_indices
    index = NeighborIndex(points)
    n_candidates = int(k + group_sizes[groups[query_indices]].max())
    for chunk in split_into_chunks(query_indices, n_candidates):
        _, candidates = index.search(points[chunk], n_candidates)
        is_outside = groups[candidates] != groups[chunk, None]
        neighbor_indices[chunk] = candidates[is_outside & (is_outside.cumsum(dim=1) <= k)].view(-1, k)
    return neighbor_indices
