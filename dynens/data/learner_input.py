"""Conversion of new rows to the form in which the user's own learners received the training table."""

import base64
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dynens.data.frame_parser import parse_series, replace_columns
from dynens.data.learner_formats import build_categories, parse_plain_number
from dynens.data.parsing import MAX_QUOTED_LENGTH, differs_in_code_case, match_category
from dynens.data.schema import LABEL_OR_RAW_KINDS, MISSING_VALUES, Column, LearnerFormat, Schema
from dynens.data.string_templates import EPOCH, format_value
from dynens.preprocessing.column_cache import ColumnCache
from dynens.utils.input_warnings import warn_about_input
from dynens.validation.column_types import format_category, infer_value_type
from dynens.validation.frames import ARROW_FRAME_TYPES, convert_from_arrow, get_frame_type, to_arrow


def build_learner_input(source: Any, table: ColumnCache, parsed_frame: pd.DataFrame, schema: Schema) -> Any:
    """Return new rows as the type of table, and with the dtypes and spellings, that the learners know.

    Args:
        source: the rows as the user passed them.
        table: `source` as a pandas frame with the training columns, before parsing.
    """
    frame = table.frame
    columns = {}
    for name, dtype, column in zip(frame.columns.tolist(), frame.dtypes.tolist(), schema.features.values()):
        learner_format = column.learner_format
        assert learner_format is not None
        if learner_format.value_type == "categorical":
            values = _restore_categorical(table, name, column, learner_format, schema.missing)
        elif column.kind in LABEL_OR_RAW_KINDS:
            values = _restore_labels(table, name, dtype, column, learner_format, schema.missing)
        elif learner_format.has_strings:
            values = _restore_strings(frame[name], parsed_frame[name], column, learner_format, schema)
        elif dtype.kind == "O" or schema.missing or str(dtype) != learner_format.dtype:
            values = _restore_dtype(frame[name], parsed_frame[name], column, learner_format)
        else:
            values = None
        if learner_format.missing_value is not None:
            values = _restore_missing_cells(
                frame[name] if values is None else values, learner_format.missing_value
            )
        if values is not None:
            columns[name] = values

    frame = replace_columns(frame, columns)
    if schema.frame_type == "records":
        return np.array(frame.astype(object).where(frame.notna(), None).to_dict("records"))
    if schema.arrow_schema is None:
        return frame
    # pandas cannot distinguish NaN from null, so an unchanged column is taken from `source`.
    source_table = to_arrow(source) if get_frame_type(source) in ARROW_FRAME_TYPES else None
    arrow_schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema.arrow_schema)))
    fields = []
    arrays = []
    for name, field in zip(frame, arrow_schema):
        array = pa.array(frame[name]) if source_table is None or name in columns else source_table[name]
        if pa.types.is_null(field.type) and source_table is not None:
            field = source_table.field(name)
        # The cast fails rather than lose information, as for 1.5 in a column of integers.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            array = (
                pa.nulls(len(array), field.type) if array.null_count == len(array) else array.cast(field.type)
            )
        fields.append(field.with_type(array.type).with_nullable(True))
        arrays.append(array)
    return convert_from_arrow(pa.table(arrays, pa.schema(fields)), schema.frame_type)


def _restore_missing_cells(series: pd.Series, missing_value: str) -> pd.Series:
    """Return `series` with the training column's object in each missing cell."""
    is_missing = series.isna().to_numpy()
    if not is_missing.any():
        return series
    cells = series.to_numpy(object, copy=True)
    cells[is_missing] = MISSING_VALUES[missing_value]
    return pd.Series(cells, series.index, dtype=object)


def _restore_categorical(
    table: ColumnCache, name: Any, column: Column, learner_format: LearnerFormat, missing_markers: list[str]
) -> pd.Categorical | pd.Series | None:
    """Return the column with the training categories, or None if it needs no change.

    An unseen category becomes missing, unless the learners are prefit and so may know it.
    """
    categories = build_categories(column, learner_format.dtype)
    if categories is None:
        return _restore_category_values(table, name, column, learner_format, missing_markers)
    if learner_format.is_prefit:
        dtype = table.frame[name].dtype
        if isinstance(dtype, pd.CategoricalDtype) and categories.isin(dtype.categories).all():
            return None
    codes, labels = table.factorize_column(name)
    matches = [_match_learner_category(label, column, learner_format, ()) for label in labels]
    category_codes = pd.Index(column.values, dtype=object).get_indexer(pd.Index(matches, dtype=object))
    row_codes = category_codes[codes]
    # A missing value has the label "" too.
    if "" in column.categories_by_label:
        row_codes[table.frame[name].isna().to_numpy()] = -1
    values = pd.Categorical.from_codes(row_codes, categories, learner_format.is_ordered)
    if not learner_format.is_prefit:
        return values
    is_unseen = (row_codes < 0) & pd.notna(np.array(matches, dtype=object))[codes]
    return _append_categories(values, table.frame[name], is_unseen & table.frame[name].notna().to_numpy())


def _append_categories(values: pd.Categorical, series: pd.Series, is_unseen: np.ndarray) -> pd.Categorical:
    """Return `values` with the cells of `series` at `is_unseen`, whose codes follow the existing ones."""
    if not is_unseen.any():
        return values
    categories = values.categories
    unseen_cells = series[is_unseen].astype(object)
    with suppress(ValueError, TypeError):
        if categories.dtype.kind != "i" or not (unseen_cells.astype(float) % 1).any():
            unseen_cells = unseen_cells.astype(categories.dtype)
    values = values.add_categories(pd.Index(unseen_cells.unique()).difference(categories))
    values[is_unseen] = unseen_cells.to_numpy()
    return values


def _restore_category_values(
    table: ColumnCache, name: Any, column: Column, learner_format: LearnerFormat, missing_markers: list[str]
) -> pd.Series | None:
    """Restore a categorical column whose categories the schema lacks.

    Only the user can supply the categorical dtype: categories from the batch would give other codes.
    """
    series = table.frame[name]
    if isinstance(series.dtype, pd.CategoricalDtype):
        return None
    warn_about_input(
        f"In X, column {name!r} was categorical in training, but the model does not store its categories. "
        "If a learner of your own needs them, pass the column with the dtype of the training column."
    )
    if learner_format.dtype == "str":
        return _restore_labels(table, name, series.dtype, column, learner_format, missing_markers)
    if learner_format.dtype.startswith(("int", "uint", "float")):
        with suppress(ValueError, TypeError):
            return pd.to_numeric(series)
    for cell in series:
        if isinstance(cell, str):
            raise _make_form_error(name, cell, "the categorical dtype of the training column")
    return None


def _match_learner_category(
    label: str, column: Column, learner_format: LearnerFormat, missing_markers: Any
) -> Any:
    """Return the result of `match_category`, except for a code that a prefit learner may distinguish."""
    category = match_category(label, column, missing_markers)
    return label if learner_format.is_prefit and differs_in_code_case(label, category) else category


def _restore_labels(
    table: ColumnCache,
    name: Any,
    dtype: Any,
    column: Column,
    learner_format: LearnerFormat,
    missing_markers: list[str],
) -> pd.Series | None:
    """Return the column with the training cell for each label, or None if it needs no change."""
    is_mixed = learner_format.has_strings and learner_format.value_type != "string"
    if not (learner_format.has_strings or learner_format.value_type == "categorical"):
        return None
    if is_mixed and not learner_format.cells:
        return None
    has_training_dtype = str(dtype) == learner_format.dtype
    if not (is_mixed or isinstance(dtype, pd.StringDtype) or infer_value_type(table.frame[name]) == "string"):
        has_training_dtype = False
        table = ColumnCache(_convert_to_labels(table.frame[name], column, learner_format).to_frame(name))

    codes, labels = table.factorize_column(name)
    restored_labels: list[Any] = list(labels)
    if column.values is not None:
        cells = learner_format.cells_by_label
        for index, label in enumerate(labels):
            category = _match_learner_category(label, column, learner_format, missing_markers)
            if label in cells:
                restored_labels[index] = cells[label]
            elif category in column.categories_by_label:
                restored_labels[index] = category
            elif label in missing_markers:
                restored_labels[index] = None
    if restored_labels == labels and has_training_dtype:
        return None
    series = table.frame[name]
    restored = pd.Series(np.array(restored_labels, dtype=object)[codes], series.index, dtype=object)
    if is_mixed:
        # An unseen cell keeps its type.
        is_unchanged = np.array([restored == label for restored, label in zip(restored_labels, labels)])
        is_stored = np.array([label in column.categories_by_label for label in labels])
        restored = restored.mask((is_unchanged & ~is_stored)[codes], series.astype(object))
    return _cast_strings(restored.mask(series.isna().to_numpy()), learner_format.dtype)


def _convert_to_labels(series: pd.Series, column: Column, learner_format: LearnerFormat) -> pd.Series:
    """Convert each cell that is not a string to its training string. Raise if that is not known."""

    @lru_cache(maxsize=None, typed=True)
    def convert_scalar(cell: Any) -> str:
        label = format_category(cell)
        is_number = isinstance(cell, Real | Decimal) and not isinstance(cell, bool)
        category = match_category(label, column, ())
        if category in column.categories_by_label:
            if not is_number or learner_format.template:
                return category
            # The number 3.1 may stand for "3.1" or for "3.10".
            if sum(parse_plain_number(string) == cell for string in column.values or ()) <= 1:
                return category
        elif is_number and learner_format.template:
            return format_value(cell, learner_format.template, column, None)
        elif isinstance(cell, bool):
            return label
        raise _make_form_error(series.name, cell)

    def convert_cell(cell: Any) -> str:
        return (
            convert_scalar(cell) if pd.api.types.is_scalar(cell) and not isinstance(cell, str) else str(cell)
        )

    return series.astype(object).map(convert_cell, na_action="ignore").astype("str")


def _restore_strings(
    series: pd.Series, values: pd.Series, column: Column, learner_format: LearnerFormat, schema: Schema
) -> pd.Series | None:
    """Return the training cell of each of the parsed `values`. Raise if a number or a date has none.

    A string that has none is kept.
    """
    is_mixed = learner_format.value_type != "string"
    if is_mixed and not learner_format.cells:
        return None
    decimal = schema.layout.decimal
    template = learner_format.template
    known_strings = set(learner_format.cells)
    cells_by_value = {}
    if learner_format.cells and not (series.dtype == "str" and known_strings.issuperset(series.dropna())):
        # The most frequent cell of a value is the last to be inserted.
        training_cells = pd.Series(learner_format.cells[::-1], dtype=object, name=series.name)
        cells_by_value = dict(zip(parse_series(training_cells, column, decimal, []), training_cells))
    # A prefit learner may distinguish the codes "3.1" and "3.10", of which `fit` saw only one.
    keep_strings = learner_format.is_prefit and column.kind == "number"

    @cache
    def restore_value(value: Any) -> Any:
        return format_value(value, template, column, decimal) if template else cells_by_value.get(value)

    restored_cells = []
    for cell, value, is_missing, is_unparsed in zip(
        series.tolist(), values.tolist(), series.isna().tolist(), values.isna().tolist()
    ):
        is_string = isinstance(cell, str)
        if is_missing or (is_string and (is_unparsed or keep_strings or cell in known_strings)):
            restored_cells.append(cell if is_string else None)
            continue
        restored_cell = None if is_unparsed else restore_value(value)
        if restored_cell is None and not (is_string or is_mixed):
            raise _make_form_error(series.name, cell)
        restored_cells.append(cell if restored_cell is None else restored_cell)
    return _cast_strings(pd.Series(restored_cells, series.index, dtype=object), learner_format.dtype)


def _make_form_error(name: Any, cell: Any, dtype_description: str = "the dtype str") -> ValueError:
    return ValueError(
        f"Column {name!r} has the {type(cell).__name__} {str(cell)[:MAX_QUOTED_LENGTH]}, which dynens cannot "
        f"convert to the form that your learners were trained on. Pass the column with {dtype_description}, "
        "in the training format."
    )


def _cast_strings(strings: pd.Series, dtype_name: str) -> pd.Series:
    # pandas cannot parse the name of an Arrow type with parameters, such as a dictionary.
    return strings.astype("str" if "<" in dtype_name else dtype_name)


def _restore_dtype(
    series: pd.Series, values: pd.Series, column: Column, learner_format: LearnerFormat
) -> pd.Series | None:
    """Cast the parsed `values` to the training dtype, unless that would change a value."""
    value_type = learner_format.value_type
    if series.dtype.kind == "O" and (str(series.dtype), infer_value_type(series)) == (
        learner_format.dtype,
        value_type,
    ):
        return None
    if value_type == "time":
        values = (EPOCH + values).dt.time
    elif column.kind == "date" and values.dtype.kind == "M":
        values = pd.to_datetime(values, utc=True).dt.tz_convert(column.timezone)
        if value_type == "date":
            values = values.dt.date
    elif value_type == "decimal":
        values = values.map(lambda number: Decimal(str(number)), na_action="ignore")
    elif value_type == "boolean" and values.dropna().isin([0, 1]).all():
        values = values.astype("boolean")
    with suppress(ValueError, TypeError, NotImplementedError):
        if learner_format.dtype == "object":
            return values.astype(object).where(values.notna(), None)
        cast_values = values.astype(learner_format.dtype)
        if value_type not in ("integer", "boolean") or cast_values.astype(float).equals(values.astype(float)):
            return cast_values
    return values.astype(float) if values.dtype == "boolean" else values
