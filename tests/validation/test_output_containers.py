"""Outputs give the same result in every container, and in a batch or one row at a time."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import softmax

from dynens import Cascade, DynamicEnsembleClassifier, DynamicEnsembleRegressor, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:The scores of .* are read as logits")

N_SAMPLES = 150
CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "records": lambda frame: frame.to_dict("records"),
    "text": lambda frame: frame.astype(str),
    "text_records": lambda frame: frame.astype(str).fillna("").to_dict("records"),
}


def make_outputs(seed, n_classes):
    """Return the target, and outputs with logits, one-hot scores, labels and missing values."""
    rng = np.random.default_rng(seed)
    classes = np.array(list("ABC")[:n_classes])
    y = rng.integers(n_classes, size=N_SAMPLES)
    logits = rng.normal(size=(4, N_SAMPLES, n_classes)) + 1.5 * np.eye(n_classes)[y]
    blocks = [
        pd.DataFrame(logits[0], columns="net_" + classes),
        pd.DataFrame(np.eye(n_classes)[logits[1].argmax(axis=1)], columns="tree_" + classes),
        pd.DataFrame(
            {"answer_llm": classes[logits[2].argmax(axis=1)], "confidence_llm": rng.random(N_SAMPLES)}
        ),
    ]
    if n_classes == 2:
        blocks.append(pd.DataFrame({"margin": logits[3, :, 1] - logits[3, :, 0]}))
    outputs = pd.concat(blocks, axis=1)
    return classes[y], outputs.mask(rng.random(outputs.shape) < 0.05)


def fit_classifier(y, outputs, method="mean"):
    return DynamicEnsembleClassifier("precomputed", method, random_state=0).fit(None, y, outputs)


def predict_or_get_error(model, outputs):
    with warnings.catch_warnings(action="ignore"):
        try:
            return model.predict_proba(None, outputs)
        except ValueError as error:
            return str(error)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("container", CONVERTERS)
def test_containers_are_interchangeable_and_matched_by_name(container, n_classes):
    convert = CONVERTERS[container]
    y, outputs = make_outputs(0, n_classes)
    reference_model = fit_classifier(y, outputs)
    expected = reference_model.predict_proba(None, outputs)

    model = fit_classifier(y, convert(outputs))

    assert list(model.learners_) == list(reference_model.learners_)
    np.testing.assert_allclose(model.predict_proba(None, outputs), expected)
    np.testing.assert_allclose(reference_model.predict_proba(None, convert(outputs.iloc[:, ::-1])), expected)


@pytest.mark.parametrize("container", CONVERTERS)
def test_unknown_column_is_reported_and_absent_column_is_rejected(container):
    convert = CONVERTERS[container]
    y = np.arange(40.0)
    outputs = pd.DataFrame({"low": y - 1, "high": y + 3})
    model = DynamicEnsembleRegressor("precomputed", "mean").fit(None, y, convert(outputs))
    with pytest.warns(UserWarning, match="'other' of outputs are ignored"):
        np.testing.assert_allclose(model.predict(None, convert(outputs.assign(other=0))), y + 1, atol=1e-4)
    with pytest.raises(ValueError, match=r"lacks the columns \['high'\]"):
        model.predict(None, convert(outputs.rename(columns={"high": "other"})))


def test_model_fitted_on_an_array_does_not_guess_among_learner_names():
    y = np.arange(40.0)
    model = DynamicEnsembleRegressor("precomputed", "best_single").fit(None, y, np.c_[y + np.sin(y), -y])
    assert model.predict(None, [{"learner_1": 0, "learner_0": 7}]) == pytest.approx(7)
    for outputs in [pd.DataFrame({"learner_1": [0], "other": [7]}), [{"a": 7, "b": 0}]]:
        with pytest.raises(ValueError, match="Use those names"):
            model.predict(None, outputs)


def test_column_pairs_are_grouped_regardless_of_their_values():
    y = np.arange(40) % 2
    scores = np.random.default_rng(0).random((40, 2)) / 2 + y[:, None] / 3
    model = fit_classifier(y, scores)
    # These two learners' scores sum to one, like the two columns of one learner.
    outputs = pd.DataFrame({"learner_1": [0.25], "learner_0": [0.75]})
    np.testing.assert_allclose(model.predict_proba(None, outputs), [[0.5, 0.5]], atol=1e-5)


@pytest.mark.slow
def test_ask_accepts_partial_outputs_and_checks_their_index():
    y, outputs = make_outputs(0, 3)
    X = pd.DataFrame({"x": np.linspace(0, 1, N_SAMPLES)})
    model = DynamicEnsembleClassifier("precomputed", Cascade([1, 2, 3], budget=4), trainer={"max_epochs": 1})
    model.fit(X, y, outputs)
    X_reversed = X[::-1]
    partial_outputs = outputs.filter(like="net")[::-1]
    expected = model.ask(X_reversed, partial_outputs)

    for container in ("polars", "arrow", "records"):
        np.testing.assert_array_equal(model.ask(X_reversed, CONVERTERS[container](partial_outputs)), expected)
    np.testing.assert_array_equal(model.ask(X_reversed), model.ask(X)[::-1])
    with pytest.raises(ValueError, match="in a different order"):
        model.ask(X, partial_outputs)
    with pytest.raises(ValueError, match="index of asked"):
        model.ask(X_reversed, partial_outputs, pd.DataFrame(False, X.index, list(model.learners_)))


def test_other_frames_have_no_index_to_contradict_a_shuffled_table():
    y, outputs = make_outputs(0, 3)
    X = pd.DataFrame({"x": np.linspace(0, 1, N_SAMPLES)})[::-1]
    model = DynamicEnsembleClassifier("precomputed", "mean", random_state=0)
    for container in ("polars", "records"):
        assert evaluate(model, X, y, CONVERTERS[container](outputs)).model is not None
        model.fit(X, y, CONVERTERS[container](outputs))
    model.fit(pl.from_pandas(X), pd.Series(y, X.index), outputs.set_axis(X.index))


def test_unknown_key_in_one_record_is_only_reported():
    y, outputs = make_outputs(0, 3)
    records = outputs.to_dict("records")
    records[0]["note"] = "retried"
    with pytest.warns(UserWarning, match="'note' of outputs are ignored"):
        fit_classifier(y, outputs).predict(None, records)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("seed", range(2))
def test_each_row_has_the_same_result_alone_and_in_any_batch(seed, n_classes):
    rng = np.random.default_rng(seed)
    y, outputs = make_outputs(seed, n_classes)
    model = fit_classifier(y, outputs, "stacking")
    net_columns = outputs.filter(like="net").columns
    valid_changes = [
        {},
        {"answer_llm": "Sorry"},
        {"answer_llm": "Answer: (b)"},
        {"answer_llm": None, "confidence_llm": "n/a"},
        {"confidence_llm": "0.25"},
        dict.fromkeys(outputs.columns),
        dict(zip(net_columns, softmax(rng.normal(size=n_classes)))),
        {"margin": 0.5} if n_classes == 2 else {},
    ]
    invalid_changes = [{"confidence_llm": 85}, {"tree_A": 100}, {"tree_A": 0.3}, {"net_A": "high"}]
    templates = outputs.dropna().to_dict("records")
    records = [templates[rng.integers(len(templates))] | change for change in valid_changes]
    invalid_records = [records[0] | change for change in invalid_changes]

    for convert in (list, pd.DataFrame):
        expected = np.concatenate([predict_or_get_error(model, convert([record])) for record in records])
        # A long run of one row would trigger any rule that counts rows.
        batches = [np.full(60, index) for index in range(len(records))] + [rng.permutation(len(records))]
        for indices in batches:
            actual = predict_or_get_error(model, convert([records[index] for index in indices]))
            np.testing.assert_allclose(actual, expected[indices], atol=1e-6)
        for record in invalid_records:
            message = predict_or_get_error(model, convert([record]))
            assert isinstance(message, str)
            assert predict_or_get_error(model, convert([*records, record])) == message


def test_record_with_a_misspelled_key_is_rejected_in_any_batch():
    y, outputs = make_outputs(0, 3)
    model = fit_classifier(y, outputs)
    records = outputs.to_dict("records")
    records[-1]["answer_lm"] = records[-1].pop("answer_llm")
    for batch in (records, records[-1:]):
        with pytest.raises(ValueError, match="lacks the columns"):
            model.predict(None, batch)
    with pytest.raises(ValueError, match="lacks the columns"):
        fit_classifier(y, records)
