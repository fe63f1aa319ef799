"""Templates that convert parsed numbers and dates back to the strings of a training column.

The template of a date or a clock time is a `strftime` format, in which `%-d` has no zero padding. That of
a number is a format specification in braces between a prefix and a suffix, such as `${,.2f}`.
"""

import re
import warnings
from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo
from functools import cache
from typing import Any

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from dynens.data.parsing import DURATION_UNIT
from dynens.data.schema import Column
from dynens.data.type_inference import split_quantity

PLAIN_TEMPLATE = "{}"
EPOCH = pd.Timestamp(0)
# The specification for Python's `repr` of a float, which unlike the empty specification writes 12 as 12.0.
_FLOAT_REPR_SPECIFICATION = "r"
_SWAPPED_SEPARATORS = str.maketrans(".,", ",.")


def infer_template(values_by_string: Mapping[str, Any], column: Column, decimal: str | None) -> str | None:
    """Return a template that reproduces every string exactly from its parsed value, or None.

    >>> infer_template({"$2.50": 2.5, "$1,200.00": 1200.0}, Column("number", "$"), ".")
    '${,.2f}'
    >>> infer_template({"2.50": 2.5, "1.0": 1.0}, Column("number"), ".") is None
    True
    """
    for template in _list_candidates(next(iter(values_by_string), "0"), column, decimal):
        if all(
            format_value(value, template, column, decimal) == string
            for string, value in values_by_string.items()
        ):
            return template
    return None


def _list_candidates(example: str, column: Column, decimal: str | None) -> list[str]:
    if column.kind == "boolean":
        return []
    if column.unit == DURATION_UNIT:
        return [PLAIN_TEMPLATE]
    if column.kind in ("date", "clock"):
        return _list_date_candidates(example, column)
    prefix, suffix = split_quantity(example)
    fraction_match = re.search(rf"[{decimal or '.'}](\d+)", example)
    precision = f".{len(fraction_match[1]) if fraction_match else 0}f"
    specifications = ["", ",", precision, f",{precision}", _FLOAT_REPR_SPECIFICATION, f"0{len(example)}"]
    return [f"{prefix}{{{specification}}}{suffix}" for specification in specifications]


def _list_date_candidates(example: str, column: Column) -> list[str]:
    # pandas guesses the format of a time only after a date, and warns if `dayfirst` does not apply.
    with warnings.catch_warnings(action="ignore"):
        if column.kind == "clock":
            template = (guess_datetime_format(f"2000-01-31 {example}") or "").partition(" ")[2]
        else:
            template = guess_datetime_format(example, dayfirst=bool(column.dayfirst)) or ""
    return [
        template,
        template.replace("%z", "%:z"),
        template.replace("%z", "Z"),
        re.sub("%([dm])", r"%-\1", template),
        re.sub("%([dmHI])", r"%-\1", template),
    ]


def format_value(value: Any, template: str, column: Column, decimal: str | None) -> str:
    """Format a parsed value of `column` with `template`."""
    if column.kind == "date":
        timestamp = value.to_timestamp() if isinstance(value, pd.Period) else pd.Timestamp(value)
        # A date without a time zone is in UTC.
        moment = timestamp.to_pydatetime(warn=False)
        moment = moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment
        return _format_datetime(moment.astimezone(_get_timezone(column.timezone)), template)
    if column.kind == "clock":
        return _format_datetime((EPOCH + pd.Timedelta(hours=value)).round("us"), template)
    if column.unit == DURATION_UNIT:
        return str(pd.Timedelta(seconds=value))
    prefix, specification, suffix = re.split("[{}]", template)
    magnitude = abs(int(value) if value % 1 == 0 else float(value))
    if specification == _FLOAT_REPR_SPECIFICATION:
        digits = repr(float(magnitude))
    else:
        digits = format(magnitude, specification)
    # A value with more decimals than the training strings is not rounded.
    if specification.endswith("f") and float(digits.replace(",", "")) != magnitude:
        digits = str(magnitude)
    if decimal == ",":
        digits = digits.translate(_SWAPPED_SEPARATORS)
    return f"{'-' if value < 0 else ''}{prefix}{digits}{suffix}"


@cache
def _get_timezone(name: str | None) -> tzinfo | None:
    return EPOCH.tz_localize(name or "UTC").tzinfo


def _format_datetime(moment: datetime, template: str) -> str:
    # Only some platforms implement `%-d`.
    if "%-" in template:
        template = re.sub(r"%-(\w)", lambda match: str(int(moment.strftime(f"%{match[1]}"))), template)
    return moment.strftime(template)
