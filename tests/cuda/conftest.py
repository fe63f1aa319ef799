import pytest
import torch

from dynens.fusion.gate.effort import EFFORT_LEVELS, EffortLevel, TrainingBudget
from tests.cuda.emulator import Emulator


@pytest.fixture
def emulator():
    """An active emulator. Any violation that it records fails the test."""
    with Emulator().activate() as active_emulator:
        yield active_emulator
    assert not active_emulator.violations


@pytest.fixture(params=["emulated", "hardware"])
def cuda(request):
    """The name of the last CUDA device. The test runs once under emulation and once on hardware."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return f"cuda:{torch.cuda.device_count() - 1}"


@pytest.fixture
def short_training(monkeypatch):
    """Reduce the gate's effort to small networks and two epochs. The second uses neighbor batches."""
    neighbor_budget = TrainingBudget(2, 2, 2, 192, 8)
    network_budget = TrainingBudget(2, 2, 2, 64, 8, depth=2)
    effort = EffortLevel(
        neighbor_budget, network_budget, max_samples=1000, max_references=1000, min_references=200
    )
    monkeypatch.setitem(EFFORT_LEVELS, "high", effort)
    monkeypatch.setitem(EFFORT_LEVELS, "low", effort)
