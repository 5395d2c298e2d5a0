"""Data as users hold it gives one result, and bad input an error that names its cause."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm import emissions

CHAIN = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
NORMAL = jh.HMM(*CHAIN, emissions.Normal([0, 4], 1))
SYMBOLS = jh.HMM(*CHAIN, emissions.Categorical([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]))
COUNTS = jh.HMM(*CHAIN, emissions.Poisson([1, 5]))


@pytest.mark.parametrize(
    ("hmm", "bad"),
    [(SYMBOLS, 3), (SYMBOLS, -1), (SYMBOLS, 1.5), (COUNTS, -2), (COUNTS, 0.5), (NORMAL, np.inf)],
)
def test_an_invalid_value_is_named_with_its_place(hmm, bad):
    with pytest.raises(ValueError, match=rf"y\[2\] is {bad}"):
        hmm.log_likelihood([0, 1, bad, 1])


def test_decoding_names_the_sequence_too():
    with pytest.raises(ValueError, match=r"y\[1\]\[0\] is 3"):
        SYMBOLS.viterbi([[0, 1], [3, 0]])


def test_under_jit_an_invalid_value_is_never_clamped():
    assert np.isnan(jax.jit(lambda y: SYMBOLS.log_likelihood(y))(np.array([0, 3, 1])))


@pytest.mark.parametrize(
    ("initial", "transition", "message"),
    [
        ([0.5, 0.5], [[0.9, 0.1], [0.7, 0.7]], r"sum of transition\[1\] is 1.4"),
        ([1.5, -0.5], np.eye(2), r"initial\[1\] is -0.5"),
        ([0.5, 0.5], np.eye(3), r"transition \(3, 3\)"),
        ([0.5, np.nan], np.eye(2), r"initial\[1\] is nan"),
    ],
)
def test_bad_parameters(initial, transition, message):
    with pytest.raises(ValueError, match=message):
        jh.HMM(initial, transition, NORMAL.emission)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NORMAL.smooth(np.zeros((5, 3))), "pass many as a list"),
        (lambda: NORMAL.smooth(["a", "b"]), "jaxhmm.Labels"),
        (
            lambda: jax.jit(lambda hmm: hmm.smooth(1e8 + np.linspace(0, 1, 9)))(NORMAL),
            "jax_enable_x64",
        ),
        (lambda: NORMAL.smooth([0, 1], labels=[0]), "labels has 1 steps"),
        (lambda: NORMAL.smooth([0, 1], schedule="fast"), "schedule is 'fast'"),
        (lambda: jh.Sequences(np.zeros((2, 3)), [1, 4]), r"lengths\[1\] is 4"),
        (lambda: jh.Windows(length=0), "length of Windows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rounded_rows_are_renormalised_and_forbidden_moves_never_taken():
    hmm = jh.HMM([1, 0], [[0.6666, 0.3333], [0.9999, 0]], NORMAL.emission)
    assert_allclose(hmm.transition, [[2 / 3, 1 / 3], [1, 0]], rtol=1e-6)
    states, y = map(np.asarray, hmm.sample(jax.random.key(0), 20_000))
    assert not np.any(states[1:] & states[:-1])
    assert_allclose([states.mean(), y[states == 1].mean()], [0.25, 4], rtol=0.03)


@pytest.mark.parametrize(
    "y",
    [
        np.ma.masked_array([0, 99, 4], [False, True, False]),
        pd.DataFrame({"y": [0, pd.NA, 4]}),
        pd.Series([0, None, 4], dtype="Int64"),
        np.array([[0], [np.nan], [4]]),
        [0, None, 4],
    ],
)
def test_forms_of_missing_data(y):
    assert_allclose(NORMAL.log_likelihood(y), -4.300045, rtol=1e-6)


def test_booleans_integers_and_padding():
    expected = NORMAL.log_likelihood([1.0, 0.0])
    assert NORMAL.log_likelihood(np.array([True, False])) == expected
    assert NORMAL.log_likelihood(jax.numpy.array([1, 0])) == expected
    batch = jh.Sequences([[1, 0, np.inf], [np.inf, 1, 1]], [2, 0])
    assert_allclose(NORMAL.log_likelihood(batch), [expected, 0], rtol=1e-6)


def test_many_lengths_compile_a_handful_of_times(compilations):
    hmm = jh.HMM(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), emissions.Normal([0, 1, 2], 1))
    for length in range(1, 500, 7):
        assert hmm.smooth(np.zeros(length)).probs.shape == (length, 3)
    assert len(compilations) <= 3


def test_a_gap_in_the_inputs_matters_only_where_it_is_read():
    moves = jh.transitions.Logistic([[0.9, 0.1], [0.2, 0.8]], [[0, 1], [-1, 0]])
    hmm = jh.HMM([0.5, 0.5], moves, jh.emissions.Normal([0, 1], 1))
    y, changes = np.array([0.1, 0.9, 1.2, -0.3]), np.array([np.nan, 1, -1, 2])
    filled = hmm.log_likelihood(y, inputs=np.nan_to_num(changes, nan=7))
    assert hmm.log_likelihood(y, inputs=changes) == filled
    with pytest.raises(ValueError, match=r"inputs\[1\] is nan"):
        hmm.log_likelihood(y, inputs=np.roll(changes, 1))
    with pytest.raises(ValueError, match=r"inputs\[0\] is nan"):
        hmm.filter(y, inputs=changes, previous=hmm.filter(y, inputs=changes))


def test_a_column_that_is_no_number_is_named():
    hmm = jh.HMM([1], [[1]], jh.emissions.Normal([[0, 0]], 1))
    with pytest.raises(ValueError, match="column 'day' of y"):
        hmm.smooth(pd.DataFrame({"level": [0.5, 1], "day": ["Mon", "Tue"]}))


def test_the_hidden_chain():
    hmm = jh.HMM([1, 0], [[0.9, 0.1], [0.3, 0.7]], jh.emissions.Poisson([1, 2]))
    np.testing.assert_allclose(hmm.chain.stationary_distribution(), [0.75, 0.25], 1e-5)


def test_an_outcome_that_no_state_emits_is_named_when_it_is_scored():
    hmm = jh.HMM([0.5, 0.5], np.full((2, 2), 0.5), jh.emissions.Categorical([[0.5, 0.5, 0]] * 2))
    with pytest.warns(UserWarning, match=r"y\[1\] is 2, which no state can emit.*prior=") as seen:
        assert hmm.log_likelihood([0, 2, 1]) == -np.inf
    assert seen[0].filename == __file__


def test_a_second_gradient_without_jit_compiles_nothing(compilations):
    hmm = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Normal([0, 1], 1))
    slope = jax.grad(lambda hmm: hmm.log_likelihood(np.arange(5.0)))
    slope(hmm)
    compilations.clear()
    slope(hmm)
    assert compilations == []


def test_an_infinite_state_has_no_segment():
    with pytest.raises(ValueError, match=r"states\[1\] is inf"):
        jh.segments([0, np.inf])
