"""What the common families cost a first call, in counts that have no noise."""

import math

import jax
import numpy as np
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm import emissions
from tests.emissions.families import FAMILIES

LEVELS = np.array([1.0, 2.0, 3.0])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Other back ends fuse differently.")
@pytest.mark.parametrize(
    ("emission", "most"),
    [(emissions.Normal(LEVELS, 1.0), 5), (emissions.Poisson(LEVELS), 11)],
    ids=["normal", "poisson"],
)
def test_a_small_block_takes_few_kernels(emission, most):
    step = jax.jit(lambda e, y, weights: (e.log_density(y), e.statistics(y, weights)))
    program = step.lower(emission, np.ones((1, 1024)), np.ones((3, 1024))).compile()
    assert program.as_text().count(" fusion(") <= most


def test_constructors_and_conditions_compile_nothing(compilations):
    for build in (build for name, build in FAMILIES.items() if name != "own"):
        emission = build()
        y = np.ones((10, math.prod(emission.event_shape)))
        assert emission.condition(y, np.ones((10, 2))) < 1e3
    assert not compilations


def test_one_tiny_gamma_amount_counts():
    y = np.ones(5000)
    y[1234] = 1e-40
    hmm = jh.HMM([1.0], [[1.0]], emissions.Gamma([1.0], 2.0))
    expected = stats.gamma.logpdf(y, 2, scale=0.5).sum()
    assert hmm.log_likelihood(y) == pytest.approx(expected, rel=1e-6)
