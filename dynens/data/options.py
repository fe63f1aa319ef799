"""The user's options for reading a file."""

import codecs
from dataclasses import dataclass
from typing import Any

from dynens.data.schema import Layout

_CHARACTERS_BY_NAME = {
    "comma": ",",
    "point": ".",
    "semicolon": ";",
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "pipe": "|",
}


@dataclass(frozen=True)
class ColumnOptions:
    """The arguments of `read_table` that select columns, as names, positions or patterns."""

    target: str | int
    group: str | int | bool | None
    time: str | int | None
    drop: Any
    keep: Any
    categorical: Any
    outputs: Any
    prediction: Any


def make_layout(
    encoding: Any = None,
    separator: Any = None,
    decimal: Any = None,
    header: Any = None,
    sheet: Any = None,
    dayfirst: Any = None,
) -> Layout:
    """Validate the format options of `read_table`, and return all but `dayfirst` as a `Layout`."""
    separator = _CHARACTERS_BY_NAME.get(separator, separator)
    decimal = _CHARACTERS_BY_NAME.get(decimal, decimal)
    is_single_byte = isinstance(separator, str) and len(separator.encode()) == 1
    for option_name, value, is_valid, expected in [
        ("separator", separator, is_single_byte, "one character"),
        ("decimal", decimal, decimal in (".", ","), "point or comma"),
        ("header", header, isinstance(header, bool), "true or false"),
        ("dayfirst", dayfirst, isinstance(dayfirst, bool), "true or false"),
    ]:
        if value is not None and not is_valid:
            raise ValueError(f"data.{option_name} is {value!r}. Set it to {expected}, or omit it.")
    if encoding:
        try:
            encoding = codecs.lookup(str(encoding)).name.replace("-", "_")
        except LookupError:
            raise ValueError(
                f"data.encoding is {encoding!r}. Set it to a valid encoding, such as utf-8 or cp1252."
            ) from None
    return Layout(encoding, separator, decimal, header, None if sheet is None else str(sheet))
