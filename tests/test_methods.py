"""A model's bound methods go straight into `jax.jit`."""

import jax
import numpy as np
import pytest

import jaxhmm as jh

CHAIN = jh.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]])
HMM = jh.HMM(CHAIN.initial, CHAIN.transition, jh.emissions.Poisson([1, 3]))
MODEL = jh.StateSpaceModel(jh.dynamics.LinearGaussian(0.9, 0.1), jh.observations.Poisson(0.0))
Y = np.array([0, 1, 1, 0])


@pytest.mark.parametrize(
    ("method", "arguments"),
    [(CHAIN.log_likelihood, [Y]), (HMM.log_likelihood, [Y]), (MODEL.energy, [Y[:, None] / 2, Y])],
    ids=["chain", "hmm", "state space"],
)
def test_jit(method, arguments):
    np.testing.assert_allclose(jax.jit(method)(*arguments), method(*arguments), rtol=1e-6)
