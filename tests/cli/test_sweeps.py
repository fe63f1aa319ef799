"""Tests of sweeps with the real launchers, and of runs that are killed."""

import atexit
import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from dynens import DynamicEnsembleClassifier, cli
from dynens.cli import job, processes
from dynens.runs.status import find_jobs
from dynens.runs.sweep import Run
from tests.cuda.emulator import Emulator

LEARNER_SOURCE = '''
import os, signal, sys, time
from pathlib import Path
from sklearn.naive_bayes import GaussianNB

class FaultyLearner(GaussianNB):
    """Logs each fit to `fits`. From the fit numbered in `block_at`, it blocks until that file is deleted."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def fit(self, X, y):
        if self.fault == "raise":
            raise RuntimeError("injected failure")
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exit":
            sys.exit(0)
        with open("fits", "a") as file:
            print(os.getpid(), file=file)
        block_path = Path("block_at")
        if block_path.exists() and len(Path("fits").read_text().split()) >= int(block_path.read_text()):
            Path("blocked").touch()
            while block_path.exists():
                time.sleep(0.05)
        return super().fit(X, y)
'''
POOL_CONFIG = """
learners:
  custom: {_target_: custom_learners.FaultyLearner, fault: null}
  mlp: {_target_: sklearn.neural_network.MLPClassifier, max_iter: 200, tol: 1}
"""
BASE_ARGUMENTS = ["--config-dir=conf", "pool=custom", "data=breast_cancer", "cv=2", "cache_dir=cache"]

# Each learner is fitted on two folds, and then on all the training rows.
FITS_PER_SPLIT = 3

# Each command runs in its own process, forked from a server that has already done the imports.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    [__name__, "torch._dynamo", "dynens.cli.train", "dynens.runs.evaluate", "dynens.report.terminal"]
)


def create_workspace(directory):
    """Write a user's pool config and learner module to `directory`, and return it."""
    (directory / "conf/pool").mkdir(parents=True)
    (directory / "conf/pool/custom.yaml").write_text(POOL_CONFIG)
    (directory / "custom_learners.py").write_text(LEARNER_SOURCE)
    return directory


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path)


def run_in_forked_process(workspace, arguments, setup):
    """Run `dynens train` as if it were a new interpreter, with its output redirected to files."""
    # Otherwise the first collection copies every page of the imported modules, which takes a second.
    gc.freeze()
    os.setsid()
    os.chdir(workspace)
    for descriptor, name in enumerate(["stdout", "stderr"], start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["dynens", "train", *arguments]
    if setup is not None:
        setup()
    try:
        cli.main()
    finally:
        # multiprocessing skips these shutdown steps of the interpreter, in which joblib stops its workers.
        threading._shutdown()
        atexit._run_exitfuncs()


def start_train(workspace, *arguments, base_arguments=BASE_ARGUMENTS, setup=None):
    """Start `dynens train` in a new process, which calls `setup` first, and return that process."""
    process = FORKSERVER.Process(
        target=run_in_forked_process, args=(workspace, [*base_arguments, *arguments], setup)
    )
    process.start()
    return process


def run_train(workspace, *arguments, **options):
    """Run `dynens train` to completion, and return its `returncode`, `stdout` and `stderr`."""
    process = start_train(workspace, *arguments, **options)
    process.join()
    return SimpleNamespace(
        returncode=process.exitcode,
        stdout=(workspace / "stdout").read_text(),
        stderr=(workspace / "stderr").read_text(),
    )


def read_scores(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())["models"]


def count_fits(workspace):
    return len((workspace / "fits").read_text().split())


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read_job_states(sweep_directory):
    return [sweep_job.state for sweep_job in find_jobs(sweep_directory)]


@pytest.mark.slow
def test_parallel_jobs_share_fits_and_match_single_runs(workspace):
    launcher_arguments = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep"]
    overrides = ["model=loss_predictor,ola", "seed=0,1", "trainer.max_epochs=2"]
    result = run_train(workspace, *launcher_arguments, *overrides)
    assert (result.returncode, result.stderr) == (0, "")
    assert "4 of 4 jobs finished" in result.stdout
    assert count_fits(workspace) == 2 * FITS_PER_SPLIT

    single_run_overrides = [
        "seed=1",
        "n_jobs=1",
        "cache_dir=null",
        "trainer.max_epochs=2",
        "hydra.run.dir=run",
    ]
    for job_index, method in [(1, "loss_predictor"), (3, "ola")]:
        run_train(workspace, f"model={method}", *single_run_overrides)
        assert read_scores(workspace / "run") == read_scores(workspace / f"sweep/{job_index}")


def test_failed_or_crashed_job_does_not_stop_the_sweep(workspace):
    faults = "pool.learners.custom.fault=crash,raise,null"
    result = run_train(workspace, "-m", "model=mean", faults, "n_jobs=1", "hydra.sweep.dir=sweep")
    assert result.returncode == 1
    assert read_job_states(workspace / "sweep") == ["failed", "failed", "finished"]
    crash_message = "A worker process terminated unexpectedly (SIGKILL)"
    assert f"sweep/0 (pool.learners.custom.fault=crash): failed. {crash_message}" in result.stderr
    assert (
        "sweep/1 (pool.learners.custom.fault=raise): failed. Learner 'custom' failed to fit" in result.stderr
    )
    assert "Traceback" not in result.stderr


def stop_blocked_run(workspace, process, signal_number):
    """Signal `process` once a learner blocks, wait until it and its workers exit, and return the workers."""
    wait_until(lambda: (workspace / "blocked").exists() or not process.is_alive())
    assert process.is_alive(), (workspace / "stderr").read_text()
    workers = psutil.Process(process.pid).children(recursive=True)
    if signal_number == signal.SIGINT:
        # Ctrl-C signals the whole process group.
        os.killpg(process.pid, signal_number)
    else:
        os.kill(process.pid, signal_number)
    process.join()
    wait_until(lambda: not any(map(is_alive, workers)), timeout_seconds=20)
    for name in ("block_at", "blocked"):
        (workspace / name).unlink()
    assert process.exitcode != 0
    return workers


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.slow
def test_killed_run_is_unfinished_and_its_workers_exit(workspace, signal_number):
    run_directory = workspace / "run"
    previous_files = ("run.json", "metrics.json")
    previous_content = '{"versions": {"dynens": "0.2.0"}, "data_hash": "0"}'
    run_directory.mkdir()
    for name in previous_files:
        (run_directory / name).write_text(previous_content)
    (workspace / "block_at").write_text("1")

    process = start_train(workspace, "model=mean", "n_jobs=2", "hydra.run.dir=run")
    workers = stop_blocked_run(workspace, process, signal_number)

    assert len(workers) >= 2
    assert read_job_states(run_directory) == ["unfinished"]
    assert (run_directory / "metrics.json").read_text() == previous_content
    assert (workspace / "stderr").read_text() == ""


def test_killed_sweep_reports_the_status_of_every_job(workspace):
    process = start_train(workspace, "-m", "model=mean", "seed=0,1,2", "hydra.sweep.dir=sweep")
    wait_until((workspace / "sweep/0/job.json").exists)
    process.kill()
    process.join()
    states = [(sweep_job.distinct_overrides, sweep_job.state) for sweep_job in find_jobs(workspace / "sweep")]
    assert states == [("seed=0", "unfinished"), ("seed=1", "not started"), ("seed=2", "not started")]


def test_run_resumes_from_its_finished_splits(workspace):
    overrides = ["model=ola", "eval=kfold", "eval.folds=3", "refit=false", "n_jobs=1", "cache_dir=null"]
    # Block in the third split.
    (workspace / "block_at").write_text(str(2 * FITS_PER_SPLIT + 1))
    stop_blocked_run(workspace, start_train(workspace, *overrides, "hydra.run.dir=run"), signal.SIGKILL)

    result = run_train(workspace, *overrides, "hydra.run.dir=run")

    assert f"Learners: {2 * FITS_PER_SPLIT} fitted, 0 from the cache." in result.stdout
    assert not (workspace / "run/.splits").exists()
    run_train(workspace, *overrides, "hydra.run.dir=uninterrupted")
    assert read_scores(workspace / "run") == read_scores(workspace / "uninterrupted")


def install_kill_in_report_writer():
    from dynens.runs import run_directory

    run_directory.write_report = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_run_killed_while_writing_results_can_be_repeated(workspace):
    overrides = ["model=mean", "n_jobs=1", "hydra.run.dir=run"]
    run_train(workspace, *overrides, setup=install_kill_in_report_writer)
    assert not (workspace / "run/predictions.csv").exists()
    assert read_job_states(workspace / "run") == ["unfinished"]
    assert run_train(workspace, *overrides).returncode == 0


def install_sigterm_in_training():
    from dynens.fusion.training import EarlyStoppingModule

    EarlyStoppingModule.on_train_epoch_start = lambda _: os.kill(os.getpid(), signal.SIGTERM)


def test_stopped_run_has_a_nonzero_exit_status(workspace):
    overrides = ["model=loss_predictor", "n_jobs=1", "hydra.run.dir=terminated"]
    result = run_train(workspace, *overrides, setup=install_sigterm_in_training)
    assert result.returncode == -signal.SIGTERM
    result = run_train(workspace, "pool.learners.custom.fault=exit", "n_jobs=1", "hydra.run.dir=exited")
    assert result.returncode == 1
    assert not list(workspace.glob("*/metrics.json"))


def test_run_is_reproduced_from_its_saved_config(workspace):
    run_train(workspace, "model=ola", "seed=3", "n_jobs=1", "hydra.run.dir=run")
    record = json.loads((workspace / "run/run.json").read_text())
    assert record["device"] == "cpu"
    assert record["versions"]["numpy"] == np.__version__
    assert record["config"]["seed"] == 3

    arguments = ["--config-dir=run/.hydra", "--config-name=config", "hydra.run.dir=repeated"]
    result = run_train(workspace, *arguments, base_arguments=[])

    assert f"Learners: {FITS_PER_SPLIT} fitted, {FITS_PER_SPLIT} from the cache." in result.stdout
    assert read_scores(workspace / "repeated") == read_scores(workspace / "run")


def test_tuning_does_not_use_the_test_rows(workspace):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"]).eval("y = a + b > 0")
    table.to_csv(workspace / "table.csv", index=False)
    overrides = ["data=file", "data.path=table.csv", "data.target=y", "model=ola", "n_jobs=1"]
    run_train(workspace, *overrides, "hydra.run.dir=final")
    run_train(workspace, *overrides, "tune=true", "hydra.run.dir=before")

    test_indices = pd.read_csv(workspace / "final/predictions.csv")["row"]
    table.loc[test_indices, ["a", "b"]] *= -100
    table.to_csv(workspace / "table.csv", index=False)
    run_train(workspace, *overrides, "tune=true", "hydra.run.dir=after")

    assert read_scores(workspace / "after") == read_scores(workspace / "before")
    assert read_scores(workspace / "before") != read_scores(workspace / "final")


def install_score_recorder():
    from dynens.cli.sweep import SweepCallback

    def on_job_end(self, job_return, **_):
        Path("score").write_text(str(job_return.return_value))

    SweepCallback.on_job_end = on_job_end


def test_job_returns_the_methods_score_to_hydra(workspace):
    overrides = ["model=ola", "tune=true", "metric=auc", "n_jobs=1", "hydra.run.dir=run"]
    run_train(workspace, *overrides, setup=install_score_recorder)
    assert float((workspace / "score").read_text()) == read_scores(workspace / "run")["ola"]["auc"]["mean"]


def clear_executable_path():
    os.environ["PATH"] = ""


def remove_launcher_plugins():
    from hydra.core.plugins import Plugins

    # Loading the plugins registers their launchers' configs.
    Plugins.instance()
    for name in ("joblib", "submitit_slurm"):
        del ConfigStore.instance().repo["hydra"]["launcher"][f"{name}.yaml"]


@pytest.mark.parametrize(
    ("arguments", "setup", "message"),
    [
        ("-m hydra/launcher=slurm", clear_executable_path, "sbatch and srun are not on the PATH"),
        ("-m hydra/launcher=slurm", remove_launcher_plugins, "pip install '.[slurm]'"),
        ("-m hydra/launcher=joblib", remove_launcher_plugins, "pip install '.[joblib]'"),
        ("trainer.devices=2", None, "run a sweep (-m)"),
        ("~pool.learners", None, "needs the key `learners`"),
        ("seed=0,1", None, "Add -m"),
        ("seed=abc", None, "seed must be a non-negative integer"),
        ("model=olaa", None, "Did you mean ola"),
        ("model=ola +model.kk=3", None, "'kk'. Did you mean 'k'? Check the config of model."),
        ("pool.learners.custom._target_=missing.Learner", None, "No module named 'missing'"),
        ("hydra.run.dir=custom_learners.py/run", None, "Set hydra.run.dir"),
    ],
)
def test_invalid_arguments_print_a_one_line_error(workspace, arguments, setup, message):
    result = run_train(workspace, *arguments.split(), setup=setup)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_config_of_0_1_0_without_bounds_runs_and_compares_equal(workspace):
    run_train(workspace, "model=mean", "n_jobs=1", "hydra.run.dir=runs/new")
    run_train(workspace, "model=mean", "n_jobs=1", "~bounds", "hydra.run.dir=runs/old")
    old_run = Run.from_directory(workspace / "runs/old")
    new_run = Run.from_directory(workspace / "runs/new")
    assert old_run.params == new_run.params


def test_help_lists_every_config_key(workspace):
    config = OmegaConf.load(Path(__file__).parents[2] / "conf/train.yaml")
    help_text = run_train(workspace, "--help").stdout
    assert all(f"\n  {key}" in help_text for key in config if key != "defaults")


@pytest.mark.parametrize(
    ("n_concurrent_jobs", "slurm_cpus", "expected_cores"), [(1, "", 16), (3, "", 5), (40, "", 1), (1, "4", 4)]
)
def test_cores_are_divided_among_jobs(monkeypatch, n_concurrent_jobs, slurm_cpus, expected_cores):
    monkeypatch.setattr(processes, "cpu_count", lambda: 16)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm_cpus)
    assert processes.ResourceAllocation(n_concurrent_jobs).count_cores() == expected_cores


def report_gpu_index(sweep_directory, gpu_indices, barrier):
    allocation = processes.ResourceAllocation(4, sweep_directory)
    with Emulator().activate(), job.limit_resources(DynamicEnsembleClassifier(), allocation, n_threads=1):
        gpu_indices.put(torch.cuda.current_device())
        barrier.wait()


def test_concurrent_jobs_are_distributed_over_the_gpus(tmp_path):
    gpu_indices = FORKSERVER.Queue()
    barrier = FORKSERVER.Barrier(4)
    workers = [
        FORKSERVER.Process(target=report_gpu_index, args=(tmp_path, gpu_indices, barrier)) for _ in range(4)
    ]
    for worker in workers:
        worker.start()
    assert sorted(gpu_indices.get(timeout=120) for _ in workers) == [0, 0, 1, 1]
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
