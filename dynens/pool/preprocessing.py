"""Preprocessing for the built-in learners. Fitted state is stored as arrays, which save and load quickly."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator

from dynens.preprocessing.column_cache import ColumnCache
from dynens.preprocessing.distinct_rows import MIN_ROW_COUNT, compute_row_ids, select_distinct_rows
from dynens.preprocessing.encoding import TableEncoder, replace_non_finite
from dynens.splits import Folds, Split, draw_random_indices
from dynens.validation.column_types import ColumnTypes, take_rows

# The default number of columns of a sparse matrix that are converted to dense.
MAX_DENSIFIED_FEATURES = 512
# Standardized features are clipped to this magnitude for feature selection, to limit the effect of outliers.
SELECTION_CLIP_VALUE = 5
# A feature is constant if its variance is at most this fraction of its second moment.
CONSTANT_FEATURE_TOLERANCE = 1e-12

# The type as which each text column is encoded if its terms are not.
TYPES_WITHOUT_TEXT = {"phrases": "category", "text": "unique"}

TARGET_ENCODING_SPLITS = 5
# The weight of the prior mean, in samples.
TARGET_ENCODING_SMOOTHING = 5
# Category means have a lower variance than the standardized targets, so they are scaled up.
TARGET_ENCODING_SCALE = 2
# Ordinal codes span about this range, which is comparable to that of a standardized feature.
ORDINAL_ENCODING_RANGE = 4

MAX_EMBEDDING_SAMPLES = 20_000
MAX_TOTAL_BINS = 400
MIN_BIN_WIDTH = 1e-6
WHITENING_REGULARIZATION = 0.02


@dataclass(eq=False, repr=False)
class LearnerPreprocessor(BaseEstimator):
    """A supervised preprocessor that converts a table to dense float32 features.

    Args:
        max_features: select at most this many features, by correlation with the target. None: all.
        target_encoding: whether to append the target encodings of high-cardinality categorical columns.
        robust: whether to scale numeric columns with statistics that are robust to outliers.
        ordinal_encoding: encode each categorical column as one feature, with its categories ordered by mean
            target. Trees are as accurate on this as on a one-hot encoding, and train much faster.

    Attributes:
        densified_indices_: the columns of a sparse `X` that are converted to dense. None if `X` is dense.
        encoder_: the unsupervised encoder.
        ordinal_codes_: the value of each category. Set only if `ordinal_encoding` is True.
        target_encoders_: (column name, `TargetEncoder`) pairs.
        selected_indices_: the features that remain after selection. None: all.
    """

    max_features: int | None = None
    target_encoding: bool = False
    robust: bool = True
    ordinal_encoding: bool = False

    def fit_transform(
        self,
        X: Any,
        targets: np.ndarray,
        sample_weight: np.ndarray,
        train_indices: np.ndarray,
        folds: Folds,
        column_types: ColumnTypes,
        encodes_text: bool = True,
    ) -> np.ndarray:
        """Fit on the samples at `train_indices`, and return their features.

        Target encoders are fitted on all of `X`, because they are cheap and need many samples.

        Args:
            targets: (n, n_targets) standardized targets.
            encodes_text: if False, repeated phrases are only categories, and all other text is dropped.
        """
        X_train = take_rows(X, train_indices)
        train_targets = targets[train_indices]
        train_weight = sample_weight[train_indices]

        self.densified_indices_ = None
        if sparse.issparse(X):
            n_densified = self.max_features or MAX_DENSIFIED_FEATURES
            self.densified_indices_ = select_top_k_features(X_train, train_targets, train_weight, n_densified)
        train_table = self._convert_to_dense(ColumnCache(X_train))

        row_ids = compute_row_ids(folds.duplicate_ids, targets)
        encoded_types = column_types
        if not encodes_text:
            encoded_types = {
                name: TYPES_WITHOUT_TEXT.get(column_type, column_type)
                for name, column_type in column_types.items()
            }
        self.encoder_ = TableEncoder(robust=self.robust).fit(
            train_table, column_types=encoded_types, row_ids=row_ids[train_indices]
        )
        if self.ordinal_encoding:
            self.ordinal_codes_ = _compute_ordinal_codes(
                self.encoder_, train_table, train_targets, train_weight
            )

        self.target_encoders_ = [
            (name, TargetEncoder())
            for name, categories in self.encoder_.vocabularies_
            if self.target_encoding and len(categories) == self.encoder_.max_categories
        ]
        splits = folds.make_inner_splits(TARGET_ENCODING_SPLITS) if self.target_encoders_ else []
        full_table = ColumnCache(X)
        target_encodings = []
        for name, target_encoder in self.target_encoders_:
            hashes = _hash_categories(full_table, name)
            encodings = target_encoder.fit_transform(hashes, targets, sample_weight, splits)
            target_encodings.append(encodings[train_indices])
            if column_types[name] == "phrases":
                target_encoder.drop_rare_categories(hashes[select_distinct_rows(row_ids)])
        features = self._assemble_features(train_table, target_encodings)

        self.selected_indices_ = None
        if self.max_features is not None and features.shape[1] > self.max_features:
            clipped_features = features.clip(-SELECTION_CLIP_VALUE, SELECTION_CLIP_VALUE)
            self.selected_indices_ = select_top_k_features(
                clipped_features, train_targets, train_weight, self.max_features
            )
        return features if self.selected_indices_ is None else features[:, self.selected_indices_]

    def transform(self, table: ColumnCache) -> np.ndarray:
        table = self._convert_to_dense(table)
        target_encodings = [
            target_encoder.transform(_hash_categories(table, name))
            for name, target_encoder in self.target_encoders_
        ]
        features = self._assemble_features(table, target_encodings)
        return features if self.selected_indices_ is None else features[:, self.selected_indices_]

    def _convert_to_dense(self, table: ColumnCache) -> ColumnCache:
        return (
            table
            if self.densified_indices_ is None
            else ColumnCache(sparse.csr_array(table.X)[:, self.densified_indices_].toarray())
        )

    def _assemble_features(self, table: ColumnCache, target_encodings: list[np.ndarray]) -> np.ndarray:
        features = self.encoder_.encode_table(table, self.ordinal_codes_ if self.ordinal_encoding else None)
        if features.shape[1] == 0:
            # Estimators require at least one feature.
            return np.zeros((len(features), 1), dtype=np.float32)
        return np.hstack([features, *target_encodings]) if target_encodings else features


class SparsePreprocessor(BaseEstimator):
    """A preprocessor that selects and max-abs scales the columns of a sparse matrix, and keeps it sparse.

    Args:
        max_features: the number of columns to select, by correlation with the target.
    """

    def __init__(self, max_features: int) -> None:
        self.max_features = max_features

    def fit_transform(
        self,
        X: Any,
        targets: np.ndarray,
        sample_weight: np.ndarray,
        train_indices: np.ndarray,
        folds: Folds,
        column_types: ColumnTypes,
    ) -> Any:
        """Fit on the samples at `train_indices`, and return their features."""
        X_train = X[train_indices]
        self.selected_indices_ = select_top_k_features(
            X_train, targets[train_indices], sample_weight[train_indices], self.max_features
        )
        max_abs = abs(replace_non_finite(X_train[:, self.selected_indices_])).max(axis=0).toarray()
        self.scale_ = np.where(max_abs > 0, max_abs, np.inf)
        return self.transform(ColumnCache(X_train))

    def transform(self, table: ColumnCache) -> Any:
        X = replace_non_finite(sparse.csr_array(table.X)[:, self.selected_indices_])
        X.data = compress_tails(X.data / self.scale_[X.indices], threshold=1)
        return X


class TargetEncoder(BaseEstimator):
    """A target encoder: it replaces a category by its mean target, shrunk toward 0 if the category is rare.

    Attributes:
        category_hashes_: (n_categories,) the sorted hashes of the categories' strings.
        encodings_: (n_categories, n_targets). An unseen category is encoded as zeros.
    """

    def fit_transform(
        self, hashes: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, splits: list[Split]
    ) -> np.ndarray:
        """Fit on centered (n, n_targets) `targets`, and return (n, n_targets) out-of-fold encodings."""
        self.category_hashes_, category_indices = np.unique(hashes, return_inverse=True)
        summands = _list_summands(targets, sample_weight)

        def compute_category_sums(indices: np.ndarray | slice) -> np.ndarray:
            return np.column_stack(
                [
                    np.bincount(
                        category_indices[indices],
                        weights=summand[indices],
                        minlength=len(self.category_hashes_),
                    )
                    for summand in summands
                ]
            )

        # Scale the sums to the size of a training fold, so that `transform` applies the same shrinkage.
        sums = compute_category_sums(slice(None)) * (TARGET_ENCODING_SPLITS - 1) / TARGET_ENCODING_SPLITS
        self.encodings_ = _compute_shrunk_means(sums)

        oof_encodings = np.zeros(targets.shape, dtype=np.float32)
        for train_indices, validation_indices in splits:
            split_encodings = _compute_shrunk_means(compute_category_sums(train_indices))
            oof_encodings[validation_indices] = split_encodings[category_indices[validation_indices]]
        return oof_encodings

    def drop_rare_categories(self, hashes: np.ndarray) -> None:
        """Remove the categories that occur fewer than `MIN_ROW_COUNT` times in `hashes`.

        A hash reveals its text to anyone who can guess it, so that of one row's text must not be saved.
        """
        unique_hashes, counts = np.unique(hashes, return_counts=True)
        is_repeated = np.isin(self.category_hashes_, unique_hashes[counts >= MIN_ROW_COUNT])
        self.category_hashes_ = self.category_hashes_[is_repeated]
        self.encodings_ = self.encodings_[is_repeated]

    def transform(self, hashes: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(self.category_hashes_, hashes).clip(max=len(self.category_hashes_) - 1)
        is_seen = self.category_hashes_[indices] == hashes
        return self.encodings_[indices] * is_seen[:, None]


@dataclass(eq=False, repr=False)
class NumericEmbedding(BaseEstimator):
    """A transformer of numeric features for MLPs and linear models.

    It compresses the tails of each feature, centers it, and can append a piecewise-linear encoding
    (Gorishniy et al. 2022), which lets a smooth model fit sharp changes.

    Args:
        tail_threshold: the magnitude above which values are compressed logarithmically.
        n_bins: the number of quantile bins per feature. Each adds a column that rises by 1 across the bin.
        whiten: whether to decorrelate the features, which amplifies small differences between similar ones.

    Attributes:
        mean_: (d,) the feature means after tail compression.
        bin_features_, bin_starts_, bin_widths_: (total bins,) each bin's feature index, left edge and width.
        whitening_matrix_: (d, d), or None if `whiten` is False.
    """

    tail_threshold: float
    n_bins: int = 0
    whiten: bool = False

    def fit(self, features: np.ndarray) -> Self:
        indices = np.sort(draw_random_indices(len(features), MAX_EMBEDDING_SAMPLES))
        compressed = compress_tails(features[indices].astype(float), self.tail_threshold)
        self.mean_ = compressed.mean(axis=0)
        centered = compressed - self.mean_
        self._fit_bins(centered)
        self.whitening_matrix_ = _compute_whitening_matrix(centered) if self.whiten else None
        return self

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the transformed features and their bin encodings, in the dtype of `features`."""
        dtype = features.dtype
        centered = compress_tails(features, self.tail_threshold) - self.mean_.astype(dtype)

        bin_starts = self.bin_starts_.astype(dtype)
        bin_encodings = centered[:, self.bin_features_]
        bin_encodings -= bin_starts
        bin_encodings /= self.bin_widths_.astype(dtype)
        bin_encodings.clip(0, 1, out=bin_encodings)
        # Shift the bins below the mean to [-1, 0], so that an average sample is encoded near 0.
        bin_encodings -= bin_starts < 0

        if self.whitening_matrix_ is not None:
            centered = centered @ self.whitening_matrix_.astype(dtype)
        return np.hstack([centered, bin_encodings])

    def _fit_bins(self, centered: np.ndarray) -> None:
        # Only features with more than two distinct values get bins.
        is_interior = (centered > centered.min(axis=0)) & (centered < centered.max(axis=0))
        feature_indices = np.flatnonzero(is_interior.any(axis=0))
        bins_per_feature = min(self.n_bins, MAX_TOTAL_BINS // max(len(feature_indices), 1))
        # A single bin would only duplicate its feature.
        n_edges = bins_per_feature + 1 if bins_per_feature > 1 else 1
        edges = np.quantile(centered, np.linspace(0, 1, n_edges), axis=0, method="lower")[:, feature_indices]
        bin_indices, column_indices = np.nonzero(np.diff(edges, axis=0) > MIN_BIN_WIDTH)
        self.bin_features_ = feature_indices[column_indices]
        self.bin_starts_ = edges[bin_indices, column_indices]
        self.bin_widths_ = edges[bin_indices + 1, column_indices] - edges[bin_indices, column_indices]


def compress_tails(values: np.ndarray, threshold: float) -> np.ndarray:
    """Apply the identity up to a magnitude of `threshold`, and `log1p` to the excess above it.

    >>> compress_tails(np.array([-0.5, 2.0, 1000.0]), threshold=2).round(1)
    array([-0.5,  2. ,  8.9])
    """
    compressed = values.clip(-threshold, threshold)
    tail_indices = (compressed != values).nonzero()
    excess = values[tail_indices] - compressed[tail_indices]
    compressed[tail_indices] += np.copysign(np.log1p(abs(excess)), excess)
    return compressed


def select_top_k_features(X: Any, targets: np.ndarray, sample_weight: np.ndarray, k: int) -> np.ndarray:
    """Return the sorted indices of the `k` columns most correlated with the (n, n_targets) `targets`."""
    if X.shape[1] <= k:
        return np.arange(X.shape[1])
    X = replace_non_finite(X) if sparse.issparse(X) else X.astype(float)
    normalized_weight = sample_weight / sample_weight.sum()
    covariance = X.T @ (normalized_weight[:, None] * (targets - normalized_weight @ targets))
    second_moment = (X * X).T @ normalized_weight
    variance = second_moment - (X.T @ normalized_weight) ** 2
    # A constant column gets a score of 0.
    variance = np.where(variance > CONSTANT_FEATURE_TOLERANCE * second_moment, variance, np.inf)
    scores = np.square(covariance).sum(axis=1) / variance
    return np.sort(np.argsort(-scores, kind="stable")[:k])


def _compute_whitening_matrix(centered: np.ndarray) -> np.ndarray:
    """Compute a (d, d) ZCA whitening matrix, regularized more strongly with fewer samples per feature."""
    n_samples, n_features = centered.shape
    eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered / n_samples)
    regularized_eigenvalues = eigenvalues + WHITENING_REGULARIZATION + n_features / n_samples
    return eigenvectors / np.sqrt(regularized_eigenvalues) @ eigenvectors.T


def _compute_ordinal_codes(
    encoder: TableEncoder, table: ColumnCache, targets: np.ndarray, sample_weight: np.ndarray
) -> np.ndarray:
    """Compute a code for each of the encoder's categories, from its rank by mean target within its column.

    With several targets, the means are first projected on their principal component.

    Returns:
        (n_categories + 1,) the codes of all columns, followed by 0 (the mean) for rare or unseen categories.
    """
    summands = _list_summands(targets, sample_weight)
    codes = []
    start = 0
    for (_, categories), category_indices in zip(encoder.vocabularies_, encoder.get_category_indices(table)):
        stop = start + len(categories)
        # The indices count across all columns, and are -1 for a rare category. `bincount` needs them >= 0.
        sums = np.column_stack(
            [
                np.bincount(category_indices + 1, weights=summand, minlength=stop + 1)[start + 1 : stop + 1]
                for summand in summands
            ]
        )
        means = _compute_shrunk_means(sums)
        category_weights = sums[:, -1:]
        principal_component = np.linalg.svd(means * category_weights**0.5).Vh[0]
        # The last rank is that of the overall mean, 0.
        ranks = np.append(means @ principal_component, 0).argsort(kind="stable").argsort()
        codes.append((ranks[:-1] - ranks[-1]) * ORDINAL_ENCODING_RANGE / len(ranks))
        start = stop
    return np.concatenate([*codes, [0]], dtype=np.float32)


def _list_summands(targets: np.ndarray, sample_weight: np.ndarray) -> list[np.ndarray]:
    """Return the (n,) terms of weighted means: each weighted target column, then the weights."""
    return [*(sample_weight * target for target in targets.T), sample_weight]


def _compute_shrunk_means(sums: np.ndarray) -> np.ndarray:
    """Compute (..., n_targets) smoothed means from the (..., n_targets + 1) sums of `_list_summands`."""
    target_sums = sums[..., :-1]
    weight_sums = sums[..., -1:]
    return (TARGET_ENCODING_SCALE * target_sums / (weight_sums + TARGET_ENCODING_SMOOTHING)).astype(
        np.float32
    )


def _hash_categories(table: ColumnCache, column_name: Any) -> np.ndarray:
    """Return the (n,) hashes of a column's values as strings."""
    codes, categories = table.factorize_column(column_name)
    return pd.util.hash_array(np.array(categories, dtype=object), categorize=False)[codes]
