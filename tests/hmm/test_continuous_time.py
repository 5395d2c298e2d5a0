"""Chains in continuous time, against SciPy's exponential, closed forms and plain recursions."""

import datetime
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special, stats

import jaxhmm as jh
from jaxhmm import emissions
from jaxhmm.hmm.transitions import ContinuousTime
from tests.trellis import reference

ILLNESS = np.array([[-0.5, 0.3, 0.2], [0.1, -0.8, 0.7], [0, 0, 0]])
ERGODIC = np.array([[-0.5, 0.3, 0.2], [0.1, -0.8, 0.7], [2.0, 0, -2.0]])
INITIAL = np.array([0.6, 0.3, 0.1])
NORMAL = emissions.Normal([0.0, 2.0, 4.0], 1.0)
SEEN = emissions.Categorical(np.eye(3))


def generator(rates):
    rates = rates * (1 - np.eye(len(rates)))
    return rates - np.diag(rates.sum(1))


def scores_of(y):
    return np.nan_to_num(stats.norm.logpdf(np.asarray(y)[:, None], [0, 2, 4]))


@pytest.mark.parametrize("covariates", [False, True])
@given(seed=st.integers(0, 2**31))
def test_matrices_are_the_exponential(covariates, seed):
    rng = np.random.default_rng(seed)
    rates = generator(10 ** rng.uniform(-2, 2, (4, 4)) * (rng.random((4, 4)) < 0.7))
    gaps = np.append(10 ** rng.uniform(-4, 2, 6), 0)
    slopes, x = covariates * rng.normal(size=(4, 4, 2)), rng.normal(size=(7, 2))
    with jax.enable_x64(True):
        found = ContinuousTime(rates, slopes if covariates else None).matrices(gaps, x)
    expected = [
        linalg.expm(generator(rates * np.exp(slopes @ z)) * t) for z, t in zip(x, gaps, strict=True)
    ]
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize("slopes", [None, np.zeros((6, 6))])
@pytest.mark.parametrize("gap", [1e-5, 1.0, 15.0, 40.0, 1e5])
def test_a_defective_chain_keeps_the_digits_of_its_smallest_entries(slopes, gap, precision):
    # With equal rates in a row, the jumps so far are Poisson, and Q has one eigenvector for them.
    chain = ContinuousTime(np.eye(6, k=1), slopes)
    hmm = jh.HMM(np.eye(6)[0], chain, emissions.Categorical(np.eye(6)))
    y = jh.Sequences(np.stack([np.zeros(5), np.arange(5)], 1))
    times = jh.Sequences(np.tile([0, gap], (5, 1)))
    found = jax.jit(lambda hmm: hmm.log_likelihood(y, times=times, inputs=times))(hmm)
    tolerance = 3e-6 if precision == "float32" else 1e-13
    np.testing.assert_allclose(found, stats.poisson.logpmf(range(5), gap), tolerance, tolerance)


@pytest.mark.parametrize("gap", [1e-9, 1.0, 1e4, 1e12, 1e30])
def test_a_stiff_chain_and_its_gradient(gap, precision):
    # States 0 and 1 swap a trillion times faster than they exchange with 2, and so act as one.
    def staying(slow):
        chain = ContinuousTime(jnp.array([[0, 1e8, 0], [1e8, 0, 2 * slow], [3e-4, 0, 0]]))
        return chain.matrices(gap)[2, 2]

    def lumped(slow):
        return (slow + 3e-4 * np.exp(-(slow + 3e-4) * gap)) / (slow + 3e-4)

    value, slope = jax.value_and_grad(staying)(1e-4)
    tolerance = 2e-5 if precision == "float32" else 1e-9
    np.testing.assert_allclose(value, lumped(1e-4), rtol=tolerance)
    np.testing.assert_allclose(slope, lumped(1e-4 + 1e-20j).imag * 1e20, 30 * tolerance, 1e-6)


@pytest.mark.parametrize("start", ["given", "stationary"])
@pytest.mark.parametrize("schedule", [None, jh.Windows(16), jh.Associative()], ids=str)
def test_inference_matches_the_recursions(start, schedule):
    rng = np.random.default_rng(0)
    times = [1.7e9 + np.cumsum(rng.exponential(size=n) * (rng.random(n) > 0.1)) for n in (90, 1, 7)]
    y = [np.where(rng.random(len(t)) < 0.2, np.nan, rng.normal(2, 2, len(t))) for t in times]
    x, slopes = [rng.normal(size=(len(t), 1)) for t in times], rng.normal(size=(3, 3))
    hmm = jh.HMM(INITIAL if start == "given" else start, ContinuousTime(ERGODIC, slopes), NORMAL)
    terms = {"times": times, "inputs": x, "schedule": schedule}
    smoothed, decoded = hmm.smooth(y, **terms), hmm.viterbi(y, **terms)
    for index, (values, t, z) in enumerate(zip(y, times, x, strict=True)):
        rates = np.array([generator(ERGODIC * np.exp(slopes * row)) for row in z])
        matrices = linalg.expm(rates * np.diff(t, prepend=t[0])[:, None, None])
        first = INITIAL if start == "given" else linalg.expm(rates[0] * 1e3)[0]
        exact = reference.recursions(first, matrices, scores_of(values))
        np.testing.assert_allclose(smoothed.log_likelihood[index], exact.log_likelihood, 1e-5, 1e-5)
        np.testing.assert_allclose(smoothed.probs[index], exact.smoothed, atol=1e-5)
        np.testing.assert_allclose(decoded.log_prob[index], exact.best, 1e-5, 1e-5)


def test_an_exact_death_counts_with_its_density():
    hmm = jh.HMM([1, 0, 0], ContinuousTime(ILLNESS, exact=2), SEEN)
    alive, dying = linalg.expm(ILLNESS)[0, 1], (linalg.expm(ILLNESS * 2) @ ILLNESS)[1, 2]
    found = hmm.log_likelihood([0, 1, 2, 2], times=[0, 1, 3, 9])
    np.testing.assert_allclose(found, np.log(alive * dying), rtol=1e-6)
    np.testing.assert_allclose(hmm.log_likelihood([0, 2], times=[5, 5]), np.log(0.2), rtol=1e-6)


def test_an_exact_state_that_is_left_again_cannot_be_passed_unseen():
    hmm = jh.HMM([1, 0, 0], ContinuousTime(ILLNESS, exact=[1]), SEEN)
    # To be dead by time 2 with no record of illness, the jump must have been direct.
    direct = 0.2 / 0.5 * (1 - np.exp(-0.5 * 2))
    np.testing.assert_allclose(hmm.log_likelihood([0, 2], times=[0, 2]), np.log(direct), rtol=1e-6)
    found = hmm.log_likelihood([0, 1, 1], times=[0, 2, 3])
    np.testing.assert_allclose(found, -0.5 * 2 + np.log(0.3) - 0.8, rtol=1e-6)


@pytest.mark.parametrize("exact", [(), (2,), (1, 2)])
@pytest.mark.parametrize("traced", [False, True])
def test_a_missing_step_is_a_step_left_out(exact, traced):
    hmm = jh.HMM([1, 0, 0], ContinuousTime(ILLNESS, exact=exact), SEEN)
    kept = np.array([[True, *flags] for flags in itertools.product([True, False], repeat=4)])
    y, times = np.array([0, 0, 1, 2, 2.0]), np.array([0, 0.5, 2, 2.5, 4])
    expected = hmm.log_likelihood([y[k] for k in kept], times=[times[k] for k in kept])

    def score(y, times):
        return hmm.log_likelihood(y, times=times)

    data = (jh.Sequences(x, np.full(16, 5)) for x in (np.where(kept, y, np.nan), times + 0 * kept))
    np.testing.assert_allclose((jax.jit(score) if traced else score)(*data), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("covariates", [False, True])
def test_derivatives_match_differences(covariates, float64):
    times, y = np.array([0, 0, 0.3, 90, 91, 92]), np.array([0, 0.5, np.nan, 2, 1, 4])

    def total(x):
        slopes = x[4] * np.arange(9).reshape(3, 3) / 9 if covariates else None
        chain = ContinuousTime(
            jnp.zeros((3, 3)).at[[0, 0, 1, 1], [1, 2, 0, 2]].set(jnp.exp(x[:4])), slopes, 2
        )
        hmm = jh.HMM(INITIAL, chain, NORMAL)
        return hmm.log_likelihood(y, times=times * x[5], inputs=np.arange(6.0) / 5)

    x, direction = np.array([-1, -2, 0, -3, 0.4, 1]), np.array([1, -1, 0.5, 2, 0.3, 1])
    gradient, total = jax.jit(jax.grad(total)), jax.jit(total)
    differences = [(total(x + h) - total(x - h)) / 2e-5 for h in 1e-5 * np.eye(6)]
    np.testing.assert_allclose(gradient(x), differences, rtol=1e-6, atol=1e-7)
    curvature = (gradient(x + 1e-5 * direction) - gradient(x - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose(jax.jvp(gradient, (x,), (direction,))[1], curvature, 1e-5, 1e-6)


HOURS = np.array([0, 7, 30, 31, 100])
# Clocks in London went forward within these hours.
DATES = pd.Timestamp("2021-03-27 12:00", tz="UTC") + pd.to_timedelta(HOURS, "h")
LOCAL = DATES.tz_convert("Europe/London")


@pytest.mark.parametrize(
    "times",
    [
        pd.Series(LOCAL),
        LOCAL,
        LOCAL.as_unit("s"),
        list(LOCAL),
        list(LOCAL.to_pydatetime()),
        DATES.tz_localize(None).to_numpy(),
        DATES - DATES[0],
        [datetime.timedelta(hours=int(hour)) for hour in HOURS],
        pd.DataFrame({"when": LOCAL}),
        pl.Series(list(LOCAL.to_pydatetime())),
        HOURS / 24 + 2_459_301,
    ],
    ids=lambda times: type(times).__name__,
)
def test_dates_are_read_in_the_stated_unit(times):
    hmm, y = jh.HMM(INITIAL, ContinuousTime(ERGODIC, unit="days"), NORMAL), [0.0, 1, 4, 3, 0]
    expected = hmm.log_likelihood(y, times=HOURS / 24)
    np.testing.assert_allclose(hmm.log_likelihood(y, times=times), expected, rtol=1e-6)


def test_a_long_table_comes_back_in_its_own_order():
    hmm = jh.HMM(INITIAL, ContinuousTime(ERGODIC, unit="days"), NORMAL)
    frame = pd.DataFrame({"id": list("ababa"), "when": LOCAL, "y": [0.0, 4, 4, 2, 0]})
    groups = frame.groupby("id")
    found = hmm.smooth(groups.y, times=groups.when).to_frame()
    alone = hmm.smooth([4.0, 2], times=HOURS[[1, 3]] / 24).probs
    np.testing.assert_allclose(found.loc[[1, 3], ["p0", "p1", "p2"]], alone, atol=1e-6)
    day = hmm.transition.matrices(pd.Timedelta(hours=24))
    np.testing.assert_allclose(day, linalg.expm(ERGODIC), rtol=1e-6)


def test_nanosecond_stamps_keep_their_gaps():
    hmm = jh.HMM(INITIAL, ContinuousTime(ERGODIC, unit="nanoseconds"), NORMAL)
    y, ticks = [0.0, 4, 2], np.array([0, 1, 3])
    for times in (ticks + 1_700_000_000 * 10**9, (ticks + 1_700_000_000 * 10**9).astype("M8[ns]")):
        np.testing.assert_allclose(
            hmm.log_likelihood(y, times=times), hmm.log_likelihood(y, times=ticks)
        )


def test_filters_and_streams_go_on_from_their_last_time():
    hmm = jh.HMM(INITIAL, ContinuousTime(ERGODIC, unit="days"), NORMAL)
    y = np.array([0.0, 1, 4, 3, 0])
    whole, part, stream, path = hmm.filter(y, times=LOCAL), None, jh.PathStream(hmm), []
    for rows in (slice(0), slice(2), slice(0), slice(2, 5)):
        part = hmm.filter(y[rows], times=LOCAL[rows], previous=part)
        path += stream.update(y[rows], times=LOCAL[rows]).tolist()
    np.testing.assert_allclose(part.probs, whole.probs[2:], atol=1e-6)
    assert path + stream.finish().tolist() == hmm.viterbi(y, times=LOCAL).states.tolist()
    first = hmm.filter([y[:2], y[:0]], times=[LOCAL[:2], LOCAL[:0]])
    both = hmm.filter([y[2:], y], times=[LOCAL[2:], LOCAL], previous=first)
    np.testing.assert_allclose(both.log_likelihood, np.full(2, whole.log_likelihood), rtol=1e-6)

    def step(previous, row):
        now = hmm.filter(row[:1], times=row[1:], previous=previous)
        return now, now.probs[0]

    rows = np.stack([y, HOURS / 24], 1)
    probs = jax.lax.scan(step, hmm.filter(y[:1], times=[0.0]), rows[1:])[1]
    np.testing.assert_allclose(probs, whole.probs[1:], atol=1e-5)


def test_forecasts_at_given_times_allow_for_death():
    hmm = jh.HMM([1, 0, 0], ContinuousTime(ILLNESS, exact=2), SEEN)
    found = hmm.forecast([0, 1, np.nan], times=[0, 1, 1.5], future_times=[2, 11]).probs
    np.testing.assert_allclose(found, [linalg.expm(ILLNESS * t)[1] for t in (1, 10)], rtol=1e-5)


def test_summaries():
    slopes = np.arange(9.0).reshape(3, 3) / 9
    chain, rates = ContinuousTime(ERGODIC, slopes), generator(ERGODIC * np.exp(2 * slopes))
    np.testing.assert_allclose(chain.rates_at([2.0]), rates, rtol=1e-6)
    np.testing.assert_allclose(chain.mean_stays([[2.0]]), [-1 / np.diag(rates)], rtol=1e-6)
    np.testing.assert_allclose(chain.stationary_distribution(2.0), linalg.expm(99 * rates)[0], 1e-6)
    np.testing.assert_allclose(chain.hazard_ratios[0, :, 0], np.exp([0, 1 / 9, 2 / 9]), rtol=1e-6)


def test_samples_follow_the_matrices():
    hmm = jh.HMM("stationary", ContinuousTime(ERGODIC), NORMAL)
    gaps = np.tile([0.2, 3.0], 30_000)
    states = np.asarray(hmm.sample(jax.random.key(0), times=np.cumsum(gaps))[0])
    for first, gap in ((0, 3.0), (1, 0.2)):
        counts = np.zeros((3, 3))
        np.add.at(counts, (states[first:-1:2], states[first + 1 :: 2]), 1)
        expected = counts.sum(1, keepdims=True) * linalg.expm(ERGODIC * gap)
        assert np.max(abs(counts - expected) / np.sqrt(expected)) < 4


def test_jumps_give_the_time_of_death():
    chain, keys = ContinuousTime(ILLNESS), jax.random.split(jax.random.key(0), 4000)
    times, states = jax.vmap(lambda key: chain.sample_jumps(key, 0, 20))(keys)
    deaths = np.where(states == 2, times, np.inf).min(1)
    assert np.isinf(times[:, -1]).all()
    law = np.vectorize(lambda t: linalg.expm(ILLNESS * t)[0, 2])
    assert stats.kstest(deaths.astype(float), law).pvalue > 0.01


def test_residuals_are_normal_scores_of_the_forecast():
    hmm = jh.HMM([1, 0, 0], ContinuousTime(ERGODIC), NORMAL)
    level = linalg.expm(ERGODIC * 2.5)[0] @ stats.norm.cdf(1, [0, 2, 4])
    np.testing.assert_allclose(
        hmm.residuals([0.0, 1], times=[0, 2.5])[1], special.ndtri(level), 1e-4
    )


def test_times_that_fall_under_jit_give_nan():
    hmm = jh.HMM(INITIAL, ContinuousTime(ERGODIC), NORMAL)
    assert np.isnan(jax.jit(lambda t: hmm.log_likelihood([0.0, 1], times=t))(np.array([1.0, 0.5])))


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda m: m.smooth([[0, 0], [0, 0, 0]], times=[[0, 1], [0, 2, 1]]),
            r"times\[1\]\[2\] is 1",
        ),
        (lambda m: m.smooth([0, 0], times=np.array([3, 2], np.uint8)), r"times\[1\] is 2"),
        (lambda m: m.smooth([0, 0], times=[0, None]), r"times\[1\] is nan"),
        (lambda m: m.smooth([0, 0], times=pd.to_datetime(["2020-01-01", None])), "is NaT"),
        (lambda m: m.smooth([0, 0], times=LOCAL[:2]), "need a unit"),
        (lambda m: m.smooth([0, 0], times=["2020-01-01", "2020-01-02"]), "to_datetime"),
        (lambda m: m.smooth([0, 0], times=[0, 1, 2]), "times has 3 steps"),
        (lambda m: m.smooth([0, 0]), "times= is needed"),
        (lambda m: m.replace(transition=np.eye(3)).smooth([0], times=[0]), "equal steps"),
        (lambda m: m.forecast([0], times=[4], future_times=[3]), r"future_times\[0\] is 3"),
        (lambda m: m.forecast([0], 3, times=[4]), "future_times"),
        (lambda m: m.filter([0], times=[0], previous=m.filter([0], times=[1])), "earlier"),
        (
            lambda m: m.filter([2], times=[2], previous=m.filter([0, np.nan], times=[0, 1])),
            "unseen",
        ),
        (lambda m: m.residuals([0], times=[0]), "exact entry"),
        (lambda m: m.transition.matrices(-1.0), "cannot be negative"),
        (lambda m: ContinuousTime([[0.9, 0.1], [0.2, 0.8]]), r"sum of rates\[0\] is 1"),
        (lambda m: ContinuousTime([[1, -1], [0, 0]]), r"rates\[0, 1\] is -1"),
        (lambda m: ContinuousTime(ILLNESS, exact=[3]), "from 0 to 2"),
        (lambda m: ContinuousTime(ILLNESS, unit="D"), "one of: years"),
        (lambda m: ContinuousTime(ILLNESS, np.ones((3, 3))).mean_stays(), "inputs= is needed"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(jh.HMM([1, 0, 0], ContinuousTime(ILLNESS, exact=2), SEEN))
