"""Reader for dense ARFF files. SciPy's reader rejects string attributes and non-ASCII characters."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from dynens.data.names import make_unique_names
from dynens.data.parsing import MAX_QUOTED_LENGTH
from dynens.data.schema import Layout
from dynens.data.text_files import iter_lines, open_text
from dynens.utils.memory import check_fits_in_memory

_QUOTED_VALUE = r"'(?:\\.|[^'\\])*'" + r'|"(?:\\.|[^"\\])*"'
# Matches a quoted value (group 1, to be preserved) or a comment. The "%" of "12%" starts no comment.
_COMMENT_PATTERN = re.compile(rf"(?<![^\s,{{])({_QUOTED_VALUE})|(?<!\d)%.*|%\s+[^\s,}}].*")
# Captures the name and the first character of the type, which is "{" for a nominal attribute.
_ATTRIBUTE_PATTERN = re.compile(rf"(?i)@attribute\s+({_QUOTED_VALUE}|[^\s{{]+)\s*(.)")
_FIELD_PATTERN = re.compile(rf"(?:^|,)\s*({_QUOTED_VALUE}|[^,]*)")

_STRING_OVERHEAD_BYTES = 50
_MEMORY_PER_TEXT_BYTE = 5
_MEMORY_CHECK_INTERVAL_BYTES = 1 << 23


def read_arff(path: Path, layout: Layout) -> Iterator[tuple[Layout, pa.Table]]:
    """Yield the layout and all data rows as a single block. Nominal attributes are dictionary-encoded."""
    lines = _read_lines(path, str(layout.encoding))
    data_marker_index = next(
        (index for index, line in enumerate(lines) if line.lower().startswith("@data")), len(lines)
    )
    attribute_matches = map(_ATTRIBUTE_PATTERN.match, lines[:data_marker_index])
    attributes = [match.groups() for match in attribute_matches if match]

    rows = []
    for line in lines[data_marker_index + 1 :]:
        row = _FIELD_PATTERN.findall(line)
        if len(row) != len(attributes) or line.startswith("{"):
            raise ValueError(
                f"The row {line[:MAX_QUOTED_LENGTH]!r} does not have a value for each of the "
                f"{len(attributes)} attributes. Correct it, or save a sparse ARFF file as dense."
            )
        rows.append(row)
    if not rows:
        return

    columns = []
    for cells, (_, type_prefix) in zip(zip(*rows), attributes):
        column = pa.array((_strip_quotes(cell.strip()) for cell in cells), pa.string())
        columns.append(column.dictionary_encode() if type_prefix == "{" else column)
    names = make_unique_names(_strip_quotes(name) for name, _ in attributes)
    yield replace(layout, header=True, decimal="."), pa.table(columns, names=names)


def _read_lines(path: Path, encoding: str) -> list[str]:
    """Read the non-empty lines without comments, checking periodically that they fit in memory."""
    lines = []
    total_bytes = 0
    with open_text(path, encoding) as file:
        for line in iter_lines(file):
            line_bytes = len(line) + _STRING_OVERHEAD_BYTES
            total_bytes += line_bytes
            if total_bytes % _MEMORY_CHECK_INTERVAL_BYTES < line_bytes:
                check_fits_in_memory(_MEMORY_PER_TEXT_BYTE * total_bytes, repr(path.name))
            content = _COMMENT_PATTERN.sub(r"\1", line).strip()
            if content:
                lines.append(content)
    return lines


def _strip_quotes(value: str) -> str:
    """Remove the enclosing quotes and the backslash escapes of a quoted value."""
    return re.sub(r"\\(.)", r"\1", value[1:-1]) if value.startswith(("'", '"')) else value
