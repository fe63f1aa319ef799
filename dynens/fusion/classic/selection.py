"""Selection rules, which map (n, M) competence to an (n, M) bool mask or weights over the learners."""

import torch
from torch import Tensor

TIE_TOLERANCE = 1e-12  # closer values count as equal, so that the order of a summation cannot break a tie
MIN_ERROR = 1e-12  # avoids a division by 0


def ties(competence: Tensor) -> Tensor:
    """Select every learner with the maximum competence.

    >>> ties(torch.tensor([[1.0, 3.0, 3.0]]))
    tensor([[False,  True,  True]])
    """
    return competence >= competence.amax(dim=1, keepdim=True) - TIE_TOLERANCE


def best(competence: Tensor) -> Tensor:
    """Select the first learner with the maximum competence."""
    is_maximum = ties(competence)
    first_indices = is_maximum.byte().argmax(dim=1, keepdim=True)
    return torch.zeros_like(is_maximum).scatter_(1, first_indices, True)


def above(competence: Tensor, threshold: float) -> Tensor:
    """Select the learners whose competence exceeds `threshold`, or all learners if none does."""
    return select_all_if_empty(competence > threshold + TIE_TOLERANCE)


def top(competence: Tensor, count: int) -> Tensor:
    """Select the `count` most competent learners, and at least one. The lower index wins a tie.

    >>> top(torch.tensor([[2.0, 1.0, 3.0, 2.0]]), 2)
    tensor([[ True, False,  True, False]])
    """
    count = max(1, count)
    cutoff = competence.kthvalue(competence.shape[1] - count + 1, dim=1, keepdim=True).values
    is_above_cutoff = competence > cutoff + TIE_TOLERANCE
    is_tied = (competence - cutoff).abs() <= TIE_TOLERANCE
    n_remaining = count - is_above_cutoff.sum(dim=1, keepdim=True)
    return is_above_cutoff | (is_tied & (is_tied.cumsum(dim=1) <= n_remaining))


def soft(competence: Tensor, threshold: float, temperature: float) -> Tensor:
    """Compute unnormalized softmax weights from each competence's ratio to the maximum.

    A learner whose ratio is below `threshold` gets weight 0.
    """
    max_competence = competence.amax(dim=1, keepdim=True).clamp(min=torch.finfo(competence.dtype).tiny)
    ratio = competence / max_competence
    return ((ratio - 1) / temperature).exp() * (ratio >= threshold - TIE_TOLERANCE)


def select_all_if_empty(mask: Tensor) -> Tensor:
    """Return the 2-D bool `mask`, with each all-false row set to true."""
    return mask | ~mask.any(dim=1, keepdim=True)


def convert_errors_to_competence(errors: Tensor) -> Tensor:
    """Convert (n, M) errors to competence in (0, 1]: the smallest error divided by the learner's error.

    >>> convert_errors_to_competence(torch.tensor([[2.0, 8.0]]))
    tensor([[1.0000, 0.2500]])
    """
    errors = errors.clamp(min=MIN_ERROR)
    return errors.amin(dim=1, keepdim=True) / errors
