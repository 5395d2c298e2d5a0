"""Analysis of chains, against closed forms and dense float64 algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.chain import stationary_distribution

NOTES = np.array([[0, 1, 2], [2, 3, 2], [2, 2, 7]]) / np.array([[3], [7], [11]])
RUIN = np.array([[1, 0, 0, 0], [0.6, 0, 0.4, 0], [0, 0.6, 0, 0.4], [0, 0, 0, 1]])


def chain_of(transition):
    return jh.MarkovChain(np.eye(len(transition))[0], transition)


def switching(a, b):
    return jnp.array([[1 - a, a], [b, 1 - b]])


def birth_and_death(up):
    transition = np.diag(up[:-1], 1) + np.diag(1 - up[1:], -1)
    return transition + np.diag(1 - transition.sum(1).clip(max=1))


def test_worked_example(precision):
    chain = chain_of(NOTES)
    assert chain.is_irreducible() and chain.period() == 1
    assert_allclose(chain.stationary_distribution(), np.array([18, 28, 55]) / 101, rtol=1e-6)
    assert_allclose(chain.second_eigenvalue_modulus(), 0.280782, atol=1e-6)
    assert chain.stationary_distribution().dtype == precision
    for n in (0, 1, 13):
        power = np.linalg.matrix_power(NOTES, n)
        assert_allclose(chain.n_step_transition(n), power, rtol=1e-6)
        assert_allclose(chain.distribution(n), power[0], rtol=1e-6)
    assert_allclose(jax.jit(chain.n_step_transition)(13), power, rtol=1e-6)


def test_two_absorbing_states_have_two_laws(precision):
    chain = chain_of(RUIN)
    assert chain.communicating_classes() == [[0], [1, 2], [3]]
    assert chain.recurrent_classes() == [[0], [3]]
    assert_allclose(chain.stationary_distributions(), np.eye(4)[[0, 3]])
    with pytest.raises(ValueError, match=r"2 recurrent classes.*stationary_distributions"):
        chain.stationary_distribution()
    wins = (1 - 1.5 ** np.arange(4)) / (1 - 1.5**3)
    assert_allclose(chain.absorption_probabilities()[:, 1], wins, rtol=1e-6)
    assert_allclose(chain.hitting_times([0, 3]), [0, 1.4 / 0.76, 1.6 / 0.76, 0], rtol=1e-6)
    assert chain.hitting_times(0).tolist() == [0, np.inf, np.inf, np.inf]
    assert chain.mixing_time() == np.inf


def test_tiny_switch_probabilities(precision):
    chain = chain_of(switching(1e-17, 3e-17))
    for call in (lambda method: method(chain), lambda method: jax.jit(method)(chain)):
        assert_allclose(call(jh.MarkovChain.stationary_distribution), [0.75, 0.25], rtol=1e-5)
        assert_allclose(call(jh.MarkovChain.mixing_time), np.log(3) / 4e-17, rtol=2e-5)
        assert_allclose(call(lambda chain: chain.hitting_times(1)), [1e17, 0], rtol=1e-5)
    assert_allclose(chain.distribution(10**17)[1], (1 - np.exp(-4)) / 4, rtol=1e-5)


def test_periodic_chains_never_mix(precision):
    flip = chain_of(switching(1.0, 1.0))
    assert_allclose(flip.stationary_distribution(), [0.5, 0.5])
    assert flip.period() == 2
    assert flip.mixing_time() == jax.jit(jh.MarkovChain.mixing_time)(flip) == np.inf
    assert chain_of(np.eye(5)[[1, 0, 3, 4, 2]]).period() == 6


def test_one_state():
    chain = jh.MarkovChain([1], [[1]])
    assert chain.stationary_distribution().tolist() == [1]
    assert chain.second_eigenvalue_modulus() == chain.mixing_time() == 0
    assert chain.sample(jax.random.key(0), 3).tolist() == [0, 0, 0]


def test_laws_that_span_more_than_float32():
    two_wells = chain_of(birth_and_death(np.where(np.arange(70) < 35, 0.01, 0.99)))
    law = np.asarray(two_wells.stationary_distribution())
    assert_allclose(law[[0, -1]], (1 - 1 / 99) / 2, rtol=1e-4)
    slope = jnp.asarray(birth_and_death(np.full(70, 0.01)))
    assert_allclose(stationary_distribution(slope)[:9], 98 / 99.0 ** np.arange(1, 10), rtol=1e-5)


@given(seed=st.integers(0, 10**6), size=st.sampled_from([4, 70]))
def test_random_reducible_chains_against_dense_algebra(seed, size):
    rng = np.random.default_rng(seed)
    weights = rng.random((size, size)) * (rng.random((size, size)) < 1.2 / size) + np.eye(size)
    transition = weights / weights.sum(1, keepdims=True)
    limit = np.linalg.matrix_power(transition, 2**22)
    chain = chain_of(transition)
    classes = chain.recurrent_classes()
    laws, chances = chain.stationary_distributions(), chain.absorption_probabilities()
    assert_allclose(np.asarray(chances) @ np.asarray(laws), limit, atol=1e-5)
    recurrent = np.concatenate(classes)
    transient = np.setdiff1d(np.arange(size), recurrent)
    assert limit[:, transient].sum() < 1e-6 < limit.diagonal()[recurrent].min()
    balance = np.eye(len(transient)) - transition[np.ix_(transient, transient)]
    times = np.asarray(chain.hitting_times(recurrent))
    assert_allclose(times[transient], np.linalg.solve(balance, np.ones(len(transient))), rtol=1e-5)


@pytest.mark.parametrize("size", [4, 70])
@pytest.mark.parametrize("leak", 10.0 ** -np.arange(1, 20, 2))
def test_nearly_reducible_chains_keep_their_digits(size, leak, float64):
    """A walk on a weighted graph has a law in proportion to its weights, however weak the links."""
    rng = np.random.default_rng(0)
    side = rng.permutation(size) % 2 == 0
    weights = rng.random((size, size)) * np.where(side[:, None] == side[None], 1, leak)
    weights += weights.T
    law, transition = weights.sum(1) / weights.sum(), weights / weights.sum(1, keepdims=True)
    chain = chain_of(transition)
    assert_allclose(chain.stationary_distribution(), law, rtol=1e-11)
    assert_allclose(jax.jit(lambda: chain.stationary_distribution())(), law, rtol=1e-11)
    # Kac's formula, and its like for the chance of an escape before the return.
    assert_allclose(1 + transition[0] @ np.asarray(chain.hitting_times(0)), 1 / law[0], rtol=1e-11)
    ends = [int(side.argmax()), int(side.argmin())]
    escapes = (transition @ np.asarray(chain.absorption_probabilities(ends)))[ends, [1, 0]]
    assert_allclose(*(law[ends] * escapes), rtol=1e-11)


def test_ordinary_chains_compile_nothing(compilations):
    for chain in map(chain_of, (NOTES, birth_and_death(np.full(21, 0.5)))):
        chain.stationary_distribution(), chain.n_step_transition(9), chain.mixing_time()
        chain.hitting_times(0), chain.absorption_probabilities([0, 2]), chain.log_likelihood([0, 1])
    jh.fit_chain([1, 0, 1])
    assert not compilations


@given(seed=st.integers(0, 10**6))
def test_mixing_time_against_stepping(seed):
    rng = np.random.default_rng(seed)
    transition = 0.9 * np.eye(4)[rng.permutation(4)] + 0.1 * rng.dirichlet(np.full(4, 0.3), 4)
    law = np.linalg.matrix_power(transition, 10**5)
    n = 0
    while abs(np.linalg.matrix_power(transition, n) - law).sum(1).max() / 2 > 0.01:
        n += 1
    assert chain_of(transition).mixing_time(0.01) == n


def test_derivatives_against_closed_forms():
    def answers(rates):
        chain = jh.MarkovChain(jnp.array([1.0, 0]), switching(*rates))
        values = chain.stationary_distribution()[0], chain.hitting_times(1)[0]
        return jnp.array([*values, chain.second_eigenvalue_modulus(), chain.distribution(3)[1]])

    def closed_forms(rates):
        a, b = rates
        return jnp.array([b / (a + b), 1 / a, 1 - a - b, a / (a + b) * (1 - (1 - a - b) ** 3)])

    rates = jnp.array([[0.1, 0.3], [0.02, 0.5]])
    ours, exact = (jax.jit(jax.vmap(jax.jacrev(f)))(rates) for f in (answers, closed_forms))
    assert_allclose(ours, exact, rtol=1e-4, atol=1e-4)


def test_derivatives_at_tiny_and_zero_probabilities():
    slope = jax.jit(jax.grad(lambda a, b: stationary_distribution(switching(a, b))[0]))
    assert_allclose(slope(1e-25, 3e-25), -3e-25 / 4e-25**2, rtol=1e-5)
    assert_allclose(slope(0.0, 0.5), -2, rtol=1e-5)


def test_classes_under_jit_follow_the_structural_zeros():
    chain = chain_of(RUIN)
    chances = jax.jit(jh.MarkovChain.absorption_probabilities)
    assert_allclose(chances(chain), chain.absorption_probabilities(), rtol=1e-5)
    assert_allclose(jax.jit(lambda: chain.stationary_distributions())(), np.eye(4)[[0, 3]])
    unknown = jax.jit(chain_of)(RUIN)
    assert np.isnan(chances(unknown)).all()
    given_targets = jax.jit(lambda chain: chain.absorption_probabilities([0, 3]))(unknown)
    assert_allclose(given_targets, chances(chain), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jh.MarkovChain([1, 0], NOTES), r"\(2,\) and transition \(3, 3\)"),
        (lambda: jh.MarkovChain([1, 0], [[1, 0], [0.7, 0.7]]), r"transition\[1\] is 1.4"),
        (lambda: chain_of(NOTES).hitting_times([0, 3]), r"target\[1\] is 3"),
        (lambda: chain_of(NOTES).hitting_times("dry"), "state's number"),
        (lambda: chain_of(NOTES).absorption_probabilities([0, [0, 1]]), "overlap"),
        (lambda: chain_of(NOTES).distribution(-1), "n is -1"),
        (lambda: chain_of(NOTES).mixing_time(0), "distance is 0"),
        (lambda: jax.jit(jh.MarkovChain.period)(chain_of(NOTES)), "outside jit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
