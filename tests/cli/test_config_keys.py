"""An unknown config key is an error with the likely spelling, and a user's variable is not."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
from hydra import compose, initialize_config_dir

from dynens import cli
from dynens.cli.config_keys import EVAL_KEYS, TOP_LEVEL_KEYS, describe_unknown_key
from dynens.evaluation import Protocol

CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf"


def compose_config(overrides):
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return compose("train", overrides.split(), return_hydra_config=True)


def test_listed_keys_are_those_of_the_config_and_of_the_protocol():
    assert set(compose_config("")) == {*TOP_LEVEL_KEYS, "hydra"}
    assert set(EVAL_KEYS) == {field.name for field in fields(Protocol)}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("+time_limt=60", "Unknown config key 'time_limt'."),
        ("+treshold=0.2", "Did you mean 'threshold'?"),
        ("++Seed=1", "Did you mean 'seed'?"),
        ("+modle.k=3", "Did you mean 'model'?"),
        ("+folds=3", "Did you mean 'eval.folds'?"),
        ("+eval.fold=3", "Did you mean 'eval.folds'?"),
        ("data=file +data.targt=x", "Did you mean 'data.target'?"),
        ("+data.group=x", "only with data=file"),
        ("+pool.learner=x", "Did you mean 'pool.learners'?"),
        ("+trainer.precison=32", "Did you mean 'trainer.precision'?"),
        ("+tags=a +tag=b hydra.run.dir=${tags}", "Unknown config key 'tag'."),
    ],
)
def test_unknown_key_is_described(overrides, expected):
    config = compose_config(overrides)
    assert expected in describe_unknown_key(config, config.hydra)


@pytest.mark.parametrize(
    "overrides",
    [
        "+trainer.precision=bf16-mixed model=cascade +model.costs={small:1}",
        "+tag=a hydra.run.dir=runs/${tag}",
        "+paths.root=a +paths.other=b data=file data.path=${paths.root}/a.csv",
        "+size=3 eval=kfold eval.folds=${..size}",
        "+size=3 seed=${oc.select:size,0}",
        "experiment=paper +eval.folds=3",
    ],
)
def test_settings_and_variables_are_accepted(overrides):
    config = compose_config(overrides)
    assert describe_unknown_key(config, config.hydra) is None


@pytest.mark.parametrize("arguments", ["+sede=1", "sede=1", "-m +sede=1,2 model=mean,ola"])
def test_unknown_key_stops_a_run_or_sweep_before_any_job(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["dynens", "train", *arguments.split()])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match="Did you mean 'seed'"):
        cli.main()
    assert not Path("multirun").exists()
