"""The Pareto frontier of the cascade's operating points, measured on out-of-fold samples."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dynens.fusion.cascade.costs import BUDGET_TOLERANCE
from dynens.fusion.cascade.rollout import STOP, OperatingPoint, Rollout, make_empty_mask
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.splits import Split, draw_random_indices
from dynens.utils.chunking import split_into_chunks

N_PRICES = 16
N_THRESHOLDS = 96
MIN_THRESHOLD = 0.3
MAX_THRESHOLD = 6.0
SCORE_TOLERANCE = 1e-6

MIN_EVALUATION_SAMPLES = 1000
MAX_EVALUATION_SAMPLES = 12_000
MAX_OUTPUT_READS = 3_000_000  # a sample takes up to M steps, each of which reads M outputs


class ParetoFrontier(Fitted):
    """The P Pareto-optimal operating points, in order of increasing cost.

    Attributes:
        operating_points: (P, 3) the fields of each `OperatingPoint`.
        costs, scores: (P,) the mean cost and score on out-of-fold samples.
        default_index: the point to use without a budget. It is the cheapest one that matches the best
            learner's score or, if none does, the one with the highest score.
    """

    operating_points: Tensor
    costs: Tensor
    scores: Tensor
    default_index: int

    def select_index(self, budget: float | None) -> int:
        """Return the index of the most expensive point within `budget`, or 0 if there is none."""
        if budget is None:
            return self.default_index
        n_affordable = int((self.costs <= budget * (1 + BUDGET_TOLERANCE)).sum())
        return max(n_affordable - 1, 0)

    def select_operating_point(self, budget: float | None) -> OperatingPoint:
        price, threshold, fixed_learner = self.operating_points[self.select_index(budget)].tolist()
        return OperatingPoint(price, threshold, int(fixed_learner))


def compute_sample_scores(predictions: Tensor, y: Tensor, class_costs: Tensor | None) -> Tensor:
    """Compute (n,) scores whose mean is the class-weighted accuracy, or R² for a standardized target."""
    if class_costs is None:
        return 1 - (predictions - y).square()
    return ((predictions * class_costs).argmax(dim=1) == y) * class_costs[y]


def compute_regret(predictions: Tensor, full_predictions: Tensor, class_costs: Tensor | None) -> Tensor:
    """Compute (n,) the expected excess loss of `predictions`, if `full_predictions` are the posterior."""
    if class_costs is None:
        return (predictions - full_predictions).square()
    y_pred = (predictions * class_costs).argmax(dim=1, keepdim=True)
    utilities = full_predictions * class_costs
    return utilities.amax(dim=1) - utilities.gather(1, y_pred)[:, 0]


def find_frontier(
    rollout: Rollout, data: OutOfFoldData, splits: list[Split], costs: Tensor
) -> ParetoFrontier:
    """Evaluate each single learner and a grid of prices and thresholds, and keep the Pareto-optimal points.

    Args:
        splits: the splits on which the members of the fusion network were trained.
        costs: (M,) in the user's unit.
    """
    n_learners = len(costs)
    data, member_indices = _subsample_validation_data(data, splits)
    full_predictions = _predict_from_all_outputs(rollout, data)
    evaluator = _RolloutEvaluator(
        rollout, data, data.unimputed_outputs, member_indices, full_predictions, costs
    )

    min_price, max_price = rollout.policy.price_range.tolist()
    prices = np.geomspace(min_price, max_price, N_PRICES).tolist()
    thresholds = np.geomspace(MIN_THRESHOLD, MAX_THRESHOLD, N_THRESHOLDS).tolist()
    groups = [[OperatingPoint(prices[0], fixed_learner=index)] for index in range(n_learners)]
    groups += [[OperatingPoint(price, threshold) for threshold in thresholds] for price in prices]
    points = costs.new_tensor([point for group in groups for point in group])
    mean_costs, regrets, scores = torch.cat([evaluator.evaluate_points(group) for group in groups]).T

    indices = _select_pareto_optimal(mean_costs, regrets, scores, n_learners)
    frontier_scores = scores[indices]
    best_learner_score = _compute_learner_scores(data, rollout.policy.class_costs).max()
    target_score = best_learner_score.minimum(frontier_scores.max())
    default_index = int((frontier_scores >= target_score - SCORE_TOLERANCE).nonzero()[0, 0])
    return ParetoFrontier(points[indices], mean_costs[indices], frontier_scores, default_index)


def _subsample_validation_data(data: OutOfFoldData, splits: list[Split]) -> tuple[OutOfFoldData, Tensor]:
    """Return a subsample of the validation samples, and (n,) the member that did not train on each."""
    validation_folds = [validation_indices for _, validation_indices in splits]
    sample_indices = np.concatenate(validation_folds)
    member_indices = np.repeat(np.arange(len(splits)), [len(fold) for fold in validation_folds])
    max_samples = np.clip(
        MAX_OUTPUT_READS // data.n_learners**2, MIN_EVALUATION_SAMPLES, MAX_EVALUATION_SAMPLES
    )
    selected = draw_random_indices(len(sample_indices), int(max_samples))
    return data.take(sample_indices[selected]), data.y.new_tensor(member_indices[selected], dtype=torch.long)


def _predict_from_all_outputs(rollout: Rollout, data: OutOfFoldData) -> Tensor:
    """Return the members' mean prediction after every learner is queried. It does not depend on the price."""
    full_mask = ~make_empty_mask(data.outputs)
    step = rollout.compute_step(data.features, data.unimputed_outputs, full_mask, OperatingPoint(price=1.0))
    return step.predictions.mean(dim=1)


def _compute_learner_scores(data: OutOfFoldData, class_costs: Tensor | None) -> Tensor:
    """Compute (M,) each learner's mean score on its own."""
    sample_scores = [
        compute_sample_scores(learner_outputs.nan_to_num(), data.y, class_costs)
        for learner_outputs in data.unimputed_outputs.unbind(dim=1)
    ]
    return data.mean(torch.stack(sample_scores, dim=1))


def _select_pareto_optimal(costs: Tensor, regrets: Tensor, scores: Tensor, n_learners: int) -> Tensor:
    """Return the indices of the points with a lower regret than every cheaper one, by increasing cost.

    Regret ranks the points, because the maximum of hundreds of noisy scores would overfit. But regret favors
    a combination of many weak learners, so a point must also match the score of every single learner that
    costs no more. The first `n_learners` points are those single learners.
    """
    is_learner_cheaper = costs[:n_learners] <= costs[:, None]
    is_learner_better = scores[:n_learners] > scores[:, None]
    is_dominated = (is_learner_cheaper & is_learner_better).any(dim=1)
    # Sort by cost, and break ties by regret.
    indices = regrets.argsort(stable=True)
    indices = indices[~is_dominated[indices]]
    indices = indices[costs[indices].argsort(stable=True)]
    min_regrets = regrets[indices].cummin(dim=0).values
    improves_regret = torch.cat([min_regrets.new_ones(1, dtype=torch.bool), min_regrets.diff() < 0])
    return indices[improves_regret]


@dataclass
class _RolloutEvaluator:
    """The samples on which operating points are evaluated.

    Attributes:
        outputs: the outputs of `data` before imputation.
        member_indices: (n,) the member of the fusion network that did not train on each sample.
        full_predictions: the predictions from all outputs, against which regret is measured.
        costs: (M,) in the user's unit.
    """

    rollout: Rollout
    data: OutOfFoldData
    outputs: Tensor
    member_indices: Tensor
    full_predictions: Tensor
    costs: Tensor

    def evaluate_points(self, points: list[OperatingPoint]) -> Tensor:
        """Compute (P, 3) the mean cost, regret and score of `points`, which differ only in `threshold`.

        The thresholds must increase. A higher threshold only stops earlier, so one rollout serves all.
        """
        all_indices = torch.arange(len(self.data), device=self.outputs.device)
        chunks = split_into_chunks(all_indices, self.outputs[0].numel())
        metrics = torch.cat([self._evaluate_chunk(chunk, points) for chunk in chunks]).double()
        means = (metrics * self.data.sample_weight[:, None, None]).mean(dim=0)
        # A sample's cost does not depend on its weight.
        means[:, 0] = metrics[:, :, 0].mean(dim=0)
        return means.to(self.costs.dtype)

    def _evaluate_chunk(self, indices: Tensor, points: list[OperatingPoint]) -> Tensor:
        """Compute (n, P, 3) the cost, regret and score of each sample at the step where each point stops."""
        class_costs = self.rollout.policy.class_costs
        outputs = self.outputs[indices]
        thresholds = outputs.new_tensor([point.threshold for point in points])
        queried_mask = make_empty_mask(outputs)
        metrics = outputs.new_zeros(len(indices), len(points), 3)
        is_running = torch.ones_like(metrics[:, :, 0], dtype=torch.bool)

        steps = self.rollout.iter_steps(self.data.features[indices], outputs, queried_mask, points[0])
        for active, step in steps:
            sample_indices = indices[active]
            step_indices = torch.arange(len(active), device=active.device)
            oof_predictions = step.predictions[step_indices, self.member_indices[sample_indices]]
            mean_predictions = step.predictions.mean(dim=1)

            costs = queried_mask[active].to(oof_predictions.dtype) @ self.costs
            regrets = compute_regret(mean_predictions, self.full_predictions[sample_indices], class_costs)
            scores = compute_sample_scores(oof_predictions, self.data.y[sample_indices], class_costs)
            step_metrics = torch.stack([costs, regrets, scores], dim=1)
            metrics[active] = step_metrics[:, None].where(is_running[active, :, None], metrics[active])

            reaches_threshold = step.gain_to_cost_ratio[:, None] >= thresholds
            is_running[active] &= reaches_threshold & (step.actions != STOP)[:, None]
        return metrics
