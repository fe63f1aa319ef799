"""`evaluate`: compare a model with its learners and the static baselines on test data."""

import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from dynens.data.frame_inference import parse_time_strings
from dynens.data.table import Table
from dynens.ensemble.inputs import build_dataset
from dynens.ensemble.model import FittedEnsemble
from dynens.estimators import DynamicEnsemble, get_config
from dynens.evaluation.config import EvaluationConfig, Methods
from dynens.evaluation.protocols import Protocol
from dynens.evaluation.result import Result
from dynens.evaluation.segments import resolve_segment_columns
from dynens.evaluation.split import evaluate_split, refit_ensemble
from dynens.fusion.lightning_trainer import CurveRecorder
from dynens.pool.cache import open_cache
from dynens.runs.run_directory import RunDirectory
from dynens.utils import progress
from dynens.utils.chunking import translate_out_of_memory
from dynens.utils.text import format_names
from dynens.utils.transaction import DirectoryTransaction
from dynens.validation.alignment import check_index_alignment, check_row_order
from dynens.validation.column_types import as_frame_or_empty, as_table, take_rows
from dynens.validation.dataset import Dataset, check_lengths
from dynens.validation.frames import ARROW_FRAME_TYPES, collect_frame, get_frame_type
from dynens.validation.labels import as_1d_array
from dynens.validation.precomputed import PrecomputedPool, as_outputs

MIN_REPORTED_SECONDS = 10  # a shorter estimate of the remaining time is not shown


def evaluate(
    model: DynamicEnsemble,
    X: Any,
    y: Any,
    outputs: Any = None,
    groups: Any = None,
    eval: str | Protocol = "holdout",
    folder: str | Path | None = None,
    *,
    time: Any = None,
    metric: Any = None,
    also: Methods = (),
    refit: bool | None = None,
    segments: Any = None,
) -> Result:
    """Score a model together with its learners and the static baselines, and say whether fusion helped.

    Args:
        model: a `DynamicEnsembleClassifier` or `DynamicEnsembleRegressor`. Copies of it are fitted, and
            the model itself is not changed.
        X: all n rows, from which the test rows are taken. With a "precomputed" pool, it may be None.
        y: the (n,) labels, or numbers in regression. Rows where it is missing are dropped.
        outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.
        groups: (n,) values such as each row's customer. Rows with the same value stay on one side of
            every split. So do rows with equal features, unless you pass False.
        eval: how the test rows are chosen: "holdout", "kfold", "repeated_kfold", "loo", "bootstrap" or
            "time". For other sizes, pass a `dynens.evaluation.Protocol`.
        folder: the directory for metrics.json, predictions.csv, report.html and the model. None writes
            nothing.
        time: (n,) values that put the rows in order. Each test then comes after the rows that were fitted on.
        metric: a name or a scorer, instead of the model's own. It selects the baselines and decides the
            verdict. If neither is set, it is accuracy, or RMSE in regression. If one of two classes has less
            than 10% of the rows, it is average precision.
        also: more methods to score in the same table, as names or objects.
        refit: whether `result.model` is fitted again on all rows. With None, a single split keeps the model
            that it tested, and several splits refit one only if there is a `folder` to save it in.
        segments: the columns by which `result.segments` breaks down the gain. None picks those along which
            it differs most.

    Returns:
        A result, which prints as a table and a verdict. Its `table` is a DataFrame of each model's scores,
        its `verdict` says what to use, its `predictions` are the method's on the test rows, and its `model`
        is the fitted model, or None if none was kept.
    """
    if not isinstance(model, DynamicEnsemble):
        raise ValueError(
            f"evaluate takes a dynens model, got {model!r}. Try DynamicEnsembleClassifier([learners])."
        )
    target = pd.Series(as_1d_array(y), name=getattr(y, "name", None)).infer_objects()
    detects_duplicates = groups is not False
    groups = groups if detects_duplicates else None
    check_lengths(len(target), groups=groups, time=time)
    # The user's learners receive a Polars or Arrow frame as it is.
    is_unchanged = X is None or get_frame_type(X) in ARROW_FRAME_TYPES
    arrays = {"X": collect_frame(X) if is_unchanged else as_table(X), "outputs": as_outputs(outputs)}
    check_lengths(len(target), **arrays)
    for name, values in {"groups": groups, "time": parse_time_strings(time)}.items():
        arrays[name] = values if values is None or hasattr(values, "iloc") else np.asarray(values)
    check_index_alignment(outputs, X, y, groups=groups, time=time)
    check_row_order(arrays["outputs"], X, y, target.to_numpy(), model.task)

    labeled_indices = np.flatnonzero(target.notna())
    n_unlabeled = len(target) - len(labeled_indices)
    if n_unlabeled:
        arrays = {name: take_rows(values, labeled_indices) for name, values in arrays.items()}
        if isinstance(arrays["outputs"], pd.DataFrame):  # from here on, rows are aligned by position
            arrays["outputs"] = arrays["outputs"].reset_index(drop=True)

    X = arrays.pop("X")
    target = target[labeled_indices]
    groups = arrays["groups"] if detects_duplicates else False
    dataset = build_dataset(
        get_config(model), X, target.to_numpy(), arrays["outputs"], None, groups, arrays["time"]
    )
    frame = as_frame_or_empty(dataset.X)
    frame = frame.set_axis(labeled_indices) if frame.size else pd.DataFrame(index=labeled_indices)
    table = Table(frame, target, model.task, "your table", **arrays, n_unlabeled=n_unlabeled)
    return _run_evaluation(model, table, dataset, eval, folder, metric, also, refit, segments)


def evaluate_table(model: DynamicEnsemble, table: Table, **options: Any) -> Result:
    """Run `evaluate` on a table that was read from a file. `options` are those of `_run_evaluation`."""
    X = table.X if table.X.shape[1] else None
    groups = table.groups if table.detect_duplicates else False
    dataset = build_dataset(
        get_config(model), X, table.y, table.outputs, None, groups, table.time, table.schema
    )
    return _run_evaluation(model, table, replace(dataset, learner_names=table.learner_names), **options)


@translate_out_of_memory()
def _run_evaluation(
    model: DynamicEnsemble,
    table: Table,
    dataset: Dataset,
    eval: str | Protocol = "holdout",
    folder: str | Path | DirectoryTransaction | None = None,
    metric: Any = None,
    also: Methods = (),
    refit: bool | None = None,
    segments: Any = None,
    tune: bool = False,
    record: dict[str, Any] | None = None,
    sweep_cache: Path | None = None,
) -> Result:
    """Evaluate validated input. The arguments up to `segments` are those of `evaluate`.

    Args:
        tune: whether to set the holdout test set aside, and evaluate on the remaining samples only.
        record: further entries for run.json.
        sweep_cache: a cache directory that the runs of a sweep share.
    """
    protocol = eval if isinstance(eval, Protocol) else Protocol(eval)
    if protocol.name == "time":
        dataset.folds = dataset.folds.as_time_series()
    indices = dataset.folds.make_holdout_split(protocol.test)[0] if tune else np.arange(len(dataset))
    splits = [
        (indices[train], indices[test])
        for train, test in protocol.generate_splits(dataset.folds.take(indices))
    ]

    model = clone(model)
    if metric is not None:
        model.metric = metric
    config = EvaluationConfig.from_ensemble_config(get_config(model), dataset, also)
    segment_columns = None if segments is None else resolve_segment_columns(segments, table.X)
    run = None if folder is None else RunDirectory(folder, config, dataset)
    config.run_cache = open_cache(sweep_cache, "hydra.sweep.dir") or (run.checkpoint_cache if run else None)
    if refit is None:
        refit = len(splits) > 1 and run is not None
    result = Result(
        table,
        dataset,
        protocol,
        splits,
        [],
        config.method_name,
        config.metric,
        is_tuning=tune,
        segment_columns=segment_columns,
    )
    training_description = config.methods[config.method_name].describe_training(
        config.ensemble_config.torch_device
    )
    if training_description:
        progress.print_message(training_description)
    result.extra_notes += _describe_inputs(config, table, dataset)

    keep_ensemble = len(splits) == 1 and not refit and not tune
    ensemble = _evaluate_splits(result, config, run, keep_ensemble)
    if refit and not tune:
        ensemble = refit_ensemble(config.disable_logging(), dataset)
        result.fit_counts += ensemble.pool_outputs.fit_counts
    if ensemble is not None:
        train_indices = splits[0][0]
        model.model_ = ensemble
        result.model = model.set_params(
            threshold=config.ensemble_config.threshold, positive=config.ensemble_config.positive
        )
        train_fraction = len(np.unique(train_indices)) / len(dataset)
        if train_fraction < 1 and not refit:
            result.extra_notes.append(
                f"The model was fitted on {train_fraction:.0%} of the rows. For all of them, set refit=True."
            )
    if run is not None:
        run.write_results(result, record or {})
    return result


def _describe_inputs(config: EvaluationConfig, table: Table, dataset: Dataset) -> list[str]:
    """Return sentences on how the methods, the precomputed outputs and the columns are used."""
    notes = []
    if config.skipped_methods:
        notes.append(
            f"Skipped, "
            f"as they do not support {config.ensemble_config.task}: {', '.join(config.skipped_methods)}."
        )
    if config.ensemble_config.is_precomputed:
        pool = PrecomputedPool.from_outputs(
            dataset.outputs, dataset.y, dataset.classes, dataset.learner_names
        )
        notes += pool.format_notes(dataset.outputs)
    if config.ensemble_config.has_raw_input_learners:
        dropped_columns = [name for name, reason in table.ignored_columns.items() if reason != "constant"]
        if dropped_columns:
            notes.append(f"Your own learners still get the columns {format_names(dropped_columns)}.")
    return notes


def _evaluate_splits(
    result: Result, config: EvaluationConfig, run: RunDirectory | None, keep_ensemble: bool
) -> FittedEnsemble | None:
    """Append each split's results to `result`. With `keep_ensemble`, return the only split's ensemble."""
    dataset = result.dataset
    n_splits = len(result.splits)
    checkpoints = run if n_splits > 1 else None
    if n_splits > 1:
        fit_count = config.describe_fit_count(
            n_splits, dataset.column_types, dataset.folds.take(result.splits[0][0])
        )
        progress.print_message(f"{n_splits:,} splits, each with its own pool and methods: {fit_count}.")

    ensemble = None
    with progress.show_bar("Splits", n_splits) as advance:
        for split_index, (train_indices, test_indices) in enumerate(result.splits):
            start_time = time.perf_counter()
            is_first = split_index == 0
            split_result = (
                None if checkpoints is None else checkpoints.load_checkpoint(train_indices, test_indices)
            )
            if split_result is None:
                recorder = CurveRecorder()
                split_result, ensemble = evaluate_split(
                    config.add_logger(recorder) if is_first else config.disable_logging(),
                    dataset.take_rows(train_indices),
                    dataset.take_rows(test_indices),
                    keep_learners=keep_ensemble,
                    select_segments=is_first,
                )
                split_result.curves = recorder.curves
                result.fit_counts += ensemble.pool_outputs.fit_counts
                if not keep_ensemble:
                    ensemble = None  # frees its memory before the next split is fitted
                if checkpoints is not None:
                    checkpoints.save_checkpoint(train_indices, test_indices, split_result)
            result.split_results.append(split_result)
            remaining_seconds = round((time.perf_counter() - start_time) * (n_splits - 1))
            if is_first and remaining_seconds > MIN_REPORTED_SECONDS:
                progress.print_message(
                    f"The other splits will take about {timedelta(seconds=remaining_seconds)}."
                )
            advance()
    return ensemble
