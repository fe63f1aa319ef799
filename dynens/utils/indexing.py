"""Scatter and gather whose results and gradients are bitwise reproducible on every device.

On CUDA, `scatter_add`, `index_add`, a weighted `bincount` and the gradients of `gather` and `index_select`
use atomic additions, whose order varies between runs. `index_put` sorts the indices there, but it uses atomic
additions on a CPU with several threads. So each device gets the operation that is deterministic on it.
"""

import torch
from torch import Tensor


def sum_by_index(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Sum the (b, n) `values` of each row by their (b, n) `indices`, and return the (b, size) sums.

    >>> sum_by_index(torch.tensor([[1.0, 2.0, 4.0]]), torch.tensor([[2, 0, 2]]), 3)
    tensor([[2., 0., 5.]])
    """
    sums = values.new_zeros(len(values), size)
    if values.is_cpu:
        return sums.scatter_add_(1, indices, values)
    return sums.index_put_((_get_row_indices(values), indices), values, accumulate=True)


def gather_columns(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (b, n) columns of the (b, size) `values` at the (n,) `indices`, which may repeat."""
    if values.is_cpu:
        return values.gather(1, indices.expand(len(values), -1))
    return values[_get_row_indices(values), indices]


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (n, b) rows of the (size, b) `values` at the (n,) `indices`, which may repeat."""
    return values.index_select(0, indices) if values.is_cpu else gather_columns(values.T, indices).T


def _get_row_indices(values: Tensor) -> Tensor:
    return torch.arange(len(values), device=values.device)[:, None]
