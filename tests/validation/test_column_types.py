"""A column of any dtype is either used as a feature or reported as dropped."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import dynens
from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, evaluate
from dynens.cli import predict
from dynens.pool.encoded import Encoded
from dynens.preprocessing.encoding import TableEncoder
from dynens.preprocessing.tfidf import TfidfEncoder
from dynens.validation.column_types import infer_feature_type

N_SAMPLES = 200
N_TRAIN = 150
RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=N_SAMPLES)
# Unique integers that separate the classes.
SIGNAL = 20_000 * Y + RNG.choice(10_000, N_SAMPLES, replace=False)
NOISE = pd.DataFrame({"noise": RNG.normal(size=N_SAMPLES)})
DURATIONS = pd.Series(pd.to_timedelta(SIGNAL, "s"))
DATES = pd.Series(pd.Timestamp("1990-01-01") + pd.to_timedelta(SIGNAL, "D"))
VOCABULARY = np.array([f"word{index}" for index in range(100)])
TEXTS = pd.Series(
    [" ".join([*RNG.choice(VOCABULARY, 5), ["many thanks", "refund me"][label]]) for label in Y]
)
CHINESE_TEXTS = pd.Series(
    ["".join(map(chr, RNG.integers(0x4E00, 0x4E60, 6))) + ["謝謝", "退款"][label] for label in Y]
)
TREE_POOL = [Encoded(DecisionTreeClassifier(max_depth=2))]


def make_arrow_column(values, arrow_type=None):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type)))


INFORMATIVE_COLUMNS = {
    "duration": DURATIONS,
    "duration with missing values": DURATIONS.mask(np.arange(N_SAMPLES) < 5).dt.as_unit("ms"),
    "duration objects": DURATIONS.astype(object),
    "arrow duration": make_arrow_column(DURATIONS, pa.duration("ms")),
    "time of day": (pd.Timestamp(0) + DURATIONS).dt.time,
    "arrow time": make_arrow_column((pd.Timestamp(0) + DURATIONS).dt.time, pa.time64("us")),
    "timezone-aware time": (pd.Timestamp(0, tz="UTC") + DURATIONS).dt.timetz,
    "arrow string view": make_arrow_column(TEXTS.tolist(), pa.string_view()),
    "text with one number": pd.Series([4.5, *TEXTS[1:]]),
    "numbers and strings": pd.Series(["none", *SIGNAL[1:]]),
    "dates as strings": DATES.astype(str),
    "period": DATES.dt.to_period("D"),
    "timezone-aware date": DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "extreme date": pd.Series([datetime.datetime(9999 if label else 1, 1, 1) for label in Y]),
    "date objects": DATES.dt.date,
    "arrow date": make_arrow_column(DATES.dt.date),
    "arrow timestamp": make_arrow_column(DATES, pa.timestamp("s", "UTC")),
    "constant or missing": pd.Series(np.where(Y, 1.0, np.nan)),
    "true or missing": pd.Series(np.where(Y, True, None), dtype="boolean"),
    "constant date or missing": DATES[[0] * N_SAMPLES].reset_index(drop=True).where(Y == 1),
    "nullable": pd.Series(SIGNAL, dtype="UInt32").mask(np.arange(N_SAMPLES) < 5),
    "float16": pd.Series(SIGNAL, dtype="float16"),
    "sparse": pd.Series(SIGNAL * Y, dtype="Sparse[float]"),
    "decimal": pd.Series(map(Decimal, SIGNAL.tolist())),
    "arrow decimal": make_arrow_column([Decimal(value) for value in SIGNAL.tolist()]),
    "arrow bool": make_arrow_column(Y == 1),
    "arrow dictionary": make_arrow_column(pa.array(np.array(["a", "b"])[Y]).dictionary_encode()),
    "interval": pd.Series(pd.arrays.IntervalArray.from_arrays(Y, Y + 1)),
    "bytes": pd.Series([[b"a", b"b"][label] for label in Y]),
    "arrow list": make_arrow_column([[int(label)] for label in Y]),
    "text": TEXTS,
    "text with missing values": TEXTS.mask(np.arange(N_SAMPLES) % 20 == 0).astype(object),
    "text as categories": TEXTS.astype("category"),
    "arrow text": make_arrow_column(TEXTS, pa.large_string()),
    "chinese": CHINESE_TEXTS,
}
UNUSABLE_COLUMNS = {
    "complex": pd.Series(SIGNAL * 1j),
    "lists": pd.Series([[value, 1] for value in SIGNAL]),
    "arrays": pd.Series([np.array([value, 1]) for value in SIGNAL]),
    "dicts": pd.Series([{"a": value} for value in SIGNAL]),
    "arrow struct": make_arrow_column([{"a": int(value)} for value in SIGNAL]),
    "arrow map": make_arrow_column(
        [[("a", int(value))] for value in SIGNAL], pa.map_(pa.string(), pa.int64())
    ),
    "arrow binary": make_arrow_column([b"\xff" + str(value).encode() for value in SIGNAL]),
    "arrow null": make_arrow_column([None] * N_SAMPLES),
    "intervals": pd.Series(pd.arrays.IntervalArray.from_arrays(SIGNAL, SIGNAL + 1)),
    "emails": pd.Series([f"user{value}@example.org" for value in SIGNAL]),
    "emails with missing values": pd.Series([f"{value}@example.org" for value in SIGNAL]).where(
        NOISE.noise > -1
    ),
    "arrow interval": make_arrow_column(
        [(1, 2, int(value)) for value in SIGNAL], pa.month_day_nano_interval()
    ),
    "infinities": pd.Series(np.where(Y, np.inf, -np.inf)),
    "empty string or missing": pd.Series(np.where(Y, "", None)),
    "all missing": pd.Series([None] * N_SAMPLES),
}


def make_classifier(pool=TREE_POOL):
    return DynamicEnsembleClassifier(pool, "mean", cv=0.2, random_state=0)


@pytest.mark.filterwarnings("error", "ignore:The target is predicted almost perfectly")
@pytest.mark.parametrize("case", INFORMATIVE_COLUMNS)
def test_informative_column_is_used(case, tmp_path):
    X = NOISE.assign(column=INFORMATIVE_COLUMNS[case])
    make_classifier().fit(X[:N_TRAIN], Y[:N_TRAIN]).save(tmp_path)
    assert dynens.load(tmp_path).score(X[N_TRAIN:], Y[N_TRAIN:]) >= 0.9


@pytest.mark.parametrize("case", UNUSABLE_COLUMNS)
def test_unusable_column_is_reported(case):
    X = NOISE.assign(column=UNUSABLE_COLUMNS[case])
    with pytest.warns(UserWarning, match="dropped: 'column'"):
        make_classifier().fit(X, Y)
    report = repr(evaluate(make_classifier(), X, Y))
    assert "features: 1 numeric;" in report
    assert "dropped: 'column'" in report


def test_report_groups_features_by_column_type(tmp_path):
    X = NOISE.assign(
        wait=DURATIONS, day=DATES, note=TEXTS, town=np.array(["a", "b"])[Y], constant=3, id=range(N_SAMPLES)
    )
    result = evaluate(make_classifier([*TREE_POOL, DummyClassifier()]), X, Y, folder=tmp_path)
    summary = result.data.get_summary()
    assert summary["numeric"] == ["noise", "wait"]
    assert summary["dates"] == ["day"]
    assert summary["text"] == ["note"]
    assert summary["categorical"] == ["town"]
    assert summary["dropped"] == ["constant", "id"]
    assert "Your own learners still get the columns 'id'." in result.notes


@pytest.mark.parametrize("case", ["duration", "time of day", "date objects", "text", "constant or missing"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_cli_predictions_from_a_file_equal_python_predictions(case, suffix, tmp_path):
    model_directory = tmp_path / "model"
    input_path = tmp_path / f"new.{suffix}"
    output_path = tmp_path / "out.csv"
    X = NOISE.assign(column=INFORMATIVE_COLUMNS[case])
    model = make_classifier().fit(X, Y)
    model.save(model_directory)
    getattr(X, f"to_{suffix}")(input_path, index=False)

    predict.main([str(model_directory), str(input_path), "-o", str(output_path)])

    assert pd.read_csv(output_path).prediction.tolist() == model.predict(X).tolist()


def test_duration_encoding_is_unit_independent_and_rejects_unitless_numbers():
    encoder = TableEncoder().fit(DURATIONS.to_frame("wait"))
    expected = (SIGNAL - SIGNAL.mean()) / SIGNAL.std()
    for column in (DURATIONS.dt.as_unit("ns"), DURATIONS.astype(str)):
        np.testing.assert_allclose(encoder.transform(column.to_frame("wait"))[:, 0], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="'wait' had durations"):
        encoder.transform(pd.DataFrame({"wait": [30]}))


@pytest.mark.parametrize(
    ("column", "expected_type"),
    [
        (TEXTS, "text"),
        (pd.concat([TEXTS, TEXTS]), "phrases"),
        (TEXTS.where(np.arange(N_SAMPLES) < 20), "phrases"),
        (pd.Series(RNG.choice(["New York", "Los Angeles", "San Jose"], N_SAMPLES)), "category"),
        (pd.Series(RNG.choice(VOCABULARY, N_SAMPLES)), "category"),
    ],
)
def test_string_column_type_is_inferred(column, expected_type):
    assert infer_feature_type(column) == expected_type


def test_tfidf_encoder_matches_scikit_learn():
    train_texts = TEXTS[:N_TRAIN]
    test_texts = TEXTS[N_TRAIN:]
    oracle = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(train_texts)

    actual = TfidfEncoder(10_000, use_bigrams=True).fit(train_texts).transform(test_texts).toarray()

    # The two vocabularies are in different orders, so the rows are sorted.
    np.testing.assert_allclose(np.sort(actual), np.sort(oracle.transform(test_texts).toarray()))


def test_strong_pool_learns_from_rare_words(tmp_path):
    rng = np.random.default_rng(1)
    word_effects = rng.normal(size=100)
    word_indices = rng.integers(100, size=(700, 6))
    texts = [" ".join(words) for words in VOCABULARY[word_indices]]
    y = word_effects[word_indices].sum(axis=1)

    model = DynamicEnsembleRegressor(method="stacking", cv=0.3, random_state=0).fit(texts[:600], y[:600])
    model.save(tmp_path)

    assert dynens.load(tmp_path).score(texts[600:], y[600:]) > 0.8
    assert model.predict(["", "never seen", None]).shape == (3,)


def test_set_params_updates_custom_learner_listed_with_a_builtin_pool():
    model = make_classifier(["paper", ("custom", LogisticRegression()), DummyClassifier()])
    model.set_params(custom__alpha=3)
    assert model.get_params()["custom__alpha"] == 3

    model.set_params(custom=LogisticRegression(alpha=5)).fit(NOISE, Y)
    assert list(model.learners_) == ["knn", "svm", "tree", "custom", "dummyclassifier"]
    assert model.learners_.custom.alpha == 5
