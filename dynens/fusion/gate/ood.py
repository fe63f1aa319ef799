"""The fallback for out-of-distribution (OOD) samples, on which the gate has not been validated.

A sample's OOD score is its distance to the nearest reference sample, under the learned metric.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dynens.fusion.base import Fusion, FusionOutput
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.missing import impute_missing_outputs
from dynens.fusion.module import Fitted
from dynens.fusion.outliers import (
    clip_outlier_outputs,
    compute_winsorized_mean,
    get_target_range,
    shrink_outlier_samples,
)
from dynens.fusion.stacking import fit_convex_stack, fit_stack, subsample_for_stacking

# The distance threshold is this quantile of the out-of-fold distances, plus a margin. The margin keeps the
# threshold positive when every sample has a duplicate.
THRESHOLD_QUANTILE = 0.995
THRESHOLD_MARGIN = 0.1
# The in-distribution weight reaches 0 at this multiple of the threshold.
DECAY_END_RATIO = 1.5
# The fallback excludes a learner whose squared error exceeds this multiple of a constant predictor's.
MAX_ERROR_RATIO = 1.1
# Lets the excluded learners impute a sample for which every included learner's output is missing.
MIN_IMPUTATION_WEIGHT = 1e-9


class RobustMean(Fusion):
    """The equally weighted mean of a subset of the learners. In regression it is winsorized.

    Attributes:
        learner_indices: the learners in the subset.
        target_range: (2,) the lowest and the highest training target. None in classification.
    """

    learner_indices: Tensor
    target_range: Tensor | None

    @property
    def supports_missing(self) -> bool:
        return True

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        imputation_weights = self.weights(features, outputs[:1])[0] + MIN_IMPUTATION_WEIGHT
        outputs = impute_missing_outputs(outputs, imputation_weights)[:, self.learner_indices]
        if self.target_range is not None:
            outputs = clip_outlier_outputs(outputs, self.target_range)
        return compute_winsorized_mean(outputs)

    def weights(self, features: Tensor, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(outputs.shape[:2]).index_fill_(
            1, self.learner_indices, 1 / len(self.learner_indices)
        )


class OODFallback(Fitted):
    """Interpolation between the gate's output and a fallback's, by the distance to the nearest reference.

    Attributes:
        distance_threshold: the largest distance at which a sample is fully in distribution.
        fallback_fusion: predicts the samples that are out of distribution.
    """

    distance_threshold: float
    fallback_fusion: Fusion

    def forward(self, distances: Tensor) -> Tensor:
        """Compute the (n,) in-distribution weights, which decay from 1 to 0 beyond the threshold."""
        return compute_linear_decay(
            distances, self.distance_threshold, DECAY_END_RATIO * self.distance_threshold
        )

    def apply_fallback(
        self, output: FusionOutput, distances: Tensor, features: Tensor, outputs: Tensor
    ) -> FusionOutput:
        """Interpolate `output` toward the fallback's output for the samples that are out of distribution."""
        weight = self(distances)
        fallback = self.fallback_fusion.compute_output(
            features, outputs, return_weights=output.weights is not None
        )
        output = replace(
            output,
            prediction=interpolate_by_sample(fallback.prediction, output.prediction, weight),
            in_distribution_weight=weight,
            auxiliary_weights={name: weight * values for name, values in output.auxiliary_weights.items()},
        )
        if output.weights is not None and fallback.weights is not None:
            output.weights = interpolate_by_sample(fallback.weights, output.weights, weight)
        return output


def fit_ood_fallback(data: OutOfFoldData, nearest_distances: Tensor) -> OODFallback:
    """Fit the fallback on `data`, and its threshold on the out-of-fold `nearest_distances`."""
    fallback_fusion = fit_fallback_fusion(data)
    distance_threshold = float(nearest_distances.quantile(THRESHOLD_QUANTILE)) + THRESHOLD_MARGIN
    return OODFallback(distance_threshold, fallback_fusion)


def fit_fallback_fusion(data: OutOfFoldData) -> Fusion:
    """Fit the mean of the learners that are not clearly worse than a constant, or a stack if all are worse.

    The weights are equal because a learner's accuracy may be due to samples that resemble its training data.
    A time series gets convex weights instead: its outputs are already predictions for later samples, and the
    mean is often far worse there.
    """
    data = shrink_outlier_samples(subsample_for_stacking(data).impute_outputs())
    if data.folds.timestamps is not None:
        return fit_convex_stack(data)
    outputs = torch.atleast_3d(data.outputs)
    if data.task.is_regression:
        targets = data.y[:, None]
    else:
        targets = torch.zeros_like(outputs[:, 0]).scatter_(1, data.y[:, None], 1)
    learner_errors = data.mean((outputs - targets[:, None]).square().sum(dim=2))
    constant_error = data.mean((targets - data.mean(targets)).square().sum(dim=1))
    is_included = learner_errors <= MAX_ERROR_RATIO * constant_error
    if not is_included.any():
        return fit_stack(data)
    return RobustMean(is_included.nonzero()[:, 0], get_target_range(data))


def compute_linear_decay(distances: Tensor, start: float, end: float) -> Tensor:
    """Compute weights that fall linearly from 1 at the distance `start` to 0 at `end`.

    >>> compute_linear_decay(torch.tensor([0.0, 3.0, 9.0]), 2, 4)
    tensor([1.0000, 0.5000, 0.0000])
    """
    return ((end - distances) / (end - start)).clamp(0, 1)


def interpolate_by_sample(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Compute `torch.lerp` of two (n, ...) tensors, with one (n,) `weight` for each sample."""
    return start.lerp(end, weight.view(-1, *[1] * (start.ndim - 1)))
