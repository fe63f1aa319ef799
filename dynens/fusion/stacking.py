"""The stacking model: a convex mixture of the outputs, plus signed linear corrections and a bias.

One vector, `theta`, holds all T parameters. With M learners, C classes and w = softmax(a):

Regression, where o[m] is learner m's prediction and T = 2M + 1:

    theta      = [a (M) | b (M) | bias (1)]
    prediction = sum_m w[m] * o[m]  +  sum_m (b[m] - mean(b)) * o[m]  +  bias

Classification, where p[m, c] is learner m's probability for class c and T = 3M + 1 + C:

    theta    = [a (M) | t (1), u (M), v (M) | bias (C)]
    logit[c] = (1 + t) * log(sum_m w[m] * p[m, c])
               +  sum_m (u[m] * log(p[m, c]) + v[m] * p[m, c])  +  bias[c]

The three segments of `theta` are the mixture logits, the signed coefficients and the bias. 1 + t is an
inverse temperature. At theta = 0 the model is the mean of the outputs. A fitted `Stack` may also add a
`ConfusionCorrection` to the logits. In regression, "logits" means the predictions, with C = 1.

The functions here put the sample axis last, which is several times faster with few classes. `theta` is
broadcast along it, so that all samples can share one vector or, as in the gate, each can have its own:

    theta    (T, ...)
    outputs  (M, C, ...)
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.base import Fusion, Method
from dynens.fusion.baselines import compute_greedy_weights
from dynens.fusion.class_pooling import ClassPooling, find_distinct_classes
from dynens.fusion.confusions import ConfusionCorrection, select_confusion_correction
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.missing import compute_predicted_labels, impute_missing_outputs
from dynens.fusion.outliers import clip_outlier_outputs, get_target_range, shrink_outlier_samples
from dynens.fusion.solver import minimize
from dynens.fusion.task import Task
from dynens.fusion.voting import normalize_weights
from dynens.utils.chunking import get_chunk_size

PROBABILITY_EPSILON = 1e-4  # added before each logarithm, because a probability may be exactly 0
WEIGHT_EPSILON = 1e-6  # the same for a mixture weight
MAX_STACKING_SAMPLES = 30_000
MAX_STACKING_ELEMENTS = 12_000_000
MAX_ITERATIONS = 76
MIN_SAMPLES_PER_PARAMETER = 50
MIN_RELEVANCE = 0.01
BIAS_SAMPLES_PER_CLASS = 100  # with fewer samples per class, the prior on the bias is narrower
ALL_LEARNERS = slice(None)

# Maps a slice of the learners to the (C, n) confusion correction that they contribute, or to 0.
CorrectionFunction = Callable[[slice], Tensor | float]


def move_samples_last(outputs: Tensor) -> Tensor:
    """Transpose (n, M, C) outputs to (M, C, n), and (n, M) outputs to (M, 1, n)."""
    return torch.atleast_3d(outputs).permute(1, 2, 0).contiguous()


def get_theta_sizes(outputs: Tensor) -> list[int]:
    """Return the lengths of theta's mixture logits, signed coefficients and bias, for (M, C, ...) outputs."""
    n_learners, n_classes = outputs.shape[:2]
    n_coefficients = n_learners if n_classes == 1 else 2 * n_learners + 1
    return [n_learners, n_coefficients, n_classes]


def compute_learner_terms(theta: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the summands of the formula's two sums: the mixture's and the signed ones, both (M, C, ...)."""
    mixture_logits, coefficients, _ = theta[:, None].split(get_theta_sizes(outputs))
    mixture_terms = mixture_logits.softmax(dim=0) * outputs
    if outputs.shape[1] == 1:
        return mixture_terms, (coefficients - coefficients.mean(dim=0)) * outputs
    log_coefficients, linear_coefficients = coefficients[1:].chunk(2)  # u and v
    linear_terms = linear_coefficients * outputs
    log_outputs = (outputs + PROBABILITY_EPSILON).log()
    return mixture_terms, torch.addcmul(linear_terms, log_coefficients, log_outputs)


def combine_sums(theta: Tensor, mixture: Tensor, signed_sum: Tensor, n_learners: int) -> Tensor:
    """Compute (C, ...) logits from the formula's two (C, ...) sums over the learners."""
    n_classes = len(mixture)
    bias = theta[-n_classes:]
    if n_classes > 1:
        inverse_temperature = 1 + theta[n_learners]
        mixture = inverse_temperature * (mixture + PROBABILITY_EPSILON).log()
    return mixture + signed_sum + bias


def compute_stack_logits(theta: Tensor, outputs: Tensor) -> Tensor:
    """Evaluate the formula in the module's docstring, which gives (C, ...) logits.

    >>> compute_stack_logits(torch.zeros(5, 1), move_samples_last(torch.tensor([[1.0, 3.0], [0.0, 8.0]])))
    tensor([[2., 4.]])
    """
    mixture_terms, signed_terms = compute_learner_terms(theta, outputs)
    return combine_sums(theta, mixture_terms.sum(dim=0), signed_terms.sum(dim=0), len(outputs))


def compute_zero_correction(learners: slice) -> float:
    """Return 0: the `CorrectionFunction` of a stack without a confusion correction."""
    return 0.0


def compute_ablation_effects(
    theta: Tensor,
    outputs: Tensor,
    mean_outputs: Tensor,
    learner_slices: list[slice],
    compute_correction: CorrectionFunction = compute_zero_correction,
) -> Tensor:
    """Measure by mean ablation how much each slice of the learners changes each sample's logits.

    The slice's outputs are replaced by their (M, C) or (M,) `mean_outputs`, and its confusion correction is
    removed. The effect is the absolute change in regression. In classification it is the standard deviation
    of the change over the classes, because a shift of all the logits does not change the probabilities.

    Returns:
        (n, n_slices) non-negative effects.
    """
    n_learners = len(outputs)
    mixture_terms, signed_terms = compute_learner_terms(theta, outputs)
    mean_mixture_terms, mean_signed_terms = compute_learner_terms(
        theta, move_samples_last(mean_outputs[None])
    )
    mixture = mixture_terms.sum(dim=0)
    signed_sum = signed_terms.sum(dim=0)
    logits = combine_sums(theta, mixture, signed_sum, n_learners)

    slice_effects = []
    for learners in learner_slices:
        ablated_mixture = mixture + (mean_mixture_terms[learners] - mixture_terms[learners]).sum(dim=0)
        ablated_signed_sum = signed_sum + (mean_signed_terms[learners] - signed_terms[learners]).sum(dim=0)
        ablated_logits = combine_sums(theta, ablated_mixture, ablated_signed_sum, n_learners)
        change = ablated_logits - logits - compute_correction(learners)
        slice_effects.append(change[0].abs() if len(change) == 1 else change.std(dim=0))
    return torch.stack(slice_effects, dim=1)


def make_learner_slices(n_learners: int) -> list[slice]:
    """Return a slice of length 1 for each learner."""
    return [slice(index, index + 1) for index in range(n_learners)]


class Stack(Fusion):
    """A fitted stacking model, with the same `theta` for every sample.

    Attributes:
        theta: (T,) the parameters, laid out as in the module's docstring.
        mean_outputs: (M, C) or (M,), each learner's mean output on the training samples.
        target_range: (2,) the minimum and the maximum of the target. None in classification.
        imputation_weights: each learner's weight in an imputed output. Auxiliary outputs have no entry.
        confusion_correction: offsets that are added to the logits, if cross-validation selected any.
    """

    theta: Tensor
    mean_outputs: Tensor
    target_range: Tensor | None = None
    imputation_weights: Tensor | None = None
    confusion_correction: ConfusionCorrection | None = None

    @property
    def n_inputs(self) -> int:
        """The number of outputs that the stack combines: the learners', and any auxiliary ones."""
        return len(self.mean_outputs)

    @property
    def task(self) -> Task:
        return Task.from_outputs(self.mean_outputs[None])

    @property
    def requires_features(self) -> bool:
        return False

    @property
    def supports_missing(self) -> bool:
        return True

    def is_overparameterized(self, n_samples: int) -> bool:
        return n_samples < MIN_SAMPLES_PER_PARAMETER * len(self.theta)

    def preprocess_outputs(self, outputs: Tensor) -> Tensor:
        """Clip the outliers among the outputs, and impute the missing ones."""
        if self.target_range is not None:
            outputs = clip_outlier_outputs(outputs, self.target_range)
        return impute_missing_outputs(outputs, self.imputation_weights)

    def make_correction_function(self, raw_outputs: Tensor) -> CorrectionFunction:
        """Bind the confusion correction to `raw_outputs`, in which missing outputs are still NaN."""
        if self.confusion_correction is None:
            return compute_zero_correction
        return partial(self.confusion_correction, compute_predicted_labels(raw_outputs))

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        return self.task.decode_logits(self._compute_logits(self.preprocess_outputs(outputs), outputs))

    def weights(self, features: Tensor, outputs: Tensor) -> Tensor:
        """Normalize the learners' ablation effects. The mixture weights would ignore the signed terms."""
        transposed_outputs = move_samples_last(self.preprocess_outputs(outputs))
        learner_slices = make_learner_slices(self.n_inputs)
        return normalize_weights(
            compute_ablation_effects(
                self.theta[:, None],
                transposed_outputs,
                self.mean_outputs,
                learner_slices,
                self.make_correction_function(outputs),
            )
        )

    def compute_losses(self, data: OutOfFoldData) -> Tensor:
        """Compute the (n,) loss of each sample in `data`."""
        return data.task.compute_loss(self._compute_logits(data.outputs, data.unimputed_outputs), data.y)

    def _compute_logits(self, imputed_outputs: Tensor, raw_outputs: Tensor) -> Tensor:
        logits = compute_stack_logits(self.theta[:, None], move_samples_last(imputed_outputs))
        compute_correction = self.make_correction_function(raw_outputs)
        return logits + compute_correction(ALL_LEARNERS)


def compute_prior(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the (T,) mean and scale of the normal prior on theta, from (M, C, n) outputs.

    A learner's relevance is its absolute correlation with the target, relative to the best learner's. Its
    prior mixture weight is proportional to relevance ** 2, and the scale of its signed coefficients to its
    relevance. A learner that outputs noise therefore starts near zero.
    """
    n_learners, n_classes, n_samples = outputs.shape
    # (C, n), one-hot in classification
    targets = y[None] if y.is_floating_point() else torch.zeros_like(outputs[0]).scatter_(0, y[None], 1.0)

    def center_and_flatten(values: Tensor) -> Tensor:
        return (values - values.mean(dim=2, keepdim=True)).flatten(1)

    correlation = F.cosine_similarity(center_and_flatten(outputs), center_and_flatten(targets[None]))
    relevance = correlation.abs() + MIN_RELEVANCE
    relevance = relevance / relevance.max()

    mixture_scale = relevance.new_ones(n_learners)
    coefficient_scale = relevance / 2
    if n_classes > 1:
        coefficient_scale = torch.cat([relevance.new_ones(1), coefficient_scale.repeat(2)])  # t, then u and v
    bias_scale = min(1.0, (n_samples / n_classes / BIAS_SAMPLES_PER_CLASS) ** 0.5)
    scale = torch.cat([mixture_scale, coefficient_scale, relevance.new_full((n_classes,), bias_scale)])
    mean = F.pad(2 * relevance.log(), (0, len(scale) - n_learners))
    return mean, scale


def subsample_for_stacking(data: OutOfFoldData) -> OutOfFoldData:
    """Subsample `data`. The stack has few parameters, so more samples would not improve it."""
    return data.subsample(MAX_STACKING_SAMPLES, MAX_STACKING_ELEMENTS)


def fit_stack(data: OutOfFoldData) -> Stack:
    """Fit theta by minimizing the total loss plus |(theta - prior_mean) / prior_scale| ** 2."""
    data = subsample_for_stacking(data)
    outputs = move_samples_last(data.outputs)
    prior_mean, prior_scale = compute_prior(outputs, data.y)
    pooling = None
    if not data.task.is_regression:
        pooling = ClassPooling.from_mask(find_distinct_classes(data.outputs), data.y)
    if pooling is not None:
        outputs = outputs.take_along_dim(pooling.class_indices.T[None], dim=1).contiguous()
    samples_per_chunk = get_chunk_size(outputs.device) // 2 // outputs.shape[:2].numel() + 1
    chunks = [slice(start, start + samples_per_chunk) for start in range(0, len(data), samples_per_chunk)]
    sample_weight = data.sample_weight / len(data)

    def compute_losses(theta: Tensor, chunk: slice) -> Tensor:
        if pooling is None:
            logits = compute_stack_logits(theta[:, None], outputs[..., chunk])
            return data.task.compute_loss(logits, data.y[chunk])
        chunk_pooling = ClassPooling(pooling.class_indices[chunk], pooling.y[chunk])
        coefficients, bias = theta.tensor_split([-data.task.n_classes])
        unbiased_theta = F.pad(coefficients, (0, outputs.shape[1]))
        logits = compute_stack_logits(unbiased_theta[:, None], outputs[..., chunk])
        return data.task.compute_loss(logits + chunk_pooling.pool_bias(bias), chunk_pooling.y)

    def compute_loss_terms(standardized_theta: Tensor) -> Iterator[Tensor]:
        yield standardized_theta.square().sum() / len(data)
        for chunk in chunks:
            yield sample_weight[chunk] @ compute_losses(prior_mean + prior_scale * standardized_theta, chunk)

    solution = minimize(compute_loss_terms, torch.zeros_like(prior_mean), MAX_ITERATIONS)
    return make_stack(prior_mean + prior_scale * solution, data)


def make_stack(theta: Tensor, data: OutOfFoldData) -> Stack:
    """Return a stack with the parameters `theta` and the statistics of `data`."""
    return Stack(theta, data.mean(data.outputs), get_target_range(data), data.imputation_weights)


def add_confusion_correction(stack: Stack, data: OutOfFoldData, n_learners: int) -> Stack:
    """Add a confusion correction for the first `n_learners` outputs, if it lowers the loss significantly."""
    data = subsample_for_stacking(data)
    logits = compute_stack_logits(stack.theta[:, None], move_samples_last(data.outputs))
    bias = stack.theta[-len(logits) :]
    selected = select_confusion_correction(logits, bias, data.predicted_labels[:, :n_learners], data)
    if selected is None:
        return stack
    correction, logit_scale = selected

    # Fold `logit_scale` into theta: the logits are linear in 1 + t and in all the parameters after t.
    n_outputs = stack.n_inputs
    mixture_logits, t, linear_parameters = stack.theta.tensor_split([n_outputs, n_outputs + 1])
    theta = torch.cat([mixture_logits, (1 + t) * logit_scale - 1, linear_parameters * logit_scale])
    return Stack(theta, stack.mean_outputs, stack.target_range, stack.imputation_weights, correction)


def make_weighted_stack(data: OutOfFoldData, weights: Tensor) -> Stack:
    """Return the stack that computes the mean of the outputs under the (M,) `weights`."""
    _, n_coefficients, n_biases = get_theta_sizes(move_samples_last(data.outputs[:1]))
    mixture_logits = (weights + WEIGHT_EPSILON).log()
    return make_stack(F.pad(mixture_logits, (0, n_coefficients + n_biases)), data)


def make_mean_stack(data: OutOfFoldData) -> Stack:
    """Return the stack that computes the unweighted mean of the outputs."""
    return make_weighted_stack(data, data.outputs.new_ones(data.n_learners))


def fit_convex_stack(data: OutOfFoldData) -> Stack:
    """Return the stack that computes a weighted mean, with weights from greedy ensemble selection."""
    return make_weighted_stack(data, compute_greedy_weights(subsample_for_stacking(data)))


class Stacking(Method):
    """The stacking model that minimizes the task's loss on the out-of-fold samples, under a weak prior."""

    def learn(self, data: OutOfFoldData) -> Stack:
        data = shrink_outlier_samples(data)
        return add_confusion_correction(fit_stack(data), data, data.n_learners)
