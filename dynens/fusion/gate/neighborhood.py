"""The neighbor model: kernel-weighted neighbors in the embedding space that metric_learning.py trains.

In classification it predicts the kernel-weighted class frequencies. In regression, the embedding network also
has a head that predicts the target, and the neighbors' mean residual corrects that prediction.

It uses only features and targets. A neighbor's *outputs* come from learners that trained on the query sample,
and would leak its target.
"""

import torch
from torch import Tensor

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.batched_networks import BatchedNetworks
from dynens.fusion.gate.kernel import ExclusionKeys, KernelNeighbors, build_kernel_neighbors
from dynens.fusion.module import Fitted

# The dimension of the merged embedding, relative to that of one fold's network.
MERGED_DIM_RATIO = 1.5


class NeighborModel(Fitted):
    """The neighbor model of one hyperparameter configuration, with the networks of all folds merged.

    Attributes:
        networks: one embedding network for each fold.
        pca_basis: (n_networks * w, merged_dim) projects their concatenated embeddings. A squared distance
            after it approximates the mean over the networks, so that one search serves them all.
        kernel_neighbors: the reference samples, under the projected embedding.
    """

    networks: BatchedNetworks
    pca_basis: Tensor
    kernel_neighbors: KernelNeighbors

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute two outputs, (n, 2, C) or (n, 2), and the (n,) distances to the nearest reference."""
        embeddings, head_predictions = self.embed_inputs(inputs)
        kernel_means, distances = self.kernel_neighbors(embeddings)
        return add_head_predictions(kernel_means, head_predictions), distances

    def compute_nearest_distances(self, inputs: Tensor, exclusion: ExclusionKeys | None = None) -> Tensor:
        embeddings, _ = self.embed_inputs(inputs)
        return self.kernel_neighbors.compute_nearest_distances(embeddings, exclusion)

    def embed_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the merged embeddings, and the mean of the heads' predictions."""
        embeddings, head_predictions = self.networks.forward_in_chunks(inputs)
        return concatenate_embeddings(embeddings) @ self.pca_basis, head_predictions.mean(dim=0)


def build_neighbor_model(
    networks: BatchedNetworks, reference_data: OutOfFoldData, reference_inputs: Tensor
) -> NeighborModel:
    """Merge the embeddings of `networks` by PCA on the reference samples, and store those samples."""
    chunks = [
        (concatenate_embeddings(embeddings), head_predictions.mean(dim=0))
        for embeddings, head_predictions in networks.iter_chunks(reference_inputs)
    ]
    mean = torch.stack([embeddings.sum(dim=0) for embeddings, _ in chunks]).sum(dim=0) / len(reference_inputs)
    scatter_matrix = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for embeddings, _ in chunks:
        centered = (embeddings - mean).double()
        scatter_matrix.addmm_(centered.T, centered)
    n_components = int(MERGED_DIM_RATIO * networks.embedding_dim)
    pca_basis = torch.linalg.eigh(scatter_matrix).eigenvectors[:, -n_components:].to(mean.dtype)

    merged_embeddings = torch.cat([embeddings @ pca_basis for embeddings, _ in chunks])
    head_predictions = torch.cat([predictions for _, predictions in chunks])
    # These are the largest tensors of the fit.
    del chunks
    kernel_neighbors = build_kernel_neighbors(reference_data, merged_embeddings, head_predictions)
    return NeighborModel(networks, pca_basis.contiguous(), kernel_neighbors)


def concatenate_embeddings(embeddings: Tensor) -> Tensor:
    """Concatenate (n_networks, n, w) to (n, n_networks * w), scaled so that squared distances average."""
    return embeddings.transpose(0, 1).flatten(1) / len(embeddings) ** 0.5


def add_head_predictions(kernel_means: Tensor, head_predictions: Tensor) -> Tensor:
    """Add (n, 1) `head_predictions` to (n, 2, 1) mean residuals in regression, which gives (n, 2).

    In classification there is no head, and the (n, 2, C) probabilities are returned unchanged.
    """
    has_head = head_predictions.shape[1] > 0
    return head_predictions + kernel_means[:, :, 0] if has_head else kernel_means
