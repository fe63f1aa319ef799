"""The scikit-learn classifier."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from dynens.estimators.base import DynamicEnsemble


class DynamicEnsembleClassifier(ClassifierMixin, DynamicEnsemble):
    __doc__ = DynamicEnsemble.__doc__
    task = "classification"

    def predict_proba(self, X: Any, outputs: Any = None) -> np.ndarray:
        """Predict the probability of each class for each row.

        Args:
            X: the n new rows, with the columns that the model was fitted on.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.

        Returns:
            An (n, C) array, with the classes in the order of `classes_`. A method that votes with labels
            gives each class's fraction of the vote.
        """
        return self._predict(X, outputs).values

    def predict_set(self, X: Any, outputs: Any = None, coverage: float = 0.9) -> np.ndarray:
        """Predict a conformal set of classes for each row.

        Args:
            X: the n new rows, with the columns that the model was fitted on.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.
            coverage: the probability that the set contains the true class. It is marginal: an average over
                rows like the training rows, and not a guarantee for a single row.

        Returns:
            (n, C) booleans, in the order of `classes_`. The most probable class is always in the set.
        """
        return self._predict_conformal(X, outputs, coverage)
