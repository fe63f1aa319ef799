"""Time each classic method against the same method of DESlib or deskit, on a fitted pool of bagged trees.

Every time is from features to labels, so it includes the learners' predictions. A batch that would take more
than 1.5 seconds is extrapolated from its first samples, and has `batch_is_extrapolated` 1. The peer of
`neighbor_acc` is KNORA-U.
"""

import argparse
import statistics
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier
from sklearn.preprocessing import scale
from sklearn.tree import DecisionTreeClassifier

from benchmarks.peers.classic import DESLIB_CLASSES, Predictor, fit_deskit, fit_deslib
from benchmarks.records import Measurement
from benchmarks.timing import time_batch, time_call
from dynens import DynamicEnsembleClassifier
from dynens.fusion import CLASSIC_METHODS

METHOD_NAMES = [*CLASSIC_METHODS, "neighbor_acc"]
N_POOL_SAMPLES = 2000
N_LATENCY_SAMPLES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--methods", nargs="+", choices=METHOD_NAMES, default=METHOD_NAMES, metavar="NAME")
    parser.add_argument("--n-learners", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--n-features", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--max-depth", type=int, help="of the trees")
    parser.add_argument("--n-reference", type=int, default=30_000, help="the number of reference samples")
    parser.add_argument("--n-queries", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")


def measure_latency(predict: Predictor, queries: np.ndarray) -> float:
    """Return the mean over several samples, because the search is skipped where all learners agree."""
    predict(queries[:2])
    timings = [
        time_call(partial(predict, query[None]), min_repeats=2) for query in queries[:N_LATENCY_SAMPLES]
    ]
    return statistics.mean(timing.minimum for timing in timings)


def compare_with_peer(
    model: DynamicEnsembleClassifier, X: np.ndarray, y: np.ndarray, queries: np.ndarray
) -> dict[str, dict[str, float]]:
    """Fit and time `model` and its peer, and return the metrics of both by system."""
    fit_timing = time_call(partial(model.fit, X, y))
    if model.method in DESLIB_CLASSES:
        peer_name = "DESlib"
        peer_timing = time_call(partial(fit_deslib, model.method, model.learners, X, y, model.fusion_))
    else:
        peer_name = "deskit"
        peer_timing = time_call(partial(fit_deskit, model.method, model.learners, X, y))

    systems = {"dynens": (model.predict, fit_timing), peer_name: (peer_timing.result, peer_timing)}
    metrics_by_system = {}
    for system, (predict, timing) in systems.items():
        metrics = {}
        if model.method == "meta_des":
            # The first prediction also builds the search index.
            metrics["fit_and_batch_seconds"] = timing.minimum + time_call(partial(predict, queries)).minimum
        metrics["one_sample_seconds"] = measure_latency(predict, queries)
        metrics["batch_seconds"], metrics["batch_is_extrapolated"] = time_batch(predict, queries)
        metrics_by_system[system] = metrics
    return metrics_by_system


def measure_methods(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for n_learners, n_features in product(args.n_learners, args.n_features):
        n_samples = N_POOL_SAMPLES + args.n_reference + args.n_queries
        X, y = make_classification(n_samples, n_features, n_informative=8, n_classes=3, random_state=seed)
        boundaries = [N_POOL_SAMPLES, -args.n_queries]
        X_pool, X_reference, queries = np.split(scale(X), boundaries)
        y_pool, y_reference, _ = np.split(y, boundaries)
        tree = DecisionTreeClassifier(max_depth=args.max_depth)
        pool = BaggingClassifier(tree, n_learners, max_samples=0.5, random_state=seed).fit(X_pool, y_pool)
        for method in args.methods:
            model = DynamicEnsembleClassifier(
                pool, method, cv="prefit", device=args.device, random_state=seed
            )
            # Printing the peers' warnings would add to their times.
            with warnings.catch_warnings(action="ignore"):
                metrics_by_system = compare_with_peer(model, X_reference, y_reference, queries)
            for system, metrics in metrics_by_system.items():
                yield Measurement(f"{n_learners} trees, {n_features} features", system, metrics, method)


CASES = {"classic": measure_methods}
