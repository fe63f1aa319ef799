"""Inference of column types, the decimal mark and the day/month order from raw values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.parsing import (
    CLOCK_PATTERN,
    DATE_PATTERN,
    DURATION_PATTERN,
    DURATION_UNIT,
    MISSING_MARKERS,
    TWO_DIGIT_YEAR_PATTERN,
    YEAR_LAST_PATTERN,
    AmbiguousValueError,
    RawColumn,
    is_string,
    is_temporal,
    parse_dates,
    parse_number,
    to_trimmed_strings,
)
from dynens.data.schema import Column
from dynens.splits import draw_random_indices
from dynens.validation.column_types import normalize_column_name

_CURRENCY = "[A-Z]{0,2}[$¢£¥₠-₿]"
# A number with an optional unit.
_QUANTITY_PATTERN = re.compile(
    rf"[-+−(]?(?P<prefix>{_CURRENCY}|(?:USD|EUR|GBP|CHF) )? ?[-−(]?"
    r"(?P<digits>[.,]?\d(?:[\d.,'’]| (?=\d{3}))*(?:[eE][-+]?\d+)?)"
    rf" ?(?P<suffix>{_CURRENCY}|%|(?:°|[^\W\d_])(?:[^\W\d_]|/){{0,7}})?[-)]?"
)
# A number such as 1.234, whose separator may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_BARE_NUMBER_PATTERN = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_OFFSET_PATTERN = re.compile(r":\d\d(?:\.\d+)?(?: ?[AaPp][Mm])? ?([-+][01]\d):?([0-5]\d)?$")
_VERSION_NUMBER_PATTERN = re.compile(r"\d\.\d+\.\d\d")
# A total such as "sales to date" is not a date.
_DATE_NAME_PATTERN = re.compile(
    r"(?!.*\bto date)(.* )?(date|datetime|timestamp|datum|fecha)( .*)?|day|week|month"
)
# The Excel serial numbers of the years 1927 to 2064.
_SERIAL_DATE_RANGE = (10_000, 60_000)
# Repeated strings of this many digits or more, such as postcodes, are codes if their lengths are equal.
_MIN_CODE_LENGTH = 5
# From this length on they need not repeat, as with phone numbers. Shorter ones may be salaries or prices.
_MIN_ID_LENGTH = 7
_DIGIT_CODE_PATTERN = re.compile(r"\+?\d+")
# A code that is also a valid number, such as 3.10 or 1E1.
_NUMERIC_CODE_PATTERN = re.compile(r"\d+(\.\d+)?([eE]\d+)?")

_SAMPLE_SIZE = 300
_MIN_FILLED_SAMPLES = 30
# The fraction of a sample that must be valid numbers or dates for the column to get that type.
_MIN_VALID_FRACTION = 0.9
# With at most this many unique values, numbers may be category codes.
_MAX_CODES = 10
# The same limit for a column that the file declares as strings.
_MAX_DECLARED_CODES = 50
# Among integer codes, a higher rate of non-numeric values indicates categories rather than typos.
_MAX_TYPO_FRACTION = 0.02
_MAX_UNIQUE_WORDS = 3
_MAX_DECIMAL_VOTES_PER_COLUMN = 20
_MIN_THOUSANDS_EXAMPLES = 3


def sample_strings(raw_column: RawColumn, missing_markers: Sequence[str] = ()) -> list[str]:
    """Return a random sample of the non-missing cells, as normalized strings."""
    texts = to_trimmed_strings(_subsample_cells(raw_column), missing_markers).drop_null().to_pylist()
    n_filled = sum(text.lower() not in MISSING_MARKERS for text in texts)
    if len(raw_column) > _SAMPLE_SIZE and n_filled < _MIN_FILLED_SAMPLES:
        # The column is mostly missing, so sample its unique values instead.
        unique_strings = to_trimmed_strings(raw_column, missing_markers).unique().drop_null()
        texts = _subsample_cells(unique_strings).to_pylist()
    return [unicodedata.normalize("NFKC", text) for text in texts]


def _subsample_cells(raw_column: RawColumn) -> RawColumn:
    if len(raw_column) <= _SAMPLE_SIZE:
        return raw_column
    return raw_column.take(np.sort(draw_random_indices(len(raw_column), _SAMPLE_SIZE)))


def infer_column(raw_column: RawColumn, sample: list[str], has_declared_type: bool) -> Column:
    """Infer a column's type and unit.

    A column of nearly all numbers or dates gets that type, so that parsing reports the invalid cell.

    Args:
        sample: the result of `sample_strings`.
        has_declared_type: whether the file format stores column types.
    """
    dtype = raw_column.type
    if is_temporal(raw_column):
        return Column("date")
    if pa.types.is_duration(dtype):
        return Column("number", DURATION_UNIT)
    if pa.types.is_dictionary(dtype):
        return Column("text")
    if not (is_string(raw_column) or pa.types.is_boolean(dtype) or pa.types.is_time(dtype)):
        return Column("number")

    texts = [text for text in sample if text.lower() not in MISSING_MARKERS]
    if not texts:
        return Column("text" if len(set(sample)) > 1 else "number")
    if _has_colliding_codes(raw_column, texts):
        return Column("text")
    # Fast path for the common case.
    if not has_declared_type and all(map(_BARE_NUMBER_PATTERN.fullmatch, texts)):
        return Column("number")
    if all(text.lower() in ("true", "false") for text in texts):
        return Column("boolean")
    # A value such as 10.11.12 matches both a time and a date, and is read as a date.
    if all(map(CLOCK_PATTERN.fullmatch, texts)) and not (texts[0].count(".") == 2 and _is_date_sample(texts)):
        return Column("clock")
    if _is_date_sample(texts):
        return Column("date")
    if all(map(DURATION_PATTERN.fullmatch, texts)) and any(":" in text for text in texts):
        return Column("number", DURATION_UNIT)
    if has_declared_type and _has_fixed_length_codes(raw_column, texts):
        return Column("text")
    return _infer_numeric_column(texts, _MAX_DECLARED_CODES if has_declared_type else 0) or Column("text")


def _has_colliding_codes(raw_column: RawColumn, texts: list[str]) -> bool:
    """Return whether a column of few strings has two that are the same number, such as 3.1 and 3.10.

    A fraction of only zeros is insignificant, so 1.0 and 1 are one code.
    """
    unique_texts = set(texts)
    if len(unique_texts) > min(_MAX_DECLARED_CODES, len(texts) // 2) or "".join(unique_texts).isdecimal():
        return False
    strings = to_trimmed_strings(raw_column).unique().drop_null()
    if len(strings) > _MAX_DECLARED_CODES:
        return False
    codes = {
        re.sub(r"\.0+$", "", text) for text in strings.to_pylist() if _NUMERIC_CODE_PATTERN.fullmatch(text)
    }
    return len(set(map(float, codes))) < len(codes)


def _has_fixed_length_codes(raw_column: RawColumn, texts: list[str]) -> bool:
    length = len(texts[0])
    if not all(len(text) == length and _DIGIT_CODE_PATTERN.fullmatch(text) for text in texts):
        return False
    return length >= _MIN_ID_LENGTH or (
        length >= _MIN_CODE_LENGTH and 2 * len(raw_column.unique()) <= len(raw_column) - raw_column.null_count
    )


def is_serial_date_column(name: str, raw_column: RawColumn) -> bool:
    """Return whether a workbook's column holds dates that lost their format, by its name and its range."""
    if not pa.types.is_floating(raw_column.type) or not _DATE_NAME_PATTERN.fullmatch(
        normalize_column_name(name)
    ):
        return False
    extremes = pc.min_max(raw_column).as_py().values()
    return all(
        value is not None and _SERIAL_DATE_RANGE[0] <= value <= _SERIAL_DATE_RANGE[1] for value in extremes
    )


def _is_date_sample(texts: list[str]) -> bool:
    min_count = _MIN_VALID_FRACTION * len(texts)
    candidates = [
        text for text in texts if DATE_PATTERN.fullmatch(text) and not _VERSION_NUMBER_PATTERN.fullmatch(text)
    ]
    if len(candidates) < min_count:
        return False
    candidates = [TWO_DIGIT_YEAR_PATTERN.sub(r"\g<1>20\2", text) for text in candidates]
    dates = parse_dates(candidates, dayfirst=True).fillna(parse_dates(candidates, dayfirst=False))
    return dates.count() >= min_count


def split_quantity(text: str) -> tuple[str, str]:
    """Return the text before and after the digits of a number, without its sign.

    >>> split_quantity("-$1,200.50"), split_quantity("7.5 kg")
    (('$', ''), ('', ' kg'))
    """
    prefix, *_, suffix = re.split(r"[.,]?\d+", re.sub(r"[-+−()]", "", text))
    return prefix, suffix


def _extract_quantities(texts: list[str]) -> list[tuple[str, str]]:
    """Return the digits and the unit of each text that is a number under either decimal mark."""
    return [
        (match["digits"], (match["prefix"] or match["suffix"] or "").strip())
        for match in map(_QUANTITY_PATTERN.fullmatch, texts)
        if match and (match["digits"].isdecimal() or _find_valid_decimals(match["digits"]))
    ]


def _iter_digits(texts: list[str]) -> Iterator[str]:
    return (match["digits"] for match in map(_QUANTITY_PATTERN.fullmatch, texts) if match)


def _find_valid_decimals(digits: str) -> str:
    """Return the decimal marks under which `digits` is a number: "", ".", "," or ".,"."""
    if re.fullmatch(r"\d*[.,]\d+", digits) and not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(digits):
        return "." if "." in digits else ","
    return "".join(decimal for decimal in ".," if parse_number(digits, decimal) is not None)


def _infer_numeric_column(texts: list[str], max_codes: int) -> Column | None:
    """Return a numeric column with its unit, or None if `texts` are not numbers.

    Integers with at most `max_codes` unique values are category codes.
    """
    quantities = _extract_quantities(texts)
    if not quantities:
        return None

    unit_counts = Counter(unit for _, unit in quantities)
    currency = next((unit for unit in unit_counts if re.fullmatch(_CURRENCY, unit)), None)
    column_unit = currency or unit_counts.most_common(1)[0][0]
    numbers = [digits for digits, unit in quantities if unit == column_unit or (currency and not unit)]
    n_unique = len(set(numbers))
    has_few_values = n_unique <= _MAX_CODES
    are_integers = all(digits.isdecimal() for digits in numbers)

    # Codes such as 007.
    has_leading_zero = any(re.match(r"0\d", digits) for digits in numbers)
    if are_integers and not column_unit and (n_unique <= max_codes or has_leading_zero):
        return None
    # Mixed units (500 and 1.2k), or codes with a suffix (2WD and 4WD).
    are_suffixed_codes = column_unit != "%" and are_integers and has_few_values
    if column_unit and not currency and (len(unit_counts) > 1 or are_suffixed_codes):
        return Column("number") if "" in unit_counts and not has_few_values else None
    # Ordinal categories such as 0, 1, 2 and 3+.
    if (
        are_integers
        and has_few_values
        and len(texts) - len(numbers) > max(1, _MAX_TYPO_FRACTION * len(texts))
    ):
        return None

    n_unique_words = len(set(texts)) - n_unique
    is_continuous = not has_few_values or (not are_integers and n_unique > n_unique_words)
    if len(numbers) >= _MIN_VALID_FRACTION * len(texts) or (
        is_continuous and n_unique_words <= _MAX_UNIQUE_WORDS
    ):
        return Column("number", column_unit)
    return None


def is_mostly_numeric(texts: list[str]) -> bool:
    """Return whether most of `texts` are numbers. A few codes such as 1Story and 2Story do not count."""
    quantities = _extract_quantities(texts)
    if len(set(quantities)) <= _MAX_CODES:
        quantities = [(digits, unit) for digits, unit in quantities if not unit.isalpha()]
    return 2 * len(quantities) > len(texts)


def find_unambiguous_decimal(samples: Iterable[list[str]]) -> str | None:
    """Return the majority decimal mark among the unambiguous numbers, or None if there are none."""
    votes = Counter[str]()
    for sample in samples:
        informative_numbers = (
            digits
            for digits in _iter_digits(sample)
            if not digits.isdecimal() and not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(digits)
        )
        votes.update(map(_find_valid_decimals, islice(informative_numbers, _MAX_DECIMAL_VOTES_PER_COLUMN)))
    if not votes["."] and not votes[","]:
        return None
    return "." if votes["."] >= votes[","] else ","


def infer_decimal(
    samples: Mapping[str, list[str]],
    separator: str | None,
    default: str | None = None,
    remedy: str = "Set data.decimal=point or data.decimal=comma.",
) -> str | None:
    """Infer a file's decimal mark from samples of its numeric columns.

    If no number determines it, return `default`. Without a `default`, raise if a number is ambiguous.
    """
    observed_decimal = find_unambiguous_decimal(samples.values())
    if default:
        return observed_decimal or default
    decimal = observed_decimal
    for name, sample in samples.items():
        numbers = list(_iter_digits(sample))
        ambiguous_number = next(filter(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, numbers), None)
        if ambiguous_number is None:
            continue
        # Without other evidence, a point is a decimal mark, unless semicolons suggest a decimal-comma locale.
        if observed_decimal or ("." in ambiguous_number and separator != ";"):
            decimal = decimal or "."
            if decimal not in ambiguous_number or not _has_thousands_separators(numbers):
                continue
        raise AmbiguousValueError(
            f"In column {name!r}, {ambiguous_number!r} may have a decimal mark or a thousands separator. "
            f"{remedy}"
        )
    return decimal


def _has_thousands_separators(numbers: list[str]) -> bool:
    """Return whether three-digit integers (965) are mixed with numbers that may all be thousands (1.360)."""
    non_integers = [number for number in numbers if not number.isdecimal()]
    n_three_digit_integers = sum(len(number) == 3 and number.isdecimal() for number in numbers)
    return (
        n_three_digit_integers >= _MIN_THOUSANDS_EXAMPLES
        and len(non_integers) >= _MIN_THOUSANDS_EXAMPLES
        and all(map(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, non_integers))
    )


def infer_utc_offset(sample: list[str]) -> str | None:
    """Return the most frequent UTC offset of the dates in `sample`, or None if it is zero or absent.

    >>> infer_utc_offset(["2024-01-31 10:00+0900"]), infer_utc_offset(["2024-01-31"])
    ('+09:00', None)
    """
    offsets = Counter(
        f"{match[1]}:{match[2] or '00'}" if match else None for match in map(_OFFSET_PATTERN.search, sample)
    )
    offset = offsets.most_common(1)[0][0]
    return None if offset in ("+00:00", "-00:00") else offset


def infer_dayfirst(
    name: str,
    raw_column: RawColumn,
    default: bool | None = None,
    remedy: str = "Set data.dayfirst=true or data.dayfirst=false.",
) -> bool | None:
    """Infer whether dates such as 01/02/2024 start with the day. Return None if the order does not matter.

    If no date determines the order, return `default`. Without a `default`, raise.
    """
    if not is_string(raw_column):
        return None
    strings = to_trimmed_strings(raw_column).unique().drop_null()
    candidates = strings.filter(pc.match_substring_regex(strings, r"^\d\d?[/.-]"))
    dates_without_time = pc.replace_substring_regex(candidates, " .*", "").unique().to_pylist()
    matches = [match for match in map(YEAR_LAST_PATTERN.match, dates_without_time) if match]
    n_day_first = sum(int(match[1]) > 12 for match in matches)
    n_month_first = sum(int(match[2]) > 12 for match in matches)
    if n_day_first or n_month_first:
        return n_day_first >= n_month_first
    for match in matches:
        # The format month.day.year is very rare.
        if "." in match[0] and default is not False:
            return True
        if "." not in match[0] and default is not None:
            return default
        if int(match[1]) != int(match[2]):
            raise AmbiguousValueError(
                f"In column {name!r}, {match[0]!r} may start with the day or the month. {remedy}"
            )
    return None
