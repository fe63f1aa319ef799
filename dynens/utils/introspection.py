"""Inspection of the objects nested in a learner's parameters."""

from collections.abc import Iterator
from typing import Any


def iter_components(value: Any, include_frozen: bool = False) -> Iterator[Any]:
    """Yield a learner and, recursively, the objects in its parameters, such as pipeline steps and splitters.

    Args:
        include_frozen: whether to descend into a FrozenEstimator. `clone` does not copy its contents, so
            they are the user's original objects.
    """
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from iter_components(item, include_frozen)
    elif not isinstance(value, str | int | float | None):
        yield value
        is_frozen = type(value).__name__ == "FrozenEstimator"
        if is_estimator(value) and (include_frozen or not is_frozen):
            yield from iter_components(value.get_params(deep=False), include_frozen)


def is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


def requires_library(learner: Any, library: str) -> bool:
    """Return whether a component of `learner` is a subclass or an instance of a class from `library`."""
    for component in iter_components(learner, include_frozen=True):
        cls = component if isinstance(component, type) else type(component)
        if any(base.__module__.partition(".")[0] == library for base in cls.__mro__):
            return True
    return False
