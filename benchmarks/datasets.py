"""Loaders of public datasets, which are in a directory that the user names, and synthetic generators."""

import argparse
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.model_selection import train_test_split

TASKS = ("classification", "regression")
TABULAR_LAYOUT = "contains classification/*.parquet and regression/*.parquet, each with a column `target`"
TALENT_LAYOUT = (
    "contains NAME.parquet with the columns `target` and `test`; figures.csv with each dataset's `task` and "
    "`best_published`; and published.csv with each published method's error rate or RMSE"
)

# Classes with fewer samples are dropped.
MIN_CLASS_SIZE = 30
TRAIN_FRACTION = 0.65
MAX_SAMPLES = 16_000
MAX_TRAIN_SAMPLES = 6000

N_SYNTHETIC_FEATURES = 29
N_SHOPS = 50_000
N_EMBEDDING_FEATURES = 64
N_DEEP_LEARNERS = 5
N_ONE_HOT_FEATURES = 1000


class Split(NamedTuple):
    """Training and test data, in the order of `train_test_split`. Targets are floats only in regression."""

    X_train: Any
    X_test: Any
    y_train: np.ndarray
    y_test: np.ndarray

    @property
    def is_regression(self) -> bool:
        return self.y_train.dtype.kind == "f"


class FusionData(NamedTuple):
    """The inputs and targets of a fusion."""

    features: np.ndarray  # (n, d)
    outputs: np.ndarray  # (n, M, C); regression (n, M)
    y: np.ndarray  # (n,)

    @property
    def is_regression(self) -> bool:
        return self.outputs.ndim == 2


def add_dataset_arguments(parser: argparse.ArgumentParser, layout: str) -> None:
    parser.add_argument("directory", type=parse_directory, help=layout)
    parser.add_argument(
        "--datasets", nargs="+", default=["*"], metavar="PATTERN", help="names or glob patterns"
    )


def parse_directory(argument: str) -> Path:
    path = Path(argument)
    if not path.is_dir():
        raise argparse.ArgumentTypeError(f"{argument} is not a directory")
    return path


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def find_datasets(directory: Path, patterns: Sequence[str], tasks: Sequence[str] = TASKS) -> list[Path]:
    """Return the paths of the datasets that match `patterns`, in a directory with `TABULAR_LAYOUT`."""
    paths = [path for task in tasks for path in sorted((directory / task).glob("*.parquet"))]
    return [path for path in paths if matches_any(path.stem, patterns)]


def is_regression_dataset(path: Path) -> bool:
    return path.parent.name == "regression"


def separate_target(frame: pd.DataFrame, is_regression: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the features, and the column `target` as floats or as class indices."""
    target = frame["target"]
    y = target.to_numpy(float) if is_regression else pd.factorize(target, sort=True)[0]
    return frame.drop(columns="target"), y


def drop_rare_classes(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[frame.groupby("target")["target"].transform("size") >= MIN_CLASS_SIZE]


def load_dataset(path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Load all samples, in the order of the file."""
    return separate_target(pd.read_parquet(path), is_regression_dataset(path))


def load_subsample(path: Path, seed: int, max_samples: int = MAX_SAMPLES) -> tuple[pd.DataFrame, np.ndarray]:
    """Load at most `max_samples` distinct samples in random order, without the rare classes."""
    frame = pd.read_parquet(path).drop_duplicates()
    frame = frame.sample(min(len(frame), max_samples), random_state=seed)
    if not is_regression_dataset(path):
        frame = drop_rare_classes(frame)
    return separate_target(frame, is_regression_dataset(path))


def split_dataset(
    X: pd.DataFrame,
    y: np.ndarray,
    seed: int,
    max_train_samples: int = MAX_TRAIN_SAMPLES,
    max_test_samples: int = MAX_SAMPLES,
) -> Split:
    """Split off `TRAIN_FRACTION` of the samples for training, stratified by class, within the two limits."""
    train_size = min(int(TRAIN_FRACTION * len(y)), max_train_samples)
    test_size = min(len(y) - train_size, max_test_samples)
    strata = None if y.dtype.kind == "f" else y
    return Split(
        *train_test_split(
            X, y, train_size=train_size, test_size=test_size, stratify=strata, random_state=seed
        )
    )


def iter_talent_splits(directory: Path, patterns: Sequence[str]) -> Iterator[tuple[str, Split]]:
    """Yield the name and published split of each matching dataset, in a directory with `TALENT_LAYOUT`."""
    tasks = pd.read_csv(directory / "figures.csv", index_col=0)["task"]
    for name, task in tasks.items():
        if matches_any(name, patterns):
            frame = pd.read_parquet(directory / f"{name}.parquet")
            is_test = frame.pop("test").to_numpy()
            X, y = separate_target(frame, task == "regression")
            yield name, Split(X[~is_test], X[is_test], y[~is_test], y[is_test])


def describe_size(n_samples: int) -> str:
    """Return the `dataset` label of a synthetic dataset."""
    return "1 sample" if n_samples == 1 else f"{n_samples:,} samples"


def make_binary_problem(n_samples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate Gaussian features, and a label that is linear in one half-space and nonlinear in the other."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_samples, N_SYNTHETIC_FEATURES))
    signal = np.where(X[:, 0] > 0, X[:, 1:9].sum(axis=1), 3 * X[:, 9] * X[:, 10] + np.sin(3 * X[:, 11]))
    return X, (signal + rng.normal(size=n_samples) > 0).astype(int)


def make_mixed_frame(n_samples: int, seed: int) -> pd.DataFrame:
    """Generate the binary problem as a frame, with a column `shop` of up to `N_SHOPS` categories."""
    X, y = make_binary_problem(n_samples, seed)
    shop_codes = (N_SHOPS * np.random.default_rng(seed).random(n_samples) ** 2).astype(int)
    shops = pd.Categorical.from_codes(shop_codes, [f"shop {code}" for code in range(N_SHOPS)]).astype(str)
    # Every seventh shop is always positive, so that the column is informative.
    target = np.where(shop_codes % 7, y, 1)
    return pd.DataFrame(X.round(4)).add_prefix("x").assign(shop=shops, target=target)


def make_many_class_problem(n_samples: int, n_classes: int, seed: int) -> FusionData:
    """Generate embeddings, and the probabilities of deep models that are each accurate in one half-space."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_samples) % n_classes
    class_centers = rng.normal(size=(n_classes, N_EMBEDDING_FEATURES)) / 4
    X = class_centers[y] + rng.normal(size=(n_samples, N_EMBEDDING_FEATURES))
    outputs = np.empty((n_samples, N_DEEP_LEARNERS, n_classes), dtype=np.float32)
    for learner_index in range(N_DEEP_LEARNERS):
        logits = rng.standard_normal((n_samples, n_classes), dtype=np.float32)
        logits[np.arange(n_samples), y] += np.where(X[:, learner_index] > 0, 3.5, 1.0)
        outputs[:, learner_index] = softmax(2 * logits, axis=1)
    return FusionData(X, outputs, y)


def make_gaussian_points(n_samples: int, seed: int, n_features: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((n_samples, n_features), dtype=np.float32)


def make_one_hot_points(
    n_samples: int, seed: int, n_categorical: int, standardize: bool, n_numeric: int
) -> np.ndarray:
    """Generate `n_categorical` columns as `N_ONE_HOT_FEATURES` indicators, and `n_numeric` Gaussian ones."""
    rng = np.random.default_rng(seed)
    n_categories = N_ONE_HOT_FEATURES // n_categorical
    codes = rng.integers(n_categories, size=(n_samples, n_categorical))
    indicators = np.zeros((n_samples, N_ONE_HOT_FEATURES), np.float32)
    np.put_along_axis(indicators, codes + n_categories * np.arange(n_categorical), values=1, axis=1)
    if standardize:
        indicators = (indicators - indicators.mean(axis=0)) / indicators.std(axis=0).clip(min=1e-9)
    return np.hstack([indicators, rng.standard_normal((n_samples, n_numeric), dtype=np.float32)])


def make_clustered_points(n_samples: int, seed: int, n_clusters: int, n_features: int) -> np.ndarray:
    """Generate unit-variance clusters whose centers are about 10,000 apart."""
    rng = np.random.default_rng(seed)
    centers = 1e4 * rng.normal(size=(n_clusters, n_features))
    points = centers[rng.integers(n_clusters, size=n_samples)] + rng.normal(size=(n_samples, n_features))
    return points.astype(np.float32)
