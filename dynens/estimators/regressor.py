"""The scikit-learn regressor."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from dynens.estimators.base import DynamicEnsemble


class DynamicEnsembleRegressor(RegressorMixin, DynamicEnsemble):
    __doc__ = DynamicEnsemble.__doc__
    task = "regression"

    def predict_interval(self, X: Any, outputs: Any = None, coverage: float = 0.9) -> np.ndarray:
        """Predict a conformal interval for each row.

        Args:
            X: the n new rows, with the columns that the model was fitted on.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.
            coverage: the probability that the interval contains the true value. It is marginal: an average
                over rows like the training rows, and not a guarantee for a single row.

        Returns:
            An (n, 2) array of lower and upper bounds. They are infinite if the training rows were too few.
        """
        return self._predict_conformal(X, outputs, coverage)
