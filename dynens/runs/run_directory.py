"""A run's output directory: checkpoints of finished splits during the run, and the results at its end."""

import json
import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from importlib.metadata import version
from math import isfinite, isnan
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dynens.evaluation.config import EvaluationConfig
from dynens.evaluation.result import Result
from dynens.evaluation.split import SplitResult
from dynens.pool.cache import open_cache, serialize_object
from dynens.pool.fingerprint import compute_fingerprint
from dynens.report.csv import write_csv
from dynens.report.page import write_report
from dynens.runs import files
from dynens.runs.transaction import (
    check_run_directory,
    commit_run,
    open_run_transaction,
    stage_previous_model,
)
from dynens.storage.directory import MODEL_DIRECTORY
from dynens.utils import progress
from dynens.utils.devices import describe_device
from dynens.utils.files import open_atomic
from dynens.utils.transaction import DirectoryTransaction
from dynens.validation.dataset import Dataset

METRICS_FORMAT_VERSION = 1
CHECKPOINT_DIRECTORY = ".splits"

# The distributions whose versions are recorded in run.json.
LIBRARIES = ("dynens", "torch", "lightning", "torchmetrics", "scikit-learn", "numpy", "scipy", "pandas")

# Trainer arguments that do not affect the scores, and so are not part of a checkpoint's key.
IGNORED_TRAINER_ARGUMENTS = ("logger", "callbacks")


class RunDirectory:
    """The output directory of one run. The constructor checks that it is safe to write, and creates it.

    Attributes:
        transaction: the caller's open transaction. None: `write_results` opens one.
        checkpoint_cache: the cache of checkpoints, or None if the directory's permissions make it unsafe.
        environment: what the scores depend on, apart from the data and the config.
    """

    def __init__(
        self, destination: str | Path | DirectoryTransaction, config: EvaluationConfig, dataset: Dataset
    ) -> None:
        self.transaction = destination if isinstance(destination, DirectoryTransaction) else None
        if isinstance(destination, DirectoryTransaction):
            self.path = destination.directory
        else:
            self.path = Path(destination).expanduser().absolute()
        # The first check precedes any write. A pending transaction must be rolled back before a check.
        if not DirectoryTransaction(self.path).is_pending():
            check_run_directory(self.path)
        with self._open_transaction(blocking=False) as transaction:
            check_run_directory(self.path)
            self._checkpointed_names = set(transaction.list_staged_names())

        self.config = config
        self.checkpoint_cache = open_cache(self.path / CHECKPOINT_DIRECTORY, "the run directory")
        folds = dataset.folds
        self.data_hash = compute_fingerprint(
            dataset.X,
            dataset.learner_input,
            dataset.y,
            dataset.classes,
            dataset.outputs,
            folds.effective_groups,
            folds.timestamps,
        ).digest
        self.seed = folds.seed
        self.environment = {
            "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
            "device": describe_device(config.ensemble_config.torch_device),
            "threads": torch.get_num_threads(),
        }

    def load_checkpoint(self, train_indices: np.ndarray, test_indices: np.ndarray) -> SplitResult | None:
        """Load the split's result, if an interrupted run with the same data, config and code saved it."""
        if self.checkpoint_cache is None:
            return None
        key = self._compute_checkpoint_key(train_indices, test_indices)
        checkpoint = self.checkpoint_cache.read_object(key)
        if checkpoint is None:
            return None
        split_result, content_by_name = checkpoint
        if self.transaction is not None:
            for name, content in content_by_name.items():
                path = self.transaction.staging_directory / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._checkpointed_names.update(content_by_name)
        return split_result

    def save_checkpoint(
        self, train_indices: np.ndarray, test_indices: np.ndarray, split_result: SplitResult
    ) -> None:
        """Save a finished split's result and the curves that it staged, so that a run can resume."""
        if self.checkpoint_cache is None:
            return
        key = self._compute_checkpoint_key(train_indices, test_indices)
        content_by_name = {}
        if self.transaction is not None:
            for name in set(self.transaction.list_staged_names()) - self._checkpointed_names:
                content_by_name[name] = (self.transaction.staging_directory / name).read_bytes()
            self._checkpointed_names.update(content_by_name)
        with self.checkpoint_cache.lock_entry(key, blocking=True):
            self.checkpoint_cache.write_entry(key, serialize_object((split_result, content_by_name)))

    def write_results(self, result: Result, metadata: dict[str, Any]) -> None:
        """Commit the model and the results, and delete the checkpoints. `metadata` goes into run.json."""
        try:
            with (
                progress.show_bar("Writing the results"),
                self._open_transaction(blocking=True) as transaction,
            ):
                directory = transaction.staging_directory
                record = (
                    self._build_run_record(result) | metadata | {"files": transaction.list_staged_names()}
                )
                # The model is first, because the report includes the notes on it.
                _stage_model(result, transaction)
                files.write_json(directory / files.RUN_FILE, record)
                with open_atomic(directory / files.PREDICTIONS_FILE) as file:
                    write_csv(result.predictions, file)
                write_report(result, directory / files.REPORT_FILE)
                files.write_json(directory / files.METRICS_FILE, self._build_metrics_record(result))
                commit_run(transaction)
        except OSError as error:
            raise OSError(
                f"Cannot write the results to {self.path}: {error.strerror or error}. "
                "Free disk space, or choose another output directory."
            ) from None
        if self.checkpoint_cache is not None:
            self.checkpoint_cache.remove_directory()

    def _open_transaction(self, blocking: bool) -> AbstractContextManager[DirectoryTransaction]:
        if self.transaction is not None:
            return nullcontext(self.transaction)
        return open_run_transaction(self.path, blocking)

    def _build_run_record(self, result: Result) -> dict[str, Any]:
        fit_counts = {source: result.fit_counts[source] for source in ("fitted", "cached")}
        return self.environment | {"data_hash": self.data_hash, "fits": fit_counts}

    def _build_metrics_record(self, result: Result) -> dict[str, Any]:
        comparisons = [
            {key: _replace_nan(value) for key, value in asdict(comparison).items()}
            for comparison in result.comparisons
        ]
        return {
            "format": METRICS_FORMAT_VERSION,
            "data": result.data.get_summary() | {"positive": result.positive_class, "hash": self.data_hash},
            "eval": asdict(result.protocol) | {"splits": len(result.splits), "tune": result.is_tuning},
            "method": result.method,
            "metric": result.metric,
            "verdict": result.verdict,
            "comparisons": comparisons,
            "coverage": {key: value if isfinite(value) else None for key, value in result.coverage.items()},
            "segments": json.loads(result.segments.to_json(orient="records", double_precision=15)),
            "roles": result.roles,
            "models": result.scores,
        }

    def _compute_checkpoint_key(self, train_indices: np.ndarray, test_indices: np.ndarray) -> str:
        """Hash everything that a split's result depends on.

        The fingerprint of a dynens object covers the package's source code, so the checkpoints of another
        version are never loaded.
        """
        config = self.config
        trainer_arguments = {
            key: value
            for key, value in (config.ensemble_config.trainer or {}).items()
            if key not in IGNORED_TRAINER_ARGUMENTS
        }
        ensemble_config = config.ensemble_config.replace_params(
            trainer=trainer_arguments, n_jobs=None, cache_dir=None
        )
        return compute_fingerprint(
            self.data_hash,
            self.seed,
            self.environment,
            ensemble_config,
            config.methods,
            config.metric,
            train_indices,
            test_indices,
        ).digest


def _stage_model(result: Result, transaction: DirectoryTransaction) -> None:
    """Stage the run's model or, if it has none, move the previous run's model out of model/."""
    if result.model is not None:
        try:
            result.model.save(transaction.staging_directory / MODEL_DIRECTORY)
            return
        except ValueError as error:
            # The scores are still written if a learner cannot be serialized.
            result.extra_notes.append(f"The model was not saved. {error}")
    previous_path = stage_previous_model(transaction)
    if previous_path is not None:
        result.extra_notes.append(
            f"This run saved no model. The previous run's model was moved to {previous_path.name} "
            "in the run directory."
        )


def _replace_nan(value: Any) -> Any:
    """Return None for NaN, which JSON cannot represent, and otherwise `value`."""
    return None if isinstance(value, Real) and isnan(value) else value
