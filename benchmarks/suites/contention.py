"""Measure the default model's fit time beside one busy process for each core, with and without threads."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from joblib import cpu_count
from threadpoolctl import threadpool_limits

from benchmarks.datasets import TALENT_LAYOUT, add_dataset_arguments, iter_talent_splits
from benchmarks.models import import_training_libraries, make_estimator
from benchmarks.records import Measurement
from benchmarks.timing import time_call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TALENT_LAYOUT)
    parser.set_defaults(device="cpu")


@contextmanager
def run_busy_processes(n_processes: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(n_processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def measure_contention(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    import_training_libraries()
    for name, split in iter_talent_splits(args.directory, args.datasets):
        model = make_estimator(split.is_regression, device=args.device, random_state=seed)
        fit_model = partial(model.fit, split.X_train, split.y_train)
        with run_busy_processes(cpu_count()):
            with threadpool_limits(1):
                one_thread_seconds = time_call(fit_model).minimum
            default_seconds = time_call(fit_model).minimum
        yield Measurement(name, "dynens", {"fit_seconds": default_seconds})
        yield Measurement(name, "dynens, one thread", {"fit_seconds": one_thread_seconds})


CASES = {"contention": measure_contention}
