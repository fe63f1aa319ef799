"""Missing outputs, which are NaN, and their imputation from the other learners' outputs."""

import torch
from torch import Tensor

from dynens.fusion.task import Task
from dynens.splits import draw_random_indices

# The imputation weights are estimated on a subsample, which is enough to rank the learners.
MAX_SAMPLES = 5000
MAX_ELEMENTS = 2_000_000
MIN_SQUARED_ERROR = 1e-12
MAX_SQUARED_ERROR = 25  # five standard deviations of the target
WEIGHT_EXPONENT = 4
MIN_WEIGHT = 1e-6


def find_missing_outputs(outputs: Tensor) -> Tensor:
    """Return (n, M) bool, true where a learner's output is missing."""
    return torch.atleast_3d(outputs).select(2, 0).isnan()


def compute_predicted_labels(outputs: Tensor) -> Tensor:
    """Return (n, M) each learner's most probable class, or C for a missing output. In regression C is 1.

    >>> compute_predicted_labels(torch.tensor([[[0.2, 0.8], [torch.nan, torch.nan]]]))
    tensor([[1, 2]])
    """
    outputs = torch.atleast_3d(outputs)
    return outputs.max(dim=2).indices.masked_fill(find_missing_outputs(outputs), outputs.shape[2])


def impute_missing_outputs(outputs: Tensor, imputation_weights: Tensor | None = None) -> Tensor:
    """Replace each missing output by the mean of the sample's observed outputs.

    A sample without any observed output gets uniform probabilities, or 0, the standardized target's mean.

    Args:
        imputation_weights: (M,) each learner's weight in that mean. None means equal weights.

    >>> impute_missing_outputs(torch.tensor([[1.0, torch.nan, 5.0]]), torch.tensor([3.0, 9.0, 1.0]))
    tensor([[1., 2., 5.]])
    """
    missing_mask = find_missing_outputs(outputs)
    if not missing_mask.any():
        return outputs
    weights = ~missing_mask if imputation_weights is None else ~missing_mask * imputation_weights
    weights = weights.to(outputs.dtype)
    total_weight = weights.sum(dim=1)[:, None, None]
    outputs_3d = torch.atleast_3d(outputs)
    task = Task.from_outputs(outputs)
    default_value = 0.0 if task.is_regression else 1 / task.n_classes
    mean = (weights[:, None] @ outputs_3d.nan_to_num() / total_weight).nan_to_num(default_value)
    return mean.where(missing_mask[:, :, None], outputs_3d).view_as(outputs)


def compute_imputation_weights(outputs: Tensor, y: Tensor) -> Tensor:
    """Compute (M,) positive weights, which fall steeply with the squared error of the observed outputs."""
    max_samples = min(MAX_SAMPLES, MAX_ELEMENTS // outputs[0].numel() + 1)
    indices = draw_random_indices(len(y), max_samples)
    outputs = outputs[indices]
    y = y[indices]
    if Task.from_outputs(outputs).is_regression:
        squared_errors = (outputs - y[:, None]).square().clamp(max=MAX_SQUARED_ERROR)
    else:  # the Brier score
        true_class_probabilities = outputs.take_along_dim(y[:, None, None], dim=2)[..., 0]
        squared_errors = outputs.square().sum(dim=2) - 2 * true_class_probabilities + 1
    mean_errors = squared_errors.nanmean(dim=0).nan_to_num(MAX_SQUARED_ERROR).clamp(min=MIN_SQUARED_ERROR)
    return (mean_errors.min() / mean_errors) ** WEIGHT_EXPONENT + MIN_WEIGHT
