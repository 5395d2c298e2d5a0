"""MAP paths and gradient steps, beside banded Newton, L-BFGS, Kalman smoothers and plain JAX."""

import itertools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
import scipy.special

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm import dynamics, observations

GROUP = "MAP paths"
TOL = 1e-4
A, VARIANCE, OFFSET = 0.95, 1 - 0.95**2, -3.0
LBFGS_SECONDS = 25


def run(peers):
    yield from separable(peers, 100_000, 100)
    yield separable_row(peers, *spikes(1_000_003, 1))[0]
    yield separable_row(peers, *spikes(1_000, 3))[0]
    for family in (observations.Normal, observations.Poisson):
        for steps in (10_000, 100_000):
            yield dense(peers, family, steps, 10, 30)
    yield dense(peers, observations.Poisson, 33_333, 3, 7)
    yield dense(peers, observations.Poisson, 7_777, 24, 50)
    yield gradient_step(100_000, 100)


def spikes(steps, dim):
    model = jh.StateSpaceModel(dynamics.LinearGaussian(A, VARIANCE), observations.Bernoulli(OFFSET))
    return model, np.asarray(model.sample(jax.random.key(0), steps, dim=dim)[1], np.float32)


def timed(model, y):
    result, seconds, first = measure(lambda: jh.map_path(model, y, tol=TOL))
    assert result.converged
    return np.asarray(result.path), seconds, first


def distance(ours, theirs):
    return float(np.sqrt(np.mean((ours - theirs) ** 2)))


def separable_row(peers, model, y):
    path, seconds, first = timed(model, y)
    row = Row(GROUP, f"Bernoulli spikes, n = {len(y):,}, d = {y.shape[1]}", seconds, first)
    if peers:
        theirs, row.peers["banded Newton"], _ = measure(lambda: tridiagonal_newton(y))
        assert distance(path, theirs) < TOL
        row.note = "peer in float64"
    return row, path


def separable(peers, steps, dim):
    model, y = spikes(steps, dim)
    row, path = separable_row(peers, model, y)
    yield row
    if peers:
        seconds, error = lbfgs(y, path)
        note = f"L-BFGS stopped at error {error:.1g}" if error > TOL else ""
        yield Row(GROUP, "The same, against L-BFGS", row.seconds, None, {"optax": seconds}, note)


def tridiagonal_newton(y):
    """Newton's method on all columns at once, laid end to end as one tridiagonal system."""
    y = np.ascontiguousarray(y.T, np.float64)
    x, bands = np.zeros_like(y), np.empty((2, *y.shape))
    while True:
        p = scipy.special.expit(x + OFFSET)
        force = (x[:, 1:] - A * x[:, :-1]) / VARIANCE
        gradient = p - y
        gradient[:, 0] += x[:, 0]
        gradient[:, 1:] += force
        gradient[:, :-1] -= A * force
        bands[0], bands[1] = p * (1 - p) + (1 + A**2) / VARIANCE, -A / VARIANCE
        bands[0][:, [0, -1]] -= A**2 / VARIANCE
        bands[1][:, -1] = 0
        step = banded_solve(bands.reshape(2, -1), gradient)
        x -= np.clip(step, -2, 2)  # The cheapest safeguard: full steps can cycle for ever.
        # Convergence is quadratic, so a step this small leaves an error below the tolerance.
        if np.mean(step**2) < TOL:
            return x.T


def banded_solve(bands, rhs):
    options = {"lower": True, "check_finite": False, "overwrite_ab": True, "overwrite_b": True}
    return scipy.linalg.solveh_banded(bands, rhs.ravel(), **options).reshape(rhs.shape)


def plain_energy(x, y):
    prior = jnp.sum(x[0] ** 2) + jnp.sum((x[1:] - A * x[:-1]) ** 2) / VARIANCE
    return prior / 2 + jnp.sum(jax.nn.softplus(x + OFFSET) - y * (x + OFFSET))


def lbfgs(y, answer):
    """The time that L-BFGS takes to the tolerance, or to its time limit, and its error then."""
    optimiser, y = optax.lbfgs(), jnp.asarray(y)

    def step(x, state, y):
        def energy(x):
            return plain_energy(x, y)

        value, grad = optax.value_and_grad_from_state(energy)(x, state=state)
        updates, state = optimiser.update(grad, state, x, value=value, grad=grad, value_fn=energy)
        return x + updates, state

    x, seconds = jnp.zeros_like(y), 0
    state = jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), optimiser.init(x))
    step = jax.jit(step, donate_argnums=(0, 1)).lower(x, state, y).compile()
    while (error := distance(answer, np.array(x))) > TOL and seconds < LBFGS_SECONDS:
        start = time.perf_counter()
        x, state = jax.block_until_ready(step(x, state, y))
        seconds += time.perf_counter() - start
    return seconds, error


def dense(peers, family, steps, dim, channels):
    rng = np.random.default_rng(0)
    transition = 0.95 * np.linalg.qr(np.eye(dim) + 0.1 * rng.normal(size=(dim, dim)))[0]
    transition *= np.sign(np.diag(transition))
    factor = rng.normal(size=(dim, 2 * dim))
    covariance = VARIANCE * factor @ factor.T / (2 * dim)
    loading = rng.normal(size=(channels, dim)) / (2 * dim**0.5)
    normal = family is observations.Normal
    seen = family(1.0, loading=loading) if normal else family(-1.0, loading=loading)
    model = jh.StateSpaceModel(dynamics.LinearGaussian(transition, covariance), seen)
    y = np.asarray(model.sample(jax.random.key(0), steps)[1], np.float32)
    path, seconds, first = timed(model, y)
    case = f"Dense, {family.__name__}, n = {steps:,}, d = {dim}, N = {channels}"
    row = Row(GROUP, case, seconds, first)
    if peers:
        start = scipy.linalg.solve_discrete_lyapunov(transition, covariance)
        parts = (transition, covariance, start, loading, y)
        # The peer is told in advance the fewest steps that meet the tolerance.
        errors = (distance(path, x) for x in itertools.islice(block_newton(*parts, normal), 20))
        last = next(index for index, error in enumerate(errors) if error < TOL)
        calls = {"banded Newton": lambda: nth(block_newton(*parts, normal), last)}
        for name, call in (calls | (kalman_smoothers(*parts) if normal else {})).items():
            theirs, row.peers[name], _ = measure(call)
            assert distance(path, np.asarray(theirs)) < 2 * TOL, name
    return row


def nth(items, index):
    return next(itertools.islice(items, index, None))


def block_newton(transition, covariance, start, loading, y, normal):
    """The path after each step."""
    steps, dim = len(y), len(transition)
    precision, opening = np.linalg.inv(covariance), np.linalg.inv(start)
    ahead = transition.T @ precision @ transition
    # Entry (j, k) of a step's bands lies k places below the diagonal, in its column j.
    column, depth = np.ogrid[:dim, : 2 * dim]

    def as_bands(own, below=0):
        blocks = np.vstack([own, below + 0 * own, 0 * own])
        return blocks[column + depth, column].ravel()

    prior = np.tile(as_bands(precision + ahead, -precision @ transition), (steps, 1))
    prior[0], prior[-1] = as_bands(opening + ahead, -precision @ transition), as_bands(precision)
    channels = np.array([as_bands(np.outer(row, row)) for row in loading])
    x = np.zeros((steps, dim))
    while True:
        mean = x @ loading.T if normal else np.exp(x @ loading.T - 1)
        force = (x[1:] - x[:-1] @ transition.T) @ precision
        gradient = (mean - y) @ loading
        gradient[0] += opening @ x[0]
        gradient[1:] += force
        gradient[:-1] -= force @ transition
        bands = prior + (channels.sum(0) if normal else mean @ channels)
        step = banded_solve(bands.reshape(-1, 2 * dim).T, gradient)
        x -= step if normal else np.clip(step, -1, 1)
        yield x


def kalman_smoothers(transition, covariance, start, loading, y):
    from dynamax.linear_gaussian_ssm import inference
    from statsmodels.tsa.statespace import kalman_smoother

    channels, dim = loading.shape
    arrays = (np.zeros(dim), start, transition, covariance, loading, np.eye(channels))
    parameters, data = inference.make_lgssm_params(*map(jnp.asarray, arrays)), jnp.asarray(y)
    smooth = jax.jit(lambda *arguments: inference.lgssm_smoother(*arguments).smoothed_means)
    smoother = kalman_smoother.KalmanSmoother(channels, dim, dim)
    smoother.bind(y.astype(np.float64))
    smoother.design, smoother.obs_cov, smoother.selection = loading, np.eye(channels), np.eye(dim)
    smoother.transition, smoother.state_cov = transition, covariance
    smoother.initialize_known(np.zeros(dim), start)
    smoother.set_smoother_output(kalman_smoother.SMOOTHER_STATE)
    return {
        "dynamax": lambda: smooth(parameters, data),
        "statsmodels": lambda: smoother.smooth().smoothed_state.T,
    }


def gradient_step(steps, dim, count=128):
    """The time for each step, with the checks and the certificate shared among `count` steps."""
    (model, y), size = spikes(steps, dim), 0.025
    solver, data = jh.GradientDescent(size), jnp.asarray(y)

    @jax.jit
    def plain(y):
        def step(_, x):
            return x - size * jax.grad(plain_energy)(x, y)

        return jax.lax.fori_loop(0, count, step, jnp.zeros_like(y))

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        ours, seconds, first = measure(
            lambda: jh.map_path(model, y, tol=0, solver=solver, max_steps=count).path
        )
    theirs, their_seconds, _ = measure(lambda: plain(data))
    assert distance(np.asarray(ours), np.asarray(theirs)) < 1e-5
    case = f"A gradient step, n = {steps:,}, d = {dim}"
    return Row(GROUP, case, seconds / count, first, {"jit(grad(U))": their_seconds / count})
