"""`read_table`, which turns a training file into a `Table`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dynens.data.array_files import read_outputs
from dynens.data.checks import (
    check_totals_label,
    check_totals_values,
    iter_label_notes,
    iter_leakage_notes,
    iter_parsing_notes,
    iter_task_notes,
)
from dynens.data.column_parser import ColumnParser
from dynens.data.copied_columns import is_numeric_copy
from dynens.data.formats import add_encoding_hint, read_raw_table, resolve_file_path
from dynens.data.header import YEAR_PATTERN, LayoutHints
from dynens.data.join_table import JoinTable
from dynens.data.names import is_positional_key, normalize_name
from dynens.data.options import ColumnOptions, make_layout
from dynens.data.output_files import read_output_files
from dynens.data.output_join import JoinedOutputs, join_outputs
from dynens.data.output_names import is_label_name, is_truth_name
from dynens.data.output_parsing import OutputSpec
from dynens.data.output_paths import find_output_files, is_array_path
from dynens.data.parsing import to_trimmed_strings
from dynens.data.raw_rows import CellOptions, RawRows
from dynens.data.roles import ColumnRoles, assign_roles, has_columns, has_no_fractions
from dynens.data.schema import Column, Layout, Schema
from dynens.data.table import Table
from dynens.data.target import parse_target
from dynens.data.text_files import DEFAULT_CODE_PAGE
from dynens.utils.checks import as_list
from dynens.validation.column_types import (
    MIN_GROUPS,
    UNUSED_COLUMN_TYPES,
    infer_column_types,
    is_id_column,
    is_id_name,
)
from dynens.validation.label_outputs import ANSWER_PREFIX
from dynens.validation.task import check_task


def read_table(
    path: str | Path,
    target: str | int,
    task: str | None = None,
    drop: Any = (),
    group: str | int | bool | None = None,
    time: str | int | None = None,
    missing: Any = (),
    encoding: str | None = None,
    outputs: Any = None,
    *,
    prediction: Any = None,
    categorical: Any = (),
    keep: Any = (),
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    dayfirst: bool | None = None,
    sheet: str | None = None,
    years: Sequence[int] | None = None,
) -> Table:
    """Read a CSV, Parquet, Excel, ARFF or JSON Lines file, and split it into features and a target.

    Specify a column by its name or its 0-based position. A list of columns may contain glob patterns such as
    "score_*". If the file is ambiguous, a ValueError names the argument that resolves it, as the command line
    spells it: `data.decimal` is the argument `decimal`. See docs/files.md for the rules.

    Args:
        path: the file to read, or a directory of Parquet parts.
        target: the column to predict. Rows with a missing target are dropped.
        task: "classification" or "regression". None infers it from the target.
        drop: columns to drop.
        group: a column, such as a customer ID, whose rows must stay on the same side of every split. None
            uses an ID column with repeated values. False treats all rows as independent, even duplicates.
        time: the column that orders the rows. It remains a feature.
        missing: additional missing-value markers, such as [-200, "refused"].
        encoding: the text encoding, such as "cp1251". None detects UTF-8, UTF-16 or cp1252.
        outputs: precomputed learner outputs: a list of columns, a glob pattern such as "oof/*.csv" for one
            file per learner, or one table or .npy, .npz or .safetensors file for all learners.
        prediction: the column or columns that have the predictions in the tables of `outputs`. None infers
            them. See docs/outputs.md for the rules.
        categorical: columns to read as categorical, even if they are numeric.
        keep: columns to keep as features, even if they look like IDs.
        separator: "comma", "semicolon", "tab", "pipe", "space", or a single character. This argument and
            the next four are inferred from the file if they are None.
        decimal: the decimal mark of the whole file, "point" or "comma".
        header: whether the first row contains the column names.
        dayfirst: whether 01/02/2024 is the first of February.
        sheet: the name of the Excel sheet.
        years: the range of two-digit years, such as [1930, 2005].

    Returns:
        A table with the features `X`, the target `y` and the `task`, and with `groups`, `time` and `outputs`
        if there are any. Its `describe()` returns a one-line summary, and its `notes` list warnings.
    """
    if task not in (None, "classification", "regression"):
        raise ValueError(f"data.task is {task!r}. Set it to classification or regression, or omit it.")
    if years is not None and list(map(type, as_list(years))) != [int, int]:
        raise ValueError(
            f"data.years is {years!r}. Set it to the first and the last year, as in [1930,2005]."
        )
    path = resolve_file_path(path)
    user_layout = make_layout(encoding, separator, decimal, header, sheet, dayfirst)
    block = read_raw_table(path, user_layout, _make_layout_hints(target))
    layout = block.layout
    check_totals_label(layout, block.raw_table)
    missing_markers = [str(marker) for marker in as_list(missing)]
    year_range = None if years is None else sorted(years)
    rows = RawRows.from_block(
        path, block, CellOptions(user_layout.decimal, dayfirst, missing_markers, year_range)
    )
    with add_encoding_hint(layout):
        table = _build_table(
            rows, ColumnOptions(target, group, time, drop, keep, categorical, outputs, prediction), task
        )
    if encoding is None and layout.encoding == DEFAULT_CODE_PAGE:
        table.notes.append(
            f"The file is not UTF-8, and was read as {DEFAULT_CODE_PAGE}. "
            "If characters look wrong, set data.encoding."
        )
    return table


def _make_layout_hints(target: str | int) -> LayoutHints:
    """Derive hints from `target`: a name implies a header and locates it, and a year may be a name."""
    if not is_positional_key(target):
        return LayoutHints(frozenset([normalize_name(str(target))]), Layout(header=True))
    if YEAR_PATTERN.fullmatch(str(target)):
        return LayoutHints(frozenset([normalize_name(str(target))]))
    return LayoutHints()


def _build_table(rows: RawRows, options: ColumnOptions, requested_task: str | None) -> Table:
    # Assign a role to each column. `options.outputs` names tables, an array file, or columns.
    raw_table = rows.raw_table
    layout = rows.layout
    has_output_columns = has_columns(options.outputs, raw_table.column_names)
    has_output_files = not has_output_columns and bool(find_output_files(options.outputs))
    if options.prediction is not None and not has_output_files:
        raise ValueError(
            "data.prediction selects a column of the tables in data.outputs. Set that, or omit it."
        )
    has_array_file = is_array_path(options.outputs)
    has_external_outputs = has_output_files or has_array_file
    role_options = replace(options, outputs=None) if has_external_outputs else options
    roles = assign_roles(raw_table, bool(layout.header), role_options)

    # Parse the target and the features.
    used_names = [*roles.features, *roles.outputs, roles.target]
    if roles.time:
        used_names.append(roles.time)
    cell_options = rows.options
    parser = ColumnParser.from_raw_table(
        raw_table,
        used_names,
        layout,
        roles.categorical,
        cell_options.missing_markers,
        cell_options.dayfirst,
        cell_options.year_range,
    )
    y, task = parse_target(parser, roles.target, requested_task)
    rows.layout = replace(layout, decimal=parser.decimal)
    joined = _join_output_files(rows, options, roles, y, task) if has_output_files else None
    X = _parse_features(parser, roles, y)
    if layout.is_csv_or_excel:
        check_totals_values(X, y)
    # With precomputed outputs, their validation already rejects a wrongly inferred task.
    if requested_task is None and not (has_external_outputs or roles.outputs):
        check_task(y, task, X)
    empty_names = [name for name, column in X.items() if not column.count()]
    dropped = roles.dropped | {name: "empty" for name in empty_names if not is_positional_key(name)}
    table = Table(
        X.drop(columns=empty_names),
        y,
        task,
        rows.path.name,
        dropped=dropped,
        n_unlabeled=len(raw_table) - len(y),
    )

    # Attach the outputs, the time and the groups.
    if joined:
        table.outputs = joined.outputs.loc[y.index]
        table.notes += joined.notes
    elif has_array_file:
        table.outputs, table.learner_names = _read_labeled_outputs(options.outputs, y, len(raw_table))
    elif roles.outputs:
        table.outputs = _parse_output_columns(parser, roles.outputs, table)
        table.learner_names = roles.outputs
    elif table.X.columns.empty:
        raise ValueError(
            f"No feature column is left. {table.describe()}. Check data.separator and data.keep."
        )
    if not joined:
        _check_no_target_copy(table)
    if roles.time:
        table.time = _parse_time(parser, roles.time, y)
    table.detect_duplicates = options.group is not False
    if table.detect_duplicates:
        _attach_groups(table, raw_table, roles)
    table.schema = _build_schema(table.X, parser, roles, layout)
    if joined:
        table.schema = replace(
            table.schema,
            join_keys=joined.join_keys,
            prediction_columns=[str(name) for name in as_list(options.prediction)],
            target_copies=joined.target_copies,
            score_class_indices=joined.score_class_indices,
        )

    table.notes += iter_parsing_notes(parser, [*table.X, roles.target])
    table.notes += iter_label_notes(table.X, y)
    if requested_task is None:
        table.notes += iter_task_notes(y, task)
    table.notes += iter_leakage_notes(table.X, y, task)
    return table


def _build_labeled_frame(columns: dict[str, pd.Series], y: pd.Series) -> pd.DataFrame:
    """Build a frame of `columns`, restricted to the rows that have a target."""
    frame = pd.DataFrame(columns, copy=False) if columns else pd.DataFrame(index=y.index)
    return frame if len(frame) == len(y) else frame.loc[y.index]


def _parse_features(parser: ColumnParser, roles: ColumnRoles, y: pd.Series) -> pd.DataFrame:
    X = _build_labeled_frame(parser.parse_columns(roles.features), y)
    for name in roles.forced_features.intersection(X):
        # The encoder would drop this column as an ID if it remained a string column.
        if X[name].dtype == "str" and is_id_column(X[name]):
            X[name] = X[name].astype("category")
            parser.columns[name] = Column.from_series(X[name])
    return X


def _parse_output_columns(parser: ColumnParser, names: list[str], table: Table) -> pd.DataFrame:
    """Parse columns of precomputed outputs as predicted labels or as numbers."""
    for name in names:
        column = parser.columns[name]
        has_labels = (
            table.task == "classification"
            and (name.startswith(ANSWER_PREFIX) or column.kind == "text")
            and has_no_fractions(parser.raw_table[name])
        )
        parser.columns[name] = Column("text") if has_labels else Column("number", column.unit)
    outputs = {name: parser.parse_column(name, "change data.outputs") for name in names}
    return _build_labeled_frame(outputs, table.y)


def _read_labeled_outputs(path: str | Path, y: pd.Series, n_rows: int) -> tuple[np.ndarray, list[str] | None]:
    """Read the outputs of the rows in `y` from an array file that covers those rows or all `n_rows`."""
    outputs, learner_names = read_outputs(path)
    if len(outputs) not in (n_rows, len(y)):
        raise ValueError(
            f"{Path(path).name!r} has outputs for {len(outputs):,} rows, but the table has {n_rows:,}. "
            "Save one row of outputs for each row of the table, in the same order."
        )
    if len(outputs) != len(y):
        outputs = outputs[y.index]
    return outputs, learner_names


def _join_output_files(
    rows: RawRows, options: ColumnOptions, roles: ColumnRoles, y: pd.Series, task: str
) -> JoinedOutputs:
    """Join the files in `options.outputs` to the table, and update `roles` with what the join found."""
    classes = np.sort(y.unique()) if task == "classification" else None
    spec = OutputSpec(roles.target, classes, [str(name) for name in as_list(options.prediction)])
    files = read_output_files(options.outputs, rows.names, classes, rows.layout.code_page, rows.options)
    rows.restore_parquet_index()
    id_names = [name for name in rows.names if name in roles.ids or name == roles.group]
    joined = join_outputs(JoinTable(rows, id_names, roles.features, y.index.to_numpy()), files, spec)
    roles.drop_features(joined.table_output_names, "outputs")
    # A key such as a file name is an ID, because the model could not use it.
    text_keys = [
        name for name in joined.join_keys if name in roles.features and rows.get_values(name).dtype == "str"
    ]
    key_types = infer_column_types(pd.DataFrame({name: rows.get_strings(name) for name in text_keys}))
    roles.drop_features([name for name in text_keys if key_types[name] in UNUSED_COLUMN_TYPES], "ID")
    roles.ids += [name for name in joined.join_keys if name not in (*roles.ids, *roles.features)]
    return joined


def _check_no_target_copy(table: Table) -> None:
    """Raise if a column or an array of outputs is the target itself."""
    if table.outputs is None or table.outputs.ndim != 2 or table.y.dtype.kind not in "biuf":
        return
    y = table.y.to_numpy(dtype=float)
    names = table.learner_names or [f"column {index}" for index in range(table.outputs.shape[1])]
    for name, (_, outputs) in zip(names, pd.DataFrame(table.outputs).items()):
        # A classifier may be right in every row.
        is_suspect = table.task == "regression" or is_truth_name(name) or is_label_name(name)
        if is_suspect and is_numeric_copy(y, pd.to_numeric(outputs, errors="coerce").to_numpy(dtype=float)):
            raise ValueError(
                f"The outputs of {name!r} equal the target {table.y.name!r}. Remove them from data.outputs."
            )


def _parse_time(parser: ColumnParser, name: str, y: pd.Series) -> np.ndarray:
    time = parser.parse_column(name, "name another column in data.time")[y.index]
    if time.hasnans:
        raise ValueError(
            f"The time {name!r} is missing in data row {time.isna().idxmax() + 1:,}. Fill it in."
        )
    # Strings sort chronologically only if they start with a digit and have equal lengths, as "2024-Q1" does.
    if time.dtype == "str" and not (time.str.match(r"\d").all() and time.str.len().nunique() == 1):
        raise ValueError(
            f"{name!r} contains text such as {time.iloc[0]!r}. Set data.time to a date or numeric column."
        )
    return time.to_numpy()


def _attach_groups(table: Table, raw_table: pa.Table, roles: ColumnRoles) -> None:
    """Set `table.groups` from the group column, or else from the first repeated ID with enough groups."""
    if roles.group:
        table.groups = _encode_groups(raw_table, roles.group, table.y)
        table.dropped[roles.group] = "group"
        return
    for name in filter(is_id_name, roles.ids):
        groups = _encode_groups(raw_table, name, table.y)
        group_sizes = np.bincount(groups)
        if len(group_sizes) >= MIN_GROUPS and 1 < group_sizes.max() <= len(groups) / 2:
            table.groups = groups
            table.dropped[name] = "group"
            table.notes.append(
                f"{name!r} repeats, so it is the group column: each of its {len(group_sizes):,} groups stays "
                "on one side of every split. To override this, set data.group to another column or to false."
            )
            return


def _encode_groups(raw_table: pa.Table, name: str, y: pd.Series) -> np.ndarray:
    """Return an integer group for each row in `y`. A row with a missing ID forms its own group."""
    codes, _ = pd.factorize(to_trimmed_strings(raw_table[name], ["NA", "?"]).to_pandas()[y.index])
    is_missing = codes < 0
    codes[is_missing] = codes.max() + 1 + np.arange(is_missing.sum())
    return codes


def _build_schema(X: pd.DataFrame, parser: ColumnParser, roles: ColumnRoles, layout: Layout) -> Schema:
    features = {}
    for name, series in X.items():
        if series.dtype == "str":
            features[name] = Column.from_series(series)
        elif series.dtype.kind == "M":
            features[name] = replace(parser.columns[name], years=Column.from_series(series).years)
        else:
            features[name] = parser.columns[name]
    names = parser.raw_table.column_names
    return Schema(
        features=features,
        outputs={name: parser.columns[name] for name in roles.outputs},
        target=roles.target,
        ids=[name for name in names if name in roles.ids or name == roles.group],
        missing=list(parser.missing_markers),
        positions=[] if layout.header else names,
        layout=replace(layout, decimal=parser.decimal),
    )
