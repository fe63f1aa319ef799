"""A learner receives each value in its training form, and the schema stores no more than that needs."""

import base64
import json
import warnings
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from dynens import DynamicEnsembleRegressor, load
from dynens.data import read_table
from dynens.data.frame_inference import parse_training_frame
from dynens.utils.input_warnings import InputWarning
from dynens.validation.alignment import check_index_alignment
from tests.ensemble.test_input_forms import fit_recording_model, make_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROW_COUNT = 60
TARGET = np.random.default_rng(0).normal(size=ROW_COUNT)
EMAILS = [f"secret{index}@example.org" for index in range(ROW_COUNT)]
TOKYO_HOURS = pd.Series(pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h", tz="Asia/Tokyo"))


def repeat_cells(cells, name="column"):
    return pd.DataFrame({name: [cells[index % len(cells)] for index in range(ROW_COUNT)]})


def count_rows(table):
    return np.full((len(table), 1), len(table))


def make_one_hot_learner():
    return make_pipeline(OneHotEncoder(), Ridge(alpha=0.01))


@pytest.mark.parametrize(
    "cells, kind",
    [
        (["3.1", "3.10", "3.2"], "text"),
        (["1E1", "10E0", "2E1"], "text"),
        (["1", "1.0", "2.5"], "number"),
        (["-0.0", "0.0", "2.5"], "number"),
    ],
)
def test_codes_that_are_equal_as_numbers_stay_distinct_in_frames_and_files(cells, kind, tmp_path):
    X = repeat_cells(cells)
    X.assign(y=TARGET).to_csv(tmp_path / "table.csv", index=False)
    assert parse_training_frame(X, None, False).schema.features["column"].kind == kind
    assert read_table(tmp_path / "table.csv", "y").schema.features["column"].kind == kind


@pytest.mark.parametrize("prefix", ["", "+49"])
def test_unique_long_digit_strings_are_not_a_feature(prefix):
    X = pd.DataFrame({"phone": [f"{prefix}{100_000_000 + 7 * index}" for index in range(ROW_COUNT)]})
    assert parse_training_frame(X, None, False).column_types == {"phone": "unique"}


@pytest.mark.parametrize(
    "name, training_cells, new_cells, expected",
    [
        ("column", ["1.0", "2.50"], [2.5, "1"], ["2.50", "1.0"]),
        ("column", ["$1,200.00", "-$2.50"], [-3000, 0.125], ["-$3,000.00", "$0.125"]),
        ("column", ["TRUE", "FALSE"], ["false", True], ["FALSE", "TRUE"]),
        ("column", ["1/5/2024", "1/15/2024"], [date(2024, 2, 3), "2024-01-05"], ["2/3/2024", "1/5/2024"]),
        ("column", [1, 2, "3+"], ["1", "3+", 4], [1, "3+", 4]),
        ("column", ["007", "012"], [7, 42], ["007", "042"]),
        ("store_id", [f"{number:04}" for number in range(20)], [7, 123.0], ["0007", "0123"]),
        (
            "column",
            TOKYO_HOURS.astype(str).tolist(),
            [pd.Timestamp("2024-03-01 00:00Z"), "2024-03-01 09:00"],
            ["2024-03-01 09:00:00+09:00"] * 2,
        ),
    ],
)
def test_learner_receives_each_value_in_its_training_form(name, training_cells, new_cells, expected):
    model, received_tables = fit_recording_model(repeat_cells(training_cells, name))
    model.predict([{name: cell} for cell in new_cells])
    assert received_tables[-1][name].tolist() == expected


@pytest.mark.parametrize(
    "training_cells, new_cell",
    [
        (["1.0", "2.50"], 7.5),
        (["3.1", "3.10"], 3.1),
        (["01/02/2024", "03/04/2024"], date(2024, 1, 2)),
        (["2024-01-01 10:00-05:00", "2024-07-01 10:00-04:00"], pd.Timestamp("2024-03-01 00:00Z")),
    ],
)
def test_value_without_a_known_training_form_is_an_error(training_cells, new_cell):
    model, _ = fit_recording_model(repeat_cells(training_cells))
    with pytest.raises(ValueError, match=r"Column 'column' .* with the dtype str"):
        model.predict([{"column": new_cell}])


def test_training_forms_survive_saving(tmp_path):
    X = repeat_cells(["1.0", "2.50"]).assign(day=TOKYO_HOURS.astype(str), mixed=[1, 2, "3+"] * 20)
    model = make_model([make_pipeline(FunctionTransformer(count_rows), Ridge())]).fit(X, TARGET)
    model.save(tmp_path)
    assert load(tmp_path, [count_rows]).model_.schema == model.model_.schema


@pytest.mark.parametrize(
    "categories",
    [pd.interval_range(0, 0.9, 3), pd.date_range("2024", periods=3), pd.period_range("2024-01", periods=3)],
    ids=["intervals", "dates", "periods"],
)
def test_categories_of_any_dtype_are_restored_from_strings(categories):
    X = pd.DataFrame({"column": pd.Categorical.from_codes(np.arange(ROW_COUNT) % 3, categories)})
    model, received_tables = fit_recording_model(X)
    model.predict([{"column": str(categories[2])}])
    assert received_tables[-1]["column"].dtype == X["column"].dtype
    assert received_tables[-1]["column"].cat.codes.tolist() == [2]


def test_categories_are_never_built_from_the_batch():
    X = pd.DataFrame({"email": pd.Categorical(EMAILS)})
    model, received_tables = fit_recording_model(X)

    model.predict(X[7:8])
    pd.testing.assert_frame_equal(received_tables[-1], X[7:8])
    with pytest.warns(InputWarning, match="'email' was categorical in training"):
        model.predict([{"email": EMAILS[7]}])
    assert received_tables[-1]["email"].dtype == "str"


@pytest.mark.parametrize("dtype", ["category", "str"])
@pytest.mark.parametrize(
    "cells", [["Aa", "AA", "aa"], ["AA", "Aa", "b"], ["north", "south", "east"]], ids=str
)
def test_prefit_learner_receives_the_categories_that_fit_did_not_see(cells, dtype):
    X = repeat_cells(cells)
    y = np.arange(ROW_COUNT) % 3 * 5.0
    learner = make_one_hot_learner().fit(X.astype(dtype), y)
    model = DynamicEnsembleRegressor([learner], "mean", cv="prefit", bounds=None)
    model.fit(X[::3].astype(dtype), TARGET[::3])

    for new_rows in (X.astype(dtype), X.to_dict("records")):
        np.testing.assert_allclose(model.predict(new_rows), learner.predict(X), atol=1e-4)


def test_unseen_short_code_is_not_merged_with_another_case():
    model, received_tables = fit_recording_model(repeat_cells(["Aa", "aa"]))
    model.predict([{"column": "AA"}])
    assert received_tables[-1]["column"].tolist() == ["AA"]


def test_naive_date_has_the_utc_offset_of_the_training_strings():
    X = pd.DataFrame({"seen": TOKYO_HOURS.astype(str)})
    model = make_model().fit(X, TOKYO_HOURS.dt.hour + TARGET)
    np.testing.assert_allclose(
        model.predict(X.assign(seen=TOKYO_HOURS.dt.tz_localize(None))), model.predict(X)
    )


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["b", "a"])], ids=["categorical", "enum"])
def test_boosters_accept_polars_categories(dtype):
    lightgbm = pytest.importorskip("lightgbm")
    xgboost = pytest.importorskip("xgboost")
    X = pl.DataFrame({"column": pl.Series(["a", "b"] * 30, dtype=dtype)})
    y = np.tile([0.0, 1.0], 30)
    booster = lightgbm.LGBMRegressor(learning_rate=1, min_child_samples=2, min_data_per_group=2, verbose=-1)
    learners = [
        GridSearchCV(booster, {"n_estimators": [2]}, cv=2),
        xgboost.XGBRegressor(n_estimators=2, learning_rate=1, enable_categorical=True),
    ]
    model = make_model(learners).fit(X, y)
    np.testing.assert_allclose([model.predict(X[index])[0] for index in (0, 1)], [0, 1], atol=0.05)


def test_catboost_accepts_an_unseen_category():
    catboost = pytest.importorskip("catboost")
    learner = catboost.CatBoostRegressor(2, cat_features=("column",), verbose=0, allow_writing_files=False)
    model = make_model([learner]).fit(repeat_cells(["a", "b"]).astype("category"), TARGET)
    assert np.isfinite(model.predict([{"column": "new"}])).all()


def test_failure_on_a_polars_frame_names_the_conversion_to_pandas():
    selector = make_column_transformer(("passthrough", make_column_selector(dtype_include="number")))
    with pytest.raises(ValueError, match=r"pass X\.to_pandas\(\)"):
        make_model([make_pipeline(selector, Ridge())]).fit(pl.DataFrame({"size": TARGET}), TARGET)


def test_learner_does_not_receive_the_pandas_index_of_an_arrow_table():
    table = pa.table(pd.DataFrame({"size": TARGET}).sample(frac=1, random_state=0))
    model, received_tables = fit_recording_model(table)
    model.predict(table)
    assert {tuple(received.column_names) for received in received_tables} == {("size",)}


def test_invalid_string_is_missing_for_the_encoders_and_unchanged_for_a_learner():
    model, received_tables = fit_recording_model(pd.DataFrame({"code": (100 + np.arange(60)).astype(str)}))
    expected = model.predict([{"code": None}, {"code": "120"}])
    with pytest.warns(InputWarning, match="'code' has 'V45'"):
        actual = model.predict([{"code": "V45"}, {"code": "120"}])
    np.testing.assert_allclose(actual, expected)
    assert received_tables[-1]["code"].tolist() == ["V45", "120"]


@pytest.mark.parametrize("features", [["size"], [0], [True, False, False]], ids=str)
def test_column_that_nothing_reads_is_neither_parsed_nor_stored(features):
    X = pd.DataFrame({"size": TARGET, "day": TOKYO_HOURS.astype(str), "email": EMAILS[:20] * 3})
    outputs = np.random.default_rng(1).normal(size=(ROW_COUNT, 2))
    model = DynamicEnsembleRegressor("precomputed", "mean", features=features).fit(X, TARGET, outputs)

    np.testing.assert_allclose(model.predict(X.assign(day="pending"), outputs), model.predict(X, outputs))
    assert "secret" not in json.dumps(model.model_.schema.to_dict())


@pytest.mark.parametrize(
    "cells",
    [
        pd.Categorical(["no comment given"] * 20 + [f"secret note {index}" for index in range(40)]),
        pd.Categorical(EMAILS[:20] + [None] * 40),
        [EMAILS[0].upper(), *EMAILS[:29]] + [None] * 30,
        ["none@example.org"] * 10 + EMAILS[:50],
    ],
    ids=["notes", "sparse categories", "sparse strings with a variant", "mostly unique strings"],
)
def test_schema_for_a_learner_has_no_text_of_a_single_row(cells):
    X = pd.DataFrame({"contact": cells, "size": TARGET})
    model, received_tables = fit_recording_model(X)
    model.predict(X)
    assert "secret" not in json.dumps(model.model_.schema.to_dict()).lower()
    pd.testing.assert_frame_equal(received_tables[-1], X)


def test_arrow_schema_has_no_values_of_a_unique_enum():
    X = pl.DataFrame({"email": pl.Series(EMAILS, dtype=pl.Enum(EMAILS)), "size": TARGET})
    model, received_tables = fit_recording_model(X)
    model.predict(X[:2])
    assert b"secret" not in base64.b64decode(model.model_.schema.arrow_schema)
    assert received_tables[-1].schema == X.schema


def test_positional_remedy_is_first_if_an_index_is_the_default():
    X = pd.DataFrame({"size": TARGET}).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="To match the rows by position"):
        check_index_alignment(None, X, pd.Series(TARGET))
    with pytest.raises(ValueError, match="To match the rows by index"):
        check_index_alignment(None, X, X["size"][::-1])


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA], ids=str)
@pytest.mark.parametrize("cells", [[True, False], ["red", "blue"], ["1.5", "2.5"]], ids=str)
def test_a_learner_gets_the_training_columns_missing_value_in_any_batch(cells, missing_value):
    X = pd.DataFrame({"column": pd.Series([*cells, missing_value] * (ROW_COUNT // 3), dtype=object)})
    X["x"] = TARGET
    model, received_tables = fit_recording_model(X)
    records = [{"column": None, "x": 0.0}, {"column": cells[0], "x": 0.0}]

    for batch in (X.iloc[2:4], X.iloc[[2]], records, records[:1]):
        model.predict(batch)
        assert repr(received_tables[-1]["column"].tolist()[0]) == repr(missing_value)


def test_a_column_that_was_empty_in_training_is_not_reported_at_prediction():
    X = pd.DataFrame({"x": TARGET, "comment": np.nan})
    model = make_model().fit(X, TARGET)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        model.predict(X)
    assert caught_warnings == []
