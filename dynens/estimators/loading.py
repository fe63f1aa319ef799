"""Loading a saved model as an estimator."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dynens.estimators.base import DynamicEnsemble, get_config
from dynens.estimators.classifier import DynamicEnsembleClassifier
from dynens.estimators.regressor import DynamicEnsembleRegressor
from dynens.storage.model import load_model

ESTIMATORS: dict[str, type[DynamicEnsemble]] = {
    cls.task: cls for cls in (DynamicEnsembleClassifier, DynamicEnsembleRegressor)
}


def load(
    folder: str | Path, trusted: Iterable[Any] | None = None, *, device: str | None = None
) -> DynamicEnsemble:
    """Open a saved model. No code from the directory is run.

    Args:
        folder: the directory that `save` wrote, or a run directory, which has the model in `model/`.
        trusted: your own classes and functions that the model uses, or their full names, as in
            ["my_models.Net"]. Those of scikit-learn, dynens, XGBoost, LightGBM and CatBoost need not be
            listed. Any other that is not listed raises an error before it is imported.
        device: where the method runs, such as "cpu" or "cuda:1". None takes CUDA if it is available,
            unless the model was set to "cpu".

    Returns:
        A fitted `DynamicEnsembleClassifier` or `DynamicEnsembleRegressor`.
    """
    ensemble, task, params = load_model(folder, trusted)
    params["device"] = device or params["device"]
    estimator = ESTIMATORS[task](**params)
    estimator.model_ = ensemble.to(get_config(estimator).torch_device)
    return estimator
