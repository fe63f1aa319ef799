"""Every method on CUDA: parity with the CPU, determinism, and the side effects of a fit."""

import gc
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.model_selection import TimeSeriesSplit

import dynens
from dynens.fusion import CLASSIC_METHODS, METHODS
from dynens.fusion.gate.near_duplicates import NearDuplicateRouter
from tests.cuda.data import make_data, make_model

METHOD_TASK_PAIRS = [(name, task) for name, method in METHODS.items() for task in method.tasks]
TASKS = ["classification", "regression"]
pytestmark = [pytest.mark.usefixtures("short_training"), pytest.mark.filterwarnings("error:.*CUDA graph")]


def predict_full_frame(model, X, outputs):
    return model.predict_frame(X, outputs, weights=True, coverage=0.8)


@pytest.mark.parametrize(("name", "task"), METHOD_TASK_PAIRS)
def test_model_fitted_on_cuda_predicts_the_same_when_loaded_on_either_device(name, task, cuda, tmp_path):
    X, y, outputs = make_data(task, n_learners=10)
    outputs[::7, 1] = np.nan
    method = dynens.Cascade(list(range(1, 11))) if name == "cascade" else name
    model = make_model(task, method, cuda)
    sample_weight = 1 + np.arange(300) % 3
    groups = np.arange(300) // 2
    model.fit(X[:300], y[:300], outputs[:300], sample_weight=sample_weight, groups=groups)
    expected = predict_full_frame(model, X[300:], outputs[300:])
    model.save(tmp_path)

    assert {str(tensor.device) for tensor in model.fusion_.state_dict().values()} <= {cuda}
    for device in ("cpu", cuda):
        actual = predict_full_frame(dynens.load(tmp_path, device=device), X[300:], outputs[300:])
        pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [*CLASSIC_METHODS, "majority", "confidence", "greedy", "stacking"])
def test_non_neural_method_predicts_the_same_labels_when_fitted_on_either_device(name, cuda):
    X, y, outputs = make_data("classification", n_samples=800, n_learners=10)
    predictions = {}
    for device in ("cpu", cuda):
        model = make_model("classification", name, device)
        model.fit(X[:300], y[:300], outputs[:300], groups=False)
        predictions[device] = model.predict(X[300:], outputs[300:])
    np.testing.assert_array_equal(predictions[cuda], predictions["cpu"])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["gate", "stacking", "neighbor_acc", "des_clustering"])
def test_same_seed_gives_identical_predictions(name, task, cuda):
    X, y, outputs = make_data(task)
    outputs[::3, 0] = np.nan
    sample_weight = np.random.default_rng(0).random(len(y))
    predictions = []
    for _ in range(2):
        model = make_model(task, name, cuda).fit(X, y, outputs, sample_weight)
        predictions.append(predict_full_frame(model, X, outputs))
    pd.testing.assert_frame_equal(*predictions, check_exact=True)


@pytest.mark.parametrize("task", TASKS)
def test_cuda_graph_training_matches_eager_training(task, cuda, monkeypatch):
    X, y, outputs = make_data(task)
    predictions = []
    for use_graphs in ("1", "0"):
        monkeypatch.setenv("DYNENS_GRAPHS", use_graphs)
        model = make_model(task, "loss_predictor", cuda).fit(X, y, outputs)
        predictions.append(predict_full_frame(model, X, outputs))
    pd.testing.assert_frame_equal(*predictions, rtol=0, atol=1e-5)


def test_gate_with_time_series_splits_outperforms_a_single_learner(cuda):
    X, y, outputs = make_data("regression")
    model = make_model("regression", "gate", cuda, cv=TimeSeriesSplit(3)).fit(X, y, outputs)
    assert np.mean((model.predict(X, outputs) - y) ** 2) < np.mean((outputs[:, 0] - y) ** 2)


def test_gate_detects_near_duplicates(cuda):
    X, y, outputs = (values.repeat(2, axis=0) for values in make_data("classification", n_samples=250))
    X += np.random.default_rng(1).normal(scale=1e-3, size=X.shape)
    model = make_model("classification", "gate", cuda).fit(X, y, outputs)
    assert isinstance(model.fusion_, NearDuplicateRouter)
    assert np.mean(model.predict(X, outputs) == y) > 0.7


def test_cascade_selects_the_same_learners_on_either_device(cuda):
    X, y, outputs = make_data("classification")
    model = make_model("classification", dynens.Cascade([1, 2, 3, 4]), cuda).fit(X, y, outputs)
    outputs[:, 1:] = np.nan
    cuda_selection = model.ask(X, outputs)
    cpu_selection = model.set_params(device="cpu").ask(X, outputs)
    assert cuda_selection.tolist() == cpu_selection.tolist()


@pytest.mark.parametrize("n_queries", [1, 600])
@pytest.mark.parametrize("distribution", ["off_center", "integers", "outliers"])
def test_knn_matches_a_stable_sort_of_exact_distances(distribution, n_queries, cuda):
    noise = np.random.default_rng(0).normal(size=(6000, 13)).astype(np.float32)
    references = {"off_center": noise + 1e3, "integers": noise.round(), "outliers": noise**7}[distribution]
    queries = references[:n_queries]
    expected = cdist(queries, references).argsort(axis=1, kind="stable")[:, :10]
    _, indices = dynens.knn(queries, torch.as_tensor(references, device=cuda), 10)
    np.testing.assert_array_equal(indices.cpu(), expected)


@pytest.mark.parametrize(
    "trainer", [{"gradient_clip_val": 1.0}, {"deterministic": True}, {"precision": "bf16-mixed"}], ids=str
)
def test_fit_accepts_trainer_params_under_tf32_and_restores_tf32(trainer, cuda, monkeypatch, request):
    monkeypatch.setattr("lightning.pytorch.accelerators.cuda._check_cuda_matmul_precision", read_precision)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    X, y, outputs = make_data("classification", n_samples=200)
    model = make_model("classification", "gate", cuda, trainer={"max_epochs": 1, **trainer})
    assert np.mean(model.fit(X, y, outputs).predict(X, outputs) == y) > 0.7
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def read_precision(device):
    """Read the matmul precision as Lightning's check does. That check is cached, so it runs only once."""
    torch.get_float32_matmul_precision()


def test_fit_leaves_the_current_device_unchanged(emulator):
    make_model("regression", "neighbor_acc", "cuda:1").fit(*make_data("regression"))
    assert torch.cuda.current_device() == 0


def test_transfer_to_the_cpu_releases_all_gpu_memory(emulator):
    X, y, outputs = make_data("classification")
    model = make_model("classification", "gate", "cuda").fit(X, y, outputs)
    expected = model.predict_proba(X, outputs)
    unpickled_model = pickle.loads(pickle.dumps(model))
    model.set_params(device="cpu").predict(X, outputs)
    gc.collect()
    assert emulator.allocator.allocated_bytes == 0
    np.testing.assert_allclose(unpickled_model.predict_proba(X, outputs), expected)
