"""Corrections of a stack's logits for the learners' systematic confusions.

If a learner often predicts class 3 when the true class is 5, that prediction should raise the logit of 5.
A missing output counts as one more label, with index C, so that missingness can be informative too.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dynens.fusion.class_pooling import ClassPooling, find_distinct_classes
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.significance import compute_upper_confidence_bound
from dynens.fusion.solver import minimize
from dynens.neighbors.ranking import find_unique_rows
from dynens.utils.indexing import gather_columns, gather_rows, sum_by_index

MAX_CLASSES_PER_LABEL = 12  # keeps the size of the tables linear in C
PRIOR_SCALES = (0.3, 1.0, 2.0, 4.0)  # candidates for the standard deviation of the prior on an offset
LOGIT_SCALE_STEP = 0.1  # preconditions the factor on the stack's logits
N_FOLDS = 3
Z_SCORE = 2.0  # the number of standard errors by which the cross-validated loss must decrease
MAX_ITERATIONS = 36


class ConfusionCorrection(Fitted):
    """A sparse table of logit offsets, with one entry for each learner and each of its C + 1 labels.

    In regression C is 1, so there is only a bias for an observed output and one for a missing output.

    Attributes:
        class_indices: (M, C + 1, K) the K classes whose logits an entry changes.
        logit_offsets: (M, C + 1, K) the value that it adds to each of those logits.
    """

    class_indices: Tensor
    logit_offsets: Tensor

    def forward(self, predicted_labels: Tensor, learners: slice = slice(None)) -> Tensor:
        """Sum the offsets of `learners` for their (n, M) predicted labels, which gives (C, n)."""
        n_samples = len(predicted_labels)
        n_learners, n_labels, entry_size = self.class_indices.shape
        entries = compute_entry_indices(predicted_labels[:, :n_learners], n_labels)[:, learners].flatten()
        classes = self.class_indices.reshape(-1, entry_size).index_select(0, entries).view(n_samples, -1)
        offsets = gather_rows(self.logit_offsets.reshape(-1, entry_size), entries).reshape(n_samples, -1)
        return sum_by_index(offsets, classes, n_labels - 1).T


def compute_entry_indices(predicted_labels: Tensor, n_labels: int) -> Tensor:
    """Convert (n, M) predicted labels to indices into a flattened (M, n_labels) table."""
    learner_indices = torch.arange(predicted_labels.shape[1], device=predicted_labels.device)
    return predicted_labels + n_labels * learner_indices


def find_most_frequent_classes(predicted_labels: Tensor, y: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
    """Find the K most frequent true classes for each learner and each label that it predicts.

    Returns:
        The (M, C + 1, K) class indices and their counts, by descending count and padded with zeros.

    >>> predicted_labels = torch.tensor([[0], [0], [0]])
    >>> classes, counts = find_most_frequent_classes(predicted_labels, torch.tensor([1, 0, 1]), n_classes=2)
    >>> classes[0, 0], counts[0, 0]
    (tensor([1, 0]), tensor([2, 1]))
    """
    n_samples, n_learners = predicted_labels.shape
    n_labels = n_classes + 1
    entry_size = min(n_classes, MAX_CLASSES_PER_LABEL)

    # Count the (entry, true class) pairs, each encoded as one integer.
    sample_entries = compute_entry_indices(predicted_labels, n_labels)
    pairs, counts = (sample_entries * n_classes + y[:, None]).unique(return_counts=True)

    # Sort by entry, and within an entry by descending count.
    order = (pairs // n_classes * (n_samples + 1) - counts).argsort(stable=True)
    entries = pairs[order] // n_classes
    classes = pairs[order] % n_classes
    counts = counts[order]
    ranks = torch.arange(len(entries), device=y.device) - torch.searchsorted(entries, entries)

    is_selected = ranks < entry_size
    tables = y.new_zeros(2, n_learners * n_labels, entry_size)
    tables[:, entries[is_selected], ranks[is_selected]] = torch.stack([classes, counts])[:, is_selected]
    class_table, count_table = tables.view(2, n_learners, n_labels, entry_size)
    return class_table, count_table


# Maps a correction and the scalar factor on the stack's logits to the (n,) losses.
LossFunction = Callable[[ConfusionCorrection, Tensor], Tensor]


def make_dense_loss(logits: Tensor, predicted_labels: Tensor, data: OutOfFoldData) -> LossFunction:
    """Return the loss function that evaluates all (C, n) `logits`."""
    # Most samples have the same predicted labels as many others, so each combination is evaluated once.
    unique_indices, inverse_indices = find_unique_rows(predicted_labels.double())
    unique_labels = predicted_labels[unique_indices]

    def compute_losses(correction: ConfusionCorrection, logit_scale: Tensor) -> Tensor:
        offsets = gather_columns(correction(unique_labels).contiguous(), inverse_indices)
        return data.task.compute_loss(logit_scale * logits + offsets, data.y)

    return compute_losses


def make_pooled_loss(
    logits: Tensor, bias: Tensor, predicted_labels: Tensor, class_indices: Tensor, data: OutOfFoldData
) -> LossFunction | None:
    """Return the same function as `make_dense_loss` through a `ClassPooling`, or None if that is no faster.

    Args:
        class_indices: the table of the corrections that the function is called with.
    """
    if data.task.is_regression:
        return None
    entries = compute_entry_indices(predicted_labels, class_indices.shape[1])
    corrected_classes = class_indices.flatten(0, 1)[entries].flatten(1)
    listed_classes = torch.cat([corrected_classes, data.y[:, None]], dim=1)
    is_distinct = find_distinct_classes(data.outputs).scatter(1, listed_classes, True)
    pooling = ClassPooling.from_mask(is_distinct, data.y)
    if pooling is None:
        return None
    unbiased_logits = (logits - bias[:, None]).gather(0, pooling.class_indices.T)
    # The pooling lists the distinct classes first, in ascending order.
    pooled_indices = is_distinct.cumsum(dim=1).gather(1, corrected_classes) - 1

    def compute_losses(correction: ConfusionCorrection, logit_scale: Tensor) -> Tensor:
        entry_offsets = gather_rows(correction.logit_offsets.flatten(0, 1), entries.flatten())
        offsets = sum_by_index(entry_offsets.reshape(len(data), -1), pooled_indices, len(unbiased_logits))
        pooled_logits = logit_scale * unbiased_logits + pooling.pool_bias(logit_scale * bias)
        return data.task.compute_loss(pooled_logits + offsets.T, pooling.y)

    return compute_losses


def fit_confusion_correction(
    logits: Tensor, bias: Tensor, predicted_labels: Tensor, data: OutOfFoldData, prior_scale: float
) -> tuple[ConfusionCorrection, Tensor]:
    """Minimize the loss of `logit_scale * logits + correction`, under a normal prior on the offsets.

    Args:
        logits: (C, n) the stack's logits for `data`.
        bias: (C,) the stack's bias, which `logits` includes.

    Returns:
        The correction, and the scalar `logit_scale`, which is fixed at 1 in regression.
    """
    is_regression = data.task.is_regression
    true_classes = torch.zeros_like(data.y, dtype=torch.long) if is_regression else data.y.long()
    class_indices, counts = find_most_frequent_classes(predicted_labels, true_classes, len(logits))
    offset_scale = prior_scale * (counts > 0)  # zero for the padding
    logit_scale_step = 0.0 if is_regression else LOGIT_SCALE_STEP

    pooled_loss = make_pooled_loss(logits, bias, predicted_labels, class_indices, data)
    compute_losses = pooled_loss or make_dense_loss(logits, predicted_labels, data)

    # An entry has one parameter that its K classes share, and one for each class. The scale comes last.
    n_learners, n_labels, entry_size = counts.shape
    shape = torch.Size([n_learners, n_labels, 1 + entry_size])

    def unpack_parameters(parameters: Tensor) -> tuple[ConfusionCorrection, Tensor]:
        table = parameters[:-1].view(shape)
        logit_offsets = offset_scale * (table[:, :, :1] + table[:, :, 1:])
        logit_scale = 1 + logit_scale_step * parameters[-1]
        return ConfusionCorrection(class_indices, logit_offsets), logit_scale

    def compute_loss_terms(parameters: Tensor) -> list[Tensor]:
        total_loss = data.sample_weight @ compute_losses(*unpack_parameters(parameters))
        penalty = parameters[:-1].square().sum() / 2
        return [(total_loss + penalty) / len(data)]

    solution = minimize(compute_loss_terms, logits.new_zeros(shape.numel() + 1), MAX_ITERATIONS)
    return unpack_parameters(solution)


def select_confusion_correction(
    logits: Tensor, bias: Tensor, predicted_labels: Tensor, data: OutOfFoldData
) -> tuple[ConfusionCorrection, Tensor] | None:
    """Select the prior scale by cross-validation, and return `fit_confusion_correction` for it.

    The search stops at the first of PRIOR_SCALES that does not improve on the previous one. The result is
    None if even the smallest scale does not lower the loss significantly.
    """
    splits = data.folds.make_inner_splits(N_FOLDS)
    if not splits or (data.task.is_regression and data.missing_mask is None):
        return None
    groups = data.folds.compute_independent_groups()

    best_scale = None
    best_bound = 0.0
    for prior_scale in PRIOR_SCALES:
        loss_differences = torch.zeros_like(data.sample_weight)
        for train_indices, validation_indices in splits:
            correction, logit_scale = fit_confusion_correction(
                logits[:, train_indices],
                bias,
                predicted_labels[train_indices],
                data.take(train_indices),
                prior_scale,
            )
            y = data.y[validation_indices]
            baseline_logits = logits[:, validation_indices]
            corrected_logits = logit_scale * baseline_logits + correction(
                predicted_labels[validation_indices]
            )
            corrected_losses = data.task.compute_loss(corrected_logits, y)
            loss_differences[validation_indices] = corrected_losses - data.task.compute_loss(
                baseline_logits, y
            )
        bound = compute_upper_confidence_bound(loss_differences * data.sample_weight, groups, Z_SCORE)
        if bound >= best_bound:
            break
        best_scale = prior_scale
        best_bound = bound

    if best_scale is None:
        return None
    return fit_confusion_correction(logits, bias, predicted_labels, data, best_scale)
