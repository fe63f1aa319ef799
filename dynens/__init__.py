"""dynens fuses several models row by row: it learns where each one is good, and weights it there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dynens.utils import VERSION

if TYPE_CHECKING:
    from dynens.estimators import DynamicEnsembleClassifier, DynamicEnsembleRegressor, load
    from dynens.neighbors import knn
    from dynens.runs.evaluate import evaluate

__version__ = VERSION
__all__ = ["DynamicEnsembleClassifier", "DynamicEnsembleRegressor", "evaluate", "knn", "load"]

_MODULE_BY_NAME = {
    "DynamicEnsembleClassifier": "dynens.estimators",
    "DynamicEnsembleRegressor": "dynens.estimators",
    "evaluate": "dynens.runs.evaluate",
    "knn": "dynens.neighbors",
    "load": "dynens.estimators",
}


def __getattr__(name: str) -> Any:
    """Import a public name or a method's class on first use, so that `import dynens` is fast."""
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    if name[0].isupper():
        for method_class in import_module("dynens.fusion").METHODS.values():
            if method_class.__name__ == name:
                return method_class
    raise AttributeError(f"module 'dynens' has no attribute {name!r}")
