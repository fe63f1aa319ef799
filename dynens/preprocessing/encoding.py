"""Encoding of any feature table as a standardized float array."""

from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.extmath import randomized_svd

from dynens.preprocessing.column_cache import N_DATE_FEATURES, ColumnCache
from dynens.preprocessing.distinct_rows import MIN_ROW_COUNT, select_distinct_rows
from dynens.preprocessing.tfidf import LSAEncoder
from dynens.validation.column_types import (
    TEXT_TYPES,
    ColumnTypes,
    count_categories,
    has_nearly_unique_values,
    infer_column_types,
    infer_feature_type,
)

# These limits keep the square of an outlier finite: in float32 after scaling, and in float64 before it.
MAX_Z_SCORE = 1e6
MAX_ABSOLUTE_VALUE = 1e100

MAX_SPARSE_COMPONENTS = 64
# For a normal distribution, this quantile of the absolute deviations is the standard deviation.
ROBUST_SCALE_QUANTILE = 0.68


class TableEncoder(TransformerMixin, BaseEstimator):
    """A transformer from a DataFrame, an array or a sparse matrix to a dense float32 array.

    - Numeric columns are standardized. A missing value is imputed with the center, and gets an indicator.
    - A date becomes days since 1970, month, weekday and hour. A duration becomes seconds.
    - Categorical columns are one-hot encoded. Infrequent and unseen categories are all zeros.
    - Free text and wide sparse matrices are reduced by truncated SVD.
    - ID columns are dropped.

    Args:
        columns: the names, indices or boolean mask of the columns to encode. None: all except IDs.
        max_categories: the maximum number of one-hot columns for each categorical column.
        robust: whether to center on the median and scale by a quantile of the absolute deviations, so that
            an outlier does not compress all other values.

    Attributes:
        numeric_columns_, date_columns_, duration_columns_: column names.
        vocabularies_: for each categorical column, its name and the index of each frequent category.
        text_encoders_: for each text column, its name and its encoder.
        projection_: (len(sparse_column_indices_), n_components) if fitted on a sparse matrix; else None.
        center_, inverse_scale_: the standardization of the numeric, date and duration features.
        missing_indicator_indices_: those of these features that get a missing indicator.

    >>> table = pd.DataFrame({"size": [1.0, 3.0, 1.0, 3.0], "color": ["red", "red", "blue", "blue"]})
    >>> TableEncoder().fit(table).transform(pd.DataFrame({"size": [3.0], "color": ["red"]}))
    array([[1., 0., 1.]], dtype=float32)
    """

    def __init__(
        self, columns: list[Any] | None = None, max_categories: int = 32, robust: bool = False
    ) -> None:
        self.columns = columns
        self.max_categories = max_categories
        self.robust = robust

    def fit(
        self,
        X: Any,
        y: Any = None,
        column_types: ColumnTypes | None = None,
        row_ids: np.ndarray | None = None,
    ) -> Self:
        """Fit the encoder.

        Args:
            column_types: those of the full table, if `X` is a subset of its rows. None: inferred from `X`.
            row_ids: (n,) the result of `compute_row_ids`. None: all rows are distinct.
        """
        self.numeric_columns_: list[Any] = []
        self.date_columns_: list[Any] = []
        self.vocabularies_: list[tuple[Any, dict[str, int]]] = []
        self.duration_columns_: tuple[Any, ...] = ()
        self.text_encoders_: tuple[tuple[Any, LSAEncoder], ...] = ()
        self.projection_: np.ndarray | None = None
        table = ColumnCache.from_table(X)
        if sparse.issparse(table.X):
            self.projection_ = self._fit_projection(table.X)
        else:
            self._fit_columns(table, column_types or infer_column_types(table.X), row_ids)
        self._fit_scaler(self._get_continuous_features(table))
        return self

    @property
    def n_features_out(self) -> int:
        """The number of encoded columns."""
        n_text_features = sum(len(text_encoder.center_) for _, text_encoder in self.text_encoders_)
        return (
            len(self.center_)
            + len(self.missing_indicator_indices_)
            + self._count_one_hot_columns()
            + n_text_features
        )

    def transform(self, X: Any) -> np.ndarray:
        return self.encode_table(ColumnCache.from_table(X))

    def encode_table(self, table: ColumnCache, ordinal_values: np.ndarray | None = None) -> np.ndarray:
        """Encode `table` as a float32 array.

        Args:
            ordinal_values: if not None, each categorical column becomes one ordinal column, not one-hot
                columns. This array holds its value for each result of `get_category_indices`, including -1.
        """
        continuous = self._get_continuous_features(table)
        is_missing = ~np.isfinite(continuous)
        continuous = np.where(is_missing, self.center_, continuous)
        continuous -= self.center_
        continuous *= self.inverse_scale_
        continuous.clip(-MAX_Z_SCORE, MAX_Z_SCORE, out=continuous)

        category_indices = self.get_category_indices(table)
        if ordinal_values is None:
            n_samples = len(continuous)
            # The index -1 writes to an extra last column, which is discarded.
            one_hot = np.zeros((n_samples, self._count_one_hot_columns() + 1), dtype=np.float32)
            one_hot[np.arange(n_samples), category_indices] = 1
            categorical = one_hot[:, :-1]
        else:
            categorical = ordinal_values[category_indices].T

        text_blocks = [
            text_encoder.transform(table.frame[name]) for name, text_encoder in self.text_encoders_
        ]
        blocks = [continuous, is_missing[:, self.missing_indicator_indices_], categorical, *text_blocks]
        return np.ascontiguousarray(np.concatenate(blocks, axis=1, dtype=np.float32))

    def get_category_indices(self, table: ColumnCache) -> np.ndarray:
        """Return (n_categorical_columns, n) indices into the concatenated `vocabularies_`; -1 if absent."""
        if not self.vocabularies_:
            return np.zeros((0, table.shape[0]), dtype=int)
        codes, categories_by_column = table.factorize_columns([name for name, _ in self.vocabularies_])
        index_by_code = []
        offset = 0
        for (_, vocabulary), categories in zip(self.vocabularies_, categories_by_column):
            for category in categories:
                # The number 1.0 is formatted as "1", but the training data may have had the string "1.0".
                key = category if category in vocabulary else f"{category}.0"
                index_by_code.append(offset + vocabulary[key] if key in vocabulary else -1)
            offset += len(vocabulary)
        return np.array(index_by_code)[codes]

    def get_source_columns(self) -> list[str]:
        """Return, for each encoded column, the name of the input column that it is derived from."""
        if self.projection_ is None:
            date_names = [name for name in self.date_columns_ for _ in range(N_DATE_FEATURES)]
            continuous_names = [*self.numeric_columns_, *date_names, *self.duration_columns_]
        else:
            continuous_names = [f"component {index}" for index in range(len(self.center_))]
        indicator_names = [continuous_names[index] for index in self.missing_indicator_indices_]
        categorical_names = [name for name, vocabulary in self.vocabularies_ for _ in vocabulary]
        text_names = [name for name, text_encoder in self.text_encoders_ for _ in text_encoder.center_]
        return [str(name) for name in (*continuous_names, *indicator_names, *categorical_names, *text_names)]

    def _count_one_hot_columns(self) -> int:
        return sum(len(vocabulary) for _, vocabulary in self.vocabularies_)

    def _fit_columns(self, table: ColumnCache, column_types: ColumnTypes, row_ids: np.ndarray | None) -> None:
        """Group the selected columns by type, and fit their vocabularies and text encoders."""
        frame = table.frame
        distinct_rows = select_distinct_rows(row_ids)
        for name in select_columns(self.columns, frame.columns.tolist()):
            column_type = column_types[name]
            # An ID column that the user selected explicitly is encoded like any other.
            if column_type == "id" and self.columns is not None:
                column_type = infer_feature_type(frame[name])
            if column_type == "number":
                self.numeric_columns_.append(name)
            elif column_type == "date":
                self.date_columns_.append(name)
            elif column_type == "duration":
                self.duration_columns_ += (name,)
            elif column_type in ("category", "phrases"):
                codes, categories = table.factorize_column(name)
                vocabulary = self._build_vocabulary(count_categories(codes[distinct_rows], categories))
                if vocabulary:
                    self.vocabularies_.append((name, vocabulary))
            if column_type in TEXT_TYPES:
                text_encoder = LSAEncoder().fit(frame[name], row_ids=row_ids)
                self.text_encoders_ += ((name, text_encoder),)

    def _build_vocabulary(self, category_counts: pd.Series) -> dict[str, int]:
        """Assign indices to the most frequent categories that occur in `MIN_ROW_COUNT` distinct rows.

        Of a column whose values are nearly unique, only the missing value "" is a category.
        """
        if len(category_counts) == 1:
            return {}
        # The counts are sorted by category, so that of "" is the first.
        value_counts = category_counts.to_numpy()[1:]
        if has_nearly_unique_values(value_counts, value_counts.sum()):
            category_counts = category_counts[[""]]
        is_repeated = category_counts >= MIN_ROW_COUNT
        frequent_categories = category_counts[is_repeated].nlargest(self.max_categories).index
        return {category: index for index, category in enumerate(frequent_categories)}

    def _fit_projection(self, X: Any) -> np.ndarray:
        """Set `sparse_column_indices_` to the selected nonzero columns, and return their projection matrix.

        The SVD runs on max-abs scaled columns, so that it does not depend on their units.
        """
        X = replace_non_finite(X)
        max_abs = abs(X).max(axis=0).toarray()
        selected_indices = select_columns(self.columns, list(range(X.shape[1])))
        self.sparse_column_indices_ = np.intersect1d(selected_indices, np.flatnonzero(max_abs)).astype(int)
        if len(self.sparse_column_indices_) <= MAX_SPARSE_COMPONENTS:
            return np.eye(len(self.sparse_column_indices_))
        scaling = sparse.diags_array(1 / max_abs[self.sparse_column_indices_])
        _, _, components = randomized_svd(
            X[:, self.sparse_column_indices_] @ scaling, MAX_SPARSE_COMPONENTS, random_state=0
        )
        return scaling @ components.T

    def _fit_scaler(self, values: np.ndarray) -> None:
        is_finite = np.isfinite(values)
        if self.robust:
            self.center_, scale = _compute_median_and_scale(values, is_finite)
        else:
            self.center_, scale = _compute_mean_and_std(values, is_finite)
        maximum = values.max(axis=0, where=is_finite, initial=-np.inf)
        minimum = values.min(axis=0, where=is_finite, initial=np.inf)
        # A constant column gets the factor 0, even if rounding errors make its scale positive.
        self.inverse_scale_ = np.divide(
            1, scale, out=np.zeros_like(scale), where=(maximum > minimum) & (scale > 0)
        )
        self.missing_indicator_indices_ = np.flatnonzero(is_finite.any(axis=0) & ~is_finite.all(axis=0))

    def _get_continuous_features(self, table: ColumnCache) -> np.ndarray:
        """Return the unscaled numeric, date and duration features, or the SVD components, as float64."""
        if self.projection_ is not None:
            return replace_non_finite(table.X)[:, self.sparse_column_indices_] @ self.projection_
        if sparse.issparse(table.X):
            # The encoder was fitted on a dense table of this width, so densifying is affordable.
            table = ColumnCache(sparse.csr_array(table.X).toarray())
        dates = [table.get_date_features(name) for name in self.date_columns_]
        durations = [table.get_duration_seconds(name) for name in self.duration_columns_]
        return np.column_stack([table.get_numeric_values(self.numeric_columns_), *dates, *durations])


def _compute_mean_and_std(values: np.ndarray, is_finite: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = np.maximum(is_finite.sum(axis=0), 1)
    values = values.clip(-MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE)
    mean = values.sum(axis=0, where=is_finite) / counts
    variance = np.square(values - mean).sum(axis=0, where=is_finite) / counts
    return mean, np.sqrt(variance)


def _compute_median_and_scale(values: np.ndarray, is_finite: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute each column's median and a robust estimate of its standard deviation.

    The estimate excludes values that equal the median, because a column may be mostly zeros.
    """
    median = np.zeros(values.shape[1])
    scale = np.zeros(values.shape[1])
    for index in np.flatnonzero(is_finite.any(axis=0)):
        column = values[is_finite[:, index], index]
        median[index] = np.median(column)
        deviations = abs(column[column != median[index]] - median[index])
        if len(deviations):
            scale[index] = np.quantile(deviations, ROBUST_SCALE_QUANTILE, method="lower")
    return median, scale


def replace_non_finite(X: Any) -> sparse.csr_array:
    """Return a float64 CSR copy of `X` in which NaN and infinity are replaced by zero."""
    X = sparse.csr_array(X, dtype=float, copy=True)
    np.nan_to_num(X.data, copy=False, posinf=0, neginf=0)
    return X


def select_columns(columns: list[Any] | None, names: list[Any]) -> list[Any]:
    """Resolve `columns`, which may be positions or a mask, to a list of `names`. None selects all."""
    if columns is None:
        return names
    is_mask = len(columns) == len(names) and all(isinstance(key, bool) for key in columns)
    if is_mask:
        return list(compress(names, columns))
    unknown_keys = [key for key in columns if key not in names and key not in range(len(names))]
    if unknown_keys:
        raise ValueError(
            f"features names {unknown_keys}, which X does not have. Its columns are {names[:20]}."
        )
    return [key if key in names else names[key] for key in columns]
