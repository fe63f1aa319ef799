"""The benchmark harness. Timers run on a fake clock, so no test depends on the machine's speed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.cache import load_or_compute
from benchmarks.markdown import build_frame, render_records
from benchmarks.records import Measurement, Record, append_records, make_records, read_records
from benchmarks.suites import SUITES
from benchmarks.suites.answers import interpolate_cost
from benchmarks.summaries import summarize_accuracy, summarize_datasets, summarize_defaults, summarize_knn
from benchmarks.timing import profile_command, time_batch, time_call

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {"cpu": "Z80", "gpu": None, "n_threads": 1, "versions": {"torch": "2.0"}, "commit": "abc"}


class FakeClock:
    def __init__(self):
        self.seconds = 0

    def __call__(self):
        return self.seconds

    def advance_time(self, seconds):
        self.seconds += seconds
        return seconds


def make_record(dataset, system, metric, value, seed=0, environment=ENVIRONMENT):
    return Record("text", "case", "", dataset, system, metric, value, seed, environment, {})


def make_frame(metric, values_by_system):
    """Return the records of `metric`, with one dataset for each index into a system's values."""
    return build_frame(
        [
            make_record(f"dataset {index}", system, metric, value)
            for system, values in values_by_system.items()
            for index, value in enumerate(values)
        ]
    )


@pytest.mark.parametrize(
    ("limits", "expected_durations"),
    [
        ({}, [4]),
        ({"min_repeats": 3}, [4, 1, 3]),
        ({"min_seconds": 5}, [4, 1]),
        ({"min_seconds": 6}, [4, 1, 3]),
        ({"min_repeats": 2, "min_seconds": 1}, [4, 1]),
        ({"min_seconds": 100, "max_repeats": 4}, [4, 1, 3, 2]),
    ],
)
def test_time_call_repeats_until_its_limits_are_reached(limits, expected_durations):
    clock = FakeClock()
    durations = iter([4, 1, 3, 2, 9])

    timing = time_call(lambda: clock.advance_time(next(durations)), clock=clock, **limits)

    assert timing.durations == expected_durations
    assert timing.result == expected_durations[-1]


def test_timing_reports_the_minimum_and_the_lower_median():
    clock = FakeClock()
    durations = iter([4, 1, 3, 2])

    timing = time_call(lambda: clock.advance_time(next(durations)), min_repeats=4, clock=clock)

    assert (timing.minimum, timing.median) == (1, 2)


@pytest.mark.parametrize(
    ("seconds_per_query", "expected_batch_sizes", "is_extrapolated"),
    [
        (1e-6, [16, 1000, 10_000, 10_000], False),
        (1e-4, [16, 1000, 10_000], False),
        (1e-3, [16, 1000, 1000], True),
        (1e-2, [16, 16], True),
    ],
)
def test_time_batch_extrapolates_only_a_slow_batch(seconds_per_query, expected_batch_sizes, is_extrapolated):
    clock = FakeClock()
    batch_sizes = []

    def predict(queries):
        batch_sizes.append(len(queries))
        clock.advance_time(seconds_per_query * len(queries))

    result = time_batch(predict, range(10_000), clock)

    assert result == (pytest.approx(10_000 * seconds_per_query), is_extrapolated)
    assert batch_sizes == expected_batch_sizes


def test_time_batch_does_not_extrapolate_the_initialization_of_the_first_call():
    clock = FakeClock()
    clock_offsets = iter([5])

    def predict(queries):
        clock.advance_time(next(clock_offsets, 0) + 1e-4 * len(queries))

    assert time_batch(predict, range(10_000), clock) == (pytest.approx(1), False)


def test_profile_command_reports_the_exit_code_and_output_of_a_failure(tmp_path):
    with pytest.raises(RuntimeError, match="exited with code 3:\n42"):
        profile_command([sys.executable, "-c", "print(6 * 7); raise SystemExit(3)"], tmp_path)


def test_records_are_appended_as_json_lines_and_read_back(tmp_path):
    path = tmp_path / "new" / "records.jsonl"
    measurement = Measurement("iris", "dynens", {"loss": np.float32(0.5), "rank": np.nan}, "fit")
    records = make_records(measurement, "suite", "case", 7, ENVIRONMENT, {"k": 3})

    append_records(path, records[:1])
    append_records(path, records[1:])

    first, second = map(json.loads, path.read_text().splitlines())
    assert first == {
        "suite": "suite",
        "case": "case",
        "variant": "fit",
        "dataset": "iris",
        "system": "dynens",
        "metric": "loss",
        "value": 0.5,
        "seed": 7,
        "environment": ENVIRONMENT,
        "options": {"k": 3},
    }
    assert second == first | {"metric": "rank", "value": None}
    assert read_records(path) == records


@pytest.mark.parametrize("line", ["{", '{"suite": "knn"}'])
def test_table_names_the_line_that_is_not_a_record(line, tmp_path, capsys):
    path = tmp_path / "records.jsonl"
    append_records(path, [make_record("iris", "dynens", "loss", 1)])
    path.write_text(path.read_text() + line)

    with pytest.raises(SystemExit):
        main(["table", str(path)])

    assert f"Line 2 of {path} is not a benchmark record" in capsys.readouterr().err


def test_tables_average_the_seeds_and_keep_the_last_of_repeated_measurements():
    records = [
        make_record("wine", "dynens", "loss", 99, seed=0),
        make_record("wine", "dynens", "loss", 1, seed=0),
        make_record("wine", "dynens", "loss", 2, seed=1),
        make_record("wine", "a peer", "loss", 12345.6),
        make_record("iris", "dynens", "loss", 1 / 3),
        make_record("iris", "dynens", "rank", 4),
    ]

    assert render_records(records).split("\n\n") == [
        "## text",
        "CPU: Z80. Threads: 1. GPU: none. Commit: abc. Versions: torch 2.0. Seeds: 0, 1.",
        "### case: loss",
        "| dataset | dynens | a peer |\n|---|---|---|\n| wine | 1.5 | 12,346 |\n| iris | 0.3333 |  |",
        "### case: dynens",
        "| dataset | rank |\n|---|---|\n| iris | 4 |",
    ]


def test_records_of_different_commits_are_not_averaged():
    old_record = make_record("iris", "dynens", "loss", 1)
    new_record = make_record("iris", "dynens", "loss", 3, seed=1, environment=ENVIRONMENT | {"commit": "def"})

    markdown = render_records([old_record, new_record])

    assert markdown == f"{render_records([old_record])}\n\n{render_records([new_record])}"


def test_aggregates_over_datasets():
    [(_, table)] = summarize_datasets(make_frame("loss", {"dynens": [1, 4, 16]}))

    expected = {"n_datasets": 3, "mean": 7, "geometric_mean": 4, "median": 4, "min": 1, "max": 16, "sum": 21}
    assert table.iloc[0].to_dict() == pytest.approx(expected)


def test_knn_speedup_is_over_the_fastest_peer_on_each_dataset():
    frame = make_frame("seconds", {"dynens": [1, 2], "faiss": [2, 40], "scikit-learn": [5, 16]})

    (_, speedups), (_, aggregates) = summarize_knn(frame)

    assert speedups.to_dict("list") == {"faiss": [2, 20], "scikit-learn": [5, 8], "fastest peer": [2, 8]}
    assert aggregates.iloc[0].to_dict() == pytest.approx({"geometric_mean": 4, "min": 2})


def test_accuracy_gain_is_one_minus_the_geometric_mean_of_the_ratios():
    ratios = {
        "dynens gate": [0.25, 1],
        "dynens stacking": [0.5, 0.5],
        "peer": [0.81, 1],
        "worse peer": [1, 4],
    }

    gains, relative_gain, excess, max_excess = (
        table.to_numpy().ravel() for _, table in summarize_accuracy(make_frame("loss_ratio", ratios))
    )

    np.testing.assert_allclose(gains, [50, 50, 10, -100])
    np.testing.assert_allclose(relative_gain, [5])
    np.testing.assert_allclose(excess, [-50, 100])
    np.testing.assert_allclose(max_excess, [100])


def test_defaults_are_compared_with_each_peer_and_with_the_best_on_each_dataset():
    frame = make_frame("loss", {"dynens": [1, 1, 3], "first": [2, 4, 2], "second": [4, 1, 4]})

    [(_, table)] = summarize_defaults(frame)

    np.testing.assert_allclose(table, [[2, 3, 50], [2, 3, 25], [1, 3, 0]])


@pytest.mark.parametrize(("accuracy", "expected_cost"), [(0.5, 1), (0.7, 2), (0.85, 4), (0.95, 5)])
def test_cost_is_interpolated_where_the_curve_first_reaches_an_accuracy(accuracy, expected_cost):
    curve = np.array([[3, 0.8], [1, 0.6], [5, 0.9]])

    assert interpolate_cost(curve, accuracy) == pytest.approx(expected_cost)


def test_cache_returns_the_first_result(tmp_path):
    path = tmp_path / "new" / "scores.npz"

    assert load_or_compute(path, lambda: {"loss": 1}) == {"loss": 1}
    assert load_or_compute(path, lambda: {"loss": 2}) == {"loss": 1}


def test_help_lists_every_suite_without_importing_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks", "--help"]

    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)

    suite_modules = {path.stem for path in (ROOT / "benchmarks" / "suites").glob("[a-z]*.py")}
    assert suite_modules == set(SUITES)
    assert all(f"\n  {name} " in process.stdout for name in SUITES)
    assert "numpy" not in process.stderr


@pytest.mark.parametrize("name", SUITES)
def test_every_suite_can_be_imported_and_describes_its_options(name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([name, "--help"])

    assert "--cases" in capsys.readouterr().out


def test_a_suite_writes_records_from_which_table_renders_the_same_output(tmp_path, capsys):
    path = tmp_path / "records.jsonl"
    options = ["--cases", "methods", "--methods", "mean", "--n-samples", "50", "--seeds", "3"]

    main(["speed", *options, "--output", str(path)])
    suite_output = capsys.readouterr().out
    main(["table", str(path)])

    assert capsys.readouterr().out == suite_output
    assert "| mean: fit | 50 samples |" in suite_output
    records = read_records(path)
    assert [(record.variant, record.dataset) for record in records if record.metric == "seconds"] == [
        ("mean: fit", "50 samples"),
        ("mean: predict", "1 sample, fitted on 50"),
        ("mean: predict", "50 samples, fitted on 50"),
    ]
    assert {(record.suite, record.case, record.seed) for record in records} == {("speed", "methods", 3)}
    assert records[0].environment.keys() == ENVIRONMENT.keys()
    assert records[0].environment["versions"]["numpy"] == np.__version__
    assert str(tmp_path) not in path.read_text()


def test_a_directory_without_datasets_is_an_error(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["accuracy", str(tmp_path), "--output", str(tmp_path / "records.jsonl")])

    assert "nothing was measured" in capsys.readouterr().err
