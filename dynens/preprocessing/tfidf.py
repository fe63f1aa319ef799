"""Encoders for free text. Their fitted state consists of arrays, which save and load quickly."""

import unicodedata
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.utils.extmath import randomized_svd

from dynens.preprocessing.distinct_rows import MIN_ROW_COUNT, select_distinct_rows
from dynens.splits import draw_random_indices
from dynens.validation.column_types import UNSEGMENTED_SCRIPTS, take_rows

# The number of characters that are read of one text is in this range, and is the highest at which the
# training texts together stay within a budget. Half of them are read from each end of a longer text.
TEXT_LENGTH_LIMIT_RANGE = (10_000, 1_000_000)
TFIDF_CHARACTER_BUDGET = 50_000_000
MAX_TFIDF_SAMPLES = 50_000
N_HASH_BUCKETS = 2**30

# This budget is lower, because each learner of a pool fits its own LSA.
LSA_CHARACTER_BUDGET = 5_000_000
MAX_LSA_SAMPLES = 5000
MAX_LSA_TERMS = 2000
N_LSA_COMPONENTS = 12
# The components of one text column together have the variance of this many standardized columns.
LSA_TOTAL_VARIANCE = 2
MIN_VARIANCE = 1e-6

# A token is a word, a punctuation mark, or one character of a script without word separators.
_TOKEN_PATTERN = rf"[^\W{UNSEGMENTED_SCRIPTS}]+|\S"


@dataclass(eq=False, repr=False)
class TfidfEncoder(BaseEstimator):
    """A TF-IDF encoder of hashed terms, with sublinear term frequency, smoothed IDF and L2 normalization.

    Args:
        max_features: the maximum vocabulary size. A term must occur in `MIN_ROW_COUNT` distinct rows.
        use_bigrams: whether the terms include bigrams as well as single tokens.

    Attributes:
        term_hashes_: (n_terms,) sorted hashes of the vocabulary.
        idf_: (n_terms,) inverse document frequencies.
        head_length_, tail_length_: the number of characters that are read at the start and the end of a text.

    >>> texts = pd.Series(["Red wine", "red, RED rose", "white wine"])
    >>> np.sort(TfidfEncoder(10).fit(texts).transform(texts).toarray()).round(2)
    array([[0.71, 0.71],
           [0.  , 1.  ],
           [0.  , 1.  ]])
    """

    max_features: int
    use_bigrams: bool = False

    def fit(
        self,
        column: pd.Series,
        *,
        row_ids: np.ndarray | None = None,
        character_budget: float = TFIDF_CHARACTER_BUDGET,
    ) -> Self:
        """Fit the vocabulary.

        Args:
            row_ids: (n,) the result of `compute_row_ids`. None: all rows are distinct.
            character_budget: the number of characters to read of all texts in `column` together.
        """
        self.head_length_ = _compute_length_limit(column, character_budget) // 2
        self.tail_length_ = self.head_length_
        sample_indices = draw_random_indices(len(column), MAX_TFIDF_SAMPLES)
        distinct_indices = sample_indices[select_distinct_rows(take_rows(row_ids, sample_indices))]
        counts = self._count_terms(column.iloc[distinct_indices])
        hashes, document_counts = np.unique(counts.indices, return_counts=True)
        n_terms = min(self.max_features, (document_counts >= MIN_ROW_COUNT).sum())
        selected_indices = np.sort(np.argsort(-document_counts, kind="stable")[:n_terms])
        self.term_hashes_ = hashes[selected_indices]
        self.idf_ = 1 + np.log((1 + len(distinct_indices)) / (1 + document_counts[selected_indices]))
        return self

    def transform(self, column: pd.Series) -> sparse.csr_array:
        counts = self._count_terms(column).tocoo()
        term_indices = np.searchsorted(self.term_hashes_, counts.col)
        # The padding is for hashes that sort after the entire vocabulary.
        is_in_vocabulary = np.pad(self.term_hashes_, (0, 1), constant_values=-1)[term_indices] == counts.col
        row_indices = counts.row[is_in_vocabulary]
        term_indices = term_indices[is_in_vocabulary].astype(row_indices.dtype)
        tfidf = (1 + np.log(counts.data[is_in_vocabulary])) * self.idf_[term_indices]
        row_norms = np.sqrt(np.bincount(row_indices, tfidf**2))
        tfidf /= row_norms[row_indices]
        return sparse.csr_array(
            (tfidf, (row_indices, term_indices)), shape=(len(column), len(self.term_hashes_))
        )

    def _count_terms(self, column: pd.Series) -> sparse.csr_matrix:
        """Return (n, N_HASH_BUCKETS) term counts. A missing text has no terms."""
        vectorizer = HashingVectorizer(
            preprocessor=self._normalize_text,
            token_pattern=_TOKEN_PATTERN,
            ngram_range=(1, 2) if self.use_bigrams else (1, 1),
            n_features=N_HASH_BUCKETS,
            alternate_sign=False,
            norm=None,
        )
        return vectorizer.transform(column.astype("str").fillna("").tolist())

    def _normalize_text(self, text: str) -> str:
        if len(text) > self.head_length_ + self.tail_length_:
            tail_start = len(text) - self.tail_length_
            text = f"{text[: self.head_length_]} {text[tail_start:]}"
        return unicodedata.normalize("NFKC", text).casefold()


def _compute_length_limit(column: pd.Series, character_budget: float) -> int:
    """Return the highest limit on a text's length at which the total length is within `character_budget`.

    >>> _compute_length_limit(pd.Series(["a" * 1000, "b" * 30_000, "c" * 90_000]), 41_000)
    20000
    """
    min_limit, max_limit = TEXT_LENGTH_LIMIT_RANGE
    lengths = np.sort(column.astype("str").fillna("").str.len().to_numpy())
    limits = np.append(0, lengths)
    # With each of `limits`, the shorter texts count in full, and the others up to the limit.
    total_lengths = limits.cumsum() + limits * np.arange(len(lengths), -1, -1)
    limit = np.interp(character_budget, total_lengths, limits, right=max_limit)
    return int(np.clip(limit, min_limit, max_limit))


class LSAEncoder(BaseEstimator):
    """Latent semantic analysis: a truncated SVD of TF-IDF features, scaled to `LSA_TOTAL_VARIANCE`.

    Attributes:
        tfidf_: the fitted `TfidfEncoder`.
        projection_: (n_terms, n_components) scaled singular vectors.
        center_: (n_components,) mean of the projected training texts.
    """

    def fit(self, column: pd.Series, *, row_ids: np.ndarray | None = None) -> Self:
        """Fit on a subsample of `column`. `row_ids` is as in `TfidfEncoder.fit`."""
        sample_indices = draw_random_indices(len(column), MAX_LSA_SAMPLES)
        sample_budget = LSA_CHARACTER_BUDGET * len(sample_indices) / len(column)
        column = column.iloc[sample_indices]
        self.tfidf_ = TfidfEncoder(MAX_LSA_TERMS).fit(
            column, row_ids=take_rows(row_ids, sample_indices), character_budget=sample_budget
        )
        tfidf = self.tfidf_.transform(column)
        if tfidf.shape[1]:
            _, _, components = randomized_svd(tfidf, N_LSA_COMPONENTS, n_iter=4, random_state=0)
        else:
            components = np.empty((0, 0))
        embeddings = tfidf @ components.T
        scale = (LSA_TOTAL_VARIANCE / max(embeddings.var(axis=0).sum(), MIN_VARIANCE)) ** 0.5
        self.projection_ = components.T * scale
        self.center_ = embeddings.mean(axis=0) * scale
        return self

    def transform(self, column: pd.Series) -> np.ndarray:
        return self.tfidf_.transform(column) @ self.projection_ - self.center_
