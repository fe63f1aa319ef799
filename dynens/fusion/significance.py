"""A significance test for the difference between two models' losses on the same samples."""

import numpy as np
from torch import Tensor


def compute_upper_confidence_bound(loss_differences: Tensor, groups: np.ndarray, z_score: float) -> float:
    """Compute the sum of `loss_differences`, plus `z_score` cluster-robust standard errors.

    A negative result means that the loss decreased significantly. The standard error is that under the null
    hypothesis of no difference, so the group sums are not centered.

    Args:
        loss_differences: each sample's loss under the candidate, minus its loss under the baseline.
        groups: each sample's group, in the same shape. A group counts as one independent observation.

    >>> import torch
    >>> compute_upper_confidence_bound(torch.tensor([-1.0, -2.0, -4.0]), np.array([7, 7, 9]), 1)
    -2.0
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    group_sums = np.bincount(group_indices.ravel(), weights=loss_differences.cpu().numpy().ravel())
    standard_error = np.linalg.norm(group_sums)
    return float(group_sums.sum() + z_score * standard_error)
