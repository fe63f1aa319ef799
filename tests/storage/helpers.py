"""Datasets and helper functions that the storage tests share."""

import json

import numpy as np
import pandas as pd
from sklearn.naive_bayes import GaussianNB

from dynens import DynamicEnsembleClassifier, load
from dynens.fusion import METHODS
from dynens.storage.directory import MANIFEST_FILENAME, compute_manifest_checksum

N_SAMPLES = 120
TASK_METHOD_PAIRS = [(task, name) for name, method in METHODS.items() for task in method.tasks]


def make_numeric_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_SAMPLES, 3))
    return X, (X[:, 0] + rng.normal(size=N_SAMPLES) / 2 > 0).astype(int)


def make_table():
    X, y = make_numeric_data()
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    frame["color"] = pd.Categorical(np.random.default_rng(1).choice(["red", "blue", "green"], N_SAMPLES))
    return frame, np.array(["ham", "spam"])[y]


def fit_model(learners=None, X=None, y=None, method="mean", **params):
    if X is None:
        X, y = make_numeric_data()
    params = {"cv": 0.4, "random_state": 0} | params
    return DynamicEnsembleClassifier(learners or [GaussianNB()], method, **params).fit(X, y)


def check_round_trip(model, directory, X, outputs=None, trusted=None):
    """Save and load `model`, assert that its predictions are identical, and return the loaded model."""
    model.save(directory)
    loaded = load(directory, trusted)
    actual = loaded.predict_frame(X, outputs, weights=True)
    expected = model.predict_frame(X, outputs, weights=True)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    return loaded


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def edit_manifest(directory, edit):
    """Apply `edit` to the parsed manifest in place, and write it back with a valid checksum."""
    path = directory / MANIFEST_FILENAME
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest | {"checksum": compute_manifest_checksum(manifest)}))
