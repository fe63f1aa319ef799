"""Long texts are read whole within a budget, and from both ends beyond it."""

import numpy as np
import pandas as pd
import pytest

from dynens import load
from dynens.pool.builtin import make_builtin_pool
from dynens.preprocessing.tfidf import TfidfEncoder
from dynens.storage.migrations import iter_instances
from tests.saved.make import FIXTURES_DIRECTORY

PADDING = "lorem ipsum " * 1000


@pytest.mark.parametrize("template", ["{padding}{label}", "{padding}{label} {padding}"])
def test_text_learner_finds_a_term_far_from_the_start(template):
    y = np.array(["approved", "rejected"] * 20)
    texts = [f"case{index} " + template.format(padding=PADDING, label=label) for index, label in enumerate(y)]
    X = pd.DataFrame({"text": texts})
    learner = make_builtin_pool("strong", "classification", {"text": "text"})["text"].fit(X[:30], y[:30])
    assert learner.predict(X[30:]).tolist() == y[30:].tolist()


def test_text_beyond_the_budget_is_read_from_both_ends():
    texts = pd.Series([f"first {PADDING} middle {PADDING} last", "first middle last", None] * 2)
    encoder = TfidfEncoder(10).fit(texts, character_budget=30_000)
    term_indices = encoder.transform(pd.Series(["first", "middle", "last"])).indices
    assert (encoder.transform(texts).toarray()[0, term_indices] > 0).tolist() == [True, False, True]


def test_released_model_reads_only_the_first_5000_characters():
    model = load(FIXTURES_DIRECTORY / "0.2.0" / "text")
    encoders = [value for value in iter_instances(model.model_) if isinstance(value, TfidfEncoder)]
    encoder = next(encoder for encoder in encoders if hasattr(encoder, "idf_"))
    assert encoder._normalize_text("a" * 5000 + " b").split() == ["a" * 5000]
