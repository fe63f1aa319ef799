"""The transaction of a run: which files of the previous run it replaces, and which it preserves."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from dynens.runs import files
from dynens.runs.ownership import check_overwrite, is_owned, list_run_files
from dynens.storage.directory import MANIFEST_FILENAME, MODEL_DIRECTORY, check_destination, list_model_files
from dynens.utils.files import open_atomic
from dynens.utils.transaction import DirectoryTransaction, open_transaction


@contextmanager
def open_run_transaction(run_directory: Path, blocking: bool = False) -> Iterator[DirectoryTransaction]:
    """Begin a run's transaction, and delete the error files of an earlier attempt."""
    with open_transaction(run_directory, blocking) as transaction:
        existing_names = [name for name in files.FAILURE_FILES if (run_directory / name).exists()]
        for name in [name for name in existing_names if is_owned(run_directory, name)]:
            (run_directory / name).unlink(missing_ok=True)
        yield transaction


def check_run_directory(run_directory: Path) -> None:
    """Raise ValueError if the results cannot be written, or would overwrite a file of the user's."""
    model_directory = run_directory / MODEL_DIRECTORY
    # After a run without a model, only the user's files are left in model/.
    has_no_model = model_directory.is_dir() and not (model_directory / MANIFEST_FILENAME).exists()
    if not (has_no_model and files.read_run_record(run_directory)):
        check_destination(model_directory)
    check_overwrite(run_directory, files.RESULT_FILES)


def stage_previous_model(transaction: DirectoryTransaction) -> Path | None:
    """Stage a copy of the run directory's model under an unused name. Return its path after the commit."""
    model_directory = transaction.directory / MODEL_DIRECTORY
    if not (model_directory / MANIFEST_FILENAME).is_file():
        return None
    names = (f"{files.PREVIOUS_MODEL_PREFIX}{number}" for number in count(1))
    name = next(name for name in names if not (transaction.directory / name).exists())
    staged_directory = transaction.staging_directory / name
    staged_directory.mkdir(model_directory.stat().st_mode)
    for path in list_model_files(model_directory):
        with path.open("rb") as source, open_atomic(staged_directory / path.name) as destination:
            shutil.copyfileobj(source, destination)
        shutil.copymode(path, staged_directory / path.name)
    return transaction.directory / name


def commit_run(transaction: DirectoryTransaction) -> None:
    """Replace every file of the previous run with the staged files."""
    run_directory = transaction.directory
    model_directory = run_directory / MODEL_DIRECTORY
    model_paths = list_model_files(model_directory) if model_directory.is_dir() else []
    model_names = {f"{MODEL_DIRECTORY}/{path.name}" for path in model_paths}
    other_names = set(transaction.list_staged_names()) - model_names
    check_overwrite(run_directory, other_names)
    has_new_model = (transaction.staging_directory / MODEL_DIRECTORY / MANIFEST_FILENAME).exists()
    if model_names and model_directory.is_symlink() and not has_new_model:
        # Other paths may refer to the link's target, so only the link is removed.
        model_names = {MODEL_DIRECTORY}
    transaction.commit_files({*list_run_files(run_directory), *model_names, *other_names}, files.METRICS_FILE)
