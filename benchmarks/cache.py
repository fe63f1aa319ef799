"""A disk cache of arrays, which lets a long suite resume after an interruption."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import dynens


def load_or_compute(path: Path, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Load the arrays of the .npz file `path`. If it does not exist, first save those of `compute()`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".part.npz")
        np.savez(temporary_path, **compute())
        temporary_path.replace(path)
    with np.load(path) as arrays:
        return dict(arrays)


def make_cache_filename(system: str) -> str:
    """Return the file name for the scores of `system`. That of dynens changes with its source code."""
    return f"{system}-{hash_source_code()}.npz" if system.startswith("dynens") else f"{system}.npz"


@cache
def hash_source_code() -> str:
    paths = sorted(Path(dynens.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
