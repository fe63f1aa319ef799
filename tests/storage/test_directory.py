"""Saves are atomic, other directories are never overwritten, and corrupt files are detected."""

import os
import shutil

import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dynens import DynamicEnsembleClassifier, load
from dynens.storage.directory import SaveTransaction, check_destination
from tests.saved.make import FIXTURES_DIRECTORY
from tests.storage.helpers import check_round_trip, edit_manifest, fit_model, make_numeric_data, read_files


def raise_disk_full(*_):
    raise OSError("No space left on device")


def test_unserializable_learner_is_named_and_leaves_the_directory_unchanged(model_directory, tmp_path):
    class LocalClassifier(GaussianNB):
        pass

    original_files = read_files(model_directory)
    for learner in (make_pipeline(FunctionTransformer(lambda X: X), GaussianNB()), LocalClassifier()):
        model = fit_model([("valid", GaussianNB()), ("invalid", learner)])
        for directory in (model_directory, tmp_path / "new"):
            with pytest.raises(ValueError, match=r"Learner 'invalid' cannot be saved.*no lambda"):
                model.save(directory)
    with pytest.raises(NotFittedError):
        DynamicEnsembleClassifier().save(model_directory)

    assert read_files(model_directory) == original_files
    assert not (tmp_path / "new").exists()


def test_save_killed_at_any_point_leaves_a_complete_model(model_directory, tmp_path, monkeypatch):
    X, _ = make_numeric_data()
    old_predictions = load(model_directory).predict_proba(X).tolist()
    new_model = fit_model([LogisticRegression(), GaussianNB()])
    new_predictions = new_model.predict_proba(X).tolist()
    (model_directory / "notes.txt").write_text("user content")
    # Each snapshot is the directory as it would be if the process were killed before a system call.
    snapshots = []

    def wrap_with_snapshot(function):
        def call_with_snapshot(*args, **kwargs):
            snapshots.append(shutil.copytree(model_directory, tmp_path / str(len(snapshots))))
            return function(*args, **kwargs)

        return call_with_snapshot

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        new_model.save(model_directory)

    predictions = [load(snapshot).predict_proba(X).tolist() for snapshot in snapshots]
    commit_index = predictions.index(new_predictions)
    assert commit_index > 3
    assert predictions[:commit_index] == [old_predictions] * commit_index
    assert predictions[commit_index:] == [new_predictions] * (len(snapshots) - commit_index)

    # The next save removes the files of the killed one.
    last_uncommitted = snapshots[commit_index - 1]
    new_model.save(last_uncommitted)
    assert len(read_files(last_uncommitted)) == len(read_files(model_directory))
    assert (model_directory / "notes.txt").read_text() == "user content"


def test_full_disk_leaves_the_old_model(model_directory, monkeypatch):
    original_files = read_files(model_directory)
    monkeypatch.setattr(SaveTransaction, "commit", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit_model().save(model_directory)
    assert read_files(model_directory) == original_files


def test_user_manifest_in_an_emptied_model_directory_is_not_overwritten(model_directory):
    for path in model_directory.glob("[!.]*"):
        path.unlink()
    (model_directory / "manifest.json").write_text('{"name": "app"}')
    with pytest.raises(ValueError, match="not a dynens model"):
        fit_model().save(model_directory)
    assert (model_directory / "manifest.json").read_text() == '{"name": "app"}'


def test_killed_first_save_is_rejected_by_load_and_replaced_by_save(model_directory):
    (model_directory / "manifest.json").unlink()
    with pytest.raises(ValueError, match="incomplete"):
        load(model_directory)
    check_round_trip(fit_model(), model_directory, make_numeric_data()[0])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_released_model_can_be_replaced(release, is_truncated, tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / release / "members", tmp_path / "model")
    old_filenames = set(read_files(directory))
    if is_truncated:
        os.truncate(directory / "manifest.json", 100)

    check_round_trip(fit_model(), directory, make_numeric_data()[0])

    assert set(read_files(directory)) & old_filenames == {"manifest.json", "expected.json"}


def test_copy_without_hidden_files_loads(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert list(load(directory).learners_) == ["bayes"]


@pytest.mark.parametrize(
    "filename, text",
    [("thesis.tex", "user content"), ("manifest.json", '{"format": 1}'), ("manifest.json", "not JSON")],
)
def test_directory_of_user_files_is_not_overwritten(filename, text, tmp_path):
    (tmp_path / filename).write_text(text)
    for destination in (tmp_path, tmp_path / filename, tmp_path / filename / "model"):
        for function in (check_destination, fit_model().save):
            with pytest.raises(ValueError, match=r"not a dynens model|not a directory"):
                function(destination)
    assert read_files(tmp_path) == {filename: text.encode()}


@pytest.mark.parametrize("pattern", ["manifest.json", "*.skops", "*.safetensors"])
@pytest.mark.parametrize("corruption", ["truncated", "modified", "deleted"])
def test_corrupt_model_is_rejected_by_load_and_replaced_by_save(pattern, corruption, model_directory):
    path = next(model_directory.glob(pattern))
    content = bytearray(path.read_bytes())
    # In the manifest, changing a digit keeps the JSON valid.
    offset = content.rindex(b"1") if pattern == "manifest.json" else len(content) // 2
    if corruption == "deleted":
        path.unlink()
    elif corruption == "truncated":
        path.write_bytes(content[:offset])
    else:
        content[offset] ^= 0b11
        path.write_bytes(content)

    with pytest.raises(ValueError, match=r"damaged|incomplete") as error_info:
        load(model_directory)

    assert path.name in str(error_info.value)
    check_round_trip(fit_model(), model_directory, make_numeric_data()[0])


def test_newer_format_or_unknown_type_is_rejected(model_directory):
    edit_manifest(model_directory, lambda manifest: manifest["versions"].update(dynens="9.0"))
    edit_manifest(
        model_directory, lambda manifest: manifest["model"]["parts"]["fusion"].update(type="oracle")
    )
    with pytest.raises(ValueError, match=r"does not support the type 'oracle'.*dynens 9.0"):
        load(model_directory)

    edit_manifest(model_directory, lambda manifest: manifest.update(format=99))
    with pytest.raises(ValueError, match=r"format 99, which is newer.*dynens 9.0"):
        load(model_directory)
