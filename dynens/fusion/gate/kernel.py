"""Nadaraya-Watson estimation with the kernel exp(-distance), between embeddings.

`KernelNeighbors` predicts from stored reference samples. It quantizes the embeddings to integers, so that a
sample's distances are exact and do not depend on its batch or on the device. `KernelAttention` is the
differentiable counterpart for training.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import CachingModule
from dynens.utils.chunking import get_chunk_size

# Squared distances between integer vectors with at most this norm stay below 2**24, as does every partial
# sum. A float32 matrix product therefore has no rounding error, whatever its order of summation.
MAX_QUANTIZED_NORM = 2040
# TF32 keeps 11 bits of each factor. It is exact too if each squared norm is split into high and low bits.
TF32_INTEGER_LIMIT = 2**11
# The quantization range is a multiple of a quantile of the norms, so that an outlier cannot coarsen it.
NORM_QUANTILE = 0.9
NORM_RANGE_MULTIPLIER = 4
MIN_QUANTIZATION_STEP = 1e-6

# The squared distance that gives an excluded pair a kernel value of 0.
EXCLUDED_SQUARED_DISTANCE = 1e12
# Smaller kernel values would be denormal once squared, which is slow.
MIN_LOG2_KERNEL = -50
# Keeps the gradient of the distance finite at 0.
SQUARED_DISTANCE_EPSILON = 1e-3

# The maximum number of references in a bag of `F.embedding_bag`. A GPU sums a bag with one thread.
MAX_BAG_SIZE = 512
# Each chunk of queries reads all references, so chunks are larger than usual.
MIN_CPU_CHUNK_LENGTH = 64
GPU_CHUNK_MULTIPLIER = 4


class ExclusionKeys(NamedTuple):
    """Non-negative integer keys, (n_ref,) and (n,). A query ignores the references that share its key."""

    reference_keys: Tensor
    query_keys: Tensor


class ReferenceTables(NamedTuple):
    """The tensors that every query of `KernelNeighbors` reads, with the floats in float32.

    Attributes:
        references: (n_ref, w + 2) augmented embeddings, or (n_ref, w + 4) with split squared norms.
        sample_weight, weighted_values: (n_ref,).
        identity_indices: 0, 1, 2 and so on, enough for every reference or bag.
        bag_offsets: the index of each bag's first reference. A bag lies within one class.
        class_bag_offsets: (C,) the index of each class's first bag.
    """

    references: Tensor
    sample_weight: Tensor
    weighted_values: Tensor
    identity_indices: Tensor
    bag_offsets: Tensor
    class_bag_offsets: Tensor

    def sum_by_class(self, kernel: Tensor, values: Tensor) -> Tensor:
        """Compute the (n, C) sums of (n_ref,) `values` in each class, weighted by the (n_ref, n) `kernel`."""
        # Unlike a matrix product, this has one order of summation for any batch, and a cost independent of C.
        reference_indices = self.identity_indices[: len(values)]
        bag_sums = F.embedding_bag(
            reference_indices, kernel, self.bag_offsets, mode="sum", per_sample_weights=values
        )
        bag_indices = self.identity_indices[: len(bag_sums)]
        return F.embedding_bag(bag_indices, bag_sums, self.class_bag_offsets, mode="sum").T


class KernelNeighbors(CachingModule):
    """Stored reference samples, which predict for a query by a kernel-weighted mean over all of them.

    Attributes:
        references: (n_ref, w + 2) quantized and augmented embeddings, sorted by class. Their dtype is
            integer, so that casting the module to float64 leaves the search in float32.
        quantization_step: the length of one integer unit in the embedding space.
        class_offsets: (C,) the index of each class's first reference. In regression, a single 0.
        values: (n_ref,) the residuals to average in regression, or ones in classification.
    """

    references: Tensor
    quantization_step: Tensor
    class_offsets: Tensor
    values: Tensor
    sample_weight: Tensor

    def forward(self, embeddings: Tensor, exclusion: ExclusionKeys | None = None) -> tuple[Tensor, Tensor]:
        """Compute (n, 2, C) kernel-weighted means, and the (n,) distances to the nearest reference.

        The two means use two bandwidths: exp(-distance) and exp(-2 * distance). They are class probabilities
        or, in regression (C = 1), mean residuals.
        """
        tables = self._get_tables()
        is_regression = len(self.class_offsets) == 1

        def compute_mean(kernel: Tensor) -> Tensor:
            sums = tables.sum_by_class(kernel, tables.weighted_values)
            if is_regression:
                return sums / tables.sum_by_class(kernel, tables.sample_weight)
            return sums / sums.sum(dim=1, keepdim=True)

        mean_chunks = []
        distance_chunks = []
        for squared_distances in self._iter_squared_distances(embeddings, exclusion):
            kernel, min_distances = _compute_kernel_in_place(
                squared_distances, self.quantization_step.float()
            )
            wide_mean = compute_mean(kernel)
            narrow_mean = compute_mean(kernel.square_())
            mean_chunks.append(torch.stack([wide_mean, narrow_mean], dim=1))
            distance_chunks.append(min_distances)
        means = torch.cat(mean_chunks).to(embeddings.dtype)
        return means, torch.cat(distance_chunks).to(embeddings.dtype) * self.quantization_step

    def compute_nearest_distances(self, embeddings: Tensor, exclusion: ExclusionKeys | None = None) -> Tensor:
        """Compute only the (n,) distances to the nearest reference."""
        chunks = self._iter_squared_distances(embeddings, exclusion)
        min_squared_distances = torch.cat([chunk.amin(dim=0) for chunk in chunks])
        return min_squared_distances.to(embeddings.dtype).sqrt() * self.quantization_step

    def _get_tables(self) -> ReferenceTables:
        return self.get_cached("references", self._build_tables)

    def _build_tables(self) -> ReferenceTables:
        references = self.references.float()
        sample_weight = self.sample_weight.float()
        device = sample_weight.device
        reference_indices = torch.arange(len(references), device=device)
        bag_offsets = (
            torch.cat([self.class_offsets, reference_indices[MAX_BAG_SIZE::MAX_BAG_SIZE]]).sort().values
        )
        return ReferenceTables(
            references=references if references.is_cpu else split_reference_norms(references),
            sample_weight=sample_weight,
            weighted_values=self.values.float() * sample_weight,
            identity_indices=torch.arange(max(len(references), len(bag_offsets)), device=device),
            bag_offsets=bag_offsets,
            class_bag_offsets=torch.searchsorted(bag_offsets, self.class_offsets),
        )

    def _iter_squared_distances(
        self, embeddings: Tensor, exclusion: ExclusionKeys | None
    ) -> Iterator[Tensor]:
        """Yield (n_ref, chunk_length) squared distances in integer units. Each overwrites the last one."""
        references = self._get_tables().references
        n_references = len(references)
        queries = augment_queries(quantize_embeddings(embeddings, self.quantization_step))
        chunk_length = get_chunk_size(embeddings.device, is_exact=True) // n_references
        if embeddings.is_cpu:
            chunk_length = max(MIN_CPU_CHUNK_LENGTH, chunk_length)
        else:
            chunk_length = max(1, GPU_CHUNK_MULTIPLIER * chunk_length)
            queries = split_query_norms(queries)

        # Reusing one buffer avoids the page faults of new allocations.
        buffer = references.new_empty(n_references * min(chunk_length, len(queries)))
        for start in range(0, len(queries), chunk_length):
            chunk = slice(start, start + chunk_length)
            query_chunk = queries[chunk]
            squared_distances = buffer[: n_references * len(query_chunk)].view(n_references, -1)
            torch.mm(references, query_chunk.T, out=squared_distances)
            if exclusion is not None:
                _mask_excluded_pairs(squared_distances, exclusion.reference_keys, exclusion.query_keys[chunk])
            yield squared_distances


def build_kernel_neighbors(
    reference_data: OutOfFoldData, embeddings: Tensor, head_predictions: Tensor
) -> KernelNeighbors:
    """Store `reference_data`, which must be sorted by class, under its (n_ref, w) `embeddings`.

    Args:
        head_predictions: (n_ref, 1) in regression, where their residuals are stored. Otherwise unused.
    """
    max_norm = NORM_RANGE_MULTIPLIER * embeddings.norm(dim=1).quantile(NORM_QUANTILE)
    quantization_step = (max_norm / MAX_QUANTIZED_NORM).clamp(min=MIN_QUANTIZATION_STEP)
    references = augment_references(quantize_embeddings(embeddings, quantization_step)).int()
    if reference_data.task.is_regression:
        class_offsets = references.new_zeros(1, dtype=torch.long)
        values = reference_data.y - head_predictions[:, 0]
    else:
        classes = torch.arange(reference_data.task.n_classes, device=embeddings.device)
        class_offsets = torch.searchsorted(reference_data.y, classes)
        values = embeddings.new_ones(len(embeddings))
    return KernelNeighbors(references, quantization_step, class_offsets, values, reference_data.sample_weight)


def quantize_embeddings(embeddings: Tensor, step: Tensor) -> Tensor:
    """Round `embeddings / step` to integers in float32, after clipping its norm to MAX_QUANTIZED_NORM.

    >>> quantize_embeddings(torch.tensor([[0.26, -1.0], [3000.0, 4000.0]]), torch.tensor(0.1))
    tensor([[   3.,  -10.],
            [1224., 1632.]])
    """
    divisors = (embeddings.norm(dim=-1, keepdim=True) / MAX_QUANTIZED_NORM).maximum(step)
    return (embeddings / divisors).round().float()


def augment_queries(embeddings: Tensor) -> Tensor:
    """Map each q to [-2q, |q|^2, 1], whose dot product with an augmented reference r is |q - r|^2."""
    squared_norms = embeddings.square().sum(dim=-1, keepdim=True)
    return torch.cat([-2 * embeddings, squared_norms, torch.ones_like(squared_norms)], dim=-1)


def augment_references(embeddings: Tensor) -> Tensor:
    """Map each r to [r, 1, |r|^2]: (..., w) -> (..., w + 2)."""
    squared_norms = embeddings.square().sum(dim=-1, keepdim=True)
    return torch.cat([embeddings, torch.ones_like(squared_norms), squared_norms], dim=-1)


def split_query_norms(queries: Tensor) -> Tensor:
    """Split the squared norms of augmented queries into high and low bits: (n, w + 2) -> (n, w + 4)."""
    coordinates, squared_norms, ones = queries.tensor_split([-2, -1], dim=1)
    low_bits = squared_norms % TF32_INTEGER_LIMIT
    return torch.cat([coordinates, squared_norms - low_bits, low_bits, ones, ones], dim=1)


def split_reference_norms(references: Tensor) -> Tensor:
    """Split the squared norms of augmented references, to match `split_query_norms`."""
    coordinates, ones, squared_norms = references.tensor_split([-2, -1], dim=1)
    low_bits = squared_norms % TF32_INTEGER_LIMIT
    return torch.cat([coordinates, ones, ones, squared_norms - low_bits, low_bits], dim=1)


def _mask_excluded_pairs(squared_distances: Tensor, reference_keys: Tensor, query_keys: Tensor) -> None:
    """Overwrite the (n_ref, n) `squared_distances` of the pairs whose keys are equal."""
    # Few references share a key with any of these queries, so only those are compared pairwise.
    n_keys = int(reference_keys.max().maximum(query_keys.max())) + 1
    is_query_key = reference_keys.new_zeros(n_keys).index_fill_(0, query_keys, 1)
    indices = is_query_key[reference_keys].nonzero()[:, 0]
    is_excluded = reference_keys[indices, None] == query_keys
    squared_distances[indices] = squared_distances[indices].masked_fill_(
        is_excluded, EXCLUDED_SQUARED_DISTANCE
    )


def _compute_kernel_in_place(squared_distances: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite (n_ref, n) `squared_distances` with exp(step * (min_distance - distance)).

    Returns:
        The kernel, which is 1 for each query's nearest reference, and the (n,) minimum distances.
    """
    # On a CPU, rsqrt and exp2 are several times as fast as sqrt and exp.
    inverse_distances = squared_distances.rsqrt_()
    max_inverse = inverse_distances.amax(dim=0)
    scale = torch.full_like(max_inverse, math.log2(math.e)) * step
    log2_kernel = torch.addcdiv(scale / max_inverse, -scale, inverse_distances, out=inverse_distances)
    return log2_kernel.clamp_(min=MIN_LOG2_KERNEL).exp2_(), max_inverse.reciprocal()


class KernelAttention(torch.autograd.Function):
    """softmax(-distances) @ values, with a manual backward pass that shortens a training step by 40%.

    Args:
        queries: (n_networks, n, w).
        references: (n_networks, n_ref, w).
        values: (n_networks, n_ref, C).
        exclusion_mask: (n_networks, n, n_ref) bool, true for the pairs to ignore.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, references: Tensor, values: Tensor, exclusion_mask: Tensor
    ) -> Tensor:
        squared_distances = augment_queries(queries) @ augment_references(references).mT
        squared_distances.clamp_(min=0).add_(SQUARED_DISTANCE_EPSILON)
        squared_distances.masked_fill_(exclusion_mask, EXCLUDED_SQUARED_DISTANCE)
        inverse_distances = squared_distances.rsqrt()
        distances = squared_distances.mul_(inverse_distances)
        attention = distances.neg_().softmax(dim=2)
        output = attention @ values
        ctx.save_for_backward(queries, references, values, inverse_distances, attention, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        queries, references, values, inverse_distances, attention, output = ctx.saved_tensors
        # The gradient with respect to each pair's softmax logit (-distance), divided by the distance.
        grad_pairs = (grad_output @ values.mT).sub_((grad_output * output).sum(dim=2, keepdim=True))
        grad_pairs.mul_(attention).mul_(inverse_distances)
        grad_queries = grad_pairs @ references - grad_pairs.sum(dim=2)[:, :, None] * queries
        grad_references = grad_pairs.mT @ queries - grad_pairs.sum(dim=1)[:, :, None] * references
        grad_values = attention.mT @ grad_output if ctx.needs_input_grad[2] else None
        return grad_queries, grad_references, grad_values, None
