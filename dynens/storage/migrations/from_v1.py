"""The migration from format 1 (dynens 0.1.0) to format 2 (dynens 0.2.0).

0.1.0 required scikit-learn >= 1.8 and SciPy >= 1.14, and 0.2.0 requires scikit-learn >= 1.10 and
SciPy >= 1.18. So only format 1 can hold the older libraries' objects. It can also hold the newer ones,
which every step here leaves unchanged.
"""

import json
from copy import deepcopy
from functools import cache
from inspect import Parameter, getattr_static, signature
from io import BytesIO
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.preprocessing import SplineTransformer
from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor

from dynens.storage.directory import Json
from dynens.storage.registry import get_registry_tags

# By registry tag, the fields that format 2 added, with the values that preserve a model's behavior.
# These are the names of format 2: later migrations rename them.
ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "boosting": {"rounds": 500},
    "classes": {"usual": None, "shares": None},
    "features": {"ranked": False},
    "gated": {"familiar": None, "sees_gaps": False},
    "precomputed": {"logits": [], "answering": {}, "labels": None, "widths": None},
    "scale": {"from_zero": False},
    "stack": {"span": None, "standing": None, "confusions": None},
}

# By scikit-learn class, the defaults of 1.8 or 1.9 for which 1.10 warns or raises an error in `fit`.
_LOGISTIC_DEFAULTS = {"dual": False, "intercept_scaling": 1}
RETIRED_DEFAULTS: dict[str, dict[str, Any]] = {
    "ElasticNetCV": {"alphas": "warn"},
    "GradientBoostingClassifier": {"criterion": "friedman_mse"},
    "GradientBoostingRegressor": {"criterion": "friedman_mse"},
    "HDBSCAN": {"copy": "warn"},
    "KBinsDiscretizer": {"quantile_method": "warn"},
    "LassoCV": {"alphas": "warn"},
    "LogisticRegression": {"C": 1, **_LOGISTIC_DEFAULTS},
    "LogisticRegressionCV": {
        "Cs": 10,
        "l1_ratios": "warn",
        "use_legacy_attributes": "warn",
        **_LOGISTIC_DEFAULTS,
    },
    "MDS": {"init": "warn", "n_init": "warn"},
    "MultiTaskElasticNetCV": {"alphas": "warn"},
    "MultiTaskLassoCV": {"alphas": "warn"},
    "NuSVC": {"probability": False},
    "SVC": {"probability": False},
    "TargetEncoder": {"shuffle": True, "random_state": None},
}

# The estimators that scikit-learn 1.10 removed, each with its replacement and that class's `loss`.
PASSIVE_AGGRESSIVE_MODULE = "sklearn.linear_model._passive_aggressive"
SGD_EQUIVALENTS = {
    "PassiveAggressiveClassifier": (SGDClassifier, "hinge"),
    "PassiveAggressiveRegressor": (SGDRegressor, "epsilon_insensitive"),
}

# scikit-learn 1.8 gave its Cython loss classes, which gradient boosting holds, an incomplete module name.
OLD_LOSS_MODULE = "_loss"
LOSS_MODULE = "sklearn._loss._loss"

# scikit-learn 1.10 added categorical splits to trees: a fourth constructor argument, a node field, and these.
CATEGORICAL_TREE_ATTRIBUTES = (
    "is_categorical_",
    "_categorical_encoder",
    "_preprocessor",
    "_categorical_counts",
)
N_OLD_TREE_ARGUMENTS = 3
NUMERIC_FEATURE = -1
LEAF_SPLIT_KIND = -1
THRESHOLD_SPLIT_KIND = 0


def migrate_manifest(model_section: Json) -> None:
    """Add the components and the schema fields that format 1 lacks, and update the `types` lists."""
    for entry in (model_section, *model_section["learners"]):
        entry["types"] = [_migrate_type_path(path) for path in entry["types"]]
    model_section["parts"] |= {"covering": None, "types": None}
    schema = model_section["schema"]
    if schema is not None:
        schema["layout"]["percent"] = None
        for column in (*schema["features"], *schema["outputs"]):
            column["years"] = None


def migrate_skops_node(node: Json, files: dict[str, bytes]) -> None:
    """Convert the objects that scikit-learn 1.10 and SciPy 1.18 cannot load."""
    loader = node.get("__loader__")
    if loader == "TreeNode" and len(node["__reduce__"]["args"]["content"]) == N_OLD_TREE_ARGUMENTS:
        _migrate_tree(node, files)
    elif node.get("__class__") == "BSpline" and node["content"]["__loader__"] == "DictNode":
        _migrate_spline(node)
    elif loader == "ObjectNode" and node["__module__"] == PASSIVE_AGGRESSIVE_MODULE:
        _migrate_passive_aggressive(node)
    elif node.get("__module__") == OLD_LOSS_MODULE:
        node["__module__"] = LOSS_MODULE


def migrate_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Add the attributes that dynens 0.2.0 and scikit-learn 1.10 added, and replace retired defaults."""
    for tag in get_registry_tags(cls):
        state = deepcopy(ADDED_FIELDS.get(tag, {})) | state
    if issubclass(cls, BaseEstimator):
        state = _migrate_estimator_state(cls, state)
    return state


def _migrate_type_path(path: str) -> str:
    module_name, _, name = path.rpartition(".")
    return f"{LOSS_MODULE}.{name}" if module_name == OLD_LOSS_MODULE else path


def _migrate_estimator_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    # A user's subclass is migrated as its nearest scikit-learn base class. Its own parameters stay as saved.
    sklearn_class = next(base for base in cls.__mro__ if base.__module__.startswith("sklearn."))
    defaults = {
        name: parameter.default
        for name, parameter in signature(sklearn_class).parameters.items()
        if parameter.default is not Parameter.empty
    }
    state = {name: default for name, default in defaults.items() if not hasattr(cls, name)} | state
    # A subclass with its own constructor has its own defaults.
    if getattr_static(cls, "__init__") is getattr_static(sklearn_class, "__init__"):
        for name, retired_default in RETIRED_DEFAULTS.get(sklearn_class.__name__, {}).items():
            is_scalar = name in defaults and isinstance(state[name], str | int | float | None)
            if is_scalar and state[name] == retired_default:
                state[name] = defaults[name]
    if issubclass(cls, BaseDecisionTree) and "tree_" in state:
        state = dict.fromkeys(CATEGORICAL_TREE_ATTRIBUTES) | state
    if issubclass(cls, SplineTransformer) and "bsplines_" in state:
        has_one_knot = np.array([np.ptp(spline.t) == 0 for spline in state["bsplines_"]])
        state.setdefault("_unique_knot_mask", has_one_knot)
    return state


def _migrate_tree(node: Json, files: dict[str, bytes]) -> None:
    """Mark every feature of a tree as numeric, and every split as a threshold split."""
    arguments = node["__reduce__"]["args"]["content"]
    state = node["content"]["content"]
    old_nodes = np.load(BytesIO(files[state["nodes"]["file"]]))
    new_nodes = np.zeros(len(old_nodes), _get_tree_node_dtype())
    new_nodes[list(old_nodes.dtype.names)] = old_nodes
    new_nodes["split_kind"] = np.where(old_nodes["left_child"] < 0, LEAF_SPLIT_KIND, THRESHOLD_SPLIT_KIND)
    state["nodes"] = _add_array(new_nodes, state["nodes"], files)
    n_features = int(arguments[0]["content"])
    arguments.append(_add_array(np.full(n_features, NUMERIC_FEATURE), state["nodes"], files))


@cache
def _get_tree_node_dtype() -> np.dtype:
    return DecisionTreeRegressor().fit([[0]], [0]).tree_.__getstate__()["nodes"].dtype


def _add_array(array: np.ndarray, template_node: Json, files: dict[str, bytes]) -> Json:
    """Add `array` to the archive's `files`, and return a copy of `template_node` that refers to it."""
    buffer = BytesIO()
    np.save(buffer, array)
    filename = f"migrated-{len(files)}.npy"
    files[filename] = buffer.getvalue()
    return template_node | {"file": filename, "__id__": filename}


def _migrate_spline(node: Json) -> None:
    """Convert a BSpline to the `_BSpline` that SciPy 1.18 wraps, which a SplineTransformer also accepts."""
    state = node["content"]
    node["__class__"] = "_BSpline"
    state["content"] = {
        name.lstrip("_"): value for name, value in state["content"].items() if name != "_asarray"
    }
    del state["key_types"]["content"][len(state["content"]) :]


def _migrate_passive_aggressive(node: Json) -> None:
    """Convert a passive-aggressive estimator to the SGD estimator that performs the same updates."""
    sgd_class, sgd_loss = SGD_EQUIVALENTS[node["__class__"]]
    node["__module__"] = sgd_class.__module__
    node["__class__"] = sgd_class.__name__
    state = node["content"]["content"]
    # The squared losses select the PA-II update, which SGD selects through `learning_rate`.
    is_squared_loss = json.loads(state["loss"]["content"]) != sgd_loss
    state["learning_rate"] = _make_string_node("pa2" if is_squared_loss else "pa1")
    state["loss"] = _make_string_node(sgd_loss)
    state["eta0"] = state.pop("C")
    del node["content"]["key_types"]["content"][len(state) :]


def _make_string_node(text: str) -> Json:
    return {
        "__class__": "str",
        "__module__": "builtins",
        "__loader__": "JsonNode",
        "content": json.dumps(text),
        "is_json": True,
    }
