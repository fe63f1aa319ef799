"""A row of a prediction file is parsed independently of the other rows."""

from pathlib import Path

import pandas as pd
import pytest

from dynens.data.chunks import read_chunks
from dynens.data.schema import Column, Layout, Schema

FEATURES = {
    "mass": Column("number"),
    "day": Column("date", dayfirst=True),
    "season": Column("text", values=["Summer", "Winter"]),
}
SCHEMA = Schema(FEATURES, ids=["id"], layout=Layout(separator=",", decimal=".", header=True))
HEADER = "id,mass,day,season,price\n"
ROW = "1,50.125,01/09/2023,Winter,3\n"
RECORD = '{"mass": 1, "day": null, "season": "Winter"}\n'


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_features(text, filename="new.csv", schema=SCHEMA, **options):
    Path(filename).write_text(text)
    return pd.concat(chunk.X for chunk in read_chunks(filename, schema, **options))


def test_json_keys_are_matched_in_each_record():
    assert read_features(RECORD + RECORD.replace('"mass": 1', '"Mass": 2'), "new.jsonl").mass.tolist() == [
        1,
        2,
    ]
    with pytest.raises(ValueError, match=r"Line 2 .* lacks 'mass'.*Unmatched keys: 'mas'"):
        read_features(RECORD + RECORD.replace("mass", "mas"), "new.jsonl")


def test_key_in_a_null_json_object_is_missing():
    schema = Schema({"box.mass": Column("number")})
    assert read_features('{"box": null}\n', "new.jsonl", schema)["box.mass"].isna().all()


def test_cell_that_contradicts_the_training_convention_is_rejected():
    with pytest.raises(ValueError, match=r"'1,5' in data row 2.*data\.decimal"):
        read_features(HEADER + ROW + '2,"1,5",,,\n')
    with pytest.raises(ValueError, match=r"'01/13/2023' in data row 2.*data\.dayfirst"):
        read_features(HEADER + ROW + "2,,01/13/2023,,\n")
    features = read_features(HEADER + ROW + '2,"1,5",01/13/2023,,\n', decimal="comma", dayfirst=False)
    assert features.mass.tolist() == [50125, 1.5]
    assert features.day.dt.day.tolist() == [9, 13]


def test_each_number_has_its_own_decimal_mark_if_training_had_none():
    schema = Schema(FEATURES, layout=Layout(separator=",", header=True))
    assert read_features(HEADER + ROW + '2,"1,5",,,\n', schema=schema).mass.tolist() == [50.125, 1.5]


@pytest.mark.parametrize("row", [",,,,EUR", "-,-,-,-,-", ",,,name,", "#,-,-,text,m2"])
def test_row_of_units_is_rejected(row):
    with pytest.raises(ValueError, match="row of units"):
        read_features(f"{HEADER}{row}\n{ROW}")


@pytest.mark.parametrize("row", ["C7,-,-,-,-", ",,,winter,", "NA,NA,NA,NA,NA", ",,,Spring,4"])
def test_sparse_first_row_is_data(row):
    assert len(read_features(f"{HEADER}{row}\n{ROW}")) == 2
