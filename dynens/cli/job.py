"""One run: from its config to a score table in the terminal and a run directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from math import ceil, nan
from pathlib import Path
from typing import Any

from hydra.utils import get_object, instantiate
from rich.console import Console
from rich.text import Text
from threadpoolctl import threadpool_limits

from dynens.cli import import_and_freeze_gc
from dynens.cli.processes import ResourceAllocation, configure_joblib_workers
from dynens.cli.run_state import stage_logger
from dynens.data.table import Table
from dynens.utils import progress
from dynens.utils.text import escape_control_characters
from dynens.utils.transaction import DirectoryTransaction


def run_job(
    config: dict[str, Any],
    choices: dict[str, Any],
    transaction: DirectoryTransaction,
    allocation: ResourceAllocation | None = None,
    sweep_cache_directory: Path | None = None,
) -> float:
    """Evaluate the configured model, and return the method's score on the run's metric.

    Args:
        config: the resolved config.
        choices: the selected option of each of Hydra's config groups.
        transaction: the open transaction on the run directory, which this function commits.
        allocation: the job's part of the machine. None: all of it.
        sweep_cache_directory: where a sweep's jobs share fitted learners that contain user code.
    """
    allocation = allocation or ResourceAllocation()
    logger_config = stage_logger(transaction, config.get("logger"))
    # Hydra's own groups, such as hydra/launcher, are not recorded.
    task_choices = {group: name for group, name in choices.items() if "/" not in group}
    with open_console(buffered=allocation.n_concurrent_jobs > 1) as console, raise_on_system_exit():
        with progress.enable_display(console):
            table = load_table(config["data"])
            for line in (table.describe(), *table.notes):
                progress.print_message(line)
            with progress.show_bar("Starting"):
                # torch is imported only after the data has been read, so that bad input fails quickly.
                import_and_freeze_gc("dynens.runs.evaluate")
                from dynens.report.terminal import print_result
                from dynens.runs.evaluate import evaluate_table
                from dynens.utils.chunking import translate_out_of_memory

                estimator, protocol = build_estimator_and_protocol(
                    config | {"logger": logger_config}, table.task
                )
            with translate_out_of_memory(), limit_resources(estimator, allocation, config["threads"]):
                result = evaluate_table(
                    estimator,
                    table,
                    eval=protocol,
                    folder=transaction,
                    also=config["also"],
                    refit=config["refit"],
                    tune=config["tune"],
                    segments=config.get("segments"),
                    sweep_cache=sweep_cache_directory,
                    record={"choices": task_choices, "config": config},
                )
            n_fitted = result.fit_counts["fitted"]
            n_cached = result.fit_counts["cached"]
            if n_fitted or n_cached:
                progress.print_message(f"Learners: {n_fitted:,} fitted, {n_cached:,} from the cache.")
        print_result(result, console)
        console.print(Text(f"Results: {escape_control_characters(transaction.directory)}"), soft_wrap=True)
    score = result.scores[result.method][result.metric]["mean"]
    return nan if score is None else score


@contextmanager
def open_console(buffered: bool) -> Iterator[Console]:
    """Yield a console. A `buffered` one prints when the block exits, so parallel jobs do not interleave."""
    buffer = StringIO()
    try:
        yield Console(file=buffer if buffered else None)
    finally:
        print(buffer.getvalue(), end="\n" if buffered else "", flush=True)


@contextmanager
def raise_on_system_exit() -> Iterator[None]:
    """Turn SystemExit into an error, so that an unfinished run never has exit status 0.

    Lightning handles SIGTERM by exiting with status 0 before training starts, and any learner may exit.
    """
    try:
        yield
    except SystemExit as error:
        raise InterruptedError("The run was stopped before it finished. Run it again.") from error


@contextmanager
def limit_resources(estimator: Any, allocation: ResourceAllocation, n_threads: int) -> Iterator[None]:
    """Restrict the job to its allocation of CPU cores, GPU and GPU memory.

    The order of a floating-point sum depends on the thread count, so that count must not depend on the
    launcher or on `n_jobs`. The cores are used by worker processes instead, with one learner on each.
    """
    import torch

    from dynens.estimators import get_config
    from dynens.utils.devices import limit_gpu_memory

    # As in joblib, n_jobs=-1 means all cores and -2 all but one.
    if estimator.n_jobs is not None and estimator.n_jobs < 0:
        estimator.n_jobs = max(allocation.count_cores() + 1 + estimator.n_jobs, 1)

    if get_config(estimator).torch_device.type == "cuda":
        has_device_index = ":" in str(estimator.device)
        if has_device_index:
            n_gpus = 1
        else:
            n_gpus = torch.cuda.device_count()
            torch.cuda.set_device(allocation.acquire_slot() % n_gpus)
        if allocation.n_concurrent_jobs > n_gpus:
            n_jobs_per_gpu = ceil(allocation.n_concurrent_jobs / n_gpus)
            limit_gpu_memory(get_config(estimator).torch_device, n_jobs_per_gpu)

    # threadpool_limits affects only the libraries that are already loaded.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with threadpool_limits(1), configure_joblib_workers():
        torch.set_num_threads(n_threads)
        yield


def load_table(data_config: dict[str, Any]) -> Table:
    """Instantiate the `data` group, without `positive`, which is a parameter of the estimator."""
    loader_config = {key: value for key, value in data_config.items() if key != "positive"}
    return instantiate(loader_config, _convert_="all")


def build_estimator_and_protocol(config: dict[str, Any], task: str) -> tuple[Any, Any]:
    """Return the unfitted estimator and the evaluation protocol that `config` describes."""
    from dynens.estimators import ESTIMATORS
    from dynens.evaluation import Protocol
    from dynens.pool.cache import get_default_cache_directory

    component_configs = {
        key: config.get(key) for key in ("pool", "model", "cv", "metric", "trainer", "logger")
    }
    component_configs["eval"] = {"_target_": Protocol, **config["eval"]}
    components = instantiate(component_configs, _convert_="all")

    is_scorer_path = isinstance(config["metric"], str) and "." in config["metric"]
    estimator = ESTIMATORS[task](
        components["pool"]["learners"],
        components["model"],
        cv=components["cv"],
        features=config["features"],
        metric=get_object(config["metric"]) if is_scorer_path else components["metric"],
        threshold=config["threshold"],
        positive=config["data"]["positive"],
        bounds=config.get("bounds"),
        device=config["device"],
        trainer=components["trainer"] | {"logger": components["logger"] or False},
        cache_dir=get_default_cache_directory() if config["cache_dir"] == "auto" else config["cache_dir"],
        n_jobs=config["n_jobs"],
        random_state=config["seed"],
    )
    return estimator, components["eval"]
