"""The names of the files in run and sweep directories, and JSON input and output for them."""

import json
from pathlib import Path
from typing import Any

from dynens.utils.files import open_atomic, read_json
from dynens.utils.transaction import get_committed_path

# In a run directory.
RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.csv"
REPORT_FILE = "report.html"
RESULT_FILES = (PREDICTIONS_FILE, REPORT_FILE, METRICS_FILE, RUN_FILE)
# Followed by a number: a model that a run without a model has outdated.
PREVIOUS_MODEL_PREFIX = "previous-model-"

# Added to a run directory by the command line.
JOB_FILE = "job.json"
ERROR_FILE = "error.txt"
TRACEBACK_FILE = "traceback.txt"
FAILURE_FILES = (ERROR_FILE, TRACEBACK_FILE)
CONFIG_DIRECTORY = ".hydra"
CONFIG_FILENAMES = ("config.yaml", "hydra.yaml", "overrides.yaml")
CONFIG_PATHS = tuple(f"{CONFIG_DIRECTORY}/{filename}" for filename in CONFIG_FILENAMES)

# In the logger's directory.
LOGGER_FILES = ("metrics.csv", "hparams.yaml")

# In a sweep directory.
SWEEP_FILE = "sweep.json"
MULTIRUN_FILE = "multirun.yaml"

# In the output directory of `dynens compare`.
COMPARISON_CSV_FILE = "results.csv"
COMPARISON_HTML_FILE = "compare.html"
COMPARISON_FILES = (COMPARISON_CSV_FILE, COMPARISON_HTML_FILE)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, creating the parent directories."""
    text = json.dumps(content, indent=1, ensure_ascii=False, default=str)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        file.write(text.encode(errors="backslashreplace") + b"\n")


def read_sweep_record(path: Path) -> dict[str, Any]:
    """Return the content of a sweep.json or job.json, or an empty dict if it has no sweep ID."""
    record = read_json(path)
    return record if "sweep" in record else {}


def read_run_record(run_directory: Path) -> dict[str, Any]:
    """Return the content of the directory's run.json, or an empty dict if dynens did not write it."""
    record = read_json(get_committed_path(run_directory / RUN_FILE))
    versions = record.get("versions")
    return record if isinstance(versions, dict) and "dynens" in versions and "data_hash" in record else {}
