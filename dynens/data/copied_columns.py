"""Comparison of a table's columns with their copies in a file of predictions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from dynens.data.parsing import MAX_QUOTED_LENGTH
from dynens.data.raw_rows import RawRows, find_differences

# A copy confirms an alignment if a random one would contradict it in at least this many rows.
_MIN_CHANCE_DIFFERENCES = 5
# Edits explain at most this fraction of the differences that a random alignment would give.
_MAX_EDITED_FRACTION = 0.1
_MIN_ROWS_PER_CODE = 5
# In standard deviations of the target.
_MAX_COPY_ERROR = 1e-3


class CopiedColumn(NamedTuple):
    """A column that a table and a file of predictions both have."""

    table_name: str
    file_name: str
    is_class_label: bool = False


@dataclass
class Comparison:
    """The result of comparing one copied column under one alignment.

    Attributes:
        difference_count: the number of rows that differ.
        chance_count: the same number under a random alignment.
        description: a clause that quotes the first difference, or "" if there is none.
    """

    difference_count: int
    chance_count: int
    description: str = ""

    @property
    def is_confirmation(self) -> bool:
        return not self.difference_count and self.chance_count >= _MIN_CHANCE_DIFFERENCES

    @property
    def has_few_differences(self) -> bool:
        return self.difference_count <= _MAX_EDITED_FRACTION * self.chance_count


def compare_column(table: RawRows, file: RawRows, column: CopiedColumn, indices: np.ndarray) -> Comparison:
    """Compare `column` in the table and the file. `indices` is the file's row for each row, or -1."""
    table_indices = np.flatnonzero(indices >= 0)
    file_indices = indices[table_indices]
    strings = table.get_strings(column.table_name).iloc[table_indices]
    copied_strings = file.get_strings(column.file_name).iloc[file_indices]
    values = strings
    copied_values = copied_strings
    is_different = find_differences(values, copied_values)
    if is_different.any():
        values, copied_values = _parse_comparable_values(table, file, column)
        values = values.iloc[table_indices]
        copied_values = copied_values.iloc[file_indices]
        if column.is_class_label:
            copied_values = _decode_labels(values, copied_values)
        is_different = find_differences(values, copied_values)

    permutation = np.random.default_rng(0).permutation(len(values))
    chance_count = int(find_differences(values, copied_values.iloc[permutation]).sum())
    if not is_different.any():
        return Comparison(0, chance_count)
    index = int(is_different.argmax())
    cell = strings.iloc[index][:MAX_QUOTED_LENGTH]
    copied_cell = copied_strings.iloc[index][:MAX_QUOTED_LENGTH]
    description = (
        f"its {column.file_name!r} differs from the table's {column.table_name!r} in "
        f"{is_different.sum():,} of {len(values):,} rows, first in data row {table_indices[index] + 1:,} "
        f"({copied_cell!r} for {cell!r})"
    )
    return Comparison(int(is_different.sum()), chance_count, description)


def _parse_comparable_values(
    table: RawRows, file: RawRows, column: CopiedColumn
) -> tuple[pd.Series, pd.Series]:
    """Return both columns as floats if both are numeric, and otherwise as normalized strings."""
    if not column.is_class_label:
        values = table.get_values(column.table_name)
        copied_values = file.get_values(column.file_name)
        if values.dtype.kind == copied_values.dtype.kind == "f":
            return values, copied_values
    return table.normalize_cells(column.table_name), file.normalize_cells(column.file_name)


def _decode_labels(labels: pd.Series, codes: pd.Series) -> pd.Series:
    """Translate a copy that has other names for the classes, such as 0 and 1, if they map one to one."""
    pairs = pd.DataFrame({"label": labels.array, "code": codes.array}).dropna().drop_duplicates()
    is_one_to_one = pairs["label"].is_unique and pairs["code"].is_unique
    has_other_names = set(pairs["label"]) != set(pairs["code"])
    if is_one_to_one and has_other_names and len(labels) >= _MIN_ROWS_PER_CODE * len(pairs):
        return codes.map(pairs.set_index("code")["label"]).astype("str")
    return codes


def is_target_copy(table: RawRows, file: RawRows, column: CopiedColumn, indices: np.ndarray) -> bool:
    """Return whether the file's column has the target's value in every matched row that has both."""
    is_matched = indices >= 0
    values, copied_values = _parse_comparable_values(table, file, column)
    values = values[is_matched]
    copied_values = copied_values.iloc[indices[is_matched]]
    has_both = values.notna().to_numpy() & copied_values.notna().to_numpy()
    if values.dtype.kind == "f":
        return is_numeric_copy(values[has_both].to_numpy(), copied_values[has_both].to_numpy())
    return bool(has_both.any()) and not find_differences(values, copied_values).any()


def is_numeric_copy(values: np.ndarray, copied_values: np.ndarray) -> bool:
    """Return whether two arrays differ only by rounding, relative to the spread of `values`."""
    return len(values) > 1 and bool((abs(values - copied_values) <= _MAX_COPY_ERROR * values.std()).all())
