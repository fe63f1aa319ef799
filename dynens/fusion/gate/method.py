"""The gate's hyperparameters and its fit. The package docstring describes the numbered steps."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import torch
from sklearn.base import clone

from dynens.fusion.base import Fusion, FusionWithPredictions, Method
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.auxiliary import fit_auxiliary_learners
from dynens.fusion.gate.effort import EFFORT_LEVELS, N_AUXILIARY_FOLDS, limit_effort, resolve_effort
from dynens.fusion.gate.fusion import GateFusion
from dynens.fusion.gate.gating_network import N_GATING_FOLDS, train_gating_network
from dynens.fusion.gate.ood import fit_ood_fallback
from dynens.fusion.gate.stack_selection import select_stack
from dynens.fusion.outliers import shrink_outlier_samples
from dynens.fusion.stacking import fit_convex_stack, fit_stack
from dynens.splits import Folds
from dynens.utils.checks import Flag, make_choice_validator

# Fewer samples than this are too few to validate a network.
MIN_SAMPLES = 100


@dataclass(eq=False, repr=False)
class Gate(Method):
    """The default method: a stack whose parameters a gating network adjusts for each sample.

    The stack's extra terms, the auxiliary outputs and the network are each kept only if they pass a paired
    z-test on the loss. If the learners' relative accuracy does not depend on the sample, the result is
    therefore close to `Stacking`.

    Args:
        neighbors: whether the model may store encoded training samples. This enables the auxiliary learners
            (kernel-weighted neighbors and MLPs), the out-of-distribution fallback and near-duplicate routing.
        effort: "low", "medium" or "high". A higher effort trains more configurations of the auxiliary
            learners, for more epochs and on more samples. "auto" is "high" on CUDA, and "low" on a CPU.
    """

    neighbors: Flag = True
    effort: Annotated[str, make_choice_validator("auto", *EFFORT_LEVELS)] = "auto"

    uses_near_duplicates = True

    def learn(self, data: OutOfFoldData) -> FusionWithPredictions:
        effort = limit_effort(EFFORT_LEVELS[resolve_effort(self.effort, data.y.device)], data)
        data = shrink_outlier_samples(data.subsample(effort.max_samples))
        n_learners = data.n_learners
        is_time_series = data.folds.timestamps is not None

        if not _can_validate(data.folds):
            return FusionWithPredictions(fit_convex_stack(data) if is_time_series else fit_stack(data))

        splits = data.folds.make_inner_splits(N_AUXILIARY_FOLDS)
        # In a time series, the first time block is in no validation fold, so it gets no auxiliary outputs.
        validation_folds = data.folds.take(np.concatenate([indices for _, indices in splits]))
        has_features = data.features.shape[1] > 0
        if not (self.neighbors and has_features and _can_validate(validation_folds)):
            return _fit_without_auxiliary_learners(data)

        # 1. Append the auxiliary learners' out-of-fold predictions to the pool's outputs.
        auxiliary_learners, stack_data, nearest_distances = fit_auxiliary_learners(data, splits, effort)

        # 2. Select the static stack, which may reject the auxiliary outputs.
        stack = select_stack(stack_data, n_learners)
        uses_auxiliary_outputs = stack.n_inputs > n_learners
        if not uses_auxiliary_outputs:
            auxiliary_learners = auxiliary_learners.to_distance_model()
            stack_data = data
            if is_time_series:
                # The first time block is usable again.
                stack = select_stack(data, n_learners)

        # 3. Train the network that adjusts the stack's parameters for each sample.
        gating = train_gating_network(stack, stack_data)

        # 4. Fit the fallback for samples that are far from the training data.
        ood_fallback = fit_ood_fallback(data, nearest_distances)

        fusion = GateFusion(
            stack,
            gating.network,
            gating.offset_scale,
            auxiliary_learners,
            ood_fallback,
            uses_missing_mask=data.missing_mask is not None,
        )
        return FusionWithPredictions(fusion, gating.oof_predictions)

    @property
    def can_store_samples(self) -> bool:
        return self.neighbors

    @property
    def benefits_from_threads(self) -> bool:
        return self.effort in ("medium", "high")

    def clone_for_cross_validation(self) -> Self:
        return clone(self).set_params(effort="low")

    def describe_training(self, device: torch.device) -> str:
        return f"The gate trains with effort={resolve_effort(self.effort, device)}."

    def list_selected_components(self, fusion: Fusion) -> list[str]:
        components = []
        for module in fusion.modules():
            if isinstance(module, GateFusion):
                if module.auxiliary_learners is not None and module.auxiliary_learners.mlps is not None:
                    components.append("its auxiliary learners (kernel neighbors and MLPs)")
                if module.gating_network is not None:
                    components.append("the gating network, which adjusts the weights for each row")
        return list(dict.fromkeys(components))


def _fit_without_auxiliary_learners(data: OutOfFoldData) -> FusionWithPredictions:
    """Run only steps 2 and 3, which store no training samples."""
    stack = select_stack(data, data.n_learners)
    gating = train_gating_network(stack, data)
    if gating.network is None:
        return FusionWithPredictions(stack, gating.oof_predictions)
    fusion = GateFusion(
        stack, gating.network, gating.offset_scale, uses_missing_mask=data.missing_mask is not None
    )
    return FusionWithPredictions(fusion, gating.oof_predictions)


def _can_validate(folds: Folds) -> bool:
    """Return whether there are enough samples and groups to cross-validate the networks."""
    n_samples = len(folds)
    if n_samples < MIN_SAMPLES:
        return False
    return all(folds.make_inner_splits(n_splits) for n_splits in (N_GATING_FOLDS, N_AUXILIARY_FOLDS))
