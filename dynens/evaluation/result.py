"""The result of an evaluation, aggregated over its splits."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite, isnan, nan
from typing import Any

import numpy as np
import pandas as pd

from dynens.data.table import Table
from dynens.estimators import DynamicEnsemble
from dynens.evaluation.config import COVERAGE
from dynens.evaluation.protocols import Protocol
from dynens.evaluation.segments import compute_segment_gains
from dynens.evaluation.significance import Comparison, PairedPredictions, estimate_gain
from dynens.evaluation.split import SplitResult
from dynens.evaluation.verdict import (
    COMPARED_ROLES,
    NEAR_DUPLICATE_WARNING_THRESHOLD,
    TIE_TOLERANCE,
    Leaderboard,
    describe_caveats,
    describe_comparisons,
    describe_near_duplicates,
    format_advice,
)
from dynens.fusion import BASELINES
from dynens.metrics.functions import (
    LOSS_METRICS,
    METRICS_BY_TASK,
    ORACLE_METRICS,
    Predictions,
    compute_oracle_predictions,
)
from dynens.metrics.scorer import Metric
from dynens.splits import Split
from dynens.validation.alignment import format_in_sample_warning
from dynens.validation.dataset import Dataset

MAX_LISTED_CLASSES = 10


@dataclass(repr=False)
class Result:
    """The result of `evaluate`. Print it to see the score table and the verdict.

    `table` holds each model's mean scores, and `scores` those of every split. `verdict` recommends a model,
    and `comparisons` holds its significance tests. `predictions` has a row for each test row, and `segments`
    breaks down the gain by segment.

    Attributes:
        data: the input table.
        dataset: the validated data that was split and fitted.
        protocol: the train/test splitting strategy.
        splits: the training indices and the test indices of each split.
        split_results: the predictions and the selected baselines of each split.
        method: the name of the method under test.
        scorer: the metric that selects the baselines and decides the verdict. `metric` is its name.
        model: the fitted model, or None if none was retained.
        is_tuning: whether the test set was excluded, so that the scores are validation scores.
        extra_notes: messages from the run, which `notes` begins with.
        fit_counts: the number of learners that were "fitted" in this run, and that were "cached".
        segment_columns: the columns for `segments`. None selects them automatically.
    """

    data: Table
    dataset: Dataset
    protocol: Protocol
    splits: list[Split]
    split_results: list[SplitResult]
    method: str
    scorer: Metric
    model: DynamicEnsemble | None = None
    is_tuning: bool = False
    extra_notes: list[str] = field(default_factory=list)
    fit_counts: Counter[str] = field(default_factory=Counter)
    segment_columns: list[Any] | None = None

    def __repr__(self) -> str:
        score_table = self.table[self.summary_metrics].to_string(na_rep="n/a")
        return "\n".join([self.data.describe(), score_table, *self.notes, self.verdict])

    # Models and classes

    @property
    def metric(self) -> str:
        """The name of the metric that decides the verdict."""
        return self.scorer.name

    @property
    def learners(self) -> list[str]:
        """The names of the learners, in pool order."""
        return self.split_results[0].learner_names

    @property
    def roles(self) -> dict[str, str]:
        """The role of each row of `table`: "learner", "baseline", "method", "member" or "oracle".

        A "member" is an auxiliary learner that the method fitted in every split.
        """
        first_split = self.split_results[0]
        auxiliary_names = [
            name
            for name in first_split.auxiliary_predictions
            if all(name in split_result.auxiliary_predictions for split_result in self.split_results)
        ]
        non_method_roles = (
            dict.fromkeys(BASELINES, "baseline")
            | dict.fromkeys(self.learners, "learner")
            | dict.fromkeys(auxiliary_names, "member")
            | {"oracle": "oracle"}
        )
        names = [*first_split.predictions, *auxiliary_names, "oracle"]
        return {name: non_method_roles.get(name, "method") for name in names}

    @property
    def labels(self) -> list[Any]:
        """The class labels. Empty in regression."""
        return [] if self.dataset.classes is None else self.dataset.classes.tolist()

    @property
    def positive_class(self) -> Any:
        """The positive class in binary classification, and otherwise None."""
        predictions = self.split_results[0].predictions[self.method]
        return self.labels[predictions.positive_index] if predictions.n_classes == 2 else None

    @property
    def has_costs(self) -> bool:
        """Whether the method is a cascade, so that each model has a cost."""
        return self.split_results[0].frontier is not None

    # Predictions for the test rows

    @cached_property
    def test_indices(self) -> np.ndarray:
        """The test indices of all splits, concatenated. They index `dataset`."""
        return np.concatenate([test for _, test in self.splits])

    def get_pooled_predictions(self, name: str) -> Predictions:
        """Return the predictions of the model `name` for `test_indices`."""
        return Predictions.concatenate(self._get_split_predictions(name))

    def _get_split_predictions(self, name: str) -> list[Predictions]:
        if name == "oracle":
            return [
                compute_oracle_predictions([split_result.predictions[learner] for learner in self.learners])
                for split_result in self.split_results
            ]
        return [
            (split_result.auxiliary_predictions | split_result.predictions)[name]
            for split_result in self.split_results
        ]

    @cached_property
    def weights(self) -> np.ndarray:
        """(n, M) the method's weights for `test_indices`."""
        return np.concatenate([split_result.weights for split_result in self.split_results])

    @cached_property
    def auxiliary_weights(self) -> dict[str, np.ndarray]:
        """(n,) the weights of each auxiliary learner for `test_indices`. Zero in a split without it."""
        names = dict.fromkeys(
            name for split_result in self.split_results for name in split_result.auxiliary_weights
        )
        weights_by_name = {}
        for name in names:
            split_weights = [
                split_result.auxiliary_weights.get(name, np.zeros(len(split_result.weights)))
                for split_result in self.split_results
            ]
            weights_by_name[name] = np.concatenate(split_weights)
        return weights_by_name

    @cached_property
    def conformal_predictions(self) -> np.ndarray:
        """The method's (n, 2) prediction intervals or (n, C) prediction sets for `test_indices`."""
        return np.concatenate(
            [np.asarray(split_result.conformal_predictions) for split_result in self.split_results]
        )

    @property
    def predictions(self) -> pd.DataFrame:
        """The method's predictions and weights for the test rows, as written to predictions.csv."""
        predictions = self.get_pooled_predictions(self.method)
        classes = self.dataset.classes
        columns = {
            "row": self.data.X.index.to_numpy()[self.test_indices],
            "split": np.repeat(np.arange(len(self.splits)), [len(test) for _, test in self.splits]),
            "target": predictions.y_true if classes is None else classes[predictions.y_true],
            "prediction": predictions.y_pred if classes is None else classes[predictions.y_pred],
        }
        probabilities = pd.DataFrame(
            predictions.probabilities, columns=[f"p_{label}" for label in self.labels]
        )
        weights = pd.DataFrame(self.weights, columns=[f"w_{name}" for name in self.learners])
        cost = pd.DataFrame({} if predictions.cost is None else {"cost": predictions.cost})
        return pd.concat([pd.DataFrame(columns), probabilities, cost, weights], axis=1)

    # Scores

    @property
    def summary_metrics(self) -> list[str]:
        """The metrics of the printed table: `metric`, and then the standard ones for the task."""
        names = [self.metric]
        if self.has_costs:
            names.append("cost")
        if not self.labels:
            names += ["rmse", "mae", "r2"]
        elif self.split_results[0].thresholds:
            names += ["average_precision", "auc", "precision", "recall", "f1"]
        else:
            names += ["accuracy", "auc", "log_loss"]
            names.append("f1" if len(self.labels) == 2 else "balanced_accuracy")
            if len(self.labels) > 5:
                names.append("top_5")
        return list(dict.fromkeys(names))

    @cached_property
    def scores(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The "mean", the "std" and the per-split "values", by model and metric."""
        metrics = {name: Metric(name) for name in METRICS_BY_TASK[self.data.task]}
        if self.has_costs:
            metrics["cost"] = Metric("cost")
        metrics[self.metric] = self.scorer
        return {name: self._score_model(name, metrics) for name in self.roles}

    def _score_model(self, name: str, metrics: dict[str, Metric]) -> dict[str, dict[str, Any]]:
        if self.protocol.name == "loo":
            split_predictions = [self.get_pooled_predictions(name)]
        else:
            split_predictions = self._get_split_predictions(name)
        scores = {}
        for metric_name, metric in metrics.items():
            is_defined = name != "oracle" or metric_name in ORACLE_METRICS
            values = [metric.score(predictions) if is_defined else nan for predictions in split_predictions]
            scores[metric_name] = _summarize_scores(values)
        return scores

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each model's mean scores. NaN where a metric is undefined."""
        means = {
            name: {metric: summary["mean"] for metric, summary in model_scores.items()}
            for name, model_scores in self.scores.items()
        }
        return pd.DataFrame.from_dict(means, orient="index", dtype=float).rename_axis("model")

    @cached_property
    def coverage(self) -> dict[str, float]:
        """The nominal coverage ("asked"), the empirical coverage ("covered") and the mean "width"."""
        y = self.dataset.y[self.test_indices]
        if self.labels:
            is_covered = self.conformal_predictions[np.arange(len(y)), y]
            widths = self.conformal_predictions.sum(axis=1)
        else:
            lower, upper = self.conformal_predictions.T
            is_covered = (lower <= y) & (y <= upper)
            widths = upper - lower
        return {"asked": COVERAGE, "covered": float(is_covered.mean()), "width": float(widths.mean())}

    # Significance tests

    @property
    def _selected_baselines(self) -> dict[str, list[str]]:
        """For each comparison, its description and the name of the baseline that each split selected."""
        learners = [split_result.best_learner for split_result in self.split_results]
        # A static baseline calls every learner, which a cascade's budget does not allow.
        if self.has_costs:
            return {"the best learner within the budget": learners}
        static_baselines = [split_result.best_baseline for split_result in self.split_results]
        return {"the best learner": learners, "the best static baseline": static_baselines}

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The method's gain over the best learner and, except for a cascade, the best static baseline."""
        return [
            self._compare_with_baseline(description, names)
            for description, names in self._selected_baselines.items()
        ]

    def _compare_with_baseline(self, description: str, names: list[str]) -> Comparison:
        """Compare the method with the baseline that each split selected. `names` has one for each split."""
        folds = self.dataset.folds.resolve_groups()
        test_folds = folds.take(self.test_indices)
        pairs = [
            PairedPredictions(
                split_result.predictions[self.method],
                split_result.predictions[name],
                folds.take(test).compute_independent_groups(),
            )
            for split_result, name, (_, test) in zip(self.split_results, names, self.splits)
        ]
        # Leave-one-out predictions are pooled, unless a ranking metric can be computed within each split.
        has_single_row_splits = len(pairs) == len(test_folds)
        if self.protocol.name == "loo" and (has_single_row_splits or not self.scorer.is_rank_based):
            candidate = Predictions.concatenate([pair.candidate for pair in pairs])
            baseline = Predictions.concatenate([pair.baseline for pair in pairs])
            pairs = [PairedPredictions(candidate, baseline, test_folds.effective_groups)]
        gain, margin = estimate_gain(pairs, self.scorer, self.splits, test_folds)

        name, split_count = Counter(names).most_common(1)[0]
        if abs(gain) < TIE_TOLERANCE * abs(self.table.loc[name, self.metric]):
            gain = 0.0
        qualified_name = name if split_count == len(names) else f"mostly {name}"
        return Comparison(f"{description}, {qualified_name}", gain, gain - margin, gain + margin, name)

    @cached_property
    def segments(self) -> pd.DataFrame:
        """The gain over the best learner, with its confidence interval, on each segment of a few columns."""
        X = self.data.X
        columns = (
            self.split_results[0].segment_columns if self.segment_columns is None else self.segment_columns
        )
        best_learner_predictions = Predictions.concatenate(
            [split_result.predictions[split_result.best_learner] for split_result in self.split_results]
        )
        groups = self.dataset.folds.resolve_groups().take(self.test_indices).compute_independent_groups()
        pair = PairedPredictions(self.get_pooled_predictions(self.method), best_learner_predictions, groups)
        # The columns are selected on the first split's training rows, which other splits test on.
        is_selected_on_test_rows = self.segment_columns is None and len(self.split_results) > 1
        n_rejected_columns = X.shape[1] - len(columns) if is_selected_on_test_rows else 0
        return compute_segment_gains(
            X[columns].iloc[self.test_indices], pair, self.scorer, n_rejected_columns
        )

    # Verdict and notes

    @cached_property
    def _leaderboard(self) -> Leaderboard:
        scores = self.table[self.metric].dropna()
        if self.has_costs:
            # A cascade competes only with the models that cost no more than it or its baseline.
            max_cost = self.table.cost[[self.method, self.comparisons[0].name]].max()
            scores = scores[self.table.cost[scores.index] <= max_cost]
        signed_scores = -scores if self.metric in LOSS_METRICS else scores
        return Leaderboard(signed_scores, self.roles, self.method)

    @property
    def advice(self) -> str:
        """The verdict's first sentence, which recommends a model."""
        better_models = {
            role: self._leaderboard.best_by_role[role]
            for role in COMPARED_ROLES[: len(self.comparisons)]
            if self._leaderboard.is_outperformed(self.method, role)
        }
        return format_advice(self.method, self.comparisons, better_models)

    @cached_property
    def verdict(self) -> str:
        """The advice, the comparisons that support it, and any caveats and leakage warnings."""
        baselines_vary_by_split = any(len(set(names)) > 1 for names in self._selected_baselines.values())
        sentences = [
            self.advice,
            describe_comparisons(self.method, self.metric, self.comparisons),
            *describe_caveats(self.comparisons, self._leaderboard, baselines_vary_by_split),
            *self._describe_leakage(),
        ]
        return " ".join(sentences)

    def _describe_leakage(self) -> list[str]:
        warnings = []
        near_duplicate_fraction = sum(
            split_result.near_duplicate_count for split_result in self.split_results
        ) / len(self.test_indices)
        if near_duplicate_fraction >= NEAR_DUPLICATE_WARNING_THRESHOLD:
            columns = [
                split_result.near_duplicate_column
                for split_result in self.split_results
                if split_result.near_duplicate_column
            ]
            group_column = columns[0] if columns else None
            warnings.append(describe_near_duplicates(near_duplicate_fraction, group_column))
        in_sample_learners = [
            name for split_result in self.split_results for name in split_result.in_sample_learners
        ]
        if in_sample_learners:
            warnings.append(format_in_sample_warning(list(dict.fromkeys(in_sample_learners))))
        return warnings

    @property
    def notes(self) -> list[str]:
        """The sentences that are printed below the score table."""
        notes = list(self.extra_notes)
        if self.is_tuning:
            notes.append("Tuning: the test rows were excluded, and these are validation scores.")
        if self.positive_class is not None:
            notes.append(f"The positive class is {self.positive_class!r}.")
        thresholds = [
            split_result.thresholds[self.method]
            for split_result in self.split_results
            if split_result.thresholds
        ]
        if thresholds:
            notes.append(f"The decision threshold of {self.method} is {np.median(thresholds):.3g}.")
        if self.has_costs:
            method_cost = self.table.cost[self.method]
            learner_cost = self.table.cost["best_single"]
            notes.append(
                f"The mean cost per row is {method_cost:.3g}, and {learner_cost:.3g} with the best learner."
            )
        notes.append(_describe_coverage(self.coverage, is_classification=bool(self.labels)))

        predictions = self.get_pooled_predictions(self.method)
        unpredicted_indices = np.setdiff1d(np.arange(predictions.n_classes), predictions.y_pred.astype(int))
        if len(unpredicted_indices):
            labels = _format_labels([self.labels[index] for index in unpredicted_indices])
            notes.append(f"Classes that {self.method} never predicted: {labels}.")
        return notes


def _summarize_scores(values: list[float]) -> dict[str, Any]:
    """Summarize one metric's per-split scores. NaN is skipped, and written as None."""
    defined_values = [value for value in values if not isnan(value)]
    return {
        "mean": float(np.mean(defined_values)) if defined_values else None,
        "std": float(np.std(defined_values, ddof=1)) if len(defined_values) > 1 else None,
        "values": [None if isnan(value) else value for value in values],
    }


def _describe_coverage(coverage: dict[str, float], is_classification: bool) -> str:
    nominal = f"{coverage['asked']:.0%}"
    empirical = f"{coverage['covered']:.1%}"
    width = coverage["width"]
    if not isfinite(width):
        return f"There are too few training rows or groups to calibrate {nominal} prediction intervals."
    if is_classification:
        return f"The {nominal} prediction sets have empirical coverage {empirical} and mean size {width:.3g}."
    return (
        f"The {nominal} prediction intervals have empirical coverage {empirical} and mean width {width:.4g}."
    )


def _format_labels(labels: list[Any]) -> str:
    text = ", ".join(map(repr, labels[:MAX_LISTED_CLASSES]))
    n_omitted = len(labels) - MAX_LISTED_CLASSES
    return f"{text} and {n_omitted} more" if n_omitted > 0 else text
