"""Pooling the classes that no learner predicts changes the cost of a stack's fit, but not its result."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from dynens import DynamicEnsembleClassifier
from dynens.fusion import class_pooling
from dynens.fusion.class_pooling import ClassPooling


def test_pooled_cross_entropy_equals_the_dense_one():
    generator = torch.Generator().manual_seed(0)
    bias = 3 * torch.randn(60, generator=generator)
    is_distinct = torch.rand(50, 60, generator=generator) < 0.05
    logits = torch.randn(50, 60, generator=generator) * is_distinct + torch.randn(50, 1, generator=generator)
    y = torch.randint(60, (50,), generator=generator)

    pooling = ClassPooling.from_mask(is_distinct, y)
    pooled_logits = logits.gather(1, pooling.class_indices) + pooling.pool_bias(bias).T

    expected = F.cross_entropy(logits + bias, y, reduction="none")
    torch.testing.assert_close(F.cross_entropy(pooled_logits, pooling.y, reduction="none"), expected)


def test_stack_with_confusions_is_the_same_without_pooling(monkeypatch):
    rng = np.random.default_rng(0)
    n_classes = 90
    y = rng.integers(n_classes, size=900)
    # The second learner is off by one class, which only the confusion correction can use.
    answers = {"answer_a": y, "answer_b": (y + 1) % n_classes}
    outputs = pd.DataFrame(answers).where(
        rng.random((len(y), 2)) < 0.7, rng.integers(n_classes, size=(len(y), 2))
    )
    outputs = outputs.mask(rng.random(outputs.shape) < 0.1).assign(confidence_a=rng.random(len(y)))
    sample_weight = rng.uniform(0.5, 2, len(y))
    model = DynamicEnsembleClassifier("precomputed", "stacking", random_state=0)

    actual = model.fit(None, y, outputs, sample_weight).predict_proba(None, outputs)
    monkeypatch.setattr(class_pooling, "MIN_REDUCTION_FACTOR", n_classes)
    expected = model.fit(None, y, outputs, sample_weight).predict_proba(None, outputs)

    assert model.fusion_.confusion_correction is not None
    np.testing.assert_allclose(actual, expected, atol=5e-3)
