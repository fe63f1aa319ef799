"""The interface between the methods and the rest of dynens.

A `Method` holds hyperparameters. Its `fit` returns a `Fusion`, a torch module that maps features and
outputs to a prediction. Code outside this package never tests which method it has: a method declares what
it needs and provides by overriding the members of these two classes.

    features  (n, d)     standardized features; d may be 0
    outputs   (n, M, C)  probabilities, or (n, M) predictions of the standardized target

A missing output is NaN. It is imputed before a method sees it, unless the fusion `supports_missing`.

Methods are fitted in float32. The fusion is then cast to float64, so that a sample's prediction does not
depend on its batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from inspect import get_annotations
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from dynens.fusion.data import OutOfFoldData, OutOfFoldPredictions
from dynens.fusion.missing import find_missing_outputs
from dynens.fusion.module import Fitted, IndexedModule
from dynens.fusion.task import CLASSIFICATION, REGRESSION
from dynens.fusion.voting import combine_outputs
from dynens.utils.chunking import retry_on_out_of_memory
from dynens.utils.devices import disable_tf32


@dataclass
class FusionOutput:
    """The results of one forward pass over n samples. A field is None if the fusion does not provide it.

    Attributes:
        prediction: (n, C) probabilities, or (n,) values.
        weights: (n, M) the learners' weights, if they were requested.
        cost: (n,) the total cost of the learners that were queried.
        in_distribution_weight: (n,) 1 for a sample like the training data, and 0 for one far from it.
        is_near_duplicate: (n,) bool, whether the training data has a near-duplicate of the sample.
        variant_indices: (n,) indices into `Fusion.get_calibration_variants`. None means the first variant.
        auxiliary_weights: by name, the (n,) weight of a predictor that is not in the pool.
        auxiliary_predictions: by name, the predictions of models that the method trained for itself.
    """

    prediction: Tensor
    weights: Tensor | None = None
    cost: Tensor | None = None
    in_distribution_weight: Tensor | None = None
    is_near_duplicate: Tensor | None = None
    variant_indices: Tensor | None = None
    auxiliary_weights: dict[str, Tensor] = field(default_factory=dict)
    auxiliary_predictions: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, chunks: list[Self]) -> Self:
        """Concatenate the outputs of consecutive chunks along the sample axis."""
        if len(chunks) == 1:
            return chunks[0]

        def concatenate_field(values: list[Any]) -> Any:
            if isinstance(values[0], dict):
                return {name: torch.cat([value[name] for value in values]) for name in values[0]}
            return None if values[0] is None else torch.cat(values)

        return cls(
            **{name: concatenate_field([vars(chunk)[name] for chunk in chunks]) for name in vars(chunks[0])}
        )


class Fusion(Fitted):
    """A fitted method. A subclass defines `weights`; the other members have defaults."""

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        """Predict (n, C) probabilities or (n,) values. The default is the weighted mean of the outputs."""
        return combine_outputs(self.weights(features, outputs), outputs)

    def weights(self, features: Tensor, outputs: Tensor) -> Tensor:
        """Compute (n, M) non-negative weights of the learners, whose rows sum to one.

        If the prediction is not a weighted mean, these are attributions: each learner's relative effect.
        """
        raise NotImplementedError

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        """Compute the prediction together with its by-products.

        A subclass overrides this to share work, such as a neighbor search, between them. The weights and
        the auxiliary fields are computed only if `return_weights` is true.
        """
        weights = self.weights(features, outputs) if return_weights else None
        return FusionOutput(self(features, outputs), weights)

    @property
    def requires_features(self) -> bool:
        """If false, prediction skips the feature encoding and passes (n, 0) features."""
        return True

    @property
    def supports_missing(self) -> bool:
        """If false, the fusion gets imputed outputs, and an incomplete sample is fused by its `weights`."""
        return False

    @property
    def uses_hard_voting(self) -> bool:
        """Whether the weights apply to the learners' predicted labels instead of their probabilities."""
        return False

    @property
    def has_neighbor_index(self) -> bool:
        """Whether the fusion has a k-NN index of training samples, so its in-sample error is optimistic."""
        return any(isinstance(module, IndexedModule) for module in self.modules())

    def is_overparameterized(self, n_samples: int) -> bool:
        """Return whether `n_samples` training samples are too few for the in-sample error to be reliable."""
        return False

    def get_required_outputs(self, features: Tensor) -> Tensor | None:
        """Return (n, M) bool, the outputs that prediction will read, or None for all of them."""
        return None

    def get_static_weights(self) -> Tensor | None:
        """Return the (M,) unnormalized weights if they are the same for every sample, and else None."""
        return None

    def get_calibration_variants(self) -> list[Fusion]:
        """Return the modes of this fusion whose errors differ, each of which gets a conformal calibration."""
        return [self]

    def apply_params(self, method: Method) -> Fusion:
        """Return the fusion under those hyperparameters of `method` that may change after the fit."""
        return self

    def as_sequential(self) -> SequentialFusion | None:
        """Return the interface for querying the learners one at a time, if the fusion provides it."""
        return None


class SinglePassFusion(Fusion):
    """A fusion that defines `compute_output`, from which its prediction and its weights are taken."""

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        return self.compute_output(features, outputs).prediction

    def weights(self, features: Tensor, outputs: Tensor) -> Tensor:
        return cast(Tensor, self.compute_output(features, outputs, return_weights=True).weights)

    def compute_output(self, features: Tensor, outputs: Tensor, return_weights: bool = False) -> FusionOutput:
        raise NotImplementedError


class SequentialFusion(SinglePassFusion):
    """A fusion that queries the learners one at a time, within a budget for the mean cost of a sample."""

    def as_sequential(self) -> Self:
        return self

    def get_learner_costs(self) -> Tensor:
        """Return (M,) the cost of querying each learner for one sample."""
        raise NotImplementedError

    def get_affordable_learners(self) -> list[int]:
        """Return the indices of the learners that could predict every sample within the budget."""
        raise NotImplementedError

    def get_frontier(self) -> pd.DataFrame:
        """Return a table of each `budget` with its mean `cost` and `score` on out-of-fold samples."""
        raise NotImplementedError

    def sweep_budgets(self, n_budgets: int) -> list[Self]:
        """Return this fusion under `n_budgets` budgets, from the lowest to the highest."""
        raise NotImplementedError

    def fetch_outputs(
        self, features: Tensor, outputs: Tensor, fetch: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Call `fetch(sample_indices, learner_indices)`, which writes into `outputs`, at each step."""
        raise NotImplementedError

    def select_next_learner(self, features: Tensor, outputs: Tensor, queried_mask: Tensor) -> Tensor:
        """Return (n,) the index of the learner to query after those in `queried_mask`, or -1 to stop."""
        raise NotImplementedError


class FusionWithPredictions(NamedTuple):
    """A fitted fusion, and its out-of-fold predictions if the method's own validation produced them."""

    fusion: Fusion
    oof_predictions: OutOfFoldPredictions | None = None


class Method(BaseEstimator):
    """A way to weight the pool for each sample. A subclass stores hyperparameters and defines `learn`.

    Attributes:
        tasks: the names of the tasks that the method supports.
        keeps_empty_samples: whether it trains on samples for which every output is missing.
        uses_near_duplicates: whether it needs out-of-fold data from splits that group near-duplicates.
    """

    tasks: ClassVar[tuple[str, ...]] = (CLASSIFICATION, REGRESSION)
    keeps_empty_samples: ClassVar[bool] = False
    uses_near_duplicates: ClassVar[bool] = False

    def validate_params(self, task: str, n_samples: int, n_learners: int) -> None:
        """Raise `ValueError` for hyperparameters that cannot work. This runs before any learner is fitted."""
        if task not in self.tasks:
            raise ValueError(
                f"{type(self).__name__} does not support {task}, only {self.tasks[0]}. "
                "Choose another method, such as gate or neighbor_acc."
            )
        # A hyperparameter declares its validators in its annotation: see utils/checks.py.
        for cls in type(self).__mro__:
            for name, annotation in get_annotations(cls).items():
                for validate in filter(callable, getattr(annotation, "__metadata__", ())):
                    is_unset_option = getattr(self, name) is None and getattr(cls, name) is None
                    if not is_unset_option:
                        validate(name, getattr(self, name))

    @retry_on_out_of_memory
    def fit(self, data: OutOfFoldData) -> FusionWithPredictions:
        """Validate and impute `data`, and call the subclass's `learn` on the device that holds it.

        Unlike a scikit-learn estimator, the method is not changed: the fitted state is the returned fusion.
        """
        data = replace(data, sample_weight=data.sample_weight / data.sample_weight.mean())
        if not self.keeps_empty_samples:
            has_output = ~find_missing_outputs(data.outputs).all(dim=1)
            if not has_output.all():
                data = data.take(np.flatnonzero(has_output.cpu()))
        self.validate_params(data.task.name, len(data), data.n_learners)
        with disable_tf32():
            learned = self.learn(data.impute_outputs())
        result = learned if isinstance(learned, FusionWithPredictions) else FusionWithPredictions(learned)
        result.fusion.requires_grad_(False).eval()
        return result

    def learn(self, data: OutOfFoldData) -> Fusion | FusionWithPredictions:
        """Return a fusion fitted on `data`, whose missing outputs are imputed.

        A method that validates on samples it did not train on may return a `FusionWithPredictions` with those
        predictions. The threshold and the conformal calibration then need no further fits.
        """
        raise NotImplementedError

    @property
    def can_store_samples(self) -> bool:
        """Whether the user allows the fitted model to hold encoded training samples."""
        return True

    @property
    def requires_latencies(self) -> bool:
        """Whether `bind_pool` needs each learner's measured prediction time."""
        return False

    @property
    def benefits_from_threads(self) -> bool:
        """Whether the training steps are large enough to use several threads when `n_jobs` is None."""
        return False

    def bind_pool(self, learner_names: list[str], latencies: list[float] | None = None) -> Self:
        """Return the method with any hyperparameters that name learners validated and in the pool's order."""
        return self

    def clone_for_cross_validation(self) -> Self:
        """Return the configuration to use when the method is refitted for cross-validation."""
        return self

    def describe_training(self, device: torch.device) -> str | None:
        """Return a sentence on any choice that the method makes for `device`, to show before a run."""
        return None

    def list_selected_components(self, fusion: Fusion) -> list[str] | None:
        """Describe the optional components that the fit kept in `fusion`. None if the method has none."""
        return None


def check_neighbor_count(k: int, n_samples: int) -> None:
    if k > n_samples:
        raise ValueError(
            f"k={k} exceeds the number of out-of-fold rows ({n_samples}). "
            f"Set k to {n_samples} or less, or fit on more rows."
        )
