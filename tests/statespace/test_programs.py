"""What a first call compiles, and the layouts of other machines, run on this one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.runtime.tuning import ACCELERATOR, tuned
from jaxhmm.statespace.energy import problem
from jaxhmm.statespace.windows import driver
from tests.statespace.dense import COUPLED, Reference, rms

KEY = jax.random.key(0)
# No other test has seven channels, so none of these programs has been compiled.
COUNTS, NORMAL = Reference("Poisson", 0.9, 0.19), Reference("Normal", 0.9, 0.19)
Y = COUNTS.simulate(np.random.default_rng(0), 50, 7)
# The most programs, and the most kernels on JAX 0.10 and on later versions.
FIRST_CALLS = {
    "map_path": (lambda: jh.map_path(COUNTS.model(), Y), 4, (90, 170)),
    "laplace": (lambda: jh.laplace(NORMAL.model(), Y), 3, (50, 90)),
    "sample_paths": (lambda: jh.sample_paths(COUNTS.model(), Y[:, 1:], KEY, 400), 7, (230, 380)),
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_a_first_call_compiles_little(name, compilations):
    call, most_programs, most_kernels = FIRST_CALLS[name]
    client = jax.devices()[0].client
    before = client.live_executables()
    call()
    new = [program for program in client.live_executables() if program not in before]
    kernels = sum(program.hlo_modules()[0].to_string().count(" fusion(") for program in new)
    assert 0 < len(compilations) <= most_programs
    assert 0 < kernels <= most_kernels[jax.__version_info__ >= (0, 11)]


def test_the_data_is_read_once(monkeypatch):
    names, read = [], problem.Dataset.read
    monkeypatch.setattr(problem.Dataset, "read", lambda *data: names.append(1) or read(*data))
    jh.laplace(NORMAL.model(), Y)
    # This tolerance is beyond float32.
    assert jh.map_path(NORMAL.model(), Y, tol=1e-10).path.dtype == np.float64
    assert len(names) == 2


@pytest.mark.parametrize("moves", [(0.8, 0.3), COUPLED], ids=["separable", "coupled"])
def test_an_accelerator_searches_in_one_program(moves, compilations, unoptimised):
    reference = Reference("Bernoulli", *moves)
    y = reference.simulate(np.random.default_rng(0), 2500, 2, missing=0.1)
    with tuned(ACCELERATOR, least_compile_work=np.inf):
        result = jh.map_path(reference.model(), y)
        assert not any("sweep" in name for name in compilations)
        compilations.clear()
        shorter = jh.map_path(reference.model(), y[:-10])
        assert not any("one_program" in name for name in compilations)
    assert result.converged and shorter.converged
    assert rms(result.path - reference.mode(y)) < 1e-4


def test_an_accelerator_draws_from_the_same_posterior():
    y = NORMAL.simulate(np.random.default_rng(0), 100, 1)
    mean, std, _ = NORMAL.laplace(y)
    with tuned(ACCELERATOR, least_compile_work=np.inf):
        samples, fit = jh.sample_paths(NORMAL.model(), y, KEY), jh.laplace(NORMAL.model(), y)
    assert samples.converged and rms((np.asarray(samples.mean) - mean) / std) < 0.1
    assert_allclose(np.mean(np.asarray(samples.std) / std), 1, atol=0.03)
    assert_allclose([fit.mean, fit.std], [mean, std], atol=1e-5)


def test_sixty_four_cores_all_get_work(monkeypatch, unoptimised):
    threads, parallel_map = [], driver.parallel_map

    def counted(function, items, count):
        threads.append(count)
        return parallel_map(function, items, count)

    monkeypatch.setattr(driver, "parallel_map", counted)
    y = COUNTS.simulate(np.random.default_rng(0), 64 * 256, 1, missing=0.1)
    with tuned(cores=64, window_cache_entries=256):
        result = jh.map_path(COUNTS.model(), y)
    assert set(threads) == {64}
    assert result.converged and rms(result.path - COUNTS.mode(y)) < 1e-4
