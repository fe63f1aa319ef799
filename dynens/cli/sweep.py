"""Hydra sweeps: the record of planned jobs, each job's resource allocation, and the final summary."""

import shlex
import shutil
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any
from uuid import uuid4

from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from joblib import effective_n_jobs
from omegaconf import DictConfig, OmegaConf, read_write
from yaml import YAMLError

from dynens.cli import exit_on_bad_input, processes
from dynens.cli.config import add_import_path
from dynens.cli.config_keys import describe_unknown_key
from dynens.cli.errors import translate_errors
from dynens.runs import files, status
from dynens.runs.ownership import check_overwrite
from dynens.utils.text import escape_control_characters
from dynens.utils.transaction import DirectoryTransaction

JOBLIB_LAUNCHER = "JoblibLauncher"
SLURM_LAUNCHER = "SlurmLauncher"

# In a sweep directory: the cache of fitted learners that contain user code. It is deleted at the end.
SWEEP_CACHE_DIRECTORY = ".learners"
SWEEP_FILES = (files.SWEEP_FILE, files.MULTIRUN_FILE)


class SweepCallback(Callback):
    """A Hydra callback that validates a sweep, records its jobs and prints its summary.

    Hydra turns a callback's exceptions into warnings, so this one exits on an error.
    """

    def __init__(self) -> None:
        self.sweep_id = uuid4().hex

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        exit_on_bad_input(lambda: check_slurm_launcher(config.hydra))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        exit_on_bad_input(lambda: check_slurm_launcher(config.hydra))
        sweep_directory = Path(config.hydra.sweep.dir)
        exit_on_bad_input(lambda: check_sweep_directory(sweep_directory))

        job_overrides = expand_sweep_overrides(config.hydra)
        exit_on_bad_input(lambda: check_sweep_keys(config, job_overrides))
        if job_overrides and get_launcher_name(config.hydra) == JOBLIB_LAUNCHER:
            # A worker that never gets a job is never initialized, and would outlive a killed parent.
            launcher_config = config.hydra.launcher
            with read_write(launcher_config):
                launcher_config.n_jobs = min(effective_n_jobs(launcher_config.n_jobs), len(job_overrides))

        # If the directory is not writable, Hydra raises the same error next.
        with suppress(OSError):
            record = {"sweep": self.sweep_id, "jobs": job_overrides}
            files.write_json(sweep_directory / files.SWEEP_FILE, record)

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        hydra_config = config.hydra
        if hydra_config.mode != RunMode.MULTIRUN:
            return
        run_directory = Path(hydra_config.runtime.output_dir)
        # Otherwise a kill after the next write would attribute the previous run's results to this job.
        DirectoryTransaction(run_directory).create_staging_directory()
        record = {
            "sweep": self.sweep_id,
            "number": hydra_config.job.num,
            "overrides": _get_task_overrides(hydra_config),
        }
        files.write_json(run_directory / files.JOB_FILE, record)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        sweep_directory = Path(config.hydra.sweep.dir)
        cache_directory = sweep_directory / SWEEP_CACHE_DIRECTORY
        if cache_directory.exists():
            from dynens.pool.cache import Cache

            Cache(cache_directory).remove_directory()
        exit_on_bad_input(lambda: self.print_summary(sweep_directory))

    def print_summary(self, sweep_directory: Path) -> None:
        """Print how many jobs finished, and raise ValueError listing any that did not."""
        jobs = [job for job in status.find_jobs(sweep_directory) if job.sweep_id == self.sweep_id]
        incomplete_jobs = [job for job in jobs if job.state != status.FINISHED]
        n_finished = len(jobs) - len(incomplete_jobs)
        compare_command = shlex.join(["dynens", "compare", str(sweep_directory)])
        print(
            f"\n{n_finished} of {len(jobs)} jobs finished. "
            f"Next: {escape_control_characters(compare_command)}",
            flush=True,
        )
        if incomplete_jobs:
            heading = f"{len(incomplete_jobs)} of {len(jobs)} jobs did not finish."
            raise ValueError("\n  ".join([heading, *map(str, incomplete_jobs)]))


def check_sweep_directory(sweep_directory: Path) -> None:
    """Raise ValueError if Hydra or `SweepCallback` would overwrite a file of the user's."""
    check_overwrite(sweep_directory, SWEEP_FILES)
    for path in sweep_directory.glob(f"[0-9]*/{files.JOB_FILE}"):
        check_overwrite(path.parent, [files.JOB_FILE])


def check_sweep_keys(config: DictConfig, job_overrides: list[list[str]]) -> None:
    """Raise ValueError if every job has an unknown config key. Otherwise only the jobs that have one fail."""
    add_import_path(config.hydra.runtime.cwd)
    # Composing a config is slow, and jobs with the same choices in the config groups have the same keys.
    groups = config.hydra.runtime.choices
    overrides_by_choices = {
        tuple(item for item in overrides if item.lstrip("+").partition("=")[0] in groups): overrides
        for overrides in job_overrides
    }
    messages = []
    for overrides in overrides_by_choices.values():
        try:
            job_config = GlobalHydra.instance().config_loader().load_sweep_config(config, overrides)
        except HydraException, ValueError, YAMLError:
            # Hydra reports this error next.
            return
        message = describe_unknown_key(job_config, job_config.hydra)
        if message is None:
            return
        messages.append(message)
    if messages:
        raise ValueError(messages[0])


def check_slurm_launcher(hydra_config: DictConfig) -> None:
    """Raise an error if the Slurm launcher is selected, but Slurm is unavailable or -m is not set."""
    if get_launcher_name(hydra_config) != SLURM_LAUNCHER:
        return
    if not all(map(shutil.which, ("sbatch", "srun"))):
        raise FileNotFoundError(
            "hydra/launcher=slurm needs Slurm, but sbatch and srun are not on the PATH. "
            "Start the sweep on the cluster's login node, or use hydra/launcher=joblib."
        )
    # Without -m, Hydra would ignore the launcher and run the job on the login node.
    if hydra_config.mode != RunMode.MULTIRUN:
        raise ValueError("hydra/launcher=slurm requires -m, even for a single job. Add it.")


def expand_sweep_overrides(hydra_config: DictConfig) -> list[list[str]]:
    """Return each job's overrides in Hydra's order, or [] if a sweeper plugin chooses them adaptively."""
    if not hydra_config.sweeper._target_.endswith(".BasicSweeper"):
        return []
    sweeper_overrides = [f"{key}={value}" for key, value in (hydra_config.sweeper.params or {}).items()]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides_by_key = {}
    for override in parser.parse_overrides(sweeper_overrides + _get_task_overrides(hydra_config)):
        key = override.get_key_element()
        if override.is_sweep_override():
            values = list(override.sweep_string_iterator())
        else:
            values = [override.get_value_element_as_str()]
        overrides_by_key[key] = [f"{key}={value}" for value in values]
    return [list(combination) for combination in product(*overrides_by_key.values())]


def run_sweep_job(
    config: dict[str, Any],
    choices: dict[str, Any],
    transaction: DirectoryTransaction,
    hydra_config: HydraConf,
) -> float:
    """Run one job of a sweep in a subprocess, on its part of the machine, and return its score."""
    sweep_directory = Path(hydra_config.runtime.cwd, hydra_config.sweep.dir)
    launcher_name = get_launcher_name(hydra_config)
    allocation = processes.ResourceAllocation()
    if launcher_name == JOBLIB_LAUNCHER:
        n_workers = effective_n_jobs(hydra_config.launcher.n_jobs)
        planned_jobs = files.read_sweep_record(sweep_directory / files.SWEEP_FILE).get("jobs")
        n_concurrent_jobs = min(n_workers, len(planned_jobs)) if planned_jobs else n_workers
        allocation = processes.ResourceAllocation(n_concurrent_jobs, sweep_directory)
    return processes.run_in_subprocess(
        _run_and_translate_errors,
        config,
        choices,
        transaction,
        allocation,
        sweep_directory / SWEEP_CACHE_DIRECTORY,
        is_slurm_job=launcher_name == SLURM_LAUNCHER,
    )


def _run_and_translate_errors(*arguments: Any) -> float:
    """Call `run_job`. Errors are translated in the subprocess, because pickling drops their `__cause__`."""
    from dynens.cli.job import run_job

    with translate_errors():
        return run_job(*arguments)


def get_launcher_name(hydra_config: Any) -> str:
    """Return the name of the launcher's class."""
    return hydra_config.launcher._target_.rpartition(".")[2]


def _get_task_overrides(hydra_config: DictConfig) -> Any:
    """Return the command line's overrides as a list, with interpolations unresolved."""
    return OmegaConf.to_container(hydra_config.overrides.task, resolve=False)
