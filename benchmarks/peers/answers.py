"""Peers on predicted labels: stacks on one-hot labels, and FrugalML's strategy.

Every function fits on the first `n_train` samples and tests on the rest. `outputs` has the columns
`answer_NAME` and `confidence_NAME`.
"""

from itertools import product

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, early_stopping
from sklearn.linear_model import LogisticRegression

# The number of intervals between the quantiles of a confidence that are tried as thresholds.
N_THRESHOLD_INTERVALS = 20
N_PENALTIES = 200
# Indices into the last two axes of a rule's totals.
TRAIN, TEST = 0, 1
COST, N_CORRECT = 0, 1


def score_stacks(outputs: pd.DataFrame, y: pd.Series, n_train: int) -> dict[str, float]:
    """Return the test accuracy of each stack."""
    one_hot_labels = pd.get_dummies(outputs.filter(like="answer_").astype(str))
    confidences = outputs.filter(like="confidence_").fillna(0)
    X_train, X_test = np.split(np.hstack([one_hot_labels, confidences]).astype(float), [n_train])
    # LightGBM does not encode the labels of `eval_y`.
    y_train, y_test = np.split(pd.factorize(y, sort=True)[0], [n_train])

    # The last sixth of the training samples is for early stopping.
    n_boosting = n_train * 5 // 6
    booster = LGBMClassifier(n_estimators=500, learning_rate=0.05, num_leaves=15, verbose=-1)
    booster.fit(
        X_train[:n_boosting],
        y_train[:n_boosting],
        eval_X=X_train[n_boosting:],
        eval_y=y_train[n_boosting:],
        callbacks=[early_stopping(20, verbose=False)],
    )
    linear_model = LogisticRegression(max_iter=500).fit(X_train, y_train)
    return {
        "logistic stack": linear_model.score(X_test, y_test),
        "LightGBM stack": booster.score(X_test, y_test),
    }


def compute_frugalml_curve(
    outputs: pd.DataFrame, y: pd.Series, n_train: int, costs_by_name: dict[str, float]
) -> np.ndarray:
    """Return (N_PENALTIES, 2): the mean cost and the accuracy on the test samples, for each cost penalty.

    The strategy (Chen, Zaharia and Zou, 2020) has one first service. For each label of that service, it has
    a confidence threshold below which one second service decides. For each penalty, this selects the
    strategy with the highest penalized accuracy on the training samples.
    """
    labels = outputs[[f"answer_{name}" for name in costs_by_name]].to_numpy()
    confidences = outputs[[f"confidence_{name}" for name in costs_by_name]].to_numpy()
    is_correct = labels == y.to_numpy()[:, None]
    is_train = np.arange(len(y)) < n_train
    costs = np.array(list(costs_by_name.values()))
    penalties = np.geomspace(1e-4, 3, N_PENALTIES) / costs.max()

    totals = np.zeros((len(costs), N_PENALTIES, 2, 2))
    for first_service in range(len(costs)):
        for label in np.unique(labels[:, first_service]):
            mask = labels[:, first_service] == label
            rule_totals = evaluate_rules(
                first_service, is_correct[mask], confidences[mask, first_service], is_train[mask], costs
            )
            utilities = rule_totals[:, TRAIN, N_CORRECT] - penalties[:, None] * rule_totals[:, TRAIN, COST]
            totals[first_service] += rule_totals[utilities.argmax(axis=1)]
    utilities = totals[:, :, TRAIN, N_CORRECT] - penalties * totals[:, :, TRAIN, COST]
    return totals[utilities.argmax(axis=0), np.arange(N_PENALTIES), TEST] / (len(y) - n_train)


def evaluate_rules(
    first_service: int,
    is_correct: np.ndarray,
    confidence: np.ndarray,
    is_train: np.ndarray,
    costs: np.ndarray,
) -> np.ndarray:
    """Return (n_rules, 2, 2) totals, indexed by rule, TRAIN or TEST, and COST or N_CORRECT."""
    quantile_levels = np.linspace(0, 1, N_THRESHOLD_INTERVALS + 1)
    thresholds = np.quantile(confidence[is_train], quantile_levels) if is_train.any() else []
    second_services = np.delete(range(len(costs)), first_service)
    totals = []
    for threshold, second_service in product([-np.inf, *thresholds, np.inf], second_services):
        is_deferred = confidence < threshold
        sample_costs = costs[first_service] + is_deferred * costs[second_service]
        is_rule_correct = np.where(is_deferred, is_correct[:, second_service], is_correct[:, first_service])
        totals.append(
            [[sample_costs[mask].sum(), is_rule_correct[mask].sum()] for mask in (is_train, ~is_train)]
        )
    return np.array(totals)
