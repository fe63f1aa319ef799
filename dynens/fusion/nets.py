"""Ensembles of small MLPs, whose members run in parallel through batched matrix products."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dynens.fusion.module import Fitted

SOFT_CLIP_BOUND = 3


class LinearEnsemble(Fitted):
    """One linear layer for each member: (n_members, n, in_features) -> (n_members, n, out_features).

    Attributes:
        matrix: (n_members, in_features, out_features).
        bias: (n_members, 1, out_features).
    """

    matrix: nn.Parameter
    bias: nn.Parameter

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype == torch.float64:  # the dtype of prediction, where MKL is faster with samples last
            return torch.baddbmm(self.bias.mT, self.matrix.mT, inputs.mT).mT
        return torch.baddbmm(self.bias, inputs, self.matrix)


class MLPEnsemble(Fitted):
    """An ensemble of MLPs. The first axis of the input, the output and every parameter is the member.

    Attributes:
        layers: the `LinearEnsemble` layers.
        dropout: the dropout probability after each hidden layer.
        uses_silu: whether the activation is SiLU instead of ReLU.
    """

    layers: nn.ModuleList
    dropout: float = 0.0
    uses_silu: bool = False

    @property
    def n_members(self) -> int:
        return len(next(self.parameters()))

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        hidden = inputs
        for layer in hidden_layers:
            hidden = layer(hidden)
            hidden = F.silu(hidden) if self.uses_silu else hidden.relu_()
            if self.training and self.dropout:
                hidden = F.dropout(hidden, self.dropout)
        return output_layer(hidden)


def create_linear_ensemble(
    in_features: int, out_features: int, like: Tensor, n_members: int, gain: float = 1.0
) -> LinearEnsemble:
    """Create a layer with the device and dtype of `like`.

    Its matrix is uniform within ±gain / sqrt(in_features), and its bias is zero.
    """
    bound = gain / max(in_features, 1) ** 0.5
    matrix = like.new_empty(n_members, in_features, out_features).uniform_(-bound, bound)
    bias = like.new_zeros(n_members, 1, out_features)
    return LinearEnsemble(nn.Parameter(matrix), nn.Parameter(bias))


def create_mlp_ensemble(
    layer_sizes: list[int], like: Tensor, n_members: int = 1, dropout: float = 0.0, uses_silu: bool = False
) -> MLPEnsemble:
    """Create MLPs whose output layer is zero, so that training starts from a static fusion.

    Args:
        layer_sizes: the sizes of the input, of each hidden layer, and of the output.
        like: a tensor with the device and dtype to use.
    """
    *hidden_shapes, output_shape = pairwise(layer_sizes)
    layers = [create_linear_ensemble(*shape, like, n_members) for shape in hidden_shapes]
    layers.append(create_linear_ensemble(*output_shape, like, n_members, gain=0.0))
    return MLPEnsemble(nn.ModuleList(layers), dropout, uses_silu)


def soft_clip(values: Tensor) -> Tensor:
    """Compute x / sqrt(1 + (x / SOFT_CLIP_BOUND) ** 2), which is nearly x near 0 and stays within the bound.

    >>> soft_clip(torch.tensor([0.1, 4.0, -1e6]))
    tensor([ 0.0999,  2.4000, -3.0000])
    """
    return values * values.square().div_(SOFT_CLIP_BOUND**2).add_(1).rsqrt_()
