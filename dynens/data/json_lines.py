"""Reader for JSON Lines files, which have one object for each row."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dynens.data.header import LayoutHints
from dynens.data.names import make_unique_names, match_names, normalize_name
from dynens.data.schema import Layout
from dynens.data.text_files import iter_lines, open_text
from dynens.utils.memory import check_fits_in_memory
from dynens.utils.text import format_names

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_MEMORY_CHECK_INTERVAL = 1 << 24


def read_json_lines(path: Path, layout: Layout, hints: LayoutHints) -> Iterator[tuple[Layout, pa.Table]]:
    """Yield the layout and all rows as a single block. A nested key becomes a column such as `scores.cat`."""
    match_keys = cache(lambda keys: match_names([*hints.required_keys, *hints.optional_keys], keys))
    records = []
    for line_number, record in _iter_records(path, str(layout.encoding)):
        record = _flatten_record(record)
        matches = match_keys(tuple(record))
        record |= {name: record.pop(key) for name, key in matches.items() if name != key}
        for name in hints.required_keys:
            if name not in matches:
                _check_null_parent(record, name, matches, f"Line {line_number:,} of {path.name!r}")
                record[name] = None
        records.append(record)
    frame = pd.DataFrame(records)
    columns = [_to_arrow_array(values) for _, values in frame.items()]
    yield replace(layout, header=True, decimal="."), pa.table(columns, names=make_unique_names(frame.columns))


def _flatten_record(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_record: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat_record |= _flatten_record(value, f"{prefix}{key}.")
        else:
            flat_record[prefix + key] = value
    return flat_record


def _check_null_parent(record: dict[str, Any], name: str, matches: dict[str, str], location: str) -> None:
    """Raise for the absent key `name`, which may be misspelled, unless it is nested in a null object."""
    null_prefixes = tuple(f"{normalize_name(key)}." for key, value in record.items() if value is None)
    if not normalize_name(name).startswith(null_prefixes):
        unmatched_keys = [key for key in record if key not in matches]
        hint = f" Unmatched keys: {format_names(unmatched_keys)}." if unmatched_keys else ""
        raise ValueError(
            f"{location} lacks {name!r}, which the model requires.{hint} "
            "Add or rename keys, and write null for a missing value."
        )


def _iter_records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its line number."""
    # Numbers stay text, so that a long ID keeps all of its digits.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
    character_count = 0
    next_check_count = _MEMORY_CHECK_INTERVAL
    with open_text(path, encoding) as file:
        for line_number, line in enumerate(iter_lines(file), start=1):
            if line.isspace():
                continue
            character_count += len(line)
            if character_count > next_check_count:
                check_fits_in_memory(character_count, repr(path.name))
                next_check_count += _MEMORY_CHECK_INTERVAL
            try:
                record = decoder.decode(line)
            except json.JSONDecodeError:
                record = None
            if not isinstance(record, dict):
                raise ValueError(
                    f"Line {line_number:,} of {path.name!r} is not a JSON object. "
                    "Write one object on each line, or save the file as CSV."
                )
            yield line_number, record


def _to_arrow_array(values: pd.Series) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:
        # The values have several types, such as text and booleans.
        array = pa.array(values.map(str, na_action="ignore"), from_pandas=True)
    return array.cast(pa.string()) if pa.types.is_null(array.type) else array
