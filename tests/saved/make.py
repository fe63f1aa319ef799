"""Save small fixture models with this version of dynens, which every later version must load.

    python tests/saved/make.py

Run it once for each release. It adds to the directory named after the version, and never replaces a fixture.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from dynens import DynamicEnsembleClassifier, NeighborAccuracy, __version__, load
from dynens.estimators import ESTIMATORS
from dynens.fusion import METHODS
from dynens.fusion.gate.method import MIN_SAMPLES
from dynens.pool.builtin import make_builtin_pool
from dynens.pool.encoded import Encoded
from dynens.pool.strong import SingleThreadedLearner

FIXTURES_DIRECTORY = Path(__file__).parent
# The key of the recorded predictions in expected.json. Released fixtures are immutable, so it cannot change.
PREDICTIONS_KEY = "said"
# The first samples of each dataset are the test set, whose predictions are recorded.
N_TEST_SAMPLES = 6
TEST = slice(N_TEST_SAMPLES)
TRAIN = slice(N_TEST_SAMPLES, None)
TRAINER_PARAMS = {"max_epochs": 3}
SMALL_LEARNER_PARAMS = {"n_estimators": 2, "max_iter": 2, "hidden_layer_sizes": (4,)}


class Fixture(NamedTuple):
    """A fitted model, and the test inputs whose predictions are recorded."""

    name: str
    model: Any
    X: Any
    outputs: Any = None


def make_dataset(task, n_samples):
    """Return X, y and the outputs of three learners whose noise depends on the sign of `size`."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"size": rng.normal(size=n_samples).round(3), "color": rng.choice(["red", "blue"], n_samples)}
    )
    signal = X["size"].to_numpy() + (X["color"] == "red").to_numpy()
    noise_scale = np.where(X[["size"]] > 0, [0.2, 1, 2], [2, 1, 0.2])
    predictions = signal[:, None] + rng.normal(size=(n_samples, 3)) * noise_scale
    target = signal + rng.normal(size=n_samples) / 4
    if task == "regression":
        return X, target, predictions.round(3)
    probabilities = 1 / (1 + np.exp(0.5 - predictions))
    return X, np.where(target > 0.5, "yes", "no"), probabilities.round(3)


def add_high_cardinality_column(X):
    return X.assign(town=[f"town {index % 35}" for index in range(len(X))])


def make_wide_sparse_matrix(X):
    return sparse.hstack([X[["size"]].to_numpy(), sparse.csr_array((len(X), 520))], format="csr")


def make_text_table(y):
    adjectives = ["bad", "fair", "good"]
    return pd.DataFrame({"note": [f"a {adjectives[label]} day {index}" for index, label in enumerate(y)]})


def make_small_strong_pool(task):
    pool = make_builtin_pool("strong", task)
    for learner in pool.values():
        for key in learner.get_params():
            name = key.split("__")[-1]
            if name in SMALL_LEARNER_PARAMS:
                learner.set_params(**{key: SMALL_LEARNER_PARAMS[name]})
    return pool


def make_text_learner():
    return make_builtin_pool("strong", "classification", {"note": "text"})["text"]


def wrap_in_pipelines(learners):
    """Return each learner inside a Pipeline, which makes skops save its classes by import path."""
    return {name: make_pipeline(learner) for name, learner in learners.items()}


def fit_fixture(name, pool, X, y, method="mean", cv=0.3, task="classification", **params):
    model = ESTIMATORS[task](pool, method, cv=cv, random_state=0, **params)
    return Fixture(name, model.fit(X[TRAIN], y[TRAIN]), X[TEST])


def fit_method_fixtures():
    """Yield a model on precomputed outputs for each method and each task that it supports."""
    for task, estimator_class in ESTIMATORS.items():
        for name, method_class in METHODS.items():
            if task not in method_class.tasks:
                continue
            n_train_samples = MIN_SAMPLES + 20 if name == "gate" else 60
            X, y, outputs = make_dataset(task, N_TEST_SAMPLES + n_train_samples)
            method = method_class(list(range(outputs.shape[1]))) if name == "cascade" else name
            model = estimator_class("precomputed", method, trainer=TRAINER_PARAMS, random_state=0)
            model.fit(X[TRAIN], y[TRAIN], outputs[TRAIN])
            yield Fixture(f"{task}-{name}", model, X[TEST], outputs[TEST])


def fit_pool_fixtures():
    """Yield models that cover the built-in learners and the special cases of serialization."""
    for task in ESTIMATORS:
        X, y, _ = make_dataset(task, N_TEST_SAMPLES + 60)
        fixture = fit_fixture(f"{task}-strong", make_small_strong_pool(task), X, y, task=task)
        fixture.model.set_params(learners="strong")
        yield fixture

    X, y, _ = make_dataset("classification", N_TEST_SAMPLES + 150)
    X_numeric = X[["size"]]
    X_towns = add_high_cardinality_column(X)
    strong_pool = make_small_strong_pool("classification")
    yield fit_fixture("paper", "paper", X, y, NeighborAccuracy(k=5, exact=True))
    yield fit_fixture("category_means", [strong_pool["linear"]], X_towns, y, cv=2)
    yield fit_fixture("sparse", [strong_pool["linear"]], make_wide_sparse_matrix(X), y)

    forest = RandomForestClassifier(2, max_depth=2, random_state=0).fit(X_numeric, y)
    yield fit_fixture("members", forest, X_numeric, y, cv="prefit")

    learners = {
        "encoded": Encoded(LogisticRegression()),
        "mlp": strong_pool["ramp_mlp"],
        "knn": make_builtin_pool("paper", "classification")["knn"],
    }
    yield fit_fixture("pipelines", wrap_in_pipelines(learners), X_towns, y, cv=2)

    spline_model = make_pipeline(SplineTransformer(), LogisticRegression())
    boosting = GradientBoostingClassifier(n_estimators=2)
    yield fit_fixture("trees_and_splines", [boosting, spline_model], X_numeric, y)

    weighted_model = LogisticRegression(class_weight={False: 1, True: 3})
    yield fit_fixture("stand_in", [weighted_model], X_numeric, y == "yes")

    y_rare = np.where(X["size"] < -1.4, "fraud", "ok")
    X_rare = X_numeric.assign(size=np.r_[np.linspace(-2, -1, N_TEST_SAMPLES), X["size"][TRAIN]])
    yield fit_fixture("rare_first_class", [LogisticRegression()], X_rare, y_rare, cv=2, threshold="auto")


def fit_pipeline_fixtures():
    """Yield models whose Pipelines together hold every class in the registry's `LEARNERS`."""
    for task in ESTIMATORS:
        X, y, _ = make_dataset(task, N_TEST_SAMPLES + 80)
        strong_pool = make_small_strong_pool(task)
        linear_model = LogisticRegression() if task == "classification" else Ridge()
        learners = {
            "boosting": strong_pool["shallow_boosting"].set_params(max_rounds=30),
            "forest": strong_pool["forest"],
            "mlp": strong_pool["mlp"],
            "linear": strong_pool["linear"],
            "knn": make_builtin_pool("paper", task)["knn"],
            "encoded": Encoded(linear_model),
            "one_thread": SingleThreadedLearner(linear_model),
        }
        X_towns = add_high_cardinality_column(X)
        yield fit_fixture(f"pipelines_{task}", wrap_in_pipelines(learners), X_towns, y, cv=2, task=task)

    X, y, _ = make_dataset("classification", N_TEST_SAMPLES + 60)
    linear = make_small_strong_pool("classification")["linear"]
    yield fit_fixture("pipelines_sparse", [make_pipeline(linear)], make_wide_sparse_matrix(X), y)

    X_numeric = X[["size"]]
    forest = RandomForestClassifier(1, max_depth=2, random_state=0).fit(X_numeric, y)
    member = fit_fixture("members", forest, X_numeric, y, cv="prefit").model.learners_["member_0"]
    yield fit_fixture("pipelines_member", [make_pipeline(member)], X_numeric, y, cv="prefit")

    y = np.random.default_rng(0).integers(3, size=N_TEST_SAMPLES + 60)
    learners = {"text": make_text_learner(), "encoded": Encoded(LogisticRegression())}
    yield fit_fixture("pipelines_text", wrap_in_pipelines(learners), make_text_table(y), y, cv=2)


def fit_multiclass_fixtures():
    """Yield models with a text learner, with confusion matrices, and with near-duplicate routing."""
    rng = np.random.default_rng(0)
    n_samples = N_TEST_SAMPLES + 400
    y = rng.integers(3, size=n_samples)
    X_text = make_text_table(y[:60])
    pool = [make_text_learner()]
    yield fit_fixture("text", pool, X_text, y[:60], "loss_predictor", cv=0.5, trainer=TRAINER_PARAMS)

    # Each group of four samples is a set of near-duplicates.
    centers = rng.normal(size=(n_samples // 4 + 1, 4))[np.arange(n_samples) // 4]
    X = pd.DataFrame((centers + rng.normal(size=centers.shape) / 100).round(3)).add_prefix("x")
    predicted_labels = np.column_stack([(y + 1) % 3, np.where(rng.random(n_samples) < 0.6, y, 0)])
    outputs = np.eye(3)[predicted_labels]
    for name, method in {"confusions": "stacking", "twins": "gate"}.items():
        model = DynamicEnsembleClassifier("precomputed", method, trainer=TRAINER_PARAMS, random_state=0)
        yield Fixture(name, model.fit(X[TRAIN], y[TRAIN], outputs[TRAIN]), X[TEST], outputs[TEST])


def load_resaved_fixture():
    """Return a model of 0.1.0, to be saved again. A file in a later format can thus hold an older model."""
    directory = FIXTURES_DIRECTORY / "0.1.0" / "category_means"
    expected = json.loads((directory / "expected.json").read_text())
    return Fixture("resaved", load(directory), pd.DataFrame(expected["X"]))


def save_fixture(fixture, directory):
    fixture.model.save(directory)
    predictions = fixture.model.predict_frame(fixture.X, fixture.outputs, weights=True)
    expected = {
        "X": fixture.X.toarray().tolist() if sparse.issparse(fixture.X) else fixture.X.to_dict("list"),
        "outputs": None if fixture.outputs is None else fixture.outputs.tolist(),
        PREDICTIONS_KEY: predictions.round(8).to_dict("list"),
    }
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
    (directory / ".dynens.lock").unlink(missing_ok=True)


def main():
    fixtures = [
        *fit_method_fixtures(),
        *fit_pool_fixtures(),
        *fit_pipeline_fixtures(),
        *fit_multiclass_fixtures(),
        load_resaved_fixture(),
    ]
    for fixture in fixtures:
        directory = FIXTURES_DIRECTORY / __version__ / fixture.name
        if not directory.exists():
            save_fixture(fixture, directory)


if __name__ == "__main__":
    main()
