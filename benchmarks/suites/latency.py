"""Measure the fit time, throughput and latency of the default model on one thread."""

import argparse
from collections.abc import Iterator
from functools import partial

from benchmarks.datasets import TALENT_LAYOUT, add_dataset_arguments, iter_talent_splits
from benchmarks.metrics import compute_loss
from benchmarks.models import import_training_libraries, make_estimator, predict_scores
from benchmarks.records import Measurement
from benchmarks.timing import measure_cpu_seconds, time_call

BATCH_SIZE = 20_000
N_BATCH_REPEATS = 2
N_LATENCY_REPEATS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TALENT_LAYOUT)
    parser.set_defaults(max_threads=1, device="cpu")


def measure_latency(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    import_training_libraries()
    for name, split in iter_talent_splits(args.directory, args.datasets):
        model = make_estimator(split.is_regression, device=args.device, random_state=seed)
        cpu_seconds = measure_cpu_seconds(partial(model.fit, split.X_train, split.y_train))
        loss = compute_loss(predict_scores(model, split.X_test), split.y_test)
        batch = split.X_train.sample(BATCH_SIZE, replace=True, random_state=0)
        batch_timing = time_call(partial(predict_scores, model, batch), min_repeats=N_BATCH_REPEATS)
        sample_timing = time_call(partial(predict_scores, model, batch[:1]), min_repeats=N_LATENCY_REPEATS)
        metrics = {
            "fit_cpu_seconds": cpu_seconds,
            "loss": loss,
            "samples_per_second": BATCH_SIZE / batch_timing.minimum,
            "latency_ms": 1000 * sample_timing.median,
        }
        yield Measurement(name, "dynens", metrics)


CASES = {"latency": measure_latency}
