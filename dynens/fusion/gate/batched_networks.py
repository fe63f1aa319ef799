"""Networks of one architecture whose parameters are stacked along a first axis, and train in parallel.

There is one network for each hyperparameter configuration and fold, so a whole cross-validated random search
runs as batched matrix products. The periodic embeddings follow Gorishniy et al. (2022), and the learned
feature scales follow RealMLP (Holzmüller et al. 2024).
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dynens.fusion.batches import RandomBatchSampler
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.quantile import QuantileTransform
from dynens.fusion.module import Fitted
from dynens.fusion.nets import LinearEnsemble, create_linear_ensemble
from dynens.utils.chunking import split_into_chunks

# A continuous feature's periodic embedding: cosines of N_FREQUENCIES angles, projected to PERIODIC_DIM.
N_FREQUENCIES = 8
PERIODIC_DIM = 4
# The initial frequencies span this many octaves on either side of the frequency scale, with random jitter.
FREQUENCY_OCTAVES = 2.5
FREQUENCY_JITTER = (0.75, 1.33)
PROJECTION_INIT_STD = 0.5
HIDDEN_INIT_GAIN = 1.7

# The samples of a batch share this many dropout masks. A mask for each would take longer than the layer.
N_DROPOUT_MASKS = 32
# The optimizer has one learning rate for all networks. Each network rescales its updates from this one.
BASE_LEARNING_RATE = 0.01
MIN_ACTIVATIONS_PER_SAMPLE = 128


class BatchedNetworks(Fitted):
    """A batch of MLPs with periodic feature embeddings, each of which has up to two outputs.

    The *embedding* is a linear output of the first layer, and defines the metric for a neighbor search. The
    *head* is the remaining layers, and predicts logits (in regression, one value). An absent output has width
    0: a plain MLP has no embedding, and a metric for classification has no head.

    Attributes:
        frequency_scale: (n_networks, 1, 1, 1) a fixed multiplier of the frequencies.
        frequencies, phases: (n_networks, g, N_FREQUENCIES, 1). An angle is
            frequency_scale * frequency * rank + phase.
        projection: (n_networks, g, N_FREQUENCIES, PERIODIC_DIM) maps the cosines to periodic features.
        log_feature_scale: (n_networks, d + g * PERIODIC_DIM, 1) the log of each input's learned scale.
        first_layer: outputs the `embedding_dim` coordinates of the embedding, then the head's first units.
        head_layers: the rest of the head.
    """

    frequency_scale: Tensor
    frequencies: nn.Parameter
    phases: nn.Parameter
    projection: nn.Parameter
    log_feature_scale: nn.Parameter
    first_layer: LinearEnsemble
    head_layers: nn.ModuleList
    embedding_dim: int

    @property
    def n_networks(self) -> int:
        return len(self.frequency_scale)

    def forward(self, inputs: Tensor, dropout: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute (n_networks, n, w) embeddings and (n_networks, n, C) logits.

        Args:
            inputs: (n_networks, n, d + g) outputs of the quantile transform.
            dropout: (n_networks,) dropout probabilities, in training.
        """
        embeddings, hidden = self.apply_first_layer(inputs)
        for layer in self.head_layers:
            hidden = F.silu(hidden)
            if dropout is not None:
                keep_probability = 1 - dropout[:, None, None]
                masks = (torch.rand_like(hidden[:, :N_DROPOUT_MASKS]) < keep_probability) / keep_probability
                hidden = (hidden.unflatten(1, (-1, N_DROPOUT_MASKS)) * masks[:, None]).flatten(1, 2)
            hidden = layer(hidden)
        return embeddings, hidden

    def apply_first_layer(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the embeddings and the head's first pre-activations, as views of one tensor."""
        n_features = inputs.shape[2] - self.projection.shape[1]
        features, ranks = inputs.tensor_split([n_features], dim=2)
        angles = torch.addcmul(self.phases, ranks.mT[:, :, None], self.frequency_scale * self.frequencies)
        # (n_networks, g * PERIODIC_DIM, n)
        periodic_features = (self.projection.mT @ angles.cos()).flatten(1, 2)
        scaled_weight = self.first_layer.matrix * self.log_feature_scale.exp()
        feature_weight, periodic_weight = scaled_weight.tensor_split([n_features], dim=1)
        output = torch.baddbmm(self.first_layer.bias, features, feature_weight)
        output.baddbmm_(periodic_features.mT, periodic_weight)
        return output[:, :, : self.embedding_dim], output[:, :, self.embedding_dim :]

    def iter_chunks(self, inputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield every network's embeddings and logits for each chunk of the same (n, d + g) inputs."""
        elements_per_sample = self.n_networks * max(MIN_ACTIVATIONS_PER_SAMPLE, inputs.shape[1] // 4)
        for chunk in split_into_chunks(inputs, elements_per_sample):
            embeddings, logits = self(chunk.expand(self.n_networks, -1, -1))
            # A view would keep the first layer's whole output in memory.
            yield embeddings.clone(), logits.clone()

    def forward_in_chunks(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute every network's embeddings and logits for the same (n, d + g) inputs, in bounded memory."""
        embeddings, logits = zip(*self.iter_chunks(inputs))
        return torch.cat(embeddings, dim=1), torch.cat(logits, dim=1)

    def compute_group_lasso(self) -> Tensor:
        """Compute the (n_networks,) sum of the inputs' weight norms, a penalty that selects features."""
        return (self.first_layer.matrix.norm(dim=2) * self.log_feature_scale[:, :, 0].exp()).sum(dim=1)

    def select_networks(self, indices: list[int] | slice) -> Self:
        """Return the networks at `indices`, frozen. With a slice, their parameters are views, not copies."""
        memo: dict[int, Tensor] = {
            id(parameter): nn.Parameter(parameter[indices], requires_grad=False)
            for parameter in self.parameters()
        }
        memo[id(self.frequency_scale)] = self.frequency_scale[indices]
        return deepcopy(self, memo)


@dataclass
class Hyperparameters:
    """Each network's hyperparameters, as (n_networks,) tensors.

    Attributes:
        frequency_scale: the typical number of periods per standard deviation of a feature's ranks.
        sparsity_penalty: the coefficient of the group lasso, relative to the summed negative log-likelihood.
    """

    frequency_scale: Tensor
    learning_rate: Tensor
    weight_decay: Tensor
    sparsity_penalty: Tensor
    dropout: Tensor


@dataclass(frozen=True)
class SearchSpace:
    """The (low, high) range of each of the `Hyperparameters`."""

    frequency_scale: tuple[float, float]
    learning_rate: tuple[float, float]
    weight_decay: tuple[float, float]
    sparsity_penalty: tuple[float, float]
    dropout: tuple[float, float] = (1e-9, 1e-9)

    def sample_hyperparameters(self, n_configs: int, n_folds: int, like: Tensor) -> Hyperparameters:
        """Draw a log-uniform Latin hypercube sample, and repeat each configuration `n_folds` times.

        A single configuration is the geometric center of the space.
        """

        def sample_range(low: float, high: float) -> Tensor:
            fractions = (torch.randperm(n_configs, device=like.device) + 0.5) / n_configs
            return (low * (high / low) ** fractions).repeat_interleave(n_folds).to(like.dtype)

        return Hyperparameters(**{name: sample_range(*bounds) for name, bounds in vars(self).items()})


class LearningRateMultipliers(NamedTuple):
    """The factor on a network's learning rate for each parameter group."""

    feature_scale: float
    frequencies_and_phases: float
    projection: float
    first_layer: float
    head_layers: float


def init_networks(
    quantile_transform: QuantileTransform,
    frequency_scale: Tensor,
    embedding_dim: int,
    hidden_widths: list[int],
    n_outputs: int,
) -> BatchedNetworks:
    """Initialize one network for each entry of `frequency_scale`. Without `hidden_widths`, it has no head."""
    n_networks = len(frequency_scale)
    n_continuous = len(quantile_transform.continuous_indices)
    n_inputs = quantile_transform.n_features + n_continuous * PERIODIC_DIM

    periodic_shape = (n_networks, n_continuous, N_FREQUENCIES)
    base_frequencies = torch.logspace(
        -FREQUENCY_OCTAVES, FREQUENCY_OCTAVES, N_FREQUENCIES, base=2, device=frequency_scale.device
    )[:, None]
    frequencies = base_frequencies * frequency_scale.new_empty(*periodic_shape, 1).uniform_(*FREQUENCY_JITTER)
    phases = frequency_scale.new_empty(*periodic_shape, 1).uniform_(0, 2 * math.pi)
    projection = frequency_scale.new_empty(*periodic_shape, PERIODIC_DIM).normal_(0, PROJECTION_INIT_STD)
    # Higher frequencies start with smaller amplitudes.
    projection = projection * (N_FREQUENCIES * base_frequencies) ** -0.5

    head_widths = [*hidden_widths, n_outputs] if hidden_widths else [0]
    first_gain = 1 if embedding_dim else HIDDEN_INIT_GAIN
    first_layer = create_linear_ensemble(
        n_inputs, embedding_dim + head_widths[0], frequency_scale, n_networks, first_gain
    )
    # The output layer is initialized to zero.
    head_gains = [HIDDEN_INIT_GAIN] * (len(hidden_widths) - 1) + [0.0]
    head_layers = [
        create_linear_ensemble(in_features, out_features, frequency_scale, n_networks, gain)
        for (in_features, out_features), gain in zip(pairwise(head_widths), head_gains)
    ]
    return BatchedNetworks(
        frequency_scale=2 * math.pi * frequency_scale[:, None, None, None],
        frequencies=nn.Parameter(frequencies),
        phases=nn.Parameter(phases),
        projection=nn.Parameter(projection),
        log_feature_scale=nn.Parameter(frequency_scale.new_zeros(n_networks, n_inputs, 1)),
        first_layer=first_layer,
        head_layers=nn.ModuleList(head_layers),
        embedding_dim=embedding_dim,
    )


def train_networks(
    log_name: str,
    networks: BatchedNetworks,
    compute_nll: Callable[[Tensor], Tensor],
    hyperparameters: Hyperparameters,
    sampler: RandomBatchSampler,
    n_epochs: int,
    data: OutOfFoldData,
    multipliers: LearningRateMultipliers,
) -> BatchedNetworks:
    """Minimize each network's negative log-likelihood plus its group lasso, and return the networks frozen.

    Args:
        log_name: the prefix of the logged loss curve.
        compute_nll: maps (n_networks, batch_size) indices into `data` to (n_networks,) mean losses.
    """
    from dynens.fusion.training import LinearDecayModule

    def compute_losses(networks: BatchedNetworks, indices: Tensor) -> Tensor:
        penalty_weight = hyperparameters.sparsity_penalty / len(data)
        return compute_nll(indices) + penalty_weight * networks.compute_group_lasso()

    groups: list[tuple[list[Tensor], float]] = [
        ([networks.log_feature_scale], multipliers.feature_scale),
        ([networks.frequencies, networks.phases], multipliers.frequencies_and_phases),
        ([networks.projection], multipliers.projection),
        (list(networks.first_layer.parameters()), multipliers.first_layer),
        (list(networks.head_layers.parameters()), multipliers.head_layers),
    ]
    training = LinearDecayModule(
        log_name,
        networks,
        compute_losses,
        sampler,
        [(parameters, BASE_LEARNING_RATE * multiplier) for parameters, multiplier in groups if parameters],
        n_epochs,
        hyperparameters.learning_rate / BASE_LEARNING_RATE,
        hyperparameters.weight_decay,
    )
    training.fit(data.trainer)
    return networks.requires_grad_(False).eval()
