"""Worker processes: allocation of a machine's resources, and termination together with the parent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing import parent_process, resource_tracker
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from joblib import cpu_count, parallel_config
from joblib.externals.loky import ProcessPoolExecutor

PARENT_PID_VARIABLE = "DYNENS_PARENT_PID"
PARENT_POLL_SECONDS = 0.2
SLOT_DIRECTORY = ".slots"


@dataclass(frozen=True)
class ResourceAllocation:
    """A job's part of a machine that runs `n_concurrent_jobs` jobs of the sweep in `sweep_directory`."""

    n_concurrent_jobs: int = 1
    sweep_directory: Path | None = None

    def count_cores(self) -> int:
        """Return the number of CPU cores for one job."""
        # Not every cluster enforces SLURM_CPUS_PER_TASK through CPU affinity.
        n_granted_cores = int(os.environ.get("SLURM_CPUS_PER_TASK") or cpu_count())
        return max(min(n_granted_cores, cpu_count()) // self.n_concurrent_jobs, 1)

    def acquire_slot(self) -> int:
        """Return the lowest index that no other running job holds.

        The job's index in the sweep would not balance the GPUs, because jobs finish in any order.
        """
        if self.sweep_directory is None:
            return 0
        slot_index, _ = _lock_free_slot(self.sweep_directory / SLOT_DIRECTORY)
        return slot_index


# The cache keeps a reference to the lock, which is therefore held until this process exits.
@cache
def _lock_free_slot(directory: Path) -> tuple[int, FileLock]:
    slot_index = 0
    while True:
        lock = FileLock(directory / f"{slot_index}.lock", blocking=False)
        try:
            lock.acquire()
            return slot_index, lock
        except Timeout:
            slot_index += 1


def register_parent_process() -> None:
    """Export this process's PID to the workers that a launcher will start, so that they can exit with it."""
    os.environ[PARENT_PID_VARIABLE] = str(os.getpid())
    # After a kill, the resource tracker frees the workers' shared memory and would warn about a leak.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")


@cache
def initialize_launcher_worker() -> None:
    """Make this process exit with its parent, if that parent called `register_parent_process`."""
    parent = parent_process()
    if parent is not None and str(parent.pid) == os.environ.get(PARENT_PID_VARIABLE):
        _initialize_worker(int(os.environ[PARENT_PID_VARIABLE]))


def configure_joblib_workers() -> parallel_config:
    """Return a context in which each joblib worker has one thread, and exits when this process does."""
    return parallel_config(
        "loky", inner_max_num_threads=1, initializer=_initialize_worker, initargs=(os.getpid(),)
    )


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit as soon as the parent has terminated."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def run_in_subprocess(function: Callable[..., float], *arguments: Any, is_slurm_job: bool) -> float:
    """Call `function` in a subprocess, so that a crash or an out-of-memory kill affects only this job.

    The subprocess is reused for the next job, which saves its imports. This process can still handle signals.
    """
    # Slurm signals every process of a job before it preempts it. If the subprocess terminated on such a
    # signal, the job would fail and not be requeued.
    preemption_signals = (signal.SIGTERM, signal.SIGUSR2) if is_slurm_job else ()

    # Starting a resource tracker unblocks SIGTERM, so the signals are blocked again for the subprocess.
    with _block_signals(preemption_signals):
        if is_slurm_job:
            resource_tracker.ensure_running()
        executor = _get_executor()
    with _block_signals(preemption_signals):
        future = executor.submit(_call_in_environment, Path.cwd(), dict(os.environ), function, *arguments)

    try:
        return future.result()
    except BaseException as error:
        # A ValueError means bad input, after which the subprocess is still usable.
        if not isinstance(error, ValueError):
            executor.shutdown(kill_workers=True)
            _get_executor.cache_clear()
        raise


@cache
def _get_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, initializer=_initialize_worker, initargs=(os.getpid(),))


@contextmanager
def _block_signals(signals: tuple[signal.Signals, ...]) -> Iterator[None]:
    """Block `signals` within the context. Processes that start in it inherit the mask permanently."""
    if signals:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        if signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def _call_in_environment(
    working_directory: Path, environment: dict[str, str], function: Callable[..., float], *arguments: Any
) -> float:
    """Call `function` with the working directory and environment variables that Hydra set for the job."""
    os.chdir(working_directory)
    os.environ.update(environment)
    return function(*arguments)
