"""Dates without a day or without a format, and codes that look like numbers."""

import numpy as np
import pandas as pd
import pytest

from dynens.data import read_table
from dynens.data.chunks import read_chunks
from dynens.data.frame_inference import parse_training_frame

MONTHS = pd.date_range("1990-01-01", periods=30, freq="MS", unit="us")
TARGET = np.random.default_rng(0).normal(size=30)


@pytest.mark.parametrize("date_format", ["%m/%Y", "%m-%Y", "%Y/%m", "%Y-%m", "%b %Y", "%B-%Y"])
def test_month_is_read_as_its_first_day(date_format, tmp_path):
    path = tmp_path / "sales.csv"
    pd.DataFrame({"month": MONTHS.strftime(date_format), "y": TARGET}).to_csv(path, index=False)
    np.testing.assert_array_equal(read_table(path, "y", time="month").time, MONTHS)


def test_serial_numbers_are_dates_only_under_the_name_of_a_date(tmp_path):
    path = tmp_path / "sales.xlsx"
    # In Excel, 44562 is 2022-01-01.
    serial_numbers = 44562.5 + np.arange(30)
    columns = dict.fromkeys(["OrderDate", "sales to date", "price"], serial_numbers)
    pd.DataFrame(columns | {"y": TARGET}).to_excel(path, index=False)

    table = read_table(path, "y")

    assert [dtype.kind for dtype in table.X.dtypes] == ["M", "f", "f"]
    assert table.X["OrderDate"][1] == pd.Timestamp("2022-01-02 12:00")
    assert "Excel serial numbers: 'OrderDate'" in table.notes[0]
    pd.testing.assert_frame_equal(next(read_chunks(path, table.schema)).X, table.X)


def test_categorical_columns_of_a_file_are_not_parsed_again_as_a_frame(tmp_path):
    path = tmp_path / "stores.csv"
    columns = {"store": np.arange(300) % 100, "gene": ["Abc", "ABC"] * 150, "y": np.tile(TARGET, 10)}
    pd.DataFrame(columns).to_csv(path, index=False)

    frame = parse_training_frame(
        read_table(path, "y", "regression", categorical=["store", "gene"]).X, None, False
    )

    assert frame.column_types == {"store": "category", "gene": "category"}
    assert frame.X["gene"].nunique() == 2


def test_digit_strings_are_codes_if_they_have_one_length_and_repeat():
    X = pd.DataFrame({"postcode": 10_000 + np.arange(300) % 100, "salary": 40_000 + 7 * np.arange(300)})
    frame = parse_training_frame(X.astype(str), None, False)
    assert frame.column_types == {"postcode": "category", "salary": "number"}
