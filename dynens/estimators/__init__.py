"""The public scikit-learn estimators."""

from dynens.estimators.base import DynamicEnsemble, get_config
from dynens.estimators.classifier import DynamicEnsembleClassifier
from dynens.estimators.loading import ESTIMATORS, load
from dynens.estimators.regressor import DynamicEnsembleRegressor

__all__ = [
    "ESTIMATORS",
    "DynamicEnsemble",
    "DynamicEnsembleClassifier",
    "DynamicEnsembleRegressor",
    "get_config",
    "load",
]
