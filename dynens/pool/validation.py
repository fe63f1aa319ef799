"""Validation of the `learners` parameter, and its conversion to a dict of named learners."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import InputTags, get_tags

from dynens.pool.cloning import is_fitted
from dynens.utils.checks import as_list
from dynens.utils.introspection import is_estimator, iter_components
from dynens.validation.column_types import ColumnTypes

# `is_fitted` has no false negatives for the estimators of these libraries.
LIBRARIES_WITH_FITTED_ATTRIBUTES = ("sklearn.", "dynens.")


def resolve_learners(learners: Any, task: str, column_types: ColumnTypes | None = None) -> dict[str, Any]:
    """Validate a pool specification, and return its learners by name.

    Args:
        learners: the name of a built-in pool, a dict, a fitted forest or bagging ensemble, or a list of
            learners, (name, learner) pairs and names of built-in pools. None: the strong pool.
        column_types: the table's column types, on which a built-in pool may depend.
    """
    if hasattr(learners, "fit"):
        # Imported lazily, because sklearn.ensemble is slow to import.
        from dynens.pool.sub_estimators import extract_sub_estimators

        return extract_sub_estimators(learners)

    pairs = _expand_to_pairs("strong" if learners is None else learners, task, column_types)
    if not pairs:
        raise ValueError("The pool is empty. Pass at least one learner, or None for the built-in pool.")
    name_counts = Counter(str(name) for name, _ in pairs if name is not None)
    for name, count in name_counts.items():
        if count > 1:
            raise ValueError(f"More than one learner is named {name!r}. Learner names must be unique.")

    class_names = [type(_get_final_estimator(learner)).__name__.lower() for _, learner in pairs]
    learners_by_name = {}
    for index, ((name, learner), class_name) in enumerate(zip(pairs, class_names)):
        if name is None:
            name = class_name if class_names.count(class_name) == 1 else f"{class_name}_{index}"
            while name in name_counts or name in learners_by_name:
                name = f"{name}_{index}"
        _check_learner(str(name), learner, task)
        learners_by_name[str(name)] = learner
    return learners_by_name


def list_pool_items(learners: Any) -> list[Any]:
    """Return the items of a pool specification. Those of a mapping are (name, learner) pairs."""
    return list(learners.items()) if isinstance(learners, Mapping) else as_list(learners)


def list_user_learners(learners: Any) -> list[Any]:
    """Return the learner objects in an unvalidated pool specification, without the built-in pools."""
    # An iterator must not be consumed here.
    items = (
        [learners]
        if hasattr(learners, "fit") or isinstance(learners, Iterator)
        else list_pool_items(learners)
    )
    unnamed_items = [item[-1] if isinstance(item, tuple | list) and item else item for item in items]
    return [item for item in unnamed_items if not isinstance(item, str)]


def get_input_tags(learners: Any) -> InputTags:
    """Return the input that all learners accept. Built-in and untagged learners accept any table."""
    learner_tags = []
    for learner in list_user_learners(learners):
        with suppress(AttributeError, TypeError):
            tags = copy(get_tags(learner).input_tags)
            learner_tags.append(tags)
            # A Pipeline does not derive this tag from its steps.
            if isinstance(learner, Pipeline):
                tags.allow_nan = _supports_nan(learner)
    return InputTags(
        allow_nan=all(tags.allow_nan for tags in learner_tags),
        sparse=all(tags.sparse for tags in learner_tags),
        string=all(tags.string for tags in learner_tags),
        positive_only=any(tags.positive_only for tags in learner_tags),
    )


def check_fitted(learners: dict[str, Any], prefit: bool) -> None:
    """Raise unless the learners are all fitted if `prefit` is True, and all unfitted otherwise.

    This prevents refitting a fitted learner, or accidentally evaluating it on its training data.
    """
    for name, learner in learners.items():
        if prefit and not is_fitted(learner):
            module_name = type(_get_final_estimator(learner)).__module__
            if module_name.startswith(LIBRARIES_WITH_FITTED_ATTRIBUTES):
                raise ValueError(
                    f'cv="prefit" requires fitted learners, but {name!r} is not fitted. Fit it, or set cv=5.'
                )
        if not prefit and is_fitted(learner):
            raise ValueError(
                f'Learner {name!r} is already fitted. Set cv="prefit" and pass samples that it was not '
                "trained on, or pass an unfitted clone."
            )


def _expand_to_pairs(learners: Any, task: str, column_types: ColumnTypes | None) -> list[Any]:
    """Return (name, learner) pairs, with the built-in pools expanded. An unnamed learner has name None."""
    pairs: list[Any] = []
    for item in list_pool_items(learners):
        if isinstance(item, str):
            # Imported lazily, because prediction does not need most of the estimators that it imports.
            from dynens.pool.builtin import make_builtin_pool

            pairs += make_builtin_pool(item, task, column_types).items()
        elif isinstance(item, tuple | list):
            pairs.append(item)
        else:
            pairs.append((None, item))
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            "Each item of a pool must be a learner or a (name, learner) pair. "
            "To select a learner's columns, use a Pipeline."
        )
    return pairs


def _check_learner(name: str, learner: Any, task: str) -> None:
    final_estimator = _get_final_estimator(learner)
    # An unfitted stacking estimator has no `predict` attribute, but its class does.
    can_predict = any(
        hasattr(candidate, "predict") or hasattr(candidate, "predict_proba")
        for candidate in (learner, type(final_estimator))
    )
    if isinstance(learner, type) or not can_predict:
        raise ValueError(
            f"Learner {name!r} is {learner!r}, which cannot predict. Pass an estimator, such as SVC()."
        )
    if getattr(final_estimator, "decision_function_shape", None) == "ovo":
        raise ValueError(
            f'Learner {name!r} has decision_function_shape="ovo", which is not supported. Set it to "ovr".'
        )
    invalid_type = "regressor" if task == "classification" else "classifier"
    if hasattr(learner, "__sklearn_tags__") and learner.__sklearn_tags__().estimator_type == invalid_type:
        raise ValueError(
            f"Learner {name!r} is a {invalid_type}, but the task is {task}. Change the learner or the task."
        )


def _supports_nan(pipeline: Pipeline) -> bool:
    """Return whether `pipeline` contains an imputer, or all of its steps accept NaN."""
    if any("Imputer" in type(component).__name__ for component in iter_components(pipeline)):
        return True
    return all(get_tags(step).input_tags.allow_nan for _, step in pipeline.steps if is_estimator(step))


def _get_final_estimator(learner: Any) -> Any:
    """Return the estimator inside any nesting of `Pipeline` and `FrozenEstimator`."""
    if isinstance(learner, FrozenEstimator):
        return _get_final_estimator(learner.estimator)
    return _get_final_estimator(learner[-1]) if isinstance(learner, Pipeline) else learner
