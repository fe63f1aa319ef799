"""Measure the loss when a tenth of the default pool's outputs is missing, relative to complete outputs."""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.datasets import TALENT_LAYOUT, add_dataset_arguments, iter_talent_splits
from benchmarks.models import compute_precomputed_loss, make_estimator, predict_pool_outputs
from benchmarks.records import Measurement

MISSING_FRACTION = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser, TALENT_LAYOUT)
    parser.set_defaults(datasets=["credit-g", "cmc", "vehicle", "splice", "Abalone_reg"], seeds=[0, 1, 2])


def mask_outputs(outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `outputs` with NaN for `MISSING_FRACTION` of the (sample, learner) pairs."""
    masked_outputs = outputs.copy()
    masked_outputs[rng.random(outputs.shape[:2]) < MISSING_FRACTION] = np.nan
    return masked_outputs


def measure_missing_outputs(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for name, split in iter_talent_splits(args.directory, args.datasets):
        ensemble = make_estimator(split.is_regression, method="mean", random_state=seed)
        ensemble.fit(split.X_train, split.y_train)
        oof_outputs = ensemble.outputs_.numpy()
        test_outputs = predict_pool_outputs(ensemble, split.X_test)
        rng = np.random.default_rng(seed)
        masked_oof_outputs = mask_outputs(oof_outputs, rng)
        masked_test_outputs = mask_outputs(test_outputs, rng)
        for method in ("gate", "stacking"):
            masked_loss = compute_precomputed_loss(
                method, split, masked_oof_outputs, masked_test_outputs, seed
            )
            complete_loss = compute_precomputed_loss(method, split, oof_outputs, test_outputs, seed)
            yield Measurement(name, f"dynens {method}", {"loss_ratio": masked_loss / complete_loss})


CASES = {"missing": measure_missing_outputs}
