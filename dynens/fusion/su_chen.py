"""The three models of Su and Chen, "A study of dynamic multi-model fusion". Equation numbers are theirs."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.base import Fusion, Method, check_neighbor_count
from dynens.fusion.baselines import MaxProbability, WeightedVote
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted, IndexedModule
from dynens.fusion.nets import MLPEnsemble, create_mlp_ensemble, soft_clip
from dynens.fusion.task import CLASSIFICATION
from dynens.utils.checks import PositiveFloat, PositiveInt, VotingMode, check_positive_int
from dynens.utils.chunking import split_into_chunks

EPSILON = 1e-6  # keeps reciprocals, logarithms and logits finite

# The MLP that predicts competence.
HIDDEN_SIZE = 128  # of both hidden layers
ACTIVATIONS_PER_SAMPLE = 8 * HIDDEN_SIZE  # sizes the chunks at prediction
N_FOLDS = 5  # the last fold is the validation set for early stopping
LEARNING_RATE = 1e-2
N_EPOCHS_NO_CHANGE = 10
TOLERANCE = 5e-4

# These bound the k-NN search that computes the MLP's targets.
MAX_QUERY_SAMPLES = 50_000
MAX_REFERENCE_SAMPLES = 200_000


def compute_neighbor_mean(values: Tensor, neighbor_indices: Tensor, sample_weight: Tensor) -> Tensor:
    """Compute the weighted mean of (n_ref, M) values over each sample's (n, k) neighbors (equation 6).

    >>> is_correct = torch.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
    >>> compute_neighbor_mean(is_correct, torch.tensor([[0, 1]]), torch.ones(3))
    tensor([[1.0000, 0.5000]])
    """
    neighbor_weight = sample_weight[neighbor_indices]
    neighbor_weight = neighbor_weight / neighbor_weight.sum(dim=1, keepdim=True)
    return F.embedding_bag(neighbor_indices, values, per_sample_weights=neighbor_weight, mode="sum")


class InverseLoss(Fitted):
    """A competence that is the reciprocal of each learner's estimated loss (equation 4)."""

    loss_estimator: Fitted

    def forward(self, features: Tensor, outputs: Tensor | None) -> Tensor:
        return self.loss_estimator(features, outputs).clamp(min=EPSILON).reciprocal()


class KNNCompetence(IndexedModule):
    """Estimates each learner's local accuracy or loss by its mean over the k nearest reference samples.

    Attributes:
        reference: (n_ref, d) the features of the reference samples.
        values: (n_ref, M) 1 for a correct and 0 for a wrong prediction, or the absolute error in regression.
        sample_weight: (n_ref,).
    """

    reference: Tensor
    values: Tensor
    sample_weight: Tensor
    k: int

    def forward(self, features: Tensor, outputs: Tensor | None) -> Tensor:
        _, neighbor_indices = self.get_index("reference").search(features, self.k)
        return compute_neighbor_mean(self.values, neighbor_indices, self.sample_weight)


class MLPCompetence(Fitted):
    """Estimates each learner's local accuracy or loss from the features, with an MLP.

    Attributes:
        net: the MLP, which has one member. Its output is added to `baseline`.
        baseline: (M,) the logit or the logarithm of each learner's mean target.
        is_proportion: whether an estimate is in [0, 1] (logit link), instead of unbounded (log link).
    """

    net: MLPEnsemble
    baseline: Tensor
    is_proportion: bool

    def forward(self, features: Tensor, outputs: Tensor | None) -> Tensor:
        chunks = split_into_chunks(features, ACTIVATIONS_PER_SAMPLE)
        raw_predictions = self.baseline + torch.cat([self.net(soft_clip(chunk)[None])[0] for chunk in chunks])
        return raw_predictions.sigmoid() if self.is_proportion else raw_predictions.exp()


def fit_mlp_competence(name: str, targets: Tensor, data: OutOfFoldData) -> MLPCompetence:
    """Train an MLP to predict the conditional mean of (n, M) `targets`. `name` prefixes its logged curves.

    If `data` is too small to split, the MLP stays untrained and predicts the overall mean.
    """
    from dynens.fusion.training import EarlyStoppingModule  # imports Lightning, which is slow

    is_proportion = not data.task.is_regression
    inputs = soft_clip(data.features)
    mean_targets = data.mean(targets).clamp(min=EPSILON)
    baseline = mean_targets.logit(EPSILON) if is_proportion else mean_targets.log()

    def compute_deviance(net: MLPEnsemble, indices: Tensor) -> Tensor:
        """Compute the binary cross-entropy for proportions, and otherwise half the Poisson deviance."""
        raw_predictions = baseline + net(inputs[indices])
        target = targets[indices]
        if is_proportion:
            losses = F.binary_cross_entropy_with_logits(raw_predictions, target, reduction="none")
        else:
            losses = raw_predictions.exp() - target - target * raw_predictions + target.xlogy(target)
        return losses.mean(dim=2)

    net = create_mlp_ensemble([inputs.shape[1], HIDDEN_SIZE, HIDDEN_SIZE, targets.shape[1]], like=inputs)
    splits = data.folds.make_inner_splits(N_FOLDS)
    if splits:
        training = EarlyStoppingModule(
            name,
            net,
            compute_deviance,
            data,
            splits[-1:],
            learning_rate=LEARNING_RATE,
            n_epochs_no_change=N_EPOCHS_NO_CHANGE,
            tolerance=TOLERANCE,
        )
        training.fit(data.trainer)
        net = training.best_net
    return MLPCompetence(net, baseline, is_proportion)


@dataclass(eq=False, repr=False)
class Confidence(Method):
    """Model 1: a learner's weight is its probability for the class that it predicts.

    Args:
        combine: "hard" votes with predicted labels, as in the paper. "soft" averages the probabilities.
        sharpness: the exponent that is applied to the weights. Above 1, it favors the highest weight.
    """

    combine: VotingMode = "hard"
    sharpness: PositiveFloat = 1.0

    tasks = (CLASSIFICATION,)

    def learn(self, data: OutOfFoldData) -> Fusion:
        return WeightedVote(MaxProbability(), self.combine == "hard", self.sharpness)


@dataclass(eq=False, repr=False)
class LossPredictor(Method):
    """Model 2: an MLP predicts each learner's loss on the sample, and the weight is its reciprocal.

    Args:
        combine, sharpness: as in `Confidence`.
        max_learners: at prediction, run only this many learners on each sample, by descending weight.
    """

    combine: VotingMode = "hard"
    sharpness: PositiveFloat = 1.0
    max_learners: Annotated[int | None, check_positive_int] = None

    def learn(self, data: OutOfFoldData) -> Fusion:
        competence = InverseLoss(fit_mlp_competence("loss_predictor", data.losses, data))
        return WeightedVote(competence, self.combine == "hard", self.sharpness, self.max_learners)


@dataclass(eq=False, repr=False)
class NeighborAccuracy(Method):
    """Model 3: a learner's weight is its accuracy on the sample's k nearest neighbors.

    In regression, it is the reciprocal of the learner's mean absolute error on them.

    Args:
        k: the number of neighbors. In the MLP's targets a sample is its own neighbor, as in the paper.
        exact: whether prediction searches the out-of-fold samples. If false, it uses an MLP that was
            trained to approximate the result of that search.
        combine, sharpness, max_learners: as in `LossPredictor`.
    """

    k: PositiveInt = 30
    exact: bool = False
    combine: VotingMode = "hard"
    sharpness: PositiveFloat = 1.0
    max_learners: Annotated[int | None, check_positive_int] = None

    def validate_params(self, task: str, n_samples: int, n_learners: int) -> None:
        super().validate_params(task, n_samples, n_learners)
        check_neighbor_count(self.k, n_samples)

    def learn(self, data: OutOfFoldData) -> Fusion:
        is_regression = data.task.is_regression
        reference_data = data if self.exact else data.subsample(max(MAX_REFERENCE_SAMPLES, self.k))
        values = reference_data.losses if is_regression else reference_data.hits.to(data.outputs.dtype)
        estimator: Fitted = KNNCompetence(
            reference_data.features, values, reference_data.sample_weight, self.k
        )
        if not self.exact:
            train_data = reference_data.subsample(MAX_QUERY_SAMPLES)
            targets = estimator(train_data.features, None)
            estimator = fit_mlp_competence("neighbor_acc", targets, train_data)
        competence = InverseLoss(estimator) if is_regression else estimator
        return WeightedVote(competence, self.combine == "hard", self.sharpness, self.max_learners)
