"""Synthetic data sets whose true conditional distributions are known. Each has precomputed outputs."""

import numpy as np
from scipy.special import expit, softmax

N_SAMPLES = 8000
N_TRAIN = 4000
TRAIN = slice(N_TRAIN)
TEST = slice(N_TRAIN, None)

_rng = np.random.default_rng(0)
X = _rng.normal(size=(N_SAMPLES, 3))

# Binary classification. The only learner outputs the true probability of the class "bad".
_bad_probability = expit(1.5 * X[:, 0] - 2)
BINARY_Y = np.where(_rng.random(N_SAMPLES) < _bad_probability, "bad", "good")
BINARY_OUTPUTS = _bad_probability[:, None]

# Regression with three learners. The noise is right-skewed, and its scale increases with X[:, 1].
_noise = np.exp(X[:, 1] / 2) * (_rng.exponential(size=N_SAMPLES) - 1)
REGRESSION_Y = 20 + 3 * X[:, 0] + _noise
REGRESSION_OUTPUTS = 20 + 3 * X[:, :1] + 0.1 * _rng.normal(size=(N_SAMPLES, 3))

# Six classes, sampled with the Gumbel-max trick. Three learners see the true logits plus noise.
_logits = 1.5 * _rng.normal(size=(N_SAMPLES, 6))
MULTICLASS_Y = (_logits + _rng.gumbel(size=(N_SAMPLES, 6))).argmax(axis=1)
MULTICLASS_OUTPUTS = softmax(_logits[:, None] + 0.5 * _rng.normal(size=(N_SAMPLES, 3, 6)), axis=2)
