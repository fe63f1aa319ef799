"""Alignment of rows on row numbers, as caret, tidymodels and pandas write them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dynens.data.join_table import Alignment, JoinTable, align_by_position
from dynens.data.output_names import is_metadata_name, is_one_based_name, is_row_number_name
from dynens.data.raw_rows import RawRows
from dynens.data.row_keys import (
    align_by_keys,
    describe_duplicates,
)
from dynens.validation.column_types import is_id_name


def select_row_number_column(table: JoinTable, file: RawRows, shared_names: dict[str, str]) -> str | None:
    """Return the most informative column of row numbers. R's `write.csv` adds a counter to `rowIndex`."""
    names = [name for name in file.names if is_row_number_name(name) and name not in shared_names.values()]
    names.sort(key=lambda name: (is_one_based_name(name), not _is_counter(_parse_row_numbers(file, name))))
    return names[-1] if names else None


def _parse_row_numbers(file: RawRows, name: str) -> pd.Index:
    return pd.Index(pd.to_numeric(file.get_strings(name), errors="coerce"))


def _is_counter(numbers: pd.Index) -> bool:
    return numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def iter_row_number_alignments(table: JoinTable, file: RawRows, name: str) -> Iterator[Alignment]:
    """Yield the readings of the column `name`: as the table's index labels, its IDs or its positions."""
    if not file.build_keys([name]).is_unique:
        return
    numbers = _parse_row_numbers(file, name)
    is_counter = _is_counter(numbers)
    basis = f"the row numbers in {name!r}"
    label_names = table.row_number_names
    if is_one_based_name(name):
        label_names = list(filter(is_one_based_name, label_names))
    label_alignments = [
        Alignment(align_by_keys(table, file, [label_name], [name]).indices, basis)
        for label_name in label_names
        if table.rows.build_keys([label_name]).is_unique
    ]
    complete_alignments = [
        alignment for alignment in label_alignments if (alignment.indices[table.required_indices] >= 0).all()
    ]
    objection = ""
    positions = np.arange(len(table.rows))
    is_permuted = any((alignment.indices != positions).any() for alignment in complete_alignments)
    if is_counter and is_permuted and len(file) == len(table.rows):
        objection = (
            f"{file.path.name!r} and the table have the same row numbers in different orders, so its rows "
            "may match by number or by position. Add an ID column to both, or the target to that file."
        )
    for alignment in complete_alignments:
        alignment.objection = objection
        alignment.is_default = True
        yield alignment

    # An index may also hold the table's IDs, unless it was reset to a counter.
    for id_name in [] if is_one_based_name(name) else table.id_names:
        indices = align_by_keys(table, file, [id_name], [name]).indices
        if table.rows.build_keys([id_name]).is_unique and (indices[table.required_indices] >= 0).all():
            yield Alignment(indices, f"the IDs in {name!r}", objection=objection, is_default=not is_counter)

    is_range = not numbers.hasnans and np.array_equal(numbers.sort_values() - numbers.min(), range(len(file)))
    position_alignment = align_by_position(table, len(file))
    if is_one_based_name(name):
        is_sortable = is_range and numbers.min() == 1
    else:
        # The index of filtered rows has gaps. Beside the table's own identifiers, gaps suggest other rows.
        allows_missing_numbers = len(file) == len(table.rows) and not (table.id_names or label_names)
        is_sortable = is_range or (allows_missing_numbers and not numbers.hasnans)
    if is_sortable and position_alignment:
        indices = position_alignment.indices
        indices = np.where(indices < 0, -1, numbers.argsort()[indices])
        yield Alignment(indices, basis, objection=objection, is_default=is_one_based_name(name))
        if not (is_counter or is_one_based_name(name)):
            # The table may have been shuffled like the file, and saved without its index.
            yield position_alignment

    # The file covers only some rows. A counter may have been reset, and an index may start at 0 or 1.
    objection = describe_unmatched_identifier(table, file, {}, name)
    for alignment in label_alignments:
        if (alignment.indices >= 0).sum() == len(file) < len(table.rows):
            alignment.objection = objection if is_counter else ""
            yield alignment
    for start in [1] if is_one_based_name(name) else [0, 1]:
        table_numbers = pd.Index(table.rows.row_indices + start)
        if numbers.is_unique and numbers.isin(table_numbers).all():
            indices = numbers.get_indexer(table_numbers)
            yield Alignment(indices, basis, objection="" if is_one_based_name(name) else objection)


def describe_unmatched_identifier(
    table: JoinTable, file: RawRows, shared_names: dict[str, str], row_number_name: str | None
) -> str:
    """Return an error message if the file has row numbers or IDs that the table lacks, or else ""."""
    if row_number_name:
        row_numbers = file.build_keys([row_number_name])
        if any(row_numbers.equals(table.rows.build_keys([name])) for name in table.row_number_names):
            return ""
        is_invalid = _parse_row_numbers(file, row_number_name).isna()
        if 0 < 2 * is_invalid.sum() < len(file):
            return (
                f"In {file.path.name!r}, {row_number_name!r} has {row_numbers[is_invalid][0]!r} in data row "
                f"{is_invalid.argmax() + 1:,}, which is not a row number. Correct or delete that row."
            )
        return describe_duplicates(JoinTable(file, [], []), file, [], [row_number_name]) or (
            f"The {len(file):,} row numbers in {row_number_name!r} of {file.path.name!r} do not identify "
            f"the table's {len(table.rows):,} rows. Add an ID column to both, or the target to that file."
        )
    for name in file.names:
        is_unshared_id = is_id_name(name) and name not in shared_names.values() and not is_metadata_name(name)
        if is_unshared_id and (len(file) == 1 or file.get_strings(name).nunique() > 1):
            return (
                f"{file.path.name!r} has the ID {name!r}, but the table does not. "
                "Use the same ID column name in both."
            )
    return ""
