"""Description of the form in which the user's own learners receive the training table."""

import base64
import re
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from dynens.data.parsing import match_category
from dynens.data.schema import (
    LABEL_OR_RAW_KINDS,
    MAX_KNOWN_VALUES,
    MISSING_VALUES,
    Column,
    LearnerFormat,
    Schema,
)
from dynens.data.stored_categories import has_mostly_repeated_values
from dynens.data.string_templates import infer_template
from dynens.validation.column_types import format_category, infer_value_type
from dynens.validation.frames import ARROW_FRAME_TYPES, get_frame_type, to_arrow

_PLAIN_NUMBER_PATTERN = re.compile(r"-?[0-9]{1,100}(\.[0-9]+)?")


def add_learner_formats(
    schema: Schema, source: Any, frame: pd.DataFrame, parsed_frame: pd.DataFrame, is_prefit: bool
) -> Schema:
    """Return `schema` with the form of the training table.

    Args:
        source: the table as the user passed it.
        frame: `source` as a pandas frame, before parsing.
        is_prefit: whether the learners were fitted on other rows.
    """
    features = {}
    for (name, series), (key, column) in zip(frame.items(), schema.features.items()):
        if column.kind == "category" and not _has_all_categories(column, series):
            column = replace(column, kind="text", values=list(map(format_category, column.values or ())))
        learner_format = _infer_learner_format(series, parsed_frame[name], column, schema.layout.decimal)
        features[key] = replace(column, learner_format=replace(learner_format, is_prefit=is_prefit))

    frame_type = get_frame_type(source)
    arrow_schema = None
    if frame_type in ARROW_FRAME_TYPES:
        # The metadata of a Polars Enum lists its categories. The null type leaves a column's type open.
        fields = [
            field if _has_stored_dtype(column) else pa.field(field.name, pa.null())
            for field, column in zip(to_arrow(source).schema, features.values())
        ]
        arrow_schema = base64.b64encode(pa.schema(fields).serialize()).decode()
    return replace(schema, features=features, frame_type=frame_type, arrow_schema=arrow_schema)


def _has_all_categories(column: Column, series: pd.Series) -> bool:
    """Return whether `column` has what is needed to restore the categorical dtype of `series`."""
    categories = build_categories(column, str(series.cat.categories.dtype))
    return categories is not None and categories.equals(series.cat.categories)


def _has_stored_dtype(column: Column) -> bool:
    assert column.learner_format is not None
    return column.learner_format.value_type != "categorical" or column.kind == "category"


def _infer_learner_format(
    series: pd.Series, values: pd.Series, column: Column, decimal: str | None
) -> LearnerFormat:
    """Describe `series`, of which `values` is the parsed form."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return _infer_categorical_format(series.cat.categories, series.cat.ordered, column)
    learner_format = LearnerFormat(
        str(series.dtype), infer_value_type(series), missing_value=_infer_missing_value(series)
    )
    if not learner_format.has_strings:
        return learner_format
    if column.kind in LABEL_OR_RAW_KINDS:
        return _add_label_spellings(learner_format, series, column)

    is_valid = values.notna().to_numpy()
    cells = series[is_valid]
    if learner_format.value_type == "string":
        values_by_string = dict(zip(cells.tolist(), values[is_valid].tolist()))
        learner_format = replace(learner_format, template=infer_template(values_by_string, column, decimal))
    counts = cells.value_counts()
    if learner_format.template or len(counts) > MAX_KNOWN_VALUES or not has_mostly_repeated_values(counts):
        return learner_format
    return replace(learner_format, cells=_select_json_scalars(counts.index))


def _infer_missing_value(series: pd.Series) -> str | None:
    """Return `LearnerFormat.missing_value`. Without missing cells it is NaN, which imputers expect."""
    if series.dtype != object:
        return None
    names = set(map(str, series[series.isna()])) or {"nan"}
    return names.pop() if len(names) == 1 and names <= MISSING_VALUES.keys() else None


def _infer_categorical_format(categories: pd.Index, is_ordered: bool, column: Column) -> LearnerFormat:
    if column.kind == "category" or categories.inferred_type != "string":
        return LearnerFormat(str(categories.dtype), "categorical", is_ordered=is_ordered)
    return _add_label_spellings(LearnerFormat("str", "categorical"), categories.to_series(), column)


def _add_label_spellings(learner_format: LearnerFormat, series: pd.Series, column: Column) -> LearnerFormat:
    """Add the cells that differ from their stored category, and the template of numbers among strings."""
    # A cell of a mixed column may be unhashable.
    cells = dict.fromkeys(_select_json_scalars(series.dropna().tolist()))
    variants = []
    for cell in cells if column.values else ():
        category = match_category(format_category(cell), column, ())
        if category != cell and category in column.categories_by_label:
            variants.append(cell)
    numbers = {cell: parse_plain_number(cell) for cell in cells if isinstance(cell, str)}
    numbers = {string: number for string, number in numbers.items() if number is not None}
    return replace(learner_format, cells=variants, template=infer_template(numbers, column, None))


def _select_json_scalars(cells: Any) -> list[Any]:
    return [cell for cell in cells if isinstance(cell, str | int | float)]


def parse_plain_number(string: str) -> int | float | None:
    """Return the number that a reader such as `pandas.read_csv` makes of a code like "007", or None."""
    match = _PLAIN_NUMBER_PATTERN.fullmatch(string)
    if not match:
        return None
    return float(string) if match[1] else int(string)


def build_categories(column: Column, dtype_name: str) -> pd.Index | None:
    """Return `column.values` as categories of the dtype `dtype_name`, or None if that is impossible.

    >>> build_categories(Column("category", values=["(0, 5]"]), "interval[int64, right]").tolist()
    [Interval(0, 5, closed='right')]
    """
    if column.kind != "category" or column.values is None:
        return None
    try:
        dtype = pd.api.types.pandas_dtype(dtype_name)
        if not isinstance(dtype, pd.IntervalDtype):
            return pd.Index(column.values, dtype=dtype)
        bounds = zip(*(string[1:-1].split(", ") for string in column.values))
        left, right = (pd.Index(strings, dtype=object).astype(dtype.subtype) for strings in bounds)
        return pd.IntervalIndex.from_arrays(left, right, dtype.closed)
    except TypeError, ValueError, NotImplementedError:
        return None
