"""Compare default parameters with the published results on datasets of the TALENT benchmark.

`error` is the error rate, or the RMSE in regression. `rank` is its rank among the published methods.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.datasets import TALENT_LAYOUT, add_dataset_arguments, iter_talent_splits
from benchmarks.metrics import compute_error_rate, compute_loss
from benchmarks.models import make_estimator, predict_scores
from benchmarks.records import Measurement
from benchmarks.timing import measure_cpu_seconds
from dynens import Gate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TALENT_LAYOUT)
    parser.add_argument("--efforts", nargs="+", choices=["low", "medium", "high"], default=["low"])
    parser.add_argument(
        "--cache", type=Path, help="a cache of fitted pools, which excludes them from later times"
    )


def measure_talent(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    best_errors = pd.read_csv(args.directory / "figures.csv", index_col=0)["best_published"]
    published_errors = pd.read_csv(args.directory / "published.csv", index_col=0)
    for name, split in iter_talent_splits(args.directory, args.datasets):
        yield Measurement(name, "best published", {"error": best_errors[name]})
        for effort in args.efforts:
            model = make_estimator(
                split.is_regression, method=Gate(effort=effort), cache_dir=args.cache, random_state=seed
            )
            cpu_seconds = measure_cpu_seconds(partial(model.fit, split.X_train, split.y_train))
            predictions = predict_scores(model, split.X_test)
            loss = compute_loss(predictions, split.y_test)
            error = loss**0.5 if split.is_regression else compute_error_rate(predictions, split.y_test)
            metrics = {
                "error": error,
                "rank": 1 + (published_errors.loc[name] < error).sum(),
                "loss": loss,
                "fit_cpu_seconds": cpu_seconds,
            }
            yield Measurement(name, f"dynens, effort={effort}", metrics)


CASES = {"talent": measure_talent}
