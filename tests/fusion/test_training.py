"""The Lightning modules that train ensembles of networks."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from dynens.fusion.batches import RandomBatchSampler
from dynens.fusion.lightning_trainer import DEFAULT_MAX_EPOCHS
from dynens.fusion.nets import create_mlp_ensemble
from dynens.fusion.training import EarlyStoppingModule, LinearDecayModule
from dynens.utils import progress
from tests.fitting import make_oof_data

N_SCHEDULED_EPOCHS = 3


def make_regression_data():
    torch.manual_seed(0)
    X = torch.randn(60, 2)
    return make_oof_data(X, X, X[:, 0].clone())


def compute_squared_errors(data, net, indices):
    return (net(data.features[indices])[:, :, 0] - data.y[indices]).square()


def make_early_stopping_training(data):
    net = create_mlp_ensemble([2, 1], like=data.features)
    return EarlyStoppingModule(
        "test", net, partial(compute_squared_errors, data), data, data.folds.make_inner_splits(2)[:1]
    )


def make_scheduled_training(data):
    def compute_loss(net, indices):
        return compute_squared_errors(data, net, indices).mean(dim=1)

    net = create_mlp_ensemble([2, 1], like=data.features)
    sampler = RandomBatchSampler(data.folds.make_inner_splits(2)[:1], 8, data.y.device)
    parameter_groups = [(list(net.parameters()), 0.1)]
    one = torch.ones(1)
    return LinearDecayModule(
        "test", net, compute_loss, sampler, parameter_groups, N_SCHEDULED_EPOCHS, one, one
    )


@pytest.fixture
def progress_state(monkeypatch):
    """The total and the completed count of the last progress bar."""
    state = {}

    def advance_bar():
        state["completed"] += 1

    @contextmanager
    def record_bar(description, total):
        state.update(total=total, completed=0)
        yield advance_bar

    monkeypatch.setattr(progress, "show_bar", record_bar)
    return state


@pytest.mark.parametrize(
    ("trainer_params", "expected_epochs"),
    [
        ({}, N_SCHEDULED_EPOCHS),
        ({"max_epochs": -1}, N_SCHEDULED_EPOCHS),
        ({"max_epochs": 2}, 2),
        ({"min_epochs": 5}, 5),
    ],
)
def test_progress_total_of_scheduled_training_is_its_epoch_count(
    trainer_params, expected_epochs, progress_state
):
    make_scheduled_training(make_regression_data()).fit(trainer_params)

    assert progress_state == {"total": expected_epochs, "completed": expected_epochs}


@pytest.mark.parametrize(
    ("trainer_params", "expected_total"),
    [
        ({"max_epochs": 2}, 2),
        ({"max_steps": 1}, DEFAULT_MAX_EPOCHS),
        ({"max_epochs": -1, "max_steps": 1}, None),
    ],
)
def test_progress_total_under_early_stopping_is_max_epochs(trainer_params, expected_total, progress_state):
    make_early_stopping_training(make_regression_data()).fit(trainer_params)

    assert progress_state["total"] == expected_total


@pytest.mark.parametrize("make_training", [make_early_stopping_training, make_scheduled_training])
def test_fit_releases_the_data_without_garbage_collection(make_training, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    data = make_regression_data()
    references = [weakref.ref(tensor) for tensor in (data.features, data.y, data.sample_weight)]
    training = make_training(data)
    del data

    training.fit({"max_epochs": 1})

    assert all(reference() is None for reference in references)
