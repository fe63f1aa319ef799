"""A network that predicts from any subset of the learners' outputs, and estimates its own uncertainty.

The network is an ensemble of E members, one for each cross-validation split.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.nets import MLPEnsemble, create_mlp_ensemble, soft_clip
from dynens.splits import Split

HIDDEN_SIZE = 64
LEARNING_RATE = 6e-3
RESIDUAL_DROPOUT = 0.2
FEATURE_DROPOUT = 0.5
OUTPUT_DROPOUT = 0.01  # the probability that a training step treats an output as missing

# Scales that bring the networks' inputs to a similar range.
FEATURE_SCALE = 0.5
PROBABILITY_SCALE = 2
DEVIATION_SCALE = 3
LOG_UNCERTAINTY_DIVISOR = 3

# In classification, a learner adds a multiple of its probabilities, and of their logs, to the logits.
INITIAL_LINEAR_COEFFICIENT = 3
LINEAR_COEFFICIENT_SCALE = 2
LOG_COEFFICIENT_SCALE = 0.3
LOG_COEFFICIENT_IMPORTANCE = 3  # relative to the linear coefficient, in the weight that is reported

# In regression, the prediction is a softmax-weighted mean of the outputs, plus a bias.
BIAS_SCALE = 0.3
MASK_PENALTY = 1e4  # subtracted from the logits of unobserved outputs

PROBABILITY_EPSILON = 1e-3
VARIANCE_EPSILON = 1e-6


class QueryState(NamedTuple):
    """What has been observed of n samples. The leading axes of every field are (E or 1, n).

    Attributes:
        features: (..., d) soft-clipped features.
        observed_outputs: (..., M, C) the outputs that were queried and are not missing, and 0 elsewhere.
            C is 1 in regression.
        observed_mask: (..., M) float, 1 for those outputs.
        statistics: (..., S) which outputs are observed or missing, their confidence, and their agreement.
            These are invariant to a permutation of the classes, so few samples suffice to learn from them.
    """

    features: Tensor
    observed_outputs: Tensor
    observed_mask: Tensor
    statistics: Tensor

    @classmethod
    def from_outputs(cls, features: Tensor, outputs: Tensor, queried_mask: Tensor) -> Self:
        """Build the state from (E, n, d) features, (E, n, M, C) or (E, n, M) outputs and (E, n, M) bool."""
        outputs = outputs.view(*queried_mask.shape, -1)
        is_observed = queried_mask & ~outputs[..., 0].isnan()
        observed_outputs = outputs.where(is_observed[..., None], 0)
        observed_mask = is_observed.to(outputs.dtype)
        missing_mask = queried_mask.to(outputs.dtype) - observed_mask
        is_regression = outputs.shape[3] == 1
        if is_regression:
            output_statistics = _compute_regression_statistics(observed_outputs, observed_mask)
        else:
            output_statistics = _compute_classification_statistics(observed_outputs, observed_mask)
        statistics = torch.cat([observed_mask, missing_mask, *output_statistics], dim=2)
        return cls(soft_clip(features), observed_outputs, observed_mask, statistics)


def _compute_regression_statistics(observed_outputs: Tensor, observed_mask: Tensor) -> list[Tensor]:
    """Compute each output's signed and absolute deviation from the mean output, and that mean."""
    mean = observed_outputs.sum(dim=2) / observed_mask.sum(dim=2, keepdim=True).clamp(min=1)
    deviations = soft_clip(DEVIATION_SCALE * observed_mask * (observed_outputs[..., 0] - mean))
    return [deviations, deviations.abs(), soft_clip(mean)]


def _compute_classification_statistics(observed_outputs: Tensor, observed_mask: Tensor) -> list[Tensor]:
    """Compute each learner's confidence, log(1 - confidence), and probability for the consensus class."""
    confidence = observed_outputs.amax(dim=3)
    log_uncertainty = observed_mask * (1 + PROBABILITY_EPSILON - confidence).log() / LOG_UNCERTAINTY_DIVISOR
    consensus_class = observed_outputs.sum(dim=2, keepdim=True).max(dim=3, keepdim=True).indices
    agreement = observed_outputs.take_along_dim(consensus_class, dim=3)[..., 0]
    return [PROBABILITY_SCALE * confidence, log_uncertainty, PROBABILITY_SCALE * agreement]


class MaskedFusionNet(Fitted):
    """A weighted combination of the observed outputs, plus a learned residual.

    Attributes:
        weight_net: predicts the coefficients of each learner's output.
        residual_net: predicts what a weighted combination cannot express: a correction of the logits or, in
            regression, a bias and a correction of the log variance.
        initial_logits: (C,) the log class prior or, in regression, (M,) the learners' log precisions.
    """

    weight_net: MLPEnsemble
    residual_net: MLPEnsemble
    initial_logits: Tensor

    def forward(self, state: QueryState) -> tuple[Tensor, Tensor]:
        """Compute each member's predictive distribution, and the learners' unnormalized weights in it.

        Returns:
            (E, n, C) logits or, in regression, (E, n, 2) means and log variances; and (E, n, M) weights.
        """
        features = FEATURE_SCALE * F.dropout(state.features, FEATURE_DROPOUT, self.training)
        inputs = torch.cat([state.statistics, features], dim=2)
        is_regression = state.observed_outputs.shape[3] == 1
        if is_regression:
            return self._predict_gaussian(state, inputs)
        return self._predict_logits(state, inputs)

    def _predict_gaussian(self, state: QueryState, inputs: Tensor) -> tuple[Tensor, Tensor]:
        observed_mask = state.observed_mask
        weight_logits = self.initial_logits + self.weight_net(self._expand_to_members(inputs))
        weights = (weight_logits - MASK_PENALTY * (1 - observed_mask)).softmax(dim=2) * observed_mask
        bias, log_variance_residual = self.residual_net(self._expand_to_members(inputs)).unbind(dim=2)
        # Without any output, the precision is that of the standardized target, 1.
        max_precision = (self.initial_logits.exp() * observed_mask).amax(dim=2).clamp(min=1)
        mean = (weights * state.observed_outputs[..., 0]).sum(dim=2) + BIAS_SCALE * bias
        log_variance = log_variance_residual - max_precision.log()
        return torch.stack([mean, log_variance], dim=2), weights

    def _predict_logits(self, state: QueryState, inputs: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = state.observed_outputs
        linear_offsets, log_offsets = self.weight_net(self._expand_to_members(inputs)).chunk(2, dim=2)
        residual_inputs = torch.cat([PROBABILITY_SCALE * probabilities.flatten(2), inputs], dim=2)
        residual_logits = self.residual_net(self._expand_to_members(residual_inputs))

        n_observed = state.observed_mask.sum(dim=2, keepdim=True).clamp(min=1)
        scale = state.observed_mask / n_observed.sqrt()
        linear_coefficients = (INITIAL_LINEAR_COEFFICIENT + LINEAR_COEFFICIENT_SCALE * linear_offsets) * scale
        log_coefficients = LOG_COEFFICIENT_SCALE * log_offsets * scale
        log_probabilities = (probabilities + PROBABILITY_EPSILON).log()
        linear_term = torch.einsum("enm,enmc->enc", linear_coefficients, probabilities)
        log_term = torch.einsum("enm,enmc->enc", log_coefficients, log_probabilities)

        logits = self.initial_logits + (linear_term + log_term) + residual_logits
        weights = linear_coefficients.abs() + LOG_COEFFICIENT_IMPORTANCE * log_coefficients.abs()
        return logits, weights

    def _expand_to_members(self, inputs: Tensor) -> Tensor:
        return inputs.expand(self.weight_net.n_members, -1, -1)


def sample_queried_mask(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Draw non-empty subsets of the learners, as a bool tensor of `shape`, which is (..., M).

    The subset sizes are log-uniform, because small subsets are the most frequent in a cascade.
    """
    *batch_shape, n_learners = shape
    subset_sizes = (n_learners + 1) ** torch.rand(*batch_shape, 1, device=device)
    random_keys = torch.rand(*shape, device=device)
    last_ranks = (subset_sizes.long() - 1).clamp(max=n_learners - 1)
    return random_keys <= random_keys.sort(dim=-1).values.gather(-1, last_ranks)


def apply_output_dropout(outputs: Tensor) -> Tensor:
    """Set a few of the (E, n, M, ...) outputs to NaN, so that training covers every learner's failure."""
    is_dropped = torch.rand(outputs.shape[:3], device=outputs.device) < OUTPUT_DROPOUT
    return outputs.view(*is_dropped.shape, -1).masked_fill(is_dropped[..., None], torch.nan).view_as(outputs)


def fit_fusion_net(data: OutOfFoldData, splits: list[Split]) -> MaskedFusionNet:
    """Train one member on each of the `splits`, on random subsets of the learners."""
    from dynens.fusion.training import EarlyStoppingModule

    outputs = data.unimputed_outputs
    validation_mask = sample_queried_mask((len(data), data.n_learners), outputs.device)
    example_state = QueryState.from_outputs(
        data.features[None, :1], outputs[None, :1], validation_mask[None, :1]
    )
    n_inputs = example_state.statistics.shape[2] + data.features.shape[1]
    initial_net = _init_fusion_net(data, n_inputs, n_members=len(splits))
    max_log_precision = initial_net.initial_logits.max()

    def compute_losses(fusion_net: MaskedFusionNet, indices: Tensor) -> Tensor:
        if fusion_net.training:
            queried_mask = sample_queried_mask((*indices.shape, data.n_learners), outputs.device)
            batch_outputs = apply_output_dropout(outputs[indices])
        else:
            queried_mask = validation_mask[indices]
            batch_outputs = outputs[indices]
        logits, _ = fusion_net(QueryState.from_outputs(data.features[indices], batch_outputs, queried_mask))
        if not data.task.is_regression:
            return F.cross_entropy(logits.mT, data.y[indices], reduction="none")
        # The Gaussian negative log-likelihood, shifted above 0 because early stopping compares loss ratios.
        mean, log_variance = logits.unbind(dim=2)
        scaled_squared_error = (mean - data.y[indices]).square() / log_variance.exp()
        return (log_variance + scaled_squared_error + max_log_precision + 2) / 2

    training = EarlyStoppingModule(
        "fuser", initial_net, compute_losses, data, splits, learning_rate=LEARNING_RATE
    )
    training.fit(data.trainer)
    return training.best_net


def _init_fusion_net(data: OutOfFoldData, n_inputs: int, n_members: int) -> MaskedFusionNet:
    n_samples, n_learners, n_classes = torch.atleast_3d(data.outputs).shape
    if data.task.is_regression:
        initial_logits = -(data.mean(data.losses.square()) + VARIANCE_EPSILON).log()
        weight_net_sizes = [n_inputs, HIDDEN_SIZE, HIDDEN_SIZE, n_learners]
        residual_net_sizes = [n_inputs, HIDDEN_SIZE, HIDDEN_SIZE, 2]
    else:
        # The class prior, with add-one smoothing.
        initial_logits = ((n_samples * data.class_prior + 1) / (n_samples + n_classes)).log()
        weight_net_sizes = [n_inputs, HIDDEN_SIZE, HIDDEN_SIZE, 2 * n_learners]
        residual_net_sizes = [n_learners * n_classes + n_inputs, HIDDEN_SIZE, HIDDEN_SIZE, n_classes]
    weight_net = create_mlp_ensemble(weight_net_sizes, data.outputs, n_members, dropout=0, uses_silu=True)
    residual_net = create_mlp_ensemble(
        residual_net_sizes, data.outputs, n_members, dropout=RESIDUAL_DROPOUT, uses_silu=True
    )
    return MaskedFusionNet(weight_net, residual_net, initial_logits)
