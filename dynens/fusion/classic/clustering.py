"""Methods that select their learners at fit time, for each k-means cluster or for the whole feature space."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from dynens.fusion.base import Fusion
from dynens.fusion.classic.base import DataclassMethod, compute_hits, count_double_faults
from dynens.fusion.classic.des import select_accurate_and_diverse
from dynens.fusion.classic.selection import convert_errors_to_competence, top
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.voting import combine_outputs, normalize_weights
from dynens.utils.checks import PositiveInt, Proportion, VotingMode
from dynens.utils.chunking import split_into_chunks
from dynens.utils.indexing import sum_by_index


class ClusterFusion(Fusion):
    """An equally weighted vote of the learners selected for the nearest cluster. The others need not run.

    Attributes:
        centers: (n_clusters, d).
        selection_mask: (n_clusters, M) bool.
        hard: whether to vote with the predicted labels instead of averaging the probabilities.
    """

    centers: Tensor
    selection_mask: Tensor
    hard: bool

    @property
    def uses_hard_voting(self) -> bool:
        return self.hard

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        return combine_outputs(self.weights(features, outputs), outputs, self.hard)

    def weights(self, features: Tensor, outputs: Tensor) -> Tensor:
        cluster_weights = normalize_weights(self.selection_mask.to(outputs.dtype))
        return cluster_weights[assign_clusters(features, self.centers)]

    def get_required_outputs(self, features: Tensor) -> Tensor:
        return self.selection_mask[assign_clusters(features, self.centers)]


class StaticSelection(DataclassMethod):
    """Static selection (Kuncheva 2004) of the learners with the best overall accuracy or absolute error.

    Attributes:
        accurate: the fraction of the pool to select.
        combine: "hard" votes with the predicted labels, and "soft" averages the probabilities.
    """

    accurate: Proportion = 0.5
    combine: VotingMode = "hard"

    def learn(self, data: OutOfFoldData) -> Fusion:
        # All samples form one cluster.
        cluster_indices = torch.zeros_like(data.y, dtype=torch.long)
        if data.task.is_regression:
            mean_errors = compute_cluster_means(data.losses, cluster_indices, data.sample_weight)
            competence = convert_errors_to_competence(mean_errors)
        else:
            competence = compute_cluster_means(data.hits, cluster_indices, data.sample_weight)
        selection_mask = top(competence, int(self.accurate * data.n_learners))
        return ClusterFusion(data.features.mean(dim=0, keepdim=True), selection_mask, self.combine == "hard")


class DesClustering(StaticSelection):
    """DES-Clustering (Soares et al. 2006): the most diverse of the most accurate learners in each cluster.

    Attributes:
        cells: the number of k-means clusters.
        accurate: the fraction of the pool to preselect by accuracy.
        diverse: the fraction of the pool to select from those by diversity.
    """

    diverse: Proportion = 0.33
    cells: PositiveInt = 5

    def validate_params(self, task: str, n_samples: int, n_learners: int) -> None:
        super().validate_params(task, n_samples, n_learners)
        if self.cells > n_samples:
            raise ValueError(
                f"cells={self.cells} exceeds the number of out-of-fold rows ({n_samples}). "
                f"Set cells to {n_samples} or less."
            )

    def learn(self, data: OutOfFoldData) -> Fusion:
        centers = fit_cluster_centers(data, self.cells)
        nonempty_clusters, cluster_indices = assign_clusters(data.features, centers).unique(
            return_inverse=True
        )
        accuracy = compute_cluster_means(compute_hits(data), cluster_indices, data.sample_weight)
        double_faults = compute_cluster_means(count_double_faults(data), cluster_indices, data.sample_weight)
        selection_mask = select_accurate_and_diverse(accuracy, double_faults, self.accurate, self.diverse)
        return ClusterFusion(centers[nonempty_clusters], selection_mask, self.combine == "hard")


def fit_cluster_centers(data: OutOfFoldData, n_clusters: int) -> Tensor:
    """Return (n_clusters, d) k-means centers, or a single center if there are no features."""
    from sklearn.cluster import KMeans  # slow to import

    if data.features.shape[1] == 0:
        return data.features[:1]
    features = data.features.cpu().numpy()
    sample_weight = data.sample_weight.cpu().numpy()
    # KMeans warns if there are fewer distinct points than clusters. The caller drops the empty clusters.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kmeans = KMeans(n_clusters, random_state=data.folds.seed).fit(features, sample_weight=sample_weight)
    return data.features.new_tensor(kmeans.cluster_centers_)


def assign_clusters(features: Tensor, centers: Tensor) -> Tensor:
    """Return (n,) the index of each sample's nearest center."""
    # |x - c|² = |x|² - 2 x·c + |c|², of which the first term does not affect the argmin.
    squared_norms = centers.square().sum(dim=1)
    chunks = split_into_chunks(features, len(centers))
    return torch.cat(
        [torch.addmm(squared_norms, chunk, centers.T, alpha=-2).argmin(dim=1) for chunk in chunks]
    )


def compute_cluster_means(values: Tensor, cluster_indices: Tensor, sample_weight: Tensor) -> Tensor:
    """Compute (n_clusters, M) weighted means of (n, M) `values`, in float64 so that ties are preserved."""
    n_clusters = int(cluster_indices.max()) + 1
    sample_weight = sample_weight.double()
    # The first row sums to each cluster's total weight.
    terms = torch.cat([sample_weight[None], sample_weight * values.T])
    sums = sum_by_index(terms, cluster_indices.expand_as(terms), n_clusters)
    return (sums[1:] / sums[0]).T.contiguous()
