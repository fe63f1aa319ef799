"""Chunked reader for prediction files, which parses them with the training file's schema."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa

from dynens.data.checks import check_totals_label
from dynens.data.column_parser import parse_named_column
from dynens.data.formats import Block, add_encoding_hint, read_blocks, resolve_file_path
from dynens.data.header import LayoutHints
from dynens.data.names import match_names, normalize_name
from dynens.data.options import make_layout
from dynens.data.parsing import (
    ANY_DECIMAL,
    SERIAL_DATE_UNIT,
    RawColumn,
    cast_to_string,
    is_blank,
    is_string,
    to_trimmed_strings,
)
from dynens.data.row_units import check_units_row
from dynens.data.schema import Column, Layout, Schema
from dynens.data.type_inference import find_unambiguous_decimal, infer_dayfirst, infer_decimal, sample_strings
from dynens.utils.text import format_names

_MAX_SAMPLED_UNUSED_COLUMNS = 50
# Rounding removes the floating-point error of converting between percentages and fractions.
_PERCENT_DECIMALS = 12


@dataclass
class Chunk:
    """Consecutive rows, indexed by their 0-based position in the file. Rows of empty cells are skipped."""

    ids: pd.DataFrame
    X: pd.DataFrame
    outputs: pd.DataFrame | None


def read_chunks(
    path: str | Path, schema: Schema, chunk_size: int = 50_000, **read_options: Any
) -> Iterator[Chunk]:
    """Yield a file's data rows in order, in chunks of at most `chunk_size`.

    `read_options` are the parameters of `make_layout`.
    """
    user_layout = make_layout(**read_options)
    hints = make_layout_hints(schema)
    parser = None
    for block in read_blocks(resolve_file_path(path), user_layout, hints):
        with add_encoding_hint(block.layout):
            if parser is None:
                parser = _BlockParser.from_first_block(block, schema, read_options.get("dayfirst"))
            frame = parser.parse_block(block)
        id_names = [name for name in schema.ids if name in parser.source_names]
        for start in range(0, len(frame), chunk_size):
            chunk_frame = frame.iloc[start : start + chunk_size]
            outputs = chunk_frame[list(schema.outputs)] if schema.outputs else None
            yield Chunk(chunk_frame[id_names], chunk_frame[list(schema.features)], outputs)
    categories = {value for column in schema.features.values() for value in column.values or ()}
    check_totals_label(block.layout, block.raw_table, categories)


def make_layout_hints(schema: Schema) -> LayoutHints:
    """Return what the training file tells about the header and the format of a new file."""
    names = [*schema.features, *schema.outputs, *schema.ids]
    column_names = frozenset(normalize_name(name) for name in names if not name.isdecimal())
    return LayoutHints(
        column_names,
        replace(schema.layout, header=not schema.positions),
        (*schema.features, *schema.outputs),
        tuple(schema.ids),
    )


def apply_header_names(path: Path, schema: Schema, **read_options: Any) -> Schema:
    """Return the schema of a model fitted on an array, with feature names from the file's header, if any."""
    if not read_options["header"] and all(
        column.kind in ("text", "raw") for column in schema.features.values()
    ):
        # With only text columns, a header cannot be distinguished from a data row.
        return schema
    block = next(read_blocks(path, make_layout(**read_options), LayoutHints()))
    names = [name for name in block.raw_table.column_names if name not in (*schema.ids, *schema.outputs)]
    if not block.layout.header or set(schema.features) <= set(names):
        return schema
    if len(names) != len(schema.features):
        raise ValueError(
            f"The model was fitted on an array and takes {len(schema.features)} columns in order, but the "
            f"file has {len(names)}. Remove the extra columns, or name them with --id."
        )
    return replace(schema, features=dict(zip(names, schema.features.values())), positions=[])


@dataclass
class _BlockParser:
    """Parser for the successive blocks of one file.

    A file with the training file's separator has its decimal mark and day/month order too, so that no row
    depends on another. Another separator suggests another locale, which is inferred from the file's values.

    Attributes:
        source_names: the file's column name for each schema column that the file has.
        has_contradicting_decimal: whether an unused column has another decimal mark than the training file.
        dayfirst: the day/month order of each column, None until it is known.
    """

    schema: Schema
    source_names: dict[str, str]
    has_training_separator: bool
    has_contradicting_decimal: bool
    decimal: str | None
    dayfirst: dict[str, bool | None]
    n_parsed_rows: int = 0

    @classmethod
    def from_first_block(cls, block: Block, schema: Schema, dayfirst: bool | None) -> Self:
        source_names = _match_columns(block.raw_table, block.layout, schema)
        has_training_separator = block.layout.separator == schema.layout.separator
        decimal = schema.layout.decimal if has_training_separator else None

        # Columns that the model does not use can also contradict the training file's decimal mark.
        unused_columns = block.raw_table.drop_columns(list(set(source_names.values()))).columns
        observed_decimal = find_unambiguous_decimal(
            sample_strings(raw_column)
            for raw_column in unused_columns[:_MAX_SAMPLED_UNUSED_COLUMNS]
            if is_string(raw_column)
        )
        has_contradicting_decimal = observed_decimal not in (None, decimal)
        dayfirst_by_name: dict[str, bool | None] = dict.fromkeys(schema.features | schema.outputs, dayfirst)
        if block.layout.header and block.layout.is_csv_or_excel:
            check_units_row(block.raw_table, source_names, schema)
        return cls(
            schema, source_names, has_training_separator, has_contradicting_decimal, decimal, dayfirst_by_name
        )

    def parse_block(self, block: Block) -> pd.DataFrame:
        columns = self.schema.features | self.schema.outputs
        raw_columns = {name: block.raw_table[source_name] for name, source_name in self.source_names.items()}
        numeric_samples = {
            name: sample_strings(raw_columns[name], self.schema.missing)
            for name, column in columns.items()
            if column.kind in ("number", "integer") and is_string(raw_columns[name])
        }
        layout = block.layout
        self.decimal = layout.decimal or self._select_decimal(numeric_samples, layout)
        values = {
            name: self._parse_column(name, raw_columns[name], column, layout)
            for name, column in columns.items()
        }
        for name in self.schema.ids:
            if name in raw_columns:
                values[name] = cast_to_string(raw_columns[name]).to_pandas()
        n_rows = len(block.row_indices)
        self.n_parsed_rows += n_rows
        return pd.DataFrame(values, index=range(n_rows), copy=False).set_axis(block.row_indices)

    def _select_decimal(self, numeric_samples: dict[str, list[str]], layout: Layout) -> str | None:
        if not (self.has_training_separator and layout.separator):
            return infer_decimal(
                numeric_samples, layout.separator, None if self.has_contradicting_decimal else self.decimal
            )
        training_decimal = self.schema.layout.decimal
        if self.has_contradicting_decimal or not training_decimal:
            # This raises for a number that could have either decimal mark.
            infer_decimal(numeric_samples, layout.separator)
        return training_decimal or ANY_DECIMAL

    def _parse_column(self, name: str, raw_column: RawColumn, column: Column, layout: Layout) -> pd.Series:
        # An Excel percentage cell stores 0.12, while the text "12%" is parsed as 12. Use the training scale.
        scale = 1.0
        if column.unit == "%" and self.source_names[name] in (layout.percent or ()):
            column = Column("number")
            scale = 100
        elif (
            column.kind == "number"
            and name in (self.schema.layout.percent or ())
            and any("%" in text for text in sample_strings(raw_column))
        ):
            column = Column("number", "%")
            scale = 0.01
        has_training_locale = (self.decimal or ".") in (self.schema.layout.decimal or ".", ANY_DECIMAL)
        remedy = "Correct it, or leave the cell empty."
        if column.kind == "date":
            if self.dayfirst[name] is None:
                training_dayfirst = column.dayfirst if self.has_training_separator else None
                # This raises for a date that the training order does not resolve either.
                inferred_dayfirst = infer_dayfirst(name, raw_column, training_dayfirst)
                self.dayfirst[name] = inferred_dayfirst if training_dayfirst is None else training_dayfirst
            if self.dayfirst[name] is not None:
                remedy += " If the file has another day/month order, set data.dayfirst."
            has_training_locale = self.dayfirst[name] == column.dayfirst
            if layout.sheet is not None:
                column = replace(column, unit=SERIAL_DATE_UNIT)
            column = replace(column, dayfirst=self.dayfirst[name])
        values = parse_named_column(
            name,
            raw_column,
            column,
            self.decimal,
            self.schema.missing,
            remedy=remedy,
            row_offset=self.n_parsed_rows,
        )
        if (
            column.is_parsed_from_strings
            and is_string(raw_column)
            and has_training_locale
            and layout.sheet is None
        ):
            # The user's learners read these strings themselves.
            return to_trimmed_strings(raw_column).to_pandas()
        return values if scale == 1 else (scale * values).round(_PERCENT_DECIMALS)


def _match_columns(raw_table: pa.Table, layout: Layout, schema: Schema) -> dict[str, str]:
    """Map each schema column to its name in the file."""
    if not layout.header:
        return dict(zip(_get_positional_names(raw_table, schema), raw_table.column_names))
    required_names = [*schema.features, *schema.outputs]
    trimmed_names = {name: " ".join(name.split()) for name in [*required_names, *schema.ids]}
    available_names = [name for name in raw_table.column_names if name != schema.target]
    matches = match_names(trimmed_names.values(), available_names)
    missing_names = [name for name in required_names if trimmed_names[name] not in matches]
    if missing_names:
        matched_names = set(matches.values())
        unmatched_names = [name for name in available_names if name not in matched_names]
        hint = f" Unmatched columns: {format_names(unmatched_names)}." if unmatched_names else ""
        raise ValueError(
            f"The file lacks {format_names(missing_names)}, which the model requires.{hint} "
            "Add or rename columns."
        )
    return {name: matches[trimmed] for name, trimmed in trimmed_names.items() if trimmed in matches}


def _get_positional_names(raw_table: pa.Table, schema: Schema) -> list[str]:
    """Return the column names of a headerless file: the training file's, with or without the target."""
    names_with_target = schema.positions
    if not names_with_target:
        raise ValueError("The model matches columns by name, but the file has no header. Add one.")
    names_without_target = [name for name in names_with_target if name != schema.target]
    n_filled_columns = max(
        index + 1 for index, column in enumerate(raw_table.columns) if not is_blank(column)
    )
    candidates = [
        names
        for names in (names_with_target, names_without_target)
        if n_filled_columns <= len(names) <= raw_table.num_columns
    ]
    # If both candidates match the column count, they must agree on the position of every feature.
    if not candidates or candidates[0][: len(candidates[-1])] != candidates[-1]:
        raise ValueError(
            f"The file has no header and {n_filled_columns} non-empty columns, but the model takes "
            f"{len(names_without_target)}, or {len(names_with_target)} with the target. "
            f"Use those columns, or add a header: {format_names(names_without_target, 3)}."
        )
    return candidates[0]
