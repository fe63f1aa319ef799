"""The built-in pools. Each learner does its own preprocessing, so it accepts any table."""

from functools import partial
from typing import Any

from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dynens.pool.encoded import Encoded, KNNLearner
from dynens.pool.preprocessing import LearnerPreprocessor, NumericEmbedding
from dynens.pool.strong import BoostingLearner, ForestLearner, LinearLearner, MLPLearner
from dynens.pool.text import TextLearner
from dynens.validation.column_types import TEXT_TYPES, ColumnTypes

N_BAGGED_TREES = 100


def make_strong_pool(is_classification: bool) -> dict[str, Any]:
    """Return diverse learners whose training time is roughly linear in the number of samples.

    "forest" and "mlp" use no target encoding, which generalizes poorly if new samples have unseen categories.
    """
    make_boosting = partial(
        HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor,
        max_features=0.5,
        l2_regularization=1.0,
        early_stopping=False,
    )
    make_forest = ExtraTreesClassifier if is_classification else ExtraTreesRegressor
    make_mlp = partial(MLPClassifier if is_classification else MLPRegressor, hidden_layer_sizes=(128, 64))
    make_linear = LogisticRegression if is_classification else Ridge
    return {
        "boosting": BoostingLearner(
            make_boosting(learning_rate=0.09, max_leaf_nodes=63),
            LearnerPreprocessor(max_features=256, target_encoding=True, ordinal_encoding=True),
            max_samples=500_000,
        ),
        "shallow_boosting": BoostingLearner(
            make_boosting(learning_rate=0.135, max_leaf_nodes=4),
            LearnerPreprocessor(max_features=256, target_encoding=True, ordinal_encoding=True),
            max_samples=20_000,
            max_rounds=250,
        ),
        "forest": ForestLearner(
            make_forest(n_estimators=32),
            LearnerPreprocessor(max_features=256, ordinal_encoding=True),
            max_samples=50_000,
        ),
        "mlp": MLPLearner(
            make_mlp(alpha=2.5, learning_rate_init=0.011),
            LearnerPreprocessor(max_features=512),
            max_samples=200_000,
            embedding=NumericEmbedding(tail_threshold=2, whiten=True),
        ),
        "ramp_mlp": MLPLearner(
            make_mlp(alpha=1.0, learning_rate_init=7e-3),
            LearnerPreprocessor(max_features=128, target_encoding=True),
            max_samples=200_000,
            embedding=NumericEmbedding(tail_threshold=1, n_bins=8),
            base_epochs=12,
        ),
        "linear": LinearLearner(
            make_linear(), LearnerPreprocessor(max_features=4096, target_encoding=True), max_samples=100_000
        ),
    }


def make_paper_pool(is_classification: bool) -> dict[str, Any]:
    """Return the learners of Su and Chen's paper: 5-NN, an RBF SVM and an unpruned decision tree."""
    knn = KNeighborsClassifier() if is_classification else KNeighborsRegressor()
    svm = SVC() if is_classification else SVR()
    tree = DecisionTreeClassifier() if is_classification else DecisionTreeRegressor()
    return {
        "knn": KNNLearner(knn, LearnerPreprocessor(robust=False), max_samples=50_000),
        "svm": Encoded(svm, LearnerPreprocessor(robust=False), max_samples=10_000),
        "tree": Encoded(tree, max_samples=200_000),
    }


def make_bagging_pool(is_classification: bool) -> dict[str, Any]:
    """Return decision trees that each train on a bootstrap sample: the standard pool in the literature."""
    make_forest = RandomForestClassifier if is_classification else RandomForestRegressor
    pool = {}
    for seed in range(N_BAGGED_TREES):
        bagged_tree = make_forest(n_estimators=1, max_features=None, random_state=seed)
        pool[f"tree_{seed}"] = Encoded(bagged_tree, max_samples=10_000, random_state=seed)
    return pool


def make_boosters_pool(is_classification: bool) -> dict[str, Any]:
    """Return XGBoost, LightGBM and CatBoost with default hyperparameters."""
    try:
        import catboost
        import lightgbm
        import xgboost
    except ImportError as error:
        raise ImportError(
            f"The boosters pool requires {error.name}. "
            "In the dynens source directory, run: pip install '.[boosters]'"
        ) from None
    make_xgboost = xgboost.XGBClassifier if is_classification else xgboost.XGBRegressor
    make_lightgbm = lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor
    make_catboost = catboost.CatBoostClassifier if is_classification else catboost.CatBoostRegressor
    return {
        "xgboost": Encoded(make_xgboost()),
        # With n_jobs=0, LightGBM uses OpenMP's thread limit.
        "lightgbm": Encoded(make_lightgbm(verbose=-1, n_jobs=0)),
        "catboost": Encoded(make_catboost(verbose=0, allow_writing_files=False)),
    }


BUILTIN_POOLS = {
    "strong": make_strong_pool,
    "paper": make_paper_pool,
    "bagging": make_bagging_pool,
    "boosters": make_boosters_pool,
}


def make_builtin_pool(name: str, task: str, column_types: ColumnTypes | None = None) -> dict[str, Any]:
    """Return the unfitted learners of a built-in pool, by name.

    The strong pool gets an additional learner, "text", if `column_types` includes a text column.
    """
    if name not in BUILTIN_POOLS:
        raise ValueError(
            f"Unknown pool {name!r}. Choose from {', '.join(BUILTIN_POOLS)}, or pass a list of learners. "
            '"precomputed" cannot be combined with other learners.'
        )
    is_classification = task == "classification"
    pool = BUILTIN_POOLS[name](is_classification)
    has_text = any(column_type in TEXT_TYPES for column_type in (column_types or {}).values())
    if name == "strong" and has_text:
        make_ridge = RidgeClassifier if is_classification else Ridge
        pool["text"] = TextLearner(make_ridge(alpha=1.5), max_samples=100_000)
    return pool
