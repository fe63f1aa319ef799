"""The Q-network that estimates the value of querying each learner next, trained by fitted Q-iteration.

The risk of a state is the loss that the fusion network expects if the cascade stops there. The reward for a
query is the reduction in risk, minus `price` times the learner's cost. The price, a Lagrange multiplier, is
an input of the network, so one network serves every budget.
"""

import numpy as np
import torch
from torch import Tensor

from dynens.fusion.batches import RandomBatchSampler
from dynens.fusion.cascade.masked_fusion import (
    FEATURE_SCALE,
    PROBABILITY_SCALE,
    MaskedFusionNet,
    QueryState,
    apply_output_dropout,
    sample_queried_mask,
)
from dynens.fusion.data import OutOfFoldData
from dynens.fusion.module import Fitted
from dynens.fusion.nets import MLPEnsemble, create_mlp_ensemble

HIDDEN_SIZE = 96
N_EPOCHS = 64
BATCH_SIZE = 384
LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.05
N_TOP_PROBABILITIES = 2  # inputs of the Q-network, in classification

# The range of prices is estimated on a subsample.
MAX_PRICE_SAMPLES = 2000
MAX_PRICE_ELEMENTS = 1_000_000
MIN_PRICE_TO_RISK_RATIO = 0.005
MIN_PRICE_RANGE_RATIO = 100
MIN_RISK = 1e-6
MIN_REFERENCE_COST = 1e-3

# As multiples of the minimum price.
INPUT_RISK_OFFSET = 0.1
LOSS_RISK_OFFSET = 10
LOSS_SCALE = 200


class QueryPolicy(Fitted):
    """A Q-network, and the fusion network whose risk it learns to reduce.

    Attributes:
        relative_costs: (M,) each learner's cost, as a fraction of the highest cost.
        class_costs: (C,) the cost of misclassifying a sample of each class. None in regression.
        price_range: (2,) the minimum and maximum price that the Q-network was trained on.
    """

    fusion_net: MaskedFusionNet
    q_net: MLPEnsemble
    relative_costs: Tensor
    class_costs: Tensor | None
    price_range: Tensor

    def decode_logits(self, logits: Tensor) -> Tensor:
        """Convert the fusion network's output to (..., C) probabilities, or to (...) values in regression."""
        return logits[..., 0] if self.class_costs is None else logits.softmax(dim=-1)

    def compute_risk(self, logits: Tensor) -> Tensor:
        """Compute (n,) the expected misclassification cost or, in regression, the predicted variance."""
        if self.class_costs is None:
            log_variance = logits[:, :, 1]
            return log_variance.mean(dim=0).exp()
        weighted_probabilities = self.decode_logits(logits).mean(dim=0) * self.class_costs
        return weighted_probabilities.sum(dim=1) - weighted_probabilities.amax(dim=1)

    def forward(self, state: QueryState, logits: Tensor, price: Tensor) -> Tensor:
        """Compute (n, M) Q-values, given the fusion network's `logits` for `state`, and (n, 1) prices.

        A Q-value is the expected reduction in risk from this query and any later ones, minus the priced cost
        of the later ones. It excludes the cost of this query.
        """
        risk = self.compute_risk(logits)[:, None]
        log_min_price, log_max_price = self.price_range.log()
        # The price and the top probabilities are mapped to [-2, 2], and the log risk to a similar range.
        scaled_price = 4 * (price.log() - log_min_price) / (log_max_price - log_min_price) - 2
        scaled_risk = (risk / self.price_range[0] + INPUT_RISK_OFFSET).log() / 2 - 1
        inputs = [state.statistics[0], FEATURE_SCALE * state.features[0], scaled_price, scaled_risk]
        if self.class_costs is not None:
            probabilities = self.decode_logits(logits).mean(dim=0)
            inputs.append(PROBABILITY_SCALE * probabilities)
            inputs.append(4 * probabilities.topk(N_TOP_PROBABILITIES).values - 2)
        return risk * self.q_net(torch.cat(inputs, dim=1)[None])[0]


def compute_price_range(policy: QueryPolicy, data: OutOfFoldData) -> Tensor:
    """Compute (2,) prices: one at which almost every query is profitable, and one at which almost none is.

    At the maximum price, the second cheapest learner costs as much as the risk before any query.
    """
    subset = data.subsample(MAX_PRICE_SAMPLES, MAX_PRICE_ELEMENTS)

    def compute_mean_risk(queried_mask: Tensor) -> Tensor:
        state = QueryState.from_outputs(subset.features[None], subset.unimputed_outputs[None], queried_mask)
        logits, _ = policy.fusion_net(state)
        return policy.compute_risk(logits).mean()

    full_mask = subset.outputs.new_ones(1, len(subset), subset.n_learners, dtype=torch.bool)
    final_risk = compute_mean_risk(full_mask)
    initial_risk = compute_mean_risk(~full_mask)
    second_lowest_cost = policy.relative_costs.sort().values[:2].max().clamp(min=MIN_REFERENCE_COST)
    min_price = MIN_PRICE_TO_RISK_RATIO * final_risk.clamp(min=MIN_RISK)
    max_price = (initial_risk / second_lowest_cost).maximum(MIN_PRICE_RANGE_RATIO * min_price)
    return torch.stack([min_price, max_price])


def fit_policy(
    fusion_net: MaskedFusionNet, data: OutOfFoldData, relative_costs: Tensor, class_costs: Tensor | None
) -> QueryPolicy:
    """Train the Q-network on random states, actions and prices.

    The reward uses the fusion network's risk, which has a much lower variance than its realized loss.
    """
    from dynens.fusion.training import LinearDecayModule

    outputs = data.unimputed_outputs
    # The Q-network has the inputs of the fusion network's first layer, plus the price and the risk.
    n_inputs = next(fusion_net.parameters()).shape[1] + 2
    if class_costs is not None:
        n_inputs += len(class_costs) + N_TOP_PROBABILITIES
    q_net = create_mlp_ensemble(
        [n_inputs, HIDDEN_SIZE, HIDDEN_SIZE, data.n_learners], outputs, uses_silu=True
    )
    placeholder_prices = outputs.new_ones(2)
    policy = QueryPolicy(fusion_net, q_net, relative_costs, class_costs, placeholder_prices)
    policy.price_range = compute_price_range(policy, data)

    def compute_losses(_: MLPEnsemble, indices: Tensor) -> Tensor:
        return _compute_bellman_loss(
            policy, data.features[indices], outputs[indices], data.sample_weight[indices]
        )

    all_indices = np.arange(len(data))
    batches = RandomBatchSampler([(all_indices, all_indices)], BATCH_SIZE, outputs.device)
    parameter_groups: list[tuple[list[Tensor], float]] = [(list(q_net.parameters()), LEARNING_RATE)]
    learning_rate_scale = outputs.new_ones(1)
    weight_decay = outputs.new_full((1,), WEIGHT_DECAY)
    training = LinearDecayModule(
        "policy",
        q_net,
        compute_losses,
        batches,
        parameter_groups,
        N_EPOCHS,
        learning_rate_scale,
        weight_decay,
    )
    training.fit(data.trainer)
    return policy.requires_grad_(False).eval()


def _compute_bellman_loss(
    policy: QueryPolicy, features: Tensor, outputs: Tensor, sample_weight: Tensor
) -> Tensor:
    """Draw one transition for each sample, and compute (1,) the weighted mean squared Bellman error.

    Args:
        features: (1, n, d).
        outputs: (1, n, M, C), or (1, n, M) in regression.
        sample_weight: (1, n).
    """
    n_samples, n_learners = outputs.shape[1:3]
    min_price, max_price = policy.price_range
    device = outputs.device
    actions = torch.randint(n_learners, (n_samples, 1), device=device)
    queried_mask = sample_queried_mask((n_samples, n_learners), device).scatter(1, actions, False)
    next_queried_mask = queried_mask.scatter(1, actions, True)
    price = min_price * (max_price / min_price) ** torch.rand(n_samples, 1, device=device)  # log-uniform
    # Dropout applies only to the outputs queried so far, so it does not bias the value of the action.
    dropout_mask = queried_mask[None] if outputs.ndim == 3 else queried_mask[None, :, :, None]
    outputs = apply_output_dropout(outputs).where(dropout_mask, outputs)
    # The maximum of M noisy Q-values is biased upward, and without a discount that bias would compound.
    discount = min(1.0, 2 / n_learners**0.5)

    with torch.no_grad():
        state = QueryState.from_outputs(features, outputs, queried_mask[None])
        next_state = QueryState.from_outputs(features, outputs, next_queried_mask[None])
        logits, _ = policy.fusion_net(state)
        next_logits, _ = policy.fusion_net(next_state)
        risk = policy.compute_risk(logits)
        next_risk = policy.compute_risk(next_logits)
        next_net_gains = policy(next_state, next_logits, price) - price * policy.relative_costs
        # The zeros stand for stopping, which is always possible.
        next_value = next_net_gains.masked_fill(next_queried_mask, 0).amax(dim=1)
        target = risk - next_risk + (discount * next_value).minimum(next_risk)

    bellman_errors = policy(state, logits, price).gather(1, actions)[:, 0] - target
    # The cascade saves its cost on low-risk samples, so their errors get a higher weight.
    losses = bellman_errors.square() / (risk + LOSS_RISK_OFFSET * min_price) * sample_weight
    return losses.mean(dim=1) / (LOSS_SCALE * min_price)
