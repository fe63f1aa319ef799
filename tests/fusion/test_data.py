"""The out-of-fold data that a method is fitted on."""

import pytest
import torch

from tests.fitting import make_oof_data


def test_subsample_keeps_a_rare_class_and_its_weighted_frequency():
    n_samples = 100_000
    n_positives = 40
    y = (torch.arange(n_samples) < n_positives).long()
    data = make_oof_data(torch.empty(n_samples, 0), torch.empty(n_samples, 1, 2), y)

    subset = data.subsample(2000)

    assert len(subset) == 2000
    assert subset.y.sum() == n_positives
    assert subset.mean(subset.y) == pytest.approx(n_positives / n_samples, rel=0.1)
