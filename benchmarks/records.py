"""Benchmark records: their fields, the environment that they describe, and their JSON Lines files."""

import json
import math
import platform
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

LIBRARIES = (
    "catboost",
    "deskit",
    "deslib",
    "dynens",
    "faiss-cpu",
    "flashlib",
    "lightgbm",
    "lightning",
    "mapie",
    "numpy",
    "pandas",
    "pyarrow",
    "scikit-learn",
    "scipy",
    "torch",
)


@dataclass(frozen=True)
class Measurement:
    """The metrics of one system on one dataset, as a suite yields them.

    Attributes:
        dataset: the name of a public dataset, or the size of a synthetic one.
        system: what was measured. The names of dynens' own configurations start with "dynens".
        metrics: values by metric name. The names of durations end in "seconds".
        variant: what distinguishes several measurements of one case, such as a method or an operation.
    """

    dataset: str
    system: str
    metrics: Mapping[str, float]
    variant: str = ""

    def __str__(self) -> str:
        labels = [label for label in (self.variant, self.dataset, self.system) if label]
        values = [f"{metric}={value:.4g}" for metric, value in self.metrics.items()]
        return " | ".join([*labels, *values])


@dataclass(frozen=True)
class Record:
    """One line of a records file. `value` is None if the metric was not finite."""

    suite: str
    case: str
    variant: str
    dataset: str
    system: str
    metric: str
    value: float | None
    seed: int
    environment: dict[str, Any]
    options: dict[str, Any]


def make_records(
    measurement: Measurement,
    suite: str,
    case: str,
    seed: int,
    environment: dict[str, Any],
    options: dict[str, Any],
) -> list[Record]:
    """Return one record for each metric of `measurement`."""
    return [
        Record(
            suite=suite,
            case=case,
            variant=measurement.variant,
            dataset=measurement.dataset,
            system=measurement.system,
            metric=metric,
            value=float(value) if math.isfinite(value) else None,
            seed=seed,
            environment=environment,
            options=options,
        )
        for metric, value in measurement.metrics.items()
    ]


def append_records(path: Path, records: Iterable[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(asdict(record)) + "\n" for record in records)


def read_records(path: Path) -> list[Record]:
    records = []
    for line_number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        try:
            records.append(Record(**json.loads(line)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Line {line_number} of {path} is not a benchmark record: {error}") from error
    return records


def collect_environment(device: str) -> dict[str, Any]:
    """Describe the hardware, libraries and commit. `gpu` is None if `device` does not select a GPU."""
    import torch

    from dynens.utils.devices import choose_device

    torch_device = choose_device(device)
    installed_versions = {package.name.lower(): package.version for package in reversed([*distributions()])}
    versions = {name: installed_versions[name] for name in LIBRARIES if name in installed_versions}
    return {
        "cpu": read_cpu_name(),
        "gpu": torch.cuda.get_device_name(torch_device) if torch_device.type == "cuda" else None,
        "n_threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **versions},
        "commit": read_git_commit(),
    }


def read_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() == "model name":
                return value.strip()
    return platform.processor() or platform.machine()


def read_git_commit() -> str | None:
    """Return the commit hash, with "-dirty" if tracked files are modified, or None outside a repository."""
    if shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    process = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return process.stdout.strip() or None
