"""The files that the command line adds to a run directory: Hydra's config, training curves and errors."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from dynens.cli import INPUT_ERRORS, format_input_error
from dynens.cli.errors import translate_errors
from dynens.runs import files
from dynens.runs.ownership import check_overwrite, mark_files
from dynens.runs.transaction import open_run_transaction
from dynens.utils.files import open_atomic
from dynens.utils.transaction import DirectoryTransaction, is_relative_name

CONFIG_DIRECTORY_KEY = "hydra.output_subdir"


@contextmanager
def track_run_state(run_directory: Path) -> Iterator[DirectoryTransaction]:
    """Yield the run's transaction, and write the error files if the block raises."""
    with open_run_transaction(run_directory) as transaction:
        try:
            check_overwrite(run_directory, files.RESULT_FILES)
            with translate_errors():
                yield transaction
        except Exception as error:
            # A full disk must not mask the original error. The rollback frees space for the error files.
            with suppress(OSError):
                transaction.restore_consistency()
            with suppress(OSError):
                _write_failure_files(run_directory, error)
            raise


def stage_config(transaction: DirectoryTransaction, raw_config: DictConfig) -> None:
    """Write the config files that Hydra would write, as part of `transaction`."""
    hydra_config = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.hydra)
    # The last of these overrides is the one that stops Hydra from writing the files itself.
    *user_overrides, _ = [item for item in overrides if CONFIG_DIRECTORY_KEY in item.partition("=")[0]]
    subdirectory = user_overrides[-1].partition("=")[2] if user_overrides else files.CONFIG_DIRECTORY
    if subdirectory == "null":
        return
    run_directory = transaction.directory
    check_overwrite(run_directory, [f"{subdirectory}/{filename}" for filename in files.CONFIG_FILENAMES])

    directories = [transaction.staging_directory / subdirectory] if is_relative_name(subdirectory) else []
    # With no previous run to preserve, the config is also kept if this run fails.
    if not directories or not files.read_run_record(run_directory):
        directories.append(run_directory / subdirectory)
    # hydra.yaml is first, because it identifies the files as dynens' own.
    config_by_filename = {
        "hydra.yaml": HydraConfig.instance().cfg,
        "config.yaml": raw_config,
        "overrides.yaml": hydra_config.overrides.task,
    }
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
        for filename, config in config_by_filename.items():
            with open_atomic(directory / filename) as file:
                file.write(OmegaConf.to_yaml(config).encode())


def check_input_paths(run_directory: Path, config: dict[str, Any]) -> None:
    """Raise ValueError if `data.path` or a file in `data.outputs` is one of the files that the run writes."""
    input_paths = [Path(str(config["data"].get("path"))).expanduser()]
    if outputs := config["data"].get("outputs"):
        # The import is deferred, so that --help does not wait for pandas.
        from dynens.data.output_paths import find_output_files

        # The value may name columns instead. The reader reports an invalid one.
        with suppress(ValueError, FileNotFoundError):
            input_paths += find_output_files(outputs).values()
    result_paths = {(run_directory / name).resolve() for name in files.RESULT_FILES}
    for input_path in input_paths:
        if input_path.resolve() in result_paths:
            raise ValueError(
                f"The run would overwrite its own input, {input_path}. Choose another hydra.run.dir."
            )


def stage_logger(transaction: DirectoryTransaction, logger_config: Any) -> Any:
    """Return `logger_config` with the curves redirected to the staging directory, if they are the run's.

    Raise ValueError if they would overwrite a file of the user's.
    """
    # With any other version, Lightning writes to a subdirectory that it numbers or that the user names.
    if not (logger_config and logger_config.get("name") and logger_config.get("version") == ""):
        return logger_config
    directory = Path(logger_config["save_dir"]).resolve() / logger_config["name"]
    run_directory = transaction.directory.resolve()
    if not (directory.is_relative_to(run_directory) and is_relative_name(logger_config["name"])):
        check_overwrite(directory, files.LOGGER_FILES)
        mark_files(directory, files.LOGGER_FILES)
        return logger_config
    name = directory.relative_to(run_directory).as_posix()
    check_overwrite(run_directory, [f"{name}/{filename}" for filename in files.LOGGER_FILES])
    return logger_config | {"save_dir": str(transaction.staging_directory), "name": name}


def _write_failure_files(run_directory: Path, error: Exception) -> None:
    """Write error.txt and traceback.txt, unless the user has a file with either name."""
    if any((run_directory / name).exists() for name in files.FAILURE_FILES):
        return
    is_input_error = isinstance(error, INPUT_ERRORS)
    message = format_input_error(error) if is_input_error else f"{type(error).__name__}: {error}"
    texts = {
        files.ERROR_FILE: f"{message}\n",
        files.TRACEBACK_FILE: "".join(traceback.format_exception(error)),
    }
    try:
        for name, text in texts.items():
            (run_directory / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    finally:
        mark_files(run_directory, [name for name in texts if (run_directory / name).exists()])
