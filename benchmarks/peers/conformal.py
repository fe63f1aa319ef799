"""MAPIE's split conformal predictors, which calibrate on a quarter of the training samples.

MAPIE is not a development dependency, so only the functions import it: `pip install mapie`.
"""

from typing import Any

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.model_selection import train_test_split

from benchmarks.datasets import Split


def predict_mapie_intervals(split: Split, regressor: Any, coverage: float) -> dict[str, np.ndarray]:
    """Return (n, 2) intervals of quantile regression on LightGBM, and of one width around `regressor`."""
    from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor

    X_train, X_calibration, y_train, y_calibration = train_test_split(
        split.X_train, split.y_train, shuffle=False
    )
    quantile_regressor = LGBMRegressor(objective="quantile", alpha=0.5, verbose=-1)
    models = {
        "MAPIE CQR": ConformalizedQuantileRegressor(quantile_regressor, coverage).fit(X_train, y_train),
        "MAPIE constant width": SplitConformalRegressor(
            regressor.fit(X_train, y_train), coverage, prefit=True
        ),
    }
    return {
        name: model.conformalize(X_calibration, y_calibration).predict_interval(split.X_test)[1][:, :, 0]
        for name, model in models.items()
    }


def predict_mapie_sets(split: Split, coverage: float) -> np.ndarray:
    """Return the (n, C) boolean prediction sets around LightGBM."""
    from mapie.classification import SplitConformalClassifier

    X_train, X_calibration, y_train, y_calibration = train_test_split(
        split.X_train, split.y_train, stratify=split.y_train, random_state=0
    )
    classifier = LGBMClassifier(verbose=-1).fit(X_train, y_train)
    model = SplitConformalClassifier(classifier, coverage, prefit=True)
    return model.conformalize(X_calibration, y_calibration).predict_set(split.X_test)[1][:, :, 0]
