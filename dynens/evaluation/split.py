"""One split of an evaluation: fit the pool and every method on its training set, and predict its test set."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dynens.ensemble.fit_fusion import get_calibration_predictions
from dynens.ensemble.fit_learners import fit_learners
from dynens.ensemble.model import FittedEnsemble
from dynens.evaluation.batch_scoring import predict_test_set
from dynens.evaluation.candidates import (
    Candidates,
    build_ensemble,
    fit_candidates,
    list_baselines,
    select_best_model,
)
from dynens.evaluation.config import EvaluationConfig
from dynens.evaluation.group_column import find_group_column
from dynens.evaluation.segments import select_segment_columns
from dynens.fusion.classic.regions import share_neighbor_indexes
from dynens.metrics.functions import Predictions
from dynens.utils.chunking import retry_on_out_of_memory
from dynens.validation.column_types import as_frame_or_empty
from dynens.validation.dataset import Dataset

Curves = dict[str, list[tuple[int, float]]]  # by name, each logged (step, value)


@dataclass
class SplitResult:
    """The results of one split. "The method" is the method under test.

    Attributes:
        predictions: each learner's and each method's predictions for the test set.
        weights: (n, M) the method's weights.
        auxiliary_weights: by name, the (n,) weight that the method gives a predictor outside the pool.
        best_learner, best_baseline, thresholds: selected on out-of-fold predictions for the training set.
            For a sequential method, the best learner is the best one within the budget.
        near_duplicate_count: how many test samples have a near-duplicate in the training set.
        near_duplicate_column: a column that identifies the groups of near-duplicates, if there is one.
        in_sample_learners: the learners whose outputs appear to be in-sample.
        frontier: for a sequential method, (budgets, 2) the mean cost and the score on the test set.
        conformal_predictions: the method's (n, 2) intervals or (n, C) sets.
        auxiliary_predictions: the predictions of models that the method trained for itself.
        selected_components: descriptions of the optional components that the method kept, if it has any.
        segment_columns: the columns along which the method's out-of-fold gain varies most.
        curves: the training curves, if they were recorded.
    """

    learner_names: list[str]
    predictions: dict[str, Predictions]
    weights: np.ndarray
    auxiliary_weights: dict[str, np.ndarray]
    best_learner: str
    best_baseline: str
    thresholds: dict[str, float]
    near_duplicate_count: int = 0
    near_duplicate_column: str | None = None
    in_sample_learners: list[str] = field(default_factory=list)
    frontier: np.ndarray | None = None
    conformal_predictions: np.ndarray | None = None
    auxiliary_predictions: dict[str, Predictions] = field(default_factory=dict)
    selected_components: list[str] | None = None
    segment_columns: list[Any] = field(default_factory=list)
    curves: Curves = field(default_factory=dict)


def evaluate_split(
    config: EvaluationConfig, train: Dataset, test: Dataset, keep_learners: bool, select_segments: bool
) -> tuple[SplitResult, FittedEnsemble]:
    """Return the split's results, and the ensemble of the method under test.

    Args:
        keep_learners: whether that ensemble must be able to predict other samples.
        select_segments: whether to select the `segment_columns`.
    """
    methods = list(config.methods.values())
    context = fit_learners(config.ensemble_config, train, methods, test, keep_learners, config.run_cache)
    candidates = fit_candidates(config, context, list(config.methods))
    ensemble = build_ensemble(config, candidates)

    eligible_learners = candidates.learner_names
    sequential = ensemble.fusion.as_sequential()
    if sequential is not None:
        eligible_learners = [eligible_learners[index] for index in sequential.get_affordable_learners()]
    best_learner = select_best_model(config, candidates, eligible_learners)

    share_neighbor_indexes(
        fitted.fusion for name, fitted in candidates.methods.items() if name != config.method_name
    )
    holdout = predict_test_set(candidates, config.method_name, ensemble, test)

    result = SplitResult(
        learner_names=candidates.learner_names,
        predictions=holdout.by_model,
        weights=holdout.weights,
        auxiliary_weights=holdout.auxiliary_weights,
        best_learner=best_learner,
        best_baseline=select_best_model(config, candidates, list_baselines(config)),
        thresholds=candidates.thresholds,
        near_duplicate_count=holdout.near_duplicate_count,
        in_sample_learners=context.in_sample_learners,
        conformal_predictions=holdout.conformal_predictions,
        auxiliary_predictions=holdout.auxiliary_predictions,
        selected_components=config.methods[config.method_name].list_selected_components(ensemble.fusion),
    )
    if context.near_duplicate_detector is not None:
        result.near_duplicate_column = find_group_column(train.X, context.near_duplicate_group_ids)
    if holdout.by_budget:
        result.frontier = np.array(
            [
                [predictions.score("cost"), config.metric.score(predictions)]
                for predictions in holdout.by_budget
            ]
        )
    if select_segments:
        result.segment_columns = _select_segment_columns(candidates, config.method_name, best_learner, train)
    return result, ensemble


def refit_ensemble(config: EvaluationConfig, dataset: Dataset) -> FittedEnsemble:
    """Fit the method under test on all of `dataset`, with the choices that a split would make."""
    context = fit_learners(
        config.ensemble_config, dataset, list(config.methods.values()), run_cache=config.run_cache
    )
    return build_ensemble(config, fit_candidates(config, context, [config.method_name]))


@retry_on_out_of_memory
def _select_segment_columns(
    candidates: Candidates, method_name: str, learner_name: str, train: Dataset
) -> list[Any]:
    """Return the columns along which the method's out-of-fold gain over the learner varies most."""
    fitted = candidates.methods[method_name]
    data, method_predictions = get_calibration_predictions(
        candidates.context, fitted, fitted.unseen_group_fusion
    )
    table = as_frame_or_empty(train.X)
    if not table.size or data.sample_indices is None:
        return []
    learner_predictions = candidates.split_by_learner(data.outputs)[learner_name]
    paired_predictions = torch.stack([method_predictions.to(data.outputs), learner_predictions], dim=1)
    method_losses, learner_losses = replace(data, outputs=paired_predictions).losses.unbind(dim=1)
    return select_segment_columns(
        table.iloc[data.sample_indices], (learner_losses - method_losses).numpy(force=True)
    )
