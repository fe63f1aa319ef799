"""A cache of columns as arrays. Conversion takes longer than encoding, so the encoders of a pool share it."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dynens.validation.column_types import (
    as_frame,
    factorize_as_strings,
    format_category,
    infer_value_type,
    take_rows,
)
from dynens.validation.dataset import Dataset

# Days since 1970, month, weekday and hour.
N_DATE_FEATURES = 4
# An encoder looks up every category of a batch, so with more of them, factorizing the batch again is faster.
MAX_SHARED_CATEGORIES = 256

_TIME_WITH_UTC_OFFSET_PATTERN = r"(:\d\d(?:\.\d+)?)[+-]\d\d:\d\d$"
# A clock time, an ISO 8601 duration, or a number with a unit.
_DURATION_PATTERN = r":\d\d|^P|\d ?[a-z]"


class ColumnCache:
    """A table whose columns are converted to NumPy arrays on first access, and then cached.

    Args:
        X: the table that the encoders read.
        learner_input: the same rows in the form that the user's own learners were trained on. None: `X`.
    """

    def __init__(self, X: Any, learner_input: Any = None) -> None:
        self.X = X
        self.learner_input = learner_input
        self.shape = X.shape
        self._cache: dict[Hashable, Any] = {}
        self._factorized_columns: dict[Any, tuple[np.ndarray, list[str]]] = {}

    @classmethod
    def from_table(cls, X: Any) -> ColumnCache:
        """Wrap `X`, unless it is already a `ColumnCache`."""
        return X if isinstance(X, cls) else cls(X)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> ColumnCache:
        return cls(dataset.X, dataset.learner_input)

    def __getitem__(self, indices: np.ndarray | slice) -> ColumnCache:
        """Return the rows at the positional `indices`, with the codes of low-cardinality columns."""
        subset = ColumnCache(take_rows(self.X, indices), take_rows(self.learner_input, indices))
        subset._factorized_columns = {
            name: (codes[indices], categories)
            for name, (codes, categories) in self._factorized_columns.items()
            if len(categories) <= MAX_SHARED_CATEGORIES
        }
        return subset

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cache, so that a fingerprint does not depend on which columns were read."""
        return ColumnCache, (self.X, self.learner_input)

    def get_learner_input(self) -> Any:
        """Return the table for a learner that does not use dynens' encoders."""
        return self.X if self.learner_input is None else self.learner_input

    @cached_property
    def frame(self) -> pd.DataFrame:
        return as_frame(self.X)

    def split_into_chunks(self, chunk_size: int) -> list[ColumnCache]:
        """Split the table into chunks of at most `chunk_size` rows, each with its own cache."""
        n_samples = self.shape[0]
        if n_samples <= chunk_size:
            return [self]
        slices = [slice(start, start + chunk_size) for start in range(0, n_samples, chunk_size)]
        return self._get_or_compute(
            ("chunks", chunk_size),
            lambda: [self[row_slice] for row_slice in slices],
        )

    def get_numeric_values(self, names: list[Any]) -> np.ndarray:
        """Return the columns `names` as (n, len(names)) float64. The caller must not modify the result."""
        if isinstance(self.X, np.ndarray) and self.X.dtype.kind in "fiub":
            return self.X.reshape(len(self.X), -1)[:, names].astype(float, copy=False)
        return self._get_or_compute(("numeric", *names), lambda: self._parse_numeric_columns(names))

    def get_date_features(self, name: Any) -> np.ndarray:
        """Return (n, 4) days since 1970, month, weekday and hour of the date column `name`."""
        return self._get_or_compute(("date", name), lambda: _extract_date_features(self.frame[name]))

    def get_duration_seconds(self, name: Any) -> np.ndarray:
        """Return the duration column `name` as (n,) seconds."""
        return self._get_or_compute(("duration", name), lambda: _parse_duration_column(self.frame[name]))

    def factorize_column(self, name: Any) -> tuple[np.ndarray, list[str]]:
        """Return the (n,) integer codes of the column `name`, and their categories as strings."""
        if self._single_record:
            value = self._single_record[name]
            return np.zeros(1, dtype=int), ["" if value is None else format_category(value)]
        if name not in self._factorized_columns:
            self._factorized_columns[name] = factorize_as_strings(self.frame[name])
        return self._factorized_columns[name]

    def factorize_columns(self, names: list[Any]) -> tuple[np.ndarray, list[list[str]]]:
        """Return (len(names), n) indices into the concatenated categories, and each column's categories."""
        return self._get_or_compute(("categories", *names), lambda: self._stack_codes(names))

    @cached_property
    def _single_record(self) -> dict[Any, Any]:
        """The values by column name if the table has one row, with None for missing ones; else empty.

        This fast path avoids the overhead of pandas' column access.
        """
        if self.shape[0] != 1:
            return {}
        values = self.frame.to_numpy(dtype=object)[0]
        return {
            name: None if is_missing else value
            for name, value, is_missing in zip(self.frame.columns.tolist(), values, pd.isna(values))
        }

    def _parse_numeric_columns(self, names: list[Any]) -> np.ndarray:
        # Converting all columns at once fails for non-numeric strings and for missing values other than NaN.
        with suppress(TypeError, ValueError):
            if self._single_record:
                return np.array([[self._single_record[name] for name in names]], dtype=float)
            frame = self.frame if self.frame.columns.tolist() == names else self.frame[names]
            return frame.to_numpy(float)
        return np.column_stack([_parse_numeric_column(self.frame[name]) for name in names])

    def _stack_codes(self, names: list[Any]) -> tuple[np.ndarray, list[list[str]]]:
        codes, categories_by_column = zip(*map(self.factorize_column, names))
        cardinalities = np.array([len(categories) for categories in categories_by_column])
        offsets = cardinalities.cumsum() - cardinalities
        return np.array(codes) + offsets[:, None], list(categories_by_column)

    def _get_or_compute(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]


def _parse_numeric_column(column: pd.Series) -> np.ndarray:
    try:
        return pd.to_numeric(column).to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {column.name!r} was numeric in training, but not now: {error}.") from None


def _extract_date_features(column: pd.Series) -> np.ndarray:
    if infer_value_type(column) == "period":
        column = column.astype(object).infer_objects().dt.to_timestamp()
    dates = pd.to_datetime(column, utc=True, format="ISO8601")
    days = (dates - pd.Timestamp("1970", tz="UTC")) / pd.Timedelta(days=1)
    hours = dates.dt.hour + dates.dt.minute / 60
    features = [days, dates.dt.month, dates.dt.day_of_week, hours]
    return np.column_stack([feature.to_numpy(dtype=float, na_value=np.nan) for feature in features])


def _parse_duration_column(column: pd.Series) -> np.ndarray:
    """Convert durations to seconds, and times of day to seconds since midnight. Reject unitless numbers."""
    if column.dtype.kind != "m":
        strings = column.astype(object).astype("str")
        # Keep the local time, and discard its UTC offset.
        strings = strings.str.replace(_TIME_WITH_UTC_OFFSET_PATTERN, r"\1", regex=True)
        invalid_values = strings[~strings.str.contains(_DURATION_PATTERN) & strings.notna()]
        if len(invalid_values):
            raise ValueError(
                f"Column {column.name!r} had durations in training, but now has {invalid_values.iloc[0]!r}. "
                "Convert it with pandas.to_timedelta."
            )
        column = pd.to_timedelta(strings)
    return column.dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
