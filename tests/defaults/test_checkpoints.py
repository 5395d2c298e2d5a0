"""A checkpoint resumes its own run, and any other file is refused and left as it was."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations
from jaxhmm.runtime import identity

Y, KEY = np.arange(100) % 3 // 2, jax.random.key(0)
MOVES = dynamics.LinearGaussian(0.9, 0.19)
COUNTS = jh.HMM([1.0], [[1.0]], emissions.Poisson([1.0]))


def custom(scales):
    return observations.Custom(lambda x, y: -0.5 * (y - x) ** 2 / jnp.asarray(scales)[50] ** 2)


def own_emission(power):
    class Own(emissions.AbstractEntrywise):
        centre: jax.Array

        def log_prob(self, y):
            return -((y - self.centre) ** power)

    return jh.HMM([1.0], [[1.0]], Own(jnp.array([0.1])))


def path(observation, **options):
    return jh.map_path(jh.StateSpaceModel(MOVES, observation), Y, **options).path


def draws(observation, **options):
    model = jh.StateSpaceModel(MOVES, observation)
    return jh.sample_paths(model, Y, KEY, 300, **options).mean


def gradients(model, rate=0.1, **options):
    return jh.fit_gradient(model, Y, optax.sgd(rate), max_steps=3, tol=0, **options).history


# Each takes 0 or 1, for two runs that have the same arrays.
RUNS = {
    "family": lambda n, **o: path((observations.Poisson, observations.Bernoulli)[n](), **o),
    "one entry of a closure": lambda n, **o: path(custom(1 + n * np.eye(999)[50]), **o),
    "solver": lambda n, **o: path(observations.Poisson(), solver=optax.sgd(0.05 + n / 100), **o),
    "sampler's closure": lambda n, **o: draws(custom(np.full(99, 1.0 + n)), **o),
    "kept function": lambda n, **o: draws(
        observations.Poisson(), keep=jh.Draws(100, lambda x: x.sum() * (n + 1)), **o
    ),
    "trials": lambda n, **o: (
        jh.fit_em(jh.HMM([1.0], [[1.0]], emissions.Binomial([0.5], 2 + n)), Y, **o).history
    ),
    "observed trials": lambda n, **o: path(observations.Binomial(2 + n * np.eye(100)[50]), **o),
    "own emission": lambda n, **o: jh.fit_em(own_emission(2 + 2 * n), Y, **o).history,
    "key": lambda n, **o: jh.fit(Y, emissions.Poisson, 1, jax.random.key(n), **o).history,
    "optimiser": lambda n, **o: gradients(COUNTS, 0.1 + n, **o),
    "prior": lambda n, **o: gradients(COUNTS, prior=lambda m: -(n + 1) * m.emission.rate[0], **o),
    "state-space closure": lambda n, **o: gradients(
        jh.StateSpaceModel(MOVES, custom(np.full(99, 1.0 + n))), method="laplace", **o
    ),
}


def assert_refused(run, file, reason):
    before = file.read_bytes()
    with pytest.raises(ValueError, match=f"{file.name}, which {reason}"):
        run()
    assert file.read_bytes() == before


@pytest.mark.parametrize("difference", RUNS)
def test_only_the_same_run_resumes(difference, tmp_path):
    run, file = RUNS[difference], tmp_path / "run.state"
    first = run(0, checkpoint=file)
    assert_refused(lambda: run(1, checkpoint=file), file, "is not from a run with this model")
    np.testing.assert_array_equal(run(0, checkpoint=file), first)


def test_damage_and_other_versions(tmp_path, monkeypatch):
    file = tmp_path / "run.state"

    def run():
        jh.fit_em(COUNTS, Y, checkpoint=file)

    run()
    whole = file.read_bytes()
    for damaged in (whole[:-1], whole[:60], whole + b"0", whole[:-99] + b"\1" + whole[-98:]):
        file.write_bytes(damaged)
        assert_refused(run, file, "is damaged")
    file.write_bytes(b"jaxhmm checkpoint 1\n" + whole[20:])
    assert_refused(run, file, "is not from a run")
    file.write_bytes(whole)
    monkeypatch.setattr(identity, "__version__", "0.0.1")
    assert_refused(run, file, "is not from a run")


def test_a_search_that_turned_to_float64_resumes_there(tmp_path):
    options = {"tol": 1e-10, "checkpoint": tmp_path / "run.state"}
    first = path(observations.Poisson(), **options)
    assert first.dtype == np.float64
    np.testing.assert_array_equal(path(observations.Poisson(), **options), first)


def test_another_process_resumes(tmp_path):
    script = """
import sys, jaxhmm as jh
scale, moves = 2.0, jh.dynamics.LinearGaussian(0.9, 0.19)
model = jh.StateSpaceModel(moves, jh.observations.Custom(lambda x, y: -((y - x) / scale) ** 2))
assert jh.map_path(model, [1.0, 2.0], checkpoint=sys.argv[1]).converged
import multiprocessing
multiprocessing.set_start_method("spawn")
"""
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script, tmp_path / "run.state"], check=True)
