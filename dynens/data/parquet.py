"""Reader for Parquet files, and for directories of Parquet parts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dynens.data.names import make_unique_names
from dynens.data.schema import Layout
from dynens.utils.text import format_names

_UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_\d+__")
_BUFFER_SIZE = 1 << 16
PARQUET_SUFFIXES = (".parquet", ".pq")


def list_parquet_parts(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory`, with `part.2` before `part.10`.

    As in Spark, names that start with "_" or "." are not data.
    """
    parts = [
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in PARQUET_SUFFIXES
        and path.is_file()
        and not any(name.startswith(("_", ".")) for name in path.relative_to(directory).parts)
    ]
    return sorted(parts, key=_make_natural_sort_key)


def _make_natural_sort_key(path: Path) -> list[str | int]:
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", str(path)))]


def read_parquet(path: Path, layout: Layout) -> Iterator[tuple[Layout, pa.Table]]:
    """Yield the layout with each batch of rows of a file, or of the parts in a directory."""
    for raw_table in _read_parts(path) if path.is_dir() else _read_file(path):
        yield replace(layout, header=True), raw_table


def read_unnamed_index(path: Path) -> pa.Array | None:
    """Return the row numbers that pandas stored in a file or its parts, which `read_parquet` drops.

    Return None if they say nothing about the order, as with a default index or one that restarts in parts.
    """
    parts = [_read_part_index(part) for part in (list_parquet_parts(path) if path.is_dir() else [path])]
    indexes = [index for index in parts if index is not None]
    if len(indexes) < len(parts):
        return None
    index = indexes[0].append(indexes[1:])
    has_only_ranges = all(isinstance(part_index, pd.RangeIndex) for part_index in indexes)
    if (has_only_ranges and index.is_monotonic_increasing) or (path.is_dir() and not index.is_unique):
        return None
    return pa.array(index.to_numpy())


def _read_part_index(path: Path) -> pd.Index | None:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        names = [field.name for field in file.schema_arrow if _is_row_number_field(field)]
        if len(names) == 1:
            return pd.Index(file.read(names)[0].to_numpy())
        values = _read_range_indexes(file).get(None)
        return None if values is None else pd.RangeIndex.from_range(values)


def _is_row_number_field(field: pa.Field) -> bool:
    return bool(_UNNAMED_INDEX_PATTERN.fullmatch(field.name)) and pa.types.is_integer(field.type)


def _read_parts(directory: Path) -> Iterator[pa.Table]:
    """Yield the rows of all parts. A subdirectory such as `year=2024` adds a column."""
    from pyarrow.dataset import dataset, get_partition_keys

    paths = [str(path) for path in list_parquet_parts(directory)]
    parts = dataset(paths, format="parquet", partitioning="hive", partition_base_dir=str(directory))
    expected_names: list[str] = []
    for part in parts.get_fragments():
        partition_values = get_partition_keys(part.partition_expression)
        for raw_table in _read_file(Path(part.path)):
            for name, value in sorted(partition_values.items()):
                if name not in raw_table.column_names:
                    scalar = pa.scalar(value, parts.schema.field(name).type)
                    raw_table = raw_table.append_column(name, pa.repeat(scalar, len(raw_table)))
            expected_names = expected_names or raw_table.column_names
            if differing_names := set(expected_names).symmetric_difference(raw_table.column_names):
                raise ValueError(
                    f"Only some Parquet files in {directory.name!r} have the columns "
                    f"{format_names(sorted(differing_names))}, so they are not parts of one table. "
                    "Pass the path of one file."
                )
            yield raw_table.select(expected_names)


def _read_file(path: Path) -> Iterator[pa.Table]:
    """Yield each batch of rows. A named pandas index becomes a column."""
    from pyarrow.parquet import ParquetFile

    # Spark's INT96 timestamps default to nanoseconds, which overflow after the year 2262.
    with ParquetFile(
        path, buffer_size=_BUFFER_SIZE, pre_buffer=False, coerce_int96_timestamp_unit="us"
    ) as file:
        # pandas stores an unnamed index as a column. An integer one holds row numbers, which are dropped.
        names_by_index = {
            index: _UNNAMED_INDEX_PATTERN.sub("index", field.name)
            for index, field in enumerate(file.schema_arrow)
            if not _is_row_number_field(field)
        }
        range_indexes = {
            str(name): values
            for name, values in _read_range_indexes(file).items()
            if name is not None and str(name) not in names_by_index.values()
        }
        names = make_unique_names([*names_by_index.values(), *range_indexes])
        start = 0
        for batch in file.iter_batches(use_threads=False):
            stop = start + len(batch)
            columns = [batch.column(index) for index in names_by_index]
            columns += [pa.array(values[start:stop]) for values in range_indexes.values()]
            yield pa.table(columns, names=names)
            start = stop


def _read_range_indexes(file: Any) -> dict[Any, range]:
    """Return each `RangeIndex` by name, which pandas stores only as start, stop and step in the metadata."""
    range_indexes = {}
    for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == file.metadata.num_rows:
                range_indexes[index["name"]] = values
    return range_indexes
