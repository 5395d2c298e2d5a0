"""Whole fits: EM from the same start as the peers, and `jaxhmm.fit` against ten of theirs."""

import logging
import warnings

import jax
import numpy as np

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm import emissions

STEPS = 10
# The family, the states, the columns or symbols, and the length.
SAME_START = [
    ("categorical", 4, 10, 100_000),
    ("categorical", 12, 50, 30_000),
    ("full covariance", 4, 3, 50_000),
    ("full covariance", 8, 12, 20_000),
    ("mixture", 4, 2, 20_000),
    ("Poisson", 3, 1, 100_000),
    ("Poisson", 10, 30, 10_000),
]
FROM_DATA = [
    ("normal", 3, 1, 10_000),
    ("normal", 5, 3, 50_000),
    ("categorical", 3, 6, 10_000),
    ("Poisson", 3, 1, 10_000),
    ("full covariance", 4, 3, 10_000),
]


def make_model(family, states, width, rng):
    transition = 0.9 * np.eye(states) + 0.1 * rng.dirichlet(np.ones(states), states)
    mean = 2 * rng.normal(size=(3 * states, width))
    if family == "categorical":
        emission = emissions.Categorical(0.9 * rng.dirichlet(np.ones(width), states) + 0.1 / width)
    elif family == "Poisson":
        emission = emissions.Poisson(rng.gamma(2, 4 / width**0.5, (states, width)))
    elif family == "normal":
        emission = emissions.Normal(mean[:states], 1.0)
    elif family == "mixture":
        emission = emissions.Mixture(np.full((states, 3), 1 / 3), emissions.Normal(mean, 1.0))
    else:
        factors = rng.normal(size=(states, width, 2 * width))
        emission = emissions.MultivariateNormal(mean[:states], factors @ factors.mT / width)
    return jh.HMM(np.full(states, 1 / states), transition, emission)


def simulate(family, states, width, length):
    rng = np.random.default_rng(0)
    truth = make_model(family, states, width, rng)
    y = np.asarray(truth.sample(jax.random.key(0), length)[1]).reshape(length, -1)
    start = jax.tree.map(lambda x: x + np.float32(0.2 * rng.normal(size=x.shape)), truth)
    return start, y.astype(int if family in ("categorical", "Poisson") else float)


def hmmlearn_model(family, states, **options):
    from hmmlearn import hmm

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    kind, own = {
        "categorical": (hmm.CategoricalHMM, {}),
        "Poisson": (hmm.PoissonHMM, {}),
        "normal": (hmm.GaussianHMM, {}),
        "full covariance": (hmm.GaussianHMM, {"covariance_type": "full", "covars_prior": 0}),
        "mixture": (hmm.GMMHMM, {"n_mix": 3}),
    }[family]
    return kind(states, **own, **options)


def hmmlearn_fit(family, start, y):
    options = {"n_iter": STEPS, "tol": -np.inf, "init_params": "", "implementation": "scaling"}
    peer, e = hmmlearn_model(family, start.num_states, **options), start.emission

    def laws(x):
        return np.float64(x) / np.float64(x).sum(-1, keepdims=True)

    peer.startprob_, peer.transmat_ = laws(start.initial), laws(start.transition)
    if family == "categorical":
        peer.emissionprob_ = laws(e.probs)
    elif family == "Poisson":
        peer.lambdas_ = np.float64(e.rate)
    elif family == "mixture":
        shape = (*e.weights.shape, -1)
        peer.weights_, peer.means_ = laws(e.weights), np.float64(e.components.mean).reshape(shape)
        peer.covars_ = np.float64(e.components.scale).reshape(shape) ** 2
        # Its initialisation runs k-means even when every parameter is given.
        peer._init = lambda *data: None
    else:
        peer.means_, peer.covars_ = np.float64(e.mean), np.float64(e.covariance)
    return peer.fit(y)


def dynamax_fit(family, start, y):
    """Its compiled EM, from the same start. Its priors keep the result from being the same."""
    from dynamax import hidden_markov_model as hmm

    size, e, data = start.num_states, start.emission, jax.numpy.asarray(y)
    if family == "categorical":
        peer, own = hmm.CategoricalHMM(size, 1, e.num_symbols), {"probs": e.probs[:, None]}
    elif family == "Poisson":
        peer, own, data = hmm.PoissonHMM(size, y.shape[1]), {"rates": e.rate}, 1.0 * data
    elif family == "mixture":
        shape = (*e.weights.shape, -1)
        peer = hmm.DiagonalGaussianMixtureHMM(size, 3, y.shape[1])
        own = {"weights": e.weights, "means": e.components.mean.reshape(shape)}
        own["scale_diags"] = e.components.scale.reshape(shape)
    else:
        peer, own = (
            hmm.GaussianHMM(size, y.shape[1]),
            {"means": e.mean, "covariances": e.covariance},
        )
    own = {f"emission_{name}": value for name, value in own.items()}
    chain = {"initial_probs": start.initial, "transition_matrix": start.transition}
    parameters, properties = peer.initialize(**chain, **own)

    @jax.jit
    def run(parameters, data):
        def step(carry, _):
            sums, value = jax.vmap(lambda one: peer.e_step(carry[0], one))(data[None])
            return peer.m_step(carry[0], properties, sums, carry[1]), value

        state = peer.initialize_m_step_state(parameters, properties)
        return jax.lax.scan(step, (parameters, state), length=STEPS)

    return lambda: run(parameters, data)


def same_start(peers, family, states, width, length):
    start, y = simulate(family, states, width, length)
    fit, seconds, first = measure(lambda: jh.fit_em(start, y, max_steps=STEPS, tol=0))
    case = f"{family}, K = {states}, width {width}, {length:,} steps"
    row = Row(f"{STEPS} steps of EM from the same start", case, seconds, first)
    if peers:
        peer, row.peers["hmmlearn"], _ = measure(lambda: hmmlearn_fit(family, start, y), 0)
        # hmmlearn centres a mixture's variances on the old means, so its path differs a little.
        tolerance = 1e-3 if family == "mixture" else 1e-5
        np.testing.assert_allclose(fit.log_likelihood, peer.score(y), tolerance)
        row.peers["dynamax"] = measure(dynamax_fit(family, start, y), 0)[1]
    return row


def from_data(peers, family, states, width, length):
    y = simulate(family, states, width, length)[1]
    ours = {
        "categorical": emissions.Categorical,
        "Poisson": emissions.Poisson,
        "normal": emissions.Normal,
        "full covariance": emissions.MultivariateNormal,
    }[family]
    fit, seconds, first = measure(lambda: jh.fit(y, ours, states, jax.random.key(0)))
    case = f"{family}, K = {states}, width {width}, {length:,} steps"
    row = Row("fit, against ten default hmmlearn fits", case, seconds, first)
    if peers:

        def ten():
            return [hmmlearn_model(family, states, random_state=s).fit(y) for s in range(10)]

        fits, row.peers["hmmlearn"], _ = measure(ten, 0)
        lead = fit.log_likelihood - max(peer.score(y) for peer in fits)
        assert lead > -0.05
        row.note = f"{lead:.1f} nats above their best"
    return row


def run(peers):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="tensorflow_probability|dynamax|sklearn")
        yield from (same_start(peers, *case) for case in SAME_START)
        yield from (from_data(peers, *case) for case in FROM_DATA)
