"""Single models with default hyperparameters, on one thread."""

from typing import Any

import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder


def make_tabular_peers(X: pd.DataFrame, is_regression: bool, seed: int) -> dict[str, Any]:
    """Return unfitted peers. The boosters handle categories natively; the forest gets one-hot columns."""
    lightgbm_class = LGBMRegressor if is_regression else LGBMClassifier
    catboost_class = CatBoostRegressor if is_regression else CatBoostClassifier
    forest_class = RandomForestRegressor if is_regression else RandomForestClassifier
    one_hot_encoder = make_column_transformer(
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_include="category"),
        ),
        remainder="passthrough",
    )
    return {
        "LightGBM": lightgbm_class(n_jobs=1, verbose=-1, random_state=seed),
        "CatBoost": catboost_class(
            cat_features=list(X.select_dtypes("category")),
            thread_count=1,
            random_state=seed,
            verbose=0,
            allow_writing_files=False,
        ),
        "random forest": make_pipeline(one_hot_encoder, forest_class(random_state=seed)),
    }
