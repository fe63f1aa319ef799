"""The table to which files of predictions are joined, and an alignment of a file's rows with it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dynens.data.output_names import is_row_number_name
from dynens.data.raw_rows import RawRows


@dataclass
class JoinTable:
    """The table to which outputs are joined.

    Attributes:
        id_names: the ID and group columns.
        feature_names: the feature columns, whose copies in a file must agree with them.
        labeled_indices: the rows that have a target in training, and None at prediction.
        join_keys: at prediction, the columns on which the training files were joined.
    """

    rows: RawRows
    id_names: list[str]
    feature_names: list[str]
    labeled_indices: np.ndarray | None = None
    join_keys: list[str] = field(default_factory=list)

    @property
    def required_indices(self) -> np.ndarray:
        """The rows that need outputs."""
        return np.arange(len(self.rows)) if self.labeled_indices is None else self.labeled_indices

    @property
    def row_number_names(self) -> list[str]:
        return [
            name for name in self.rows.names if is_row_number_name(name) and name not in self.feature_names
        ]


@dataclass
class Alignment:
    """A file's row for each row of the table.

    Attributes:
        indices: (n,) indices into the file's rows, with -1 where it has none.
        basis: what the rows are matched on, as it appears in a message.
        keys: the table's columns on which the rows are matched, if any.
        objection: if not empty, the error message unless a copied column confirms the alignment.
        is_default: whether it is used if another alignment is possible too, and the target favors neither.
    """

    indices: np.ndarray
    basis: str
    keys: list[str] = field(default_factory=list)
    objection: str = ""
    is_default: bool = False
    notes: list[str] = field(default_factory=list)


def align_by_position(table: JoinTable, row_count: int) -> Alignment | None:
    """Match `row_count` rows in order to all rows or to the labeled ones. Return None if neither fits."""
    if row_count == len(table.rows):
        return Alignment(np.arange(row_count), "position")
    if row_count != len(table.required_indices):
        return None
    indices = np.full(len(table.rows), -1)
    indices[table.required_indices] = np.arange(row_count)
    return Alignment(indices, "position")


def align_file_by_position(table: JoinTable, file: RawRows) -> Alignment | None:
    """Match the rows in order, where an empty row of `file` is a missing output.

    Return None if the row counts do not fit. Empty rows at the end of `file` may be counted or not, so the
    result is also None if both counts fit in different ways.
    """
    table_indices = table.rows.row_indices
    file_indices = pd.Index(file.row_indices)
    candidates = []
    for row_count in {file_indices[-1] + 1, len(file) + len(file.empty_indices)}:
        if row_count == table_indices[-1] + 1:
            candidates.append(file_indices.get_indexer(pd.Index(table_indices)))
        elif alignment := align_by_position(table, row_count):
            candidates.append(file_indices.get_indexer(pd.Index(alignment.indices)))
    if not candidates:
        # In a file with several columns, an empty row may also be a separator.
        return align_by_position(table, len(file)) if len(file.names) > 1 else None
    return Alignment(candidates[0], "position") if np.array_equal(candidates[0], candidates[-1]) else None
