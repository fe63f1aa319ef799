"""The prediction task and its training loss."""

from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor

CLASSIFICATION = "classification"
REGRESSION = "regression"
ABSOLUTE_ERROR_SMOOTHING = 1e-7  # makes the absolute error differentiable at 0


@dataclass(frozen=True)
class Task:
    """What a method predicts, and the loss that it minimizes.

    Logits have the classes on their first axis, which has length 1 in regression.

    Attributes:
        n_classes: the number of classes, or 0 in regression.
        uses_absolute_error: in regression, whether the loss is the absolute error instead of its square.
        uses_threshold: whether a decision threshold, instead of the argmax, chooses between two classes.
    """

    n_classes: int
    uses_absolute_error: bool = False
    uses_threshold: bool = False

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Self:
        """Infer the task, with its default loss, from (n, M, C) probabilities or (n, M) values."""
        return cls(outputs.shape[2] if outputs.ndim == 3 else 0)

    @property
    def is_regression(self) -> bool:
        return self.n_classes == 0

    @property
    def name(self) -> str:
        return REGRESSION if self.is_regression else CLASSIFICATION

    def compute_residual_loss(self, residuals: Tensor) -> Tensor:
        """Compute the regression loss of each residual."""
        if self.uses_absolute_error:
            return (residuals.square() + ABSOLUTE_ERROR_SMOOTHING).sqrt()
        return residuals.square()

    def compute_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Compute each sample's regression loss or cross-entropy: (C, ...) and (...) -> (...).

        >>> import torch
        >>> Task(n_classes=0).compute_loss(torch.tensor([[1.0, 5.0]]), torch.tensor([2.0, 2.0]))
        tensor([1., 9.])
        """
        if self.is_regression:
            return self.compute_residual_loss(logits[0] - y)
        return F.cross_entropy(logits[None], y[None], reduction="none")[0]

    def decode_logits(self, logits: Tensor) -> Tensor:
        """Convert (C, ...) logits to (..., C) probabilities, or to (...) values in regression."""
        if self.is_regression:
            return logits[0]
        return logits.movedim(0, -1).softmax(dim=-1)
