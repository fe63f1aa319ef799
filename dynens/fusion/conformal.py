"""Split conformal prediction: sets for classification, and intervals for regression.

Calibration takes predictions for samples that the method did not train on. It computes a nonconformity
score for each sample, and stores the scores' weighted empirical CDF. For a requested coverage, a new sample
then gets every label or value whose score is within the matching quantile.

Classification uses the LAC score (Sadinle et al. 2019), 1 - p(class), except that the most probable class
scores 0, so that no set is empty. The set is {class: score <= quantile(coverage)}.

Regression uses the signed, normalized residual (y - prediction) / scale, where `ResidualScaleModel` gives
each sample one scale below its prediction and one above. Each tail may miss (1 - coverage) / 2:

    lower = prediction + scale_below * min(0, quantile((1 - coverage) / 2))
    upper = prediction + scale_above * max(0, quantile((1 + coverage) / 2))

A time series is not exchangeable, so its coverage is not guaranteed. It is calibrated conservatively: on
the recent time block with the largest scores, and with intervals that are symmetric.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.nets import soft_clip
from dynens.fusion.solver import minimize
from dynens.splits import Split
from dynens.validation.outliers import shrink_outliers

FLOAT32_TOLERANCE = 1e-6

# The design matrix of the scale model.
KNOT_QUANTILES = (0, 0.05, *np.linspace(0, 1, 7)[1:-1], 0.95, 1)
MIN_KNOT_SPACING = 1e-6
MAX_FEATURES = 200
MEAN_ABSOLUTE_FEATURE = 0.8  # of a standard normal variable
DISAGREEMENT_OFFSET = 0.1  # keeps the logarithm finite when the learners agree exactly
MAX_LOG_DISAGREEMENT = 5
ALL_MISSING_DISAGREEMENT = 30  # for a sample without any output
# All coefficients have the same prior, so the factor on a column is the scale of the prior on its effect.
INTERCEPT_PRIOR_SCALE = 3
SHAPE_PRIOR_DIVISOR = 3  # for a spline segment, the hinge on the disagreement, or a missing indicator
COLUMN_PRIOR_SCALE = 0.05  # for a single feature or learner

# The fit of the scale model.
N_FOLDS = 4
MAX_ITERATIONS = 64
LIKELIHOOD_EXPONENT = 1.5  # between the Laplace distribution's 1 and the normal distribution's 2
RESIDUAL_OFFSET = 1e-3  # keeps a scale positive if there is no residual on its side
MIN_BASE_SCALE = 1e-9
MAX_ABSOLUTE_LOG_SCALE = 12

# Time series.
MAX_TIME_BLOCKS = 4
MIN_BLOCK_SIZE = 150
BLOCK_SCORE_QUANTILE = 0.9  # time blocks are compared by this quantile of their absolute scores


class ResidualScaleModel(Fitted):
    """A log-linear model of the size of a sample's residual, below and above its prediction.

        (scale_below, scale_above) = base_scale * exp(design_matrix @ coefficients)

    Attributes:
        knots: the knots of a linear spline in the prediction.
        base_scale: the mean absolute residual.
        uses_outputs: whether the design matrix has columns for the outputs. It must be false if prediction
            does not run every learner.
        coefficients: (n_columns, 2).
    """

    knots: Tensor
    base_scale: float
    uses_outputs: bool
    coefficients: Tensor

    def forward(self, features: Tensor, outputs: Tensor, predictions: Tensor) -> Tensor:
        """Compute the (n, 2) scales below and above the (n,) predictions."""
        design_matrix = self.build_design_matrix(features, outputs, predictions)
        return self.base_scale * (design_matrix @ self.coefficients).exp()

    def build_design_matrix(self, features: Tensor, outputs: Tensor, predictions: Tensor) -> Tensor:
        """Return (n, n_columns): an intercept, the spline basis, and columns for features and outputs."""
        knot_spacing = self.knots.diff().clamp(min=MIN_KNOT_SPACING)
        spline_basis = ((predictions[:, None] - self.knots[:-1]) / knot_spacing).clamp(0, 1)
        features = soft_clip(features[:, :MAX_FEATURES])
        columns = [
            torch.full_like(spline_basis[:, :1], INTERCEPT_PRIOR_SCALE),
            (spline_basis - 0.5) / SHAPE_PRIOR_DIVISOR,
            COLUMN_PRIOR_SCALE * features,
            COLUMN_PRIOR_SCALE * (features.abs() - MEAN_ABSOLUTE_FEATURE),
        ]
        if self.uses_outputs:
            columns += self._build_output_columns(outputs, predictions)
        return torch.cat(columns, dim=1)

    def _build_output_columns(self, outputs: Tensor, predictions: Tensor) -> list[Tensor]:
        """Return columns for the outputs' deviations from the prediction, and for missing outputs."""
        deviations = (outputs - predictions[:, None]) / self.base_scale
        missing_indicators = deviations.isnan().to(deviations.dtype)
        disagreement = deviations.abs().nanmean(dim=1, keepdim=True).nan_to_num(ALL_MISSING_DISAGREEMENT)
        log_disagreement = (disagreement + DISAGREEMENT_OFFSET).log().clamp(max=MAX_LOG_DISAGREEMENT)
        clipped_deviations = soft_clip(deviations.nan_to_num())
        return [
            log_disagreement,
            log_disagreement.relu() / SHAPE_PRIOR_DIVISOR,
            COLUMN_PRIOR_SCALE * clipped_deviations,
            COLUMN_PRIOR_SCALE * clipped_deviations.abs(),
            missing_indicators / SHAPE_PRIOR_DIVISOR,
        ]


class ConformalQuantiles(Fitted):
    """The distribution of the calibration scores, from which sets or intervals are computed.

    Attributes:
        scores: the nonconformity scores, in ascending order.
        cdf: the weighted fraction of the samples up to and including each score.
        n_groups: the number of independent observations among the calibration samples.
        scale_model: in regression, the model that normalizes the residuals. None in classification.
    """

    scores: Tensor
    cdf: Tensor
    n_groups: int
    scale_model: ResidualScaleModel | None

    def forward(self, features: Tensor, outputs: Tensor, predictions: Tensor, coverage: float) -> Tensor:
        """Compute (n, C) bool sets, or the (n, 2) bounds of intervals.

        If `n_groups` is too small for `coverage`, a set has every class and an interval is infinite.
        """
        if self.scale_model is None:
            threshold = self._compute_quantile(self.scores, self.cdf, coverage)
            return compute_nonconformity_scores(predictions) <= threshold

        tail_level = (1 + coverage) / 2
        # The lower tail of the scores is the upper tail of the negated scores.
        negated_cdf = 1 - F.pad(self.cdf, (1, -1)).flip(0)
        quantile_below = self._compute_quantile(-self.scores.flip(0), negated_cdf, tail_level)
        quantile_above = self._compute_quantile(self.scores, self.cdf, tail_level)
        multipliers = torch.stack([-quantile_below.relu(), quantile_above.relu()])
        scales = self.scale_model(features, outputs, predictions)
        directions = multipliers.new_tensor([-1, 1])
        rounding_margin = FLOAT32_TOLERANCE * (1 + predictions[:, None].abs()) * directions
        return predictions[:, None] + multipliers * scales + rounding_margin

    def _compute_quantile(self, scores: Tensor, cdf: Tensor, level: float) -> Tensor:
        """Return the lowest score at which `cdf` reaches the corrected `level`, or infinity if none does."""
        corrected_level = level * (1 + 1 / self.n_groups)  # the finite-sample correction (n + 1) / n
        index = (cdf < corrected_level - FLOAT32_TOLERANCE).sum()
        return F.pad(scores, (0, 1), value=torch.inf)[index]


def compute_nonconformity_scores(probabilities: Tensor) -> Tensor:
    """Compute the (n, C) scores 1 - p, with 0 for the most probable class.

    >>> compute_nonconformity_scores(torch.tensor([[0.5, 0.25, 0.25]]))
    tensor([[0.0000, 0.7500, 0.7500]])
    """
    return (1 - probabilities).scatter(1, probabilities.argmax(dim=1, keepdim=True), 0)


def fit_conformal_quantiles(
    data: OutOfFoldData, predictions: Tensor, uses_outputs: bool
) -> ConformalQuantiles:
    """Calibrate on `predictions` for `data`, which the method must not have trained on.

    Args:
        uses_outputs: whether the scale model may depend on the outputs of all the learners.
    """
    timestamps = data.folds.timestamps
    if data.task.is_regression:
        scale_model, scores = fit_scale_model(data, predictions.to(data.y.dtype), uses_outputs)
    else:
        scale_model = None
        scores = compute_nonconformity_scores(predictions).gather(1, data.y[:, None])[:, 0]

    indices = np.arange(len(data)) if timestamps is None else select_worst_recent_block(scores, timestamps)
    n_groups = len(np.unique(data.folds.effective_groups[indices]))
    device_indices = torch.as_tensor(indices, device=scores.device)
    scores = scores[device_indices]
    sample_weight = data.sample_weight[device_indices].double()
    if data.task.is_regression and timestamps is not None:
        # Symmetrize the scores, because a drift that skewed the residuals may reverse.
        scores = torch.cat([scores, -scores])
        sample_weight = sample_weight.repeat(2)

    scores, order = scores.sort()
    cumulative_weight = sample_weight[order].cpu().cumsum(dim=0)  # a float cumsum is nondeterministic on CUDA
    cdf = (cumulative_weight / cumulative_weight[-1]).to(scores.device, torch.float32)
    return ConformalQuantiles(scores, cdf, n_groups, scale_model).double().eval()


def select_worst_recent_block(scores: Tensor, timestamps: np.ndarray) -> np.ndarray:
    """Return the indices of the time block with the largest scores, within the later half of the samples."""
    n_recent = max(MIN_BLOCK_SIZE, len(timestamps) // 2)
    recent_indices = timestamps.argsort(kind="stable")[-n_recent:]
    n_blocks = np.clip(len(recent_indices) // MIN_BLOCK_SIZE, 1, MAX_TIME_BLOCKS)
    blocks = np.array_split(recent_indices, n_blocks)
    return max(blocks, key=lambda block: float(scores[block].abs().quantile(BLOCK_SCORE_QUANTILE)))


def fit_scale_model(
    data: OutOfFoldData, predictions: Tensor, uses_outputs: bool
) -> tuple[ResidualScaleModel, Tensor]:
    """Fit the scale model by cross-fitting, so that a sample does not influence its own scale.

    Returns:
        The model, whose coefficients are the mean over the folds; and the (n,) normalized residuals.
    """
    is_time_series = data.folds.timestamps is not None
    splits = [] if is_time_series else data.folds.make_inner_splits(N_FOLDS)
    if not splits:
        all_indices = np.arange(len(data))
        splits = [(all_indices, all_indices)]

    residuals = data.y - predictions
    shrunk_residuals = residuals.new_tensor(shrink_outliers(residuals.numpy(force=True)))
    base_scale = max(float(data.mean(shrunk_residuals.abs())), MIN_BASE_SCALE)
    knots = predictions.quantile(predictions.new_tensor(KNOT_QUANTILES))
    model = ResidualScaleModel(knots, base_scale, uses_outputs, coefficients=knots.new_empty(0))
    design_matrix = model.build_design_matrix(data.features, data.unimputed_outputs, predictions)

    relative_residuals = shrunk_residuals / base_scale
    coefficients = fit_scale_coefficients(design_matrix, relative_residuals, data.sample_weight, splits)
    if is_time_series:  # one scale for both sides
        coefficients = coefficients.mean(dim=1, keepdim=True).expand_as(coefficients)
    model.coefficients = coefficients.mean(dim=0).T

    scores = torch.zeros_like(residuals)
    for fold_coefficients, (_, validation_indices) in zip(coefficients, splits):
        scale_below, scale_above = (
            base_scale * (fold_coefficients @ design_matrix[validation_indices].T).exp()
        )
        fold_residuals = residuals[validation_indices]
        scores[validation_indices] = fold_residuals / scale_above.where(fold_residuals > 0, scale_below)
    return model, scores


def fit_scale_coefficients(
    design_matrix: Tensor, residuals: Tensor, sample_weight: Tensor, splits: list[Split]
) -> Tensor:
    """Compute the (n_folds, 2, n_columns) MAP coefficients of all the folds in one optimization.

    The likelihood is a two-piece generalized normal distribution. With p = LIKELIHOOD_EXPONENT, a sample's
    loss is log(scale_below + scale_above) + (|residual| / scale) ** p / p, with the scale on the residual's
    side. The prior is the pseudo-Huber penalty sqrt(1 + coefficient ** 2), which grows only linearly, so
    that a strong effect is shrunk little.
    """
    n_samples, n_columns = design_matrix.shape
    shape = torch.Size([len(splits), 2, n_columns])
    train_weight = design_matrix.new_zeros(len(splits), n_samples)  # zero on a fold's validation samples
    for fold, (train_indices, _) in enumerate(splits):
        train_weight[fold, train_indices] = sample_weight[train_indices]
    preconditioner = (design_matrix.square().mean(dim=0) + 1 / n_samples).rsqrt()
    one_sided_residuals = torch.stack([-residuals, residuals]).relu()  # (2, n)
    residual_powers = one_sided_residuals**LIKELIHOOD_EXPONENT + RESIDUAL_OFFSET

    def compute_loss_terms(parameters: Tensor) -> list[Tensor]:
        coefficients = preconditioner * parameters.view(shape)
        log_scales = coefficients @ design_matrix.T  # (n_folds, 2, n)
        log_scales = log_scales.clamp(-MAX_ABSOLUTE_LOG_SCALE, MAX_ABSOLUTE_LOG_SCALE)
        log_normalizer = torch.logaddexp(*log_scales.unbind(dim=1))
        normalized_powers = (residual_powers * (-LIKELIHOOD_EXPONENT * log_scales).exp()).sum(dim=1)
        losses = log_normalizer + normalized_powers / LIKELIHOOD_EXPONENT
        total_loss = (train_weight * losses).sum()
        penalty = (1 + coefficients.square()).sqrt().sum()
        return [(total_loss + penalty) / n_samples]

    solution = minimize(compute_loss_terms, design_matrix.new_zeros(shape.numel()), MAX_ITERATIONS)
    return preconditioner * solution.view(shape)
