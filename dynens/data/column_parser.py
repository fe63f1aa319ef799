"""Parsing of a raw table's columns by name, with error messages that locate the invalid cell."""

import re
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import pandas as pd
import pyarrow as pa

from dynens.data.parsing import (
    ANY_DECIMAL,
    DEFAULT_YEAR_RANGE,
    DURATION_UNIT,
    MAX_QUOTED_LENGTH,
    SERIAL_DATE_UNIT,
    AmbiguousValueError,
    CellParseError,
    RawColumn,
    cast_to_string,
    expand_year,
    find_label_variants,
    has_ambiguous_day,
    is_string,
    parse_column,
    parse_labels,
)
from dynens.data.schema import Column, Layout
from dynens.data.type_inference import (
    infer_column,
    infer_dayfirst,
    infer_decimal,
    infer_utc_offset,
    is_mostly_numeric,
    is_serial_date_column,
    sample_strings,
)

_TYPE_DESCRIPTIONS = {"date": "a date", "boolean": "true or false", "clock": "a time of day"}


def parse_named_column(
    name: str,
    raw_column: RawColumn,
    column: Column,
    decimal: str | None,
    missing_markers: Sequence[str],
    remedy: str,
    row_offset: int = 0,
) -> pd.Series:
    """Parse a column, or raise a ValueError with the invalid cell's row and value, and `remedy`.

    `row_offset` is the number of data rows that precede `raw_column` in the file.
    """
    decimal = decimal or "."
    try:
        return parse_column(raw_column, column, decimal, missing_markers).rename(name)
    except CellParseError as error:
        error_type: type[ValueError] = AmbiguousValueError
        if column.kind == "date" and not expand_year(error.value, column.years or DEFAULT_YEAR_RANGE):
            problem = "has an ambiguous century"
            remedy = (
                "Save the years with four digits, or set their range in training: data.years=[1930,2005]."
            )
        elif column.kind == "date" and column.dayfirst is None and has_ambiguous_day(error.value):
            problem = "may start with the day or the month"
            remedy = "Write the dates as in 2024-01-31."
        else:
            error_type = ValueError
            problem = f"is not {_describe_expected_value(column, error.value, decimal)}"
        raise error_type(
            f"Column {name!r} has {error.value[:MAX_QUOTED_LENGTH]!r} in data row "
            f"{row_offset + error.row_index + 1:,}, which {problem}. {remedy}"
        ) from None


def _describe_expected_value(column: Column, invalid_value: str, decimal: str) -> str:
    if column.unit == "%":
        return "a percentage with its sign, such as 12%"
    if column.unit == DURATION_UNIT or column.kind == "duration":
        return "a duration, such as 1 day 02:30:00"
    if column.kind in _TYPE_DESCRIPTIONS:
        return _TYPE_DESCRIPTIONS[column.kind]
    if re.fullmatch(r"[-+\d.,eE]+", invalid_value):
        if decimal == ANY_DECIMAL:
            return "a number with an unambiguous decimal mark"
        return f"a number with {decimal!r} as its decimal mark (data.decimal)"
    return "a number"


@dataclass
class ColumnParser:
    """A raw table with the inferred types of its columns, which are parsed on demand.

    Attributes:
        columns: the type of each column. Callers may override an entry before they parse that column.
        categorical_names: the columns that are read as text, without merging label variants.
        mostly_numeric_names: the columns that are read as text although most of their values are numbers.
        merged_labels: for each parsed text column with label variants, the canonical label of each variant.
    """

    raw_table: pa.Table
    columns: dict[str, Column]
    decimal: str | None
    missing_markers: Sequence[str]
    categorical_names: Container[str]
    mostly_numeric_names: list[str]
    merged_labels: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def from_raw_table(
        cls,
        raw_table: pa.Table,
        names: Sequence[str],
        layout: Layout,
        categorical_names: Sequence[str] = (),
        missing_markers: Sequence[str] = (),
        dayfirst: bool | None = None,
        year_range: list[int] | None = None,
    ) -> Self:
        """Infer the types of the columns in `names` together, because they share one decimal mark."""
        is_parquet = layout.encoding is None and layout.sheet is None
        categorical_columns = dict.fromkeys(categorical_names, Column("text"))
        samples = {
            name: sample_strings(raw_table[name], missing_markers)
            for name in names
            if name not in categorical_columns
        }
        columns = {
            name: infer_column(raw_table[name], sample, has_declared_type=is_parquet)
            for name, sample in samples.items()
        }
        if layout.sheet is not None:
            serial_names = [name for name in samples if is_serial_date_column(name, raw_table[name])]
            columns |= dict.fromkeys(serial_names, Column("date", SERIAL_DATE_UNIT))
        columns |= categorical_columns

        string_samples = {name: sample for name, sample in samples.items() if is_string(raw_table[name])}
        numeric_samples = {
            name: sample for name, sample in string_samples.items() if columns[name].kind == "number"
        }
        decimal = layout.decimal or infer_decimal(numeric_samples, layout.separator)
        mostly_numeric_names = [
            name
            for name, sample in string_samples.items()
            if columns[name].kind == "text" and is_mostly_numeric(sample)
        ]
        for name, column in columns.items():
            if column.kind == "date":
                column_dayfirst = infer_dayfirst(name, raw_table[name]) if dayfirst is None else dayfirst
                timezone = infer_utc_offset(samples[name]) if string_samples.get(name) else None
                columns[name] = replace(column, dayfirst=column_dayfirst, years=year_range, timezone=timezone)
        return cls(raw_table, columns, decimal, missing_markers, set(categorical_names), mostly_numeric_names)

    def parse_column(
        self, name: str, alternative_remedy: str = "add the column to data.categorical or data.drop"
    ) -> pd.Series:
        """Parse one column. `alternative_remedy` ends the error message for an invalid cell."""
        column = self.columns[name]
        if column.kind == "text":
            return self.parse_labels(name)
        remedy = f"Correct it, list it in data.missing, or {alternative_remedy}."
        return parse_named_column(
            name, self.raw_table[name], column, self.decimal, self.missing_markers, remedy
        )

    def parse_columns(self, names: Sequence[str]) -> dict[str, pd.Series]:
        """Parse several columns, the numeric ones in parallel, because Arrow's cast releases the GIL."""
        numeric_names = [name for name in names if self.columns[name].kind == "number"]
        # One task for each thread, as thousands of futures would slow down the garbage collector.
        batch_size = len(numeric_names) // pa.cpu_count() + 1
        batches = [
            numeric_names[start : start + batch_size] for start in range(0, len(numeric_names), batch_size)
        ]
        with ThreadPoolExecutor(pa.cpu_count()) as executor:
            parsed_batches = executor.map(lambda batch: list(map(self.parse_column, batch)), batches)
            numbers = dict(zip(numeric_names, chain.from_iterable(parsed_batches)))
        return {name: numbers[name] if name in numbers else self._parse_feature(name) for name in names}

    def _parse_feature(self, name: str) -> pd.Series:
        values = self.parse_column(name)
        if name not in self.categorical_names:
            return values
        # `fit` parses strings and merges their variants, unless they have the categorical dtype.
        raw_column = cast_to_string(self.raw_table[name])
        kind = infer_column(raw_column, sample_strings(raw_column), has_declared_type=True).kind
        if kind == "text" and not find_label_variants(values):
            return values
        values = values.astype("category")
        self.columns[name] = Column.from_series(values)
        return values

    def parse_labels(self, name: str) -> pd.Series:
        """Parse a column as text, and merge labels that differ only in case or whitespace."""
        labels = parse_labels(self.raw_table[name], ["?", *self.missing_markers]).rename(name)
        if name in self.categorical_names:
            return labels
        canonical_labels = find_label_variants(labels)
        if not canonical_labels:
            return labels
        self.merged_labels[name] = canonical_labels
        return labels.map(canonical_labels).fillna(labels)
