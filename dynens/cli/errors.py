"""Translation of the errors of Hydra, joblib and submitit into a short cause and remedy."""

import re
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from difflib import get_close_matches

from hydra.errors import (
    HydraException,
    InstantiationException,
    MissingConfigException,
    OverrideParseException,
)
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from dynens.cli import INPUT_ERRORS, format_input_error
from dynens.cli.config_keys import describe_unknown_override

# These libraries expose the following details only in their messages, not as attributes or exception types.
# An error that matches no pattern is still reported, in the library's words or with a generic remedy.
HYDRA_GROUP_VALUE_PATTERN = re.compile(r"Config group override must be")
HYDRA_UNKNOWN_KEY_PATTERN = re.compile(r"Could not override '(?P<key>.+?)'")
HYDRA_MULTIPLE_VALUES_PATTERN = re.compile(r"Ambiguous value for argument '(?P<key>.+?)=")
HYDRA_UNKNOWN_TARGET_PATTERN = re.compile(r"Error locating target '(?P<target>.+?)'")
HYDRA_FULL_KEY_PATTERN = re.compile(r"full_key: (?P<key>\S+)")
HYDRA_DETAILS_PATTERN = re.compile(r"\n    full_key|\n\nConfig search path")
LOKY_EXIT_CODE_PATTERN = re.compile(r"\{(?P<exit_code>SIG\w+|EXIT\(\d+\))")
SUBMITIT_JOB_STATE_PATTERN = re.compile(r"Job (?P<job_id>\S+) .*?\(state: (?P<state>\w+)", re.DOTALL)

EXTRA_BY_LAUNCHER = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise the library errors that the user can correct as ValueError. Others propagate unchanged."""
    try:
        yield
    except Exception as error:
        message = describe_error(error)
        if message is None:
            raise
        raise ValueError(message) from error


def describe_error(error: BaseException) -> str | None:
    """Return the cause of `error` and a remedy, or None if it is not a known library error."""
    if isinstance(error, InstantiationException):
        return _describe_instantiation_error(error)
    if isinstance(error, HydraException | OmegaConfBaseException):
        return _describe_composition_error(error)
    if HYDRA_GROUP_VALUE_PATTERN.match(str(error)):
        return "A config group takes the name of one of its files, as in logger=none. See --help."
    if isinstance(error, YAMLError):
        return f"A config file is not valid YAML: {' '.join(str(error).split())}"
    if isinstance(error, BrokenExecutor):
        return _describe_worker_error(error)
    # submitit is an optional dependency, so its exception classes are not imported.
    if type(error).__module__.startswith("submitit."):
        return _describe_slurm_error(error)
    return None


def _describe_composition_error(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot parse the argument {error.override!r}. Write it as key=value, and put a value with "
            """spaces, brackets or non-ASCII letters in inner quotes: "data.target='C6H6(GT)'"."""
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in EXTRA_BY_LAUNCHER:
            extra = EXTRA_BY_LAUNCHER[name]
            return f"This launcher is not installed. In the dynens repository, run: pip install '.[{extra}]'"
        if error.options:
            suggestions = get_close_matches(name, error.options, n=3, cutoff=0.5) or error.options
            return f"Unknown choice {group}={name}. Did you mean {', '.join(suggestions)}?"

    message = str(error)
    if match := HYDRA_UNKNOWN_KEY_PATTERN.match(message):
        return describe_unknown_override(match["key"])
    if match := HYDRA_MULTIPLE_VALUES_PATTERN.match(message):
        return (
            f"{match['key']} has several values. Add -m to sweep over them. "
            "Put a list in brackets, and a string with commas in inner quotes."
        )
    summary = HYDRA_DETAILS_PATTERN.split(message)[0]
    cause = None if error.__cause__ is None else describe_error(error.__cause__)
    return f"{summary}: {cause}" if cause and cause not in summary else summary


def _describe_instantiation_error(error: InstantiationException) -> str:
    cause = error.__cause__
    message = str(error)
    if match := HYDRA_UNKNOWN_TARGET_PATTERN.match(message):
        import_error = cause and (cause.__cause__ or cause)
        return (
            f"Cannot import {match['target']} ({import_error}). "
            "Name a class in an installed package, or in a module in the current directory."
        )
    if isinstance(cause, INPUT_ERRORS):
        return format_input_error(cause)

    summary = str(cause or message.splitlines()[0]).rstrip(".")
    if not summary.endswith("?"):
        summary += "."
    # The `data` group is instantiated on its own, so its errors have no full_key.
    match = HYDRA_FULL_KEY_PATTERN.search(message)
    key = match["key"] if match else "data"
    return f"{summary} Check the config of {key}."


def _describe_worker_error(error: BrokenExecutor) -> str:
    match = LOKY_EXIT_CODE_PATTERN.search(str(error))
    exit_code = f" ({match['exit_code']})" if match else ""
    return (
        f"A worker process terminated unexpectedly{exit_code}. If it ran out of memory, lower n_jobs "
        "or run fewer jobs in parallel. Finished learners are in the cache."
    )


def _describe_slurm_error(error: BaseException) -> str:
    message = str(error)
    if match := SUBMITIT_JOB_STATE_PATTERN.match(message):
        return (
            f"Slurm job {match['job_id']} ended in state {match['state']}. Its log is in the sweep's "
            ".submitit directory. The other jobs continue; `dynens compare` shows their status."
        )
    if message.startswith("sbatch"):
        reason = message.splitlines()[-1].rpartition(": ")[2]
        return (
            f"Slurm rejected the jobs: {reason}. Check hydra.launcher.partition, .account, .cpus_per_task, "
            ".mem_gb and .gpus_per_node (null for no GPU)."
        )
    return message
