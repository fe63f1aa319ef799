"""Detection of the true target among the columns of a file of predictions."""

import numpy as np
import pandas as pd

from dynens.data import output_names
from dynens.data.copied_columns import is_numeric_copy
from dynens.data.join_table import JoinTable
from dynens.data.names import match_names, normalize_name
from dynens.data.output_parsing import OutputSpec, has_any_class, parse_numbers
from dynens.data.raw_rows import RawRows, find_differences
from dynens.data.roles import has_no_fractions
from dynens.utils.text import normalize_spelling

# With fewer distinct values, coarse predictions may equal the rounded target by chance.
_MIN_ROUNDED_VALUE_COUNT = 5


def is_target_name(name: str, spec: OutputSpec) -> bool:
    return normalize_name(name) in (normalize_name(spec.target_name), "target")


def find_target_copies(
    rows: RawRows, names: list[str], spec: OutputSpec, table: JoinTable, has_outputs: bool
) -> list[str]:
    """Return those of `names` that hold the true target, judging by their names and their values.

    A column named like the target is the prediction if the file has no other, as in a Kaggle submission.

    Args:
        has_outputs: whether the file has predictions besides `names`.
    """
    target_names = [name for name in names if is_target_name(name, spec)]
    known_copies = match_names(spec.target_copies, names).values()
    copies = [
        name
        for name in names
        if name not in target_names and (output_names.is_truth_name(name) or name in known_copies)
    ]
    candidates = [
        name
        for name in names
        if name not in (*copies, *target_names) and not output_names.is_confidence_name(name)
    ]
    if spec.pool is None and (has_outputs or len(candidates) > 1):
        copies += _find_permuted_targets(rows, candidates, spec, table)
    if spec.classes is not None and spec.classes.dtype.kind in "biu":
        # Fractions are probabilities, whatever the column's name.
        target_names = [name for name in target_names if has_no_fractions(rows.raw_table[name])]
    if has_outputs or set(candidates) - set(copies):
        copies += target_names
    return copies


def _find_permuted_targets(rows: RawRows, names: list[str], spec: OutputSpec, table: JoinTable) -> list[str]:
    """Return the columns that have the target's values in any order, even if rounded or recoded."""
    names = [name for name in names if not output_names.has_prediction_word(name)]
    if spec.classes is None:
        target = np.sort(table.rows.get_values(spec.target_name).dropna())
        columns = {name: rows.get_values(name).dropna() for name in names}
        return [
            name
            for name, values in columns.items()
            if values.dtype.kind == "f"
            and len(values) == len(target)
            and _is_rounded_copy(target, np.sort(values))
        ]

    names = [name for name in names if has_no_fractions(rows.raw_table[name])]
    label_names = [name for name in names if has_any_class(rows, name, spec)]
    # Among the labels of several learners, one may have the target's class counts by chance.
    if len(label_names) > 1:
        names = [name for name in names if name not in label_names or output_names.is_label_name(name)]
    names = [
        name for name in names if name in label_names or rows.get_strings(name).nunique() == len(spec.classes)
    ]
    if not names:
        return []
    class_counts = table.rows.normalize_cells(spec.target_name).iloc[table.required_indices].value_counts()
    return [name for name in names if _has_class_counts(rows.normalize_cells(name), class_counts)]


def _has_class_counts(labels: pd.Series, class_counts: pd.Series) -> bool:
    """Return whether `labels` have the sorted `class_counts`, under the class names or under other ones."""
    counts = labels.value_counts()
    if set(counts.index) == set(class_counts.index):
        return counts.to_dict() == class_counts.to_dict()
    return counts.tolist() == class_counts.tolist()


def _is_rounded_copy(target: np.ndarray, values: np.ndarray) -> bool:
    if is_numeric_copy(target, values):
        return True
    has_spread = len(np.unique(values)) >= _MIN_ROUNDED_VALUE_COUNT
    return has_spread and not find_differences(pd.Series(target), pd.Series(values)).any()


def is_most_probable_class(rows: RawRows, name: str, names_by_class: dict[str, str]) -> bool:
    """Return whether the column `name` has the predicted labels, although it is named like the target."""
    if output_names.is_truth_name(name):
        return False
    scores = parse_numbers(rows, list(names_by_class.values())).fillna(0).to_numpy()
    index_by_label = {normalize_spelling(label): index for index, label in enumerate(names_by_class)}
    strings = rows.get_strings(name)
    indices = strings.map({text: index_by_label.get(normalize_spelling(text)) for text in strings.unique()})
    if indices.hasnans:
        return False
    return bool((scores[np.arange(len(scores)), indices.astype(int)] == scores.max(axis=1)).all())
