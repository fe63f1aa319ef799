"""The strong pool's learners: scikit-learn estimators whose hyperparameters depend on the size of the data.

Training budgets are fixed in advance, except for boosting on large tables. Early stopping would take samples
from a small training set, make the cross-validation learners differ from the final one, and be biased by
near-duplicate samples. The fusion method corrects any overconfidence.

Each fitted estimator is converted to NumPy arrays, which predict faster and load with any scikit-learn.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier

from dynens.pool.dense_network import DenseNetwork
from dynens.pool.encoded import Encoded
from dynens.pool.preprocessing import (
    MAX_DENSIFIED_FEATURES,
    NumericEmbedding,
    SparsePreprocessor,
    compress_tails,
)
from dynens.pool.trees import ForestArrays, convert_boosting_to_arrays
from dynens.splits import Folds, Split
from dynens.utils.threads import use_single_thread
from dynens.validation.column_types import ColumnTypes, take_rows
from dynens.validation.outliers import shrink_outliers

MAX_BOOSTED_TREES = 1500
MAX_BOOSTED_CLASSES = 32
MIN_BOOSTING_ROUNDS = 30
# The boosting estimator's `learning_rate` applies unscaled at this number of samples and rounds.
REFERENCE_SAMPLES = 5000
REFERENCE_ROUNDS = 250
MAX_LEARNING_RATE_FACTOR = 2.8

MIN_EARLY_STOPPING_SAMPLES = 10_000
EARLY_STOPPING_ROUNDS = 25
VALIDATION_FRACTION = 1 / 12
MAX_VALIDATION_SAMPLES = 20_000
MIN_TRAIN_FRACTION = 0.75

MAX_FOREST_BYTES = 8_000_000
# Sizes in `ForestArrays`: a feature index, a threshold and two children; and one float64.
INTERNAL_NODE_BYTES = 20
LEAF_VALUE_BYTES = 8
FOREST_TAIL_THRESHOLD = 5

# The MLP's step schedule: (fraction of the epochs, learning rate factor).
LEARNING_RATE_SCHEDULE = [(0.6, 1.0), (0.25, 0.25), (0.15, 0.05)]
# The MLP trains for exactly `base_epochs` if the number of samples is in this range.
BASE_EPOCHS_SAMPLE_RANGE = (3000, 30_000)
MAX_EPOCH_FACTOR = 4
BATCHES_PER_EPOCH = 40
BATCH_SIZE_RANGE = (128, 512)
# A value of `n_iter_no_change` that disables scikit-learn's convergence test.
UNLIMITED_ITERATIONS = 10**6

MAX_SPARSE_LINEAR_FEATURES = 50_000
MAX_SPARSE_LINEAR_COEFFICIENTS = 1_000_000
# On dense features, the linear model's `alpha` is n_features / FEATURES_PER_ALPHA, or at least this minimum.
MIN_DENSE_LINEAR_ALPHA = 3
FEATURES_PER_ALPHA = 30


class SingleThreadedLearner(Encoded):
    """The base class of the strong learners. It trains on one thread, and shrinks regression outliers.

    Floating-point sums depend on the thread count, and training amplifies the differences. Use `n_jobs` to
    fit learners in parallel instead.
    """

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: np.ndarray | None = None,
        folds: Folds | None = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        if not is_classifier(self):
            y = shrink_outliers(np.asarray(y, dtype=float))
        with use_single_thread():
            return super().fit(X, y, sample_weight, folds, column_types)


@dataclass(eq=False, repr=False)
class BoostingLearner(SingleThreadedLearner):
    """Histogram gradient boosting.

    Each class costs one tree per round, so the rarest are merged to leave at most `MAX_BOOSTED_CLASSES`.

    Args:
        max_rounds: the maximum number of rounds with one tree per round. It is lower with more trees.

    Attributes:
        merged_class_indices_: (C,) the merged class that each class belongs to.
        class_proportions_: (C,) each class's proportion of its merged class.
    """

    relative_class_cost = 20

    max_rounds: int = 500

    def _fit_estimator(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds
    ) -> None:
        self._fit_trees(X, y, sample_weight, folds)
        self.estimator_ = convert_boosting_to_arrays(self.estimator_, X)

    def _call_estimator(self, method_name: str, X: np.ndarray) -> np.ndarray:
        predictions = super()._call_estimator(method_name, X)
        return (
            predictions[:, self.merged_class_indices_] * self.class_proportions_
            if is_classifier(self)
            else predictions
        )

    def _fit_trees(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds
    ) -> None:
        trees_per_round = 1
        if is_classifier(self):
            y = self._merge_rare_classes(y, sample_weight)
            folds = replace(folds, strata=y)
            n_classes = y.max() + 1
            if n_classes > 2:
                trees_per_round = n_classes
        self.estimator_.set_params(**self._compute_hyperparameters(len(y), X.shape[1], trees_per_round))
        if sample_weight is not None:
            # Quantize first, because scikit-learn's weighted binning takes seconds per column.
            X = np.column_stack([_quantize_column(column, self.estimator_.max_bins) for column in X.T])

        split = _make_early_stopping_split(folds)
        if split is None:
            self.estimator_.fit(X, y, sample_weight)
            return
        self._fit_with_early_stopping(X, y, sample_weight, split)
        if folds.timestamps is not None:
            # The validation samples are the latest and most relevant ones, so refit on all samples.
            self.estimator_.set_params(early_stopping=False, max_iter=self.estimator_.n_iter_)
            self.estimator_.fit(X, y, sample_weight)

    def _fit_with_early_stopping(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None, split: Split
    ) -> None:
        train_indices, validation_indices = split
        self.estimator_.set_params(early_stopping=True, n_iter_no_change=EARLY_STOPPING_ROUNDS)
        self.estimator_.fit(
            X[train_indices],
            y[train_indices],
            take_rows(sample_weight, train_indices),
            X_val=X[validation_indices],
            y_val=y[validation_indices],
            sample_weight_val=take_rows(sample_weight, validation_indices),
        )

    def _merge_rare_classes(self, y: np.ndarray, sample_weight: np.ndarray | None) -> np.ndarray:
        """Relabel the classes by descending frequency, merging the rarest into the last label."""
        class_counts = np.bincount(y, weights=sample_weight)
        frequency_ranks = np.argsort(np.argsort(-class_counts, kind="stable"))
        self.merged_class_indices_ = frequency_ranks.clip(max=MAX_BOOSTED_CLASSES - 1)
        merged_counts = np.bincount(self.merged_class_indices_, weights=class_counts)
        self.class_proportions_ = class_counts / merged_counts[self.merged_class_indices_]
        return self.merged_class_indices_[y]

    def _compute_hyperparameters(
        self, n_samples: int, n_features: int, trees_per_round: int
    ) -> dict[str, Any]:
        """Compute the estimator's hyperparameters, with empirically tuned rules.

        More samples give more and larger trees, up to the estimator's `max_leaf_nodes`. More trees per
        round give fewer rounds at a higher learning rate.
        """
        relative_size = n_samples / REFERENCE_SAMPLES
        target_rounds = min(REFERENCE_ROUNDS * relative_size**0.5, self.max_rounds) / trees_per_round**0.5
        n_rounds = int(np.clip(target_rounds, MIN_BOOSTING_ROUNDS, MAX_BOOSTED_TREES // trees_per_round))
        learning_rate_factor = (
            REFERENCE_ROUNDS / n_rounds * (min(relative_size, 16) / trees_per_round) ** 0.25
        )
        n_leaves = int(np.clip(n_samples**0.5 / 2.2, 4, 31 if n_samples < 100_000 else 63))
        return {
            "max_iter": n_rounds,
            "learning_rate": self.estimator.learning_rate
            * min(MAX_LEARNING_RATE_FACTOR, learning_rate_factor),
            "max_leaf_nodes": min(n_leaves, self.estimator.max_leaf_nodes),
            "min_samples_leaf": int(np.clip(n_samples / 1500, 2 if n_samples < 50 else 4, 20)),
            "max_bins": 255 if n_features <= 128 else 63,
        }


class ForestLearner(SingleThreadedLearner):
    """Extremely randomized trees, with the number of leaves limited by `MAX_FOREST_BYTES`."""

    def _fit_estimator(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds
    ) -> None:
        self.estimator_.set_params(**self._compute_hyperparameters(len(y), X.shape[1]))
        # Thresholds are drawn uniformly over a feature's range, so outliers would attract most of them.
        X = compress_tails(X.astype(float), FOREST_TAIL_THRESHOLD)
        self.estimator_.fit(np.asfortranarray(X, np.float32), y, sample_weight)
        self.estimator_ = ForestArrays.from_estimator(self.estimator_)

    def _call_estimator(self, method_name: str, X: np.ndarray) -> np.ndarray:
        return super()._call_estimator(method_name, compress_tails(X, FOREST_TAIL_THRESHOLD))

    def _compute_hyperparameters(self, n_samples: int, n_features: int) -> dict[str, Any]:
        """Compute the estimator's hyperparameters, with empirically tuned rules."""
        # A small data set allows few splits, so each one evaluates more candidate features.
        n_candidates = (2 if n_samples > 30 * n_features else 4) * n_features**0.5
        # A binary tree has about one internal node per leaf.
        bytes_per_leaf = INTERNAL_NODE_BYTES + LEAF_VALUE_BYTES * self._n_outputs
        return {
            "max_features": max(1, round(min(0.6 * n_features, n_candidates))),
            "min_samples_split": 2 if n_samples < 1000 else 4,
            # Prevents a sample with a negligible weight from getting its own leaf.
            "min_weight_fraction_leaf": 0.25 / n_samples,
            "max_leaf_nodes": max(2, MAX_FOREST_BYTES // (self.estimator.n_estimators * bytes_per_leaf)),
        }


@dataclass(eq=False, repr=False)
class MLPLearner(SingleThreadedLearner):
    """A multi-layer perceptron with a step learning rate schedule.

    Args:
        embedding: transforms the features before the first layer.
        base_epochs: the number of epochs on a medium-sized data set. A smaller one gets more, a larger fewer.
    """

    embedding: NumericEmbedding | None = None
    base_epochs: int = 18

    def _fit_estimator(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds
    ) -> None:
        self.embedding_: NumericEmbedding = clone(self.embedding).fit(X)
        X = self.embedding_.transform(X)
        if not is_classifier(self):
            y = y.astype(np.float32)

        n_samples = len(y)
        size_ratio = np.clip(n_samples, *BASE_EPOCHS_SAMPLE_RANGE) / n_samples
        n_epochs = self.base_epochs * min(size_ratio**0.5, MAX_EPOCH_FACTOR)
        batch_size = min(n_samples, int(np.clip(n_samples / BATCHES_PER_EPOCH, *BATCH_SIZE_RANGE)))
        mlp = self.estimator_
        mlp.set_params(
            batch_size=batch_size,
            # scikit-learn divides `alpha` by the batch size. Rescale it to one prior for the whole data set.
            alpha=mlp.alpha * batch_size / n_samples,
            warm_start=True,
            n_iter_no_change=UNLIMITED_ITERATIONS,
        )
        for epoch_fraction, learning_rate_factor in LEARNING_RATE_SCHEDULE:
            mlp.set_params(
                max_iter=max(1, round(epoch_fraction * n_epochs)),
                learning_rate_init=learning_rate_factor * self.estimator.learning_rate_init,
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Training interrupted")
                mlp.fit(X, y, sample_weight)
            # scikit-learn catches KeyboardInterrupt. Re-raise it, or a partly trained model would be cached.
            if mlp.n_iter_ < mlp.max_iter:
                raise KeyboardInterrupt
        self.estimator_ = DenseNetwork(mlp.coefs_, mlp.intercepts_)

    def _call_estimator(self, method_name: str, X: np.ndarray) -> np.ndarray:
        return super()._call_estimator(method_name, self.embedding_.transform(X))


class LinearLearner(SingleThreadedLearner):
    """A linear model on a piecewise-linear encoding, which makes it an additive model.

    A wide sparse matrix stays sparse instead, so this learner uses far more of its columns than the others.
    """

    relative_class_cost = 10

    def _make_preprocessor(self, X: Any) -> Any:
        if sparse.issparse(X) and X.shape[1] > MAX_DENSIFIED_FEATURES:
            n_features = min(MAX_SPARSE_LINEAR_FEATURES, MAX_SPARSE_LINEAR_COEFFICIENTS // self._n_outputs)
            return SparsePreprocessor(n_features)
        return super()._make_preprocessor(X)

    def _fit_estimator(self, X: Any, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds) -> None:
        self.embedding_ = None
        alpha = 1.0
        if not sparse.issparse(X):
            alpha = max(MIN_DENSE_LINEAR_ALPHA, X.shape[1] / FEATURES_PER_ALPHA)
            self.embedding_ = NumericEmbedding(tail_threshold=5, n_bins=8).fit(X)
            X = self.embedding_.transform(X if is_classifier(self) else X.astype(float))
        self.estimator_.set_params(alpha=alpha)
        self.estimator_.fit(X, y, sample_weight)
        self.estimator_ = DenseNetwork.from_linear_model(self.estimator_)

    def _call_estimator(self, method_name: str, X: Any) -> np.ndarray:
        if self.embedding_ is not None:
            X = self.embedding_.transform(X)
        return super()._call_estimator(method_name, X)


def _make_early_stopping_split(folds: Folds) -> Split | None:
    """Return a train/validation split. None if samples are too few, or a class is missing from one side."""
    n_samples = len(folds)
    if n_samples < MIN_EARLY_STOPPING_SAMPLES or not folds.make_inner_splits(2):
        return None
    validation_fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_SAMPLES / n_samples)
    train_indices, validation_indices = folds.make_holdout_split(
        validation_fraction, require_all_classes=True
    )
    if len(train_indices) <= MIN_TRAIN_FRACTION * n_samples:
        return None

    y = np.zeros(n_samples, dtype=int) if folds.strata is None else folds.strata
    # A class with a single sample is required only in the training set.
    splittable_classes = np.flatnonzero(np.bincount(y) > 1)
    if np.isin(y, y[train_indices]).all() and np.isin(splittable_classes, y[validation_indices]).all():
        return train_indices, validation_indices
    return None


def _quantize_column(column: np.ndarray, n_quantiles: int) -> np.ndarray:
    """Round each value to the nearest of `n_quantiles` quantiles, if there are more distinct values."""
    if len(np.unique(column)) <= n_quantiles:
        return column
    quantiles = np.unique(np.quantile(column, np.linspace(0, 1, n_quantiles), method="lower"))
    midpoints = (quantiles[1:] + quantiles[:-1]) / 2
    return quantiles[np.searchsorted(midpoints, column)]
