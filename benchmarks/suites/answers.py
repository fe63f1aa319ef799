"""Measure fusion and cascades on the saved predictions of real models.

cases:
  fusion      accuracy against the best model and two stacks
  cascade     cost and accuracy against FrugalML's strategy
  large_pool  a cascade of the 29 models of mmlu-pro

Each seed shuffles a dataset, trains on the first half and tests on the second.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.datasets import add_dataset_arguments, matches_any
from benchmarks.peers.answers import compute_frugalml_curve, score_stacks
from benchmarks.records import Measurement
from benchmarks.timing import measure_cpu_seconds
from dynens import Cascade, DynamicEnsembleClassifier

LAYOUT = "contains costs.json, and NAME.parquet with the columns `target`, `answer_*` and `confidence_*`"
LARGE_POOL_DATASET = "mmlu-pro"
MAX_FUSION_SAMPLES = 24_000
MAX_CASCADE_SAMPLES = 30_000
# The budgets, as multiples of the best model's cost.
RELATIVE_BUDGETS = np.geomspace(0.05, 2, 40)
# In `large_pool`, a model's cost doubles with every such increase of its training accuracy.
ACCURACY_PER_COST_DOUBLING = 0.08


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, LAYOUT)
    parser.add_argument(
        "--max-samples",
        type=int,
        help=f"default: {MAX_CASCADE_SAMPLES} for the case cascade, otherwise {MAX_FUSION_SAMPLES}",
    )
    parser.set_defaults(seeds=[0, 1, 2])


@dataclass(frozen=True)
class AnswerDataset:
    """Shuffled samples, of which the first `n_train` are for training and the rest for testing."""

    X: pd.DataFrame
    outputs: pd.DataFrame
    y: pd.Series
    n_train: int

    @classmethod
    def from_parquet(cls, path: Path, seed: int, max_samples: int) -> AnswerDataset:
        frame = pd.read_parquet(path).sample(frac=1, random_state=seed)[:max_samples].reset_index(drop=True)
        return cls(
            X=frame.filter(["question", "category"]),
            outputs=frame.filter(regex="^(answer|confidence)_"),
            y=frame["target"],
            n_train=len(frame) // 2,
        )

    def compute_learner_accuracies(self) -> tuple[pd.Series, pd.Series]:
        """Return the training accuracy and the test accuracy of each learner, by name."""
        is_correct = self.outputs.filter(like="answer_").eq(self.y, axis=0)
        is_correct.columns = is_correct.columns.str.removeprefix("answer_")
        return is_correct[: self.n_train].mean(), is_correct[self.n_train :].mean()

    def fit_model(self, model: DynamicEnsembleClassifier) -> DynamicEnsembleClassifier:
        train = slice(self.n_train)
        return model.fit(None if self.X.empty else self.X[train], self.y[train], self.outputs[train])

    def evaluate_model(self, model: DynamicEnsembleClassifier) -> tuple[float, float]:
        """Return the mean cost, which is 0 unless `model` is a cascade, and the accuracy."""
        test = slice(self.n_train, None)
        predictions = model.predict_frame(None if self.X.empty else self.X[test], self.outputs[test])
        accuracy = np.mean(predictions["prediction"].to_numpy() == self.y[test].to_numpy())
        return np.mean(predictions.get("cost", 0)), accuracy

    def compute_curve(self, model: DynamicEnsembleClassifier, budgets: Iterable[float]) -> np.ndarray:
        """Return (n_budgets, 2): the mean cost and the accuracy of a cascade at each budget."""
        return np.array([self.evaluate_model(model.set_params(method__budget=budget)) for budget in budgets])


def make_model(method: Any, seed: int) -> DynamicEnsembleClassifier:
    return DynamicEnsembleClassifier("precomputed", method, random_state=seed)


def interpolate_cost(curve: np.ndarray, accuracy: float) -> float:
    """Return the cost at which `curve` first reaches `accuracy`, or its highest cost if it never does."""
    costs, accuracies = curve[curve[:, 0].argsort()].T
    is_sufficient = accuracies >= accuracy
    if not is_sufficient.any():
        return costs[-1]
    index = int(is_sufficient.argmax())
    if index == 0:
        return costs[0]
    segment = slice(index - 1, index + 1)
    return float(np.interp(accuracy, accuracies[segment], costs[segment]))


def interpolate_accuracy(curve: np.ndarray, cost: float) -> float:
    costs, accuracies = curve[curve[:, 0].argsort()].T
    return float(np.interp(cost, costs, accuracies))


def measure_fusion(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for path in sorted(args.directory.glob("*.parquet")):
        if not matches_any(path.stem, args.datasets):
            continue
        data = AnswerDataset.from_parquet(path, seed, args.max_samples or MAX_FUSION_SAMPLES)
        train_accuracies, test_accuracies = data.compute_learner_accuracies()
        accuracies = {"best model": test_accuracies[train_accuracies.idxmax()]}
        accuracies |= score_stacks(data.outputs, data.y, data.n_train)
        for method in ("stacking", "gate"):
            _, accuracies[f"dynens {method}"] = data.evaluate_model(data.fit_model(make_model(method, seed)))
        for system, accuracy in accuracies.items():
            yield Measurement(path.stem, system, {"accuracy_percent": 100 * accuracy})
        gate_accuracy = accuracies["dynens gate"]
        standard_error = (gate_accuracy * (1 - gate_accuracy) / data.n_train) ** 0.5
        yield Measurement(path.stem, "dynens gate", {"standard_error_points": 100 * standard_error})


def measure_cascade(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    """Measure the relative cost that matches the best model's accuracy, and the gain at that model's cost."""
    for name, costs in json.loads((args.directory / "costs.json").read_text()).items():
        if not matches_any(name, args.datasets):
            continue
        path = args.directory / f"{name}.parquet"
        data = AnswerDataset.from_parquet(path, seed, args.max_samples or MAX_CASCADE_SAMPLES)
        _, test_accuracies = data.compute_learner_accuracies()
        best_accuracy = test_accuracies.max()
        best_model_cost = costs[test_accuracies.idxmax()]

        model = make_model(Cascade(costs), seed)
        cpu_seconds = measure_cpu_seconds(partial(data.fit_model, model))
        budgets = best_model_cost * RELATIVE_BUDGETS
        curves = {
            "dynens": data.compute_curve(model, budgets),
            "FrugalML": compute_frugalml_curve(data.outputs, data.y, data.n_train, costs),
        }
        matching_costs = {system: interpolate_cost(curve, best_accuracy) for system, curve in curves.items()}
        for system, curve in curves.items():
            metrics = {
                "relative_cost_to_match": matching_costs[system] / best_model_cost,
                "accuracy_gain_points": 100 * (interpolate_accuracy(curve, best_model_cost) - best_accuracy),
            }
            yield Measurement(name, system, metrics)

        # The cascade cannot spend a budget above its most expensive operating point.
        is_attainable = budgets <= model.frontier_["cost"].max()
        overruns = (curves["dynens"][:, 0] / budgets - 1)[is_attainable]
        metrics = {
            "cost_ratio_to_frugalml": matching_costs["dynens"] / matching_costs["FrugalML"],
            "mean_budget_deviation_percent": 100 * abs(overruns).mean(),
            "max_budget_overrun_percent": 100 * overruns.max(),
            "fit_cpu_seconds": cpu_seconds,
        }
        yield Measurement(name, "dynens", metrics)


def measure_large_pool(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    """Measure the cascade's accuracy gain over each model, with that model's cost as the budget."""
    if not matches_any(LARGE_POOL_DATASET, args.datasets):
        return
    path = args.directory / f"{LARGE_POOL_DATASET}.parquet"
    data = AnswerDataset.from_parquet(path, seed, args.max_samples or MAX_FUSION_SAMPLES)
    train_accuracies, test_accuracies = data.compute_learner_accuracies()
    costs = 2 ** ((train_accuracies - train_accuracies.min()) / ACCURACY_PER_COST_DOUBLING)
    model = make_model(Cascade(costs.to_dict()), seed)
    cpu_seconds = measure_cpu_seconds(partial(data.fit_model, model))
    mean_costs, accuracies = data.compute_curve(model, costs).T
    gains = 100 * (accuracies - test_accuracies)
    metrics = {
        "min_gain_points": gains.min(),
        "mean_gain_points": gains.mean(),
        "gain_over_best_model_points": gains[test_accuracies.idxmax()],
        "max_budget_overrun_percent": 100 * (mean_costs / costs - 1).max(),
        "fit_cpu_seconds": cpu_seconds,
    }
    yield Measurement(LARGE_POOL_DATASET, "dynens", metrics)


CASES = {"fusion": measure_fusion, "cascade": measure_cascade, "large_pool": measure_large_pool}
