"""Cross-validation of a pool: fit each learner on each split, and collect the out-of-fold outputs."""

from collections import Counter
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import numpy as np
from joblib import effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed

from dynens.pool.cache import Caches
from dynens.pool.calibration import apply_calibration, fit_calibration
from dynens.pool.cloning import clone_with_seed
from dynens.pool.encoded import Encoded
from dynens.pool.fingerprint import Fingerprint, compute_fingerprint
from dynens.pool.fitted_learner import FittedLearner, Pool, make_zero_outputs, wrap_learner_errors
from dynens.pool.learner_task import FitResult, LearnerTask, evaluate_prefit_learner
from dynens.splits import Split
from dynens.utils import progress
from dynens.validation.column_types import take_rows
from dynens.validation.dataset import Dataset

# Increment this when the content of a cache entry changes.
CACHE_FORMAT_VERSION = 3


class PoolOutputs(NamedTuple):
    """A pool's calibrated outputs. In regression they have no class axis.

    Attributes:
        indices: (n_oof,) the sorted indices of the samples that are in at least one validation set.
        oof_outputs: (n_oof, M, C) the out-of-fold outputs on those samples.
        test_outputs: (n_test, M, C) the final learners' outputs on `X_test`, if it was passed.
        fit_counts: the number of results from each source, such as "fitted" and "cached".
    """

    indices: np.ndarray
    oof_outputs: np.ndarray
    test_outputs: np.ndarray | None
    fit_counts: Counter[str]


def fit_pool(
    learners: dict[str, Any],
    dataset: Dataset,
    splits: list[Split] | None,
    X_test: Any = None,
    caches: Caches | None = None,
    n_jobs: int | None = None,
    return_learners: bool = True,
    fitted_pool: Pool | None = None,
) -> tuple[Pool, PoolOutputs]:
    """Fit every learner on every split, in parallel and through the cache.

    Args:
        splits: with several splits, the final learners are refitted on all samples. With one, they are
            those of that split. None: `learners` are already fitted.
        return_learners: whether the returned pool needs its estimators, to predict more than `X_test`.
        fitted_pool: the final learners, if they exist and only out-of-fold outputs on `splits` are needed.
    """
    # Each learner gets one result per split. The first split's learner is the final one.
    all_indices = np.arange(len(dataset))
    no_indices = all_indices[:0]
    if splits is None:
        splits = [(no_indices, all_indices)]
        results = [
            evaluate_prefit_learner(name, estimator, dataset, X_test) for name, estimator in learners.items()
        ]
    else:
        if len(splits) != 1 and fitted_pool is None:
            splits = [(all_indices, no_indices), *splits]
        tasks = _make_tasks(learners, dataset, splits, return_learners)
        if caches and caches.persistent:
            _assign_cache_keys(tasks, dataset, X_test, caches)
        results = _run_tasks(tasks, dataset, X_test, n_jobs)

    validation_sets = [validation_indices for _, validation_indices in splits]
    oof_indices, validation_counts = np.unique(np.concatenate(validation_sets), return_counts=True)
    n_learners = len(learners)
    n_classes = dataset.n_classes
    oof_outputs = make_zero_outputs(len(oof_indices), n_learners, n_classes)
    test_outputs = None if X_test is None else make_zero_outputs(X_test.shape[0], n_learners, n_classes)
    final_learners = []
    for learner_index, name in enumerate(learners):
        learner_results = results[learner_index::n_learners]
        final_result = learner_results[0]
        if fitted_pool is not None:
            learner = fitted_pool.learners[learner_index]
        elif final_result.learner is not None:
            # The cache key excludes the name, so a cached learner may have a different one.
            learner = replace(final_result.learner, name=name)
        else:
            learner = FittedLearner(name, estimator=None, class_indices=None, uses_decision_function=False)

        # Average the outputs of a sample that is in several validation sets.
        learner_outputs = np.zeros_like(oof_outputs[:, 0])
        # A search may select an estimator with scores in one split, and one with probabilities in another.
        is_score = np.full(len(oof_indices), False)
        for result, validation_indices in zip(learner_results, validation_sets):
            if len(validation_indices) > 0:
                positions = np.searchsorted(oof_indices, validation_indices)
                split_outputs = result.raw_outputs["held_out"]
                learner_outputs[positions] += (split_outputs.T / validation_counts[positions]).T
                is_score[positions] = result.raw_outputs["scores"]

        # Convert decision function scores to probabilities.
        calibration = learner.calibration
        final_needs_calibration = fitted_pool is None and final_result.raw_outputs["scores"]
        if calibration is None and (is_score.any() or final_needs_calibration):
            score_indices = oof_indices[is_score]
            calibration = fit_calibration(
                learner_outputs[is_score],
                dataset.y[score_indices],
                take_rows(dataset.sample_weight, score_indices),
            )
        if final_needs_calibration:
            learner.calibration = calibration
        if is_score.any():
            learner_outputs[is_score] = apply_calibration(learner_outputs[is_score], calibration)

        oof_outputs[:, learner_index] = learner_outputs
        if test_outputs is not None:
            raw_test_outputs = final_result.raw_outputs["test"]
            test_outputs[:, learner_index] = apply_calibration(raw_test_outputs, learner.calibration)
        final_learners.append(learner)

    fit_counts = Counter(result.source for result in results)
    return Pool(final_learners, n_classes), PoolOutputs(oof_indices, oof_outputs, test_outputs, fit_counts)


def _make_tasks(
    learners: dict[str, Any], dataset: Dataset, splits: list[Split], return_learners: bool
) -> list[LearnerTask]:
    """Return one task per split and learner, ordered by split. Zero-weight samples are not trained on."""
    has_weight = dataset.nonzero_weight_mask
    return [
        LearnerTask(
            name,
            estimator,
            train_indices[has_weight[train_indices]],
            validation_indices,
            is_final=split_index == 0,
            return_learner=return_learners and split_index == 0,
        )
        for split_index, (train_indices, validation_indices) in enumerate(splits)
        for name, estimator in learners.items()
    ]


def _assign_cache_keys(tasks: list[LearnerTask], dataset: Dataset, X_test: Any, caches: Caches) -> None:
    """Set each task's `cache` and `cache_key`. The key hashes every input that affects the result."""
    data_hash = compute_fingerprint(
        CACHE_FORMAT_VERSION,
        dataset.X,
        dataset.learner_input,
        dataset.y,
        dataset.classes,
        dataset.sample_weight,
        dataset.folds.learner_groups,
    )
    test_hash = compute_fingerprint(X_test)
    encoded_fit_params_hash = compute_fingerprint(astuple(dataset.folds), dataset.column_types)
    seed = dataset.folds.seed
    learner_hashes: dict[str, Fingerprint] = {}
    for task in tasks:
        if task.name not in learner_hashes:
            with wrap_learner_errors(task.name, "pickle"):
                learner_hashes[task.name] = compute_fingerprint(
                    clone_with_seed(task.estimator, seed),
                    encoded_fit_params_hash if isinstance(task.estimator, Encoded) else seed,
                    version=getattr(task.estimator, "__dict__", {}).get("cache_version"),
                )
        learner_hash = learner_hashes[task.name]
        task.cache = caches.persistent if learner_hash.is_persistent else caches.run_scoped
        task.cache_key = compute_fingerprint(
            data_hash,
            learner_hash,
            task.train_indices,
            task.validation_indices,
            test_hash if task.is_final else None,
        ).digest


def _run_tasks(
    tasks: list[LearnerTask], dataset: Dataset, X_test: Any, n_jobs: int | None
) -> list[FitResult]:
    """Return the tasks' results in order. Workers are started only for cache misses."""
    results = {}
    for index, task in enumerate(tasks):
        cached_result = task.load_cached_result()
        if cached_result is not None:
            results[index] = cached_result

    # joblib starts all `n_jobs` workers, even if there are fewer tasks.
    if effective_n_jobs(n_jobs) > len(tasks):
        n_jobs = len(tasks)
    # Dask sends a large argument only once if it can measure its size, so pass the arrays separately.
    dataset_fields = tuple(vars(dataset).values())
    with progress.show_bar("Fitting learners", len(tasks) - len(results)) as advance:
        # The first pass skips tasks that other processes have locked, which divides the work between them.
        for blocking in (False, True):
            pending_indices = [index for index in range(len(tasks)) if index not in results]
            if not pending_indices:
                break
            calls = (
                delayed(_run_task)(index, tasks[index], blocking, X_test, *dataset_fields)
                for index in pending_indices
            )
            for index, result in Parallel(n_jobs, return_as="generator_unordered", batch_size=1)(calls):
                if result is not None:
                    results[index] = result
                    advance()
    return [results[index] for index in range(len(tasks))]


def _run_task(
    index: int, task: LearnerTask, blocking: bool, X_test: Any, *dataset_fields: Any
) -> tuple[int, FitResult | None]:
    return index, task.get_result(Dataset(*dataset_fields), X_test, blocking)
