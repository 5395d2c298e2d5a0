"""The cache of programs, the threads, the limits of a container, and the helpers for XLA."""

import gc
import threading
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm.runtime import fusion, hardware, programs, reductions
from jaxhmm.runtime.executor import available_cores, parallel_map
from jaxhmm.runtime.tuning import ACCELERATOR, CPU, tuned


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(programs, "_cache", {})
    return lambda capacity: monkeypatch.setattr(programs, "CAPACITY", capacity)


def test_the_least_recently_used_program_is_dropped(small_cache, compilations):
    small_cache(2 * programs._LEAST_SIZE)
    double = programs.compiled(lambda x: 2 * x)
    for size in (1, 2, 1, 3, 1):
        assert double(np.ones(size)).tolist() == [2] * size
    assert len(compilations) == 3
    double(np.ones(2))
    assert len(compilations) == 4


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_fresh_optimisers_are_freed(small_cache):
    small_cache(2500)
    hmm, maps, optimisers = jh.HMM([1.0], [[1.0]], jh.emissions.Normal([0.0], 1.0)), [], []
    for _ in range(5):
        optimizer = optax.sgd(0.1)
        jh.fit_gradient(hmm, [1.0, 2.0], optimizer, max_steps=1, tol=0)
        optimisers.append(weakref.ref(optimizer.update))
        gc.collect()
        maps.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert optimisers[0]() is None
    assert maps[-1] <= max(maps[:-1]) + 20


def test_threads_keep_the_order_and_share_the_cores():
    together = threading.Barrier(4)

    def outer(index):
        together.wait(60)
        return available_cores(), parallel_map(lambda x: index * x, range(3))

    with tuned(cores=8):
        assert parallel_map(outer, range(4)) == [(2, [0, i, 2 * i]) for i in range(4)]
        assert available_cores() == 8


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda x: 1 / x, [3, 2, 1, 0, 4], threads=3)


@pytest.mark.parametrize(
    "files",
    [
        {"job/cpu.max": "max 100000", "cpu.max": "50000 100000", "job/memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
    ids=["cgroup 2", "cgroup 1"],
)
def test_the_limits_of_a_container(files, tmp_path, monkeypatch):
    for name, text in (files | {"own": "0::/job"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUP", tmp_path / "own")
    assert (hardware.count_cores(), hardware.host_memory()) == (1, 10**6)


@pytest.mark.parametrize("constants", [CPU, ACCELERATOR], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("states", [1, 3, 20])
def test_the_helpers_change_no_value(constants, states):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(states, 6)), rng.normal(size=(states, states))
    odd = np.array([0, -np.inf, np.inf, np.nan, 1e-30], np.float32)

    @jax.jit
    def compute(x, matrix, odd, index):
        best = reductions.best(x)
        return (
            *(reductions.total(x), reductions.largest(x, 0.5), best, reductions.rows(matrix, best)),
            *(reductions.sum_product(matrix, x), reductions.max_plus(matrix, x)),
            *(fusion.stored(odd), fusion.transposed(x, (-1, 3, 2), index)),
        )

    with tuned(constants):
        found = compute(x, matrix, odd, 0)
    expected = (
        *(x.sum(0), x.max(0).clip(0.5), x.argmax(0), matrix[x.argmax(0)].T),
        *(matrix.T @ x, (matrix[:, :, None] + x[:, None]).max(0)),
        *(odd, x.reshape(-1, 3, 2).T.reshape(2, -1)),
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Other back ends fuse differently.")
def test_the_helpers_stop_fusion():
    def kernels(function):
        return jax.jit(function).lower(jnp.ones((4, 64)), 0).compile().as_text().count(" fusion(")

    def spread(store):
        return lambda x, _: x - store(x[0] + x[1])[None]

    assert kernels(spread(fusion.stored)) > kernels(spread(lambda x: x))
    fused = kernels(lambda x, _: (x + 1).reshape(4, 8, 8).T.reshape(8, -1) * 2)
    assert kernels(lambda x, index: fusion.transposed(x + 1, (4, 8, 8), index) * 2) >= fused + 2
