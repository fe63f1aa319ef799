"""Each parameter of Lightning's Trainer either works, or raises an error before the pool is fitted."""

import os

import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from sklearn.linear_model import LogisticRegression

from dynens import DynamicEnsembleClassifier

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 2))
y = X[:, 0] > 0.3 * RNG.normal(size=150)


class FailingClassifier(LogisticRegression):
    def fit(self, X, y):
        raise AssertionError("the pool was fitted")


def fit_classifier(learner=None, **trainer_params):
    pool = [LogisticRegression() if learner is None else learner]
    trainer_params = {"max_epochs": 1} | trainer_params
    return DynamicEnsembleClassifier(pool, cv=2, trainer=trainer_params, random_state=0).fit(X, y)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "trainer_params",
    [
        {"precision": "bf16-mixed", "gradient_clip_val": 1.0},
        {"precision": "16-mixed", "gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"},
        {"plugins": MixedPrecision("bf16-mixed", "cpu")},
        {"callbacks": callbacks.LearningRateMonitor()},
        {"callbacks": callbacks.EarlyStopping("gate/valid_loss")},
        {"callbacks": None, "logger": True},
        {"callbacks": [callbacks.ModelCheckpoint()]},
        {"callbacks": callbacks.TQDMProgressBar()},
        {"callbacks": callbacks.ModelSummary()},
        {"callbacks": callbacks.ModelPruning("l1_unstructured")},
        {"enable_checkpointing": True, "enable_progress_bar": True, "enable_model_summary": True},
        {"accumulate_grad_batches": 3, "limit_train_batches": 0.5},
        {"max_epochs": 0},
        {"max_epochs": -1, "max_steps": 5},
        {"min_epochs": 2, "max_epochs": 2, "max_time": "00:00:01:00", "val_check_interval": 0.5},
        {"fast_dev_run": True},
        {"overfit_batches": 2},
        {"barebones": True},
        {"detect_anomaly": True, "profiler": "simple", "inference_mode": False, "sync_batchnorm": True},
    ],
    ids="-".join,
)
def test_supported_trainer_params_give_an_accurate_model(trainer_params):
    assert fit_classifier(**trainer_params).score(X, y) > 0.85


@pytest.mark.parametrize(
    "trainer_params",
    [
        {"precision": "bf16-true"},
        {"precision": "64-true"},
        {"precision": "fast"},
        {"strategy": "ddp"},
        {"gradient_clip_val": "high"},
        {"callbacks": "early_stopping"},
        {"callbacks": callbacks.EarlyStopping("val_loss")},
        {"max_epochs": -2},
        {"val_check_interval": 100},
        {"limit_train_batches": 0.01},
        {"callbacks": callbacks.BatchSizeFinder()},
    ],
    ids="-".join,
)
def test_invalid_trainer_params_raise_before_the_pool_is_fitted(trainer_params):
    with pytest.raises(ValueError, match="trainer"):
        fit_classifier(FailingClassifier(), **trainer_params)


def test_determinism_flags_are_restored_after_the_fit():
    observed_flags = set()
    callback = callbacks.LambdaCallback(
        on_train_end=lambda *_: observed_flags.add(torch.are_deterministic_algorithms_enabled())
    )
    initial_environment = dict(os.environ)
    initial_benchmark = torch.backends.cudnn.benchmark

    fit_classifier(deterministic=True, benchmark=True, callbacks=callback)

    assert observed_flags == {True}
    assert not torch.are_deterministic_algorithms_enabled()
    assert dict(os.environ) == initial_environment
    assert torch.backends.cudnn.benchmark == initial_benchmark


@pytest.mark.parametrize("trainer_params", [{}, {"callbacks": callbacks.Timer()}, {"default_root_dir": "."}])
def test_slurm_checkpoint_in_the_working_directory_is_ignored(tmp_path, monkeypatch, trainer_params):
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("a checkpoint of another program")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert fit_classifier(**trainer_params).score(X, y) > 0.85
