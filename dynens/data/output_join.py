"""The join of files of predictions to a table, which training and `dynens predict` share."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from dynens.data import output_names
from dynens.data.copied_columns import CopiedColumn, is_target_copy
from dynens.data.join_table import Alignment, JoinTable
from dynens.data.names import match_names, normalize_name
from dynens.data.output_columns import (
    OutputColumns,
    read_output_columns,
    select_requested_columns,
)
from dynens.data.output_files import OutputFile, split_by_model
from dynens.data.output_parsing import OutputSpec, find_named_class, invert_scores
from dynens.data.raw_rows import RawRows
from dynens.data.row_alignment import align_rows
from dynens.utils.text import format_names
from dynens.validation.label_outputs import ANSWER_PREFIX, CONFIDENCE_PREFIX
from dynens.validation.precomputed import PrecomputedPool


@dataclass
class JoinedOutputs:
    """The result of a join.

    Attributes:
        outputs: one row for each row of the table, with NaN where a file has none.
        join_keys: the table's columns on which rows were matched.
        target_copies: the names under which the files have the true target.
        table_output_names: if the table is one of the files, its columns that belong to that learner.
        score_class_indices: in training, the class that each learner's single column names, if it does.
    """

    outputs: pd.DataFrame = field(default_factory=pd.DataFrame)
    join_keys: list[str] = field(default_factory=list)
    target_copies: list[str] = field(default_factory=list)
    table_output_names: list[str] = field(default_factory=list)
    score_class_indices: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def join_outputs(table: JoinTable, files: list[OutputFile], spec: OutputSpec) -> JoinedOutputs:
    """Find the predictions in each of `files`, and align their rows with those of `table`."""
    candidate_names = [*table.rows.names, *table.feature_names]
    raw_column_names = set(table.rows.raw_table.column_names)
    table_names = set(map(normalize_name, candidate_names))
    files = [learner_file for file in files for learner_file in split_by_model(file, table_names)]
    if spec.pool is not None:
        files = _match_learners(files, spec.pool)
    _check_requested_columns(files, spec)
    target_name = table.rows.match_columns([spec.target_name]).get(spec.target_name)

    # A file that is also the table comes first, because its outputs are not columns that other files copy.
    joined = JoinedOutputs()
    frames = {}
    positional_names = []
    for file in sorted(files, key=lambda file: not _is_table(file, table)):
        is_table = _is_table(file, table)
        names = [
            name for name in candidate_names if name != target_name and name not in joined.table_output_names
        ]
        shared_names = {} if is_table else file.rows.match_columns(names)
        columns = read_output_columns(file, spec, set(shared_names.values()), table, is_table)
        if is_table:
            joined.table_output_names = _list_learner_columns(file.rows, columns, spec)
            alignment = Alignment(np.arange(len(file.rows)), "identity")
        else:
            shared_names = {
                name: source_name
                for name, source_name in shared_names.items()
                if name in raw_column_names and source_name not in columns.source_names.values()
            }
            is_class_label = spec.classes is not None
            copies = [
                CopiedColumn(target_name, name, is_class_label)
                for name in columns.target_copies
                if target_name
            ]
            alignment = align_rows(table, file.rows, shared_names, copies, columns, spec)
        if spec.pool is None:
            _remove_target_copies(table, file, columns, alignment, spec)
        class_index = _find_score_class(columns, spec)
        if class_index is not None:
            (learner_name,) = columns.source_names
            if spec.pool is None:
                joined.score_class_indices[learner_name] = class_index
            elif class_index != spec.pool.get_score_class_index(learner_name):
                columns.outputs = invert_scores(columns.outputs, learner_name in spec.pool.logit_learners)
        frames[file.learner_name] = _select_rows(file, columns, alignment, spec)

        joined.join_keys += [name for name in alignment.keys if name not in joined.join_keys]
        joined.target_copies += [name for name in columns.target_copies if name not in joined.target_copies]
        joined.notes += [*alignment.notes, *_list_missing_row_notes(table, file, alignment)]
        if columns.unused_names and spec.pool is None:
            joined.notes.append(
                f"The predictions in {file.rows.path.name!r} are read from "
                f"{format_names(list(columns.source_names.values()))}, and not from "
                f"{format_names(columns.unused_names)}. To change this, set data.prediction."
            )
        if alignment.basis == "position":
            positional_names.append(file.rows.path.name)

    joined.outputs = pd.concat([frames[file.learner_name] for file in files], axis=1)
    joined.notes = list(dict.fromkeys(joined.notes))
    if positional_names and spec.pool is None:
        joined.notes.append(
            f"No ID identifies the rows of {format_names(list(dict.fromkeys(positional_names)))}, "
            "so they are matched by position."
        )
    return joined


def _is_table(file: OutputFile, table: JoinTable) -> bool:
    return file.rows.path == table.rows.path or (
        table.rows.path.exists() and file.rows.path.samefile(table.rows.path)
    )


def _match_learners(files: list[OutputFile], pool: PrecomputedPool) -> list[OutputFile]:
    """Return the files under the fitted learners' names, in order. Raise unless each learner has one."""
    if files[0].allows_several_learners:
        return [replace(files[0], learner_name=pool.names[0])]
    files_by_name = {file.learner_name: file for file in files}
    matches = match_names(pool.names, files_by_name)
    for name, file in files_by_name.items():
        if name not in matches.values():
            raise ValueError(
                f"{file.rows.path.name!r} has outputs of {name!r}, but the model's learners are "
                f"{format_names(pool.names, len(pool.names))}. Rename it, or leave it out of --outputs."
            )
    if missing_names := [name for name in pool.names if name not in matches]:
        raise ValueError(
            f"--outputs lacks the outputs of {format_names(missing_names)}. Add a file for each."
        )
    return [replace(files_by_name[matches[name]], learner_name=name) for name in pool.names]


def _check_requested_columns(files: list[OutputFile], spec: OutputSpec) -> None:
    for pattern in spec.prediction_columns:
        if not any(select_requested_columns(file.rows, [pattern]) for file in files):
            rows = files[0].rows
            raise ValueError(
                f"The files of outputs have no prediction column {pattern!r}. {rows.path.name!r} has "
                f"{format_names(rows.names)}. Set data.prediction to one of them."
            )


def _list_learner_columns(rows: RawRows, columns: OutputColumns, spec: OutputSpec) -> list[str]:
    """Return the columns of a table that describe its learner's predictions, and so are not features."""
    learner_names = {*columns.source_names.values(), *columns.unused_names, *columns.target_copies}
    return [
        name
        for name in rows.names
        if name != spec.target_name and (name in learner_names or output_names.is_run_name(name))
    ]


def _remove_target_copies(
    table: JoinTable, file: OutputFile, columns: OutputColumns, alignment: Alignment, spec: OutputSpec
) -> None:
    """Remove the columns that equal the target from `columns.outputs`. Raise if no prediction is left."""
    for name, source_name in list(columns.source_names.items()):
        is_label = name.startswith(ANSWER_PREFIX)
        # A classifier may be right in every row, so its labels are trusted if they are named as predictions.
        is_trusted = output_names.has_prediction_word(source_name) or source_name.startswith(ANSWER_PREFIX)
        if spec.classes is not None and (is_trusted or not is_label):
            continue
        column = CopiedColumn(spec.target_name, source_name, is_label)
        if not is_target_copy(table.rows, file.rows, column, alignment.indices):
            continue
        del columns.source_names[name]
        del columns.outputs[name]
        if all(other_name.startswith(CONFIDENCE_PREFIX) for other_name in columns.source_names):
            raise ValueError(
                f"The predictions in {file.rows.path.name!r} equal the target {spec.target_name!r}, so "
                f"{source_name!r} is a copy of it. Set data.prediction to another column, or omit the file."
            )
        columns.target_copies.append(source_name)
        alignment.notes.append(
            f"{source_name!r} in {file.rows.path.name!r} equals the target, so it is ignored."
        )


def _find_score_class(columns: OutputColumns, spec: OutputSpec) -> int | None:
    """Return the index of the class that the name of a file's single column of scores states, or None."""
    if len(columns.source_names) != 1:
        return None
    ((name, source_name),) = columns.source_names.items()
    return None if name.startswith(ANSWER_PREFIX) else find_named_class(source_name, spec.classes)


def _select_rows(
    file: OutputFile, columns: OutputColumns, alignment: Alignment, spec: OutputSpec
) -> pd.DataFrame:
    """Return the outputs in the table's row order, under the names that the fitted pool has for them."""
    outputs = columns.outputs.reindex(alignment.indices).reset_index(drop=True)
    if spec.pool is None or not spec.pool.columns or file.allows_several_learners:
        return outputs
    pool_names = [str(name) for name in spec.pool.columns_by_learner[file.learner_name]]
    return outputs.set_axis(pool_names, axis=1) if len(pool_names) == outputs.shape[1] else outputs


def _list_missing_row_notes(table: JoinTable, file: OutputFile, alignment: Alignment) -> list[str]:
    missing_indices = table.required_indices[alignment.indices[table.required_indices] < 0]
    if not len(missing_indices):
        return []
    if alignment.keys:
        missing_rows = f"IDs {format_names(table.rows.build_keys(alignment.keys)[missing_indices].tolist())}"
    else:
        missing_rows = f"data rows {format_names((missing_indices + 1).tolist())}"
    return [
        f"{file.rows.path.name!r} lacks the {missing_rows}, so the outputs of {file.learner_name!r} "
        "are missing there."
    ]
