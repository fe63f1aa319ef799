"""The encoders of a saved model hold no text or identifier of a single row, in clear or as a hash."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import HashingVectorizer

from dynens import DynamicEnsembleRegressor
from dynens.preprocessing.tfidf import N_HASH_BUCKETS
from tests.storage.helpers import read_files

N_SAMPLES = 300
WORDS = ["late", "broken", "fine", "great", "refund", "slow", "quick", "nice"]


def make_private_table():
    """Return a table in which every value with "secret" is in one row, or in a column that is dropped."""
    rng = np.random.default_rng(0)
    indices = np.arange(N_SAMPLES)
    notes = [f"secretnote{index} {' '.join(rng.choice(WORDS, 3))}" for index in indices]
    phrases = [f"{WORDS[index % 40 // 8]} {WORDS[index % 8]} parcel" for index in indices]
    X = pd.DataFrame({"x": rng.normal(size=N_SAMPLES), "note": notes})
    X["email"] = [f"secret{index}@example.org" for index in indices]
    X["remark"] = np.where(indices < 200, phrases, [note.replace("note", "remark") for note in notes])
    # Half of these are missing, and three occur twice.
    X["phone"] = pd.Series([f"secret+{index % 147}" for index in indices]).mask(indices >= 150)
    return X


def find_stored_values(values, content):
    """Return those of `values` that are in `content`, or whose hash as a category or a term is."""
    vectorizer = HashingVectorizer(analyzer=lambda text: text.split()[:1], n_features=N_HASH_BUCKETS)
    term_hashes = vectorizer.transform(values).indices
    category_hashes = pd.util.hash_array(np.array(values, dtype=object))
    return [
        value
        for value, *hashes in zip(values, term_hashes, category_hashes)
        if value.encode() in content
        or any(number.tobytes() in content or str(number).encode() in content for number in hashes)
    ]


@pytest.mark.filterwarnings("ignore:These columns are dropped")
@pytest.mark.parametrize("n_copies", [1, 2])
def test_saved_model_stores_no_value_of_a_single_row(n_copies, tmp_path):
    X = pd.concat([make_private_table()] * n_copies, ignore_index=True)
    X["row_id"] = np.arange(len(X))
    model = DynamicEnsembleRegressor(method="stacking", cv=2, random_state=0).fit(X, X["x"])
    model.save(tmp_path)

    content = b"".join(read_files(tmp_path).values())
    values = [value for value in pd.unique(X.to_numpy().ravel()) if "secret" in str(value)]
    assert find_stored_values(values, content) == []
    # The search finds what is meant to be stored: a frequent term, and a repeated phrase.
    assert len(find_stored_values(["refund", "refund nice parcel"], content)) == 2


def test_equal_rows_with_different_targets_are_separate_observations():
    rng = np.random.default_rng(0)
    codes = np.arange(400) % 100
    X = pd.DataFrame({"product": [f"p{code}" for code in codes]})
    y = rng.normal(size=100)[codes] + rng.normal(size=400) / 10
    model = DynamicEnsembleRegressor(method="mean", cv=2, random_state=0).fit(X, y)
    assert np.corrcoef(model.learners_["linear"].predict(X), y)[0, 1] > 0.3
