"""Exact nearest-neighbor searches, which return (n_queries, k) indices.

Each function imports its library itself, so that it can be timed in a process without the others.
"""

from typing import Any

import numpy as np

MAX_DISTANCE_MATRIX_ELEMENTS = 2**29


def search_sklearn(queries: np.ndarray, reference: np.ndarray, k: int) -> np.ndarray:
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=k, n_jobs=-1).fit(reference).kneighbors(queries)[1]


def search_faiss(queries: np.ndarray, reference: np.ndarray, k: int) -> np.ndarray:
    import faiss

    return faiss.knn(queries, reference, k)[1]


def search_cdist(queries: Any, reference: Any, k: int) -> Any:
    """Search tensors with `cdist` and `topk`, on their device."""
    import torch

    chunks = queries.split(MAX_DISTANCE_MATRIX_ELEMENTS // len(reference))
    return torch.cat([torch.cdist(chunk, reference).topk(k, largest=False).indices for chunk in chunks])


def search_flashlib(queries: Any, reference: Any, k: int) -> Any:
    """Search CUDA tensors with FlashLib."""
    from flashlib import flash_knn

    return flash_knn(queries, reference, k)[1]
