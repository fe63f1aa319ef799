"""The second stage of a fit: fit a method on the out-of-fold outputs, and estimate its error on new data."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from dynens.ensemble.conformal import ConformalPredictor
from dynens.ensemble.fit_learners import FitContext
from dynens.fusion import METHODS, get_method_name
from dynens.fusion.base import Fusion, FusionWithPredictions, Method
from dynens.fusion.conformal import fit_conformal_quantiles
from dynens.fusion.data import OutOfFoldData, OutOfFoldPredictions
from dynens.fusion.gate.near_duplicates import NearDuplicateRouter
from dynens.fusion.gate.ood import fit_fallback_fusion
from dynens.fusion.missing import find_missing_outputs
from dynens.preprocessing.targets import LabelEncoding, find_best_f1_threshold
from dynens.splits import draw_random_indices
from dynens.utils.chunking import retry_on_out_of_memory
from dynens.utils.devices import disable_tf32
from dynens.utils.threads import fork_rng

MAX_VALIDATION_SAMPLES = 50_000  # enough to compare methods, or to tune a threshold
MAX_VALIDATION_ELEMENTS = 10_000_000
MAX_CALIBRATION_SAMPLES = 8000
MAX_SLOW_CALIBRATION_SAMPLES = 3000  # for predictions that need further fits or a rollout
N_CROSS_VALIDATION_SPLITS = 3
N_FINITE_CHECK_SAMPLES = 8


@dataclass
class FittedMethod:
    """A method, its fusion, and the out-of-fold predictions that are known for it.

    Attributes:
        unseen_group_fusion: the part of `fusion` that predicts samples without a near-duplicate in the
            training data. Usually that is all of it.
        oof_predictions: for `fusion` or its parts, the predictions from the method's own validation.
        calibration_cache: caches the calibration predictions that took further fits.
    """

    method: Method
    fusion: Fusion
    unseen_group_fusion: Fusion
    oof_predictions: dict[Fusion, OutOfFoldPredictions | None]
    calibration_cache: dict[Fusion, OutOfFoldPredictions] = field(default_factory=dict)


@retry_on_out_of_memory
def fit_fusion(context: FitContext, method: Method) -> FittedMethod:
    """Fit `method`. With near-duplicates, fit it for seen and for unseen groups, and route between them."""
    detector = context.near_duplicate_detector
    unseen_group_data = context.unseen_group_data if method.uses_near_duplicates else None
    if detector is None or unseen_group_data is None or not method.can_store_samples:
        # A model that stores no samples cannot detect near-duplicates, so it treats every group as unseen.
        fusion, oof_predictions = _fit_method(context, method, _get_unseen_group_data(context, method))
        return FittedMethod(method, fusion, fusion, {fusion: oof_predictions})

    if context.config.is_precomputed:
        # These outputs cannot be recomputed on grouped splits, and may owe their accuracy to near-duplicates.
        with _use_reproducible_state(context):
            unseen = FusionWithPredictions(fit_fallback_fusion(unseen_group_data))
    else:
        unseen = _fit_method(context, method, unseen_group_data)
    seen = _fit_method(context, method, context.data)
    router = NearDuplicateRouter(deepcopy(detector), seen.fusion, unseen.fusion).double().eval()
    return FittedMethod(method, router, unseen.fusion, dict([seen, unseen]))


@retry_on_out_of_memory
def cross_val_predict(context: FitContext, fitted: FittedMethod) -> OutOfFoldPredictions:
    """Return predictions for unseen groups from fusions that did not train on them."""
    oof_predictions = fitted.oof_predictions[fitted.unseen_group_fusion]
    if oof_predictions is not None:
        return oof_predictions
    data = _get_unseen_group_data(context, fitted.method)
    return _cross_validate(context, fitted.method, data, MAX_VALIDATION_SAMPLES)


def tune_threshold(context: FitContext, oof_predictions: OutOfFoldPredictions) -> float:
    """Return the decision threshold that maximizes the user's metric, or F1 if there is none."""
    target = context.ensemble.target
    assert isinstance(target, LabelEncoding)
    y = oof_predictions.data.y.numpy(force=True)
    sample_weight = oof_predictions.data.sample_weight.numpy(force=True)
    probabilities = target.decode(oof_predictions.predictions.numpy(force=True))
    if context.metric is None:
        return find_best_f1_threshold(
            probabilities[:, target.positive_index], y == target.positive_index, sample_weight
        )
    return context.metric.optimize_threshold(probabilities, y, target.positive_index, sample_weight)


@retry_on_out_of_memory
def fit_conformal(context: FitContext, fitted: FittedMethod) -> ConformalPredictor:
    """Calibrate prediction intervals or sets for each variant of the fusion."""
    fusion = fitted.fusion
    # The learners' disagreement can scale an interval only if every learner runs at prediction.
    runs_all_learners = (
        fusion.as_sequential() is None
        and fusion.get_required_outputs(context.data.features[:1].double()) is None
    )
    with _use_reproducible_state(context):
        calibrations = [
            fit_conformal_quantiles(*get_calibration_predictions(context, fitted, variant), runs_all_learners)
            for variant in fusion.get_calibration_variants()
        ]
    return ConformalPredictor(nn.ModuleList(calibrations))


@retry_on_out_of_memory
def get_calibration_predictions(
    context: FitContext, fitted: FittedMethod, fusion: Fusion
) -> OutOfFoldPredictions:
    """Return predictions of `fusion`, a variant of `fitted.fusion`, whose error is not optimistic."""
    oof_predictions = fitted.oof_predictions.get(fusion)
    if oof_predictions is not None:
        indices = np.sort(draw_random_indices(len(oof_predictions.data), MAX_CALIBRATION_SAMPLES))
        return OutOfFoldPredictions(oof_predictions.data.take(indices), oof_predictions.predictions[indices])

    data = _get_unseen_group_data(context, fitted.method)
    is_overparameterized = data is context.data and fusion.is_overparameterized(len(data))
    is_user_defined = get_method_name(fitted.method) not in METHODS
    if fusion.has_neighbor_index or is_overparameterized or is_user_defined:
        if fusion not in fitted.calibration_cache:
            fitted.calibration_cache[fusion] = _cross_validate(
                context, fitted.method, data, MAX_SLOW_CALIBRATION_SAMPLES
            )
        return fitted.calibration_cache[fusion]

    # With few parameters, the in-sample error is close to the error on new data.
    max_samples = MAX_CALIBRATION_SAMPLES if fusion.as_sequential() is None else MAX_SLOW_CALIBRATION_SAMPLES
    data = data.subsample(max_samples, MAX_VALIDATION_ELEMENTS)
    return OutOfFoldPredictions(data, _predict_samples(context, fusion, data, slice(None)))


def sample_validation_data(data: OutOfFoldData) -> OutOfFoldData:
    return data.subsample(MAX_VALIDATION_SAMPLES, MAX_VALIDATION_ELEMENTS)


def _get_unseen_group_data(context: FitContext, method: Method) -> OutOfFoldData:
    """Return the data for unseen groups if `method` uses it and it exists, and else the ordinary data."""
    if method.uses_near_duplicates and context.unseen_group_data is not None:
        return context.unseen_group_data
    return context.data


def _cross_validate(
    context: FitContext, method: Method, data: OutOfFoldData, max_predictions: int
) -> OutOfFoldPredictions:
    """Refit `method` on inner splits, the latest first, until `max_predictions` samples are predicted."""
    method = method.clone_for_cross_validation()
    data = replace(sample_validation_data(data), trainer={**data.trainer, "logger": False})
    splits = [
        (train_indices, validation_indices)
        for train_indices, validation_indices in data.folds.make_inner_splits(N_CROSS_VALIDATION_SPLITS)
        if _can_fit(method, data, train_indices)
    ]
    if not splits:  # too few samples to hold any out
        splits = [(np.arange(len(data)), np.arange(len(data)))]

    indices: list[np.ndarray] = []
    predictions: list[Tensor] = []
    n_remaining = max_predictions
    for train_indices, validation_indices in reversed(splits):
        if n_remaining <= 0:
            break
        selected_indices = np.sort(
            validation_indices[draw_random_indices(len(validation_indices), n_remaining)]
        )
        n_remaining -= len(validation_indices)
        fusion = _fit_method(context, method, data.take(train_indices)).fusion
        indices.insert(0, selected_indices)
        predictions.insert(0, _predict_samples(context, fusion, data, selected_indices))
    return OutOfFoldPredictions(data.take(np.concatenate(indices)), torch.cat(predictions))


def _can_fit(method: Method, data: OutOfFoldData, train_indices: np.ndarray) -> bool:
    has_output = ~find_missing_outputs(data.outputs).all(dim=1)
    n_samples = int(has_output[train_indices].sum())
    try:
        method.validate_params(data.task.name, n_samples, data.n_learners)
    except ValueError:
        return False
    return n_samples > 0


def _fit_method(context: FitContext, method: Method, data: OutOfFoldData) -> FusionWithPredictions:
    """Fit `method` reproducibly, cast the result to float64, and check that its predictions are finite."""
    learner_names = context.ensemble.pool.names
    method = method.bind_pool(learner_names, context.latencies)
    with _use_reproducible_state(context, limit_threads=not method.benefits_from_threads):
        fusion, oof_predictions = method.fit(data)
        fusion.double()

    if not _predict_samples(context, fusion, data, slice(N_FINITE_CHECK_SAMPLES)).isfinite().all():
        max_magnitudes = data.outputs.nan_to_num().abs().transpose(0, 1).flatten(1).amax(dim=1)
        raise ValueError(
            f"{get_method_name(method)} could not be fitted: its predictions are not finite. Learner "
            f"{learner_names[int(max_magnitudes.argmax())]!r} has the most extreme output. Look for "
            "a mistyped value in its input, remove it from the pool, or use gate or stacking."
        )
    if oof_predictions is None:
        return FusionWithPredictions(fusion)
    # Undo the imputation, and drop any auxiliary outputs that the method appended.
    learner_outputs = oof_predictions.data.unimputed_outputs[:, : len(learner_names)]
    oof_data = replace(oof_predictions.data, outputs=learner_outputs, missing_mask=None)
    return FusionWithPredictions(fusion, OutOfFoldPredictions(oof_data, oof_predictions.predictions.double()))


def _predict_samples(
    context: FitContext, fusion: Fusion, data: OutOfFoldData, indices: np.ndarray | slice
) -> Tensor:
    predict = context.ensemble.wrap_fusion(fusion)
    return predict(data.features[indices].double(), data.outputs[indices].double()).prediction


@contextmanager
def _use_reproducible_state(context: FitContext, limit_threads: bool = True) -> Iterator[None]:
    """Seed the generators and disable TF32. A lock serializes threads, as a CUDA graph capture requires."""
    y = context.data.y
    gpu_indices = [y.device.index] if y.is_cuda else []
    thread_limit = context.config.limit_threads() if limit_threads else nullcontext()
    with fork_rng(context.data.folds.seed, gpu_indices), disable_tf32(), thread_limit:
        yield
