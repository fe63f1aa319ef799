"""A table gives the same predictions and errors as a file, a frame or records, in any batch."""

import json
import re
from datetime import date, time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dynens import DynamicEnsembleRegressor, evaluate, load
from dynens.data import read_table
from dynens.data.chunks import read_chunks
from dynens.ensemble.fit import fit_ensemble
from dynens.ensemble.inputs import build_dataset
from dynens.estimators import get_config
from dynens.pool.encoded import Encoded
from dynens.runs.evaluate import evaluate_table
from dynens.utils.input_warnings import InputWarning

pytestmark = pytest.mark.filterwarnings("ignore:These columns are dropped")

ROW_COUNT = 120
TIMEZONE = "America/New_York"
FILE_WRITERS = {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}
CONVERTERS = {
    "pandas": lambda X: X,
    "strings": lambda X: X.astype(object).map(str, na_action="ignore").astype("str"),
    "polars": pl.from_pandas,
    "arrow": lambda X: pa.Table.from_pandas(X, preserve_index=False),
    "records": lambda X: X.astype(object).where(X.notna(), None).to_dict("records"),
    "json": lambda X: json.loads(X.to_json(orient="records", date_format="iso", double_precision=15)),
}
FORMS = [*FILE_WRITERS, *CONVERTERS]


def make_table(seed, row_count=ROW_COUNT):
    """Return a table of every column type, with missing values, and a target that depends on its columns."""
    rng = np.random.default_rng(seed)
    days = pd.to_timedelta(rng.integers(0, 700, row_count), "D")
    minutes = rng.integers(0, 1440, row_count)
    words = ["late", "broken", "fine", "great", "refund", "slow", "quick", "nice"]
    X = pd.DataFrame(
        {
            "size": rng.normal(size=row_count).round(4),
            "visits": rng.integers(0, 5000, row_count),
            "is_member": pd.array(rng.random(row_count) < 0.5, "boolean"),
            "season": rng.choice(["Winter", "Summer", "Late autumn"], row_count),
            "postcode": rng.choice(["01234", "00501", "10001"], row_count),
            "level": pd.Categorical(rng.choice(["low", "high"], row_count)),
            "joined": pd.Timestamp("2022-01-01") + days,
            "seen": (pd.Timestamp("2023-01-01", tz="UTC") + days / 2).tz_convert(TIMEZONE),
            "wait": pd.to_timedelta(rng.integers(0, 300_000, row_count), "s"),
            "opens": [time(minute // 60, minute % 60) for minute in minutes],
            "note": [" ".join(rng.choice(words, 6)) for _ in range(row_count)],
        }
    )
    y = X["size"] + (X["season"] == "Winter") + (X["postcode"] == "01234") + days.days / 300 + minutes / 700
    X = X.mask(rng.random(X.shape) < 0.08)
    X["email"] = [f"person{seed}.{index}@example.org" for index in range(row_count)]
    return X, y + rng.normal(size=row_count)


def write_file(frame, form, directory):
    if form == "xlsx":
        # A workbook has no time zones, and pandas writes a duration as a bare number of days.
        frame = frame.astype({"seen": "str", "wait": "str"})
    path = directory / f"table.{form}"
    getattr(frame, FILE_WRITERS[form])(path, index=False)
    return path


def make_model(learners=None):
    return DynamicEnsembleRegressor(learners or [Encoded(Ridge())], "mean", cv=2, random_state=0)


def fit_in_form(X, y, form, directory):
    model = make_model()
    if form in CONVERTERS:
        return model.fit(CONVERTERS[form](X), y)
    table = read_table(write_file(X.assign(y=y), form, directory), "y")
    dataset = build_dataset(get_config(model), table.X, table.y, None, file_schema=table.schema)
    model.model_ = fit_ensemble(get_config(model), dataset)
    return model


def predict_in_form(model, X, form, directory):
    if form in CONVERTERS:
        return model.predict(CONVERTERS[form](X))
    (chunk,) = read_chunks(write_file(X, form, directory), model.model_.schema)
    return model.predict(chunk.X)


def fit_recording_model(X):
    """Return a fitted model, and the list to which its learner appends each table that it receives."""
    received_tables = []

    def record_table(table):
        received_tables.append(table)
        return np.zeros((len(table), 1))

    learner = make_pipeline(FunctionTransformer(record_table), DummyRegressor())
    y = np.random.default_rng(0).normal(size=len(X))
    return make_model([learner, Encoded(Ridge())]).fit(X, y), received_tables


@pytest.mark.parametrize(
    "training_form",
    [
        *("csv", "strings"),
        *(
            pytest.param(form, marks=pytest.mark.slow)
            for form in ("parquet", "xlsx", "pandas", "polars", "arrow", "records")
        ),
    ],
)
def test_every_form_gives_the_predictions_of_a_typed_frame(training_form, tmp_path):
    seed = FORMS.index(training_form)
    X, y = make_table(seed)
    X_test, _ = make_table(seed + 100, 30)
    expected = make_model().fit(X, y).predict(X_test)

    model = fit_in_form(X, y, training_form, tmp_path)

    for form in FORMS:
        actual = predict_in_form(model, X_test, form, tmp_path)
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=form)


@pytest.mark.filterwarnings("ignore::dynens.utils.input_warnings.InputWarning")
@pytest.mark.parametrize("form", FORMS)
def test_single_rows_give_the_predictions_of_their_batch(form, tmp_path):
    X, y = make_table(0)
    model = make_model().fit(X, y)
    X_test, _ = make_table(1, 5)
    # Each column is missing in one row, where its dtype cannot be inferred.
    X_test = X_test.mask(np.arange(X.shape[1]) % 5 == np.arange(5)[:, None])

    actual = [predict_in_form(model, X_test.iloc[[index]], form, tmp_path)[0] for index in range(5)]

    np.testing.assert_allclose(actual, model.predict(X_test), atol=1e-6)


@pytest.mark.filterwarnings("ignore::dynens.utils.input_warnings.InputWarning")
@pytest.mark.parametrize(
    "training_form",
    ["pandas", pytest.param("strings", marks=pytest.mark.slow), pytest.param("csv", marks=pytest.mark.slow)],
)
def test_arbitrary_cell_has_the_same_outcome_alone_and_in_a_batch(training_form, tmp_path):
    X, y = make_table(0)
    model = fit_in_form(X, y, training_form, tmp_path)
    records = CONVERTERS["records"](X.dropna()[:3])
    cells = [None, np.nan, "", "n/a", "abc", "12", "1,360", "2,5", 7, 2.5, True, "yes", "01/02/2024"]
    cells += ["13/02/2024", "2024-03-10 02:30", "2024-02-30", date(2024, 1, 5), "18:30", Decimal("1.5"), [1]]
    rng = np.random.default_rng(FORMS.index(training_form))

    def get_outcome(batch):
        try:
            return round(model.predict(batch)[-1], 4)
        except ValueError as error:
            return re.sub(r"data row \d+", "", str(error))

    outcome_types = set()
    for _ in range(40):
        record = records[0] | {rng.choice(X.columns): cells[rng.integers(len(cells))]}
        outcome = get_outcome([record])
        assert get_outcome([*records, record]) == outcome, record
        assert get_outcome(pd.DataFrame([record])) == outcome, record
        outcome_types.add(isinstance(outcome, str))
    assert outcome_types == {True, False}


@pytest.fixture(scope="module")
def fitted_model():
    return make_model().fit(*make_table(0))


@pytest.fixture(scope="module")
def record():
    return CONVERTERS["records"](make_table(0)[0].dropna()[:1])[0]


@pytest.mark.parametrize(
    "name, cell, equivalent_cell",
    [
        ("season", " late  AUTUMN", "Late autumn"),
        ("season", "?", None),
        ("level", "HIGH", "high"),
        ("postcode", 501, "00501"),
        ("postcode", 1234.0, "01234"),
        ("is_member", "yes", True),
        ("size", "1,234.5", 1234.5),
        ("joined", "13/02/2023", date(2023, 2, 13)),
        ("joined", "2023-02-13T01:00+01:00", date(2023, 2, 13)),
        ("seen", "2023-07-01 12:00", "2023-07-01T16:00Z"),
        ("seen", pd.Timestamp("2023-07-01 12:00"), "2023-07-01T16:00Z"),
        ("wait", "P1DT2H", pd.Timedelta(hours=26)),
        ("opens", "6:30 PM", time(18, 30)),
    ],
)
def test_equivalent_cells_give_the_same_prediction(fitted_model, record, name, cell, equivalent_cell):
    actual, expected = fitted_model.predict([record | {name: cell}, record | {name: equivalent_cell}])
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    "name, cell, message",
    [
        ("size", "large", "is not a number"),
        ("size", "1,360", "unambiguous decimal mark"),
        ("joined", "01/02/2023", "may start with the day or the month"),
        ("joined", 20230201, "is not a date"),
        ("wait", 60, "is not a duration"),
    ],
)
def test_invalid_cell_is_an_error_that_names_its_column_and_row(fitted_model, record, name, cell, message):
    with pytest.raises(ValueError, match=f"'{name}' has '{cell}' in data row 2, .*{message}"):
        fitted_model.predict([record, record | {name: cell}])


def test_record_without_a_key_is_an_error_in_fit_and_in_any_batch(fitted_model, record):
    misspelled = {name.replace("size", "Size"): cell for name, cell in record.items()}
    for batch in ([misspelled], [record, misspelled]):
        with pytest.raises(ValueError, match=r"lacks the columns 'size' .* Unmatched keys: 'Size'"):
            fitted_model.predict(batch)
    with pytest.raises(ValueError, match="lacks the columns 'Size'"):
        make_model().fit([record] * 20 + [misspelled], np.arange(21.0))


def test_empty_columns_and_unseen_categories_are_reported(fitted_model):
    X, _ = make_table(1, 10)
    with pytest.warns(InputWarning, match="all values of 'size' are missing"):
        fitted_model.predict(X.assign(size=None))
    with pytest.warns(InputWarning, match="'season' has categories that did not occur in training: 'Spring'"):
        fitted_model.predict(X.assign(season="Spring"))


def test_fit_merges_label_variants_and_reports_them():
    X, y = make_table(0)
    variants = X.assign(season=X["season"].where(X.index % 5 > 0, X["season"].str.upper()))
    with pytest.warns(InputWarning, match="In 'season', .* are merged"):
        model = make_model().fit(variants, y)
    np.testing.assert_allclose(model.predict(variants), make_model().fit(X, y).predict(X))


@pytest.mark.parametrize(
    "cells", [["01/02/2024", "03/04/2024"], ["1,000", "2,000"], ["13/02/50", "14/02/55"]], ids=str
)
def test_ambiguous_training_column_stays_text(cells):
    X = pd.DataFrame({"column": cells * 20})
    y = np.tile([0.0, 1.0], 20)
    with pytest.warns(InputWarning, match="encodes the column as text"):
        model = make_model().fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=0.1)


def test_invalid_training_number_is_an_error_unless_a_learner_can_read_it():
    X = pd.DataFrame({"size": [*map(str, np.arange(39) + 0.5), "large"]})
    with pytest.raises(ValueError, match=r"is not a number.*to_numeric"):
        make_model().fit(X, np.arange(40.0))
    with pytest.warns(InputWarning, match="encodes the column as text"):
        fit_recording_model(X)


@pytest.mark.parametrize("training_form", ["pandas", "strings", "polars", "arrow"])
def test_learner_receives_the_training_table_from_every_form(training_form):
    X, _ = make_table(0)
    if training_form == "strings":
        # Strings with several UTC offsets cannot be restored from dates.
        X["seen"] = X["seen"].dt.tz_convert("Asia/Tokyo")
    training_table = CONVERTERS[training_form](X)
    model, received_tables = fit_recording_model(training_table)
    assert {type(table) for table in received_tables} == {type(training_table)}

    for form in ("pandas", "strings", "polars", "arrow", "records"):
        model.predict(CONVERTERS[form](X))
        received = received_tables[-1]
        if isinstance(received, pd.DataFrame):
            pd.testing.assert_frame_equal(received.fillna(np.nan), training_table.fillna(np.nan), obj=form)
        else:
            assert received.schema == training_table.schema, form
            assert pl.DataFrame(received).equals(pl.DataFrame(training_table)), form


def test_learner_that_was_trained_on_strings_receives_their_format():
    X = pd.DataFrame(
        {
            "day": ["13/02/2024", "01/03/2024"] * 20,
            "price": ["$12.5", "$7.25"] * 20,
            "is_paid": ["TRUE", "FALSE"] * 20,
            "town": [" Ayr", "?", " Wick", " Wick"] * 10,
        }
    )
    model, received_tables = fit_recording_model(X)

    model.predict(
        [
            {"day": date(2024, 2, 13), "price": 12.5, "is_paid": True, "town": "ayr"},
            {"day": "2024-03-01", "price": "$7.25", "is_paid": 0, "town": "?"},
        ]
    )

    pd.testing.assert_frame_equal(received_tables[-1], X[:2])


def test_learner_receives_records_if_it_was_trained_on_them():
    records = [{"size": index % 7, "town": "Ayr" if index % 2 else "Wick"} for index in range(40)]
    model, received_tables = fit_recording_model(records)
    model.predict(pd.DataFrame({"town": ["wick"], "size": ["0"]}))
    assert received_tables[-1].tolist() == records[:1]


def select_doubled_size(frame):
    return frame.select(pl.col("size").fill_nan(0) * 2)


def test_polars_learner_is_evaluated_saved_and_loaded(tmp_path):
    X, y = make_table(0)
    frame = pl.from_pandas(X).with_columns(pl.col("size").fill_null(np.nan), pl.col("joined").dt.date())
    model = make_model([make_pipeline(FunctionTransformer(select_doubled_size), Ridge())])

    model = evaluate(model, frame.lazy(), y.mask(y.index == 3)).model
    model.save(tmp_path)

    loaded = load(tmp_path, [select_doubled_size])
    np.testing.assert_allclose(loaded.predict(frame), model.predict(frame))


@pytest.mark.parametrize("form", ["pandas", "polars", "csv"])
def test_saved_schema_has_only_repeated_categories(form, tmp_path):
    X, y = make_table(0)
    X.loc[0, "season"] = "Monsoon"
    X["contact"] = X["email"].astype("category")
    fit_in_form(X, y, form, tmp_path).save(tmp_path / "model")

    schema = json.loads((tmp_path / "model" / "manifest.json").read_text())["model"]["schema"]

    values = {column["name"]: set(column["values"]) for column in schema["features"] if column["values"]}
    assert values == {name: set(X[name].dropna()) - {"Monsoon"} for name in ("season", "postcode", "level")}


def test_schema_has_no_unique_values_even_if_a_learner_receives_them():
    X, _ = make_table(0)
    model, received_tables = fit_recording_model(X.astype({"email": "category"}))

    model.predict(make_table(1)[0].astype({"email": "category"}))

    assert "@" not in json.dumps(model.model_.schema.to_dict())
    assert received_tables[-1]["email"].cat.categories[0] == "person1.0@example.org"


def test_model_of_format_2_is_saved_again_without_its_free_text(tmp_path):
    directory = Path(__file__).parents[1] / "saved" / "0.2.0" / "text"
    assert "a bad day 20" in (directory / "manifest.json").read_text()
    load(directory).save(tmp_path)
    assert "a bad day 20" not in (tmp_path / "manifest.json").read_text()


def test_time_strings_order_the_rows_chronologically():
    X, y = make_table(0)
    months = pd.date_range("1990-01-01", periods=ROW_COUNT, freq="MS").strftime("%m/%Y")
    result = evaluate(make_model(), X[["size"]], y, time=months[::-1])
    assert result.dataset.folds.timestamps.tolist() == list(range(ROW_COUNT))[::-1]


def test_too_many_columns_are_rejected_before_they_are_read(monkeypatch):
    monkeypatch.setattr("dynens.ensemble.inputs.parse_training_frame", None)
    with pytest.raises(ValueError, match="20,001 encoded features"):
        make_model().fit(pd.DataFrame(np.zeros((5, 20_001))), np.arange(5.0))


def test_a_null_does_not_round_the_long_integers_of_other_rows():
    codes = [2**60 + 1, 2**60 + 2]
    X = pd.DataFrame({"store": pd.Categorical(codes * 30)})
    model = DynamicEnsembleRegressor([Encoded(LinearRegression())], "mean", cv=2).fit(X, [0.0, 5.0] * 30)

    predictions = model.predict(pl.DataFrame({"store": [*codes, None]}))

    np.testing.assert_allclose(predictions[:2], [0, 5], atol=1e-4)


def test_a_naive_date_is_in_the_utc_offset_of_the_training_file(tmp_path):
    dates = pd.date_range("2024-01-01", periods=100, freq="7h", tz="+09:00")
    pd.DataFrame({"date": dates, "y": dates.hour + 0.5}).to_csv(tmp_path / "train.csv", index=False)
    model = DynamicEnsembleRegressor([Encoded(LinearRegression())], "mean", cv=2, random_state=0)
    model = evaluate_table(model, read_table(tmp_path / "train.csv", "y", task="regression")).model

    predictions = model.predict(pd.DataFrame({"date": dates.tz_localize(None)}))

    utc_dates = dates.tz_localize(None).tz_localize("UTC")
    np.testing.assert_array_equal(predictions, model.predict(pd.DataFrame({"date": dates})))
    assert not np.allclose(predictions, model.predict(pd.DataFrame({"date": utc_dates})))
