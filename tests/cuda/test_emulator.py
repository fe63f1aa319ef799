"""The emulator detects the violations that the other CUDA tests depend on it for."""

import pytest
import torch

from tests.cuda.emulator import Emulator

VIOLATING_OPERATIONS = {
    "mixed devices in add": lambda values: values + torch.ones(3),
    "mixed devices in mul": lambda values: values * values.to("cuda:1"),
    "numpy() on a CUDA tensor": lambda values: values.numpy(),
    "nondeterministic cumsum": lambda values: values.cumsum(0),
    "nondeterministic index_add": lambda values: (
        values.requires_grad_().index_select(0, values.long()).sum().backward()
    ),
}


@pytest.mark.parametrize("violation", VIOLATING_OPERATIONS)
def test_emulator_records_violation(violation):
    with Emulator().activate() as emulator:
        VIOLATING_OPERATIONS[violation](torch.ones(3, device="cuda"))
    assert [description for description, _ in emulator.violations] == [violation]


def test_emulator_records_synchronization_during_capture():
    with Emulator().activate() as emulator:
        values = torch.ones(3, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            values.sum().item()
    assert [description for description, _ in emulator.violations] == [
        "_local_scalar_dense during graph capture"
    ]


def test_mean_multiplies_the_sum_by_the_reciprocal_of_the_count(cuda):
    # In float64, 7 * (1 / 10) > 7 / 10.
    assert (torch.arange(10, device=cuda) < 7).mean(dtype=torch.float64).item() > 0.7


def test_graph_operations_take_effect_at_replay_and_not_at_capture(cuda):
    total = torch.zeros(1, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(cuda), torch.cuda.graph(graph):
        total += 2 * total + 1
    assert total.item() == 0
    graph.replay()
    graph.replay()
    assert total.item() == 4


def test_allocator_counts_a_view_as_its_whole_storage(emulator):
    view = torch.ones(1000, device="cuda")[:1]
    assert emulator.allocator.allocated_bytes == 4000
    del view
    assert emulator.allocator.allocated_bytes == 0
