"""The gate with its full training budget, which is too slow for the CUDA emulator."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dynens
from tests.cuda.data import make_data, make_model
from tests.fitting import fit_method

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("error:.*CUDA graph")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_cuda_graphs_train_as_well_as_eager_steps(task, monkeypatch):
    X, y, outputs = (torch.as_tensor(values, device="cuda") for values in make_data(task, n_samples=4000))
    X = X.float()
    outputs = outputs.float()
    y = y.float() if task == "regression" else y
    expected = (y if task == "regression" else F.one_hot(y))[3000:]
    errors = {}
    for mode, use_graphs in (("graphs", "1"), ("eager", "0")):
        monkeypatch.setenv("DYNENS_GRAPHS", use_graphs)
        fusion = fit_method(dynens.Gate(effort="low"), X[:3000], outputs[:3000], y[:3000])
        errors[mode] = (fusion(X[3000:], outputs[3000:]) - expected).square().mean().item()
    assert errors["graphs"] < 2 * errors["eager"] + 1e-3


def test_model_fitted_on_a_gpu_predicts_on_the_cpu_after_loading(tmp_path):
    X, y, outputs = make_data("classification", n_samples=600)
    model = make_model("classification", "gate", "cuda", trainer=None).fit(X, y, outputs)
    model.save(tmp_path)
    for loaded_model in (pickle.loads(pickle.dumps(model)), dynens.load(tmp_path)):
        probabilities = loaded_model.set_params(device="cpu").predict_proba(X, outputs)
        np.testing.assert_allclose(probabilities, model.predict_proba(X, outputs), atol=1e-4)
