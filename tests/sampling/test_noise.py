import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxhmm.core.threefry import threefry
from jaxhmm.statespace.sampling.noise import Noise


def noise(seed=(1, 2), iteration=0, start=0):
    return Noise(np.array(seed, np.uint32), iteration, start + np.arange(50_000))


@jax.jit
def draw(source):
    return source.normal(8), source.uniform(8, 0), source.normal(8, stream=1)


def test_twenty_rounds_are_the_generator_of_jax():
    key, counter = np.array([7, 2**31 + 5], np.uint32), np.array([123, 2**32 - 1], np.uint32)
    ours = jax.jit(lambda k, c: jnp.stack(threefry(tuple(k), tuple(c), 20)))(key, counter)
    np.testing.assert_array_equal(ours, jax.extend.random.threefry_2x32(key, counter))


def test_normals_are_the_quantiles_of_uniforms(precision):
    normal, uniform, _ = (np.asarray(values, float).ravel() for values in draw(noise()))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    np.testing.assert_allclose(stats.norm.cdf(normal), uniform, atol=5e-7)
    tail = uniform < 1e-3
    np.testing.assert_allclose(normal[tail], stats.norm.ppf(uniform[tail]), atol=1e-5)


def test_noise_follows_absolute_time_in_both_precisions():
    whole, later = draw(noise())[0], draw(noise(start=1234))[0]
    np.testing.assert_array_equal(whole[1234:], later[:-1234])
    with jax.enable_x64(True):
        precise = np.asarray(draw(noise())[0])
    assert np.sqrt(np.mean((precise - np.asarray(whole)) ** 2)) < 1e-5


@pytest.mark.parametrize("power", [1, 2])
def test_neighbouring_counters_are_independent(power):
    base, _, stream = map(np.asarray, draw(noise()))
    others = [draw(source)[0] for source in (noise((1, 3)), noise(iteration=1), noise(start=1))]
    for other in [*map(np.asarray, others), stream, np.roll(base, 1, axis=1)]:
        correlation = np.corrcoef(base.ravel() ** power, other.ravel() ** power)[0, 1]
        assert abs(correlation) < 4 / np.sqrt(base.size)
