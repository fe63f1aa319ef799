"""Finding the column that identifies near-duplicates, so that the verdict can suggest it as `groups`."""

from typing import Any

import numpy as np
import pandas as pd

from dynens.validation.column_types import factorize_as_strings

MIN_GROUP_COLUMN_AGREEMENT = 0.8


def find_group_column(X: Any, cluster_ids: np.ndarray) -> str | None:
    """Return the text or integer column of `X` that best matches the near-duplicate clusters, if any does.

    Args:
        cluster_ids: (n,) the near-duplicate cluster of each row.
    """
    if not isinstance(X, pd.DataFrame):
        return None
    n_samples = len(cluster_ids)
    match_scores = {}
    for name, column in X.items():
        if column.dtype.kind == "f" and (column.dropna() % 1 != 0).any():
            continue
        codes = factorize_as_strings(column)[0]
        n_combinations = len(pd.unique(codes * n_samples + cluster_ids))
        # 1 if the column is constant within each cluster.
        completeness = (n_samples - n_combinations) / (n_samples - len(pd.unique(cluster_ids)))
        # 1 if each of the column's values occurs in only one cluster.
        homogeneity = len(pd.unique(codes)) / n_combinations
        if min(completeness, homogeneity) > MIN_GROUP_COLUMN_AGREEMENT:
            # A non-numeric column wins a tie.
            is_non_numeric = column.dtype.kind not in "fiu"
            match_scores[str(name)] = (completeness * homogeneity, is_non_numeric)
    return max(match_scores, key=match_scores.__getitem__, default=None)
