"""Saving and loading a fitted ensemble with its configuration."""

import shlex
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dynens.data.schema import Schema
from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.model import FittedEnsemble
from dynens.pool.fitted_learner import BOOSTER_LIBRARIES, FittedLearner, Pool
from dynens.preprocessing.targets import LabelEncoding
from dynens.splits import is_prefit
from dynens.storage.directory import (
    Json,
    ModelLoadError,
    SaveTransaction,
    find_model_directory,
    open_save_transaction,
    read_data_file,
    read_manifest,
)
from dynens.storage.migrations import Migrator
from dynens.storage.migrations.unused_values import drop_unused_values
from dynens.storage.objects import dump_objects, load_objects
from dynens.storage.params import get_portable_params
from dynens.storage.probe import (
    are_outputs_close,
    compute_probe_outputs,
    compute_reference_outputs,
    make_probe_samples,
    make_probe_table,
)
from dynens.storage.registry import is_trusted_by_default, parse_trusted_paths
from dynens.storage.serialization import Deserializer, Serializer
from dynens.utils import VERSION
from dynens.utils.text import format_exception

# The libraries whose versions the manifest records. A booster's is recorded only if the model uses it.
REQUIRED_LIBRARIES = ("scikit-learn", "numpy", "scipy", "pandas", "torch", "safetensors", "skops")
# Another version of these does not trigger the probe check of the learners.
UNCHECKED_LIBRARIES = ("torch", "safetensors")

NON_LEARNER_COMPONENTS = "The method, a parameter or a label"
SAVE_REMEDY = "Use functions and classes that can be imported by name: no lambda and no local definition."


def save_model(model: FittedEnsemble, config: EnsembleConfig, directory: str | Path) -> None:
    """Save `model` to a new or empty `directory`, or atomically replace the model in it."""
    with open_save_transaction(directory) as transaction:
        model_section = ModelWriter(transaction, model).write_model(config)
        versions = get_installed_versions(_get_type_owners(model_section))
        manifest = transaction.build_manifest(versions, model_section)
        # Load the new files before they replace the old model.
        ModelReader(transaction.directory, manifest, set(), Migrator(), is_saving=True).read_model()
        transaction.commit(manifest)


def load_model(
    directory: str | Path, trusted: Iterable[Any] | None
) -> tuple[FittedEnsemble, str, dict[str, Any]]:
    """Return the saved model on the CPU, its task, and the arguments for the estimator's constructor."""
    trusted_paths = parse_trusted_paths(trusted)
    directory = find_model_directory(directory)
    manifest = read_manifest(directory)
    migrator = Migrator(manifest["format"])
    migrator.migrate_manifest(manifest["model"])
    _check_trust(_get_type_owners(manifest["model"]), trusted_paths)
    return ModelReader(directory, manifest, trusted_paths, migrator).read_model()


class ModelWriter:
    """Writes the data files of a model, and builds the `model` section of its manifest."""

    def __init__(self, transaction: SaveTransaction, model: FittedEnsemble) -> None:
        self.transaction = transaction
        self.model = model
        self.arrays: dict[str, np.ndarray] = {}

    def write_model(self, config: EnsembleConfig) -> Json:
        model = self.model
        learner_entries = self._write_learners(model.pool) if isinstance(model.pool, Pool) else []
        # These keys are part of the saved format.
        components = {
            "columns": model.columns,
            "shape": model.sample_shape,
            "target": model.target,
            "threshold": model.threshold,
            "encoder": model.encoder,
            "fusion": model.fusion,
            "covering": model.conformal,
            "precomputed": None if isinstance(model.pool, Pool) else model.pool,
        }
        with _wrap_errors(f"{NON_LEARNER_COMPONENTS} cannot be saved", SAVE_REMEDY):
            serializer = Serializer(self.arrays)
            entry = {
                "settings": serializer.serialize_values(get_portable_params(config)),
                "parts": serializer.serialize_values(components),
            }
            entry |= self._write_objects("objects", serializer)
        return {
            "task": config.task,
            **entry,
            "schema": None if model.schema is None else model.schema.to_dict(),
            "learners": learner_entries,
            "arrays": self.transaction.add_file("arrays", "safetensors", safetensors.numpy.save(self.arrays)),
        }

    def _write_learners(self, pool: Pool) -> list[Json]:
        """Write one skops file per learner, so that only one serialized learner is in memory at a time."""
        X_probe = make_probe_table(self.model)
        entries = []
        for index, learner in enumerate(pool.learners):
            with _wrap_errors(f"Learner {learner.name!r} cannot be saved", SAVE_REMEDY):
                serializer = Serializer(self.arrays)
                probe = serializer.serialize(compute_reference_outputs(learner, X_probe, pool.n_classes))
                entry = {"name": learner.name, "learner": serializer.serialize(learner), "probe": probe}
                entries.append(entry | self._write_objects(f"learner-{index}", serializer))
        return entries

    def _write_objects(self, stem: str, serializer: Serializer) -> Json:
        """Write the serializer's objects, if any. Return the filename and the types that loading imports."""
        if not serializer.objects:
            return {"objects": None, "types": sorted(serializer.custom_paths)}
        content, skops_paths = dump_objects(serializer.objects)
        filename = self.transaction.add_file(stem, "skops", content)
        return {"objects": filename, "types": sorted({*skops_paths, *serializer.custom_paths})}


class ModelReader:
    """Builds a model from a migrated manifest. It imports the listed types, so check their trust first."""

    def __init__(
        self,
        directory: Path,
        manifest: Json,
        trusted_paths: set[str],
        migrator: Migrator,
        is_saving: bool = False,
    ) -> None:
        self.directory = directory
        self.checksums = manifest["files"]
        self.model_section = manifest["model"]
        self.trusted_paths = trusted_paths
        self.migrator = migrator
        self.is_saving = is_saving
        self.version_changes = _format_version_changes(
            manifest["versions"], _get_type_owners(self.model_section)
        )

    def read_model(self) -> tuple[FittedEnsemble, str, dict[str, Any]]:
        section = self.model_section
        arrays = self._read_arrays()
        learners: list[FittedLearner] = []
        reference_outputs: list[np.ndarray | None] = []
        for entry in section["learners"]:
            with self._wrap_component_errors(f"Learner {entry['name']!r}"):
                deserializer = self._create_deserializer(entry, arrays)
                learners.append(deserializer.deserialize(entry["learner"]))
                reference_outputs.append(deserializer.deserialize(entry["probe"]))
        with self._wrap_component_errors(NON_LEARNER_COMPONENTS):
            deserializer = self._create_deserializer(section, arrays)
            params = deserializer.deserialize_values(section["settings"])
            components = deserializer.deserialize_values(section["parts"])

        target = components["target"]
        n_classes = len(target.labels) if isinstance(target, LabelEncoding) else 0
        model = FittedEnsemble(
            pool=components["precomputed"] or Pool(learners, n_classes),
            encoder=components["encoder"],
            target=target,
            columns=components["columns"],
            sample_shape=components["shape"],
            schema=None if section["schema"] is None else Schema.from_dict(section["schema"]),
            fusion=components["fusion"],
            threshold=components["threshold"],
            conformal=components["covering"],
        )
        model.fusion.eval()
        if learners and (self.is_saving or self.version_changes):
            # In older formats, the learners received the probe samples without any conversion.
            X_probe = make_probe_samples(model) if self.migrator.migrations else make_probe_table(model)
            self._check_learner_outputs(learners, reference_outputs, X_probe, n_classes)
        # This must follow the check, because the probe samples depend on the schema's values.
        if self.migrator.migrations and model.schema is not None:
            model.schema = drop_unused_values(model.schema, model)
        if learners and is_prefit(params["cv"]):
            params["learners"] = [(learner.name, learner.estimator) for learner in learners]
        return model, section["task"], params

    def _read_arrays(self) -> dict[str, np.ndarray]:
        content = read_data_file(self.directory, self.model_section["arrays"], self.checksums)
        return safetensors.numpy.load(content)

    def _create_deserializer(self, entry: Json, arrays: dict[str, np.ndarray]) -> Deserializer:
        def check_paths(paths: list[str]) -> None:
            _check_trust(dict.fromkeys(paths, _describe_entry(entry)), self.trusted_paths)

        objects = []
        if entry["objects"]:
            content = read_data_file(self.directory, entry["objects"], self.checksums)
            objects = load_objects(content, entry["types"], check_paths, self.migrator)
        return Deserializer(arrays, objects, entry["types"], self.migrator)

    def _check_learner_outputs(
        self,
        learners: list[FittedLearner],
        reference_outputs: list[np.ndarray | None],
        X_probe: Any,
        n_classes: int,
    ) -> None:
        unchecked_names = []
        for learner, expected in zip(learners, reference_outputs):
            if expected is None:
                unchecked_names.append(learner.name)
                continue
            with self._wrap_component_errors(f"Learner {learner.name!r}"):
                if not are_outputs_close(compute_probe_outputs(learner, X_probe, n_classes), expected):
                    raise ValueError("its outputs change after loading")
        if unchecked_names and not self.is_saving:
            # The stack level is that of the caller of `dynens.load`.
            warnings.warn(
                f"The learners {unchecked_names} were saved with {self.version_changes}. "
                "Check their predictions.",
                stacklevel=5,
            )

    def _wrap_component_errors(self, component: str) -> AbstractContextManager[None]:
        if self.is_saving:
            return _wrap_errors(f"{component} cannot be saved", SAVE_REMEDY)
        if self.version_changes:
            remedy = f"It was saved with {self.version_changes}. Install the saved versions, or retrain it."
        else:
            remedy = "If it is a custom class, make its module importable (PYTHONPATH)."
        return _wrap_errors(f"{component} cannot be loaded", remedy)


@contextmanager
def _wrap_errors(problem: str, remedy: str) -> Iterator[None]:
    """Convert any exception to a ValueError with a remedy, since third-party classes can raise any type."""
    try:
        yield
    except ModelLoadError, OSError, MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{problem} ({format_exception(error.__cause__ or error)}). {remedy}") from error


def _get_type_owners(model_section: Json) -> dict[str, str]:
    """Return the path of each type that loading imports, with a description of the component that has it."""
    entries = (model_section, *model_section["learners"])
    return {path: _describe_entry(entry) for entry in entries for path in entry["types"]}


def _describe_entry(entry: Json) -> str:
    return f"learner {entry['name']!r}" if "name" in entry else "the method or the parameters"


def _check_trust(type_owners: dict[str, str], trusted_paths: set[str]) -> None:
    untrusted_paths = sorted(
        path for path in type_owners if path not in trusted_paths and not is_trusted_by_default(path)
    )
    if untrusted_paths:
        usages = ", ".join(f"{path!r} in {type_owners[path]}" for path in untrusted_paths)
        flags = shlex.join(f"--trust={path}" for path in untrusted_paths)
        raise ModelLoadError(
            f"The model uses {usages}. Loading would import that code and run it. If you trust it, "
            f"pass trusted={untrusted_paths} to load, or add {flags} to the command."
        )


def get_installed_versions(type_paths: Iterable[str]) -> dict[str, str]:
    versions = {"dynens": VERSION} | {library: version(library) for library in REQUIRED_LIBRARIES}
    for library in BOOSTER_LIBRARIES:
        if any(path.startswith(f"{library}.") for path in type_paths):
            # A missing booster is reported when its learner fails to load.
            with suppress(ImportError):
                versions[library] = import_module(library).__version__
    return versions


def _format_version_changes(saved_versions: dict[str, str], type_paths: Iterable[str]) -> str:
    """List the libraries whose installed version is not the saved one. Return "" if there are none."""
    installed_versions = get_installed_versions(type_paths)
    return ", ".join(
        f"{library} {saved_version} (now {installed_versions.get(library, 'not installed')})"
        for library, saved_version in saved_versions.items()
        if saved_version != installed_versions.get(library) and library not in UNCHECKED_LIBRARIES
    )
