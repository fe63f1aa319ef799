"""Measure the gain of the gate and of other fusion methods over the best single learner.

Each case is a pool. Outputs and scores are cached, so an interrupted run resumes. The scores of dynens are
recomputed when its source code changes.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.cache import load_or_compute, make_cache_filename
from benchmarks.datasets import TABULAR_LAYOUT, FusionData, add_dataset_arguments, find_datasets
from benchmarks.metrics import ERROR_RATE_OFFSET, LOG_LOSS_OFFSET, compute_error_rate, compute_loss
from benchmarks.peers.fusion import CLASSIFICATION_ONLY_PEERS, PEERS, predict_best_single
from benchmarks.pools import POOLS, load_fusion_data
from benchmarks.records import Measurement
from benchmarks.suites import OUTPUT_DIRECTORY
from benchmarks.summaries import GATE, STACKING
from dynens.fusion import Fusion, Gate, Method, Stacking
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.task import Task
from dynens.splits import Folds

FusionFunction = Callable[[FusionData, FusionData], np.ndarray]


def fit_method(method: Method, train: FusionData) -> Fusion:
    """Fit `method` in float32, as the estimators do, but on exactly the arrays that the peers receive."""
    features, outputs, y = map(torch.as_tensor, train)
    folds = Folds(np.arange(len(y)), strata=None if train.is_regression else train.y)
    y = y.float() if train.is_regression else y
    data = OutOfFoldData(
        features.float(), outputs.float(), y, torch.ones(len(y)), folds, Task.from_outputs(outputs)
    )
    torch.manual_seed(0)
    return method.fit(data).fusion


def predict_dynens(method: Method, train: FusionData, test: FusionData) -> np.ndarray:
    """Fit `method` and predict in float64, as the estimators do."""
    fusion = fit_method(method, train).double()
    return fusion(torch.as_tensor(test.features).double(), torch.as_tensor(test.outputs)).numpy()


SYSTEMS: dict[str, FusionFunction] = {
    GATE: partial(predict_dynens, Gate()),
    "dynens gate, no neighbors": partial(predict_dynens, Gate(neighbors=False)),
    STACKING: partial(predict_dynens, Stacking()),
    **PEERS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TABULAR_LAYOUT)
    parser.add_argument(
        "--cache", type=Path, default=OUTPUT_DIRECTORY / "accuracy-cache", help="default: %(default)s"
    )
    parser.add_argument(
        "--recompute",
        nargs="+",
        choices=SYSTEMS,
        default=[],
        metavar="SYSTEM",
        help="ignore the cached scores of these systems",
    )
    parser.set_defaults(seeds=[0, 1, 2])


def score_system(predict: FusionFunction, train: FusionData, test: FusionData) -> dict[str, float]:
    """Return the test loss and error rate of `predict`, divided by those of the best single learner."""
    predictions = predict(train, test)

    def compute_ratio(metric: Callable[[np.ndarray, np.ndarray], float], offset: float) -> float:
        baseline = metric(predict_best_single(train, test, metric), test.y)
        return (metric(predictions, test.y) + offset) / (baseline + offset)

    if train.is_regression:
        return {"loss_ratio": compute_ratio(compute_loss, offset=0)}
    return {
        "loss_ratio": compute_ratio(compute_loss, LOG_LOSS_OFFSET),
        "error_ratio": compute_ratio(compute_error_rate, ERROR_RATE_OFFSET),
    }


def measure_pool(pool: str, args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    task = "regression" if pool == "regression" else "classification"
    for path in find_datasets(args.directory, args.datasets, [task]):
        cache_directory = args.cache / path.stem / f"seed{seed}"
        train, test = load_fusion_data(path, pool, seed, cache_directory)
        for system, predict in SYSTEMS.items():
            if train.is_regression and system in CLASSIFICATION_ONLY_PEERS:
                continue
            cache_path = cache_directory / pool / make_cache_filename(system)
            if system in args.recompute:
                cache_path.unlink(missing_ok=True)
            ratios = load_or_compute(cache_path, partial(score_system, predict, train, test))
            yield Measurement(path.stem, system, ratios)


CASES = {pool: partial(measure_pool, pool) for pool in POOLS}
