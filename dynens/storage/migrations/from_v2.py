"""The migration from format 2 (dynens 0.2.0) to format 3, which renamed classes and fields."""

import re
from typing import Any

from sklearn.base import BaseEstimator

from dynens.data.string_templates import PLAIN_TEMPLATE
from dynens.storage.directory import Json
from dynens.storage.migrations.renamed_v3 import CLASS_PATH_TAGS, RENAMED_FIELDS
from dynens.storage.registry import CLASS_PATHS, TAGS_BY_PATH, get_import_path, get_registry_tags

ADDED_COLUMN_FIELDS = {
    "timezone": None,
    "has_all_values": False,
    "is_encoded": True,
    "is_empty": False,
    "learner_format": None,
}
TIMEZONE_DTYPE_PATTERN = re.compile(r"(?:datetime64|timestamp)\[\w+, (?:tz=)?([\w/+:-]+)\].*")
VALUE_TYPES_BY_KIND = {
    "number": "floating",
    "integer": "integer",
    "boolean": "boolean",
    "date": "datetime64",
    "duration": "timedelta64",
    "category": "categorical",
}

# A text encoder of format 2 reads this many leading characters.
MAX_TEXT_LENGTH = 5000


def migrate_manifest(model_section: Json) -> None:
    """Update the class paths in the `types` lists, and merge the saved dtypes into the schema."""
    for entry in (model_section, *model_section["learners"]):
        entry["types"] = [_get_current_path(path) for path in entry["types"]]
    schema = model_section["schema"]
    dtype_specs = model_section["parts"].pop("types")
    if schema is not None:
        for key in ("features", "outputs"):
            schema[key] = [_rename_fields(["column"], column) | ADDED_COLUMN_FIELDS for column in schema[key]]
        for column, dtype_spec in zip(schema["features"], dtype_specs or ()):
            column |= _convert_dtype_spec(dtype_spec, column["kind"])
        schema |= {"frame_type": "pandas", "arrow_schema": None}
        schema |= {"join_keys": [], "prediction_columns": [], "target_copies": []}
        schema["score_class_indices"] = {}
        schema["layout"] = _rename_fields(["layout"], schema["layout"])
        model_section["schema"] = _rename_fields(["schema"], schema)


def _convert_dtype_spec(dtype_spec: str | list[Any] | None, kind: str) -> Json:
    """Return the fields of a `Column` for the name of a dtype, or for [categories, their dtype, ordered]."""
    _, dtype, is_ordered = (
        dtype_spec if isinstance(dtype_spec, list) else (None, dtype_spec or "category", False)
    )
    # Format 2 does not record whether an object column held strings.
    value_type = VALUE_TYPES_BY_KIND.get(kind, "mixed")
    if kind == "text" and dtype.startswith(("str", "large_str")):
        value_type = "string"
    timezone_match = TIMEZONE_DTYPE_PATTERN.fullmatch(dtype) if kind == "date" else None
    return {
        "timezone": timezone_match and timezone_match[1],
        "learner_format": {
            "dtype": dtype,
            "value_type": value_type,
            "template": PLAIN_TEMPLATE,
            "cells": [],
            "is_ordered": is_ordered,
            "is_prefit": False,
            "missing_value": None,
        },
    }


def migrate_skops_node(node: Json, files: dict[str, bytes]) -> None:
    """Update the path of a dynens class."""
    path = f"{node.get('__module__')}.{node.get('__class__')}"
    if path in CLASS_PATH_TAGS:
        node["__module__"], node["__class__"] = _get_current_path(path).rsplit(".", 1)


def migrate_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Add the fitted attributes that were optional in format 2, and rename the fields."""
    tags = get_registry_tags(cls)
    if not tags:
        return state
    # A model of 0.1.0 lacks these even after 0.2.0 has saved it again in format 2.
    if "encoder" in tags and "mean_" in state:
        state = {"durations_": (), "texts_": ()} | state
    if "encoded" in tags and "estimator_" in state:
        state = {"single_": False} | state
    if "words" in tags and "keys_" in state:
        state = {"head_length_": MAX_TEXT_LENGTH, "tail_length_": 0} | state
    if "member" in tags:
        state = {"is_parent_copy": False} | state
    if "precomputed" in tags:
        state = {"score_class_indices": {}} | state
    renamed_state = _rename_fields(tags, state)
    if issubclass(cls, BaseEstimator) and get_import_path(cls) not in TAGS_BY_PATH:
        return state | renamed_state  # the code of a user's subclass may read the old names
    return renamed_state


def _rename_fields(tags: list[str], state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with the renames of all `tags` applied simultaneously. Later tags take precedence."""
    new_names: dict[str, str] = {}
    for tag in tags:
        new_names |= RENAMED_FIELDS.get(tag, {})
    return {new_names.get(name, name): value for name, value in state.items()}


def _get_current_path(path: str) -> str:
    return CLASS_PATHS[CLASS_PATH_TAGS[path]] if path in CLASS_PATH_TAGS else path
