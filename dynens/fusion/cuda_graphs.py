"""CUDA graphs for steps whose small kernels would otherwise be bound by Python's launch overhead."""

import os
import threading
from collections.abc import Callable
from functools import cache

import torch

from dynens.utils import progress
from dynens.utils.devices import is_out_of_memory
from dynens.utils.text import format_exception

WARM_UP_STEPS = 3  # they allocate optimizer state and library workspaces, which a capture cannot

StepFunction = Callable[[], None]


def capture_cuda_graph(step: StepFunction, device: torch.device) -> tuple[StepFunction, int]:
    """Capture `step` as a CUDA graph, after running it WARM_UP_STEPS times.

    Returns:
        The function that replays the graph, and the number of steps that were run. The function is `step`
        itself if `device` is not a GPU, if DYNENS_GRAPHS=0, or if the capture fails.
    """
    if device.type != "cuda" or os.environ.get("DYNENS_GRAPHS") == "0":
        return step, 0
    with torch.cuda.device(device):
        main_stream = torch.cuda.current_stream()
        capture_stream = _get_capture_stream(device, threading.get_ident())
        capture_stream.wait_stream(main_stream)
        with torch.cuda.stream(capture_stream):
            for _ in range(WARM_UP_STEPS):
                step()
        main_stream.wait_stream(capture_stream)
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer block restores the current stream, which a failed capture does not.
            with (
                torch.cuda.stream(main_stream),
                torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"),
            ):
                step()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            progress.emit_warning(
                f"Training continues without a CUDA graph, which is slower ({format_exception(error)})."
            )
            return step, WARM_UP_STEPS
    return graph.replay, WARM_UP_STEPS


@cache  # torch keeps a cuBLAS workspace of up to 32 MiB for each stream
def _get_capture_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
