import numpy as np
import pytest
import torch


@pytest.fixture
def rng():
    """A seeded NumPy generator. The fixture also seeds torch's global generator."""
    torch.manual_seed(0)
    return np.random.default_rng(0)
