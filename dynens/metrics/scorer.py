"""The selection metric: a built-in metric, the name of a scikit-learn scorer, or a scorer object."""

import warnings
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from math import nan
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names

from dynens.metrics.functions import (
    LOSS_METRICS,
    METRICS,
    METRICS_BY_TASK,
    RANKING_METRICS,
    TOP_K,
    Predictions,
)
from dynens.preprocessing.targets import find_best_f1_threshold
from dynens.splits import draw_random_indices
from dynens.utils.checks import as_list
from dynens.utils.text import format_exception

# The threshold search evaluates a coarse grid, and then a fine grid around the best coarse threshold.
COARSE_QUANTILES_PER_CLASS = 16
FINE_GRID_SIZE = 17
DRY_RUN_SAMPLES = 200

# The usual abbreviations and synonyms, by the name of the built-in metric or the scikit-learn scorer.
METRIC_ALIASES = {
    "accuracy": ("acc",),
    "balanced_accuracy": ("bacc", "balanced_acc"),
    "auc": ("auroc", "auc_roc", "roc"),
    "average_precision": ("ap", "auprc", "aucpr", "auc_pr", "pr_auc"),
    "log_loss": ("logloss", "nll", "cross_entropy"),
    "precision": ("ppv",),
    "recall": ("sensitivity", "tpr"),
    "specificity": ("tnr",),
    "r2": ("r^2", "r²", "r_squared", "rsq"),
    "f1_macro": ("macro_f1",),
    "f1_micro": ("micro_f1",),
    "f1_weighted": ("weighted_f1",),
    "jaccard": ("iou",),
    "matthews_corrcoef": ("mcc",),
    "explained_variance": ("ev", "evs"),
    "neg_brier_score": ("brier",),
    "neg_mean_absolute_percentage_error": ("mape",),
    "neg_mean_squared_log_error": ("msle",),
    "neg_root_mean_squared_log_error": ("rmsle",),
    "neg_median_absolute_error": ("medae", "mdae"),
    "neg_mean_poisson_deviance": ("poisson", "poisson_deviance"),
    "neg_mean_gamma_deviance": ("gamma", "gamma_deviance"),
}


def resolve_metric_name(name: str) -> str:
    """Return the built-in metric or the scikit-learn scorer that `name` denotes, or else `name`.

    >>> [resolve_metric_name(name) for name in ("MAPE", "max_error", "f1_score")]
    ['neg_mean_absolute_percentage_error', 'neg_max_error', 'f1']
    """
    key = name.lower().replace("-", "_").replace(" ", "_")
    known_names = {*METRICS, *get_scorer_names()}
    # A function in sklearn.metrics differs from its scorer by this prefix or this suffix.
    candidates = [key, f"neg_{key}", key.removesuffix("_score")]
    candidates += [metric for metric, aliases in METRIC_ALIASES.items() if key in aliases]
    return next((candidate for candidate in candidates if candidate in known_names), name)


@dataclass(frozen=True)
class Metric:
    """The metric that selects and compares models, and tunes the decision threshold.

    Attributes:
        name: the metric's name in results. A scorer is maximized, so that of a loss starts with `neg_`.
        scorer: a scikit-learn scorer, or None for a built-in metric.
        class_labels: the class labels to pass to `scorer`, or None in regression.
        is_named_scorer: whether `scorer` was specified by its scikit-learn name. In binary classification
            it then receives 1 for the positive class and 0 for the other, instead of `class_labels`.
    """

    name: str
    scorer: Any = None
    class_labels: np.ndarray | None = None
    is_named_scorer: bool = False

    @classmethod
    def from_spec(cls, spec: Any, y: np.ndarray, class_labels: np.ndarray | None) -> Self:
        """Create a metric from a name or a scorer. Raise ValueError if it cannot score the target `y`."""
        if isinstance(spec, str):
            spec = resolve_metric_name(spec)
            builtin_metrics = METRICS_BY_TASK["regression" if class_labels is None else "classification"]
            if spec in builtin_metrics:
                if spec == "top_5" and class_labels is not None and len(class_labels) <= TOP_K:
                    raise ValueError(f"metric=top_5 needs more than five classes, got {len(class_labels)}.")
                return cls(spec)
            if spec in METRICS or spec not in get_scorer_names():
                suggestions = get_close_matches(
                    spec, {*builtin_metrics, *get_scorer_names()} - {spec}, cutoff=0.8
                )
                raise ValueError(
                    f"metric={spec!r} is invalid. Choose from {', '.join(suggestions or builtin_metrics)}, "
                    "or pass the name of a scikit-learn scorer, or a scorer."
                )
            metric = cls(spec, get_scorer(spec), class_labels, is_named_scorer=True)
        else:
            metric = cls(_infer_scorer_name(spec), spec, class_labels)
        metric._check_scorer(y)
        return metric

    @property
    def is_absolute_error(self) -> bool:
        return self.name in ("mae", "neg_mean_absolute_error")

    @property
    def is_rank_based(self) -> bool:
        """Whether the metric may compare samples' scores, which must then come from the same fitted model."""
        # scikit-learn has no public accessor for the arguments of `make_scorer`.
        response_methods = as_list(getattr(_unwrap_partial(self.scorer), "_response_method", None))
        return self.name in RANKING_METRICS or any(method != "predict" for method in response_methods)

    def score(self, predictions: Predictions) -> float:
        """Compute the metric. Return NaN if it is undefined, as AUC is for a single class."""
        if self.scorer is None:
            return predictions.score(self.name)
        try:
            return self._call_scorer(predictions)
        except ValueError:
            return nan

    def compute_signed_score(self, predictions: Predictions) -> float:
        """Compute the metric, negated if it is a loss, so that higher is better."""
        score = self.score(predictions)
        return -score if self.name in LOSS_METRICS else score

    def select_best(self, candidates: dict[str, Predictions]) -> str:
        """Return the name of the candidate with the best score. The first one wins a tie."""
        scores = np.nan_to_num(
            [self.compute_signed_score(predictions) for predictions in candidates.values()], nan=-np.inf
        )
        return list(candidates)[int(scores.argmax())]

    def optimize_threshold(
        self, probabilities: np.ndarray, y: np.ndarray, positive_index: int, sample_weight: np.ndarray
    ) -> float:
        """Return the decision threshold with the best score, or with the best F1 if all thresholds tie."""
        predictions = Predictions(y, y, probabilities, positive_index).repeat_by_weight(sample_weight)
        positive_probabilities = np.asarray(predictions.probabilities)[:, positive_index]

        def score_thresholds(thresholds: np.ndarray) -> np.ndarray:
            scores = []
            for threshold in thresholds:
                y_pred = np.where(positive_probabilities >= threshold, positive_index, 1 - positive_index)
                scores.append(self.compute_signed_score(replace(predictions, y_pred=y_pred)))
            return np.nan_to_num(scores, nan=-np.inf)

        # F1 needs no grid, because its optimum is computed exactly.
        if self.name != "f1":
            coarse_grid = _make_coarse_grid(positive_probabilities, predictions.y_true)
            coarse_scores = score_thresholds(coarse_grid)
            if len(np.unique(coarse_scores)) > 1:
                fine_grid = _make_fine_grid(coarse_grid, _find_median_argmax(coarse_scores))
                return float(fine_grid[_find_median_argmax(score_thresholds(fine_grid))])
        return find_best_f1_threshold(probabilities[:, positive_index], y == positive_index, sample_weight)

    def _call_scorer(self, predictions: Predictions) -> float:
        class_labels = self.class_labels
        if self.is_named_scorer and predictions.n_classes == 2:
            class_labels = np.arange(2)
        if self.is_named_scorer and predictions.positive_index == 0:
            # Swap the classes, because a named scorer treats 1 as the positive class.
            probabilities = np.asarray(predictions.probabilities)[:, ::-1]
            predictions = Predictions(1 - predictions.y_true, 1 - predictions.y_pred, probabilities)

        if class_labels is None:
            estimator = _PrecomputedRegressor(predictions)
            y_true = predictions.y_true
        else:
            estimator = _PrecomputedClassifier(predictions, class_labels)
            y_true = class_labels[predictions.y_true]
        with warnings.catch_warnings(action="ignore"):
            return float(self.scorer(estimator, np.empty((len(y_true), 0)), y_true))

    def _check_scorer(self, y: np.ndarray) -> None:
        """Raise ValueError if `scorer` fails on perfect predictions for a subsample with every class."""
        y = y[draw_random_indices(len(y), DRY_RUN_SAMPLES)]
        if self.class_labels is None:
            # Deviance metrics reject a prediction of 0.
            perfect_predictions = Predictions(y, np.where(y == 0, 1e-9, y))
        else:
            n_classes = len(self.class_labels)
            y = np.concatenate([y, np.arange(n_classes)])
            perfect_predictions = Predictions(y, y, np.eye(n_classes)[y])
        try:
            self._call_scorer(perfect_predictions)
        except Exception as error:
            raise ValueError(
                f"The metric {self.name} cannot score this target ({format_exception(error)}). "
                "Choose a metric "
                "for this task, or pass make_scorer(function) for a function of (y_true, y_pred)."
            ) from error


def _make_coarse_grid(positive_probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return 0, 1 and the midpoints between per-class quantiles, which cover a rare class equally densely."""
    levels = np.linspace(0, 1, COARSE_QUANTILES_PER_CLASS)
    quantiles = np.unique([np.quantile(positive_probabilities[y == label], levels) for label in np.unique(y)])
    return np.concatenate([[0], (quantiles[1:] + quantiles[:-1]) / 2, [1]])


def _make_fine_grid(coarse_grid: np.ndarray, best_index: int) -> np.ndarray:
    """Return thresholds that subdivide the two intervals next to `coarse_grid[best_index]`."""
    bracket_indices = np.clip(best_index + np.array([-1, 0, 1]), 0, len(coarse_grid) - 1)
    return np.interp(np.linspace(0, 2, FINE_GRID_SIZE), [0, 1, 2], coarse_grid[bracket_indices])


def _find_median_argmax(scores: np.ndarray) -> int:
    """Return the median of the indices that tie for the maximum."""
    best_indices = np.flatnonzero(scores == scores.max())
    return int(best_indices[len(best_indices) // 2])


def _unwrap_partial(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _infer_scorer_name(scorer: Any) -> str:
    """Name a scorer after its function, with a prefix if it is negated or a built-in metric has that name."""
    # scikit-learn has no public accessor for the arguments of `make_scorer`.
    inner_scorer = _unwrap_partial(scorer)
    is_negated = getattr(inner_scorer, "_sign", 1) < 0
    function = _unwrap_partial(inner_scorer._score_func) if hasattr(inner_scorer, "_score_func") else scorer
    default_name = "score" if function is scorer else type(function).__name__
    name = getattr(function, "__name__", default_name)
    if name == "<lambda>":
        name = "score"
    if is_negated:
        name = f"neg_{name}"
    return f"own_{name}" if name in METRICS else name


@dataclass(eq=False, repr=False)
class _PrecomputedRegressor(RegressorMixin, BaseEstimator):
    """A regressor that returns stored predictions, because a scorer takes an estimator."""

    predictions: Predictions

    def predict(self, X: Any) -> np.ndarray:
        return self.predictions.y_pred


@dataclass(eq=False, repr=False)
class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that returns stored predictions, because a scorer takes an estimator."""

    predictions: Predictions
    classes_: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[self.predictions.y_pred]

    def predict_proba(self, X: Any) -> np.ndarray | None:
        return self.predictions.probabilities
