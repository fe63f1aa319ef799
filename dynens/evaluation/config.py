"""The configuration of an evaluation, with every default resolved once for all splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.model_selection import PredefinedSplit

from dynens.ensemble.config import EnsembleConfig
from dynens.fusion import BASELINES, Method, get_method_name, resolve_method
from dynens.metrics.scorer import Metric
from dynens.pool.cache import Cache
from dynens.pool.validation import resolve_learners
from dynens.preprocessing.targets import LabelEncoding, find_rare_class
from dynens.splits import Folds, resolve_cv
from dynens.utils.checks import as_list
from dynens.validation.column_types import ColumnTypes
from dynens.validation.dataset import Dataset

COVERAGE = 0.9  # the nominal coverage of the intervals or sets that an evaluation checks

Methods = Sequence[str | Method] | str | Method


@dataclass
class EvaluationConfig:
    """What is fitted and scored in each split.

    Attributes:
        methods: by name, the static baselines, any further methods, and the method under test.
        method_name: the name of the method under test.
        skipped_methods: the requested methods that do not support the task.
        run_cache: caches the user's own learners until the run ends.
    """

    ensemble_config: EnsembleConfig
    methods: dict[str, Method]
    method_name: str
    metric: Metric
    skipped_methods: list[str]
    run_cache: Cache | None = None

    @classmethod
    def from_ensemble_config(cls, config: EnsembleConfig, dataset: Dataset, also: Methods) -> Self:
        _check_cv(config.cv)
        classes = dataset.classes
        is_imbalanced = find_rare_class(dataset.y, classes) is not None
        if config.metric is not None:
            metric = config.metric
        elif classes is None:
            metric = "rmse"
        else:
            metric = "average_precision" if is_imbalanced else "accuracy"
        metric = Metric.from_spec(metric, dataset.y, classes)
        if classes is not None and len(classes) == 2:
            positive_index = LabelEncoding.from_target(
                dataset.y, classes, config.positive, config.threshold
            ).positive_index
            threshold = "auto" if is_imbalanced and config.threshold is None else config.threshold
            config = config.replace_params(positive=classes[positive_index], threshold=threshold)

        candidate = resolve_method(config.method)
        methods = {name: baseline() for name, baseline in BASELINES.items() if config.task in baseline.tasks}
        skipped_methods = []
        for method in map(resolve_method, [also] if isinstance(also, str | Method) else also):
            if config.task not in method.tasks:
                skipped_methods.append(get_method_name(method))
            elif not _is_same_method(method, candidate):
                methods[_format_method_name(method, candidate)] = method
        methods[get_method_name(candidate)] = candidate
        return cls(config, methods, get_method_name(candidate), metric, skipped_methods)

    def add_logger(self, logger: Any) -> Self:
        """Return a copy whose Trainer has `logger` after the user's loggers."""
        user_loggers = (self.ensemble_config.trainer or {}).get("logger")
        user_loggers = [] if isinstance(user_loggers, bool | None) else as_list(user_loggers)
        return self._set_loggers([*user_loggers, logger])

    def disable_logging(self) -> Self:
        """Return a copy whose Trainer has no logger."""
        return self._set_loggers(False)

    def _set_loggers(self, loggers: Any) -> Self:
        trainer = (self.ensemble_config.trainer or {}) | {"logger": loggers}
        return replace(self, ensemble_config=self.ensemble_config.replace_params(trainer=trainer))

    def describe_fit_count(self, n_splits: int, column_types: ColumnTypes, train_folds: Folds) -> str:
        """Describe how many fits the evaluation takes. `train_folds` belong to one training set."""
        config = self.ensemble_config
        method_fits = f"{n_splits * len(self.methods):,} fits of methods"
        cv = None if config.is_precomputed else resolve_cv(config.cv, train_folds)
        if not isinstance(cv, int | float):
            return method_fits
        n_learners = len(resolve_learners(config.learners, config.task, column_types))
        fits_per_learner = cv + 1 if cv > 1 else 1
        return f"{n_splits * n_learners * fits_per_learner:,} fits of learners and {method_fits}"


def _is_same_method(first: Method, second: Method) -> bool:
    """Return whether two methods have the same class and equal parameters, which may be arrays."""
    if type(first) is not type(second):
        return False
    second_params = second.get_params()
    return all(np.array_equal(value, second_params.get(name)) for name, value in first.get_params().items())


def _format_method_name(method: Method, candidate: Method) -> str:
    """Return the method's name or, if that is ambiguous, its class with its parameters."""
    if type(method) is not type(candidate) and _is_same_method(method, type(method)()):
        return get_method_name(method)
    return " ".join(repr(method).split())


def _check_cv(cv: Any) -> None:
    if isinstance(cv, PredefinedSplit) or (hasattr(cv, "__iter__") and not isinstance(cv, str)):
        raise ValueError(
            "This cv names fixed rows, but an evaluation fits on only some of them. "
            "Give cv a number of folds, a fraction, or a splitter such as KFold."
        )
