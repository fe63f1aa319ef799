"""Detection, by their values, of row numbers and of the table's IDs under unknown column names."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from dynens.data import output_names
from dynens.data.join_table import JoinTable, align_file_by_position
from dynens.data.raw_rows import RawRows
from dynens.data.roles import has_no_fractions

# With fewer rows, labels or counts are too often a permutation of the row numbers by chance.
_MIN_ROW_COUNT = 5


def find_identifier_columns(table: JoinTable, file: RawRows, names: Iterable[str]) -> dict[str, bool]:
    """Return those of `names` that are a permutation of the row numbers or of an ID column of the table.

    Returns:
        For each such column, whether its order agrees with a match by position.
    """
    names = [
        name
        for name in names
        if not (output_names.has_output_word(name) or output_names.is_run_name(name))
        and not output_names.is_row_number_name(name)
        and has_no_fractions(file.raw_table[name])
    ]
    alignment = align_file_by_position(table, file) if names and len(file) >= _MIN_ROW_COUNT else None
    if alignment is None:
        return {}
    table_indices = np.flatnonzero(alignment.indices >= 0)
    references = [
        table.rows.build_keys([name])[table_indices] for name in {*table.id_names, *table.row_number_names}
    ]
    references = [ids for ids in references if ids.nunique() >= _MIN_ROW_COUNT]
    for numbers in (np.arange(len(file)), table.rows.row_indices[table_indices]):
        references += [pd.Index(numbers + start).astype("str") for start in (0, 1)]

    is_ordered_by_name = {}
    for name in names:
        keys = file.build_keys([name])
        sorted_keys = keys.sort_values()
        matches = [ids for ids in references if keys[0] in ids and sorted_keys.equals(ids.sort_values())]
        if matches:
            is_ordered_by_name[name] = any(map(keys.equals, matches))
    return is_ordered_by_name


def describe_permuted_identifier(file: RawRows, names: Iterable[str], outputs: pd.DataFrame) -> str:
    """Return an error message for the first of the permuted columns `names` that does not rank `outputs`."""
    for name in names:
        ranks = pd.to_numeric(file.get_strings(name), errors="coerce")
        sorted_columns = [column for _, column in outputs.iloc[ranks.argsort()].items()]
        is_rank = not ranks.hasnans and any(
            column.nunique() > 2 and (column.is_monotonic_increasing or column.is_monotonic_decreasing)
            for column in sorted_columns
        )
        if not is_rank:
            return (
                f"{file.path.name!r} cannot be matched to the table by position: its {name!r} has the row "
                "numbers or the table's IDs in another order. Give both files an ID column with the same "
                f"name, or remove {name!r} if it does not identify the rows."
            )
    return ""
