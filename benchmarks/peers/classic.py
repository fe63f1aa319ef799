"""DESlib's and deskit's implementations of the classic methods, on a fitted pool of bagged trees."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from deslib import dcs, des, static
from sklearn.ensemble import BaggingClassifier
from sklearn.utils.validation import validate_data

Predictor = Callable[[np.ndarray], np.ndarray]

# The other classic methods are deskit's.
DESLIB_CLASSES = {
    "ola": dcs.OLA,
    "lca": dcs.LCA,
    "mla": dcs.MLA,
    "rank": dcs.Rank,
    "mcb": dcs.MCB,
    "a_priori": dcs.APriori,
    "a_posteriori": dcs.APosteriori,
    "knora_e": des.KNORAE,
    "knora_u": des.KNORAU,
    "knop": des.KNOP,
    "des_p": des.DESP,
    "des_knn": des.DESKNN,
    "des_clustering": des.DESClustering,
    "des_mi": des.DESMI,
    "meta_des": des.METADES,
    "rrc": des.RRC,
    "des_kl": des.DESKL,
    "exponential": des.Exponential,
    "logarithmic": des.Logarithmic,
    "minimum_difference": des.MinimumDifference,
    "static_selection": static.StaticSelection,
    "neighbor_acc": des.KNORAU,
}
MAX_CLUSTERING_SAMPLES = 500


def patch_deslib(model: Any) -> Any:
    """Add `_validate_data` to `model`. DESlib calls that method, which scikit-learn 1.7 removed."""
    model._validate_data = partial(validate_data, model)
    return model


def fit_deslib(method: str, pool: BaggingClassifier, X: np.ndarray, y: np.ndarray, fusion: Any) -> Predictor:
    """Fit DESlib's `method`. `fusion` is dynens' fitted one, from which RRC takes its source competence."""
    model = patch_deslib(DESLIB_CLASSES[method](pool))
    if "selection_method" in model.get_params():
        model.set_params(selection_method="best")
    # These two take minutes to fit. Neither shortcut changes the work of a prediction.
    if method == "rrc":
        model.source_competence = lambda: fusion.reference_set.evidence.numpy(force=True)
    if method == "des_clustering":
        X = X[:MAX_CLUSTERING_SAMPLES]
        y = y[:MAX_CLUSTERING_SAMPLES]
    return model.fit(X, y).predict


def fit_deskit(method: str, pool: BaggingClassifier, X: np.ndarray, y: np.ndarray) -> Predictor:
    module_name = method.replace("_", "")
    model_class = getattr(import_module(f"deskit.des.{module_name}"), module_name.upper())
    uses_labels = method == "knora_iu"

    def compute_outputs(samples: np.ndarray) -> dict[int, np.ndarray]:
        outputs = (tree.predict(samples) if uses_labels else tree.predict_proba(samples) for tree in pool)
        return dict(enumerate(outputs))

    def score_outputs(outputs: np.ndarray) -> np.ndarray:
        """Return each sample's correctness or log loss, which deskit would compute in a slow loop."""
        return outputs == y if uses_labels else -np.log(outputs[np.arange(len(y)), y].clip(min=1e-15))

    params = {}
    training_inputs = compute_outputs(X)
    if not method.startswith("lwse"):
        params = {"metric": None, "mode": "max" if uses_labels else "min"}
        training_inputs = {index: score_outputs(outputs) for index, outputs in training_inputs.items()}
    # deskit prints its configuration.
    with contextlib.redirect_stdout(io.StringIO()):
        model = model_class("classification", preset="exact", **params)
        model.fit(X, y, training_inputs)

    def predict_labels(queries: np.ndarray) -> np.ndarray:
        predictions = model.predict(queries, compute_outputs(queries))
        return predictions if uses_labels else predictions.argmax(axis=-1)

    return predict_labels
