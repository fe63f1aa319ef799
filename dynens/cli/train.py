"""`dynens train` and `train.py`: the Hydra entry point."""

import atexit
import os
import re
import sys
from argparse import ArgumentParser
from importlib import import_module
from math import nan
from pathlib import Path

import hydra
from hydra._internal.utils import get_args_parser
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from dynens.cli import exit_on_bad_input, processes
from dynens.cli.config import add_import_path, resolve_config
from dynens.cli.config_keys import check_config_keys
from dynens.cli.errors import translate_errors
from dynens.cli.run_state import CONFIG_DIRECTORY_KEY, check_input_paths, stage_config, track_run_state
from dynens.cli.sweep import SLURM_LAUNCHER, get_launcher_name, run_sweep_job
from dynens.runs.files import ERROR_FILE
from dynens.utils.text import escape_multiline_text


def main(arguments: list[str], config_path: str = "pkg://dynens.conf") -> None:
    # Hydra would overwrite the previous run's config before this run starts, so `stage_config` writes it.
    arguments = [*arguments, f"{CONFIG_DIRECTORY_KEY}=null"]
    # Hydra cannot parse an option between two overrides, so the overrides are moved to the end.
    sys.argv[1:] = sorted(map(expand_home_directory, arguments), key=is_override)
    # This makes Hydra raise exceptions instead of printing them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    processes.register_parent_process()
    # The attribute `hydra.main` is the decorator, so its module is looked up by name.
    import_module("hydra.main").get_args_parser = build_hydra_parser  # type: ignore[attr-defined]
    try:
        with translate_errors():
            hydra.main(config_path, "train", version_base="1.3")(run_task)()
    except OSError as error:
        raise OSError(f"{error}. Set hydra.run.dir or hydra.sweep.dir to a writable directory.") from error


def build_hydra_parser() -> ArgumentParser:
    """Build Hydra's argument parser, with argparse's validation of help strings disabled for that call.

    Hydra 1.3 passes an object that is not a string as the help of --shell-completion, which argparse rejects
    since Python 3.14.
    """
    # This shadows the inherited method, so deleting the attribute restores it.
    ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        return get_args_parser()
    finally:
        del ArgumentParser._check_help  # type: ignore[attr-defined]


def expand_home_directory(argument: str) -> str:
    """Expand the ~ in `data.path=~/churn.csv`, which the shell does not expand and Hydra cannot parse."""
    return re.sub(r"""(?<=[=,'"])~(?=/)""", lambda _: str(Path.home()), argument)


def is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def run_task(raw_config: DictConfig) -> float:
    """Run one job as Hydra's task function. Return the method's score, or NaN if a sweep's job failed.

    Errors are handled here, because Hydra would abort a sweep at the first one and add its own output.
    """
    processes.initialize_launcher_worker()
    hydra_config = HydraConfig.get()
    add_import_path(hydra_config.runtime.cwd)
    run_directory = Path(hydra_config.runtime.output_dir)

    if hydra_config.mode != RunMode.MULTIRUN:
        return exit_on_bad_input(lambda: _run_in_directory(raw_config, hydra_config, run_directory))
    try:
        return _run_in_directory(raw_config, hydra_config, run_directory)
    except Exception as error:
        # Without an error file, the sweep's summary could not report the failure.
        if not (run_directory / ERROR_FILE).exists():
            raise
        print(escape_multiline_text(f"Job {hydra_config.job.num} failed: {error}"), file=sys.stderr)
        if get_launcher_name(hydra_config) == SLURM_LAUNCHER:
            # Exit with status 1 after submitit has stored the result, so that Slurm records the failure.
            atexit.register(os._exit, 1)
        return nan


def _run_in_directory(raw_config: DictConfig, hydra_config: HydraConf, run_directory: Path) -> float:
    with track_run_state(run_directory) as transaction:
        stage_config(transaction, raw_config)
        check_config_keys(raw_config, hydra_config)
        config = resolve_config(raw_config)
        choices = dict(hydra_config.runtime.choices)
        check_input_paths(run_directory, config)
        if hydra_config.mode == RunMode.MULTIRUN:
            return run_sweep_job(config, choices, transaction, hydra_config)

        # Imported here so that --help and an invalid key return quickly.
        from dynens.cli.job import run_job

        return run_job(config, choices, transaction)
