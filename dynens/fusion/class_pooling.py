"""An exact cross-entropy whose cost for a sample does not grow with the number of classes.

A learner that outputs a label gives all other classes the same probability. The classes that no learner
predicts for a sample therefore have stack logits that differ only by the bias, and the softmax can treat them
as one pooled class, whose bias is the log-sum-exp of theirs.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from dynens.utils.indexing import gather_rows

MIN_REDUCTION_FACTOR = 3  # pooling must divide the number of classes by this to outweigh its overhead
RELATIVE_TOLERANCE = 1e-6  # for the rounding error of an imputed probability


class ClassPooling(NamedTuple):
    """For each sample, K distinct classes. The last one represents itself and all that are not listed.

    Attributes:
        class_indices: (n, K) indices into the C classes: the distinct ones in ascending order, then others.
        y: (n,) the index of the true class among the K.
    """

    class_indices: Tensor
    y: Tensor

    @classmethod
    def from_mask(cls, is_distinct: Tensor, y: Tensor) -> Self | None:
        """Pool the classes outside the (n, C) mask, except for `y`. Return None if they are too few."""
        is_distinct = is_distinct.scatter(1, y[:, None], True)
        n_pooled_classes = int(is_distinct.sum(dim=1).max()) + 1
        if MIN_REDUCTION_FACTOR * n_pooled_classes > is_distinct.shape[1]:
            return None
        order = is_distinct.byte().argsort(dim=1, descending=True, stable=True)
        class_indices = order[:, :n_pooled_classes].contiguous()
        return cls(class_indices, (class_indices == y[:, None]).byte().argmax(dim=1))

    def pool_bias(self, bias: Tensor) -> Tensor:
        """Convert the (C,) bias to each sample's (K, n) bias.

        >>> pooling = ClassPooling(torch.tensor([[2, 0]]), torch.tensor([0]))
        >>> pooling.pool_bias(torch.tensor([1.0, 2.0, 4.0]).log()).exp()
        tensor([[4.],
                [3.]])
        """
        listed_indices = self.class_indices.T[:-1]
        listed_bias = gather_rows(bias[:, None], listed_indices.flatten()).view(listed_indices.shape)
        # The subtraction from 1 needs float64 if the listed classes have most of the probability.
        log_total = bias.double().logsumexp(dim=0)
        listed_fraction = (listed_bias.double() - log_total).exp().sum(dim=0, keepdim=True)
        pooled_bias = log_total + (-listed_fraction).log1p()
        return torch.cat([listed_bias, pooled_bias.to(bias.dtype)])


def find_distinct_classes(outputs: Tensor) -> Tensor:
    """Return (n, C) bool, true where any of the (n, M, C) probabilities exceeds its learner's minimum."""
    return (outputs > (1 + RELATIVE_TOLERANCE) * outputs.amin(dim=2, keepdim=True)).any(dim=1)
