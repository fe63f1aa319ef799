"""The out-of-fold data that a method is fitted on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.missing import (
    compute_imputation_weights,
    compute_predicted_labels,
    find_missing_outputs,
    impute_missing_outputs,
)
from dynens.fusion.task import Task
from dynens.splits import Folds, subsample_stratified
from dynens.utils.indexing import sum_by_index

MIN_CLASS_FRACTION_DIVISOR = 10  # in a subsample, a class gets at least 1 / 10 of a balanced class's count


@dataclass
class OutOfFoldData:
    """Samples whose outputs come from learners that did not train on them.

    Attributes:
        features: (n, d) standardized features; d may be 0.
        outputs: (n, M, C) probabilities, or (n, M) predictions of the standardized target.
        y: (n,) class indices (long), or the standardized target (float).
        sample_weight: (n,) positive, with mean one.
        folds: makes the splits for any validation within these samples.
        trainer: arguments for Lightning's Trainer.
        missing_mask: (n, M) bool, true where `outputs` holds an imputed value. None if there is none.
        imputation_weights: (M,) each learner's weight in an imputed value. None before imputation.
        sample_indices: (n,) indices into the user's training data.
    """

    features: Tensor
    outputs: Tensor
    y: Tensor
    sample_weight: Tensor
    folds: Folds
    task: Task
    trainer: dict[str, Any] = field(default_factory=dict)
    missing_mask: Tensor | None = None
    imputation_weights: Tensor | None = None
    sample_indices: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def n_learners(self) -> int:
        """M, which includes any auxiliary learners whose outputs a method has appended."""
        return self.outputs.shape[1]

    @property
    def unimputed_outputs(self) -> Tensor:
        """The outputs before imputation, with NaN for the missing ones."""
        if self.missing_mask is None:
            return self.outputs
        # Auxiliary outputs follow the learners', and are never missing.
        missing_mask = F.pad(self.missing_mask, (0, self.n_learners - self.missing_mask.shape[1]))
        if not self.task.is_regression:
            missing_mask = missing_mask[:, :, None]
        return self.outputs.masked_fill(missing_mask, torch.nan)

    @property
    def class_prior(self) -> Tensor:
        """(C,) the weighted fraction of the samples in each class."""
        counts = sum_by_index(self.sample_weight[None].double(), self.y[None], self.task.n_classes)[0]
        return (counts / counts.sum()).to(self.outputs.dtype)

    @cached_property
    def predicted_labels(self) -> Tensor:
        """(n, M) each learner's predicted class, or C where its output is missing."""
        return compute_predicted_labels(self.unimputed_outputs)

    @cached_property
    def hits(self) -> Tensor:
        """(n, M) bool, true where a learner predicts the true class."""
        return self.predicted_labels == self.y[:, None]

    @cached_property
    def truth(self) -> Tensor:
        """(n, M) each learner's probability for the true class."""
        return self.outputs.take_along_dim(self.y[:, None, None], dim=2)[:, :, 0]

    @cached_property
    def losses(self) -> Tensor:
        """(n, M) the absolute error or, in classification, 1 - the true class's probability."""
        if self.task.is_regression:
            return (self.outputs - self.y[:, None]).abs()
        return 1 - self.truth

    def impute_outputs(self) -> Self:
        """Return the data with each missing output replaced by a weighted mean of the other outputs."""
        if self.imputation_weights is not None:
            return self
        missing_mask = find_missing_outputs(self.outputs)
        imputation_weights = compute_imputation_weights(self.outputs, self.y)
        return replace(
            self,
            outputs=impute_missing_outputs(self.outputs, imputation_weights),
            missing_mask=missing_mask if missing_mask.any() else None,
            imputation_weights=imputation_weights,
        )

    def take(self, indices: np.ndarray) -> Self:
        """Return the samples at `indices`, with their weights rescaled to mean one."""
        device_indices = torch.as_tensor(indices, device=self.y.device)
        sample_weight = self.sample_weight[device_indices]
        return replace(
            self,
            features=self.features[device_indices],
            outputs=self.outputs[device_indices],
            y=self.y[device_indices],
            sample_weight=sample_weight / sample_weight.mean(),
            folds=self.folds.take(indices),
            missing_mask=None if self.missing_mask is None else self.missing_mask[device_indices],
            sample_indices=None if self.sample_indices is None else self.sample_indices[indices],
        )

    def subsample(self, max_samples: int, max_elements: int | None = None) -> Self:
        """Draw at most `max_samples` samples, whose outputs have at most `max_elements` elements.

        Rare classes are oversampled, and importance weights correct for that.
        """
        if max_elements is not None:
            max_samples = min(max_samples, max_elements // self.outputs[0].numel())
        if len(self) <= max_samples:
            return self
        min_class_count = max_samples // (MIN_CLASS_FRACTION_DIVISOR * max(self.task.n_classes, 1))
        indices, importance = subsample_stratified(
            self.y.numpy(force=True), max_samples, self.folds.seed, min_class_count
        )
        subset = self.take(indices)
        sample_weight = subset.sample_weight * subset.sample_weight.new_tensor(importance)
        return replace(subset, sample_weight=sample_weight / sample_weight.mean())

    def mean(self, values: Tensor) -> Tensor:
        """Compute the weighted mean over the samples: (n, ...) -> (...)."""
        return torch.tensordot(self.sample_weight, values.to(self.sample_weight.dtype), 1) / len(values)


class OutOfFoldPredictions(NamedTuple):
    """Samples, and the (n, C) or (n,) predictions of a model that did not train on them."""

    data: OutOfFoldData
    predictions: Tensor
