"""Reader for Excel workbooks."""

import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dynens.data.header import Grid, LayoutHints, find_named_row, find_table_start
from dynens.data.names import make_unique_names, suggest_name
from dynens.data.parsing import is_string
from dynens.data.schema import Layout
from dynens.utils.memory import check_fits_in_memory
from dynens.utils.text import format_names

# Literal text in a number format. A "%" inside it does not scale the value.
_FORMAT_LITERAL_PATTERN = re.compile(r'"[^"]*"|[\\_*].')
_MEMORY_PER_XML_BYTE = 2
_MAX_HEAD_ROWS = 100
_MAX_FORMAT_SAMPLE_ROWS = 1000


def read_excel(path: Path, layout: Layout, hints: LayoutHints) -> Iterator[tuple[Layout, pa.Table]]:
    """Yield the inferred layout and the data rows of one sheet, as a single block."""
    with zipfile.ZipFile(path) as archive:
        uncompressed_size = sum(member.file_size for member in archive.infolist())
    check_fits_in_memory(_MEMORY_PER_XML_BYTE * uncompressed_size, repr(path.name))
    try:
        # openpyxl warns about styles that it does not support.
        with warnings.catch_warnings(action="ignore"), pd.ExcelFile(path, engine="openpyxl") as file:
            sheet_name = _select_sheet(file, layout.sheet, hints)
            head_rows = _read_head(file, sheet_name)
            start_index, has_header = find_table_start(head_rows, layout.header, hints)
            data_start_index = start_index + 1 if has_header else start_index
            sheet = file.parse(sheet_name, header=None, dtype=object, na_filter=False)
            percent_indices = _find_percent_columns(file.book[sheet_name], data_start_index)
    except (KeyError, SyntaxError) as error:
        # An archive member is missing, or its XML is malformed.
        raise zipfile.BadZipFile(error) from None

    header = head_rows[start_index] if has_header else []
    names = make_unique_names(header + [""] * (sheet.shape[1] - len(header)))
    percent_names = [names[index] for index in percent_indices if index < len(names)]
    sheet_columns = [values for _, values in sheet.iloc[data_start_index:].items()]
    raw_columns = [_to_arrow_array(values) for values in sheet_columns]
    has_stringified_floats = any(
        is_string(raw_column) and float in map(type, values)
        for values, raw_column in zip(sheet_columns, raw_columns)
    )
    if has_stringified_floats:
        layout = replace(layout, decimal=layout.decimal or ".")
    layout = replace(layout, header=has_header, sheet=sheet_name, percent=percent_names)
    yield layout, pa.table(raw_columns, names=names)


def _read_head(file: pd.ExcelFile, sheet_name: str) -> Grid:
    head = file.parse(sheet_name, header=None, dtype=object, na_filter=False, nrows=_MAX_HEAD_ROWS)
    return [[str(cell).strip() for cell in row] for row in head.to_numpy()]


def _select_sheet(file: pd.ExcelFile, requested_name: str | None, hints: LayoutHints) -> str:
    """Return `requested_name`, or else the best sheet by known columns, then visibility, then width."""
    if requested_name is not None:
        if requested_name not in file.sheet_names:
            suggestion = suggest_name(requested_name, file.sheet_names)
            raise ValueError(f"The workbook has no sheet {requested_name!r} (data.sheet). {suggestion}")
        return requested_name

    heads = {name: _read_head(file, name) for name in file.sheet_names}
    scores = {}
    for name, head_rows in heads.items():
        n_known_names, _ = find_named_row(head_rows, hints.column_names)
        is_visible = file.book[name].sheet_state == "visible"
        width = len(head_rows[0]) if head_rows else 0
        scores[name] = (n_known_names > 0, bool(head_rows), is_visible, n_known_names, width)
    best_names = [name for name, score in scores.items() if score == max(scores.values())]
    if hints.layout.sheet in best_names:
        return str(hints.layout.sheet)
    if len(best_names) > 1 and heads[best_names[0]]:
        raise ValueError(
            f"The sheets {format_names(best_names)} could each be the table. Name one in data.sheet."
        )
    return best_names[0]


def _find_percent_columns(worksheet: Any, start_index: int) -> list[int]:
    """Return the indices of the columns in which most of the first numbers have a percentage format."""
    votes = Counter[int]()
    for row in islice(worksheet.iter_rows(), start_index, start_index + _MAX_FORMAT_SAMPLE_ROWS):
        for index, cell in enumerate(row):
            if type(cell.value) in (int, float):
                is_percent = "%" in _FORMAT_LITERAL_PATTERN.sub("", cell.number_format)
                votes[index] += 1 if is_percent else -1
    return [index for index, margin in votes.items() if margin > 0]


def _to_arrow_array(values: pd.Series) -> pa.Array:
    """Convert to floats if every non-empty cell is a number, and otherwise to strings."""
    values = values.mask(values == "")
    if pd.api.types.infer_dtype(values) in ("integer", "floating", "mixed-integer-float"):
        return pa.array(values.astype(float))
    return pa.array(values.astype(str), pa.string())
