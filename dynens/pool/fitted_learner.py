"""Fitted learners and pools, whose outputs are aligned to one column per class."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from dynens.pool.calibration import UNSEEN_CLASS_SCORE, apply_calibration
from dynens.pool.encoded import Encoded, has_only_decision_function
from dynens.preprocessing.column_cache import ColumnCache
from dynens.utils.text import format_exception
from dynens.validation.column_types import take_rows
from dynens.validation.frames import ARROW_FRAME_TYPES, copy_table, get_frame_type, to_pandas

# XGBoost, LightGBM and CatBoost have no exception type for a missing `eval_set`, only these messages.
MISSING_EVAL_SET_PATTERN = re.compile("eval_set|dataset.*early stopping|early stopping.*dataset")
BOOSTER_LIBRARIES = ("xgboost", "lightgbm", "catboost")
MISSING_CATEGORY = "<missing>"
NEGATIVE_PROBABILITY_TOLERANCE = 1e-6
PROBABILITY_SUM_TOLERANCE = 0.02


@dataclass
class FittedLearner:
    """A fitted estimator, with the metadata needed to align and calibrate its outputs.

    Attributes:
        estimator: None if only its outputs were requested.
        class_indices: the index of each of its classes among all classes. None in regression.
        uses_decision_function: whether its raw outputs are decision function scores, not probabilities.
        calibration: (1 + C,) the slope and biases that convert those scores to logits.
        class_labels: its classes, if the estimator has no `classes_` attribute.
    """

    name: str
    estimator: Any
    class_indices: np.ndarray | None
    uses_decision_function: bool
    calibration: np.ndarray | None = None
    class_labels: np.ndarray | None = None

    @classmethod
    def from_estimator(
        cls, name: str, estimator: Any, class_indices: np.ndarray | None, classes: np.ndarray | None
    ) -> Self:
        """Wrap a fitted estimator whose classes are `classes[class_indices]`. Both are None in regression."""
        if class_indices is None or classes is None:
            return cls(name, estimator, class_indices=None, uses_decision_function=False)
        return cls(
            name,
            estimator,
            class_indices=class_indices,
            uses_decision_function=has_only_decision_function(estimator),
            class_labels=None if hasattr(estimator, "classes_") else classes[class_indices],
        )

    def predict_outputs(self, X: Any, n_classes: int) -> np.ndarray:
        """Return (n,) predictions, or (n, n_classes) probabilities."""
        return apply_calibration(self.predict_raw_outputs(X, n_classes), self.calibration)

    def predict_raw_outputs(self, X: Any, n_classes: int) -> np.ndarray:
        """Return (n,) float64 predictions, or (n, n_classes) float32 probabilities or uncalibrated scores."""
        n_samples = X.shape[0]
        table = ColumnCache.from_table(X)
        with wrap_learner_errors(self.name, "predict", table.learner_input):
            values = self._call_estimator(self._prepare_input(table))
            if not np.isfinite(values).all():
                raise ValueError("its output contains NaN or infinity")
            if self.class_indices is None:
                return values.astype(float).reshape(n_samples)

            expected_shape = (n_samples, len(self.class_indices))
            if values.shape != expected_shape:
                raise ValueError(
                    f"expected output of shape (n_samples, n_classes) = {expected_shape}, got {values.shape}"
                )
            if not self.uses_decision_function:
                _check_probabilities(values)

            is_sorted = (self.class_indices[:-1] < self.class_indices[1:]).all()
            if len(self.class_indices) == n_classes and is_sorted:
                return values.astype(np.float32)
            fill_value = UNSEEN_CLASS_SCORE if self.uses_decision_function else 0
            aligned_values = np.full((n_samples, n_classes), fill_value, dtype=np.float32)
            aligned_values[:, self.class_indices] = values
            return aligned_values

    def _prepare_input(self, table: ColumnCache) -> Any:
        """Return the shared column cache for a built-in learner, and the raw table for any other."""
        if isinstance(self.estimator, Encoded) and _is_dynens_estimator(self.estimator):
            return table
        return prepare_learner_input(table, self.estimator)

    def _call_estimator(self, X: Any) -> np.ndarray:
        estimator = self.estimator
        if self.class_indices is None:
            return np.asarray(estimator.predict(X))
        if hasattr(estimator, "predict_proba"):
            return np.asarray(estimator.predict_proba(X))
        if self.uses_decision_function:
            scores = np.asarray(estimator.decision_function(X))
            # A binary margin becomes two columns whose difference is that margin.
            return np.outer(scores, [-0.5, 0.5]) if scores.ndim == 1 else scores
        # The estimator predicts only labels, so one-hot encode them.
        labels = np.asarray(estimator.classes_) if self.class_labels is None else self.class_labels
        return (np.asarray(estimator.predict(X)).reshape(-1, 1) == labels).astype(float)


@dataclass
class Pool:
    """An ordered list of fitted learners. `n_classes` is 0 in regression."""

    learners: list[FittedLearner]
    n_classes: int

    @property
    def names(self) -> list[str]:
        return [learner.name for learner in self.learners]

    def predict_outputs(self, X: Any, required_mask: np.ndarray | None = None) -> np.ndarray:
        """Return every learner's outputs: (n, M, C), or (n, M) in regression.

        Args:
            required_mask: (n, M) bool, the outputs to compute. The others are zero. None: all.
        """
        table = ColumnCache.from_table(X)
        outputs = make_zero_outputs(X.shape[0], len(self.learners), self.n_classes)
        for learner_index, learner in enumerate(self.learners):
            if required_mask is None or required_mask[:, learner_index].all():
                outputs[:, learner_index] = learner.predict_outputs(table, self.n_classes)
            elif required_mask[:, learner_index].any():
                indices = np.flatnonzero(required_mask[:, learner_index])
                outputs[indices, learner_index] = learner.predict_outputs(
                    take_rows(table, indices), self.n_classes
                )
        return outputs


def make_zero_outputs(n_samples: int, n_learners: int, n_classes: int) -> np.ndarray:
    """Return zeros of shape (n, M, C) in float32, or (n, M) in float64 if `n_classes` is 0."""
    if n_classes:
        return np.zeros((n_samples, n_learners, n_classes), np.float32)
    return np.zeros((n_samples, n_learners))


def prepare_learner_input(table: ColumnCache, estimator: Any) -> Any:
    """Return the parsed table for an `Encoded` learner, and the table in the user's form for any other."""
    X = table.X if isinstance(estimator, Encoded) else table.get_learner_input()
    library = _find_booster_library(estimator)
    if library:
        # The boosters reject the categorical types of Polars and Arrow, and LightGBM aborts the process.
        X = to_pandas(X)
    if library == "catboost" and isinstance(X, pd.DataFrame):
        X = _fill_missing_categories(X)
    # A third-party estimator may modify in place the data that all learners share.
    return X if _is_dynens_estimator(estimator) else copy_table(X)


def _find_booster_library(estimator: Any) -> str | None:
    """Return the library of the booster that reads the input of `estimator`, such as a search, or None."""
    for cls in type(estimator).__mro__:
        library = cls.__module__.partition(".")[0]
        if library in BOOSTER_LIBRARIES:
            return library
    inner = (
        estimator.steps[0][1] if isinstance(estimator, Pipeline) else getattr(estimator, "estimator", None)
    )
    return None if inner is None else _find_booster_library(inner)


def _fill_missing_categories(X: pd.DataFrame) -> pd.DataFrame:
    """Replace the missing values of categorical columns, which CatBoost rejects, with one new category."""
    X = X.copy(deep=False)
    for name, series in X.select_dtypes("category").items():
        if series.hasnans:
            X[name] = series.cat.add_categories(MISSING_CATEGORY).fillna(MISSING_CATEGORY)
    return X


@contextmanager
def wrap_learner_errors(learner_name: str, action: str, learner_input: Any = None) -> Iterator[None]:
    """Re-raise any exception as a ValueError that names the learner and the failed `action`.

    Args:
        learner_input: the table in the form that the user's own learners receive.
    """
    try:
        yield
    except Exception as error:
        remedy = "Check its parameters and its input, or remove it from the pool."
        if get_frame_type(learner_input) in ARROW_FRAME_TYPES:
            remedy += " If it requires a pandas frame, pass X.to_pandas() to fit."
        if action == "fit" and MISSING_EVAL_SET_PATTERN.search(str(error)):
            remedy = 'It requires an eval_set. Fit it first and set cv="prefit", or disable early stopping.'
        raise ValueError(
            f"Learner {learner_name!r} failed to {action} ({format_exception(error)}). {remedy}"
        ) from error


def _is_dynens_estimator(estimator: Any) -> bool:
    return type(estimator).__module__.startswith("dynens.")


def _check_probabilities(values: np.ndarray) -> None:
    mean_row_sum = values.sum(dtype=float) / len(values)
    if values.min() < -NEGATIVE_PROBABILITY_TOLERANCE or abs(mean_row_sum - 1) > PROBABILITY_SUM_TOLERANCE:
        raise ValueError("its outputs are not probabilities: they must be non-negative and sum to 1")
