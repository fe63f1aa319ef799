"""End-to-end tests of `dynens train`."""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from dynens import cli
from dynens.cli.train import build_hydra_parser
from dynens.fusion import METHODS
from dynens.runs.ownership import MARKER_FILE

PROJECT_DIRECTORY = Path(__file__).parents[2]
FAST_OVERRIDES = ["pool=paper", "model=stacking", "cv=2", "n_jobs=1", "cache_dir=null", "hydra.run.dir=run"]
CHURN_OVERRIDES = ["data=file", "data.path=churn.csv", "data.target=left"]
LEGACY_TRACEBACK = '  File "dynens/cli/attempt.py", line 32, in attempt'
USER_CONTENT = "written by the user"


@pytest.fixture
def run_train(tmp_path, monkeypatch):
    """Return a function that runs `dynens train` in this process, and returns the run's metrics.json.

    Its overrides replace those of FAST_OVERRIDES that have the same key.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*overrides):
        override_by_key = {override.partition("=")[0]: override for override in (*FAST_OVERRIDES, *overrides)}
        monkeypatch.setattr(sys, "argv", ["dynens", "train", *override_by_key.values()])
        cli.main()
        return json.loads(Path("run/metrics.json").read_text())

    with mock.patch.dict(os.environ):
        yield run_command


@pytest.fixture
def churn(tmp_path):
    """A table with a categorical column and missing values, which is also written to churn.csv."""
    rng = np.random.default_rng(0)
    plan = rng.choice(["basic", "plus", "pro"], 400)
    spend = rng.normal(50, 10, 400)
    left = np.where((plan == "basic") ^ (spend > 55), "yes", "no")
    is_missing = rng.random(400) < 0.05
    frame = pd.DataFrame({"plan": plan, "spend": np.where(is_missing, np.nan, spend), "left": left})
    frame.to_csv(tmp_path / "churn.csv", index=False)
    return frame


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_CONTENT)


def remove_markers(directory):
    """Make `directory` look as if 0.1.0 had written it."""
    for path in list(directory.rglob(MARKER_FILE)):
        path.unlink()


def test_main_job_reproduces_the_papers_table_and_writes_a_run_directory(tmp_path):
    overrides = ["experiment=paper", "model=neighbor_acc", "cache_dir=cache", "hydra.run.dir=run"]
    command = [sys.executable, PROJECT_DIRECTORY / "train.py", *overrides]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")

    scores = json.loads((tmp_path / "run/metrics.json").read_text())["models"]
    paper_accuracies = {
        "knn": 77.09,
        "tree": 75.46,
        "majority": 77.64,
        "confidence": 77.31,
        "loss_predictor": 77.62,
        "neighbor_acc": 77.80,
    }
    three_standard_errors = 2.6
    for name, expected in paper_accuracies.items():
        assert name in process.stdout
        assert 100 * scores[name]["accuracy"]["mean"] == pytest.approx(expected, abs=three_standard_errors)

    columns = pd.read_csv(tmp_path / "run/predictions.csv").columns.tolist()
    assert columns == ["row", "split", "target", "prediction", "p_0", "p_1", "w_knn", "w_svm", "w_tree"]
    losses = pd.read_csv(tmp_path / "run/curves/metrics.csv")["neighbor_acc/valid_loss"].dropna()
    assert losses.iloc[-1] < losses.iloc[0]
    assert (tmp_path / "run/report.html").is_file()
    assert (tmp_path / "run/model").is_dir()


def test_other_libraries_log_only_warnings(run_train, capsys):
    run_train("data.rows=200")
    logging.getLogger("matplotlib.font_manager").info("generated new fontManager")
    logging.getLogger("other").warning("a warning")
    logging.getLogger("hydra.launcher").info("Launching 2 jobs")
    assert capsys.readouterr().out.endswith("run\na warning\nLaunching 2 jobs\n")


def test_hydra_workaround_leaves_argparse_validation_enabled():
    assert build_hydra_parser().parse_args(["-m", "seed=0"]).multirun
    with pytest.raises(ValueError, match="badly formed help string"):
        argparse.ArgumentParser().add_argument("--rate", help="100%")


@pytest.mark.slow
def test_installed_wheel_runs_in_an_empty_directory(tmp_path):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    ignored_patterns = shutil.ignore_patterns(".*", "build", "*.egg-info", "outputs", "multirun")
    shutil.copytree(PROJECT_DIRECTORY, source_directory, ignore=ignored_patterns)
    pip_options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, source_directory], check=True)

    package_directory = site_directory / "dynens"
    installed_paths = {path.relative_to(package_directory) for path in package_directory.rglob("*")}
    for name, base_directory in (("dynens", PROJECT_DIRECTORY / "dynens"), ("conf", PROJECT_DIRECTORY)):
        source_paths = [path for path in (PROJECT_DIRECTORY / name).rglob("*.*") if path.suffix != ".pyc"]
        assert {path.relative_to(base_directory) for path in source_paths} <= installed_paths

    empty_directory = tmp_path / "empty"
    empty_directory.mkdir()
    command = [sys.executable, site_directory / "bin" / "dynens", "train", "data.rows=300", *FAST_OVERRIDES]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    subprocess.run(command, cwd=empty_directory, env=environment, check=True)
    assert (empty_directory / "run" / "metrics.json").is_file()


def test_every_method_has_a_config_with_its_defaults():
    assert {path.stem for path in (PROJECT_DIRECTORY / "conf/model").glob("*.yaml")} == set(METHODS)
    with initialize_config_dir(str(PROJECT_DIRECTORY / "conf"), version_base="1.3"):
        for name, method_class in METHODS.items():
            method = instantiate(compose("train", [f"model={name}"]).model)
            assert type(method) is method_class
            assert method.get_params() == method_class().get_params()


@pytest.mark.parametrize(
    ("overrides", "expected_pool"),
    [
        ([], "paper"),
        (["data=digits"], "strong"),
        (["pool=strong"], "strong"),
        (["experiment=paper"], "paper"),
        (["data=regions", "pool=bagging"], "bagging"),
    ],
)
def test_paper_data_defaults_to_the_paper_pool(overrides, expected_pool):
    with initialize_config_dir(str(PROJECT_DIRECTORY / "conf"), version_base="1.3"):
        assert compose("train", overrides).pool.learners == expected_pool


def test_file_with_categories_and_missing_values(run_train, churn):
    metrics = run_train(*CHURN_OVERRIDES, "data.positive=no", "eval=kfold", "eval.folds=2")
    expected_summary = {"rows": 400, "numeric": ["spend"], "categorical": ["plan"], "positive": "no"}
    assert metrics["data"].items() >= expected_summary.items()
    assert metrics["models"]["stacking"]["accuracy"]["mean"] > 0.9
    predictions = pd.read_csv("run/predictions.csv")
    assert (predictions.target == churn.left[predictions.row].to_numpy()).all()


def test_home_directory_is_expanded_and_the_logger_is_optional(run_train, churn, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    metrics = run_train(
        *CHURN_OVERRIDES,
        "data.path=~/churn.csv",
        "logger=none",
        "model=loss_predictor",
        "trainer.max_epochs=1",
    )
    assert metrics["data"]["rows"] == 400
    assert not Path("run/curves").exists()


def test_run_replaces_a_previous_error_file_but_not_the_users(run_train):
    def run_and_read_error(override):
        with pytest.raises(SystemExit):
            run_train(override)
        return Path("run/error.txt").read_text()

    assert "seed" in run_and_read_error("seed=x")
    assert "threads" in run_and_read_error("threads=x")
    Path("run/traceback.txt").unlink()
    write_user_file(Path("run/error.txt"))
    assert run_and_read_error("seed=x") == USER_CONTENT


def test_regression_is_inferred_and_curves_are_logged_to_tensorboard(run_train, capsys):
    metrics = run_train("data=diabetes", "model=loss_predictor", "logger=tensorboard")
    assert "regression" in capsys.readouterr().out
    assert metrics["models"]["svm"]["r2"]["mean"] > 0.3
    assert "majority" not in metrics["models"]
    assert list(Path("run/curves").glob("events.out.tfevents.*"))


def test_precomputed_outputs_in_table_columns_are_fused(run_train, churn):
    rng = np.random.default_rng(0)
    output_columns = {
        f"score_{plan}": np.where(churn.plan == plan, churn.left == "yes", rng.random(400))
        for plan in set(churn.plan)
    }
    churn.assign(**output_columns).to_csv("scored.csv", index=False)
    data_overrides = ["data=file", "data.path=scored.csv", "data.target=left", "data.outputs=score_*"]
    metrics = run_train(*data_overrides, "pool=precomputed", "model=loss_predictor")
    assert output_columns.keys() <= metrics["models"].keys()
    assert metrics["models"]["loss_predictor"]["accuracy"]["mean"] > 0.95


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data=file", "data.path=nowhere.csv", "data.target=left"], "nowhere.csv"),
        (["data=file", "data.path=churn.csv", "data.target=lefd"], "'left'"),
        (["data=file", "data.path=churn.csv"], "data.target"),
        (["data=diabetes", "model=majority"], "does not support regression"),
        (["model=neighbour_acc"], "neighbor_acc"),
        (["pool=precomputed"], "data.outputs"),
        (["device=cuda:99"], "CUDA"),
        (["trainer.devices=2"], "sweep"),
        (["data.group=x1"], "only with data=file"),
        (["eval=loo", "eval.repeats=2"], "all but loo and time"),
        (["sead=1"], "Replace it with --cfg job"),
        (["cv=prefit"], "needs fitted learners"),
        (["data.rows=-5"], "data.rows must be"),
        (["logger=null"], "logger=none"),
        (["data.rows=6", "cv=9"], "fewer folds"),
    ],
)
def test_invalid_input_exits_with_one_short_message(overrides, message, run_train, churn):
    with pytest.raises(SystemExit) as exc_info:
        run_train(*overrides)
    assert message in exc_info.value.code
    assert len(exc_info.value.code) < 400
    assert not Path("run/metrics.json").exists()


@pytest.mark.parametrize("name", ["curves/metrics.csv", ".hydra/config.yaml", "predictions.csv"])
def test_run_does_not_overwrite_user_files(run_train, name):
    path = Path("run", name)
    write_user_file(path)
    # The second attempt checks that the rejected run did not mark the file.
    for _ in range(2):
        with pytest.raises(SystemExit, match=f"{path.name} would be overwritten"):
            run_train("data=breast_cancer", "model=loss_predictor")
    assert path.read_text() == USER_CONTENT


@pytest.mark.parametrize("name", ["sweep.json", "multirun.yaml", "0/job.json"])
def test_sweep_does_not_overwrite_user_files(run_train, name):
    path = Path("sweep", name)
    write_user_file(path)
    with pytest.raises(SystemExit, match=f"{path.name} would be overwritten"):
        run_train("-m", "data=breast_cancer", "hydra.sweep.dir=sweep")
    assert path.read_text() == USER_CONTENT


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_run_is_repeated_in_a_directory_without_marker_files(run_train, version):
    overrides = ["data=breast_cancer", "model=loss_predictor", "trainer.max_epochs=1"]
    run_train(*overrides)
    with pytest.raises(SystemExit):
        run_train("seed=x")
    remove_markers(Path("run"))
    shutil.rmtree("run/.dynens-transaction")
    record = json.loads(Path("run/run.json").read_text())
    del record["files"]
    Path("run/run.json").write_text(json.dumps(record))
    Path("run/metrics.json").rename("run/metrics.json.old")
    Path("run/traceback.txt").write_text(LEGACY_TRACEBACK)
    if version == "0.2.0":
        Path("run/curves", MARKER_FILE).touch()

    run_train(*overrides, "seed=1")

    assert "seed: 1" in Path("run/.hydra/config.yaml").read_text()
    assert not Path("run/error.txt").exists()
    assert not Path("run/traceback.txt").exists()
    assert not Path("run/metrics.json.old").exists()


def test_user_error_files_in_a_directory_without_a_marker_file_are_kept(run_train):
    run_train("data=breast_cancer")
    paths = [Path("run/error.txt"), Path("run/traceback.txt")]
    for path in paths:
        write_user_file(path)
    run_train("data=breast_cancer")
    assert [path.read_text() for path in paths] == [USER_CONTENT, USER_CONTENT]


def test_user_file_in_an_emptied_run_directory_is_not_overwritten(run_train):
    run_train("data=breast_cancer")
    for path in Path("run").glob("[!.]*.*"):
        path.unlink()
    write_user_file(Path("run/predictions.csv"))
    with pytest.raises(SystemExit, match="would be overwritten"):
        run_train("data=breast_cancer")
    assert Path("run/predictions.csv").read_text() == USER_CONTENT


def test_user_file_with_the_marker_name_is_not_overwritten(run_train):
    write_user_file(Path("run", MARKER_FILE))
    with pytest.raises(SystemExit, match="seed"):
        run_train("seed=x")
    assert Path("run", MARKER_FILE).read_text() == USER_CONTENT


def test_sweep_is_repeated_in_a_directory_without_marker_files(run_train):
    # These jobs fail before they start a subprocess, but after they have written their files.
    with pytest.raises(SystemExit, match="2 of 2 jobs did not finish"):
        run_train("-m", "seed=x,y", "hydra.sweep.dir=sweep")
    remove_markers(Path("sweep"))
    Path("sweep/1/traceback.txt").write_text(LEGACY_TRACEBACK)
    with pytest.raises(SystemExit, match="2 of 2 jobs did not finish"):
        run_train("-m", "threads=x,y", "hydra.sweep.dir=sweep")
    assert "threads must be" in Path("sweep/1/error.txt").read_text()


def test_rerun_preserves_its_input_user_files_and_on_failure_the_previous_config(run_train):
    def read_run_files():
        names = (".hydra/config.yaml", ".hydra/overrides.yaml", "run.json", "model/manifest.json")
        return {name: Path("run", name).read_text() for name in names}

    user_path = Path("run/.splits/notes.txt")
    write_user_file(user_path)
    run_train("data=breast_cancer", "seed=3", "model=loss_predictor", "trainer.max_epochs=1")
    expected_files = read_run_files()

    with pytest.raises(SystemExit, match="would overwrite its own input"):
        run_train("data=file", "data.path=run/predictions.csv", "data.target=target")
    with (
        mock.patch("dynens.estimators.base.save_model", side_effect=OSError("full")),
        pytest.raises(SystemExit),
    ):
        run_train("data=breast_cancer", "seed=4")
    assert read_run_files() == expected_files

    run_train("data=breast_cancer", "seed=5")
    assert "seed: 5" in read_run_files()[".hydra/config.yaml"]
    assert user_path.exists()
    assert not Path("run/.dynens-transaction").exists()


def test_predict_reports_a_column_with_only_missing_values(run_train, churn, capsys, monkeypatch):
    run_train(*CHURN_OVERRIDES)
    for frame, expects_note in ((churn, False), (churn.assign(spend=np.nan), True)):
        frame.to_csv("new.csv", index=False)
        monkeypatch.setattr(sys, "argv", ["dynens", "predict", "run", "new.csv", "-o", "out.csv"])
        cli.main()
        assert ("all values of 'spend' are missing" in capsys.readouterr().err) == expects_note
