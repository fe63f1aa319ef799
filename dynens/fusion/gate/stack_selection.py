"""Forward selection among static stacks of increasing capacity, by paired significance tests on the loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.baselines import compute_greedy_weights
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.significance import compute_upper_confidence_bound
from dynens.fusion.stacking import (
    Stack,
    add_confusion_correction,
    fit_convex_stack,
    fit_stack,
    make_mean_stack,
    make_weighted_stack,
    subsample_for_stacking,
)
from dynens.splits import Split

# The number of standard errors by which a candidate must reduce the loss.
UNIFORM_STACK_Z_SCORE = 2.0
FULL_STACK_Z_SCORE = 1.0
AUXILIARY_Z_SCORE = 1.5
# A gain in a time series often does not persist.
TIME_SERIES_Z_SCORE = 2.0

N_TIME_SERIES_SPLITS = 4
# In a time series, signed coefficients can cause large errors, so they must remove this fraction of the loss.
MIN_FULL_STACK_GAIN = 0.25
# In a time series, the auxiliary learners extrapolate trends that have ended, so their weights are shrunk.
AUXILIARY_SHRINKAGE = 0.25


class StackCandidate(NamedTuple):
    """A way to fit a stack, and the test that it must pass to replace the best stack so far.

    Attributes:
        z_score: the number of standard errors by which it must reduce the loss.
        min_relative_gain: the fraction of the loss that it must remove in addition.
    """

    fit: Callable[[OutOfFoldData], Stack]
    data: OutOfFoldData
    z_score: float
    min_relative_gain: float = 0.0


def select_stack(data: OutOfFoldData, n_learners: int) -> Stack:
    """Return the last candidate that significantly improved on the best one before it.

    Args:
        n_learners: the size of the pool. Any further outputs in `data` are auxiliary outputs.
    """
    data = subsample_for_stacking(data)
    pool_data = _drop_auxiliary_outputs(data, n_learners)
    groups = data.folds.compute_independent_groups()
    time_splits = [] if data.folds.timestamps is None else data.folds.make_inner_splits(N_TIME_SERIES_SPLITS)

    def is_improvement(losses: Tensor, baseline_losses: Tensor, z_score: float) -> bool:
        """Return whether the loss falls significantly and, in a time series, in every time block."""
        loss_differences = (losses - baseline_losses) * data.sample_weight
        is_significant = compute_upper_confidence_bound(loss_differences, groups, z_score) < 0
        return is_significant and all(loss_differences[indices].sum() < 0 for _, indices in time_splits)

    # Convex weights carry little risk, so they are the default unless the mean is significantly better.
    uniform_stack, uniform_losses = _fit_and_evaluate(make_mean_stack, pool_data, time_splits)
    best_stack, best_losses = _fit_and_evaluate(fit_convex_stack, pool_data, time_splits)
    if is_improvement(uniform_losses, best_losses, UNIFORM_STACK_Z_SCORE):
        best_stack, best_losses = uniform_stack, uniform_losses

    for candidate in _list_candidates(pool_data, data):
        stack, losses = _fit_and_evaluate(candidate.fit, candidate.data, time_splits)
        if is_improvement(losses, (1 - candidate.min_relative_gain) * best_losses, candidate.z_score):
            best_stack, best_losses = stack, losses

    # The terms for the learners' class confusions have a significance test of their own.
    uses_auxiliary_outputs = best_stack.n_inputs > n_learners
    return add_confusion_correction(best_stack, data if uses_auxiliary_outputs else pool_data, n_learners)


def _list_candidates(pool_data: OutOfFoldData, data: OutOfFoldData) -> list[StackCandidate]:
    """List the candidates that follow convex weights. `data` may add auxiliary outputs to `pool_data`."""
    if data.folds.timestamps is None:
        pool_candidate = StackCandidate(fit_stack, pool_data, FULL_STACK_Z_SCORE)
        auxiliary_candidates = [StackCandidate(fit_stack, data, AUXILIARY_Z_SCORE)]
    else:
        fit_shrunk_stack = partial(_fit_shrunk_convex_stack, n_learners=pool_data.n_learners)
        pool_candidate = StackCandidate(fit_stack, pool_data, TIME_SERIES_Z_SCORE, MIN_FULL_STACK_GAIN)
        auxiliary_candidates = [
            StackCandidate(fit_shrunk_stack, data, TIME_SERIES_Z_SCORE),
            StackCandidate(fit_stack, data, TIME_SERIES_Z_SCORE, MIN_FULL_STACK_GAIN),
        ]
    if data.n_learners == pool_data.n_learners:
        return [pool_candidate]
    return [pool_candidate, *auxiliary_candidates]


def _fit_shrunk_convex_stack(data: OutOfFoldData, n_learners: int) -> Stack:
    """Fit convex weights on all outputs, and shrink them toward the convex weights of the pool alone."""
    full_weights = compute_greedy_weights(data)
    pool_weights = compute_greedy_weights(_drop_auxiliary_outputs(data, n_learners))
    padded_pool_weights = F.pad(pool_weights, (0, len(full_weights) - n_learners))
    return make_weighted_stack(data, padded_pool_weights.lerp(full_weights, AUXILIARY_SHRINKAGE))


def _drop_auxiliary_outputs(data: OutOfFoldData, n_learners: int) -> OutOfFoldData:
    return replace(data, outputs=data.outputs[:, :n_learners])


def _fit_and_evaluate(
    fit: Callable[[OutOfFoldData], Stack], data: OutOfFoldData, time_splits: list[Split]
) -> tuple[Stack, Tensor]:
    """Return the stack fitted on all of `data`, and the (n,) losses for its significance test.

    In a time series, the losses come from stacks fitted on earlier time blocks, and are 0 in the first block.
    Otherwise they are in-sample: a stack has few parameters, and the z-scores allow for the small optimism.
    """
    stack = fit(data)
    if data.folds.timestamps is None:
        return stack, stack.compute_losses(data)
    losses = torch.zeros_like(data.sample_weight)
    for train_indices, validation_indices in time_splits:
        losses[validation_indices] = fit(data.take(train_indices)).compute_losses(
            data.take(validation_indices)
        )
    return stack, losses
