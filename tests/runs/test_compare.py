"""Tests of `dynens compare`, on synthetic runs whose expected results can be computed by hand."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from dynens import DynamicEnsembleRegressor, evaluate
from dynens.cli import compare
from dynens.runs.files import write_json
from dynens.runs.ownership import MARKER_FILE
from dynens.runs.sweep import Ranking, Run, Sweep


@pytest.fixture
def add_run(tmp_path):
    """Return a function that writes a finished run to the next numbered directory, and returns the `Run`."""

    def write_run(
        method,
        score,
        data_path="a.csv",
        data_hash=None,
        seed=0,
        metric="accuracy",
        also=None,
        **config_overrides,
    ):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        scores = {"mean": 0.5, **(also or {}), method: score}
        metrics = {
            "format": 1,
            "data": {"name": data_path.rpartition("/")[2], "hash": data_hash or data_path},
            "eval": {"tune": False},
            "method": method,
            "metric": metric,
            "roles": {name: "baseline" if name == "mean" else "method" for name in scores},
            "models": {name: {metric: {"mean": value}} for name, value in scores.items()},
        }
        write_json(directory / "metrics.json", metrics)
        config = {"data": {"path": data_path}, "seed": seed, "cv": 5, "model": {"_target_": method}}
        record = {"config": config | config_overrides, "choices": {"model": method, "data": "file"}}
        write_json(directory / "run.json", record)
        return Run.from_directory(directory)

    return write_run


def test_mean_and_std_are_computed_over_seeds(add_run):
    runs = [add_run("ola", score, seed=seed, n_jobs=seed + 1) for seed, score in enumerate([0.6, 0.7, 0.8])]
    summary = Sweep([*runs, add_run("gate", 0.9)]).summary.set_index("variant")
    assert summary.index.tolist() == ["gate", "ola"]
    assert summary.loc["ola", ["mean", "std", "seeds"]].tolist() == pytest.approx([0.7, 0.1, 3])


def test_variant_names_contain_the_varying_parameters(add_run):
    runs = [add_run("ola", 0.6, model={"k": k}, cv=cv) for k, cv in [(5, 5), (7, 5), (7, 3)]]
    runs += [add_run("lca", 0.6, model={"k": 9}), add_run("gate", 0.6)]
    assert set(Sweep(runs).summary["variant"]) == {
        "ola cv=5 model.k=5",
        "ola cv=5 model.k=7",
        "ola cv=3 model.k=7",
        "lca cv=5",
        "gate cv=5",
    }


def test_parameter_that_varies_only_between_datasets_defines_no_variant(add_run):
    runs = [
        add_run(method, 0.6, data_path, cv=cv)
        for method in ("ola", "lca")
        for data_path, cv in [("a.csv", 5), ("b.csv", 2)]
    ]
    assert Sweep(runs).ranking.signed_scores.shape == (2, 2)


def test_datasets_are_identified_by_content_hash(add_run):
    runs = [
        add_run("ola", 0.6, "x/t.csv"),
        add_run("ola", 0.6, "y/t.csv"),
        add_run("lca", 0.6, "copy.csv", data_hash="x/t.csv"),
        add_run("ola", 0.6, "u.csv", data_hash="11111111"),
        add_run("ola", 0.6, "u.csv", data_hash="22222222"),
    ]
    assert Sweep(runs).summary["data"].value_counts().to_dict() == {
        "t.csv (path=x/t.csv)": 2,
        "t.csv (path=y/t.csv)": 1,
        "u.csv (content 11111111)": 1,
        "u.csv (content 22222222)": 1,
    }


def test_synthetic_data_is_one_dataset_across_seeds(add_run):
    runs = [add_run("ola", 0.6, "paper", str(seed), seed, data={"rows": 9, "seed": seed}) for seed in (0, 1)]
    assert Sweep(runs).summary[["data", "seeds"]].to_numpy().tolist() == [["paper", 2]]


def test_every_data_seed_counts_as_a_replicate(add_run):
    runs = [
        add_run("ola", 0.6 + data_seed / 5, "paper", str(data_seed), data={"seed": data_seed})
        for data_seed in (0, 1)
    ]
    assert Sweep(runs).summary[["mean", "seeds"]].iloc[0].tolist() == pytest.approx([0.7, 2])


def test_method_in_also_does_not_replace_a_run_in_which_it_is_primary(add_run):
    runs = [add_run("ola", 0.9, model={"k": 20}), add_run("lca", 0.8, model={"k": 20}, also={"ola": 0.6})]
    assert Sweep(runs).summary.set_index("variant")["mean"].to_dict() == {"ola": 0.9, "lca": 0.8}


@pytest.mark.parametrize("name", ["results.csv", "compare.html"])
def test_compare_overwrites_its_own_files_but_not_the_users(add_run, tmp_path, name):
    add_run("ola", 0.6)
    # This is another program's file.
    (tmp_path / "sweep.json").write_text("[1, 2]")
    for _ in range(2):
        compare.main([str(tmp_path)])
    (tmp_path / name).write_text("run,minutes")
    with pytest.raises(ValueError, match="would be overwritten"):
        compare.main([str(tmp_path)])
    with pytest.raises(ValueError, match="is a file"):
        compare.main([str(tmp_path), "-o", str(tmp_path / name)])
    assert (tmp_path / name).read_text() == "run,minutes"


def test_compare_recognizes_its_files_without_a_marker_file(add_run, tmp_path):
    """0.1.0 and 0.2.0 wrote no marker file."""
    add_run("ola", 0.6)
    compare.main([str(tmp_path)])
    (tmp_path / MARKER_FILE).unlink()
    add_run("lca", 0.7)
    compare.main([str(tmp_path)])
    assert set(pd.read_csv(tmp_path / "results.csv")["method"]) == {"ola", "lca"}

    (tmp_path / MARKER_FILE).unlink()
    (tmp_path / "results.csv").write_text("run,minutes")
    with pytest.raises(ValueError, match="would be overwritten"):
        compare.main([str(tmp_path)])


def test_repeated_run_counts_once(add_run):
    summary = Sweep([add_run("ola", 0.6), add_run("ola", 0.7)]).summary
    assert summary[["mean", "seeds"]].to_numpy().tolist() == [[0.7, 1]]


def test_ranks_use_only_the_seeds_that_every_method_finished(add_run):
    # Including seed 1 would reverse the order on a.csv.
    runs = [add_run("ola", 0.9), add_run("lca", 0.8), add_run("lca", 1.0, seed=1)]
    runs += [add_run("ola", 2.0, "b.csv", metric="rmse"), add_run("lca", 3.0, "b.csv", metric="rmse")]
    runs += [add_run("ola", 0.7, "c.csv"), add_run("lca", 0.7, "c.csv"), add_run("lca", 0.9, "d.csv")]
    sweep = Sweep(runs)
    assert sweep.ranking.mean_ranks.to_dict() == pytest.approx({"ola": 3.5 / 3, "lca": 5.5 / 3})
    assert [note.rpartition(": ")[2] for note in sweep.notes] == ["d.csv.", "a.csv."]


def test_methods_in_also_are_ranked_and_baselines_are_optional(add_run):
    runs = [add_run("ola", 0.6, also={"lca": 0.7})]
    assert Sweep(runs).ranking.mean_ranks.to_dict() == {"lca": 1, "ola": 2}
    assert Sweep(runs, include_baselines=True).ranking.mean_ranks.to_dict() == {"lca": 1, "ola": 2, "mean": 3}


def test_ranks_match_scipy_and_critical_difference_matches_demsar():
    scores = np.random.default_rng(0).integers(5, size=(14, 4)) / 10
    ranking = Ranking(pd.DataFrame(scores))
    np.testing.assert_allclose(ranking.mean_ranks.sort_index(), rankdata(-scores, axis=1).mean(axis=0))
    # Demšar (2006) gives this value for 4 methods on 14 datasets.
    assert ranking.critical_difference == pytest.approx(1.25, abs=0.005)


def test_tied_groups_contain_only_methods_within_the_critical_difference():
    ranking = Ranking(pd.DataFrame([[4.0, 3.0, 2.0, 1.0]] * 14))
    assert ranking.tied_groups == [(1, 2), (2, 3), (3, 4)]


def test_every_job_is_listed_and_text_is_escaped(add_run, tmp_path, capsys):
    data_name = "=<script>[red]\x1b.csv"
    for method in ("ola", "lca", "mla"):
        add_run(method, 0.6, data_name)
    (tmp_path / "2/metrics.json").write_text("{")
    for index in range(5):
        write_json(
            tmp_path / f"{index}/job.json", {"sweep": "s", "number": index, "overrides": [f"x={index}"]}
        )
    (tmp_path / "3/error.txt").write_text("It <b>broke</b>.")
    write_json(tmp_path / "sweep.json", {"sweep": "s", "jobs": [[f"x={index}"] for index in range(6)]})

    compare.main([str(tmp_path)])

    stdout = capsys.readouterr().out
    assert "2 of 6 jobs finished" in stdout
    assert "(x=3): failed. It <b>broke</b>." in stdout
    assert r"=<script>[red]\x1b.csv" in stdout
    page = (tmp_path / "compare.html").read_text()
    assert "<script" not in page
    assert "It &lt;b&gt;broke" in page
    assert "critical difference 1.96" in page
    results = pd.read_csv(tmp_path / "results.csv")
    expected_states = ["finished", "finished", "damaged", "failed", "unfinished", "not started"]
    assert results.drop_duplicates("run")["status"].tolist() == expected_states
    ola_results = results.query("model == 'ola'")
    assert ola_results[["data", "metric", "value"]].to_numpy().tolist() == [
        [f"'{data_name}", "accuracy", 0.6]
    ]


def test_sweep_without_finished_jobs_is_listed(tmp_path, capsys):
    write_json(tmp_path / "sweep.json", {"sweep": "s", "jobs": [["seed=0"], ["seed=1"]]})
    # The second call overwrites the files of the first.
    for _ in range(2):
        compare.main([str(tmp_path)])
    assert "(seed=1): not started" in capsys.readouterr().out


def test_invalid_arguments_raise_specific_errors(add_run, tmp_path):
    with pytest.raises(FileNotFoundError, match="contains no runs"):
        compare.main([str(tmp_path)])
    with pytest.raises(ValueError, match="No run has a score for the metric rmse"):
        Sweep([add_run("ola", 0.6)], "rmse")


def test_compare_reads_the_directories_that_evaluate_writes(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=80)
    outputs = y[:, None] + rng.normal(size=(80, 2))
    model = DynamicEnsembleRegressor("precomputed", "mean", random_state=0)
    result = evaluate(model, None, y, outputs, folder=tmp_path / "run")
    model.set_params(method="greedy")
    evaluate(model, None, y, outputs, folder=tmp_path / "other", metric="explained_variance")

    # Only one of the two runs has this metric.
    compare.main([str(tmp_path), "--metric=explained_variance"])
    shutil.rmtree(tmp_path / "other")
    compare.main([str(tmp_path), "--metric=mae"])

    results = pd.read_csv(tmp_path / "results.csv").query("metric == 'mae'").set_index("model")
    np.testing.assert_allclose(results["value"], result.table["mae"])
    assert json.loads((tmp_path / "run/run.json").read_text())["data_hash"] == results["data_hash"].iloc[0]
