"""Outlier handling in regression, so that one extreme output or target dominates no fit or prediction."""

from dataclasses import replace

import torch
from torch import Tensor

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.missing import impute_missing_outputs
from dynens.fusion.task import Task
from dynens.validation.outliers import shrink_outliers


def compute_median(outputs: Tensor) -> Tensor:
    """Compute the (n, 1) median of (n, M) outputs, ignoring NaN.

    If a sample has an even number of outputs, 0 (the standardized target's mean) is added to break the tie.
    """
    has_odd_count = (~outputs.isnan()).sum(dim=1, keepdim=True) % 2 == 1
    tie_breaker = torch.zeros_like(outputs[:, :1]).masked_fill(has_odd_count, torch.nan)
    return torch.cat([outputs, tie_breaker], dim=1).nanmedian(dim=1, keepdim=True).values


def clip_outlier_outputs(outputs: Tensor, target_range: Tensor) -> Tensor:
    """Move each of the (n, M) outputs that is an outlier toward its sample's median.

    An outlier lies beyond both the (2,) `target_range` and the median, by more than the width of that range.
    It is clipped to this bound, and then approaches the median as its excess grows.

    >>> clip_outlier_outputs(torch.tensor([[0.5, 2.5, 1e12], [50.0, 51.0, 52.0]]), torch.tensor([-1.0, 1.0]))
    tensor([[ 0.5000,  2.5000,  2.5000],
            [50.0000, 51.0000, 52.0000]])
    """
    median = compute_median(outputs)
    margin = (target_range[1] - target_range[0]).clamp(min=1)
    lower_bound = median.minimum(target_range[0]) - margin
    upper_bound = median.maximum(target_range[1]) + margin
    clipped = outputs.clamp(lower_bound, upper_bound)
    excess = (outputs - clipped).abs()
    return median.lerp(clipped, margin / (margin + excess))


def compute_winsorized_mean(outputs: Tensor) -> Tensor:
    """Average over the learners. In regression, the lowest and the highest output are winsorized first.

    >>> compute_winsorized_mean(torch.tensor([[1.0, 2.0, 4.0, 900.0]]))
    tensor([3.])
    """
    if Task.from_outputs(outputs).is_regression and outputs.shape[1] > 2:
        sorted_outputs = outputs.sort(dim=1).values
        outputs = outputs.clamp(sorted_outputs[:, 1:2], sorted_outputs[:, -2:-1])
    return outputs.mean(dim=1)


def get_target_range(data: OutOfFoldData) -> Tensor | None:
    """Return (2,) the minimum and the maximum of the target, or None in classification."""
    return torch.stack(data.y.aminmax()) if data.task.is_regression else None


def shrink_outlier_samples(data: OutOfFoldData) -> OutOfFoldData:
    """Shrink the outliers among the targets and outputs of regression data.

    The last step also catches a value that is within the target's range, but whose deviation from its
    sample's median output is far larger than the other samples' deviations.
    """
    if not data.task.is_regression:
        return data
    y = _shrink_column_outliers(data.y)
    y_min, y_max = y.aminmax()
    outputs = impute_missing_outputs(
        clip_outlier_outputs(data.unimputed_outputs, torch.stack([y_min, y_max])), data.imputation_weights
    )

    median = compute_median(outputs).clamp(y_min, y_max)
    deviations = torch.column_stack([y, outputs]) - median
    columns = median + _shrink_column_outliers(deviations)
    return replace(data, y=columns[:, 0].contiguous(), outputs=columns[:, 1:].contiguous())


def _shrink_column_outliers(values: Tensor) -> Tensor:
    return values.new_tensor(shrink_outliers(values.numpy(force=True)))
