"""Dynamic ensemble selection (DES): the learners that are competent in a query's region vote on it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.classic.base import Classic, count_double_faults
from dynens.fusion.classic.regions import Region
from dynens.fusion.classic.selection import above, ties, top
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.task import CLASSIFICATION
from dynens.utils.checks import PositiveFloat, Proportion
from dynens.utils.indexing import sum_by_index


class KnoraE(Classic):
    """KNORA-Eliminate (Ko et al. 2008): the learners with the most consecutive hits, nearest first."""

    def competence(self, region: Region) -> Tensor:
        return region.count_consecutive_hits()

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return ties(competence)


class KnoraU(Classic):
    """KNORA-Union (Ko et al. 2008): a learner gets one vote for each neighbor on which it is correct."""

    mode: str = "weighting"

    def competence(self, region: Region) -> Tensor:
        return region.total(region.hits)


class KnoraIU(KnoraU):
    """KNORA-Union with inverse-distance weights, as in deskit."""

    k: int = 10

    def competence(self, region: Region) -> Tensor:
        return region.total(region.hits, region.closeness)


class KNOP(KnoraU):
    """k-nearest output profiles (Cavalin et al. 2012, 2013): KNORA-Union with neighbors by output profile."""

    uses_feature_neighbors = False

    @property
    def n_profile_neighbors(self) -> int:
        return self.k

    def competence(self, region: Region) -> Tensor:
        return super().competence(region.profile_region)


class DesP(Classic):
    """DES-Performance (Woloszynski et al. 2012): the learners whose local accuracy exceeds 1 / C."""

    tasks = (CLASSIFICATION,)

    def competence(self, region: Region) -> Tensor:
        return region.mean(region.hits)

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return above(competence, 1 / region.n_classes)


class DesKNN(Classic):
    """DES-KNN (Soares et al. 2006): the most diverse of the locally most accurate learners.

    Attributes:
        accurate: the fraction of the pool to preselect by accuracy.
        diverse: the fraction of the pool to select from those by diversity.
    """

    accurate: Proportion = 0.5
    diverse: Proportion = 0.3

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return count_double_faults(data)

    def competence(self, region: Region) -> Tensor:
        return region.mean(region.hits)

    def select(self, competence: Tensor, region: Region) -> Tensor:
        double_faults = region.mean(region.evidence)
        return select_accurate_and_diverse(competence, double_faults, self.accurate, self.diverse)


class DesMI(Classic):
    """DES-MI (García et al. 2018): local accuracy, with higher weights for the locally rare classes.

    Attributes:
        accurate: the fraction of the pool to select.
        alpha: the rate at which a neighbor's weight decays with the number of neighbors in its class.
    """

    accurate: Proportion = 0.4
    alpha: PositiveFloat = 0.9

    tasks = (CLASSIFICATION,)

    def competence(self, region: Region) -> Tensor:
        unit_weights = torch.ones_like(region.sample_weight[:, :, 0])
        class_counts = sum_by_index(unit_weights, region.y[:, :, 0], region.n_classes)
        neighbor_class_counts = class_counts[:, :, None].gather(1, region.y)
        # The sigmoids are normalized in log space, where they cannot underflow.
        neighbor_weights = F.logsigmoid(-self.alpha * neighbor_class_counts).softmax(dim=1)
        return region.mean(region.hits, neighbor_weights)

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return top(competence, int(self.accurate * competence.shape[1]))


def select_accurate_and_diverse(
    accuracy: Tensor, double_faults: Tensor, accurate_fraction: float, diverse_fraction: float
) -> Tensor:
    """Return (n, M) bool: among the most accurate learners, those with the fewest double faults."""
    n_learners = accuracy.shape[1]
    n_accurate = int(accurate_fraction * n_learners)
    n_diverse = math.ceil(diverse_fraction * n_learners)
    diversity = torch.where(top(accuracy, n_accurate), -double_faults, -torch.inf)
    return top(diversity, min(n_accurate, n_diverse))
