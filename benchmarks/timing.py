"""The timer, and the measurements of peak memory and of subprocesses that are built on it."""

import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

Clock = Callable[[], float]

BYTES_PER_MB = 1e6
MEMORY_SAMPLING_SECONDS = 0.02
# Listing a process's children is slow, so it is done less often.
PROCESS_TREE_SAMPLING_SECONDS = 0.1
# `profile_call` repeats a fast call for at least this long.
MIN_PROFILE_SECONDS = 0.2
# `time_batch` extrapolates from the first samples if the batch would take longer than this.
MAX_BATCH_SECONDS = 1.5
PROBE_SIZES = (16, 1000)
# One call that is shorter than this is too noisy to report or to extrapolate from.
MIN_RELIABLE_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    """The durations of repeated calls in seconds, and the return value of the last call."""

    durations: list[float]
    result: Any

    @property
    def minimum(self) -> float:
        return min(self.durations)

    @property
    def median(self) -> float:
        """The median duration. Of an even number, it is the lower of the middle two."""
        return statistics.median_low(self.durations)


def time_call(
    function: Callable[[], Any],
    *,
    min_repeats: int = 1,
    min_seconds: float = 0.0,
    max_repeats: int | None = None,
    clock: Clock = time.perf_counter,
) -> Timing:
    """Time `function` `min_repeats` times, then until `min_seconds` in total or `max_repeats` is reached.

    Pass `clock=time.process_time` for CPU time.
    """
    durations = []
    total_seconds = 0.0
    while True:
        start = clock()
        result = function()
        durations.append(clock() - start)
        total_seconds += durations[-1]
        is_sufficient = len(durations) >= min_repeats and total_seconds >= min_seconds
        if is_sufficient or len(durations) == max_repeats:
            return Timing(durations, result)
        # Free the result, so that it adds neither to the next call's memory nor to its duration.
        del result


def measure_cpu_seconds(function: Callable[[], Any]) -> float:
    """Return the CPU time of one call, summed over the threads of this process."""
    return time_call(function, clock=time.process_time).minimum


def time_batch(
    predict: Callable[[Any], Any], queries: Any, clock: Clock = time.perf_counter
) -> tuple[float, bool]:
    """Return the seconds that `predict(queries)` takes, and whether they are extrapolated from a prefix."""
    for probe_size in PROBE_SIZES:
        probe = queries[:probe_size]
        scale = len(queries) / len(probe)
        threshold = max(MIN_RELIABLE_SECONDS, MAX_BATCH_SECONDS / scale)
        if time_call(partial(predict, probe), clock=clock).minimum > threshold:
            # Time it again, so that the first call's initialization is not extrapolated.
            seconds = time_call(partial(predict, probe), clock=clock).minimum
            if seconds > threshold:
                return seconds * scale, scale > 1
    timing = time_call(
        partial(predict, queries), min_seconds=MIN_RELIABLE_SECONDS, max_repeats=2, clock=clock
    )
    return timing.minimum, False


@contextmanager
def sample_memory(read_bytes: Callable[[], int], interval_seconds: float) -> Iterator[list[int]]:
    """Yield a list to which a thread appends `read_bytes()` periodically. Its first item is read on entry."""
    samples = [read_bytes()]
    stop_event = threading.Event()

    def append_samples() -> None:
        while not stop_event.wait(interval_seconds):
            samples.append(read_bytes())

    thread = threading.Thread(target=append_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def profile_call(function: Callable[[], Any]) -> dict[str, float]:
    """Return the median duration of `function`, and the peak resident memory that its first call adds."""
    process = psutil.Process()
    with sample_memory(lambda: process.memory_info().rss, MEMORY_SAMPLING_SECONDS) as samples:
        durations = time_call(function).durations
    remaining_seconds = MIN_PROFILE_SECONDS - durations[0]
    if remaining_seconds > 0:
        durations += time_call(function, min_seconds=remaining_seconds).durations
    return {
        "seconds": statistics.median_low(durations),
        "added_memory_mb": (max(samples) - samples[0]) / BYTES_PER_MB,
    }


def read_process_tree_memory(process: psutil.Process) -> int:
    """Return the resident bytes of `process` and its descendants."""
    total_bytes = 0
    # A process may exit while it is being read.
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total_bytes += member.memory_info().rss
    return total_bytes


def profile_command(command: Sequence[str | Path], working_directory: Path) -> dict[str, float]:
    """Return the duration of `command`, including startup, and the peak memory of all its processes."""
    with tempfile.TemporaryFile("w+") as log:

        def run_command() -> tuple[int, int]:
            process = psutil.Popen(command, cwd=working_directory, stdout=log, stderr=subprocess.STDOUT)
            read_bytes = partial(read_process_tree_memory, process)
            with sample_memory(read_bytes, PROCESS_TREE_SAMPLING_SECONDS) as samples:
                exit_code = process.wait()
            return exit_code, max(samples)

        timing = time_call(run_command)
        exit_code, peak_bytes = timing.result
        if exit_code:
            log.seek(0)
            command_line = " ".join(map(str, command))
            raise RuntimeError(f"`{command_line}` exited with code {exit_code}:\n{log.read()}")
    return {"seconds": timing.minimum, "peak_memory_mb": peak_bytes / BYTES_PER_MB}


def profile_on_device(function: Callable[[], Any], device: Any) -> tuple[dict[str, float], Any]:
    """Call `function` once on a torch device. Return its duration and peak GPU memory, and its result."""
    # Imported here, as the processes that time faiss and scikit-learn must not load torch.
    import torch

    if device.type != "cuda":
        timing = time_call(function)
        return {"seconds": timing.minimum}, timing.result

    def read_synchronized_clock() -> float:
        torch.cuda.synchronize(device)
        return time.perf_counter()

    torch.cuda.reset_peak_memory_stats(device)
    timing = time_call(function, clock=read_synchronized_clock)
    peak_mb = torch.cuda.max_memory_allocated(device) / BYTES_PER_MB
    return {"seconds": timing.minimum, "peak_gpu_memory_mb": peak_mb}, timing.result
