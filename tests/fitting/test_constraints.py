"""Ties, single entries, weights and `build`, against SciPy's optimiser on a plain recursion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxhmm as jh
from jaxhmm import dynamics, emissions, observations, transitions

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
REGIME, STICKY = np.arange(240) // 20 % 2, np.array([[0.9, 0.1], [0.1, 0.9]])
RETURNS, X = RNG.normal(1, 1 + 3 * REGIME), RNG.normal(size=(240, 2))
FITS = {
    "em": jh.fit_em,
    "gradient": jh.fit_gradient,
    "search": lambda start, y, **options: jh.fit(y, start, start.num_states, KEY, **options),
}
every_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


def forward(initial, matrices, scores):
    matrices, total = np.broadcast_to(matrices, (len(scores), *matrices.shape[-2:])), 0
    for step, likelihood in enumerate(np.exp(scores)):
        initial = (initial @ matrices[step] if step else initial) * likelihood
        total, initial = total + np.log(initial.sum()), initial / initial.sum()
    return total


def maximum(log_likelihood, start):
    return -optimize.minimize(lambda x: -log_likelihood(x), start, options={"gtol": 1e-3}).fun


def rows(logits):
    stay = special.expit(logits)
    return np.moveaxis(np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]), (0, 1), (-2, -1))


def normal(y, means, scales):
    return stats.norm.logpdf(y[:, None], means, scales)


@every_fit
def test_a_common_mean(fit):
    start = jh.HMM([1, 0], STICKY, emissions.Normal([0.0, 3.0], [1.0, 3.0]))
    found = fit(start, RETURNS, tied="emission.mean")
    best = maximum(
        lambda x: forward(np.eye(2)[0], rows(x[:2]), normal(RETURNS, x[2], np.exp(x[3:]))),
        [2, 2, 1, 0, 1],
    )
    assert_allclose(found.log_likelihood, best, atol=1e-3)
    assert found.converged and found.num_parameters == 5 == len(found.covariance)
    assert (
        np.ptp(np.asarray(found.model.emission.mean))
        == 0
        == np.ptp(found.standard_errors().emission.mean)
    )


@every_fit
def test_one_probability_is_held_and_one_is_shared(fit):
    y = np.where(RNG.random(240) < 0.2, 2, np.where(RNG.random(240) < 0.15, 1 - REGIME, REGIME))
    start = jh.HMM([1, 0], STICKY, emissions.Categorical([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3]]))
    found = fit(start, y, frozen="transition[0, 1]", tied="emission.probs[:, 2]", prior=0.0)

    def log_likelihood(x):
        probs = np.c_[special.expit(-x[1]) * rows(x[2:]), np.full(2, special.expit(x[1]))]
        return forward(np.eye(2)[0], rows([special.logit(0.9), x[0]]), np.log(probs).T[y])

    assert_allclose(found.log_likelihood, maximum(log_likelihood, [2, -1, 1, 1]), atol=1e-3)
    assert_allclose(found.model.transition[0], [0.9, 0.1], rtol=1e-6)
    assert found.num_parameters == 4 and abs(found.standard_errors().transition[0]).max() < 1e-9


@pytest.mark.parametrize("fit", [jh.fit_em, jh.fit_gradient])
def test_one_slope_is_shared_on_raw_covariates(fit):
    inputs = X * [1, 10] + [0, 2000]
    y = 2 * X[:, 1] + (1 - 2 * REGIME) * (2 + X[:, 0]) + RNG.normal(size=240)
    lines = emissions.Regression([-398.0, -402.0], [[1, 0.2], [-1, 0.2]], 1.0)
    found = fit(jh.HMM([1, 0], STICKY, lines), y, inputs=inputs, tied="emission.coefficients[:, 1]")

    def log_likelihood(x):
        means = x[2:4][None] + X[:, :1] * x[4:6][None] + X[:, 1:] * x[6]
        return forward(np.eye(2)[0], rows(x[:2]), normal(y, means, np.exp(x[7])))

    assert_allclose(
        found.log_likelihood, maximum(log_likelihood, [2, 2, 2, -2, 1, -1, 2, 0]), atol=1e-3
    )
    assert_allclose(*found.model.emission.coefficients[:, 1], rtol=1e-6)


@pytest.mark.parametrize("fit", [jh.fit_em, jh.fit_gradient])
@pytest.mark.parametrize("start", ["stationary", "logistic"])
def test_a_start_that_depends_on_covariates(fit, start):
    moves = transitions.Logistic(STICKY, [[0, 1.0], [-1.0, 0]], columns=[0])
    initial = transitions.LogisticInitial([0.5, 0.5], [0, 1.0], columns=[1])
    truth = jh.HMM(
        start if start == "stationary" else initial, moves, emissions.Normal([0.0, 3.0], 1.0)
    )
    inputs = X.reshape(40, 6, 2)
    y = np.asarray(
        jax.vmap(lambda key, x: truth.sample(key, 6, inputs=x)[1])(
            jax.random.split(KEY, 40), inputs
        )
    )
    options = {"inputs": list(inputs), "frozen": "emission", "stationary": start == "stationary"}
    found = fit(truth.replace(initial=initial), list(y), **options)

    def one(x, y, inputs):
        matrices = rows(x[:2, None] + x[2:4, None] * inputs[None, :, 0])
        first = np.array([matrices[0, 1, 0], matrices[0, 0, 1]])
        first = first if start == "stationary" else np.exp([0, x[4] + x[5] * inputs[0, 1]])
        return forward(first / first.sum(), matrices, normal(y, np.array([[0, 3]]), 1))

    best = maximum(
        lambda x: sum(one(x, *pair) for pair in zip(y, inputs, strict=True)), [2, 2, -1, 1, 0, 1]
    )
    assert_allclose(found.log_likelihood, best, atol=1e-3)
    assert_allclose(found.model.log_likelihood(list(y), inputs=list(inputs)).sum(), best, atol=2e-3)
    assert found.num_parameters == (4 if start == "stationary" else 6)


@every_fit
def test_a_weight_is_a_repetition(fit):
    start, parts = (
        jh.HMM([0.5, 0.5], STICKY, emissions.Normal([0.0, 3.0], [1.0, 3.0])),
        np.split(RETURNS, 4),
    )
    weighted, repeated = (
        fit(start, parts, weights=[2, 0, 1, 3]),
        fit(start, [parts[i] for i in (0, 0, 2, 3, 3, 3)]),
    )
    assert_allclose(
        [weighted.log_likelihood, weighted.bic], [repeated.log_likelihood, repeated.bic], atol=2e-3
    )
    errors = [one.standard_errors().emission.scale for one in (weighted, repeated)]
    assert_allclose(*errors, rtol=0.01)


def test_build_with_zeros_and_redundant_logits():
    def build(params):
        matrix = jax.nn.softmax(params["logits"])
        scales = jnp.exp(jnp.stack(params["scales"]))
        return jh.HMM(jnp.eye(2)[0], matrix, emissions.Normal(jnp.full(2, params["mean"]), scales))

    params = {"logits": 2 * np.eye(2), "mean": 0.0, "scales": [0.0, 1.0]}
    built = jh.fit_gradient(params, RETURNS, build=build, stationary=True)
    tied = jh.fit_em(build(params), RETURNS, tied="emission.mean", stationary=True)
    assert_allclose([built.log_likelihood, built.aic], [tied.log_likelihood, tied.aic], atol=2e-3)
    assert_allclose(
        built.standard_errors().transition, tied.standard_errors().transition, rtol=0.01
    )
    table = built.to_frame()
    assert_allclose(
        table.standard_error["mean"], tied.standard_errors().emission.mean[0], rtol=0.01
    )
    assert table.standard_error.filter(like="logits").isna().all() and "mean: " in repr(built)
    traced = jax.jit(lambda y: jh.fit_gradient(params, y, build=build, frozen="mean").params)(
        RETURNS
    )
    assert traced["mean"] == 0 and traced["scales"][1] > 1


def test_build_for_continuous_states():
    def build(params):
        scale = jnp.exp(params)
        return jh.StateSpaceModel(
            dynamics.LinearGaussian(0.8, scale**2), observations.Normal(scale)
        )

    y = np.asarray(build(np.log(2.0)).sample(KEY, 200)[1])[:, 0]
    lags = abs(np.arange(200)[:, None] - np.arange(200)[None])
    variance = y @ np.linalg.solve(0.8**lags / (1 - 0.8**2) + np.eye(200), y) / 200
    found = jh.fit_gradient(0.0, y, build=build)
    assert_allclose(found.params, np.log(variance) / 2, atol=1e-3)
    assert_allclose(found.covariance, [[1 / 400]], rtol=1e-2)
    assert found.num_parameters == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tied": "emission.mean[0]"}, "only one state"),
        ({"frozen": "emission.mean[2]"}, r"has shape \(2,\)"),
        ({"frozen": "emission.mean[print(1)]"}, r"has shape \(2,\)"),
        ({"tied": "mean"}, "the parameters are"),
        ({"tied": "emission.mean", "frozen": "emission.mean[0]"}, "only one"),
        ({"weights": [1, 2]}, "there are 1 sequences"),
        ({"weights": [-1]}, "negative"),
    ],
)
def test_bad_constraints_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_em(jh.HMM([1, 0], STICKY, emissions.Normal([0.0, 3.0], 1.0)), RETURNS, **options)


def test_cross_validation_scores_what_was_left_out():
    parts = np.split(RETURNS, 4)
    table = jh.compare_states(
        parts, emissions.Normal, [1, 2], KEY, folds=4, prior=jh.Prior(initial=1)
    )
    others = [np.concatenate(parts[:i] + parts[i + 1 :]) for i in range(4)]
    scores = [
        stats.norm.logpdf(y, x.mean(), x.std()).sum() for y, x in zip(parts, others, strict=True)
    ]
    assert_allclose(table.held_out[1], sum(scores), atol=1e-2)
    assert table.best is table.fits[2] and "held out" in repr(table)
    patterns = {k: emissions.Normal(np.ones(k), 1.0) for k in (1, 2)}
    assert (
        jh.compare_states(
            RETURNS, patterns, [1, 2], KEY, folds=2, frozen="emission.mean"
        ).best.model.num_states
        == 2
    )
