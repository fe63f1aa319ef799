"""A run directory holds one whole run, after a kill or an OSError at any step of a rerun."""

import errno
import io
import json
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from itertools import count, dropwhile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import dynens
from dynens import DynamicEnsembleRegressor, cli, evaluate
from dynens.cli.run_state import check_input_paths
from dynens.evaluation import Protocol
from dynens.runs.status import find_jobs
from dynens.utils.transaction import DirectoryTransaction, open_transaction

MUTATING_FUNCTIONS = ("replace", "rename", "unlink", "mkdir", "rmdir", "chmod", "fsync")
USER_FILES = {"notes.txt": b"notes", "model/notes.txt": b"notes", "metrics.json.old": b"backup"}
OLD_FILES = {"metrics.json": b"old", "report.html": b"old", "model/old": b"old", "curves/old": b"old"}
NEW_FILES = {"metrics.json": b"new", "report.html": b"new", "model/new": b"new", "logs/a/new": b"new"}

RNG = np.random.default_rng(0)
Y = RNG.normal(size=80)
OUTPUTS = pd.DataFrame({"a": RNG.normal(Y, 0.2), "b": RNG.normal(Y, 1)})
TRAIN_OVERRIDES = ["data.rows=120", "model=loss_predictor", "trainer.max_epochs=1", "cv=2", "n_jobs=1"]


@contextmanager
def intercept_writes(callback):
    """Call `callback` before each operation that modifies the file system, apart from its own."""
    is_in_callback = False

    def wrap_function(function):
        def call_function(*args, **kwargs):
            nonlocal is_in_callback
            mode = str(args[1:2]) + kwargs.get("mode", "") if function.__name__ == "open" else "w"
            if "w" in mode and not is_in_callback:
                is_in_callback = True
                try:
                    callback()
                finally:
                    is_in_callback = False
            return function(*args, **kwargs)

        return call_function

    wrappers = {name: wrap_function(getattr(os, name)) for name in MUTATING_FUNCTIONS}
    with mock.patch.multiple(os, **wrappers), mock.patch.object(io, "open", wrap_function(io.open)):
        yield


def iter_failed_states(directory, rerun, is_persistent):
    """Yield a copy of `directory` for each step of `rerun`, after that step has raised OSError."""
    for failing_step in count():
        copy = shutil.copytree(directory, directory.with_name(f"failed-{failing_step}"))
        steps = count()

        def raise_at_step(steps=steps, failing_step=failing_step):
            step = next(steps)
            if step == failing_step or (is_persistent and step > failing_step):
                raise OSError(errno.ENOSPC, "No space left on device")

        with intercept_writes(raise_at_step), suppress(OSError, SystemExit):
            rerun(copy)
        yield copy
        if next(steps) <= failing_step:
            return


def list_killed_states(directory, rerun):
    """Run `rerun`, and return a copy of each state in which a SIGKILL could have left `directory`."""
    copies = []
    states = []

    def copy_directory():
        state = read_files(directory, include_internal=True)
        if state not in states:
            states.append(state)
            copies.append(shutil.copytree(directory, f"{directory}-killed-{len(copies)}"))

    with intercept_writes(copy_directory):
        rerun(directory)
    return list(map(Path, copies))


def write_files(directory, content_by_name):
    for name, content in content_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def read_files(directory, include_internal=False):
    names = [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]
    names = [name for name in names if include_internal or ".dynens" not in name]
    return {name: (directory / name).read_bytes() for name in names}


def replace_files(directory):
    with open_transaction(directory) as transaction:
        write_files(transaction.staging_directory, NEW_FILES)
        transaction.commit_files(OLD_FILES, "metrics.json")


def recover_directory(directory):
    with open_transaction(directory):
        pass


def assert_one_version(directory, old_files, new_files):
    """Assert that the visible files belong to one version, and return the version that is committed."""
    visible_files = read_files(directory)
    assert visible_files.items() <= old_files.items() or visible_files.items() <= new_files.items()
    assert visible_files.items() >= USER_FILES.items()
    if "metrics.json" in visible_files:
        assert visible_files in (old_files, new_files)

    paths = {name: DirectoryTransaction(directory).get_committed_path(name) for name in old_files | new_files}
    committed_files = {name: path.read_bytes() for name, path in paths.items() if path.exists()}
    assert committed_files == (new_files if visible_files == new_files else old_files)
    return committed_files


def evaluate_model(directory, seed=0, **options):
    model = DynamicEnsembleRegressor("precomputed", "mean", random_state=seed)
    return evaluate(model, None, Y, OUTPUTS, folder=directory, **options)


def run_train(directory, *overrides):
    arguments = ["dynens", "train", *TRAIN_OVERRIDES, "cache_dir=null", f"hydra.run.dir={directory}"]
    with mock.patch.object(sys, "argv", [*arguments, *overrides]), mock.patch.dict(os.environ):
        cli.main()


@pytest.fixture
def old_directory(tmp_path):
    write_files(tmp_path / "run", OLD_FILES | USER_FILES)
    return tmp_path / "run"


def test_kill_at_each_step_of_a_commit_and_of_its_recovery_leaves_one_version(old_directory):
    versions = (OLD_FILES | USER_FILES, NEW_FILES | USER_FILES)
    killed_directories = list_killed_states(old_directory, replace_files)
    assert len(killed_directories) > len(OLD_FILES) + len(NEW_FILES)
    for directory in killed_directories:
        expected = assert_one_version(directory, *versions)
        for recovering_directory in list_killed_states(directory, recover_directory):
            assert assert_one_version(recovering_directory, *versions) == expected
            recover_directory(recovering_directory)
            assert read_files(recovering_directory, include_internal=True) == expected


@pytest.mark.parametrize("is_persistent", [False, True])
def test_os_error_at_each_step_of_a_commit_leaves_one_version(old_directory, is_persistent):
    for directory in iter_failed_states(old_directory, replace_files, is_persistent):
        expected = assert_one_version(directory, OLD_FILES | USER_FILES, NEW_FILES | USER_FILES)
        assert is_persistent or read_files(directory) == expected
        recover_directory(directory)
        assert read_files(directory, include_internal=True) == expected


def test_commit_keeps_file_permissions(old_directory):
    (old_directory / "report.html").chmod(0o600)
    replace_files(old_directory)
    assert (old_directory / "report.html").stat().st_mode & 0o777 == 0o600


def test_second_transaction_is_rejected_and_leaves_the_staged_files(tmp_path):
    with open_transaction(tmp_path) as transaction:
        write_files(transaction.staging_directory, NEW_FILES)
        with pytest.raises(ValueError, match="Another run is writing"):
            evaluate_model(tmp_path)
        assert transaction.list_staged_names() == sorted(NEW_FILES)


@pytest.mark.parametrize(
    "run",
    [
        evaluate_model,
        pytest.param(lambda directory, seed: run_train(directory, f"seed={seed}"), marks=pytest.mark.slow),
    ],
    ids=["evaluate", "train"],
)
def test_kill_at_each_step_of_a_rerun_leaves_one_run(tmp_path, run):
    run_directory = tmp_path / "run"
    run(run_directory, 0)
    write_files(run_directory, USER_FILES)
    old_files = read_files(run_directory)
    killed_directories = list_killed_states(run_directory, lambda directory: run(directory, 1))
    new_files = read_files(run_directory)

    # The first copies precede the start of the transaction.
    started_directories = list(
        dropwhile(lambda path: not DirectoryTransaction(path).is_pending(), killed_directories)
    )
    assert len(started_directories) > len(old_files)
    for directory in started_directories:
        is_new = assert_one_version(directory, old_files, new_files) == new_files
        files_before_reading = read_files(directory, include_internal=True)
        assert dynens.load(directory).random_state == int(is_new)
        assert [job.state for job in find_jobs(directory)] == ["finished" if is_new else "unfinished"]
        assert read_files(directory, include_internal=True) == files_before_reading


@pytest.mark.slow
@pytest.mark.parametrize("is_persistent", [False, True])
def test_os_error_at_each_step_of_a_rerun_leaves_one_run(tmp_path, is_persistent):
    run_directory = tmp_path / "run"
    evaluate_model(run_directory, 0)
    old_files = read_files(run_directory)
    new_predictions = evaluate_model(None, 1).predictions

    for directory in iter_failed_states(run_directory, lambda copy: evaluate_model(copy, 1), is_persistent):
        seed = dynens.load(directory).random_state
        if is_persistent:
            recover_directory(directory)
        visible_files = read_files(directory)
        if seed == 0:
            assert visible_files == old_files
        else:
            assert len(visible_files) == len(old_files)
            assert all(visible_files[name] != old_files[name] for name in ("metrics.json", "report.html"))
            assert pd.read_csv(directory / "predictions.csv")["row"].equals(new_predictions["row"])


@pytest.mark.slow
def test_first_run_is_repeated_after_a_kill_at_each_step(tmp_path):
    (tmp_path / "run").mkdir()
    for directory in list_killed_states(tmp_path / "run", evaluate_model):
        evaluate_model(directory, 1)
        assert dynens.load(directory).random_state == 1
        assert not DirectoryTransaction(directory).is_pending()


def test_outdated_models_are_kept_but_not_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (1, 2):
        evaluate_model(".", seed)
        write_files(tmp_path, USER_FILES)
        result = evaluate_model(".", eval=Protocol("kfold", folds=2), refit=False)
        assert f"previous-model-{seed}" in str(result)
        for path in (".", "model"):
            with pytest.raises(ValueError, match="saves no model"):
                dynens.load(path)
    assert [dynens.load(f"previous-model-{seed}").random_state for seed in (1, 2)] == [1, 2]
    assert read_files(tmp_path).items() >= USER_FILES.items()


def test_run_without_a_model_keeps_the_target_of_a_model_symlink(tmp_path):
    run_directory = tmp_path / "run"
    evaluate_model(run_directory, 1)
    production_directory = (run_directory / "model").rename(tmp_path / "production")
    (run_directory / "model").symlink_to("../production")
    expected_files = read_files(production_directory)

    evaluate_model(run_directory, eval=Protocol("kfold", folds=2), refit=False)

    assert read_files(production_directory) == expected_files
    assert not os.path.lexists(run_directory / "model")
    assert dynens.load(run_directory / "previous-model-1").random_state == 1


def test_run_does_not_overwrite_a_file_of_outputs(tmp_path):
    write_files(tmp_path, {"a/predictions.csv": b"", "b/predictions.csv": b""})
    config = {"data": {"path": "train.csv", "outputs": f"{tmp_path}/*/predictions.csv"}}
    check_input_paths(tmp_path / "c", config)
    with pytest.raises(ValueError, match="overwrite its own input"):
        check_input_paths(tmp_path / "a", config)


def test_rerun_removes_the_config_and_curves_that_it_does_not_replace(tmp_path):
    run_train(tmp_path)
    assert {".hydra/config.yaml", "curves/metrics.csv"} <= read_files(tmp_path).keys()
    with pytest.raises(SystemExit):
        run_train(tmp_path, "seed=x")
    assert [job.state for job in find_jobs(tmp_path)] == ["failed"]

    evaluate_model(tmp_path)

    names = {path.name for path in tmp_path.iterdir()} - {".dynens"}
    assert names == {"metrics.json", "model", "predictions.csv", "report.html", "run.json"}


def test_config_of_the_users_own_hydra_application_is_kept(tmp_path):
    config_files = {".hydra/config.yaml": b"model: {_target_: dynens.DynamicEnsembleRegressor}"}
    write_files(tmp_path, config_files)
    evaluate_model(tmp_path)
    evaluate_model(tmp_path)
    assert read_files(tmp_path).items() >= config_files.items()


def test_resumed_run_has_the_curves_of_its_first_split(tmp_path):
    overrides = ["eval=kfold", "eval.folds=2", "refit=false"]
    with mock.patch("dynens.runs.run_directory.write_report", side_effect=OSError), pytest.raises(SystemExit):
        run_train(tmp_path, *overrides)
    run_train(tmp_path, *overrides)
    assert json.loads((tmp_path / "run.json").read_text())["fits"]["fitted"] == 0
    assert "loss_predictor/valid_loss" in pd.read_csv(tmp_path / "curves/metrics.csv")
