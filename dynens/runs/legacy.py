"""Recognition of the files that a marker file or run.json would list, in a directory of 0.1.0 or 0.2.0."""

from pathlib import Path
from typing import Any

from dynens.runs import files

# A signature in the first HEADER_SIZE bytes of a file, and the files that it identifies.
SIGNATURES = {
    (files.COMPARISON_CSV_FILE, b"run,status,"): [files.COMPARISON_CSV_FILE],
    (files.COMPARISON_HTML_FILE, b"dynens compare</title>"): [files.COMPARISON_HTML_FILE],
    (files.TRACEBACK_FILE, b"in attempt"): list(files.FAILURE_FILES),
}
HEADER_SIZE = 65_536

# 0.2.0 created an empty file of this name in the logger's directory.
LOGGER_MARKER_FILE = ".dynens"
TENSORBOARD_PATTERN = "events.out.tfevents.*"
# During a rerun and after a failed one, 0.2.0 kept metrics.json under this name.
RENAMED_METRICS_FILE = "metrics.json.old"


def find_legacy_files(directory: Path) -> list[str]:
    """Return the names of the failure, comparison and logger files in `directory` that dynens wrote."""
    names = list(files.LOGGER_FILES) if has_empty_marker(directory) else []
    for (name, signature), identified_names in SIGNATURES.items():
        if signature in _read_header(directory / name):
            names += identified_names
    return names


def find_legacy_run_files(run_directory: Path, record: dict[str, Any]) -> list[str]:
    """Return the config, curves and renamed metrics of the run whose run.json has the content `record`."""
    names = [] if (run_directory / files.METRICS_FILE).exists() else [RENAMED_METRICS_FILE]
    logger_name = (record.get("config", {}).get("logger") or {}).get("name")
    if logger_name:
        event_filenames = [path.name for path in (run_directory / logger_name).glob(TENSORBOARD_PATTERN)]
        filenames = [*files.LOGGER_FILES, LOGGER_MARKER_FILE, *event_filenames]
        names += [f"{logger_name}/{filename}" for filename in filenames]
    if "config" in record:
        names += files.CONFIG_PATHS
    return names


def has_empty_marker(directory: Path) -> bool:
    """Return whether `directory` has the empty marker file with which 0.2.0 marked a logger's directory."""
    marker_path = directory / LOGGER_MARKER_FILE
    return marker_path.is_file() and marker_path.stat().st_size == 0


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(HEADER_SIZE)
