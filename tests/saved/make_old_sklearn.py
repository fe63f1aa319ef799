"""Save the 0.1.0 fixtures whose estimators or parameter values scikit-learn 1.10 no longer has.

Run it with dynens 0.1.0 (commit d8c7415) on the path, once with scikit-learn 1.8.0 and once with 1.9.1:

    python tests/saved/make_old_sklearn.py

It never replaces a fixture. expected.json also records `y`, so that tests can refit on the training data.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from sklearn import linear_model
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler
from sklearn.svm import SVC

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor

OUTPUT_DIRECTORY = Path(__file__).parent / "0.1.0"
N_SAMPLES = 40


def make_passive_aggressive_pool(cls, squared_loss):
    """Return a pool with the PA-I variant by itself and the PA-II variant inside a Pipeline."""
    return {
        "pa1": cls(random_state=0),
        "pa2": make_pipeline(StandardScaler(), cls(C=0.05, loss=squared_loss, random_state=0)),
    }


def make_retired_defaults_pool():
    return {
        "logistic": make_pipeline(KBinsDiscretizer(3), linear_model.LogisticRegression()),
        "svc": SVC(),
        "boosting": GradientBoostingClassifier(n_estimators=2),
    }


def save_fixture(name, estimator_class, pool, X, y):
    directory = OUTPUT_DIRECTORY / name
    if directory.exists():
        return
    model = estimator_class(pool, "mean", cv=2, random_state=0).fit(X, y)
    model.save(directory)
    predictions = model.predict_frame(X, weights=True).round(8).to_dict("list")
    expected = {"X": X.to_dict("list"), "y": y.tolist(), "outputs": None, "said": predictions}
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
    (directory / ".dynens.lock").unlink(missing_ok=True)


def main():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(N_SAMPLES, 2)).round(3), columns=["a", "b"])
    target = (X["a"] - X["b"] + rng.normal(size=N_SAMPLES) / 4).round(3).to_numpy()
    labels = np.where(target > 0, "yes", "no")
    if sklearn.__version__ == "1.8.0":
        save_fixture("retired_defaults", DynamicEnsembleClassifier, make_retired_defaults_pool(), X, labels)
        return
    classifiers = make_passive_aggressive_pool(linear_model.PassiveAggressiveClassifier, "squared_hinge")
    save_fixture("passive_aggressive_classifier", DynamicEnsembleClassifier, classifiers, X, labels)
    regressors = make_passive_aggressive_pool(
        linear_model.PassiveAggressiveRegressor, "squared_epsilon_insensitive"
    )
    save_fixture("passive_aggressive_regressor", DynamicEnsembleRegressor, regressors, X, target)


if __name__ == "__main__":
    main()
