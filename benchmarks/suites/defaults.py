"""Compare dynens with LightGBM, CatBoost and a random forest, all with default parameters on one thread.

Scores are cached, so an interrupted run resumes. Those of dynens are recomputed when its source code changes.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cache import load_or_compute, make_cache_filename
from benchmarks.datasets import (
    TABULAR_LAYOUT,
    Split,
    add_dataset_arguments,
    find_datasets,
    is_regression_dataset,
    load_subsample,
    split_dataset,
)
from benchmarks.metrics import MIN_PROBABILITY, compute_loss
from benchmarks.models import make_estimator, predict_scores
from benchmarks.peers.tabular import make_tabular_peers
from benchmarks.records import Measurement
from benchmarks.suites import OUTPUT_DIRECTORY
from benchmarks.timing import measure_cpu_seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TABULAR_LAYOUT)
    parser.add_argument(
        "--cache", type=Path, default=OUTPUT_DIRECTORY / "defaults-cache", help="default: %(default)s"
    )
    # Idle threads spin, which would count as CPU time.
    parser.set_defaults(max_threads=1)


def load_split(path: Path, seed: int) -> Split:
    """Load a split with a standardized regression target, and categorical columns without missing values."""
    X, y = load_subsample(path, seed)
    if is_regression_dataset(path):
        y = (y - y.mean()) / y.std()
    for column in X.select_dtypes(exclude=["number", "bool"]):
        X[column] = X[column].astype(str).fillna("missing").astype("category")
    return split_dataset(X, y, seed)


def score_model(model: Any, split: Split) -> dict[str, float]:
    cpu_seconds = measure_cpu_seconds(partial(model.fit, split.X_train, split.y_train))
    predictions = predict_scores(model, split.X_test)
    if not split.is_regression:
        predictions = predictions.clip(min=MIN_PROBABILITY)
        predictions /= predictions.sum(axis=1, keepdims=True)
    return {"loss": compute_loss(predictions, split.y_test), "fit_cpu_seconds": cpu_seconds}


def measure_defaults(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in find_datasets(args.directory, args.datasets):
        split = load_split(path, seed)
        models = {
            "dynens": make_estimator(split.is_regression, random_state=seed),
            **make_tabular_peers(split.X_train, split.is_regression, seed),
        }
        for system, model in models.items():
            cache_path = args.cache / path.stem / f"seed{seed}" / make_cache_filename(system)
            metrics = load_or_compute(cache_path, partial(score_model, model, split))
            yield Measurement(path.stem, system, metrics)


CASES = {"defaults": measure_defaults}
