"""Edge cases of file reading. Each must produce the correct values or an error that names the cause."""

import datetime
import gzip
import os
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dynens.data import read_table
from dynens.data.chunks import read_chunks
from dynens.utils import memory

rng = np.random.default_rng(0)
N_ROWS = 40
y = np.arange(N_ROWS) % 2


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(name="t.csv", csv_options=None, **columns):
    pd.DataFrame(columns).to_csv(name, index=False, **(csv_options or {}))
    return name


def read_features(path, table):
    return pd.concat(chunk.X for chunk in read_chunks(path, table.schema))


def make_dates(first_year, last_year):
    return pd.date_range(f"{first_year}-01-13", f"{last_year}-12-20", N_ROWS).normalize().as_unit("us")


@pytest.mark.parametrize("date_format", ["%m/%d/%y", "%d.%m.%y %H:%M", "%d-%b-%y", "%d %B %y"])
def test_two_digit_year_uses_the_training_century_or_raises(date_format):
    for days in make_dates(1930, 1999), make_dates(2030, 2080):
        table = read_table(write_csv(day=days, y=y), "y")
        assert (
            read_features(write_csv(day=days, csv_options={"date_format": date_format}), table).day.tolist()
            == days.tolist()
        )
        with pytest.raises(ValueError, match=r"'day' .* century\. Save the years with four digits"):
            read_table(write_csv(day=days, y=y, csv_options={"date_format": date_format}), "y")
        assert read_table("t.csv", "y", years=[days[0].year, days[-1].year]).X.day.tolist() == days.tolist()
    placeholders = read_table(
        write_csv(day=["1900-01-01", "9999-12-31", "1995-01-01", "1999-01-01"], y=y[:4]), "y"
    )
    assert read_features(write_csv(day=["13.02.24"]), placeholders).day[0].year == 2024
    days = make_dates(1966, 2040)
    assert (
        read_table(write_csv(day=days, y=y, csv_options={"date_format": date_format}), "y").X.day.tolist()
        == days.tolist()
    )


def write_workbook(rows, number_formats=(), name="t.xlsx"):
    """Write `rows` to a visible sheet, after a hidden sheet "old" with 8 rows and a target."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
        for cell, number_format in zip(workbook.active[workbook.active.max_row], number_formats):
            cell.number_format = number_format
    hidden_sheet = workbook.create_sheet("old", 0)
    hidden_sheet.sheet_state = "hidden"
    for row in [["a", "b", "c", "y"], *([index, 1, 1, index % 2] for index in range(8))]:
        hidden_sheet.append(row)
    workbook.active = 1
    workbook.save(name)
    return name


def test_hidden_sheet_is_read_only_if_requested_or_the_only_match():
    path = write_workbook([["a", "y"], *zip(range(N_ROWS), y.tolist())])
    assert len(read_table(path, "y").X) == N_ROWS
    assert len(read_table(path, "y", sheet="old").X) == 8
    path_without_visible_target = write_workbook([["a", "b"], [1, 2]])
    assert len(read_table(path_without_visible_target, "y").X) == 8


def test_excel_percent_format_and_percent_sign_are_interchangeable():
    percentages = rng.integers(1, 999, N_ROWS) / 10
    excel_path = write_workbook(
        [["rate", "sign", "y"], *zip(percentages / 100, percentages, y.tolist())], ["0.0%", '0.0"%"']
    )
    csv_path = write_csv(rate=[f"{value}%" for value in percentages], sign=percentages, y=y)
    exported_path = write_csv("pandas.csv", **pd.read_excel(excel_path, 1))
    excel_table = read_table(excel_path, "y")
    csv_table = read_table(csv_path, "y")

    np.testing.assert_allclose(read_features(excel_path, csv_table), np.c_[percentages, percentages])
    for X in excel_table.X, read_features(csv_path, excel_table), read_features(exported_path, excel_table):
        np.testing.assert_allclose(X, np.c_[percentages / 100, percentages])


def test_arff_comments_are_stripped_and_at_signs_are_preserved(tmp_path):
    header = (
        "@relation r % of\n@attribute u string % it's\n@attribute rate string\n@attribute y {no,yes}\n@DATA\n"
    )
    rows = "@bo,12%,yes % it's, checked\n'a % b',5%,no%seen\n  % none\n1%-2% , 7%, no \n"
    (tmp_path / "t.arff").write_text(header + rows)
    table = read_table("t.arff", "y")
    assert table.X.to_numpy().tolist() == [["@bo", 12], ["a % b", 5], ["1%-2%", 7]]
    assert table.y.tolist() == ["yes", "no", "no"]


def test_named_parquet_range_index_becomes_a_column():
    range_index = pd.RangeIndex(5, 210_005, 3, name="day")
    pd.DataFrame({"y": np.arange(70_000) % 2}, range_index).to_parquet("t.parquet")
    assert read_table("t.parquet", "y", time="day").time.tolist() == range_index.tolist()
    pd.DataFrame({"id": range(N_ROWS), "x": y, "y": y}).set_index("id", drop=False).to_parquet("t.parquet")
    assert list(read_table("t.parquet", "y").X) == ["x"]


def test_extreme_spark_timestamps_do_not_overflow():
    days = [datetime.datetime(*date) for date in [(9999, 12, 31), (1, 1, 1), (2020, 1, 13), (2020, 1, 14)]]
    arrow_table = pa.table({"day": pa.array(days, pa.timestamp("us")), "y": y[:4]})
    pq.write_table(arrow_table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    csv_path = write_csv(day=[f"{day.isoformat()}.000Z" for day in days], y=y[:4])
    assert [read_table(path, "y").X.day.tolist() for path in ("t.parquet", csv_path)] == [days, days]


@pytest.mark.parametrize("cell", ['say "hi" ' * 20_000, "a, b\n" * 300], ids=["single_line", "multiline"])
@pytest.mark.parametrize("row_index", [0, 30])
def test_long_cell_is_not_truncated(cell, row_index):
    table = read_table(write_csv(text=np.where(np.arange(N_ROWS) == row_index, cell, "x"), y=y), "y")
    assert (len(table.X), table.X.text[row_index]) == (N_ROWS, cell.strip())


def test_durations_are_parsed_as_seconds_from_parquet_and_csv():
    frame = pd.DataFrame({"wait": pd.to_timedelta(np.arange(N_ROWS) * 9000 - 18_000, "s"), "y": y})
    frame.to_parquet("t.parquet")
    parquet_table = read_table("t.parquet", "y")
    csv_table = read_table(write_csv(**frame), "y")
    for X in (
        parquet_table.X,
        csv_table.X,
        read_features("t.csv", parquet_table),
        read_features("t.parquet", csv_table),
    ):
        assert X.wait.tolist() == frame.wait.dt.total_seconds().tolist()


def test_codes_that_start_with_a_digit_produce_no_note():
    path = write_csv(style=["1Story", "2Story", "2Story", "1.5Fin"] * 10, y=rng.integers(2, size=N_ROWS))
    assert read_table(path, "y").notes == []


def test_column_name_error_mentions_the_code_page():
    path = write_csv(年齡=range(N_ROWS), y=y, csv_options={"encoding": "big5"})
    for read_file in (
        lambda: read_table(path, "年齡"),
        lambda: read_table(path, "y", drop="年齡"),
        lambda: read_features(path, read_table(write_csv("utf.csv", 年齡=range(N_ROWS), y=y), "y")),
    ):
        with pytest.raises(ValueError, match=r"data\.encoding"):
            read_file()
    assert list(read_table(path, "y", encoding="big5").X) == ["年齡"]


CODES = np.sort(rng.choice(np.arange(100, 999), 30, replace=False))


@pytest.mark.parametrize(
    "target_name, values, feature_type, expected_task",
    [
        ("lines_of_code", np.arange(10, 900), "monotonic", None),
        ("lines_of_code", np.arange(10, 900), "noise", None),
        ("students_per_class", np.arange(15, 40), "noise", None),
        ("students_per_class", np.arange(1, 40), "monotonic", None),
        ("score", np.arange(101), "monotonic", None),
        ("tenure", np.arange(73), "noise", None),
        ("diagnosis", [250.01, 401.9, 414.01, 428.0], "monotonic", None),
        ("diagnosis", [250, 401, 414, 428], "monotonic", "classification"),
        ("diagnosis_year", [250, 401, 414, 428], "noise", None),
        ("diagnosis", CODES, "clustered", None),
        ("diagnosis", CODES, "noise", None),
        ("fault_code", CODES, "noise", "classification"),
        ("letter", np.arange(26), "clustered", "classification"),
        ("label", np.arange(26), "noise", "classification"),
        ("rent", CODES, "monotonic", "regression"),
        ("age", np.arange(90), "noise", "regression"),
        ("stars", np.arange(1, 5.5, 0.5), "noise", "regression"),
        ("n_stage", np.arange(4), "noise", None),
        ("diagnosis", [250.01, 401.9, 428] * 700 + [786.5], "noise", None),
        ("species", [*range(20)] * 100 + [20], "clustered", None),
        ("weeks", np.arange(18, 80), "noise", "regression"),
    ],
)
def test_task_is_inferred_unless_ambiguous(target_name, values, feature_type, expected_task):
    """An `expected_task` of None means that the task is ambiguous."""
    rng = np.random.default_rng(0)
    value_indices = rng.integers(len(values), size=3000)
    means = {
        "monotonic": 5 * value_indices[:, None] / len(values),
        "clustered": 2 * rng.normal(size=(999, 4))[np.int_(values)[value_indices]],
    }
    X = rng.normal(size=(3000, 4)) + means.get(feature_type, 0)
    path = write_csv(**dict(zip("abcd", X.T)), **{target_name: np.asarray(values)[value_indices]})
    if expected_task is None:
        with pytest.raises(ValueError, match=r"class labels or a continuous target\. Set data\.task"):
            read_table(path, target_name)
        assert read_table(path, target_name, task="regression").task == "regression"
    else:
        assert read_table(path, target_name).task == expected_task


@pytest.mark.parametrize("name", ["t.csv.gz", "t.arff.gz", "t.parquet", "t.xlsx"])
def test_file_that_exceeds_the_memory_limit_is_rejected(name, monkeypatch, tmp_path):
    header = "@attribute a string\n@attribute y {0,1}\n@data\n" if "arff" in name else "a,y\n"
    frame = pd.DataFrame({"a": ["x" * 9000] * 1000, "y": 1})
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(
            gzip.compress((header + frame.to_csv(header=False, index=False)).encode())
        )
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        write_workbook([["a", "y"], *[[1, 1]] * 3000])
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 500_000)
    with pytest.raises(ValueError, match=f"'{name}' expands .* memory"):
        read_table(name, "y")


def test_overlong_line_is_rejected(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,y\n" + b"0" * 20_000_000, 1))
    with pytest.raises(ValueError, match="a line exceeds the limit"):
        read_table("t.csv.gz", "y")


@pytest.mark.skipif(os.name != "posix", reason="Windows has neither cgroups nor ulimit")
class TestMemoryLimit:
    @pytest.mark.parametrize(
        "membership_line, limit_files",
        [
            ("0::/slurm/job/step", {"slurm/job/memory.max": 5000, "slurm/job/step/memory.max": "max"}),
            ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 5000}),
        ],
    )
    def test_cgroup_limit_is_applied(self, tmp_path, monkeypatch, membership_line, limit_files):
        for name, content in (limit_files | {"cgroup": f"3:cpu:/\n{membership_line}"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(memory, "PROC_CGROUP_PATH", tmp_path / "cgroup")
        monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
        assert memory.get_memory_limit() == 5000

    def test_ulimit_is_applied(self):
        script = "from dynens.utils.memory import *; print(get_memory_limit())"
        command = ["sh", "-c", 'ulimit -v 500000; exec "$0" -c "$1"', sys.executable, script]
        assert subprocess.check_output(command, text=True) == "512000000\n"
