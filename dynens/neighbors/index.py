"""The neighbor search, which applies increasingly precise filters until all queries are resolved."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from dynens.neighbors.candidate_filters import KDTreeFilter, MatmulFilter, get_filter_dtypes
from dynens.neighbors.checks import Points, check_search_arguments, validate_points
from dynens.neighbors.clusters import ClusterFilter, find_cluster_centers
from dynens.neighbors.ranking import (
    SearchResult,
    find_first_k_duplicates,
    find_unique_rows,
    rank_all_points,
    rank_candidates,
)
from dynens.utils.chunking import get_chunk_size, retry_on_out_of_memory

# Up to this many features, a KD-tree is faster than a matrix product on a CPU.
MAX_KD_TREE_FEATURES = 4
# From this many queries on, detecting duplicate queries and clusters is cheap compared with the search.
MIN_LARGE_BATCH_SIZE = 256
# A cached search finds at least this many neighbors, so that it covers the usual k of every method.
MIN_CACHED_K = 16
# Duplicates are removed only if the remaining fraction of the points is below these limits.
MAX_UNIQUE_QUERY_FRACTION = 0.9
MAX_RETAINED_REFERENCE_FRACTION = 0.995
# For a single query on fewer reference elements, the overhead of bfloat16 exceeds its gain.
MIN_BFLOAT16_ELEMENTS = 2**20
MIN_ELEMENTS_PER_QUERY = 512


@retry_on_out_of_memory
def knn(queries: Points, reference: Points, k: int, *, exclude: Tensor | None = None) -> SearchResult:
    """Find the k reference rows nearest to each query, by Euclidean distance.

    Args:
        queries: (n, d) tensor or array of finite numbers.
        reference: (n_ref, d) tensor or array of finite numbers. The search runs on its device.
        k: the number of neighbors.
        exclude: (n,) long, for each query the index of a reference row to exclude, such as the query itself.

    Returns:
        Distances and indices, both (n, k), sorted by distance and then by index.
        The distances are float32 if both inputs are, otherwise float64.

    >>> knn([[0.0]], [[3.0], [1.0], [-1.0]], k=2)[1]
    tensor([[1, 2]])
    """
    return NeighborIndex(reference).search(queries, k, exclude=exclude)


class NeighborIndex:
    """A search index that reuses its candidate filters across searches.

    Args:
        reference: (n_ref, d) the points to search. They are not copied, so they must not be modified.
        cache_size: the number of recent search results to cache, for callers that share the index.
    """

    def __init__(self, reference: Points, cache_size: int = 0) -> None:
        self.reference = validate_points(reference, "reference")
        self._cache: deque[tuple[Tensor, SearchResult]] = deque(maxlen=cache_size)
        self._matmul_filters: dict[torch.dtype, MatmulFilter] = {}
        # For each k, the result of `_deduplicate_reference`.
        self._deduplicated: dict[int, tuple[Tensor, NeighborIndex] | None] = {}

    @retry_on_out_of_memory
    def search(self, queries: Points, k: int, *, exclude: Tensor | None = None) -> SearchResult:
        """Find the k nearest neighbors of each query. See `knn` for the arguments and the result."""
        queries = validate_points(queries, "queries").to(self.reference.device)
        check_search_arguments(queries, self.reference, k, exclude)
        if exclude is None:
            distances, indices = self._search_cached(queries, int(k))
        else:
            # Find one extra neighbor, and skip the column of the excluded one.
            distances, indices = self._search_cached(queries, int(k) + 1)
            is_excluded = indices == torch.as_tensor(exclude, device=indices.device)[:, None]
            columns = torch.arange(k, device=indices.device) + is_excluded[:, :k].cumsum(1)
            distances = distances.gather(1, columns)
            indices = indices.gather(1, columns)
        return distances.to(torch.result_type(queries, self.reference)), indices

    def _search_cached(self, queries: Tensor, k: int) -> SearchResult:
        if not self._cache.maxlen:
            return self._search_uncached(queries, k)
        for cached_queries, (distances, indices) in self._cache:
            if k <= indices.shape[1] and torch.equal(cached_queries, queries):
                return distances[:, :k].clone(), indices[:, :k].clone()
        distances, indices = self._search_uncached(queries, min(max(k, MIN_CACHED_K), len(self.reference)))
        self._cache.appendleft((queries.clone(), (distances, indices)))
        return distances[:, :k].clone(), indices[:, :k].clone()

    def _search_uncached(self, queries: Tensor, k: int) -> SearchResult:
        n_elements = len(queries) * len(self.reference) * (queries.shape[1] + 1)
        if not queries.is_cpu and n_elements <= get_chunk_size(queries.device):
            # On a small problem, brute force takes less time than a filter's kernel launches.
            return rank_all_points(queries, self.reference, k)
        if len(queries) >= MIN_LARGE_BATCH_SIZE:
            # Duplicate queries are common with categorical features and with the outputs of trees.
            unique_indices, inverse = find_unique_rows(queries)
            if len(unique_indices) < MAX_UNIQUE_QUERY_FRACTION * len(queries):
                distances, indices = self._search_in_chunks(queries[unique_indices], k)
                return distances[inverse], indices[inverse]
        return self._search_in_chunks(queries, k)

    def _search_in_chunks(self, queries: Tensor, k: int) -> SearchResult:
        distances = queries.new_empty(len(queries), k, dtype=torch.float64)
        indices = queries.new_empty(len(queries), k, dtype=torch.long)
        elements_per_query = max(MIN_ELEMENTS_PER_QUERY, k + queries.shape[1])
        chunk_length = max(1, 4 * get_chunk_size(queries.device, is_exact=True) // elements_per_query)
        for start in range(0, len(queries), chunk_length):
            chunk = slice(start, start + chunk_length)
            self._search_chunk(queries[chunk].double(), distances[chunk], indices[chunk])
        return distances, indices

    @torch.inference_mode()
    def _search_chunk(self, queries: Tensor, distances: Tensor, indices: Tensor) -> None:
        """Fill the (n, k) `distances` and `indices` in place. Unresolved queries go to the next filter."""
        k = indices.shape[1]
        pending = torch.arange(len(queries), device=queries.device)
        filters = self._iter_filters(len(queries))
        while (deduplicated := self._deduplicated.get(k)) is None:
            is_unresolved = torch.ones_like(pending, dtype=torch.bool)
            for resolved, candidates in next(filters).iter_candidates(queries[pending], k):
                is_unresolved[resolved] = False
                query_indices = pending[resolved]
                distances[query_indices], indices[query_indices] = rank_candidates(
                    queries[query_indices], self.reference, candidates, k
                )
            pending = pending[is_unresolved]
            if len(pending) == 0:
                return
            # The cause may be many duplicate reference points, which no filter can separate.
            if k not in self._deduplicated:
                self._deduplicated[k] = self._deduplicate_reference(k)
        retained_indices, subset_index = deduplicated
        distances[pending], subset_neighbors = subset_index._search_in_chunks(queries[pending], k)
        indices[pending] = retained_indices[subset_neighbors]

    def _deduplicate_reference(self, k: int) -> tuple[Tensor, NeighborIndex] | None:
        """Index the first k duplicates of each point. Return (indices, index), or None if few are dropped."""
        retained_indices = find_first_k_duplicates(self.reference, k)
        if len(retained_indices) >= MAX_RETAINED_REFERENCE_FRACTION * len(self.reference):
            return None
        return retained_indices, NeighborIndex(self.reference[retained_indices])

    def _iter_filters(self, n_queries: int) -> Iterator[KDTreeFilter | ClusterFilter | MatmulFilter]:
        """Yield the filters, fastest first, building each on first use. The last one resolves every query."""
        if self.reference.is_cpu and 0 < self.reference.shape[1] <= MAX_KD_TREE_FEATURES:
            yield self._kd_tree_filter
        if self.reference.is_cpu and n_queries >= MIN_LARGE_BATCH_SIZE and self._cluster_filter is not None:
            yield self._cluster_filter
        allow_bfloat16 = n_queries > 1 or self.reference.numel() >= MIN_BFLOAT16_ELEMENTS
        for dtype in get_filter_dtypes(self.reference.device, allow_bfloat16):
            if dtype not in self._matmul_filters:
                self._matmul_filters[dtype] = MatmulFilter(self.reference, dtype)
            yield self._matmul_filters[dtype]

    @cached_property
    def _kd_tree_filter(self) -> KDTreeFilter:
        return KDTreeFilter(self.reference)

    @cached_property
    def _cluster_filter(self) -> ClusterFilter | None:
        """None unless the reference points form well-separated clusters."""
        centers = find_cluster_centers(self.reference)
        if len(centers) == 0:
            return None
        coarsest_dtype = get_filter_dtypes(self.reference.device, allow_bfloat16=True)[0]
        return ClusterFilter(self.reference, centers, coarsest_dtype)
