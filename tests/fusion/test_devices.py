"""The requirements of the CUDA path on every method, checked on a CPU. tests/cuda runs that path itself."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dynens.fusion import METHODS, training
from dynens.fusion.cuda_graphs import capture_cuda_graph
from dynens.fusion.gate.effort import EFFORT_LEVELS, EffortLevel, TrainingBudget
from dynens.fusion.lightning_trainer import CurveRecorder
from dynens.utils.devices import disable_tf32
from tests.cuda.emulator import get_kernel_name, is_synchronizing
from tests.fitting import fit_method

METHOD_TASK_PAIRS = [(name, task) for name, cls in METHODS.items() for task in cls.tasks]


def make_tensors(task, n_samples=600):
    """Return the features, the outputs of four learners, and the target."""
    generator = torch.Generator().manual_seed(0)
    X = torch.randn(n_samples, 8, generator=generator)
    noise = torch.randn(n_samples, 4, 3, generator=generator)
    if task == "regression":
        return X, X[:, :1] + noise[:, :, 0], X[:, 0]
    return X, (2 * X[:, None, :3] + noise).softmax(dim=2), X[:, :3].argmax(dim=1)


def get_storage_addresses(values):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


class SyncRecorder(TorchDispatchMode):
    """Records the operations that would synchronize a GPU with the host."""

    def __init__(self):
        super().__init__()
        self.synchronizing_kernels = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = get_kernel_name(operation)
        if is_synchronizing(name, args):
            self.synchronizing_kernels.append(name)
        return operation(*args, **(kwargs or {}))


class GraphRecorder(SyncRecorder):
    """Also records what a CUDA graph would capture: operations, scalars, shapes and input addresses."""

    def __init__(self):
        super().__init__()
        self.graph = []
        self.allocated_addresses = set()
        self.results = []  # kept alive, so that no address is reused

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        arguments = tree_leaves((args, kwargs))
        if not operation.name().startswith("profiler"):
            self.graph.append((operation, [self.describe_argument(argument) for argument in arguments]))
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        self.results.append(result)
        self.allocated_addresses |= get_storage_addresses(result) - get_storage_addresses(arguments)
        return result

    def describe_argument(self, argument):
        if isinstance(argument, int | float):
            return repr(argument)
        if not torch.is_tensor(argument):
            return type(argument)
        is_intermediate = argument.untyped_storage().data_ptr() in self.allocated_addresses
        address = None if is_intermediate or argument.numel() == 0 else argument.data_ptr()
        return argument.shape, address


@pytest.mark.parametrize(("name", "task"), METHOD_TASK_PAIRS)
def test_no_tensor_is_created_on_the_default_device(name, task, monkeypatch):
    """With `meta` as the default device, combining the data with a tensor created without `device` fails."""
    # `LightningModule.log` creates tensors on the default device, and then moves them.
    monkeypatch.setattr(LightningModule, "log", lambda *args, **kwargs: None)
    X, outputs, y = make_tensors(task)

    with torch.device("meta"):
        fusion = fit_method(METHODS[name](), X, outputs, y, trainer={"max_epochs": 1})
        results = fusion(X, outputs), fusion.weights(X, outputs)

    for result in results:
        assert result.device.type == "cpu"
        assert result.isfinite().all()
    assert all(tensor.is_meta for tensor in fusion.to("meta").state_dict().values())
    attributes = [value for module in fusion.modules() for value in vars(module).values()]
    assert not any(torch.is_tensor(value) for value in attributes)  # `to` would not move such a tensor


def test_sync_recorder_detects_synchronizing_operations():
    with SyncRecorder() as recorder:
        values = torch.arange(3)
        values[values > 0].sum().item()
    assert recorder.synchronizing_kernels == ["index", "_local_scalar_dense"]


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    ("name", "n_networks"), [("loss_predictor", 1), ("neighbor_acc", 1), ("gate", 3), ("cascade", 2)]
)
def test_every_training_step_is_the_same_graph_and_never_synchronizes(name, n_networks, task, monkeypatch):
    steps_by_network = []

    def capture_and_record(run_step, device):
        recorded_steps = []
        steps_by_network.append(recorded_steps)

        def record_step():
            with GraphRecorder() as recorder:
                run_step()
            recorded_steps.append((recorder.graph, recorder.synchronizing_kernels))

        run_step()  # the one warm-up step
        return record_step, 1

    monkeypatch.setattr(training, "capture_cuda_graph", capture_and_record)
    # Two epochs, the second of which draws batches of neighbors.
    short_effort = EffortLevel(TrainingBudget(2, 1, 2, 192, 8), TrainingBudget(2, 1, 2, 64, 8, 2), 1000, 1000)
    monkeypatch.setitem(EFFORT_LEVELS, "low", short_effort)

    fit_method(METHODS[name](), *make_tensors(task), trainer={"max_epochs": 2})

    assert len(steps_by_network) == n_networks
    for recorded_steps in steps_by_network:
        assert len(recorded_steps) == 31  # two epochs of 16 steps, minus the warm-up step
        first_graph, _ = recorded_steps[0]
        for graph, synchronizing_kernels in recorded_steps:
            assert graph == first_graph
            assert synchronizing_kernels == []


@pytest.mark.parametrize("name", ["loss_predictor", "gate"])
def test_replayed_steps_give_the_same_model_and_curves_as_lightning_steps(name):
    X, outputs, y = make_tensors("regression", n_samples=1000)

    def fit_and_predict(**extra_params):
        torch.manual_seed(0)
        recorder = CurveRecorder()
        trainer_params = {"max_epochs": 5, "logger": recorder, **extra_params}
        fusion = fit_method(METHODS[name](), X, outputs, y, trainer=trainer_params)
        return fusion(X, outputs), recorder.curves

    predictions, curves = fit_and_predict()
    # Any callback makes Lightning run each step.
    expected_predictions, expected_curves = fit_and_predict(callbacks=[Callback()])

    assert torch.equal(predictions, expected_predictions)
    assert curves == expected_curves


def test_failed_capture_warns_and_returns_the_eager_step(monkeypatch):
    for name in ("current_stream", "Stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "graph", MagicMock(side_effect=RuntimeError("not capturing")))
    step = MagicMock()

    with pytest.warns(UserWarning, match="without a CUDA graph.*not capturing"):
        replay_step, n_warm_up_steps = capture_cuda_graph(step, torch.device("cuda"))

    assert replay_step is step
    assert step.call_count == n_warm_up_steps


def test_precision_is_restored_only_when_the_last_overlapping_context_exits():
    matmul = torch.backends.cuda.matmul
    # The contexts overlap without nesting, as those of two threads can.
    first_context = disable_tf32()
    second_context = disable_tf32()
    first_context.__enter__()
    with second_context:
        first_context.__exit__(None, None, None)
        assert not matmul.allow_bf16_reduced_precision_reduction
    assert matmul.allow_bf16_reduced_precision_reduction


def test_fit_disables_tf32_and_restores_it(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    observed_precisions = set()
    callback = LambdaCallback(on_train_start=lambda *_: observed_precisions.add(matmul.fp32_precision))

    fit_method(
        METHODS["gate"](), *make_tensors("regression"), trainer={"max_epochs": 1, "callbacks": callback}
    )

    assert observed_precisions == {"ieee"}
    assert matmul.fp32_precision == "tf32"
