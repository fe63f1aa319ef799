"""The result of reading a dataset: features, target and metadata."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dynens.data.schema import Schema
from dynens.validation.column_types import (
    ColumnTypes,
    find_unused_columns,
    format_unused_columns,
    infer_column_types,
)
from dynens.validation.duplicates import count_duplicates

_SUMMARY_KEYS_BY_COLUMN_TYPE = {
    "number": "numeric",
    "duration": "numeric",
    "date": "dates",
    "category": "categorical",
    "phrases": "text",
    "text": "text",
}
_LABELS_BY_SUMMARY_KEY = {"numeric": "numeric", "categorical": "categorical", "dates": "date", "text": "text"}


@dataclass
class Table:
    """Features, a target, and metadata collected while reading them.

    Attributes:
        X: (n, d) features. The index is each row's 0-based position among the file's data rows.
        task: "classification" or "regression".
        groups: (n,) group labels. Rows of one group stay on the same side of every split.
        time: (n,) timestamps, or other values that order the rows.
        outputs: precomputed outputs, as a DataFrame or an (n, M, C) or (n, M) array.
        learner_names: the learner names stored with the outputs.
        dropped: the reason for each column that is not a feature.
        n_unlabeled: the number of rows dropped because their target is missing.
        notes: warnings to show to the user.
        detect_duplicates: False if the user declared all rows independent.
    """

    X: pd.DataFrame
    y: pd.Series
    task: str
    name: str
    groups: np.ndarray | None = None
    time: np.ndarray | None = None
    outputs: pd.DataFrame | np.ndarray | None = None
    learner_names: list[str] | None = None
    dropped: dict[str, str] = field(default_factory=dict)
    n_unlabeled: int = 0
    notes: list[str] = field(default_factory=list)
    schema: Schema | None = None
    detect_duplicates: bool = True

    @cached_property
    def n_duplicates(self) -> int:
        """The number of rows that equal an earlier row, including the target."""
        return 0 if self.X.columns.empty else count_duplicates(pd.concat([self.X, self.y], axis=1))

    @cached_property
    def column_types(self) -> ColumnTypes:
        return infer_column_types(self.X)

    @cached_property
    def ignored_columns(self) -> dict[Any, str]:
        """The reason for each column of `X` that the method and the built-in learners ignore."""
        return find_unused_columns(self.X, self.column_types)

    def get_summary(self) -> dict[str, Any]:
        """Return the "data" object of metrics.json."""
        names_by_key: dict[str, list[str]] = {key: [] for key in _LABELS_BY_SUMMARY_KEY}
        for name, column_type in self.column_types.items():
            if name not in self.ignored_columns:
                names_by_key[_SUMMARY_KEYS_BY_COLUMN_TYPE[column_type]].append(str(name))
        return {
            "name": self.name,
            "rows": len(self.y) + self.n_unlabeled,
            "target": "target" if self.y.name is None else str(self.y.name),
            "task": self.task,
            **names_by_key,
            "dropped": [str(name) for name in self.dropped | self.ignored_columns],
            "unlabeled": self.n_unlabeled,
            "duplicates": self.n_duplicates,
        }

    def describe(self) -> str:
        """Return a one-line summary of the rows, the features, the target and what was dropped."""
        summary = self.get_summary()
        size = _format_row_count(summary["rows"])
        if self.n_duplicates:
            size += f" ({self.n_duplicates:,} duplicate)"
        feature_counts = [
            f"{len(summary[key]):,} {label}" for key, label in _LABELS_BY_SUMMARY_KEY.items() if summary[key]
        ]
        task = self.task
        if self.task == "classification":
            task += f", {self.y.nunique():,} classes"
        sections = [
            f"{self.name}: {size}",
            f"features: {', '.join(feature_counts) or 'none'}",
            f"target {summary['target']!r} ({task})",
        ]

        dropped_items = []
        if summary["dropped"]:
            dropped_items.append(format_unused_columns(self.dropped | self.ignored_columns))
        if self.n_unlabeled:
            dropped_items.append(f"{_format_row_count(self.n_unlabeled)} without a target")
        if dropped_items:
            sections.append(f"dropped: {', '.join(dropped_items)}")
        return "; ".join(sections)


def _format_row_count(n_rows: int) -> str:
    return "1 row" if n_rows == 1 else f"{n_rows:,} rows"
