"""Input validation for the neighbor search."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dynens.utils.checks import check_positive_int

Points = Tensor | ArrayLike

MAX_MAGNITUDE = 1e100  # keeps sums of squares finite in float64


def validate_points(values: Points, name: str) -> Tensor:
    """Validate the argument `name`, and convert it to a contiguous (n, d) float32 or float64 tensor."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} must contain real numbers, got {array.dtype}. Encode the columns first."
            )
        dtype = np.float32 if array.dtype == np.float32 else np.float64
        values = torch.from_numpy(np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))
    if values.ndim != 2 or values.is_complex():
        raise ValueError(
            f"{name} must be real numbers of shape (n_samples, n_features), got {values.dtype} of shape "
            f"{tuple(values.shape)}. Reshape a single sample to (1, -1), or a single feature to (-1, 1)."
        )
    points = values.detach()
    if points.dtype != torch.float32:
        points = points.double()
    points = points.contiguous()
    extrema = torch.stack(points.aminmax()).tolist() if points.numel() else []
    # Both comparisons are written so that NaN fails them.
    if not all(abs(extremum) < MAX_MAGNITUDE for extremum in extrema):
        is_valid = points.double().abs() < MAX_MAGNITUDE
        row_index = int((~is_valid).any(1).nonzero()[0])
        raise ValueError(
            f"Row {row_index} of {name} contains NaN, infinity or a magnitude above {MAX_MAGNITUDE:g}, "
            "so its distances are undefined. Impute the value, or drop the row."
        )
    return points


def check_search_arguments(queries: Tensor, reference: Tensor, k: int, exclude: Tensor | None) -> None:
    n_ref = len(reference)
    if queries.shape[1] != reference.shape[1]:
        raise ValueError(
            f"queries has {queries.shape[1]} features, but reference has {reference.shape[1]}. "
            "Pass the same features in both."
        )
    check_positive_int("k", k)
    max_k = n_ref if exclude is None else max(0, n_ref - 1)
    if k > max_k:
        qualifier = "" if exclude is None else " besides the excluded one"
        raise ValueError(
            f"k={k} neighbors were requested, but there are only {max_k} reference rows{qualifier}. "
            "Lower k, or pass more rows."
        )
    if exclude is not None:
        exclude = torch.as_tensor(exclude, device=reference.device)
        is_integer = exclude.dtype in (torch.int32, torch.int64)
        if not is_integer or exclude.shape != (len(queries),) or ((exclude < 0) | (exclude >= n_ref)).any():
            raise ValueError(
                f"exclude must contain one index from 0 to {n_ref - 1} for each of the {len(queries)} "
                f"queries, got {exclude!r}."
            )
