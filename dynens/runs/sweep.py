"""Aggregation of many runs: the parameters that vary, scores over seeds, and ranks over datasets."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, sqrt
from pathlib import Path
from statistics import mode
from typing import Any, Self

import pandas as pd
from scipy.stats import studentized_range

from dynens.metrics.functions import LOSS_METRICS, METRICS
from dynens.runs.files import METRICS_FILE, RUN_FILE
from dynens.runs.run_directory import METRICS_FORMAT_VERSION
from dynens.runs.status import FINISHED
from dynens.utils.checks import check_choice

CONFIDENCE_LEVEL = 0.95

# Scores that agree to this many significant digits tie, so that rounding errors do not decide a rank.
TIE_DIGITS = 7

# The number of characters of a dataset's hash that its display name may include.
SHORT_HASH_LENGTH = 8

# The seed by which the runs that have none are grouped.
NO_SEED = -1

# Top-level config keys that do not define a variant.
IGNORED_KEYS = ("segments", "seed", "n_jobs", "cache_dir", "logger", "also", "experiment", "refit")

# Defaults of keys that 0.1.0 did not have. They are dropped, so that its runs match later ones.
IMPLICIT_DEFAULTS = {"bounds": "auto", "model.effort": "auto"}

# Keys of the `data` group that change the task but not the dataset's content.
TASK_KEYS = ("data.positive",)

# Config keys that are also the names of fixed columns in results.csv.
RESERVED_COLUMNS = ("metric", "run")


@dataclass
class Ranking:
    """The mean ranks of methods over datasets, with the Nemenyi test.

    Attributes:
        signed_scores: a row for each dataset and a column for each method. Higher is better.

    >>> Ranking(pd.DataFrame({"a": [0.9, 0.8], "b": [0.7, 0.8]})).mean_ranks.to_dict()
    {'a': 1.25, 'b': 1.75}
    """

    signed_scores: pd.DataFrame

    @cached_property
    def mean_ranks(self) -> pd.Series:
        """Each method's mean rank, best first. Tied methods get their average rank."""
        rounded_scores = self.signed_scores.map(lambda score: float(f"{score:.{TIE_DIGITS}g}"))
        return rounded_scores.rank(axis=1, ascending=False).mean().sort_values(kind="stable")

    @cached_property
    def critical_difference(self) -> float:
        """The smallest difference of two mean ranks that is significant at the 5% level."""
        n_datasets, n_methods = self.signed_scores.shape
        quantile = float(studentized_range.ppf(CONFIDENCE_LEVEL, n_methods, inf))
        return quantile * sqrt(n_methods * (n_methods + 1) / (12 * n_datasets))

    @property
    def tied_groups(self) -> list[tuple[float, float]]:
        """The lowest and highest mean rank of each maximal group with no significant differences."""
        ranks = self.mean_ranks.tolist()
        lowest_rank_by_end: dict[int, float] = {}
        for start, lowest_rank in enumerate(ranks):
            end = sum(rank - lowest_rank < self.critical_difference for rank in ranks) - 1
            if end > start:
                lowest_rank_by_end.setdefault(end, lowest_rank)
        return [(lowest_rank, ranks[end]) for end, lowest_rank in lowest_rank_by_end.items()]


@dataclass
class Run:
    """The results and the parameters of one finished run.

    Attributes:
        metrics: the content of metrics.json.
        params: the config as strings, by dotted key: `model`, `model.k`, `cv`. `model` is the method's name.
        dataset_id: equal for all runs on one dataset.
    """

    directory: Path
    metrics: dict[str, Any]
    params: dict[str, str]
    seed: int | None
    dataset_id: str

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read a run's files. Raise ValueError if they are missing or invalid."""
        try:
            metrics = json.loads((directory / METRICS_FILE).read_bytes())
            record = json.loads((directory / RUN_FILE).read_bytes())
            if metrics["format"] != METRICS_FORMAT_VERSION:
                raise ValueError(f"unsupported format {metrics['format']}")
            config = record.get("config", {})
            dataset_id = metrics["data"]["hash"]
            # `evaluate` records no config, so its runs are distinguished by their directory names.
            params = flatten_config(config or {"run": directory.name})
            params |= flatten_config(record.get("choices", {}))
            params["model"] = metrics["method"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot read the run's results ({error}). Run it again.") from None

        # A synthetic dataset is generated anew for each seed, but counts as one dataset.
        if "seed" in config.get("data", {}):
            dataset_id = json.dumps(config["data"] | {"seed": None, "positive": None}, sort_keys=True)
        params = {key: value for key, value in params.items() if _is_compared(key, value)}
        return cls(directory, metrics, params, config.get("seed"), dataset_id)

    @property
    def method(self) -> str:
        """The name of the run's primary method."""
        return self.metrics["method"]

    @property
    def data_hash(self) -> str:
        return self.metrics["data"]["hash"]

    def get_mean_score(self, model_name: str, metric: str) -> float | None:
        """Return a model's mean score, or None if it is undefined or the run did not compute `metric`."""
        return self.metrics["models"][model_name].get(metric, {}).get("mean")


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Return the leaves of a nested config as strings, by dotted key.

    >>> flatten_config({"cv": 5, "model": {"k": 7, "name": "ola"}, "tune": False})
    {'cv': '5', 'model.k': '7', 'model.name': 'ola', 'tune': 'false'}
    """
    params: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            params |= flatten_config(value, f"{prefix}{key}.")
        else:
            params[prefix + key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return params


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by `key(item)`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def find_differing_keys(runs: list[Run]) -> list[str]:
    """Return the config keys whose values are not the same in all `runs`."""
    keys = dict.fromkeys(key for run in runs for key in run.params)
    return [key for key in keys if _has_differing_values(runs, key)]


def build_dataset_names(runs: list[Run]) -> dict[str, str]:
    """Return a display name for each dataset ID: the file name, with a suffix if that is ambiguous."""
    names = {}
    first_runs = [dataset_runs[0] for dataset_runs in group_by(runs, lambda run: run.dataset_id).values()]
    for name, same_name_runs in group_by(first_runs, lambda run: run.metrics["data"]["name"]).items():
        keys = [key for key in find_differing_keys(same_name_runs) if key.startswith("data.")]
        suffixes = [
            " ".join(f"{key.removeprefix('data.')}={run.params.get(key)}" for key in keys)
            for run in same_name_runs
        ]
        for run, suffix in zip(same_name_runs, suffixes):
            # Equal parameters mean that the file was modified between the runs.
            if suffixes.count(suffix) > 1:
                suffix = f"{suffix} content {run.data_hash[:SHORT_HASH_LENGTH]}".strip()
            names[run.dataset_id] = f"{name} ({suffix})" if suffix else name
    return names


@dataclass
class Sweep:
    """A comparison of runs, by dataset and variant.

    A *variant* is a method together with the values of the parameters that vary, as in `ola model.k=7 cv=3`.

    Attributes:
        runs: oldest first. Of two runs with the same dataset, variant and seed, the later one is used.
        metric: used for the datasets on which it is defined. None: the metric that their runs used.
        include_baselines: whether the static baselines, which every run scores, are variants too.
    """

    runs: list[Run]
    metric: str | None = None
    include_baselines: bool = False

    def __post_init__(self) -> None:
        custom_metrics = {run.metrics["metric"] for run in self.runs} - set(METRICS)
        check_choice("metric", self.metric or "accuracy", (*METRICS, *sorted(custom_metrics)))
        self.dataset_names = build_dataset_names(self.runs)
        self.runs_by_dataset = group_by(self.runs, lambda run: self.dataset_names[run.dataset_id])
        self.metric_by_dataset = {
            name: self._select_metric(runs) for name, runs in self.runs_by_dataset.items()
        }
        if self.runs and self.metric and self.metric not in self.metric_by_dataset.values():
            raise ValueError(f"No run has a score for the metric {self.metric}. Omit --metric.")

    @cached_property
    def varying_keys(self) -> list[tuple[str, str | None]]:
        """The (key, config group choice) pairs whose value differs among the runs on some dataset.

        `model.k` is compared only among the runs of one method, because a different or missing `k` in
        another method follows from `model`. Differences between datasets, such as their targets or pools,
        are ignored.
        """
        pairs = []
        for dataset_runs in self.runs_by_dataset.values():
            for key in find_differing_keys(dataset_runs):
                identifies_dataset = _get_group(key) == "data" and key not in TASK_KEYS
                if key == "model" or identifies_dataset:
                    continue
                for choice, runs in group_by(dataset_runs, partial(_get_group_choice, key=key)).items():
                    if _has_differing_values(runs, key):
                        pairs.append((key, choice))
        return list(dict.fromkeys(pairs))

    def get_varying_params(self, run: Run) -> dict[str, str]:
        """Return the run's values of the parameters that vary."""
        return {
            key: run.params[key]
            for key, choice in self.varying_keys
            if key in run.params and choice == _get_group_choice(run, key)
        }

    @cached_property
    def scores(self) -> pd.DataFrame:
        """One row per dataset, variant and seed, with the columns `data`, `variant`, `seed` and `score`."""
        included_roles = ("method", "baseline") if self.include_baselines else ("method",)
        # A method in `also` has default parameters, so a run in which it is primary takes precedence.
        primary_variants = {(run.dataset_id, self._format_variant(run, run.method)) for run in self.runs}
        records = {}
        for run in self.runs:
            dataset_name = self.dataset_names[run.dataset_id]
            seed = NO_SEED if run.seed is None else run.seed
            # Unseeded runs are all distinct, and data.seed can vary while seed is fixed.
            replicate_id = run.directory if run.seed is None else run.data_hash
            for model_name, role in run.metrics["roles"].items():
                variant = self._format_variant(run, model_name)
                is_secondary = role in included_roles and (run.dataset_id, variant) not in primary_variants
                if model_name == run.method or is_secondary:
                    score = run.get_mean_score(model_name, self.metric_by_dataset[dataset_name])
                    records[dataset_name, variant, seed, replicate_id] = (dataset_name, variant, seed, score)
        scores = pd.DataFrame(records.values(), columns=["data", "variant", "seed", "score"])
        return scores.astype({"score": float})

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The `mean` and `std` of the score and the number of `seeds`, by dataset and variant, best first."""
        grouped_scores = self.scores.groupby(["data", "variant"])["score"]
        summary = grouped_scores.agg(mean="mean", std="std", seeds="count").reset_index()
        summary["metric"] = summary["data"].map(self.metric_by_dataset)
        sort_keys = summary.assign(signed_score=_negate_losses(summary["mean"], summary["metric"]))
        return summary.loc[sort_keys.sort_values(["data", "signed_score"], ascending=[True, False]).index]

    @cached_property
    def ranking(self) -> Ranking | None:
        """The ranking by mean score, over the datasets and seeds for which every variant has a score."""
        if self.scores["variant"].nunique() < 2:
            return None
        metrics = self.scores["data"].map(self.metric_by_dataset)
        scores = self.scores.assign(signed_score=_negate_losses(self.scores["score"], metrics))
        scores_by_seed = scores.groupby(["data", "seed", "variant"])["signed_score"].mean().unstack()
        complete_scores = scores_by_seed.dropna()
        if len(complete_scores) == 0:
            return None
        return Ranking(complete_scores.groupby("data").mean())

    @property
    def notes(self) -> list[str]:
        """Caveats about the comparison, as sentences."""
        notes = []
        ranked_datasets = [] if self.ranking is None else list(self.ranking.signed_scores.index)
        unranked_datasets = [name for name in self.runs_by_dataset if name not in ranked_datasets]
        if unranked_datasets and self.scores["variant"].nunique() > 1:
            names = ", ".join(unranked_datasets)
            notes.append(f"Not ranked, because no seed has a score for every method: {names}.")

        seed_sets = self.scores.dropna().groupby(["data", "variant"])["seed"].agg(frozenset)
        incomplete_datasets = [name for name in ranked_datasets if seed_sets[name].nunique() > 1]
        if incomplete_datasets:
            names = ", ".join(incomplete_datasets)
            notes.append(f"Ranked only on the seeds that have a score for every method: {names}.")

        varying_groups = {_get_group(key) for key, _ in self.varying_keys}
        if varying_groups & {"eval", "tune"}:
            notes.append("Runs that differ in eval or tune were scored on different rows.")
        if self.runs and all(run.metrics["eval"]["tune"] for run in self.runs):
            notes.append("tune=true: these are validation scores. The test rows were not used.")
        return notes

    def to_frame(self) -> pd.DataFrame:
        """Return the content of results.csv: a row for each run, model and metric."""
        records = []
        for run in self.runs:
            run_columns = {
                "run": str(run.directory),
                "status": FINISHED,
                "data": self.dataset_names[run.dataset_id],
                "data_hash": run.data_hash,
                "seed": "" if run.seed is None else str(run.seed),
                "method": run.method,
            }
            params = self.get_varying_params(run)
            run_columns |= {_get_column_name(key): params.get(key, "") for key, _ in self.varying_keys}
            roles = run.metrics["roles"]
            records += [
                run_columns | {"model": name, "role": roles[name], "metric": metric, "value": score["mean"]}
                for name, scores in run.metrics["models"].items()
                for metric, score in scores.items()
                if score["mean"] is not None
            ]
        return pd.DataFrame(records)

    def _format_variant(self, run: Run, model_name: str) -> str:
        """Return the variant's name. The `model.` parameters apply only to the run's primary method."""
        assignments = [
            f"{key}={value}"
            for key, value in self.get_varying_params(run).items()
            if model_name == run.method or not key.startswith("model.")
        ]
        return " ".join([model_name, *assignments])

    def _select_metric(self, runs: list[Run]) -> str:
        """Return `self.metric` if any of `runs` has that score, or else their most common metric."""
        if self.metric and any(run.get_mean_score(run.method, self.metric) is not None for run in runs):
            return self.metric
        return mode(run.metrics["metric"] for run in runs)


def _is_compared(key: str, value: str) -> bool:
    return _get_group(key) not in IGNORED_KEYS and key != "data.seed" and IMPLICIT_DEFAULTS.get(key) != value


def _has_differing_values(runs: list[Run], key: str) -> bool:
    return len({run.params.get(key) for run in runs}) > 1


def _get_group(key: str) -> str:
    """Return the first component of a dotted key."""
    return key.partition(".")[0]


def _get_group_choice(run: Run, key: str) -> str | None:
    """Return the run's choice in the config group that `key` belongs to, or None for a top-level key."""
    return run.params.get(_get_group(key)) if "." in key else None


def _get_column_name(key: str) -> str:
    return f"{key}_setting" if key in RESERVED_COLUMNS else key


def _negate_losses(scores: pd.Series, metrics: pd.Series) -> pd.Series:
    """Negate the scores whose metric is a loss, so that higher is always better."""
    return scores.mask(metrics.isin(LOSS_METRICS), -scores)
