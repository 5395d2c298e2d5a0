import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm import emissions


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def three_levels():
    """States and data: 120 steps at three levels ten standard deviations apart.

    Most tests use this shape, and so share their compiled programs.
    """
    states = np.repeat([1, 0, 2, 0, 1, 2], 20)
    return states, 10.0 * states + np.random.default_rng(0).normal(size=120)


@pytest.fixture(scope="session")
def start():
    return jh.HMM(np.ones(3) / 3, 0.7 * np.eye(3) + 0.1, emissions.Normal([1.0, 8, 22], 2.0))
