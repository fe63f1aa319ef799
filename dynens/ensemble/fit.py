"""The whole fit, from a validated dataset to a `FittedEnsemble`."""

from dataclasses import replace

from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.fit_fusion import cross_val_predict, fit_conformal, fit_fusion, tune_threshold
from dynens.ensemble.fit_learners import fit_learners
from dynens.ensemble.inputs import find_dropped_columns
from dynens.ensemble.model import FittedEnsemble
from dynens.fusion import resolve_method
from dynens.utils.input_warnings import warn_about_input
from dynens.validation.alignment import format_in_sample_warning
from dynens.validation.column_types import format_unused_columns
from dynens.validation.dataset import Dataset
from dynens.validation.precomputed import PrecomputedPool


def fit_ensemble(config: EnsembleConfig, dataset: Dataset) -> FittedEnsemble:
    """Cross-validate the learners, fit the method on their out-of-fold outputs, and calibrate it.

    Calibration is conformal, for prediction intervals and sets. It does not change the probabilities.
    """
    method = resolve_method(config.method)
    dropped_columns = find_dropped_columns(config, dataset)
    if dropped_columns:
        message = f"These columns are dropped: {format_unused_columns(dropped_columns)}."
        warn_about_input(message)

    context = fit_learners(config, dataset, [method])
    if isinstance(context.ensemble.pool, PrecomputedPool):
        for message in context.ensemble.pool.format_notes(dataset.outputs):
            warn_about_input(message)
    if context.in_sample_learners:
        warn_about_input(format_in_sample_warning(context.in_sample_learners))

    fitted = fit_fusion(context, method)
    threshold = None
    if config.threshold == "auto":
        threshold = tune_threshold(context, cross_val_predict(context, fitted))
    return replace(
        context.ensemble,
        fusion=fitted.fusion,
        threshold=threshold,
        conformal=fit_conformal(context, fitted),
    )
