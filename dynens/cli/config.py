"""Conversion of Hydra's config to a plain dict, with validation of the values."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

# Exclusive. NumPy's legacy seeding accepts only 32 bits.
INTEGER_UPPER_BOUND = 2**32


class Constraint(NamedTuple):
    """A predicate on a config value, and a description of the valid values for the error message."""

    is_valid: Callable[[Any], bool]
    description: str


def _is_integer_at_least(value: Any, minimum: int) -> bool:
    return type(value) is int and minimum <= value < INTEGER_UPPER_BOUND


def _require_type(expected_type: Any, description: str) -> Constraint:
    return Constraint(lambda value: isinstance(value, expected_type), description)


POSITIVE_INTEGER = Constraint(lambda value: _is_integer_at_least(value, 1), "a positive integer")

# The library validates the keys that are not listed here.
CONSTRAINTS = {
    "seed": Constraint(lambda seed: seed is None or _is_integer_at_least(seed, 0), "a non-negative integer"),
    "n_jobs": Constraint(
        lambda n_jobs: n_jobs is None or (type(n_jobs) is int and n_jobs != 0), "a number of workers, or -1"
    ),
    "threads": POSITIVE_INTEGER,
    "tune": _require_type(bool, "true or false"),
    "refit": _require_type(bool | None, "true, false or null"),
    "also": _require_type(str | list, "a list of methods, as in [ola,knora_u]"),
    "features": _require_type(str | list | None, "a list of columns, as in [age,income]"),
    "cache_dir": _require_type(str | None, "a directory, auto or null"),
    "cv": _require_type(int | float | str | dict, "a number of folds, or a fraction"),
    "data.rows": POSITIVE_INTEGER,
    "data.task": Constraint(
        lambda task: task in (None, "classification", "regression"), "classification or regression"
    ),
    "eval.test": _require_type(int | float, "a fraction, such as 0.2"),
    "pool.learners": _require_type(
        str | list | dict, "the name of a pool, or a mapping of names to learners"
    ),
    "trainer.max_epochs": _require_type(int | None, "an integer"),
}


def add_import_path(directory: str) -> None:
    """Make the user's modules in `directory` importable, so that a `_target_` can name them."""
    if directory not in sys.path:
        sys.path.append(directory)


def resolve_config(raw_config: DictConfig) -> dict[str, Any]:
    """Return `raw_config` as a dict with its interpolations resolved. Raise ValueError if it is invalid."""
    missing_keys = sorted(OmegaConf.missing_keys(raw_config))
    if missing_keys:
        raise ValueError(f"This run requires {' and '.join(f'{key}=...' for key in missing_keys)}")
    config: Any = OmegaConf.to_container(raw_config, resolve=True)
    for key, constraint in CONSTRAINTS.items():
        group, _, name = key.rpartition(".")
        section = config.get(group, {}) if group else config
        if name in section and not constraint.is_valid(section[name]):
            raise ValueError(f"{key} must be {constraint.description}, got {section[name]!r}.")
    _check_pool(config)
    return config


def _check_pool(config: dict[str, Any]) -> None:
    if "learners" not in config.get("pool", {}):
        raise ValueError("A pool config needs the key `learners`, with a name and a `_target_` for each one.")
    learners = config["pool"]["learners"]
    if config["cv"] == "prefit" and isinstance(learners, str) and learners != "precomputed":
        raise ValueError(
            f"cv=prefit needs fitted learners, but those of pool={learners} are unfitted. "
            "Omit cv, or pass your models' outputs with pool=precomputed."
        )
