"""Su and Chen's three models, and the static baselines that share their weighted vote."""

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from dynens import DynamicEnsembleClassifier
from dynens.fusion import (
    BestSingle,
    Confidence,
    Greedy,
    LossPredictor,
    Majority,
    Mean,
    NeighborAccuracy,
    Stacking,
)
from dynens.fusion.baselines import ConstantCompetence, WeightedVote
from dynens.fusion.su_chen import InverseLoss
from tests.fitting import fit_method

# One sample, with three learners and no features.
SAMPLE_FEATURES = torch.empty(1, 0)
SAMPLE_OUTPUTS = torch.tensor([[[0.9, 0.1], [0.4, 0.6], [0.45, 0.55]]])
SAMPLE_LABEL = torch.tensor([0])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_local_experts(n_samples, is_regression):
    """Return X, outputs, y and each sample's quadrant. Each of four learners is accurate in one quadrant."""
    X = torch.randn(n_samples, 3)
    quadrant = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)
    is_expert = quadrant[:, None] == torch.arange(4)
    if is_regression:
        y = torch.randn(n_samples)
        outputs = y[:, None] + torch.randn(n_samples, 4) * torch.where(is_expert, 0.1, 1.0)
    else:
        y = torch.randint(3, (n_samples,))
        predicted_labels = torch.where(is_expert, y[:, None], torch.randint(3, (n_samples, 4)))
        outputs = 0.85 * torch.eye(3)[predicted_labels] + 0.05
    return X, outputs, y, quadrant


@pytest.mark.parametrize("exact", [False, True])
def test_hard_vote_matches_its_weights_with_and_without_unanimity(exact):
    X, outputs, y, _ = make_local_experts(1500, is_regression=False)
    unanimous = slice(500)
    outputs[unanimous] = outputs[unanimous, :1]
    fusion = fit_method(NeighborAccuracy(exact=exact), X, outputs, y, trainer={"max_epochs": 1}).double()
    X = X.double()
    outputs = outputs.double()

    expected = (fusion.weights(X, outputs)[:, :, None] * (outputs > 0.5)).sum(dim=1)
    np.testing.assert_allclose(fusion(X, outputs), expected, atol=1e-12)
    np.testing.assert_allclose(fusion(X[unanimous], outputs[unanimous]), expected[unanimous], atol=1e-12)


@pytest.mark.parametrize(
    ("method", "competence", "expected_probability"),
    [
        (Confidence(), [0.9, 0.6, 0.55], 0.9 / 2.05),
        (Confidence(combine="soft"), [0.9, 0.6, 0.55], (0.81 + 0.24 + 0.2475) / 2.05),
        (Confidence(sharpness=2), [0.81, 0.36, 0.3025], 0.81 / 1.4725),
        (Majority(), [1, 1, 1], 1 / 3),
        (Mean(), [1, 1, 1], 1.75 / 3),
        (BestSingle(), [1, 0, 0], 0.9),
    ],
)
def test_weights_and_prediction_match_manual_calculation(method, competence, expected_probability):
    fusion = fit_method(method, SAMPLE_FEATURES, SAMPLE_OUTPUTS, SAMPLE_LABEL)

    weights = fusion.weights(SAMPLE_FEATURES, SAMPLE_OUTPUTS)[0]
    probabilities = fusion(SAMPLE_FEATURES, SAMPLE_OUTPUTS)[0]

    np.testing.assert_allclose(weights, np.divide(competence, sum(competence)), atol=1e-6)
    np.testing.assert_allclose(probabilities, [expected_probability, 1 - expected_probability], atol=1e-6)


def test_weight_is_the_reciprocal_of_the_loss():
    losses = torch.tensor([0.1, 0.5, 0.25])
    fusion = WeightedVote(InverseLoss(ConstantCompetence(losses)), hard=True)

    np.testing.assert_allclose(fusion(SAMPLE_FEATURES, SAMPLE_OUTPUTS)[0], [10 / 16, 6 / 16], atol=1e-6)


def test_untrained_loss_predictor_predicts_the_mean_loss():
    fusion = fit_method(LossPredictor(), SAMPLE_FEATURES, SAMPLE_OUTPUTS, SAMPLE_LABEL)

    weights = fusion.weights(SAMPLE_FEATURES, SAMPLE_OUTPUTS)[0]

    inverse_losses = 1 / np.array([0.1, 0.6, 0.55])  # equation 3: 1 - the true class's probability
    np.testing.assert_allclose(weights, inverse_losses / inverse_losses.sum(), atol=1e-5)


def test_confidence_equals_majority_for_three_learners_and_two_classes():
    X = torch.empty(500, 0)
    outputs = torch.randn(500, 3, 2).softmax(dim=2)
    y = torch.zeros(500).long()

    confidence = fit_method(Confidence(), X, outputs, y)
    majority = fit_method(Majority(), X, outputs, y)

    assert torch.equal(confidence(X, outputs).argmax(dim=1), majority(X, outputs).argmax(dim=1))


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("k", [1, 30, 200])
def test_exact_neighbor_accuracy_equals_knn_regression(k, is_regression):
    X, outputs, y, _ = make_local_experts(240, is_regression)
    values = (outputs - y[:, None]).abs() if is_regression else (outputs.argmax(dim=2) == y[:, None]).float()
    knn = KNeighborsRegressor(k).fit(X[:200].numpy(), values[:200].numpy())
    neighbor_means = knn.predict(X[200:].numpy())
    competence = 1 / neighbor_means if is_regression else neighbor_means

    fusion = fit_method(NeighborAccuracy(k, exact=True), X[:200], outputs[:200], y[:200])

    expected = competence / competence.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(fusion.weights(X[200:], outputs[200:]), expected, atol=1e-5)


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("method", [LossPredictor(), NeighborAccuracy()])
def test_mlp_gives_the_local_expert_the_highest_weight(method, is_regression):
    X, outputs, y, quadrant = make_local_experts(4000, is_regression)
    fusion = fit_method(method, X[:3000], outputs[:3000], y[:3000])

    top_learners = fusion.weights(X[3000:], outputs[3000:]).argmax(dim=1)

    assert (top_learners == quadrant[3000:]).float().mean() > 0.9


def test_greedy_finds_the_mixture_whose_errors_cancel():
    X = torch.empty(300, 0)
    y, error = torch.randn(2, 300)
    outputs = torch.stack([y + error, y - 3 * error, y + 5], dim=1)

    fusion = fit_method(Greedy(), X, outputs, y)

    np.testing.assert_allclose(fusion.weights(X, outputs)[0], [0.75, 0.25, 0], atol=1e-6)


@pytest.mark.parametrize("method", [BestSingle(), Greedy(), Stacking(), LossPredictor(), NeighborAccuracy()])
def test_learner_that_is_correct_on_upweighted_samples_gets_more_weight(method):
    X = torch.randn(600, 2)
    y = torch.randint(2, (600,))
    expert_indices = torch.arange(600) % 2  # learner 0 is correct on even samples, and learner 1 on odd ones
    is_expert = expert_indices[:, None] == torch.arange(2)
    predicted_labels = torch.where(is_expert, y[:, None], torch.randint(2, (600, 2)))
    outputs = 0.8 * torch.eye(2)[predicted_labels] + 0.1

    for learner_index in (0, 1):
        sample_weight = torch.where(expert_indices == learner_index, 30.0, 1.0)
        fusion = fit_method(method, X, outputs, y, sample_weight=sample_weight)
        assert fusion.weights(X, outputs)[:, learner_index].mean() > 0.58


class CountingClassifier(LogisticRegression):
    """Counts the samples that it has predicted."""

    prediction_count = 0

    def predict_proba(self, X):
        self.prediction_count += len(X)
        return super().predict_proba(X)


def test_max_learners_runs_only_the_top_learner_on_each_sample():
    X = np.random.default_rng(0).normal(size=(4000, 5))
    quadrant = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)
    relevant_feature = X[np.arange(4000), 2 + quadrant % 2]
    y = (relevant_feature * np.where(quadrant > 1, 1, -1) > 0).astype(int)
    pool = []
    for quadrant_index in range(4):
        indices = np.flatnonzero(quadrant[:1000] == quadrant_index)
        pool.append(CountingClassifier().fit(X[indices], y[indices]))
    model = DynamicEnsembleClassifier(pool, LossPredictor(max_learners=1), cv="prefit", random_state=0)
    model.fit(X[1000:3000], y[1000:3000])
    count_after_fit = sum(learner.prediction_count for learner in pool)

    assert model.score(X[3000:], y[3000:]) > 0.93
    assert sum(learner.prediction_count for learner in pool) - count_after_fit == 1000


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (NeighborAccuracy(k=41), r"k=41 exceeds the number of out-of-fold \w+ \(40\)"),
        (NeighborAccuracy(k=0), "k must be a positive integer"),
        (Confidence(combine="firm"), "hard, soft"),
        (LossPredictor(sharpness=-1), "sharpness must be a positive finite number"),
        ("neighbour_acc", "Did you mean neighbor_acc"),
    ],
)
def test_invalid_hyperparameter_raises_before_a_learner_is_fitted(method, message):
    failing_learner = DummyClassifier(strategy="no such strategy")
    with pytest.raises(ValueError, match=message):
        DynamicEnsembleClassifier([failing_learner], method).fit(np.ones((40, 2)), np.arange(40) % 2)
