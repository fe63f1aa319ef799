"""A directory of safetensors files that is safe under concurrent access and killed processes."""

import os
import pickle
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dynens.utils import progress
from dynens.utils.files import open_atomic

CacheEntry = dict[str, np.ndarray]

# The cache directory may also contain user files. Only files with these names are listed or deleted.
CACHE_FILE_PATTERN = re.compile(r"(?P<key>[0-9a-f]{32})(-learner)?\.(safetensors|draft|lock)")
# Owner only, because entries are derived from the user's data.
DIRECTORY_MODE = 0o700


def get_default_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/dynens`, or `~/.cache/dynens` if that variable is unset."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dynens"


def serialize_object(value: Any) -> CacheEntry:
    """Pickle `value` into a cache entry that `Cache.read_object` can load."""
    buffer = BytesIO()
    _Pickler(buffer).dump(value)
    return {"pickle": np.frombuffer(buffer.getbuffer(), dtype=np.uint8)}


class _Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that stores the classes of `__main__` by reference.

    Loading a class that was stored by value would overwrite the live class and freeze its globals.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)


@dataclass(frozen=True)
class Cache:
    """A key-value store on disk, with one file and one lock per key.

    Attributes:
        directory: the location of the files. It is created when the first key is locked.
        option_name: the option that sets `directory`, for error messages.
    """

    directory: Path
    option_name: str = "cache_dir"

    def read_entry(self, key: str) -> CacheEntry | None:
        """Return the entry for `key`, or None if it is missing or corrupt."""
        try:
            entry = load(self._get_path(key, "safetensors").read_bytes())
        except OSError, SafetensorError:
            return None
        stored_checksum = entry.pop("checksum", np.empty(0))
        return entry if np.array_equal(stored_checksum, _compute_checksum(entry)) else None

    def read_object(self, key: str) -> Any:
        """Unpickle the entry for `key`. Return None if it is missing, corrupt or refers to removed code."""
        entry = self.read_entry(key)
        if entry is None:
            return None
        try:
            return pickle.loads(entry["pickle"].data)
        except ImportError, AttributeError:
            return None

    def write_entry(self, key: str, entry: CacheEntry) -> None:
        """Write an entry atomically. The caller must hold the lock for `key`."""
        entry = {name: np.ascontiguousarray(array) for name, array in entry.items()}
        path = self._get_path(key, "safetensors")
        temporary_path = self._get_path(key, "draft")
        # No fsync is needed, because the checksum detects corruption.
        with self._wrap_write_errors(), open_atomic(path, temporary_path, durable=False) as file:
            file.write(save({**entry, "checksum": _compute_checksum(entry)}))

    @contextmanager
    def lock_entry(self, key: str, blocking: bool) -> Iterator[bool]:
        """Try to lock `key`, and yield whether it was acquired. The OS releases a dead process's locks."""
        file_lock = FileLock(self._get_path(key, "lock"), blocking=blocking)
        with self._wrap_write_errors():
            self.directory.mkdir(mode=DIRECTORY_MODE, parents=True, exist_ok=True)
            with suppress(Timeout):
                file_lock.acquire()
        try:
            yield file_lock.is_locked
        finally:
            file_lock.release()

    def list_files(self) -> dict[str, list[Path]]:
        """Return the paths of the cache's files, grouped by key."""
        paths_by_key: dict[str, list[Path]] = {}
        for path in self.directory.glob("*"):
            match = CACHE_FILE_PATTERN.fullmatch(path.name)
            if match:
                paths_by_key.setdefault(match["key"], []).append(path)
        return paths_by_key

    def clear_entries(self) -> int:
        """Delete every entry that is not locked, and return the number of locked entries."""
        n_locked = 0
        for key, paths in self.list_files().items():
            with self.lock_entry(key, blocking=False) as is_acquired, self._wrap_write_errors():
                if not is_acquired:
                    n_locked += 1
                    continue
                for path in [*paths, self._get_path(key, "lock")]:
                    path.unlink(missing_ok=True)
        return n_locked

    def remove_directory(self) -> None:
        """Clear the cache, and delete its directory if that is then empty."""
        with suppress(OSError):
            self.clear_entries()
            self.directory.rmdir()

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot write to the cache in {self.directory}: {error.strerror or error}. "
                f"Free disk space, or set {self.option_name} to a writable directory."
            ) from None

    def _get_path(self, key: str, suffix: str) -> Path:
        return self.directory / f"{key}.{suffix}"


class Caches(NamedTuple):
    """The caches that a fit may use.

    Attributes:
        persistent: outlives the run, so it stores only learners whose code is versioned.
        run_scoped: is deleted when the run or sweep ends, so it may store any learner.
    """

    persistent: Cache | None = None
    run_scoped: Cache | None = None


def open_cache(directory: str | Path | None, option_name: str = "cache_dir") -> Cache | None:
    """Return the cache in `directory`, or None if `directory` is None or world-writable.

    Entries contain pickles, and unpickling can execute arbitrary code.
    """
    if directory is None:
        return None
    directory = Path(directory).expanduser().resolve()
    if os.name == "posix" and directory.is_dir() and directory.stat().st_mode & stat.S_IWOTH:
        progress.emit_warning(
            f"{directory} is world-writable, so it is not used as a cache. Run chmod o-w on it."
        )
        return None
    return Cache(directory, option_name)


def _compute_checksum(entry: CacheEntry) -> np.ndarray:
    """Compute one CRC-32 per array, over its name, dtype, shape and data."""
    checksums = []
    for name, array in sorted(entry.items()):
        header = f"{name}{array.dtype}{array.shape}".encode()
        checksums.append(zlib.crc32(array.data, zlib.crc32(header)))
    return np.array(checksums, dtype=np.uint32)
