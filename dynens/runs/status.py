"""The status of a sweep's jobs. It is read from files, because a process may be killed before it reports.

SWEEP/sweep.json        the planned jobs
SWEEP/0/job.json        job 0 started
SWEEP/0/error.txt       job 0 failed; contains the error message
SWEEP/0/metrics.json    job 0 finished, unless a later transaction on its directory is pending
"""

from dataclasses import dataclass, field
from pathlib import Path

from dynens.runs import files
from dynens.utils.transaction import TRANSACTION_DIRECTORY, DirectoryTransaction

FINISHED = "finished"
FAILED = "failed"
UNFINISHED = "unfinished"
NOT_STARTED = "not started"
DAMAGED = "damaged"

# A directory that contains any of these is a job's.
JOB_ENTRY_NAMES = (files.CONFIG_DIRECTORY, files.JOB_FILE, files.METRICS_FILE, TRANSACTION_DIRECTORY)


@dataclass
class Job:
    """The status of one run.

    Attributes:
        state: FINISHED, FAILED, UNFINISHED, NOT_STARTED, or DAMAGED if its results cannot be read.
        cause: why the job has no results.
        sweep_id: distinguishes its sweep from an earlier one in the same directory.
        index: its position in the sweep.
        distinct_overrides: those that distinguish it from the other jobs of its sweep, joined by spaces.
    """

    directory: Path
    state: str
    cause: str = ""
    overrides: list[str] = field(default_factory=list)
    sweep_id: str = ""
    index: int | None = None
    distinct_overrides: str = ""

    def __str__(self) -> str:
        label = (
            f"{self.directory} ({self.distinct_overrides})"
            if self.distinct_overrides
            else str(self.directory)
        )
        return f"{label}: {self.state}. {self.cause}".rstrip()


def find_jobs(root: Path) -> list[Job]:
    """Return every job at or below `root`, including those that a sweep planned but did not start."""
    directories = {path.parent for name in JOB_ENTRY_NAMES for path in root.rglob(name)}
    jobs = [_read_job(directory) for directory in directories if not _is_staged(directory)]
    jobs += _find_unstarted_jobs(root, jobs)
    _set_distinct_overrides(jobs)
    return sorted(jobs, key=lambda job: (job.directory.parent, job.index or 0, job.directory))


def _is_staged(directory: Path) -> bool:
    return TRANSACTION_DIRECTORY in directory.parts


def _read_job(directory: Path) -> Job:
    error_path = directory / files.ERROR_FILE
    transaction = DirectoryTransaction(directory)
    has_results = transaction.get_committed_path(files.METRICS_FILE).exists()
    if has_results and not transaction.is_pending():
        job = Job(directory, FINISHED)
    elif error_path.exists():
        message = error_path.read_text(encoding="utf-8", errors="replace")
        job = Job(directory, FAILED, " ".join(message.split()))
    else:
        job = Job(directory, UNFINISHED, "The job was killed or is still running.")
        # Only the command line writes an error file.
        if not (directory / files.CONFIG_DIRECTORY).exists() and not (directory / files.JOB_FILE).exists():
            job.cause += " In Python, it may also have raised an exception."
    if has_results and job.state != FINISHED:
        job.cause += " The results in its directory are those of the previous run."

    record = files.read_sweep_record(directory / files.JOB_FILE)
    job.overrides = record.get("overrides", [])
    job.sweep_id = record.get("sweep", "")
    job.index = record.get("number")
    return job


def _find_unstarted_jobs(root: Path, started_jobs: list[Job]) -> list[Job]:
    started_keys = {(job.sweep_id, job.index) for job in started_jobs}
    jobs = []
    for path in root.rglob(files.SWEEP_FILE):
        record = files.read_sweep_record(path)
        for index, overrides in enumerate(record.get("jobs", [])):
            sweep_id = record["sweep"]
            if (sweep_id, index) not in started_keys:
                directory = path.parent / str(index)
                jobs.append(Job(directory, NOT_STARTED, overrides=overrides, sweep_id=sweep_id, index=index))
    return jobs


def _set_distinct_overrides(jobs: list[Job]) -> None:
    """Label each job with the overrides that not all jobs of its sweep have, or else with all of them."""
    common_overrides: dict[str, set[str]] = {}
    for job in jobs:
        common_overrides.setdefault(job.sweep_id, set(job.overrides)).intersection_update(job.overrides)
    for job in jobs:
        distinct = [override for override in job.overrides if override not in common_overrides[job.sweep_id]]
        job.distinct_overrides = " ".join(distinct or job.overrides)
