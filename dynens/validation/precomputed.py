"""Validation and parsing of precomputed outputs, which the user passes in place of learners."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd

from dynens.utils.input_warnings import warn_about_input
from dynens.utils.text import format_names
from dynens.validation.column_types import as_array
from dynens.validation.frames import is_records, to_pandas
from dynens.validation.label_outputs import (
    INVALID_LABEL,
    MISSING_LABEL,
    compute_default_confidence,
    convert_labels_to_probabilities,
    encode_labels,
    format_invalid_label_notes,
    group_label_columns,
)
from dynens.validation.score_outputs import (
    as_float_array,
    convert_logits_to_probabilities,
    group_score_columns,
    is_first_class_score,
    is_logit_array,
    is_probability_array,
    validate_probabilities,
)

MAX_LISTED_COLUMNS = 10


def as_outputs(outputs: Any, columns: list[Any] | None = None) -> Any:
    """Validate `outputs`, and return a DataFrame or a float array; None if `outputs` is None.

    Args:
        columns: the keys that each record must have, if `outputs` are records. None means all that occur.
    """
    if outputs is None:
        return None
    if is_records(outputs):
        _check_record_keys(outputs, columns)
        # At prediction, a value's type must not depend on other records, as an integer's does beside None.
        outputs = pd.DataFrame(list(map(dict, outputs)), dtype=None if columns is None else object)
    outputs = to_pandas(outputs)
    if isinstance(outputs, pd.DataFrame) and not outputs.columns.is_unique:
        raise ValueError(
            "outputs has duplicate column names. Name each column by learner and class, as in 'svm_cat'."
        )
    try:
        values = outputs if isinstance(outputs, pd.DataFrame) else as_array(outputs)
        if isinstance(outputs, list | tuple) and values.dtype.kind == "U":
            # NumPy has converted the numbers and NaN beside a string to strings.
            values = np.array(outputs, dtype=object)
    except (TypeError, ValueError) as error:
        raise ValueError(f"outputs must be one array of numbers, rows first ({error}).") from None
    if values.ndim not in (2, 3) or 0 in values.shape[1:]:
        raise ValueError(
            f"outputs has shape {values.shape}; expected (n, M, C) or (n, M): rows, learners, classes."
        )
    if isinstance(values, pd.DataFrame):
        return values
    if values.ndim == 2 and values.dtype.kind in "OU" and any(isinstance(item, str) for item in values.flat):
        return pd.DataFrame(values, columns=_make_default_names(values.shape[1]))
    return as_float_array(values)


def _check_record_keys(records: list[Mapping[Any, Any]], columns: list[Any] | None) -> None:
    """Raise if a record lacks one of `columns`. An absent key may be misspelled, so it is not imputed."""
    key_lists = dict.fromkeys(map(tuple, records))
    if columns is None:
        columns = list(dict.fromkeys(key for keys in key_lists for key in keys))
    for keys in key_lists:
        _match_columns(keys, columns)


def _match_columns(available_columns: Iterable[Any], columns: list[Any]) -> list[Any]:
    """Return the entry of `available_columns` for each of `columns`. Only pandas has non-string names."""
    available_columns = list(available_columns)
    column_by_name = {str(column): column for column in available_columns}
    column_by_name |= {column: column for column in available_columns}
    missing_columns = [
        name for name in columns if name not in column_by_name and str(name) not in column_by_name
    ]
    if missing_columns:
        raise ValueError(
            f"outputs lacks the columns {missing_columns[:MAX_LISTED_COLUMNS]}. Give every training column "
            "for every row, with None for a missing output."
        )
    return [column_by_name[name if name in column_by_name else str(name)] for name in columns]


def _count_rows(X: Any) -> int:
    return np.shape(to_pandas(X))[0]


def _make_default_names(n_learners: int) -> list[str]:
    return [f"learner_{index}" for index in range(n_learners)]


def check_required_inputs(X: Any, outputs: Any, precomputed: bool, requires_features: bool) -> None:
    """Raise unless `outputs` is passed exactly if the pool is precomputed, and `X` is passed if required."""
    if precomputed and outputs is None:
        raise ValueError('The pool is "precomputed", so pass its outputs: outputs=... (data.outputs=...).')
    if not precomputed and outputs is not None:
        raise ValueError(
            'Both outputs and learners were passed. To fuse outputs, set the pool to "precomputed".'
        )
    if X is None and requires_features:
        raise ValueError('X is None, but it is required. Only a "precomputed" pool can be fitted without it.')


@dataclass
class PrecomputedPool:
    """A pool without learners: the layout of the user's outputs, and the parser for them.

    Each learner's outputs are either scores (probabilities, logits or regression predictions) or labels.

    Attributes:
        names: the learner names.
        n_classes: 0 in regression.
        columns: if the outputs were a DataFrame, its columns, ordered by learner and then by class.
        score_class_index: in binary classification, the class that a single score column refers to.
        logit_learners: the names of the learners whose scores are logits.
        default_confidences: for each learner that outputs labels, the value for a missing confidence.
        labels: the class labels. None if `column_counts` is None.
        column_counts: the number of columns of each learner. None if all output scores of the same shape.
        score_class_indices: the learners whose class is known, for which it overrides `score_class_index`.
    """

    names: list[str]
    n_classes: int
    columns: list[Any] | None = None
    score_class_index: int = 1
    logit_learners: list[str] = field(default_factory=list)
    default_confidences: dict[str, float] = field(default_factory=dict)
    labels: np.ndarray | None = None
    column_counts: list[int] | None = None
    score_class_indices: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_outputs(
        cls,
        raw_outputs: Any,
        y: np.ndarray,
        classes: np.ndarray | None,
        names: list[str] | None = None,
        score_class_indices: dict[str, int] | None = None,
    ) -> Self:
        """Infer the layout from the training outputs. `names` applies only if they are an array."""
        n_classes = 0 if classes is None else len(classes)
        if isinstance(raw_outputs, pd.DataFrame):
            columns_by_learner, label_learners = _group_columns(raw_outputs, classes)
            all_columns = [column for columns in columns_by_learner.values() for column in columns]
            column_counts = [len(columns) for columns in columns_by_learner.values()]
            pool = cls(list(columns_by_learner), n_classes, all_columns)
            if label_learners or len(set(column_counts)) > 1:
                pool.default_confidences = {
                    name: compute_default_confidence(raw_outputs[columns_by_learner[name]])
                    for name in label_learners
                }
                pool.labels = classes
                pool.column_counts = column_counts
        else:
            pool = cls(names or _make_default_names(raw_outputs.shape[1]), n_classes)
        if n_classes:
            scores_by_learner = pool.extract_scores(raw_outputs)
            pool.logit_learners = [
                name for name, scores in scores_by_learner.items() if is_logit_array(scores)
            ]
            pool.score_class_indices = dict(score_class_indices or {})
            binary_scores = [
                scores
                for name, scores in scores_by_learner.items()
                if scores.ndim == 1 and name not in pool.score_class_indices
            ]
            if n_classes == 2 and binary_scores and is_first_class_score(np.column_stack(binary_scores), y):
                pool.score_class_index = 0
        return pool

    def get_score_class_index(self, name: str) -> int:
        """Return the index of the class that a single score column of the learner `name` refers to."""
        return self.score_class_indices.get(name, self.score_class_index)

    def parse_outputs(self, raw_outputs: Any, invalid_label_limit: int | None = None) -> np.ndarray:
        """Return (n, M, C) float32 probabilities, or (n, M) float64 predictions. A missing output is NaN.

        Args:
            invalid_label_limit: raise if a learner has at least this many invalid labels and no valid one.
                It is for training only: at prediction, a row's result must not depend on other rows.
        """
        if not self.n_classes:
            return self._to_array(raw_outputs).astype(float)
        class_indices = set(map(self.get_score_class_index, self.names))
        if len(class_indices) == 1 and not (self.logit_learners or self.column_counts):
            return validate_probabilities(self._to_array(raw_outputs), self.names, class_indices.pop())
        probabilities = np.empty((len(raw_outputs), len(self.names), self.n_classes), np.float32)
        scores_by_learner = self.extract_scores(raw_outputs)
        label_columns = self._extract_label_columns(raw_outputs)
        for index, name in enumerate(self.names):
            if self.labels is not None and name in label_columns:
                probabilities[:, index] = convert_labels_to_probabilities(
                    label_columns[name], self.labels, self.default_confidences[name], invalid_label_limit
                )
            else:
                probabilities[:, index] = self._convert_scores(name, scores_by_learner[name])
        return probabilities

    @property
    def columns_by_learner(self) -> dict[str, list[Any]]:
        """Each learner's entries of `columns`."""
        columns = self.columns or []
        n_learners = len(self.names)
        column_counts = self.column_counts or [len(columns) // n_learners] * n_learners
        column_iterator = iter(columns)
        return {name: list(islice(column_iterator, count)) for name, count in zip(self.names, column_counts)}

    def extract_scores(self, raw_outputs: Any) -> dict[str, np.ndarray]:
        """Return the (n,) or (n, C) scores of each learner that does not output labels."""
        if not self.column_counts:
            return dict(zip(self.names, self._to_array(raw_outputs).swapaxes(0, 1)))
        frame = self._select_columns(raw_outputs)
        scores_by_learner = {}
        for name, columns in self.columns_by_learner.items():
            if name not in self.default_confidences:
                scores = as_float_array(frame[columns])
                scores_by_learner[name] = scores[:, 0] if len(columns) == 1 else scores
        return scores_by_learner

    def count_invalid_labels(self, raw_outputs: Any) -> Counter[str]:
        """Count, by learner name, the predicted labels that are not a valid class."""
        codes_by_learner = self._encode_label_columns(raw_outputs)
        return Counter(
            {name: int((codes == INVALID_LABEL).sum()) for name, codes in codes_by_learner.items()}
        )

    def add_missing_columns(self, partial_outputs: Any, X: Any) -> Any:
        """Add all-NaN columns for the learners that a cascade has not queried yet.

        Args:
            partial_outputs: the outputs so far, or None if no learner has been queried.
        """
        if self.columns is None:
            if partial_outputs is not None:
                return partial_outputs
            output_shape = (self.n_classes,) if self.n_classes else ()
            return np.full((_count_rows(X), len(self.names), *output_shape), np.nan)
        # Nothing is added beside an unknown column, which may be a misspelling of the absent one.
        columns = set(self.columns)
        if is_records(partial_outputs):
            empty_record = dict.fromkeys(self.columns)
            return [
                {**empty_record, **record} if set(record) < columns else record for record in partial_outputs
            ]
        frame = (
            pd.DataFrame(index=range(_count_rows(X)))
            if partial_outputs is None
            else to_pandas(partial_outputs)
        )
        if not (isinstance(frame, pd.DataFrame) and set(frame.columns) < columns):
            return partial_outputs
        # An index that was created here must not contradict that of `X`.
        if frame is not partial_outputs and isinstance(X, pd.DataFrame | pd.Series) and len(X) == len(frame):
            frame = frame.set_axis(X.index)
        return frame.reindex(columns=self.columns)

    def compute_observed_mask(self, raw_outputs: Any) -> np.ndarray:
        """Return an (n, M) bool mask that is True where an output is present, even if it is invalid."""
        is_observed = ~np.isnan(np.atleast_3d(self.parse_outputs(raw_outputs))[:, :, 0])
        for name, codes in self._encode_label_columns(raw_outputs).items():
            is_observed[:, self.names.index(name)] = codes != MISSING_LABEL
        return is_observed

    def format_notes(self, raw_outputs: Any) -> list[str]:
        """Return notes for the user on scores that are read as logits, and on invalid labels."""
        notes = []
        if self.logit_learners:
            notes.append(f"The scores of {format_names(self.logit_learners)} are read as logits.")
        return notes + format_invalid_label_notes(self.count_invalid_labels(raw_outputs))

    def validate_outputs(self, outputs: Any, classes: np.ndarray | None) -> Any:
        """Return the user's `outputs` for prediction in the training layout, and warn of what is not used.

        A warning may summarize the batch, but no result and no error depends on a row's batch.
        """
        raw_outputs = as_outputs(outputs, self.columns)
        if isinstance(raw_outputs, pd.DataFrame) and self.columns is None:
            raw_outputs = self._reorder_learners(raw_outputs, classes, is_records(outputs))
        elif isinstance(raw_outputs, pd.DataFrame):
            raw_outputs = self._drop_unknown_columns(raw_outputs)
        if self.logit_learners:
            scores_by_learner = self.extract_scores(raw_outputs)
            names = [name for name in self.logit_learners if is_probability_array(scores_by_learner[name])]
            if names:
                warn_about_input(
                    f"The scores of {format_names(names)} were logits in training, but these appear to be "
                    "probabilities. Pass logits."
                )
        for message in format_invalid_label_notes(self.count_invalid_labels(raw_outputs)):
            warn_about_input(message)
        return raw_outputs

    def _drop_unknown_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the training columns of `frame`, with a warning if it has others."""
        selected_frame = self._select_columns(frame)
        if selected_frame.shape[1] < frame.shape[1]:
            known_columns = set(_match_columns(frame.columns, self.columns or []))
            unknown_columns = [column for column in frame.columns if column not in known_columns]
            warn_about_input(
                f"The columns {format_names(unknown_columns)} of outputs are ignored, because the model was "
                "not fitted on them. Drop them, or fit again with them."
            )
        return selected_frame

    def _reorder_learners(
        self, frame: pd.DataFrame, classes: np.ndarray | None, is_records: bool
    ) -> pd.DataFrame:
        """Put named columns in the order of the learners and classes, if the pool was fitted on an array."""
        n_columns = frame.shape[1]
        is_unnamed = frame.columns.tolist() in (list(range(n_columns)), _make_default_names(n_columns))
        if is_unnamed and not is_records:
            return frame
        names = self.names
        columns_by_learner = group_score_columns(frame, classes, len(names))
        if columns_by_learner.keys() != set(names):
            mismatch = (
                f"outputs has the learners {format_names(list(columns_by_learner))}, but the model was "
                f"fitted on an array, whose learners are named {format_names(names)}."
            )
            has_comparable_names = (
                names != _make_default_names(len(names)) or columns_by_learner.keys() & names
            )
            # The keys of a record have no reliable order.
            if is_records or has_comparable_names or len(columns_by_learner) != len(names):
                raise ValueError(f"{mismatch} Use those names, or pass an array.")
            warn_about_input(
                f"{mismatch} They are matched by position. To match by name, fit on a data frame."
            )
            names = list(columns_by_learner)
        return frame[[column for name in names for column in columns_by_learner[name]]]

    def _extract_label_columns(self, raw_outputs: Any) -> dict[str, list[pd.Series]]:
        """Return the label column and optional confidence column of each learner that outputs labels."""
        if not self.default_confidences:
            return {}
        frame = self._select_columns(raw_outputs)
        columns_by_learner = self.columns_by_learner
        return {
            name: [frame[column] for column in columns_by_learner[name]] for name in self.default_confidences
        }

    def _encode_label_columns(self, raw_outputs: Any) -> dict[str, np.ndarray]:
        if self.labels is None:
            return {}
        label_columns = self._extract_label_columns(raw_outputs)
        return {name: encode_labels(columns[0], self.labels) for name, columns in label_columns.items()}

    def _convert_scores(self, name: str, scores: np.ndarray) -> np.ndarray:
        """Convert the (n,) or (n, C) scores of the learner `name` to (n, C) probabilities."""
        if name in self.logit_learners:
            scores = convert_logits_to_probabilities(scores)
        return validate_probabilities(scores[:, None], [name], self.get_score_class_index(name))[:, 0]

    def _select_columns(self, raw_outputs: Any) -> pd.DataFrame:
        """Return the training `columns` of `raw_outputs`. Unnamed outputs need one column per learner."""
        columns = self.columns or []
        is_frame = isinstance(raw_outputs, pd.DataFrame)
        column_names = raw_outputs.columns.tolist() if is_frame else []
        if is_frame and column_names == columns:
            return raw_outputs
        n_learners = len(self.names)
        is_unnamed = not is_frame or column_names == _make_default_names(n_learners)
        if is_unnamed and len(columns) == n_learners and raw_outputs.shape[1:] == (n_learners,):
            return pd.DataFrame(raw_outputs).set_axis(columns, axis=1)
        matched_columns = _match_columns(column_names, columns)
        return raw_outputs[matched_columns].set_axis(columns, axis=1)

    def _to_array(self, raw_outputs: Any) -> np.ndarray:
        """Return (n, M, C) or (n, M) scores, if all learners output scores of the same shape."""
        n_learners = len(self.names)
        scores = raw_outputs
        if isinstance(raw_outputs, pd.DataFrame):
            frame = raw_outputs if self.columns is None else self._select_columns(raw_outputs)
            scores = as_float_array(frame)
            if self.n_classes and scores.shape[1] == n_learners * self.n_classes:
                scores = scores.reshape(-1, n_learners, self.n_classes)
        self._check_shape(scores.shape)
        return scores

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        matrix_shape = (shape[0], len(self.names))
        expected_shapes: list[tuple[int, ...]]
        if self.n_classes:
            expected_shapes = [(*matrix_shape, self.n_classes)]
            if self.n_classes == 2:
                expected_shapes.append(matrix_shape)
            layout = (
                "(rows, learners, classes), with the classes in sorted order. "
                "Labels go in columns named answer_*"
            )
        else:
            expected_shapes = [matrix_shape]
            layout = "(rows, learners)"
        if shape not in expected_shapes:
            expected = " or ".join(map(str, expected_shapes))
            raise ValueError(f"outputs has shape {shape}; expected {expected}: {layout}.")


def _group_columns(frame: pd.DataFrame, classes: np.ndarray | None) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the columns by learner, in the order of `frame`, and the learners that output labels."""
    label_groups = {} if classes is None else group_label_columns(frame, classes)
    label_columns = [column for columns in label_groups.values() for column in columns]
    score_groups = group_score_columns(frame.drop(columns=label_columns) if label_columns else frame, classes)
    for name in label_groups:
        if name in score_groups:
            raise ValueError(f"{name!r} has both labels and scores. Drop or rename one of them.")
    groups = label_groups | score_groups
    index_by_column = {column: index for index, column in enumerate(frame.columns)}
    names = sorted(groups, key=lambda name: min(index_by_column[column] for column in groups[name]))
    return {name: groups[name] for name in names}, list(label_groups)
