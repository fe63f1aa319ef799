"""The L-BFGS solver."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from dynens.fusion.solver import minimize


@pytest.mark.parametrize("n_chunks", [1, 4])
def test_solver_matches_scikit_learn_logistic_regression(n_chunks):
    generator = torch.Generator().manual_seed(0)
    X = torch.randn(400, 8, generator=generator).double() * torch.logspace(-1, 1, 8)
    y = (X[:, 3:5].sum(dim=1) > torch.randn(400, generator=generator)).double()

    def compute_loss_terms(coefficients):
        yield coefficients.square().sum() / 2
        for X_chunk, y_chunk in zip(X.chunk(n_chunks), y.chunk(n_chunks)):
            yield F.binary_cross_entropy_with_logits(X_chunk @ coefficients, y_chunk, reduction="sum")

    expected = LogisticRegression(fit_intercept=False, tol=1e-10, max_iter=1000).fit(X, y).coef_[0]
    np.testing.assert_allclose(minimize(compute_loss_terms, X.new_zeros(8), 76), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("compute_loss", "initial", "expected"),
    [
        (lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [-1.2, 1.0], [1.0, 1.0]),
        (lambda x: (x - 30).square().log1p().sum(), [0.0], [30.0]),
        (lambda x: (100 * x - x.log()).sum(), [0.5], [0.01]),
        (lambda x: x.square().sum(), [0.0], [0.0]),
    ],
    ids=["rosenbrock", "negative curvature", "first trial is NaN", "zero gradient"],
)
def test_solver_finds_known_minimum(compute_loss, initial, expected):
    solution = minimize(lambda x: [compute_loss(x)], torch.tensor(initial, dtype=torch.float64), 76)
    np.testing.assert_allclose(solution, expected, atol=1e-3)
