"""Serialization of values to JSON.

Numbers, strings and lists are written as they are, and any other value as a JSON object with a `type`.
Large arrays and tensors go to a shared table, and other libraries' objects to a list that skops saves.
The JSON holds their keys and indices.
"""

import math
from dataclasses import dataclass, field, fields
from inspect import signature
from typing import Any

import numpy as np
import torch
from sklearn import model_selection
from torch import Tensor, nn

from dynens.fusion import METHODS, Fitted, Method
from dynens.storage.directory import Json
from dynens.storage.migrations import Migrator
from dynens.storage.registry import (
    CLASS_PATHS,
    LEARNERS,
    TAGS_BY_PATH,
    UNFITTED_ESTIMATOR_MODULES,
    get_import_path,
    import_object,
)

# A numeric array with at most this many elements is written in the JSON itself.
MAX_INLINE_ARRAY_SIZE = 32
# The scikit-learn splitters that their constructor parameters fully describe.
SPLITTER_NAMES = (
    "GroupKFold",
    "GroupShuffleSplit",
    "KFold",
    "LeaveOneGroupOut",
    "LeaveOneOut",
    "ShuffleSplit",
    "StratifiedGroupKFold",
    "StratifiedKFold",
    "StratifiedShuffleSplit",
    "TimeSeriesSplit",
)


@dataclass
class Serializer:
    """Converts values to JSON, and collects what JSON cannot hold.

    Attributes:
        arrays: the large arrays and tensors, by key.
        objects: the values that skops must save.
        custom_paths: the import paths of the user's own methods and modules.
    """

    arrays: dict[str, np.ndarray]
    objects: list[Any] = field(default_factory=list)
    custom_paths: set[str] = field(default_factory=set)

    def serialize(self, value: Any) -> Any:
        """Return the JSON representation of `value`.

        >>> Serializer({}).serialize([1.5, ("a", None)])
        [1.5, {'type': 'tuple', 'items': ['a', None]}]
        """
        cls = type(value)
        if value is None or cls in (str, int, bool):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"type": "float", "text": str(value)}
        if cls is list:
            return [self.serialize(item) for item in value]
        if cls in (tuple, torch.Size):
            return {"type": "tuple", "items": self.serialize(list(value))}
        if cls is nn.ModuleList:
            return {"type": "modules", "items": self.serialize(list(value))}
        if cls is dict:
            keys = self.serialize(list(value))
            return {"type": "dict", "keys": keys, "items": self.serialize(list(value.values()))}
        if isinstance(value, np.generic):
            return self._serialize_inline_array(np.asarray(value)) | {"type": "scalar"}
        if cls is np.ndarray and value.dtype.kind in "biuf" and value.size > MAX_INLINE_ARRAY_SIZE:
            return {"type": "array", "key": self._store_array(value)}
        if cls is np.ndarray and value.dtype.kind in "biufUOMm":
            return self._serialize_inline_array(value)
        if isinstance(value, Tensor):
            return self._serialize_tensor(value)
        return self._serialize_instance(value)

    def serialize_values(self, values: dict[str, Any]) -> Json:
        return {name: self.serialize(value) for name, value in values.items()}

    def _serialize_inline_array(self, array: np.ndarray) -> Json:
        is_temporal = array.dtype.kind in "Mm"
        elements = (array.astype(np.int64) if is_temporal else array).ravel().tolist()
        items = self.serialize(elements)
        return {"type": "array", "dtype": array.dtype.str, "shape": array.shape, "items": items}

    def _store_array(self, array: np.ndarray) -> str:
        """Add `array` to the shared table and return its key."""
        key = str(len(self.arrays))
        self.arrays[key] = np.asarray(array, order="C")
        return key

    def _serialize_tensor(self, tensor: Tensor) -> Json:
        # The memory layout is preserved, because the rounding of a matrix product depends on it.
        axis_order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        values = tensor.detach().cpu().permute(axis_order)
        dtype = values.numpy().dtype.str
        # Modules are fitted in float32 and then cast to float64, so this is usually lossless.
        if values.dtype == torch.float64 and (values.float() == values).all():
            values = values.float()
        tag = "parameter" if isinstance(tensor, nn.Parameter) else "tensor"
        return {"type": tag, "key": self._store_array(values.numpy()), "dtype": dtype, "order": axis_order}

    def _serialize_instance(self, value: Any) -> Json:
        cls = type(value)
        path = get_import_path(cls)
        if cls in METHODS.values():
            name = next(name for name in METHODS if METHODS[name] is cls)
            return {"type": "method", "name": name, "fields": self._serialize_fields(value)}
        if is_serializable_splitter(value):
            return {"type": "splitter", "name": cls.__name__, "fields": self._serialize_fields(value)}
        if _is_unfitted_estimator(value):
            params = self.serialize_values(_get_non_default_params(value))
            return {"type": "unfitted", "name": cls.__name__, "fields": params}
        if path in TAGS_BY_PATH:
            return {"type": TAGS_BY_PATH[path], "fields": self._serialize_fields(value)}
        if isinstance(value, Method | Fitted):
            self.custom_paths.add(path)
            return {"type": "custom", "name": path, "fields": self._serialize_fields(value)}
        self.objects.append(value)
        return {"type": "object", "at": len(self.objects) - 1}

    def _serialize_fields(self, value: Any) -> Json:
        if get_import_path(type(value)) in LEARNERS.values():
            names = list(vars(value))
        elif isinstance(value, Method):
            names = list(value.get_params(deep=False))
        elif is_serializable_splitter(value):
            names = list(signature(type(value)).parameters)
        else:
            names = [dataclass_field.name for dataclass_field in fields(value)]
        state = {name: getattr(value, name) for name in names}
        if isinstance(value, Fitted):
            _check_module_fields(value, state)
        return self.serialize_values(state)


@dataclass
class Deserializer:
    """The inverse of `Serializer`.

    Attributes:
        trusted_paths: the only custom classes that may be imported.
        migrator: converts the fields of each object from the saved format.
    """

    arrays: dict[str, np.ndarray]
    objects: list[Any]
    trusted_paths: list[str]
    migrator: Migrator

    def deserialize(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.deserialize(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "float":
                return float(node["text"])
            case "tuple":
                return tuple(self.deserialize(node["items"]))
            case "modules":
                return nn.ModuleList(self.deserialize(node["items"]))
            case "dict":
                return dict(zip(self.deserialize(node["keys"]), self.deserialize(node["items"])))
            case "scalar":
                return self._deserialize_array(node)[()]
            case "array":
                return self._deserialize_array(node)
            case "tensor":
                return self._deserialize_tensor(node)
            case "parameter":
                return nn.Parameter(self._deserialize_tensor(node), requires_grad=False)
            case "object":
                return self.objects[node["at"]]
        return self._deserialize_instance(node)

    def deserialize_values(self, nodes: Json) -> dict[str, Any]:
        return {name: self.deserialize(node) for name, node in nodes.items()}

    def _deserialize_array(self, node: Json) -> np.ndarray:
        if "key" in node:
            return self.arrays[node["key"]].copy()
        items = self.deserialize(node["items"])
        dtype = np.dtype(node["dtype"])
        values = np.fromiter(items, object, len(items)) if dtype.kind == "O" else np.array(items, dtype)
        return values.reshape(node["shape"])

    def _deserialize_tensor(self, node: Json) -> Tensor:
        values = self.arrays[node["key"]].astype(node["dtype"], copy=False)
        return torch.tensor(values, device="cpu").permute(np.argsort(node["order"]).tolist())

    def _deserialize_instance(self, node: Json) -> Any:
        cls = self._resolve_class(node)
        state = self.migrator.migrate_state(cls, self.deserialize_values(node["fields"]))
        if node["type"] not in LEARNERS:
            return cls(**state)
        # A learner's state is its whole `__dict__`, with both parameters and fitted attributes.
        learner = object.__new__(cls)
        vars(learner).update(state)
        return learner

    def _resolve_class(self, node: Json) -> Any:
        tag = node["type"]
        name = node.get("name")
        if tag in CLASS_PATHS:
            return import_object(CLASS_PATHS[tag])
        if tag == "method" and name in METHODS:
            return METHODS[name]
        if tag == "splitter" and name in SPLITTER_NAMES:
            return getattr(model_selection, name)
        if tag == "unfitted" and name in UNFITTED_ESTIMATOR_MODULES:
            return _import_unfitted_class(name)
        if tag == "custom" and name in self.trusted_paths:
            cls = import_object(name)
            if issubclass(cls, Method | Fitted):
                return cls
        raise TypeError(f"this version of dynens does not support the type {name or tag!r}")


def is_serializable_splitter(value: Any) -> bool:
    """Return whether the type of `value` is exactly one of `SPLITTER_NAMES`, and not a subclass."""
    name = type(value).__name__
    return name in SPLITTER_NAMES and type(value) is getattr(model_selection, name)


def _import_unfitted_class(name: str) -> Any:
    return import_object(f"{UNFITTED_ESTIMATOR_MODULES[name]}.{name}")


def _is_unfitted_estimator(value: Any) -> bool:
    """Return whether `value` is in `UNFITTED_ESTIMATOR_MODULES`, and has no state but its parameters."""
    cls = type(value)
    if cls.__name__ not in UNFITTED_ESTIMATOR_MODULES or cls is not _import_unfitted_class(cls.__name__):
        return False
    return vars(value).keys() == vars(cls(**value.get_params(deep=False))).keys()


def _get_non_default_params(estimator: Any) -> dict[str, Any]:
    """Omit the default values, some of which a later scikit-learn version may reject."""
    defaults = type(estimator)().get_params(deep=False)
    return {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if type(value) is not type(defaults[name]) or value != defaults[name]
    }


def _check_module_fields(module: Fitted, state: dict[str, Any]) -> None:
    """Raise TypeError if `module` has a tensor or a submodule that its fields, `state`, would not restore."""
    class_name = type(module).__name__
    for name, child in module.named_children():
        submodules = list(child) if isinstance(child, nn.ModuleList) else [child]
        for submodule in submodules:
            if not isinstance(submodule, Fitted | nn.ModuleList):
                raise TypeError(
                    f"{class_name}.{name} is a {type(submodule).__name__}; make it a `Fitted`, "
                    "with its tensors as fields"
                )
    restored_state = type(module)(**state).state_dict()
    for name in module.state_dict():
        if name not in restored_state:
            raise TypeError(f"{class_name}.{name} is not declared as a field")
