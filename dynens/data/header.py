"""Detection of the table's first row, and of whether that row is a header."""

import re
from collections import Counter
from dataclasses import dataclass, field

from dynens.data.names import normalize_name
from dynens.data.parsing import MISSING_MARKERS
from dynens.data.schema import Layout
from dynens.utils.text import format_names

type Grid = list[list[str]]

YEAR_PATTERN = re.compile(r"(19|20)\d\d")
_NUMERIC_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,:/-]*([eE][-+]?\d+)?")
_HEADER_SEARCH_ROWS = 20
# A longer first row of 0, 1, 2, ... is unlikely to be data.
_MAX_AMBIGUOUS_RANGE_LENGTH = 4


@dataclass(frozen=True)
class LayoutHints:
    """Prior information about a file.

    Attributes:
        column_names: the normalized names that locate the header.
        layout: the layout of the training file.
        required_keys: the keys that each record of a JSON Lines file must have.
        optional_keys: other keys whose spelling may vary between records.
    """

    column_names: frozenset[str] = frozenset()
    layout: Layout = field(default_factory=Layout)
    required_keys: tuple[str, ...] = ()
    optional_keys: tuple[str, ...] = ()


def is_numeric(cell: str) -> bool:
    """Return whether `cell` looks like a number, a date or a time."""
    return _NUMERIC_PATTERN.fullmatch(cell) is not None


def infer_width(rows: Grid) -> int:
    """Return the row length that accounts for the most cells."""
    length_counts = Counter(len(row) for row in rows if any(row))
    return max(length_counts, key=lambda length: length * length_counts[length], default=0)


def find_named_row(rows: Grid, column_names: frozenset[str]) -> tuple[int, int]:
    """Return the largest number of `column_names` in one row, and the index of that row."""

    def count_matches(row_index: int) -> int:
        following_rows = rows[row_index + 1 : row_index + _HEADER_SEARCH_ROWS]
        return sum(
            normalize_name(cell) in column_names and not _is_in_column(cell, column_index, following_rows)
            for column_index, cell in enumerate(rows[row_index])
        )

    # After the first dense row, any row that contains a number is data.
    dense_indices = _find_dense_rows(rows)[:_HEADER_SEARCH_ROWS]
    candidate_indices = dense_indices[:1]
    candidate_indices += [index for index in dense_indices[1:] if not any(map(is_numeric, rows[index]))]
    scored_rows = ((count_matches(index), index) for index in candidate_indices)
    return max(scored_rows, key=lambda scored_row: scored_row[0], default=(0, 0))


def find_table_start(rows: Grid, has_header: bool | None, hints: LayoutHints) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether it is a header (inferred if None)."""
    dense_indices = _find_dense_rows(rows)
    if not dense_indices:
        raise ValueError("The file is empty. Export it again, or pass another path.")
    n_matches, named_row_index = find_named_row(rows, hints.column_names)
    if n_matches and has_header is not False:
        return named_row_index, True

    first_index = dense_indices[0]
    if has_header is None:
        data_rows = [rows[index] for index in dense_indices[1:]]
        expected_header = hints.layout.header
        has_header = (
            expected_header
            or _is_range_header(rows[first_index], data_rows)
            or (expected_header is None and _is_header(rows[first_index], data_rows))
        )
    if has_header:
        return first_index, True

    # Without a header, an earlier row with many missing values is still data.
    width = infer_width(rows)
    for index, row in enumerate(rows[:first_index]):
        if len(row) == width and (sum(map(bool, row)) > 1 or any(map(is_numeric, row))):
            return index, False
    return first_index, False


def _find_dense_rows(rows: Grid) -> list[int]:
    """Return the indices of the rows that are about as wide and as filled as the table, unlike a title."""
    width = infer_width(rows)
    # R writes no header cell above its row names.
    min_length = width - 1 if width > 2 else width
    filled_counts = {index: sum(map(bool, row)) for index, row in enumerate(rows) if len(row) >= min_length}
    # pandas writes an empty header cell above its index.
    max_count = max(filled_counts.values(), default=0)
    if max_count == 2:
        filled_counts |= {index: 2 for index, count in filled_counts.items() if count and not rows[index][0]}
    return [index for index, count in filled_counts.items() if 2 * count > max_count]


def _is_in_column(cell: str, column_index: int, rows: Grid) -> bool:
    return any(column_index < len(row) and row[column_index] == cell for row in rows)


def _is_range_header(first_row: list[str], data_rows: Grid) -> bool:
    """Return whether `first_row` is pandas' default header 0, 1, 2, ... Raise if that is ambiguous."""
    names = [cell for cell in first_row if cell]
    if names != [str(index) for index in range(len(names))]:
        return False
    has_float_column = bool(data_rows) and any(
        all("." in cell for cell in cells) for name, *cells in zip(first_row, *data_rows) if name
    )
    if len(names) > _MAX_AMBIGUOUS_RANGE_LENGTH or has_float_column:
        return True
    raise _make_ambiguous_header_error(first_row)


def _is_header(first_row: list[str], data_rows: Grid) -> bool:
    """Return whether `first_row` is a header. Raise if that is ambiguous.

    A header has text above numeric columns or, if no column is numeric, values that do not occur below it.
    """
    numeric_column_names = [
        name for name, *cells in zip(first_row, *data_rows) if 2 * sum(map(is_numeric, cells)) > len(cells)
    ]
    if numeric_column_names:
        is_text = [
            not is_numeric(name) for name in numeric_column_names if name.lower() not in MISSING_MARKERS
        ]
        are_years = len(is_text) > 1 and all(map(YEAR_PATTERN.fullmatch, numeric_column_names))
        is_header = any(is_text)
        is_ambiguous = are_years or 0 < 2 * sum(is_text) < len(is_text)
    else:
        n_repeated = sum(
            _is_in_column(cell, index, data_rows) for index, cell in enumerate(first_row) if cell
        )
        is_header = n_repeated == 0
        is_ambiguous = 0 < 2 * n_repeated < len(first_row)
    if is_ambiguous:
        raise _make_ambiguous_header_error(first_row)
    return is_header


def _make_ambiguous_header_error(first_row: list[str]) -> ValueError:
    return ValueError(
        f"The first row ({format_names(first_row)}) may be a header or data. "
        "Set data.header to true or false."
    )
