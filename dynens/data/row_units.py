"""Detection of a row of units below the header of a prediction file."""

import pyarrow as pa

from dynens.data.header import is_numeric
from dynens.data.parsing import MISSING_MARKERS, to_trimmed_strings
from dynens.data.schema import LABEL_KINDS, LABEL_OR_RAW_KINDS, Column, Schema
from dynens.utils.text import format_names, normalize_spelling

# Besides a missing value, these denote a column without a unit.
_DASHES = {"-", "--", "–", "—"}


def check_units_row(raw_table: pa.Table, source_names: dict[str, str], schema: Schema) -> None:
    """Raise if the first of several rows has text, but no number, no ID and no value that the model knows.

    A unit below a numeric column of the model is not checked here, because it fails to parse.

    Args:
        source_names: the file's column name for each schema column that the file has.
    """
    if len(raw_table) < 2:
        return
    cells = {
        name: to_trimmed_strings(raw_table[name][:1].cast(pa.string()))[0].as_py() or ""
        for name in raw_table.column_names
    }
    markers = MISSING_MARKERS | {marker.lower() for marker in schema.missing}
    texts = [cell for cell in cells.values() if cell in _DASHES or cell.lower() not in markers]
    id_cells = [cells[source_names[name]] for name in schema.ids if name in source_names]
    if not texts or any(map(is_numeric, texts)) or any(map(str.isdigit, "".join(id_cells))):
        return
    columns = schema.features | schema.outputs
    has_typed_column = any(column.kind not in LABEL_OR_RAW_KINDS for column in columns.values())
    for name, column in columns.items():
        cell = cells[source_names[name]]
        is_value = cell.lower() not in markers and not (has_typed_column and _has_categories(column))
        if is_value or (cell and normalize_spelling(cell) in column.categories_by_spelling):
            return
    raise ValueError(
        f"The first row below the header has only {format_names(texts)}, so it appears to be a row of units. "
        "Delete that row, or add an ID to it if it is data."
    )


def _has_categories(column: Column) -> bool:
    return column.kind in LABEL_KINDS and column.values is not None
