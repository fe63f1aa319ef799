"""Alignment of rows on key columns, such as an ID and a month."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.join_table import Alignment, JoinTable
from dynens.data.output_names import is_fold_name
from dynens.data.raw_rows import RawRows
from dynens.data.roles import has_no_fractions
from dynens.utils.text import format_names

MAX_LISTED_IDS = 3


def select_keys(
    table: JoinTable, file: RawRows, shared_names: dict[str, str], id_names: list[str]
) -> list[str]:
    """Return `id_names`, plus the fewest shared columns, such as `month`, that make the rows unique."""
    if table.join_keys and all(name in shared_names for name in table.join_keys):
        return table.join_keys

    def count_duplicates(names: list[str]) -> int:
        if not names:
            return len(table.rows) + len(file)
        table_keys = table.rows.build_keys(names)
        file_keys = file.build_keys([shared_names[name] for name in names])
        return int(table_keys.duplicated().sum() + file_keys.duplicated().sum())

    keys = list(id_names)
    duplicate_count = count_duplicates(keys)
    if not duplicate_count:
        return keys
    candidates = [
        name
        for name in shared_names
        if name not in keys and not is_fold_name(name) and has_no_fractions(table.rows.raw_table[name])
    ]
    # Of two columns that serve equally, the one with fewer values is more likely a period than a measurement.
    candidates.sort(key=lambda name: table.rows.get_strings(name).nunique())
    while duplicate_count and candidates:
        counts = {name: count_duplicates([*keys, name]) for name in candidates}
        candidates = [name for name in candidates if counts[name] < duplicate_count]
        if candidates:
            best_name = min(candidates, key=counts.__getitem__)
            keys.append(best_name)
            candidates.remove(best_name)
            duplicate_count = counts[best_name]
    return keys


def describe_duplicates(table: JoinTable, file: RawRows, keys: list[str], source_keys: list[str]) -> str:
    """Return an error message if the keys repeat, and otherwise "". At prediction, the table's may repeat."""
    ids_by_file = [(file, file.build_keys(source_keys))]
    if table.labeled_indices is not None:
        ids_by_file.append((table.rows, table.rows.build_keys(keys)[table.labeled_indices]))
    for rows, ids in ids_by_file:
        if not ids.is_unique:
            return (
                f"In {rows.path.name!r}, the IDs {format_names(ids[ids.duplicated()].unique().tolist())} are "
                f"duplicated in {format_names(source_keys)}, so rows cannot be matched. Keep one row per ID, "
                "or add a column that makes the IDs unique. If these are repeated resamples, average them, "
                "or keep one repeat and one tuning candidate."
            )
    return ""


def align_by_keys(table: JoinTable, file: RawRows, keys: list[str], source_keys: list[str]) -> Alignment:
    """Match unique keys as they are written, and then the remaining ones regardless of spelling."""
    table_keys = table.rows.build_keys(keys)
    indices = _find_indices(table_keys, file.build_keys(source_keys))
    if (indices < 0).any() and len(np.unique(indices[indices >= 0])) < len(file):
        normalized_table_keys = table.rows.build_keys(keys, is_normalized=True)
        normalized_file_keys = file.build_keys(source_keys, is_normalized=True)
        # IDs that differ only in letter case must stay distinct.
        if normalized_file_keys.is_unique and normalized_table_keys.nunique() == table_keys.nunique():
            indices = _find_indices(normalized_table_keys, normalized_file_keys)
    return Alignment(indices, format_names(source_keys), keys)


def _find_indices(keys: pd.Index, file_keys: pd.Index) -> np.ndarray:
    """Return the index of each key in `file_keys`, or -1. Arrow is faster than `Index.get_indexer`."""
    indices = pc.index_in(pa.array(keys.array), pa.array(file_keys.array))
    return np.asarray(indices.fill_null(-1), dtype=np.intp)


def align_overlapping_rows(
    table: JoinTable, file: RawRows, keys: list[str], source_keys: list[str]
) -> Alignment:
    alignment = align_by_keys(table, file, keys, source_keys)
    if (alignment.indices < 0).all():
        raise make_no_match_error(table, file, keys, source_keys)
    return alignment


def make_no_match_error(
    table: JoinTable, file: RawRows, keys: list[str], source_keys: list[str]
) -> ValueError:
    file_ids = format_names(file.build_keys(source_keys).tolist(), MAX_LISTED_IDS)
    table_ids = format_names(table.rows.build_keys(keys).tolist(), MAX_LISTED_IDS)
    return ValueError(
        f"{file.path.name!r} has none of the table's IDs: it has {file_ids}, and the table has {table_ids}. "
        "Provide predictions for the table's rows."
    )
