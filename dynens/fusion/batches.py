"""Sampling of an epoch's mini-batches on the training device."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dynens.splits import Split

STEPS_PER_EPOCH = 16  # an epoch has this many steps, whatever the number of samples
RANDOM_INTEGER_BOUND = 2**62  # so large that the modulo bias is negligible


class RandomBatchSampler:
    """Draws mini-batches, with replacement, for an ensemble that has one member for each split.

    Attributes:
        train_indices: (n_members, max_count) the training indices of each member's split, padded with zeros.
        train_counts: (n_members, 1) the number of those indices before padding.
        batch_indices: (STEPS_PER_EPOCH, n_members, batch_size) the sample indices of the current epoch.
            It is overwritten in place, because a CUDA graph reads it at a fixed address.
    """

    def __init__(self, splits: list[Split], batch_size: int, device: torch.device) -> None:
        indices_by_member = [torch.as_tensor(indices, device=device) for indices, _ in splits]
        self.batch_size = batch_size
        self.train_indices = pad_sequence(indices_by_member, batch_first=True)
        self.train_counts = self.train_indices.new_tensor([[len(indices)] for indices in indices_by_member])
        self.batch_indices = self.train_indices.new_zeros(STEPS_PER_EPOCH, len(splits), batch_size)

    def draw_epoch(self, epoch: int) -> None:
        """Fill `batch_indices` with the mini-batches of a new epoch. Only subclasses use `epoch`."""
        shape = len(self.train_indices), STEPS_PER_EPOCH * self.batch_size
        random_integers = torch.randint(RANDOM_INTEGER_BOUND, shape, device=self.train_indices.device)
        sample_indices = self.train_indices.gather(1, random_integers % self.train_counts)
        self.batch_indices.copy_(split_by_step(sample_indices))


def split_by_step(indices: Tensor) -> Tensor:
    """View (n_members, STEPS_PER_EPOCH * b) indices as (STEPS_PER_EPOCH, n_members, b)."""
    return indices.view(len(indices), STEPS_PER_EPOCH, -1).transpose(0, 1)
