"""Inference of the schema of an in-memory training table, by the rules for files."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from dynens.data.checks import iter_label_variant_notes, iter_text_notes
from dynens.data.frame_parser import parse_label_column, parse_series, replace_columns, to_raw_strings
from dynens.data.parsing import AmbiguousValueError, find_label_variants, match_category
from dynens.data.schema import Column, Layout, Schema
from dynens.data.type_inference import (
    find_unambiguous_decimal,
    infer_column,
    infer_dayfirst,
    infer_decimal,
    infer_utc_offset,
    is_mostly_numeric,
    sample_strings,
)
from dynens.preprocessing.column_cache import ColumnCache
from dynens.validation.column_types import (
    TEXT_TYPES,
    ColumnTypes,
    infer_column_types,
    infer_value_type,
    is_id_column,
)

_CONVERSION_REMEDY = 'Convert it with pandas.to_numeric or pandas.to_datetime, or with astype("category").'
_CATEGORICAL_REMEDY = 'convert the column with astype("category")'


@dataclass
class TrainingFrame:
    """A training table and its schema.

    Attributes:
        X: the parsed table.
        notes: warnings to show to the user.
    """

    X: pd.DataFrame
    schema: Schema
    column_types: ColumnTypes
    notes: list[str]


def parse_training_frame(X: pd.DataFrame, outputs: Any, has_raw_input_learners: bool) -> TrainingFrame:
    """Infer the types of the string columns of `X`, and parse them.

    Args:
        outputs: the precomputed outputs, if any, whose columns are part of the schema.
        has_raw_input_learners: whether a learner may parse strings itself. If so, a column with an invalid
            value stays text. A column with an ambiguous value always does.
    """
    schema = Schema.from_arrays(X, outputs)
    assert schema is not None
    if len(schema.features) < X.shape[1]:
        raise ValueError("X has column names that are equal as strings, such as 1 and '1'. Rename them.")
    features = dict(schema.features)
    samples = {}
    columns = {}
    for name, column in zip(X, features.values()):
        if column.kind == "text" and _has_string_cells(X[name]) and not is_id_column(X[name]):
            raw_column = to_raw_strings(X[name])
            samples[name] = sample_strings(raw_column)
            if samples[name]:
                columns[name] = infer_column(raw_column, samples[name], has_declared_type=True)
    decimal = find_unambiguous_decimal(
        samples[name] for name, column in columns.items() if column.kind == "number"
    )

    notes = []
    parsed_columns = {}
    for name, column in columns.items():
        if column.kind == "text":
            continue
        if column.kind == "date":
            column = replace(column, timezone=infer_utc_offset(samples[name]))
        try:
            features[str(name)], parsed_columns[name] = _parse_strings(
                X[name], column, samples[name], decimal
            )
        except ValueError as error:
            if not (has_raw_input_learners or isinstance(error, AmbiguousValueError)):
                raise
            notes.append(f"{error} Until then, dynens encodes the column as text.")
    X = replace_columns(X, parsed_columns)

    column_types = infer_column_types(X)
    merged_labels = {}
    label_columns = {}
    for name in samples:
        if column_types[name] not in ("category", *TEXT_TYPES):
            continue
        is_category = column_types[name] == "category"
        variants = _find_variants(X[name]) if is_category else {}
        if variants:
            merged_labels[str(name)] = variants
        labels = _parse_labels(X[name], variants, keep_spelling=is_category)
        if labels is not None:
            label_columns[name] = labels
    X = replace_columns(X, label_columns)

    # In a frame, strings of only digits are deliberate codes.
    mostly_numeric_names = [
        name
        for name, column in columns.items()
        if column.kind == "text"
        and is_mostly_numeric(samples[name])
        and not "".join(samples[name]).isdecimal()
    ]
    notes += iter_text_notes(mostly_numeric_names, merged_labels, _CATEGORICAL_REMEDY)
    notes += iter_label_variant_notes((name, X[name]) for name in samples if column_types[name] == "category")
    schema = replace(schema, features=features, layout=Layout(decimal=decimal))
    return TrainingFrame(X, schema, column_types, notes)


def parse_time_strings(time: Any) -> Any:
    """Parse `time` if it consists of dates as strings. Return any other value unchanged."""
    if time is None or pd.api.types.infer_dtype(pd.Series(time)) != "string":
        return time
    series = pd.Series(time, name="time")
    raw_column = to_raw_strings(series)
    sample = sample_strings(raw_column)
    column = infer_column(raw_column, sample, has_declared_type=True)
    return _parse_strings(series, column, sample, None)[1] if column.kind == "date" else time


def _has_string_cells(series: pd.Series) -> bool:
    """Return whether `series` holds strings, possibly among other scalars, as a spreadsheet's column does."""
    if infer_value_type(series) == "string":
        return True
    cell_types = set(map(type, series)) if series.dtype == object else set()
    return str in cell_types and all(map(pd.api.types.is_scalar, series))


def _parse_strings(
    series: pd.Series, column: Column, sample: list[str], decimal: str | None
) -> tuple[Column, pd.Series]:
    """Return `column` with its parsing options, and the parsed values. Raise if a value is ambiguous."""
    name = str(series.name)
    if column.kind == "number" and decimal is None:
        decimal = infer_decimal({name: sample}, None, remedy=_CONVERSION_REMEDY)
    if column.kind == "date":
        column = replace(
            column, dayfirst=infer_dayfirst(name, to_raw_strings(series), remedy=_CONVERSION_REMEDY)
        )
    values = parse_series(series, column, decimal, [], _CONVERSION_REMEDY)
    if column.kind == "date":
        column = replace(column, years=Column.from_series(values).years)
    return column, values


def _find_variants(series: pd.Series) -> dict[str, str]:
    """Return the result of `find_label_variants`. Surrounding whitespace is never significant."""
    strings = to_raw_strings(series).to_pandas()
    labels = strings.value_counts().index
    spellings = dict(zip(labels.str.strip()[::-1], labels[::-1]))
    variants = find_label_variants(strings.str.strip())
    canonical_labels = {label: spellings[variants.get(label.strip(), label.strip())] for label in labels}
    return {label: canonical for label, canonical in canonical_labels.items() if label != canonical}


def _parse_labels(series: pd.Series, variants: dict[str, str], keep_spelling: bool) -> pd.Series | None:
    """Merge `variants` and recognize missing values, as prediction does. Return None if nothing changes.

    Args:
        keep_spelling: whether a label keeps its surrounding whitespace, which a user's learner may expect.
    """
    table = ColumnCache(series.to_frame())
    column = Column("text")
    if keep_spelling:
        labels = [label for label in table.factorize_column(series.name)[1] if label not in variants]
        values = [label for label in labels if match_category(label, column, ()) is not None]
        column = Column("text", values=values)
    if not variants:
        return parse_label_column(table, series.name, column, [])
    strings = to_raw_strings(series).to_pandas().set_axis(series.index).rename(series.name)
    merged = strings.map(variants).fillna(strings)
    return merged.where(merged.isin(column.values))
