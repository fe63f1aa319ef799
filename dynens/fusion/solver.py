"""L-BFGS whose iterations never synchronize with the host.

`torch.optim.LBFGS` branches in Python on the loss and the gradient. Here every decision is a `torch.where`
and every tensor keeps its shape and address, so that a GPU replays an iteration as one graph.
"""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from dynens.fusion.cuda_graphs import capture_cuda_graph

# Maps parameters to the scalar terms of the loss. Each term is differentiated before the next is computed,
# so an objective that yields one term for each chunk of samples holds the activations of only one chunk.
Objective = Callable[[Tensor], Iterable[Tensor]]

CHECK_INTERVAL = 4  # iterations between convergence checks, which are the only host synchronizations
RELATIVE_TOLERANCE = 1e-7  # on the predicted decrease of the loss: about the resolution of float32
ABSOLUTE_TOLERANCE = 1e-10
SUFFICIENT_DECREASE = 1e-4  # the constant of the Armijo condition
MIN_BACKTRACKING_FACTOR = 0.1
MAX_BACKTRACKING_FACTOR = 0.5
EXTRAPOLATION_FACTOR = 3


def minimize(objective: Objective, initial: Tensor, max_iterations: int) -> Tensor:
    """Find the (T,) parameters with the lowest loss. An iteration evaluates `objective` once.

    >>> target = torch.tensor([3.0, -1.0])
    >>> minimize(lambda x: [(x - target).square().sum()], torch.zeros(2), 20).round(decimals=4)
    tensor([ 3., -1.])
    """
    solver = LBFGS(objective, initial, history_size=max_iterations)
    step, n_warm_up_steps = capture_cuda_graph(solver.run_iteration, initial.device)
    for iteration in range(n_warm_up_steps, max_iterations):
        if iteration > 0 and iteration % CHECK_INTERVAL == 0 and solver.has_converged():
            break
        step()
    return solver.parameters


class LBFGS:
    """The solver's state, which `run_iteration` updates in place.

    Attributes:
        parameters, loss, gradient: at the best point so far.
        update: (T,) the displacement from that point to the next trial point.
        updates, gradient_changes: (history_size, T) the curvature pairs, oldest first. Unused rows are zero.
        products: the upper triangle of `updates @ gradient_changes.T`, with 1 on the diagonal of unused rows.
        hessian_scale: the initial inverse Hessian, as a multiple of the identity.
    """

    def __init__(self, objective: Objective, initial: Tensor, history_size: int) -> None:
        self.objective = objective
        self.parameters = initial.clone()
        self.loss, self.gradient = self.evaluate_objective(initial)
        self.updates = initial.new_zeros(history_size, len(initial))
        self.gradient_changes = torch.zeros_like(self.updates)
        self.products = initial.new_ones(history_size).diag()
        self.hessian_scale = initial.new_ones(())
        self.update = -F.normalize(self.gradient, dim=0)

    def evaluate_objective(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the loss and its gradient at `parameters`."""
        parameters = parameters.detach().requires_grad_()
        loss = parameters.new_zeros(())
        gradient = torch.zeros_like(parameters)
        with torch.enable_grad():
            for term in self.objective(parameters):
                gradient += torch.autograd.grad(term, parameters)[0]
                loss += term.detach()
        return loss, gradient

    def run_iteration(self) -> None:
        """Evaluate the trial point, accept it if it lowers the loss, and choose the next one."""
        trial = self.parameters + self.update
        loss, gradient = self.evaluate_objective(trial)
        slope = self.gradient @ self.update
        is_accepted = (loss <= self.loss + SUFFICIENT_DECREASE * slope) & gradient.isfinite().all()
        has_positive_curvature = self.record_pair(gradient - self.gradient, is_accepted)
        # Backtrack to the minimum of the parabola through both losses and the slope.
        backtracking_factor = (slope / (2 * (slope + self.loss - loss))).nan_to_num(0)
        backtracking_factor = backtracking_factor.clamp(MIN_BACKTRACKING_FACTOR, MAX_BACKTRACKING_FACTOR)
        self.parameters.copy_(trial.where(is_accepted, self.parameters))
        self.gradient.copy_(gradient.where(is_accepted, self.gradient))
        self.loss.copy_(loss.where(is_accepted, self.loss))
        # Along negative curvature the loss keeps falling, so extrapolate in the same direction.
        rescaled_update = self.update * torch.where(is_accepted, EXTRAPOLATION_FACTOR, backtracking_factor)
        self.update.copy_(self.compute_direction().where(has_positive_curvature, rescaled_update))

    def record_pair(self, gradient_change: Tensor, is_accepted: Tensor) -> Tensor:
        """Shift the history, and return whether the last update was accepted and has positive curvature.

        If so, its curvature pair becomes the newest row. Otherwise that row is zero.
        """
        curvature = self.update @ gradient_change
        scale = curvature / gradient_change.square().sum()
        is_valid = is_accepted & (scale > 0) & scale.isfinite()
        for history, newest in (self.updates, self.update), (self.gradient_changes, gradient_change):
            history.copy_(torch.cat([history[1:], newest.where(is_valid, 0)[None]]))
        self.products.copy_(self.products.roll((-1, -1), (0, 1)))
        self.products[:, -1] = self.updates @ self.gradient_changes[-1]
        self.products[-1, -1] += ~is_valid
        self.hessian_scale.copy_(scale.where(is_valid, self.hessian_scale))
        return is_valid

    def compute_direction(self) -> Tensor:
        """Run the two-loop recursion, with each loop as one triangular solve (Byrd et al. 1994)."""
        products = self.products.triu()
        projections = self.updates @ self.gradient[:, None]
        alpha = torch.linalg.solve_triangular(products, projections, upper=True)[:, 0]
        scaled = self.hessian_scale * (self.gradient - alpha @ self.gradient_changes)
        residual = products.diagonal() * alpha - self.gradient_changes @ scaled
        beta = torch.linalg.solve_triangular(products.T, residual[:, None], upper=False)[:, 0]
        return -(scaled + beta @ self.updates)

    def has_converged(self) -> bool:
        tolerance = RELATIVE_TOLERANCE * self.loss.abs() + ABSOLUTE_TOLERANCE
        return not (self.gradient @ self.update).abs() > tolerance  # a NaN also ends the search
