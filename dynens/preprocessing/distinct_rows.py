"""Identification of distinct rows, so that an encoder does not store a value because its row is repeated."""

import numpy as np
import pandas as pd

# The number of distinct rows in which a term or a category must occur to enter a vocabulary.
MIN_ROW_COUNT = 2
# In a table with fewer distinct rows, equal rows are repeated observations of a few categories.
MIN_DISTINCT_ROWS = 33


def compute_row_ids(duplicate_ids: np.ndarray | None, targets: np.ndarray) -> np.ndarray:
    """Return (n,) IDs that rows share if they are duplicates and have the same target.

    Args:
        duplicate_ids: (n,) as in `Folds`. None: there are no duplicates.
        targets: (n,) or (n, n_targets).
    """
    if duplicate_ids is None or len(pd.unique(duplicate_ids)) < MIN_DISTINCT_ROWS:
        return np.arange(len(targets))
    keys = pd.DataFrame(np.column_stack([duplicate_ids, targets]))
    return keys.groupby(list(keys), sort=False).ngroup().to_numpy()


def select_distinct_rows(row_ids: np.ndarray | None) -> np.ndarray | slice:
    """Return an indexer of the first row with each of the (n,) `row_ids`, or of all rows if it is None.

    >>> select_distinct_rows(np.array([4, 7, 4]))
    array([ True,  True, False])
    """
    return slice(None) if row_ids is None else ~pd.Index(row_ids).duplicated()
