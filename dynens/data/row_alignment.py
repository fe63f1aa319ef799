"""Alignment of a file of predictions with a table: by ID, by row number or by position."""

from collections.abc import Iterator

import numpy as np

from dynens.data.copied_columns import CopiedColumn, compare_column
from dynens.data.formats import add_encoding_hint
from dynens.data.join_table import Alignment, JoinTable, align_file_by_position
from dynens.data.output_columns import OutputColumns
from dynens.data.output_names import is_fold_name
from dynens.data.output_parsing import OutputSpec
from dynens.data.raw_rows import RawRows
from dynens.data.row_identifiers import describe_permuted_identifier
from dynens.data.row_keys import (
    MAX_LISTED_IDS,
    align_by_keys,
    align_overlapping_rows,
    describe_duplicates,
    make_no_match_error,
    select_keys,
)
from dynens.data.row_numbers import (
    describe_unmatched_identifier,
    iter_row_number_alignments,
    select_row_number_column,
)
from dynens.data.row_order import select_alignment
from dynens.utils.text import format_names
from dynens.validation.column_types import is_id_name


def align_rows(
    table: JoinTable,
    file: RawRows,
    shared_names: dict[str, str],
    target_copies: list[CopiedColumn],
    columns: OutputColumns,
    spec: OutputSpec,
) -> Alignment:
    """Return the alignment that the file suggests and that no copied column contradicts.

    If several remain, and neither a key nor a copied column confirms one, `select_alignment` decides.

    Args:
        shared_names: the file's spelling of each column that it shares with the table, except the target.
    """
    row_number_names = table.row_number_names
    shared_names = {name: source for name, source in shared_names.items() if name not in row_number_names}
    copies = target_copies + [
        CopiedColumn(name, source_name)
        for name, source_name in shared_names.items()
        if name in (*table.id_names, *table.feature_names) and not is_fold_name(name)
    ]
    position_alignment = align_file_by_position(table, file)
    order_error = describe_permuted_identifier(file, columns.permuted_names, columns.outputs)
    errors = []
    candidates = []
    for alignment in _iter_alignments(table, file, shared_names, position_alignment):
        is_positional = position_alignment and np.array_equal(alignment.indices, position_alignment.indices)
        if is_positional and not alignment.keys:
            alignment.objection = alignment.objection or order_error
        indices = np.full(len(table.rows), -1)
        indices[table.required_indices] = alignment.indices[table.required_indices]
        comparisons = [
            compare_column(table.rows, file, column, indices)
            for column in copies
            if column.table_name not in alignment.keys
        ]
        contradictions = [comparison for comparison in comparisons if comparison.difference_count]
        # A few edited cells do not outweigh an ID.
        if alignment.keys and all(comparison.has_few_differences for comparison in contradictions):
            alignment.notes += [
                f"{file.path.name!r} is matched by {alignment.basis}, although {comparison.description}."
                for comparison in contradictions
            ]
            contradictions = []
        if contradictions:
            errors.append(
                alignment.objection or _format_contradiction(file, alignment, contradictions[0].description)
            )
        elif any(comparison.is_confirmation for comparison in comparisons):
            return alignment
        elif alignment.objection:
            errors.append(alignment.objection)
        elif alignment.keys or position_alignment is None:
            return alignment
        else:
            candidates.append(alignment)
    if candidates:
        return select_alignment(table, file, candidates, columns.outputs, spec)
    with add_encoding_hint(file.layout):
        raise ValueError(errors[0])


def _format_contradiction(file: RawRows, alignment: Alignment, description: str) -> str:
    remedy = (
        "Check that both files have the same rows under the same IDs"
        if alignment.keys
        else "Add an ID column to both files, or save the predictions in the table's order"
    )
    return (
        f"{file.path.name!r} cannot be matched to the table by {alignment.basis}: {description}. {remedy}. "
        "If that column is not a copy, rename it, or set data.prediction to it if it is the prediction."
    )


def _iter_alignments(
    table: JoinTable, file: RawRows, shared_names: dict[str, str], position_alignment: Alignment | None
) -> Iterator[Alignment]:
    """Yield at least one candidate, in order of preference."""
    id_names = [name for name in shared_names if name in table.id_names or is_id_name(name)]
    keys = select_keys(table, file, shared_names, id_names)
    source_keys = [shared_names[name] for name in keys]
    duplicate_error = describe_duplicates(table, file, keys, source_keys) if keys else ""
    is_unique = bool(keys) and not duplicate_error
    if is_unique and (id_names or keys == table.join_keys):
        alignment = align_by_keys(table, file, keys, source_keys)
        if (alignment.indices[table.required_indices] < 0).all():
            raise make_no_match_error(table, file, keys, source_keys)
        yield alignment
        return

    row_number_name = select_row_number_column(table, file, shared_names)
    if row_number_name:
        yield from iter_row_number_alignments(table, file, row_number_name)
    if is_unique:
        # Columns that are not IDs, such as a date, identify rows if one file's values are all in the other.
        alignment = align_by_keys(table, file, keys, source_keys)
        if (alignment.indices >= 0).sum() == min(len(table.rows), len(file)):
            yield alignment

    repeated_id_error = duplicate_error if id_names else ""
    identifier_error = describe_unmatched_identifier(table, file, shared_names, row_number_name)
    if position_alignment:
        position_alignment.objection = identifier_error
        # A fold or a dropped column is not always a copy, so a confirmation by another column outweighs it.
        for name, source_name in shared_names.items():
            if name in table.feature_names and not is_fold_name(name):
                continue
            column = CopiedColumn(name, source_name)
            description = compare_column(table.rows, file, column, position_alignment.indices).description
            if description:
                position_alignment.objection = repeated_id_error or _format_contradiction(
                    file, position_alignment, description
                )
        yield position_alignment
    elif is_unique:
        yield align_overlapping_rows(table, file, keys, source_keys)
    else:
        raise ValueError(
            repeated_id_error
            or identifier_error
            or f"{file.path.name!r} shares no ID column with the table, and has {len(file):,} rows below its "
            f"header ({format_names(file.names, MAX_LISTED_IDS)}), but the table has {len(table.rows):,}. "
            f"{_describe_empty_rows(file)}Add an ID column to both."
        )


def _describe_empty_rows(file: RawRows) -> str:
    if not file.empty_indices:
        return ""
    return (
        f"It also has {len(file.empty_indices):,} empty rows, first data row {file.empty_indices[0] + 1:,}. "
        "Delete those that are not missing outputs. "
    )
