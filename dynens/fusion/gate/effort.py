"""The compute budgets that the gate's `effort` selects, and their reduction to fit in memory."""

import math
from dataclasses import dataclass, replace

import torch

from dynens.fusion.batches import STEPS_PER_EPOCH
from dynens.fusion.data import OutOfFoldData
from dynens.utils import progress
from dynens.utils.chunking import get_memory_budget

# Each configuration of an auxiliary learner is trained once for each fold.
N_AUXILIARY_FOLDS = 4
# If a sample has more features and outputs than this, the sample limit shrinks in proportion.
MAX_ELEMENTS_PER_SAMPLE = 1000

# A linear model of a sample's peak memory during a fit, which tests/cuda/test_peak_memory.py checks.
BYTES_PER_SAMPLE = 2300
BYTES_PER_ELEMENT = 28
AUXILIARY_ELEMENTS_PER_CLASS = 6
BYTES_PER_FLOAT32 = 4
# Fractions of the memory budget. Their sum exceeds 1 because the samples do not peak during training.
SAMPLE_MEMORY_FRACTION = 0.75
TRAINING_MEMORY_FRACTION = 0.4
MIN_SAMPLES_IN_MEMORY = 1000


@dataclass(frozen=True)
class TrainingBudget:
    """The size of the random search for one type of auxiliary learner.

    Attributes:
        n_configs: the number of hyperparameter configurations to train.
        max_selected_configs: the maximum number of them in the final ensemble.
        width: the width of an MLP's hidden layers, or the dimension of the neighbors' embedding.
        depth: the number of an MLP's hidden layers.
    """

    n_configs: int
    max_selected_configs: int
    n_epochs: int
    batch_size: int
    width: int
    depth: int = 0

    def limit_epochs(self, n_samples: int, max_passes: int, min_epochs: int) -> TrainingBudget:
        """Limit training to `max_passes` over the data, which keeps a small data set from being memorized.

        An epoch is a fixed number of steps, not one pass.
        """
        max_epochs = max(max_passes * n_samples // (STEPS_PER_EPOCH * self.batch_size), min_epochs)
        return replace(self, n_epochs=min(self.n_epochs, max_epochs))

    def limit_configs(self, max_bytes: float, n_features: int, n_classes: int) -> TrainingBudget:
        """Limit the configurations to those that can train in parallel in `max_bytes`, but keep one."""
        # The first layer with its gradients and optimizer state, a batch of inputs, and one of outputs.
        n_elements = (7 * self.width + 2 * self.batch_size) * n_features + 8 * self.batch_size * n_classes
        bytes_per_config = BYTES_PER_FLOAT32 * N_AUXILIARY_FOLDS * n_elements
        n_configs = int(min(max(max_bytes / bytes_per_config, 1), self.n_configs))
        max_selected_configs = min(self.max_selected_configs, n_configs)
        return replace(self, n_configs=n_configs, max_selected_configs=max_selected_configs)


@dataclass(frozen=True)
class EffortLevel:
    """The budgets and sample limits of one value of `effort`.

    Attributes:
        max_samples: the maximum number of samples that the gate trains on.
        max_references: the maximum number of reference samples that a neighbor model stores.
        min_references: the smallest number that they are reduced to, if the loss barely rises.
            None disables the reduction.
    """

    neighbor_budget: TrainingBudget
    mlp_budget: TrainingBudget
    max_samples: int
    max_references: int
    min_references: int | None = None


EFFORT_LEVELS = {
    "low": EffortLevel(
        neighbor_budget=TrainingBudget(
            n_configs=1, max_selected_configs=1, n_epochs=12, batch_size=768, width=32
        ),
        mlp_budget=TrainingBudget(
            n_configs=1, max_selected_configs=1, n_epochs=14, batch_size=256, width=64, depth=2
        ),
        max_samples=100_000,
        max_references=16_384,
        min_references=2048,
    ),
    "medium": EffortLevel(
        neighbor_budget=TrainingBudget(
            n_configs=4, max_selected_configs=2, n_epochs=40, batch_size=768, width=32
        ),
        mlp_budget=TrainingBudget(
            n_configs=6, max_selected_configs=4, n_epochs=80, batch_size=256, width=192, depth=3
        ),
        max_samples=200_000,
        max_references=65_536,
    ),
    "high": EffortLevel(
        neighbor_budget=TrainingBudget(
            n_configs=8, max_selected_configs=4, n_epochs=96, batch_size=1536, width=48
        ),
        mlp_budget=TrainingBudget(
            n_configs=12, max_selected_configs=6, n_epochs=160, batch_size=512, width=256, depth=3
        ),
        max_samples=1_000_000,
        max_references=1_000_000,
        min_references=65_536,
    ),
}


def resolve_effort(effort: str, device: torch.device) -> str:
    """Replace "auto" with the default effort for `device`."""
    if effort != "auto":
        return effort
    return "high" if device.type == "cuda" else "low"


def limit_effort(effort: EffortLevel, data: OutOfFoldData) -> EffortLevel:
    """Reduce the samples and the configurations to what the data's width and the device's memory allow."""
    n_samples, n_learners, n_classes = torch.atleast_3d(data.outputs).shape
    n_features = data.features.shape[1]
    n_elements = n_features + n_learners * n_classes
    max_samples_by_width = (
        effort.max_samples * MAX_ELEMENTS_PER_SAMPLE // max(n_elements, MAX_ELEMENTS_PER_SAMPLE)
    )
    max_samples = min(n_samples, max_samples_by_width)
    requested_effort = replace(effort, max_samples=max_samples)

    memory_budget = get_memory_budget(data.y.device)
    n_auxiliary_elements = AUXILIARY_ELEMENTS_PER_CLASS * n_classes
    sample_bytes = BYTES_PER_SAMPLE + BYTES_PER_ELEMENT * (n_elements + n_auxiliary_elements)
    max_samples_by_memory = max(SAMPLE_MEMORY_FRACTION * memory_budget / sample_bytes, MIN_SAMPLES_IN_MEMORY)
    if max_samples_by_memory < max_samples:
        # Round down to one significant digit, which rarely changes when the free memory fluctuates.
        magnitude = 10 ** int(math.log10(max_samples_by_memory))
        max_samples = int(max_samples_by_memory // magnitude * magnitude)

    training_bytes = TRAINING_MEMORY_FRACTION * memory_budget
    neighbor_budget = effort.neighbor_budget.limit_configs(training_bytes, n_features, n_classes)
    mlp_budget = effort.mlp_budget.limit_configs(training_bytes, n_features, n_classes)
    limited_effort = replace(
        effort, neighbor_budget=neighbor_budget, mlp_budget=mlp_budget, max_samples=max_samples
    )
    if limited_effort != requested_effort:
        progress.emit_warning(
            f"To fit in {memory_budget / 1e9:.1f} GB on {data.y.device}, the gate trains on {max_samples:,} "
            f"of {n_samples:,} rows, with {neighbor_budget.n_configs} neighbor and {mlp_budget.n_configs} "
            "MLP configurations. To lift these limits, free memory or run fewer jobs at once."
        )
    return limited_effort
