"""The auxiliary learners' input transform.

Periodic embeddings are applied to a feature's rank instead of its value, so that they resolve its dense
ranges as finely as its sparse ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.nets import soft_clip
from dynens.utils.chunking import split_into_chunks

N_QUANTILES = 64
MAX_CONTINUOUS_FEATURES = 48
MIN_QUANTILE_SPACING = 1e-12


class QuantileTransform(Fitted):
    """A map from (n, d) features to (n, d + g): the soft-clipped features, then the continuous ones' ranks.

    Attributes:
        continuous_indices: (g,) the features that are ranked.
        quantiles: (g, N_QUANTILES) increasing values of each of them.
        quantile_ranks: (g, N_QUANTILES) the standardized ranks of those values, to interpolate between.
    """

    n_features: int
    continuous_indices: Tensor
    quantiles: Tensor
    quantile_ranks: Tensor

    def forward(self, features: Tensor) -> Tensor:
        chunks = split_into_chunks(features, features.shape[1])
        return torch.cat([self._transform_chunk(chunk) for chunk in chunks])

    def _transform_chunk(self, features: Tensor) -> Tensor:
        values = features.T[self.continuous_indices].contiguous()
        upper_indices = torch.searchsorted(self.quantiles, values).clamp(1, N_QUANTILES - 1)
        lower_values = self.quantiles.gather(1, upper_indices - 1)
        upper_values = self.quantiles.gather(1, upper_indices)
        lower_ranks = self.quantile_ranks.gather(1, upper_indices - 1)
        upper_ranks = self.quantile_ranks.gather(1, upper_indices)
        fractions = (values - lower_values) / (upper_values - lower_values).clamp(min=MIN_QUANTILE_SPACING)
        ranks = lower_ranks.lerp(upper_ranks, fractions.clamp(0, 1))
        return torch.cat([soft_clip(features), ranks.T], dim=1)


def fit_quantile_transform(data: OutOfFoldData) -> QuantileTransform:
    """Select the continuous features of `data`, and estimate their quantiles."""
    sorted_values = torch.cat(
        [chunk.sort(dim=1).values for chunk in split_into_chunks(data.features.T, len(data))]
    )
    continuous_indices = _select_continuous_features(data, sorted_values)
    sorted_values = sorted_values[continuous_indices].contiguous()

    # A value's mass is the square root of its count. Otherwise, the zeros of a sparse feature would take
    # nearly the whole range of ranks.
    value_counts = torch.searchsorted(sorted_values, sorted_values, right=True)
    value_counts -= torch.searchsorted(sorted_values, sorted_values)
    cdf = torch.from_numpy(value_counts.numpy(force=True) ** -0.5).cumsum(dim=1).to(sorted_values)
    cdf /= cdf[:, -1:].clone()

    probabilities = torch.linspace(0, 1, N_QUANTILES, device=cdf.device, dtype=cdf.dtype)
    quantile_indices = torch.searchsorted(cdf, probabilities.expand(len(cdf), -1).contiguous())
    quantiles = sorted_values.gather(1, quantile_indices)

    # Tied values get their midrank. A uniform variable on [-sqrt(3), sqrt(3)] has unit variance.
    padded_cdf = F.pad(cdf, (1, 0))
    lower_cdf = padded_cdf.gather(1, torch.searchsorted(sorted_values, quantiles))
    upper_cdf = padded_cdf.gather(1, torch.searchsorted(sorted_values, quantiles, right=True))
    quantile_ranks = 3**0.5 * (lower_cdf + upper_cdf - 1)
    return QuantileTransform(data.features.shape[1], continuous_indices, quantiles, quantile_ranks)


def _select_continuous_features(data: OutOfFoldData, sorted_values: Tensor) -> Tensor:
    """Return the indices of the features that have more than two values, given their (d, n) sorted values.

    If there are too many, those that covary most with the target are selected.
    """
    n_unique_values = (sorted_values.diff(dim=1) > 0).sum(dim=1) + 1
    indices = (n_unique_values > 2).nonzero()[:, 0]
    if len(indices) <= MAX_CONTINUOUS_FEATURES:
        return indices
    targets = data.y[:, None] if data.task.is_regression else F.one_hot(data.y).to(sorted_values.dtype)
    covariances = soft_clip(data.features[:, indices]).T @ (targets - targets.mean(dim=0))
    return indices[covariances.norm(dim=1).topk(MAX_CONTINUOUS_FEATURES).indices]
