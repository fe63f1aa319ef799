"""The gate's auxiliary learners as format 1 saved them. These modules support inference only."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dynens.fusion.gate.kernel import KernelNeighbors
from dynens.fusion.gate.neighborhood import concatenate_embeddings
from dynens.fusion.module import Fitted
from dynens.fusion.nets import LinearEnsemble, MLPEnsemble, soft_clip


class PiecewiseLinearEncoder(Fitted):
    """A piecewise-linear encoding of (n, d) features, appended to the soft-clipped features and centered."""

    column: Tensor
    start: Tensor
    width: Tensor
    center: Tensor

    def forward(self, features: Tensor) -> Tensor:
        bin_fractions = ((features[:, self.column] - self.start) / self.width).clamp(0, 1)
        return torch.cat([soft_clip(features), 2 * bin_fractions], dim=1) - self.center


class EmbeddingEnsemble(Fitted):
    """An ensemble of networks, each of which returns an embedding and an MLP prediction."""

    log_feature_scale: nn.Parameter
    projection: nn.Parameter
    hidden: LinearEnsemble
    net: MLPEnsemble

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        # One matrix product computes both the embeddings and the first hidden layer.
        joint_weight = torch.cat([self.projection, self.hidden.matrix], dim=2) * self.log_feature_scale.exp()
        split_sizes = [self.projection.shape[2], self.hidden.matrix.shape[2]]
        embeddings, hidden = (inputs @ joint_weight).split(split_sizes, dim=2)
        return embeddings, self.net(F.silu(hidden + self.hidden.bias))


class BinnedAuxiliaryLearners(Fitted):
    """Auxiliary learners with the interface of those in fusion/gate/auxiliary.py.

    In regression there are two outputs: the MLP prediction plus each kernel estimate of its residual.
    """

    bins: PiecewiseLinearEncoder
    embedding: EmbeddingEnsemble
    basis: Tensor
    kernel_neighbors: KernelNeighbors
    is_regression: bool

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        embeddings, network_predictions = self.embedding(self.bins(features))
        kernel_predictions, distances = self.kernel_neighbors(concatenate_embeddings(embeddings) @ self.basis)
        mlp_prediction = network_predictions.mean(dim=0)
        if self.is_regression:
            return mlp_prediction + kernel_predictions[:, :, 0], distances
        mlp_probabilities = mlp_prediction.softmax(dim=1)
        return torch.cat([kernel_predictions, mlp_probabilities[:, None]], dim=1), distances

    def compute_distances(self, features: Tensor) -> Tensor:
        embeddings, _ = self.embedding(self.bins(features))
        return self.kernel_neighbors.compute_nearest_distances(
            concatenate_embeddings(embeddings) @ self.basis
        )
