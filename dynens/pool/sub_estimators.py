"""The sub-estimators of a fitted forest or bagging ensemble as a pool, as is standard in the literature."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.base import BaseEstimator
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import check_array

from dynens.validation.frames import to_pandas

AVERAGING_ENSEMBLES = (
    ensemble.BaggingClassifier,
    ensemble.BaggingRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
)
# The attributes of an ensemble that have a value for each training sample, and that prediction does not use.
PER_SAMPLE_ATTRIBUTES = ("oob_decision_function_", "oob_prediction_", "_sample_weight")


@dataclass(eq=False, repr=False)
class SubEstimator(BaseEstimator):
    """A fitted sub-estimator that accepts the same input as its parent ensemble.

    Args:
        feature_indices: the features that it was trained on. None: all.
        class_labels: the parent's `classes_`. None in regression.
        feature_names: the parent's `feature_names_in_`, if it has them.
        is_parent_copy: whether `estimator` is a copy of the parent that has only this sub-estimator. Such a
            copy converts the input, selects the features and decodes the labels itself.
    """

    estimator: Any
    feature_indices: np.ndarray | None
    class_labels: np.ndarray | None
    feature_names: list[str] | None
    is_parent_copy: bool = False

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any) -> Self:
        return self

    @property
    def classes_(self) -> np.ndarray:
        assert self.class_labels is not None
        return self._decode_labels(self.estimator.classes_)

    def predict(self, X: Any) -> np.ndarray:
        return self._decode_labels(self._call_estimator(self.estimator.predict, X))

    def predict_proba(self, X: Any) -> np.ndarray:
        if hasattr(self.estimator, "predict_proba"):
            return self._call_estimator(self.estimator.predict_proba, X)
        return (self.predict(X)[:, None] == self.classes_).astype(float)

    def _decode_labels(self, values: np.ndarray) -> np.ndarray:
        if self.class_labels is None or self.is_parent_copy:
            return values
        # The parent fits its sub-estimators on class indices.
        return self.class_labels[values.astype(int)]

    def _call_estimator(self, method: Callable[..., np.ndarray], X: Any) -> np.ndarray:
        X = to_pandas(X)
        if isinstance(X, pd.DataFrame) and self.feature_names not in (None, X.columns.tolist()):
            X = X[self.feature_names]
        if self.is_parent_copy:
            return method(X)
        if isinstance(X, pd.DataFrame):
            X = _convert_to_array(X)
        if self.feature_indices is not None:
            X = X[:, self.feature_indices]
        if not isinstance(self.estimator, DecisionTreeClassifier | DecisionTreeRegressor):
            # The estimator may modify its input in place.
            return method(X.copy())
        # For a single sample, a tree's input validation costs more than its prediction.
        if isinstance(X, np.ndarray) and X.shape[1:] == (self.estimator.n_features_in_,):
            return method(X.astype(np.float32, copy=False), check_input=False)
        return method(X)


def extract_sub_estimators(parent: Any) -> dict[str, SubEstimator]:
    """Return the sub-estimators of a fitted forest or bagging ensemble, by learner name."""
    if not isinstance(parent, AVERAGING_ENSEMBLES) or not hasattr(parent, "estimators_"):
        raise ValueError(
            f"A single {type(parent).__name__} is not a pool. Pass a list of learners, "
            'or a fitted forest or bagging ensemble with cv="prefit".'
        )
    all_indices = np.arange(parent.n_features_in_)
    # Only bagging ensembles train on feature subsets.
    feature_subsets = getattr(parent, "estimators_features_", [all_indices] * len(parent.estimators_))
    class_labels = getattr(parent, "classes_", None)
    feature_names = parent.feature_names_in_.tolist() if hasattr(parent, "feature_names_in_") else None
    sub_estimators = {}
    for index, (estimator, subset) in enumerate(zip(parent.estimators_, feature_subsets)):
        # A forest encodes the categories for its trees, and scikit-learn does not expose that encoding.
        if getattr(estimator, "is_categorical_", None) is not None:
            parent_copy = _copy_with_one_sub_estimator(parent, index)
            sub_estimator = SubEstimator(parent_copy, None, class_labels, feature_names, is_parent_copy=True)
        else:
            feature_indices = None if np.array_equal(subset, all_indices) else subset
            sub_estimator = SubEstimator(estimator, feature_indices, class_labels, feature_names)
        sub_estimators[f"member_{index}"] = sub_estimator
    return sub_estimators


def _copy_with_one_sub_estimator(parent: Any, index: int) -> Any:
    """Return a shallow copy of `parent` that predicts with only its sub-estimator at `index`."""
    parent_copy = copy(parent).set_params(n_estimators=1, n_jobs=None, verbose=0)
    parent_copy.estimators_ = [parent.estimators_[index]]
    if hasattr(parent, "estimators_features_"):
        parent_copy.estimators_features_ = [parent.estimators_features_[index]]
    for name in PER_SAMPLE_ATTRIBUTES:
        vars(parent_copy).pop(name, None)
    return parent_copy


def _convert_to_array(X: pd.DataFrame) -> np.ndarray:
    """Convert `X` as the ensembles do, for which `pd.NA` is NaN and a boolean among floats is a float."""
    values = X.to_numpy()
    return check_array(X, dtype=None, ensure_all_finite=False) if values.dtype == object else values
