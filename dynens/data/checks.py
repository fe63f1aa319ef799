"""Data quality checks: errors for a totals row, and notes on target leakage and suspicious labels."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dynens.data.column_parser import ColumnParser
from dynens.data.parsing import MISSING_MARKERS, SERIAL_DATE_UNIT, to_trimmed_strings
from dynens.data.schema import MAX_KNOWN_VALUES, Layout
from dynens.splits import draw_random_indices
from dynens.utils.text import format_names, normalize_spelling
from dynens.validation.column_types import factorize_as_strings

_TOTALS_LABEL_PATTERN = re.compile(r"(?i)(grand )?totals?:?|sum")
_N_TOTALS_LABEL_COLUMNS = 2
# Fewer values than this can sum to the last value by chance.
_MIN_SUMMANDS = 20
_SUM_RTOL = 1e-4

_MIN_LEAKAGE_SAMPLES = 30
_MAX_LEAKAGE_SAMPLES = 5000
_MIN_LABEL_CHANGES = 10
# A column leaks if sorting by it reduces the target's variation to this fraction of that in random order.
_CLASSIFICATION_LEAKAGE_RATIO = 0.05
_REGRESSION_LEAKAGE_RATIO = 0.02


def check_totals_label(layout: Layout, raw_table: pa.Table, categories: Container[str] = ()) -> None:
    """Raise if the last row has a label such as "Total" that is not in `categories` or in an earlier row."""
    if not layout.is_csv_or_excel:
        return
    for raw_column in raw_table.columns[:_N_TOTALS_LABEL_COLUMNS]:
        label = to_trimmed_strings(raw_column[-1:])[0].as_py() or ""
        if (
            _TOTALS_LABEL_PATTERN.fullmatch(label)
            and label not in categories
            and label not in raw_column[:-1].to_pylist()
        ):
            raise ValueError(f"The last row is labeled {label!r}, so it is a totals row. Delete that row.")


def check_totals_values(X: pd.DataFrame, y: pd.Series) -> None:
    """Raise if a column's last value is the sum of the others: a totals row without an English label."""
    for name, column in chain([(y.name, y)], X.items()):
        if column.dtype.kind not in "if":
            continue
        last_value = column.iloc[-1]
        other_values = column.iloc[:-1]
        if (
            last_value > 2 * other_values.max()
            and (other_values > 0).sum() >= _MIN_SUMMANDS
            and np.isclose(last_value, other_values.sum(), rtol=_SUM_RTOL, atol=0)
        ):
            raise ValueError(f"The last row of {name!r} is the sum of the other rows. Delete that row.")


def iter_leakage_notes(
    X: pd.DataFrame, y: pd.Series, task: str, remedy: str = "add it to data.drop"
) -> Iterator[str]:
    """Yield a note on columns that leak the target: sorted by such a column, adjacent targets agree."""
    indices = draw_random_indices(len(y), _MAX_LEAKAGE_SAMPLES)
    is_classification = task == "classification"
    target = pd.factorize(y.iloc[indices])[0] if is_classification else y.iloc[indices].rank().to_numpy()

    def compute_variation(ordered_target: np.ndarray) -> float:
        """Count the label changes beyond the minimum possible, or sum the squared rank differences."""
        differences = np.diff(ordered_target)
        if is_classification:
            return np.count_nonzero(differences) - target.max()
        return float(differences @ differences)

    random_order_variation = compute_variation(target)
    min_variation = _MIN_LABEL_CHANGES if is_classification else 0
    if len(indices) < _MIN_LEAKAGE_SAMPLES or random_order_variation <= min_variation:
        return
    ratio = _CLASSIFICATION_LEAKAGE_RATIO if is_classification else _REGRESSION_LEAKAGE_RATIO
    leaking_names = [
        name
        for name, column in X.iloc[indices].items()
        if compute_variation(target[_compute_sort_order(column)]) <= random_order_variation * ratio
    ]
    if leaking_names:
        quantifier = "each of " if len(leaking_names) > 1 else ""
        yield (
            f"The target is predicted almost perfectly by {quantifier}{format_names(leaking_names)} alone. "
            f"If a column is not available at prediction time, {remedy}."
        )


def _compute_sort_order(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "fiumM":
        return column.array.argsort(kind="stable")
    return np.argsort(factorize_as_strings(column)[0], kind="stable")


def iter_task_notes(y: pd.Series, inferred_task: str) -> Iterator[str]:
    """Yield a note if an integer target was inferred to be class labels, since it may be a small count."""
    if inferred_task == "classification" and y.dtype.kind == "i" and y.nunique() > 2:
        yield (
            f"The integers {y.min()} to {y.max()} in {y.name!r} are treated as class labels. "
            "If they are counts or measurements, set data.task=regression."
        )


def iter_parsing_notes(parser: ColumnParser, used_names: list[str]) -> Iterator[str]:
    """Yield notes on the columns of a file whose type or labels may not be what the user expects."""
    used_columns = {name: parser.columns[name] for name in used_names}
    serial_names = [name for name, column in used_columns.items() if column.unit == SERIAL_DATE_UNIT]
    if serial_names:
        yield f"Read as dates, because the values are Excel serial numbers: {format_names(serial_names)}."
    mostly_numeric_names = [name for name in parser.mostly_numeric_names if name in used_columns]
    yield from iter_text_notes(
        mostly_numeric_names, parser.merged_labels, "add the column to data.categorical"
    )


def iter_text_notes(
    mostly_numeric_names: list[Any], merged_labels: dict[Any, dict[str, str]], remedy: str
) -> Iterator[str]:
    """Yield notes on mostly numeric columns that were read as categorical, and on merged label variants."""
    if mostly_numeric_names:
        yield f"Read as categorical, although most values are numeric: {format_names(mostly_numeric_names)}."
    for name, canonical_labels in merged_labels.items():
        variant, canonical_label = next(iter(canonical_labels.items()))
        yield (
            f"In {name!r}, {variant!r} and {canonical_label!r} are merged, as are all labels that differ "
            f"only in case or whitespace. To keep them distinct, {remedy}."
        )


def iter_label_variant_notes(columns: Iterable[tuple[Any, pd.Series]]) -> Iterator[str]:
    """Yield a note on each of the named `columns` with distinct labels that may be variants of one label."""
    for name, column in columns:
        labels = pd.Series(column.unique()).dropna()
        if len(labels) > MAX_KNOWN_VALUES:
            continue
        normalized_labels = labels.map(normalize_spelling).astype(str)
        is_variant = normalized_labels.duplicated(keep=False) & (normalized_labels.str.len() > 1)
        variants = labels[is_variant].tolist()
        if variants:
            yield f"In {name!r}, {format_names(variants)} may be variants of one label, but are not merged."


def iter_label_notes(X: pd.DataFrame, y: pd.Series) -> Iterator[str]:
    """Yield notes on labels that may be variants of one label, and on classes that may mean "missing"."""
    columns = chain([(y.name, y)], X.items())
    yield from iter_label_variant_notes(
        (name, column) for name, column in columns if column.dtype in ("str", "category")
    )
    if y.dtype == "str":
        # "-" is a common name for the negative class.
        markers = [label for label in y.unique() if label.lower() in MISSING_MARKERS - {"-"}]
        if markers:
            yield (
                f"The target's classes include {format_names(markers)}. List missing labels in data.missing."
            )
