"""Inference in hidden Markov models, beside hmmlearn (float64) and dynamax.

Each case has normal columns and about 0.9 on the transition's diagonal, unless it says otherwise.
"""

import logging
from functools import partial
from operator import attrgetter

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm import emissions

# (sequences, steps, states)
LONG = [(1, 1_000_000, 2), (1, 1_000_000, 4), (1, 200_000, 16), (1, 50_000, 64), (1, 5_000, 256)]
BATCHES = [(5_000, 200, 4), (1_000, 200, 16), (250, 200, 64)]
SHORT = [(1, 100, 4), (1, 1_000, 4)]
CALLS = ["log-likelihood", "smoothing", "Viterbi", "EM step", "gradient"]
# The steps of one timed fit. It also scores the model that it returns, and that time counts too.
EM_STEPS = 4


def problem(count, steps, states, columns=3, transition=None, spread=1.0):
    """A model's arrays, and data of shape (count, steps, columns) drawn from it."""
    rng = np.random.default_rng(states)
    if transition is None:
        transition = 0.9 * np.eye(states) + 0.1 * rng.dirichlet(np.full(states, 5.0), states)
    mean = spread * rng.normal(size=(states, columns))
    arrays = np.full(states, 1 / states), transition, mean, np.ones((states, columns))
    _, y = build(*arrays).sample(jax.random.key(0), count * steps)
    return arrays, np.array(y).reshape(count, steps, columns)


def build(initial, transition, mean, scale):
    return jh.HMM(initial, transition, emissions.Normal(mean, scale))


def our_calls(arrays, y, **options):
    """Each call returns the total log-probability first, so that the answers can be compared."""
    hmm = build(*arrays)
    data = y if isinstance(y, list) else y[0] if len(y) == 1 else jh.Sequences(y)
    gradient = jax.jit(jax.value_and_grad(lambda hmm, data: hmm.log_likelihood(data).sum()))

    def smooth():
        result = hmm.smooth(data, **options)
        return result.log_likelihood, result.probs

    def viterbi():
        result = hmm.viterbi(data, **options)
        return result.log_prob, result.states

    return {
        "log-likelihood": lambda: (hmm.log_likelihood(data, **options),),
        "smoothing": smooth,
        "Viterbi": viterbi,
        "EM step": lambda: (jh.fit_em(hmm, data, max_steps=EM_STEPS, tol=0).history[0],),
        "gradient": lambda: gradient(hmm, data),
    }


def hmmlearn_calls(arrays, y, implementation="scaling"):
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    data = y.reshape(-1, y.shape[-1]).astype(float), [y.shape[1]] * len(y)

    def model():
        hmm = GaussianHMM(len(arrays[0]), init_params="", n_iter=1, implementation=implementation)
        hmm.startprob_, hmm.transmat_, hmm.means_, hmm.covars_ = *arrays[:3], arrays[3] ** 2
        return hmm

    hmm = model()
    return {
        "log-likelihood": lambda: (hmm.score(*data),),
        "smoothing": lambda: hmm.score_samples(*data),
        "Viterbi": lambda: hmm.decode(*data),
        "EM step": lambda: (model().fit(*data).monitor_.history[0],),
    }


def dynamax_calls(arrays, y):
    """Its array-level functions with a plain density, which are faster than its model classes.

    Its EM step is the E-step alone, with no emission statistics, and its Viterbi gives no score.
    """
    from dynamax import hidden_markov_model as dynamax

    params = [jax.numpy.asarray(array) for array in arrays]
    data = jax.numpy.asarray(y[0] if len(y) == 1 else y)

    def mapped(function):
        def call(params, y):
            initial, transition, mean, scale = params
            scores = jax.scipy.stats.norm.logpdf(y[:, None], mean[None], scale[None]).sum(-1)
            return function(initial, transition, scores)

        return call if len(y) == 1 else jax.vmap(call, (None, 0))

    def smoother(*fields):
        read = attrgetter("marginal_loglik", *fields)
        return mapped(lambda *args: read(dynamax.hmm_smoother(*args)))

    log_likelihood = mapped(lambda *args: (dynamax.hmm_filter(*args).marginal_loglik,))
    calls = {
        "log-likelihood": log_likelihood,
        "smoothing": smoother("smoothed_probs"),
        "Viterbi": mapped(lambda *args: (None, dynamax.hmm_posterior_mode(*args))),
        "EM step": smoother("smoothed_probs", "trans_probs"),
        "gradient": jax.value_and_grad(lambda *args: log_likelihood(*args)[0].sum()),
    }
    compiled = {name: jax.jit(call) for name, call in calls.items()}
    return {name: lambda call=call: call(params, data) for name, call in compiled.items()}


def compare(group, case, ours, peers, calls=CALLS):
    for call in calls:
        answer, seconds, first = measure(ours[call])
        seconds /= EM_STEPS if call == "EM step" else 1
        times = {}
        for name, theirs in peers.items():
            if call in theirs:
                other, times[name], _ = measure(theirs[call])
                check_agreement(call, answer, other, name)
        yield Row(group, f"{case}: {call}", seconds, first, times)


def check_agreement(call, ours, theirs, peer):
    # dynamax adds the steps in turn in float32, which costs it three digits on long series.
    rough = peer == "dynamax"
    if theirs[0] is not None:
        assert_allclose(np.sum(ours[0]), np.sum(theirs[0]), rtol=5e-3 if rough else 1e-5)
    if call in ("smoothing", "Viterbi"):
        values = np.ravel(getattr(ours[1], "values", ours[1]))
        differs = np.abs(values - np.ravel(theirs[1])) > 1e-3
        assert differs.mean() < (0.1 if rough and call == "Viterbi" else 1e-3), (call, peer)


def grid(group, shapes, peers, columns=3):
    for count, steps, states in shapes:
        arrays, y = problem(count, steps, states, columns)
        others = {"hmmlearn": hmmlearn_calls, "dynamax": dynamax_calls} if peers else {}
        others = {name: calls(arrays, y) for name, calls in others.items()}
        case = f"{count:,} × {steps:,}, K = {states}"
        yield from compare(group, case, our_calls(arrays, y), others)


def short_under_jit(peers):
    """Called as dynamax is: compiled by the caller, on device data, so with no checks."""
    for _, steps, states in SHORT:
        arrays, y = problem(1, steps, states)
        hmm, data = build(*arrays), jax.numpy.asarray(y[0])
        calls = {
            "log-likelihood": lambda hmm, y: (hmm.log_likelihood(y),),
            "smoothing": lambda hmm, y: attrgetter("log_likelihood", "probs")(hmm.smooth(y)),
            "Viterbi": lambda hmm, y: attrgetter("log_prob", "states")(hmm.viterbi(y)),
        }
        ours = {name: partial(jax.jit(call), hmm, data) for name, call in calls.items()}
        others = {"dynamax": dynamax_calls(arrays, y)} if peers else {}
        case = f"1 × {steps:,}, K = {states}"
        yield from compare("One short sequence, under jit", case, ours, others, list(calls))


def run(peers):
    yield from grid("One long sequence", LONG, peers)
    yield from grid("Batches of short sequences", BATCHES, peers)
    yield from grid("One short sequence", SHORT, peers)
    yield from short_under_jit(peers)
