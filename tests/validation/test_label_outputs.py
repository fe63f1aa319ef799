"""Predicted labels and logits as precomputed outputs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, softmax

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor, evaluate, load

N_SAMPLES = 600
RNG = np.random.default_rng(0)
CLASSES = np.array(["bird", "cat", "dog"])
CLASS_INDICES = RNG.integers(3, size=N_SAMPLES)
Y = CLASSES[CLASS_INDICES]


def make_noisy_labels(keep_probability):
    """Return the true label with `keep_probability`, and a uniformly random label otherwise."""
    use_true_label = RNG.random(N_SAMPLES) < keep_probability
    return CLASSES[np.where(use_true_label, CLASS_INDICES, RNG.integers(3, size=N_SAMPLES))]


CONFIDENCES = RNG.random(N_SAMPLES)
OUTPUTS = pd.DataFrame(
    {
        "answer_a": make_noisy_labels(0.6),
        "answer_b": make_noisy_labels(CONFIDENCES),
        "confidence_b": CONFIDENCES,
    }
)


def fit_classifier(outputs, y=Y, method="stacking"):
    return DynamicEnsembleClassifier("precomputed", method, random_state=0).fit(None, y, outputs)


def test_label_and_confidence_columns_are_paired_by_name():
    model = fit_classifier(OUTPUTS[["confidence_b", "answer_a", "answer_b"]])
    new_outputs = pd.DataFrame({"answer_a": "cat", "answer_b": "dog", "confidence_b": [0.02, 0.98]})
    assert set(model.learners_) == {"a", "b"}
    assert model.predict(None, new_outputs).tolist() == ["cat", "dog"]


def test_majority_vote_equals_the_mode_of_the_labels():
    outputs = np.column_stack([make_noisy_labels(0.7) for _ in range(5)])
    expected = pd.DataFrame(outputs).mode(axis=1)[0]
    assert fit_classifier(outputs, method="majority").predict(None, outputs).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "convert",
    [
        lambda column: column.str.upper() + " ",
        lambda column: column.astype("category"),
        lambda column: column.astype(object),
    ],
)
def test_label_matching_ignores_case_whitespace_and_dtype(convert):
    outputs = OUTPUTS.assign(answer_a=convert(OUTPUTS.answer_a)).rename(columns={"answer_a": "a"})
    expected = fit_classifier(OUTPUTS).predict_proba(None, OUTPUTS)
    np.testing.assert_array_equal(fit_classifier(outputs).predict_proba(None, outputs), expected)


@pytest.mark.parametrize(
    "labels",
    [
        CLASS_INDICES + 1,
        CLASS_INDICES + 1.0,
        (CLASS_INDICES + 1).astype(str),
        pd.array(CLASS_INDICES + 1, "Int64"),
    ],
)
def test_numbers_in_an_answer_column_are_labels(labels):
    y = CLASS_INDICES + 1
    outputs = pd.DataFrame({"answer_a": labels})
    assert (fit_classifier(outputs, y, "mean").predict(None, outputs) == y).all()


def test_invalid_labels_are_treated_as_missing_and_counted():
    mask = CONFIDENCES < 0.1
    invalid_outputs = OUTPUTS.assign(answer_a=OUTPUTS.answer_a.mask(mask, "Sorry"))
    missing_outputs = OUTPUTS.assign(answer_a=OUTPUTS.answer_a.mask(mask, None))
    expected_note = f"{mask.sum()} of 'a'"

    with pytest.warns(UserWarning, match=expected_note):
        model = fit_classifier(invalid_outputs)

    expected = fit_classifier(missing_outputs).predict_proba(None, missing_outputs)
    with pytest.warns(UserWarning, match=expected_note) as caught:
        np.testing.assert_array_equal(model.predict_proba(None, invalid_outputs), expected)
    assert [warning.filename for warning in caught] == [__file__]
    assert expected_note in repr(evaluate(model, None, Y, invalid_outputs))


def test_model_with_labels_and_scores_survives_save_and_load(tmp_path):
    logits = 2 * np.eye(3)[CLASS_INDICES] + RNG.normal(size=(N_SAMPLES, 3))
    scores = pd.DataFrame(softmax(logits, axis=1), columns="net_" + CLASSES)
    outputs = pd.concat([scores, OUTPUTS], axis=1)

    model = fit_classifier(outputs)
    model.save(tmp_path / "model")
    loaded_model = load(tmp_path / "model")

    assert list(model.learners_) == ["net", "a", "b"]
    assert model.predict_weights(None, outputs).min() > 0
    np.testing.assert_array_equal(
        loaded_model.predict_proba(None, outputs), model.predict_proba(None, outputs)
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer_a": "Sorry"}, "No label in 'answer_a' is a valid class"),
        ({"answer_a": CLASS_INDICES}, "No label in 'answer_a' is a valid class"),
        ({"answer_a": None}, "No training row has an output of 'a'"),
        ({"confidence_b": 100 * CONFIDENCES}, "from 0 to 1"),
        ({"confidence_b": "high"}, "from 0 to 1"),
        ({"confidence_c": CONFIDENCES}, "Add 'answer_c'"),
        ({"a": Y}, "labels of the same learner"),
        ({"c": CLASS_INDICES}, "name them answer_"),
    ],
)
def test_invalid_columns_are_rejected(columns, message):
    with pytest.raises(ValueError, match=message):
        fit_classifier(OUTPUTS.assign(**columns))


def test_regressor_rejects_labels():
    with pytest.raises(ValueError, match="Only a classifier takes labels"):
        DynamicEnsembleRegressor("precomputed").fit(None, CONFIDENCES, OUTPUTS)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_logits_are_equivalent_to_their_probabilities(n_classes):
    y = CLASS_INDICES % n_classes
    logits = 2 * np.eye(n_classes)[y][:, None] + RNG.normal(size=(N_SAMPLES, 2, n_classes))
    probabilities = softmax(logits, axis=2)
    if n_classes == 2:
        mixed_outputs = np.column_stack([logit(probabilities[:, 0, 1]), probabilities[:, 1, 1]])
        probability_outputs = probabilities[:20, :, 1]
    else:
        mixed_outputs = np.stack([logits[:, 0], probabilities[:, 1]], axis=1)
        probability_outputs = probabilities[:1]

    with pytest.warns(UserWarning, match="'learner_0' are read as logits"):
        model = fit_classifier(mixed_outputs, y, "mean")

    np.testing.assert_allclose(
        model.predict_proba(None, mixed_outputs), probabilities.mean(axis=1), atol=1e-5
    )
    with pytest.warns(UserWarning, match="'learner_0' were logits in training"):
        predictions = model.predict_proba(None, probability_outputs)
    if n_classes > 2:
        np.testing.assert_allclose(predictions, probability_outputs.mean(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    "scores",
    [np.log(CONFIDENCES), np.select([CONFIDENCES < 0.1, CONFIDENCES < 0.2], [-1, -999], CONFIDENCES)],
)
def test_log_probabilities_and_sentinel_values_are_not_read_as_logits(scores):
    with pytest.raises(ValueError, match="exponentiate log probabilities, use NaN"):
        fit_classifier(scores[:, None], CONFIDENCES > 0.5)
