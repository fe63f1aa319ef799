"""Selection and parsing of the columns that hold predictions in a file that also has other columns."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pandas as pd

from dynens.data import output_names
from dynens.data.header import is_numeric
from dynens.data.join_table import JoinTable
from dynens.data.output_files import OutputFile
from dynens.data.output_parsing import (
    OutputSpec,
    group_class_columns,
    has_any_class,
    parse_numbers,
    parse_outputs,
)
from dynens.data.raw_rows import RawRows
from dynens.data.roles import has_no_fractions
from dynens.data.row_identifiers import find_identifier_columns
from dynens.data.target_copies import find_target_copies, is_most_probable_class, is_target_name
from dynens.data.type_inference import sample_strings
from dynens.utils.text import format_names, normalize_spelling
from dynens.validation.column_types import is_id_name
from dynens.validation.label_outputs import ANSWER_PREFIX, CONFIDENCE_PREFIX

_MAX_LISTED_COLUMNS = 8


@dataclass
class OutputColumns:
    """The outputs in one file.

    Attributes:
        outputs: the parsed outputs, in the file's row order, under the names that the pool uses.
        source_names: the file's column for each column of `outputs`.
        target_copies: the file's columns that hold the true target.
        unused_names: the columns that could also have been predictions.
        permuted_names: the columns that have the row numbers or the table's IDs in another order.
    """

    outputs: pd.DataFrame
    source_names: dict[str, str]
    target_copies: list[str]
    unused_names: list[str]
    permuted_names: list[str]


def select_requested_columns(rows: RawRows, patterns: list[str]) -> list[str]:
    """Return the columns that the names or glob patterns in `data.prediction` select."""
    selected_names = []
    for pattern in patterns:
        matches = [name for name in rows.names if fnmatchcase(name.casefold(), pattern.casefold())]
        selected_names += list(rows.match_columns([pattern]).values()) or matches
    return list(dict.fromkeys(selected_names))


def read_output_columns(
    file: OutputFile,
    spec: OutputSpec,
    shared_names: Collection[str],
    table: JoinTable,
    is_table: bool,
) -> OutputColumns:
    """Find and parse the predictions in `file`.

    Args:
        shared_names: the file's columns that are copies of the table's, except the target.
        is_table: whether the file is also the table, so that any column may be a feature.
    """
    rows = file.rows
    requested_names = select_requested_columns(rows, spec.prediction_columns)
    names = [name for name in rows.names if name not in shared_names and not _is_identifier_name(name)]
    checked_names = [
        name
        for name in rows.names
        if name not in (*shared_names, *requested_names, file.learner_name) and not is_target_name(name, spec)
    ]
    is_ordered_by_identifier = {} if is_table else find_identifier_columns(table, rows, checked_names)
    names = [name for name in names if name not in is_ordered_by_identifier]
    class_groups = group_class_columns(requested_names or names, spec.classes)
    class_names = {name for group in class_groups.values() for name in group.values()}
    other_names = [name for name in names if name not in class_names and name not in requested_names]
    other_names = [name for name in other_names if not _is_unused_name(name, spec)]
    target_copies = find_target_copies(rows, other_names, spec, table, bool(class_names or requested_names))
    if len(class_groups) == 1:
        (group,) = class_groups.values()
        target_copies = [name for name in target_copies if not is_most_probable_class(rows, name, group)]

    excluded_names = {*target_copies, *filter(output_names.is_truth_name, other_names)}
    candidates = requested_names or [
        name for name in names if name in class_names or (name in other_names and name not in excluded_names)
    ]
    if not requested_names:
        marked_names = [
            name
            for name in candidates
            if name in class_names or name == file.learner_name or _is_marked_as_output(name)
        ]
        if is_table:
            candidates = marked_names
        elif len(candidates) > 1:
            candidates = [
                name for name in candidates if name in marked_names or _has_output_values(rows, name, spec)
            ]
        if not (is_table or target_copies) and all(map(output_names.is_statistic_name, candidates)):
            # A name such as `cost` denotes an extra column only beside a prediction.
            candidates += [name for name in names if _is_fallback_candidate(rows, name, spec)]

    if file.allows_several_learners and _has_several_learners(candidates, class_groups, spec):
        source_names = _map_wide_columns(rows, candidates, class_names, spec, bool(requested_names))
    else:
        source_names = _map_learner_columns(file, candidates, class_groups, spec, bool(requested_names))
    outputs = parse_outputs(rows, source_names, spec)
    used_names = set(source_names.values())
    target_copies = [name for name in target_copies if name not in used_names]
    unused_names = [name for name in candidates if name not in used_names]
    permuted_names = [name for name, is_ordered in is_ordered_by_identifier.items() if not is_ordered]
    return OutputColumns(outputs, source_names, target_copies, unused_names, permuted_names)


def _is_marked_as_output(name: str) -> bool:
    return (
        name.startswith(ANSWER_PREFIX)
        or output_names.has_output_word(name)
        or output_names.is_confidence_name(name)
    )


def _is_identifier_name(name: str) -> bool:
    return is_id_name(name) or output_names.is_row_number_name(name)


def _is_unused_name(name: str, spec: OutputSpec) -> bool:
    return output_names.is_metadata_name(name) and not is_target_name(name, spec)


def _is_fallback_candidate(rows: RawRows, name: str, spec: OutputSpec) -> bool:
    """Return whether a column is named like an extra one, but is a quantity that a model could predict."""
    return (
        output_names.is_quantity_name(name)
        and _is_unused_name(name, spec)
        and _has_output_values(rows, name, spec)
    )


def _is_generic_prefix(prefix: str) -> bool:
    """Return whether the prefix of a set of class columns names no learner."""
    return not prefix or output_names.is_label_name(prefix) or output_names.is_generic_output_name(prefix)


def _has_several_learners(
    names: list[str], class_groups: dict[str, dict[str, str]], spec: OutputSpec
) -> bool:
    if spec.pool is not None:
        return len(spec.pool.names) > 1
    if spec.classes is not None and len(spec.classes) == 2 and _has_numbered_learners(names, class_groups):
        return True
    if any(map(_is_generic_prefix, class_groups)) or any(map(output_names.is_generic_output_name, names)):
        return False
    return sum(not output_names.is_confidence_name(name) for name in names) > 1


def _has_numbered_learners(names: list[str], class_groups: dict[str, dict[str, str]]) -> bool:
    """Return whether `pred_0` and `pred_1` are followed by `pred_2`, so that they are not two classes."""
    return any(f"{prefix}2" in map(normalize_spelling, names) for prefix in class_groups)


def _map_wide_columns(
    rows: RawRows, names: list[str], class_names: set[str], spec: OutputSpec, is_requested: bool
) -> dict[str, str]:
    """Map the pool's column names to those of a file that has columns for several learners."""
    if spec.pool is not None and spec.pool.columns:
        pool_names = [str(name) for name in spec.pool.columns]
        unprefixed_matches = rows.match_columns([name.removeprefix(ANSWER_PREFIX) for name in pool_names])
        matches = rows.match_columns(pool_names)
        source_names = {
            name: matches.get(name) or unprefixed_matches.get(name.removeprefix(ANSWER_PREFIX), "")
            for name in pool_names
        }
        if missing_names := [name for name, source_name in source_names.items() if not source_name]:
            raise ValueError(
                f"{rows.path.name!r} lacks the columns {format_names(missing_names)}. Pass the outputs of "
                f"{format_names(spec.pool.names)} in one file, or a pattern that matches a file for each."
            )
        return source_names

    if not is_requested:
        # If several columns are named as predictions, as `pred_svm` is, the others are extra columns.
        marked_names = [name for name in names if _is_marked_as_output(name) or name in class_names]
        if sum(map(output_names.has_output_word, names)) > 1:
            names = marked_names
    source_names = {}
    for name in names:
        is_label = spec.classes is not None and name not in class_names and _has_labels(rows, name)
        has_prefix = name.startswith(ANSWER_PREFIX) or not is_label
        source_names[name if has_prefix else ANSWER_PREFIX + name] = name
    if not source_names:
        raise _make_ambiguity_error(rows, names)
    return source_names


def _has_labels(rows: RawRows, name: str) -> bool:
    return not output_names.is_confidence_name(name) and has_no_fractions(rows.raw_table[name])


def _has_output_values(rows: RawRows, name: str, spec: OutputSpec) -> bool:
    """Return whether a column could hold predictions, unlike remarks, or counts in classification."""
    if spec.classes is None:
        return any(map(is_numeric, sample_strings(rows.raw_table[name])))
    return not has_no_fractions(rows.raw_table[name]) or has_any_class(rows, name, spec)


def _map_learner_columns(
    file: OutputFile,
    names: list[str],
    class_groups: dict[str, dict[str, str]],
    spec: OutputSpec,
    is_requested: bool,
) -> dict[str, str]:
    """Map the pool's column names to those of a file that has the outputs of one learner."""
    rows = file.rows
    learner_name = file.learner_name
    is_fitted_on_labels = spec.pool is not None and learner_name in spec.pool.default_confidences
    if class_groups and not is_fitted_on_labels:
        prefixes = list(filter(_is_generic_prefix, class_groups)) or list(class_groups)
        prefixes = [prefix for prefix in prefixes if "logit" not in prefix] or prefixes
        if len(prefixes) > 1:
            raise _make_ambiguity_error(rows, names)
        return {f"{learner_name}_{label}": name for label, name in class_groups[prefixes[0]].items()}

    class_names = {name for group in class_groups.values() for name in group.values()}
    names = [name for name in names if name not in class_names]
    confidence_names = list(filter(output_names.is_confidence_name, names))
    if is_requested and spec.classes is not None and len(names) == 2 and _has_labels(rows, names[0]):
        confidence_names = names[1:]
    candidates = [name for name in names if name not in confidence_names]
    if not candidates:
        candidates = confidence_names
        confidence_names = []
    if not is_requested:
        candidates = _select_by_name(rows, candidates, spec, is_fitted_on_labels)
    if len(candidates) != 1 or len(confidence_names) > 1:
        raise _make_ambiguity_error(rows, names)

    (name,) = candidates
    has_labels = is_fitted_on_labels
    if spec.pool is None and spec.classes is not None:
        # The classes themselves may be fractions, such as the grades 1.5 and 2.5.
        has_text_classes = spec.classes.dtype.kind not in "biu"
        has_labels = _has_labels(rows, name) or (
            has_text_classes and bool(confidence_names) and has_any_class(rows, name, spec)
        )
    if not has_labels:
        return {learner_name: name}
    if not confidence_names:
        return {ANSWER_PREFIX + learner_name: name}
    return {ANSWER_PREFIX + learner_name: name, CONFIDENCE_PREFIX + learner_name: confidence_names[0]}


def _select_by_name(
    rows: RawRows, names: list[str], spec: OutputSpec, is_fitted_on_labels: bool
) -> list[str]:
    """Return those of `names` that most clearly denote a prediction."""
    names = [name for name in names if not output_names.is_statistic_name(name)] or names
    output_columns = list(filter(output_names.has_output_word, names))
    score_names = list(filter(output_names.has_score_word, output_columns))
    label_names = [name for name in names if name not in score_names]
    label_names = [name for name in label_names if name in output_columns or output_names.is_label_name(name)]
    if spec.classes is not None and score_names and label_names:
        # The score is either the probability of one class, or the confidence in the predicted label.
        if spec.pool is not None:
            return label_names if is_fitted_on_labels else score_names
        is_pair = len(spec.classes) == 2 and len(score_names) == len(label_names) == 1
        if is_pair and _is_thresholded(rows, label_names[0], score_names[0]):
            return score_names
        return [*label_names, *score_names]
    generic_names = list(filter(output_names.is_generic_output_name, names))
    return generic_names or output_columns or label_names or names


def _is_thresholded(rows: RawRows, label_name: str, score_name: str) -> bool:
    """Return whether a threshold on the scores gives the labels."""
    if not _has_labels(rows, label_name) or has_no_fractions(rows.raw_table[score_name]):
        return False
    scores = parse_numbers(rows, [score_name])[score_name]
    score_ranges = scores.groupby(rows.normalize_cells(label_name)).agg(["min", "max"])
    return len(score_ranges) == 2 and score_ranges["max"].min() <= score_ranges["min"].max()


def _make_ambiguity_error(rows: RawRows, candidates: list[str]) -> ValueError:
    problem = (
        f"any of {format_names(candidates, _MAX_LISTED_COLUMNS)} could be the prediction"
        if candidates
        else f"none of {format_names(rows.names, _MAX_LISTED_COLUMNS)} is recognized as a prediction"
    )
    return ValueError(f"In {rows.path.name!r}, {problem}. Set data.prediction to the name of its column.")
