"""Measure conformal predictions and a cost-sensitive threshold.

cases:
  intervals  coverage and interval score against MAPIE (`pip install mapie`)
  sets       coverage and size against MAPIE
  forecast   coverage on bike-sharing in time order
  threshold  cost on bank-marketing, relative to the best threshold in hindsight

Except in `forecast`, a dataset is reduced to `--max-samples` distinct samples, and a third is the test set.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import make_scorer
from sklearn.model_selection import TimeSeriesSplit, train_test_split

from benchmarks.datasets import (
    TABULAR_LAYOUT,
    Split,
    add_dataset_arguments,
    find_datasets,
    load_dataset,
    load_subsample,
    matches_any,
)
from benchmarks.peers.conformal import predict_mapie_intervals, predict_mapie_sets
from benchmarks.records import Measurement
from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor

COVERAGE = 0.9
N_WIDTH_BINS = 5
FORECAST_DATASET = "bike-sharing"
FORECAST_TRAIN_FRACTIONS = (0.4, 0.6, 0.8)
THRESHOLD_DATASET = "bank-marketing"
# A false positive costs 1.
FALSE_NEGATIVE_COST = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TABULAR_LAYOUT)
    parser.add_argument("--max-samples", type=int, default=9000, help="default: %(default)s")
    parser.add_argument("--cache", type=Path, help="a cache of fitted pools")


def load_split(path: Path, seed: int, max_samples: int) -> Split:
    X, y = load_subsample(path, seed, max_samples)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))
    # LightGBM rejects some characters in column names.
    X.columns = [f"x{index}" for index in range(X.shape[1])]
    return Split(*train_test_split(X, y, test_size=1 / 3, shuffle=False))


def compute_interval_score(intervals: np.ndarray, y: np.ndarray) -> float:
    """Compute the Winkler score: the width, plus a penalty proportional to the distance of `y` outside."""
    lower, upper = np.sort(intervals, axis=1).T
    distances = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return float(np.mean(upper - lower + 2 / (1 - COVERAGE) * distances))


def compute_mean_cost(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    return np.mean(FALSE_NEGATIVE_COST * (y_true > y_pred) + (y_true < y_pred))


def measure_intervals(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in find_datasets(args.directory, args.datasets, ["regression"]):
        split = load_split(path, seed, args.max_samples)
        model = DynamicEnsembleRegressor(cache_dir=args.cache, random_state=seed)
        peer_intervals = predict_mapie_intervals(split, clone(model), COVERAGE)
        intervals = model.fit(split.X_train, split.y_train).predict_interval(split.X_test, coverage=COVERAGE)
        lower, upper = intervals.T
        is_covered = pd.Series((lower <= split.y_test) & (split.y_test <= upper))
        width_bins = pd.qcut(pd.Series(upper - lower).rank(method="first"), N_WIDTH_BINS)
        score = compute_interval_score(intervals, split.y_test)
        metrics = {
            "coverage": is_covered.mean(),
            "min_coverage_by_width_quintile": is_covered.groupby(width_bins).mean().min(),
            "interval_score": score,
        }
        yield Measurement(path.stem, "dynens", metrics)
        for system, bounds in peer_intervals.items():
            peer_score = compute_interval_score(bounds, split.y_test)
            metrics = {"interval_score": peer_score, "dynens_score_ratio": score / peer_score}
            yield Measurement(path.stem, system, metrics)


def measure_sets(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in find_datasets(args.directory, args.datasets, ["classification"]):
        split = load_split(path, seed, args.max_samples)
        peer_sizes = predict_mapie_sets(split, COVERAGE).sum(axis=1)
        model = DynamicEnsembleClassifier(cache_dir=args.cache, random_state=seed)
        sets = model.fit(split.X_train, split.y_train).predict_set(split.X_test, coverage=COVERAGE)
        metrics = {
            "accuracy": model.score(split.X_test, split.y_test),
            "coverage": sets[np.arange(len(sets)), split.y_test].mean(),
            "set_size": sets.sum(axis=1).mean(),
        }
        yield Measurement(path.stem, "dynens", metrics)
        yield Measurement(path.stem, "MAPIE", {"set_size": peer_sizes.mean()})
        yield Measurement(path.stem, "MAPIE, empty set as 1", {"set_size": peer_sizes.clip(min=1).mean()})


def measure_forecast(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    """Train on the first samples, and test on the fifth of the dataset that follows them."""
    if not matches_any(FORECAST_DATASET, args.datasets):
        return
    X, y = load_dataset(args.directory / "regression" / f"{FORECAST_DATASET}.parquet")
    for train_fraction in FORECAST_TRAIN_FRACTIONS:
        n_train = int(train_fraction * len(y))
        test = slice(n_train, n_train + len(y) // 5)
        model = DynamicEnsembleRegressor(cv=TimeSeriesSplit(), cache_dir=args.cache, random_state=seed)
        lower, upper = model.fit(X[:n_train], y[:n_train]).predict_interval(X[test], coverage=COVERAGE).T
        coverage = np.mean((lower <= y[test]) & (y[test] <= upper))
        yield Measurement(f"{FORECAST_DATASET}, after {train_fraction:.0%}", "dynens", {"coverage": coverage})


def measure_threshold(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    if not matches_any(THRESHOLD_DATASET, args.datasets):
        return
    path = args.directory / "classification" / f"{THRESHOLD_DATASET}.parquet"
    X_train, X_test, y_train, y_test = load_split(path, seed, args.max_samples)
    scorer = make_scorer(compute_mean_cost, greater_is_better=False)
    model = DynamicEnsembleClassifier(
        metric=scorer, threshold="auto", cache_dir=args.cache, random_state=seed
    )
    probabilities = model.fit(X_train, y_train).predict_proba(X_test)[:, 1]
    min_cost = min(compute_mean_cost(y_test, probabilities >= value) for value in np.unique(probabilities))
    metrics = {
        "threshold": model.threshold_,
        "cost_ratio_to_hindsight": compute_mean_cost(y_test, model.predict(X_test)) / min_cost,
    }
    yield Measurement(THRESHOLD_DATASET, "dynens", metrics)


CASES = {
    "intervals": measure_intervals,
    "sets": measure_sets,
    "forecast": measure_forecast,
    "threshold": measure_threshold,
}
