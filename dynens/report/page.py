"""Builds the content of report.html, which templates/report.html lays out."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from dynens.evaluation.batch_scoring import N_FRONTIER_BUDGETS as N_FRONTIER_BUDGETS
from dynens.evaluation.result import Result
from dynens.evaluation.significance import classify_interval
from dynens.evaluation.split import Curves
from dynens.evaluation.verdict import PERCENTAGE_METRICS, format_estimate
from dynens.metrics.functions import LOSS_METRICS, format_metric_name
from dynens.report.diagnostics import plot_diagnostics
from dynens.report.figures import PALETTE_SIZE, Axis, Color, Plot, Series, SeriesStyle
from dynens.report.scores import build_score_table, describe_protocol
from dynens.report.text import render_template
from dynens.report.weight_plots import plot_weights
from dynens.utils import VERSION

MAX_TRAINING_PLOTS = 6
MAX_TRAINING_CURVE_POINTS = 300
# The legend label and the color of each logged loss.
LOSS_STYLES: dict[str, tuple[str, Color]] = {
    "valid_loss": ("validation", 0),
    "train_loss": ("training", "dark"),
}


@dataclass
class SegmentGain:
    """One segment's row in the forest plot. `gain`, `low` and `high` are NaN where undefined."""

    label: str
    n_samples: int
    gain: float
    low: float
    high: float
    outcome: str
    formatted_gain: str


def write_report(result: Result, path: Path) -> None:
    """Write the report on `result` to `path`, as a self-contained HTML page."""
    all_metrics = dict.fromkeys([*result.summary_metrics, *result.table.columns])
    metrics = [metric for metric in all_metrics if result.table[metric].notna().any()]
    scores = build_score_table(result, metrics)
    all_scores = build_score_table(result, metrics, truncate=False) if scores.n_omitted_learners else None
    intervals = [comparison for comparison in result.comparisons if np.isfinite(comparison.low)]
    segment_bounds = result.segments[["gain", "low", "high"]].to_numpy()
    render_template(
        "report.html",
        path,
        method=result.method,
        metric=result.metric,
        is_percentage_metric=result.metric in PERCENTAGE_METRICS,
        n_learners=len(result.learners),
        advice=result.advice,
        verdict_details=result.verdict.removeprefix(result.advice),
        comparisons=result.comparisons,
        intervals=intervals,
        interval_limit=_compute_axis_limit(
            np.array([[interval.low, interval.high] for interval in intervals])
        ),
        scores=scores,
        all_scores=all_scores,
        roles=result.roles,
        protocol=describe_protocol(result),
        loss_metrics=[metric for metric in metrics if metric in LOSS_METRICS],
        notes=result.notes,
        cost_plot=plot_score_against_cost(result) if result.has_costs else None,
        segments=group_segment_gains(result),
        segment_limit=_compute_axis_limit(segment_bounds),
        has_automatic_segments=result.segment_columns is None,
        weight_plots=plot_weights(result),
        diagnostics=plot_diagnostics(result),
        training_plots=plot_training_curves(result.split_results[0].curves),
        data_summary=result.data.get_summary(),
        data_description=result.data.describe(),
        data_notes=result.data.notes,
        version=VERSION,
    )


def _compute_axis_limit(values: np.ndarray) -> float:
    """Compute the positive limit of an axis that is symmetric about zero and contains `values`."""
    return float(np.nan_to_num(abs(values)).max(initial=0)) or 1.0


def group_segment_gains(result: Result) -> dict[str, list[SegmentGain]]:
    """Return the rows of `result.segments`, formatted and grouped by column name."""
    gains_by_column = defaultdict(list)
    for row in result.segments.itertuples():
        gain_text, low_text, high_text = format_estimate(row.gain, row.low, row.high, result.metric)
        formatted_gain = f"{gain_text} ({low_text} to {high_text})" if np.isfinite(row.low) else gain_text
        outcome = classify_interval(row.low, row.high)
        gains_by_column[row.column].append(
            SegmentGain(row.segment, row.rows, row.gain, row.low, row.high, outcome, formatted_gain)
        )
    return gains_by_column


def plot_score_against_cost(result: Result) -> Plot:
    """Plot the cascade's cost-score frontier, its operating point and each learner."""
    metric = result.metric
    split_frontiers = np.concatenate(
        [np.asarray(split_result.frontier) for split_result in result.split_results]
    )
    frontier = pd.DataFrame(split_frontiers, columns=["cost", "score"])
    # Average each budget over the splits.
    frontier = frontier.groupby(frontier.index % N_FRONTIER_BUDGETS).mean().dropna()
    table = result.table[["cost", metric]].dropna()
    operating_point = table[table.index == result.method]
    series = [
        Series(operating_point["cost"], operating_point[metric], "markers", "dark", "operating point"),
        Series(frontier["cost"], frontier["score"], "line", "dark", result.method),
    ]

    # The best learners each get a color and a legend entry.
    learners = table[table.index.isin(result.learners)].sort_values(metric, ascending=metric in LOSS_METRICS)
    for color, (name, (cost, score)) in enumerate(learners[:PALETTE_SIZE].iterrows()):
        series.append(Series([cost], [score], "markers", color, str(name)))
    other_learners = learners[PALETTE_SIZE:]
    if len(other_learners):
        series.append(
            Series(other_learners["cost"], other_learners[metric], "markers", "gray", "other learners")
        )

    # An axis needs at least one value, also when the metric is undefined for every model.
    y_values = [curve.y for curve in series]
    if table.empty:
        y_values.append([0])
    return Plot(
        "Score against cost",
        "The test score of the cascade at different budgets, and of each learner.",
        Axis.from_values("mean cost per row", [0], *(curve.x for curve in series)),
        Axis.from_values(format_metric_name(metric), *y_values),
        series,
        is_full_width=True,
    )


def plot_training_curves(curves: Curves) -> list[Plot]:
    """Return one plot for each network that logged `<network>/train_loss` or `<network>/valid_loss`."""
    series_by_network = defaultdict(list)
    for key, history in curves.items():
        network, _, loss_name = key.rpartition("/")
        if loss_name not in LOSS_STYLES:
            continue
        steps, losses = _extract_last_fit(history).T
        if len(steps):
            label, color = LOSS_STYLES[loss_name]
            style: SeriesStyle = "line" if len(steps) > 1 else "markers"
            series_by_network[network].append(Series(steps, losses, style, color, label))
    return [
        Plot(
            network,
            "The loss during training, on the first split. Lower is better.",
            Axis.from_values("step", *(curve.x for curve in series)),
            Axis.from_values("loss", *(curve.y for curve in series)),
            series,
        )
        for network, series in list(series_by_network.items())[-MAX_TRAINING_PLOTS:]
    ]


def _extract_last_fit(history: list[tuple[int, float]]) -> np.ndarray:
    """Return the (n, 2) steps and finite losses of the last fit in `history`, downsampled.

    Fits on inner folds are logged under the same key before the final fit. Each fit restarts the step count.
    """
    points = np.array(history, dtype=float)
    start_indices = np.flatnonzero(np.diff(points[:, 0], prepend=np.inf) <= 0)
    points = points[start_indices[-1] :]
    points = points[np.isfinite(points[:, 1])]
    stride = len(points) // MAX_TRAINING_CURVE_POINTS + 1
    return points[::stride]
