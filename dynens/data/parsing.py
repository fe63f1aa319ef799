"""Conversion of raw columns to values, given their types, for files and frames in training and prediction."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.schema import LABEL_OR_RAW_KINDS, MAX_CODE_LENGTH, MAX_KNOWN_VALUES, Column
from dynens.utils.text import normalize_spelling

type RawColumn = pa.ChunkedArray

# The longest excerpt of a file that an error message quotes.
MAX_QUOTED_LENGTH = 60

# Lowercase markers of a missing number or date. In a text column only "?" is missing: "NA" may be Namibia.
MISSING_MARKERS = {
    *("", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n"),
    *("none", "nil", "missing", "unknown", "0000-00-00", "0000-00-00 00:00:00"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    *("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"),
}
_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), 0.0),
}
_TRIMMED_CHARACTERS = " \t\r\n\0\xa0\u202f\u200b\u3000\ufeff"

CLOCK_PATTERN = re.compile(
    r"([01]?\d|2[0-4])(?::|\.(?=\d\d\.))([0-5]\d)(?:[:.]([0-5]\d(?:\.\d+)?))? ?([AaPp][Mm])?"
)
# A date such as 01/02/2024, with the day and the month in either order.
YEAR_LAST_PATTERN = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)(?=$|,? )")
_MONTH_NAME = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A month such as 05/1993, 1993-05 or May 1993.
_YEAR_MONTH_PATTERN = re.compile(
    rf"(?:(?:0?[1-9]|1[012])[/-]|{_MONTH_NAME}[ -])(?:19|20)\d\d|(?:19|20)\d\d[/-](?:0[1-9]|1[012])", re.I
)
DATE_PATTERN = re.compile(
    rf"(?i)(\d{{4}}([/.-])\d\d?\2\d\d?|{YEAR_LAST_PATTERN.pattern}"
    rf"|\d\d?[ -]{_MONTH_NAME}[ -]\d{{2,4}}|{_MONTH_NAME} \d\d?,? \d{{4}})"
    rf"((T|,? )\d\d?:\d\d.*)?|{_YEAR_MONTH_PATTERN.pattern}"
)
_ISO_DATE_PATTERN = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?$"
# A time of day that is followed by a UTC offset. The group is the end of the time.
_UTC_OFFSET_PATTERN = re.compile(r"(:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?) ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$")
TWO_DIGIT_YEAR_PATTERN = re.compile(r"(?i)^(\d\d?[ /.-](?:\d\d?|[a-z]{3,})[ /.-])(\d\d)(?=$|,? )")
DURATION_PATTERN = re.compile(
    r"-?\d+ days?(,? \+?\d\d?:[0-5]\d:[0-5]\d(\.\d+)?)?|\d+:[0-5]\d:[0-5]\d(\.\d+)?"
)
# A clock time, an ISO 8601 duration, or a number with a unit. pandas reads a bare number as nanoseconds.
_DURATION_UNIT_PATTERN = re.compile(r":\d\d|^-?P|\d ?[a-z]")
_NUMBER_PATTERNS_BY_DECIMAL = {
    decimal: re.compile(
        rf"([1-9]\d{{0,2}}([{thousands} '’]\d{{2,3}})*[{thousands} '’]\d{{3}}|\d*)"
        rf"([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, thousands in [(".", ","), (",", ".")]
}

# The `Column.unit` of durations that are parsed as seconds. Saved models store this string.
DURATION_UNIT = "seconds of a duration"
# The `Column.unit` of dates that may be Excel serial numbers. Saved models store this string.
SERIAL_DATE_UNIT = "days since 1899-12-30"
_SERIAL_DATE_ORIGIN = pd.Timestamp("1899-12-30")
# The serial numbers of the years 1927 to 2173.
_SERIAL_DATE_PATTERN = re.compile(r"[1-9]\d{4}(\.\d+)?")
# A value of `decimal` with which each number must determine its own decimal mark.
ANY_DECIMAL = ".,"
# With this range, the two-digit years 46 to 64 are ambiguous.
DEFAULT_YEAR_RANGE = (1990, 2020)
_CENTURIES = (1800, 1900, 2000, 2100)
_MIN_CENTURY_MARGIN_YEARS = 20
# Among more categories than this, a number is matched only by its spelling.
_MAX_NUMERIC_CATEGORIES = 50
_FLOAT32_RELATIVE_TOLERANCE = 1e-7
_N_TRIAL_CAST_ROWS = 100
_SECONDS_PER_HOUR = 3600
_MICROSECOND_DECIMALS = 6


class CellParseError(ValueError):
    """A cell that does not match its column's type. The caller adds the column name and the remedy.

    Args:
        invalid_mask: (n,) bool, all such cells of the column.
        value: the first of them.
    """

    def __init__(self, invalid_mask: np.ndarray, value: str) -> None:
        self.invalid_mask = invalid_mask
        self.row_index = int(np.argmax(invalid_mask))
        self.value = value


class AmbiguousValueError(ValueError):
    """A number or a date that is valid under several interpretations."""


def is_string(raw_column: RawColumn) -> bool:
    return raw_column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_nested(raw_column: RawColumn) -> bool:
    """Return whether the column has a nested, binary or extension type, none of which can be a feature."""
    dtype = raw_column.type
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    return (
        pa.types.is_nested(dtype)
        or dtype in (pa.binary(), pa.large_binary(), pa.binary_view())
        or pa.types.is_fixed_size_binary(dtype)
        or isinstance(dtype, pa.BaseExtensionType)
    )


def is_temporal(raw_column: RawColumn) -> bool:
    """Return whether the column has a timestamp or date type."""
    return pa.types.is_timestamp(raw_column.type) or pa.types.is_date(raw_column.type)


def is_blank(raw_column: RawColumn) -> bool:
    return not is_nested(raw_column) and to_trimmed_strings(raw_column).null_count == len(raw_column)


def cast_to_string(raw_column: RawColumn) -> RawColumn:
    """Cast a column of any scalar type to strings."""
    if pa.types.is_dictionary(raw_column.type):
        raw_column = raw_column.cast(raw_column.type.value_type)
    if pa.types.is_boolean(raw_column.type):
        return pc.if_else(raw_column, "True", "False")
    if pa.types.is_floating(raw_column.type):
        raw_column = pc.if_else(pc.is_nan(raw_column), None, raw_column)
        # Integral floats are cast to integers, so that a long ID is not written with an exponent.
        with contextlib.suppress(pa.ArrowInvalid):
            raw_column = raw_column.cast(pa.int64())
    return raw_column.cast(pa.string())


def to_trimmed_strings(raw_column: RawColumn, missing_markers: Sequence[str] = ()) -> RawColumn:
    """Cast to strings and trim whitespace. Blank cells and `missing_markers` become null."""
    strings = pc.utf8_trim(cast_to_string(raw_column), _TRIMMED_CHARACTERS)
    return pc.if_else(pc.is_in(strings, pa.array(["", *missing_markers])), None, strings)


def parse_labels(raw_column: RawColumn, missing_markers: Sequence[str]) -> pd.Series:
    """Return trimmed, Unicode-normalized strings, so that visually identical labels are equal."""
    strings = to_trimmed_strings(raw_column, missing_markers)
    if pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
        return strings.to_pandas()
    return strings.to_pandas().str.normalize("NFC").str.replace("\xa0", " ")


def parse_number(text: str, decimal: str, unit: str = "") -> float | None:
    """Parse a number with the given decimal mark and unit. Return None if `text` is not one.

    >>> parse_number("($1,234.50)", ".", "$"), parse_number("1 234,5", ","), parse_number("12,5", ".")
    (-1234.5, 1234.5, None)
    >>> [parse_number(text, ANY_DECIMAL) for text in ("12,5", "1.360", "1,360")]
    [12.5, 1.36, None]
    """
    if unit == DURATION_UNIT:
        return _parse_duration(text)
    if decimal == ANY_DECIMAL:
        with_point = parse_number(text, ".", unit)
        with_comma = parse_number(text, ",", unit) if with_point is None or "," in text else None
        if with_point is None:
            return with_comma
        return with_point if with_comma is None else None
    normalized = unicodedata.normalize("NFKC", text).replace("−", "-")
    signed_digits = normalized.replace(unit, "", 1).strip()
    # The accounting format of spreadsheets writes zero as "$ -".
    if signed_digits == "-" and normalized != "-":
        return 0.0
    # Without its sign, a nonzero percentage is ambiguous: 0.12 may be 12% or 0.12%.
    if unit == "%" and "%" not in normalized and signed_digits.strip("0.,"):
        return None

    negative_match = re.fullmatch(r"\((.*)\)|-(.*)|(.*)-", signed_digits)
    if negative_match:
        sign = -1
        digits = negative_match[negative_match.lastindex or 0].strip()
    else:
        sign = 1
        digits = signed_digits.removeprefix("+").strip()
    if not _NUMBER_PATTERNS_BY_DECIMAL[decimal].fullmatch(digits) or not re.match(r"[.,]?\d", digits):
        return None
    ungrouped_digits = re.sub(rf"[^\deE+{decimal}-]", "", digits)
    return sign * float(ungrouped_digits.replace(",", "."))


def _parse_duration(text: str) -> float | None:
    """Parse a duration, or a local time of day, as seconds. Return None if `text` is neither.

    >>> [_parse_duration(text) for text in ("-1 day, 23:00:00", "PT1M", "1:00 PM", "60")]
    [-3600.0, 60.0, 46800.0, None]
    """
    text = _UTC_OFFSET_PATTERN.sub(r"\1", text)
    hours = None if DURATION_PATTERN.fullmatch(text) else _parse_clock_time(text)
    if hours is not None:
        return round(hours * _SECONDS_PER_HOUR, _MICROSECOND_DECIMALS)
    if _DURATION_UNIT_PATTERN.search(text):
        with contextlib.suppress(ValueError, OverflowError):
            # In Python's format, the sign applies only to the days.
            return pd.Timedelta(re.sub(r", \+?", " +", text)).total_seconds()
    return None


def _parse_clock_time(text: str) -> float | None:
    """Parse a time of day as hours since midnight. Return None if `text` is not one."""
    match = CLOCK_PATTERN.fullmatch(text)
    if not match:
        return None
    hours, minutes, seconds, meridiem = match.groups()
    hour = int(hours)
    if meridiem:
        hour = hour % 12 + (12 if meridiem.lower() == "pm" else 0)
    return hour + int(minutes) / 60 + float(seconds or 0) / _SECONDS_PER_HOUR


def _parse_boolean(text: str) -> float | None:
    return _BOOLEAN_VALUES.get(text.lower())


def expand_year(text: str, year_range: Sequence[int]) -> str | None:
    """Expand a date's two-digit year to the year closest to `year_range`. Return None if that is ambiguous.

    >>> [expand_year(f"1/2/{year}", (1990, 2020)) for year in (24, 50, 75)]
    ['1/2/2024', None, '1/2/1975']
    """
    match = TWO_DIGIT_YEAR_PATTERN.match(text)
    if not match:
        return text

    def compute_distance(year: int) -> int:
        return max(year_range[0] - year, year - year_range[1], 0)

    candidates = [century + int(match[2]) for century in _CENTURIES]
    closest, second_closest, *_ = sorted(candidates, key=compute_distance)
    if compute_distance(second_closest) - compute_distance(closest) < _MIN_CENTURY_MARGIN_YEARS:
        return None
    return f"{match[1]}{closest}{text[match.end() :]}"


def parse_dates(texts: Sequence[str], dayfirst: bool | None) -> pd.Series:
    """Parse dates with four-digit years, converting time zones to UTC. Any other text becomes NaT.

    If `dayfirst` is None, so does a date such as 01/02/2024, which is valid in both orders.
    """
    strings = pd.Series([_move_year_first(text, dayfirst) for text in texts], dtype=str)
    dates = pd.to_datetime(strings, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    # Month names and AM/PM require the slower parser.
    unparsed = strings[dates.isna() & strings.notna()]
    if len(unparsed):
        unparsed = unparsed[unparsed.str.contains("[A-Za-z,]")]
        reparsed = pd.to_datetime(unparsed, format="mixed", errors="coerce", utc=True)
        dates[unparsed.index] = reparsed.dt.as_unit("us")
    return dates.dt.tz_localize(None)


def has_ambiguous_day(text: str) -> bool:
    """Return whether `text` starts with two different dates, depending on the order of day and month."""
    match = YEAR_LAST_PATTERN.match(text)
    # The format month.day.year is very rare.
    if not match or "." in match[0]:
        return False
    return int(match[1]) != int(match[2]) and max(int(match[1]), int(match[2])) <= 12


def _move_year_first(text: str, dayfirst: bool | None) -> str | None:
    match = YEAR_LAST_PATTERN.match(text)
    if not match:
        if not DATE_PATTERN.fullmatch(text):
            return None
        return re.sub(r"^(\d\d?)[/-](\d{4})$|^(\d{4})/(\d\d)$", r"\2\3-\1\4-01", text)
    if dayfirst is None:
        if has_ambiguous_day(text):
            return None
        dayfirst = int(match[2]) <= 12
    month, day = (match[2], match[1]) if dayfirst else (match[1], match[2])
    return f"{match[3]}-{month:0>2}-{day:0>2}{text[match.end() :]}" if int(month) <= 12 else None


def _parse_date_column(raw_column: RawColumn, column: Column, missing_markers: Sequence[str]) -> pd.Series:
    """Return dates in `column.timezone` or, if that is None, in UTC without a time zone."""
    if not is_temporal(raw_column):
        raw_column = to_trimmed_strings(raw_column, missing_markers)
        # Fast path for the common case.
        if pc.all(pc.match_substring_regex(raw_column, _ISO_DATE_PATTERN), min_count=0).as_py():
            with contextlib.suppress(pa.ArrowInvalid):
                raw_column = raw_column.cast(pa.timestamp("us"))
    if not is_temporal(raw_column):
        return _parse_unique_values(raw_column, lambda texts: _parse_date_texts(texts, column))
    # Without the copy, the result is read-only.
    dates = raw_column.cast(pa.timestamp("us"), safe=False).to_pandas().copy()
    return _set_timezone(dates, getattr(raw_column.type, "tz", None) is not None, column.timezone)


def _parse_date_texts(texts: list[str], column: Column) -> pd.Series:
    if column.unit == SERIAL_DATE_UNIT:
        texts = [
            _format_serial_date(text) if _SERIAL_DATE_PATTERN.fullmatch(text) else text for text in texts
        ]
    year_range = column.years or DEFAULT_YEAR_RANGE
    dates = parse_dates([expand_year(text, year_range) or "" for text in texts], column.dayfirst)
    if column.timezone is None:
        return dates
    return _set_timezone(dates, [bool(_UTC_OFFSET_PATTERN.search(text)) for text in texts], column.timezone)


def _format_serial_date(text: str) -> str:
    return (_SERIAL_DATE_ORIGIN + pd.Timedelta(days=float(text))).round("s").isoformat()


def _set_timezone(dates: pd.Series, is_utc: bool | list[bool], timezone: str | None) -> pd.Series:
    """Convert naive `dates`, each of which is either in UTC or in local time, to `timezone`."""
    if timezone is None:
        return dates
    # A local time that occurs twice, at the end of daylight saving time, is read as the first occurrence.
    local_dates = dates.dt.tz_localize(timezone, ambiguous=True, nonexistent="shift_forward")
    utc_dates = dates.dt.tz_localize("UTC").dt.tz_convert(timezone)
    return utc_dates.where(np.full(len(dates), is_utc, dtype=bool), local_dates)


def parse_column(
    raw_column: RawColumn, column: Column, decimal: str, missing_markers: Sequence[str]
) -> pd.Series:
    """Parse `raw_column` as `column` specifies.

    Raises:
        CellParseError: at the first cell that is neither valid nor missing.
    """
    if column.kind in LABEL_OR_RAW_KINDS:
        return _parse_categories(raw_column, column, missing_markers)
    if column.kind == "date":
        return _parse_date_column(raw_column, column, missing_markers)
    if column.kind == "duration":
        seconds = _parse_numbers(raw_column, DURATION_UNIT, decimal, missing_markers)
        return pd.Series(pd.to_timedelta(seconds, "s"))
    if column.kind in ("boolean", "clock"):
        parse_cell = _parse_clock_time if column.kind == "clock" else _parse_boolean
        return _parse_unique_values(
            to_trimmed_strings(raw_column, missing_markers),
            lambda texts: pd.Series(map(parse_cell, texts), dtype=float),
        )

    numbers = _parse_numbers(raw_column, column.unit, decimal, missing_markers)
    is_missing = np.isinf(numbers) | np.isin(numbers, parse_sentinels(missing_markers))
    values = pd.Series(np.where(is_missing, np.nan, numbers), copy=False)
    return values.astype("int64") if column.kind == "integer" and (values % 1 == 0).all() else values


def parse_sentinels(missing_markers: Sequence[str]) -> list[float]:
    """Return the `missing_markers` that are numbers, such as -200."""
    numbers = [parse_number(marker, ".") for marker in missing_markers]
    return [number for number in numbers if number is not None]


def _parse_numbers(
    raw_column: RawColumn, unit: str, decimal: str, missing_markers: Sequence[str]
) -> np.ndarray:
    if pa.types.is_duration(raw_column.type):
        return raw_column.to_pandas().dt.total_seconds().to_numpy()
    # Percentages and durations are invalid as bare numbers.
    if unit not in ("%", DURATION_UNIT):
        with contextlib.suppress(pa.ArrowException):
            return _parse_bare_numbers(raw_column, decimal, missing_markers)
    return _parse_unique_values(
        to_trimmed_strings(raw_column, missing_markers),
        lambda texts: pd.Series([parse_number(text, decimal, unit) for text in texts], dtype=float),
    ).to_numpy()


def _parse_bare_numbers(raw_column: RawColumn, decimal: str, missing_markers: Sequence[str]) -> np.ndarray:
    """Parse with Arrow's fast cast, which raises on a unit, a thousands separator or a word."""
    if not is_string(raw_column):
        return _cast_to_float(raw_column)
    if decimal != ",":
        # Most columns need no trimming, which would double the time.
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast_to_float(raw_column)
    strings = to_trimmed_strings(raw_column, [*missing_markers, "?", "NA"])
    if decimal == ",":
        # A point is a thousands separator here. Replacing it with "_" makes the cast fail.
        strings = pc.replace_substring(strings, ".", "_")
        strings = pc.replace_substring(strings, ",", ".")
    return _cast_to_float(strings)


def _cast_to_float(raw_column: RawColumn) -> np.ndarray:
    # A failing cast is slow, so try a prefix first.
    raw_column[:_N_TRIAL_CAST_ROWS].cast(pa.float64(), safe=False)
    return raw_column.cast(pa.float64(), safe=False).to_numpy()


def _parse_unique_values(strings: RawColumn, parse_texts: Callable[[list[str]], pd.Series]) -> pd.Series:
    """Apply `parse_texts`, which returns NaN for invalid text, to each unique string once."""
    codes, unique_texts = pd.factorize(strings.to_pandas())
    values = parse_texts(unique_texts.tolist())
    invalid_codes = [
        code for code in np.flatnonzero(values.isna()) if unique_texts[code].lower() not in MISSING_MARKERS
    ]
    if invalid_codes:
        raise CellParseError(np.isin(codes, invalid_codes), unique_texts[invalid_codes[0]])
    return pd.Series(values.array.take(codes, allow_fill=True))


def find_label_variants(labels: pd.Series) -> dict[str, str]:
    """Map each label that differs from a more frequent one only in case or whitespace to that label.

    If all labels are short codes, such as the genotypes Aa and AA, case is treated as significant.

    >>> find_label_variants(pd.Series(["yes", "Yes", "yes", "no"]))
    {'Yes': 'yes'}
    >>> find_label_variants(pd.Series(["AA", "Aa", "aa"]))
    {}
    """
    labels_by_frequency = labels.value_counts().index
    if len(labels_by_frequency) > MAX_KNOWN_VALUES:
        return {}
    if all(len(label) <= MAX_CODE_LENGTH for label in labels_by_frequency):
        return {}
    canonical_labels: dict[str, str] = {}
    variants = {}
    for label in labels_by_frequency:
        canonical_label = canonical_labels.setdefault(" ".join(label.casefold().split()), label)
        if label != canonical_label:
            variants[label] = canonical_label
    return variants


def match_category(text: str, column: Column, missing_markers: Sequence[str]) -> Any:
    """Return the training category that `text` spells, None if it is missing, or else the trimmed text.

    >>> column = Column("text", values=["01234", "Winter"])
    >>> [match_category(text, column, ()) for text in ("1234", "winter ", "n/a", " Spring")]
    ['01234', 'Winter', None, 'Spring']
    """
    exact_matches = column.categories_by_label
    if text in exact_matches:
        return exact_matches[text]
    label = unicodedata.normalize("NFC", text.strip(_TRIMMED_CHARACTERS)).replace("\xa0", " ")
    if label in exact_matches:
        return exact_matches[label]
    if label in ("", "?", *missing_markers):
        return None
    if column.values is None:
        return label
    spelling = normalize_spelling(label)
    if spelling in column.categories_by_spelling:
        category = column.categories_by_spelling[spelling]
        return (
            label if column.has_case_sensitive_codes and differs_in_code_case(label, category) else category
        )
    if label.lower() in MISSING_MARKERS:
        return None
    category = _match_by_value(spelling, column.categories_by_spelling)
    return label if category is None else category


def differs_in_code_case(label: str, category: Any) -> bool:
    """Return whether `label` and `category` are short codes that differ only in case, such as AA and Aa."""
    return len(label) <= MAX_CODE_LENGTH and label != category and label.lower() == str(category).lower()


def _match_by_value(spelling: str, categories_by_spelling: dict[str, Any]) -> Any:
    """Return the category that is the same boolean or the same fractional number as `spelling`, or None."""
    if len(categories_by_spelling) > _MAX_NUMERIC_CATEGORIES:
        return None
    categories_by_boolean = {
        _BOOLEAN_VALUES.get(text): category
        for text, category in categories_by_spelling.items()
        if text not in MISSING_MARKERS
    }
    # If the categories are booleans, accept any notation: "t" from a database is "TRUE" in a spreadsheet.
    if categories_by_boolean.keys() == {0, 1} and spelling in _BOOLEAN_VALUES:
        return categories_by_boolean[_BOOLEAN_VALUES[spelling]]
    number = parse_number(spelling, ".") if "." in spelling else None
    if number is None:
        return None
    for text, category in categories_by_spelling.items():
        if math.isclose(number, parse_number(text, ".") or math.nan, rel_tol=_FLOAT32_RELATIVE_TOLERANCE):
            return category
    return None


def _parse_categories(raw_column: RawColumn, column: Column, missing_markers: Sequence[str]) -> pd.Series:
    """Parse labels, and match them to the training categories in `column.values`."""
    if column.values is None:
        return parse_labels(raw_column, ["?", *missing_markers])
    codes, labels = pd.factorize(cast_to_string(raw_column).to_pandas())
    categories = [match_category(label, column, missing_markers) for label in labels.tolist()]
    if column.kind == "text":
        return pd.Series(pd.array(categories, dtype="str").take(codes, allow_fill=True))
    # An unseen category is appended, because it is not a missing value.
    all_categories = [
        category for category in dict.fromkeys([*column.values, *categories]) if category is not None
    ]
    return pd.Series(pd.Categorical(categories, all_categories).take(codes, allow_fill=True))
