"""Weighted averages and votes over the learners' outputs."""

from torch import Tensor

from dynens.fusion.task import Task
from dynens.utils.indexing import sum_by_index


def normalize_weights(competence: Tensor) -> Tensor:
    """Compute weights proportional to (n, M) competence. They are uniform where none is positive.

    >>> import torch
    >>> normalize_weights(torch.tensor([[3.0, 1.0], [0.0, -2.0]]))
    tensor([[0.7500, 0.2500],
            [0.5000, 0.5000]])
    """
    competence = competence.clamp(min=0)
    competence = competence + (competence.sum(dim=1, keepdim=True) == 0)
    return competence / competence.sum(dim=1, keepdim=True)


def combine_outputs(weights: Tensor, outputs: Tensor, hard: bool = False) -> Tensor:
    """Compute the weighted mean of the outputs or, if `hard`, each class's fraction of the weighted vote.

    >>> import torch
    >>> combine_outputs(torch.tensor([[0.75, 0.25]]), torch.tensor([[[0.6, 0.4], [0.0, 1.0]]]), hard=True)
    tensor([[0.7500, 0.2500]])
    """
    task = Task.from_outputs(outputs)
    if task.is_regression:
        return (weights * outputs).sum(dim=1)
    if hard:
        return sum_by_index(weights, outputs.max(dim=2).indices, task.n_classes)
    return (weights[:, None] @ outputs)[:, 0]


def find_disagreements(labels: Tensor) -> Tensor:
    """Return (n,) bool, true where the learners' (n, M) predicted labels are not all equal."""
    return (labels != labels[:, :1]).any(dim=1)
