"""The accuracy suite's pools: from a dataset to the cached outputs that every fusion method receives."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict, train_test_split
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier

from benchmarks.cache import load_or_compute
from benchmarks.datasets import FusionData, Split, load_subsample, split_dataset

POOLS = ("strong", "paper", "specialists", "regression")
STRONG_LEARNERS = ("knn", "svm", "linear", "extra_trees", "lightgbm", "mlp")
PAPER_LEARNERS = ("knn", "svm", "tree")
N_FOLDS = 4
N_QUADRANTS = 4
# The fraction of the training samples that the specialists leave for fitting the fusion.
HOLDOUT_FRACTION = 0.35


def encode_dataset(path: Path, seed: int) -> dict[str, np.ndarray]:
    """Return the fields of a `Split` with numeric features and, in regression, a standardized target."""
    split = split_dataset(*load_subsample(path, seed), seed)
    X_train, X_test, y_train, y_test = split
    if split.is_regression:
        y_mean = y_train.mean()
        y_std = y_train.std()
        y_train = (y_train - y_mean) / y_std
        y_test = (y_test - y_mean) / y_std
    numeric_encoder = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categorical_encoder = OneHotEncoder(handle_unknown="ignore", max_categories=32, sparse_output=False)
    encoder = make_column_transformer(
        (numeric_encoder, make_column_selector(dtype_include="number")), remainder=categorical_encoder
    ).fit(X_train)
    return Split(encoder.transform(X_train), encoder.transform(X_test), y_train, y_test)._asdict()


def make_learner(name: str, is_regression: bool, seed: int) -> Any:
    forest_params = {"n_estimators": 100, "random_state": seed}
    boosting_params = {"n_jobs": 1, "verbose": -1, "random_state": seed}
    mlp_params = {
        "hidden_layer_sizes": (64,),
        "learning_rate_init": 3e-3,
        "early_stopping": True,
        "random_state": seed,
    }
    classifier, regressor = {
        "knn": (KNeighborsClassifier(5), KNeighborsRegressor(5)),
        "svm": (SVC(), SVR()),
        "linear": (LogisticRegression(max_iter=300), Ridge()),
        "extra_trees": (ExtraTreesClassifier(**forest_params), ExtraTreesRegressor(**forest_params)),
        "lightgbm": (LGBMClassifier(**boosting_params), LGBMRegressor(**boosting_params)),
        "mlp": (MLPClassifier(**mlp_params), MLPRegressor(**mlp_params)),
        "tree": (DecisionTreeClassifier(random_state=seed), None),
    }[name]
    return regressor if is_regression else classifier


def cross_fit(learner: Any, split: Split, method: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold outputs on the training samples, and the test outputs after a refit."""
    splitter_class = KFold if split.is_regression else StratifiedKFold
    folds = splitter_class(N_FOLDS, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        oof_outputs = cross_val_predict(learner, split.X_train, split.y_train, cv=folds, method=method)
        refitted_learner = clone(learner).fit(split.X_train, split.y_train)
    return oof_outputs, getattr(refitted_learner, method)(split.X_test)


def compute_learner_outputs(name: str, split: Split, seed: int) -> dict[str, np.ndarray]:
    learner = make_learner(name, split.is_regression, seed)
    if split.is_regression:
        oof_outputs, test_outputs = cross_fit(learner, split, "predict", seed)
    elif name == "svm":
        oof_scores, test_scores = cross_fit(learner, split, "decision_function", seed)
        score_split = split._replace(
            X_train=oof_scores.reshape(len(oof_scores), -1), X_test=test_scores.reshape(len(test_scores), -1)
        )
        calibrator = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
        oof_outputs, test_outputs = cross_fit(calibrator, score_split, "predict_proba", seed)
    else:
        oof_outputs, test_outputs = cross_fit(learner, split, "predict_proba", seed)
    return {"oof": oof_outputs, "test": test_outputs}


def compute_specialist_outputs(split: Split, seed: int) -> dict[str, np.ndarray]:
    """Fit one LightGBM on each quadrant of the first two principal components, and return the outputs."""
    X, X_test, y, _ = split
    train_indices, holdout_indices = train_test_split(
        np.arange(len(y)), test_size=HOLDOUT_FRACTION, stratify=y, random_state=seed
    )
    components = PCA(2, random_state=seed).fit_transform(X[train_indices])
    quadrants = (components > np.median(components, axis=0)) @ [1, 2]
    queries = np.concatenate([X[holdout_indices], X_test])
    outputs = np.zeros((len(queries), N_QUADRANTS, y.max() + 1))
    for quadrant in range(N_QUADRANTS):
        indices = train_indices[quadrants == quadrant]
        learner = make_learner("lightgbm", is_regression=False, seed=seed).fit(X[indices], y[indices])
        # LightGBM returns two columns even if the quadrant has one class.
        outputs[:, quadrant, learner.classes_] = learner.predict_proba(queries)[:, : len(learner.classes_)]
    outputs /= outputs.sum(axis=-1, keepdims=True)
    holdout_outputs, test_outputs = np.split(outputs, [len(holdout_indices)])
    return {"holdout": holdout_outputs, "test": test_outputs, "holdout_indices": holdout_indices}


def load_fusion_data(
    path: Path, pool: str, seed: int, cache_directory: Path
) -> tuple[FusionData, FusionData]:
    """Return a fusion's training and test data. `cache_directory` is specific to `path` and `seed`."""
    split = Split(**load_or_compute(cache_directory / "split.npz", partial(encode_dataset, path, seed)))
    if pool == "specialists":
        compute = partial(compute_specialist_outputs, split, seed)
        arrays = load_or_compute(cache_directory / "specialists.npz", compute)
        indices = arrays["holdout_indices"]
        train = FusionData(split.X_train[indices], arrays["holdout"], split.y_train[indices])
        return train, FusionData(split.X_test, arrays["test"], split.y_test)

    learner_outputs = [
        load_or_compute(cache_directory / f"{name}.npz", partial(compute_learner_outputs, name, split, seed))
        for name in (PAPER_LEARNERS if pool == "paper" else STRONG_LEARNERS)
    ]
    oof_outputs = np.stack([arrays["oof"] for arrays in learner_outputs], axis=1)
    test_outputs = np.stack([arrays["test"] for arrays in learner_outputs], axis=1)
    train = FusionData(split.X_train, oof_outputs, split.y_train)
    return train, FusionData(split.X_test, test_outputs, split.y_test)
