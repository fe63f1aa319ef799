"""The weighted vote, and the baselines that give a learner the same weight on every sample."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dynens.fusion.base import Fusion, FusionOutput, Method
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.task import CLASSIFICATION, Task
from dynens.fusion.voting import combine_outputs, find_disagreements, normalize_weights
from dynens.utils.checks import PositiveInt, check_choice
from dynens.utils.indexing import sum_by_index

DEFAULT_GREEDY_STEPS = 50
MIN_PROBABILITY = 1e-4  # keeps the log loss finite


class WeightedVote(Fusion):
    """A vote whose weights are proportional to competence (Su and Chen's equations 2, 5 and 8).

    Attributes:
        competence: maps features and outputs to (n, M) competence.
        hard: whether the learners vote with predicted labels instead of probabilities.
        sharpness: the exponent that is applied to the competence.
        max_learners: the number of learners that keep a nonzero weight on each sample. If it is set, the
            competence must not depend on the outputs, because it determines which outputs are computed.
    """

    competence: Fitted
    hard: bool = False
    sharpness: float = 1.0
    max_learners: int | None = None

    @property
    def uses_hard_voting(self) -> bool:
        return self.hard

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        task = Task.from_outputs(outputs)
        if task.is_regression or not self.hard or not self.requires_features:
            return combine_outputs(self.weights(features, outputs), outputs, self.hard)

        # A unanimous vote does not depend on the weights, so those samples skip the MLP or the k-NN search.
        labels = outputs.max(dim=2).indices
        weights = torch.full_like(outputs[:, :, 0], 1 / outputs.shape[1])
        indices = find_disagreements(labels).nonzero()[:, 0]
        if len(indices):
            weights[indices] = self.weights(
                features.index_select(0, indices), outputs.index_select(0, indices)
            )
        return sum_by_index(weights, labels, task.n_classes)

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        if not return_weights:
            return FusionOutput(self(features, outputs))
        weights = self.weights(features, outputs)
        return FusionOutput(combine_outputs(weights, outputs, self.hard), weights)

    def get_static_weights(self) -> Tensor | None:
        return self.competence.values if isinstance(self.competence, ConstantCompetence) else None

    def weights(self, features: Tensor, outputs: Tensor | None) -> Tensor:
        weights = normalize_weights(self.competence(features, outputs))
        if self.sharpness != 1:
            relative_weights = weights / weights.amax(dim=1, keepdim=True)  # so that not all underflow
            weights = normalize_weights(relative_weights**self.sharpness)
        if self.max_learners is not None:
            ranking = weights.argsort(dim=1, descending=True, stable=True)
            weights = normalize_weights(weights.scatter(1, ranking[:, self.max_learners :], 0.0))
        return weights

    @property
    def requires_features(self) -> bool:
        return not isinstance(self.competence, ConstantCompetence | MaxProbability)

    def get_required_outputs(self, features: Tensor) -> Tensor | None:
        return None if self.max_learners is None else self.weights(features, None) > 0


class ConstantCompetence(Fitted):
    """A competence that is the same (M,) `values` for every sample."""

    values: Tensor

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        return self.values.expand(len(outputs), -1)


class MaxProbability(Fitted):
    """A competence that is each learner's probability for its predicted class (Su and Chen's equation 1)."""

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        return outputs.amax(dim=2)


def make_uniform_competence(data: OutOfFoldData) -> ConstantCompetence:
    return ConstantCompetence(data.outputs.new_ones(data.n_learners))


class Majority(Method):
    """The unweighted majority vote of the predicted labels."""

    tasks = (CLASSIFICATION,)

    def learn(self, data: OutOfFoldData) -> Fusion:
        return WeightedVote(make_uniform_competence(data), hard=True)


class Mean(Method):
    """The unweighted mean of the outputs."""

    def learn(self, data: OutOfFoldData) -> Fusion:
        return WeightedVote(make_uniform_competence(data))


@dataclass(eq=False, repr=False)
class BestSingle(Method):
    """The learner with the highest accuracy, or the lowest regression loss, on the out-of-fold samples.

    Args:
        learner: the index of the learner to use, if it was selected by another criterion.
    """

    learner: int | None = None

    def validate_params(self, task: str, n_samples: int, n_learners: int) -> None:
        super().validate_params(task, n_samples, n_learners)
        check_choice("learner", self.learner, (None, *range(n_learners)))

    def learn(self, data: OutOfFoldData) -> Fusion:
        losses = data.task.compute_residual_loss(data.losses) if data.task.is_regression else ~data.hits
        mean_losses = data.mean(losses)
        best_index = mean_losses.argmin() if self.learner is None else self.learner
        weights = torch.zeros_like(mean_losses)
        weights[best_index] = 1
        return WeightedVote(ConstantCompetence(weights))


@dataclass(eq=False, repr=False)
class Greedy(Method):
    """Ensemble selection (Caruana et al. 2004): repeatedly add the learner that most lowers the mean's loss.

    Args:
        steps: the number of learners to add, with replacement. The best ensemble of any size is kept.
    """

    steps: PositiveInt = DEFAULT_GREEDY_STEPS

    def learn(self, data: OutOfFoldData) -> Fusion:
        return WeightedVote(ConstantCompetence(compute_greedy_weights(data, self.steps)))


def compute_greedy_weights(data: OutOfFoldData, n_steps: int = DEFAULT_GREEDY_STEPS) -> Tensor:
    """Run ensemble selection, and return (M,) each learner's fraction of the best ensemble."""
    # The loss depends on one (n, M) statistic: the residual, or the probability of the true class.
    statistics = data.outputs - data.y[:, None] if data.task.is_regression else data.truth

    def compute_mean_losses(candidate_means: Tensor) -> Tensor:
        if data.task.is_regression:
            return data.mean(data.task.compute_residual_loss(candidate_means))
        return data.mean(-candidate_means.clamp(min=MIN_PROBABILITY).log())

    counts = torch.zeros_like(statistics[0])
    learner_indices = torch.arange(len(counts), device=counts.device)
    weights_by_step = []
    loss_by_step = []
    for ensemble_size in range(1, n_steps + 1):
        # Column m is the ensemble's mean if learner m is added.
        candidate_means = ((statistics @ counts)[:, None] + statistics) / ensemble_size
        loss, best_index = compute_mean_losses(candidate_means).min(dim=0)
        counts = counts + (learner_indices == best_index)
        weights_by_step.append(counts / ensemble_size)
        loss_by_step.append(loss)
    best_step = torch.stack(loss_by_step).argmin()
    return torch.stack(weights_by_step)[best_step]
