"""Parsing of an in-memory table by the training schema, with the parser that files use.

Nothing is inferred from the new table, so the result for a row does not depend on the other rows.
"""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.column_parser import parse_named_column
from dynens.data.parsing import (
    ANY_DECIMAL,
    DURATION_UNIT,
    MAX_QUOTED_LENGTH,
    CellParseError,
    RawColumn,
    match_category,
    parse_column,
    parse_sentinels,
)
from dynens.data.schema import LABEL_KINDS, NUMERIC_KINDS, Column, Schema
from dynens.preprocessing.column_cache import ColumnCache
from dynens.utils.input_warnings import warn_about_input
from dynens.validation.column_types import format_category, infer_value_type

_PREDICTION_REMEDY = "Correct it, or replace it with a missing value."
_NUMERIC_VALUE_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


def parse_frame(table: ColumnCache, schema: Schema) -> dict[Any, pd.Series]:
    """Return the parsed form of each column of `table` that is not in that form already.

    The columns of `table` must be `schema.features`, in order.
    """
    frame = table.frame
    sentinels = parse_sentinels(schema.missing)
    parsed_columns = {}
    for name, dtype, column in zip(frame.columns.tolist(), frame.dtypes.tolist(), schema.features.values()):
        values = None
        if column.kind in LABEL_KINDS:
            values = parse_label_column(table, name, column, schema.missing)
        elif not _is_parsed_dtype(dtype, column):
            values = parse_series(frame[name], column, schema.layout.decimal, schema.missing)
        if sentinels and column.kind in ("number", "integer"):
            values = frame[name] if values is None else values
            values = values.mask(values.isin(sentinels))
        if values is not None:
            parsed_columns[name] = values
    return parsed_columns


def replace_columns(frame: pd.DataFrame, columns: dict[Any, Any]) -> pd.DataFrame:
    """Return `frame` with new values for `columns`, without modifying it."""
    if not columns:
        return frame
    frame = frame.copy(deep=False)
    for name, values in columns.items():
        frame[name] = values
    return frame


def parse_label_column(
    table: ColumnCache, name: Any, column: Column, missing_markers: list[str]
) -> pd.Series | None:
    """Return the column `name` in the training spelling, or None if every label has that spelling."""
    codes, labels = table.factorize_column(name)
    categories = [match_category(label, column, missing_markers) if label else None for label in labels]
    parsed_labels = ["" if category is None else format_category(category) for category in categories]
    if parsed_labels == labels:
        return None
    strings = pd.array([label or None for label in parsed_labels], dtype="str")
    return pd.Series(strings.take(codes), table.frame.index, name=name)


def parse_series(
    series: pd.Series,
    column: Column,
    decimal: str | None,
    missing_markers: list[str],
    remedy: str = _PREDICTION_REMEDY,
) -> pd.Series:
    """Parse numbers, dates or durations from cells of any types.

    Raises:
        ValueError: for an invalid cell, unless the user's learners receive the column as strings.
    """
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    value_type = infer_value_type(series)
    if column.kind in NUMERIC_KINDS and value_type in _NUMERIC_VALUE_TYPES:
        return _cast_to_float(series)
    if column.kind == "date" and value_type == "period":
        return series

    # A cell that is a number is parsed already, so the unit and the decimal mark do not apply to it.
    numbers = None
    if column.kind in NUMERIC_KINDS and series.dtype == object and value_type != "string":
        is_number = np.array([isinstance(cell, Real | Decimal | np.bool_) for cell in series])
        numbers = _cast_to_float(series.where(is_number)).to_numpy()
        series = series.mask(is_number)

    is_duration = column.kind == "duration" or column.unit == DURATION_UNIT
    has_native_type = (series.dtype.kind == "M" and column.kind == "date") or (
        series.dtype.kind == "m" and is_duration
    )
    raw_column = _to_chunked_array(series) if has_native_type else to_raw_strings(series)
    name = str(series.name)
    decimal = decimal or ANY_DECIMAL
    if column.is_parsed_from_strings:
        values = _parse_valid_cells(name, raw_column, column, decimal, missing_markers)
    else:
        values = parse_named_column(name, raw_column, column, decimal, missing_markers, remedy)
    if numbers is not None:
        values = values.where(np.isnan(numbers), numbers)
    values.index = series.index
    return values


def _parse_valid_cells(
    name: str, raw_column: RawColumn, column: Column, decimal: str, missing_markers: list[str]
) -> pd.Series:
    """Parse a column that the user's learners receive as strings. An invalid cell becomes missing."""
    try:
        return parse_column(raw_column, column, decimal, missing_markers)
    except CellParseError as error:
        if column.is_encoded:
            warn_about_input(
                f"In X, column {name!r} has {error.value[:MAX_QUOTED_LENGTH]!r}, which does not have the "
                "type of the training values. Your own learners receive it unchanged, but the method and "
                "the built-in learners treat it as missing."
            )
        valid_cells = pc.if_else(pa.array(error.invalid_mask), None, raw_column)
    return parse_column(valid_cells, column, decimal, missing_markers)


def to_raw_strings(series: pd.Series) -> RawColumn:
    """Convert each cell to the string that a file would hold, or to null if it is missing."""
    if not isinstance(series.dtype, pd.StringDtype):
        series = series.astype(object).map(format_category, na_action="ignore").astype("str")
    return _to_chunked_array(series)


def _cast_to_float(series: pd.Series) -> pd.Series:
    return pd.Series(series.to_numpy(float, na_value=np.nan), series.index, name=series.name)


def _is_parsed_dtype(dtype: Any, column: Column) -> bool:
    if column.kind == "date":
        is_timezone_known = column.timezone is None or isinstance(dtype, pd.DatetimeTZDtype)
        return isinstance(dtype, pd.PeriodDtype) or (dtype.kind == "M" and is_timezone_known)
    return column.kind == "raw" or dtype.kind in ("m" if column.kind == "duration" else "fiub")


def _to_chunked_array(series: pd.Series) -> RawColumn:
    array = pa.array(series.array, from_pandas=True)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
