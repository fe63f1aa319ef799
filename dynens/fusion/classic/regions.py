"""The reference set, and the region of competence: each query's nearest reference samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dynens.fusion.module import Fitted, IndexedModule
from dynens.fusion.task import Task
from dynens.neighbors.index import NeighborIndex
from dynens.utils.chunking import get_chunk_size

MIN_DISTANCE = 1e-10  # avoids a division by 0
N_CACHED_SEARCHES = 2  # one for a whole batch, and one for its samples on which the learners disagree


class ReferenceSet(IndexedModule):
    """The out-of-fold samples on which competence is estimated, known in the literature as the DSEL.

    Attributes:
        embeddings: (n_ref, d) the coordinates for the neighbor search; see `compute_embeddings`.
        profiles: (n_ref, p) the output profiles; p is 0 if the method does not search them.
        y, sample_weight: (n_ref,).
        hits: (n_ref, M) bool, true where a learner is correct.
        evidence: (n_ref, ...) the result of the method's `evidence`.
        meta_classifier: a model that the method fitted on these samples, if any.
    """

    embeddings: Tensor
    profiles: Tensor
    y: Tensor
    sample_weight: Tensor
    hits: Tensor
    evidence: Tensor
    meta_classifier: Fitted | None

    def find_region(
        self, features: Tensor, outputs: Tensor, n_feature_neighbors: int, n_profile_neighbors: int
    ) -> Region:
        """Find each query's nearest neighbors in feature space, and by output profile. A count may be 0."""
        embeddings = compute_embeddings(features, outputs)
        distances = embeddings[:, :0]
        indices = profile_indices = self.y.new_empty(len(outputs), 0, dtype=torch.long)
        if n_feature_neighbors:
            distances, indices = self.get_index("embeddings").search(embeddings, n_feature_neighbors)
        if n_profile_neighbors:
            profiles = compute_output_profiles(outputs)
            _, profile_indices = self.get_index("profiles").search(profiles, n_profile_neighbors)
        return Region(self, embeddings, outputs, distances, indices, profile_indices)


@dataclass(frozen=True)
class Region:
    """The regions of competence of n queries: the k nearest reference samples of each, nearest first.

    Attributes:
        embeddings: (n, d) the queries' coordinates.
        outputs: (n, M, C), or (n, M) in regression, the pool's outputs for the queries.
        distances, indices: (n, k) the distances to the neighbors, and their indices in `reference_set`.
        profile_indices: (n, n_profile_neighbors) the reference samples with the nearest output profiles.
    """

    reference_set: ReferenceSet
    embeddings: Tensor
    outputs: Tensor
    distances: Tensor
    indices: Tensor
    profile_indices: Tensor

    @property
    def n_classes(self) -> int:
        return self.outputs.shape[2]

    @property
    def task(self) -> Task:
        return Task.from_outputs(self.outputs)

    @property
    def profile_region(self) -> Self:
        """The same queries, with the nearest output profiles as their neighbors. It has no distances."""
        return replace(self, indices=self.profile_indices, distances=self.distances[:, :0])

    @cached_property
    def hits(self) -> Tensor:
        """(n, k, M) bool, true where a learner is correct on a neighbor."""
        return self._gather_neighbors(self.reference_set.hits)

    @cached_property
    def evidence(self) -> Tensor:
        """(n, k, ...) the method's evidence for each neighbor."""
        return self._gather_neighbors(self.reference_set.evidence)

    @cached_property
    def y(self) -> Tensor:
        """(n, k, 1) the neighbors' targets."""
        return self._gather_neighbors(self.reference_set.y)[:, :, None]

    @cached_property
    def sample_weight(self) -> Tensor:
        """(n, k, 1) the neighbors' sample weights."""
        return self._gather_neighbors(self.reference_set.sample_weight)[:, :, None]

    @cached_property
    def closeness(self) -> Tensor:
        """(n, k, 1) the inverse distance to each neighbor."""
        return self.distances.clamp(min=MIN_DISTANCE).reciprocal()[:, :, None]

    @cached_property
    def predicted_labels(self) -> Tensor:
        """(n, 1, M) the class that each learner predicts for the query."""
        return self.outputs.argmax(dim=2)[:, None]

    @property
    def predicted_class_mask(self) -> Tensor:
        """(n, k, M) bool, true where a neighbor has the class that a learner predicts for the query."""
        return self.y == self.predicted_labels

    def total(self, values: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute (n, M) the weighted sum of (n, k, M) `values` over the neighbors.

        Args:
            weight: (n, k, 1) or (n, k, M), multiplied with the neighbors' sample weights.
        """
        weight = self._apply_sample_weight(weight)
        values = values.to(weight.dtype)
        if weight.shape[2] == 1:
            return (weight.mT @ values)[:, 0]
        return (weight * values).sum(dim=1)

    def mean(self, values: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute (n, M) the weighted mean, with the arguments of `total`. It is 0 if all weights are 0."""
        total_weight = self._apply_sample_weight(weight).sum(dim=1)
        return self.total(values, weight) / total_weight.masked_fill(total_weight == 0, 1)

    def count_consecutive_hits(self) -> Tensor:
        """Count (n, M) the neighbors, nearest first, on which a learner is correct before its first error."""
        all_correct_so_far = self.hits.view(torch.uint8).cumprod(dim=1, dtype=torch.uint8)
        return all_correct_so_far.sum(dim=1, dtype=torch.int32).to(self.outputs.dtype)

    def iter_chunks(self) -> Iterator[Self]:
        """Yield the regions of consecutive chunks of queries, to limit the size of the gathered tensors."""
        elements_per_neighbor = max(
            self.reference_set.hits[0].numel(), self.reference_set.evidence[0].numel()
        )
        n_neighbors = max(1, self.indices.shape[1] + self.profile_indices.shape[1])
        max_queries = max(1, get_chunk_size(self.outputs.device) // (elements_per_neighbor * n_neighbors))
        if len(self.outputs) <= max_queries:
            yield self
            return
        fields = self.embeddings, self.outputs, self.distances, self.indices, self.profile_indices
        for chunk_fields in zip(*(field.split(max_queries) for field in fields)):
            yield type(self)(self.reference_set, *chunk_fields)

    def _apply_sample_weight(self, weight: Tensor | None) -> Tensor:
        return self.sample_weight if weight is None else self.sample_weight * weight

    def _gather_neighbors(self, values: Tensor) -> Tensor:
        """Index `values` by the neighbors: (n_ref, ...) -> (n, k, ...)."""
        return values.index_select(0, self.indices.flatten()).view(*self.indices.shape, *values.shape[1:])


def compute_output_profiles(outputs: Tensor) -> Tensor:
    """Flatten the outputs to (n, p). In binary classification, the second probability is redundant."""
    is_binary = outputs.shape[2:] == (2,)
    return (outputs[:, :, 0] if is_binary else outputs.flatten(1)).contiguous()


def compute_embeddings(features: Tensor, outputs: Tensor) -> Tensor:
    """Return (n, d) coordinates for the neighbor search: the features, or the output profiles if d is 0."""
    return features if features.shape[1] else compute_output_profiles(outputs)


def share_neighbor_indexes(fusions: Iterable[Fitted]) -> None:
    """Set one caching index on all reference sets with equal points, so that a search runs only once."""
    reference_sets = [
        module for fusion in fusions for module in fusion.modules() if isinstance(module, ReferenceSet)
    ]
    for buffer_name in ("embeddings", "profiles"):
        searched_sets = [module for module in reference_sets if module.get_buffer(buffer_name).numel()]
        if len(searched_sets) < 2:
            continue
        index = NeighborIndex(searched_sets[0].get_buffer(buffer_name), cache_size=N_CACHED_SEARCHES)
        for reference_set in searched_sets:
            if torch.equal(reference_set.get_buffer(buffer_name), index.reference):
                reference_set.set_index(buffer_name, index)
