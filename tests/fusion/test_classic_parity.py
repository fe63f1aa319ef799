"""Parity of the classic methods with the installed DESlib and deskit, in float64."""

from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy.optimize import nnls as scipy_nnls
from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans
from sklearn.datasets import make_classification, make_friedman1
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, scale
from sklearn.utils.validation import validate_data

from dynens import DynamicEnsembleClassifier
from dynens.fusion.classic import CLASSIC_METHODS
from dynens.fusion.classic.base import SelectionFusion
from dynens.fusion.classic.clustering import ClusterFusion
from dynens.fusion.classic.lwse import solve_nnls
from tests.fitting import fit_method

pytest.importorskip("deslib")
pytest.importorskip("deskit")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::FutureWarning")

# By method name, the DESlib class and the parameters that make it deterministic.
DESLIB_METHODS = {
    "ola": ("dcs.OLA", {}),
    "lca": ("dcs.LCA", {}),
    "mla": ("dcs.MLA", {}),
    "rank": ("dcs.Rank", {}),
    "mcb": ("dcs.MCB", {"selection_method": "best"}),
    "a_priori": ("dcs.APriori", {"selection_method": "best"}),
    "a_posteriori": ("dcs.APosteriori", {"selection_method": "best"}),
    "knora_e": ("des.KNORAE", {}),
    "knora_u": ("des.KNORAU", {}),
    "knop": ("des.KNOP", {}),
    "des_p": ("des.DESP", {}),
    "meta_des": ("des.METADES", {}),
    "rrc": ("des.RRC", {}),
    "exponential": ("des.Exponential", {}),
    "logarithmic": ("des.Logarithmic", {}),
    "minimum_difference": ("des.MinimumDifference", {}),
    "static_selection": ("static.StaticSelection", {}),
}


@pytest.fixture(autouse=True)
def restore_validate_data(monkeypatch):
    """Restore the private method that DESlib calls and scikit-learn has removed."""
    monkeypatch.setattr(BaseEstimator, "_validate_data", validate_data, raising=False)


class Problem(NamedTuple):
    """A fitted pool, its reference samples, and queries."""

    pool: list
    X: np.ndarray
    y: np.ndarray
    outputs: np.ndarray
    X_query: np.ndarray
    query_outputs: np.ndarray

    @property
    def query_tensors(self):
        return torch.tensor(self.X_query), torch.tensor(self.query_outputs)


@cache
def make_problem(n_classes):
    """Return 7 learners, 300 reference samples and 200 queries. `n_classes=0` means regression."""
    if n_classes:
        X, y = make_classification(
            700, 6, n_informative=5, n_redundant=0, n_classes=n_classes, flip_y=0.05, random_state=n_classes
        )
    else:
        X, y = make_friedman1(700, 6, noise=1, random_state=0)
    X = scale(X)
    rng = np.random.default_rng(0)
    pool = []
    for _ in range(7):
        feature_indices = rng.choice(6, 3, replace=False)
        sample_indices = rng.choice(200, 80)
        selector = FunctionTransformer(np.take, kw_args={"indices": feature_indices, "axis": 1})
        learner = make_pipeline(selector, GaussianNB() if n_classes else LinearRegression())
        pool.append(learner.fit(X[sample_indices], y[sample_indices]))
    outputs = np.stack(
        [learner.predict_proba(X) if n_classes else learner.predict(X) for learner in pool], axis=1
    )
    reference = slice(200, 500)
    query = slice(500, None)
    return Problem(pool, X[reference], y[reference], outputs[reference], X[query], outputs[query])


def fit_dynens(name, problem, **params):
    return fit_method(
        CLASSIC_METHODS[name](**params), *map(torch.tensor, (problem.X, problem.outputs, problem.y))
    )


def fit_deslib(class_path, problem, **params):
    package_name, class_name = class_path.split(".")
    cls = getattr(import_module(f"deslib.{package_name}"), class_name)
    return cls(problem.pool, **params).fit(problem.X, problem.y)


def assert_labels_equal_deslib(name, problem, params, deslib_params):
    fusion = fit_dynens(name, problem, **params)
    class_path, fixed_params = DESLIB_METHODS[name]
    deslib_model = fit_deslib(class_path, problem, **fixed_params, **deslib_params)
    if name == "logarithmic":
        # DESlib's threshold is 1 / C, although a random classifier's competence is 0.
        deslib_model.selection_threshold = 0.0
    # Where no learner is competent, DESlib's weighted vote is 0 / 0.
    is_defined = ~np.isnan(np.asarray(deslib_model.predict_proba(problem.X_query))).any(axis=1)

    assert is_defined.mean() > 0.95
    np.testing.assert_allclose(fusion.weights(*problem.query_tensors)[~is_defined], 1 / len(problem.pool))
    y_pred = fusion(*problem.query_tensors).argmax(1)
    np.testing.assert_array_equal(y_pred[is_defined], deslib_model.predict(problem.X_query)[is_defined])


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("name", DESLIB_METHODS)
def test_labels_equal_deslib_with_default_params(name, n_classes):
    assert_labels_equal_deslib(name, make_problem(n_classes), {}, {})


@pytest.mark.parametrize(
    ("name", "params", "deslib_params"),
    [
        *(
            (name, {"frienemy": True}, {"DFP": True})
            for name in ("ola", "knora_e", "knora_u", "knop", "des_p")
        ),
        *((name, {"hardness": 0.3}, {"with_IH": True}) for name in ("ola", "knora_u", "meta_des")),
        ("knora_e", {"hardness": 0.25, "safe_k": 5}, {"with_IH": True, "IH_rate": 0.25, "safe_k": 5}),
        *((name, {"combine": "soft"}, {"voting": "soft"}) for name in ("knora_e", "knora_u", "des_p")),
        *((name, {"mode": "weighting"}, {"mode": "weighting"}) for name in ("meta_des", "rrc")),
        *((name, {"mode": "hybrid"}, {"mode": "hybrid"}) for name in ("meta_des", "rrc")),
        ("des_p", {"mode": "hybrid", "k": 8}, {"mode": "hybrid", "k": 8}),
        ("meta_des", {"k": 10, "k_outputs": 3}, {"k": 10, "Kp": 3}),
        ("mcb", {"similarity": 0.5}, {"similarity_threshold": 0.5}),
    ],
)
def test_labels_equal_deslib_with_custom_params(name, params, deslib_params):
    assert_labels_equal_deslib(name, make_problem(3), params, deslib_params)


@pytest.mark.parametrize("name", ["ola", "a_posteriori", "knora_e", "knop", "meta_des", "exponential"])
def test_estimator_labels_equal_deslib_for_bagging_with_feature_subsets(name):
    problem = make_problem(3)
    # The estimator standardizes by the reference samples, and DESlib does not.
    scaler = StandardScaler().fit(problem.X)
    X = scaler.transform(problem.X)
    X_query = scaler.transform(problem.X_query)
    bagging = BaggingClassifier(GaussianNB(), 7, max_samples=50, max_features=3, random_state=0)
    bagging.fit(X, problem.y)
    class_path, fixed_params = DESLIB_METHODS[name]

    model = DynamicEnsembleClassifier(bagging, name, cv="prefit").fit(X, problem.y)

    deslib_model = fit_deslib(class_path, problem._replace(pool=bagging, X=X), **fixed_params)
    np.testing.assert_array_equal(model.predict(X_query), deslib_model.predict(X_query))


@pytest.mark.parametrize("name", ["rrc", "exponential", "logarithmic", "minimum_difference"])
def test_evidence_equals_deslib_source_competence(name):
    problem = make_problem(4)
    class_path, _ = DESLIB_METHODS[name]
    fusion: SelectionFusion = fit_dynens(name, problem)
    np.testing.assert_allclose(
        fusion.reference_set.evidence, fit_deslib(class_path, problem).C_src_, atol=1e-12
    )


def compute_untied_mask(accuracy, double_faults):
    """Return (n,) bool, true where selecting 3 learners by accuracy, then 2 by diversity, involves no tie."""
    order = np.argsort(-accuracy, axis=1)
    sorted_accuracy = np.take_along_axis(accuracy, order, axis=1)
    sorted_faults = np.sort(np.take_along_axis(double_faults, order[:, :3], axis=1), axis=1)
    has_accuracy_margin = sorted_accuracy[:, 2] > sorted_accuracy[:, 3] + 1e-9
    has_diversity_margin = sorted_faults[:, 2] > sorted_faults[:, 1] + 1e-9
    return has_accuracy_margin & has_diversity_margin


def test_des_knn_accuracy_diversity_and_untied_labels_equal_deslib():
    problem = make_problem(3)
    fusion = fit_dynens("des_knn", problem, diverse=0.2)
    region = fusion.find_region(*problem.query_tensors)
    deslib_model = fit_deslib("des.DESKNN", problem, pct_diversity=0.2)
    _, neighbor_indices = deslib_model.get_competence_region(problem.X_query)
    accuracy, diversity = deslib_model.estimate_competence(neighbor_indices)
    is_untied = compute_untied_mask(accuracy, -diversity)

    np.testing.assert_allclose(fusion.method.competence(region), accuracy)
    np.testing.assert_allclose(region.mean(region.evidence), -diversity)
    assert is_untied.sum() > 20
    y_pred = fusion(*problem.query_tensors).argmax(1)
    np.testing.assert_array_equal(y_pred[is_untied], deslib_model.predict(problem.X_query)[is_untied])


def test_des_clustering_centers_and_selected_learners_equal_deslib():
    problem = make_problem(3)
    fusion: ClusterFusion = fit_dynens("des_clustering", problem, diverse=0.2)
    kmeans = KMeans(5, random_state=0)
    deslib_model = fit_deslib("des.DESClustering", problem, pct_diversity=0.2, clustering=kmeans)
    is_untied = compute_untied_mask(deslib_model.performance_cluster_, -deslib_model.diversity_cluster_)

    np.testing.assert_allclose(fusion.centers, deslib_model.clustering_.cluster_centers_)
    assert is_untied.sum() >= 3
    selected_indices = fusion.selection_mask.nonzero()[:, 1].view(5, 2)
    np.testing.assert_array_equal(selected_indices[is_untied], np.sort(deslib_model.indices_)[is_untied])


def compute_deskit_weights(name, problem, outputs, **params):
    """Fit deskit's method on the reference `outputs`, and return its (n, M) weights for the queries."""
    module_name = name.replace("_", "")
    cls = getattr(import_module(f"deskit.des.{module_name}"), module_name.upper())
    task = "classification" if problem.outputs.ndim == 3 else "regression"
    deskit_model = cls(task, preset="exact", **params)
    deskit_model.fit(problem.X, problem.y, dict(enumerate(outputs.swapaxes(0, 1))))
    return np.array([list(weights.values()) for weights in deskit_model.predict_weights(problem.X_query)])


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("name", ["dews_u", "dews_i", "dews_v", "dews_iv", "dews_t"])
def test_dews_weights_equal_deskit(name, n_classes):
    problem = make_problem(n_classes)
    fusion = fit_dynens(name, problem)
    metric = "log_loss" if n_classes else "mae"
    expected = compute_deskit_weights(name, problem, problem.outputs, metric=metric, mode="min")
    # Where a trend extrapolates to a negative log loss, deskit's ratio of errors is undefined.
    local_errors = fusion.method.compute_local_error(fusion.find_region(*problem.query_tensors))
    is_defined = local_errors.amin(1).numpy() > 1e-12

    assert is_defined.mean() > 0.9
    weights = fusion.weights(*problem.query_tensors)
    np.testing.assert_allclose(weights[is_defined], expected[is_defined], atol=1e-9)


def test_knora_iu_weights_equal_deskit():
    problem = make_problem(3)
    fusion = fit_dynens("knora_iu", problem)
    predicted_labels = problem.outputs.argmax(2)
    expected = compute_deskit_weights("knora_iu", problem, predicted_labels, metric="accuracy", mode="max")
    np.testing.assert_allclose(fusion.weights(*problem.query_tensors), expected, atol=1e-9)


def test_ola_regression_weights_equal_deskit():
    problem = make_problem(0)
    fusion = fit_dynens("ola", problem, k=10)
    expected = compute_deskit_weights("ola", problem, problem.outputs, k=10)
    np.testing.assert_array_equal(fusion.weights(*problem.query_tensors), expected)


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("name", ["lwse_u", "lwse_i"])
def test_lwse_weights_equal_deskit(name, n_classes):
    problem = make_problem(n_classes)
    fusion = fit_dynens(name, problem)
    expected = compute_deskit_weights(name, problem, problem.outputs)
    np.testing.assert_allclose(fusion.weights(*problem.query_tensors), expected, atol=1e-6)


@pytest.mark.parametrize(("n_learners", "n_equations"), [(1, 5), (6, 20), (40, 10), (40, 30)])
@pytest.mark.parametrize("is_binary", [False, True])
def test_nnls_loss_equals_scipy_even_without_unique_solution(n_learners, n_equations, is_binary):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(60, n_learners, n_equations))
    targets = rng.normal(size=(60, n_equations))
    if is_binary:
        columns = (columns + targets[:, None] > 0).astype(float)
        targets = (targets > 0).astype(float)
    expected_losses = [scipy_nnls(matrix.T, target)[1] for matrix, target in zip(columns, targets)]

    coefficients = solve_nnls(torch.tensor(columns), torch.tensor(targets)).numpy()

    assert (coefficients >= 0).all()
    losses = np.linalg.norm(np.einsum("nm,nmr->nr", coefficients, columns) - targets, axis=1)
    np.testing.assert_allclose(losses, expected_losses, atol=1e-7)
