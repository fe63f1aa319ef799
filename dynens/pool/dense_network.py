"""NumPy inference for a fitted multi-layer perceptron or linear model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import softmax


@dataclass
class DenseNetwork:
    """A stack of affine layers with ReLU activations between them.

    Attributes:
        coefficients: one (n_inputs, n_outputs) matrix per layer.
        biases: one (n_outputs,) vector per layer.
    """

    coefficients: list[np.ndarray]
    biases: list[np.ndarray]

    @classmethod
    def from_linear_model(cls, linear_model: Any) -> Self:
        """Convert a fitted scikit-learn linear model to a single layer."""
        return cls([np.atleast_2d(linear_model.coef_).T.copy()], [np.atleast_1d(linear_model.intercept_)])

    def predict(self, features: Any) -> np.ndarray:
        return self._forward(features)[:, 0]

    def predict_proba(self, features: Any) -> np.ndarray:
        return convert_logits_to_probabilities(self._forward(features).T)

    def _forward(self, features: Any) -> np.ndarray:
        activations = features
        for layer_index, (matrix, bias) in enumerate(zip(self.coefficients, self.biases)):
            if layer_index > 0:
                np.maximum(activations, 0, out=activations)
            activations = activations @ matrix
            activations += bias
        return activations


def convert_logits_to_probabilities(logits: np.ndarray) -> np.ndarray:
    """Convert (C, n) logits to (n, C) probabilities. (1, n) logits are those of a binary positive class.

    >>> convert_logits_to_probabilities(np.log([[3.0]]))
    array([[0.25, 0.75]])
    """
    if len(logits) == 1:
        # The negative class has logit 0.
        logits = logits * [[0], [1]]
    return softmax(logits, axis=0).T
