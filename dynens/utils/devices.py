"""Device selection, GPU memory and precision, and limits on the problem size."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from dynens.utils.memory import get_memory_limit

# The maximum of each dimension, and the remedy that the error message gives.
SIZE_LIMITS = {
    "samples": (20_000_000, "Fit on a subsample."),
    "encoded features": (20_000, "Select fewer with features= or data.drop, or pass a sparse matrix."),
    "classes": (5_000, "If the target is continuous, use regression (data.task=regression)."),
    "learners": (2_000, "Use a smaller pool."),
}
PEAK_COPY_COUNT = 3  # copies of the features and outputs that are in memory at once
CUDA_ERROR_MEMORY_ALLOCATION = 2
CUDA_CONTEXT_SIZE = 2**29  # approximate bytes that each process uses outside torch's allocator


def choose_device(name: str | torch.device) -> torch.device:
    """Validate `name` and convert it to a device. "auto" selects CUDA if it is available."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name).replace("gpu", "cuda").partition(":")
    if device_type not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise ValueError(f"device={name!r} is invalid. Choose auto, cpu, cuda or one GPU, as in cuda:1.")
    if device_type == "cpu":
        return torch.device("cpu")
    n_devices = torch.cuda.device_count()
    if int(index or 0) >= n_devices:
        raise ValueError(
            f"device={name!r} was requested, but torch finds {n_devices} CUDA devices. "
            "Set device=auto, or install a CUDA build of torch."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def get_available_memory(device: torch.device) -> float:
    """Return the bytes that this process can still allocate on a GPU, or its memory limit on the CPU."""
    if device.type == "cpu":
        return get_memory_limit()
    free, total = torch.cuda.mem_get_info(device)
    process_limit = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), process_limit) - torch.cuda.memory_allocated(device)


def limit_gpu_memory(device: torch.device, n_processes: int) -> None:
    """Limit this process to an equal fraction of the memory of a GPU that `n_processes` processes share."""
    context_fraction = CUDA_CONTEXT_SIZE / torch.cuda.get_device_properties(device).total_memory
    fraction = 1 / n_processes
    torch.cuda.set_per_process_memory_fraction(max(fraction - context_fraction, fraction / 2), device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a GPU allocation failed: in torch's allocator, in the driver or in a CUDA library."""
    return (
        isinstance(error, torch.OutOfMemoryError)
        or getattr(error, "error_code", None) == CUDA_ERROR_MEMORY_ALLOCATION
        or "_STATUS_ALLOC_FAILED" in str(error)  # cuBLAS and cuSOLVER raise a plain RuntimeError
    )


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current CUDA device within the block, and restore the previous one afterwards."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@dataclass
class _PrecisionState:
    """The state of `disable_tf32`. torch's flags are global, so the last thread to exit restores them."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    depth: int = 0
    restore_stack: ExitStack = field(default_factory=ExitStack)


_precision_state = _PrecisionState()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Accumulate matrix products in full float32. Lower precision cannot resolve small distances."""
    state = _precision_state
    with state.lock:
        if state.depth == 0:
            _set_full_precision(state.restore_stack)
        state.depth += 1
    try:
        yield
    finally:
        with state.lock:
            state.depth -= 1
            if state.depth == 0:
                state.restore_stack.close()


def _set_full_precision(restore_stack: ExitStack) -> None:
    matmul = torch.backends.cuda.matmul
    if matmul.allow_bf16_reduced_precision_reduction:
        restore_stack.callback(setattr, matmul, "allow_bf16_reduced_precision_reduction", True)
        matmul.allow_bf16_reduced_precision_reduction = False
    try:
        precision = torch.get_float32_matmul_precision()
        if precision != "highest":
            restore_stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    except RuntimeError:
        # The user set a backend's `fp32_precision`, and torch rejects mixing that API with the global one.
        for backend in (matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            restore_stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"


def check_problem_size(
    n_samples: int, n_features: int, n_classes: int, n_learners: int, device: torch.device
) -> None:
    """Raise ValueError if the problem exceeds `SIZE_LIMITS`, or the memory of the host or of `device`."""
    sizes = {
        "samples": n_samples,
        "encoded features": n_features,
        "classes": n_classes,
        "learners": n_learners,
    }
    for dimension, size in sizes.items():
        limit, remedy = SIZE_LIMITS[dimension]
        if size > limit:
            raise ValueError(f"There are {size:,} {dimension}, and the limit is {limit:,}. {remedy}")

    n_elements = n_samples * (n_features + n_learners * max(n_classes, 2))
    required_bytes = PEAK_COPY_COUNT * torch.float32.itemsize * n_elements
    for checked_device in (torch.device("cpu"), device):
        available_bytes = get_available_memory(checked_device)
        if required_bytes > available_bytes:
            message = (
                f"{n_samples:,} held-out samples with {n_features:,} features and {n_learners} learners need "
                f"about {required_bytes / 1e9:.1f} GB, but this process may use "
                f"{available_bytes / 1e9:.1f} GB on {checked_device}. "
                "Hold out fewer samples (cv=0.1), or select fewer features."
            )
            if checked_device.type == "cuda":
                message += " Or set device=cpu, or lower hydra.launcher.n_jobs."
            raise ValueError(message)
