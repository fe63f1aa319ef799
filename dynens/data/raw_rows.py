"""The cells of one file, in forms that can be compared with another file's regardless of spelling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.column_parser import ColumnParser
from dynens.data.formats import Block, add_encoding_hint
from dynens.data.names import UNNAMED_INDEX, match_names
from dynens.data.parquet import PARQUET_SUFFIXES, read_unnamed_index
from dynens.data.parsing import is_nested, to_trimmed_strings
from dynens.data.schema import Layout
from dynens.data.type_inference import infer_dayfirst, infer_decimal, sample_strings
from dynens.utils.text import normalize_spelling

_CODE_PATTERN = r"[A-Za-z]+[_-]?\d+|\d+[A-Za-z]+"
_DIGITS_BY_BOOLEAN = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# A copy of a number may have been rounded to this many decimals or fewer.
_MAX_ROUNDED_DECIMALS = 8
# The error of float32 and of six significant digits, and its limit as a fraction of the standard deviation.
_RELATIVE_TOLERANCE = 1e-5
_MAX_SPREAD_FRACTION = 1e-3


@dataclass(frozen=True)
class CellOptions:
    """The user's options for cells. `decimal` and `dayfirst` apply where a file's values are ambiguous."""

    decimal: str | None = None
    dayfirst: bool | None = None
    missing_markers: Sequence[str] = ()
    year_range: list[int] | None = None


@dataclass
class RawRows:
    """A file's unparsed table, whose columns are parsed on demand.

    Attributes:
        empty_indices: the 0-based indices in the file of the rows of empty cells, which `raw_table` lacks.
    """

    path: Path
    layout: Layout
    raw_table: pa.Table
    options: CellOptions = field(default_factory=CellOptions)
    empty_indices: Sequence[int] = ()
    _strings: dict[str, pd.Series] = field(default_factory=dict, init=False)
    _values: dict[str, pd.Series] = field(default_factory=dict, init=False)

    @classmethod
    def from_block(cls, path: Path, block: Block, options: CellOptions) -> Self:
        empty_indices = np.delete(np.arange(block.stop_index), block.row_indices)
        return cls(path, block.layout, block.raw_table, options, empty_indices.tolist())

    def __len__(self) -> int:
        return len(self.raw_table)

    @property
    def row_indices(self) -> np.ndarray:
        """The 0-based index of each row in the file, where empty rows are counted too."""
        return np.delete(np.arange(len(self) + len(self.empty_indices)), list(self.empty_indices))

    @property
    def names(self) -> list[str]:
        """The names of the columns of scalars."""
        return [name for name in self.raw_table.column_names if not is_nested(self.raw_table[name])]

    def match_columns(self, names: Sequence[str]) -> dict[str, str]:
        """Map each of `names` that the file has, in order, to its spelling in the file."""
        matches = match_names(names, self.names)
        return {name: matches[name] for name in names if name in matches}

    def restore_parquet_index(self) -> None:
        """Add the row numbers that pandas stored in Parquet files, as a CSV's unnamed first column."""
        if self.path.suffix.lower() not in PARQUET_SUFFIXES and not self.path.is_dir():
            return
        index = read_unnamed_index(self.path)
        if index is not None and UNNAMED_INDEX not in self.raw_table.column_names:
            self.raw_table = self.raw_table.append_column(UNNAMED_INDEX, index)

    @contextmanager
    def add_file_name(self) -> Iterator[None]:
        """Prefix the message of a ValueError with the file's name."""
        try:
            with add_encoding_hint(self.layout):
                yield
        except ValueError as error:
            raise ValueError(f"In {self.path.name!r}: {error}") from None

    def make_parser(self, names: Sequence[str]) -> ColumnParser:
        """Infer the types of the columns in `names`, which share one day/month order and decimal mark."""
        layout = self.layout
        if self.options.decimal and not layout.decimal:
            samples = {name: sample_strings(self.raw_table[name]) for name in names}
            decimal = infer_decimal(samples, layout.separator, self.options.decimal)
            layout = replace(layout, decimal=decimal)
        dayfirst = self.options.dayfirst
        if dayfirst is not None:
            dayfirst = infer_dayfirst(names[0], self.raw_table[names[0]], dayfirst)
        return ColumnParser.from_raw_table(
            self.raw_table, names, layout, (), self.options.missing_markers, dayfirst, self.options.year_range
        )

    def get_strings(self, name: str) -> pd.Series:
        """Return the cells as written, except that 7.0 is 7. An empty cell is NaN."""
        if name not in self._strings:
            strings = to_trimmed_strings(self.raw_table[name])
            if pc.any(pc.match_substring(strings, ".0")).as_py():
                strings = pc.replace_substring_regex(strings, r"^(-?\d+)\.0+$", r"\1")
            self._strings[name] = strings.to_pandas()
        return self._strings[name]

    def get_values(self, name: str) -> pd.Series:
        """Return the cells as numbers, dates or text."""
        if name not in self._values:
            with self.add_file_name():
                parser = self.make_parser([name])
                is_text = parser.columns[name].kind == "text"
                self._values[name] = (
                    self.get_strings(name) if is_text else parser.parse_column(name, "remove the column")
                )
        return self._values[name]

    def normalize_cells(self, name: str) -> pd.Series:
        """Return the cells as strings that are equal for all spellings of a number, a date or a label."""
        strings = self.get_strings(name)
        texts = strings.dropna()
        # As floats, long integers would lose digits, and codes such as 12A their letters.
        is_code = texts.str.isdecimal().all() or texts.str.fullmatch(_CODE_PATTERN).any()
        codes, unique_values = pd.factorize(strings if is_code else self.get_values(name))
        normalized_values = [
            _normalize_value(value, self.options.missing_markers) for value in unique_values.tolist()
        ]
        return pd.Series(pd.array(normalized_values, dtype="str").take(codes, allow_fill=True))

    def build_keys(self, names: Sequence[str], is_normalized: bool = False) -> pd.Index:
        """Combine the columns in `names` into one string for each row."""
        get_cells = self.normalize_cells if is_normalized else self.get_strings
        first_key, *other_keys = (get_cells(name).fillna("") for name in names)
        for key in other_keys:
            first_key = first_key + ", " + key
        return pd.Index(first_key)


def _normalize_value(value: object, missing_markers: Sequence[str]) -> str | None:
    if value in ("?", *missing_markers):
        return None
    text = normalize_spelling(value)
    return _DIGITS_BY_BOOLEAN.get(text, text)


def find_differences(values: pd.Series, copied_values: pd.Series) -> np.ndarray:
    """Return where two series of numbers or strings differ by more than rounding. NaN differs from nothing.

    >>> find_differences(pd.Series([1.234, 5.678, 9.0]), pd.Series([1.23, 5.7, None]))
    array([False,  True, False])
    """
    if values.dtype.kind != "f":
        return (values.array != copied_values.array) & ~values.array.isna() & ~copied_values.array.isna()
    numbers = values.to_numpy()
    copied_numbers = copied_values.to_numpy()
    # Integers in the table are exact, whereas a copy may have been rounded to integers.
    decimal_count = min(max(_count_decimals(numbers), 1), _count_decimals(copied_numbers))
    max_relative_error = _MAX_SPREAD_FRACTION * values.std() if values.count() > 1 else np.inf
    relative_errors = np.minimum(_RELATIVE_TOLERANCE * abs(numbers), max_relative_error)
    return abs(numbers - copied_numbers) > 0.5 * 10.0**-decimal_count + relative_errors


def _count_decimals(numbers: np.ndarray) -> float:
    for decimal_count in range(_MAX_ROUNDED_DECIMALS + 1):
        if np.allclose(numbers, numbers.round(decimal_count), rtol=1e-12, atol=0, equal_nan=True):
            return decimal_count
    return np.inf
