"""Cloning and seeding of learners, so that fitting never modifies the user's objects."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from dynens.utils.introspection import is_estimator, iter_components

SEED_PARAM_PATTERN = re.compile(r".*random_state|(random_)?seed")


def is_fitted(learner: Any) -> bool:
    """Return whether `learner` is detectably fitted. A user-defined class may give a false negative."""
    if hasattr(learner, "__sklearn_is_fitted__"):
        return learner.__sklearn_is_fitted__()
    # CatBoost's convention.
    if callable(getattr(learner, "is_fitted", None)):
        return learner.is_fitted()
    if not hasattr(learner, "fit"):
        return True
    return any(
        name.endswith("_") and not name.startswith("_") and value is not None
        for name, value in vars(learner).items()
    )


def copy_pool(learners: Any, prefit: bool = False) -> Any:
    """Copy a learner, or a list, tuple or mapping of them. Unfitted ones are cloned, fitted ones shared."""
    if isinstance(learners, list | tuple):
        return type(learners)(copy_pool(item, prefit) for item in learners)
    if isinstance(learners, Mapping):
        return {name: copy_pool(learner, prefit) for name, learner in learners.items()}
    if prefit or isinstance(learners, type) or is_fitted(learners):
        return learners
    return _clone_learner(learners)


def clone_with_seed(learner: Any, seed: int) -> Any:
    """Clone an unfitted learner, and set every nested seed parameter that is None to `seed`."""
    learner = copy_pool(learner)
    for component in iter_components(learner):
        if is_estimator(component) and not isinstance(component, FrozenEstimator):
            seed_params = {
                name: seed
                for name, value in component.get_params(deep=False).items()
                if SEED_PARAM_PATTERN.fullmatch(name) and value is None
            }
            if seed_params:
                component.set_params(**seed_params)
        elif hasattr(component, "split") and getattr(component, "random_state", 0) is None:
            component.random_state = seed
    return learner


def _clone_learner(learner: Any) -> Any:
    """Clone `learner`, preserving the `cache_version` attributes that scikit-learn's `clone` drops."""
    try:
        cloned_learner = clone(learner)
    except RuntimeError, TypeError:
        # `clone` rejects CatBoost with list-valued parameters, and classes without `get_params`.
        return deepcopy(learner)
    for component, cloned_component in zip(iter_components(learner), iter_components(cloned_learner)):
        if is_estimator(component) and "cache_version" in vars(component):
            cloned_component.cache_version = component.cache_version
    return cloned_learner
