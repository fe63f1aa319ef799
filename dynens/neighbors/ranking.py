"""Exact ranking of candidate neighbors, and detection of duplicate points."""

import torch
from torch import Tensor

from dynens.utils.chunking import split_into_chunks

SearchResult = tuple[Tensor, Tensor]  # distances and indices, both (n, k)


def rank_candidates(queries: Tensor, reference: Tensor, candidates: Tensor, k: int) -> SearchResult:
    """Return each query's k nearest candidates, sorted by float64 distance and then by index.

    Args:
        candidates: (n, n_candidates) indices into `reference`, padded with `len(reference)`.
    """
    query_indices, column_indices = (candidates < len(reference)).nonzero().unbind(1)
    elements_per_pair = 8 * reference.shape[1]
    query_chunks = split_into_chunks(query_indices, elements_per_pair)
    reference_chunks = split_into_chunks(candidates[query_indices, column_indices], elements_per_pair)
    pair_distances = [
        reference.index_select(0, reference_chunk)
        .double()
        .sub_(queries.index_select(0, query_chunk))
        .norm(dim=1)
        for query_chunk, reference_chunk in zip(query_chunks, reference_chunks)
    ]
    candidate_distances = queries.new_full(candidates.shape, torch.inf)
    candidate_distances.index_put_((query_indices, column_indices), torch.cat(pair_distances))

    # One extra neighbor reveals a tie at the k-th.
    distances, order = candidate_distances.topk(min(k + 1, candidates.shape[1]), largest=False)
    indices = candidates.gather(1, order)
    tied_queries = (distances[:, 1:] == distances[:, :-1]).any(1).nonzero()[:, 0]
    if len(tied_queries):
        # `topk` is not stable, so sort these by index and then stably by distance.
        sorted_candidates, index_order = candidates[tied_queries].sort()
        distance_order = candidate_distances[tied_queries].gather(1, index_order).argsort(stable=True)
        indices[tied_queries] = sorted_candidates.gather(1, distance_order[:, : indices.shape[1]])
    return distances[:, :k], indices[:, :k]


def rank_all_points(queries: Tensor, reference: Tensor, k: int) -> SearchResult:
    """Return the k nearest neighbors by brute force, without synchronizing with the host."""
    distances, indices = (reference.double() - queries.double()[:, None]).norm(dim=2).sort(stable=True)
    return distances[:, :k].contiguous(), indices[:, :k].contiguous()


def find_first_k_duplicates(points: Tensor, k: int) -> Tensor:
    """Return the ascending indices of each point's first k occurrences. No later one is among k nearest."""
    order, group_ids = _group_duplicates(points)
    is_among_first_k = group_ids[k:] != group_ids[:-k]
    return torch.cat([order[:k], order[k:][is_among_first_k]]).sort().values


def find_unique_rows(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the unique rows and the (n,) inverse mapping, as `np.unique` does.

    Duplicates are found by hashing, so a hash collision can leave some in the result.
    """
    order, group_ids = _group_duplicates(points)
    starts_group = group_ids.diff(prepend=group_ids[:1] - 1).bool()
    return order[starts_group], torch.empty_like(group_ids).scatter_(0, order, group_ids)


def _group_duplicates(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return a permutation (n,) that makes equal points adjacent, and their group IDs (n,) in that order."""
    n_features = points.shape[1]
    # The projection onto a fixed direction serves as a hash.
    direction = torch.arange(1, n_features + 1, device=points.device, dtype=points.dtype).sin()
    projections = [(chunk * direction).sum(1) for chunk in split_into_chunks(points, n_features)]
    order = torch.cat(projections).argsort(stable=True)
    adjacent_chunks = zip(split_into_chunks(order[1:], n_features), split_into_chunks(order[:-1], n_features))
    starts_group = [(points[current] != points[previous]).any(1) for current, previous in adjacent_chunks]
    return order, torch.cat([order.new_zeros(1), *starts_group]).cumsum(0)
