"""The learners of the built-in pools, fitted directly."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from dynens.pool import encoded, strong
from dynens.pool.builtin import make_builtin_pool
from dynens.pool.cloning import clone_with_seed
from dynens.pool.encoded import Encoded
from dynens.pool.preprocessing import TargetEncoder
from dynens.pool.trees import BoostingArrays
from dynens.preprocessing.column_cache import ColumnCache
from dynens.splits import Folds

TASKS = ["classification", "regression"]
STRONG_LEARNERS = list(make_builtin_pool("strong", "regression"))
ALL_LEARNERS = [
    *(f"strong/{name}" for name in STRONG_LEARNERS),
    "paper/knn",
    "paper/svm",
    "paper/tree",
    "bagging/tree_0",
    "boosters/xgboost",
    "boosters/lightgbm",
    "boosters/catboost",
]


@pytest.fixture(autouse=True)
def assert_no_warnings_or_output(capfd):
    with warnings.catch_warnings(action="error"):
        yield
    assert capfd.readouterr() == ("", "")


def make_learner(qualified_name: str, task: str = "classification") -> Encoded:
    """Return the seeded learner "pool/name". The default pool is "strong"."""
    pool_name, _, name = qualified_name.rpartition("/")
    if pool_name == "boosters":
        pytest.importorskip(name)
    learner = clone_with_seed(make_builtin_pool(pool_name or "strong", task)[name], seed=0)
    if name == "catboost":
        # The default of 1,000 iterations is slow.
        learner.estimator.set_params(iterations=40, learning_rate=0.3, thread_count=1)
    return learner


def predict_outputs(learner, X):
    if hasattr(learner, "predict_proba"):
        return learner.predict_proba(X)
    if hasattr(learner, "decision_function"):
        return learner.decision_function(X)
    return learner.predict(X)


def make_table(n_samples, task="classification", seed=0):
    """Return a frame, and a target that depends on its columns `x` and `color`."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "x": rng.normal(size=n_samples),
            "noise": rng.normal(size=n_samples),
            "color": rng.choice(["red", "blue"], n_samples),
        }
    )
    signal = (X["x"] + (X["color"] == "red") - 0.5).to_numpy()
    y = np.where(signal > 0, "yes", "no") if task == "classification" else signal
    return X, y


def add_degenerate_columns(X):
    return X.assign(empty=np.nan, constant=7, partly_missing=X["noise"].mask(X["x"] > 1))


def compute_score(learner, X, y):
    """Compute R squared for a float target, and accuracy for any other."""
    return r2_score(y, learner.predict(X)) if y.dtype.kind == "f" else np.mean(learner.predict(X) == y)


def get_boosting_arrays(learner: Encoded) -> BoostingArrays:
    assert isinstance(learner.estimator_, BoostingArrays)
    return learner.estimator_


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ALL_LEARNERS)
def test_learner_handles_degenerate_columns_and_is_batch_invariant(name, task):
    X_train, y_train = make_table(400, task)
    X_test, y_test = make_table(200, task, seed=1)
    X_train = add_degenerate_columns(X_train)
    X_test = add_degenerate_columns(X_test)
    X_test.loc[0, "color"] = "green"
    X_test.loc[1, "x"] = np.inf
    X_test.loc[2, "noise"] = -1e300

    learner = pickle.loads(pickle.dumps(make_learner(name, task).fit(X_train, y_train)))

    assert compute_score(learner, X_test[3:], y_test[3:]) > 0.85
    batch_outputs = predict_outputs(learner, X_test)
    assert np.isfinite(batch_outputs).all()
    single_sample_outputs = [predict_outputs(learner, X_test[index : index + 1]) for index in range(6)]
    np.testing.assert_allclose(np.concatenate(single_sample_outputs), batch_outputs[:6], atol=1e-9)


@pytest.mark.parametrize("name", ALL_LEARNERS)
def test_one_sample_per_class_gives_one_output_column_per_class(name):
    X, _ = make_table(3)
    assert predict_outputs(make_learner(name).fit(X, ["a", "b", "c"]), X).shape == (3, 3)


@pytest.mark.parametrize("name", ALL_LEARNERS)
def test_learner_predicts_prior_without_usable_features_or_with_constant_target(name):
    X = pd.DataFrame({"user_id": range(20), "note": [f"note {index}" for index in range(20)]})
    assert set(make_learner(name).fit(X, ["a"] * 5 + ["b"] * 15).predict(X)) == {"b"}
    np.testing.assert_allclose(make_learner(name, "regression").fit(X, [1, 3] * 10).predict(X), 2)
    X, _ = make_table(10)
    np.testing.assert_allclose(make_learner(name, "regression").fit(X, np.full(10, 4.0)).predict(X), 4)


@pytest.mark.parametrize("name", [*STRONG_LEARNERS, "paper/tree", "bagging/tree_0", "boosters/lightgbm"])
def test_feature_with_outlier_remains_usable(name):
    X, y = make_table(400, "regression")
    X.loc[np.argmax(y), "x"] = 1e30
    learner = make_learner(name, "regression").fit(X, y)
    assert compute_score(learner, *make_table(200, "regression", seed=1)) > 0.85


@pytest.mark.parametrize("name", STRONG_LEARNERS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e9)])
def test_learner_is_robust_to_target_scale_and_offset(name, scale, offset):
    X_train, y_train = make_table(200, "regression")
    X_test, y_test = make_table(200, "regression", seed=1)
    learner = make_learner(name, "regression").fit(X_train, y_train * scale + offset)
    assert compute_score(learner, X_test, y_test * scale + offset) > 0.9


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", STRONG_LEARNERS)
def test_sample_weight_suppresses_mislabeled_majority(name, task):
    X, y = make_table(900, task)
    is_mislabeled = np.arange(900) >= 300
    flipped_y = -y if task == "regression" else np.where(y == "yes", "no", "yes")
    y = np.where(is_mislabeled, flipped_y, y)

    weighted_learner = make_learner(name, task).fit(X, y, sample_weight=np.where(is_mislabeled, 1e-9, 1e-5))
    unweighted_learner = make_learner(name, task).fit(X, y)

    X_test, y_test = make_table(300, task, seed=1)
    assert compute_score(weighted_learner, X_test, y_test) > 0.85
    assert compute_score(unweighted_learner, X_test, y_test) < 0.5


@pytest.mark.parametrize("name", ["boosting", "ramp_mlp", "linear"])
def test_learner_uses_high_cardinality_category(name):
    rng = np.random.default_rng(0)
    town_ids = rng.integers(300, size=4000)
    town_effects = rng.normal(size=300)
    X = pd.DataFrame({"town": [f"town {town_id}" for town_id in town_ids]})
    y = town_effects[town_ids]
    learner = make_learner(name, "regression").fit(X[:3000], y[:3000])
    assert compute_score(learner, X[3000:], y[3000:]) > 0.85
    assert abs(learner.predict(pd.DataFrame({"town": ["unseen"]}))) < 1


def test_ordinal_encoding_orders_categories_by_mean_target_with_unseen_as_average():
    X = pd.DataFrame({"size": list("mlsx") * 30})
    y = np.tile([2.0, 3, 1, 4], 30)
    preprocessor = make_learner("forest", "regression").fit(X, y).preprocessor_
    codes = preprocessor.transform(ColumnCache(pd.DataFrame({"size": ["s", "m", "unseen", "l", "x"]})))
    assert codes.shape == (5, 1)
    # The codes are strictly monotonic, in either direction.
    assert abs(np.sign(np.diff(codes[:, 0])).sum()) == 4


def test_ordinal_encoding_separates_categories_with_equal_means():
    X = pd.DataFrame([(a, b) for a in "pqr" for b in "uvw"] * 100, columns=["a", "b"])
    y = (np.arange(900) // 3 + np.arange(900)) % 3
    assert (make_learner("forest").fit(X, y).predict(X) == y).all()


def test_target_encoder_fit_transform_does_not_leak_target():
    rng = np.random.default_rng(0)
    categories = rng.integers(1000, size=3000)
    targets = rng.normal(size=(3000, 1))
    encoder = TargetEncoder()
    oof_encodings = encoder.fit_transform(categories, targets, np.ones(3000), Folds(np.arange(3000)).split(5))
    assert abs(np.corrcoef(oof_encodings[:, 0], targets[:, 0])[0, 1]) < 0.08
    assert np.corrcoef(encoder.transform(categories)[:, 0], targets[:, 0])[0, 1] > 0.4


@pytest.mark.parametrize(("name", "min_accuracy"), [("boosting", 0.9), ("forest", 0.9), ("linear", 0.55)])
def test_learner_finds_one_informative_feature_among_2000(name, min_accuracy):
    X = np.random.default_rng(0).normal(size=(500, 2000))
    y = X[:, 1500] > 0
    learner = make_learner(name).fit(X[:300], y[:300])
    assert compute_score(learner, X[300:], y[300:]) > min_accuracy


@pytest.mark.parametrize("name", [*STRONG_LEARNERS, "paper/tree"])
def test_learner_handles_sparse_matrix_too_wide_to_densify(name):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400)
    column_indices = np.column_stack([700_000 + y, rng.integers(600_000, size=(400, 5))]).ravel()
    row_pointers = range(0, column_indices.size + 1, 6)
    X = sparse.csr_array((np.ones(column_indices.size), column_indices, row_pointers), shape=(400, 10**6))
    learner = make_learner(name).fit(X[:300], y[:300])
    assert compute_score(learner, X[300:], y[300:]) > 0.95
    assert len(pickle.dumps(learner)) < 5e6


def test_boosting_merges_rare_classes_and_preserves_their_proportions():
    y = np.concatenate([np.repeat(np.arange(5), 60), np.arange(5, 200), [199]])
    X = y.clip(max=5)[:, None].astype(float)
    learner = make_learner("boosting").fit(X, y)
    probabilities = learner.predict_proba(X)
    n_rounds, trees_per_round, _ = get_boosting_arrays(learner).leaf_values.shape
    assert n_rounds * trees_per_round <= strong.MAX_BOOSTED_TREES
    assert (probabilities[:300].argmax(axis=1) == y[:300]).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(probabilities[:, 197], probabilities[:, 198])


def test_boosting_stops_early_on_large_noise_table_with_singleton_class():
    rng = np.random.default_rng(0)
    y = np.append(rng.integers(2, size=strong.MIN_EARLY_STOPPING_SAMPLES), 2)
    X = rng.normal(size=(len(y), 2))
    learner = make_learner("boosting").fit(X, y, sample_weight=rng.uniform(1, 2, len(y)))
    n_rounds = len(get_boosting_arrays(learner).leaf_values)
    assert n_rounds < 100


@pytest.mark.parametrize("name", STRONG_LEARNERS)
def test_fitted_regressor_has_no_predict_proba(name):
    assert not hasattr(make_learner(name, "regression").fit(np.eye(9), np.arange(9.0)), "predict_proba")


def test_forest_size_matches_byte_limit(monkeypatch):
    monkeypatch.setattr(strong, "MAX_FOREST_BYTES", 1_000_000)
    rng = np.random.default_rng(0)
    learner = make_learner("forest").fit(rng.normal(size=(2000, 3)), rng.integers(20, size=2000))
    assert 0.9e6 < len(pickle.dumps(learner)) < 1.1e6


def test_element_limit_counts_encoded_features(monkeypatch):
    monkeypatch.setattr(encoded, "MAX_TRAINING_ELEMENTS", 2000)
    X = pd.DataFrame({"letter": list("abcdefghijklmnopqrst") * 50})
    learner = make_learner("paper/knn", "regression").fit(X, np.arange(1000.0))
    assert learner.estimator_.n_samples_fit_ == 100


@pytest.mark.parametrize("name", STRONG_LEARNERS)
def test_predictions_are_independent_of_thread_count(name):
    X = np.random.default_rng(0).normal(size=(300, 60))
    predictions = []
    for n_threads in (1, 2):
        with threadpool_limits(n_threads):
            predictions.append(make_learner(name, "regression").fit(X, X[:, 0] * X[:, 1]).predict(X[:20]))
    np.testing.assert_allclose(*predictions, atol=1e-9)


def test_knn_tie_breaking_is_batch_invariant():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(600, 20))
    learner = make_learner("paper/knn", "regression").fit(X[:500], rng.normal(size=500))
    single_sample_predictions = np.concatenate([learner.predict(row[None]) for row in X[480:520]])
    np.testing.assert_allclose(single_sample_predictions, learner.predict(X[480:])[:40])


def test_mlp_propagates_keyboard_interrupt(monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(MLPRegressor, "_backprop", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_learner("mlp", "regression").fit(*make_table(50, "regression"))


@pytest.mark.parametrize(("name", "estimator"), [("knn", KNeighborsClassifier(5)), ("svm", SVC())])
def test_paper_learners_match_sklearn_on_standardized_features(name, estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3)) * [1, 10, 100]
    y = rng.integers(3, size=300)
    oracle = make_pipeline(StandardScaler(), estimator).fit(X[:200], y[:200])
    learner = make_learner(f"paper/{name}").fit(X[:200], y[:200])
    assert (learner.predict(X[200:]) == oracle.predict(X[200:])).all()


def test_bagging_pool_has_100_distinct_trees():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    y = rng.normal(size=40)
    trees = make_builtin_pool("bagging", "regression").values()
    assert len({clone_with_seed(tree, 0).fit(X, y).predict(X).tobytes() for tree in trees}) == 100


@pytest.mark.parametrize("table_name", ["nursery", "shuttle", "skin", "soybean"])
def test_boosting_is_stable_with_very_rare_classes_or_many_duplicates(shared, table_name):
    frame = pd.read_parquet(shared / "data" / "edge" / f"{table_name}.parquet")
    X = frame.sample(frac=1, random_state=0)[:4000]
    y = X.pop("target").to_numpy()
    n_train = len(X) // 2
    learner = make_learner("boosting").fit(X[:n_train], y[:n_train])
    assert compute_score(learner, X[n_train:], y[n_train:]) > 0.88
