"""Tests against a running Slurm whose nodes can access the temporary directory. Skipped if there is none."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.test_sweeps import (
    FITS_PER_SPLIT,
    count_fits,
    create_workspace,
    read_job_states,
    read_scores,
    run_train,
    start_train,
    wait_until,
)

SLURM_ARGUMENTS = ["-m", "hydra/launcher=slurm", "hydra.sweep.dir=sweep"]


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe_job(job_id):
    return run_slurm_command("scontrol", "show", "job", job_id)


@pytest.fixture
def workspace(tmp_path):
    is_configured = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).exists()
    if not (is_configured and shutil.which("sbatch")) or subprocess.run(["scontrol", "ping"]).returncode:
        pytest.skip("needs a running Slurm")
    return create_workspace(tmp_path)


def test_requeued_job_resumes_and_matches_a_local_run(workspace):
    overrides = ["model=loss_predictor", "trainer.max_epochs=2", "eval=kfold", "eval.folds=2", "refit=false"]
    # Block after the first split and one fold of the second.
    (workspace / "block_at").write_text(str(FITS_PER_SPLIT + 2))
    process = start_train(workspace, *SLURM_ARGUMENTS, *overrides, "pool.learners.custom.fault=null,raise")
    wait_until((workspace / "blocked").exists)
    (job_id,) = [path.name for path in (workspace / "sweep/.submitit").glob("*_0")]
    assert "gpu:1" in describe_job(job_id).replace("gpu=", "gpu:")

    # These are the signals of a preemption.
    run_slurm_command("scancel", "--signal=TERM", job_id)
    run_slurm_command("scancel", "--signal=USR2", job_id)
    wait_until(lambda: "Restarts=1" in describe_job(job_id))
    wait_until(lambda: "JobState=PENDING" in describe_job(job_id))
    (workspace / "block_at").unlink()
    run_slurm_command("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    process.join()

    assert process.exitcode == 1
    assert "injected failure" in (workspace / "stderr").read_text()
    assert read_job_states(workspace / "sweep") == ["finished", "failed"]
    wait_until(lambda: "JobState=FAILED" in describe_job(job_id.replace("_0", "_1")))
    assert "Traceback" not in "".join(path.read_text() for path in workspace.glob("sweep/.submitit/*/*.err"))
    # Only the interrupted fit started twice.
    assert count_fits(workspace) == 2 * FITS_PER_SPLIT + 1
    assert json.loads((workspace / "sweep/0/run.json").read_text())["fits"] == {"fitted": 4, "cached": 2}
    run_train(workspace, *overrides, "n_jobs=1", "cache_dir=null", "hydra.run.dir=local")
    assert read_scores(workspace / "sweep/0") == read_scores(workspace / "local")


def test_rejected_submission_names_the_launcher_keys(workspace):
    result = run_train(workspace, *SLURM_ARGUMENTS, "hydra.launcher.partition=no_such_partition")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    expected = "error: Slurm rejected the jobs: Invalid partition name specified. Check hydra.launcher"
    assert expected in result.stderr


def test_slurm_launcher_requires_multirun(workspace):
    result = run_train(workspace, "hydra/launcher=slurm")
    assert result.returncode == 1
    assert result.stderr == "error: hydra/launcher=slurm requires -m, even for a single job. Add it.\n"
