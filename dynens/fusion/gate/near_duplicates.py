"""Detection of undeclared groups of near-duplicates, such as one customer's visits, and routing by them.

Near-duplicates agree closely in a subset of the features, and all other samples are much farther away. The
detector learns a bandwidth for each feature, and then searches for a radius that separates the two scales of
distance. It uses no targets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynens.fusion.base import Fusion, FusionOutput, SinglePassFusion
from dynens.fusion.gate.ood import compute_linear_decay, interpolate_by_sample
from dynens.fusion.module import IndexedModule
from dynens.neighbors import knn
from dynens.splits import draw_random_indices, find_connected_components

MIN_GROUPS = 200
MAX_SAMPLES = 200_000
MAX_FEATURES = 256
N_QUERIES = 512
# Only a group of near-duplicates that is smaller than this can be detected.
N_NEIGHBORS = 32
# Groups are the connected components of a graph that links each sample to at most this many neighbors.
N_LINKED_NEIGHBORS = 8

N_EM_ITERATIONS = 16
# The bandwidths of every fifth iteration become a candidate metric.
CANDIDATE_INTERVAL = 5
# In standard deviations. A feature with a larger bandwidth varies within a group, and is ignored.
MAX_BANDWIDTH = 0.35
MIN_BANDWIDTH = 0.003
EPSILON = 1e-6

# The candidate radii are these multiples of quantiles of the nearest-neighbor distances.
RADIUS_MULTIPLIERS = (1, 1.4, 2)
N_RADIUS_QUANTILES = 17
MIN_RADIUS_QUANTILE = 0.2
# The fraction of the samples that must be in separated groups.
MIN_GROUPED_FRACTION = 0.25
# The maximum growth in the number of pairs when the radius doubles. For samples along a line it is 2.
MAX_PAIR_GROWTH = 1.8

# From this fraction of the radius on, a sample of an unseen group may be mistaken for a near-duplicate.
ROUTING_DECAY_START = 0.5


class NearDuplicateDetector(IndexedModule):
    """The training samples under a metric in which near-duplicates are within a distance of 1.

    Attributes:
        feature_indices: the features in which near-duplicates agree.
        feature_scale: the multiplier of each of those features.
        points: (n_ref, len(feature_indices)) the training samples' scaled features.
    """

    feature_indices: Tensor
    feature_scale: Tensor
    points: Tensor

    def forward(self, features: Tensor) -> Tensor:
        """Compute the (n,) distances to the nearest training sample."""
        distances, _ = self.get_index("points").search(
            features[:, self.feature_indices] * self.feature_scale, 1
        )
        return distances[:, 0]

    def compute_group_ids(self) -> np.ndarray:
        """Compute (n_ref,) group IDs, which each training sample shares with its near-duplicates."""
        distances, neighbors = knn(self.points, self.points, N_LINKED_NEIGHBORS)
        sample_indices, neighbor_ranks = (distances <= 1).nonzero().T
        neighbor_indices = neighbors[sample_indices, neighbor_ranks]
        return find_connected_components(
            sample_indices.numpy(force=True), neighbor_indices.numpy(force=True), len(self.points)
        )


class NearDuplicateRouter(SinglePassFusion):
    """Two fusions, interpolated by whether a sample has a near-duplicate in the training data.

    Attributes:
        seen_group_fusion: for samples that have one. It is fitted on splits that ignore these groups.
        unseen_group_fusion: for the other samples. It does not rely on near-duplicates for its accuracy.
    """

    detector: NearDuplicateDetector
    seen_group_fusion: Fusion
    unseen_group_fusion: Fusion

    @property
    def supports_missing(self) -> bool:
        return self.seen_group_fusion.supports_missing and self.unseen_group_fusion.supports_missing

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        distances = self.detector(features)
        seen_weight = compute_linear_decay(distances, ROUTING_DECAY_START, 1.0)
        seen = self.seen_group_fusion.compute_output(features, outputs, return_weights)
        unseen = self.unseen_group_fusion.compute_output(features, outputs, return_weights)

        def interpolate_values(unseen_values: Tensor, seen_values: Tensor) -> Tensor:
            return interpolate_by_sample(unseen_values, seen_values, seen_weight)

        def interpolate_optional(unseen_values: Tensor | None, seen_values: Tensor | None) -> Tensor | None:
            if seen_values is None or unseen_values is None:
                return unseen_values if seen_values is None else seen_values
            return interpolate_values(unseen_values, seen_values)

        output = FusionOutput(
            prediction=interpolate_values(unseen.prediction, seen.prediction),
            weights=interpolate_optional(unseen.weights, seen.weights),
            in_distribution_weight=interpolate_optional(
                unseen.in_distribution_weight, seen.in_distribution_weight
            ),
            is_near_duplicate=distances <= 1,
            variant_indices=(seen_weight > 0.5).long(),
            auxiliary_predictions=seen.auxiliary_predictions | unseen.auxiliary_predictions,
        )
        for name in seen.auxiliary_predictions.keys() & unseen.auxiliary_predictions.keys():
            output.auxiliary_predictions[name] = interpolate_values(
                unseen.auxiliary_predictions[name], seen.auxiliary_predictions[name]
            )
        zeros = torch.zeros_like(seen_weight)
        for name in seen.auxiliary_weights | unseen.auxiliary_weights:
            output.auxiliary_weights[name] = interpolate_values(
                unseen.auxiliary_weights.get(name, zeros), seen.auxiliary_weights.get(name, zeros)
            )
        return output

    def get_calibration_variants(self) -> list[Fusion]:
        return [self.unseen_group_fusion, self.seen_group_fusion]


class Separation(NamedTuple):
    """A `grouped_fraction` of the queries have neighbors within `radius`, and no others within twice that."""

    grouped_fraction: float
    radius: float


def fit_near_duplicate_detector(features: Tensor, groups: np.ndarray) -> NearDuplicateDetector | None:
    """Fit a detector, or return None if few samples have near-duplicates.

    Args:
        groups: (n,) the groups that are already known. The search uses only the first sample of each.
    """
    _, first_indices = np.unique(groups, return_index=True)
    if len(first_indices) < MIN_GROUPS or len(features) > MAX_SAMPLES or not features.shape[1]:
        return None
    representatives = features[torch.as_tensor(first_indices, device=features.device)]
    std = representatives.std(dim=0)
    feature_indices = std.nonzero()[:MAX_FEATURES, 0]
    if not len(feature_indices):
        return None
    points = representatives[:, feature_indices] / std[feature_indices]
    query_indices = torch.as_tensor(draw_random_indices(len(points), N_QUERIES), device=points.device)

    candidates = [
        (_find_separation(points * scale, query_indices, min_radius), scale)
        for scale, min_radius in _iter_candidate_scales(points, query_indices)
    ]
    separation, scale = max(candidates, key=lambda candidate: candidate[0].grouped_fraction)
    if separation.grouped_fraction < MIN_GROUPED_FRACTION:
        return None

    is_used = scale > 0
    feature_scale = (scale / std[feature_indices] / separation.radius)[is_used]
    feature_indices = feature_indices[is_used]
    return NearDuplicateDetector(feature_indices, feature_scale, features[:, feature_indices] * feature_scale)


def _iter_candidate_scales(points: Tensor, query_indices: Tensor) -> Iterator[tuple[Tensor, float]]:
    """Yield feature scales that may separate near-duplicates, each with the minimum radius to accept.

    The first is the identity. The others are the inverse bandwidths of a leave-one-out Gaussian kernel
    density estimate, fitted by expectation-maximization (EM), with 0 for a feature that is ignored.
    """
    yield points.new_ones(points.shape[1]), EPSILON

    # A bandwidth is at least the median spacing of the feature's values. Otherwise, any two samples of the
    # same category would be near-duplicates.
    spacings = points.sort(dim=0).values.diff(dim=0)
    median_spacings = spacings.where(spacings > 0, torch.nan).nanquantile(0.5, dim=0)
    min_bandwidths = median_spacings.clamp(min=MIN_BANDWIDTH)
    # Features with many repeated values start with small bandwidths.
    unique_fractions = ((spacings[1:] > 0) & (spacings[:-1] > 0)).float().mean(dim=0)
    bandwidths = (unique_fractions.clamp(min=0.1) / 2).maximum(min_bandwidths)

    queries = points[query_indices]
    for iteration in range(N_EM_ITERATIONS):
        # E-step. A query counts more if its nearest neighbor is much nearer than its k-th.
        distances, neighbors = knn(
            queries / bandwidths, points / bandwidths, N_NEIGHBORS, exclude=query_indices
        )
        nearest_distances = distances[:, 0]
        kth_distances = distances[:, -1]
        contrast = kth_distances / (nearest_distances + kth_distances / 10 + EPSILON)
        query_weights = contrast**4 + EPSILON
        responsibilities = (-distances.square() / 2).softmax(dim=1)
        pair_weights = responsibilities * (query_weights / query_weights.sum())[:, None]

        # M-step.
        squared_differences = (queries[:, None] - points[neighbors]).square()
        rms_differences = torch.tensordot(pair_weights, squared_differences, 2).sqrt()
        bandwidths = rms_differences.maximum(min_bandwidths)

        is_used = rms_differences < MAX_BANDWIDTH
        if iteration % CANDIDATE_INTERVAL == 0 and is_used.any():
            yield is_used / bandwidths, 1.0


def _find_separation(points: Tensor, query_indices: Tensor, min_radius: float) -> Separation:
    """Find the radius that puts the most queries in separated groups. Ties go to the largest radius."""
    # (n_queries, N_NEIGHBORS)
    distances, _ = knn(points[query_indices], points, N_NEIGHBORS, exclude=query_indices)
    probabilities = torch.linspace(MIN_RADIUS_QUANTILE, 1, N_RADIUS_QUANTILES, device=points.device)
    quantiles = distances[:, 0].quantile(probabilities)
    radii = quantiles.outer(quantiles.new_tensor(RADIUS_MULTIPLIERS)).clamp(min=min_radius).unique().flip(0)

    # (n_radii, n_queries) neighbor counts, which are exact only where the search reaches beyond 2 * radius.
    inner_counts = (distances <= radii[:, None, None]).sum(dim=2)
    outer_counts = (distances <= 2 * radii[:, None, None]).sum(dim=2)
    is_exact = outer_counts < N_NEIGHBORS
    has_neighbor = inner_counts > 0
    pair_growth = (outer_counts * is_exact).sum(dim=1) / (inner_counts * is_exact).sum(dim=1)

    # Permuting each feature independently shows how many queries would have a neighbor by chance.
    null_points = points.new_tensor(np.random.default_rng(0).permuted(points.numpy(force=True), axis=0))
    null_distances, _ = knn(null_points[query_indices], null_points, 1, exclude=query_indices)
    has_null_neighbor = null_distances[:, 0] <= radii[:, None]
    exceeds_chance = 2 * has_null_neighbor.sum(dim=1) < has_neighbor.sum(dim=1)

    is_valid_radius = (pair_growth < MAX_PAIR_GROWTH) & exceeds_chance
    is_grouped = has_neighbor & (inner_counts == outer_counts) & is_exact
    grouped_counts = is_grouped.sum(dim=1) * is_valid_radius
    return Separation(int(grouped_counts.max()) / len(query_indices), float(radii[grouped_counts.argmax()]))
