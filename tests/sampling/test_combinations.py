"""Dynamics × observations × loadings × gaps × trials × sampler × windows × devices × precision.

The reference is the energy's gradient, written afresh in float64. For a long search, set
JAXHMM_SAMPLING_SEEDS=0:100.
"""

import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxhmm as jh
from jaxhmm import dynamics, observations
from jaxhmm.statespace.sampling.noise import Noise
from jaxhmm.statespace.sampling.start import read_key
from tests.statespace.quick import quick_jit

SEEDS = range(*map(int, os.environ.get("JAXHMM_SAMPLING_SEEDS", "0:2").split(":")))
# Each family, a draw of its data, and the derivative of its energy in the predictor.
FAMILIES = [
    (observations.Poisson, lambda random, n: random.poisson(1, n), lambda eta, y: np.exp(eta) - y),
    (
        observations.Bernoulli,
        lambda random, n: random.random(n) < 0.3,
        lambda eta, y: expit(eta) - y,
    ),
    (
        lambda **parts: observations.NegativeBinomial(2.0, **parts),
        lambda random, n: random.poisson(2, n),
        lambda eta, y: (y + 2) * expit(eta - np.log(2)) - y,
    ),
    (
        lambda **parts: observations.Normal(0.5, **parts),
        lambda random, n: random.normal(size=n),
        lambda eta, y: (eta - y) * 4,
    ),
]


def random_dynamics(random, kind, dim):
    """The dynamics, their transition matrix, and the derivative of their noise's energy."""
    a = np.diag(random.uniform(-0.5, 0.95, dim))
    if kind == 0:
        a = 0.8 * np.linalg.qr(random.normal(size=(dim, dim)))[0]
        noise = 0.2 * np.eye(dim) + 0.1
        return dynamics.LinearGaussian(a, noise, 1.0), a, lambda w: w @ np.linalg.inv(noise)
    if kind == 1:
        return dynamics.LinearGaussian(np.diag(a), 0.3, 1.0), a, lambda w: w / 0.3
    if kind == 2:
        return dynamics.RandomWalk(0.1, 1.0), np.eye(dim), lambda w: w / 0.1
    heavy = dynamics.Nonlinear(np.diag(a), dynamics.StudentT(5, 0.5), dynamics.Gaussian(1.0))
    return heavy, a, lambda w: 6 * w / (5 * 0.25 + w**2)


@pytest.fixture(params=SEEDS)
def case(request):
    """A random model with its data, the options of a run, and ∇U for the paths of one trial."""
    seed, random = request.param, np.random.default_rng(request.param)
    dim, lengths = random.choice([1, 2, 3, 3, 34]), random.integers(1, 91, random.integers(1, 4))
    family, draw, slope = FAMILIES[random.integers(4)]
    loading = random.normal(size=(dim + 1, dim)) / (2 * dim**0.5) if random.random() < 0.5 else None
    matrix = np.eye(dim) if loading is None else loading
    shapes = [(n, len(matrix)) for n in lengths]
    y = [np.where(random.random(shape) < 0.2, np.nan, draw(random, shape)) for shape in shapes]
    cut = jh.Windows(int(random.integers(10, 60)), int(random.integers(0, 40)))
    mesh = jax.sharding.Mesh(jax.devices()[: random.integers(2, 5)], "time")
    options = [{"windows": cut, "mesh": mesh}, {}, {"windows": cut}][seed % 3]

    def prior_gradient(x, force):
        pull = force(x[:, 1:] - x[:, :-1] @ a.T)
        gradient = np.concatenate([x[:, :1], pull], 1)
        gradient[:, :-1] -= pull @ a
        return gradient

    def gradient(x, data):
        return np.nan_to_num(slope(x @ matrix.T - 0.5, data)) @ matrix + prior_gradient(x, force)

    def prior_precision(steps):
        """At the zero path, where the force is linear."""
        units = np.eye(steps * dim).reshape(-1, steps, dim)
        return prior_gradient(units, lambda w: 1e9 * force(w / 1e9)).reshape(len(units), -1)

    with jax.enable_x64(bool(random.integers(2))):
        motion, a, force = random_dynamics(random, seed % 4, dim)
        model = jh.StateSpaceModel(motion, family(offset=-0.5, loading=loading))
        key = jax.random.key(seed)
        yield SimpleNamespace(
            run=lambda *more, **named: jh.sample_paths(model, y, key, *more, **named, **options),
            **{"y": y, "dim": dim, "key": key, "random": random},
            **{"gradient": gradient, "prior_precision": prior_precision},
        )
    if len(SEEDS) > 10:
        jax.clear_caches()  # Each program holds memory maps, of which a process has only so many.


def test_exact_draws_satisfy_steins_identities(case):
    """Any smooth law has E[∇U] = 0 and E[(x - m) ∇U] = 1 in each entry."""
    samples, scores, products = case.run(1200, keep=jh.Draws(6)), [], []
    assert samples.converged
    for x, data in zip(samples.draws, case.y, strict=True):
        gradient = case.gradient(x, data)
        scores.append(np.ravel(gradient.mean(0) / gradient.std(0) * len(x) ** 0.5))
        products.append(((x - x.mean(0)) * gradient).sum((1, 2)))
    scores = np.concatenate(scores)
    product = sum(products) / len(scores)
    assert np.mean(scores**2) < 1.5 + 8 / len(scores) ** 0.5
    assert abs(product.mean() - 1) < 0.01 + 5 * product.std() / len(product) ** 0.5


@pytest.mark.filterwarnings("ignore:.*did not mix")
def test_langevin_steps_follow_their_formula(case, unoptimised):
    averaged, precondition = map(bool, case.random.integers(2, size=2) * [1, case.dim < 32])
    h, count = 0.2 if precondition else 0.01, 50
    start = [0.3 * case.random.normal(size=(len(data), case.dim)) for data in case.y]
    options = {"sampler": jh.ULA(h, averaged, precondition), "init": start, "burn_in": 0}
    samples = case.run(count, keep=jh.Draws(), **options)
    # Keeping each draw makes the windows meet at each step, which this run does not.
    np.testing.assert_allclose(case.run(count, **options).last.values, samples.last.values, 0, 2e-5)

    ends = np.cumsum([len(data) for data in case.y])
    seed, times = read_key(case.key, 1)[0], np.arange(ends[-1])
    normal = quick_jit(jax.vmap(lambda k: Noise(seed, k, times).normal(case.dim)))
    noise = np.asarray(normal(np.arange(count + 1)), float)
    noise = (2 * h) ** 0.5 * ((noise[:-1] + noise[1:]) / 2 if averaged else noise[:-1])
    trials = zip(start, samples.draws, case.y, np.split(noise, ends[:-1], 1), strict=True)
    for trial, (first, draws, data, kicks) in enumerate(trials):
        np.testing.assert_allclose(samples.mean[trial], draws.mean(0), atol=1e-5)
        x = np.concatenate([first[None], draws])
        moves, drift = np.diff(x, axis=0), h * case.gradient(x[:-1], data)
        if not precondition:
            np.testing.assert_allclose(moves + drift, kicks, atol=1e-5)
            continue
        # Any square root of the preconditioner is right, so only the kick's length is known.
        shift = np.tile(np.broadcast_to(samples.sampler._shift, case.dim), len(data))
        metric = case.prior_precision(len(data)) + np.diag(shift)
        kicked = moves.reshape(count, -1) + np.linalg.solve(metric, drift.reshape(count, -1).T).T
        lengths = np.einsum("ki,ij,kj->k", kicked, metric, kicked) ** 0.5
        np.testing.assert_allclose(lengths, (kicks**2).sum((1, 2)) ** 0.5, atol=1e-4)
