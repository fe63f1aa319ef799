"""The saved format as one value, which is the state of an estimator inside a skops file.

The state holds a manifest and its arrays. Other libraries' objects and the user's classes remain objects, and
never become nested files or import paths, so the audit of the enclosing skops file covers all of them.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.model import FittedEnsemble
from dynens.storage.directory import FORMAT, Json, ModelLoadError
from dynens.storage.migrations import Migrator
from dynens.storage.model import ModelReader, ModelWriter, get_installed_versions
from dynens.storage.objects import substitute_stand_ins
from dynens.storage.params import get_portable_params
from dynens.storage.registry import get_import_path, import_object
from dynens.storage.serialization import Deserializer, Serializer


def dump_embedded_state(model: FittedEnsemble | None, config: EnsembleConfig) -> dict[str, Any]:
    """Return a state that skops can save. `model` is None if the estimator is not fitted."""
    files = _EmbeddedFiles()
    if model is None:
        serializer = Serializer({})
        # Prefit learners cannot be taken from a fitted pool here.
        params = get_portable_params(config) | {"learners": config.learners}
        section = {"settings": serializer.serialize_values(params), "learners": []}
        section |= files.add_objects("objects", serializer)
        section["arrays"] = files.add_file("arrays", "safetensors", safetensors.numpy.save(serializer.arrays))
    else:
        section = _EmbeddedWriter(files, model).write_model(config)
    manifest = {"format": FORMAT, "versions": get_installed_versions([]), "files": {}, "model": section}
    return {"manifest": json.dumps(manifest), "files": files.contents}


def load_embedded_state(state: dict[str, Any]) -> tuple[FittedEnsemble | None, dict[str, Any]]:
    """Return the model on the CPU, or None if it was not fitted, and the estimator's parameters."""
    manifest = json.loads(state["manifest"])
    if manifest["format"] > FORMAT:
        raise ModelLoadError(
            f"The estimator is in format {manifest['format']}, but this version reads up to {FORMAT}. "
            f"Upgrade to dynens {manifest['versions']['dynens']} or later."
        )
    reader = _EmbeddedReader(manifest, state["files"])
    if "parts" not in manifest["model"]:
        return None, reader.read_params()
    reader.migrator.migrate_manifest(manifest["model"])
    model, _, params = reader.read_model()
    return model, params


@dataclass
class _EmbeddedFiles:
    """The in-memory counterpart of a model's data files."""

    contents: dict[str, Any] = field(default_factory=dict)

    def add_file(self, stem: str, suffix: str, content: bytes) -> str:
        self.contents[stem] = content
        return stem

    def add_objects(self, stem: str, serializer: Serializer) -> Json:
        custom_classes = [import_object(path) for path in sorted(serializer.custom_paths)]
        self.contents[stem] = [substitute_stand_ins(serializer.objects), custom_classes]
        return {"objects": stem, "types": []}


class _EmbeddedWriter(ModelWriter):
    def __init__(self, files: _EmbeddedFiles, model: FittedEnsemble) -> None:
        super().__init__(files, model)  # type: ignore[arg-type]
        self.files = files

    def _write_objects(self, stem: str, serializer: Serializer) -> Json:
        return self.files.add_objects(stem, serializer)


class _EmbeddedReader(ModelReader):
    def __init__(self, manifest: Json, files: dict[str, Any]) -> None:
        super().__init__(Path(), manifest, set(), Migrator(manifest["format"]))
        self.files = files

    def read_params(self) -> dict[str, Any]:
        deserializer = self._create_deserializer(self.model_section, self._read_arrays())
        return deserializer.deserialize_values(self.model_section["settings"])

    def _read_arrays(self) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.files[self.model_section["arrays"]])

    def _create_deserializer(self, entry: Json, arrays: dict[str, np.ndarray]) -> Deserializer:
        objects, custom_classes = self.files[entry["objects"]]
        self.migrator.migrate_objects(objects)
        # Only a class is known to have passed the audit under its path: an instance can have any `__name__`.
        trusted_paths = [get_import_path(cls) for cls in custom_classes if isinstance(cls, type)]
        return Deserializer(arrays, objects, trusted_paths, self.migrator)
