"""Peak memory of full-size jobs, on meta tensors, which have shapes but no data."""

from contextlib import nullcontext
from itertools import islice

import pytest
import torch
import torch.fx.experimental._config
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dynens.fusion import Gate
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.auxiliary import OutOfFoldEvaluator
from dynens.fusion.gate.fusion import GateFusion
from dynens.fusion.gate.kernel import KernelNeighbors
from dynens.fusion.training import TrainingModule
from dynens.utils import chunking
from dynens.utils.devices import CUDA_CONTEXT_SIZE
from tests.cuda.allocator import GIB, Allocator, find_tensors
from tests.fitting import make_oof_data

META = torch.device("meta")
N_LEARNERS = 6
N_PREDICTED_SAMPLES = 8000
MAX_MEMORY_FRACTION = 0.8


class MetaMode(TorchDispatchMode):
    """A mode that tracks the memory of meta tensors. A data-dependent result takes its largest shape."""

    def __init__(self, allocator):
        super().__init__()
        self.allocator = allocator
        self.layout_cache = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = self.run_kernel(operation, args, kwargs or {})
        for tensor in find_tensors(result):
            if tensor.is_meta:
                self.allocator.register_tensor(tensor)
        return result

    def run_kernel(self, operation, args, kwargs):
        name = operation.__name__.partition(".")[0]
        if not any(tensor.is_meta for tensor in find_tensors(args[:1])):
            return operation(*args, **kwargs)
        tensor = args[0]
        if name == "_local_scalar_dense":
            return False if tensor.dtype == torch.bool else 1
        if name == "_to_copy" and kwargs.get("device", META) != META:
            # The floats that reach the host are loss changes. Negative ones pass every significance test.
            fill_value = -1 if tensor.is_floating_point() else 1
            return torch.full(tensor.shape, fill_value, dtype=kwargs.get("dtype", tensor.dtype))
        if name == "_unique2":
            return tuple(tensor.new_empty(tensor.numel()) for _ in range(3))
        if operation.is_view or operation._schema.is_mutable or name == "_unsafe_view":
            return operation(*args, **kwargs)
        # Shape inference runs in Python and takes most of the time, so its results are cached.
        key = operation, repr(tree_map_only(torch.Tensor, get_layout, (args, kwargs)))
        if key in self.layout_cache:
            shape, stride, dtype = self.layout_cache[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device=META)
        result = operation(*args, **kwargs)
        if torch.is_tensor(result) and result.is_meta:
            self.layout_cache[key] = get_layout(result)
        return result


def get_layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def train_two_steps(module: TrainingModule, trainer_arguments):
    """Train without Lightning, which has no meta accelerator. The second step uses clustered batches."""
    module.optimizer = torch.optim.AdamW(module.parameter_groups, foreach=False)
    module.run_step()
    with torch.no_grad():
        module.sampler.draw_epoch(epoch=1000)
    module.run_step()
    module.release_data()


@pytest.fixture
def worst_case_gate(monkeypatch):
    """A gate that keeps the maximum number of configurations and references, with shortened loops."""
    iter_squared_distances = KernelNeighbors._iter_squared_distances
    forward_neighbors = KernelNeighbors.forward

    def iter_two_chunks(*args):
        return islice(iter_squared_distances(*args), 2)

    def forward_with_padding(neighbors, embeddings, exclusion=None):
        """Pad the results of the first two chunks to the number of queries."""
        return [
            F.pad(result, [0, 0] * (result.ndim - 1) + [0, len(embeddings) - len(result)])
            for result in forward_neighbors(neighbors, embeddings, exclusion)
        ]

    def select_first_configs(evaluator, networks, predict, max_configs):
        configs = evaluator.list_configs(networks)[:max_configs]
        return configs, evaluator.inputs.new_ones(len(configs))

    monkeypatch.setattr(KernelNeighbors, "_iter_squared_distances", iter_two_chunks)
    monkeypatch.setattr(KernelNeighbors, "forward", forward_with_padding)
    monkeypatch.setattr(OutOfFoldEvaluator, "select_configs", select_first_configs)
    monkeypatch.setattr(OutOfFoldEvaluator, "reduce_references", lambda evaluator, *_: evaluator)
    monkeypatch.setattr(TrainingModule, "fit", train_two_steps)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):
        yield Gate(effort="high")


def measure_peak_memory(gate, monkeypatch, gpu_bytes, n_samples, n_features, n_classes):
    """Return the peak bytes of a fit and a prediction, and the number of references that the gate stored."""
    allocator = Allocator()
    monkeypatch.setattr(
        chunking, "get_available_memory", lambda _: gpu_bytes - CUDA_CONTEXT_SIZE - allocator.allocated_bytes
    )
    output_shape = (n_samples, N_LEARNERS, n_classes) if n_classes else (n_samples, N_LEARNERS)
    with MetaMode(allocator):
        features = torch.empty(n_samples, n_features, device=META)
        outputs = torch.empty(output_shape, device=META)
        y = torch.empty(n_samples, dtype=torch.long if n_classes else torch.float32, device=META)
        data: OutOfFoldData = make_oof_data(features, outputs, y)
        method_fit = chunking.retry_on_out_of_memory(gate.learn)(data.impute_outputs())
        fusion: GateFusion = method_fit.fusion.requires_grad_(False).eval().double()
        fusion(features[:N_PREDICTED_SAMPLES].double(), outputs[:N_PREDICTED_SAMPLES].double())
    n_references = len(fusion.auxiliary_learners.best_neighbor_model.kernel_neighbors.references)
    return allocator.peak_bytes + CUDA_CONTEXT_SIZE, n_references


@pytest.mark.parametrize("gpu_gib", [8, 16, 80])
@pytest.mark.parametrize("n_classes", [0, 2], ids=["regression", "classification"])
@pytest.mark.slow
def test_high_effort_on_a_million_samples_fits_in_gpu_memory(
    n_classes, gpu_gib, worst_case_gate, monkeypatch
):
    gpu_bytes = gpu_gib * GIB

    peak_bytes, n_references = measure_peak_memory(
        worst_case_gate, monkeypatch, gpu_bytes, n_samples=1_000_000, n_features=29, n_classes=n_classes
    )

    assert n_references == 1_000_000
    assert peak_bytes < MAX_MEMORY_FRACTION * gpu_bytes


@pytest.mark.parametrize(
    ("n_samples", "n_features", "n_classes"),
    [(300_000, 1000, 0), (20_000, 10_000, 2), (50_000, 64, 1000)],
)
@pytest.mark.slow
def test_effort_is_reduced_to_fit_wide_data_in_gpu_memory(
    n_samples, n_features, n_classes, worst_case_gate, monkeypatch
):
    gpu_bytes = 8 * GIB

    with pytest.warns(UserWarning, match=f"To fit in .* of {n_samples:,} rows"):
        peak_bytes, _ = measure_peak_memory(
            worst_case_gate, monkeypatch, gpu_bytes, n_samples, n_features, n_classes
        )

    assert peak_bytes < MAX_MEMORY_FRACTION * gpu_bytes
