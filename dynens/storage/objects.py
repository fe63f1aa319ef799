"""Serialization of other libraries' objects with skops, which is imported lazily as that takes seconds."""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any
from zipfile import ZIP_DEFLATED

import numpy as np
import pandas as pd
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch

from dynens.storage.migrations import Migrator
from dynens.storage.registry import ESTIMATOR_PATHS, METADATA_REQUEST_PATHS, get_import_path

# The keys are saved in skops files. `_get_stand_in_arguments` gives the arguments for each constructor.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "dict": lambda keys, values: dict(zip(keys, values)),
    "index": lambda values, dtype, name: pd.Index(values, dtype, name=name, tupleize_cols=False),
    "levels": lambda values, names: pd.MultiIndex.from_tuples(values, names=names),
    "series": lambda values, index, name: pd.Series(values.array, index, name=name),
    "frame": lambda series, columns: pd.concat(series, axis=1).set_axis(columns, axis=1),
    "categories": pd.CategoricalDtype,
    "interval": pd.Interval,
    "timestamp": lambda text, zone: pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text),
    "xgboost": lambda buffer: import_module("xgboost").Booster(model_file=bytearray(buffer)),
    "na": lambda: pd.NA,
    "nat": lambda: pd.NaT,
}


class StandIn:
    """A serialization proxy for a value that skops would reject or alter. Calling the class rebuilds it.

    skops supports no pandas types, and converts dict keys to strings: `{False: 1, True: 3}` loads as
    `{True: 3}`. Saved models refer to this class by its import path, so it must not move.
    """

    arguments: tuple[Any, ...]

    def __new__(cls, tag: str, *arguments: Any) -> Any:
        return _CONSTRUCTORS[tag](*arguments)

    @classmethod
    def from_arguments(cls, tag: str, *arguments: Any) -> StandIn:
        """Return the proxy itself, which `StandIn(tag, *arguments)` does not."""
        stand_in = object.__new__(cls)
        stand_in.arguments = (tag, *arguments)
        return stand_in

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, self.arguments


def dump_objects(objects: list[Any]) -> tuple[bytes, list[str]]:
    """Return a skops file of `objects`, and the paths of its types that skops does not trust by default."""
    import skops.io

    content = skops.io.dumps(substitute_stand_ins(objects), compression=ZIP_DEFLATED, compresslevel=1)
    return content, skops.io.get_untrusted_types(data=content)


def load_objects(
    content: bytes, trusted_paths: list[str], check_paths: Callable[[list[str]], None], migrator: Migrator
) -> list[Any]:
    """Return the objects in the skops file `content`, migrated to the current format.

    Args:
        trusted_paths: the types that have already been checked.
        check_paths: raises unless all the types that it is given are trusted. It is called if the file has
            types beyond `trusted_paths`, since those that skops trusts by default change between versions.
    """
    import skops.io
    from skops.io.exceptions import UntrustedTypesFoundException

    content = migrator.migrate_skops_file(content)
    # The check in probe.py replaces scikit-learn's warning about other versions.
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        try:
            objects = skops.io.loads(content, trusted_paths)
        except UntrustedTypesFoundException:
            required_paths = skops.io.get_untrusted_types(data=content)
            check_paths(required_paths)
            objects = skops.io.loads(content, required_paths)
    migrator.migrate_objects(objects)
    return objects


def substitute_stand_ins(value: Any) -> Any:
    """Return `value` with a `StandIn` for everything in it that skops would reject or alter."""
    return _StandInSubstituter().substitute(value)


class _StandInSubstituter:
    """Replaces unsupported values with `StandIn`s in shallow copies, and never mutates the originals."""

    def __init__(self) -> None:
        # By id, the original and its replacement. Holding the original prevents the reuse of its id.
        self.memo: dict[int, tuple[Any, Any]] = {}

    def substitute(self, value: Any) -> Any:
        """Return `value` itself if nothing in it needs to be replaced."""
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) not in self.memo:
            # The provisional entry stops the recursion at a reference cycle.
            self.memo[id(value)] = (value, value)
            self.memo[id(value)] = (value, self._build_replacement(value))
        return self.memo[id(value)][1]

    def _build_replacement(self, value: Any) -> Any:
        arguments = _get_stand_in_arguments(value)
        if arguments is not None:
            return StandIn.from_arguments(*map(self.substitute, arguments))
        if type(value) in (list, tuple):
            items = [self.substitute(item) for item in value]
            is_unchanged = all(new_item is item for new_item, item in zip(items, value))
            return value if is_unchanged else type(value)(items)
        if type(value) in (dict, Bunch):
            entries = {key: self.substitute(item) for key, item in value.items()}
            if all(entries[key] is item for key, item in value.items()):
                return value
            return Bunch(**entries) if type(value) is Bunch else entries
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
            return np.fromiter(map(self.substitute, value), object, len(value))
        # skops saves only the import path of a class or a function.
        if callable(value) and hasattr(value, "__name__"):
            return value
        # A dynens estimator converts its own state: see embedded.py.
        if not ESTIMATOR_PATHS.isdisjoint(map(get_import_path, type(value).__mro__)):
            return value
        if hasattr(value, "__dict__") and not _owns_native_memory(value):
            return self._substitute_attributes(value)
        return value

    def _substitute_attributes(self, value: Any) -> Any:
        state = vars(value)
        if get_import_path(type(value)) in METADATA_REQUEST_PATHS and not isinstance(value.owner, str | None):
            # `owner` forms a reference cycle, and only error messages use it.
            state = state | {"owner": type(value.owner).__name__}
        state = self.substitute(state)
        if isinstance(value, Pipeline) and value.memory is not None:
            # `memory` is a local path to a cache of pickles.
            state = state | {"memory": None}
        if state is vars(value):
            return value
        shallow_copy = object.__new__(type(value))
        vars(shallow_copy).update(state)
        return shallow_copy


def _owns_native_memory(value: Any) -> bool:
    """Return whether a shallow copy of `value` could free its native memory, or be created without it."""
    return hasattr(value, "__del__") or type(value).__new__ is not object.__new__


def _get_stand_in_arguments(value: Any) -> tuple[Any, ...] | None:
    """Return the `StandIn` arguments that rebuild `value`, or None if skops can save it as it is."""
    if type(value) is dict and not all(type(key) is str for key in value):
        return "dict", list(value), list(value.values())
    if get_import_path(type(value)) == "xgboost.core.Booster":
        # XGBoost guarantees that later versions load its model format, but not its pickled state.
        return "xgboost", np.frombuffer(value.save_raw("ubj"), dtype=np.uint8)
    if isinstance(value, pd.MultiIndex):
        return "levels", value.tolist(), list(value.names)
    if isinstance(value, pd.Index):
        dtype = value.dtype if isinstance(value.dtype, pd.CategoricalDtype) else str(value.dtype)
        return "index", value.tolist(), dtype, value.name
    if isinstance(value, pd.Series):
        return "series", pd.Index(value), value.index, value.name
    if isinstance(value, pd.DataFrame):
        return "frame", [column for _, column in value.items()], value.columns
    if isinstance(value, pd.CategoricalDtype):
        return "categories", value.categories, value.ordered
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    if isinstance(value, pd.Timestamp):
        return "timestamp", value.isoformat(), value.tz and str(value.tz)
    if value is pd.NA:
        return ("na",)
    if value is pd.NaT:
        return ("nat",)
    return None
