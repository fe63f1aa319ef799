"""deskit's locally weighted stacking (LWSE): non-negative least squares on each query's neighbors.

Each of n queries has a least-squares problem with M columns, one for each learner, and R equations, one for
each pair of a neighbor and a class. `columns` is the transposed design matrix, of shape (n, M, R).
"""

import torch
from torch import Tensor

from dynens.fusion.classic.base import Classic
from dynens.fusion.classic.regions import Region
from dynens.fusion.classic.selection import TIE_TOLERANCE
from dynens.fusion.data import OutOfFoldData

RIDGE_PENALTY = 1e-12  # keeps the Gram matrix invertible where learners are collinear
GRADIENT_TOLERANCE = 1e-10  # a smaller gradient is rounding error
DUPLICATE_TOLERANCE = 1e-12  # the squared distance between duplicate columns, relative to their squared norm
MAX_ITERATIONS_PER_COLUMN = 10
MIN_UNSOLVED_FRACTION = 0.8  # above this, dropping the solved problems costs more time than it saves


class LwseU(Classic):
    """LWSE-U: the non-negative combination of the outputs with the least squared error on the neighbors."""

    k: int = 10
    mode: str = "weighting"
    combine: str = "soft"

    def evidence(self, data: OutOfFoldData) -> Tensor:
        return data.outputs[:, :, None] if data.task.is_regression else data.outputs

    def get_neighbor_weights(self, region: Region) -> Tensor:
        """Return (n, k, 1) the neighbors' weights in the squared error."""
        return region.sample_weight

    def competence(self, region: Region) -> Tensor:
        neighbor_weights = self.get_neighbor_weights(region).double()
        sqrt_weights = (neighbor_weights / neighbor_weights.sum(dim=1, keepdim=True)).sqrt()
        if region.task.is_regression:
            targets = sqrt_weights * region.y
        else:
            # Weighted one-hot targets.
            targets = sqrt_weights.new_zeros(*sqrt_weights.shape[:2], region.n_classes)
            targets.scatter_(2, region.y, sqrt_weights)
        weighted_outputs = sqrt_weights[:, :, None] * region.evidence
        columns = weighted_outputs.transpose(1, 2).flatten(2)  # (n, k, M, C) -> (n, M, k * C)
        coefficients = solve_nnls(columns, targets.flatten(1))
        return split_among_duplicates(coefficients, columns).to(region.outputs.dtype)


class LwseI(LwseU):
    """LWSE-I: LWSE-U with inverse-distance weights."""

    def get_neighbor_weights(self, region: Region) -> Tensor:
        return region.sample_weight * region.closeness


def solve_nnls(columns: Tensor, targets: Tensor) -> Tensor:
    """Compute (n, M) non-negative least-squares coefficients for (n, M, R) `columns` and (n, R) `targets`.

    This is Lawson and Hanson's active-set method, batched over the n problems. The passive set holds the
    coefficients that may be positive. Solved problems are dropped from the batch.

    >>> solve_nnls(torch.eye(2, dtype=torch.float64)[None], torch.tensor([[2.0, -1.0]], dtype=torch.float64))
    tensor([[2.0000, 0.0000]], dtype=torch.float64)
    """
    n_problems, n_columns, _ = columns.shape
    solutions = columns.new_zeros(n_problems, n_columns)
    problem_indices = torch.arange(n_problems, device=columns.device)
    coefficients = torch.zeros_like(solutions)
    passive_mask = torch.zeros_like(coefficients, dtype=torch.bool)
    # Whether the last step ended early, because a coefficient reached 0.
    is_blocked = torch.zeros_like(passive_mask[:, :1])
    targets = targets[:, :, None]
    residuals = targets
    # The lower index wins a tie between gradients. Otherwise rounding, which depends on the batch, would.
    tie_breaker = (
        -TIE_TOLERANCE * torch.arange(n_columns, dtype=columns.dtype, device=columns.device)[:, None]
    )

    for _ in range(MAX_ITERATIONS_PER_COLUMN * n_columns):
        negative_gradients = torch.baddbmm(tie_breaker, columns, residuals)[:, :, 0]
        negative_gradients.masked_fill_(passive_mask | is_blocked, 0)
        steepest_descent, entering_indices = negative_gradients.max(dim=1, keepdim=True)
        can_improve = steepest_descent > GRADIENT_TOLERANCE
        unsolved = (is_blocked | can_improve).nonzero()[:, 0]
        if len(unsolved) == 0:
            break
        passive_mask.scatter_add_(1, entering_indices, can_improve)

        if len(unsolved) < MIN_UNSOLVED_FRACTION * len(problem_indices):
            solutions[problem_indices] = coefficients
            problem_indices = problem_indices[unsolved]
            columns = columns[unsolved]
            targets = targets[unsolved]
            coefficients = coefficients[unsolved]
            passive_mask = passive_mask[unsolved]

        # Step toward the unconstrained solution, but only until a coefficient reaches 0.
        unconstrained, residuals = solve_least_squares(columns, targets, passive_mask)
        max_step_sizes = torch.where(unconstrained < 0, coefficients / (coefficients - unconstrained), 1)
        step_size = max_step_sizes.amin(dim=1, keepdim=True)
        is_blocked = step_size < 1
        passive_mask &= ~is_blocked | (max_step_sizes > step_size)
        coefficients = coefficients.lerp(unconstrained, step_size) * passive_mask

    solutions[problem_indices] = coefficients
    return solutions


def solve_least_squares(columns: Tensor, targets: Tensor, column_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Compute (n, M) coefficients, which are 0 outside `column_mask`, and the (n, R, 1) residuals."""
    column_indices, selected_columns = gather_columns(columns, column_mask)
    gram = selected_columns @ selected_columns.mT
    gram.diagonal(dim1=1, dim2=2).add_(RIDGE_PENALTY)
    solution = torch.linalg.solve_ex(gram, selected_columns @ targets).result
    coefficients = torch.zeros_like(column_mask, dtype=columns.dtype)
    coefficients.scatter_(1, column_indices, solution[:, :, 0])
    return coefficients, targets - selected_columns.mT @ solution


def gather_columns(columns: Tensor, column_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (n, P) indices and (n, P, R) values of the columns in `column_mask`, padded with zeros."""
    max_selected = max(1, int(column_mask.sum(dim=1).max()))
    is_selected, column_indices = column_mask.byte().topk(max_selected, dim=1)
    offsets = torch.arange(0, column_mask.numel(), column_mask.shape[1], device=column_mask.device)[:, None]
    flat_indices = (offsets + column_indices).flatten()
    values = columns.flatten(0, 1).index_select(0, flat_indices).view(*column_indices.shape, -1)
    return column_indices, values.mul_(is_selected[:, :, None])


def split_among_duplicates(coefficients: Tensor, columns: Tensor) -> Tensor:
    """Split each coefficient equally among duplicate columns, of which `solve_nnls` selects only one."""
    if len(coefficients) == 0:
        return coefficients
    column_indices, selected_columns = gather_columns(columns, coefficients > 0)
    squared_norms = columns.square().sum(dim=2)
    selected_squared_norms = squared_norms.gather(1, column_indices)
    # (n, P, M), between the selected columns and all columns.
    squared_distances = (
        selected_squared_norms[:, :, None] + squared_norms[:, None] - 2 * selected_columns @ columns.mT
    )
    duplicate_mask = (squared_distances <= DUPLICATE_TOLERANCE * squared_norms[:, None]).to(
        coefficients.dtype
    )
    split_coefficients = coefficients.gather(1, column_indices) / duplicate_mask.sum(dim=2).clamp(min=1)
    return (split_coefficients[:, None] @ duplicate_mask)[:, 0]
