"""The estimator parameters that a saved model keeps, without those that are specific to one machine."""

from copy import copy
from numbers import Integral, Real
from typing import Any

from dynens.ensemble.config import EnsembleConfig
from dynens.splits import is_prefit
from dynens.storage.serialization import is_serializable_splitter

MACHINE_SPECIFIC_TRAINER_PARAMS = {
    "accelerator",
    "callbacks",
    "default_root_dir",
    "devices",
    "logger",
    "plugins",
    "profiler",
    "strategy",
}


def get_portable_params(config: EnsembleConfig) -> dict[str, Any]:
    """Return the arguments for the estimator's constructor."""
    trainer_params = {
        name: value
        for name, value in (config.trainer or {}).items()
        if name not in MACHINE_SPECIFIC_TRAINER_PARAMS and isinstance(value, str | Real | None)
    }
    # Prefit learners are saved only once, with the pool.
    has_prefit_learners = is_prefit(config.cv) and not config.is_precomputed
    params = {name: value for name, value in vars(config).items() if name != "task"}
    return params | {
        "learners": None if has_prefit_learners else config.learners,
        "cv": _get_portable_cv(config.cv),
        "metric": config.metric if isinstance(config.metric, str | None) else "a scorer, which was not saved",
        "features": config.features if isinstance(config.features, str | None) else list(config.features),
        "device": "cpu" if str(config.device) == "cpu" else "auto",
        "trainer": trainer_params or None,
        "cache_dir": None,
        "random_state": _get_portable_seed(config.random_state),
    }


def _get_portable_cv(cv: Any) -> Any:
    if isinstance(cv, str | Real | None):
        return cv
    if not is_serializable_splitter(cv):
        # Explicit splits apply only to the training data. This invalid value makes a refit raise an error,
        # as falling back to the default folds could leak.
        return f"{type(cv).__name__}, which was not saved"
    cv = copy(cv)
    cv.random_state = _get_portable_seed(getattr(cv, "random_state", None))
    return cv


def _get_portable_seed(random_state: Any) -> Any:
    return random_state if isinstance(random_state, Integral) else None
