"""Methods that average over the whole reference set, weighted by the Gaussian potential exp(-distance²)."""

import math

import numpy as np
import torch
from torch import Tensor

from dynens.fusion.classic.base import Classic
from dynens.fusion.classic.regions import Region
from dynens.fusion.classic.selection import above
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.task import CLASSIFICATION
from dynens.utils.chunking import get_chunk_size

MIN_CPU_CHUNK_QUERIES = 32
POTENTIAL_CHUNK_MULTIPLIER = 2  # of the device's chunk size, for the matrix of potentials
RRC_CHUNK_DIVISOR = 4  # of the device's chunk size, because the integration expands each output to a grid
N_GRID_POINTS = 20
MIN_BETA_PARAMETER = 1e-20


class PotentialMethod(Classic):
    """A method whose competence is the potential-weighted mean of its evidence, the source competence.

    The evidence is 0 for a random classifier, unless a subclass overrides `select`. Only `frienemy` and
    `hardness` use `k`.
    """

    tasks = (CLASSIFICATION,)
    uses_feature_neighbors = False

    def competence(self, region: Region) -> Tensor:
        reference_set = region.reference_set
        # -|q - r|² = 2 q·r - |r|² - |q|², of which the softmax cancels the last term. Unlike a quotient of
        # exponentials, the softmax cannot underflow to 0 / 0.
        bias = reference_set.sample_weight.log() - reference_set.embeddings.norm(dim=1).square()
        min_queries = MIN_CPU_CHUNK_QUERIES if bias.is_cpu else 1
        chunk_size = max(min_queries, POTENTIAL_CHUNK_MULTIPLIER * get_chunk_size(bias.device) // len(bias))
        competence = torch.empty_like(region.outputs[:, :, 0])
        for queries, chunk_competence in zip(
            region.embeddings.split(chunk_size), competence.split(chunk_size)
        ):
            potentials = torch.addmm(bias, queries, reference_set.embeddings.T, alpha=2).softmax(dim=1)
            chunk_competence.copy_(potentials @ reference_set.evidence)
            del potentials  # free it before the next chunk's is allocated
        return competence

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return above(competence, 0)


class RRC(PotentialMethod):
    """Randomized reference classifier (Woloszynski and Kurzynski 2011).

    The evidence is the probability that the true class has the highest support, if each support is drawn from
    a beta distribution whose mean is the learner's probability. It is 1 / C for a random classifier.
    """

    def evidence(self, data: OutOfFoldData) -> Tensor:
        chunk_size = max(1, get_chunk_size(data.y.device) // (RRC_CHUNK_DIVISOR * data.outputs[0].numel()))
        chunks = zip(data.outputs.split(chunk_size), data.y.split(chunk_size))
        return torch.cat([compute_rrc_probability(outputs, y) for outputs, y in chunks])

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return above(competence, 1 / region.n_classes)


class DesKL(PotentialMethod):
    """DES-KL (Woloszynski et al. 2012): the KL divergence from uniform, negated where a learner is wrong."""

    def evidence(self, data: OutOfFoldData) -> Tensor:
        divergence = 1 + data.outputs.xlogy(data.outputs).sum(dim=2) / math.log(data.task.n_classes)
        return torch.where(data.hits, divergence, -divergence)


class Exponential(PotentialMethod):
    """Exponential competence (Antosik and Kurzynski 2011), a function of the odds of the true class."""

    def evidence(self, data: OutOfFoldData) -> Tensor:
        odds = data.truth / (1 - data.truth).clamp(min=0)
        return 1 - torch.exp2(1 - (data.task.n_classes - 1) * odds)


class Logarithmic(PotentialMethod):
    """Logarithmic competence (Antosik and Kurzynski 2011): 2 p^(1 / log2 C) - 1 for the true class's p."""

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return 2 * data.truth ** (1 / math.log2(data.task.n_classes)) - 1


class MinimumDifference(PotentialMethod):
    """Minimum difference (Antosik and Kurzynski 2011): the true class's margin over the best other class."""

    def evidence(self, data: OutOfFoldData) -> Tensor:
        highest, second_highest = data.outputs.topk(2, dim=2).values.unbind(dim=2)
        return data.truth - torch.where(data.hits, second_highest, highest)


def compute_rrc_probability(outputs: Tensor, y: Tensor) -> Tensor:
    """Compute (n, M) the probability that class `y` has the largest of C draws from Beta(C p, C - C p).

    This integrates the true class's density times the other classes' CDFs, on a grid over [0, 1].
    """
    from scipy.special import betainc  # torch has no incomplete beta function

    _, n_learners, n_classes = outputs.shape
    # Trees and k-NN output few distinct probabilities, so the CDF is computed once for each.
    unique_probabilities, cdf_indices = outputs.unique(return_inverse=True)
    alpha = n_classes * unique_probabilities.double().cpu().numpy()[:, None]
    beta = n_classes - alpha
    grid = np.linspace(0, 1, N_GRID_POINTS)
    cdf = outputs.new_tensor(
        betainc(alpha.clip(min=MIN_BETA_PARAMETER), beta.clip(min=MIN_BETA_PARAMETER), grid)
    )

    true_class = y[:, None, None].expand(-1, n_learners, 1)
    true_class_mass = cdf.diff(dim=1)[cdf_indices.gather(2, true_class)[:, :, 0]]  # (n, M, N_GRID_POINTS - 1)
    # The true class is redirected to an extra row of ones, which excludes it from the product.
    interval_cdf = torch.cat([(cdf[:, 1:] + cdf[:, :-1]) / 2, cdf.new_ones(1, N_GRID_POINTS - 1)])
    other_classes_cdf = interval_cdf[cdf_indices.scatter(2, true_class, len(cdf))].prod(dim=2)
    return (true_class_mass * other_classes_cdf).sum(dim=2)
