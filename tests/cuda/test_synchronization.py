"""The number of host synchronizations in a fit on CUDA."""

from dynens import Gate
from tests.cuda.data import make_data, make_model


def test_gate_fit_rarely_synchronizes_with_the_host(emulator):
    model = make_model("classification", Gate(effort="low"), "cuda", trainer=None)
    model.fit(*make_data("classification", n_samples=1000))
    # One graph each for three networks, the stack and the confusion correction.
    assert emulator.graph_count >= 5
    assert emulator.synchronizations.total() < 300
