"""Summary tables, which are derived from the records of one suite: aggregates, speedups and gains."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

# A title and its table.
Table = tuple[str, pd.DataFrame]

ROW_KEYS = ["case", "variant", "dataset"]
GATE = "dynens gate"
STACKING = "dynens stacking"
FASTEST_PEER = "fastest peer"
# These methods weight every reference sample, so their speedups are summarized separately.
POTENTIAL_METHODS = ("rrc", "des_kl", "exponential", "logarithmic", "minimum_difference")


def pivot_means(frame: pd.DataFrame, row_keys: list[str], column_key: str) -> pd.DataFrame:
    """Return the mean `value` for each row and column, both in order of first appearance."""
    means = frame.groupby([*row_keys, column_key])["value"].mean().unstack(column_key)
    row_order = frame.set_index(row_keys).index.unique()
    return means.reindex(index=row_order, columns=frame[column_key].unique())


def compute_geometric_mean(values: pd.Series) -> float:
    """Return the geometric mean of the non-missing values, or NaN unless all of them are positive."""
    values = values.dropna()
    return float(np.exp(np.log(values).mean())) if (values > 0).all() else np.nan


def summarize_datasets(frame: pd.DataFrame) -> Iterator[Table]:
    """Aggregate each metric over the datasets, after averaging it over the seeds."""
    keys = ["case", "variant", "system", "metric"]
    dataset_means = frame.groupby([*keys, "dataset"], sort=False)["value"].mean()
    table = dataset_means.groupby(keys, sort=False).agg(
        n_datasets="count",
        mean="mean",
        geometric_mean=compute_geometric_mean,
        median="median",
        min="min",
        max="max",
        sum="sum",
    )
    yield "Aggregates over the datasets", table[table["n_datasets"] > 1]


def compute_speedups(frame: pd.DataFrame) -> pd.DataFrame:
    """Return each other system's duration divided by that of the system "dynens"."""
    durations = pivot_means(frame[frame["metric"].str.endswith("seconds")], [*ROW_KEYS, "metric"], "system")
    return durations.drop(columns="dynens").div(durations["dynens"], axis=0).dropna(how="all")


def summarize_speedups(frame: pd.DataFrame) -> Iterator[Table]:
    yield "Speedup of dynens over each other system", compute_speedups(frame)


def aggregate_speedups(speedups: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    groups = speedups.groupby(keys, sort=False)[FASTEST_PEER]
    return groups.agg(geometric_mean=compute_geometric_mean, min="min")


def summarize_knn(frame: pd.DataFrame) -> Iterator[Table]:
    speedups = compute_speedups(frame)
    speedups[FASTEST_PEER] = speedups.min(axis=1)
    yield "Speedup of dynens over each peer", speedups
    yield "Speedup over the fastest peer", aggregate_speedups(speedups.reset_index(), ["case", "variant"])


def summarize_classic(frame: pd.DataFrame) -> Iterator[Table]:
    # Each method has exactly one peer.
    speedups = compute_speedups(frame).min(axis=1).rename(FASTEST_PEER).reset_index()
    for metric, metric_speedups in speedups.groupby("metric", sort=False):
        values = metric_speedups.rename(columns={FASTEST_PEER: "value"})
        yield f"Speedup over the peer: {metric}", pivot_means(values, ["variant"], "dataset")
    families = dict.fromkeys(POTENTIAL_METHODS, "potential function") | {"neighbor_acc": "neighbor_acc"}
    speedups["family"] = speedups["variant"].map(lambda method: families.get(method, "other classic"))
    yield "Speedup by family of methods", aggregate_speedups(speedups, ["family", "metric"])


def summarize_accuracy(frame: pd.DataFrame) -> Iterator[Table]:
    """Compute the gains: 1 minus the geometric mean of a ratio over the datasets, averaged over the seeds."""
    frame = frame.assign(column=frame["case"] + ": " + frame["metric"].str.removesuffix("_ratio"))
    ratios = frame.groupby(["system", "column", "seed"], sort=False)["value"].agg(compute_geometric_mean)
    gains = pivot_means((100 * (1 - ratios)).reset_index(), ["system"], "column")
    yield "Gain over the best single learner, %", gains
    if not {GATE, STACKING} <= set(gains.index):
        return

    best_peer_gains = gains[~gains.index.str.startswith("dynens")].max()
    yield "Gain of the gate divided by the best peer's", gains.loc[[GATE]] / best_peer_gains

    losses = pivot_means(frame[frame["metric"] == "loss_ratio"], ["dataset", "case", "seed"], "system")
    log_ratios = np.log(losses[GATE] / losses[STACKING]).rename("value").reset_index()
    mean_excess = 100 * np.expm1(pivot_means(log_ratios, ["dataset"], "case"))
    yield "Loss of the gate above stacking's, %", mean_excess
    max_excess = 100 * np.expm1(log_ratios.groupby("case", sort=False)["value"].max())
    yield "Loss of the gate above stacking's, maximum over datasets and seeds, %", max_excess.to_frame("max")


def summarize_defaults(frame: pd.DataFrame) -> Iterator[Table]:
    losses = pivot_means(frame[frame["metric"] == "loss"], ["dataset"], "system")
    peer_losses = losses.drop(columns="dynens")
    peer_losses["best peer on each dataset"] = peer_losses.min(axis=1)
    ratios = peer_losses.rdiv(losses["dynens"], axis=0)
    columns = {
        "n_datasets_with_lower_loss": (ratios < 1).sum(),
        "n_datasets": ratios.count(),
        "median_reduction_percent": 100 * (1 - ratios.median()),
    }
    yield "Loss of dynens against each peer", pd.DataFrame(columns).rename_axis("peer")


SUMMARIES: dict[str, list[Callable[[pd.DataFrame], Iterator[Table]]]] = {
    "accuracy": [summarize_accuracy],
    "answers": [summarize_datasets],
    "classic": [summarize_classic],
    "contention": [summarize_datasets, summarize_speedups],
    "decisions": [summarize_datasets],
    "defaults": [summarize_datasets, summarize_defaults],
    "gpu": [summarize_speedups],
    "knn": [summarize_knn],
    "latency": [summarize_datasets],
    "messy": [summarize_datasets],
    "missing": [summarize_datasets],
    "published": [summarize_datasets],
    "speed": [summarize_speedups],
}
