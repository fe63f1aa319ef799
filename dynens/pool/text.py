"""The strong pool's learner for tables with text columns."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from dynens.pool.preprocessing import LearnerPreprocessor, compress_tails
from dynens.pool.strong import SingleThreadedLearner
from dynens.preprocessing.column_cache import ColumnCache
from dynens.preprocessing.distinct_rows import compute_row_ids
from dynens.preprocessing.tfidf import TfidfEncoder
from dynens.splits import Folds
from dynens.validation.column_types import TEXT_TYPES, ColumnTypes, as_frame, take_rows

MAX_VOCABULARY_SIZE = 50_000
MAX_COEFFICIENTS = 2_000_000
MAX_TABULAR_FEATURES = 256
# The scale of a standardized tabular feature, relative to the unit-norm TF-IDF vectors.
TABULAR_FEATURE_SCALE = 0.2
TABULAR_TAIL_THRESHOLD = 3


class TextLearner(SingleThreadedLearner):
    """A linear model on the TF-IDF of word unigrams and bigrams, and on the tabular features."""

    relative_class_cost = 10

    def _make_preprocessor(self, X: Any) -> Any:
        return TextPreprocessor(min(MAX_VOCABULARY_SIZE, MAX_COEFFICIENTS // self._n_outputs))


class TextPreprocessor(BaseEstimator):
    """A preprocessor that converts a table to a sparse matrix of TF-IDF and tabular features.

    Args:
        max_terms: the total vocabulary size, which is divided equally between the text columns.
    """

    def __init__(self, max_terms: int) -> None:
        self.max_terms = max_terms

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
        train_frame = as_frame(take_rows(X, train_indices))
        text_columns = [name for name, column_type in column_types.items() if column_type in TEXT_TYPES]
        row_ids = compute_row_ids(folds.duplicate_ids, targets)[train_indices]
        self.text_encoders_ = []
        for name in text_columns:
            encoder = TfidfEncoder(self.max_terms // len(text_columns), use_bigrams=True)
            self.text_encoders_.append((name, encoder.fit(train_frame[name], row_ids=row_ids)))

        self.tabular_preprocessor_ = LearnerPreprocessor(
            max_features=MAX_TABULAR_FEATURES, target_encoding=True
        )
        tabular_features = self.tabular_preprocessor_.fit_transform(
            X, targets, sample_weight, train_indices, folds, column_types, encodes_text=False
        )
        return self._assemble_features(train_frame, tabular_features)

    def transform(self, table: ColumnCache) -> Any:
        return self._assemble_features(table.frame, self.tabular_preprocessor_.transform(table))

    def _assemble_features(self, frame: Any, tabular_features: np.ndarray) -> Any:
        text_features = [encoder.transform(frame[name]) for name, encoder in self.text_encoders_]
        scaled_features = TABULAR_FEATURE_SCALE * compress_tails(tabular_features, TABULAR_TAIL_THRESHOLD)
        return sparse.hstack([*text_features, sparse.csr_array(scaled_features)], format="csr")
