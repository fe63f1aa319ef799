"""Migrations of saved models, keyed by format version.

To change what is saved, increment `FORMAT` in directory.py, add a module `from_v<previous format>`, and add
it to `MIGRATION_INDEX`. The installed library versions never decide whether a migration runs.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from types import FunctionType, MethodType, ModuleType
from typing import Any
from zipfile import ZipFile

import numpy as np

from dynens.storage.directory import FORMAT, Json
from dynens.storage.migrations import from_v1, from_v2

SKOPS_SCHEMA_FILENAME = "schema.json"


@dataclass(frozen=True)
class Migration:
    """The conversion of a saved model from one format to the next.

    Attributes:
        migrate_manifest: edits the manifest's `model` section in place, before anything is imported.
        migrate_skops_node: edits one node of a skops file's schema in place, before the file is loaded.
            It also receives the archive's files by name, and may add to them.
        migrate_state: returns the migrated attributes of an object, given its class and its saved
            attributes. It is applied to the objects of both the manifest and the skops files.
    """

    migrate_manifest: Callable[[Json], None]
    migrate_skops_node: Callable[[Json, dict[str, bytes]], None]
    migrate_state: Callable[[type, dict[str, Any]], dict[str, Any]]


# Each key is the format that the migration converts from.
MIGRATION_INDEX = {
    1: Migration(from_v1.migrate_manifest, from_v1.migrate_skops_node, from_v1.migrate_state),
    2: Migration(from_v2.migrate_manifest, from_v2.migrate_skops_node, from_v2.migrate_state),
}


class Migrator:
    """Applies, in order, every migration between `saved_format` and the current format."""

    def __init__(self, saved_format: int = FORMAT) -> None:
        self.migrations = [MIGRATION_INDEX[version] for version in range(saved_format, FORMAT)]

    def migrate_manifest(self, model_section: Json) -> None:
        for migration in self.migrations:
            migration.migrate_manifest(model_section)

    def migrate_state(self, cls: type, state: dict[str, Any]) -> dict[str, Any]:
        for migration in self.migrations:
            state = migration.migrate_state(cls, state)
        return state

    def migrate_skops_file(self, content: bytes) -> bytes:
        """Return the skops archive `content` with every node of its schema migrated."""
        if not self.migrations:
            return content
        with ZipFile(BytesIO(content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}

        def migrate_node(node: Json) -> Json:
            for migration in self.migrations:
                migration.migrate_skops_node(node, files)
            return node

        schema = json.loads(files[SKOPS_SCHEMA_FILENAME], object_hook=migrate_node)
        files[SKOPS_SCHEMA_FILENAME] = json.dumps(schema).encode()
        buffer = BytesIO()
        with ZipFile(buffer, "w") as archive:
            for name, file_content in files.items():
                archive.writestr(name, file_content)
        return buffer.getvalue()

    def migrate_objects(self, objects: list[Any]) -> None:
        """Migrate, in place, the attributes of every object that was loaded from a skops file."""
        if not self.migrations:
            return
        for instance in list(iter_instances(objects)):
            state = self.migrate_state(type(instance), vars(instance))
            if state is not vars(instance):
                vars(instance).clear()
                vars(instance).update(state)


def iter_instances(root: Any) -> Iterator[Any]:
    """Yield, once each, the objects with a `__dict__` that are reachable from `root`."""
    visited_ids = set()
    stack = [root]
    while stack:
        value = stack.pop()
        if id(value) in visited_ids or isinstance(value, type | ModuleType | FunctionType):
            continue
        visited_ids.add(id(value))
        if isinstance(value, MethodType):
            stack.append(value.__self__)
            continue
        stack.extend(_get_elements(value))
        if hasattr(value, "__dict__"):
            stack.extend(vars(value).values())
            yield value


def _get_elements(value: Any) -> list[Any]:
    """Return the objects that `value` references other than through its `__dict__`."""
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return []
