"""The steps that the classic methods share.

1. At fit time, store the out-of-fold samples as the reference set (the DSEL), with each method's evidence.
2. For each query, find its region of competence: the nearest reference samples.
3. Estimate each learner's competence in that region.
4. Select learners by their competence, and combine their outputs.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, dataclass_transform

import torch
from sklearn.base import clone
from torch import Tensor

from dynens.fusion.base import Fusion, FusionOutput, Method, check_neighbor_count
from dynens.fusion.classic.regions import ReferenceSet, Region, compute_embeddings, compute_output_profiles
from dynens.fusion.classic.selection import convert_errors_to_competence, select_all_if_empty
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.task import REGRESSION, Task
from dynens.fusion.voting import combine_outputs, find_disagreements, normalize_weights
from dynens.utils.checks import (
    Flag,
    PositiveInt,
    VotingMode,
    check_positive_int,
    check_proportion,
    make_choice_validator,
)
from dynens.utils.indexing import sum_by_index

MAX_HIT_ERROR_RATIO = 2  # in regression, a hit has at most this multiple of the sample's smallest error
MAX_DISAGREEMENT_FRACTION = 0.9  # above this, skipping the unanimous samples saves too little time


@dataclass_transform(eq_default=False, kw_only_default=True)
class DataclassMethod(Method):
    """A method whose hyperparameters are keyword-only dataclass fields, so that subclasses inherit them."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(eq=False, repr=False, kw_only=True)(cls)


class Classic(DataclassMethod):
    """A method that estimates the learners' competence in each query's region of competence.

    A subclass defines `competence`, and may override `evidence` and `select`.

    Attributes:
        k: the number of neighbors in the region of competence.
        mode: "selection" weights the selected learners equally, "weighting" weights all learners by their
            competence, and "hybrid" weights the selected learners by their competence.
        combine: "hard" votes with the predicted labels, and "soft" averages the probabilities.
        frienemy: whether to apply dynamic frienemy pruning (Oliveira et al. 2017), which keeps the learners
            that are correct on neighbors of at least two classes.
        hardness: a threshold on instance hardness (Smith et al. 2014), the fraction of the neighbors outside
            their majority class. Below it, a k-NN vote replaces the learners'. A typical value is 0.3.
        safe_k: the number of neighbors, at most `k`, that `hardness` uses. None means `k`.
        uses_feature_neighbors: whether `competence` needs the `k` nearest neighbors in feature space.
    """

    k: PositiveInt = 7
    mode: Annotated[str, make_choice_validator("selection", "weighting", "hybrid")] = "selection"
    combine: VotingMode = "hard"
    frienemy: Flag = False
    hardness: Annotated[float | None, check_proportion] = None
    safe_k: Annotated[int | None, check_positive_int] = None

    uses_feature_neighbors: ClassVar[bool] = True

    def evidence(self, data: OutOfFoldData) -> Tensor:
        """Compute (n_ref, ...) values to store for each reference sample. By default, there are none."""
        return data.outputs.new_empty(len(data), 0)

    def competence(self, region: Region) -> Tensor:
        """Compute (n, M) each learner's competence for each query. Higher is better."""
        raise NotImplementedError

    def select(self, competence: Tensor, region: Region) -> Tensor:
        """Return (n, M) a bool mask or weights. The default selects the learners with positive competence."""
        return competence > 0

    @property
    def n_feature_neighbors(self) -> int:
        """The number of neighbors to find in feature space."""
        needs_search = self.uses_feature_neighbors or self.frienemy or self.hardness is not None
        return self.k if needs_search else 0

    @property
    def n_profile_neighbors(self) -> int:
        """The number of neighbors to find by output profile."""
        return 0

    def validate_params(self, task: str, n_samples: int, n_learners: int) -> None:
        super().validate_params(task, n_samples, n_learners)
        if self.n_feature_neighbors or self.n_profile_neighbors:
            check_neighbor_count(self.k, n_samples)
        if self.safe_k is not None and self.safe_k > self.k:
            raise ValueError(f"safe_k={self.safe_k} exceeds k={self.k}. Set safe_k to {self.k} or less.")
        if task == REGRESSION and (self.frienemy or self.hardness is not None):
            raise ValueError("frienemy and hardness require classification. In regression, leave them unset.")

    def learn(self, data: OutOfFoldData) -> Fusion:
        return SelectionFusion(clone(self), self.build_reference_set(data))

    def build_reference_set(self, data: OutOfFoldData) -> ReferenceSet:
        if self.n_profile_neighbors:
            profiles = compute_output_profiles(data.outputs)
        else:
            profiles = data.outputs.new_empty(len(data), 0)
        embeddings = compute_embeddings(data.features, data.outputs)
        hits = compute_hits(data)
        return ReferenceSet(
            embeddings, profiles, data.y, data.sample_weight, hits, self.evidence(data), meta_classifier=None
        )

    def compute_votes(self, region: Region) -> Tensor:
        """Compute (n, M) non-negative vote weights, which are all 0 where no learner is competent."""
        competence = self.competence(region)
        if self.frienemy:
            competence = competence * compute_frienemy_mask(region)
        if self.mode == "weighting":
            return competence.clamp(min=0)
        selection = self.select(competence, region).to(competence.dtype)
        if self.mode == "selection":
            return selection
        return selection * competence.clamp(min=0)


class SelectionFusion(Fusion):
    """A fitted classic method: its hyperparameters and its reference set."""

    method: Classic
    reference_set: ReferenceSet

    @property
    def uses_hard_voting(self) -> bool:
        """Whether the learners vote with their labels. `MissingOutputHandler` reads this too."""
        return self.method.combine == "hard"

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        if Task.from_outputs(outputs).is_regression or not self.uses_hard_voting:
            return self._combine_votes(features, outputs).prediction
        # Weights cannot change a unanimous vote, so only samples with a disagreement need a neighbor search.
        labels = outputs.argmax(dim=2)
        indices = find_disagreements(labels).nonzero()[:, 0]
        if len(indices) > MAX_DISAGREEMENT_FRACTION * len(outputs):
            return self._combine_votes(features, outputs).prediction
        probabilities = torch.zeros_like(outputs[:, 0]).scatter_(1, labels[:, :1], 1.0)
        if len(indices):
            probabilities[indices] = self._combine_votes(features[indices], outputs[indices]).prediction
        return probabilities

    def weights(self, features: Tensor, outputs: Tensor) -> Tensor:
        return normalize_weights(self._compute_votes(self.find_region(features, outputs)))

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        if not return_weights:
            return FusionOutput(self(features, outputs))
        return self._combine_votes(features, outputs)

    def find_region(self, features: Tensor, outputs: Tensor) -> Region:
        """Find each query's region of competence, with the neighbors that the method needs."""
        return self.reference_set.find_region(
            features, outputs, self.method.n_feature_neighbors, self.method.n_profile_neighbors
        )

    def _compute_votes(self, region: Region) -> Tensor:
        """Compute (n, M) vote weights. Where no learner is competent, every learner gets one vote."""
        votes = torch.cat([self.method.compute_votes(chunk) for chunk in region.iter_chunks()])
        return votes.masked_fill(votes.sum(dim=1, keepdim=True) == 0, 1)

    def _combine_votes(self, features: Tensor, outputs: Tensor) -> FusionOutput:
        region = self.find_region(features, outputs)
        votes = self._compute_votes(region)
        weights = normalize_weights(votes)
        if region.task.is_regression:
            return FusionOutput(combine_outputs(weights, outputs), weights)
        # The votes are summed before they are normalized, so that tied classes stay exactly tied.
        probabilities = normalize_weights(combine_outputs(votes, outputs, self.uses_hard_voting))
        if self.method.hardness is None:
            return FusionOutput(probabilities, weights)
        uses_knn, knn_probabilities = compute_knn_vote(region, self.method.hardness, self.method.safe_k)
        return FusionOutput(
            torch.where(uses_knn[:, None], knn_probabilities, probabilities),
            weights,
            auxiliary_weights={"neighbors": uses_knn.to(outputs.dtype)},
        )


def compute_frienemy_mask(region: Region) -> Tensor:
    """Return (n, M) bool, the learners that are correct on neighbors of two classes, or all if none is."""
    min_hit_class = torch.where(region.hits, region.y, region.n_classes).amin(dim=1)
    max_hit_class = torch.where(region.hits, region.y, -1).amax(dim=1)
    return select_all_if_empty(min_hit_class < max_hit_class)


def compute_knn_vote(region: Region, max_hardness: float, safe_k: int | None) -> tuple[Tensor, Tensor]:
    """Compute the vote of the `safe_k` nearest neighbors, and where it replaces the learners' vote.

    Returns:
        (n,) bool, true where the learners disagree and the instance hardness is below `max_hardness`; and
        (n, C) the neighbors' weighted class proportions.
    """
    y = region.y[:, :safe_k, 0]
    sample_weight = region.sample_weight[:, :safe_k, 0]
    class_counts = sum_by_index(sample_weight, y, region.n_classes)
    total_weight = class_counts.sum(dim=1)
    hardness = (total_weight - class_counts.amax(dim=1)) / total_weight
    uses_knn = (hardness < max_hardness) & find_disagreements(region.predicted_labels[:, 0])
    return uses_knn, class_counts / total_weight[:, None]


def compute_hits(data: OutOfFoldData) -> Tensor:
    """Return (n, M) bool, true where a learner is correct. For regression, see `MAX_HIT_ERROR_RATIO`."""
    if data.task.is_regression:
        return convert_errors_to_competence(data.losses) >= 1 / MAX_HIT_ERROR_RATIO
    return data.hits


def count_double_faults(data: OutOfFoldData) -> Tensor:
    """Count (n, M) the other learners that are wrong where a learner is. A diverse learner has a low mean."""
    misses = ~compute_hits(data)
    return (misses * (misses.sum(dim=1, keepdim=True) - 1)).to(torch.int32)
