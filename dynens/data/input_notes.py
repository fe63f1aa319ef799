"""Notes on the rows to predict, which the command line prints and Python raises as warnings."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dynens.data.schema import Schema
from dynens.preprocessing.column_cache import ColumnCache
from dynens.utils.text import format_names
from dynens.validation.column_types import is_id_name

MAX_LISTED_COLUMNS = 20
MAX_LISTED_LABELS = 5
# Most columns have a value in these first rows, so that the others need not be read.
_PREVIEW_ROW_COUNT = 100


class InputSummary:
    """The empty columns and the unseen categories of one or more batches of parsed rows."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.is_empty: np.ndarray | None = None
        self.unseen_labels: dict[str, dict[str, None]] = defaultdict(dict)

    def find_empty_columns(self, table: ColumnCache) -> None:
        """Record which columns have had no value in this batch or in an earlier one."""
        frame = table.frame
        is_empty = frame.iloc[:_PREVIEW_ROW_COUNT].isna().to_numpy(bool).all(axis=0)
        if is_empty.any():
            is_empty[is_empty] = frame.loc[:, is_empty].isna().to_numpy(bool).all(axis=0)
        self.is_empty = is_empty if self.is_empty is None else self.is_empty & is_empty

    def find_unseen_labels(self, table: ColumnCache) -> None:
        """Record labels that are not training categories, in the columns that store all of those."""
        for name, (key, column) in zip(table.frame.columns.tolist(), self.schema.features.items()):
            if not column.has_all_values:
                continue
            for label in table.factorize_column(name)[1]:
                if label and label not in column.categories_by_label:
                    self.unseen_labels[key][label] = None

    def iter_notes(self) -> Iterator[str]:
        """Yield sentences that start in lowercase, as they follow a prefix such as "note:"."""
        if self.is_empty is not None:
            names = [
                name
                for (name, column), is_empty in zip(self.schema.features.items(), self.is_empty)
                if is_empty and not (column.is_empty or is_id_name(name))
            ]
            if names:
                listed_names = format_names(names, MAX_LISTED_COLUMNS)
                yield f"all values of {listed_names} are missing, so the predictions do not use them."
        for name, labels in self.unseen_labels.items():
            listed_labels = format_names(list(labels), MAX_LISTED_LABELS)
            yield f"column {name!r} has categories that did not occur in training: {listed_labels}."
