"""Passing `sample_weight`, `groups` and a seed to a learner, through any nesting of meta-estimators."""

from contextlib import AbstractContextManager, nullcontext, suppress
from inspect import signature
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from dynens.utils.introspection import iter_components, requires_library
from dynens.utils.threads import fork_rng

HETEROGENEOUS_ENSEMBLES = {"VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"}
# Estimators from these libraries have a seed parameter, and do not use a global random generator.
LIBRARIES_WITH_LOCAL_RNG = {"sklearn", "dynens", "imblearn", "xgboost", "lightgbm", "catboost"}


def fit_learner(
    learner: Any,
    X: Any,
    y: np.ndarray,
    sample_weight: np.ndarray | None,
    groups: np.ndarray | None,
    **extra_fit_params: Any,
) -> None:
    """Fit `learner` in place, passing `sample_weight` and `groups` only where they are supported.

    This may change the learner's `cv`, `scoring` and metadata requests, so pass a clone.
    """
    components = list(iter_components(learner))
    metadata = {}
    if sample_weight is not None and not any(map(_is_incompatible_with_weights, components)):
        metadata["sample_weight"] = sample_weight
    if groups is not None and any(map(_supports_groups, components)):
        _replace_cv_with_group_splits(learner, X, y, groups)
        if any(map(_supports_groups, iter_components(learner))):
            metadata["groups"] = groups
    if y.dtype.kind == "f" and requires_library(learner, "torch"):
        y = y.astype(np.float32)

    param_names_by_key = {key: _find_fit_params(learner, key) for key in metadata}
    n_supported_keys = sum(bool(names) for names in param_names_by_key.values())
    if n_supported_keys < len(metadata):
        # Metadata routing reaches more components, but raises unless all of them implement it.
        with (
            suppress(NotImplementedError, UnsetMetadataPassedError),
            config_context(enable_metadata_routing=True),
        ):
            routed_params = _request_metadata(learner, components, metadata)
            if len(routed_params) > n_supported_keys:
                learner.fit(X, y, **routed_params, **extra_fit_params)
                return

    fit_params = {name: metadata[key] for key, names in param_names_by_key.items() for name in names}
    with config_context(enable_metadata_routing=False):
        learner.fit(X, y, **fit_params, **extra_fit_params)


def seed_global_rng_if_needed(learner: Any, seed: int) -> AbstractContextManager[None]:
    """Return a context that seeds the process-wide random generators if `learner` may use them."""
    return fork_rng(seed) if any(map(_can_use_global_rng, iter_components(learner))) else nullcontext()


def _can_use_global_rng(component: Any) -> bool:
    cls = type(component)
    if cls.__name__.startswith("LinearSV") or getattr(component, "solver", None) == "liblinear":
        # liblinear has one generator per process.
        return True
    library = cls.__module__.partition(".")[0]
    return hasattr(component, "fit") and library not in LIBRARIES_WITH_LOCAL_RNG


def _replace_cv_with_group_splits(learner: Any, X: Any, y: np.ndarray, groups: np.ndarray) -> None:
    """Replace a group-aware `cv` by a list of its splits in each step whose `fit` cannot forward `groups`."""
    steps = [step for _, step in learner.steps] if isinstance(learner, Pipeline) else [learner]
    for step in steps:
        if _supports_groups(getattr(step, "cv", None)) and not _find_fit_params(step, "groups"):
            step.cv = list(step.cv.split(X, y, groups))


def _find_fit_params(learner: Any, key: str) -> list[str]:
    """Return the parameters of `fit` that deliver `key` ("sample_weight" or "groups") without routing."""
    if isinstance(learner, Pipeline):
        steps = learner.steps if key == "groups" else learner.steps[-1:]
        return [f"{name}__{param}" for name, step in steps for param in _find_fit_params(step, key)]
    if isinstance(learner, TransformedTargetRegressor) and learner.regressor is not None:
        return _find_fit_params(learner.regressor, key)
    sklearn_bases = {cls.__name__ for cls in type(learner).__mro__ if cls.__module__.startswith("sklearn.")}
    if key == "groups" and sklearn_bases & {"BaseSearchCV", "RFECV"}:
        return [key]
    if "BaseSearchCV" in sklearn_bases:
        return _find_fit_params(learner.estimator, key)
    if key == "sample_weight" and sklearn_bases & HETEROGENEOUS_ENSEMBLES:
        estimators = [estimator for _, estimator in learner.estimators]
        estimators.append(getattr(learner, "final_estimator", None))
        is_supported = all(
            _find_fit_params(estimator, key) == [key] for estimator in estimators if hasattr(estimator, "fit")
        )
        return [key] if is_supported else []
    return [key] if has_fit_parameter(learner, key) else []


def _is_incompatible_with_weights(component: Any) -> bool:
    """Return whether `component` is a resampler, or a search with a candidate that rejects `sample_weight`.

    Resampled rows have no weights, and such a candidate would fail in every fold of the search.
    """
    if hasattr(component, "fit_resample"):
        return True
    search_space = getattr(component, "param_grid", None) or getattr(component, "param_distributions", None)
    candidates = (value for value in iter_components(search_space) if hasattr(value, "predict"))
    return not all(_find_fit_params(candidate, "sample_weight") for candidate in candidates)


def _supports_groups(component: Any) -> bool:
    if hasattr(component, "split"):
        return bool(get_routing_for_object(component).consumes("split", ["groups"]))
    return has_fit_parameter(component, "groups")


def _request_metadata(learner: Any, components: list[Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """Set each component's metadata requests, and return the items of `metadata` that `learner` consumes.

    Transformers request `groups`, but not `sample_weight`.
    """
    for component in components:
        scoring = getattr(component, "scoring", None)
        if isinstance(scoring, list | tuple | set):
            scoring = {name: name for name in scoring}
        if scoring is not None:
            component.scoring = _request_scorer_weights(scoring)

        is_transformer = hasattr(component, "transform") and not hasattr(component, "predict")
        for setter_name in ("set_fit_request", "set_score_request"):
            set_request = getattr(component, setter_name, None)
            if set_request is not None:
                supported_keys = metadata.keys() & signature(set_request).parameters
                set_request(**{key: key == "groups" or not is_transformer for key in supported_keys})
    return {key: metadata[key] for key in get_routing_for_object(learner).consumes("fit", metadata)}


def _request_scorer_weights(scoring: Any) -> Any:
    """Convert a `scoring` parameter to scorers that request `sample_weight`."""
    if isinstance(scoring, dict):
        return {name: _request_scorer_weights(scorer) for name, scorer in scoring.items()}
    scorer = get_scorer(scoring) if isinstance(scoring, str) and scoring in get_scorer_names() else scoring
    return scorer.set_score_request(sample_weight=True) if hasattr(scorer, "set_score_request") else scorer
