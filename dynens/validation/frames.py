"""Conversion between pandas and the other data frame libraries, such as Polars and Arrow."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from dynens.utils.text import format_names

# The values of `get_frame_type` whose tables are stored in the Arrow format.
ARROW_FRAME_TYPES = ("polars", "pyarrow")
MAX_EXACT_FLOAT_INTEGER = 2**53


def to_pandas(table: Any) -> Any:
    """Convert a frame or a series of another library to pandas. Return any other value unchanged.

    A lazy frame is collected.

    >>> import pyarrow as pa
    >>> to_pandas(pa.table({"age": [30, 40]}))["age"].tolist()
    [30, 40]
    >>> to_pandas([30, 40])
    [30, 40]
    """
    if isinstance(table, pd.DataFrame | pd.Series):
        return table
    wrapped = nw.from_native(table, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    if isinstance(wrapped, nw.Series):
        return _convert_series(wrapped)
    if not isinstance(wrapped, nw.DataFrame):
        return table
    frame = wrapped.to_pandas()
    for name, dtype in wrapped.schema.items():
        if dtype.is_integer() and frame[name].dtype.kind == "f":
            frame[name] = _convert_series(wrapped[name]).to_numpy()
    return frame


def _convert_series(series: nw.Series[Any]) -> pd.Series:
    """Convert `series`. A null turns integers into floats, so any that would be rounded become objects."""
    converted = series.to_pandas()
    is_cast = series.dtype.is_integer() and converted.dtype.kind == "f"
    if is_cast and converted.abs().max() >= MAX_EXACT_FLOAT_INTEGER:
        return pd.Series(series.to_list(), converted.index, object, converted.name)
    return converted


def is_records(X: Any) -> bool:
    """Return whether `X` is a non-empty sequence of dicts."""
    is_sequence = isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.ndim == 1)
    return is_sequence and len(X) > 0 and all(isinstance(record, Mapping) for record in X)


def get_frame_type(X: Any) -> str:
    """Return "polars", "pyarrow" or "records" for such a table, and "pandas" for any other value."""
    if isinstance(X, pa.Table | pa.RecordBatch):
        return "pyarrow"
    if nw.dependencies.is_polars_dataframe(X) or nw.dependencies.is_polars_lazyframe(X):
        return "polars"
    return "records" if is_records(X) else "pandas"


def collect_frame(X: Any) -> Any:
    """Convert a lazy Polars frame to an eager one, and a record batch to a table. Keep any other value.

    An Arrow table loses the columns that hold a pandas index.
    """
    if nw.dependencies.is_polars_lazyframe(X):
        return X.collect()
    if not isinstance(X, pa.Table | pa.RecordBatch):
        return X
    index_names = (X.schema.pandas_metadata or {}).get("index_columns", [])
    return pa.table(X).drop_columns([name for name in X.column_names if name in index_names])


def to_arrow(frame: Any) -> pa.Table:
    """Convert an eager frame of any library to an Arrow table."""
    return nw.from_native(frame, eager_only=True).to_arrow()


def convert_from_arrow(table: pa.Table, frame_type: str) -> Any:
    """Convert `table` to one of `ARROW_FRAME_TYPES`."""
    return nw.from_arrow(table, backend=nw.Implementation.from_backend(frame_type)).to_native()


def convert_records(records: Any, names: list[Any]) -> pd.DataFrame:
    """Convert dicts to a frame with the columns `names`, which every dict must have as keys."""
    required_names = set(names)
    for index, record in enumerate(records):
        if not record.keys() >= required_names:
            missing_names = [name for name in names if name not in record]
            extra_names = [name for name in record if name not in required_names]
            hint = f" Unmatched keys: {format_names(extra_names)}." if extra_names else ""
            raise ValueError(
                f"X lacks the columns {format_names(missing_names)} in the record at index {index}.{hint} "
                "Add or rename keys, and pass None for a missing value."
            )
    # Without dtype=object, None would convert the other rows' integers to floats, and round the long ones.
    rows = [[record[name] for name in names] for record in records]
    return pd.DataFrame(rows, columns=names, dtype=object).infer_objects()


def copy_table(X: Any) -> Any:
    """Return a copy of a frame, an array or a sparse matrix, which a learner may modify in place."""
    if hasattr(X, "copy"):
        return X.copy()
    return nw.from_native(X, eager_only=True).clone().to_native()
