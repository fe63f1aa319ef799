"""Evaluation and the command line on CUDA."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dynens
from dynens.cli.job import limit_resources
from dynens.cli.processes import ResourceAllocation
from dynens.fusion import METHODS
from dynens.utils.chunking import get_memory_budget
from tests.cuda.allocator import GIB
from tests.cuda.data import make_data, make_model

PROJECT_DIRECTORY = Path(__file__).parents[2]


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize(("task", "protocol"), [("classification", "holdout"), ("regression", "time")])
@pytest.mark.slow
def test_baseline_scores_on_cuda_match_the_cpu(task, protocol, cuda, tmp_path):
    X, y, outputs = make_data(task)
    options = {"eval": protocol, "also": ["knora_u", "ola"]}
    cpu_result = dynens.evaluate(make_model(task, "stacking", "cpu"), X, y, outputs, **options)
    expected = cpu_result.table.select_dtypes("number")

    result = dynens.evaluate(make_model(task, "gate", cuda), X, y, outputs, folder=tmp_path, **options)

    np.testing.assert_allclose(result.table.loc[expected.index, expected.columns], expected, atol=2e-3)
    assert json.loads((tmp_path / "run.json").read_text())["device"].startswith(cuda)


@pytest.mark.parametrize(
    "method", [METHODS["cascade"]([1, 2, 3]), METHODS["neighbor_acc"](max_learners=2)], ids=repr
)
def test_lazy_learner_evaluation_on_cuda_matches_the_cpu(method, cuda):
    X, y, _ = make_data("classification")
    model = make_model("classification", method, cuda, threshold=None).set_params(learners="paper")
    model = dynens.evaluate(model, X, y).model

    cuda_probabilities = model.predict_proba(X)
    cpu_probabilities = model.set_params(device="cpu").predict_proba(X)

    np.testing.assert_allclose(cuda_probabilities, cpu_probabilities, atol=1e-6)


@pytest.mark.parametrize("launcher", [["-m", "tests.cuda"], []], ids=["emulated", "hardware"])
@pytest.mark.slow
def test_train_script_runs_on_cuda(launcher, tmp_path):
    if not (launcher or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    overrides = ["model=neighbor_acc", "data=breast_cancer", "pool=paper", "n_jobs=1", "cache_dir=null"]
    command = [sys.executable, *launcher, "train.py", *overrides, f"hydra.run.dir={tmp_path}"]
    process = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "run.json").read_text())["device"].startswith("cuda:0")
    scores = json.loads((tmp_path / "metrics.json").read_text())["models"]
    assert scores["neighbor_acc"]["accuracy"]["mean"] > 0.9


@pytest.mark.parametrize(
    ("device", "n_jobs", "expected_gib"), [("auto", 2, 8), ("auto", 3, 3.5), ("cuda:1", 4, 1.5)]
)
def test_sweep_jobs_divide_the_memory_of_each_gpu(device, n_jobs, expected_gib, emulator, monkeypatch):
    # There are two GPUs of 8 GiB. Each additional process on a GPU needs 0.5 GiB for its CUDA context.
    monkeypatch.setattr("os.environ", {})
    model = make_model("regression", "mean", device)
    with limit_resources(model, ResourceAllocation(n_jobs), n_threads=torch.get_num_threads()):
        budget = get_memory_budget(torch.device("cuda:0" if device == "auto" else device))
    assert budget == expected_gib * GIB
