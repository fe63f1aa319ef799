"""Validation of the feature table, and inference of each column's type before the table is split."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dynens.splits import draw_random_indices
from dynens.utils.text import format_names
from dynens.validation.frames import collect_frame, to_pandas

# Fewer groups cannot fill a test set and five folds.
MIN_GROUPS = 10

# A column is nearly unique if more than this fraction of its values occur only once.
MAX_SINGLETON_FRACTION = 0.9
# High cardinality is more than n_samples / MIN_SAMPLES_PER_CATEGORY values, clipped to the range.
MIN_SAMPLES_PER_CATEGORY = 20
MAX_CARDINALITY_RANGE = (33, 1000)
# The number of leading rows that a quick test reads.
N_PREVIEW_SAMPLES = 100

MAX_TEXT_SAMPLES = 200
MAX_TEXT_LENGTH = 200
MIN_WORDS_PER_TEXT = 2

MIN_CODE_SAMPLES = 20
MAX_CODE_SAMPLES = 200

_ENTITY_NAMES = (
    "account|case|client|customer|device|employee|invoice|item|member|order|patient|person|product"
    "|record|row|sample|serial|session|store|subject|transaction|user"
)
_ID_NAME_PATTERN = re.compile(
    rf"(.* )?(id|uid|udi|uuid|guid|identifier)|({_ENTITY_NAMES}) ?(id|key|no|nr|number)"
)
_INDEX_NAME_PATTERN = re.compile(r"index|idx|row|row ?names?|no|unnamed \d+|id [a-z]+")
_ALPHANUMERIC_CODE_PATTERN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]+")
_DATE_OR_QUANTITY_PATTERN = re.compile(r"\d{4}-\d\d-\d\d.*|\d+-[A-Za-z]+-\d+|-?\d+([A-Za-z]+|[eE]-?\d+)")

# Character ranges of scripts without word separators: Thai, Lao, Japanese and Chinese.
UNSEGMENTED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD_START_PATTERN = re.compile(rf"[{UNSEGMENTED_SCRIPTS}]{{2}}|(?:^|[\s,;|])[^\w\s,;|]{{0,3}}[^\W\d_]")

# From the result of `pandas.api.types.infer_dtype` to the column type.
_COLUMN_TYPE_BY_VALUE_TYPE = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta", "time"), "duration"),
}

# From column name to one of:
#   "number", "date"
#   "duration": a timedelta or a time of day
#   "category": values that repeat
#   "text": free text that is nearly unique
#   "phrases": high-cardinality free text that repeats, encoded as both a category and a text
#   "id": an identifier; not used as a feature
#   "unique": any other nearly unique values; not used as a feature
ColumnTypes = dict[Any, str]
TEXT_TYPES = ("text", "phrases")
UNUSED_COLUMN_TYPES = ("id", "unique")


def as_table(X: Any, n_samples: int = 0) -> Any:
    """Validate `X`, and return it as a DataFrame, a non-numeric Series, an array or a CSR matrix.

    If `X` is None, return an (n_samples, 0) array.
    """
    if X is None:
        return np.empty((n_samples, 0))
    if sparse.issparse(X):
        return X.tocsr()
    X = to_pandas(collect_frame(X))
    if isinstance(X, pd.DataFrame):
        return _validate_frame(X)
    if isinstance(X, pd.Series) and not pd.api.types.is_numeric_dtype(X):
        return X
    if isinstance(X, list | tuple):
        # Without dtype=object, NumPy converts the numbers to strings if any value is a string.
        X = np.array(X, dtype=object)
        if not any(isinstance(value, str) for value in X.flat):
            X = np.array(X.tolist())
    X = as_array(X)
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported. Split X into its real and imaginary parts.")
    if X.ndim == 0 or (X.ndim == 1 and X.dtype.kind in "fiub"):
        raise ValueError(
            f"X must be a table, but its shape is {X.shape}. Reshape your data: X.reshape(-1, 1) "
            "for one column, or X.reshape(1, -1) for one row."
        )
    if X.ndim == 2 and X.shape[1] == 0:
        raise ValueError(f"X has 0 feature(s) (shape={X.shape}) while a minimum of 1 is required.")
    return X


def _validate_frame(X: pd.DataFrame) -> pd.DataFrame:
    """Reject duplicate column names, and convert unsupported Arrow columns to objects."""
    if not X.columns.is_unique:
        duplicate_name = X.columns[X.columns.duplicated()][0]
        raise ValueError(f"X has more than one column {duplicate_name!r}. Rename them.")
    unsupported_columns = [name for name, dtype in X.dtypes.items() if _is_unsupported_arrow_dtype(dtype)]
    if unsupported_columns:
        X = X.copy(deep=False)
    for name in unsupported_columns:
        X[name] = pd.Series(X[name].array.__arrow_array__().to_pylist(), X.index, dtype=object)
    return X


def _is_unsupported_arrow_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is an Arrow type for which pandas implements almost no operations."""
    return isinstance(dtype, pd.ArrowDtype) and bool(re.search("_view|_interval|run_end", dtype.name))


def as_array(values: Any) -> np.ndarray:
    """Convert an array-like or a torch tensor to a NumPy array."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    tensor = values.detach().cpu()
    # NumPy has no bfloat16.
    if "bfloat16" in str(tensor.dtype):
        tensor = tensor.float()
    return tensor.numpy()


def as_frame(X: Any) -> pd.DataFrame:
    """Convert dense `X` to a DataFrame, flattening all axes after the first."""
    return X if isinstance(X, pd.DataFrame) else pd.DataFrame(np.asarray(X).reshape(len(X), -1))


def as_frame_or_empty(X: Any) -> pd.DataFrame:
    """Return `X` as a DataFrame, or an empty one if `X` is None, sparse, or has more than two axes."""
    if X is None or sparse.issparse(X) or X.ndim > 2:
        return pd.DataFrame()
    return pd.DataFrame(as_frame(X) if X.ndim == 1 else X, copy=False).infer_objects()


def take_rows(X: Any, indices: np.ndarray | slice) -> Any:
    """Return the rows of `X` at the positional `indices`, or None if `X` is None."""
    if X is None:
        return None
    if isinstance(X, pa.Table) and not isinstance(indices, slice):
        return X.take(indices)
    return X.iloc[indices] if hasattr(X, "iloc") else X[indices]


def infer_column_types(X: Any) -> ColumnTypes:
    """Infer the type of each column. Pass the full table: in a subset, an ID may not be detected.

    A column of floats or of pandas categories is never inferred to be an ID.

    >>> X = pd.DataFrame({"id": [7, 8, 9], "age": [30, 40, 40], "town": ["Ayr", "Ayr", "Wick"]})
    >>> infer_column_types(X)
    {'id': 'id', 'age': 'number', 'town': 'category'}
    """
    if sparse.issparse(X):
        return {}
    if isinstance(X, np.ndarray) and X.dtype.kind in "fiub":
        n_features = int(np.prod(X.shape[1:]))
        return dict.fromkeys(range(n_features), "number")
    return {
        name: "id" if _can_be_id(column) and is_id_column(column) else infer_feature_type(column)
        for name, column in as_frame(X).items()
    }


def _can_be_id(column: pd.Series) -> bool:
    has_feature_dtype = pd.api.types.infer_dtype(column) in ("floating", "categorical")
    return not has_feature_dtype and isinstance(column.name, str)


def infer_feature_type(column: pd.Series) -> str:
    """Infer the column type from the values alone. The result is never "id".

    >>> infer_feature_type(pd.Series(["late again", "a fine day"]))
    'text'
    >>> infer_feature_type(pd.Series(["a@b.org", "c@d.org"]))
    'unique'
    """
    value_type = infer_value_type(column)
    if value_type in _COLUMN_TYPE_BY_VALUE_TYPE:
        return _COLUMN_TYPE_BY_VALUE_TYPE[value_type]
    counts = _count_values(column)
    n_non_missing = len(column) - counts[""]
    max_cardinality = np.clip(n_non_missing / MIN_SAMPLES_PER_CATEGORY, *MAX_CARDINALITY_RANGE)
    has_high_cardinality = has_nearly_unique_values(counts, n_non_missing) or len(counts) > max_cardinality
    is_text = has_high_cardinality and _is_mostly_strings(column) and _is_free_text(counts.index.drop(""))
    if has_nearly_unique_values(counts, len(column)):
        return "text" if is_text else "unique"
    return "phrases" if is_text else "category"


def infer_value_type(column: pd.Series) -> str:
    """Return the result of pandas' `infer_dtype`, also for extension arrays that it does not recognize."""
    value_type = pd.api.types.infer_dtype(column)
    if value_type == "unknown-array":
        return pd.api.types.infer_dtype(column.dropna().astype(object))
    return value_type


def has_nearly_unique_values(value_counts: pd.Series, n_samples: int) -> bool:
    n_singletons = (value_counts == 1).sum()
    return bool(n_samples > 0 and n_singletons > MAX_SINGLETON_FRACTION * n_samples)


def _is_mostly_strings(column: pd.Series) -> bool:
    values = column.dropna().iloc[:N_PREVIEW_SAMPLES]
    return sum(isinstance(value, str) for value in values) > len(values) / 2


def _is_free_text(values: pd.Index) -> bool:
    """Return whether a sample of `values` averages at least `MIN_WORDS_PER_TEXT` words."""
    texts = values[draw_random_indices(len(values), MAX_TEXT_SAMPLES)]
    n_words = sum(len(_WORD_START_PATTERN.findall(text[:MAX_TEXT_LENGTH])) for text in texts)
    return n_words >= MIN_WORDS_PER_TEXT * len(texts)


def find_unused_columns(X: pd.DataFrame, column_types: ColumnTypes) -> dict[Any, str]:
    """Return the columns whose values the method and the built-in learners do not use, with the reasons."""
    reasons = {name: _get_unused_reason(column, column_types[name]) for name, column in X.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def _get_unused_reason(column: pd.Series, column_type: str) -> str | None:
    if column_type == "id":
        return "ID"
    if column_type == "unique":
        return "nearly unique values"
    if column_type != "category":
        # Fast path: a column that varies in its first rows is not constant.
        codes, _ = factorize_as_strings(_mask_infinities(column.iloc[:N_PREVIEW_SAMPLES]))
        if len(np.unique(codes)) > 1:
            return None
    counts = _count_values(_mask_infinities(column))
    n_missing = counts[""]
    if (counts > 0).sum() == 1:
        return "empty" if n_missing else "constant"
    if column_type == "category" and has_nearly_unique_values(counts, len(column) - n_missing):
        return "nearly unique values; only missingness is used"
    return None


def _mask_infinities(column: pd.Series) -> pd.Series:
    return column.mask(np.isinf(column)) if column.dtype in ("float32", "float64") else column


def format_unused_columns(reasons: dict[Any, str]) -> str:
    """Format the result of `find_unused_columns`, grouped by reason.

    >>> format_unused_columns({"id": "ID", "note": "empty", "key": "ID"})
    "'id', 'key' (ID), 'note' (empty)"
    """
    names_by_reason: dict[str, list[Any]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    return ", ".join(f"{format_names(names, 20)} ({reason})" for reason, names in names_by_reason.items())


def _count_values(column: pd.Series) -> pd.Series:
    return count_categories(*factorize_as_strings(column))


def count_categories(codes: np.ndarray, categories: list[str]) -> pd.Series:
    """Count the occurrences of each category in the result of `factorize_as_strings`, sorted by category."""
    counts = pd.Series(np.bincount(codes, minlength=len(categories)), categories)
    return counts.sort_index() if counts.index.is_unique else counts.groupby(level=0).sum()


def factorize_as_strings(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return integer codes and their categories as strings, so that 1, 1.0 and "1" all become "1".

    Missing values have the code 0 and the category "".
    """
    # For example, Arrow lists.
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O":
        column = column.astype(object)
    # Mixed objects may be unhashable.
    if column.dtype == object and pd.api.types.infer_dtype(column) == "mixed":
        column = column.map(format_category, na_action="ignore")
    codes, values = pd.factorize(column.array)
    return codes + 1, ["", *map(format_category, values.tolist())]


def format_category(value: Any) -> str:
    """Convert `value` to a string. An integer-valued float has no decimal point."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def normalize_column_name(name: object) -> str:
    """Split `name` into lowercase words: `PassengerId` and `passenger_id` both become `passenger id`."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return " ".join(re.findall(r"[^\W_]+", separated)).lower()


def is_id_name(name: object) -> bool:
    """Return whether the column name denotes an ID, as `user_id` and `OrderNo` do."""
    return _ID_NAME_PATTERN.fullmatch(normalize_column_name(name)) is not None


def is_index_name(name: object) -> bool:
    """Return whether the column name denotes a row number, as `index` and `Unnamed: 0` do."""
    return _INDEX_NAME_PATTERN.fullmatch(normalize_column_name(name)) is not None


def is_id_column(column: pd.Series) -> bool:
    """Return whether `column` identifies rows or groups of rows, rather than being a feature.

    A numeric column needs the name of an ID or of an index. A string column also qualifies if it has a
    distinct alphanumeric code in every row.

    >>> [is_id_column(pd.Series(range(50), name=name)) for name in ("CustomerID", "day")]
    [True, False]
    """
    if column.dtype.kind in "bmM":
        return False
    has_id_name = is_id_name(column.name)
    if not (has_id_name or is_index_name(column.name)):
        return column.dtype.kind not in "iuf" and _has_unique_codes(column)
    values = column.dropna()
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        return False
    n_unique = values.nunique()
    return n_unique == len(column) > 1 or (has_id_name and n_unique >= MIN_GROUPS)


def _has_unique_codes(column: pd.Series) -> bool:
    values = column.iloc[:MAX_CODE_SAMPLES].tolist()
    return (
        len(values) >= MIN_CODE_SAMPLES
        and all(map(_is_alphanumeric_code, values))
        and len(set(values)) == len(values)
        and column.is_unique
    )


def _is_alphanumeric_code(value: object) -> bool:
    return (
        isinstance(value, str)
        and _ALPHANUMERIC_CODE_PATTERN.fullmatch(value) is not None
        and _DATE_OR_QUANTITY_PATTERN.fullmatch(value) is None
    )
