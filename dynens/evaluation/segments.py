"""Segment analysis: the method's gain over a baseline on subsets of the test rows."""

from collections.abc import Callable
from math import nan
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dynens.data.names import suggest_name
from dynens.evaluation.significance import (
    MIN_EFFECTIVE_SAMPLE_SIZE,
    RELATIVE_TOLERANCE,
    TAIL_PROBABILITY,
    PairedPredictions,
    compute_effective_sample_size,
)
from dynens.metrics.scorer import Metric
from dynens.splits import draw_random_indices
from dynens.utils.checks import as_list

MAX_CANDIDATE_COLUMNS = 200
N_SELECTED_COLUMNS = 3
GAIN_CLIP_QUANTILES = (0.005, 0.995)

MAX_CATEGORIES = 6
N_QUANTILE_BINS = 4
MIN_SEGMENT_SAMPLES = 30

N_JACKKNIFE_BLOCKS = 20
# The test rows are subsampled so that a model's predictions have at most this many elements.
MAX_SCORED_ELEMENTS = 200_000
MIN_ELEMENTS_PER_SAMPLE = 4


def resolve_segment_columns(requested_names: Any, X: pd.DataFrame) -> list[Any]:
    """Return the distinct column labels of `X` that match `requested_names`, compared as strings."""
    labels_by_name = {str(label): label for label in X.columns}
    names = dict.fromkeys(map(str, as_list(requested_names)))
    for name in names:
        if name not in labels_by_name:
            hint = (
                suggest_name(name, list(labels_by_name)) if labels_by_name else "The table has no features."
            )
            raise ValueError(f"segments contains {name!r}, which is not a feature column. {hint}")
    return [labels_by_name[name] for name in names]


def assign_segments(column: pd.Series) -> pd.Series:
    """Return each row's segment as a categorical: a frequent value, or a quartile of numbers or dates.

    >>> assign_segments(pd.Series([*range(8), None])).cat.categories.tolist()
    ['0 to 1', '2 to 3', '4 to 5', '6 to 7', 'missing']
    """
    if column.dtype.kind in "iufMm" and column.nunique() > MAX_CATEGORIES:
        segments, labels = _split_by_quantile(column)
    else:
        segments, labels = _split_by_value(column)
    segments = segments.astype(object).fillna("missing")
    categories = list(dict.fromkeys([*labels, "other", "missing"]))
    return segments.astype(pd.CategoricalDtype(categories)).cat.remove_unused_categories()


def _split_by_quantile(column: pd.Series) -> tuple[pd.Series, list[str]]:
    """Return the label of each row's quantile bin, and the labels in ascending order."""
    quantile_levels = column.rank(method="min").sub(0.5).div(column.count())
    bins = np.ceil(quantile_levels * N_QUANTILE_BINS)
    bounds = column.groupby(bins).agg(["min", "max"])
    bounds = bounds.map(_choose_formatter(bounds.stack()))
    labels = {index: low if low == high else f"{low} to {high}" for index, (low, high) in bounds.iterrows()}
    return bins.map(labels), list(labels.values())


def _split_by_value(column: pd.Series) -> tuple[pd.Series, list[str]]:
    """Return each row's value as text, or "other" if it is infrequent, and the frequent values in order."""
    segments = column.map(_choose_formatter(column.dropna()), na_action="ignore").astype(object)
    labels = sorted(segments.value_counts().index[:MAX_CATEGORIES])
    if column.dtype.kind in "iuf":
        # The sort is stable, so this puts "9" before "10".
        labels.sort(key=len)
    return segments.where(segments.isin(labels) | segments.isna(), "other"), labels


def _choose_formatter(values: pd.Series) -> Callable[[Any], str]:
    """Return `format_value` for floats and dates that stay distinct when rounded, and otherwise `str`."""
    if values.dtype.kind in "fM" and values.map(format_value).nunique() == values.nunique():
        return format_value
    return str


def format_value(value: Any) -> str:
    """Format a timestamp as a date, and a float with about four significant digits."""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d}"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e10 else f"{value:.4g}"
    return str(value)


def select_segment_columns(X: pd.DataFrame, gains: np.ndarray) -> list[Any]:
    """Select the columns of `X` whose segments explain the most variance of the (n,) per-row `gains`.

    A column's score is its between-segment sum of squares, minus the value expected by chance.
    """
    gains = np.clip(gains, *np.quantile(gains, GAIN_CLIP_QUANTILES))
    centered_gains = pd.Series(gains - gains.mean())
    scores = {}
    for name, column in X.iloc[:, :MAX_CANDIDATE_COLUMNS].items():
        grouped_gains = centered_gains.groupby(assign_segments(column).cat.codes.to_numpy())
        segment_sizes = grouped_gains.size()
        if (segment_sizes >= MIN_SEGMENT_SAMPLES).sum() > 1:
            sum_of_squares = segment_sizes @ grouped_gains.mean() ** 2
            scores[name] = sum_of_squares - (grouped_gains.ngroups - 1) * gains.var()
    return sorted(scores, key=scores.__getitem__, reverse=True)[:N_SELECTED_COLUMNS]


def compute_segment_gains(
    X: pd.DataFrame, pair: PairedPredictions, metric: Metric, n_rejected_columns: int = 0
) -> pd.DataFrame:
    """Compute the gain on each segment of each column, with Bonferroni-corrected 95% confidence intervals.

    Args:
        n_rejected_columns: the number of other columns that a selection on the test rows rejected. Their
            segments count toward the correction.
    """
    max_samples = MAX_SCORED_ELEMENTS // max(pair.candidate.n_classes, MIN_ELEMENTS_PER_SAMPLE)
    sample_indices = np.sort(draw_random_indices(len(X), max_samples))
    segments_by_column = [(str(name), assign_segments(column)) for name, column in X.items()]
    n_segments = sum(len(segments.cat.categories) for _, segments in segments_by_column)
    n_tests = n_segments + n_rejected_columns * N_QUANTILE_BINS
    tail_probability = TAIL_PROBABILITY / max(n_tests, 1)

    records = []
    for name, segments in segments_by_column:
        for code, label in enumerate(segments.cat.categories):
            is_in_segment = segments.cat.codes.to_numpy() == code
            segment_pair = pair.select_rows(sample_indices[is_in_segment[sample_indices]])
            gain, margin = _compute_jackknife_interval(segment_pair, metric, tail_probability)
            records.append((name, label, int(is_in_segment.sum()), gain, gain - margin, gain + margin))
    table = pd.DataFrame(records, columns=["column", "segment", "rows", "gain", "low", "high"])
    return table.astype({"gain": float, "low": float, "high": float})


def _compute_jackknife_interval(
    pair: PairedPredictions, metric: Metric, tail_probability: float
) -> tuple[float, float]:
    """Compute the gain and its margin, by a jackknife that leaves out one block of groups at a time."""
    n_samples = len(pair.groups)
    if n_samples == 0:
        return nan, nan
    gain = pair.compute_gain(metric)
    if n_samples < MIN_SEGMENT_SAMPLES:
        return gain, nan
    if compute_effective_sample_size([pair], metric) < MIN_EFFECTIVE_SAMPLE_SIZE:
        return gain, nan

    unique_groups, group_indices = np.unique(pair.groups, return_inverse=True)
    n_groups = len(unique_groups)
    n_blocks = min(N_JACKKNIFE_BLOCKS, n_groups)
    block_ids = (draw_random_indices(n_groups, n_groups) % n_blocks)[group_indices]
    jackknife_gains = [
        pair.select_rows(np.flatnonzero(block_ids != block_id)).compute_gain(metric)
        for block_id in range(n_blocks)
    ]
    standard_error = np.sqrt((n_blocks - 1) * np.var(jackknife_gains))
    margin = float(stats.t.isf(tail_probability, n_blocks - 1) * standard_error)
    return gain, margin if margin > RELATIVE_TOLERANCE * abs(gain) else nan
