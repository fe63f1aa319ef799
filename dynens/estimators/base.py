"""The parameters and public methods that the classifier and the regressor share."""

from collections.abc import Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsIndex, cast

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch, Tags
from sklearn.utils.validation import check_is_fitted

from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.conformal import check_coverage
from dynens.ensemble.fit import fit_ensemble
from dynens.ensemble.inputs import build_dataset
from dynens.ensemble.model import FittedEnsemble
from dynens.ensemble.predict import (
    EnsembleOutput,
    postprocess_values,
    predict_ensemble,
    resolve_threshold,
    select_next_learners,
)
from dynens.fusion import Fusion, Method, resolve_method
from dynens.pool.cloning import copy_pool
from dynens.pool.fitted_learner import Pool
from dynens.pool.validation import get_input_tags, list_pool_items
from dynens.preprocessing.targets import LabelEncoding
from dynens.splits import is_prefit
from dynens.storage.embedded import dump_embedded_state, load_embedded_state
from dynens.storage.model import save_model
from dynens.storage.objects import substitute_stand_ins
from dynens.utils.chunking import translate_out_of_memory
from dynens.validation.alignment import check_index_alignment

# The attributes that the setter of `model_` sets.
FITTED_ATTRIBUTES = ("_model", "n_features_in_", "feature_names_in_", "classes_", "outputs_", "held_out_")
EMBEDDED_STATE_KEY = "_embedded_state"
# pickle and copy call `__getstate__` through `__reduce_ex__`, and skops calls it directly.
_IS_IN_REDUCE_EX = ContextVar("is_in_reduce_ex", default=False)


@dataclass(eq=False, repr=False)
class DynamicEnsemble(BaseEstimator):
    """Fuses several models row by row: it learns where each one is good, and weights it there.

    Each model is a learner, and the list of them is the pool. `fit` cross-validates the learners, and then
    fits a method on their out-of-fold outputs. The default method is stacking whose parameters depend on
    the row, with auxiliary learners of its own: see `Gate`. In shapes, n counts the rows, M the learners
    and C the classes.

    Args:
        learners: the pool. It may be the name of a built-in pool ("strong", "paper", "bagging" or
            "boosters"); a list of estimators, (name, estimator) pairs and such names; a fitted forest or
            bagging ensemble; or "precomputed", if you pass the learners' `outputs` yourself. None means
            "strong".
        method: how the learners are fused. Give a name, such as "gate", "stacking" or "knora_u", or an
            object, such as `NeighborAccuracy(k=50)`.
        cv: how the rows are split between the learners and the method. Give a number of folds, a
            scikit-learn splitter, a list of splits, or the fraction of rows to hold out for the method.
            "auto" is 5 folds, or 3 from 5,000 rows or groups on, unless they are in time order.
            With "prefit", the learners are already fitted on other rows, and are left as they are.
        features: the columns that the method sees. None means all that it can encode. The learners
            always get every column.
        metric: the name of a metric, from dynens or scikit-learn, or a scorer from `make_scorer`. An
            automatic threshold optimizes this metric, and `evaluate` scores by it. With "mae", the
            gate and `stacking` also minimize the absolute error.
        threshold: with two classes, `positive` is predicted when its probability is at least this.
            "auto" picks the threshold with the best `metric` on out-of-fold rows, or with the best F1 if
            there is no metric. None predicts the more probable class.
        positive: the class that `threshold` refers to. None means a class with less than 10% of the
            rows, or else the second in sorted order. If both the threshold and the labels are numbers,
            None always means the second.
        bounds: in regression, the lowest and the highest prediction, as in (0, None). None sets no
            limit. "auto" sets a floor of 0 if the training targets look like counts: none is negative,
            and many lie near 0.
        device: where the method runs: "cpu", "cuda", or one GPU, as in "cuda:1". "auto" takes CUDA if
            it is available.
        trainer: arguments for Lightning's Trainer, such as {"max_epochs": 20}. An epoch is 16 steps,
            whatever the number of rows.
        cache_dir: a directory that caches the learners' outputs between fits. None disables the cache.
        n_jobs: how many learners are fitted at once. -1 means one for each core. With None, the
            method also trains on one thread, unless you raise the gate's `effort`.
        random_state: seeds the splits, the method, and each learner that has no seed of its own.

    Attributes:
        learners_: the fitted learners, by name.
        outputs_: the learners' out-of-fold outputs, as an (n, M, C) tensor, or
            (n, M) in regression. A loaded model does not have it.
        held_out_: the (n,) indices of those rows in the training data. A loaded model does not have it.
        classes_: a classifier's labels, in sorted order.
        threshold_: the threshold in use, or None.
        frontier_: for a cascade, a table of budgets, with the mean cost and the score of each.
        fusion_: the fitted method, which is a torch module.
        model_: the whole fitted state: the pool, the encoding of the columns and the fusion.
        n_features_in_: the number of columns in `fit`.
        feature_names_in_: their names, if `X` was a DataFrame whose column names are all strings.

    >>> from sklearn.datasets import load_iris
    >>> from dynens import DynamicEnsembleClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DynamicEnsembleClassifier("paper", "stacking", random_state=0).fit(X, y)
    >>> list(model.learners_), model.predict(X[:2]).tolist()
    (['knn', 'svm', 'tree'], [0, 0])
    """

    task: ClassVar[str]

    learners: Any = None
    method: str | Method = "gate"
    _: KW_ONLY
    cv: Any = "auto"
    features: Sequence[Any] | None = None
    metric: Any = None
    threshold: float | str | None = None
    positive: Any = None
    bounds: Any = "auto"
    device: str = "auto"
    trainer: dict[str, Any] | None = None
    cache_dir: str | Path | None = None
    n_jobs: int | None = None
    random_state: int | np.random.RandomState | None = None

    @translate_out_of_memory()
    def fit(self, X: Any, y: Any, outputs: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the learners, and then the method that fuses them.

        Args:
            X: the n training rows: a DataFrame, an array, a sparse matrix, or anything else that your
                learners accept. With a "precomputed" pool, it may be None.
            y: the (n,) labels, or numbers in regression.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows. They must
                not have trained on them. Give (n, M, C) probabilities, or (n, M) numbers for two classes
                or for regression. A DataFrame may also hold labels, in columns named `answer_<learner>`.
                NaN marks a missing output.
            sample_weight: (n,) weights, for the method and for each learner that accepts them.
            groups: (n,) values such as each row's customer. Rows with the same value stay on one side of
                every split. So do rows with equal features, unless you pass False.

        Returns:
            The model itself.
        """
        check_index_alignment(outputs, X, y, sample_weight=sample_weight, groups=groups)
        config = get_config(self)
        dataset = build_dataset(config, X, y, outputs, sample_weight, groups)
        self.model_ = fit_ensemble(config, dataset)
        return self

    @property
    def model_(self) -> FittedEnsemble:
        """The whole fitted state: the pool, the encoding of the columns and the fusion."""
        return self._model

    @model_.setter
    def model_(self, ensemble: FittedEnsemble) -> None:
        self._model = ensemble
        self.n_features_in_ = ensemble.n_features
        self.__dict__.pop("feature_names_in_", None)
        if ensemble.columns and all(isinstance(name, str) for name in ensemble.columns):
            self.feature_names_in_ = np.array(ensemble.columns, dtype=object)
        if isinstance(ensemble.target, LabelEncoding):
            self.classes_ = ensemble.target.labels
        if ensemble.pool_outputs is not None:
            self.outputs_ = torch.from_numpy(ensemble.pool_outputs.oof_outputs)
            self.held_out_ = ensemble.pool_outputs.indices

    @property
    def learners_(self) -> Bunch:
        """The fitted learners, by name. For a "precomputed" pool, each name maps to None."""
        pool = self.model_.pool
        if isinstance(pool, Pool):
            return Bunch(**{learner.name: learner.estimator for learner in pool.learners})
        return Bunch(**dict.fromkeys(pool.names))

    @property
    def fusion_(self) -> Fusion:
        """The fitted method, which is a torch module."""
        return self.model_.fusion

    @property
    def frontier_(self) -> pd.DataFrame:
        """For a cascade, a table of each `budget` with the mean `cost` and the out-of-fold `score`."""
        sequential = self.fusion_.as_sequential()
        if sequential is None:
            raise AttributeError("Only a model whose method is a Cascade has a frontier_.")
        return sequential.get_frontier()

    @property
    def threshold_(self) -> float | None:
        """The probability from which the positive class is predicted, or None if there is no threshold."""
        return resolve_threshold(self.model_, get_config(self))

    def predict(self, X: Any, outputs: Any = None) -> np.ndarray:
        """Predict the label of each row, or its value in regression.

        Args:
            X: the n new rows, with the columns that the model was fitted on.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.

        Returns:
            An (n,) array. It follows the parameters `threshold` and `bounds`.
        """
        values = self._predict(X, outputs).values
        return postprocess_values(self.model_, values, get_config(self))

    def predict_weights(self, X: Any, outputs: Any = None) -> np.ndarray:
        """Compute each learner's weight in each row's prediction.

        The gate and `stacking` are not weighted means, so their weights are attributions: the relative change
        in the prediction when a learner's output is replaced by its mean.

        Args:
            X: the n new rows, with the columns that the model was fitted on.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.

        Returns:
            An (n, M) array whose rows sum to one, with the learners in the order of `learners_`.
        """
        return cast(np.ndarray, self._predict(X, outputs, return_weights=True).weights)

    def predict_frame(
        self, X: Any, outputs: Any = None, weights: bool = False, coverage: float | None = None
    ) -> pd.DataFrame:
        """Return predictions, probabilities and more in one table, running each learner only once.

        Args:
            X: the n new rows, with the columns that the model was fitted on.
            outputs: only for a "precomputed" pool, the learners' outputs for these rows, as in `fit`.
            weights: whether to add a column `w_<learner>` with each learner's weight.
            coverage: a float in (0, 1). It adds a prediction interval as `lower` and `upper`, or a
                prediction set as one boolean column `in_<class>` for each class.

        Returns:
            A DataFrame with the column `prediction`. A classifier adds a probability `p_<class>` for each
            class, and a cascade adds each row's `cost`. If `X` has an index, the table has the same one.
        """
        result = self._predict(X, outputs, return_weights=weights, coverage=coverage)
        ensemble = self.model_
        columns = {"prediction": postprocess_values(ensemble, result.values, get_config(self))}
        conformal_names = ["lower", "upper"]
        if isinstance(ensemble.target, LabelEncoding):
            labels = ensemble.target.labels.tolist()
            columns |= {f"p_{label}": column for label, column in zip(labels, result.values.T)}
            conformal_names = [f"in_{label}" for label in labels]
        if result.conformal_predictions is not None:
            columns |= dict(zip(conformal_names, result.conformal_predictions.T))
        if result.cost is not None:
            columns["cost"] = result.cost
        if result.weights is not None:
            columns |= {f"w_{name}": column for name, column in zip(ensemble.pool.names, result.weights.T)}
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame | pd.Series) else None)

    def ask(self, X: Any, outputs: Any = None, asked: Any = None) -> np.ndarray:
        """Select the learner to call next for each row. This is for a cascade on a "precomputed" pool.

        Call those learners, write their outputs into `outputs`, and ask again. When every row is done,
        pass the same `outputs` to `predict`.

        Args:
            X: the n new rows, or None if the model was fitted without features.
            outputs: the outputs so far, laid out as in `fit`, with empty cells for the rest.
            asked: (n, M) booleans that mark the calls already made, in the order of `learners_`. You need
                it only if a call may return no output, since an observed output implies a call.

        Returns:
            An (n,) array with the name of a learner, or None for a row that is done.
        """
        return select_next_learners(self._prepare_ensemble(), X, outputs, asked, type(self).__name__)

    def save(self, folder: str | Path) -> None:
        """Write the fitted model to a directory, without any pickle. `dynens.load` opens it again.

        The saved model can hold training rows, so protect it as you protect the data.

        Args:
            folder: a new or empty directory, or one with a dynens model, which is then replaced.
        """
        check_is_fitted(self)
        save_model(self.model_, get_config(self), folder)

    def _predict(
        self, X: Any, outputs: Any, return_weights: bool = False, coverage: Any = None
    ) -> EnsembleOutput:
        ensemble = self._prepare_ensemble()
        return predict_ensemble(
            ensemble, X, outputs, type(self).__name__, return_weights, coverage, self.bounds
        )

    def _predict_conformal(self, X: Any, outputs: Any, coverage: Any) -> np.ndarray:
        check_coverage(coverage, self._prepare_ensemble().conformal)  # here, None is invalid too
        return cast(np.ndarray, self._predict(X, outputs, coverage=coverage).conformal_predictions)

    def _prepare_ensemble(self) -> FittedEnsemble:
        if not self.__sklearn_is_fitted__():  # calling check_is_fitted first would read every learner's tags
            check_is_fitted(self)
        return self.model_.apply_config(get_config(self))

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_input_tags(self.learners)
        return tags

    def __sklearn_clone__(self) -> Self:
        """Clone as scikit-learn does, except that prefit learners stay fitted."""
        without_learners = copy(self)
        without_learners.learners = None
        cloned = BaseEstimator.__sklearn_clone__(without_learners)
        cloned.learners = copy_pool(self.learners, is_prefit(self.cv))
        return cloned

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        token = _IS_IN_REDUCE_EX.set(True)
        try:
            return super().__reduce_ex__(protocol)
        finally:
            _IS_IN_REDUCE_EX.reset(token)

    def __getstate__(self) -> dict[str, Any]:
        """Return all attributes for pickle and copy. For skops, return the model in the format of `save`."""
        state = super().__getstate__()
        if _IS_IN_REDUCE_EX.get():
            return state
        embedded_names = {*FITTED_ATTRIBUTES, *(parameter.name for parameter in fields(DynamicEnsemble))}
        other_attributes = {name: value for name, value in state.items() if name not in embedded_names}
        embedded_state = dump_embedded_state(state.get("_model"), get_config(self))
        return substitute_stand_ins(other_attributes) | {EMBEDDED_STATE_KEY: embedded_state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if EMBEDDED_STATE_KEY in state:
            ensemble, params = load_embedded_state(self.__dict__.pop(EMBEDDED_STATE_KEY))
            self.__dict__.update(params)
            if ensemble is not None:
                self.model_ = ensemble

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters as a dict.

        Args:
            deep: whether to add the parameters of the method and of each named learner, under keys such
                as `method__k` and `svm__C`.
        """
        params = super().get_params(deep)
        if not deep:
            return params
        for name, learner in self._get_named_learners().items():
            learner_params = learner.get_params() if hasattr(learner, "get_params") else {}
            nested_params = {f"{name}__{key}": value for key, value in learner_params.items()}
            params = {name: learner} | nested_params | params
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, and return the model itself.

        A new `device`, `bounds`, numeric `threshold` or cascade's `method__budget` takes effect on a
        fitted model at once. For other changes, call `fit` again.

        Args:
            params: new values by name, as in `cv=3`, `method__k=50` or `svm__C=10`. A learner's own
                name replaces that learner.
        """
        self.learners = params.pop("learners", self.learners)
        replacements = {
            name: params.pop(name)
            for name in self._get_named_learners()
            if name in params and name not in vars(self)
        }
        if replacements:
            self.learners = [
                (item[0], replacements.get(item[0], item[1])) if isinstance(item, tuple) else item
                for item in list_pool_items(self.learners)
            ]
        # A method that was given by name becomes an object, so that a grid search can set its parameters.
        if any(key.startswith("method__") for key in params):
            self.method = resolve_method(params.pop("method", self.method))
        return super().set_params(**params)

    def _get_named_learners(self) -> dict[str, Any]:
        items = list_pool_items(self.learners) if isinstance(self.learners, list | tuple | dict) else []
        return dict(item for item in items if isinstance(item, tuple) and len(item) == 2)


def get_config(estimator: DynamicEnsemble) -> EnsembleConfig:
    """Return the estimator's task and current parameters, without any that a user's subclass adds."""
    params = {parameter.name: getattr(estimator, parameter.name) for parameter in fields(DynamicEnsemble)}
    return EnsembleConfig(task=estimator.task, **params)
