"""Time `dynens.knn` against scikit-learn and faiss, from arrays to neighbors, including the index build.

cases:
  gaussian  standard normal features (the default)
  hard      one-hot features, and clusters that are far apart

On a CUDA device, `cdist` with `topk` is a third peer. If OPENBLAS_CORETYPE or OPENBLAS_L2_SIZE is set, each
peer also runs without them, and its shorter time counts.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import dynens
from benchmarks.datasets import (
    describe_size,
    make_clustered_points,
    make_gaussian_points,
    make_one_hot_points,
)
from benchmarks.peers.neighbors import search_cdist, search_faiss, search_sklearn
from benchmarks.records import Measurement
from benchmarks.timing import Timing, time_call

SearchFunction = Callable[[np.ndarray, np.ndarray, int], np.ndarray]

BLAS_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# Speedups are summarized separately from this number of features.
MIN_HIGH_DIMENSION = 16


class Distribution(NamedTuple):
    family: str
    name: str
    # Takes the number of samples and the seed.
    generate: Callable[[int, int], np.ndarray]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n-reference", type=int, nargs="+", default=[10_000, 50_000, 200_000])
    parser.add_argument("--n-features", type=int, nargs="+", default=[2, 3, 16, 32, 64, 128])
    parser.add_argument("--n-queries", type=int, default=2000)
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.set_defaults(cases=["gaussian"])


def search_dynens(queries: Any, reference: Any, k: int) -> Any:
    return dynens.knn(queries, reference, k)[1]


def search_on_device(
    search: Callable[..., Any], device: str, queries: np.ndarray, reference: np.ndarray, k: int
) -> np.ndarray:
    """Call a search on tensors, including the transfers to and from `device`."""
    import torch

    return (
        search(torch.from_numpy(queries).to(device), torch.from_numpy(reference).to(device), k).cpu().numpy()
    )


def time_searches(
    search: SearchFunction, distributions: list[Distribution], args: argparse.Namespace, seed: int
) -> list[Timing]:
    """Time `search` for each reference size and distribution."""
    timings = []
    for n_reference, distribution in product(args.n_reference, distributions):
        points = distribution.generate(args.n_queries + n_reference, seed)
        queries, reference = np.split(points, [args.n_queries])
        # Warm up, which also imports the library.
        search(queries[:64], reference[:1000], args.k)
        run_search = partial(search, queries, reference, args.k)
        timings.append(time_call(run_search, min_repeats=2, min_seconds=0.3, max_repeats=7))
    return timings


def measure_searches(
    distributions: list[Distribution], args: argparse.Namespace, seed: int
) -> Iterator[Measurement]:
    def time_in_subprocess(search: SearchFunction) -> list[Timing]:
        """Isolate `search` from other libraries' idle threads, and let OpenBLAS read its variables again."""
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
            return executor.submit(time_searches, search, distributions, args, seed).result()

    peers = {"scikit-learn": search_sklearn, "faiss": search_faiss}
    if args.device != "cpu":
        peers["cdist + topk"] = partial(search_on_device, search_cdist, args.device)
    systems = {"dynens": partial(search_on_device, search_dynens, args.device), **peers}
    runs = {system: [time_in_subprocess(search)] for system, search in systems.items()}

    default_environment = {key: value for key, value in os.environ.items() if key not in BLAS_VARIABLES}
    if len(default_environment) < len(os.environ):
        with mock.patch.dict(os.environ, default_environment, clear=True):
            for system, search in peers.items():
                runs[system].append(time_in_subprocess(search))

    for index, (n_reference, distribution) in enumerate(product(args.n_reference, distributions)):
        dataset = f"{describe_size(n_reference)}, {distribution.name}"
        expected_indices = runs["scikit-learn"][0][index].result
        for system, system_runs in runs.items():
            metrics = {"seconds": min(run[index].minimum for run in system_runs)}
            if system == "dynens":
                metrics["agreement_with_sklearn"] = np.mean(system_runs[0][index].result == expected_indices)
            yield Measurement(dataset, system, metrics, distribution.family)


def measure_gaussian(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    distributions = []
    for n_features in args.n_features:
        family = "high-dimensional" if n_features >= MIN_HIGH_DIMENSION else "low-dimensional"
        generate = partial(make_gaussian_points, n_features=n_features)
        distributions.append(Distribution(family, f"{n_features} features", generate))
    return measure_searches(distributions, args, seed)


def measure_hard(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    distributions = []
    for n_categorical, standardize, n_numeric in product((1, 4), (False, True), (0, 3)):
        scaling = "standardized" if standardize else "binary"
        name = f"{n_categorical} categorical ({scaling}), {n_numeric} numeric"
        generate = partial(
            make_one_hot_points, n_categorical=n_categorical, standardize=standardize, n_numeric=n_numeric
        )
        distributions.append(Distribution("one-hot", name, generate))
    for n_clusters, n_features in product((3, 20), (8, 32, 128)):
        generate = partial(make_clustered_points, n_clusters=n_clusters, n_features=n_features)
        distributions.append(Distribution(f"{n_clusters} clusters", f"{n_features} features", generate))
    return measure_searches(distributions, args, seed)


CASES = {"gaussian": measure_gaussian, "hard": measure_hard}
