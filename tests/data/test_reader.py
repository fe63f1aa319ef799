"""Reading files for training and for prediction."""

import csv
import gzip
import json
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from dynens.data import delimited, read_table, text_files
from dynens.data.array_files import read_outputs
from dynens.data.chunks import read_chunks
from dynens.data.schema import Schema
from dynens.data.table import Table
from dynens.validation.column_types import is_id_column
from dynens.validation.task import infer_task

N_ROWS = 40
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "when": pd.date_range("2024-01-05", periods=N_ROWS, freq="3D", unit="us"),
        "price": rng.normal(0, 2000, N_ROWS).round(2),
        "age": rng.integers(18, 80, N_ROWS).astype(float),
        "town": rng.choice(["Köln", "St. Gallen, CH", "NA"], N_ROWS),
        "code": rng.choice(["007", "1", "A"], N_ROWS),
        "left": rng.choice(["yes", "no"], N_ROWS),
    }
)
FEATURES = FRAME.drop(columns="left")
CSV_TEXT = FRAME.to_csv(index=False)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text, bytes, or a dict of columns (as CSV with semicolons) to a file."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        if isinstance(content, dict):
            content = pd.DataFrame(content).to_csv(index=False, sep=";")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def add_target(**columns):
    n_rows = len(next(iter(columns.values())))
    return {**columns, "y": np.arange(n_rows) % 2}


def read_features(path, schema, **options):
    """Read features as `dynens predict` does, after a JSON round trip of `schema`."""
    loaded_schema = Schema.from_dict(json.loads(json.dumps(schema.to_dict(), sort_keys=True)))
    return pd.concat(chunk.X for chunk in read_chunks(path, loaded_schema, **options))


FILE_VARIANTS = {
    "plain.csv": CSV_TEXT,
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "pipes.txt": FRAME.to_csv(index=False, sep="|", lineterminator="\r"),
    "spaces.dat": FRAME.to_csv(index=False, sep=" "),
    "german.csv": FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y").encode("cp1252"),
    "american.csv": FRAME.to_csv(index=False, date_format="%m/%d/%y %I:%M %p", float_format="{:,.2f}".format),
    "months.csv": FRAME.to_csv(index=False, date_format="%d-%b-%Y"),
    "bom.csv": CSV_TEXT.encode("utf-8-sig"),
    "unicode.txt": CSV_TEXT.encode("utf-16"),
    "decomposed.csv": CSV_TEXT.replace("ö", "o\u0308"),
    "compressed.csv.gz": gzip.compress(CSV_TEXT.encode()),
    "titles.csv": "Report\nExported,2024-05-01\n\n" + CSV_TEXT.replace("\n", "\n  \n", 3) + ",,,,,\n",
    "trailing-separator.csv": CSV_TEXT.replace("\n", ",\n"),
    "trailing-separator-below-header.csv": CSV_TEXT.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaced.csv": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "pandas-index.csv": FRAME.to_csv(),
    "row-names.csv": FRAME.to_csv(index_label=False),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_parse_identically_in_training_and_prediction(write_file, name):
    path = write_file(FILE_VARIANTS[name], name)

    table = read_table(path, "left")

    pd.testing.assert_frame_equal(table.X, FEATURES)
    pd.testing.assert_series_equal(table.y, FRAME["left"])
    schema = read_table(write_file(CSV_TEXT, "train.csv"), "left").schema
    pd.testing.assert_frame_equal(read_features(path, schema, chunk_size=7), FEATURES)


def test_parquet_and_excel_match_csv(write_file, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"Notes": ["none"]}).to_excel(writer, sheet_name="About", index=False)
        FRAME.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)

    for path in (tmp_path / "t.parquet", tmp_path / "t.xlsx"):
        table = read_table(path, "left")
        pd.testing.assert_frame_equal(table.X, FEATURES)
        pd.testing.assert_frame_equal(read_features(write_file(CSV_TEXT), table.schema), FEATURES)
        pd.testing.assert_frame_equal(
            read_features(path, read_table(write_file(CSV_TEXT), "left").schema), FEATURES
        )


def test_ambiguous_sheets_require_the_sheet_option(tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as writer:
        FRAME[:25].to_excel(writer, sheet_name="2023", index=False)
        FRAME[25:].to_excel(writer, sheet_name="2024", index=False)

    with pytest.raises(ValueError, match=r"data\.sheet"):
        read_table(path, "left")
    assert len(read_table(path, "left", sheet=2024).y) == 15


def test_parquet_types_are_converted(tmp_path):
    columns = {
        "money": [Decimal("1.50"), None],
        "day": [date(2024, 2, 1), None],
        "hour": [time(6, 30), None],
        "wait": [timedelta(minutes=1), None],
        "flag": [True, None],
        "half": pa.array(np.array([0.5, np.nan], dtype="float16")),
        "zone": pa.array([3, None]).dictionary_encode().cast(pa.string()),
        "list": [[1], [2]],
        "nothing": [None, None],
        "y": [0.5, 1.5],
    }
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table(columns), path)

    table = read_table(path, "y")

    assert table.X.iloc[0].tolist() == [1.5, pd.Timestamp("2024-02-01"), 6.5, 60, 1, 0.5, "3"]
    assert table.X.iloc[1].isna().all()
    assert list(table.dropped) == ["list", "nothing"]


def test_arff_attributes_are_parsed(write_file):
    text = "% note\n@relation r\n@attribute 'a b' real\n@attribute n {1,2}\n@attribute s string\n"
    text += "@attribute c {é,'x, y'}\n@data\n1.5,1,'it\\'s',é\n?, 2, plain, 'x, y'\n"

    table = read_table(write_file(text, "t.arff"), "c")

    expected = pd.DataFrame({"a b": [1.5, np.nan], "n": ["1", "2"], "s": ["it's", "plain"]})
    pd.testing.assert_frame_equal(table.X, expected)
    assert table.y.tolist() == ["é", "x, y"]


def test_block_boundary_may_fall_inside_a_quoted_newline(write_file, monkeypatch):
    notes = [f'line "{i}"\nnext, line' if i % 7 == 0 else f"plain {i}" for i in range(400)]
    frame = pd.DataFrame(add_target(x=np.arange(400) / 8, note=notes))
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 50)
    path = write_file(frame.to_csv(index=False))

    table = read_table(path, "y")

    pd.testing.assert_frame_equal(table.X, frame[["x", "note"]])
    pd.testing.assert_frame_equal(read_features(path, table.schema), table.X)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,234.50", "($3.00)", "-$2", "7"], [1234.5, -3, -2, 7]),
        (["1.234,5 €", "2 000,25 €", "3,5- €", "1.000 €"], [1234.5, 2000.25, -3.5, 1000]),
        ([" $ -  ", " $ 1,200.00 ", " $ (3.00)", "$4", "-"], [0, 1200, -3, 4, np.nan]),
        (["5%", "12 %", "−3%", "0%"], [5, 12, -3, 0]),
        (["1.5 kg", "2 kg", "1e3 kg", "+4 kg"], [1.5, 2, 1000, 4]),
        (["?", "n/a", "#DIV/0!", "inf", " 2 ", "-200.0", "999"], [*[np.nan] * 4, 2, np.nan, 999]),
        (["TRUE", "false", "NA"], [1, 0, np.nan]),
        (["18.30.00", "6:15", "12:00 AM", "1:00 pm"], [18.5, 6.25, 0, 13]),
    ],
)
def test_formatted_numbers_are_parsed(write_file, cells, expected):
    table = read_table(write_file(add_target(x=cells)), "y", missing=-200)
    np.testing.assert_array_equal(table.X["x"], expected)


@pytest.mark.parametrize(
    "cells",
    [["007", "012", "100"], [*"012" * 9, "3+", "3+"], ["2WD", "4WD", "4WD"], ["1.2.10", "1.3.11", "2.1.12"]],
)
def test_codes_are_parsed_as_text(write_file, cells):
    assert read_table(write_file(add_target(x=cells)), "y").X["x"].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "option_name", "option_value", "expected_first"),
    [
        (["1,234", "2,500"], "decimal", "comma", 1.234),
        (["1.234", "2.500"], "decimal", "comma", 1234),
        (["01/02/2024", "03/04/2024"], "dayfirst", True, pd.Timestamp("2024-02-01")),
        (["01/02/2024", "03/04/2024"], "dayfirst", False, pd.Timestamp("2024-01-02")),
        ([*map(str, range(5000)), "oops"], "missing", "oops", 0),
        ([*map(str, range(30)), *["refused"] * 40], "categorical", "x", "0"),
        (["1.2k", *map(str, range(30))], "categorical", "x", "1.2k"),
    ],
)
def test_ambiguous_column_error_names_the_resolving_option(
    write_file, cells, option_name, option_value, expected_first
):
    path = write_file(add_target(x=cells))
    with pytest.raises(ValueError, match=rf"'x'.*data\.{option_name}"):
        read_table(path, "y")
    assert read_table(path, "y", **{option_name: option_value}).X["x"][0] == expected_first


def test_thousands_separator_is_not_parsed_as_decimal_mark(write_file):
    path = write_file("x\ty\n" + "1.360\ta\n965\tb\n" * 3)
    with pytest.raises(ValueError, match=r"data\.decimal"):
        read_table(path, "y")
    assert read_table(path, "y", decimal="comma").X["x"].tolist() == [1360, 965] * 3


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CSV_TEXT, {"target": "lefft"}, "Did you mean 'left'"),
        (CSV_TEXT, {"target": 6}, "from 0 to 5"),
        (CSV_TEXT, {"drop": "agee"}, r"data\.drop.*'age'"),
        (CSV_TEXT, {"task": "ranking"}, r"data\.task"),
        (CSV_TEXT, {"task": "regression"}, "not a number"),
        (CSV_TEXT, {"encoding": "ascii"}, r"data\.encoding"),
        (CSV_TEXT, {"encoding": "klingon"}, r"data\.encoding"),
        (CSV_TEXT, {"time": "town"}, r"data\.time"),
        (CSV_TEXT + f",,{FRAME.age.sum()},Summe,,no\n", {}, "'age' is the sum"),
        ("d,left\n13/01/2024,a\n01/13/2024,b\n", {}, "not a date"),
        (CSV_TEXT + "1,2\n", {}, "Line 42 has 2 fields"),
        (CSV_TEXT + "Total,1,2,,,\n", {}, "'Total'"),
        ('a,b,left\n1,"x,yes\n2,y",no\n3,"z,no\n', {}, "Line 4 has a stray or unclosed quote"),
        ("a,left\n1,yes\n2,yes\n", {}, "only the value 'yes'"),
        ("a,left\n" + "".join(f"1,u{i}\n" for i in range(30)), {}, "looks like an ID"),
        ("a,id\n" + "".join(f"1,{i}\n" for i in range(30)), {"target": "id"}, "looks like an ID"),
        ("a,left\n" + "".join(f"1,{i * 7 % 100}\n" for i in range(100)), {}, "looks like an ID"),
        ("land,2019,2020\nA,1,2\nB,3,4\n", {"target": 2}, r"data\.header"),
        ("about 1,2,3,4\n1,2,3,4\n5,6,7,8\n", {"target": 3}, r"data\.header"),
        ("a,b\n1,u\n2,yes\n3,v\n4,w\n", {"target": "yes"}, "no column 'yes'"),
        ("1,2,0\n3,4,1\n", {}, "pass the column's 0-based position"),
        ("a,left\n", {}, "no data rows"),
        ("", {}, "empty"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_invalid_input_error_names_the_cause(write_file, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_table(write_file(text), **{"target": "left", **options})


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz"])
def test_corrupt_or_missing_file_error_names_the_file(write_file, name):
    path = write_file("not what its name says", name)
    with pytest.raises(ValueError, match="cannot be read"):
        read_table(path, "y")
    with pytest.raises(FileNotFoundError, match=f"Did you mean '{name}'"):
        read_table(path.with_name("t" + name), "y")


@pytest.mark.parametrize(
    ("cells", "expected_labels"),
    [
        (["NA", "None", "007", "?", ""], ["NA", "None", "007"]),
        (["-1", "+1", "NA", "1.0"], [-1, 1, 1]),
        (["None", "1", "2"], ["None", "1", "2"]),
        (["", "True", "false"], [True, False]),
    ],
)
def test_labels_are_preserved_and_unlabeled_rows_are_counted(write_file, cells, expected_labels):
    table = read_table(write_file({"x": range(len(cells)), "y": cells}), "y")

    assert table.y.tolist() == expected_labels
    assert table.n_unlabeled == len(cells) - len(expected_labels)
    assert table.X["x"].tolist() == table.X.index.tolist() == table.y.index.tolist()


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (np.repeat([10, 20, 30], 9), "classification"),
        (np.repeat(range(1, 8), [900, 5, 9, 200, 70, 2, 3]), "classification"),
        (rng.integers(0, 1000, 50_000), "classification"),
        (pd.Categorical(range(50)), "classification"),
        (np.repeat(range(3, 10), [3, 20, 200, 280, 100, 20, 1]), "regression"),
        (rng.poisson(6, 2000), "regression"),
        (np.repeat(range(8), [446, 669, 502, 251, 94, 28, 1, 2]), "regression"),
        (pd.Series(np.repeat(range(2018, 2024), 9), name="ModelYear"), "regression"),
        (pd.Series(np.repeat(range(101, 900, 37), 9), name="fault_code"), "classification"),
        (rng.integers(18, 80, 2000), "regression"),
        (rng.normal(size=50) * 1e-9, "regression"),
    ],
)
def test_infer_task(y, task):
    assert infer_task(pd.Series(y)) == task


def test_features_from_parquet_are_writable(tmp_path):
    FRAME.to_parquet(tmp_path / "table.parquet")
    X = read_table(tmp_path / "table.parquet", "left").X
    X.loc[0] = X.loc[1]
    assert X.loc[0].tolist() == FEATURES.loc[1].tolist()


def test_small_count_inferred_as_classes_produces_a_note(write_file):
    path = write_file({"age": FRAME.age, "visits": np.repeat(range(5), [14, 14, 7, 3, 2])})
    assert read_table(path, "visits").notes == [
        "The integers 0 to 4 in 'visits' are treated as class labels. "
        "If they are counts or measurements, set data.task=regression."
    ]
    assert read_table(path, "visits", "classification").notes == []


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("PassengerId", range(50), True),
        ("Unnamed: 0", range(50), True),
        ("customer_id", np.arange(50) // 2, True),
        ("ref", [f"X-{i}" for i in range(50)], True),
        ("store_id", np.arange(50) % 3, False),
        ("humid", range(50), False),
        ("Reynolds number", range(50), False),
        ("pipe ID", np.arange(50) / 7, False),
        ("weight", [f"{i}kg" for i in range(50)], False),
        ("review", [f"I gave it {i}" for i in range(50)], False),
        (0, pd.date_range("2024", periods=50).strftime("%d-%b-%Y"), False),
    ],
)
def test_is_id_column(name, values, expected):
    assert is_id_column(pd.Series(values, name=name)) is expected


def test_ids_are_dropped_and_a_repeated_id_is_the_group(write_file):
    indices = np.arange(N_ROWS)
    ids = [f"{index:04}" for index in indices]
    path = write_file(add_target(id=ids, customer_id=indices // 2, store_id=indices % 3, x=indices))

    table = read_table(path, "y")

    assert table.dropped == {"id": "ID", "customer_id": "group"}
    assert table.groups.tolist() == (indices // 2).tolist()
    assert "'customer_id' repeats" in table.notes[0]
    assert table.get_summary()["categorical"] == ["store_id"]
    assert next(read_chunks(path, table.schema)).ids.iloc[3].tolist() == ["0003", "1"]
    assert read_table(path, "y", group=False).groups is None
    assert list(read_table(path, "y", group="store_id", keep="id").X) == ["id", "x"]


def test_date_index_is_a_feature_and_orders_the_rows(write_file):
    table = read_table(write_file(FRAME.set_index("when").rename_axis(None)[::-1].to_csv()), "left", time=0)
    assert table.X.iloc[:, 0].tolist() == FRAME["when"][::-1].tolist()
    assert table.time.argsort().tolist() == list(range(N_ROWS))[::-1]


def test_leakage_note_names_only_the_leaking_column(write_file):
    x, noise = np.random.default_rng(1).normal(size=(2, 300))
    for y in (np.exp(x), np.where(x > 0, "up", "down")):
        (note,) = read_table(write_file({"leak": -x, "useful": x + noise, "constant": 1, "y": y}), "y").notes
        assert "by 'leak' alone" in note


def test_summary_counts_duplicates_like_pandas():
    frame = pd.DataFrame(np.random.default_rng(2).choice([0, 1, np.nan], (200, 4)), columns=list("abcd"))
    frame["y"] = np.arange(200) % 2
    table = Table(frame.drop(columns="y"), frame["y"], "classification", "t", dropped={"id": "ID"})

    assert json.loads(json.dumps(table.get_summary()))["duplicates"] == frame.duplicated().sum()
    assert "4 numeric; target 'y' (classification, 2 classes); dropped: 'id' (ID)" in table.describe()


def test_duplicate_column_names_get_numeric_suffixes(write_file):
    assert list(read_table(write_file("a,a,a.1,a,y\n1,2,3,4,0\n5,6,7,8,1\n"), "y").X) == [
        "a",
        "a.2",
        "a.1",
        "a.3",
    ]


def test_prediction_matches_columns_by_name_and_reports_errors(write_file):
    schema = read_table(write_file(CSV_TEXT), "left").schema
    reordered = FEATURES.iloc[:, ::-1].rename(columns=str.upper).assign(extra=1)

    pd.testing.assert_frame_equal(read_features(write_file(reordered.to_csv()), schema), FEATURES)
    with pytest.raises(ValueError, match="lacks 'age'"):
        read_features(write_file(FEATURES.drop(columns="age").to_csv()), schema)
    with pytest.raises(ValueError, match="'age' has 'old' in data row 40"):
        read_features(write_file(FEATURES.assign(age=[1] * 39 + ["old"]).to_csv()), schema)


def test_single_row_is_parsed_as_in_training(write_file):
    header = "d;x;code;y\n"
    row = "01/02/2024;1.234;1;a\n"
    table = read_table(write_file(header + row + "13/02/2024;0,5;A;b\n"), "y")

    assert table.X.iloc[0].tolist() == [pd.Timestamp("2024-02-01"), 1234, "1"]
    pd.testing.assert_frame_equal(read_features(write_file(header + row), table.schema), table.X[:1])


def test_single_column_file_is_not_split(write_file):
    schema = read_table(write_file("x;y\n1,5;a\n2,5;b\n"), "y").schema
    assert read_features(write_file("x\n1,5\n2,25\n"), schema)["x"].tolist() == [1.5, 2.25]


@pytest.mark.parametrize("target", [0, 5])
@pytest.mark.parametrize("n_rows", [1, N_ROWS])
def test_headerless_file_is_read_with_or_without_the_target(write_file, target, n_rows):
    frame = FEATURES.copy()
    frame.insert(target, "left", FRAME["left"])
    table = read_table(write_file(frame.to_csv(index=False, header=False)), target)

    assert table.X.to_numpy().tolist() == FEATURES.to_numpy().tolist()
    for new_frame in (frame, FEATURES):
        path = write_file(new_frame[:n_rows].to_csv(index=False, header=False))
        pd.testing.assert_frame_equal(read_features(path, table.schema), table.X[:n_rows])


def test_dataframe_schema_restores_dtypes_and_categories(write_file):
    frame = FEATURES.assign(
        town=" " + FEATURES["town"],
        count=np.arange(N_ROWS),
        size=pd.Categorical([3, 1, None, 3] * 10, [3, 1]),
    )
    pd.testing.assert_frame_equal(read_features(write_file(frame.to_csv()), Schema.from_arrays(frame)), frame)

    unnamed = pd.DataFrame(np.eye(3) / 2)
    for header in (True, False):
        path = write_file(unnamed.to_csv(index=False, header=header))
        np.testing.assert_array_equal(read_features(path, Schema.from_arrays(unnamed)), unnamed)


def test_score_columns_become_outputs(write_file):
    path = write_file({"score_a": [0.1, 0.2, 0.3], "score_b": [1, 0, 1], "y": ["a", "", "b"]})

    table = read_table(path, "y", outputs="score_*")

    assert table.X.shape == (2, 0)
    assert table.outputs.to_dict("list") == {"score_a": [0.1, 0.3], "score_b": [1, 1]}
    assert next(read_chunks(path, table.schema)).outputs.shape == (3, 2)


def test_array_outputs_are_aligned_with_labeled_rows(write_file, tmp_path):
    path = write_file({"x": [1, 2, 3], "y": ["a", "", "b"]})
    outputs = np.random.default_rng(3).dirichlet([1, 1], (3, 2))
    outputs_by_learner = {"cnn": outputs[:, 0].copy(), "vit": outputs[:, 1].copy()}
    np.save(tmp_path / "o.npy", outputs)
    np.savez(tmp_path / "o.npz", **outputs_by_learner)
    save_file(outputs_by_learner, tmp_path / "o.safetensors")

    for name, expected_names in [
        ("o.npy", None),
        ("o.npz", ["cnn", "vit"]),
        ("o.safetensors", ["cnn", "vit"]),
    ]:
        table = read_table(path, "y", outputs=str(tmp_path / name))
        np.testing.assert_array_equal(table.outputs, outputs[[0, 2]].astype("float32"), strict=True)
        assert table.learner_names == expected_names
    np.testing.assert_allclose(read_outputs(tmp_path / "o.npz", ["vit", "cnn"])[0], outputs[:, ::-1], 1e-6)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.ones((5, 2)), "for 5 rows"), (np.ones(3), r"\(3,\)"), (np.array([{}, {}, {}]), "Python objects")],
)
def test_invalid_array_outputs_are_rejected(write_file, tmp_path, array, message):
    np.save(tmp_path / "o.npy", array)
    with pytest.raises(ValueError, match=message):
        read_table(write_file(add_target(x=[1, 2, 3])), "y", outputs=tmp_path / "o.npy")


def test_public_files_match_their_manifest(shared):
    for entry in pd.read_csv(shared / "files/MANIFEST.csv").itertuples():
        path = shared / "files" / entry.file
        target = entry.target.split()[-1] if "no header" in entry.target else entry.target
        table = read_table(path, target)

        # The manifest does not count R's row names.
        n_columns = table.X.shape[1] + 1 + len(set(table.dropped) - {"column_0"})
        assert (f"{len(table.y)} x {n_columns}", table.task) == (entry.right_reading, entry.task)
        pd.testing.assert_frame_equal(read_features(path, table.schema), table.X)


def test_public_tables_have_the_expected_task_and_shape(shared):
    for entry in pd.read_csv(shared / "data/MANIFEST.csv").itertuples():
        table = read_table(shared / "data" / entry.file, "target")

        assert table.task == ("regression" if entry.file.startswith("regression") else "classification")
        assert (*table.X.shape, table.n_duplicates) == (entry.rows, entry.features, entry.duplicate_rows)


@pytest.mark.parametrize("label", ["✓", "€", "Plzeň", "½", "µg/m³", "東京"])
def test_non_ascii_symbols_are_decoded_correctly(write_file, label):
    text = "x,y\n" + f"1,{label}\n2,b\n" * 15
    for encoding in ("utf-8", "utf-16", "cp1252"):
        content = text.encode(encoding, "replace")
        if content.decode(encoding) == text:
            assert read_table(write_file(content), "y").y[0] == label


def test_charset_declaration_in_a_cell_does_not_select_the_encoding(write_file):
    path = write_file("x,y\n<meta charset=windows-1252>,Köln\nb,Bonn\n")
    assert read_table(path, "y").y.tolist() == ["Köln", "Bonn"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("sample_size", range(20, 28, 2))
def test_encoding_is_detected_wherever_the_sample_ends(write_file, monkeypatch, encoding, sample_size):
    monkeypatch.setattr(text_files, "_ENCODING_SAMPLE_BYTES", sample_size)
    text = "x,y\n" + "1,€€\n2,é\n" * 15

    table = read_table(write_file(text.encode(encoding)), "y")

    assert list(table.X) == ["x"]
    assert table.y.tolist() == ["€€", "é"] * 15
    assert any("cp1252" in note for note in table.notes) == (encoding == "cp1252")


def test_prediction_accepts_the_training_code_page_or_unicode(write_file):
    text = "x,y\n東京、北,a\n大阪,b\n"
    with pytest.raises(ValueError, match=r"data\.encoding"):
        read_table(write_file(text.encode("cp932")), "y")
    schema = read_table(write_file(text.encode("cp932")), "y", encoding="cp932").schema
    for encoding in ("cp932", "utf-8"):
        assert read_features(write_file(text.encode(encoding)), schema)["x"].tolist() == ["東京、北", "大阪"]


def test_label_variants_are_merged_except_for_short_codes(write_file):
    towns = ["New York", "new  york", "New York", "Rome"]
    genes = ["AA", "Aa", "aa", "AA"]
    y = ["yes", "YES", "no", "yes"]
    path = write_file({"town": towns, "gene": genes, "y": y})

    table = read_table(path, "y")

    assert table.X.to_dict("list") == {"town": [*["New York"] * 3, "Rome"], "gene": genes}
    assert table.y.tolist() == ["yes", "yes", "no", "yes"]
    assert any("'YES' and 'yes'" in note for note in table.notes)
    pd.testing.assert_frame_equal(read_features(path, table.schema), table.X)
    assert read_table(path, "y", categorical="y").y.tolist() == y


def test_pandas_row_numbers_are_neither_a_feature_nor_a_group(write_file, tmp_path):
    concatenated = FRAME.set_axis(np.arange(N_ROWS) % 20)
    concatenated.to_parquet(tmp_path / "t.parquet")
    for path in (write_file(concatenated.to_csv()), tmp_path / "t.parquet"):
        table = read_table(path, -1)
        pd.testing.assert_frame_equal(table.X, FEATURES)
        assert table.groups is None
    FRAME.set_index("when").rename_axis(None).to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet", "left").X["index"].tolist() == FRAME["when"].tolist()


def test_excel_numbers_in_a_mixed_column_are_not_ambiguous(tmp_path):
    x = [1.003, 1.005, 1.007, 100, 200, 300, "n/a"]
    path = tmp_path / "t.xlsx"
    pd.DataFrame(add_target(x=x)).to_excel(path, index=False)
    np.testing.assert_array_equal(read_table(path, "y").X["x"], [*x[:-1], np.nan])


US_CSV_TEXT = "x,d,p,b,y\n1.5,01/13/2024,12%,t,a\n2.5,0000-00-00,7%,f,b\n"
JANUARY_2 = pd.Timestamp("2024-01-02")
FEBRUARY_1 = pd.Timestamp("2024-02-01")


@pytest.mark.parametrize(
    ("text", "expected_row"),
    [
        ('x,d,p,b\n"1,360",01/02/2024,5%,TRUE\n', [1360, JANUARY_2, 5, "t"]),
        ("x;d;p;b\n1;01/02/2024;0;0\n1;13/02/2024;5%;1\n", [1, FEBRUARY_1, 0, "f"]),
        ("x;d;p;b\n1,5;01.02.2024;5 %;no\n", [1.5, FEBRUARY_1, 5, "f"]),
    ],
)
def test_prediction_format_is_inferred_or_defaults_to_training(write_file, text, expected_row):
    schema = read_table(write_file(US_CSV_TEXT), "y").schema
    assert read_features(write_file(text), schema).iloc[0].tolist() == expected_row


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;d;p;b\n1;01/02/2024;5%;t\n", r"data\.dayfirst"),
        ("x,d,p,b\n1,01.02.2024,5%,t\n", r"data\.dayfirst"),
        ('x,d,p,b,extra\n"1,360",,5%,t,"2,5"\n', r"data\.decimal"),
        ("x,d,p,b\n1,,0.12,t\n", "not a percentage"),
        ("id,x,d,p,b\n1,1,,5%,t\nTotal,1,,5%,\n", "totals row"),
    ],
)
def test_ambiguous_prediction_file_is_rejected(write_file, text, message):
    schema = read_table(write_file(US_CSV_TEXT), "y").schema
    with pytest.raises(ValueError, match=message):
        read_features(write_file(text), schema)


def test_category_named_total_is_not_a_totals_row(write_file):
    schema = read_table(write_file("cover,y\nTotal,a\nPart,b\n"), "y").schema
    assert read_features(write_file("cover\nTotal\n"), schema)["cover"].tolist() == ["Total"]


def test_first_row_of_0_and_1_is_a_header_only_above_floats(write_file):
    schema = Schema.from_arrays(pd.DataFrame(np.eye(2)))
    assert read_features(write_file("0,1\n0.5,2.0\n"), schema).to_numpy().tolist() == [[0.5, 2]]
    path = write_file("0,1\n3,2\n")
    with pytest.raises(ValueError, match=r"data\.header"):
        read_features(path, schema)
    assert len(read_features(path, schema, header=False)) == 2


def test_bfloat16_outputs_are_read(tmp_path):
    outputs = torch.tensor([[0.25, 0.5], [1, 0]], dtype=torch.bfloat16)
    safetensors.torch.save_file({"outputs": outputs}, tmp_path / "o.safetensors")
    assert read_outputs(tmp_path / "o.safetensors")[0].tolist() == outputs.tolist()
