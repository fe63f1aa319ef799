"""The built-in metrics. A metric that is undefined for the data is NaN, which is written as null in JSON."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import functional as tm
from torchmetrics.functional import classification as tmc

# `repeat_by_weight` returns at most the larger of: this multiple of the samples, and this number of them.
MAX_REPEAT_FACTOR = 4
REPEATED_SAMPLES_BUDGET = 100_000
TOP_K = 5
TIE_BREAK_EPSILON = 1e-13


@dataclass
class Predictions:
    """One model's predictions for a set of samples, with their targets.

    Attributes:
        y_true: (n,) class indices, or regression targets.
        y_pred: (n,) predicted class indices, or predicted targets.
        probabilities: (n, C), or None in regression.
        positive_index: the index of the positive class in binary classification.
        n_features: the number of input features, for adjusted R².
        cost: (n,) the inference cost of each sample, if the run evaluates a cascade.
    """

    y_true: np.ndarray
    y_pred: np.ndarray
    probabilities: np.ndarray | None = None
    positive_index: int = 1
    n_features: int = 0
    cost: np.ndarray | None = None

    @property
    def array_fields(self) -> dict[str, Any]:
        """The per-sample arrays, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, **{name: values[indices] for name, values in self.array_fields.items()})

    def repeat_by_weight(self, sample_weight: np.ndarray) -> Self:
        """Repeat each sample in proportion to `sample_weight`, because the metrics accept no weights.

        The size of the result is bounded, so a sample with a very small weight may be dropped.
        """
        n_samples = len(sample_weight)
        max_samples = max(MAX_REPEAT_FACTOR * n_samples, REPEATED_SAMPLES_BUDGET)
        weight_per_repeat = max(sample_weight.min(), sample_weight.sum() / max_samples)
        cumulative_repeats = np.cumsum(sample_weight / weight_per_repeat, dtype=float).round()
        repeats = np.diff(cumulative_repeats, prepend=0).astype(int)
        if (repeats == 1).all():
            return self
        return self.take(np.repeat(np.arange(n_samples), repeats))

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(batch, name) for batch in batches])
            for name in batches[0].array_fields
        }
        return replace(batches[0], **arrays)

    def score(self, metric: str) -> float:
        """Compute the built-in metric with this name."""
        # torchmetrics warns about classes without samples, which these metrics exclude.
        with warnings.catch_warnings(action="ignore"):
            return float(METRICS[metric](self))

    @property
    def prediction_tensors(self) -> tuple[Tensor, Tensor]:
        """`y_pred` and `y_true` as tensors, in the order of torchmetrics' arguments."""
        return torch.from_numpy(self.y_pred), torch.from_numpy(self.y_true)

    @property
    def probability_tensors(self) -> tuple[Tensor, Tensor]:
        """`probabilities` and `y_true` as tensors."""
        return torch.as_tensor(self.probabilities), torch.from_numpy(self.y_true)

    @property
    def n_classes(self) -> int:
        """The number of classes, or 0 in regression."""
        return 0 if self.probabilities is None else self.probabilities.shape[1]

    @cached_property
    def confusion_counts(self) -> Tensor:
        """(4, C) one-vs-rest counts: true positives, false positives, true negatives, false negatives."""
        counts = tmc.multiclass_stat_scores(
            *self.prediction_tensors, self.n_classes, average=None, validate_args=False
        )
        return counts[:, :4].T.double()


MetricFunction = Callable[[Predictions], Tensor | float]


def _compute_accuracy(predictions: Predictions) -> Tensor:
    accuracy = tmc.multiclass_accuracy(
        *predictions.prediction_tensors, predictions.n_classes, average="micro", validate_args=False
    )
    return _restore_precision(accuracy, len(predictions.y_true))


def _restore_precision(fraction: Tensor, n_samples: int) -> Tensor:
    """Recompute a fraction of `n_samples` in float64. torchmetrics' float32 turns 0.825 into 0.824999988."""
    return (fraction.double() * n_samples).round() / n_samples


def _make_confusion_metric(formula: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> MetricFunction:
    """Make a metric from `formula(tp, fp, tn, fn)`.

    It scores the positive class in binary classification. Otherwise it is the macro average over the classes
    that occur in `y_true` or `y_pred`, and for which `formula` is defined.
    """

    def compute_metric(predictions: Predictions) -> Tensor:
        tp, fp, tn, fn = predictions.confusion_counts
        class_scores = formula(tp, fp, tn, fn)
        if predictions.n_classes == 2:
            return class_scores[predictions.positive_index]
        return class_scores[tp + fp + fn > 0].nanmean()

    return compute_metric


def _compute_balanced_accuracy(predictions: Predictions) -> Tensor:
    tp, _, _, fn = predictions.confusion_counts
    return (tp / (tp + fn)).nanmean()


def _make_ranking_metric(binary_metric: Callable[..., Tensor]) -> MetricFunction:
    """Make a metric that scores the positive class, or is the one-vs-rest macro average over `y_true`."""

    def compute_metric(predictions: Predictions) -> Tensor | float:
        probabilities, y_true = predictions.probability_tensors
        present_classes = y_true.unique().tolist()
        if len(present_classes) < 2:
            return nan
        class_indices = [predictions.positive_index] if predictions.n_classes == 2 else present_classes
        class_scores = [
            binary_metric(probabilities[:, index], (y_true == index).long(), validate_args=False)
            for index in class_indices
        ]
        return torch.stack(class_scores).double().mean()

    return compute_metric


def _compute_log_loss(predictions: Predictions) -> Tensor:
    probabilities, y_true = predictions.probability_tensors
    return F.nll_loss(probabilities.log(), y_true)


def _compute_top_5_accuracy(predictions: Predictions) -> Tensor | float:
    n_classes = predictions.n_classes
    if n_classes <= TOP_K:
        return nan
    probabilities, y_true = predictions.probability_tensors
    # Break ties in favor of the higher class index, as scikit-learn does.
    scores = probabilities * (1 + TIE_BREAK_EPSILON * torch.arange(n_classes).double())
    accuracy = tmc.multiclass_accuracy(
        scores, y_true, n_classes, top_k=TOP_K, average="micro", validate_args=False
    )
    return _restore_precision(accuracy, len(y_true))


def _compute_r2(predictions: Predictions) -> Tensor | float:
    y_pred, y_true = predictions.prediction_tensors
    if y_true.min() == y_true.max():
        return nan
    # Standardize first, because torchmetrics treats a small sum of squares as zero.
    mean = y_true.mean()
    std = y_true.std()
    return tm.r2_score((y_pred - mean) / std, (y_true - mean) / std)


def _compute_adjusted_r2(predictions: Predictions) -> Tensor | float:
    n_samples = len(predictions.y_true)
    degrees_of_freedom = n_samples - predictions.n_features - 1
    if degrees_of_freedom <= 0:
        return nan
    return 1 - (1 - _compute_r2(predictions)) * (n_samples - 1) / degrees_of_freedom


METRICS_BY_TASK: dict[str, dict[str, MetricFunction]] = {
    "classification": {
        "accuracy": _compute_accuracy,
        "balanced_accuracy": _compute_balanced_accuracy,
        "auc": _make_ranking_metric(tmc.binary_auroc),
        "average_precision": _make_ranking_metric(tmc.binary_average_precision),
        "log_loss": _compute_log_loss,
        "top_5": _compute_top_5_accuracy,
        "precision": _make_confusion_metric(lambda tp, fp, tn, fn: tp / (tp + fp)),
        "recall": _make_confusion_metric(lambda tp, fp, tn, fn: tp / (tp + fn)),
        "specificity": _make_confusion_metric(lambda tp, fp, tn, fn: tn / (tn + fp)),
        "f1": _make_confusion_metric(lambda tp, fp, tn, fn: 2 * tp / (2 * tp + fp + fn)),
        "npv": _make_confusion_metric(lambda tp, fp, tn, fn: tn / (tn + fn)),
    },
    "regression": {
        "mae": lambda predictions: tm.mean_absolute_error(*predictions.prediction_tensors),
        "mse": lambda predictions: tm.mean_squared_error(*predictions.prediction_tensors),
        "rmse": lambda predictions: tm.mean_squared_error(*predictions.prediction_tensors, squared=False),
        "r2": _compute_r2,
        "adjusted_r2": _compute_adjusted_r2,
    },
}
METRICS: dict[str, MetricFunction] = {
    **METRICS_BY_TASK["classification"],
    **METRICS_BY_TASK["regression"],
    "cost": lambda predictions: nan if predictions.cost is None else float(predictions.cost.mean()),
}
# Lower is better for these.
LOSS_METRICS = {"cost", "log_loss", "mae", "mse", "rmse"}
# These compare the scores of different samples, so all scores must come from the same fitted model.
RANKING_METRICS = {"auc", "average_precision"}
# These are reported for the oracle.
ORACLE_METRICS = {"accuracy", "mae", "mse", "rmse"}
DISPLAY_NAMES = {
    "auc": "AUC",
    "f1": "F1",
    "npv": "NPV",
    "mae": "MAE",
    "mse": "MSE",
    "rmse": "RMSE",
    "r2": "R²",
    "adjusted_r2": "adjusted R²",
}


def compute_oracle_predictions(learner_predictions: list[Predictions]) -> Predictions:
    """Select for each sample the prediction of the learner with the smallest error on it."""
    first = learner_predictions[0]
    y_pred = np.stack([predictions.y_pred for predictions in learner_predictions], axis=1)  # (n, M)
    residuals = y_pred - first.y_true[:, None]
    errors = residuals != 0 if first.n_classes else abs(residuals)
    best_learners = errors.argmin(axis=1)
    return replace(first, y_pred=y_pred[np.arange(len(y_pred)), best_learners])


def format_metric_name(metric: str) -> str:
    """Return a metric's name as reports display it."""
    return DISPLAY_NAMES.get(metric, metric.replace("_", " "))
