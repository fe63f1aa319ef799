"""Chunk sizes based on a device's free memory, and retries after an out-of-memory error."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps

import torch
from torch import Tensor

from dynens.utils.devices import get_available_memory, is_out_of_memory
from dynens.utils.memory import GPUMemoryError

CPU_CHUNK_SIZE = 2**20  # elements; small enough to fit in the CPU cache
MIN_CPU_CHUNK_LENGTH = 16
# A chunk's shape affects the rounding of a matrix product. This limit is reached at 4 GiB of free memory, so
# that results are identical on any GPU with at least that much.
MAX_CHUNK_SIZE = 2**24
MAX_EXACT_CHUNK_SIZE = 2**28
BYTES_PER_ELEMENT = 256  # budget per chunk element, including intermediate results and resident tensors
BUDGET_DIVISORS = (1, 4, 16)  # for the first attempt and each retry


@dataclass
class _Attempt:
    """The memory budget of one attempt of `retry_on_out_of_memory`."""

    divisor: int
    available_memory: dict[torch.device, float] = field(default_factory=dict)


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def get_memory_budget(device: torch.device) -> float:
    """Return the bytes that the current operation may allocate. Free memory is measured once per attempt."""
    attempt = _attempt.get() or _Attempt(divisor=1)
    if device not in attempt.available_memory:
        attempt.available_memory[device] = get_available_memory(device)
    return attempt.available_memory[device] / attempt.divisor


def get_chunk_size(device: torch.device, is_exact: bool = False) -> int:
    """Return the number of elements to process per chunk.

    Args:
        is_exact: whether the result is independent of the chunk size, which then grows with the free memory.
    """
    if device.type == "cpu":
        return CPU_CHUNK_SIZE
    limit = MAX_EXACT_CHUNK_SIZE if is_exact else MAX_CHUNK_SIZE
    return round_down_to_power_of_two(min(get_memory_budget(device) / BYTES_PER_ELEMENT, limit))


def split_into_chunks(
    values: Tensor, elements_per_item: int, dim: int = 0, is_exact: bool = False
) -> tuple[Tensor, ...]:
    """Split `values` along `dim` into chunks, given that each item needs `elements_per_item` elements."""
    min_length = MIN_CPU_CHUNK_LENGTH if values.is_cpu else 1
    length = get_chunk_size(values.device, is_exact) // max(elements_per_item, 1)
    return values.split(max(min_length, length), dim)


def round_down_to_power_of_two(value: float) -> int:
    """Round down to a power of two, at least 1, so that a size rarely changes as free memory fluctuates.

    >>> round_down_to_power_of_two(1000.0), round_down_to_power_of_two(0.0)
    (512, 1)
    """
    return 1 << (max(int(value), 1).bit_length() - 1)


def retry_on_out_of_memory[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Call `function` again with a smaller memory budget if the GPU runs out of memory.

    If calls are nested, only the outermost retries, because it holds the tensors that must be released.
    """

    @wraps(function)
    def call_with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
        if _attempt.get() is not None:
            return function(*args, **kwargs)
        for divisor in BUDGET_DIVISORS[:-1]:
            try:
                with _start_attempt(divisor):
                    return function(*args, **kwargs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # the traceback's frames may be in reference cycles
            torch.cuda.empty_cache()
        with translate_out_of_memory(), _start_attempt(BUDGET_DIVISORS[-1]):
            return function(*args, **kwargs)

    return call_with_retries


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Replace torch's errors for a failed GPU allocation with one that names the remedies."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise GPUMemoryError(
            "The GPU ran out of memory. Set device=cpu, or free memory on the GPU. To fit in less memory, "
            "set the gate's effort=low, hold out fewer samples (cv=0.1), or lower hydra.launcher.n_jobs."
        ) from error


@contextmanager
def _start_attempt(divisor: int) -> Iterator[None]:
    token = _attempt.set(_Attempt(divisor))
    try:
        yield
    finally:
        _attempt.reset(token)
