"""Detection of rows with equal features, as in an export that was appended to itself."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dynens.validation.column_types import as_frame

# A larger group of equal rows than both limits is a frequent value that new data will have too.
MAX_GROUP_FRACTION = 0.1
MAX_GROUP_SIZE = 10

# The rows of a sparse matrix are compared by one random projection for each block of columns.
N_SPARSE_BLOCKS = 32

# A key column has at least these fractions of distinct values: among all rows, and among the distinct rows.
MIN_KEY_FRACTION = 0.25
MIN_KEY_DISTINCT_FRACTION = 0.9
MAX_DISCRETE_CARDINALITY = 20
MAX_MERGE_CANDIDATES = 8
MIN_SAMPLES_PER_MERGED_CATEGORY = 20


def find_duplicate_groups(X: Any, ignored_columns: Iterable[Any] = ()) -> np.ndarray | None:
    """Return (n,) group IDs that duplicate rows share, or None if there are no more than chance explains.

    Args:
        ignored_columns: columns in which duplicates may differ, such as IDs.

    >>> find_duplicate_groups(np.array([[0.3, 1.7], [2.4, 0.1], [0.3, 1.7], [5.9, 0.8]]))
    array([0, 1, 0, 3])
    >>> find_duplicate_groups(np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 10)) is None
    True
    """
    frame = _project_sparse(X) if sparse.issparse(X) else as_frame(X).drop(columns=list(ignored_columns))
    if frame.columns.empty:
        return None
    n_samples = len(frame)
    first_indices = _find_first_occurrences(_iter_column_codes(frame), n_samples)
    n_duplicates = _count_later_occurrences(first_indices)
    if not n_duplicates or _is_explained_by_chance(frame, n_duplicates):
        return None
    group_sizes = np.bincount(first_indices)[first_indices]
    is_frequent = group_sizes > max(MAX_GROUP_FRACTION * n_samples, MAX_GROUP_SIZE)
    return np.where(is_frequent, np.arange(n_samples), first_indices)


def count_duplicates(frame: pd.DataFrame) -> int:
    """Count the rows that equal an earlier row."""
    return _count_later_occurrences(_find_first_occurrences(_iter_column_codes(frame), len(frame)))


def _is_explained_by_chance(frame: pd.DataFrame, n_duplicates: int) -> bool:
    """Return whether at least half as many duplicates remain after permuting the columns independently."""
    n_samples = len(frame)
    min_key_cardinality = max(
        MIN_KEY_FRACTION * n_samples, MIN_KEY_DISTINCT_FRACTION * (n_samples - n_duplicates)
    )
    variables: list[np.ndarray] = []
    for codes, (_, column) in zip(_iter_column_codes(frame), frame.items()):
        cardinality = _get_cardinality(codes)
        if cardinality >= min_key_cardinality:
            # This column alone distinguishes the rows, and has too many values to be categorical.
            return False
        if column.dtype.kind == "f" and cardinality > MAX_DISCRETE_CARDINALITY and (column % 1).any():
            # A continuous column is never merged.
            variables.append(codes)
        else:
            _merge_or_append(codes, variables)
    permuted_variables = map(np.random.default_rng(0).permutation, variables)
    n_chance_duplicates = _count_later_occurrences(_find_first_occurrences(permuted_variables, n_samples))
    return n_chance_duplicates >= n_duplicates / 2


def _merge_or_append(codes: np.ndarray, variables: list[np.ndarray]) -> None:
    """Merge `codes` into one of `variables` if they form one categorical variable; otherwise append it.

    One-hot columns form one variable, and so do a code and its name. They must be permuted together.
    """
    n_samples = len(codes)
    for index in reversed(range(len(variables))[-MAX_MERGE_CANDIDATES:]):
        joint_codes = _combine_codes(variables[index], codes)
        joint_cardinality = _get_cardinality(joint_codes)
        marginal_cardinality = max(_get_cardinality(variables[index]), _get_cardinality(codes))
        is_dependent = joint_cardinality < 2 * marginal_cardinality
        max_cardinality = n_samples / MIN_SAMPLES_PER_MERGED_CATEGORY if is_dependent else n_samples**0.25
        if joint_cardinality <= max_cardinality:
            variables[index] = joint_codes
            return
    variables.append(codes)


def _find_first_occurrences(columns: Iterable[np.ndarray], n_samples: int) -> np.ndarray:
    """Return (n,) the index of the first row that equals each row.

    Stops reading `columns` once all rows are distinct.
    """
    first_indices = np.arange(n_samples)
    candidate_indices = np.arange(n_samples)
    codes = np.zeros(n_samples, dtype=int)
    for column in columns:
        codes = _combine_codes(codes, column[candidate_indices])
        is_duplicated = np.bincount(codes)[codes] > 1
        if not is_duplicated.any():
            return first_indices
        candidate_indices = candidate_indices[is_duplicated]
        codes = codes[is_duplicated]
    _, unique_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
    first_indices[candidate_indices] = candidate_indices[unique_indices][inverse]
    return first_indices


def _count_later_occurrences(first_indices: np.ndarray) -> int:
    return int((first_indices != np.arange(len(first_indices))).sum())


def _combine_codes(left_codes: np.ndarray, right_codes: np.ndarray) -> np.ndarray:
    """Return one consecutive code for each distinct pair of codes."""
    return pd.factorize(left_codes * _get_cardinality(right_codes) + right_codes)[0]


def _get_cardinality(codes: np.ndarray) -> int:
    return int(codes.max()) + 1


def _iter_column_codes(frame: pd.DataFrame) -> Iterator[np.ndarray]:
    for _, column in frame.items():
        # An object column may contain lists, which are unhashable.
        is_hashable = column.dtype.kind in "biufmM" or column.dtype in ("str", "category")
        yield pd.factorize(column if is_hashable else column.map(repr), use_na_sentinel=False)[0]


def _project_sparse(X: Any) -> pd.DataFrame:
    """Reduce each block of columns to a randomly weighted sum."""
    n_features = X.shape[1]
    coefficients = 1 + np.random.default_rng(0).random(n_features)
    feature_indices = np.arange(n_features)
    block_indices = feature_indices * min(n_features, N_SPARSE_BLOCKS) // n_features
    projection = sparse.csr_array((coefficients, (feature_indices, block_indices)))
    return pd.DataFrame((sparse.csr_array(X).sorted_indices() @ projection).toarray())
