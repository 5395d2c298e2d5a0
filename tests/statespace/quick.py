"""Ways to spend less of a test's time in the compiler. They change results only by rounding."""

import math

import pytest

from jaxhmm.runtime.programs import compiled_for
from jaxhmm.runtime.tuning import tuned


def quick_jit(function):
    """`jax.jit` without optimisation. Arguments that are not arrays are static."""
    return compiled_for(function, 1)


@pytest.fixture
def unoptimised():
    """For a test that runs its programs only briefly."""
    with tuned(least_compile_work=math.inf):
        yield
