"""Small inputs on which scaled recursions give finite, wrong answers, on every schedule."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import jaxhmm as jh
from jaxhmm import emissions
from tests.trellis.reference import path_score, recursions

LEFT_TO_RIGHT = [1, 0], [[0.99, 0.01], [0, 1]]
DENSE = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
STICKY = [0.5, 0.5], [[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]]
# A state that is 800 nats behind is rounded by 3e-5 at each step in float32.
RTOL = {"float32": 3e-6, "float64": 2e-7}
SCHEDULES = [jh.Sequential(), jh.Associative(), jh.Windows(length=4)]
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda s: type(s).__name__)


def behind(n):
    return [0] * 5 + [4] * n + [0] * (2 * n)


# The chain, the second mean, the data, the log-likelihood, and P(state 0) at some steps.
CASES = {
    "falls behind, 5": (LEFT_TO_RIGHT, 4, behind(5), -58.569724, dict.fromkeys(range(20), 1)),
    "falls behind, 15": (LEFT_TO_RIGHT, 4, behind(15), -166.439390, dict.fromkeys(range(50), 1)),
    "falls behind, 100": (LEFT_TO_RIGHT, 4, behind(100), -1083.331551, {104: 1, 304: 1}),
    "glitch": (LEFT_TO_RIGHT, 15, [0, 0, 15, 0, 0, 0], -118.063883, {2: 1}),
    "unreachable": (([1, 0], [[0.9, 0.1], [0.1, 0.9]]), 40, [40, 0, 0], -802.967537, {0: 1}),
    "tiny moves": (STICKY, 2, [0] * 30 + [2] * 30, -76.280384, {29: 0.880797, 30: 0.119203}),
    "outlier": (DENSE, 4, [0, 54, 4], -1255.972927, {1: 0}),
    "missing": (DENSE, 4, [0, np.nan, 4], -4.300045, {1: 0.529493}),
}


def normal_hmm(chain, mean):
    return jh.HMM(*chain, emissions.Normal([0, mean], 1))


@every_schedule
def test_known_answers(schedule, precision):
    for name, (chain, mean, y, log_likelihood, probs) in CASES.items():
        # Missing steps at the end change nothing, and give all the cases one shape.
        y = np.append(y, np.full(305 - len(y), np.nan))
        scores = np.nan_to_num(stats.norm.logpdf(y[:, None], [0, mean]))
        result = jh.trellis.smooth(*chain, scores, schedule=schedule)
        assert_allclose(result.log_likelihood, log_likelihood, rtol=RTOL[precision], err_msg=name)
        first = np.asarray(result.probs)[list(probs), 0]
        assert_allclose(first, list(probs.values()), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_known_answers_through_the_model(name):
    chain, mean, y, log_likelihood, _ = CASES[name]
    assert_allclose(normal_hmm(chain, mean).log_likelihood(y), log_likelihood, rtol=RTOL["float32"])


def test_large_counts(precision):
    hmm = jh.HMM(*DENSE, emissions.Poisson([1e7, 1e7 + 3000]))
    counts = 1e7 + np.array([0, 1000, 3000, 2000])
    assert_allclose(hmm.log_likelihood(counts), -36.625936, rtol=1e-6)


def test_the_worked_example():
    chain = jh.fit_chain(
        [[1, 1, 2, 2, 2, 2, 0], [0, 2, 1, 2, 2, 2, 2], [2, 2, 1, 1], [1, 0, 1, 1, 0, 2, 0]]
    )
    symbols = emissions.Categorical([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]])
    hmm, y = jh.HMM(chain.initial, chain.transition, symbols), [0, 0, 0, 1]
    smoothed, decoded = hmm.smooth(y), hmm.viterbi(y)
    assert_allclose(smoothed.log_likelihood, -2.921140649, rtol=1e-6)
    assert_allclose(smoothed.probs[0], [0.351672, 0.569298, 0.079030], atol=2e-6)
    assert smoothed.states[0] == 1 and decoded.states.tolist() == [1, 1, 0, 2]
    assert_allclose(decoded.log_prob, -4.913471546, rtol=1e-6)


@pytest.mark.parametrize("schedule", [None, jh.Sequential()], ids=repr)
def test_a_million_steps_with_a_closed_form(schedule):
    if schedule and jax.default_backend() != "cpu":
        pytest.skip("a million turns of a loop take minutes on an accelerator")
    law = np.array([0.3, 0.7])
    hmm = normal_hmm((law, [law, law]), 1)
    y = np.random.default_rng(0).normal(0.5, 1.2, 1_000_000).astype(np.float32)
    joint = np.log(law) + stats.norm.logpdf(y[:, None].astype(float), [0, 1])
    terms = logsumexp(joint, 1)
    assert_allclose(hmm.log_likelihood(y, schedule=schedule), terms.sum(), rtol=1e-6)
    parts = hmm.log_likelihood([y[:999_000], y[999_000:]], schedule=schedule)
    assert_allclose(parts, [terms[:999_000].sum(), terms[999_000:].sum()], rtol=1e-6)
    wrong = np.asarray(hmm.viterbi(y, schedule=schedule).states) != joint.argmax(1)
    assert np.all(np.abs(np.diff(joint[wrong])) < 1e-6)


@pytest.mark.parametrize("stay", [1, 0, 1 - 1e-6, 0.999])
def test_a_chain_that_forgets_slowly_or_never(stay):
    chain = [0.4, 0.6], np.array([[stay, 1 - stay], [1 - stay, stay]])
    scores = 0.02 * np.random.default_rng(0).normal(size=(3000, 2))
    expected = recursions(*chain, scores)
    assert_allclose(jh.trellis.smooth(*chain, scores).probs, expected.smoothed, atol=1e-4)
    path = jh.trellis.viterbi(*chain, scores).states
    assert_allclose(path_score(*chain, scores, path), expected.best, atol=1e-4)


@every_schedule
def test_impossible_data_spoils_no_other_sequence(schedule):
    hmm = jh.HMM([1, 0], np.eye(2), emissions.Categorical(np.eye(2)))
    with pytest.warns(UserWarning, match="No path exists: sequence 0"):
        decoded = hmm.viterbi([[0, 1, 0], [0, 0]], schedule=schedule)
    assert decoded.log_prob.tolist() == [-np.inf, 0]
    assert [states.tolist() for states in decoded.states] == [[-1, -1, -1], [0, 0]]
    assert hmm.log_likelihood([[0, 1, 0], [0, 0]], schedule=schedule).tolist() == [-np.inf, 0]


@every_schedule
def test_ties_give_one_path_and_no_splice(schedule):
    path = jh.trellis.viterbi(
        [0.5, 0.5], 1 - np.eye(2), np.zeros((99, 2)), schedule=schedule
    ).states
    assert np.all(np.diff(path) != 0)


def test_one_state_and_no_steps():
    hmm = jh.HMM([1], [[1]], emissions.Normal([0], 1))
    result = hmm.smooth([[], [1.0], [0.0, 2.0]])
    density = stats.norm.logpdf
    assert_allclose(result.log_likelihood, [0, density(1), density(0) + density(2)], rtol=1e-6)
    assert result.probs.padded[..., 0].tolist() == [[0, 0], [1, 0], [1, 1]]
    assert hmm.smooth([]).probs.shape == (0, 1) and hmm.smooth([]).log_likelihood == 0


def test_derivatives_are_finite_at_zeros_and_missing_steps():
    hmm, y = normal_hmm(LEFT_TO_RIGHT, 4), np.array([0, np.nan, 4, 4, 0, 0, 0, 0])
    both = jax.jit(jax.jacfwd(lambda hmm: jax.grad(lambda hmm: hmm.log_likelihood(y))(hmm)))
    leaves = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(both(hmm))])
    assert np.isfinite(leaves).all() and leaves.any()
