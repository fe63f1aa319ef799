"""Exact k-nearest-neighbor search, on any device and in bounded memory.

A search has two steps. A candidate filter cheaply selects reference points that provably include the k
nearest. These candidates are then ranked by float64 distance, with ties broken by index. A query that has
too many candidates is passed to a more precise filter. The result therefore depends neither on the filter
nor on the other queries in the batch.
"""

from dynens.neighbors.index import NeighborIndex, knn

__all__ = ["NeighborIndex", "knn"]
