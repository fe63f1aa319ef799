"""The auxiliary MLPs, which predict the target directly from the features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.batches import RandomBatchSampler
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.batched_networks import (
    BatchedNetworks,
    LearningRateMultipliers,
    SearchSpace,
    init_networks,
    train_networks,
)
from dynens.fusion.gate.effort import TrainingBudget
from dynens.fusion.gate.quantile import QuantileTransform
from dynens.splits import Split

SEARCH_SPACE = SearchSpace(
    frequency_scale=(0.08, 2.0),
    learning_rate=(0.005, 0.025),
    weight_decay=(0.02, 0.5),
    sparsity_penalty=(0.1, 2),
    dropout=(0.005, 0.2),
)
LEARNING_RATE_MULTIPLIERS = LearningRateMultipliers(
    feature_scale=5, frequencies_and_phases=1, projection=2, first_layer=1, head_layers=1
)
# The learning rates above are for this width, and scale with its inverse square root.
BASE_WIDTH = 64
MAX_PASSES = 100
MIN_EPOCHS = 4
VARIANCE_EPSILON = 1e-4


def train_mlps(
    quantile_transform: QuantileTransform,
    inputs: Tensor,
    data: OutOfFoldData,
    splits: list[Split],
    budget: TrainingBudget,
) -> BatchedNetworks:
    """Train an MLP for each configuration and split. `inputs` are the transformed features of `data`."""
    budget = budget.limit_epochs(len(inputs), MAX_PASSES, MIN_EPOCHS)
    hyperparameters = SEARCH_SPACE.sample_hyperparameters(budget.n_configs, len(splits), like=inputs)
    hyperparameters.learning_rate *= (BASE_WIDTH / budget.width) ** 0.5
    networks = init_networks(
        quantile_transform,
        hyperparameters.frequency_scale,
        embedding_dim=0,
        hidden_widths=[budget.width] * budget.depth,
        n_outputs=1 if data.task.is_regression else data.task.n_classes,
    )

    def compute_nll(indices: Tensor) -> Tensor:
        _, logits = networks(F.embedding(indices, inputs), hyperparameters.dropout)
        y = data.y[indices]
        sample_weight = data.sample_weight[indices]
        if data.task.is_regression:
            return compute_gaussian_nll(logits[:, :, 0] - y, sample_weight)
        log_likelihoods = logits.mT.log_softmax(dim=1).gather(1, y[:, None])[:, 0]
        return -(log_likelihoods * sample_weight).mean(dim=1)

    sampler = RandomBatchSampler(splits * budget.n_configs, budget.batch_size, inputs.device)
    return train_networks(
        "nets",
        networks,
        compute_nll,
        hyperparameters,
        sampler,
        budget.n_epochs,
        data,
        LEARNING_RATE_MULTIPLIERS,
    )


def compute_gaussian_nll(residuals: Tensor, sample_weight: Tensor) -> Tensor:
    """Compute the (n_networks,) negative log-likelihood of (n_networks, n) residuals, up to a constant.

    The variance is set to its maximum-likelihood estimate.
    """
    variance = (residuals.square() * sample_weight).mean(dim=1)
    return (variance + VARIANCE_EPSILON).log() / 2


def decode_mlp_logits(logits: Tensor) -> Tensor:
    """Convert (..., C) logits to probabilities, or (..., 1) regression outputs to (...) values."""
    return logits[..., 0] if logits.shape[-1] == 1 else torch.softmax(logits, dim=-1)
