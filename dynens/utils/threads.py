"""Thread-safe control of process-wide state: the global random generators and the native thread pools."""

import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

_global_state_lock = threading.RLock()
# Cached, because scanning the loaded libraries takes longer than a small fit.
_get_threadpool_controller = cache(ThreadpoolController)


@contextmanager
def fork_rng(seed: int, gpu_indices: Sequence[int] | None = None) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore their states after the block.

    The block holds a lock, so only one thread runs it at a time.

    Args:
        gpu_indices: the GPUs whose generators to seed. None: all, if CUDA is initialized.
    """
    with _global_state_lock, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        # A worker process that fits no neural network should not have to import torch.
        torch = sys.modules.get("torch")
        if torch is not None:
            if gpu_indices is None:
                gpu_indices = range(len(torch.cuda.default_generators))
            stack.enter_context(torch.random.fork_rng(gpu_indices))
            stack.enter_context(torch.enable_grad())
            torch.default_generator.manual_seed(seed)
            for gpu_index in gpu_indices:
                torch.cuda.default_generators[gpu_index].manual_seed(seed)
        yield


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit OpenMP and BLAS to one thread within the block.

    The BLAS limit is process-wide, so a block that changes it holds a lock until it has restored it.
    """
    with ExitStack() as stack:
        with _global_state_lock:
            controller = _get_threadpool_controller()
            blas_libraries = controller.select(user_api="blas").info()
            if any(library["num_threads"] > 1 for library in blas_libraries):
                stack.enter_context(_global_state_lock)
            stack.enter_context(controller.limit(limits=1))
        yield
