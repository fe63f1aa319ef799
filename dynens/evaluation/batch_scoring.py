"""Every candidate's predictions for a split's test set, from one forward pass each."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from dynens.ensemble.model import FittedEnsemble
from dynens.ensemble.predict import Batch, iter_batches, predict_conformal
from dynens.evaluation.candidates import Candidates
from dynens.evaluation.config import COVERAGE
from dynens.fusion.base import FusionOutput
from dynens.metrics.functions import Predictions
from dynens.utils.chunking import retry_on_out_of_memory
from dynens.validation.dataset import Dataset

N_FRONTIER_BUDGETS = 16


@dataclass
class HoldoutPredictions:
    """The predictions for n test samples. All fields but `by_model` describe the method under test.

    Attributes:
        by_model: the predictions of each learner and each method.
        by_budget: for a sequential method, its predictions under a range of budgets.
        weights: (n, M).
        conformal_predictions: (n, 2) intervals or (n, C) sets at `COVERAGE`.
        auxiliary_predictions, auxiliary_weights: as in `FusionOutput`.
        near_duplicate_count: how many test samples have a near-duplicate in the training set.
    """

    by_model: dict[str, Predictions]
    by_budget: list[Predictions]
    weights: np.ndarray
    conformal_predictions: np.ndarray
    auxiliary_predictions: dict[str, Predictions]
    auxiliary_weights: dict[str, np.ndarray]
    near_duplicate_count: int


@retry_on_out_of_memory
def predict_test_set(
    candidates: Candidates, method_name: str, ensemble: FittedEnsemble, test: Dataset
) -> HoldoutPredictions:
    """Predict `test` with every candidate. `ensemble` is the calibrated ensemble of `method_name`."""
    context = candidates.context
    sequential = ensemble.fusion.as_sequential()
    budget_fusions = [] if sequential is None else sequential.sweep_budgets(N_FRONTIER_BUDGETS)
    fixed_costs = (
        {} if sequential is None else _compute_fixed_costs(candidates, sequential.get_learner_costs())
    )

    def decode_output(name: str, fused: FusionOutput, y: np.ndarray) -> Predictions:
        predictions = candidates.decode_predictions(name, fused.prediction, y)
        if sequential is None:
            return predictions
        cost = np.full(len(y), fixed_costs[name]) if fused.cost is None else fused.cost.numpy(force=True)
        return replace(predictions, cost=cost)

    by_model = defaultdict(list)
    by_budget = defaultdict(list)
    auxiliary_predictions = defaultdict(list)
    auxiliary_weights = defaultdict(list)
    weights = []
    conformal_predictions = []
    near_duplicate_count = 0
    start = 0
    for batch in iter_batches(
        ensemble, test.X, context.test_outputs if test.outputs is None else test.outputs
    ):
        y = test.y[start : start + len(batch.outputs)]
        start += len(y)
        model_outputs = {
            name: FusionOutput(values) for name, values in candidates.split_by_learner(batch.outputs).items()
        }
        for name, fitted in candidates.methods.items():
            model_outputs[name] = ensemble.wrap_fusion(fitted.fusion)(
                *batch, return_weights=name == method_name
            )
        for name, output in model_outputs.items():
            by_model[name].append(decode_output(name, output, y))
        for index, fusion in enumerate(budget_fusions):
            by_budget[index].append(decode_output(method_name, fusion.compute_output(*batch), y))

        fused = model_outputs[method_name]
        assert fused.weights is not None
        weights.append(fused.weights.numpy(force=True))
        conformal_predictions.append(
            predict_conformal(ensemble, batch, fused, COVERAGE, context.config.bounds)
        )
        for name, values in fused.auxiliary_predictions.items():
            auxiliary_predictions[name].append(candidates.decode_predictions(method_name, values, y))
        for name, values in fused.auxiliary_weights.items():
            auxiliary_weights[name].append(values.numpy(force=True))
        near_duplicate_count += _count_near_duplicates(candidates, batch, fused)

    return HoldoutPredictions(
        # Popping frees each model's batches as soon as they are joined.
        by_model={name: Predictions.concatenate(by_model.pop(name)) for name in list(by_model)},
        by_budget=[Predictions.concatenate(batches) for batches in by_budget.values()],
        weights=np.concatenate(weights),
        conformal_predictions=np.concatenate(conformal_predictions),
        auxiliary_predictions={
            name: Predictions.concatenate(batches) for name, batches in auxiliary_predictions.items()
        },
        auxiliary_weights={name: np.concatenate(batches) for name, batches in auxiliary_weights.items()},
        near_duplicate_count=near_duplicate_count,
    )


def _compute_fixed_costs(candidates: Candidates, learner_costs: Tensor) -> dict[str, float]:
    """Compute each model's cost for one sample. A static blend skips the learners of weight zero."""
    costs = dict(zip(candidates.learner_names, learner_costs.tolist()))
    for name, fitted in candidates.methods.items():
        weights = fitted.fusion.get_static_weights()
        costs[name] = float((learner_costs if weights is None else learner_costs[weights > 0]).sum())
    return costs


def _count_near_duplicates(candidates: Candidates, batch: Batch, fused: FusionOutput) -> int:
    if fused.is_near_duplicate is not None:  # the fusion has run this search already
        return int(fused.is_near_duplicate.sum())
    detector = candidates.context.near_duplicate_detector
    return 0 if detector is None else int((detector(batch.features) <= 1).sum())
