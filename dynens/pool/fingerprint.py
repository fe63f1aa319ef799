"""Cache keys: hashes of data and parameters, including the versions of the code that they reference."""

import hashlib
import pickle
import secrets
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import Distribution, distributions
from itertools import chain
from pathlib import Path
from types import BuiltinFunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd

from dynens.pool.user_code import SITE_DIRECTORY_NAMES, hash_user_code, is_standard_module

DIGEST_LENGTH = 32
# The built-in learners are defined in these packages, and execute only these source files.
LEARNER_PACKAGES = ("dynens.pool.", "dynens.preprocessing.", "dynens.validation.")
LEARNER_SOURCE_PATTERNS = ("splits.py", "validation/*.py", "preprocessing/*.py", "pool/*.py", "utils/*.py")
DYNENS_DEPENDENCIES = ("sklearn", "numpy", "pandas")
# These are pickled together with the object that they are bound to.
BOUND_CALLABLE_TYPES = (MethodType, BuiltinFunctionType)


class Fingerprint(NamedTuple):
    """A hash, and whether it remains valid after the current run.

    Attributes:
        digest: the hash in hexadecimal.
        is_persistent: False if unversioned user code is referenced, whose changes the hash may not detect.
    """

    digest: str
    is_persistent: bool


def compute_fingerprint(*values: Any, version: Any = None) -> Fingerprint:
    """Hash `values`. `version` applies to all user code that has no `cache_version` attribute.

    >>> compute_fingerprint(np.log).is_persistent, compute_fingerprint(lambda x: x + 1).is_persistent
    (True, False)
    """
    hasher = hashlib.sha256()
    pickler = _VersioningPickler(SimpleNamespace(write=hasher.update), version)
    pickler.dump(values)
    return Fingerprint(hasher.hexdigest()[:DIGEST_LENGTH], pickler.is_persistent)


class _VersioningPickler(pickle.Pickler):
    """A deterministic pickler that adds a version to each reference to a class, function or module."""

    def __init__(self, file: Any, default_version: Any) -> None:
        super().__init__(file, protocol=5)
        # Disable the memo, so that the output depends on equality and not on object identity.
        self.fast = True
        self.default_version = default_version
        self.is_persistent = True
        self.hash_user_code = cache(hash_user_code)

    def persistent_id(self, value: Any) -> Any:
        """Return a canonical representation of `value`, or None to pickle it normally."""
        match value:
            case set() | frozenset():
                return sorted(value, key=compute_fingerprint)
            case pd.DataFrame():
                # By column, because equal frames may have different block layouts.
                columns = [[name, _normalize_column(column)] for name, column in value.items()]
                return [_normalize_column(value.index), columns]
            case pd.Series():
                return [_normalize_column(value.index), _normalize_column(value)]
            case pd.Index():
                return _normalize_column(value)
            case np.ndarray() if not value.dtype.hasobject:
                data_hash = hashlib.sha256(value.ravel().view(np.uint8).data).digest()
                return [str(value.dtype), value.shape, data_hash]
            case ModuleType():
                return self._describe_code(value, value.__name__, "")
        if _is_class_or_function(value):
            return self._describe_code(value, value.__module__, value.__qualname__)
        return None

    def _describe_code(self, code: Any, module_name: str, qualified_name: str) -> list[Any]:
        """Return the name of a class, function or module, followed by values that identify its version."""
        description: list[Any] = [module_name, qualified_name]
        if qualified_name and _resolve_attribute(module_name, qualified_name) is not code:
            # The name of a closure, lambda or wrapper does not identify its code.
            description.append(_serialize_by_value(code))
        else:
            library_version = _get_library_version(module_name)
            if library_version:
                return [*description, library_version]

        # Read `__dict__` directly, because a subclass must not inherit `cache_version`.
        cache_version = getattr(code, "__dict__", {}).get("cache_version", self.default_version)
        if cache_version is not None:
            return [*description, str(cache_version), str(self.default_version)]

        # Unversioned user code may also depend on state and on files, so its hash is valid only within a run.
        self.is_persistent = False
        source_path = _get_module_path(module_name)
        if source_path is None or not source_path.is_file():
            description.append(_serialize_by_value(code))
        return [*description, self.hash_user_code(module_name)]


def _is_class_or_function(value: Any) -> bool:
    return (
        callable(value)
        and hasattr(value, "__qualname__")
        and not isinstance(value, BOUND_CALLABLE_TYPES)
        and bool(getattr(value, "__module__", None))
    )


def _resolve_attribute(module_name: str, qualified_name: str) -> Any:
    """Return the object at `qualified_name` in an imported module, or None if there is none."""
    value: Any = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        value = getattr(value, name, None)
    return value


def _get_module_path(module_name: str) -> Path | None:
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(filename) if filename else None


def _serialize_by_value(code: Any) -> bytes:
    try:
        return cloudpickle.dumps(code)
    except TypeError, pickle.PicklingError:
        # For example, a closure over a lock. Random bytes force a cache miss.
        return secrets.token_bytes()


def _normalize_column(column: pd.Series | pd.Index) -> list[Any]:
    if isinstance(column.dtype, pd.StringDtype):
        return ["text", pd.util.hash_pandas_object(column, index=False).to_numpy()]
    return [str(column.dtype), column.array if column.dtype == "category" else column.to_numpy()]


@cache
def _get_library_version(module_name: str) -> str | None:
    """Return the version of dynens, Python or the installed library of a module. None for user code."""
    package_name = module_name.partition(".")[0]
    if package_name == "dynens":
        return _compute_dynens_version(module_name)

    module_path = _get_module_path(module_name)
    if is_standard_module(package_name, module_path):
        return sys.version
    if module_path is None:
        # A submodule that is compiled into its package has no file.
        return _get_library_version(package_name) if module_name != package_name else None

    for path in (module_path, *module_path.parents):
        if path.name.partition(".")[0] == package_name:
            version = _get_installed_version(package_name, module_path, install_directory=path.parent)
            if version:
                return version
    return None


def _compute_dynens_version(module_name: str) -> str:
    """Hash the source files that a dynens module may execute, and append the dependencies' versions."""
    patterns = LEARNER_SOURCE_PATTERNS if module_name.startswith(LEARNER_PACKAGES) else ["**/*.py"]
    package_directory = Path(__file__).parents[1]
    paths = sorted(path for pattern in patterns for path in package_directory.glob(pattern))
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return source_hash + "".join(str(_get_library_version(name)) for name in DYNENS_DEPENDENCIES)


def _get_installed_version(package_name: str, module_path: Path, install_directory: Path) -> str | None:
    """Return the version of the package that installed `module_path`, or None if no installer copied it."""
    declared_version = getattr(sys.modules.get(package_name), "__version__", None)
    relative_path = module_path.relative_to(install_directory).as_posix()

    # A package that was built from a directory or URL can change without changing its `__version__`.
    distribution = _find_distribution(_list_direct_installs(install_directory), relative_path)
    if distribution is not None:
        return _compute_distribution_version(distribution)

    # This also covers system packages, which have no file list.
    if declared_version and install_directory.name in SITE_DIRECTORY_NAMES:
        return str(declared_version)

    # Listing a distribution's files is slow, so try the distribution with the package's name first.
    candidates = chain(
        distributions(name=package_name, path=[str(install_directory)]),
        _list_distributions(install_directory),
    )
    distribution = _find_distribution(candidates, relative_path)
    if distribution is None:
        return None
    return str(declared_version) if declared_version else _compute_distribution_version(distribution)


def _find_distribution(candidates: Iterable[Distribution], relative_path: str) -> Distribution | None:
    """Return the distribution that installed `relative_path`. An editable install has no source files."""
    for distribution in candidates:
        if relative_path in _list_installed_files(distribution):
            return distribution
    return None


@cache
def _list_distributions(directory: Path) -> list[Distribution]:
    return list(distributions(path=[str(directory)]))


@cache
def _list_direct_installs(directory: Path) -> list[Distribution]:
    """Return the distributions in `directory` that were installed from a path or URL, not from an index."""
    return [distribution for distribution in _list_distributions(directory) if distribution.origin]


@cache
def _list_installed_files(distribution: Distribution) -> dict[str, str]:
    """Return the hash of each file that the installer recorded, by relative path."""
    # Without a RECORD, `files` falls back to an .egg-info's list of the editable sources in a checkout.
    if distribution.read_text("RECORD") is None:
        return {}
    return {file.as_posix(): file.hash.value if file.hash else "" for file in distribution.files or []}


def _compute_distribution_version(distribution: Distribution) -> str:
    """Return the distribution's version, followed by a hash of its files' recorded hashes."""
    file_hashes = sorted(_list_installed_files(distribution).items())
    return f"{distribution.version} {compute_fingerprint(file_hashes).digest}"
