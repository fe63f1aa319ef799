"""Lightning modules that train the members of an ensemble of networks in parallel.

Methods import this module inside the functions that train, so that prediction never imports Lightning.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dynens.fusion.batches import STEPS_PER_EPOCH, RandomBatchSampler
from dynens.fusion.cuda_graphs import capture_cuda_graph
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.lightning_trainer import get_max_epochs, has_step_level_params, open_trainer
from dynens.fusion.nets import create_mlp_ensemble
from dynens.splits import Split
from dynens.utils import progress

# Maps a network and (n_members, b) sample indices to losses: (n_members, b) for `EarlyStoppingModule`,
# and (n_members,) for `LinearDecayModule`.
LossFunction = Callable[[Any, Tensor], Tensor]

DEFAULT_BATCH_SIZE = 256
WEIGHT_DECAY = 0.02
EMA_UPDATE_RATE = 0.05  # 1 - the decay of the parameters' exponential moving average
MAX_VALIDATION_BATCHES = 32
BATCHES_PER_VALIDATION_CHUNK = 4


class TrainingModule(LightningModule):
    """The base class, which minimizes each member's loss with AdamW, and logs `<name>/train_loss`.

    A step reads and writes only device tensors with fixed addresses, so that it can be replayed as a CUDA
    graph. By default, Lightning therefore sees an epoch as one batch, and `training_step` runs all of its
    steps. If the user's Trainer parameters or callbacks act on single steps, Lightning runs each step
    itself, with the same result.

    Args:
        name: the prefix of the logged metrics, which the progress bar also shows.
        parameter_groups: AdamW's parameter groups.
    """

    def __init__(
        self,
        name: str,
        net: nn.Module,
        loss_function: LossFunction,
        sampler: RandomBatchSampler,
        parameter_groups: list[dict[str, Any]],
    ) -> None:
        super().__init__()
        self.name = name
        self.net = net
        self.loss_function = loss_function
        self.sampler = sampler
        self.parameter_groups = parameter_groups
        self.step_count = sampler.batch_indices.new_zeros(1)
        self.train_loss = torch.zeros((), device=self.step_count.device)  # the mean over the current epoch
        self.replay_step: Callable[[], None] | None = None
        self.uses_lightning_steps = False

    def fit(self, trainer_params: dict[str, Any]) -> None:
        """Train with a Trainer that has the user's `trainer_params`. This can be called only once."""
        self.uses_lightning_steps = has_step_level_params(trainer_params)
        loader = StepLoader(STEPS_PER_EPOCH if self.uses_lightning_steps else 1)
        try:
            with progress.show_bar(
                f"Training {self.name}", total=self.count_epochs(trainer_params)
            ) as advance:
                progress_callback = LambdaCallback(on_train_epoch_end=lambda *_: advance())
                with open_trainer(trainer_params, self.step_count.device, progress_callback) as trainer:
                    trainer.fit(self, loader)
        finally:
            self.release_data()

    def count_epochs(self, trainer_params: dict[str, Any]) -> int | None:
        """Return the number of epochs that run unless training stops early, or None if it has no limit."""
        return get_max_epochs(trainer_params)

    def release_data(self) -> None:
        """Drop the references to the training data and the CUDA graph, which frees their device memory.

        The Trainer has reference cycles, so it keeps this module alive until the next garbage collection.
        """
        del self.sampler
        del self.loss_function
        self.replay_step = None

    def compute_batch_losses(self, indices: Tensor) -> Tensor:
        """Compute each member's loss on its mini-batch: (n_members, b) sample indices -> (n_members,)."""
        raise NotImplementedError

    def finish_step(self) -> None:
        """Update the state that changes after each optimizer step. This runs without gradient tracking."""
        self.step_count += 1

    def forward(self) -> Tensor:
        """Compute the sum of the members' losses on the current step's mini-batch."""
        indices = self.sampler.batch_indices.index_select(0, self.step_count % STEPS_PER_EPOCH)[0]
        losses = self.compute_batch_losses(indices)
        self.train_loss += losses.detach().mean() / STEPS_PER_EPOCH
        return losses.sum()

    def run_step(self) -> None:
        """Run one complete training step without Lightning."""
        self.optimizer.zero_grad()
        loss = self()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            self.finish_step()

    def log_loss(self, metric_name: str, loss: Tensor) -> None:
        """Log `loss` only if a logger or a callback may read it, because this synchronizes with the host."""
        if self.loggers or self.uses_lightning_steps:
            self.log(f"{self.name}/{metric_name}", loss)

    # The remaining methods are Lightning's hooks.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under mixed precision, Lightning cannot clip the gradients of a fused optimizer.
        fused = not (self.trainer.gradient_clip_val and "mixed" in self.trainer.precision)
        capturable = self.step_count.is_cuda
        self.optimizer = torch.optim.AdamW(
            self.parameter_groups, fused=fused, foreach=False, capturable=capturable
        )
        return self.optimizer

    def on_train_epoch_start(self) -> None:
        with torch.no_grad():
            self.sampler.draw_epoch(self.current_epoch)

    def training_step(self, batch: int) -> Tensor | None:
        if self.uses_lightning_steps:
            return self()
        n_warm_up_steps = 0
        if self.replay_step is None:
            self.replay_step, n_warm_up_steps = capture_cuda_graph(self.run_step, self.step_count.device)
        for _ in range(STEPS_PER_EPOCH - n_warm_up_steps):
            self.replay_step()
        return None

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, closure: Any = None) -> None:
        if self.uses_lightning_steps:
            optimizer.step(closure=closure)
        else:
            closure()  # calls `training_step`, which steps the optimizer

    @torch.no_grad()
    def on_train_batch_end(self, *args: Any) -> None:
        if self.uses_lightning_steps:
            self.finish_step()

    def on_train_epoch_end(self) -> None:
        self.log_loss("train_loss", self.train_loss.clone())
        if self.loggers and not self.uses_lightning_steps:
            self.log("step", self.step_count[0] - 1.0)  # replaces Lightning's count, which is one per epoch
        self.train_loss.zero_()

    def on_train_end(self) -> None:
        self.optimizer.zero_grad()
        if not self.uses_lightning_steps:
            # No callback can read the optimizer's state, and the teardown would copy it to the host.
            self.optimizer.state.clear()

    def cpu(self) -> Self:
        """Stay on the device when Lightning's teardown calls this, because the network is used there next."""
        return self


class StepLoader:
    """A data loader that yields only step indices. The mini-batches come from the sampler, on the device."""

    def __init__(self, n_steps: int) -> None:
        self.n_steps = n_steps

    def __len__(self) -> int:
        return self.n_steps

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.n_steps))


class EarlyStoppingModule(TrainingModule):
    """Trains one member of `net` on each of `splits`, with early stopping on the validation loss.

    Validation uses an exponential moving average of the parameters, which is less noisy than the parameters
    themselves. The members' mean validation loss is logged as `<name>/valid_loss`.

    Args:
        n_epochs_no_change: training stops after this many consecutive epochs in which no member improves.
        tolerance: the relative decrease of a member's best validation loss that counts as an improvement.

    Attributes:
        best_net: the result, which has each member's averaged parameters from its best epoch.
        validation_indices: (n_members, max_count) a subsample of each split's validation set, padded.
        validation_weight: (n_members, max_count) sample weights that sum to 1, and are 0 for the padding.
    """

    def __init__(
        self,
        name: str,
        net: Any,
        loss_function: LossFunction,
        data: OutOfFoldData,
        splits: list[Split],
        learning_rate: float = 3e-3,
        n_epochs_no_change: int = 6,
        tolerance: float = 2e-3,
        batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> None:
        sampler = RandomBatchSampler(splits, batch_size, data.y.device)
        parameter_group = {
            "params": list(net.parameters()),
            "lr": learning_rate,
            "weight_decay": WEIGHT_DECAY,
        }
        super().__init__(name, net, loss_function, sampler, [parameter_group])
        self.sample_weight = data.sample_weight
        self.n_epochs_no_change = n_epochs_no_change
        self.tolerance = tolerance
        self.epochs_without_improvement = 0
        self.ema_net = deepcopy(net).requires_grad_(False).eval()
        self.best_net = deepcopy(net).requires_grad_(False).eval()
        self.validation_indices, self.validation_weight = draw_validation_samples(
            splits, data.sample_weight, max_samples=MAX_VALIDATION_BATCHES * batch_size
        )

    def fit(self, trainer_params: dict[str, Any]) -> None:
        self.best_losses = self.compute_validation_losses()  # an epoch must improve on the initial network
        super().fit(trainer_params)

    def release_data(self) -> None:
        super().release_data()
        del self.sample_weight

    def compute_batch_losses(self, indices: Tensor) -> Tensor:
        return (self.loss_function(self.net, indices) * self.sample_weight[indices]).mean(dim=1)

    def finish_step(self) -> None:
        super().finish_step()
        for ema_parameter, parameter in zip(self.ema_net.parameters(), self.net.parameters()):
            ema_parameter.lerp_(parameter, EMA_UPDATE_RATE)

    @torch.no_grad()
    def compute_validation_losses(self) -> Tensor:
        """Compute (n_members,) the loss of each member of `ema_net` on its validation samples."""
        chunks = self.validation_indices.split(BATCHES_PER_VALIDATION_CHUNK * self.sampler.batch_size, dim=1)
        losses = torch.cat([self.loss_function(self.ema_net, indices) for indices in chunks], dim=1)
        return (losses * self.validation_weight).sum(dim=1)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        losses = self.compute_validation_losses()
        is_best = losses < self.best_losses
        for best_parameter, ema_parameter in zip(self.best_net.parameters(), self.ema_net.parameters()):
            best_parameter.copy_(
                ema_parameter.where(reshape_for_broadcast(is_best, best_parameter), best_parameter)
            )

        if (losses < self.best_losses * (1 - self.tolerance)).any():
            self.epochs_without_improvement = 0
        else:
            self.epochs_without_improvement += 1
        self.trainer.should_stop = self.epochs_without_improvement >= self.n_epochs_no_change
        self.best_losses = self.best_losses.fmin(losses)
        self.log_loss("valid_loss", losses.mean())


class LinearDecayModule(TrainingModule):
    """Trains `net` for `n_epochs`. Over the second half, the learning rates decay linearly to zero.

    Each member has its own learning rate and weight decay, but AdamW has only one of each for a whole
    tensor. So AdamW runs without decay, and `finish_step` rescales its update and applies the decay.

    Args:
        parameter_groups: pairs of parameters and their base learning rate.
        learning_rate_scale: (n_members,) each member's factor on the base learning rates.
        weight_decay: (n_members,) each member's decoupled weight decay.
    """

    def __init__(
        self,
        name: str,
        net: nn.Module,
        loss_function: LossFunction,
        sampler: RandomBatchSampler,
        parameter_groups: list[tuple[list[Tensor], float]],
        n_epochs: int,
        learning_rate_scale: Tensor,
        weight_decay: Tensor,
    ) -> None:
        optimizer_groups = [
            {"params": parameters, "lr": learning_rate, "weight_decay": 0}
            for parameters, learning_rate in parameter_groups
        ]
        super().__init__(name, net, loss_function, sampler, optimizer_groups)
        self.n_epochs = n_epochs
        self.learning_rate_scale = learning_rate_scale
        self.weight_decay = weight_decay
        # Each parameter, its value before the current step, and its base learning rate.
        self.parameter_states = [
            (parameter, parameter.detach().clone(), learning_rate)
            for parameters, learning_rate in parameter_groups
            for parameter in parameters
        ]

    def count_epochs(self, trainer_params: dict[str, Any]) -> int:
        n_epochs = max(self.n_epochs, trainer_params.get("min_epochs") or 0)
        max_epochs = get_max_epochs(trainer_params)
        return n_epochs if max_epochs is None else min(n_epochs, max_epochs)

    def compute_batch_losses(self, indices: Tensor) -> Tensor:
        with torch.autocast(indices.device.type, enabled=False):  # distances need full float32 precision
            return self.loss_function(self.net, indices)

    def finish_step(self) -> None:
        schedule_factor = (2 - 2 * self.step_count / (self.n_epochs * STEPS_PER_EPOCH)).clamp(0, 1)
        update_scale = self.learning_rate_scale * schedule_factor
        decay_scale = update_scale * self.weight_decay
        for parameter, value, learning_rate in self.parameter_states:
            # value += update_scale * (AdamW's update), and then value *= 1 - learning_rate * decay_scale
            value.lerp_(parameter, reshape_for_broadcast(update_scale, parameter))
            value.addcmul_(value, reshape_for_broadcast(decay_scale, parameter), value=-learning_rate)
            parameter.copy_(value)
        super().finish_step()

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        self.trainer.should_stop = self.current_epoch + 1 >= self.n_epochs


def reshape_for_broadcast(member_values: Tensor, parameter: Tensor) -> Tensor:
    """View (n_members,) values as (n_members, 1, ..., 1), so that they broadcast against `parameter`."""
    trailing_shape = (1,) * (parameter.ndim - 1)
    return member_values.view(-1, *trailing_shape)


def draw_validation_samples(
    splits: list[Split], sample_weight: Tensor, max_samples: int
) -> tuple[Tensor, Tensor]:
    """Draw up to `max_samples` validation indices of each split. Return them and their weights, padded."""
    device = sample_weight.device
    indices_by_member = []
    weights_by_member = []
    for _, validation_indices in splits:
        permutation = torch.randperm(len(validation_indices), device=device)
        indices = torch.as_tensor(validation_indices, device=device)[permutation[:max_samples]]
        weights = sample_weight[indices]
        indices_by_member.append(indices)
        weights_by_member.append(weights / weights.sum())
    return pad_sequence(indices_by_member, batch_first=True), pad_sequence(
        weights_by_member, batch_first=True
    )


def run_trainer_smoke_test(trainer_params: dict[str, Any], device: torch.device) -> None:
    """Train a network with one input and one output for one epoch, to check that `trainer_params` work."""
    one = torch.ones(1, device=device)
    net = create_mlp_ensemble([1, 1], like=one)
    sample_indices = np.zeros(1, dtype=int)
    sampler = RandomBatchSampler([(sample_indices, sample_indices)], batch_size=1, device=device)
    parameter_groups: list[tuple[list[Tensor], float]] = [(list(net.parameters()), 0.1)]

    def compute_loss(net: nn.Module, indices: Tensor) -> Tensor:
        return net(one.view(1, 1, 1)).flatten()

    training = LinearDecayModule(
        "smoke_test",
        net,
        compute_loss,
        sampler,
        parameter_groups,
        n_epochs=1,
        learning_rate_scale=one,
        weight_decay=one,
    )
    training.fit(trainer_params)
