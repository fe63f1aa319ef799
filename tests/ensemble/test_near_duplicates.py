"""Near-duplicates: samples of one undeclared group, such as the visits of one customer."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score, mean_squared_error
from sklearn.model_selection import KFold

from dynens import Gate, evaluate, load
from dynens.fusion.gate.near_duplicates import fit_near_duplicate_detector
from tests.ensemble.factories import make_regressor

N_SAMPLES = 1200
N_GROUPS = 300
GROUPS = np.arange(N_SAMPLES) // (N_SAMPLES // N_GROUPS)


def make_grouped_data(rng, groups, group_values, noise_scale=0.0):
    """Return X and y for samples in `groups`.

    Three features and the target are functions of `group_values`, which has four columns. The other four
    features are noise. The target includes an unobserved group effect, which a learner can only memorize.
    """
    group_features = rng.normal(group_values[groups, :3], noise_scale)
    noise_features = rng.normal(size=(len(groups), 4))
    X = pd.DataFrame(np.c_[group_features, noise_features]).add_prefix("x")
    y = group_values[groups, 0] + group_values[groups, 3]
    return X, y


@pytest.mark.parametrize("noise_scale", [0, 0.005])
def test_near_duplicate_detection_recovers_only_undeclared_groups(noise_scale, rng):
    X, _ = make_grouped_data(rng, GROUPS, rng.normal(size=(N_GROUPS, 4)), noise_scale)
    features = torch.tensor(X.to_numpy("float32"))

    detector = fit_near_duplicate_detector(features, np.arange(N_SAMPLES))

    assert adjusted_rand_score(GROUPS, detector.compute_group_ids()) > 0.95
    assert fit_near_duplicate_detector(features, GROUPS) is None


@pytest.mark.usefixtures("rng")
@pytest.mark.parametrize("n_features", [1, 2, 10])
def test_independent_samples_have_no_near_duplicates(n_features):
    continuous_features = torch.randn(1500, n_features)
    binary_features = torch.randint(2, (1500, 10)).float()
    mixed_features = torch.cat([continuous_features, binary_features], dim=1)

    assert fit_near_duplicate_detector(continuous_features, np.arange(1500)) is None
    assert fit_near_duplicate_detector(mixed_features, np.arange(1500)) is None


@pytest.mark.slow
def test_gate_improves_on_seen_groups_without_degrading_unseen_groups(rng, tmp_path):
    group_values = rng.normal(size=(N_GROUPS + 1000, 4))
    X, y = make_grouped_data(rng, GROUPS, group_values)
    X_seen, y_seen = make_grouped_data(rng, np.arange(N_GROUPS), group_values)
    X_unseen, y_unseen = make_grouped_data(rng, np.arange(N_GROUPS, len(group_values)), group_values)
    pool = [("forest", ExtraTreesRegressor(15)), ("linear", LinearRegression())]
    splits = KFold(3, shuffle=True, random_state=0).split(X)

    model = make_regressor(pool, Gate(neighbors=True), cv=splits).fit(X, y)
    model_without_neighbors = make_regressor(pool, Gate(neighbors=False), cv=3).fit(X, y)

    linear_mse = mean_squared_error(y_unseen, model.learners_["linear"].predict(X_unseen))
    assert mean_squared_error(y_unseen, model.predict(X_unseen)) < 1.05 * linear_mse
    assert mean_squared_error(y_unseen, model_without_neighbors.predict(X_unseen)) < 1.05 * linear_mse
    assert mean_squared_error(y_seen, model.predict(X_seen)) < 0.3 * linear_mse

    # With neighbors=False, no tensor is long enough to hold training samples.
    assert max(len(tensor) for tensor in model_without_neighbors.fusion_.state_dict().values()) < 100

    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(X_seen), model.predict(X_seen))


def test_unseen_groups_get_the_mean_of_precomputed_outputs(rng):
    group_values = rng.normal(size=(2 * N_GROUPS, 4))
    X, y = make_grouped_data(rng, GROUPS, group_values)
    X_unseen, _ = make_grouped_data(rng, np.arange(N_GROUPS, 2 * N_GROUPS), group_values)
    # The first learner is exact, as if it had memorized the groups.
    model = make_regressor().fit(X, y, np.c_[y, X.x0])
    outputs = rng.normal(size=(N_GROUPS, 2))

    y_pred = model.predict(X_unseen, outputs)

    assert np.isclose(y_pred, outputs.mean(axis=1)).mean() > 0.98


@pytest.mark.parametrize(
    "group_names",
    [np.arange(N_GROUPS) * 7919 % 1000, np.array([f"{index}@example.org" for index in range(N_GROUPS)])],
    ids=["integers", "strings"],
)
def test_verdict_reports_the_near_duplicate_fraction_and_the_group_column(group_names, rng):
    X, y = make_grouped_data(rng, GROUPS, rng.normal(size=(N_GROUPS, 4)))
    X = X.assign(shop=GROUPS % 20, who=group_names[GROUPS], ticket=rng.permutation(N_SAMPLES))
    model = make_regressor("paper", "mean", cv=2)

    result = evaluate(model, X, y)

    train_indices, test_indices = result.splits[0]
    expected_fraction = np.isin(GROUPS[test_indices], GROUPS[train_indices]).mean()
    assert f"{expected_fraction:.0%} of the test rows" in result.verdict
    assert "data.group=who" in result.verdict
    for groups in (X.who, False):
        verdict = evaluate(model, X, y, groups=groups).verdict
        assert "near-duplicate" not in verdict
        assert "data.group=" not in verdict
