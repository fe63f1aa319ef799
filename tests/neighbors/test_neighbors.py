import gc
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from dynens.fusion.su_chen import KNNCompetence
from dynens.neighbors import NeighborIndex, candidate_filters, knn
from dynens.neighbors import index as index_module
from dynens.neighbors.ranking import rank_candidates


def generate_outliers(rng, shape):
    points = rng.normal(size=shape)
    points[::97] *= 1e6
    return points


def generate_one_hot(rng, shape):
    n_samples, n_features = shape
    return np.eye(n_features)[rng.integers(n_features, size=n_samples)]


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "large_offset": lambda rng, shape: rng.normal(size=shape) + 1e9,
    "distant_clusters": lambda rng, shape: rng.normal(size=shape) + 1e4 * rng.integers(3, size=(shape[0], 1)),
    "very_distant_clusters": lambda rng, shape: (
        rng.normal(size=shape) + 1e10 * rng.integers(2, size=(shape[0], 1))
    ),
    "outliers": generate_outliers,
    "unequal_scales": lambda rng, shape: rng.normal(size=shape) * np.logspace(-3, 3, shape[1]),
    "random_walk": lambda rng, shape: rng.normal(size=shape).cumsum(0),
    "large_scale": lambda rng, shape: rng.normal(size=shape) * 1e30,
    "small_scale": lambda rng, shape: rng.normal(size=shape) * 1e-30,
    "integers": lambda rng, shape: rng.integers(4, size=shape),
    "sparse_binary": lambda rng, shape: rng.random(shape) < 0.05,
    "one_hot": generate_one_hot,
    "large_integers": lambda rng, shape: rng.integers(3, size=shape) + 10**5 * rng.integers(2, size=shape),
    "duplicates": lambda rng, shape: rng.normal(size=(5, shape[1]))[rng.integers(5, size=shape[0])],
    "constant": lambda rng, shape: np.ones(shape),
}


def make_dataset(distribution, n_features, n_samples=1600):
    """Return every 16th point as a query, and the others as the reference set."""
    points = DISTRIBUTIONS[distribution](np.random.default_rng(0), (n_samples, n_features))
    return points[::16], np.delete(points, np.s_[::16], axis=0)


def assert_matches_brute_force(result, queries, reference, k, exclude=None):
    all_distances = cdist(queries, reference)
    if exclude is not None:
        all_distances[np.arange(len(queries)), exclude] = np.inf
    expected_indices = all_distances.argsort(axis=1, kind="stable")[:, :k]
    expected_distances = np.take_along_axis(all_distances, expected_indices, axis=1)
    distances, indices = result
    np.testing.assert_array_equal(indices.cpu(), expected_indices)
    np.testing.assert_allclose(distances.cpu(), expected_distances, rtol=1e-6)


@dataclass
class RankingCounts:
    n_queries: int = 0
    n_candidates: int = 0


@pytest.fixture
def ranking_counts(monkeypatch):
    """The total numbers of queries and candidates that the test's searches rank."""
    counts = RankingCounts()

    def count_and_rank(queries, reference, candidates, k):
        counts.n_queries += len(queries)
        counts.n_candidates += int((candidates < len(reference)).sum())
        return rank_candidates(queries, reference, candidates, k)

    monkeypatch.setattr(index_module, rank_candidates.__name__, count_and_rank)
    return counts


@pytest.fixture(params=[True, False], ids=["bfloat16", "float32"])
def cpu_precision(request, monkeypatch):
    """Run the test with and without bfloat16 support on the CPU."""
    monkeypatch.setattr(candidate_filters, "supports_cpu_bfloat16", lambda: request.param)


@pytest.mark.parametrize("n_features", [2, 6, 40])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_search_matches_brute_force(distribution, n_features, cpu_precision):
    queries, reference = make_dataset(distribution, n_features)
    index = NeighborIndex(reference)
    for k in (1, 7, 60):
        assert_matches_brute_force(index.search(queries, k), queries, reference, k)


def test_search_resolves_distances_below_the_filter_precision(cpu_precision):
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(3000, 12))
    reference *= (1 + 1e-9 * rng.random((3000, 1))) / np.linalg.norm(reference, axis=1, keepdims=True)
    reference[50:] *= 1.5
    queries = np.zeros((1, 12))
    assert_matches_brute_force(knn(queries, reference, 5), queries, reference, 5)


def test_tied_one_hot_points_yield_few_candidates(cpu_precision, ranking_counts):
    queries, reference = make_dataset("one_hot", 500)
    assert_matches_brute_force(knn(queries, reference, 10), queries, reference, 10)
    assert ranking_counts.n_candidates < 30 * len(queries)


def test_integer_tie_breaker_is_not_applied_to_fractional_points(cpu_precision):
    queries, reference = make_dataset("one_hot", 200)
    queries[::2, 7] += 1 / 64
    assert_matches_brute_force(knn(queries, reference, 20), queries, reference, 20)
    reference[-1] *= 63 / 64
    assert_matches_brute_force(knn(queries, reference, 20), queries, reference, 20)


@pytest.mark.parametrize("separation", [30, 1e4, 1e10])
@pytest.mark.parametrize("k", [1, 10, 100])
def test_distant_clusters_are_searched_separately(separation, k, cpu_precision, ranking_counts):
    rng = np.random.default_rng(0)
    centers = separation * rng.normal(size=(4, 12))
    # The first cluster has fewer than 100 points, and 40 points lie on the line from it to the second.
    means = centers[rng.choice(4, 2400, p=[0.03, 0.27, 0.3, 0.4])]
    means[1::60] = centers[0] + rng.random((40, 1)) * (centers[1] - centers[0])
    queries, reference = np.split(means + rng.normal(size=means.shape), [400])
    index = NeighborIndex(reference)

    assert_matches_brute_force(index.search(queries, k), queries, reference, k)
    assert len(index._cluster_filter.filters) >= 3
    assert ranking_counts.n_candidates < (3 * k + 100) * len(queries)


def test_search_over_multiple_tiles_matches_scikit_learn():
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(8300, 8))
    reference = rng.normal(size=(5003, 8))
    oracle = NearestNeighbors(n_neighbors=3, algorithm="brute").fit(reference)
    expected_distances, expected_indices = oracle.kneighbors(queries)

    distances, indices = knn(queries, reference, 3)

    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_allclose(distances, expected_distances)


@pytest.mark.parametrize(("n_features", "n_unique_queries"), [(0, 1), (2, 20), (8, 20)])
def test_duplicate_queries_are_searched_once(n_features, n_unique_queries, ranking_counts):
    queries, reference = make_dataset("normal", n_features)
    queries = queries[np.random.default_rng(0).integers(20, size=500)]

    assert_matches_brute_force(knn(queries, reference, 5), queries, reference, 5)
    assert ranking_counts.n_queries == n_unique_queries


@pytest.mark.parametrize("n_features", [2, 19])
@pytest.mark.parametrize("distribution", ["normal", "integers", "duplicates"])
def test_result_is_independent_of_batch_size(distribution, n_features):
    queries, reference = (
        torch.tensor(points * 0.1, dtype=torch.float32) for points in make_dataset(distribution, n_features)
    )
    index = NeighborIndex(reference)

    single_distances, single_indices = zip(*(index.search(query[None], 9) for query in queries[:30]))
    batch_distances, batch_indices = knn(queries, reference, 9)

    assert torch.equal(batch_distances[:30], torch.cat(single_distances))
    assert torch.equal(batch_indices[:30], torch.cat(single_indices))


@pytest.mark.parametrize("n_features", [2, 10])
@pytest.mark.parametrize("distribution", ["normal", "duplicates"])
@pytest.mark.parametrize("k", [1, 5, 299])
def test_exclude_removes_each_point_from_its_neighbors(distribution, n_features, k):
    _, points = make_dataset(distribution, n_features, n_samples=320)
    exclude = torch.arange(len(points))
    assert_matches_brute_force(knn(points, points, k, exclude=exclude), points, points, k, exclude)


@pytest.mark.parametrize("n_features", [0, 1, 8])
@pytest.mark.parametrize(("n_queries", "n_ref", "k"), [(0, 5, 2), (3, 1, 1), (3, 500, 4), (3, 500, 500)])
def test_search_handles_edge_case_shapes(n_queries, n_ref, k, n_features):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(n_queries, n_features))
    reference = rng.normal(size=(n_ref, n_features))
    assert_matches_brute_force(knn(queries, reference, k), queries, reference, k)


def test_distances_are_float32_only_if_both_inputs_are():
    points = torch.eye(3, requires_grad=True)
    assert knn(points, points, 1)[0].dtype == torch.float32
    assert knn(points.double(), points, 1)[0].dtype == torch.float64
    assert knn(points.long(), np.eye(3, dtype=int)[::-1], 1)[0].dtype == torch.float64


def test_search_is_exact_under_reduced_matmul_precision_and_autocast(cpu_precision):
    queries, reference = make_dataset("distant_clusters", 40)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_matches_brute_force(knn(queries, reference, 7), queries, reference, 7)
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.autocast("cpu"):
        assert_matches_brute_force(knn(queries, reference, 7), queries, reference, 7)


@pytest.mark.parametrize("n_features", [2, 10])
def test_no_tensor_is_created_on_the_default_device(n_features):
    _, points = make_dataset("duplicates", n_features)
    exclude = torch.arange(len(points))
    with torch.device("meta"):
        result = knn(points, points, 3, exclude=exclude)
    assert_matches_brute_force(result, points, points, 3, exclude)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_cuda_search_matches_brute_force(distribution):
    queries, reference = make_dataset(distribution, 40)
    assert_matches_brute_force(knn(queries, torch.tensor(reference).cuda(), 7), queries, reference, 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"queries": [[0, 0], [np.nan, 0]]}, "Row 1 of queries contains NaN"),
        ({"reference": [[np.inf, 0]]}, "Row 0 of reference"),
        ({"queries": [0, 0]}, r"shape \(2,\)"),
        ({"queries": [["a", "b"]]}, "real numbers"),
        ({"queries": [[0, 0, 0]]}, "3 features, but reference has 2"),
        ({"k": 0}, "positive integer"),
        ({"k": 1.5}, "positive integer"),
        ({"k": 3}, "only 2 reference rows"),
        ({"k": 2, "exclude": torch.tensor([0])}, "besides the excluded one"),
        ({"exclude": torch.tensor([2])}, "one index from 0 to 1"),
        ({"exclude": torch.tensor([0, 1])}, "each of the 1 queries"),
    ],
)
def test_invalid_input_is_rejected(overrides, message):
    arguments = {"queries": [[0, 0]], "reference": np.eye(2), "k": 1} | overrides
    with pytest.raises(ValueError, match=message):
        knn(**arguments)


def test_module_caches_its_index_until_the_reference_changes_and_does_not_pickle_it():
    points = torch.eye(8)
    module = KNNCompetence(points.clone(), points, torch.ones(8), k=1)
    initial_size = len(pickle.dumps(module))
    first_index = weakref.ref(module.get_index("reference"))
    assert module.get_index("reference") is first_index()
    assert first_index().search(points[:1], 1)[1].item() == 0
    assert len(pickle.dumps(module)) < initial_size + 20

    module.load_state_dict(module.state_dict() | {"reference": points.flip(0)})
    assert module.get_index("reference").search(points[:1], 1)[1].item() == 7
    assert module.double().get_index("reference").reference.dtype == torch.float64
    gc.collect()
    assert first_index() is None


def test_cached_index_runs_identical_searches_once(ranking_counts):
    queries, reference = make_dataset("normal", 6)
    index = NeighborIndex(reference, cache_size=2)

    for k in (7, 10, 5):
        distances, indices = index.search(queries.copy(), k)
        assert_matches_brute_force((distances, indices), queries, reference, k)
        # Modifying a result must not corrupt the cache.
        indices.zero_()
    assert ranking_counts.n_queries == len(queries)

    assert_matches_brute_force(index.search(queries + 1, 7), queries + 1, reference, 7)
    assert_matches_brute_force(index.search(queries, 40), queries, reference, 40)
    assert ranking_counts.n_queries == 3 * len(queries)
