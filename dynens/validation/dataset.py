"""The arguments of `fit`, validated once and stored in one object."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from dynens.splits import Folds
from dynens.validation.alignment import check_row_order
from dynens.validation.column_types import ColumnTypes, as_array, as_table, infer_column_types, take_rows
from dynens.validation.duplicates import find_duplicate_groups
from dynens.validation.labels import encode_target
from dynens.validation.precomputed import as_outputs


@dataclass
class Dataset:
    """A validated, labeled data set.

    Attributes:
        X: the feature table, not encoded; (n, 0) if the user passed none.
        y: (n,) indices into `classes`, or the float64 target in regression.
        classes: (C,) sorted class labels; None in regression.
        folds: the splitter, which respects groups, time and duplicates.
        column_types: inferred from the full table.
        detect_duplicates: whether to detect duplicate and near-duplicate rows. False if `groups=False`.
        outputs: the user's outputs, if the pool is precomputed.
        learner_names: the names of the learners in `outputs`, if known.
        learner_input: the rows of `X` as the user passed them, for the user's own learners. None: `X`.
        schema: the `dynens.data.schema.Schema` by which `X` was parsed, if it is a dense table.
    """

    X: Any
    y: np.ndarray
    classes: np.ndarray | None
    folds: Folds
    column_types: ColumnTypes
    detect_duplicates: bool
    outputs: Any = None
    sample_weight: np.ndarray | None = None
    learner_names: list[str] | None = None
    learner_input: Any = None
    schema: Any = None

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        task: str,
        outputs: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
        seed: int = 0,
        parsed_table: Any = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """Validate and convert the arguments of `fit`.

        Args:
            parsed_table: `X` after conversion and parsing. None: `X` is only converted.
            column_types: those of that table. None: they are inferred.
        """
        target, classes = encode_target(y, task)
        n_samples = len(target)
        table = as_table(X, n_samples) if parsed_table is None else parsed_table
        outputs = as_outputs(outputs)
        if sample_weight is not None:
            sample_weight = _validate_sample_weight(sample_weight)
        detect_duplicates = groups is not False
        if groups is False:
            groups = None

        check_lengths(
            n_samples, X=table, outputs=outputs, sample_weight=sample_weight, groups=groups, time=time
        )
        check_row_order(outputs, X, y, target, task)

        column_types = column_types or infer_column_types(table)
        duplicate_groups = None
        if detect_duplicates:
            id_columns = [name for name, column_type in column_types.items() if column_type == "id"]
            duplicate_groups = find_duplicate_groups(table, id_columns)
        strata = None if classes is None else target
        folds = Folds(_encode_groups(groups, n_samples), strata, _rank_times(time), seed, duplicate_groups)
        return cls(table, target, classes, folds, column_types, detect_duplicates, outputs, sample_weight)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def n_classes(self) -> int:
        """The number of classes; 0 in regression."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def nonzero_weight_mask(self) -> np.ndarray:
        """(n,) bool. Zero-weight rows are excluded even from steps that do not accept `sample_weight`."""
        return np.full(len(self), True) if self.sample_weight is None else self.sample_weight > 0

    def take_rows(self, indices: np.ndarray) -> Self:
        """Return the subset at `indices`."""
        return replace(
            self,
            X=take_rows(self.X, indices),
            learner_input=take_rows(self.learner_input, indices),
            y=self.y[indices],
            outputs=take_rows(self.outputs, indices),
            sample_weight=take_rows(self.sample_weight, indices),
            folds=self.folds.take(indices),
        )

    def extend_classes(self, extra_classes: list[Any]) -> Self:
        """Return the same data with `extra_classes`, which have no samples, added to `classes`."""
        if not extra_classes or self.classes is None:
            return self
        classes = np.unique(np.concatenate([self.classes, extra_classes]))
        return replace(self, y=np.searchsorted(classes, self.classes)[self.y], classes=classes)


def check_lengths(n_samples: int, **arrays: Any) -> None:
    """Raise unless each of `arrays` is None or has `n_samples` rows."""
    for name, values in arrays.items():
        if values is None:
            continue
        if isinstance(values, str):
            raise ValueError(f"{name} takes a value for each row, not a name. Pass the column itself.")
        shape = np.shape(values)
        length = shape[0] if shape else 1
        if length != n_samples:
            raise ValueError(f"{name} has {length} rows, but y has {n_samples}. Pass one for each row of y.")


def _validate_sample_weight(sample_weight: Any) -> np.ndarray:
    sample_weight = as_array(sample_weight).astype(float)
    if sample_weight.ndim != 1 or not np.isfinite(sample_weight).all() or (sample_weight < 0).any():
        raise ValueError("sample_weight must be one finite, non-negative number for each row.")
    if not sample_weight.any():
        raise ValueError("Every sample_weight is zero. At least one weight must be non-zero.")
    return sample_weight


def _encode_groups(groups: Any, n_samples: int) -> np.ndarray:
    """Return (n,) integer codes for one or more group columns. A row without a group gets a unique code."""
    if groups is None:
        return np.arange(n_samples)
    frame = pd.DataFrame(as_array(groups))
    codes = frame.groupby(list(frame), sort=False).ngroup().fillna(-1).to_numpy(dtype=int)
    return np.where(codes < 0, n_samples + np.arange(n_samples), codes)


def _rank_times(time: Any) -> np.ndarray | None:
    """Return the (n,) dense integer ranks of `time`, or None if it is None."""
    if time is None:
        return None
    values = pd.Series(time if hasattr(time, "iloc") else as_array(time))
    if isinstance(values.dtype, pd.CategoricalDtype) and not values.cat.ordered:
        values = pd.Series(values.to_numpy())
    if pd.api.types.infer_dtype(values) == "string":
        strings = values.dropna()
        # Fixed-width strings that start with the year, such as 2024-01-31 or 2024Q1, sort chronologically.
        is_sortable = strings.str.match(r"\d{4}").all() and strings.str.len().nunique() == 1
        if not is_sortable:
            raise ValueError(
                f"time has strings such as {strings.iloc[0]!r}, which do not sort chronologically. "
                "Convert it to dates."
            )
    ranks, _ = pd.factorize(values, sort=True)
    n_missing = (ranks < 0).sum()
    if n_missing:
        raise ValueError(f"time is missing on {n_missing} rows. Fill it in, or drop those rows.")
    return ranks
