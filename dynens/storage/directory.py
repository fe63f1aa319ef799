"""The directory of a saved model.

Each save writes its data files under new names and then atomically replaces the manifest, which lists them.
The directory therefore holds one complete model at all times. The manifest's `kind` marks it as dynens' own.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from dynens.utils import VERSION
from dynens.utils.files import open_atomic, read_json
from dynens.utils.transaction import get_committed_path

type Json = dict[str, Any]

FORMAT = 3
MANIFEST_KIND = "dynens model"
MANIFEST_FILENAME = "manifest.json"
LOCK_FILENAME = ".dynens.lock"
# The subdirectory of a run directory that holds its model.
MODEL_DIRECTORY = "model"
# The files of one save, whose names contain its transaction ID.
_DATA_FILENAME = re.compile(r"(arrays|objects|learner-\d+|manifest)\.[0-9a-f]{12}\.(safetensors|skops|draft)")


class ModelLoadError(ValueError):
    """An error whose message already gives the cause and the remedy, and must not be wrapped."""


class CorruptModelError(ModelLoadError):
    """A file of the saved model is missing or has been modified."""

    @classmethod
    def from_cause(cls, directory: Path, cause: str) -> CorruptModelError:
        return cls(
            f"The model in {str(directory)!r} is damaged or incomplete: {cause}. Copy or save it again."
        )


def check_destination(directory: str | Path) -> None:
    """Raise ValueError unless `directory` is writable and is new, empty or a model directory."""
    directory = Path(directory).expanduser()
    nearest_existing = next(
        path for path in (directory, *directory.absolute().parents) if os.path.lexists(path)
    )
    if not nearest_existing.is_dir():
        raise ValueError(f"{str(nearest_existing)!r} is not a directory. Choose another path for the model.")
    if not os.access(nearest_existing, os.W_OK):
        raise ValueError(
            f"The directory {str(nearest_existing)!r} is read-only. Choose another path for the model."
        )
    if nearest_existing != directory or _is_model_directory(directory):
        return
    foreign_files = sorted(set(directory.iterdir()) - set(list_model_files(directory)))
    if foreign_files:
        raise ValueError(
            f"{str(directory)!r} contains {foreign_files[0].name!r} and is not a dynens model, "
            "so it will not be overwritten. Choose a new or empty directory."
        )


def list_model_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that dynens created, including those of an interrupted save."""
    filenames = {LOCK_FILENAME}
    if _is_model_directory(directory):
        filenames.add(MANIFEST_FILENAME)
    return [
        path for path in directory.iterdir() if path.name in filenames or _DATA_FILENAME.fullmatch(path.name)
    ]


def find_model_directory(directory: str | Path) -> Path:
    """Return `directory` if it holds a model, or its model/ subdirectory if it is a run directory."""
    directory = Path(directory).expanduser()
    if not directory.exists():
        raise FileNotFoundError(
            f"The directory {str(directory)!r} does not exist. Pass the path of a saved model or a run."
        )
    for candidate in (directory, directory / MODEL_DIRECTORY):
        if get_committed_path(candidate / MANIFEST_FILENAME).is_file() and _is_model_directory(candidate):
            return candidate
    raise ValueError(
        f"{str(directory)!r} is not a saved model, or is incomplete: it has no valid {MANIFEST_FILENAME}. "
        "Pass the directory that `save` wrote, or a run directory that contains model/. "
        "A run with tune=true, or with several splits and refit=false, saves no model."
    )


def read_manifest(directory: Path) -> Json:
    """Return the manifest, after checking its format version and its checksum."""
    manifest = read_json(get_committed_path(directory / MANIFEST_FILENAME))
    # Every later format must keep these two keys, so that this version can say which release to install.
    saved_format = manifest.get("format")
    versions = manifest.get("versions")
    if not (isinstance(saved_format, int) and saved_format >= 1 and isinstance(versions, dict)):
        raise CorruptModelError.from_cause(directory, f"{MANIFEST_FILENAME} cannot be read")
    if saved_format > FORMAT:
        raise ValueError(
            f"{str(directory)!r} is in format {saved_format}, which is newer than dynens {VERSION} "
            f"reads (up to {FORMAT}). Upgrade to dynens {versions.get('dynens')} or later."
        )
    if manifest.get("checksum") != compute_manifest_checksum(manifest):
        raise CorruptModelError.from_cause(directory, f"{MANIFEST_FILENAME} does not match its checksum")
    return manifest


def read_data_file(directory: Path, filename: str, checksums: dict[str, str]) -> bytes:
    """Return the content of a file that the manifest lists, after checking its checksum."""
    path = get_committed_path(directory / filename)
    if not (_DATA_FILENAME.fullmatch(filename) and path.is_file()):
        raise CorruptModelError.from_cause(directory, f"{filename} is missing")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != checksums.get(filename):
        raise CorruptModelError.from_cause(directory, f"{filename} does not match its checksum")
    return content


def compute_manifest_checksum(manifest: Json) -> str:
    """Hash the parsed content, so that converting the file's line endings does not change the checksum."""
    content = json.dumps([manifest.get("files"), manifest.get("model")])
    return hashlib.sha256(content.encode()).hexdigest()


class SaveTransaction:
    """The files of one save, which readers ignore until `commit` replaces the manifest."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.transaction_id = secrets.token_hex(6)
        self.checksums: dict[str, str] = {}

    def add_file(self, stem: str, suffix: str, content: bytes) -> str:
        """Write a data file and return its name."""
        filename = f"{stem}.{self.transaction_id}.{suffix}"
        self._write_file(filename, content)
        self.checksums[filename] = hashlib.sha256(content).hexdigest()
        return filename

    def build_manifest(self, versions: dict[str, str], model_section: Json) -> Json:
        """Return the manifest after a JSON round trip, so that it equals the one that loading will read."""
        body = json.loads(json.dumps({"files": self.checksums, "model": model_section}))
        checksum = compute_manifest_checksum(body)
        return {"kind": MANIFEST_KIND, "format": FORMAT, "versions": versions, "checksum": checksum} | body

    def commit(self, manifest: Json) -> None:
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items()]
        self._write_file(MANIFEST_FILENAME, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def is_committed(self) -> bool:
        """Check the manifest on disk, as an exception can interrupt `commit` just after the replacement."""
        listed_files = read_json(self.directory / MANIFEST_FILENAME).get("files")
        return bool(self.checksums) and listed_files == self.checksums

    def remove_unused_files(self) -> None:
        """Remove the data files of earlier saves if this one is committed, and otherwise its own."""
        is_committed = self.is_committed()
        for path in self.directory.iterdir():
            is_in_transaction = self.transaction_id in path.name
            is_unused = not is_in_transaction if is_committed else is_in_transaction
            if is_unused and _DATA_FILENAME.fullmatch(path.name):
                path.unlink()

    def _write_file(self, filename: str, content: bytes) -> None:
        temporary_path = self.directory / f"manifest.{self.transaction_id}.draft"
        with open_atomic(self.directory / filename, temporary_path) as file:
            file.write(content)


@contextmanager
def open_save_transaction(directory: str | Path) -> Iterator[SaveTransaction]:
    """Lock `directory` for one save. If the block does not commit, restore the directory's earlier state."""
    directory = Path(directory).expanduser()
    check_destination(directory)
    is_new_directory = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    transaction = SaveTransaction(directory)
    try:
        with FileLock(directory / LOCK_FILENAME):
            try:
                yield transaction
            finally:
                transaction.remove_unused_files()
    finally:
        if is_new_directory and {path.name for path in directory.iterdir()} <= {LOCK_FILENAME}:
            (directory / LOCK_FILENAME).unlink(missing_ok=True)
            directory.rmdir()


def _is_model_directory(directory: Path) -> bool:
    manifest_path = get_committed_path(directory / MANIFEST_FILENAME)
    manifest = read_json(manifest_path)
    if manifest or not manifest_path.is_file():
        return manifest.get("kind") == MANIFEST_KIND
    # An unreadable manifest next to a model's data files is a damaged model, which a save may replace.
    return any(_DATA_FILENAME.fullmatch(path.name) for path in directory.iterdir())
