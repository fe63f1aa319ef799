"""Recovery when a GPU has less free memory than its driver reported, as when another process uses it."""

import numpy as np
import pytest
import torch

import dynens
from dynens.cli import exit_on_bad_input
from dynens.utils.chunking import get_chunk_size
from tests.cuda.allocator import GIB
from tests.cuda.data import make_data, make_model

MIB = 2**20


@pytest.mark.parametrize(("free_memory", "expected"), [(80 * GIB, 2**24), (5 * GIB, 2**24), (GIB, 2**22)])
def test_chunk_size_decreases_only_when_free_memory_is_low(free_memory, expected, emulator, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_memory, 80 * GIB))
    assert get_chunk_size(torch.device("cuda:0")) == expected


def test_knn_retries_with_smaller_chunks(emulator):
    points = torch.randn(8000, 8, generator=torch.Generator().manual_seed(0))
    emulator.allocator.capacity = 64 * MIB
    _, indices = dynens.knn(points, points.cuda(), 5)
    assert emulator.allocator.failure_count > 0
    assert torch.equal(indices.cpu(), dynens.knn(points, points, 5)[1])


def test_fit_and_prediction_retry_with_smaller_chunks(emulator):
    X, y, outputs = make_data("classification", n_samples=6000)
    expected = make_model("classification", "des_kl", "cpu").fit(X, y, outputs).predict(X, outputs)
    emulator.allocator.capacity = 48 * MIB
    model = make_model("classification", "des_kl", "cuda").fit(X, y, outputs)
    fit_failure_count = emulator.allocator.failure_count
    np.testing.assert_array_equal(model.predict(X, outputs), expected)
    assert 0 < fit_failure_count < emulator.allocator.failure_count


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("capacity", [0, 10**5, 10**6])
def test_exhausted_retries_exit_with_a_message_that_names_device_and_effort(capacity, emulator):
    emulator.allocator.capacity = capacity
    model = make_model("regression", "gate", "cuda", trainer={"gradient_clip_val": 1})
    with pytest.raises(SystemExit, match=r"^error: The GPU ran out of memory. Set device=cpu.*effort=low"):
        exit_on_bad_input(lambda: dynens.evaluate(model, *make_data("regression")))


def test_model_predicts_on_the_cpu_after_a_failed_transfer_to_cuda(emulator):
    X, y, outputs = make_data("classification")
    model = make_model("classification", "knora_u", "cpu").fit(X, y, outputs)
    expected = model.predict(X, outputs)
    # This capacity holds the reference features, but not the other buffers.
    emulator.allocator.capacity = 21_000
    with pytest.raises(MemoryError, match="device=cpu"):
        model.set_params(device="cuda").predict(X, outputs)
    np.testing.assert_array_equal(model.set_params(device="cpu").predict(X, outputs), expected)
