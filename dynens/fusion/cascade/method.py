"""The `Cascade` method, and the fusion that it fits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.base import Fusion, FusionOutput, Method, SequentialFusion
from dynens.fusion.cascade.costs import BUDGET_TOLERANCE, check_budget, parse_costs
from dynens.fusion.cascade.frontier import ParetoFrontier, find_frontier
from dynens.fusion.cascade.masked_fusion import fit_fusion_net
from dynens.fusion.cascade.policy import fit_policy
from dynens.fusion.cascade.rollout import STOP, Rollout, make_empty_mask
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.outliers import get_target_range, shrink_outlier_samples
from dynens.preprocessing.targets import RARE_CLASS_FRACTION
from dynens.splits import draw_random_indices

N_MEMBERS = 4  # of the fusion network
MAX_TRAINING_SAMPLES = 100_000
MAX_TRAINING_ELEMENTS = 20_000_000
N_CALIBRATION_BUDGETS = 8
MIN_RELATIVE_COST = 1e-6  # positive, so that a free learner is queried only if it reduces the risk
BUDGET_DIGITS = 3  # significant digits in the table of the frontier
ROUNDING_TOLERANCE = 1e-3  # as a fraction of the last significant digit
MIN_POSITIVE_COST = 1e-300  # avoids the logarithm of 0


class CascadeFusion(SequentialFusion):
    """A fitted cascade. It reads only the outputs that it queries, even if all of them are available.

    Attributes:
        costs: (M,) the cost of querying each learner, in the user's unit.
        budget: the allowed mean cost of a sample, in the same unit. None uses the frontier's default point.
    """

    rollout: Rollout
    frontier: ParetoFrontier
    costs: Tensor
    budget: float | None

    @property
    def supports_missing(self) -> bool:
        return True

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        queried_mask = make_empty_mask(outputs)
        prediction = torch.empty_like(outputs[:, 0])
        weights = outputs.new_empty(queried_mask.shape)
        operating_point = self.frontier.select_operating_point(self.budget)
        for indices, step in self.rollout.iter_steps(features, outputs, queried_mask, operating_point):
            prediction[indices] = step.predictions.mean(dim=1)
            weights[indices] = step.weights.mean(dim=1)
        return FusionOutput(
            prediction,
            F.normalize(weights, p=1) if return_weights else None,
            cost=queried_mask.to(self.costs.dtype) @ self.costs,
            variant_indices=outputs.new_full((len(outputs),), self._get_variant_index(), dtype=torch.long),
        )

    def fetch_outputs(
        self, features: Tensor, outputs: Tensor, fetch: Callable[[Tensor, Tensor], None]
    ) -> None:
        operating_point = self.frontier.select_operating_point(self.budget)
        for indices, step in self.rollout.iter_steps(
            features, outputs, make_empty_mask(outputs), operating_point
        ):
            continues = step.actions != STOP
            fetch(indices[continues], step.actions[continues])

    def select_next_learner(self, features: Tensor, outputs: Tensor, queried_mask: Tensor) -> Tensor:
        next_learners = torch.empty_like(queried_mask[:, 0], dtype=torch.long)
        operating_point = self.frontier.select_operating_point(self.budget)
        steps = self.rollout.iter_steps(
            features, outputs, make_empty_mask(outputs), operating_point, queried_mask
        )
        for indices, step in steps:
            next_learners[indices] = step.actions
        return next_learners

    def apply_params(self, method: Method) -> Self:
        return self.apply_budget(method.budget) if isinstance(method, Cascade) else self

    def apply_budget(self, budget: float | None) -> Self:
        check_budget(budget, float(self.costs.min()))
        return self if budget == self.budget else replace(self, budget=budget)

    def sweep_budgets(self, n_budgets: int) -> list[Self]:
        """Space the budgets quadratically, because the score changes fastest at low budgets."""
        min_budget = float(self.costs.min())
        budget_range = max(float(self.frontier.costs[-1]) - min_budget, 0)
        fractions = np.linspace(0, 1, n_budgets)
        return [self.apply_budget(min_budget + budget_range * fraction**2) for fraction in fractions]

    def get_learner_costs(self) -> Tensor:
        return self.costs

    def get_affordable_learners(self) -> list[int]:
        """Return the learners that cost at most the budget or, without one, the cascade's expected cost."""
        budget = self._get_expected_cost() if self.budget is None else self.budget
        return [
            index for index, cost in enumerate(self.costs.tolist()) if cost <= budget * (1 + BUDGET_TOLERANCE)
        ]

    def get_frontier(self) -> pd.DataFrame:
        """Return one row for each operating point's cost, rounded up to `BUDGET_DIGITS` digits."""
        costs = self.frontier.costs.numpy(force=True)
        scores = self.frontier.scores.numpy(force=True)
        resolutions = 10.0 ** np.floor(np.log10(costs.clip(min=MIN_POSITIVE_COST)) - (BUDGET_DIGITS - 1))
        rounded_costs = np.ceil(costs / resolutions - ROUNDING_TOLERANCE) * resolutions
        budgets = np.unique([float(f"{cost:.{BUDGET_DIGITS}g}") for cost in rounded_costs])
        indices = [self.frontier.select_index(budget) for budget in budgets]
        return pd.DataFrame({"budget": budgets, "cost": costs[indices], "score": scores[indices]})

    def get_calibration_variants(self) -> list[Fusion]:
        """Return the fusion under several budgets, because the budget may change after the fit."""
        return [self.apply_budget(budget) for budget in self._get_calibration_budgets()]

    def _get_calibration_budgets(self) -> list[float]:
        costs = self.frontier.costs
        min_budget = float(self.costs.min())
        indices = np.unique(np.linspace(0, len(costs) - 1, N_CALIBRATION_BUDGETS).round()).astype(int)
        return [max(cost, min_budget) for cost in costs[indices.tolist()].tolist()]

    def _get_expected_cost(self) -> float:
        return float(self.frontier.costs[self.frontier.select_index(self.budget)])

    def _get_variant_index(self) -> int:
        """Select the highest calibrated budget within the expected cost, whose errors are conservative."""
        expected_cost = self._get_expected_cost()
        return sum(budget <= expected_cost for budget in self._get_calibration_budgets()[1:])


@dataclass(eq=False, repr=False)
class Cascade(Method):
    """A method that queries one learner at a time, and stops when the expected gain is below the cost.

    Args:
        costs: each learner's cost for one sample, in any unit: a dict by learner name, or a list in the
            pool's order. None uses each learner's prediction time in seconds, as measured during the fit.
        budget: the allowed mean cost of a sample. It limits the mean, not the cost of a single sample. None
            selects the lowest cost that matches the best learner's score. It may be changed after the fit.
    """

    costs: Any = None
    budget: float | None = None

    keeps_empty_samples = True  # a query that returns no output has a cost too

    @property
    def requires_latencies(self) -> bool:
        return self.costs is None

    def bind_pool(self, learner_names: list[str], latencies: list[float] | None = None) -> Self:
        costs = latencies if self.costs is None else parse_costs(self.costs, learner_names)
        check_budget(self.budget, min(costs or [0]))
        return replace(self, costs=costs)

    def learn(self, data: OutOfFoldData) -> CascadeFusion:
        # The subsample is uniform, not stratified, so that the mean costs on it are unbiased.
        max_samples = min(MAX_TRAINING_SAMPLES, MAX_TRAINING_ELEMENTS // data.outputs[0].numel())
        data = data.take(np.sort(draw_random_indices(len(data), max_samples)))
        data = shrink_outlier_samples(data)

        costs = data.outputs.new_tensor(self._resolve_costs(data.n_learners))
        # If every cost is 0, the quotient is NaN.
        relative_costs = (costs / costs.max()).nan_to_num(1).clamp(min=MIN_RELATIVE_COST)
        # Samples that cannot be split serve for both training and validation.
        all_indices = np.arange(len(data))
        splits = data.folds.make_inner_splits(N_MEMBERS) or [(all_indices, all_indices)]

        fusion_net = fit_fusion_net(data, splits)
        policy = fit_policy(fusion_net, data, relative_costs, compute_class_costs(data))
        prior = costs.new_zeros(()) if data.task.is_regression else data.class_prior
        rollout = Rollout(policy, prior, get_target_range(data))
        with torch.no_grad():
            frontier = find_frontier(rollout, data, splits, costs)
        budget = None if self.budget is None else float(self.budget)
        return CascadeFusion(rollout, frontier, costs, budget)

    def _resolve_costs(self, n_learners: int) -> list[float]:
        """Return the validated costs. If `costs` is None and no pool was bound, every learner costs 1."""
        learner_names = [str(index) for index in range(n_learners)]
        return self.bind_pool(learner_names, latencies=[1.0] * n_learners).costs


def compute_class_costs(data: OutOfFoldData) -> Tensor | None:
    """Compute (C,) the cost of misclassifying a sample of each class, or return None in regression.

    The costs are equal, unless a decision threshold is to detect a rare class. They are then inversely
    proportional to the class prior, as in balanced accuracy.
    """
    if data.task.is_regression:
        return None
    class_prior = data.class_prior
    if data.task.uses_threshold and 0 < class_prior.min() < RARE_CLASS_FRACTION:
        return 0.5 / class_prior
    return torch.ones_like(class_prior)
