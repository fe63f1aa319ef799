"""Dynamic classifier selection (DCS): the single most competent learner predicts each query."""

import torch
from torch import Tensor

from dynens.fusion.classic.base import Classic
from dynens.fusion.classic.regions import Region
from dynens.fusion.classic.selection import best, convert_errors_to_competence, select_all_if_empty
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.task import CLASSIFICATION
from dynens.utils.checks import Proportion


class DCSMethod(Classic):
    """A method that selects the single most competent learner."""

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return best(competence)


class OLA(DCSMethod):
    """Overall local accuracy (Woods et al. 1997). In regression, it uses the local mean absolute error."""

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return data.losses if data.task.is_regression else super().evidence(data)

    def competence(self, region: Region) -> Tensor:
        if region.task.is_regression:
            return convert_errors_to_competence(region.mean(region.evidence))
        return region.mean(region.hits)


class LCA(DCSMethod):
    """Local class accuracy (Woods et al. 1997): accuracy on the neighbors of the predicted class."""

    tasks = (CLASSIFICATION,)

    def competence(self, region: Region) -> Tensor:
        return region.mean(region.hits, region.predicted_class_mask)


class MLA(DCSMethod):
    """Modified local accuracy: LCA (Woods et al. 1997) with inverse-distance weights."""

    tasks = (CLASSIFICATION,)

    def competence(self, region: Region) -> Tensor:
        return region.mean(region.hits, region.predicted_class_mask * region.closeness)


class Rank(DCSMethod):
    """Modified classifier rank (Sabourin et al. 1993): the number of consecutive hits, nearest first."""

    def competence(self, region: Region) -> Tensor:
        return region.count_consecutive_hits()


class MCB(DCSMethod):
    """Multiple classifier behavior (Giacinto and Roli 2001): OLA on neighbors with similar predicted labels.

    Attributes:
        similarity: a neighbor is used if more than this fraction of the learners predict the same label for
            it as for the query. If no neighbor qualifies, all are used.
    """

    similarity: Proportion = 0.7

    tasks = (CLASSIFICATION,)

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return data.outputs.argmax(dim=2).to(torch.int32)

    def competence(self, region: Region) -> Tensor:
        # This compares integer counts, because on CUDA a mean of 7 in 10 exceeds 0.7.
        n_learners = region.evidence.shape[2]
        min_matches = sum(count / n_learners <= self.similarity for count in range(n_learners + 1))
        n_matches = (region.evidence == region.predicted_labels.int()).sum(dim=2, dtype=torch.int32)
        neighbor_mask = select_all_if_empty(n_matches >= min_matches)
        return region.mean(region.hits, neighbor_mask[:, :, None])


class APriori(DCSMethod):
    """A priori (Giacinto and Roli 1999): the distance-weighted probability of the neighbors' true classes."""

    tasks = (CLASSIFICATION,)

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return data.truth

    def competence(self, region: Region) -> Tensor:
        return region.mean(region.evidence, region.closeness)


class APosteriori(APriori):
    """A posteriori (Giacinto and Roli 1999): `APriori` on the neighbors of the predicted class."""

    def competence(self, region: Region) -> Tensor:
        return region.mean(region.evidence, region.predicted_class_mask * region.closeness)
