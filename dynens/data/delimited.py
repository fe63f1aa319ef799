"""Reader for delimited text (CSV, TSV and similar), which yields blocks of string columns."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv

from dynens.data.header import Grid, LayoutHints, find_named_row, find_table_start, infer_width, is_numeric
from dynens.data.names import make_unique_names
from dynens.data.parsing import MAX_QUOTED_LENGTH
from dynens.data.schema import Layout
from dynens.data.text_files import MAX_LINE_LENGTH, iter_lines, open_text

# A tie goes to the earlier separator, which is less likely to occur inside a value.
SEPARATORS = ("\t", ";", "|", ",", " ")
# Characters read at a time.
BLOCK_SIZE = 1 << 23
# Each block adds a chunk to every column. If blocks did not grow with the width, the time would be quadratic.
_COLUMNS_PER_BLOCK_SIZE = 1000
_MAX_HEAD_ROWS = 100
_MAX_HEAD_LINES = 5000
_N_SCORED_ROWS = 5


def read_delimited(path: Path, layout: Layout, hints: LayoutHints) -> Iterator[tuple[Layout, pa.Table]]:
    """Yield the inferred layout with each block of data rows."""
    with open_text(path, str(layout.encoding)) as file:
        csv.field_size_limit(max(MAX_LINE_LENGTH, csv.field_size_limit()))
        head_lines = _read_head(file)
        separator = layout.separator or max(
            SEPARATORS, key=lambda candidate: _score_separator(head_lines, candidate, hints)
        )
        rows, line_offsets = _split_rows(head_lines, separator)
        start_index, has_header = find_table_start(rows, layout.header, hints)
        if has_header:
            names = make_unique_names(_align_header(rows[start_index], rows[start_index + 1 :]))
            line_offset = line_offsets[start_index + 1]
        else:
            names = make_unique_names([""] * infer_width(rows))
            line_offset = line_offsets[start_index]
        layout = replace(layout, separator=separator, header=has_header)

        text = "".join(head_lines[line_offset:]) + _read_block_text(file, len(names))
        while text:
            raw_table = _parse_with_arrow(text, separator, names)
            if raw_table is None:
                raw_table, n_lines = _parse_with_csv(text, iter_lines(file), separator, names, line_offset)
            else:
                n_lines = text.count("\n")
            yield layout, raw_table
            line_offset += n_lines
            text = _read_block_text(file, len(names))


def _read_block_text(file: IO[str], column_count: int) -> str:
    """Read one block of characters and the rest of the line."""
    return file.read(_scale_block_size(BLOCK_SIZE, column_count)) + next(iter_lines(file), "")


def _scale_block_size(block_size: int, column_count: int) -> int:
    return block_size * (1 + column_count // _COLUMNS_PER_BLOCK_SIZE)


def _read_head(file: IO[str]) -> list[str]:
    """Read the lines of the first `_MAX_HEAD_ROWS` rows, or of fewer rows if they are very long."""
    lines = []
    is_inside_quotes = False
    n_rows = 0
    n_characters = 0
    for line in iter_lines(file):
        lines.append(line)
        n_characters += len(line)
        if line.count('"') % 2 == 1:
            is_inside_quotes = not is_inside_quotes
        if not is_inside_quotes:
            n_rows += 1
        is_too_long = len(lines) == _MAX_HEAD_LINES or (n_characters > BLOCK_SIZE and len(lines) > 2)
        if n_rows == _MAX_HEAD_ROWS or is_too_long:
            break
    return lines


def _make_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _split_rows(lines: list[str], separator: str) -> tuple[Grid, list[int]]:
    """Return the rows in `lines`, and offsets such that row i spans `lines[offsets[i] : offsets[i + 1]]`."""
    reader = _make_csv_reader(lines, separator)
    rows = []
    line_offsets = [0]
    for row in reader:
        rows.append([cell.strip() for cell in row])
        line_offsets.append(reader.line_num)
    return rows, line_offsets


def _score_separator(lines: list[str], separator: str, hints: LayoutHints) -> tuple[float, ...]:
    """Return a sort key for `separator`: by known column names, then consistent width, then numeric cells."""
    try:
        rows = [row for row in _split_rows(lines, separator)[0] if any(row)]
    except csv.Error:
        return (-1,)
    n_known_names, _ = find_named_row(rows, hints.column_names)
    width = infer_width(rows)
    regular_rows = [row for row in rows if len(row) == width]
    has_consistent_width = width > 1 and 2 * len(regular_rows) >= len(rows)
    cells = [cell for row in regular_rows[-_N_SCORED_ROWS:] for cell in row if cell]
    numeric_fraction = sum(map(is_numeric, cells)) / max(len(cells), 1)
    # Spaces also occur inside text values.
    is_plausible = separator != " " or numeric_fraction == 1
    return n_known_names, has_consistent_width, is_plausible, numeric_fraction


def _align_header(names: list[str], data_rows: Grid) -> list[str]:
    """Resize the header to the data rows if they differ only by row names or by trailing separators."""
    width = infer_width(data_rows)
    if width == len(names) + 1:
        regular_rows = [row for row in data_rows if len(row) == width]
        has_trailing_separator = not any(row[-1] for row in regular_rows)
        if has_trailing_separator:
            return [*names, ""]
        has_row_names = len({row[0] for row in regular_rows}) == len(regular_rows)
        if has_row_names:
            return ["", *names]
    return names[:width] if width and not any(names[width:]) else names


def _parse_with_arrow(text: str, separator: str, names: list[str]) -> pa.Table | None:
    """Parse `text` with Arrow's fast reader. Return None if rows are ragged or the quoting is not simple."""
    if separator == " ":
        return None
    data = text.encode()
    has_quotes = '"' in text
    # Quoted text is parsed as one block, because a thread cannot tell if its block starts inside quotes.
    arrow_block_size = len(data) + 1 if has_quotes else _scale_block_size(BLOCK_SIZE // 4, len(names))
    try:
        raw_table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=arrow_block_size),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=len(names) > 1),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if not has_quotes:
        return raw_table
    # Arrow merges the rows after an unclosed quote into one cell, and keeps a quote that follows a space.
    cell_bytes = b"".join(chunk.buffers()[2] for column in raw_table.columns for chunk in column.chunks)
    return None if any(character in cell_bytes for character in (b'"', b"\n", b"\r")) else raw_table


def _parse_with_csv(
    text: str, remaining_lines: Iterator[str], separator: str, names: list[str], line_offset: int
) -> tuple[pa.Table, int]:
    """Parse the rows that start in `text` with the csv module, reporting errors by line number.

    Args:
        remaining_lines: the lines after `text`, into which a quoted cell may extend.
        line_offset: the number of lines before `text`.

    Returns:
        The rows, and the number of lines consumed.
    """
    lines = io.StringIO(text, newline="").readlines()
    reader = _make_csv_reader(chain(lines, remaining_lines), separator, strict=True)
    width = len(names)
    rows = []
    n_consumed_lines = 0
    while n_consumed_lines < len(lines):
        line_number = line_offset + n_consumed_lines + 1
        try:
            row = next(reader) or [""]
        except csv.Error as error:
            raise ValueError(
                f"Line {line_number:,} has a stray or unclosed quote ({error}). "
                'Close it, or escape a quote inside a value as "".'
            ) from None
        if len(row) != width:
            filled_cells = [cell for cell in row if cell.strip()]
            if separator == "\t" and len(filled_cells) == width:
                # The columns are aligned with repeated tabs.
                row = filled_cells
            elif filled_cells and (len(row) < width or any(map(str.strip, row[width:]))):
                raise ValueError(
                    f"Line {line_number:,} has {len(row)} fields, but the table has {width}: "
                    f"{lines[n_consumed_lines].strip()[:MAX_QUOTED_LENGTH]!r}. Correct or delete that line, "
                    f"or set data.separator if it is not {separator!r}."
                )
        if len(row) >= width:
            rows.append(row[:width])
        n_consumed_lines = reader.line_num
    columns = zip(*rows) if rows else [()] * width
    return pa.table([pa.array(column, pa.string()) for column in columns], names=names), n_consumed_lines
