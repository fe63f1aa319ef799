"""Fitting a method directly on tensors, without an estimator."""

import numpy as np

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.task import Task
from dynens.splits import Folds


def make_oof_data(features, outputs, y, sample_weight=None, folds=None, trainer=None):
    """Wrap tensors as out-of-fold data. By default, the samples are independent and equally weighted."""
    sample_weight = outputs.new_ones(len(y)) if sample_weight is None else sample_weight.to(outputs.dtype)
    folds = Folds(np.arange(len(y))) if folds is None else folds
    return OutOfFoldData(
        features, outputs, y, sample_weight, folds, Task.from_outputs(outputs), trainer or {}
    )


def fit_method(method, features, outputs, y, sample_weight=None, folds=None, trainer=None):
    """Return the fusion that `method` learns from these tensors."""
    return method.fit(make_oof_data(features, outputs, y, sample_weight, folds, trainer)).fusion
