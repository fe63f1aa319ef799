"""Candidate filters: each cheaply selects reference points that provably include a query's k nearest.

A filter's `iter_candidates` yields batches of query indices (n,) and their candidates (n, n_candidates),
which are reference indices padded with `n_ref`. It omits the queries that it cannot resolve.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dynens.utils.chunking import get_chunk_size, split_into_chunks
from dynens.utils.devices import disable_tf32

MAX_SINGLE_THREAD_QUERIES = 500  # for the KD-tree
TIE_TOLERANCE = 1e-12  # relative difference below which the KD-tree's distances count as tied
CENTER_SAMPLE_SIZE = 255  # reference points from which the median is estimated
N_NORM_COLUMNS = 4  # two terms for the reference point's squared norm, and two for the query's
BRANCHING_FACTOR = 8  # scores per minimum, at each level of the min-pooling pyramid
MIN_TOP_LEVEL_SIZE = 2**12  # a level with fewer scores is faster to scan than to pool further
TENSOR_CORE_ALIGNMENT = 8  # elements; a matrix product with unaligned rows is several times slower
CPU_TILE_BYTES = 30 * 2**20  # of scores; about the size of the CPU cache
CPU_TILE_ALIGNMENT = 128
BFLOAT16_COMPUTE_CAPABILITY = (8, 0)


class KDTreeFilter:
    """A filter for very few features, which queries SciPy's KD-tree for more than k neighbors."""

    def __init__(self, reference: Tensor) -> None:
        from scipy.spatial import KDTree  # slow to import

        self.tree = KDTree(reference.numpy(), leafsize=16, balanced_tree=False, compact_nodes=False)

    def iter_candidates(self, queries: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the queries whose last candidate does not tie with the k-th, and their candidates."""
        pending = np.arange(len(queries))
        for n_candidates in (k + 1, 4 * k + 16):
            n_workers = torch.get_num_threads() if len(pending) > MAX_SINGLE_THREAD_QUERIES else 1
            distances, candidates = self.tree.query(queries.numpy()[pending], n_candidates, workers=n_workers)
            is_resolved = distances[:, -1] > distances[:, k - 1] * (1 + TIE_TOLERANCE)
            if is_resolved.any():
                yield torch.from_numpy(pending[is_resolved]), torch.from_numpy(candidates[is_resolved])
            if is_resolved.all():
                return
            pending = pending[~is_resolved]


class MatmulFilter:
    """A filter that computes scores, which are approximate squared distances, with one matrix product.

    It augments the vectors so that their dot product in `dtype` is |r|² - 2 r·q + |q|²:

        reference point:  [r,    tie-breaker,  padding (0),  |r|² as two terms,  1, 1]
        query:            [-2q,  is integer,   padding (1),  1, 1,               |q|² as two terms]

    The tie-breaker column exists only for integer features, such as one-hot codes, where thousands of points
    may tie. Their squared distances are integers, so adding a fraction that increases with the index breaks
    the ties and preserves the order otherwise.
    """

    def __init__(self, reference: Tensor, dtype: torch.dtype) -> None:
        n_ref, n_features = reference.shape
        self.dtype = dtype
        # Rounding errors grow with the distance from the center, and the median is robust to outliers.
        self.center = reference[:: n_ref // CENTER_SAMPLE_SIZE + 1].median(0).values.double()
        self.is_integer = _is_integer_valued(reference)
        n_columns = n_features + int(self.is_integer) + N_NORM_COLUMNS
        self.n_padding_columns = 0 if reference.is_cpu else -n_columns % TENSOR_CORE_ALIGNMENT

        augmented = reference.new_empty(n_ref, n_columns + self.n_padding_columns, dtype=dtype)
        augmented[:, n_columns - N_NORM_COLUMNS : -N_NORM_COLUMNS] = 0
        norms, rounding_errors = reference.new_empty(2, n_ref, dtype=torch.float64)
        chunk_length = max(1, get_chunk_size(reference.device, is_exact=True) // (8 * augmented.shape[1]))
        for start in range(0, n_ref, chunk_length):
            chunk = slice(start, start + chunk_length)
            augmented[chunk, :n_features], norms[chunk], rounding_errors[chunk] = self._quantize_points(
                reference[chunk]
            )
        if self.is_integer:
            # Low indices win ties, so a logarithmic scale gives them most of the precision.
            indices = torch.arange(n_ref, device=reference.device, dtype=torch.float64)
            augmented[:, n_features] = indices.log1p() / math.log1p(n_ref)
        augmented[:, -N_NORM_COLUMNS:-2] = self._split_squared_norms(norms)
        augmented[:, -2:] = 1
        self.augmented_reference = augmented

        self.max_rounding_error = rounding_errors.max()
        self.max_relative_rounding_error = (rounding_errors / norms.clamp(min=1e-300)).max()
        # Scores cannot overflow `dtype` if all norms are below this limit.
        self.norm_limit = math.sqrt(torch.finfo(dtype).max) / 8
        self.may_overflow = not norms.max() < self.norm_limit

    def iter_candidates(self, queries: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of resolved query indices and their candidates."""
        quantized, norms, rounding_errors = self._quantize_points(queries)
        if self.may_overflow or not norms.max() < self.norm_limit:
            return
        augmented_queries = self._augment_queries(queries, quantized, norms)
        n_queries = len(queries)
        n_ref = len(self.augmented_reference)

        # The pyramid's top level needs about 3 * k minima per query.
        max_pooling_ratio = min(n_ref / (3 * k + 8), n_ref * n_queries / MIN_TOP_LEVEL_SIZE)
        depth = max(0, int(math.log(max_pooling_ratio, BRANCHING_FACTOR)))
        pooling_ratio = BRANCHING_FACTOR**depth
        padded_n_ref = math.ceil(n_ref / pooling_ratio) * pooling_ratio
        # Above this number of candidates, a more precise filter costs less than ranking them.
        max_candidates = n_ref if self.dtype == torch.float64 else 4 * k + 64 + n_ref // 64
        tile_size = min(n_queries, self._compute_tile_size(padded_n_ref))
        buffer = augmented_queries.new_empty(padded_n_ref * tile_size)

        for start in range(0, n_queries, tile_size):
            tile = slice(start, start + tile_size)
            scores = buffer[: padded_n_ref * len(augmented_queries[tile])].view(padded_n_ref, -1)
            with disable_tf32():
                torch.mm(self.augmented_reference, augmented_queries[tile].T, out=scores[:n_ref])
            scores[n_ref:] = torch.inf
            levels = _build_min_pyramid(scores, depth)
            kth_score_bounds = _compute_kth_score_bounds(levels[-1], k).view(self.dtype)
            thresholds = self._compute_thresholds(kth_score_bounds, norms[tile], rounding_errors[tile])
            resolved, candidates = _collect_candidates(
                levels, thresholds.view(levels[0].dtype), max_candidates, n_ref
            )
            if len(resolved):
                yield resolved + start, candidates

    def _quantize_points(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centered points in `dtype` (n, d), their norms (n,) and their rounding errors (n,)."""
        centered = points.to(torch.float64, copy=True).sub_(self.center)
        quantized = centered.to(self.dtype)
        dequantized = quantized.double()
        return quantized, dequantized.norm(dim=1), (centered - dequantized).norm(dim=1)

    def _split_squared_norms(self, norms: Tensor) -> Tensor:
        """Return the squared norms as (n, 2) terms in `dtype`, whose sum has twice its precision."""
        squared_norms = norms.square()
        high_terms = squared_norms.to(self.dtype)
        low_terms = (squared_norms - high_terms).to(self.dtype)
        return torch.stack([high_terms, low_terms], dim=1)

    def _augment_queries(self, queries: Tensor, quantized: Tensor, norms: Tensor) -> Tensor:
        """Return the queries in the layout that the class docstring shows."""
        columns = [-2 * quantized]
        if self.is_integer:
            columns.append(queries.frac().abs_().sum(1, keepdim=True) == 0)
        columns.append(quantized.new_ones(len(queries), self.n_padding_columns + 2))
        columns.append(self._split_squared_norms(norms))
        return torch.cat(columns, dim=1)

    def _compute_tile_size(self, n_ref: int) -> int:
        """Return the number of queries per matrix product: the scores fit the CPU cache or saturate a GPU."""
        if self.augmented_reference.is_cpu:
            bytes_per_row = CPU_TILE_BYTES // n_ref // CPU_TILE_ALIGNMENT * CPU_TILE_ALIGNMENT
            return max(CPU_TILE_ALIGNMENT, bytes_per_row) // self.dtype.itemsize
        # The factor 15 keeps the number of scores below 2**31.
        n_bytes = 15 * get_chunk_size(self.augmented_reference.device, is_exact=True)
        tile_size = n_bytes // (n_ref * self.dtype.itemsize)
        return max(1, tile_size - tile_size % TENSOR_CORE_ALIGNMENT)

    def _compute_thresholds(self, kth_score_bounds: Tensor, norms: Tensor, rounding_errors: Tensor) -> Tensor:
        """Return an upper bound (n,) on the scores of each query's true k nearest neighbors.

        The square root of a score differs from the true distance for three reasons: the query and the
        reference point were rounded to `dtype`, the dot product has an accumulation error proportional to
        their squared norms, and its result was rounded. The reference point's norm is bounded in terms of the
        query's, so that distant points do not loosen the bound. The constants include a 5% margin, which
        covers the products of these errors.

        Args:
            kth_score_bounds: (n,) a value that at least k of the query's scores do not exceed.
            norms: (n,) the norms of the centered queries.
            rounding_errors: (n,) the distances by which rounding moved the queries.
        """
        n_columns = self.augmented_reference.shape[1]
        storage_info = torch.finfo(self.dtype)
        accumulator_info = torch.finfo(torch.promote_types(self.dtype, torch.float32))
        # A CPU rounds its sums to nearest, but tensor cores truncate them.
        unit_roundoff = accumulator_info.eps / 2 if self.augmented_reference.is_cpu else accumulator_info.eps
        # The accumulation error is at most
        # sum_error (2 norm + distance)² <= sum_error (4.4 norm² + 11 distance²).
        sum_error = 1.05 * ((n_columns + 8) * unit_roundoff + storage_info.eps**2 / 4)
        if self.dtype == torch.float64:
            # The norms and the ranked distances are float64 too, so they have errors of the same size.
            sum_error *= 4
        absolute_error = 4.4 * sum_error * norms.square() + n_columns * accumulator_info.tiny
        bound = kth_score_bounds.double() * (1 + 0.525 * storage_info.eps)
        # The first pass bounds the true distances of those k points. The second bounds the score of any
        # point within that distance.
        for _ in range(2):
            distance = absolute_error.add(bound, alpha=1 + 12 * sum_error).sqrt_()
            reference_norms = norms + distance + rounding_errors
            reference_errors = (self.max_relative_rounding_error * reference_norms).fmin(
                self.max_rounding_error
            )
            bound = distance.add_(rounding_errors + reference_errors, alpha=1.05).square_()
        # Rounding is monotonic, so the rounded bound still holds for the rounded scores.
        return bound.to(self.dtype)


def _is_integer_valued(points: Tensor) -> bool:
    # The first point is checked separately, because it usually decides the result.
    chunks = (points[0], *split_into_chunks(points, 8 * points.shape[1]))
    return not any(chunk.frac().count_nonzero() for chunk in chunks)


def _build_min_pyramid(scores: Tensor, depth: int) -> list[Tensor]:
    """Return the (n_ref, n) scores and `depth` further levels, each min-pooled from the previous one.

    A minimum is taken over `BRANCHING_FACTOR` evenly spaced rows. bfloat16 is viewed as int16, which is
    faster to compare and has the same order for non-negative values.
    """
    levels = [scores.view(torch.int16) if scores.dtype == torch.bfloat16 else scores]
    for _ in range(depth):
        levels.append(levels[-1].view(BRANCHING_FACTOR, -1, scores.shape[1]).amin(0))
    return levels


def _compute_kth_score_bounds(minima: Tensor, k: int) -> Tensor:
    """Return a tight upper bound (n,) on the k-th smallest score: the k-th of about 3 * k group minima."""
    group_size = max(1, len(minima) // (3 * k + 2))
    n_groups = len(minima) // group_size
    group_minima = minima[: n_groups * group_size].view(group_size, -1, minima.shape[1]).amin(0)
    return group_minima.T.kthvalue(k).values.clamp(min=0)


def _collect_candidates(
    levels: list[Tensor], thresholds: Tensor, max_candidates: int, n_ref: int
) -> tuple[Tensor, Tensor]:
    """Traverse the pyramid from the top to find the reference points that score at most `thresholds`.

    Returns:
        The indices of the queries with at most `max_candidates` candidates, and those candidates.
    """
    n_queries = len(thresholds)
    # Each active node has the index of its query, and its index in the flattened current level.
    query_indices, row_indices = (levels[-1] <= thresholds).T.nonzero().unbind(1)
    flat_indices = row_indices * n_queries + query_indices
    for level in reversed(levels[:-1]):
        # If there are many active nodes, drop the queries that already exceed the limit.
        if len(flat_indices) > n_queries * max_candidates // 4:
            is_within_limit = (query_indices.bincount(minlength=n_queries) <= max_candidates)[query_indices]
            query_indices = query_indices[is_within_limit]
            flat_indices = flat_indices[is_within_limit]
        child_scores = level.view(BRANCHING_FACTOR, -1).gather(1, flat_indices.expand(BRANCHING_FACTOR, -1))
        parents, children = (child_scores <= thresholds.index_select(0, query_indices)).T.nonzero().unbind(1)
        query_indices = query_indices.index_select(0, parents)
        child_stride = level.numel() // BRANCHING_FACTOR
        flat_indices = flat_indices.index_select(0, parents).add_(children, alpha=child_stride)

    counts = query_indices.bincount(minlength=n_queries)
    is_candidate = torch.arange(int(counts.max()), device=query_indices.device) < counts[:, None]
    candidates = torch.full_like(is_candidate, n_ref, dtype=torch.long)
    candidates.masked_scatter_(is_candidate, flat_indices // n_queries)
    resolved = ((counts > 0) & (counts <= max_candidates)).nonzero()[:, 0]
    return resolved, candidates[resolved, :max_candidates]


def get_filter_dtypes(device: torch.device, allow_bfloat16: bool) -> list[torch.dtype]:
    """Return the dtypes that are fast on `device` and meet `MatmulFilter`'s error bound, coarsest first."""
    if device.type == "cpu":
        supports_bfloat16 = supports_cpu_bfloat16()
    else:
        supports_bfloat16 = torch.cuda.get_device_capability(device) >= BFLOAT16_COMPUTE_CAPABILITY
    if allow_bfloat16 and supports_bfloat16:
        return [torch.bfloat16, torch.float32, torch.float64]
    return [torch.float32, torch.float64]


@cache
def supports_cpu_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
