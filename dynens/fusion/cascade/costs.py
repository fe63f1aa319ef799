"""Validation of the cascade's `costs` and `budget` parameters."""

from collections.abc import Mapping, Sequence
from math import inf
from numbers import Real
from typing import Any

from dynens.utils.checks import as_list
from dynens.utils.text import format_names

BUDGET_TOLERANCE = 1e-5  # relative; the fitted costs are rounded to float32
MAX_NAMES_IN_MESSAGE = 12


def parse_costs(costs: Any, learner_names: Sequence[str]) -> list[float]:
    """Validate `costs`, a mapping by learner name or a sequence, and return them in the pool's order.

    >>> parse_costs({"large": 30, "small": 1}, ["small", "large"])
    [1.0, 30.0]
    """
    formatted_names = format_names(learner_names, MAX_NAMES_IN_MESSAGE)
    if hasattr(costs, "items"):
        costs_by_name: Mapping[str, Any] = {str(name): cost for name, cost in costs.items()}
    elif len(as_list(costs)) == len(learner_names):
        costs_by_name = dict(zip(learner_names, as_list(costs)))
    else:
        raise ValueError(f"costs must have one number for each of {formatted_names}, got {costs!r}.")

    unknown_names = [name for name in costs_by_name if name not in learner_names]
    if unknown_names:
        raise ValueError(f"costs has unknown learners: {format_names(unknown_names)}. Use {formatted_names}.")
    missing_names = [name for name in learner_names if name not in costs_by_name]
    if missing_names:
        raise ValueError(
            f"costs is missing {format_names(missing_names)}. Set a cost for every learner, "
            "with 0 for a free one."
        )
    for name, cost in costs_by_name.items():
        if not _is_valid_cost(cost):
            raise ValueError(f"The cost of {name!r} must be a non-negative finite number, got {cost!r}.")
    return [float(costs_by_name[name]) for name in learner_names]


def check_budget(budget: Any, min_cost: float) -> None:
    """Raise `ValueError` unless `budget` is None or a number of at least `min_cost`."""
    if budget is None:
        return
    if not _is_valid_cost(budget):
        raise ValueError(
            f"budget, the mean cost of a row, must be a non-negative finite number or None, got {budget!r}."
        )
    if budget < min_cost * (1 - BUDGET_TOLERANCE):
        raise ValueError(
            f"budget={budget:g} is the mean cost of a row, but the cheapest learner costs {min_cost:.3g}. "
            "Increase budget, or leave it unset."
        )


def _is_valid_cost(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < inf
