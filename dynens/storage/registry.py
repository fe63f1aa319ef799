"""The types that a saved model may name. Loading imports no other type unless the user trusts it."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from dynens.fusion import METHODS

# Each table maps a tag to a class path. Manifests hold the tags, so a class may move but its tag never
# changes. Inside another library's object, such as a Pipeline, skops saves a learner by its path instead,
# so moving one of the LEARNERS also needs a migration.
LEARNERS = {
    "boosted_trees": "dynens.pool.trees.BoostingArrays",
    "boosting": "dynens.pool.strong.BoostingLearner",
    "category_means": "dynens.pool.preprocessing.TargetEncoder",
    "directions": "dynens.preprocessing.tfidf.LSAEncoder",
    "encoded": "dynens.pool.encoded.Encoded",
    "encoder": "dynens.preprocessing.encoding.TableEncoder",
    "features": "dynens.pool.preprocessing.LearnerPreprocessor",
    "forest": "dynens.pool.strong.ForestLearner",
    "grown_trees": "dynens.pool.trees.ForestArrays",
    "layers": "dynens.pool.dense_network.DenseNetwork",
    "linear": "dynens.pool.strong.LinearLearner",
    "member": "dynens.pool.sub_estimators.SubEstimator",
    "mlp": "dynens.pool.strong.MLPLearner",
    "neighbors": "dynens.pool.encoded.KNNLearner",
    "one_thread": "dynens.pool.strong.SingleThreadedLearner",
    "smooth": "dynens.pool.preprocessing.NumericEmbedding",
    "sparse_features": "dynens.pool.preprocessing.SparsePreprocessor",
    "text": "dynens.pool.text.TextLearner",
    "text_features": "dynens.pool.text.TextPreprocessor",
    "words": "dynens.preprocessing.tfidf.TfidfEncoder",
}
RECORDS = {
    "classes": "dynens.preprocessing.targets.LabelEncoding",
    "scale": "dynens.preprocessing.targets.TargetScaler",
    "learner": "dynens.pool.fitted_learner.FittedLearner",
    "precomputed": "dynens.validation.precomputed.PrecomputedPool",
}
MODULES = {
    "bins": "dynens.storage.migrations.gate_v1.PiecewiseLinearEncoder",
    "calibration": "dynens.fusion.conformal.ConformalQuantiles",
    "cascading": "dynens.fusion.cascade.method.CascadeFusion",
    "cells": "dynens.fusion.classic.clustering.ClusterFusion",
    "confusions": "dynens.fusion.confusions.ConfusionCorrection",
    "constant": "dynens.fusion.baselines.ConstantCompetence",
    "covering": "dynens.ensemble.conformal.ConformalPredictor",
    "embedding": "dynens.storage.migrations.gate_v1.EmbeddingEnsemble",
    "family": "dynens.fusion.gate.batched_networks.BatchedNetworks",
    "familiar": "dynens.fusion.gate.ood.OODFallback",
    "frontier": "dynens.fusion.cascade.frontier.ParetoFrontier",
    "fuser": "dynens.fusion.cascade.masked_fusion.MaskedFusionNet",
    "gated": "dynens.fusion.gate.fusion.GateFusion",
    "inverse": "dynens.fusion.su_chen.InverseLoss",
    "layer": "dynens.fusion.nets.LinearEnsemble",
    "naive_bayes": "dynens.fusion.classic.meta.NaiveBayes",
    "neighborhood": "dynens.storage.migrations.gate_v1.BinnedAuxiliaryLearners",
    "merged_neighborhood": "dynens.fusion.gate.neighborhood.NeighborModel",
    "members": "dynens.fusion.gate.auxiliary.AuxiliaryLearners",
    "net": "dynens.fusion.nets.MLPEnsemble",
    "plain_mean": "dynens.fusion.gate.ood.RobustMean",
    "policy": "dynens.fusion.cascade.policy.QueryPolicy",
    "predicted": "dynens.fusion.su_chen.MLPCompetence",
    "ranks": "dynens.fusion.gate.quantile.QuantileTransform",
    "searched": "dynens.fusion.su_chen.KNNCompetence",
    "selection": "dynens.fusion.classic.base.SelectionFusion",
    "stack": "dynens.fusion.stacking.Stack",
    "stored": "dynens.fusion.classic.regions.ReferenceSet",
    "surest": "dynens.fusion.baselines.MaxProbability",
    "twinned": "dynens.fusion.gate.near_duplicates.NearDuplicateRouter",
    "twins": "dynens.fusion.gate.near_duplicates.NearDuplicateDetector",
    "voters": "dynens.fusion.gate.kernel.KernelNeighbors",
    "walker": "dynens.fusion.cascade.rollout.Rollout",
    "weighted_vote": "dynens.fusion.baselines.WeightedVote",
    "widths": "dynens.fusion.conformal.ResidualScaleModel",
}
CLASS_PATHS = LEARNERS | RECORDS | MODULES
TAGS_BY_PATH = {path: tag for tag, path in CLASS_PATHS.items()}

# The module of each scikit-learn estimator in the strong pool. An unfitted one is saved as its parameters,
# so that the strong pool loads without importing skops.
UNFITTED_ESTIMATOR_MODULES = {
    "ExtraTreesClassifier": "sklearn.ensemble",
    "ExtraTreesRegressor": "sklearn.ensemble",
    "HistGradientBoostingClassifier": "sklearn.ensemble",
    "HistGradientBoostingRegressor": "sklearn.ensemble",
    "LogisticRegression": "sklearn.linear_model",
    "MLPClassifier": "sklearn.neural_network",
    "MLPRegressor": "sklearn.neural_network",
    "Ridge": "sklearn.linear_model",
}

# skops saves a nested estimator by its path, and so too a method in the parameter grid of a search. Users
# list these paths in skops' `trusted`, so the classes must not move.
ESTIMATOR_PATHS = {
    "dynens.estimators.classifier.DynamicEnsembleClassifier",
    "dynens.estimators.regressor.DynamicEnsembleRegressor",
}
_METHOD_PATHS = {f"{cls.__module__}.{cls.__name__}" for cls in METHODS.values()}

METADATA_REQUEST_PATHS = {
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
}
_BOOSTER_PATHS = {
    "catboost.core.CatBoostClassifier",
    "catboost.core.CatBoostRegressor",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "lightgbm.sklearn.LGBMRegressor",
    "xgboost.core.Booster",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRegressor",
    "xgboost.sklearn.XGBRFClassifier",
    "xgboost.sklearn.XGBRFRegressor",
}
# SciPy's distributions are excluded, because they `exec` part of their state.
_VALUE_PATHS = {
    *(f"builtins.{name}" for name in ("dict", "frozenset", "object", "range")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *(f"numpy.{name}" for name in ("dtype", "floating", "integer", "number")),
    *(f"numpy.{name}" for name in ("asarray", "clip", "max", "mean", "median", "min", "nan_to_num", "sum")),
    "collections.OrderedDict",
    "decimal.Decimal",
    "dynens.storage.objects.StandIn",
    "functools.partial",
    # A BSpline holds a reference to this function.
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.interpolate._bsplines._BSpline",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
}
_TRUSTED_PATHS = {
    *LEARNERS.values(),
    *ESTIMATOR_PATHS,
    *_METHOD_PATHS,
    *METADATA_REQUEST_PATHS,
    *_BOOSTER_PATHS,
    *_VALUE_PATHS,
}

# A skops file can call anything that it is allowed to name. The scikit-learn subpackages that access files,
# the network or processes (datasets, utils, externals) are therefore excluded, as are most functions.
_SKLEARN_CLASS_SUBPACKAGES = {
    "_loss",
    "calibration",
    "cluster",
    "compose",
    "covariance",
    "decomposition",
    "ensemble",
    "feature_extraction",
    "gaussian_process",
    "impute",
    "linear_model",
    "metrics",
    "model_selection",
    "multiclass",
    "neighbors",
    "neural_network",
    "preprocessing",
    "svm",
    "tree",
}
_SKLEARN_FUNCTION_SUBPACKAGES = {"feature_selection", "metrics"}


def get_import_path(class_or_function: Any) -> str:
    return f"{class_or_function.__module__}.{class_or_function.__name__}"


def import_object(path: str) -> Any:
    module_name, _, name = path.rpartition(".")
    return getattr(import_module(module_name), name)


def get_registry_tags(cls: type) -> list[str]:
    """Return the tags of `cls` and of its registered base classes, base classes first."""
    paths = [get_import_path(base) for base in reversed(cls.__mro__)]
    return [TAGS_BY_PATH[path] for path in paths if path in TAGS_BY_PATH]


def parse_trusted_paths(trusted: Iterable[Any] | None) -> set[str]:
    """Return the import paths in the user's `trusted`, which may mix paths, classes and functions."""
    items = [trusted] if isinstance(trusted, str) or callable(trusted) else trusted or []
    is_valid = isinstance(items, Iterable) and all(
        isinstance(item, str) or hasattr(item, "__name__") for item in items
    )
    if not is_valid:
        raise ValueError(f"trusted must list types or their names, as in ['my_models.Net']; got {trusted!r}.")
    return {item if isinstance(item, str) else get_import_path(item) for item in items}


def is_trusted_by_default(path: str) -> bool:
    """Return whether the class or function at `path` loads without being listed in `trusted`."""
    return path in _TRUSTED_PATHS or _is_trusted_sklearn_path(path)


def _is_trusted_sklearn_path(path: str) -> bool:
    module_name = path.rpartition(".")[0]
    library, _, submodule_name = module_name.partition(".")
    subpackage = submodule_name.partition(".")[0]
    if library != "sklearn" or "test" in module_name:
        return False
    if subpackage not in _SKLEARN_CLASS_SUBPACKAGES | _SKLEARN_FUNCTION_SUBPACKAGES:
        return False
    try:
        imported = import_object(path)
    except ImportError, AttributeError:
        return False
    subpackages = _SKLEARN_CLASS_SUBPACKAGES if isinstance(imported, type) else _SKLEARN_FUNCTION_SUBPACKAGES
    # A name that the module imports from another one is not trusted.
    return subpackage in subpackages and getattr(imported, "__module__", None) == module_name
