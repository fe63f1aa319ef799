"""Rollouts of the policy: each sample queries one learner at a time until the policy stops."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dynens.fusion.cascade.masked_fusion import QueryState
from dynens.fusion.cascade.policy import QueryPolicy
from dynens.fusion.module import Fitted
from dynens.fusion.outliers import clip_outlier_outputs
from dynens.utils.chunking import split_into_chunks

STOP = -1  # the action that queries no further learner
NO_FIXED_LEARNER = -1
ACTIVATIONS_PER_SAMPLE = 1024  # an estimate, used to choose the chunk size
OUTLIER_DISTANCE = 1.5  # from the center of the target range, as a multiple of the range's width


class OperatingPoint(NamedTuple):
    """The parameters of a rollout that trade cost against score.

    Attributes:
        price: the risk that equals one unit of relative cost. It is an input of the Q-network.
        threshold: the rollout stops if no learner's gain-to-cost ratio reaches this value. It provides the
            operating points between two prices.
        fixed_learner: the index of the only learner to query, or `NO_FIXED_LEARNER` to use the policy.
    """

    price: float
    threshold: float = 1.0
    fixed_learner: int = NO_FIXED_LEARNER


class RolloutStep(NamedTuple):
    """The results of one step for n samples, from a fusion network with E members.

    Attributes:
        predictions: (n, E, C) probabilities, or (n, E) values, from the outputs queried so far.
        weights: (n, E, M) the learners' unnormalized weights in those predictions.
        actions: (n,) the index of the learner to query next, or `STOP`.
        gain_to_cost_ratio: (n,) the highest Q-value divided by priced cost; infinite for a mandatory query.
    """

    predictions: Tensor
    weights: Tensor
    actions: Tensor
    gain_to_cost_ratio: Tensor


class Rollout(Fitted):
    """A module that runs a policy on batches of samples.

    Attributes:
        prior: the prediction for a sample without any observed output.
        target_range: (2,) the minimum and maximum target. None in classification.
    """

    policy: QueryPolicy
    prior: Tensor
    target_range: Tensor | None

    def iter_steps(
        self,
        features: Tensor,
        outputs: Tensor,
        queried_mask: Tensor,
        operating_point: OperatingPoint,
        available_mask: Tensor | None = None,
    ) -> Iterator[tuple[Tensor, RolloutStep]]:
        """Yield the indices of the samples that have not stopped, and their next step, until all have.

        Args:
            outputs: the caller may write the outputs that a step requests before it resumes the iteration.
            queried_mask: (n, M) bool, updated in place after each step.
            available_mask: (n, M) bool. If passed, a sample also stops when it requests any other output.
        """
        indices = torch.arange(len(outputs), device=outputs.device)
        while len(indices):
            step = self.compute_step(
                features[indices], outputs[indices], queried_mask[indices], operating_point
            )
            yield indices, step
            continues = step.actions != STOP
            if available_mask is not None:
                continues &= available_mask[indices, step.actions]
            indices = indices[continues]
            queried_mask[indices, step.actions[continues]] = True

    def compute_step(
        self, features: Tensor, outputs: Tensor, queried_mask: Tensor, operating_point: OperatingPoint
    ) -> RolloutStep:
        """Predict from the outputs in `queried_mask`, and select each sample's next action."""
        n_samples = len(queried_mask)
        if features.shape[1] == 0 and not queried_mask.any():
            # Without features, all samples have the same initial state.
            step = self._compute_chunk_step(features[:1], outputs[:1], queried_mask[:1], operating_point)
            return RolloutStep(*(field.expand(n_samples, *field.shape[1:]) for field in step))
        all_indices = torch.arange(n_samples, device=queried_mask.device)
        steps = [
            self._compute_chunk_step(features[chunk], outputs[chunk], queried_mask[chunk], operating_point)
            for chunk in split_into_chunks(all_indices, ACTIVATIONS_PER_SAMPLE + outputs[0].numel())
        ]
        return RolloutStep(*map(torch.cat, zip(*steps)))

    def _compute_chunk_step(
        self, features: Tensor, outputs: Tensor, queried_mask: Tensor, operating_point: OperatingPoint
    ) -> RolloutStep:
        clipped_outputs = outputs
        if self.target_range is not None:
            clipped_outputs = clip_outlier_outputs(
                outputs.masked_fill(~queried_mask, torch.nan), self.target_range
            )
        state = QueryState.from_outputs(features[None], clipped_outputs[None], queried_mask[None])
        logits, weights = self.policy.fusion_net(state)

        fixed_learner = operating_point.fixed_learner
        if fixed_learner == NO_FIXED_LEARNER:
            actions, ratios = self._select_actions(
                state, logits, outputs, queried_mask, operating_point.price
            )
        else:
            actions = torch.full_like(queried_mask[:, 0], fixed_learner, dtype=torch.long)
            ratios = torch.where(queried_mask[:, fixed_learner], -torch.inf, torch.inf).to(outputs.dtype)
        actions = actions.masked_fill(ratios < operating_point.threshold, STOP)

        predictions = self.policy.decode_logits(logits)
        has_output = state.observed_mask[0].any(dim=1)
        predictions[:, ~has_output] = self.prior
        return RolloutStep(predictions.transpose(0, 1), weights.transpose(0, 1), actions, ratios)

    def _select_actions(
        self, state: QueryState, logits: Tensor, outputs: Tensor, queried_mask: Tensor, price: float
    ) -> tuple[Tensor, Tensor]:
        """Return (n,) the best learner to query next, and (n,) the highest gain-to-cost ratio."""
        sample_prices = outputs.new_full((len(outputs), 1), price)
        q_values = self.policy(state, logits, sample_prices).masked_fill(queried_mask, -torch.inf)
        priced_costs = sample_prices * self.policy.relative_costs
        max_ratios, best_by_ratio = (q_values / priced_costs).max(dim=1)
        best_by_net_gain = (q_values - priced_costs).argmax(dim=1)
        is_mandatory = self._requires_query(outputs, queried_mask) & ~queried_mask.all(dim=1)
        # If no net gain is positive, a threshold below 1 may still admit the learner with the highest ratio.
        actions = best_by_net_gain.where(is_mandatory | (max_ratios >= 1), best_by_ratio)
        return actions, max_ratios.masked_fill(is_mandatory, torch.inf)

    def _requires_query(self, outputs: Tensor, queried_mask: Tensor) -> Tensor:
        """Return (n,) bool, true before the first query, and where all observed outputs are outliers."""
        is_initial = ~queried_mask.any(dim=1)
        if self.target_range is None:
            return is_initial
        distances = (outputs - self.target_range.mean()).abs()
        max_distance = OUTLIER_DISTANCE * (self.target_range[1] - self.target_range[0]).clamp(min=1)
        # A missing output is NaN, so it is neither an outlier nor an inlier.
        has_outlier = (queried_mask & (distances > max_distance)).any(dim=1)
        has_inlier = (queried_mask & (distances <= max_distance)).any(dim=1)
        return is_initial | (has_outlier & ~has_inlier)


def make_empty_mask(outputs: Tensor) -> Tensor:
    """Return the (n, M) `queried_mask` at the start of a rollout, which is all false."""
    return outputs.new_zeros(outputs.shape[:2], dtype=torch.bool)
