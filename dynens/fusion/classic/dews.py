"""deskit's distance-weighted softmax (DEWS) methods, which weight the learners by their local error."""

import torch
from torch import Tensor

from dynens.fusion.classic.base import Classic
from dynens.fusion.classic.regions import MIN_DISTANCE, Region
from dynens.fusion.classic.selection import TIE_TOLERANCE, convert_errors_to_competence, soft
from dynens.fusion.data import OutOfFoldData
from dynens.utils.checks import PositiveFloat, Proportion

MIN_PROBABILITY = 1e-15  # keeps the log loss finite


class DewsU(Classic):
    """DEWS-U: softmax weights from the mean log loss, or mean absolute error, on the neighbors.

    Attributes:
        threshold: a learner gets weight 0 if its competence is below this fraction of the maximum.
        temperature: the softmax temperature. A lower value gives the best learner more weight.
    """

    k: int = 10
    combine: str = "soft"
    threshold: Proportion = 0.5
    temperature: PositiveFloat = 0.5

    def evidence(self, data: OutOfFoldData) -> Tensor:
        """Compute (n_ref, M) log losses or, in regression, signed residuals."""
        if data.task.is_regression:
            return data.outputs - data.y[:, None]
        return -data.truth.clamp(min=MIN_PROBABILITY).log()

    def get_neighbor_weights(self, region: Region) -> Tensor | None:
        """Return (n, k, 1) the neighbors' weights, or None for uniform weights."""
        return None

    def compute_local_error(self, region: Region) -> Tensor:
        """Compute (n, M) each learner's error in the region of competence."""
        return region.mean(region.evidence.abs(), self.get_neighbor_weights(region))

    def competence(self, region: Region) -> Tensor:
        return convert_errors_to_competence(self.compute_local_error(region))

    def select(self, competence: Tensor, region: Region) -> Tensor:
        return soft(competence, self.threshold, self.temperature)


class DewsI(DewsU):
    """DEWS-I: DEWS-U with inverse-distance weights."""

    def get_neighbor_weights(self, region: Region) -> Tensor:
        return region.closeness


class DewsV(DewsU):
    """DEWS-V: DEWS-U with a penalty on the variance of the error among the neighbors."""

    def competence(self, region: Region) -> Tensor:
        neighbor_weights = self.get_neighbor_weights(region)
        deviations = compute_deviations(region.evidence, region, neighbor_weights)
        variance = region.mean(deviations.square(), neighbor_weights)
        return scale_min_max(-self.compute_local_error(region)) / (1 + scale_min_max(variance))


class DewsIV(DewsV, DewsI):
    """DEWS-IV: DEWS-V with inverse-distance weights."""


class DewsT(DewsI):
    """DEWS-T: DEWS-I, except that an error with a linear trend in the distance is extrapolated to the query.

    Attributes:
        r2: the minimum R² of the regression of the error on the distance for the trend to be used.
    """

    r2: Proportion = 0.7

    def compute_local_error(self, region: Region) -> Tensor:
        neighbor_weights = region.closeness
        distances = region.distances[:, :, None]
        distances = distances / distances[:, -1:].clamp(min=MIN_DISTANCE)

        # Weighted least squares of the error on the distance. The intercept is the error at the query.
        distance_deviations = compute_deviations(distances, region, neighbor_weights)
        error_deviations = compute_deviations(region.evidence, region, neighbor_weights)
        distance_variance = region.mean(distance_deviations.square(), neighbor_weights)
        error_variance = region.mean(error_deviations.square(), neighbor_weights)
        covariance = region.mean(distance_deviations * error_deviations, neighbor_weights)
        slope = covariance / distance_variance
        mean_error = region.mean(region.evidence, neighbor_weights)
        intercept = mean_error - slope * region.mean(distances, neighbor_weights)

        has_variance = (distance_variance > TIE_TOLERANCE) & (error_variance > TIE_TOLERANCE)
        has_trend = has_variance & (covariance.square() >= self.r2 * distance_variance * error_variance)
        extrapolated_error = intercept.abs() if region.task.is_regression else intercept
        return torch.where(has_trend, extrapolated_error, super().compute_local_error(region))


def compute_deviations(values: Tensor, region: Region, neighbor_weights: Tensor | None) -> Tensor:
    """Subtract from (n, k, M) `values` their weighted mean over the neighbors."""
    return values - region.mean(values, neighbor_weights)[:, None]


def scale_min_max(values: Tensor) -> Tensor:
    """Scale each row of (n, M) `values` to [0, 1]. A constant row becomes 0."""
    minimum = values.amin(dim=1, keepdim=True)
    value_range = values.amax(dim=1, keepdim=True) - minimum
    return torch.where(value_range > TIE_TOLERANCE, (values - minimum) / value_range, 0)
