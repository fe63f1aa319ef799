"""JSON-serializable description of the training table, by which new files, frames and records are parsed."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

import pandas as pd
import pyarrow as pa
from scipy import sparse

from dynens.utils.text import normalize_spelling
from dynens.validation.column_types import format_category, infer_value_type
from dynens.validation.label_outputs import ANSWER_PREFIX

NUMERIC_KINDS = ("number", "integer", "boolean", "clock")
LABEL_KINDS = ("text", "category")
LABEL_OR_RAW_KINDS = (*LABEL_KINDS, "raw")
# The objects that mark a missing cell, by their string form.
MISSING_VALUES: dict[str, Any] = {"None": None, "nan": float("nan"), "<NA>": pd.NA, "NaT": pd.NaT}

MAX_KNOWN_VALUES = 1000
# Case is significant in codes of at most this length.
MAX_CODE_LENGTH = 2
# Years outside this range, such as 1900 and 9999, are placeholders.
_PLAUSIBLE_YEAR_RANGE = (1901, 2099)
# From the result of `pandas.api.types.infer_dtype` to `Column.kind`.
_KINDS_BY_VALUE_TYPE = {
    **dict.fromkeys(("floating", "mixed-integer-float", "decimal", "empty"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta", "time"), "duration"),
    "integer": "integer",
    "boolean": "boolean",
}


@dataclass(frozen=True)
class Layout:
    """A file's format options. `None` means that an option is inferred, or does not apply to the format.

    Attributes:
        percent: the columns of a workbook that have a percentage format.
    """

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    sheet: str | None = None
    percent: list[str] | None = None

    @property
    def code_page(self) -> str | None:
        """The encoding, unless it is a Unicode one."""
        return self.encoding if self.encoding and not self.encoding.startswith("utf") else None

    @property
    def is_csv_or_excel(self) -> bool:
        """Whether the file is delimited text or a workbook, which may contain blank rows and totals."""
        return bool(self.separator or self.sheet)


@dataclass(frozen=True)
class LearnerFormat:
    """The representation of a column in the training input of the user's own learners.

    Attributes:
        dtype: the name of the pandas dtype or, for a categorical column, of its categories' dtype.
        value_type: the result of `pandas.api.types.infer_dtype`, such as "string" or "date".
        template: the format, as in `string_templates`, that reproduces every training string of a number or
            a date. None if there is no such format.
        cells: for labels, the training cells that differ from their category in `Column.values`. For numbers
            and dates that have few values and no `template`, all training cells, the most frequent first.
        is_ordered: whether a categorical column is ordered.
        is_prefit: whether the learners were fitted on other rows, and so may know other values.
        missing_value: for an object column, the key in `MISSING_VALUES` of the object in its missing cells,
            which an encoder may treat as a category. None if there were several, or if it is not known.
    """

    dtype: str
    value_type: str
    template: str | None = None
    cells: list[Any] = field(default_factory=list)
    is_ordered: bool = False
    is_prefit: bool = False
    missing_value: str | None = None

    @property
    def has_strings(self) -> bool:
        """Whether the training cells were strings, possibly among other types."""
        return self.value_type in ("string", "mixed", "mixed-integer")

    @cached_property
    def cells_by_label(self) -> dict[str, Any]:
        return {format_category(cell): cell for cell in self.cells}


@dataclass(frozen=True)
class Column:
    """The type and parsing options of one column.

    Attributes:
        kind: the column type: `number`, `integer`, `boolean`, `clock` (hours since midnight), `date`,
            `duration`, `text`, `category` (pandas' categorical dtype), or `raw` (not parsed in a frame).
        unit: the prefix or suffix of each number, such as `$` or `kg`.
        dayfirst: whether 01/02/2024 is in February; None if no date has that format.
        values: the training categories, to which new values are matched.
        years: the range of the training dates, which determines the century of a two-digit year.
        timezone: the time zone of the training dates, which also applies to a new date that has none.
        has_all_values: whether `values` has every training category, so that any other is unseen.
        is_encoded: whether the method or a built-in learner may read the column.
        is_empty: whether every training value was missing.
        learner_format: None unless the pool has a learner that receives the table without encoding.
    """

    kind: str
    unit: str = ""
    dayfirst: bool | None = None
    values: list[Any] | None = None
    years: list[int] | None = None
    timezone: str | None = None
    has_all_values: bool = False
    is_encoded: bool = True
    is_empty: bool = False
    learner_format: LearnerFormat | None = None

    @classmethod
    def from_series(cls, series: pd.Series) -> Self:
        """Describe a column by the types of its values. Strings are not parsed."""
        if isinstance(series.dtype, pd.CategoricalDtype):
            categories = series.cat.categories.tolist()
            values = [value if isinstance(value, int | float) else str(value) for value in categories]
            return cls("category", values=values)
        kind = _KINDS_BY_VALUE_TYPE.get(infer_value_type(series), "text")
        if kind == "date":
            dates = series.dropna().infer_objects()
            return cls("date", years=_compute_year_range(dates), timezone=_get_timezone(dates))
        if kind != "text":
            return cls(kind)
        unique_values = series.dropna().unique() if series.dtype == "str" else set(map(str, series.dropna()))
        return cls("text", values=sorted(unique_values) if len(unique_values) <= MAX_KNOWN_VALUES else None)

    @property
    def is_parsed_from_strings(self) -> bool:
        """Whether the user's learners were trained on strings that dynens parses as numbers or dates."""
        has_strings = self.learner_format is not None and self.learner_format.has_strings
        return has_strings and self.kind not in LABEL_OR_RAW_KINDS

    @cached_property
    def categories_by_label(self) -> dict[str, Any]:
        """Each of `values` by its string, with and without surrounding whitespace."""
        categories = {format_category(category): category for category in self.values or ()}
        return {label.strip(): category for label, category in categories.items()} | categories

    @cached_property
    def has_case_sensitive_codes(self) -> bool:
        """Whether `values` are short codes that use both uppercase and lowercase, such as Aa and aa."""
        labels = list(map(str, self.values or ()))
        text = "".join(labels)
        return all(len(label) <= MAX_CODE_LENGTH for label in labels) and text.lower() != text != text.upper()

    @cached_property
    def categories_by_spelling(self) -> dict[str, Any]:
        """Each of `values` by its normalized spelling."""
        return {normalize_spelling(category): category for category in self.values or ()}


@dataclass(frozen=True)
class Schema:
    """A model's input columns, and the format of its training file.

    Attributes:
        features: the columns of `X`, in order.
        outputs: the columns of precomputed outputs, in order.
        ids: the ID and group columns, which are copied to the predictions.
        missing: user-defined missing-value markers.
        positions: all column names in order if the file has no header, and otherwise empty.
        frame_type: the type of table that the user's own learners receive: `pandas`, `polars`, `pyarrow`
            or `records`.
        arrow_schema: for `polars` and `pyarrow`, the serialized Arrow schema of that table in Base64.
        join_keys: the columns on which files of outputs were joined, which are copied to the predictions.
        prediction_columns: the value of `data.prediction`, which selects columns of those files.
        target_copies: the columns of those files that had the true target.
        score_class_indices: for each learner whose single column in those files names a class, as `p_fraud`
            does, the index of that class.
    """

    features: dict[str, Column]
    outputs: dict[str, Column] = field(default_factory=dict)
    target: str | None = None
    ids: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    positions: list[str] = field(default_factory=list)
    layout: Layout = Layout()
    frame_type: str = "pandas"
    arrow_schema: str | None = None
    join_keys: list[str] = field(default_factory=list)
    prediction_columns: list[str] = field(default_factory=list)
    target_copies: list[str] = field(default_factory=list)
    score_class_indices: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, X: Any, outputs: Any = None) -> Self | None:
        """Infer the schema of in-memory training data. Return None unless `X` is dense and 2-dimensional."""
        if X.ndim != 2 or sparse.issparse(X):
            return None
        frame = pd.DataFrame(X, copy=False)
        features = {str(name): Column.from_series(series) for name, series in frame.items()}
        output_columns = {}
        if isinstance(outputs, pd.DataFrame):
            for name, series in outputs.items():
                is_numeric = series.dtype.kind in "fiub" and not _is_label_output(series)
                output_columns[str(name)] = Column("number" if is_numeric else "text")
        is_unnamed = isinstance(frame.columns, pd.RangeIndex)
        return cls(features, output_columns, positions=list(features) if is_unnamed else [])

    def to_dict(self) -> dict[str, Any]:
        serialized = asdict(self)
        # Columns are stored as lists, because JSON objects are unordered.
        for key in ("features", "outputs"):
            serialized[key] = [{"name": name, **column} for name, column in serialized[key].items()]
        return serialized

    @classmethod
    def from_dict(cls, serialized: dict[str, Any]) -> Self:
        fields = {**serialized, "layout": Layout(**serialized["layout"])}
        for key in ("features", "outputs"):
            fields[key] = {}
            for entry in serialized[key]:
                column_fields = dict(entry)
                name = column_fields.pop("name")
                if column_fields["learner_format"] is not None:
                    column_fields["learner_format"] = LearnerFormat(**column_fields["learner_format"])
                fields[key][name] = Column(**column_fields)
        return cls(**fields)


def _compute_year_range(dates: pd.Series) -> list[int] | None:
    years = dates.map(lambda date: date.year) if dates.dtype == object else dates.dt.year
    years = years.loc[years.between(*_PLAUSIBLE_YEAR_RANGE)]
    return [int(years.min()), int(years.max())] if len(years) else None


def _get_timezone(dates: pd.Series) -> str | None:
    """Return the time zone's name in Arrow, which unlike its `str` is valid for every time zone class."""
    return getattr(pa.array(dates.iloc[:0]).type, "tz", None) if dates.dtype.kind == "M" else None


def _is_label_output(series: pd.Series) -> bool:
    """Return whether a numeric output column holds predicted labels.

    Such a column is read as text, because a new file may contain non-numeric labels that are not classes.
    """
    return str(series.name).startswith(ANSWER_PREFIX) and not (series.astype(float) % 1 > 0).any()
