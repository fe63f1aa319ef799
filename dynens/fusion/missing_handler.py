"""Prediction with missing outputs, for any fusion."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.base import Fusion, FusionOutput
from dynens.fusion.missing import find_missing_outputs, impute_missing_outputs
from dynens.fusion.voting import combine_outputs


@dataclass
class MissingOutputHandler:
    """Wraps a fusion, so that a learner whose output is missing gets zero weight.

    Attributes:
        prior: the prediction for a sample without any output: (C,) class priors, or () the mean target.
    """

    fusion: Fusion
    prior: Tensor

    def __call__(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        missing_mask = find_missing_outputs(outputs)
        if not missing_mask.any():
            return self.fusion.compute_output(features, outputs, return_weights)

        fusion_outputs = outputs if self.fusion.supports_missing else impute_missing_outputs(outputs)
        output = self.fusion.compute_output(features, fusion_outputs, return_weights)
        prediction = output.prediction.clone()
        weights = None if output.weights is None else mask_weights(output.weights, missing_mask)

        if not self.fusion.supports_missing:
            is_incomplete = missing_mask.any(dim=1)
            if weights is not None:
                incomplete_weights = weights[is_incomplete]
            else:  # the other samples need no weights, and may have skipped their neighbor search
                incomplete_weights = self.fusion.weights(
                    features[is_incomplete], fusion_outputs[is_incomplete]
                )
                incomplete_weights = mask_weights(incomplete_weights, missing_mask[is_incomplete])
            prediction[is_incomplete] = combine_outputs(
                incomplete_weights, outputs[is_incomplete].nan_to_num(), self.fusion.uses_hard_voting
            )
        prediction[missing_mask.all(dim=1)] = self.prior.to(prediction)
        return replace(output, prediction=prediction, weights=weights)


def mask_weights(weights: Tensor, missing_mask: Tensor) -> Tensor:
    """Zero the (n, M) weights of missing outputs, and renormalize.

    If only missing outputs had weight, the observed ones share it equally. With none observed, all are 0.

    >>> missing_mask = torch.tensor([[True, False, False], [True, False, False]])
    >>> mask_weights(torch.tensor([[0.6, 0.3, 0.1], [1.0, 0.0, 0.0]]), missing_mask)
    tensor([[0.0000, 0.7500, 0.2500],
            [0.0000, 0.5000, 0.5000]])
    """
    is_observed = ~missing_mask
    masked = weights * is_observed
    lost_all_weight = weights.any(dim=1, keepdim=True) & ~masked.any(dim=1, keepdim=True)
    return F.normalize(masked + lost_all_weight * is_observed, p=1, eps=torch.finfo(masked.dtype).tiny)
