"""Reading of files of predictions, each as one unparsed table for each learner that it lists by row."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.array_files import ARRAY_SUFFIXES, read_learner_array
from dynens.data.checks import check_totals_label
from dynens.data.formats import Block, read_raw_table
from dynens.data.header import LayoutHints, is_numeric
from dynens.data.names import normalize_name
from dynens.data.output_names import MODEL_COLUMN_NAMES, OUTPUT_WORDS, has_output_word
from dynens.data.output_paths import find_output_files, is_single_path
from dynens.data.raw_rows import CellOptions, RawRows
from dynens.data.schema import Layout
from dynens.utils.text import format_names, normalize_spelling

# A number with this many decimals is neither a column position nor a class label.
_SCORE_PATTERN = re.compile(r"-?\d*\.\d{2,}([eE][-+]?\d+)?")
# tidymodels names the resample in columns called `id` and `id2`.
_RESAMPLE_PATTERN = re.compile(r"(?i)(fold|repeat|bootstrap|resample|slice) ?\d+|train/test split|validation")


@dataclass
class OutputFile:
    """One learner's rows of a file of predictions.

    Attributes:
        allows_several_learners: whether the columns may belong to different learners.
    """

    learner_name: str
    rows: RawRows
    allows_several_learners: bool = False


def read_output_files(
    patterns: Any,
    known_names: Sequence[str],
    classes: np.ndarray | None,
    code_page: str | None,
    options: CellOptions,
) -> list[OutputFile]:
    """Read the files that `patterns`, the value of `data.outputs`, names.

    Args:
        known_names: column names that locate a header below a title.
        classes: the class labels, or None in regression.
        code_page: the encoding of a file that is not Unicode.
    """
    hints = LayoutHints(frozenset([*map(normalize_name, known_names), *OUTPUT_WORDS]), Layout(code_page))
    files = []
    for learner_name, path in find_output_files(patterns).items():
        if path.suffix.lower() in ARRAY_SUFFIXES:
            rows = RawRows(path, Layout(header=True), _read_array_table(path, classes), options)
        else:
            rows = _read_rows(path, hints, options)
        files.append(OutputFile(learner_name, rows, is_single_path(patterns)))
    return files


def _read_array_table(path: Path, classes: np.ndarray | None) -> pa.Table:
    labels = [] if classes is None else classes.tolist()
    array = read_learner_array(path, len(labels))
    if array.dtype.kind == "f":
        array = array.astype(float)
    names = [path.name] if array.shape[1] == 1 else [f"p_{label}" for label in labels]
    return pa.table(list(array.T), names=names)


def _read_rows(path: Path, hints: LayoutHints, options: CellOptions) -> RawRows:
    try:
        block = read_raw_table(path, Layout(header=True), hints)
        names = block.raw_table.column_names
        if all(map(is_numeric, names)) and any(map(_SCORE_PATTERN.fullmatch, names)):
            block = _read_headerless_column(path, names)
        check_totals_label(block.layout, block.raw_table)
    except ValueError as error:
        if repr(path.name) in str(error):
            raise
        raise ValueError(f"In {path.name!r}: {error}") from None
    rows = RawRows.from_block(path, block._replace(raw_table=_expand_score_lists(block.raw_table)), options)
    rows.restore_parquet_index()
    resample_names = [
        name
        for name in rows.match_columns(["id", "id2"]).values()
        if _RESAMPLE_PATTERN.fullmatch(str(rows.raw_table[name][0].as_py()))
    ]
    return replace(rows, raw_table=rows.raw_table.drop_columns(resample_names))


def _read_headerless_column(path: Path, first_row: list[str]) -> Block:
    """Read a file with one number on each line, as `numpy.savetxt` writes it."""
    if len(first_row) > 1:
        raise ValueError(
            f"The first row has the numbers {format_names(first_row)}. Add a row of column names."
        )
    block = read_raw_table(path, Layout(header=False), LayoutHints())
    return block._replace(raw_table=block.raw_table.rename_columns([path.name]))


def _expand_score_lists(raw_table: pa.Table) -> pa.Table:
    """Add a column for each class if a column such as `probabilities` has lists of equal length."""
    for field in raw_table.schema:
        if isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            lengths = pc.list_value_length(raw_table[field.name]).drop_null().unique().to_pylist()
            if has_output_word(field.name) and len(lengths) == 1:
                for index in range(lengths[0]):
                    scores = pc.list_element(raw_table[field.name], index)
                    raw_table = raw_table.append_column(f"{field.name}[{index}]", scores)
    return raw_table


def split_by_model(file: OutputFile, table_names: Container[str]) -> list[OutputFile]:
    """Split a file that has a column such as `model` into one file for each of its values.

    Args:
        table_names: the normalized names of the table's columns, which cannot be the model column.
    """
    rows = file.rows
    model_columns = [
        name
        for name in rows.match_columns(MODEL_COLUMN_NAMES).values()
        if normalize_name(name) not in table_names
    ]
    if not (file.allows_several_learners and model_columns):
        return [file]
    learner_names = rows.get_strings(model_columns[0])
    if learner_names.hasnans:
        raise ValueError(
            f"In {rows.path.name!r}, {model_columns[0]!r} is empty in data row "
            f"{learner_names.isna().argmax() + 1:,}. Fill in the name of the model."
        )
    files = []
    for _, names in learner_names.groupby(
        learner_names.map({name: normalize_spelling(name) for name in learner_names.unique()}), sort=False
    ):
        learner_rows = replace(rows, raw_table=rows.raw_table.take(names.index.to_numpy()), empty_indices=())
        files.append(OutputFile(names.mode()[0], learner_rows))
    return files
