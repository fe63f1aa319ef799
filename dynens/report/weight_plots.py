"""Plots of the method's weights: the top learner over two features, mean weights and feature importance."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse

from dynens.evaluation.result import Result
from dynens.preprocessing.encoding import TableEncoder
from dynens.report.figures import PALETTE_SIZE, Axis, Bar, BarChart, Color, Figure, Plot, Series
from dynens.report.text import format_percent
from dynens.splits import draw_random_indices

MAX_SAMPLES = 3_000
MAX_BARS = 8
N_SCATTER_LAYERS = 10

# Weights that deviate less than this from their mean count as constant.
MIN_WEIGHT_DEVIATION = 1e-3
# A feature that explains a smaller fraction of the weights' variance gets no bar.
MIN_EXPLAINED_VARIANCE = 0.01
# If one learner has the largest weight on a larger fraction of the rows, the plot would have a single color.
MAX_TOP_LEARNER_FRACTION = 0.95
# The plot's axes are the best pair among this many of the most important features.
MAX_AXIS_CANDIDATES = 12

# The learner index of a row on which several learners have the largest weight.
TIE_INDEX = -1
WEIGHT_TIE_TOLERANCE = 1e-9

N_QUANTILE_BINS = 8
MAX_CATEGORIES = 12
MAX_JITTER = 0.38
UNIT_AXIS_LIMITS = (-0.02, 1.02)


@dataclass
class BinnedFeature:
    """A feature column, binned to measure its importance and mapped to plot coordinates.

    Attributes:
        bins: (n,) the index of each row's quantile bin or category. -1 for a missing continuous value.
        coordinates: (n,) each row's value on `axis`. NaN for a missing continuous value.
    """

    bins: np.ndarray
    coordinates: np.ndarray
    axis: Axis


@dataclass
class WeightPlots:
    """The report's section on the weights. `note` lists a gate's components, and explains a missing plot."""

    figures: list[Figure]
    note: str = ""


def plot_weights(result: Result) -> WeightPlots:
    """Plot the method's mean weights and, if they vary by row, how they depend on the features."""
    split_components = [split_result.selected_components for split_result in result.split_results]
    is_gate = split_components[0] is not None
    if not is_gate:
        return _plot_weights_by_feature(result)

    split_counts = Counter(name for components in split_components for name in components or ())
    if not split_counts:
        return _plot_mean_weights_only(
            result,
            "The gate selected no dynamic component and fell back to stacking, so its weights are static.",
        )
    n_splits = len(split_components)
    descriptions = [
        name if count == n_splits else f"{name} (in {count} of {n_splits} splits)"
        for name, count in split_counts.items()
    ]
    plots = _plot_weights_by_feature(result)
    note = f"In addition to a static blend, the gate selected {'; and '.join(descriptions)}. {plots.note}"
    return WeightPlots(plots.figures, note.strip())


def _plot_mean_weights_only(result: Result, note: str) -> WeightPlots:
    return WeightPlots([plot_mean_weights(result, learner_colors={})], note)


def _plot_weights_by_feature(result: Result) -> WeightPlots:
    # Some protocols test a row several times, so sample from each row's first occurrence.
    _, first_indices = np.unique(result.test_indices, return_index=True)
    sample_indices = first_indices[draw_random_indices(len(first_indices), MAX_SAMPLES)]
    centered_weights = _center_weights(result, sample_indices)
    if abs(centered_weights).max() < MIN_WEIGHT_DEVIATION:
        return _plot_mean_weights_only(result, f"The weights of {result.method} are the same on every row.")

    features = {}
    for name, column in _build_feature_frame(result, result.test_indices[sample_indices]).items():
        feature = build_feature(str(name), column)
        if feature is not None:
            features[name] = feature
    if not features:
        note = "The weights vary by row, but there are no feature columns to plot them against."
        return _plot_mean_weights_only(result, note)

    importances = pd.Series(
        [compute_explained_variance(centered_weights, feature) for feature in features.values()],
        index=list(features),
    ).sort_values(ascending=False, kind="stable")
    x, y, axes_caption = _select_axes(centered_weights, features, list(importances.index))

    weights = result.weights[sample_indices]
    top_learners, color_caption = _find_top_learners(weights, centered_weights, result.learners)
    frequent_learners = pd.Series(top_learners[top_learners != TIE_INDEX]).value_counts().index[:PALETTE_SIZE]
    learner_colors = {learner_index: color for color, learner_index in enumerate(frequent_learners)}

    caption = f"{color_caption} {axes_caption}"
    missing_fraction = np.isnan(x.coordinates + y.coordinates).mean()
    if missing_fraction:
        caption += f" Rows with a missing value ({format_percent(missing_fraction)}) are omitted."
    series = _build_scatter_series(x, y, top_learners, learner_colors, result.learners)
    scatter_plot = Plot("Top-weighted learner", caption, x.axis, y.axis, series, is_full_width=True)
    return WeightPlots(
        [scatter_plot, plot_mean_weights(result, learner_colors), _plot_importances(importances)]
    )


def plot_mean_weights(result: Result, learner_colors: dict[int, int]) -> BarChart:
    """Plot the mean weight of each learner and of each auxiliary learner. The bars sum to one.

    Args:
        learner_colors: palette indices by learner index. Other learners are gray.
    """
    n_samples = len(result.weights)
    # `result.weights` sums to one over the pool, so scale it by the weight that the pool has in total.
    pool_weight = 1 - sum(result.auxiliary_weights.values(), np.zeros(n_samples))
    mean_weights = pool_weight @ result.weights / n_samples
    ranked_indices = np.argsort(-mean_weights, kind="stable").tolist()
    # A single remaining learner gets its own bar, instead of "1 other learners".
    n_bars = len(ranked_indices) if len(ranked_indices) <= MAX_BARS + 1 else MAX_BARS

    bars = [
        _build_percent_bar(result.learners[index], mean_weights[index], learner_colors.get(index, "gray"))
        for index in ranked_indices[:n_bars]
    ]
    other_indices = ranked_indices[n_bars:]
    if other_indices:
        label = f"{len(other_indices):,} other learners"
        bars.append(_build_percent_bar(label, mean_weights[other_indices].sum(), "gray"))
    for name, weights in result.auxiliary_weights.items():
        bars.append(_build_percent_bar(name, weights.mean(), "dark"))

    caption = f"Each learner's weight in {result.method}'s predictions, averaged over the test rows."
    if result.auxiliary_weights:
        caption += " Dark bars are auxiliary learners, which are not in the pool."
    return BarChart("Mean weight", caption, bars)


def _plot_importances(importances: pd.Series) -> BarChart:
    bars = [
        _build_percent_bar(name, importance, "dark")
        for name, importance in importances.items()
        if importance >= MIN_EXPLAINED_VARIANCE
    ]
    if bars:
        caption = "The fraction of the weights' variance that each feature explains alone (adjusted R²)."
    else:
        caption = f"No single feature explains {MIN_EXPLAINED_VARIANCE:.0%} or more of the weights' variance."
    return BarChart("Feature importance for the weights", caption, bars[:MAX_BARS])


def _build_percent_bar(label: str, fraction: float, color: Color) -> Bar:
    return Bar(label, fraction, format_percent(fraction), color)


def _center_weights(result: Result, indices: np.ndarray) -> np.ndarray:
    """Return `result.weights[indices]` minus the mean weights of each row's split.

    Centering by split removes the variation between fits, which a static method has too.
    """
    weights = result.weights[indices]
    # A leave-one-out split has a single row or group, so centering by split would give zeros.
    if result.protocol.name == "loo":
        is_static = result.roles[result.method] == "baseline"
        return np.zeros_like(weights) if is_static else weights - weights.mean(axis=0)
    split_ends = np.cumsum([len(split_result.weights) for split_result in result.split_results])
    split_means = np.stack([split_result.weights.mean(axis=0) for split_result in result.split_results])
    return weights - split_means[np.searchsorted(split_ends, indices, side="right")]


def _build_feature_frame(result: Result, indices: np.ndarray) -> pd.DataFrame:
    """Return the features at `indices`, with string column names. Sparse input is reduced to components."""
    if sparse.issparse(result.dataset.X):
        X = result.dataset.X[indices]
        encoder = TableEncoder().fit(X)
        return pd.DataFrame(encoder.transform(X), columns=encoder.get_source_columns())
    frame = result.data.X.iloc[indices]
    names = [name if isinstance(name, str) else f"column {name}" for name in frame.columns]
    return frame.set_axis(names, axis="columns")


def _find_top_learners(
    weights: np.ndarray, centered_weights: np.ndarray, learners: list[str]
) -> tuple[np.ndarray, str]:
    """Return the (n,) index of the learner that colors each row, or `TIE_INDEX`, and a caption."""
    is_largest = weights >= weights.max(axis=1, keepdims=True) - WEIGHT_TIE_TOLERANCE
    top_learners = np.where(is_largest.sum(axis=1) == 1, is_largest.argmax(axis=1), TIE_INDEX)
    dominant_index = int(weights.mean(axis=0).argmax())
    dominant_fraction = np.mean(top_learners == dominant_index)
    if dominant_fraction <= MAX_TOP_LEARNER_FRACTION:
        return top_learners, "Each point is a test row, colored by the learner with the largest weight."
    caption = (
        f"{learners[dominant_index]} has the largest weight on {format_percent(dominant_fraction)} of the "
        "test rows, so each point is colored by the learner whose weight most exceeds its mean."
    )
    return centered_weights.argmax(axis=1), caption


def _select_axes(
    centered_weights: np.ndarray, features: dict[str, BinnedFeature], ranked_names: list[str]
) -> tuple[BinnedFeature, BinnedFeature, str]:
    """Return the x feature, the y feature and a caption.

    Args:
        features: in column order.
        ranked_names: the keys of `features`, by decreasing importance.
    """
    if len(features) == 1:
        [x] = features.values()
        n_samples = len(centered_weights)
        y = BinnedFeature(np.zeros(n_samples), np.linspace(0, 1, n_samples), Axis("", *UNIT_AXIS_LIMITS, {}))
        return x, y, "There is only one feature, so the vertical axis is jitter."
    if len(features) == 2:
        x, y = features.values()
        return x, y, ""
    candidates = [features[name] for name in ranked_names[:MAX_AXIS_CANDIDATES]]
    x, y = max(
        combinations(candidates, 2), key=lambda pair: compute_explained_variance(centered_weights, *pair)
    )
    return x, y, "The axes are the two features that jointly explain the most variance of the weights."


def _build_scatter_series(
    x: BinnedFeature,
    y: BinnedFeature,
    top_learners: np.ndarray,
    learner_colors: dict[int, int],
    learners: list[str],
) -> list[Series]:
    """Build the scatter series in interleaved layers, so that no color hides the others in dense regions."""
    groups: list[tuple[str, Color, np.ndarray]] = [
        (learners[index], color, top_learners == index) for index, color in learner_colors.items()
    ]
    is_uncolored = ~np.isin(top_learners, list(learner_colors))
    is_tie = top_learners == TIE_INDEX
    uncolored_labels = []
    if (is_uncolored & ~is_tie).any():
        uncolored_labels.append("another learner")
    if is_tie.any():
        uncolored_labels.append("a tie")
    if uncolored_labels:
        groups.append((" or ".join(uncolored_labels), "gray", is_uncolored))

    is_finite = np.isfinite(x.coordinates + y.coordinates)
    layers = []
    for layer_index in range(N_SCATTER_LAYERS):
        for label, color, mask in groups:
            indices = np.flatnonzero(mask & is_finite)[layer_index::N_SCATTER_LAYERS]
            series = Series(x.coordinates[indices], y.coordinates[indices], "scatter", color)
            if layer_index == 0:
                series.label = label
                series.annotation = format_percent(mask.mean())
            layers.append(series)
    return layers


def compute_explained_variance(weights: np.ndarray, *features: BinnedFeature) -> float:
    """Compute the fraction of the variance of the (n, M) `weights` that the features' joint bins explain.

    This is the adjusted R² of predicting each row's weights by the mean of its bin, clipped at zero.
    """
    # A feature has up to MAX_CATEGORIES bins, one for other values and one for missing values.
    grid_shape = [MAX_CATEGORIES + 2] * len(features)
    joint_bins = np.ravel_multi_index([feature.bins + 1 for feature in features], grid_shape)
    _, bin_indices, bin_sizes = np.unique(joint_bins, return_inverse=True, return_counts=True)
    n_samples = len(weights)
    n_bins = len(bin_sizes)
    centered_weights = weights - weights.mean(axis=0)
    total_sum_of_squares = np.square(centered_weights).sum()
    if n_samples < 2 * n_bins or total_sum_of_squares == 0:
        return 0.0
    bin_membership = sparse.coo_array((np.ones(n_samples), (bin_indices, np.arange(n_samples))))
    bin_sums = bin_membership @ centered_weights
    residual_sum_of_squares = total_sum_of_squares - (np.square(bin_sums) / bin_sizes[:, None]).sum()
    unexplained_fraction = residual_sum_of_squares / total_sum_of_squares
    return max(0.0, 1 - unexplained_fraction * (n_samples - 1) / (n_samples - n_bins))


def build_feature(name: str, column: pd.Series) -> BinnedFeature | None:
    """Bin a column. Return None if it is constant, or if it is text in which no value repeats."""
    if column.dtype.kind == "f":
        column = column.where(~column.isin([np.inf, -np.inf]))
    if column.dtype.kind in "iufM" and column.nunique() > MAX_CATEGORIES:
        return _build_continuous_feature(name, column)
    return _build_categorical_feature(name, column)


def _build_continuous_feature(name: str, column: pd.Series) -> BinnedFeature:
    """Bin by quantile. Dates and heavy-tailed numbers are plotted by rank, and other numbers by value."""
    ranks = column.rank(pct=True).to_numpy(dtype=float, na_value=np.nan)
    bins = np.nan_to_num(np.ceil(ranks * N_QUANTILE_BINS), nan=0).astype(int) - 1

    is_datetime = column.dtype.kind == "M"
    if not is_datetime:
        values = column.to_numpy(dtype=float, na_value=np.nan)
        minimum, lower_decile, upper_decile, maximum = np.nanquantile(values, [0, 0.1, 0.9, 1])
        has_light_tails = upper_decile - lower_decile > (maximum - minimum) / 4
        if has_light_tails:
            is_integral = np.nansum(values % 1) == 0
            coordinates = _add_jitter(name, values) if is_integral else values
            axis = Axis.from_values(name, [np.nanmin(coordinates), np.nanmax(coordinates)])
            return BinnedFeature(bins, coordinates, axis)

    tick_levels = [0.1, 0.5, 0.9] if is_datetime else [0.02, 0.25, 0.5, 0.75, 0.98]
    ticks = {
        level: f"{value:%Y-%m-%d}" if is_datetime else _format_tick(value)
        for level, value in column.quantile(tick_levels, interpolation="nearest").items()
    }
    coordinates = column.rank(method="first", pct=True).to_numpy(dtype=float, na_value=np.nan)
    return BinnedFeature(bins, coordinates, Axis(f"{name} (by rank)", *UNIT_AXIS_LIMITS, ticks))


def _build_categorical_feature(name: str, column: pd.Series) -> BinnedFeature | None:
    """Give each frequent value a bin, and all other values one more. Return None if there is only one bin."""
    is_numeric = column.dtype.kind in "iuf"
    values = column if is_numeric else column.map(str, na_action="ignore").astype(object)
    counts = values.value_counts()
    if not is_numeric:
        counts = counts[counts > 1]
    categories = counts.index[:MAX_CATEGORIES].sort_values()
    bins = categories.get_indexer(values)
    labels = [_format_tick(category) if is_numeric else category for category in categories]
    is_other = bins < 0
    if is_other.any():
        bins[is_other] = len(labels)
        labels.append("missing" if values[is_other].isna().all() else "other")
    if len(labels) < 2:
        return None
    axis = Axis(name, -0.5, len(labels) - 0.5, dict(enumerate(labels)))
    return BinnedFeature(bins, _add_jitter(name, bins), axis)


def _add_jitter(name: str, values: np.ndarray) -> np.ndarray:
    """Add uniform noise to integers, against overplotting. `name` seeds it, so two axes are uncorrelated."""
    rng = np.random.default_rng(list(name.encode(errors="replace")))
    return values + rng.uniform(-MAX_JITTER, MAX_JITTER, len(values))


def _format_tick(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"
