"""Fitting one learner on one split: the unit of work that is parallelized and cached."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.dummy import DummyClassifier

from dynens.pool.cache import Cache, CacheEntry, serialize_object
from dynens.pool.cloning import clone_with_seed
from dynens.pool.encoded import Encoded
from dynens.pool.fit_params import fit_learner, seed_global_rng_if_needed
from dynens.pool.fitted_learner import FittedLearner, prepare_learner_input, wrap_learner_errors
from dynens.preprocessing.column_cache import ColumnCache
from dynens.validation.column_types import take_rows
from dynens.validation.dataset import Dataset
from dynens.validation.labels import get_class_indices, requires_encoded_labels


class FitResult(NamedTuple):
    """The result of one learner on one split.

    Attributes:
        raw_outputs: uncalibrated outputs on the validation samples ("held_out") and test samples ("test"),
            if there are any. The flag "scores" is True if they are decision function scores.
        learner: the fitted learner, if it was requested.
        source: "fitted", "cached", or "given" for a prefit learner.
    """

    raw_outputs: CacheEntry
    learner: FittedLearner | None
    source: str


@dataclass
class LearnerTask:
    """A task that fits one learner on `train_indices`, and predicts `validation_indices`.

    Attributes:
        is_final: whether this is the fit that predicts new samples, including `X_test`.
        return_learner: whether the result includes the fitted learner as well as its outputs.
        cache, cache_key: where the result is cached. If `cache` is None, it is not.
    """

    name: str
    estimator: Any
    train_indices: np.ndarray
    validation_indices: np.ndarray
    is_final: bool
    return_learner: bool
    cache: Cache | None = None
    cache_key: str = ""

    def get_result(self, dataset: Dataset, X_test: Any, blocking: bool) -> FitResult | None:
        """Load the result from the cache, or compute and cache it.

        Return None if `blocking` is False and another process is running the same task.
        """
        if self.cache is None:
            return self._compute_result(dataset, X_test)
        with self.cache.lock_entry(self.cache_key, blocking) as is_acquired:
            if not is_acquired:
                return None
            result = self.load_cached_result()
            if result is None:
                result = self._compute_result(dataset, X_test)
                self._save_result(result, self.cache)
            return result

    def load_cached_result(self) -> FitResult | None:
        """Return the cached result, or None on a cache miss."""
        if self.cache is None:
            return None
        raw_outputs = self.cache.read_entry(self.cache_key)
        if raw_outputs is None:
            return None
        if not self.return_learner:
            return FitResult(raw_outputs, None, "cached")
        learner = self.cache.read_object(self._learner_cache_key)
        return None if learner is None else FitResult(raw_outputs, learner, "cached")

    @property
    def _learner_cache_key(self) -> str:
        return f"{self.cache_key}-learner"

    def _save_result(self, result: FitResult, cache: Cache) -> None:
        if self.return_learner:
            with wrap_learner_errors(self.name, "pickle"):
                entry = serialize_object(result.learner)
            cache.write_entry(self._learner_cache_key, entry)
        cache.write_entry(self.cache_key, result.raw_outputs)

    def _compute_result(self, dataset: Dataset, X_test: Any) -> FitResult:
        X_validation = ColumnCache.from_dataset(dataset)[self.validation_indices]
        with seed_global_rng_if_needed(self.estimator, dataset.folds.seed):
            learner = self._fit_with_retry(dataset)
            raw_outputs = _predict_raw_outputs(
                learner, X_validation, X_test if self.is_final else None, dataset.n_classes
            )
        return FitResult(raw_outputs, learner if self.return_learner else None, "fitted")

    def _fit_with_retry(self, dataset: Dataset) -> FittedLearner:
        """Fit the learner. If that fails and the split lacks classes, retry with one dummy sample for each.

        Parameters such as `class_weight` may refer to a class that is not in the training split.
        """
        indices = self.train_indices
        y = dataset.y[indices]
        try:
            return self._fit_clone(dataset, indices, y)
        except ValueError:
            missing_classes = np.setdiff1d(np.arange(dataset.n_classes), y)
            if len(missing_classes) == 0:
                raise
        dummy_indices = np.resize(indices, len(missing_classes))
        return self._fit_clone(dataset, np.append(indices, dummy_indices), np.append(y, missing_classes))

    def _fit_clone(self, dataset: Dataset, indices: np.ndarray, y: np.ndarray) -> FittedLearner:
        """Fit a clone of the estimator on the samples at `indices`, whose encoded targets are `y`."""
        estimator = clone_with_seed(self.estimator, dataset.folds.seed)
        uses_encoded_labels = requires_encoded_labels(estimator)
        classes = dataset.classes
        class_indices = None
        if classes is not None:
            class_indices, contiguous_labels = np.unique(y, return_inverse=True)
            y = contiguous_labels if uses_encoded_labels else classes[y]
            if len(class_indices) == 1:
                # A split can have a single class if the others are rare, and most estimators reject that.
                estimator = DummyClassifier()

        folds = dataset.folds.take(indices)
        with wrap_learner_errors(self.name, "fit", dataset.learner_input):
            X = prepare_learner_input(ColumnCache.from_dataset(dataset)[indices], estimator)
            sample_weight = take_rows(dataset.sample_weight, indices)
            if isinstance(estimator, Encoded):
                fit_learner(
                    estimator, X, y, sample_weight, None, folds=folds, column_types=dataset.column_types
                )
            else:
                fit_learner(estimator, X, y, sample_weight, folds.learner_groups)

        if classes is not None and not uses_encoded_labels and hasattr(estimator, "classes_"):
            class_indices = get_class_indices(self.name, estimator, classes)
        learner = FittedLearner.from_estimator(self.name, estimator, class_indices, classes)
        if uses_encoded_labels and class_indices is not None and len(class_indices) < dataset.n_classes:
            # With `num_class` set, XGBoost fails on a missing class only in predict. Raise now, to retry.
            learner.predict_raw_outputs(ColumnCache.from_dataset(dataset)[indices[:1]], dataset.n_classes)
        return learner


def evaluate_prefit_learner(name: str, estimator: Any, dataset: Dataset, X_test: Any) -> FitResult:
    """Predict with an already fitted estimator, for which all of `dataset` is validation data."""
    class_indices = None if dataset.classes is None else get_class_indices(name, estimator, dataset.classes)
    learner = FittedLearner.from_estimator(name, estimator, class_indices, dataset.classes)
    raw_outputs = _predict_raw_outputs(learner, ColumnCache.from_dataset(dataset), X_test, dataset.n_classes)
    return FitResult(raw_outputs, learner, "given")


def _predict_raw_outputs(
    learner: FittedLearner, X_validation: Any, X_test: Any, n_classes: int
) -> CacheEntry:
    raw_outputs = {"scores": np.array([learner.uses_decision_function])}
    for key, X in (("held_out", X_validation), ("test", X_test)):
        if X is not None and X.shape[0] > 0:
            raw_outputs[key] = learner.predict_raw_outputs(X, n_classes)
    return raw_outputs
