"""The first stage of a fit: cross-validate the pool once, for any number of methods."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.model import FittedEnsemble
from dynens.ensemble.predict import to_tensor
from dynens.fusion.base import Method
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate import near_duplicates
from dynens.fusion.task import Task
from dynens.pool.cache import Cache, Caches, open_cache
from dynens.pool.fitted_learner import Pool
from dynens.pool.fitting import PoolOutputs, fit_pool
from dynens.pool.validation import check_fitted, resolve_learners
from dynens.preprocessing.column_cache import ColumnCache
from dynens.preprocessing.distinct_rows import compute_row_ids
from dynens.preprocessing.encoding import TableEncoder
from dynens.preprocessing.targets import LabelEncoding, TargetScaler, check_bounds, check_threshold
from dynens.splits import Split, draw_random_indices, is_prefit, make_cv_splits
from dynens.utils import progress
from dynens.utils.chunking import retry_on_out_of_memory
from dynens.utils.devices import check_problem_size
from dynens.utils.text import format_names
from dynens.validation.alignment import check_class_order, detect_in_sample_predictions
from dynens.validation.column_types import take_rows
from dynens.validation.dataset import Dataset
from dynens.validation.precomputed import PrecomputedPool

if TYPE_CHECKING:
    from dynens.metrics.scorer import Metric

MAX_STANDARDIZED_VALUE = 1e15  # its square is finite in float32
MAX_LATENCY_SAMPLES = 1000
N_LATENCY_RUNS = 2  # the first may include a warm-up
MAX_LISTED_LEARNERS = 12


@dataclass
class FitContext:
    """The fitted pool and its out-of-fold outputs, on which methods are fitted.

    Attributes:
        ensemble: the fitted ensemble, without its fusion.
        metric: the user's metric, if there is one.
        data: the out-of-fold data.
        test_outputs: the pool's outputs for the test set, if one was given and the learners were run.
        in_sample_learners: the prefit or precomputed learners whose outputs appear to be in-sample.
        near_duplicate_detector: None unless near-duplicates were searched for and are common.
        unseen_group_data: out-of-fold data from splits that group near-duplicates, if a method uses it.
        latencies: each learner's prediction time for one sample in seconds, if a method requires it.
    """

    config: EnsembleConfig
    ensemble: FittedEnsemble
    metric: Metric | None
    data: OutOfFoldData
    test_outputs: np.ndarray | None
    in_sample_learners: list[str]
    near_duplicate_detector: near_duplicates.NearDuplicateDetector | None = None
    unseen_group_data: OutOfFoldData | None = None
    latencies: list[float] | None = None

    @cached_property
    def near_duplicate_group_ids(self) -> np.ndarray:
        """The detector's group ID for each sample of positive weight. It takes an all-pairs k-NN search."""
        assert self.near_duplicate_detector is not None
        return self.near_duplicate_detector.compute_group_ids()


def fit_learners(
    config: EnsembleConfig,
    dataset: Dataset,
    methods: Sequence[Method],
    test: Dataset | None = None,
    keep_learners: bool = True,
    run_cache: Cache | None = None,
) -> FitContext:
    """Fit the encoders and the pool. Invalid parameters of any of `methods` are rejected first.

    Args:
        test: a test set, whose outputs are computed and cached with the out-of-fold ones.
        keep_learners: whether the learners will predict any other samples.
        run_cache: caches the user's own learners until the run ends.
    """
    caches = Caches(open_cache(config.cache_dir), run_cache)
    device = config.torch_device
    if isinstance(config.cv, Iterator):  # the splits may be needed twice
        config = config.replace_params(cv=list(config.cv))

    # Fast steps, which raise every error that can be found before training.
    nonzero_weight_dataset = (
        dataset
        if dataset.nonzero_weight_mask.all()
        else dataset.take_rows(np.flatnonzero(dataset.nonzero_weight_mask))
    )
    target = _fit_target(config, nonzero_weight_dataset)
    metric = _resolve_metric(config, dataset)
    splits, dataset = _split_dataset(config, dataset)
    precomputed = None
    if config.is_precomputed:
        precomputed = PrecomputedPool.from_outputs(
            dataset.outputs,
            dataset.y,
            dataset.classes,
            dataset.learner_names,
            dataset.schema and dataset.schema.score_class_indices,
        )
        learners = dict.fromkeys(precomputed.names)
    else:
        learners = resolve_learners(config.learners, config.task, dataset.column_types)
        check_fitted(learners, is_prefit(config.cv))
    encoder = _fit_encoder(config, nonzero_weight_dataset)
    _check_methods(config, dataset, splits, encoder.n_features_out, list(learners), methods)

    # The out-of-fold outputs.
    requires_latencies = any(method.requires_latencies for method in methods)
    cross_validate = partial(fit_pool, learners, caches=caches, n_jobs=config.n_jobs)
    pool: Pool | PrecomputedPool
    if precomputed is not None:
        pool = precomputed
        outputs = _read_precomputed_outputs(precomputed, dataset)
    else:
        X_test = None if test is None else ColumnCache.from_dataset(test)
        pool, outputs = cross_validate(
            dataset, splits, X_test=X_test, return_learners=keep_learners or requires_latencies
        )
    outputs = _drop_zero_weights(dataset, outputs)

    ensemble = FittedEnsemble(pool, encoder, target, None, dataset.X.shape[1:], dataset.schema, device=device)
    ensemble.pool_outputs = outputs._replace(test_outputs=None)
    if isinstance(dataset.X, pd.DataFrame):
        ensemble.columns = dataset.X.columns.tolist()
    task = Task(dataset.n_classes, bool(metric and metric.is_absolute_error), config.threshold is not None)
    data = _build_oof_data(config, ensemble, task, dataset, outputs)
    in_sample_learners = _check_external_outputs(pool, dataset, outputs) if splits is None else []
    context = FitContext(config, ensemble, metric, data, outputs.test_outputs, in_sample_learners)

    # Near-duplicates across folds make the outputs optimistic for new groups, so those get a second pass.
    uses_near_duplicates = any(method.uses_near_duplicates for method in methods)
    if uses_near_duplicates or test is not None:
        context.near_duplicate_detector = _fit_near_duplicate_detector(
            context, dataset, nonzero_weight_dataset
        )
    if uses_near_duplicates and context.near_duplicate_detector is not None:
        grouped = _group_near_duplicates(dataset, context.near_duplicate_group_ids)
        grouped_splits, grouped = _split_dataset(config, grouped)
        grouped_outputs = outputs
        if grouped_splits is not None and isinstance(pool, Pool):
            _, grouped_outputs = cross_validate(
                grouped, grouped_splits, return_learners=False, fitted_pool=pool
            )
            grouped_outputs = _drop_zero_weights(grouped, grouped_outputs)
            outputs.fit_counts.update(grouped_outputs.fit_counts)
        context.unseen_group_data = _build_oof_data(config, ensemble, task, grouped, grouped_outputs)

    if requires_latencies and isinstance(pool, Pool):
        context.latencies = measure_latencies(pool, ColumnCache.from_dataset(dataset))
    return context


def _fit_target(config: EnsembleConfig, dataset: Dataset) -> LabelEncoding | TargetScaler:
    check_threshold(config.threshold, dataset.classes)
    check_bounds(config.bounds, dataset.classes)
    if dataset.classes is None:
        return TargetScaler.from_target(dataset.y)
    observed_classes = dataset.classes[np.unique(dataset.y)].tolist()
    if len(observed_classes) < 2:
        is_time_series = dataset.folds.timestamps is not None
        remedy = (
            "If the others come later, use fewer folds." if is_time_series else "Check the target column."
        )
        raise ValueError(f"The training rows have only one class, {observed_classes[0]!r}. {remedy}")
    return LabelEncoding.from_target(
        dataset.y, dataset.classes, config.positive, config.threshold, dataset.sample_weight
    )


def _resolve_metric(config: EnsembleConfig, dataset: Dataset) -> Metric | None:
    if config.metric is None:
        return None
    from dynens.metrics.scorer import Metric  # imports torchmetrics, which is slow

    return Metric.from_spec(config.metric, dataset.y, dataset.classes)


def _split_dataset(config: EnsembleConfig, dataset: Dataset) -> tuple[list[Split] | None, Dataset]:
    """Return the learners' splits (None if they are fitted already), and `dataset` with matching `folds`."""
    if config.is_precomputed or is_prefit(config.cv):
        return None, dataset
    splits, folds = make_cv_splits(config.cv, dataset.folds, dataset.X, dataset.y)
    return splits, replace(dataset, folds=folds)


def _fit_encoder(config: EnsembleConfig, dataset: Dataset) -> TableEncoder:
    encoder = TableEncoder(config.feature_columns)
    row_ids = compute_row_ids(dataset.folds.duplicate_ids, dataset.y)
    return encoder.fit(dataset.X, column_types=dataset.column_types, row_ids=row_ids)


def _check_methods(
    config: EnsembleConfig,
    dataset: Dataset,
    splits: list[Split] | None,
    n_features: int,
    learner_names: list[str],
    methods: Sequence[Method],
) -> None:
    """Raise `ValueError` if the data is too large, or if a method or the Trainer cannot work on it."""
    if splits is None:
        oof_indices = np.arange(len(dataset))
    else:
        oof_indices = np.unique(np.concatenate([validation_indices for _, validation_indices in splits]))
    check_problem_size(
        len(oof_indices), n_features, dataset.n_classes, len(learner_names), config.torch_device
    )
    for method in methods:
        method.validate_params(
            config.task, int(dataset.nonzero_weight_mask[oof_indices].sum()), len(learner_names)
        )
        if method.bind_pool(learner_names).requires_latencies and config.is_precomputed:
            raise ValueError(
                "Precomputed outputs cannot be timed, so a cascade needs their costs. Give one for each of "
                f"{format_names(learner_names, MAX_LISTED_LEARNERS)}: costs={{name: cost}} "
                "(+model.costs={name:cost})."
            )
    if config.trainer:
        from dynens.fusion.lightning_trainer import (
            validate_trainer_params,
        )  # imports Lightning, which is slow
        from dynens.fusion.training import run_trainer_smoke_test

        validate_trainer_params(config.trainer, config.torch_device, run_trainer_smoke_test)


def _read_precomputed_outputs(pool: PrecomputedPool, dataset: Dataset) -> PoolOutputs:
    outputs = pool.parse_outputs(dataset.outputs, invalid_label_limit=1)
    missing_mask = np.isnan(np.atleast_3d(outputs)[dataset.nonzero_weight_mask, :, 0])
    empty_learners = [pool.names[index] for index in np.flatnonzero(missing_mask.all(axis=0))]
    if empty_learners:
        raise ValueError(
            f"No training row has an output of {format_names(empty_learners)}. Remove it from outputs."
        )
    if dataset.n_classes == 2:
        scores_by_learner = pool.extract_scores(dataset.outputs[:1])
        single_names = [name for name, scores in scores_by_learner.items() if scores.ndim == 1]
        for index, label in enumerate(np.asarray(dataset.classes).tolist()):
            names = [name for name in single_names if pool.get_score_class_index(name) == index]
            if names:
                subject = "The scores" if names == single_names else f"The scores of {format_names(names)}"
                progress.print_message(f"{subject} are read as the probability of {label!r}.")
    return PoolOutputs(np.arange(len(dataset)), outputs, None, Counter())


def _drop_zero_weights(dataset: Dataset, outputs: PoolOutputs) -> PoolOutputs:
    has_weight = dataset.nonzero_weight_mask[outputs.indices]
    if has_weight.all():
        return outputs
    return outputs._replace(indices=outputs.indices[has_weight], oof_outputs=outputs.oof_outputs[has_weight])


def _check_external_outputs(
    pool: Pool | PrecomputedPool, dataset: Dataset, outputs: PoolOutputs
) -> list[str]:
    """Check outputs that dynens did not cross-validate. Return the learners that appear to be in-sample."""
    y = dataset.y[outputs.indices]
    if isinstance(pool, PrecomputedPool) and dataset.classes is not None:
        check_class_order(
            outputs.oof_outputs, y, pool.names, dataset.classes.tolist(), pool.default_confidences
        )
    return [pool.names[index] for index in detect_in_sample_predictions(outputs.oof_outputs, y)]


@retry_on_out_of_memory
def _build_oof_data(
    config: EnsembleConfig, ensemble: FittedEnsemble, task: Task, dataset: Dataset, outputs: PoolOutputs
) -> OutOfFoldData:
    """Encode the samples that have out-of-fold outputs as float32 tensors on the ensemble's device."""
    indices = outputs.indices
    oof_outputs = ensemble.target.encode(outputs.oof_outputs)
    y = ensemble.target.encode(dataset.y[indices])
    if task.is_regression:
        oof_outputs = oof_outputs.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
        y = y.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
    sample_weight = np.ones(len(indices)) if dataset.sample_weight is None else dataset.sample_weight[indices]
    to_device = partial(to_tensor, float_dtype=torch.float32, device=ensemble.device)
    return OutOfFoldData(
        features=to_device(ensemble.encoder.transform(take_rows(dataset.X, indices))),
        outputs=to_device(oof_outputs),
        y=to_device(y),
        sample_weight=to_device(sample_weight / sample_weight.mean()),
        folds=dataset.folds.take(indices),
        task=task,
        trainer=config.trainer or {},
        sample_indices=indices,
    )


@retry_on_out_of_memory
def _fit_near_duplicate_detector(
    context: FitContext, dataset: Dataset, nonzero_weight_dataset: Dataset
) -> near_duplicates.NearDuplicateDetector | None:
    """Return a detector if many of the samples with a positive weight have near-duplicates."""
    if (
        not dataset.detect_duplicates
        or dataset.folds.timestamps is not None
        or len(dataset) > near_duplicates.MAX_SAMPLES
    ):
        return None
    if len(context.data) == len(nonzero_weight_dataset):
        features = context.data.features
    else:
        encoded = context.ensemble.encoder.transform(nonzero_weight_dataset.X)
        features = torch.as_tensor(encoded, device=context.ensemble.device)
    with context.config.limit_threads():
        return near_duplicates.fit_near_duplicate_detector(
            features, dataset.folds.effective_groups[dataset.nonzero_weight_mask]
        )


def _group_near_duplicates(dataset: Dataset, detected_group_ids: np.ndarray) -> Dataset:
    group_ids = len(dataset) + np.arange(len(dataset))  # a sample of weight zero is its own group
    group_ids[dataset.nonzero_weight_mask] = detected_group_ids
    return replace(dataset, folds=dataset.folds.merge_duplicate_ids(group_ids))


def measure_latencies(pool: Pool, X: Any) -> list[float]:
    """Measure each learner's prediction time for one sample of a batch, in seconds."""
    X = take_rows(X, np.sort(draw_random_indices(X.shape[0], MAX_LATENCY_SAMPLES)))
    seconds = np.empty((N_LATENCY_RUNS, len(pool.learners)))
    for run_index, learner_index in np.ndindex(seconds.shape):
        # Each learner gets an empty cache, so that its time includes the conversion of the columns.
        batch = take_rows(X, slice(None))
        start = time.perf_counter()
        pool.learners[learner_index].predict_raw_outputs(batch, pool.n_classes)
        seconds[run_index, learner_index] = time.perf_counter() - start
    return (seconds.min(axis=0) / X.shape[0]).tolist()
