"""The learners and methods of one split, fitted and validated on its training set."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from dynens.ensemble.fit_fusion import (
    FittedMethod,
    cross_val_predict,
    fit_conformal,
    fit_fusion,
    sample_validation_data,
    tune_threshold,
)
from dynens.ensemble.fit_learners import FitContext
from dynens.ensemble.model import FittedEnsemble
from dynens.evaluation.config import EvaluationConfig
from dynens.fusion import BASELINES, BestSingle
from dynens.fusion.data import OutOfFoldPredictions
from dynens.metrics.functions import Predictions
from dynens.preprocessing.targets import LabelEncoding
from dynens.utils import progress

MAX_FLOAT64_CLASSES = 100  # with more classes, probabilities are stored in float32


@dataclass
class Candidates:
    """The models that an evaluation compares, by their names in the score table.

    Attributes:
        oof_predictions: for each learner, each baseline, and each method whose threshold is tuned.
        thresholds: each model's decision threshold, if one is in use.
    """

    context: FitContext
    learner_names: list[str]
    methods: dict[str, FittedMethod] = field(default_factory=dict)
    oof_predictions: dict[str, Predictions] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)

    def split_by_learner(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return each learner's predictions, with the prior in place of a missing output."""
        prior = torch.from_numpy(self.context.ensemble.target.prior).to(outputs)
        return {
            name: prior.where(learner_outputs.isnan(), learner_outputs)
            for name, learner_outputs in zip(self.learner_names, outputs.unbind(dim=1))
        }

    def decode_predictions(self, name: str, encoded: Tensor, y: np.ndarray) -> Predictions:
        """Convert a tensor to the predictions that a user gets, with the threshold or bounds of `name`."""
        ensemble = self.context.ensemble
        values = ensemble.target.decode(encoded.numpy(force=True).astype(float, copy=False))
        if isinstance(ensemble.target, LabelEncoding):
            y_pred = ensemble.target.predict_class_indices(values, self.thresholds.get(name))
            probabilities = values.astype(np.float32) if values.shape[1] > MAX_FLOAT64_CLASSES else values
            return Predictions(y, y_pred, probabilities, ensemble.target.positive_index)
        if name not in self.learner_names:
            values = ensemble.target.clip_to_bounds(values, self.context.config.bounds)
        return Predictions(y, values, n_features=ensemble.n_features)

    def add_oof_predictions(self, name: str, oof_predictions: OutOfFoldPredictions) -> None:
        """Store a model's decoded out-of-fold predictions, after tuning any automatic threshold on them."""
        if self.context.config.threshold == "auto":
            self.thresholds[name] = tune_threshold(self.context, oof_predictions)
        data = oof_predictions.data
        y = data.y.numpy(force=True)
        if data.task.is_regression:
            y = self.context.ensemble.target.decode(y.astype(float))
        predictions = self.decode_predictions(name, oof_predictions.predictions, y)
        self.oof_predictions[name] = predictions.repeat_by_weight(data.sample_weight.numpy(force=True))


def fit_candidates(config: EvaluationConfig, context: FitContext, method_names: list[str]) -> Candidates:
    """Validate the fitted learners, and fit and validate the methods in `method_names`."""
    reserved_names = {*config.methods, "oracle"}
    learner_names = [
        f"{name} (learner)" if name in reserved_names else name for name in context.ensemble.pool.names
    ]
    candidates = Candidates(context, learner_names)
    threshold = context.config.threshold
    if isinstance(threshold, Real):
        candidates.thresholds = dict.fromkeys([*learner_names, *method_names], float(threshold))

    data = sample_validation_data(context.data)
    for name, predictions in candidates.split_by_learner(data.outputs).items():
        candidates.add_oof_predictions(name, OutOfFoldPredictions(data, predictions))

    methods = dict(config.methods)
    if methods["best_single"].get_params() == {"learner": None}:  # select it by the evaluation's metric
        best_learner = select_best_model(config, candidates, learner_names)
        methods["best_single"] = BestSingle(learner_names.index(best_learner))

    with progress.show_bar("Fitting methods", len(method_names)) as advance:
        for name in method_names:
            candidates.methods[name] = fit_fusion(context, methods[name])
            if threshold == "auto" or name in list_baselines(config):
                candidates.add_oof_predictions(name, cross_val_predict(context, candidates.methods[name]))
            advance()
    return candidates


def list_baselines(config: EvaluationConfig) -> list[str]:
    """Return the static baselines that the method under test is compared with."""
    return [name for name in config.methods if name in BASELINES and name != config.method_name]


def select_best_model(config: EvaluationConfig, candidates: Candidates, names: Iterable[str]) -> str:
    """Return the one of `names` with the best out-of-fold score."""
    return config.metric.select_best({name: candidates.oof_predictions[name] for name in names})


def build_ensemble(config: EvaluationConfig, candidates: Candidates) -> FittedEnsemble:
    """Return the calibrated ensemble of the method under test."""
    context = candidates.context
    fitted = candidates.methods[config.method_name]
    return replace(
        context.ensemble,
        fusion=fitted.fusion,
        threshold=candidates.thresholds[config.method_name] if context.config.threshold == "auto" else None,
        conformal=fit_conformal(context, fitted),
    )
