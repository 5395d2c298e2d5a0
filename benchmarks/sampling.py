"""Sampling and spiking: a ULA step, effective draws a second, and the coupled gradient.

`python -m benchmarks.sampling ula` runs ULA at n = 1e6 and d = 1e3 instead, through 21 GB of
temporary files, and `python -m benchmarks.sampling spiking` 1,000 coupled neurons at n = 1e5.
"""

import os
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxhmm as jh
from benchmarks.harness import Row, measure
from jaxhmm import dynamics, observations
from jaxhmm.statespace.observations import Data
from jaxhmm.statespace.spiking.normaliser import full_log_normaliser

GROUP, KEY = "Sampling", jax.random.key(0)
# The offset, coefficient and stationary scale of two units of the linear-track recording.
UNITS = {27: (-5.3, 0.93, 3.1), 15: (-1.05, 0.93, 0.6)}
SPIKES = (-2.0, 0.95, 1.0)
# The runs of ULA are short, since only their steps are timed.
warnings.filterwarnings("ignore", "In sample_paths.*(step_size.*did not mix|too few)")


def run(peers):
    yield ula_step(100_000, 100, 200, peers)
    yield ula_step(777_777, 3, 200, peers)
    yield spiking_gradient()
    if "JAXHMM_TEST_DATA" in os.environ:
        yield from (linear_track(unit, peers) for unit in UNITS)
    yield long_series(peers)
    yield interacting(peers)


def build(family, offset, a, scale):
    return jh.StateSpaceModel(dynamics.LinearGaussian(a, scale**2 * (1 - a**2)), family(offset))


def log_density(family, offset, a, scale):
    """The same posterior, as a user of blackjax would write it."""
    normaliser = jnp.exp if family is observations.Poisson else jax.nn.softplus

    def function(x, y):
        prior = jnp.sum(x[0] ** 2) + jnp.sum((x[1:] - a * x[:-1]) ** 2) / (1 - a**2)
        return jnp.sum(y * x - normaliser(x + offset)) - prior / (2 * scale**2)

    return function


def ula_step(steps, dim, count, peers):
    """The whole call over its number of steps. Ours also keeps moments and diagnostics."""
    model, h = build(observations.Bernoulli, *SPIKES), 0.01
    y = np.random.default_rng(0).random((steps, dim)) < 0.15
    options = {"sampler": jh.ULA(h), "burn_in": 0, "init": np.zeros(y.shape, np.float32)}
    ours, seconds, first = measure(lambda: jh.sample_paths(model, y, KEY, count, **options).last)
    note = f"{seconds / count / y.size * 1e9:.2f} ns a coordinate"
    row = Row(GROUP, f"ULA step, n = {steps:,}, d = {dim}", seconds / count, first, note=note)
    if peers:
        import blackjax

        sgld, few = blackjax.sgld(jax.grad(log_density(observations.Bernoulli, *SPIKES))), 10

        @jax.jit
        def chain(x, y):
            keys = jax.random.split(KEY, few)
            return jax.lax.scan(lambda x, key: (sgld.step(key, x, y, h), None), x, keys)[0]

        data = jnp.asarray(y, float)
        theirs, seconds, _ = measure(lambda: chain(ours, data))
        row.peers["blackjax"] = seconds / few
        # Both leave the same law in place.
        np.testing.assert_allclose(*(np.std(np.diff(x, axis=0)) for x in (ours, theirs)), rtol=0.01)
    return row


def spiking_gradient(steps=256, neurons=1000):
    random, half = np.random.default_rng(0), neurons // 2
    x = jnp.asarray(0.5 * random.normal(size=(steps, neurons + 2)), float)
    y = np.asarray(random.random((steps, neurons)) < 0.02)
    family = observations.CoupledSpiking(range(half), range(half, neurons), -4.0).for_data(y)
    data = Data(jnp.asarray(y, float), None, {})
    gradient = jax.jit(observations.CoupledSpiking.gradient)
    ours, seconds, first = measure(lambda: gradient(family, x, data))

    @jax.jit
    @jax.grad
    def plain(x):
        return full_log_normaliser((x[:, :half] - 4, x[:, half:-2] - 4, x[:, -2] / half)).sum()

    few = x[:8]
    means, slow, _ = measure(lambda: plain(few))
    np.testing.assert_allclose(ours[:8, :-2], means[:, :-2] - y[:8], atol=1e-5)
    case = f"Coupled spiking gradient for one step, {neurons:,} neurons at 2%"
    return Row(GROUP, case, seconds / steps, first, {"log-domain recursion": slow / len(few)})


def linear_track(unit, peers):
    path = Path(os.environ["JAXHMM_TEST_DATA"]) / "linear_track_posterior_computed.csv"
    y = np.genfromtxt(path, delimiter=",", names=True)[f"count_{unit}"]
    parts = observations.Poisson, *UNITS[unit]
    case = f"linear-track unit {unit}"
    return effective_draw(case, build(*parts), log_density(*parts), y, 2000, peers)


def long_series(peers):
    parts = observations.Bernoulli, *SPIKES
    _, y = build(*parts).sample(KEY, 100_000)
    return effective_draw("n = 100,000", build(*parts), log_density(*parts), y[:, 0], 600, peers)


def interacting(peers, steps=2000, dim=10, a=0.95):
    """Rotating states of unit variance, seen through a dense loading."""
    random = np.random.default_rng(0)
    transition = a * np.linalg.qr(random.normal(size=(dim, dim)))[0]
    loading = random.normal(size=(dim + 2, dim)) / dim**0.5
    moves = dynamics.LinearGaussian(transition, 1 - a**2)
    model = jh.StateSpaceModel(moves, observations.Poisson(-0.5, loading=loading))

    def target(x, y):
        prior = jnp.sum(x[0] ** 2) + jnp.sum((x[1:] - x[:-1] @ transition.T) ** 2) / (1 - a**2)
        return jnp.sum(y * (x @ loading.T) - jnp.exp(x @ loading.T - 0.5)) - prior / 2

    case = f"{dim} interacting states, n = {steps:,}"
    return effective_draw(case, model, target, model.sample(KEY, steps)[1], 600, peers)


def effective_draw(case, model, target, y, count, peers):
    """Seconds for each effective draw, at the median time step, by one estimator for both.

    Our time includes the MAP path and the burn-in. That of NUTS leaves out its warm-up.
    """
    y, watched = np.asarray(y), (slice(None, None, len(y) // 500), 0)
    ours, seconds, first = measure(lambda: jh.sample_paths(model, y, KEY, count))
    keep = jh.Draws(function=lambda x: x[watched])
    size = effective_size(jh.sample_paths(model, y, KEY, count, keep=keep).draws)
    row = Row(GROUP, f"An effective draw, {case}", seconds / size, first)
    row.note = f"{size / seconds:,.0f} a second"
    if peers:
        data = jnp.asarray(y, float)
        # An axis of length one would halve its speed.
        start, rows = jnp.squeeze(ours.last), watched[: y.ndim]
        draws, seconds = nuts(lambda x: target(x, data), start, rows, max(count // 250, 2))
        size = effective_size(draws)
        row.peers["blackjax NUTS"] = seconds / size
        errors = (draws.mean(0) - ours.mean[watched]) / ours.std[watched]
        assert np.sqrt(np.mean(errors**2)) < 3 / np.sqrt(size)
    return row


def nuts(target, start, watched, legs):
    """Legs of 25 draws, from a posterior draw, with a tuned step and the identity for its mass."""
    import blackjax

    shape, start = start.shape, start.ravel()

    def flat(x):
        return target(x.reshape(shape))

    mass, tuner = jnp.ones(start.size), blackjax.adaptation.step_size.dual_averaging_adaptation(0.8)

    @jax.jit
    def chain(state, tuning, keys, adapting):
        def step(carry, key):
            state, tuning = carry
            size = jnp.exp(jnp.where(adapting, tuning.log_step_size, tuning.log_step_size_avg))
            state, info = blackjax.nuts(flat, size, mass).step(key, state)
            tuned = tuner[1](tuning, info.acceptance_rate)
            tuning = jax.tree.map(lambda a, b: jnp.where(adapting, a, b), tuned, tuning)
            return (state, tuning), state.position.reshape(shape)[watched]

        return jax.lax.scan(step, (state, tuning), keys)

    warm_up, keys = map(list, jax.random.split(KEY, (2, legs, 25)))
    carry, draws = (blackjax.nuts.init(start, flat), tuner[0](0.01)), []
    # As arrays of one type, so that the chain is compiled only once, before it is timed.
    carry = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), carry)
    for leg in warm_up[:4]:
        carry, _ = chain(*carry, leg, True)
    carry, began = jax.block_until_ready(carry), time.perf_counter()
    for leg in keys:
        carry, some = chain(*carry, leg, False)
        draws.append(np.asarray(some))
    return np.concatenate(draws), time.perf_counter() - began


def effective_size(draws):
    """The median over columns, by Geyer's initial monotone sequence."""
    count = len(draws) // 2 * 2
    spectrum = np.abs(np.fft.rfft(draws - draws.mean(0), 2 * len(draws), axis=0)) ** 2
    covariances = np.fft.irfft(spectrum, axis=0)[:count]
    pairs = (covariances[::2] + covariances[1::2]) / covariances[0]
    times = 2 * np.minimum.accumulate(np.maximum(pairs, 0)).sum(0) - 1
    return len(draws) / np.median(times)


def ula_at_full_scale(folder, steps=1_000_000, dim=1000, count=8):
    block = np.random.default_rng(0).random((1000, dim)) < 0.15
    y = np.lib.format.open_memmap(folder / "y.npy", "w+", bool, (steps, dim))
    for rows in range(0, steps, len(block)):
        y[rows : rows + len(block)] = block
        jh.core.mapped.release(y)
    model, start = build(observations.Bernoulli, *SPIKES), np.broadcast_to(0.0, y.shape)
    options = {"sampler": jh.ULA(0.01), "burn_in": 0}
    began = time.perf_counter()
    samples = jh.sample_paths(model, y, KEY, count, init=start, out=folder / "out", **options)
    print(f"{count} steps in {time.perf_counter() - began:.0f} s, peak {peak_memory():.2f} GB")
    head = jh.sample_paths(model, y[:30_000], KEY, count, init=start[:30_000], **options)
    np.testing.assert_allclose(samples.last[:29_000], head.last[:29_000], atol=1e-5)
    np.testing.assert_allclose(np.std(samples.last[-1000:]), np.std(head.last[:1000]), rtol=0.01)


def spiking_at_full_scale(folder, steps=100_000, neurons=1000, count=4):
    family = observations.CoupledSpiking(range(neurons // 2), range(neurons // 2, neurons), -4.0)
    model = jh.StateSpaceModel(dynamics.LinearGaussian(0.95, 0.02), family)
    y = np.random.default_rng(0).integers(50, size=(steps, neurons), dtype=np.uint8) == 0
    options = {"sampler": jh.ULA(0.002), "burn_in": 0}
    start, began = np.broadcast_to(0.0, (steps, neurons + 2)), time.perf_counter()
    jh.sample_paths(model, y, KEY, count, init=start, out=folder, **options)
    print(f"{count} steps in {time.perf_counter() - began:.0f} s, peak {peak_memory():.2f} GB")


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"ula": ula_at_full_scale, "spiking": spiking_at_full_scale}[sys.argv[1]](Path(name))
