"""Creation and validation of Lightning's Trainer from the user's parameters, without global side effects."""

import logging
import os
import re
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    DeviceStatsMonitor,
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    ModelPruning,
    ModelSummary,
    ProgressBar,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from dynens.utils.checks import as_list
from dynens.utils.devices import disable_tf32, is_out_of_memory, use_device
from dynens.utils.text import format_exception
from dynens.utils.threads import fork_rng

DEFAULT_MAX_EPOCHS = 200
SUPPORTED_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
LOGGED_METRIC_PATTERN = re.compile(r".+/(train|valid)_loss|epoch|step")
CALLBACKS_REQUIRING_LOGGER = (LearningRateMonitor, DeviceStatsMonitor)
# Each flag defaults to whether the user passes a callback of its class.
CALLBACK_CLASS_BY_FLAG = {
    "enable_checkpointing": Checkpoint,
    "enable_progress_bar": ProgressBar,
    "enable_model_summary": ModelSummary,
}
# The Trainer's parameters that have no effect within an epoch.
EPOCH_LEVEL_PARAMS = {
    "accelerator",
    "devices",
    "logger",
    "max_epochs",
    "min_epochs",
    "max_time",
    "default_root_dir",
}
CUBLAS_WORKSPACE_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"
SINGLE_DEVICE_MESSAGE = (
    "A run uses one device, because its networks are too small to benefit from more. Leave trainer.devices "
    "and trainer.strategy at their defaults, and select the device with device=cuda:1. To use several GPUs, "
    "run a sweep (-m)."
)


class RestoreSignalHandlers(Callback):
    """Reinstalls the program's signal handlers. Lightning's exit with 0 on SIGTERM, and block a requeue."""

    def __init__(self) -> None:
        self.handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)}

    def restore_handlers(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for signum, handler in self.handlers.items():
            if handler is not None:
                signal.signal(signum, handler)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.restore_handlers()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # Lightning would ignore any further SIGINT, and exit
            self.restore_handlers()
            raise exception


class NonResumingTrainer(Trainer):
    """A Trainer that does not resume from another program's checkpoint.

    Under Slurm, `Trainer.fit` loads any hpc_ckpt_*.ckpt in `default_root_dir`. That directory is therefore
    hidden from the end of the constructor until the `setup` hook, which runs after that search.
    """

    hides_root_dir = False

    @property
    def default_root_dir(self) -> str:
        return os.devnull if self.hides_root_dir else super().default_root_dir


class RestoreRootDirectory(Callback):
    """Makes the `default_root_dir` of a `NonResumingTrainer` visible again."""

    def setup(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer.hides_root_dir = False


class CurveRecorder(Logger):
    """A logger that keeps the training curves in memory, for the report.

    Attributes:
        curves: the (step, value) pairs of each logged metric.
    """

    name = "curves"
    version = 0

    def __init__(self) -> None:
        super().__init__()
        self.curves: dict[str, list[tuple[int, float]]] = {}

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        for name, value in metrics.items():
            if name != "epoch":
                self.curves.setdefault(name, []).append((step or 0, value))

    def log_hyperparams(self, *args: object, **kwargs: object) -> None:
        """Do nothing, because the run's config already records the hyperparameters."""


@contextmanager
def open_trainer(
    trainer_params: dict[str, Any], device: torch.device, *extra_callbacks: Callback
) -> Iterator[Trainer]:
    """Yield a Trainer with the user's `trainer_params`, and restore the global state that it changes."""
    callbacks = [_prepare_callback(callback) for callback in as_list(trainer_params.get("callbacks"))]
    if trainer_params.get("logger", False) is False:
        callbacks = [
            callback for callback in callbacks if not isinstance(callback, CALLBACKS_REQUIRING_LOGGER)
        ]

    plugins = as_list(trainer_params.get("plugins"))
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins.append(LightningEnvironment())  # a job is one process, even under Slurm

    defaults: dict[str, Any] = {"max_epochs": DEFAULT_MAX_EPOCHS, "logger": False}
    for flag, cls in CALLBACK_CLASS_BY_FLAG.items():
        defaults[flag] = any(isinstance(callback, cls) for callback in callbacks)
    overrides = {
        "accelerator": device.type,
        "devices": 1 if device.index is None else [device.index],
        "plugins": plugins,
        "callbacks": [RestoreRootDirectory(), RestoreSignalHandlers(), *extra_callbacks, *callbacks],
    }
    # Lightning sets the current CUDA device, and reads the matmul precision in a way that fails under TF32.
    with (
        _suppress_lightning_output(),
        _restore_determinism_flags(),
        use_device(device),
        disable_tf32(),
    ):
        trainer = NonResumingTrainer(**{**defaults, **trainer_params, **overrides})
        trainer.hides_root_dir = True
        yield trainer


def get_max_epochs(trainer_params: dict[str, Any]) -> int | None:
    """Return the Trainer's `max_epochs`, or None if the user set no limit (-1 or None)."""
    max_epochs = trainer_params.get("max_epochs", DEFAULT_MAX_EPOCHS)
    return None if max_epochs == -1 else max_epochs


def has_step_level_params(trainer_params: dict[str, Any]) -> bool:
    """Return whether any parameter or callback may observe or change a single training step."""
    return any(
        name not in EPOCH_LEVEL_PARAMS and value not in (None, []) for name, value in trainer_params.items()
    )


def validate_trainer_params(
    trainer_params: dict[str, Any],
    device: torch.device,
    run_smoke_test: Callable[[dict[str, Any], torch.device], None],
) -> None:
    """Raise `ValueError` for `trainer_params` that cannot work.

    Args:
        run_smoke_test: trains a minimal network with the parameters that it is passed.
    """
    unknown_names = sorted(trainer_params.keys() - signature(Trainer).parameters.keys())
    if unknown_names:
        raise ValueError(
            f"Lightning's Trainer has no parameter {unknown_names[0]!r}. Remove it from trainer."
        )
    if trainer_params.get("devices", 1) not in (1, "auto") or trainer_params.get("num_nodes", 1) != 1:
        raise ValueError(SINGLE_DEVICE_MESSAGE)

    with _wrap_trainer_errors(), fork_rng(0), open_trainer(trainer_params, device) as trainer:
        pass  # the constructor validates most parameters
    if not isinstance(trainer.strategy, SingleDeviceStrategy):
        raise ValueError(SINGLE_DEVICE_MESSAGE)
    if trainer.precision not in SUPPORTED_PRECISIONS:
        raise ValueError(
            f"trainer.precision={trainer.precision} is not supported. Choose from {SUPPORTED_PRECISIONS}."
        )

    if has_step_level_params(trainer_params):
        smoke_test_params = _remove_side_effects(trainer_params)
        with _wrap_trainer_errors(), fork_rng(0):
            run_smoke_test(smoke_test_params, device)


def _remove_side_effects(trainer_params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters without anything that writes files, prints, or runs the user's callbacks."""
    excluded_classes = (*CALLBACK_CLASS_BY_FLAG.values(), *CALLBACKS_REQUIRING_LOGGER, LambdaCallback)
    callbacks = [
        callback
        for callback in as_list(trainer_params.get("callbacks"))
        if type(callback).__module__.startswith("lightning.") and not isinstance(callback, excluded_classes)
    ]
    return {
        **trainer_params,
        **dict.fromkeys(CALLBACK_CLASS_BY_FLAG, False),
        "callbacks": deepcopy(callbacks),
        "logger": False,
        "profiler": None,
    }


def _prepare_callback(callback: Any) -> Callback:
    """Validate a user's callback, and adapt it to a fit that trains several networks in turn."""
    if not isinstance(callback, Callback):
        raise TypeError(f"expected a Callback, got {callback!r}")
    monitor = getattr(callback, "monitor", None)
    if isinstance(monitor, str) and not LOGGED_METRIC_PATTERN.fullmatch(monitor):
        raise ValueError(f"monitor={monitor!r} is not a logged metric; use a name such as 'gate/valid_loss'")
    if isinstance(callback, EarlyStopping | ModelPruning):
        callback = copy(callback)  # so that its state does not carry over to the next network
    if isinstance(callback, EarlyStopping):
        callback.strict = False  # the other networks do not log the monitored metric
    return callback


@contextmanager
def _suppress_lightning_output() -> Iterator[None]:
    """Suppress Lightning's warnings, and its log messages below ERROR."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels):
                logger.setLevel(level)


@contextmanager
def _restore_determinism_flags() -> Iterator[None]:
    """Restore the process-wide state that the Trainer's `deterministic` and `benchmark` parameters set."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    workspace_config = os.environ.get(CUBLAS_WORKSPACE_VARIABLE)
    try:
        yield
    finally:
        if was_deterministic or torch.are_deterministic_algorithms_enabled():  # the setter has slow imports
            torch.use_deterministic_algorithms(was_deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        if workspace_config is None:
            os.environ.pop(CUBLAS_WORKSPACE_VARIABLE, None)
        else:
            os.environ[CUBLAS_WORKSPACE_VARIABLE] = workspace_config


@contextmanager
def _wrap_trainer_errors() -> Iterator[None]:
    """Convert any error but an out-of-memory error to a `ValueError` about the `trainer` parameter."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"Invalid trainer parameters ({format_exception(error)}). Change or remove them."
        ) from None
