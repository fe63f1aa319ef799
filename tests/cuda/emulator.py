"""Two emulated CUDA devices. Kernels run on the CPU, and a tag on each storage gives its device.

The emulator records a violation for any operation that CUDA would reject or compute nondeterministically. It
also counts host synchronizations and memory, replays graphs, and rounds means as CUDA does. It does not model
speed.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import dynens
from dynens.fusion import cuda_graphs
from tests.cuda.allocator import GIB, Allocator, find_tensors
from tests.cuda.graph import EmulatedGraph

CPU = torch.device("cpu")
DEVICE_COUNT = 2
SOURCE_DIRECTORY = str(Path(dynens.__file__).parent)
SYNCHRONIZING_KERNELS = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "_linalg_eigh",
}
ATOMIC_KERNELS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce", "embedding_dense_backward"}
PASSTHROUGH_FUNCTIONS = {
    "__set__",
    "device",
    "_parse_to",
    "untyped_storage",
    "_has_compatible_shallow_copy_type",
}


def get_device(tensor):
    return getattr(tensor.untyped_storage(), "emulated_device", CPU)


def find_device(tensors):
    """Return the device of the first CUDA tensor, or the CPU if there is none."""
    return next((device for device in map(get_device, tensors) if device != CPU), CPU)


def get_kernel_name(operation):
    """Return the name of `operation` without its overload name and in-place suffix."""
    return operation.__name__.partition(".")[0].removesuffix("_")


class Emulator:
    """The state of the emulated devices. `activate` installs it in torch.

    Attributes:
        total_memory: the bytes that the driver reports. A lower `allocator.capacity` simulates another
            process that uses part of them.
        violations, synchronizations: counts by (description, source line in dynens).
    """

    def __init__(self, total_memory=8 * GIB):
        self.total_memory = total_memory
        self.memory_fractions = {}
        self.allocator = Allocator(total_memory)
        self.violations = Counter()
        self.synchronizations = Counter()
        self.current_device_index = 0
        self.capturing_graph = None
        self.graph_count = 0

    def resolve_device(self, device):
        if device is None or isinstance(device, int):
            return torch.device("cuda", self.current_device_index if device is None else device)
        device = torch.device(device)
        return self.resolve_device(device.index) if device.type == "cuda" else device

    def set_tensor_device(self, tensor, device):
        tensor.untyped_storage().emulated_device = device
        if device != CPU:
            self.allocator.register_tensor(tensor)
        return tensor

    def record_violation(self, description):
        self.violations[description, find_source_line()] += 1

    def record_synchronization(self, description):
        self.synchronizations[description, find_source_line()] += 1
        if self.capturing_graph is not None:
            self.record_violation(f"{description} during graph capture")

    def set_device(self, device):
        self.current_device_index = self.resolve_device(device).index

    @contextmanager
    def use_device(self, device):
        previous_index = self.current_device_index
        self.set_device(device)
        try:
            yield
        finally:
            self.current_device_index = previous_index

    @contextmanager
    def capture_graph(self, graph, **_):
        self.record_synchronization("graph capture")
        self.graph_count += 1
        self.capturing_graph = graph
        try:
            yield
        finally:
            self.capturing_graph = None
            graph.end_capture()

    def reset_peak_memory(self, device=None):
        self.allocator.peak_bytes = self.allocator.allocated_bytes

    def set_memory_fraction(self, fraction, device=None):
        self.memory_fractions[self.resolve_device(device).index] = fraction

    @contextmanager
    def activate(self):
        """Patch `torch.cuda`, so that dynens and Lightning's CUDA accelerator run unmodified."""
        generators = tuple(torch.Generator() for _ in range(DEVICE_COUNT))
        replacements = {
            "is_available": lambda: True,
            "device_count": lambda: DEVICE_COUNT,
            "current_device": lambda: self.current_device_index,
            "set_device": self.set_device,
            "device": self.use_device,
            "get_device_name": lambda device=None: "Emulated GPU",
            "get_device_capability": lambda device=None: (9, 0),
            "get_device_properties": lambda device=None: SimpleNamespace(
                total_memory=self.total_memory, major=9
            ),
            "is_bf16_supported": lambda **_: True,
            "mem_get_info": lambda device: (
                self.total_memory - self.allocator.allocated_bytes,
                self.total_memory,
            ),
            "memory_allocated": lambda device=None: self.allocator.allocated_bytes,
            "memory_reserved": lambda device=None: self.allocator.allocated_bytes,
            "get_per_process_memory_fraction": lambda device: self.memory_fractions.get(device.index, 1.0),
            "set_per_process_memory_fraction": self.set_memory_fraction,
            "empty_cache": lambda: None,
            "synchronize": lambda device=None: self.record_synchronization("synchronize"),
            "max_memory_allocated": lambda device=None: self.allocator.peak_bytes,
            "reset_peak_memory_stats": self.reset_peak_memory,
            "default_generators": generators,
            "get_rng_state": lambda index: generators[index].get_state(),
            "set_rng_state": lambda state, index: generators[index].set_state(state),
            "Stream": lambda device: Mock(),
            "current_stream": Mock,
            "stream": nullcontext,
            "CUDAGraph": EmulatedGraph,
            "graph": self.capture_graph,
            "is_current_stream_capturing": lambda: self.capturing_graph is not None,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.cuda, **replacements))
            stack.enter_context(
                patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True)
            )
            stack.enter_context(
                patch.object(torch.optim.Optimizer, "_accelerator_graph_capture_health_check")
            )
            cuda_graphs._get_capture_stream.cache_clear()
            stack.callback(cuda_graphs._get_capture_stream.cache_clear)
            stack.enter_context(KernelMode(self))
            stack.enter_context(DeviceMode(self))
            yield self


class DeviceMode(TorchFunctionMode):
    """A mode for torch's Python API that tracks devices, and checks that operands are on the same one."""

    def __init__(self, emulator):
        super().__init__()
        self.emulator = emulator

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self.get_attribute(function, args[0])
        if name in PASSTHROUGH_FUNCTIONS:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self.transfer_tensor(name, *args, **kwargs)
        tensors = find_tensors(args, kwargs)
        device = find_device(tensors)
        if device != CPU:
            self.check_operands(name, device, tensors, args, kwargs)
        if name == "copy_":
            device = get_device(args[0])
        if kwargs.get("device") is not None:
            device = self.emulator.resolve_device(kwargs["device"])
            kwargs["device"] = CPU
        if name in ("as_tensor", "tensor", "new_tensor"):
            return self.transfer_tensor("to", function(*args, **kwargs), device)
        result = function(*args, **kwargs)
        if device != CPU:
            for tensor in find_tensors(result):
                self.emulator.set_tensor_device(tensor, device)
        return result

    def get_attribute(self, getter, tensor):
        device = get_device(tensor)
        match getattr(getter.__self__, "__name__", ""):
            case "device":
                return device
            case "is_cuda":
                return device != CPU
            case "is_cpu":
                return device == CPU
        return getter(tensor)

    def transfer_tensor(self, name, tensor, /, *args, copy=False, **kwargs):
        source = get_device(tensor)
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if args and torch.is_tensor(args[0]):
                device = get_device(args[0])
        else:
            device = args[0] if args else name
            dtype = None
        target = source if device is None else self.emulator.resolve_device(device)
        if target != source:
            self.emulator.record_synchronization("transfer")
        result = tensor.to(dtype or tensor.dtype, copy=copy or target != source)
        return self.emulator.set_tensor_device(result, target)

    def check_operands(self, name, device, tensors, args, kwargs):
        if name in ("numpy", "__array__", "tolist"):
            self.emulator.record_synchronization("transfer")
            if name != "tolist" and not kwargs.get("force"):
                self.emulator.record_violation("numpy() on a CUDA tensor")
        if name in ("__getitem__", "__setitem__"):
            # The indices, args[1], may be on the CPU.
            tensors = find_tensors(args[0], args[2:])
            if get_device(args[0]) == CPU:
                self.emulator.record_violation(f"CPU tensor with a CUDA index or value in {name}")
        # CUDA accepts a zero-dimensional CPU tensor as a scalar operand.
        has_mixed_devices = any(
            get_device(tensor) != device and (tensor.ndim or get_device(tensor) != CPU) for tensor in tensors
        )
        if has_mixed_devices and name not in ("copy_", "backward", "__deepcopy__"):
            self.emulator.record_violation(f"mixed devices in {name}")


class KernelMode(TorchDispatchMode):
    """A mode that intercepts every kernel, including those of a backward pass."""

    def __init__(self, emulator):
        super().__init__()
        self.emulator = emulator

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run_kernel(operation, args, kwargs or {})

    def run_kernel(self, operation, args, kwargs):
        emulator = self.emulator
        name = get_kernel_name(operation)
        tensors = find_tensors(args, kwargs)
        device = find_device(tensors)
        if device != CPU:
            if is_synchronizing(name, args):
                emulator.record_synchronization(name)
            if is_nondeterministic(name, args):
                emulator.record_violation(f"nondeterministic {name}")
        if emulator.capturing_graph is not None:
            result = emulator.capturing_graph.record_operation(operation, args, kwargs)
        elif name == "mean" and device != CPU and args[0].numel() > 0:
            # CUDA multiplies the sum by 1 / n, which rounds differently from the CPU's division by n.
            total = torch.sum(*args, **kwargs)
            result = total * (total.numel() / args[0].numel())
        else:
            result = operation(*args, **kwargs)
        if device != CPU and name != "copy":
            for tensor in find_tensors(result):
                tensor.untyped_storage().emulated_device = device
        return result


def is_synchronizing(name, args):
    """Return whether the host must wait for this kernel on CUDA."""
    if name in ("index", "index_put"):
        return any(index.dtype == torch.bool for index in find_tensors(args[1]))
    return name in SYNCHRONIZING_KERNELS


def is_nondeterministic(name, args):
    """Return whether this kernel adds floats in a nondeterministic order on CUDA."""
    if name == "bincount":
        return len(find_tensors(args)) > 1
    if name == "scatter_add" and args[2].shape[args[1]] == 1:
        # Each destination receives at most one value.
        return False
    return (name in ATOMIC_KERNELS or name == "cumsum") and args[0].is_floating_point()


def find_source_line():
    """Return "path:line" for the innermost stack frame in the dynens package."""
    for frame, line_number in traceback.walk_stack(None):
        if frame.f_code.co_filename.startswith(SOURCE_DIRECTORY):
            return f"{Path(frame.f_code.co_filename).relative_to(SOURCE_DIRECTORY)}:{line_number}"
    return "outside dynens"
