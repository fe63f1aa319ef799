"""Which files in a directory dynens wrote, and may therefore overwrite. Any other file is the user's.

The results, the config and a sweep's files are identified by a record that names dynens, and run.json lists a
run's curves. For the other files, one marker file has the content `{"files": {name: checksum or null}}`.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from dynens.runs import files
from dynens.runs.legacy import find_legacy_files, find_legacy_run_files, has_empty_marker
from dynens.utils.files import read_json
from dynens.utils.transaction import is_relative_name

MARKER_FILE = ".dynens"

# Users often give their own files these names, so dynens owns one only while its checksum is unchanged.
CHECKSUMMED_FILES = (*files.FAILURE_FILES, *files.COMPARISON_FILES)


def is_owned(directory: Path, name: str) -> bool:
    """Return whether dynens wrote the file at the relative path `name` in `directory`."""
    if name in list_run_files(directory):
        return True
    path = directory / name
    if path.name in files.CONFIG_FILENAMES:
        configs = (_read_yaml(path.with_name(filename)) for filename in files.CONFIG_FILENAMES)
        return any(_has_target(config, "dynens.") for config in configs)
    if name in (files.SWEEP_FILE, files.JOB_FILE):
        return bool(files.read_sweep_record(directory / name))
    if name == files.MULTIRUN_FILE:
        return _has_target(_read_yaml(directory / name), "dynens.cli.")
    checksums = _read_marker(path.parent)
    return path.name in checksums and checksums[path.name] == _compute_checksum(path.parent, path.name)


def list_run_files(run_directory: Path) -> list[str]:
    """Return the relative paths of the run's files, without the model's. Some may not exist."""
    record = files.read_run_record(run_directory)
    names = list(files.RESULT_FILES) if record else []
    if "files" in record:
        names += record["files"]
    elif record:
        names += find_legacy_run_files(run_directory, record)
    # A first run that failed has only its config. A user's own Hydra application has no such target.
    if _has_target(_read_yaml(run_directory / files.CONFIG_DIRECTORY / "hydra.yaml"), "dynens.cli."):
        names += files.CONFIG_PATHS
    return list(filter(is_relative_name, names))


def mark_files(directory: Path, names: Iterable[str]) -> None:
    """Add `names` to the marker file of `directory`. CHECKSUMMED_FILES must be written first."""
    marker_path = directory / MARKER_FILE
    if marker_path.exists() and not has_empty_marker(directory) and "files" not in read_json(marker_path):
        return  # the user's own file has this name
    checksums = _read_marker(directory) | {name: _compute_checksum(directory, name) for name in names}
    files.write_json(marker_path, {"files": checksums})


def find_user_file(directory: Path, names: Iterable[str]) -> Path | None:
    """Return the first of the files `names` that exists in `directory` and that dynens does not own."""
    for name in names:
        if (directory / name).exists() and not is_owned(directory, name):
            return directory / name
    return None


def check_overwrite(directory: Path, names: Iterable[str]) -> None:
    """Raise ValueError if writing the files `names` in `directory` would overwrite a file of the user's."""
    path = find_user_file(directory, names)
    if path is not None:
        raise ValueError(
            f"{path} would be overwritten, and dynens did not write it. Choose another output directory."
        )


def _read_marker(directory: Path) -> dict[str, str | None]:
    marker = read_json(directory / MARKER_FILE)
    if "files" in marker:
        return marker["files"]
    return {name: _compute_checksum(directory, name) for name in find_legacy_files(directory)}


def _compute_checksum(directory: Path, name: str) -> str | None:
    path = directory / name
    if name not in CHECKSUMMED_FILES or not path.is_file():
        return None
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _has_target(config: Any, prefix: str) -> bool:
    """Return whether any `_target_` in the nested `config` starts with `prefix`."""
    if not isinstance(config, dict):
        return False
    if str(config.get("_target_")).startswith(prefix):
        return True
    return any(_has_target(value, prefix) for value in config.values())


def _read_yaml(path: Path) -> Any:
    """Return the content of `path`, or None if there is no such file or it is not valid YAML."""
    if not path.is_file():
        return None
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError, ValueError:
        return None
