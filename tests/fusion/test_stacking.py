"""The stacking model and its confusion correction."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from dynens import DynamicEnsembleClassifier
from dynens.fusion import Stacking
from dynens.fusion.stacking import PROBABILITY_EPSILON, compute_stack_logits, move_samples_last
from tests.fitting import fit_method


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_logits(theta, outputs):
    """Return (n, C) logits for NumPy arrays."""
    return compute_stack_logits(
        torch.tensor(theta)[:, None], move_samples_last(torch.tensor(outputs))
    ).T.numpy()


def test_regression_prediction_follows_the_documented_formula(rng):
    outputs = rng.normal(size=(5, 4))
    a, b = rng.normal(size=(2, 4))
    bias = rng.normal(size=1)

    expected = outputs @ softmax(a) + outputs @ (b - b.mean()) + bias
    np.testing.assert_allclose(compute_logits(np.concatenate([a, b, bias]), outputs)[:, 0], expected)


def test_classification_logits_follow_the_documented_formula(rng):
    outputs = rng.dirichlet(np.ones(3), size=(5, 4))
    a, u, v = rng.normal(size=(3, 4))
    t = rng.normal(size=1)
    bias = rng.normal(size=3)

    log_mixture = np.log(softmax(a) @ outputs + PROBABILITY_EPSILON)
    expected = (1 + t) * log_mixture + u @ np.log(outputs + PROBABILITY_EPSILON) + v @ outputs + bias
    np.testing.assert_allclose(compute_logits(np.concatenate([a, t, u, v, bias]), outputs), expected)


def test_stacking_inverts_a_learner_that_is_always_wrong():
    torch.manual_seed(0)
    X = torch.empty(300, 0)
    y = torch.randint(2, (300,))
    inverted_outputs = 0.8 * torch.eye(2)[1 - y] + 0.1
    random_outputs = torch.rand(300, 2).softmax(dim=1)
    outputs = torch.stack([inverted_outputs, random_outputs], dim=1)

    fusion = fit_method(Stacking(), X, outputs, y)

    assert (fusion(X, outputs).argmax(dim=1) == y).all()
    assert fusion.weights(X, outputs)[:, 0].mean() > 0.9


def test_stacking_corrects_a_learner_that_swaps_classes(rng):
    y = rng.integers(8, size=2000)
    swapped_labels = np.array([1, 0, 2, 5, 4, 3, 6, 7])[y]
    predicted_labels = np.where(rng.random(2000) < 0.9, swapped_labels, rng.integers(8, size=2000))
    outputs = pd.DataFrame({"answer_a": predicted_labels})

    model = DynamicEnsembleClassifier("precomputed", "stacking").fit(None, y[:1000], outputs[:1000])

    assert (model.predict(None, outputs[1000:]) == y[1000:]).mean() > 0.88


def test_confusion_correction_is_omitted_without_systematic_confusions(rng):
    y = rng.choice(3, 2000, p=[0.5, 0.3, 0.2])
    outputs = softmax(1.5 * np.eye(3)[y][:, None] + rng.normal(size=(2000, 4, 3)), axis=2)

    stack = fit_method(Stacking(), torch.empty(2000, 0), torch.tensor(outputs).float(), torch.tensor(y))

    assert stack.confusion_correction is None


def test_size_of_confusion_correction_is_linear_in_the_class_count():
    n_classes = 300
    y = torch.arange(3000) % n_classes
    predicted_labels = torch.stack([(y + 1) % n_classes, y // 2], dim=1)
    outputs = torch.eye(n_classes)[predicted_labels]

    stack = fit_method(Stacking(), torch.empty(3000, 0), outputs, y)

    assert sum(tensor.numel() for tensor in stack.state_dict().values()) < 60 * n_classes
    assert (stack(None, outputs).argmax(dim=1) == y).all()
