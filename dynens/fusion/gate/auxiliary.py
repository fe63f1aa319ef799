"""The auxiliary learners, which the gate trains itself and appends to the pool: neighbor models and MLPs.

Each hyperparameter configuration is trained once for each fold, without that fold's samples. Its predictions
for those samples are therefore out-of-fold, like the pool's outputs. They serve to select an ensemble of
configurations, and then to fit the stack.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from dynens.fusion.baselines import compute_greedy_weights
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.gate.batched_networks import BatchedNetworks
from dynens.fusion.gate.effort import EffortLevel
from dynens.fusion.gate.kernel import ExclusionKeys, build_kernel_neighbors
from dynens.fusion.gate.metric_learning import train_embedding_networks
from dynens.fusion.gate.mlp import decode_mlp_logits, train_mlps
from dynens.fusion.gate.neighborhood import NeighborModel, add_head_predictions, build_neighbor_model
from dynens.fusion.gate.quantile import QuantileTransform, fit_quantile_transform
from dynens.fusion.module import Fitted
from dynens.fusion.stacking import fit_stack
from dynens.splits import Split, draw_random_indices

# Model selection and the OOD threshold use at most this many validation samples of each fold.
MAX_SELECTION_SAMPLES_PER_FOLD = 1500
# The smaller reference sets to try, as multiples of `min_references`. One is tried only if the full set is
# more than MIN_REDUCTION_RATIO times as large.
REFERENCE_COUNT_MULTIPLIERS = (1, 2, 4)
MIN_REDUCTION_RATIO = 1.25
# The fraction of the loss that each further `min_references` references must remove.
REFERENCE_PENALTY = 1e-3


class AuxiliaryLearners(Fitted):
    """The fitted auxiliary learners: an ensemble of neighbor models, and an ensemble of MLPs.

    Attributes:
        neighbor_models: one for each selected configuration, by decreasing weight.
        mlps: one for each selected configuration and fold. None if only the distances are used.
        neighbor_weights, mlp_weights: each model's weight in its ensemble.
    """

    quantile_transform: QuantileTransform
    neighbor_models: nn.ModuleList
    neighbor_weights: Tensor
    mlps: BatchedNetworks | None
    mlp_weights: Tensor

    @property
    def best_neighbor_model(self) -> NeighborModel:
        """The neighbor model with the highest weight, whose metric is used for OOD detection."""
        return cast(NeighborModel, self.neighbor_models[0])

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the auxiliary outputs, (n, 3, C) or (n, 3), and the (n,) nearest-reference distances.

        The outputs are the neighbor models' predictions at two bandwidths, and then the MLPs' prediction.
        """
        assert self.mlps is not None
        inputs = self.quantile_transform(features)
        neighbor_outputs, distances = zip(*(model(inputs) for model in self.neighbor_models))
        _, mlp_logits = self.mlps.forward_in_chunks(inputs)
        mlp_output = torch.tensordot(self.mlp_weights, decode_mlp_logits(mlp_logits), 1)
        neighbor_output = torch.tensordot(self.neighbor_weights, torch.stack(neighbor_outputs), 1)
        return torch.cat([neighbor_output, mlp_output[:, None]], dim=1), distances[0]

    def compute_distances(self, features: Tensor) -> Tensor:
        """Compute only the (n,) distances to the nearest reference."""
        return self.best_neighbor_model.compute_nearest_distances(self.quantile_transform(features))

    def to_distance_model(self) -> AuxiliaryLearners:
        """Return a copy that has only what `compute_distances` needs."""
        return AuxiliaryLearners(
            self.quantile_transform,
            self.neighbor_models[:1],
            self.neighbor_weights[:1],
            None,
            self.mlp_weights[:0],
        )


class AuxiliaryFit(NamedTuple):
    """The result of fitting the auxiliary learners.

    Attributes:
        augmented_data: the validation samples of all splits, with the out-of-fold auxiliary outputs appended
            to the pool's outputs.
        nearest_distances: for a subsample of them, the out-of-fold distance to the nearest reference.
    """

    auxiliary_learners: AuxiliaryLearners
    augmented_data: OutOfFoldData
    nearest_distances: Tensor


def fit_auxiliary_learners(data: OutOfFoldData, splits: list[Split], effort: EffortLevel) -> AuxiliaryFit:
    """Cross-validate the auxiliary learners on `splits`, and select an ensemble of each type."""
    data = replace(data, folds=data.folds.resolve_groups())
    reference_data = _sample_references(data, effort.max_references)
    quantile_transform = fit_quantile_transform(reference_data)
    inputs = quantile_transform(data.features)

    # Train a network for each configuration and fold.
    embedding_networks = train_embedding_networks(
        quantile_transform, inputs, data, splits, effort.neighbor_budget, len(reference_data)
    )
    mlps = train_mlps(quantile_transform, inputs, data, splits, effort.mlp_budget)

    # Select the configurations, and the number of reference samples.
    validation_indices = [indices for _, indices in splits]
    selection_indices = [_sample_selection_indices(indices) for indices in validation_indices]
    evaluator = OutOfFoldEvaluator(
        data, inputs, quantile_transform, reference_data, validation_indices, selection_indices
    )
    neighbor_configs, neighbor_weights = evaluator.select_configs(
        embedding_networks, evaluator.predict_neighbors_mean, effort.neighbor_budget.max_selected_configs
    )
    if effort.min_references:
        best_networks = embedding_networks.select_networks(neighbor_configs[0])
        evaluator = evaluator.reduce_references(best_networks, effort.min_references)
        reference_data = evaluator.reference_data
    mlp_configs, mlp_weights = evaluator.select_configs(
        mlps, evaluator.predict_mlps, effort.mlp_budget.max_selected_configs
    )

    # Compute the out-of-fold outputs of both ensembles.
    def predict_weighted_configs(
        networks: BatchedNetworks, predict: OutOfFoldPredictor, configs: list[list[int]], weights: Tensor
    ) -> Tensor:
        predictions = [predict(networks.select_networks(config), validation_indices) for config in configs]
        return torch.tensordot(weights, torch.stack(predictions), 1)

    mlp_output = predict_weighted_configs(mlps, evaluator.predict_mlps, mlp_configs, mlp_weights)
    neighbor_output = predict_weighted_configs(
        embedding_networks, evaluator.predict_neighbors, neighbor_configs, neighbor_weights
    )

    # Assemble the models for new samples, in which the networks of all folds take part.
    neighbor_models = [
        build_neighbor_model(
            embedding_networks.select_networks(config),
            reference_data,
            quantile_transform(reference_data.features),
        )
        for config in neighbor_configs
    ]
    auxiliary_learners = AuxiliaryLearners(
        quantile_transform=quantile_transform,
        neighbor_models=nn.ModuleList(neighbor_models),
        neighbor_weights=neighbor_weights,
        mlps=mlps.select_networks([index for config in mlp_configs for index in config]),
        mlp_weights=mlp_weights.repeat_interleave(len(splits)) / len(splits),
    )
    validation_data = data.take(np.concatenate(validation_indices))
    outputs = torch.cat([validation_data.outputs, neighbor_output, mlp_output[:, None]], dim=1)
    nearest_distances = evaluator.compute_nearest_distances(auxiliary_learners.best_neighbor_model)
    return AuxiliaryFit(auxiliary_learners, replace(validation_data, outputs=outputs), nearest_distances)


# Maps one configuration's networks, and each fold's sample indices, to the concatenated predictions.
type OutOfFoldPredictor = Callable[[BatchedNetworks, list[np.ndarray]], Tensor]


@dataclass(frozen=True)
class OutOfFoldEvaluator:
    """Out-of-fold prediction and model selection for networks that were trained on the same splits.

    The `predict_*` methods take the networks of one configuration, in the order of the folds, and a list of
    each fold's sample indices. Each network predicts the samples of the fold that it did not train on.

    Attributes:
        inputs: the transformed features of `data`.
        reference_data: the samples that the neighbor models store, sorted by class.
        validation_indices: each fold's validation samples.
        selection_indices: the subsample of those that model selection uses.
    """

    data: OutOfFoldData
    inputs: Tensor
    quantile_transform: QuantileTransform
    reference_data: OutOfFoldData
    validation_indices: list[np.ndarray]
    selection_indices: list[np.ndarray]

    def select_configs(
        self, networks: BatchedNetworks, predict: OutOfFoldPredictor, max_configs: int
    ) -> tuple[list[list[int]], Tensor]:
        """Select at most `max_configs` configurations by greedy ensemble selection.

        Returns:
            Each selected configuration's indices into `networks`, and its weight, by decreasing weight.
        """
        configs = self.list_configs(networks)
        if len(configs) == 1:
            return configs, self.inputs.new_ones(1)
        outputs = torch.stack(
            [predict(networks.select_networks(config), self.selection_indices) for config in configs], dim=1
        )
        weights = compute_greedy_weights(self._make_selection_data(outputs), max_configs)
        n_selected = int((weights > 0).sum())
        selected_indices = weights.argsort(descending=True, stable=True)[:n_selected]
        return [configs[index] for index in selected_indices.tolist()], weights[selected_indices]

    def list_configs(self, networks: BatchedNetworks) -> list[list[int]]:
        """List each configuration's indices into `networks`, one for each fold."""
        return np.arange(networks.n_networks).reshape(-1, len(self.validation_indices)).tolist()

    def reduce_references(self, networks: BatchedNetworks, min_references: int) -> Self:
        """Return the evaluator whose reference set minimizes the stack's loss, with a penalty on its size.

        The prediction time is proportional to the number of references, and a subsample often does as well.
        """

        def compute_penalized_loss(evaluator: OutOfFoldEvaluator) -> float:
            penalty = REFERENCE_PENALTY * len(evaluator.reference_data) / min_references
            return evaluator.compute_stack_loss(networks) * (1 + penalty)

        reference_counts = [multiplier * min_references for multiplier in REFERENCE_COUNT_MULTIPLIERS]
        reduced_evaluators = [
            replace(self, reference_data=_sample_references(self.data, count))
            for count in reference_counts
            if MIN_REDUCTION_RATIO * count < len(self.reference_data)
        ]
        if not reduced_evaluators:
            return self
        return min([self, *reduced_evaluators], key=compute_penalized_loss)

    def compute_stack_loss(self, networks: BatchedNetworks) -> float:
        """Compute the loss of a stack on the pool's outputs and one configuration's neighbor outputs."""
        pool_outputs = self.data.outputs[np.concatenate(self.selection_indices)]
        neighbor_outputs = self.predict_neighbors(networks, self.selection_indices)
        selection_data = self._make_selection_data(torch.cat([pool_outputs, neighbor_outputs], dim=1))
        return float(fit_stack(selection_data).compute_losses(selection_data) @ selection_data.sample_weight)

    def predict_mlps(self, networks: BatchedNetworks, indices_by_fold: list[np.ndarray]) -> Tensor:
        """Predict (n, C) probabilities or (n,) values."""
        fold_logits = []
        for fold, indices in enumerate(indices_by_fold):
            _, logits = networks.select_networks([fold]).forward_in_chunks(self.inputs[indices])
            fold_logits.append(logits[0])
        return decode_mlp_logits(torch.cat(fold_logits))

    def predict_neighbors(self, networks: BatchedNetworks, indices_by_fold: list[np.ndarray]) -> Tensor:
        """Predict (n, 2, C) probabilities or (n, 2) values, at two bandwidths."""
        reference_inputs = self.quantile_transform(self.reference_data.features)

        def apply_network(network: BatchedNetworks, inputs: Tensor) -> tuple[Tensor, Tensor]:
            embeddings, head_predictions = network.forward_in_chunks(inputs)
            return embeddings[0], head_predictions[0]

        def predict_fold(fold: int, indices: np.ndarray) -> Tensor:
            network = networks.select_networks([fold])
            neighbors = build_kernel_neighbors(self.reference_data, *apply_network(network, reference_inputs))
            embeddings, head_predictions = apply_network(network, self.inputs[indices])
            kernel_means, _ = neighbors(embeddings, self._make_exclusion_keys(fold, indices))
            return add_head_predictions(kernel_means, head_predictions)

        return torch.cat([predict_fold(fold, indices) for fold, indices in enumerate(indices_by_fold)])

    def predict_neighbors_mean(self, networks: BatchedNetworks, indices_by_fold: list[np.ndarray]) -> Tensor:
        """Predict (n, C) probabilities or (n,) values, as the mean over both bandwidths."""
        return self.predict_neighbors(networks, indices_by_fold).mean(dim=1)

    def compute_nearest_distances(self, model: NeighborModel) -> Tensor:
        """Compute each selection sample's distance to the nearest reference that is not excluded for it."""
        fold_distances = [
            model.compute_nearest_distances(self.inputs[indices], self._make_exclusion_keys(fold, indices))
            for fold, indices in enumerate(self.selection_indices)
        ]
        return torch.cat(fold_distances)

    def _make_selection_data(self, outputs: Tensor) -> OutOfFoldData:
        return replace(self.data.take(np.concatenate(self.selection_indices)), outputs=outputs)

    def _make_exclusion_keys(self, fold: int, query_indices: np.ndarray) -> ExclusionKeys:
        """Return keys that exclude the references that would leak a query's target.

        These are the references in the query's group, which includes the query itself. In a time series, they
        are all references that the split of `fold` does not train on.
        """
        folds = self.data.folds
        reference_folds = self.reference_data.folds
        if reference_folds.timestamps is None or folds.timestamps is None:
            reference_keys = reference_folds.groups
            query_keys = folds.groups[query_indices]
        else:
            validation_indices = self.validation_indices[fold]
            is_later = reference_folds.timestamps >= folds.timestamps[validation_indices].min()
            is_validation_group = np.isin(reference_folds.groups, folds.groups[validation_indices])
            reference_keys = (is_later | is_validation_group).astype(int)
            query_keys = np.ones(len(query_indices), dtype=int)
        keys = torch.as_tensor(np.concatenate([reference_keys, query_keys]), device=self.inputs.device)
        return ExclusionKeys(keys[: len(reference_keys)], keys[len(reference_keys) :])


def _sample_references(data: OutOfFoldData, max_references: int) -> OutOfFoldData:
    """Draw at most `max_references` samples, and sort them by class."""
    subset = data.subsample(max_references)
    return subset.take(subset.y.numpy(force=True).argsort(kind="stable"))


def _sample_selection_indices(validation_indices: np.ndarray) -> np.ndarray:
    return np.sort(
        validation_indices[draw_random_indices(len(validation_indices), MAX_SELECTION_SAMPLES_PER_FOLD)]
    )
