"""Diagnostic plots: ROC and precision-recall curves, calibration, confusion matrices and residuals."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve, roc_curve
from torchmetrics.functional.classification import multiclass_confusion_matrix

from dynens.evaluation.config import COVERAGE
from dynens.evaluation.result import Result
from dynens.evaluation.segments import format_value
from dynens.metrics.functions import Predictions
from dynens.preprocessing.targets import RARE_CLASS_FRACTION
from dynens.report.figures import (
    Axis,
    Bar,
    BarChart,
    Color,
    ConfusionMatrix,
    Figure,
    Plot,
    Series,
    SeriesStyle,
)
from dynens.report.scores import get_baseline_names
from dynens.splits import draw_random_indices

MAX_SAMPLES = 200_000
MAX_PROBABILITY_ELEMENTS = 2_000_000
MAX_RESIDUAL_POINTS = 2_000
MAX_FORECAST_POINTS = 200
MAX_CLASSES = 30
MAX_CONFUSED_PAIRS = 12

MIN_CALIBRATION_BINS = 2
MAX_CALIBRATION_BINS = 10
MIN_SAMPLES_PER_CALIBRATION_BIN = 20

# The x values of a curve, from 0 to 1. They are densest at both ends, where the curves bend.
CURVE_GRID = (1 - np.cos(np.linspace(0, np.pi, 201))) / 2
# The colors of the method, the best learner and the best static baseline.
MODEL_COLORS: tuple[Color, ...] = (0, 1, "gray")

# In the order of MODEL_COLORS.
type PredictionsByModel = dict[str, Predictions]
# Maps binary labels and scores to a curve's y values on CURVE_GRID.
type CurveFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def plot_diagnostics(result: Result) -> list[Figure]:
    """Plot the method beside the verdict's two baselines. Curves use a subsample of a large test set."""
    n_classes = len(result.labels)
    max_samples = min(MAX_SAMPLES, MAX_PROBABILITY_ELEMENTS // max(n_classes, 1))
    sample_indices = draw_random_indices(len(result.test_indices), max_samples)
    predictions_by_model = {
        name: result.get_pooled_predictions(name).take(sample_indices)
        for name in (result.method, *get_baseline_names(result))
    }
    if n_classes:
        return _plot_classification_diagnostics(result, predictions_by_model)
    return _plot_regression_diagnostics(result, predictions_by_model)


def _plot_classification_diagnostics(
    result: Result, predictions_by_model: PredictionsByModel
) -> list[Figure]:
    labels = [str(label) for label in result.labels]
    n_classes = len(labels)
    figures: list[Figure] = []
    if len(np.unique(predictions_by_model[result.method].y_true)) > 1:
        minority_fraction = np.bincount(result.dataset.y).min() / len(result.dataset)
        # RARE_CLASS_FRACTION is the threshold for two classes.
        is_imbalanced = minority_fraction < 2 * RARE_CLASS_FRACTION / n_classes
        if is_imbalanced or n_classes == 2 or result.metric == "average_precision":
            figures.append(plot_precision_recall_curves(predictions_by_model))
        figures.append(plot_roc_curves(predictions_by_model))
    figures.append(plot_calibration(predictions_by_model))

    predictions = result.get_pooled_predictions(result.method)
    if n_classes <= MAX_CLASSES:
        figures.append(plot_confusion_matrix(result.method, predictions, labels))
    else:
        figures.append(plot_top_misclassifications(result.method, predictions, labels))
    return figures


def _plot_regression_diagnostics(result: Result, predictions_by_model: PredictionsByModel) -> list[Figure]:
    figures: list[Figure] = []
    if result.dataset.folds.timestamps is not None:
        figures.append(plot_forecast(result))
    figures.append(plot_residuals(result.method, predictions_by_model[result.method]))
    figures.append(plot_error_distribution(predictions_by_model))
    figures.append(plot_calibration(predictions_by_model))
    return figures


def plot_roc_curves(predictions_by_model: PredictionsByModel) -> Plot:
    """Plot each model's ROC curve, macro-averaged if there are more than two classes."""
    return _plot_macro_averaged_curves(
        predictions_by_model,
        _interpolate_roc_curve,
        title="ROC curves",
        caption="True positive rate against false positive rate over all thresholds",
        x_label="false positive rate",
        y_label="true positive rate",
        chance_line=[0, 1],
    )


def _interpolate_roc_curve(y_true: np.ndarray, y_score: np.ndarray) -> np.ndarray:
    false_positive_rate, true_positive_rate, _ = roc_curve(y_true, y_score)
    curve = np.interp(CURVE_GRID, false_positive_rate, true_positive_rate)
    curve[0] = 0
    return curve


def plot_precision_recall_curves(predictions_by_model: PredictionsByModel) -> Plot:
    """Plot each model's precision-recall curve, macro-averaged if there are more than two classes."""
    method_predictions = next(iter(predictions_by_model.values()))
    prevalence = float(np.mean([y_true.mean() for y_true, _ in _split_one_vs_rest(method_predictions)]))
    return _plot_macro_averaged_curves(
        predictions_by_model,
        _interpolate_precision_recall_curve,
        title="Precision-recall curves",
        caption="Precision against recall over all thresholds",
        x_label="recall",
        y_label="precision",
        chance_line=[prevalence, prevalence],
    )


def _interpolate_precision_recall_curve(y_true: np.ndarray, y_score: np.ndarray) -> np.ndarray:
    """Interpolate stepwise, as average precision does."""
    precision, recall, _ = precision_recall_curve(y_true, y_score)
    # Drop the last point, which has no threshold, and sort by increasing recall.
    precision = precision[-2::-1]
    recall = recall[-2::-1]
    return precision[np.searchsorted(recall, CURVE_GRID.clip(min=1e-9))]


def _plot_macro_averaged_curves(
    predictions_by_model: PredictionsByModel,
    compute_curve: CurveFunction,
    *,
    title: str,
    caption: str,
    x_label: str,
    y_label: str,
    chance_line: list[float],
) -> Plot:
    """Plot each model's mean one-vs-rest curve. `chance_line` holds the chance level at x=0 and at x=1."""
    series = []
    for (name, predictions), color in zip(predictions_by_model.items(), MODEL_COLORS):
        curves = [compute_curve(y_true, y_score) for y_true, y_score in _split_one_vs_rest(predictions)]
        series.append(Series(CURVE_GRID, np.mean(curves, axis=0), "line", color, name))
    series.append(Series([0, 1], chance_line, "dashed"))

    method_predictions = next(iter(predictions_by_model.values()))
    if len(np.unique(method_predictions.y_true)) > MAX_CLASSES:
        caption += f", macro-averaged over the {MAX_CLASSES} most frequent classes"
    elif method_predictions.n_classes > 2:
        caption += ", macro-averaged over the classes"
    return Plot(
        title,
        f"{caption}. Higher is better; the dashed line is chance level.",
        Axis.from_unit_interval(x_label),
        Axis.from_unit_interval(y_label),
        series,
    )


def _split_one_vs_rest(predictions: Predictions) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return binary labels and scores for the positive class, or for each of the most frequent classes."""
    assert predictions.probabilities is not None
    if predictions.n_classes == 2:
        class_indices = [predictions.positive_index]
    else:
        class_indices = pd.Series(predictions.y_true).value_counts().index[:MAX_CLASSES].tolist()
    return [(predictions.y_true == index, predictions.probabilities[:, index]) for index in class_indices]


def plot_calibration(predictions_by_model: PredictionsByModel) -> Plot:
    """Plot the mean observed value against the mean predicted value, in quantile bins of the predictions."""
    series = []
    bin_means = []
    for (name, predictions), color in zip(predictions_by_model.items(), MODEL_COLORS):
        if predictions.probabilities is None:
            x_label = "mean prediction"
            y_label = "mean target"
            predicted = predictions.y_pred
            observed = predictions.y_true
        elif predictions.n_classes == 2:
            x_label = "mean predicted probability"
            y_label = "fraction of positives"
            predicted = predictions.probabilities[:, predictions.positive_index]
            observed = predictions.y_true == predictions.positive_index
        else:
            x_label = "mean confidence"
            y_label = "accuracy"
            predicted = predictions.probabilities.max(axis=1)
            observed = predictions.probabilities.argmax(axis=1) == predictions.y_true
        x, y = _compute_calibration_curve(predicted, observed)
        series += [Series(x, y, "markers", color), Series(x, y, "line", color, name)]
        bin_means += [x, y]

    x_axis = Axis.from_values(x_label, *bin_means)
    y_axis = Axis.from_values(y_label, *bin_means)
    series.append(Series([x_axis.low, x_axis.high], [y_axis.low, y_axis.high], "dashed"))
    caption = "Each point is a quantile bin of the predictions. The dashed line is perfect calibration."
    return Plot("Calibration", caption, x_axis, y_axis, series)


def _compute_calibration_curve(predicted: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the means of `predicted` and of `observed` in each quantile bin of `predicted`."""
    n_bins = len(observed) // MIN_SAMPLES_PER_CALIBRATION_BIN
    n_bins = np.clip(n_bins, MIN_CALIBRATION_BINS, MAX_CALIBRATION_BINS)
    # Equal predictions get the same rank, and therefore the same bin.
    bins = np.ceil(pd.Series(predicted).rank(pct=True) * n_bins)
    means = pd.DataFrame({"predicted": predicted, "observed": observed}).groupby(bins).mean().to_numpy()
    return means[:, 0], means[:, 1]


def plot_confusion_matrix(method: str, predictions: Predictions, labels: list[str]) -> ConfusionMatrix:
    """Plot the confusion matrix of `method`."""
    counts = multiclass_confusion_matrix(
        *predictions.prediction_tensors, predictions.n_classes, validate_args=False
    )
    has_short_labels = max(map(len, labels)) <= 3
    max_classes_in_grid_cell = 6 if has_short_labels else 2
    return ConfusionMatrix(
        "Confusion matrix",
        f"Rows are true classes, and columns are {method}'s predictions. Errors are orange.",
        labels,
        counts.tolist(),
        is_full_width=len(labels) > max_classes_in_grid_cell,
    )


def plot_top_misclassifications(method: str, predictions: Predictions, labels: list[str]) -> BarChart:
    """Plot the largest off-diagonal counts of the confusion matrix."""
    is_error = predictions.y_pred != predictions.y_true
    errors = pd.DataFrame({"y_true": predictions.y_true[is_error], "y_pred": predictions.y_pred[is_error]})
    bars = [
        Bar(f"{labels[y_true]} → {labels[y_pred]}", count, f"{count:,}", color=1)
        for (y_true, y_pred), count in errors.value_counts().head(MAX_CONFUSED_PAIRS).items()
    ]
    return BarChart(
        "Most frequent misclassifications",
        f"True class → predicted class. {method} misclassified {len(errors):,} of {len(is_error):,} rows.",
        bars,
    )


def plot_residuals(method: str, predictions: Predictions) -> Plot:
    """Plot the residuals of the first `MAX_RESIDUAL_POINTS` rows against their predictions."""
    y_pred = predictions.y_pred[:MAX_RESIDUAL_POINTS]
    residuals = predictions.y_true[:MAX_RESIDUAL_POINTS] - y_pred
    x_axis = Axis.from_values("prediction", y_pred)
    zero_line = Series([x_axis.low, x_axis.high], [0, 0], "dashed", "dark")
    return Plot(
        "Residuals",
        "Each point is a test row. A trend away from the dashed line indicates systematic error.",
        x_axis,
        Axis.from_values("target − prediction", residuals, 0),
        [zero_line, Series(y_pred, residuals, "scatter", 0, method)],
    )


def plot_error_distribution(predictions_by_model: PredictionsByModel) -> Plot:
    """Plot the empirical CDF of each model's absolute error, up to the 99th percentile."""
    levels = np.linspace(0, 0.99, 100)
    series = []
    for (name, predictions), color in zip(predictions_by_model.items(), MODEL_COLORS):
        quantiles = np.quantile(abs(predictions.y_true - predictions.y_pred), levels)
        series.append(Series(quantiles, levels, "line", color, name))
    return Plot(
        "Error distribution",
        "The empirical CDF of the absolute error on the test rows. Higher is better.",
        Axis.from_values("absolute error", 0, *(curve.x for curve in series)),
        Axis.from_unit_interval("fraction of rows"),
        series,
    )


def plot_forecast(result: Result) -> Plot:
    """Plot the target and the predictions over time, averaged in at most `MAX_FORECAST_POINTS` time bins."""
    timestamps = np.asarray(result.dataset.folds.timestamps)[result.test_indices]
    unique_timestamps, time_indices = np.unique(timestamps, return_inverse=True)
    n_bins = min(MAX_FORECAST_POINTS, len(unique_timestamps))
    bins = time_indices * n_bins // len(unique_timestamps)
    is_aggregated = n_bins < len(bins)

    predictions = result.get_pooled_predictions(result.method)
    lower, upper = result.conformal_predictions.T
    values = {"y_true": predictions.y_true, "y_pred": predictions.y_pred, "lower": lower, "upper": upper}
    means = pd.DataFrame(values).groupby(bins).mean()
    style: SeriesStyle = "line" if n_bins > 1 else "markers"
    series = [
        Series(means.index, means["y_pred"], style, 0, result.method),
        Series(means.index, means["y_true"], style, "dark", "actual"),
    ]
    caption = "The test rows in time order."
    # Averaged bounds are not a prediction interval for the mean, so an aggregated plot has none.
    if is_aggregated:
        caption += f" Each point is the mean of about {len(bins) / n_bins:.2g} rows."
    elif np.isfinite(result.conformal_predictions).all():
        series += [
            Series(means.index, means["lower"], "dashed", "gray", f"{COVERAGE:.0%} prediction interval"),
            Series(means.index, means["upper"], "dashed"),
        ]
    return Plot(
        "Actual and forecast",
        caption,
        _build_time_axis(result, bins, n_bins),
        Axis.from_values(str(result.data.y.name or "target"), *(curve.y for curve in series)),
        series,
        is_full_width=True,
    )


def _build_time_axis(result: Result, bins: np.ndarray, n_bins: int) -> Axis:
    """Build an axis over the time bins, labeled with timestamps, or with row indices if there are none."""
    if result.data.time is None:
        label = "row"
        values = result.test_indices
    else:
        label = "time"
        values = np.asarray(result.data.time)[result.test_indices]
    first_values = pd.Series(values).groupby(bins).first()
    tick_bins = [int(fraction * n_bins) for fraction in (0.1, 0.5, 0.9)]
    ticks = {float(index): format_value(first_values[index]) for index in tick_bins}
    return Axis(label, -0.5, n_bins - 0.5, ticks)
