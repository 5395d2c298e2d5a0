"""Dynamics × observations × loadings × missing entries × trials × windows × devices × precision.

Any smooth law has E[∇U] = 0 and E[(x - m) ∇U] = 1 in each entry. Both are checked on the draws,
with a gradient written afresh in float64. Set JAXHMM_SAMPLING_SEEDS=0:100 for a long search.
"""

import os

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxhmm as jh
from jaxhmm import dynamics, observations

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


@pytest.mark.parametrize("seed", SEEDS)
def test_draws_satisfy_steins_identities(seed):
    random = np.random.default_rng(seed)
    dim, lengths = (
        random.choice([1, 2, 3, 3, 34]),
        random.integers(0, 90, random.integers(1, 4)) + 1,
    )
    family, draw, slope = FAMILIES[random.integers(4)]
    loading = random.normal(size=(dim + 1, dim)) / (2 * dim**0.5) if random.random() < 0.5 else None
    matrix = np.eye(dim) if loading is None else loading
    shapes = [(n, len(matrix)) for n in lengths]
    y = [np.where(random.random(shape) < 0.2, np.nan, draw(random, shape)) for shape in shapes]
    cut = jh.Windows(int(random.integers(10, 60)), int(random.integers(0, 40)))
    mesh = jax.sharding.Mesh(jax.devices()[: random.integers(2, 5)], "time")
    options = [{}, {"windows": cut}, {"windows": cut, "mesh": mesh}][seed % 3]
    with jax.enable_x64(bool(random.integers(2))):
        motion, a, force = random_dynamics(random, seed % 4, dim)
        model = jh.StateSpaceModel(motion, family(offset=-0.5, loading=loading))
        samples = jh.sample_paths(model, y, jax.random.key(seed), 1200, keep=jh.Draws(6), **options)
    assert samples.converged

    scores, products = [], []
    for x, data in zip(samples.draws, y, strict=True):
        gradient = np.nan_to_num(slope(x @ matrix.T - 0.5, data)) @ matrix
        pull = force(x[:, 1:] - x[:, :-1] @ a.T)
        gradient += np.concatenate([x[:, :1], pull], 1)
        gradient[:, :-1] -= pull @ a
        scores.append(np.ravel(gradient.mean(0) / gradient.std(0) * len(x) ** 0.5))
        products.append(((x - x.mean(0)) * gradient).sum((1, 2)))
    scores, product = np.concatenate(scores), sum(products) / (lengths.sum() * dim)
    assert np.mean(scores**2) < 1.5 + 8 / len(scores) ** 0.5
    assert abs(product.mean() - 1) < 0.01 + 5 * product.std() / len(product) ** 0.5
