import functools
import os
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import dynamics, observations
from jaxhmm.statespace.energy import hessian
from jaxhmm.statespace.energy.window import WindowEnergy
from jaxhmm.statespace.modes import search
from tests.statespace.dense import COUPLED, FAMILIES, Reference, rms
from tests.statespace.quick import quick_jit

pytestmark = pytest.mark.usefixtures("unoptimised")
SEEDS = range(*map(int, os.environ.get("JAXHMM_MAP_SEEDS", "0:2").split(":")))
COUNTS = Reference("Poisson", 0.9, 0.19)
WINDOWS = jh.Windows(length=16, overlap=5)
Y = COUNTS.simulate(np.random.default_rng(0), 100, 1)


def check(reference, y, inputs=None, jit=False, **options):
    """The result, once it is known to be within both the tolerance and its own bound."""
    find = functools.partial(jh.map_path, y=y, inputs=inputs, **options)
    result = (quick_jit(find) if jit else find)(reference.model())
    many = isinstance(y, list)
    trials = zip(y, inputs or [None] * len(y), strict=True) if many else [(y, inputs)]
    exact = np.concatenate([reference.mode(*trial) for trial in trials])
    error = np.asarray(result.path.values if many else result.path) - exact
    assert np.linalg.norm(error) <= result.error_bound
    if result.converged:
        transition, covariance, _ = reference.matrices(exact.shape[1])
        if np.abs(np.linalg.eigvals(transition)).max() < 1:
            unit = np.sqrt(np.diag(scipy.linalg.solve_discrete_lyapunov(transition, covariance)))
        else:
            unit = np.maximum(np.sqrt(np.diag(covariance)), np.abs(exact) / 100)
        assert rms(error / unit) <= options.get("tol", 1e-4)
    return result


@pytest.mark.parametrize("solver", [None, jh.GradientDescent(), jh.Accelerated(), optax.lbfgs()])
def test_every_solver_runs_under_windows(solver):
    assert check(COUNTS, Y, solver=solver, windows=WINDOWS).converged


@pytest.mark.parametrize("solver", [None, jh.GradientDescent(), jh.Accelerated()])
@pytest.mark.parametrize("kind", ["zeros", "burst", "gap"])
def test_awkward_counts(kind, solver):
    y = 0 * Y if kind == "zeros" else Y.copy()
    y[48] = 10_000 * (kind == "burst")
    if kind == "gap":
        y[10:90] = np.nan
    assert check(COUNTS, y, solver=solver, windows=WINDOWS).converged


@pytest.mark.parametrize(
    ("s", "start", "path"),
    [
        (1, 1, [12 / 13, 23 / 13, 31 / 13]),
        (1e-5, 1, [12 / 13, 23 / 13, 31 / 13]),
        (1, 1e8, [1.5, 2, 2.5]),
    ],
)
def test_random_walks_in_any_units(s, start, path, precision):
    reference = Reference("Normal", 1.0, s**2, start * s**2, scale=s)
    result = check(reference, s * np.array([[1.0], [2], [3]]))
    assert result.converged and result.error_bound < 1e-4 * s
    assert_allclose(np.asarray(result.path)[:, 0] / s, path, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:map_path stopped")
@given(
    seed=st.integers(0, 2**31),
    a=st.sampled_from([-0.9, 0.0, 0.5, 0.95, 0.999]),
    variance=st.sampled_from([1e-4, 0.1, 4.0]),
    max_steps=st.sampled_from([1, 2, 4, 1000]),
    missing=st.sampled_from([0, 0.3]),
)
def test_the_bound_is_never_below_the_error(seed, a, variance, max_steps, missing):
    reference = Reference("Poisson", a, variance, offset=seed % 5 - 3.0)
    y = reference.simulate(np.random.default_rng(seed), 100, 1, missing=missing)
    check(reference, y, windows=WINDOWS, max_steps=max_steps)


def test_windows_that_are_far_too_narrow_still_converge():
    assert check(Reference("Poisson", 0.999, 1e-6), Y, windows=WINDOWS).converged


@pytest.mark.parametrize("seed", SEEDS)
def test_features_together(seed):
    """One random combination of dynamics, observations, data, solver, windows and precision."""
    rng, long = np.random.default_rng(seed), seed % 2

    def pick(*options):
        return options[rng.integers(len(options))]

    moves = pick(
        (0.95, 0.1), ([0.5, -0.8], [1, 0.01]), COUPLED, (1.0, 0.001, 4.0), (*COUPLED, 100.0)
    )
    loading = pick(None, rng.normal(size=(3, 2)) / 2, rng.normal(size=(1, 2)))
    lengths = pick([300], [700, 1, 2500], [30] * 90, [40_000]) if long else pick([61], [20, 1, 40])
    channels = 2 if loading is None else len(loading)
    weights = pick(None, rng.normal(size=(channels, 1)))
    reference = Reference(pick(*FAMILIES), *moves, offset=-0.5, loading=loading, weights=weights)
    inputs = [None if weights is None else rng.normal(size=(n, 1)) for n in lengths]
    missing, gap = pick(0, 0.2), pick(0, 0, 0.5)
    y = [reference.simulate(rng, n, 2, z, missing) for n, z in zip(lengths, inputs, strict=True)]
    y[-1][lengths[-1] // 3 :][: int(gap * lengths[-1])] = np.nan
    windows = pick(None, jh.Windows(), jh.Windows(7, 9), jh.Windows(25), jh.Windows(13, 4, False))
    mesh = jax.sharding.Mesh(jax.devices()[:3], "time")
    spread = pick({}, {}, {"mesh": mesh}, {"memory": 1e6 if long else 2e4})
    solver = pick(None, None, jh.GradientDescent(), jh.Accelerated())
    if long:
        windows, solver = jh.Windows(), None
    options = {"windows": windows, "solver": solver, **(spread if windows else {})}
    jit = long and pick(False, False, True)
    with jax.enable_x64(pick(False, True)), warnings.catch_warnings():
        if solver:
            # A first-order method may be too slow for a stiff model, but must then say so.
            warnings.filterwarnings("ignore", "map_path stopped.*max_steps")
        result = check(reference, y, None if weights is None else inputs, jit, **options)
    assert result.converged or "max_steps" in result.reason or not windows.exchange


def trials_with_covariates(*moves):
    rng = np.random.default_rng(0)
    reference = Reference("Poisson", *moves, offset=np.array([-1, 0.5]), weights=np.ones(1) / 2)
    inputs = [rng.normal(size=(steps, 1)) for steps in (2000, 1, 900)]
    return reference, [reference.simulate(rng, len(z), 2, z, missing=0.1) for z in inputs], inputs


@pytest.mark.parametrize("moves", [(0.8, 0.3), (COUPLED[0], COUPLED[1] / 10, 0.01)])
def test_the_warm_start_alone_solves_ordinary_data(moves, monkeypatch):
    monkeypatch.delattr(search, "_solve_window")
    assert check(*trials_with_covariates(*moves)).converged


def test_elimination_takes_over_where_the_curvature_varies_widely():
    assert check(*trials_with_covariates(*COUPLED, 0.01)).converged


@pytest.mark.parametrize("start", [1e-3, 100.0])
def test_the_steady_factor_is_exact_for_complete_normal_data(start, monkeypatch, float64):
    monkeypatch.setattr(hessian, "_MOST_STEADY_PRODUCTS", 1)
    reference = Reference("Normal", *COUPLED, start, loading=np.array([[1, -0.5]]))
    y = reference.simulate(np.random.default_rng(0), 300, 2)
    problem = reference.model().problem(y)
    window, x = WindowEnergy.whole(problem.shared, problem.padded(320)), np.zeros((320, 2))
    step, exact = _steady_step(window, x)
    assert exact
    assert_allclose(-np.asarray(step)[:300], reference.mode(y), atol=1e-9)


@quick_jit
def _steady_step(window, x):
    return hessian.solve_steadily(window, x, window.gradient(x), jnp.asarray(1e-10))


def test_many_interacting_states_use_conjugate_gradients():
    rng = np.random.default_rng(0)
    rotation = 0.9 * np.linalg.qr(rng.normal(size=(33, 33)))[0]
    reference = Reference("Bernoulli", rotation, 0.2, loading=rng.normal(size=(5, 33)) / 3)
    assert check(reference, reference.simulate(rng, 12, 33)).converged
    with pytest.raises(ValueError, match="at most 32 states"):
        jh.laplace(reference.model(), np.zeros((12, 5)))


def test_one_window_of_many_states_is_eliminated_by_cholesky():
    rng = np.random.default_rng(0)
    rotation = 0.9 * np.linalg.qr(rng.normal(size=(13, 13)))[0]
    reference = Reference("Poisson", rotation, 0.2, loading=rng.normal(size=(5, 13)) / 3)
    y = reference.simulate(rng, 12, 13)
    fit = jh.laplace(reference.model(), y)
    for ours, theirs in zip(
        (fit.mean, fit.std, fit.log_likelihood), reference.laplace(y), strict=True
    ):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_new_family_needs_only_its_density_a_bound_and_draws():
    class Probit(observations.AbstractLinked):
        def log_density(self, eta, y):
            return jax.scipy.special.log_ndtr((2 * y - 1) * eta)

        def steepest(self, eta, y):
            return jnp.ones((1, 1))

        def draw(self, key, eta):
            return eta + jax.random.normal(key, eta.shape) > 0

    def energy(x):
        return x @ COUNTS.precision(20, 1) @ x / 2 - scipy.special.log_ndtr(signs * (x - 1)).sum()

    signs = np.sign(Y[:20, 0] - 0.5)
    result = jh.map_path(jh.StateSpaceModel(COUNTS.model().dynamics, Probit(-1.0)), signs > 0)
    best = scipy.optimize.minimize(energy, np.zeros(20), tol=1e-8).x
    assert result.converged and rms(np.asarray(result.path)[:, 0] - best) < 1e-4


def test_a_non_convex_model_reaches_a_minimum_and_proves_nothing(float64):
    moves = dynamics.Nonlinear(jnp.sin, dynamics.StudentT(3, 0.3), dynamics.Gaussian(1.0))
    # Zero is a saddle of this energy.
    seen = observations.Custom(lambda x, y: -2 * (y - x**2) ** 2)
    model, y = jh.StateSpaceModel(moves, seen), np.random.default_rng(0).normal(1, 0.3, 20)
    result, fit = jh.map_path(model, y), jh.laplace(model, y)
    assert result.converged and result.error_bound == np.inf

    def energy(x):
        moved = 2 * np.log1p((x[1:] - np.sin(x[:-1])) ** 2 / 0.27)
        return x[0] ** 2 / 2 + moved.sum() + 2 * np.sum((y - x**2) ** 2)

    best = scipy.optimize.minimize(energy, np.ones(20), method="BFGS").x
    assert_allclose(np.asarray(result.path)[:, 0], best, atol=1e-4)
    second = scipy.optimize.approx_fprime(
        best, lambda x: scipy.optimize.approx_fprime(x, energy, 1e-5), 1e-4
    )
    assert_allclose(np.asarray(fit.std)[:, 0], np.sqrt(np.diag(np.linalg.inv(second))), rtol=5e-3)


def test_derivatives_pass_through_the_path_and_the_likelihood(float64):
    y, weights = np.ones((8, 1)) * [[1, np.nan]] + np.arange(8)[:, None] % 3, np.arange(8.0)

    def reference(theta):
        return Reference("Poisson", COUPLED[0] * theta[0], COUPLED[1], offset=theta[1])

    def ours(theta):
        fit = jh.laplace(reference(theta).model(), y, tol=1e-9)
        return jnp.stack([weights @ fit.mean[:, 1], weights @ fit.std[:, 0], fit.log_likelihood])

    def theirs(theta):
        mean, std, log_likelihood = reference(theta).laplace(y)
        return np.array([weights @ mean[:, 1], weights @ std[:, 0], log_likelihood])

    theta = np.array([0.9, -0.3])
    differences = [(theirs(theta + h) - theirs(theta - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    jacobian, value = quick_jit(jax.jacrev(lambda theta: (ours(theta),) * 2, has_aux=True))(theta)
    assert_allclose(value, theirs(theta), rtol=1e-8)
    assert_allclose(jacobian, np.transpose(differences), rtol=1e-5)


def test_the_likelihood_has_a_derivative_at_a_transition_of_zero():
    def log_likelihood(a):
        model = Reference("Normal", a, 1.0, scale=1.0).model()
        return jh.laplace(model, [1.0, 2.0]).log_likelihood

    # The covariance of y is 2 I + a [[0, 1], [1, 0]] to first order, so the slope is y₀ y₁ / 4.
    assert_allclose(jax.grad(log_likelihood)(0.0), 0.5, rtol=1e-5)


def test_vmap_over_models_and_data():
    def path(offset, y):
        model = eqx.tree_at(lambda model: model.observation.offset, COUNTS.model(), offset)
        return jh.map_path(model, y, windows=WINDOWS).path

    paths = quick_jit(jax.vmap(path))(np.array([0.0, -1.0]), np.stack([Y, Y[::-1]]))
    assert rms(paths[1] - Reference("Poisson", 0.9, 0.19, offset=-1.0).solve(Y[::-1])[0]) < 1e-4


def test_other_lengths_and_parameters_compile_nothing(compilations):
    jh.map_path(COUNTS.model(), Y)
    compilations.clear()
    for steps in (3, 57, 99):
        jh.map_path(Reference("Poisson", 0.5, 0.3).model(), Y[:steps], tol=1e-3)
    assert not compilations


def test_failure_is_reported():
    def run(**options):
        return jh.map_path(COUNTS.model(), Y, windows=WINDOWS, **options)

    with pytest.warns(RuntimeWarning, match="max_steps"):
        result = run(max_steps=1)
    assert not result.converged and result.steps == 1
    with pytest.warns(RuntimeWarning, match="beyond the precision"):
        assert not run(tol=1e-20).converged
    with pytest.warns(RuntimeWarning, match="step size"):
        assert not run(solver=jh.GradientDescent(1e-30), init=Y).converged
    with pytest.raises(ValueError, match="step size"):
        run(solver=jh.GradientDescent(1.0))
    for name, value in {"tol": -1, "max_steps": 0, "solver": "newton", "mesh": 4, "out": Y}.items():
        with pytest.raises(ValueError, match=name):
            run(**{name: value})


def test_an_energy_with_no_minimum_does_not_converge():
    model = jh.StateSpaceModel(dynamics.RandomWalk(1.0), observations.Poisson())
    with pytest.warns(RuntimeWarning, match="no single minimum"):
        assert not jh.map_path(model, np.zeros(5)).converged
    stream = jh.PathStream(model)
    assert len(stream.update(np.zeros(5))) == 0
    with pytest.warns(RuntimeWarning, match="The last states have error"):
        stream.finish()


@pytest.mark.parametrize(
    "reference", [COUNTS, Reference("Normal", *COUPLED, loading=np.ones((1, 2)))]
)
def test_a_stream_gives_the_whole_path_in_bounded_memory(reference):
    y = reference.simulate(np.random.default_rng(1), 300, np.size(reference.transition) // 2 or 1)
    y[100:130] = np.nan
    stream, pieces = jh.PathStream(reference.model()), []
    for chunk in np.split(y, [0, 1, 2, *range(20, 300, 20)]):
        pieces.append(stream.update(chunk))
        assert len(stream.unsettled) < 100
    assert rms(np.concatenate([*pieces, stream.finish()]) - reference.solve(y)[0]) < 1e-5
