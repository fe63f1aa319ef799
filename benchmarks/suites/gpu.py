"""Measure time and peak memory on a GPU, against the same machine's CPU. It should take under five minutes.

cases:
  methods       fit and predict with each method other than the gate
  efforts       fit and predict with the gate at each effort
  search        `dynens.knn` against `cdist`, and against FlashLib if it is installed
  many_classes  fit the gate on 1,000 classes

`--device cpu --shrink 20` tests the suite itself. The extrapolated CPU time at high effort is a lower bound,
and is not valid with `--shrink`, because fewer samples are trained for fewer epochs.
"""

import argparse
import os
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy.special import expit

from benchmarks.datasets import FusionData, describe_size, make_binary_problem, make_many_class_problem
from benchmarks.models import make_method
from benchmarks.peers.neighbors import search_cdist, search_flashlib
from benchmarks.records import Measurement
from benchmarks.suites.knn import search_dynens
from benchmarks.timing import profile_on_device, time_call
from dynens import DynamicEnsembleClassifier, Gate
from dynens.fusion import METHODS
from dynens.fusion.gate.effort import EFFORT_LEVELS
from dynens.utils.devices import choose_device

CPU = torch.device("cpu")
CPU_SYSTEM = "dynens, CPU"
EXTRAPOLATED_CPU_SYSTEM = "dynens, CPU (extrapolated)"
CUDA_GRAPH_METHODS = ("loss_predictor", "neighbor_acc", "cascade")
# The CPU's prediction time is linear in the number of samples, so it is extrapolated from this many.
MAX_CPU_PREDICT_SAMPLES = 50_000
# The CPU's fit time at high effort is extrapolated from this many epochs.
N_TIMED_EPOCHS = 2

N_NEIGHBORS = 10
N_QUERIES = 10_000
N_RECALL_QUERIES = 200
# The number of reference samples, the number of features, and the mean of every feature.
SEARCH_PROBLEMS = [(200_000, 32, 0), (200_000, 128, 0), (1_000_000, 32, 0), (200_000, 32, 1000)]
N_MANY_CLASSES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide every number of samples by this")


def make_fusion_data(n_samples: int, seed: int) -> FusionData:
    """Generate the binary problem with the positive-class probabilities of three learners."""
    X, y = make_binary_problem(n_samples, seed)
    logits = np.column_stack([X[:, 1:9].sum(axis=1), 3 * X[:, 9] * X[:, 10], X[:, 1]])
    return FusionData(X, expit(logits), y)


def profile_fit(
    method: Any, train: FusionData, device: torch.device, **params: Any
) -> tuple[dict[str, float], DynamicEnsembleClassifier]:
    model = DynamicEnsembleClassifier("precomputed", method, device=str(device), random_state=0, **params)
    return profile_on_device(partial(model.fit, train.features, train.y, train.outputs, groups=False), device)


@cache
def initialize_device(name: str) -> torch.device:
    """Return the device after a small fit on it, which imports Lightning and initializes CUDA."""
    device = choose_device(name)
    profile_fit(Gate(effort="low"), make_fusion_data(500, seed=0), device)
    return device


def extrapolate_cpu_fit_seconds(method: Gate, train: FusionData) -> float:
    """Extrapolate the CPU's fit time from the first epochs, as a full fit takes many minutes."""
    one_epoch_metrics, _ = profile_fit(method, train, CPU, trainer={"max_epochs": 1})
    longer_metrics, _ = profile_fit(method, train, CPU, trainer={"max_epochs": 1 + N_TIMED_EPOCHS})
    epoch_seconds = (longer_metrics["seconds"] - one_epoch_metrics["seconds"]) / N_TIMED_EPOCHS
    return one_epoch_metrics["seconds"] + epoch_seconds * (
        EFFORT_LEVELS[method.effort].neighbor_budget.n_epochs - 1
    )


def measure_method(
    name: str,
    method: Any,
    train: FusionData,
    test: FusionData,
    device: torch.device,
    *,
    uses_cuda_graphs: bool,
    extrapolate_cpu_fit: bool = False,
) -> Iterator[Measurement]:
    """Time a fit and a prediction on `device` and on the CPU."""
    fit_measurement = partial(Measurement, describe_size(len(train.y)), variant=f"{name}: fit")
    metrics, model = profile_fit(method, train, device)
    yield fit_measurement("dynens", metrics)
    if uses_cuda_graphs:
        with mock.patch.dict(os.environ, DYNENS_GRAPHS="0"):
            seconds = profile_fit(method, train, device)[0]["seconds"]
        yield fit_measurement("dynens, no CUDA graphs", {"seconds": seconds})
    if extrapolate_cpu_fit:
        yield fit_measurement(
            EXTRAPOLATED_CPU_SYSTEM, {"seconds": extrapolate_cpu_fit_seconds(method, train)}
        )
    else:
        yield fit_measurement(CPU_SYSTEM, profile_fit(method, train, CPU)[0])

    X, outputs, y = test
    predict_measurement = partial(Measurement, describe_size(len(y)), variant=f"{name}: predict")
    # Warm up.
    model.predict(X[:100], outputs[:100])
    metrics, y_pred = profile_on_device(partial(model.predict, X, outputs), device)
    metrics["samples_per_second"] = len(y) / metrics["seconds"]
    metrics["accuracy"] = np.mean(y_pred == y)
    yield predict_measurement("dynens", metrics)

    n_timed = min(len(y), MAX_CPU_PREDICT_SAMPLES)
    model.set_params(device="cpu")
    seconds = time_call(partial(model.predict, X[:n_timed], outputs[:n_timed])).minimum
    system = CPU_SYSTEM if n_timed == len(y) else EXTRAPOLATED_CPU_SYSTEM
    yield predict_measurement(system, {"seconds": seconds * len(y) / n_timed})


def measure_methods(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    device = initialize_device(args.device)
    train = make_fusion_data(20_000 // args.shrink, seed)
    test = make_fusion_data(40_000 // args.shrink, seed + 1)
    for name in METHODS:
        if name != "gate":
            yield from measure_method(
                name, make_method(name), train, test, device, uses_cuda_graphs=name in CUDA_GRAPH_METHODS
            )


def measure_efforts(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    device = initialize_device(args.device)
    train = make_fusion_data(36_000 // args.shrink, seed)
    for effort, n_test in {"low": 1_000_000, "medium": 100_000, "high": 100_000}.items():
        yield from measure_method(
            f"gate, effort={effort}",
            Gate(effort=effort),
            train,
            make_fusion_data(n_test // args.shrink, seed + 1),
            device,
            uses_cuda_graphs=True,
            extrapolate_cpu_fit=effort == "high",
        )


def measure_search(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    device = choose_device(args.device)
    systems = {"dynens": search_dynens, "cdist + topk": search_cdist}
    if device.type == "cuda" and find_spec("flashlib"):
        systems["FlashLib"] = search_flashlib
    generator = torch.Generator().manual_seed(seed)
    for n_reference, n_features, mean in SEARCH_PROBLEMS:
        queries = torch.randn(N_QUERIES // args.shrink, n_features, generator=generator).to(device) + mean
        reference = torch.randn(n_reference // args.shrink, n_features, generator=generator).to(device) + mean
        expected_indices = search_cdist(
            queries[:N_RECALL_QUERIES].double() - mean, reference.double() - mean, N_NEIGHBORS
        )
        dataset = f"{describe_size(len(reference))}, {n_features} features, mean {mean}"
        for system, search in systems.items():
            run_search = partial(search, queries, reference, N_NEIGHBORS)
            # Warm up.
            run_search()
            metrics, indices = profile_on_device(run_search, device)
            is_true_neighbor = (indices[:N_RECALL_QUERIES, :, None] == expected_indices[:, None]).any(dim=2)
            metrics["recall"] = is_true_neighbor.float().mean().item()
            yield Measurement(dataset, system, metrics, f"{len(queries):,} queries")


def measure_many_classes(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    device = initialize_device(args.device)
    train = make_many_class_problem(50_000 // args.shrink, N_MANY_CLASSES, seed)
    train = train._replace(features=train.features.astype(np.float32))
    dataset = f"{describe_size(len(train.y))}, {N_MANY_CLASSES:,} classes"
    for system, fit_device in {"dynens": device, CPU_SYSTEM: CPU}.items():
        metrics = profile_fit(Gate(effort="low"), train, fit_device)[0]
        yield Measurement(dataset, system, metrics, "gate, effort=low: fit")


CASES = {
    "methods": measure_methods,
    "efforts": measure_efforts,
    "search": measure_search,
    "many_classes": measure_many_classes,
}
