"""Atomic file writes, and reading a JSON file that may be absent or foreign."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def open_atomic(path: Path, temporary_path: Path | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, and rename it to `path` if the block raises no exception.

    Args:
        temporary_path: the temporary file's path. Pass one to be able to delete the file after the process
            is killed. None: a random name in the directory of `path`.
        durable: whether to call `fsync` before the rename, so that the file survives a power failure.
    """
    temporary_path = temporary_path or path.with_name(f".dynens-{secrets.token_hex(6)}.draft")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if there is no such file or it has other content."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
