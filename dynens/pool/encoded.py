"""A meta-estimator that lets any estimator train on a raw table, in bounded time and memory."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import InputTags, Tags, get_tags
from sklearn.utils.metaestimators import available_if

from dynens.pool.cloning import copy_pool
from dynens.pool.fit_params import fit_learner
from dynens.pool.preprocessing import MAX_DENSIFIED_FEATURES, LearnerPreprocessor
from dynens.preprocessing.column_cache import ColumnCache
from dynens.preprocessing.encoding import TableEncoder
from dynens.splits import Folds, draw_random_indices, subsample_stratified
from dynens.utils.introspection import is_estimator, iter_components, requires_library
from dynens.validation.column_types import ColumnTypes, infer_column_types, take_rows

# The limit on n_samples * n_encoded_features in one fit.
MAX_TRAINING_ELEMENTS = 40_000_000
PREDICTION_BATCH_SIZE = 4096
# Subsampling retains this many samples of a rare class, unless these minimums would
# add up to more than 1 / RARE_CLASS_DIVISOR of the subsample.
MIN_SAMPLES_PER_CLASS = 50
RARE_CLASS_DIVISOR = 4
# The number of samples from which the number of encoded features is estimated.
WIDTH_ESTIMATION_SAMPLES = 2000
MAX_TARGET_COLUMNS = 16
MIN_TARGET_STD = 1e-6
KNN_JITTER_SCALE = 1e-5


def has_only_decision_function(estimator: Any) -> bool:
    """Return whether `estimator` has `decision_function` but no `predict_proba`."""
    return hasattr(estimator, "decision_function") and not hasattr(estimator, "predict_proba")


@dataclass(eq=False, repr=False)
class Encoded(BaseEstimator):
    """A wrapper that encodes the table as numbers, standardizes the target and subsamples the rows.

    Args:
        estimator: the classifier or regressor to wrap.
        preprocessor: encodes the table. None: `LearnerPreprocessor()`.
        max_samples: the maximum number of training samples. None: limited only by `MAX_TRAINING_ELEMENTS`.
        random_state: the seed for subsampling.

    Attributes:
        estimator_, preprocessor_: the fitted clones.
        classes_: (C,) the class labels, in classification.
        target_mean_, target_scale_: the standardization of the target, in regression.
        uses_float32_: whether `estimator_` predicts from float32 features, as torch models do.
    """

    # The time or memory cost of one class, relative to that of one feature.
    relative_class_cost: ClassVar[int] = 1

    estimator: Any
    preprocessor: LearnerPreprocessor | None = None
    max_samples: int | None = None
    random_state: int | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = get_tags(self.estimator)
        return replace(tags, input_tags=InputTags(allow_nan=True, sparse=True, string=True))

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: np.ndarray | None = None,
        folds: Folds | None = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """Fit the preprocessor and the estimator.

        Args:
            folds: the group and time constraints on internal splits of `X`. None: independent samples.
            column_types: those of the full table, if `X` is a subset of its rows. None: inferred from `X`.
        """
        normalized_weight = (
            np.ones(len(y)) if sample_weight is None else sample_weight / np.mean(sample_weight)
        )
        y = self._encode_target(np.asarray(y))
        folds = replace(folds or Folds(np.arange(len(y))), strata=y if is_classifier(self) else None)
        column_types = column_types or infer_column_types(X)

        n_samples = self._compute_sample_limit(X, column_types)
        min_class_size = min(MIN_SAMPLES_PER_CLASS, n_samples // (RARE_CLASS_DIVISOR * self._n_outputs))
        train_indices, _ = subsample_stratified(y, n_samples, self.random_state, min_class_size)

        self.preprocessor_ = self._make_preprocessor(X)
        targets = _make_target_matrix(y, normalized_weight)
        X_train = self.preprocessor_.fit_transform(
            X, targets, normalized_weight, train_indices, folds, column_types
        )
        y_train = y[train_indices]
        train_weight = None if sample_weight is None else normalized_weight[train_indices]

        self.uses_float32_ = requires_library(self.estimator, "torch")
        # Some estimators raise on a constant target or constant features.
        if _is_constant(y_train) or _is_constant(X_train):
            dummy = DummyClassifier() if is_classifier(self) else DummyRegressor()
            self.estimator_ = dummy.fit(X_train, y_train, train_weight)
            return self

        self.estimator_ = copy_pool(self.estimator)
        # The built-in learners limit their iterations deliberately.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._fit_estimator(X_train, y_train, train_weight, folds.take(train_indices))
        return self

    def predict(self, X: Any) -> np.ndarray:
        if not is_classifier(self):
            return self.target_mean_ + self.target_scale_ * self._predict_in_batches("predict", X).astype(
                float
            )
        if not hasattr(self, "predict_proba"):
            return self.classes_[self._predict_in_batches("predict", X)]
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    @available_if(lambda self: is_classifier(self) and hasattr(self._delegate, "predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._predict_in_batches("predict_proba", X)

    @available_if(lambda self: has_only_decision_function(self._delegate))
    def decision_function(self, X: Any) -> np.ndarray:
        return self._predict_in_batches("decision_function", X)

    def _make_preprocessor(self, X: Any) -> Any:
        """Return the unfitted preprocessor for `X`. Subclasses may override this."""
        return LearnerPreprocessor() if self.preprocessor is None else clone(self.preprocessor)

    def _fit_estimator(self, X: Any, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds) -> None:
        """Fit `estimator_` on encoded `X` and `y`. Subclasses may override this."""
        self._encode_class_weights()
        fit_learner(self.estimator_, X, y, sample_weight, folds.learner_groups)

    def _call_estimator(self, method_name: str, X: Any) -> np.ndarray:
        """Call a prediction method of `estimator_` on encoded `X`. Subclasses may override this."""
        return getattr(self.estimator_, method_name)(X)

    def _predict_in_batches(self, method_name: str, X: Any) -> np.ndarray:
        batches = ColumnCache.from_table(X).split_into_chunks(PREDICTION_BATCH_SIZE)
        return np.concatenate([self._predict_batch(method_name, batch) for batch in batches])

    def _predict_batch(self, method_name: str, batch: ColumnCache) -> np.ndarray:
        X = self.preprocessor_.transform(batch)
        if not self.uses_float32_:
            # In float32, rounding makes a prediction depend on the other samples in its batch.
            X = X.astype(float)
        if isinstance(self.estimator_, DummyClassifier | DummyRegressor):
            return getattr(self.estimator_, method_name)(X)
        return self._call_estimator(method_name, X)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Fit the target encoding, and return class indices or standardized values."""
        if is_classifier(self):
            self.classes_, class_indices = np.unique(y, return_inverse=True)
            return class_indices
        y = y.astype(float)
        self.target_mean_ = float(y.mean())
        self.target_scale_ = float(y.std()) or 1.0
        return (y - self.target_mean_) / self.target_scale_

    def _encode_class_weights(self) -> None:
        """Convert the keys of each `class_weight` dict in `estimator_` from labels to class indices."""
        for component in filter(is_estimator, iter_components(self.estimator_)):
            class_weight = getattr(component, "class_weight", None)
            if not isinstance(class_weight, dict):
                continue
            labels = self.classes_.tolist()
            if class_weight.keys() <= set(labels):
                weight_by_index = {labels.index(label): weight for label, weight in class_weight.items()}
                component.set_params(class_weight=weight_by_index)

    def _compute_sample_limit(self, X: Any, column_types: ColumnTypes) -> int:
        """Return the number of training samples that `max_samples` and `MAX_TRAINING_ELEMENTS` allow."""
        n_samples = X.shape[0]
        n_features = X.shape[1] if len(X.shape) > 1 else 1
        if sparse.issparse(X):
            n_features = min(n_features, MAX_DENSIFIED_FEATURES)
        elif n_samples * n_features * TableEncoder().max_categories > MAX_TRAINING_ELEMENTS:
            # One-hot encoding could exceed the limit, so measure the encoded width.
            X_subsample = take_rows(X, draw_random_indices(n_samples, WIDTH_ESTIMATION_SAMPLES))
            n_features = TableEncoder().fit(X_subsample, column_types=column_types).n_features_out
        cost_per_sample = max(n_features, self.relative_class_cost * self._n_outputs)
        return min(self.max_samples or n_samples, MAX_TRAINING_ELEMENTS // cost_per_sample)

    @property
    def _delegate(self) -> Any:
        """The fitted estimator, if any: the methods of a stack or a search are known only after `fit`."""
        return getattr(self, "estimator_", self.estimator)

    @property
    def _n_outputs(self) -> int:
        """The number of classes, or 1 in regression."""
        return len(self.classes_) if is_classifier(self) else 1


class KNNLearner(Encoded):
    """k-NN that accepts fewer than k training samples, and breaks ties independently of the batch.

    It ignores `sample_weight`.
    """

    def _fit_estimator(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None, folds: Folds
    ) -> None:
        jitter = np.random.default_rng(0).normal(scale=KNN_JITTER_SCALE, size=X.shape)
        self.estimator_.set_params(n_neighbors=min(self.estimator.n_neighbors, len(y)))
        self.estimator_.fit(X + jitter, y)


def _make_target_matrix(y: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
    """Represent `y` as a standardized (n, n_targets) matrix, for supervised preprocessing.

    A binary or continuous target is one column. A multiclass target is one-hot encoded, or randomly
    projected if it has more than `MAX_TARGET_COLUMNS` classes.
    """
    n_classes = y.max() + 1 if y.dtype.kind == "i" else 0
    if n_classes > MAX_TARGET_COLUMNS:
        class_codes = np.random.default_rng(0).normal(size=(n_classes, MAX_TARGET_COLUMNS))
        targets = class_codes.astype(np.float32)[y]
    elif n_classes > 2:
        targets = np.eye(n_classes, dtype=np.float32)[y]
    else:
        targets = y[:, None].astype(np.float32)
    targets -= np.average(targets, axis=0, weights=sample_weight)
    return targets / np.maximum(targets.std(axis=0), MIN_TARGET_STD)


def _is_constant(values: Any) -> bool:
    return not sparse.issparse(values) and bool((values == values[0]).all())
