"""Parsing and validation of the target column."""

import re

import pandas as pd

from dynens.data.column_parser import ColumnParser
from dynens.data.parsing import MISSING_MARKERS, is_nested
from dynens.data.schema import Column
from dynens.validation.column_types import is_id_column
from dynens.validation.frames import MAX_EXACT_FLOAT_INTEGER
from dynens.validation.task import infer_task

# In a target, "None" may mean a count of zero, so it is a class label and not a missing value.
_MISSING_LABELS = MISSING_MARKERS - {"none"}
# With at most this many unique values, a mix of numbers and words is a set of class labels.
_MAX_MIXED_LABELS = 10
_MIN_ID_CHECK_SAMPLES = 20
_MIN_SERIAL_NUMBER_SAMPLES = 100


def parse_target(parser: ColumnParser, name: str, requested_task: str | None) -> tuple[pd.Series, str]:
    """Return the target without its missing values, and the task, which is inferred if it is None."""
    raw_column = parser.raw_table[name]
    if is_nested(raw_column):
        raise ValueError(f"The target {name!r} has the type {raw_column.type}. Name a column of scalars.")
    labels = parser.parse_labels(name)
    if requested_task == "regression":
        parser.columns[name] = Column("number", parser.columns[name].unit)
    elif (
        parser.columns[name].kind == "number"
        and (requested_task or labels.nunique() <= _MAX_MIXED_LABELS)
        and _has_non_numeric_labels(labels)
    ):
        # Labels such as 0, 1 and "other".
        parser.columns[name] = Column("text")
        parser.mostly_numeric_names.append(name)

    column_type = parser.columns[name].kind
    if column_type in ("number", "boolean"):
        y = parser.parse_column(name, "add the column to data.categorical").dropna()
    else:
        y = labels.dropna()
    if column_type == "boolean":
        y = y.astype(bool)
    task = requested_task or infer_task(y)
    _check_target(y, task, is_task_inferred=not requested_task)
    if column_type == "number" and task == "classification":
        are_integers = ((y % 1 == 0) & (y.abs() < MAX_EXACT_FLOAT_INTEGER)).all()
        y = y.astype("int64") if are_integers else labels[y.index]
    return y, task


def _has_non_numeric_labels(labels: pd.Series) -> bool:
    return any(
        re.search(r"[^\d.,eE+-]", label) and label.lower() not in _MISSING_LABELS
        for label in labels.dropna().unique()
    )


def _is_id_or_serial_number(y: pd.Series) -> bool:
    if is_id_column(y):
        return True
    return len(y) >= _MIN_SERIAL_NUMBER_SAMPLES and bool((y.sort_values().diff().iloc[1:] == 1).all())


def _check_target(y: pd.Series, task: str, is_task_inferred: bool) -> None:
    """Raise if the target is constant or looks like an ID."""
    n_unique = y.nunique()
    if n_unique < 2:
        content = f"only the value {y.iloc[:1].tolist()[0]!r}" if n_unique else "no values"
        raise ValueError(
            f"The target {y.name!r} has {content}, so there is nothing to learn. Check data.target."
        )
    is_mostly_unique = len(y) >= _MIN_ID_CHECK_SAMPLES and 2 * n_unique > len(y)
    if is_mostly_unique and (task == "classification" or (is_task_inferred and _is_id_or_serial_number(y))):
        raise ValueError(
            f"The target {y.name!r} looks like an ID: it has {n_unique:,} unique values in {len(y):,} rows. "
            "Name another column in data.target, or set data.task=regression if it is continuous."
        )
