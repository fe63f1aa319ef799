"""At prediction, DataFrames and JSON records are cast to the dtypes of the training data."""

import json

import numpy as np
import pandas as pd
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor


class CategoryCodeClassifier(HistGradientBoostingClassifier):
    """A learner that reads a categorical column by its codes, as LightGBM and XGBoost do."""

    def fit(self, X, y):
        return super().fit(encode_columns(X), y)

    def predict_proba(self, X):
        return super().predict_proba(encode_columns(X))


def encode_columns(X):
    return X.assign(city=X.city.cat.codes, day=X.day.dt.month)


def to_json_records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def test_learner_receives_the_training_dtypes_at_prediction(rng):
    y = rng.normal(size=60)
    X = pd.DataFrame(
        {
            "flag": pd.Series([True, False, None] * 20, dtype=object),
            "band": pd.cut(y, 3),
            "level": pd.Categorical(["low", "high"] * 30, ["low", "high"], ordered=True),
            "dose": pd.Categorical(np.float32([0.1, 0.2] * 30)),
            "timestamp": pd.date_range("2024-03-09", periods=60, freq="h", tz="America/New_York"),
        }
    )
    received_frames = []

    def record_frame(frame):
        received_frames.append(frame)
        return frame[[]]

    learner = make_pipeline(FunctionTransformer(record_frame), DummyRegressor())
    model = DynamicEnsembleRegressor([learner], "mean", cv=2).fit(X, y)

    model.predict(X)
    pd.testing.assert_frame_equal(received_frames[-1], X)

    model.predict(to_json_records(X.astype({"band": str})))
    columns = ["level", "dose", "timestamp"]
    pd.testing.assert_frame_equal(received_frames[-1][columns], X[columns])


def test_json_record_gives_the_same_prediction_as_its_dataframe_row(rng):
    city = pd.Categorical(rng.choice(["Oslo", "Rome", "Lima"], 400), ["Rome", "Oslo", "Lima"])
    size = np.where(rng.random(400) < 0.15, np.nan, rng.normal(size=400))
    X = pd.DataFrame({"city": city, "size": size, "day": pd.date_range("2024-01-01", periods=400)})
    model = DynamicEnsembleClassifier([CategoryCodeClassifier(max_iter=5)], "mean", cv=2)
    model.fit(X, city == "Lima")
    # Missing values sort last, so the third row has one.
    X_test = X.sort_values("size").iloc[[0, 1, -1]]

    probabilities = [model.predict_proba([record])[0] for record in to_json_records(X_test)]

    np.testing.assert_allclose(probabilities, model.predict_proba(X_test))
    assert np.isfinite(model.predict_proba([{"city": "Nice", "size": None, "day": None}])).all()
