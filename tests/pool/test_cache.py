"""The cache: invalidation, concurrent access, and recovery from killed processes and corrupt files."""

import errno
import multiprocessing
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from joblib import parallel_config
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from dynens import DynamicEnsembleRegressor
from dynens.cli import cache as cache_command
from dynens.pool.cache import Cache, Caches
from dynens.pool.fitted_learner import Pool
from dynens.pool.fitting import PoolOutputs, fit_pool
from dynens.validation.dataset import Dataset

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = RNG.normal(size=60)
# Two learners, each fitted on three folds and on all samples.
N_FITS = 2 * (3 + 1)
FORK_CONTEXT = multiprocessing.get_context("fork")
LOG_FILENAME = "fits.log"


class LoggingRidge(Ridge):
    """A Ridge that appends its process ID to a file in each fit, so that other processes can count fits."""

    cache_version = 1

    def __init__(self, alpha=1.0, log_path=None, delay=0.0):
        super().__init__(alpha)
        self.log_path = log_path
        self.delay = delay

    def fit(self, X, y):
        with Path(self.log_path).open("a") as file:
            print(os.getpid(), file=file)
        time.sleep(self.delay)
        return super().fit(X, y)


class PoolResult(NamedTuple):
    pool: Pool
    pool_outputs: PoolOutputs

    @property
    def n_fitted(self) -> int:
        return self.pool_outputs.fit_counts["fitted"]


def fit_ridge_pool(
    directory, X=X, y=Y, alphas=(1.0, 50.0), delay=0.0, use_cache=True, n_jobs=None
) -> PoolResult:
    learners = {str(alpha): LoggingRidge(alpha, str(directory / LOG_FILENAME), delay) for alpha in alphas}
    dataset = Dataset.from_arrays(X, y, "regression")
    splits = list(KFold(3).split(X))
    caches = Caches(Cache(directory / "cache") if use_cache else None)
    return PoolResult(*fit_pool(learners, dataset, splits, X[:5], caches, n_jobs))


def read_fit_pids(directory):
    """Return the process ID of each fit that has started."""
    log_path = directory / LOG_FILENAME
    return log_path.read_text().split() if log_path.exists() else []


def assert_matches_uncached_fit(result: PoolResult, directory: Path) -> None:
    expected = fit_ridge_pool(directory, use_cache=False)
    np.testing.assert_array_equal(result.pool_outputs.oof_outputs, expected.pool_outputs.oof_outputs)
    np.testing.assert_array_equal(result.pool_outputs.test_outputs, expected.pool_outputs.test_outputs)
    np.testing.assert_array_equal(result.pool.learners[1].estimator.coef_, Ridge(50.0).fit(X, Y).coef_)


def test_warm_cache_fits_nothing_and_starts_no_workers(tmp_path, monkeypatch):
    cold_result = fit_ridge_pool(tmp_path)
    monkeypatch.delattr("dynens.pool.fitting.Parallel")
    warm_result = fit_ridge_pool(tmp_path, n_jobs=2)
    monkeypatch.undo()
    assert cold_result.pool_outputs.fit_counts == {"fitted": N_FITS}
    assert warm_result.pool_outputs.fit_counts == {"cached": N_FITS}
    assert len(read_fit_pids(tmp_path)) == N_FITS
    assert_matches_uncached_fit(warm_result, tmp_path)


def test_only_changed_inputs_invalidate_entries(tmp_path):
    fit_ridge_pool(tmp_path)
    X_perturbed = X.copy()
    X_perturbed[31, 2] += 1e-9
    assert fit_ridge_pool(tmp_path, X=X_perturbed).n_fitted == N_FITS
    assert fit_ridge_pool(tmp_path, y=Y[::-1]).n_fitted == N_FITS
    assert fit_ridge_pool(tmp_path, alphas=(1.0, 50.0, 3.0)).n_fitted == N_FITS // 2


def test_concurrent_processes_divide_tasks_and_run_each_once(tmp_path):
    processes = [
        FORK_CONTEXT.Process(target=fit_ridge_pool, args=(tmp_path,), kwargs={"delay": 0.2}) for _ in range(8)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(read_fit_pids(tmp_path)) == N_FITS
    assert len(set(read_fit_pids(tmp_path))) > 1


def test_killed_process_leaves_no_stale_lock(tmp_path):
    for n_started_fits in (1, 3, 6):
        process = FORK_CONTEXT.Process(target=fit_ridge_pool, args=(tmp_path,), kwargs={"delay": 0.1})
        process.start()
        while len(read_fit_pids(tmp_path)) < n_started_fits:
            assert process.is_alive()
            time.sleep(0.005)
        process.kill()
        process.join()
    result = fit_ridge_pool(tmp_path, delay=0.1)
    assert 0 < result.n_fitted < N_FITS
    assert_matches_uncached_fit(result, tmp_path)


def test_corrupt_entry_is_recomputed(tmp_path):
    fit_ridge_pool(tmp_path)
    for index, path in enumerate(sorted((tmp_path / "cache").glob("*.safetensors"))):
        content = path.read_bytes()
        corruptions = [b"", content[:-9], content[:-40] + bytes(40)]
        path.write_bytes(corruptions[index % len(corruptions)])
    result = fit_ridge_pool(tmp_path)
    assert result.n_fitted == N_FITS
    assert fit_ridge_pool(tmp_path).n_fitted == 0
    assert_matches_uncached_fit(result, tmp_path)


def test_bit_flip_in_any_byte_is_detected(tmp_path):
    cache = Cache(tmp_path)
    cache.write_entry("key", {"held_out": np.arange(6.0).reshape(3, 2)})
    path = tmp_path / "key.safetensors"
    content = path.read_bytes()
    for index in range(len(content)):
        corrupt_content = bytearray(content)
        corrupt_content[index] ^= 1
        path.write_bytes(corrupt_content)
        assert cache.read_entry("key") is None


def test_full_disk_is_reported_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(entry):
        raise OSError(errno.ENOSPC, "No space left on device")

    # `save` is called after the temporary file is opened.
    monkeypatch.setattr("dynens.pool.cache.save", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left on device\. Free disk space, or set cache_dir"):
        fit_ridge_pool(tmp_path)
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".lock"}


def test_unwritable_cache_raises_before_any_fit(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(OSError, match="Cannot write to the cache"):
        fit_ridge_pool(tmp_path)
    assert not (tmp_path / LOG_FILENAME).exists()


def test_clear_preserves_user_files_and_locked_entries(tmp_path, capsys):
    fit_ridge_pool(tmp_path)
    cache_directory = tmp_path / "cache"
    (cache_directory / "user.safetensors").write_text("not a cache entry")
    cache_command.main([str(cache_directory)])
    assert capsys.readouterr().out.startswith(f"{cache_directory}: {N_FITS} entries, ")

    locked_key = "0" * 32
    with Cache(cache_directory).lock_entry(locked_key, blocking=False):
        cache_command.main([str(cache_directory), "--clear"])
    assert "except for 1 that" in capsys.readouterr().out
    assert {path.name for path in cache_directory.iterdir()} == {"user.safetensors", f"{locked_key}.lock"}


def test_world_writable_cache_directory_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    model = DynamicEnsembleRegressor([Ridge()], "mean", cache_dir=tmp_path, random_state=0)
    with pytest.warns(UserWarning, match="is world-writable.* chmod"):
        model.fit(X, Y)
    assert not list(tmp_path.iterdir())


def test_tasks_are_distributed_over_dask_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0")
    with cluster, distributed.Client(cluster) as client, parallel_config(backend="dask"):
        worker_pids = {str(pid) for pid in client.run(os.getpid).values()}
        result = fit_ridge_pool(tmp_path, delay=0.05, n_jobs=-1)
    assert set(read_fit_pids(tmp_path)) == worker_pids
    assert len(read_fit_pids(tmp_path)) == N_FITS
    assert fit_ridge_pool(tmp_path, delay=0.05).n_fitted == 0
    assert_matches_uncached_fit(result, tmp_path)
