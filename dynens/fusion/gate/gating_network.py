"""The gating network, which predicts each sample's offsets to the parameters of a static stack.

    theta(sample) = stack.theta + offset_scale * network(gating inputs of the sample)

It is an ensemble with one MLP for each cross-validation fold, early-stopped on that fold. Its output layer is
initialized to zero, so training starts from the static stack.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.data import OutOfFoldData, OutOfFoldPredictions
from dynens.fusion.gate.stack_selection import TIME_SERIES_Z_SCORE
from dynens.fusion.nets import MLPEnsemble, create_mlp_ensemble, soft_clip
from dynens.fusion.significance import compute_upper_confidence_bound
from dynens.fusion.stacking import Stack, compute_stack_logits, get_theta_sizes, move_samples_last
from dynens.utils.chunking import get_chunk_size

N_GATING_FOLDS = 5
HIDDEN_WIDTH = 64
DROPOUT = 0.15
LEARNING_RATE = 6e-3
MIN_BATCH_SIZE = 16
VALIDATION_BATCH_MULTIPLIER = 4

# The offset scale of each part of the stack's parameters. The signed coefficients multiply logarithms, so
# the prediction is sensitive to them.
MIXTURE_LOGIT_SCALE = 1.0
SIGNED_COEFFICIENT_SCALE = 0.1
CLASSIFICATION_BIAS_SCALE = 1.0
REGRESSION_BIAS_SCALE = 0.3

# After training, the offsets are multiplied by the one of these factors that validates best.
SHRINKAGE_FACTORS = (0.25, 0.5, 0.75, 1.0)
# The number of standard errors by which that factor must reduce the static stack's loss.
Z_SCORE = 1.0


class GatingFit(NamedTuple):
    """The result of training the gating network.

    Attributes:
        network, offset_scale: both None if the network does not significantly reduce the loss.
        oof_predictions: the fused predictions for the validation samples.
    """

    network: MLPEnsemble | None
    offset_scale: Tensor | None
    oof_predictions: OutOfFoldPredictions


class ValidationSet(NamedTuple):
    """Each network's validation samples, padded to the same length.

    Attributes:
        indices: (n_networks, max_fold_size).
        sample_weight: (n_networks, max_fold_size), 0 for the padding.
        batch_size: the number of samples that a network evaluates at once.
    """

    indices: Tensor
    sample_weight: Tensor
    batch_size: int


@dataclass(frozen=True)
class GatingObjective:
    """The loss of the stack under a gating network's offsets.

    Its methods take (n_networks, batch_size) `indices` into `data`: a separate batch for each network.

    Attributes:
        inputs: (n, n_inputs) the gating inputs of `data`.
        offset_scale: (T,) before shrinkage.
    """

    stack: Stack
    data: OutOfFoldData
    inputs: Tensor
    offset_scale: Tensor

    def compute_logits(self, network: MLPEnsemble, indices: Tensor, shrinkage: float) -> Tensor:
        """Compute the fused (C, n_networks * batch_size) logits."""
        flat_indices = indices.flatten()
        offsets = network(F.embedding(indices, self.inputs)).flatten(0, 1)
        theta = self.stack.theta + shrinkage * self.offset_scale * offsets
        transposed_outputs = move_samples_last(self.data.outputs.index_select(0, flat_indices))
        logits = compute_stack_logits(theta.T.contiguous(), transposed_outputs)
        return logits + _compute_confusion_logits(self.stack, self.data, flat_indices)

    def compute_losses(self, network: MLPEnsemble, indices: Tensor, shrinkage: float = 1.0) -> Tensor:
        """Compute the unweighted (n_networks, batch_size) losses."""
        logits = self.compute_logits(network, indices, shrinkage)
        return self.data.task.compute_loss(logits, self.data.y[indices.flatten()]).view(indices.shape)


def train_gating_network(stack: Stack, data: OutOfFoldData) -> GatingFit:
    """Train the gating network on the fused loss, and shrink its offsets by the best validated factor."""
    from dynens.fusion.training import DEFAULT_BATCH_SIZE, EarlyStoppingModule

    inputs = _compute_training_inputs(stack, data)
    splits = data.folds.make_inner_splits(N_GATING_FOLDS)
    offset_scale = _make_offset_scale(data, like=inputs)
    objective = GatingObjective(stack, data, inputs, offset_scale)

    layer_widths = [inputs.shape[1], HIDDEN_WIDTH, HIDDEN_WIDTH, len(offset_scale)]
    network = create_mlp_ensemble(layer_widths, inputs, len(splits), DROPOUT)
    batch_size = min(DEFAULT_BATCH_SIZE, get_max_batch_size(data.outputs))
    training = EarlyStoppingModule(
        "gate",
        network,
        objective.compute_losses,
        data,
        splits,
        learning_rate=LEARNING_RATE,
        batch_size=batch_size,
    )
    training.fit(data.trainer)
    network = training.best_net

    validation = ValidationSet(
        training.validation_indices, training.validation_weight, VALIDATION_BATCH_MULTIPLIER * batch_size
    )
    shrinkage = _select_shrinkage(objective, network, validation)
    oof_predictions = _predict_out_of_fold(objective, network, validation, shrinkage)
    if shrinkage == 0:
        return GatingFit(None, None, oof_predictions)
    return GatingFit(network, shrinkage * offset_scale, oof_predictions)


def compute_gating_inputs(
    stack: Stack,
    features: Tensor,
    outputs: Tensor,
    confusion_logits: Tensor | float,
    missing_mask: Tensor | None,
) -> Tensor:
    """Compute the network's (n, n_inputs) inputs, each scaled to a range near [-1, 1].

    They are the features, the static stack's prediction, each learner's deviation from that prediction (in
    classification, its confidence and its agreement), and `missing_mask` unless that is None.
    """
    logits = compute_stack_logits(stack.theta[:, None], move_samples_last(outputs)) + confusion_logits
    prediction = stack.task.decode_logits(logits)
    if stack.task.is_regression:
        deviations = 2 * (outputs - prediction[:, None])
        mean_deviation = deviations.abs().mean(dim=1, keepdim=True)
        blocks = [soft_clip(torch.cat([features, prediction[:, None], deviations, mean_deviation], dim=1))]
    else:
        confidence = outputs.amax(dim=2)
        agreement = (outputs * prediction[:, None]).sum(dim=2)
        blocks = [soft_clip(features), 2 * prediction, 2 * confidence - 1, 2 * agreement - 1]
    if missing_mask is not None:
        blocks.append(missing_mask.to(prediction.dtype))
    return torch.cat(blocks, dim=1)


def get_max_batch_size(outputs: Tensor) -> int:
    """Return the number of samples whose outputs fit in one chunk, given a copy for each network."""
    elements_per_sample = N_GATING_FOLDS * outputs.shape[1:].numel()
    return max(MIN_BATCH_SIZE, get_chunk_size(outputs.device) // elements_per_sample)


def _compute_training_inputs(stack: Stack, data: OutOfFoldData) -> Tensor:
    """Compute the gating inputs of all samples, in chunks."""

    def compute_chunk_inputs(indices: Tensor) -> Tensor:
        missing_mask = None if data.missing_mask is None else data.missing_mask[indices]
        confusion_logits = _compute_confusion_logits(stack, data, indices)
        return compute_gating_inputs(
            stack, data.features[indices], data.outputs[indices], confusion_logits, missing_mask
        )

    chunks = torch.arange(len(data), device=data.y.device).split(get_max_batch_size(data.outputs))
    return torch.cat([compute_chunk_inputs(indices) for indices in chunks])


def _compute_confusion_logits(stack: Stack, data: OutOfFoldData, indices: Tensor) -> Tensor | float:
    """Compute the (C, n) logits that the stack adds for the learners' predicted labels, or 0 for none."""
    if stack.confusion_correction is None:
        return 0.0
    return stack.confusion_correction(data.predicted_labels.index_select(0, indices))


def _make_offset_scale(data: OutOfFoldData, like: Tensor) -> Tensor:
    """Return the (T,) scale of each stack parameter's offset, with the dtype and device of `like`."""
    bias_scale = REGRESSION_BIAS_SCALE if data.task.is_regression else CLASSIFICATION_BIAS_SCALE
    part_scales = (MIXTURE_LOGIT_SCALE, SIGNED_COEFFICIENT_SCALE, bias_scale)
    part_sizes = get_theta_sizes(move_samples_last(data.outputs[:1]))
    return torch.cat([like.new_full((size,), scale) for size, scale in zip(part_sizes, part_scales)])


def _select_shrinkage(objective: GatingObjective, network: MLPEnsemble, validation: ValidationSet) -> float:
    """Return the factor whose change in loss has the lowest upper confidence bound, or 0 if none gains."""
    folds = objective.data.folds
    if folds.timestamps is None:
        indices = validation.indices
        sample_weight = validation.sample_weight
        z_score = Z_SCORE
    else:
        # Test each network on the time block after its early-stopping block. The last network has none.
        indices = validation.indices.roll(-1, 0)
        sample_weight = validation.sample_weight.roll(-1, 0)
        sample_weight[-1] = 0
        z_score = TIME_SERIES_Z_SCORE
    groups = folds.compute_independent_groups()[indices.cpu().numpy()]

    def compute_validation_losses(shrinkage: float) -> Tensor:
        batches = indices.split(validation.batch_size, dim=1)
        return torch.cat([objective.compute_losses(network, batch, shrinkage) for batch in batches], dim=1)

    static_losses = compute_validation_losses(0.0)
    upper_bounds = {}
    for shrinkage in SHRINKAGE_FACTORS:
        loss_differences = (compute_validation_losses(shrinkage) - static_losses) * sample_weight
        upper_bounds[shrinkage] = compute_upper_confidence_bound(loss_differences, groups, z_score)
    best_shrinkage = min(upper_bounds, key=upper_bounds.__getitem__)
    return best_shrinkage if upper_bounds[best_shrinkage] < 0 else 0.0


def _predict_out_of_fold(
    objective: GatingObjective, network: MLPEnsemble, validation: ValidationSet, shrinkage: float
) -> OutOfFoldPredictions:
    """Predict each validation sample with the network that did not train on it."""
    data = objective.data
    predictions = []
    for batch in validation.indices.split(validation.batch_size, dim=1):
        logits = objective.compute_logits(network, batch, shrinkage)
        predictions.append(data.task.decode_logits(logits).unflatten(0, batch.shape))
    # The other entries are padding.
    is_sample = validation.sample_weight > 0
    validation_data = data.take(validation.indices[is_sample].numpy(force=True))
    return OutOfFoldPredictions(validation_data, torch.cat(predictions, dim=1)[is_sample])
