"""Validation and encoding of the target, and matching of a learner's classes to the target's."""

from typing import Any

import numpy as np
import pandas as pd

from dynens.utils.introspection import requires_library
from dynens.validation.column_types import as_array

# With at least this many samples, a class target with a larger fraction of distinct values is rejected.
MIN_SAMPLES_FOR_CLASS_CHECK = 30
MAX_CLASSES_PER_SAMPLE = 0.9


def as_1d_array(y: Any) -> np.ndarray:
    """Convert the target to an (n,) array."""
    # Imported lazily, so that the CLI reports an invalid file without waiting for scikit-learn to load.
    from sklearn.utils.validation import column_or_1d

    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    values = np.array(y, dtype=object) if isinstance(y, list | tuple) else as_array(y)
    return column_or_1d(values, warn=True)


def encode_target(y: Any, task: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Validate `y`. Return class indices and the sorted classes; in regression, float64 values and None."""
    y = as_1d_array(y)
    if len(y) < 2:
        raise ValueError(f"There are too few rows: n_samples={len(y)}. Fusion needs at least a few dozen.")
    n_missing = pd.isna(y).sum()
    if n_missing:
        raise ValueError(f"y is NaN or missing on {n_missing} rows. Drop those rows.")
    if y.dtype == object:
        if pd.api.types.infer_dtype(y) in ("mixed", "mixed-integer"):
            raise ValueError(
                "Unknown label type: y mixes strings and other values. Convert it with y.astype(str)."
            )
        if not isinstance(y[0], str):
            y = np.array(y.tolist())
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise ValueError("y contains infinity. Drop those rows.")
    if task != "regression":
        return _encode_classes(y)
    try:
        return y.astype(float), None
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A regression target must be numeric ({error}). For class labels, use classification."
        ) from None


def _encode_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.dtype.kind == "f" and (y != y.round()).any():
        raise ValueError("Unknown label type: continuous. Use regression, or pass the classes as strings.")
    classes = np.sort(pd.unique(y)).astype(y.dtype)
    if len(y) >= MIN_SAMPLES_FOR_CLASS_CHECK and len(classes) > MAX_CLASSES_PER_SAMPLE * len(y):
        raise ValueError(
            f"y has {len(classes):,} classes on {len(y):,} rows, so it looks like an ID or a continuous "
            "target. Check the target, or use regression."
        )
    return pd.Index(classes).get_indexer(y).astype(np.int64), classes


def requires_encoded_labels(learner: Any) -> bool:
    """Return whether `learner` accepts only the labels 0, 1, 2, ..., as XGBoost and torch models do.

    Other learners are fitted on the original labels, to which their `class_weight` may refer.
    """
    return requires_library(learner, "xgboost") or requires_library(learner, "torch")


def get_class_indices(name: str, learner: Any, classes: np.ndarray) -> np.ndarray:
    """Return the index in `classes` of each of the fitted learner's `classes_`."""
    learner_classes = _get_learner_classes(learner) or classes.tolist()
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    # CatBoost converts True to "True".
    index_by_label = {str(label): index for label, index in index_by_label.items()} | index_by_label
    if all(label in index_by_label for label in learner_classes):
        return np.array([index_by_label[label] for label in learner_classes])
    if learner_classes == list(range(len(classes))):
        # The learner was fitted on encoded labels.
        return np.arange(len(classes))
    raise ValueError(
        f"Learner {name!r} was fitted on the classes {learner_classes[:10]}, but y has "
        f"{classes.tolist()[:10]}. Pass y with the labels that the learner was fitted on."
    )


def find_extra_classes(learners: dict[str, Any], classes: np.ndarray) -> list[Any]:
    """Return the classes that prefit `learners` were fitted on, but that are not in `classes`."""
    target_classes = set(classes.tolist())
    extra_classes = set()
    for learner in learners.values():
        learner_classes = set(_get_learner_classes(learner))
        # XGBoost's 0, 1, 2 may encode 1, 2, 3, so they are original labels only if y also has a 0.
        if target_classes & learner_classes and (0 in target_classes or not requires_encoded_labels(learner)):
            extra_classes |= learner_classes - target_classes
    return list(extra_classes)


def _get_learner_classes(learner: Any) -> list[Any]:
    classes = getattr(learner, "classes_", None)
    return [] if classes is None else np.asarray(classes).tolist()
