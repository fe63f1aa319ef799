"""Replacement of several plain files in a directory as one transaction, with an undo journal.

The new files are written to a staging directory. A commit records their names in the journal, renames every
old file to a backup, and only then moves the new files in, so that old and new files are never visible
together. One file, the *commit file*, is renamed first and moved in last. That last rename is the commit
point. Until then, `get_committed_path` returns the old files, and `restore_consistency` renames them back.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from dynens.utils.files import open_atomic

TRANSACTION_DIRECTORY = ".dynens-transaction"
# A backup is in the directory of its file, because a subdirectory may be on another file system.
BACKUP_PREFIX = ".dynens-backup."


class Journal(NamedTuple):
    """The files that a commit removes and adds, as relative paths in the order in which it moves them."""

    old_names: list[str]
    new_names: list[str]


@dataclass(frozen=True)
class DirectoryTransaction:
    """A transaction on `directory`. Its state is on disk only, so a subprocess can commit it."""

    directory: Path

    @property
    def staging_directory(self) -> Path:
        """The root of the new files. It outlives a transaction that fails or is killed."""
        return self.directory / TRANSACTION_DIRECTORY / "staging"

    @property
    def _journal_path(self) -> Path:
        return self.directory / TRANSACTION_DIRECTORY / "journal.json"

    def create_staging_directory(self) -> None:
        """Create the staging directory, after which `is_pending` is true until a commit."""
        self.staging_directory.mkdir(parents=True, exist_ok=True)

    def is_pending(self) -> bool:
        """Return whether the latest transaction has not committed: it is open, failed or was killed."""
        journal = self._read_journal()
        return self.staging_directory.is_dir() if journal is None else not self._is_committed(journal)

    def list_staged_names(self) -> list[str]:
        """Return the relative paths of the staged files."""
        paths = [path for path in self.staging_directory.rglob("*") if path.is_file()]
        return sorted(path.relative_to(self.staging_directory).as_posix() for path in paths)

    def commit_files(self, old_names: Iterable[str], commit_name: str) -> None:
        """Replace the files or symlinks `old_names` with the staged files, which must overwrite no others.

        Args:
            commit_name: the staged top-level file that exists only while `directory` is complete.
        """
        existing_names = {
            name
            for name in old_names
            if (self.directory / name).is_file() or (self.directory / name).is_symlink()
        }
        journal = Journal(
            old_names=sorted(existing_names, key=lambda name: (name != commit_name, name)),
            new_names=sorted(self.list_staged_names(), key=lambda name: (name == commit_name, name)),
        )
        for name in existing_names.intersection(journal.new_names):
            shutil.copymode(self.directory / name, self.staging_directory / name)
        with open_atomic(self._journal_path, self.staging_directory / self._journal_path.name) as file:
            file.write(json.dumps(journal._asdict()).encode())

        for name in journal.old_names:
            (self.directory / name).replace(self._get_backup_path(name))
        *other_names, _ = journal.new_names
        for name in other_names:
            staged_path = self.staging_directory / name
            path = self.directory / name
            path.parent.mkdir(staged_path.parent.stat().st_mode, parents=True, exist_ok=True)
            shutil.move(staged_path, path)
        (self.staging_directory / commit_name).replace(self.directory / commit_name)

    def restore_consistency(self) -> None:
        """Delete the old files if the commit point was reached, and otherwise the new ones. Idempotent."""
        journal = self._read_journal()
        if journal is not None and self._is_committed(journal):
            for name in journal.old_names:
                self._get_backup_path(name).unlink(missing_ok=True)
            self._remove_empty_directories(journal.old_names)
            with suppress(FileNotFoundError):
                shutil.rmtree(self.staging_directory)
        elif journal is not None:
            self._restore_old_files(journal)
        self._journal_path.unlink(missing_ok=True)

        for path in list(self.staging_directory.glob("*")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def get_committed_path(self, name: str) -> Path:
        """Return the path of the file `name` as of the last commit. It may not exist. Writes nothing."""
        journal = self._read_journal()
        if journal is not None and not self._is_committed(journal) and self._is_displaced(name, journal):
            return self._get_backup_path(name)
        return self.directory / name

    def _restore_old_files(self, journal: Journal) -> None:
        for name in journal.new_names:
            if self._is_displaced(name, journal):
                (self.directory / name).unlink(missing_ok=True)
        for name in reversed(journal.old_names):
            if self._get_backup_path(name).exists():
                self._get_backup_path(name).replace(self.directory / name)
        self._remove_empty_directories(journal.new_names)

    def _is_displaced(self, name: str, journal: Journal) -> bool:
        """Return whether an uncommitted file may be at `name`, in place of an old file or of none."""
        if name in journal.old_names:
            return self._get_backup_path(name).exists()
        return name in journal.new_names

    def _is_committed(self, journal: Journal) -> bool:
        return not (self.staging_directory / journal.new_names[-1]).exists()

    def _read_journal(self) -> Journal | None:
        try:
            journal = Journal(**json.loads(self._journal_path.read_bytes()))
        except FileNotFoundError, NotADirectoryError:
            return None
        if not all(map(is_relative_name, journal.old_names + journal.new_names)):
            raise ValueError(f"{self._journal_path} lists a file outside {self.directory}. Delete it.")
        return journal

    def _get_backup_path(self, name: str) -> Path:
        path = self.directory / name
        return path.with_name(BACKUP_PREFIX + path.name)

    def _remove_empty_directories(self, names: list[str]) -> None:
        parents = {parent for name in names for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):
                (self.directory / parent).rmdir()


@contextmanager
def open_transaction(directory: Path, blocking: bool = False) -> Iterator[DirectoryTransaction]:
    """Lock `directory` and begin a transaction on it, which is rolled back unless the block commits it.

    Args:
        blocking: whether to wait for another process's transaction, instead of raising ValueError.
    """
    transaction = DirectoryTransaction(directory)
    lock_path = directory / TRANSACTION_DIRECTORY / "lock"
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=blocking)
    except Timeout:
        raise ValueError(
            f"Another run is writing to {directory}. Wait for it, or choose another output directory."
        ) from None
    with lock:
        try:
            transaction.restore_consistency()
            transaction.create_staging_directory()
            yield transaction
        finally:
            # If this fails, readers follow the journal, and the next transaction recovers.
            with suppress(OSError):
                transaction.restore_consistency()
                lock_path.unlink()
                lock_path.parent.rmdir()


def get_committed_path(path: Path) -> Path:
    """Return where to read `path`, a file in a transaction's directory or in one of its subdirectories."""
    for directory in path.absolute().parents[:2]:
        if (directory / TRANSACTION_DIRECTORY).is_dir():
            name = path.absolute().relative_to(directory).as_posix()
            return DirectoryTransaction(directory).get_committed_path(name)
    return path


def is_relative_name(name: str) -> bool:
    """Return whether the path `name` stays inside the directory that it is relative to.

    >>> [is_relative_name(name) for name in ("model/manifest.json", "../notes.txt", "/notes.txt")]
    [True, False, False]
    """
    return not Path(name).anchor and ".." not in Path(name).parts
