"""Assignment of a file's columns to roles: target, feature, precomputed output, ID, group or time."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.names import UNNAMED_INDEX, find_column
from dynens.data.options import ColumnOptions
from dynens.data.parsing import DATE_PATTERN, RawColumn, is_nested, to_trimmed_strings
from dynens.utils.checks import as_list
from dynens.validation.column_types import is_id_column, is_id_name

_FRACTION_PATTERN = r"[-+]?(\d*[.,]\d*[1-9]\d*([eE]\+?0+)?|[1-9]([.,]\d*)?[eE]-0*[1-9]\d*)"
_N_FRACTION_CHECK_ROWS = 1000
_N_ID_CHECK_ROWS = 200
_MIN_ROW_COUNTER_LENGTH = 20


@dataclass
class ColumnRoles:
    """Column names by role.

    Attributes:
        categorical: the columns to read as categories, even if they are numeric.
        forced_features: the columns that remain features even if they look like IDs.
        dropped: the reason for each dropped column.
    """

    target: str
    group: str | None
    time: str | None
    features: list[str]
    outputs: list[str]
    ids: list[str]
    categorical: list[str]
    forced_features: set[str]
    dropped: dict[str, str]

    def drop_features(self, names: list[str], reason: str) -> None:
        """Drop those of `names` that are features, except the ones that the user keeps."""
        dropped_names = [name for name in self.features if name in names and name not in self.forced_features]
        self.features = [name for name in self.features if name not in dropped_names]
        self.dropped |= dict.fromkeys(dropped_names, reason)


def assign_roles(raw_table: pa.Table, has_header: bool, options: ColumnOptions) -> ColumnRoles:
    """Assign the roles that `options` specifies, and infer the others from column names and values."""
    names = raw_table.column_names
    target = find_column(options.target, names, "target")
    group = _find_optional_column(options.group, names, "group")
    time = _find_optional_column(options.time, names, "time")
    if group == target:
        raise ValueError(f"{target!r} is both the target and the group. Name another column in data.group.")
    dropped = {name: "data.drop" for name in _select_columns(options.drop, names, "drop") if name != target}
    outputs = [
        name
        for name in _select_columns(options.outputs, names, "outputs")
        if name != target and name not in dropped
    ]
    keep_names = _select_columns(options.keep, names, "keep")
    categorical = _select_columns(options.categorical, names, "categorical")
    forced_features = {*keep_names, *categorical}

    assigned_names = {target, group, *outputs, *dropped}
    candidates = [name for name in names if name not in assigned_names]
    dropped |= {name: "unsupported type" for name in candidates if is_nested(raw_table[name])}
    ids = [
        name
        for name in candidates
        if name not in dropped
        and name not in forced_features
        and _is_id_column(raw_table[name], name, has_header)
    ]
    dropped |= dict.fromkeys(ids, "ID")
    features = [name for name in candidates if name not in dropped]
    # A feature with a name such as "store_id" holds category codes.
    categorical += [name for name in features if is_id_name(name) and has_no_fractions(raw_table[name])]
    return ColumnRoles(target, group, time, features, outputs, ids, categorical, forced_features, dropped)


def _find_optional_column(key: Any, names: list[str], option_name: str) -> str | None:
    return None if key is None or key is False else find_column(key, names, option_name)


def _select_columns(keys: Any, names: list[str], option_name: str) -> list[str]:
    """Resolve names, positions and glob patterns such as `score_*` to unique column names."""
    selected_names: list[str] = []
    for key in map(str, as_list(keys)):
        selected_names += _match_pattern(key, names) or [find_column(key, names, option_name)]
    return list(dict.fromkeys(selected_names))


def has_columns(keys: Any, names: list[str]) -> bool:
    """Return whether each of `keys` is one of `names`, or a glob pattern that matches one."""
    return all(key in names or _match_pattern(key, names) for key in map(str, as_list(keys)))


def _match_pattern(key: str, names: list[str]) -> list[str]:
    """Return the columns that `key` matches as a glob pattern, ignoring letter case if there are none."""
    if "*" not in key or key in names:
        return []
    matches = [name for name in names if fnmatchcase(name, key)]
    return matches or [name for name in names if fnmatchcase(name.casefold(), key.casefold())]


def has_no_fractions(raw_column: RawColumn) -> bool:
    """Return whether none of the first cells is a number with a fractional part."""
    strings = to_trimmed_strings(raw_column[:_N_FRACTION_CHECK_ROWS]).to_pandas()
    return not strings.str.fullmatch(_FRACTION_PATTERN).any()


def _is_id_column(raw_column: RawColumn, name: str, has_header: bool) -> bool:
    if name == UNNAMED_INDEX:
        if not has_header:
            # No column has a name, so the first one is an ID only if it counts the rows.
            return _is_row_counter(raw_column)
        # Row numbers may repeat, as they do after tables are concatenated.
        if pc.all(pc.utf8_is_decimal(to_trimmed_strings(raw_column)), skip_nulls=False).as_py():
            return True
        name = "index"
    head = to_trimmed_strings(raw_column[:_N_ID_CHECK_ROWS]).to_pandas().rename(name)
    if not (is_id_name(name) or is_id_column(head)) or DATE_PATTERN.fullmatch(str(head[0])):
        return False
    return has_no_fractions(raw_column) and is_id_column(
        to_trimmed_strings(raw_column).to_pandas().rename(name)
    )


def _is_row_counter(raw_column: RawColumn) -> bool:
    numbers = pd.to_numeric(to_trimmed_strings(raw_column).to_pandas(), errors="coerce")
    return (
        len(numbers) >= _MIN_ROW_COUNTER_LENGTH and numbers[0] in (0, 1) and (numbers.diff()[1:] == 1).all()
    )
