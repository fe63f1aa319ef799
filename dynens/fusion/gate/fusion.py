"""The fitted gate, and its forward pass."""

import torch
from torch import Tensor

from dynens.fusion.base import FusionOutput, SinglePassFusion
from dynens.fusion.gate.auxiliary import AuxiliaryLearners
from dynens.fusion.gate.gating_network import compute_gating_inputs, get_max_batch_size
from dynens.fusion.gate.ood import OODFallback
from dynens.fusion.missing import find_missing_outputs
from dynens.fusion.nets import MLPEnsemble
from dynens.fusion.stacking import (
    ALL_LEARNERS,
    Stack,
    compute_ablation_effects,
    compute_stack_logits,
    make_learner_slices,
    move_samples_last,
)
from dynens.fusion.voting import normalize_weights
from dynens.utils.chunking import get_chunk_size

# An allowance for the gating network's activations, which keeps a chunk within a CPU's cache.
ACTIVATIONS_PER_SAMPLE = 512


class GateFusion(SinglePassFusion):
    """A stack with optional auxiliary learners, gating network and out-of-distribution fallback.

    Attributes:
        stack: fuses the pool's outputs, followed by the auxiliary outputs if those were selected.
        gating_network: predicts each sample's offsets to the stack's parameters. None if it was rejected.
        offset_scale: (T,) the change in each stack parameter per unit of the gating network's output.
        auxiliary_learners: provide the auxiliary outputs, and the distance to the nearest reference sample.
        ood_fallback: overrides the prediction where that distance is large.
        uses_missing_mask: whether the mask of missing outputs is an input of the gating network. It is if
            any output was missing in training.
    """

    stack: Stack
    gating_network: MLPEnsemble | None
    offset_scale: Tensor | None
    auxiliary_learners: AuxiliaryLearners | None = None
    ood_fallback: OODFallback | None = None
    uses_missing_mask: bool = False

    @property
    def supports_missing(self) -> bool:
        return True

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        chunk_length = min(
            get_chunk_size(outputs.device) // ACTIVATIONS_PER_SAMPLE, get_max_batch_size(outputs)
        )
        chunks = zip(features.split(chunk_length), outputs.split(chunk_length))
        return FusionOutput.concatenate(
            [self._compute_chunk_output(*chunk, return_weights) for chunk in chunks]
        )

    def _compute_chunk_output(self, features: Tensor, outputs: Tensor, return_weights: bool) -> FusionOutput:
        n_learners = outputs.shape[1]
        stack_inputs, distances = self._append_auxiliary_outputs(
            features, self.stack.preprocess_outputs(outputs)
        )
        compute_confusion_logits = self.stack.make_correction_function(outputs)
        confusion_logits = compute_confusion_logits(ALL_LEARNERS)
        missing_mask = find_missing_outputs(outputs) if self.uses_missing_mask else None
        thetas = self._compute_stack_parameters(features, stack_inputs, confusion_logits, missing_mask)

        transposed_outputs = move_samples_last(stack_inputs)
        # (n_networks, C, n)
        logits = compute_stack_logits(thetas, transposed_outputs[:, :, None]).movedim(0, 1) + confusion_logits
        # Averaging predictions instead of parameters keeps one network from causing a confident error.
        output = FusionOutput(self.stack.task.decode_logits(logits.movedim(0, 1)).mean(dim=0))

        if return_weights:
            # A weight is a normalized effect: the change in the prediction when an input is set to its mean.
            # There is one effect for each learner, and a last one for all the auxiliary outputs together.
            input_groups = [*make_learner_slices(n_learners), slice(n_learners, None)]
            group_effects = compute_ablation_effects(
                thetas.mean(dim=1),
                transposed_outputs,
                self.stack.mean_outputs,
                input_groups,
                compute_confusion_logits,
            )
            output.weights = normalize_weights(group_effects[:, :-1])
            if stack_inputs.shape[1] > n_learners:
                output.auxiliary_weights = {"neighborhood": normalize_weights(group_effects)[:, -1]}
                output.auxiliary_predictions = {
                    "gate's neighbors": stack_inputs[:, n_learners:-1].mean(dim=1),
                    "gate's nets": stack_inputs[:, -1],
                }
        if self.ood_fallback is None or distances is None:
            return output
        return self.ood_fallback.apply_fallback(output, distances, features, outputs)

    def _append_auxiliary_outputs(self, features: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Run the neighbor search. Return the stack's inputs, and the (n,) nearest-reference distances."""
        if self.auxiliary_learners is None:
            return outputs, None
        uses_auxiliary_outputs = self.stack.n_inputs != outputs.shape[1]
        if not uses_auxiliary_outputs:
            return outputs, self.auxiliary_learners.compute_distances(features)
        auxiliary_outputs, distances = self.auxiliary_learners(features)
        return torch.cat([outputs, auxiliary_outputs], dim=1), distances

    def _compute_stack_parameters(
        self,
        features: Tensor,
        stack_inputs: Tensor,
        confusion_logits: Tensor | float,
        missing_mask: Tensor | None,
    ) -> Tensor:
        """Compute (T, n_networks, n) parameters, for each network of the gating ensemble and each sample."""
        if self.gating_network is None or self.offset_scale is None:
            return self.stack.theta[:, None, None]
        inputs = compute_gating_inputs(self.stack, features, stack_inputs, confusion_logits, missing_mask)
        offsets = self.gating_network(inputs.expand(self.gating_network.n_members, -1, -1))
        return (self.stack.theta + self.offset_scale * offsets).permute(2, 0, 1).contiguous()
