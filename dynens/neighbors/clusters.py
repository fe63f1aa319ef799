"""A candidate filter for well-separated clusters.

`MatmulFilter`'s rounding errors grow with the distance from its center. No single center is close to all
such clusters, so each cluster gets a separate `MatmulFilter`.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.neighbors.candidate_filters import MatmulFilter
from dynens.utils.chunking import split_into_chunks

CLUSTERING_SAMPLE_SIZE = 256
MAX_CLUSTERS = CLUSTERING_SAMPLE_SIZE // 3
CLUSTER_RADIUS_FACTOR = 8  # a cluster's radius, in median nearest-neighbor distances of the subsample
DISTANCE_TOLERANCE = 1e-4  # a loose bound on the error of an approximate distance, relative to the largest


def compute_approximate_distances(points: Tensor, centers: Tensor) -> Tensor:
    """Compute (n, n_centers) distances by a float64 matrix product, accurate to half of its digits."""
    origin = centers[0]
    chunks = split_into_chunks(points, 8 * len(origin))
    return torch.cat([torch.cdist(chunk - origin, centers - origin) for chunk in chunks])


def find_cluster_centers(points: Tensor) -> Tensor:
    """Return one point per cluster, by leader clustering of a subsample.

    The (n_clusters, d) result is empty unless the clusters are few and well separated.

    >>> points = torch.tensor([[0.0], [1.0], [900.0], [901.0]] * 2) + torch.arange(8)[:, None]
    >>> find_cluster_centers(points).tolist()
    [[0.0], [902.0]]
    """
    subsample = points[:: len(points) // CLUSTERING_SAMPLE_SIZE + 1].double()
    distances = compute_approximate_distances(subsample, subsample)
    # The distance from each point to the nearest point with a lower index.
    predecessor_distances = torch.full_like(distances, torch.inf).tril_().add_(distances).amin(0)
    radius = (
        CLUSTER_RADIUS_FACTOR * predecessor_distances.median() + DISTANCE_TOLERANCE * distances[0].median()
    )
    is_center = predecessor_distances > radius
    is_clustered = (
        2 <= is_center.sum() <= MAX_CLUSTERS and predecessor_distances[is_center].median() > 2 * radius
    )
    return subsample[is_center & is_clustered]


class ClusterFilter:
    """A filter that assigns each point to its nearest center, and searches only the query's cluster.

    It resolves the queries whose k nearest neighbors are provably in that cluster.
    """

    def __init__(self, reference: Tensor, centers: Tensor, dtype: torch.dtype) -> None:
        self.reference = reference
        self.centers = centers
        self.dtype = dtype
        self.center_distances, labels = compute_approximate_distances(reference, centers).min(1)
        self.indices_by_cluster = _group_indices_by_label(labels, len(centers))
        self.filters: dict[int, MatmulFilter] = {}

    def iter_candidates(self, queries: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of resolved query indices and their candidates."""
        distances = compute_approximate_distances(queries, self.centers)
        nearest_distances, nearest_clusters = distances.topk(2, largest=False)
        first, second = nearest_distances.unbind(1)
        # By the triangle inequality, the points of other clusters are at least (second - first) / 2 from the
        # query, and k points of its cluster are within first + kth_radius. This solves for kth_radius.
        max_radii = (second - 3 * first) / 2 - DISTANCE_TOLERANCE * distances.amax(1)
        queries_by_cluster = _group_indices_by_label(nearest_clusters[:, 0], len(self.centers))
        for cluster, query_indices in enumerate(queries_by_cluster):
            reference_indices = self.indices_by_cluster[cluster]
            if len(reference_indices) < k:
                continue
            kth_radius = self.center_distances[reference_indices].kthvalue(k).values
            query_indices = query_indices[max_radii[query_indices] > kth_radius]
            if len(query_indices) == 0:
                continue
            if cluster not in self.filters:
                self.filters[cluster] = MatmulFilter(self.reference[reference_indices], self.dtype)
            # The appended element maps the cluster's padding index to that of the full reference set.
            padded_indices = F.pad(reference_indices, (0, 1), value=len(self.reference))
            for resolved, candidates in self.filters[cluster].iter_candidates(queries[query_indices], k):
                yield query_indices[resolved], padded_indices[candidates]


def _group_indices_by_label(labels: Tensor, n_clusters: int) -> tuple[Tensor, ...]:
    """Return the ascending indices of each cluster's points."""
    return labels.argsort(stable=True).split(labels.bincount(minlength=n_clusters).tolist())
