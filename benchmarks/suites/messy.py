"""Measure the robustness of default parameters. Every value is a ratio of two test losses.

cases:
  duplicates   each of 1,000 training samples three times, relative to a fit without duplicates
  groups       500 synthetic customers with 4 visits each, relative to the mean of the pool
  time_series  seven windows of each dataset that is in time order, relative to greedy selection
  outliers     one outlier among the outputs or the targets of 2,000 samples, relative to a clean fit
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import TimeSeriesSplit

from benchmarks.datasets import (
    TABULAR_LAYOUT,
    Split,
    add_dataset_arguments,
    drop_rare_classes,
    find_datasets,
    is_regression_dataset,
    load_dataset,
    separate_target,
    split_dataset,
)
from benchmarks.metrics import LOG_LOSS_OFFSET, compute_loss
from benchmarks.models import compute_precomputed_loss, make_estimator, predict_pool_outputs, predict_scores
from benchmarks.records import Measurement
from dynens.pool.builtin import Encoded

MAX_TEST_SAMPLES = 4000

N_DUPLICATED_SAMPLES = 1000
N_COPIES = 3
N_JITTERED_COLUMNS = 2
# In standard deviations of the column.
JITTER_SCALE = 0.05

N_SEEN_CUSTOMERS = 500
N_UNSEEN_CUSTOMERS = 2000
N_VISITS = 4
N_CUSTOMER_FEATURES = 4
N_NOISE_FEATURES = 6
VISIT_NOISE_SCALES = (0, 0.05, 0.1)

TIME_SERIES_DATASETS = ("bike-sharing", "eeg-eye-state", "wall-robot", "bank-marketing")
N_WINDOWS = 7
WINDOW_TRAIN_SIZE = 3500
WINDOW_TEST_SIZE = 800

N_OUTLIER_TRAIN_SAMPLES = 2000
OUTLIER_INDEX = 7
OUTLIER_OUTPUT = 1e12
OUTLIER_TARGET_FACTOR = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TABULAR_LAYOUT)


def load_split(path: Path, max_train_samples: int, seed: int) -> Split:
    """Load a split of the samples with distinct features, without the rare classes."""
    frame = pd.read_parquet(path)
    frame = frame[~frame.drop(columns="target").duplicated()]
    if not is_regression_dataset(path):
        frame = drop_rare_classes(frame)
    X, y = separate_target(frame, is_regression_dataset(path))
    return split_dataset(X, y, seed, max_train_samples, MAX_TEST_SAMPLES)


def compute_test_loss(split: Split, seed: int, groups: np.ndarray | None = None, **params: Any) -> float:
    model = make_estimator(split.is_regression, random_state=seed, **params)
    model.fit(split.X_train, split.y_train, groups=groups)
    return compute_loss(predict_scores(model, split.X_test), split.y_test)


def measure_duplicates(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in find_datasets(args.directory, args.datasets):
        split = load_split(path, N_DUPLICATED_SAMPLES, seed)
        X = split.X_train
        rng = np.random.default_rng(seed)
        source_indices = rng.permutation(N_COPIES * len(X)) % len(X)
        duplicated_split = split._replace(
            X_train=X.iloc[source_indices], y_train=split.y_train[source_indices]
        )
        losses = {"exact": compute_test_loss(duplicated_split, seed)}

        numeric_columns = [column for column in X.select_dtypes("number") if X[column].nunique() > 2]
        if len(numeric_columns) >= N_JITTERED_COLUMNS:
            X_jittered = duplicated_split.X_train.copy()
            for column in rng.choice(numeric_columns, N_JITTERED_COLUMNS, replace=False):
                noise = JITTER_SCALE * X[column].std() * rng.normal(size=len(X_jittered))
                X_jittered[column] = X_jittered[column] + noise
            jittered_split = duplicated_split._replace(X_train=X_jittered)
            losses["jittered"] = compute_test_loss(jittered_split, seed)
            # Jitter also destroys information, so even the true groups do not restore the clean loss.
            losses["jittered, with groups"] = compute_test_loss(jittered_split, seed, groups=source_indices)

        clean_loss = compute_test_loss(split, seed)
        for variant, loss in losses.items():
            yield Measurement(path.stem, "dynens", {"loss_ratio": loss / clean_loss}, variant)


def sample_visits(customer_features: np.ndarray, noise_scale: float, rng: np.random.Generator) -> np.ndarray:
    """Return the features of one visit for each row: the customer's with noise, and uninformative ones."""
    noisy_features = rng.normal(customer_features, noise_scale)
    return np.hstack([noisy_features, rng.normal(size=(len(customer_features), N_NOISE_FEATURES))])


def measure_groups(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    rng = np.random.default_rng(seed)
    n_customers = N_SEEN_CUSTOMERS + N_UNSEEN_CUSTOMERS
    customer_features = rng.normal(size=(n_customers, N_CUSTOMER_FEATURES))
    signal = 1.2 * customer_features[:, 0] - 0.6 * customer_features[:, 1]
    targets = {
        "classification": (signal > rng.logistic(size=n_customers)).astype(int),
        "regression": rng.normal(signal),
    }
    train_customers = np.arange(N_SEEN_CUSTOMERS).repeat(N_VISITS)
    test_customers = {
        "unseen customers": np.arange(N_SEEN_CUSTOMERS, n_customers),
        "seen customers": np.arange(N_SEEN_CUSTOMERS),
    }
    for (task, y), noise_scale in product(targets.items(), VISIT_NOISE_SCALES):
        X_train = sample_visits(customer_features[train_customers], noise_scale, rng)
        model = make_estimator(task == "regression", random_state=seed).fit(X_train, y[train_customers])
        for variant, customers in test_customers.items():
            X_test = sample_visits(customer_features[customers], noise_scale, rng)
            loss = compute_loss(predict_scores(model, X_test), y[customers])
            baseline_loss = compute_loss(predict_pool_outputs(model, X_test).mean(axis=1), y[customers])
            metrics = {"loss_ratio": loss / baseline_loss}
            yield Measurement(f"{task}, noise {noise_scale}", "dynens", metrics, variant)


def make_time_series_pool(is_regression: bool) -> dict[str, Encoded]:
    booster_class = LGBMRegressor if is_regression else LGBMClassifier
    forest_class = ExtraTreesRegressor if is_regression else ExtraTreesClassifier
    return {
        "lightgbm": Encoded(booster_class(n_jobs=1, verbose=-1)),
        "forest": Encoded(forest_class(50, min_samples_leaf=2)),
        "linear": Encoded(Ridge() if is_regression else LogisticRegression()),
    }


def measure_time_series(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in find_datasets(args.directory, args.datasets):
        if path.stem not in TIME_SERIES_DATASETS:
            continue
        X, y = load_dataset(path)
        pool = make_time_series_pool(is_regression_dataset(path))
        offset = 0 if is_regression_dataset(path) else LOG_LOSS_OFFSET
        last_start = len(y) - WINDOW_TRAIN_SIZE - WINDOW_TEST_SIZE
        for start in np.linspace(0, last_start, N_WINDOWS).astype(int):
            train = slice(start, start + WINDOW_TRAIN_SIZE)
            test = slice(train.stop, train.stop + WINDOW_TEST_SIZE)
            split = Split(X[train], X[test], y[train], y[test])
            cv = TimeSeriesSplit(5)
            gate_loss = compute_test_loss(split, seed, learners=pool, method="gate", cv=cv)
            greedy_loss = compute_test_loss(split, seed, learners=pool, method="greedy", cv=cv)
            metrics = {"loss_ratio": (gate_loss + offset) / (greedy_loss + offset)}
            yield Measurement(f"{path.stem}, from {start}", "dynens", metrics)


def measure_outliers(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in find_datasets(args.directory, args.datasets, ["regression"]):
        split = load_split(path, N_OUTLIER_TRAIN_SAMPLES, seed)
        ensemble = make_estimator(split.is_regression, method="mean", random_state=seed)
        ensemble.fit(split.X_train, split.y_train)
        oof_outputs = ensemble.outputs_.numpy()
        test_outputs = predict_pool_outputs(ensemble, split.X_test)

        best_learner = np.square(oof_outputs.T - split.y_train).mean(axis=1).argmin()
        corrupted_outputs = oof_outputs.copy()
        corrupted_outputs[OUTLIER_INDEX, best_learner] = OUTLIER_OUTPUT
        corrupted_y = split.y_train.copy()
        corrupted_y[OUTLIER_INDEX] *= OUTLIER_TARGET_FACTOR
        variants = {
            "output": (split, corrupted_outputs),
            "target": (split._replace(y_train=corrupted_y), oof_outputs),
        }
        for method in ("gate", "stacking"):
            clean_loss = compute_precomputed_loss(method, split, oof_outputs, test_outputs, seed)
            for variant, (variant_split, outputs) in variants.items():
                loss = compute_precomputed_loss(method, variant_split, outputs, test_outputs, seed)
                yield Measurement(path.stem, f"dynens {method}", {"loss_ratio": loss / clean_loss}, variant)


CASES = {
    "duplicates": measure_duplicates,
    "groups": measure_groups,
    "time_series": measure_time_series,
    "outliers": measure_outliers,
}
