"""The one prediction loop: encode a batch, run the learners, fuse their outputs, and decode the result."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.conformal import check_coverage
from dynens.ensemble.inputs import validate_prediction_input
from dynens.ensemble.model import FittedEnsemble
from dynens.fusion.base import Fusion, FusionOutput, SequentialFusion
from dynens.pool.fitted_learner import Pool
from dynens.preprocessing.column_cache import ColumnCache
from dynens.preprocessing.targets import TargetScaler, check_threshold
from dynens.utils.chunking import get_chunk_size, retry_on_out_of_memory
from dynens.validation.alignment import check_index_alignment
from dynens.validation.column_types import take_rows
from dynens.validation.frames import to_pandas
from dynens.validation.precomputed import PrecomputedPool

MIN_ELEMENTS_PER_SAMPLE = 64  # bounds the batch size on narrow tables
CHUNKS_PER_BATCH = 4  # a batch may be this much larger than a chunk, as a fusion splits it again


class Batch(NamedTuple):
    """A fusion's float64 arguments, on the ensemble's device."""

    features: Tensor
    outputs: Tensor


@dataclass
class EnsembleOutput:
    """The predictions for n samples. A field is None unless it was requested and the fusion provides it.

    Attributes:
        values: (n, C) probabilities, or (n,) values in the target's unit before any bounds.
        weights: (n, M) the learners' weights.
        cost: (n,) the total cost of the queried learners.
        conformal_predictions: (n, 2) prediction intervals, or (n, C) prediction sets.
    """

    values: np.ndarray
    weights: np.ndarray | None = None
    cost: np.ndarray | None = None
    conformal_predictions: np.ndarray | None = None


@retry_on_out_of_memory
def predict_ensemble(
    ensemble: FittedEnsemble,
    X: Any,
    outputs: Any,
    estimator_name: str,
    return_weights: bool = False,
    coverage: Any = None,
    bounds: Any = None,
) -> EnsembleOutput:
    """Validate the input and predict it in batches.

    Args:
        estimator_name: used in error messages.
        coverage: the nominal coverage of the intervals or sets. None computes neither.
        bounds: the estimator's parameter, which clips the intervals.
    """
    if coverage is not None:
        check_coverage(coverage, ensemble.conformal)
    X, outputs = validate_prediction_input(ensemble, X, outputs, estimator_name)
    fusion = ensemble.wrap_fusion(ensemble.fusion)
    computes_intervals = coverage is not None and isinstance(ensemble.target, TargetScaler)

    arrays = defaultdict(list)
    for batch in iter_batches(ensemble, X, outputs, ensemble.fusion, always_encode=computes_intervals):
        with torch.inference_mode():
            fused = fusion(*batch, return_weights=return_weights)
            arrays["values"].append(ensemble.target.decode(fused.prediction.numpy(force=True)))
            if return_weights and fused.weights is not None:
                arrays["weights"].append(fused.weights.numpy(force=True))
            if fused.cost is not None:
                arrays["cost"].append(fused.cost.numpy(force=True))
            if coverage is not None:
                conformal_predictions = predict_conformal(ensemble, batch, fused, coverage, bounds)
                arrays["conformal_predictions"].append(conformal_predictions)
    return EnsembleOutput(**{name: np.concatenate(batches) for name, batches in arrays.items()})


def iter_batches(
    ensemble: FittedEnsemble, X: Any, outputs: Any, fusion: Fusion | None = None, always_encode: bool = False
) -> Iterator[Batch]:
    """Yield the encoded features and the pool's outputs for consecutive batches of validated input.

    Args:
        outputs: precomputed or cached outputs. None runs the learners.
        fusion: the only consumer of the batches, if there is one. What it does not read is not computed.
        always_encode: whether to encode the features even if `fusion` does not read them.
    """
    pool = ensemble.pool
    n_samples = X.shape[0]
    elements_per_sample = ensemble.encoder.n_features_out + len(pool.names) * max(pool.n_classes, 1)
    elements_per_sample = max(MIN_ELEMENTS_PER_SAMPLE, elements_per_sample // CHUNKS_PER_BATCH)
    batch_size = max(1, get_chunk_size(ensemble.device) // elements_per_sample)
    should_encode = always_encode or fusion is None or fusion.requires_features
    sequential = None if fusion is None else fusion.as_sequential()

    for start in range(0, n_samples, batch_size):
        indices = slice(start, start + batch_size)
        columns = ColumnCache.from_table(X if batch_size >= n_samples else take_rows(X, indices))
        encoded = ensemble.encoder.encode_table(columns) if should_encode else np.empty((columns.shape[0], 0))
        features = to_tensor(encoded, torch.float64, ensemble.device)

        if isinstance(pool, PrecomputedPool):
            batch_outputs = pool.parse_outputs(take_rows(outputs, indices))
        elif outputs is not None:
            batch_outputs = take_rows(outputs, indices)
        elif sequential is not None:
            yield Batch(features, _run_queried_learners(ensemble, pool, sequential, columns, features))
            continue
        else:
            required_mask = None if fusion is None else fusion.get_required_outputs(features)
            batch_outputs = pool.predict_outputs(
                columns, None if required_mask is None else required_mask.cpu().numpy()
            )
        yield Batch(
            features, to_tensor(ensemble.target.encode(batch_outputs), torch.float64, ensemble.device)
        )


def _run_queried_learners(
    ensemble: FittedEnsemble, pool: Pool, fusion: SequentialFusion, X: Any, features: Tensor
) -> Tensor:
    """Compute only the outputs that `fusion` queries. The others are NaN."""
    class_axis = (pool.n_classes,) if pool.n_classes else ()
    outputs = features.new_full((len(features), len(pool.learners), *class_axis), torch.nan)

    def run_learners(sample_indices: Tensor, learner_indices: Tensor) -> None:
        for learner_index in learner_indices.unique().tolist():
            indices = sample_indices[learner_indices == learner_index]
            values = pool.learners[learner_index].predict_outputs(
                take_rows(X, indices.numpy(force=True)), pool.n_classes
            )
            outputs[indices, learner_index] = torch.from_numpy(ensemble.target.encode(values)).to(outputs)

    with torch.no_grad():
        fusion.fetch_outputs(features, outputs, run_learners)
    return outputs


def predict_conformal(
    ensemble: FittedEnsemble, batch: Batch, fused: FusionOutput, coverage: float, bounds: Any
) -> np.ndarray:
    """Compute (n, 2) prediction intervals in the target's unit, or (n, C) prediction sets."""
    assert ensemble.conformal is not None
    result = ensemble.conformal(*batch, fused, coverage).numpy(force=True)
    if isinstance(ensemble.target, TargetScaler):
        return ensemble.target.clip_to_bounds(ensemble.target.decode(result), bounds)
    return result


def resolve_threshold(ensemble: FittedEnsemble, config: EnsembleConfig) -> float | None:
    """Return the decision threshold in use, which the user may have changed since the fit."""
    check_threshold(config.threshold, getattr(ensemble.target, "labels", None))
    if config.threshold != "auto":
        return config.threshold
    if ensemble.threshold is None:
        raise ValueError('threshold="auto" was set after fitting. Fit again, or give a number.')
    return ensemble.threshold


def postprocess_values(ensemble: FittedEnsemble, values: np.ndarray, config: EnsembleConfig) -> np.ndarray:
    """Convert probabilities to labels or, in regression, clip the values to `config.bounds`."""
    threshold = resolve_threshold(ensemble, config)
    if isinstance(ensemble.target, TargetScaler):
        return ensemble.target.clip_to_bounds(values, config.bounds)
    target = ensemble.target.select_positive_class(config.positive, config.threshold)
    if config.threshold == "auto" and target.positive_index != ensemble.target.positive_index:
        raise ValueError('positive was changed after threshold="auto" was tuned. Fit again.')
    return target.labels[target.predict_class_indices(values, threshold)]


@retry_on_out_of_memory
def select_next_learners(
    ensemble: FittedEnsemble, X: Any, outputs: Any, asked: Any, estimator_name: str
) -> np.ndarray:
    """Return (n,) the name of the learner to query next for each sample, or None to stop."""
    pool = ensemble.pool
    fusion = ensemble.fusion.as_sequential()
    if fusion is None or not isinstance(pool, PrecomputedPool):
        raise ValueError('ask is for a Cascade on a "precomputed" pool. Otherwise, call predict.')
    if outputs is None and X is None:
        raise ValueError("ask cannot infer the number of rows. Pass outputs with an empty row for each.")
    check_index_alignment(outputs, X, asked=asked)
    X, outputs = validate_prediction_input(ensemble, X, pool.add_missing_columns(outputs, X), estimator_name)
    is_queried = pool.compute_observed_mask(outputs)
    if asked is not None:
        is_queried = is_queried | _parse_asked_mask(to_pandas(asked), pool.names, is_queried.shape)
    queried_mask = torch.as_tensor(is_queried, device=ensemble.device)

    learner_indices = []
    start = 0
    for batch in iter_batches(ensemble, X, outputs, fusion):
        stop = start + len(batch.outputs)
        with torch.inference_mode():
            learner_indices.append(fusion.select_next_learner(*batch, queried_mask[start:stop]))
        start = stop
    names = np.array([*pool.names, None], dtype=object)  # the index -1 selects None
    return names[torch.cat(learner_indices).numpy(force=True)]


def _parse_asked_mask(asked: Any, learner_names: list[str], expected_shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(asked, pd.DataFrame) and set(asked.columns) == set(learner_names):
        asked = asked[learner_names]
    asked = np.asarray(asked)
    if asked.shape != expected_shape:
        raise ValueError(f"asked has shape {asked.shape}; expected {expected_shape}: rows, learners.")
    return np.where(pd.isna(asked), False, asked).astype(bool)


def to_tensor(array: np.ndarray, float_dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move `array` to `device`, and cast it to `float_dtype` if it is floating-point."""
    tensor = torch.from_numpy(array)
    return tensor.to(device, float_dtype if tensor.is_floating_point() else tensor.dtype)
