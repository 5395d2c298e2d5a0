"""Standard errors, small and large, beside the gradients that they are made of."""

import dataclasses

import numpy as np

import jaxhmm as jh
from benchmarks.fits import simulate
from benchmarks.harness import Row, duration, measure

# The family, the states, the columns, and the length.
CASES = [
    ("Poisson", 3, 1, 100),
    ("normal", 3, 1, 10_000),
    ("Poisson", 10, 30, 2_000),
    ("normal", 4, 3, 300_000),
]


def time_errors(family, states, width, length):
    start, y = simulate(family, states, width, length)
    fit = jh.fit_em(start, y)
    # A copy of a fit has not yet worked out its errors.
    errors, seconds, first = measure(lambda: dataclasses.replace(fit).standard_errors())
    assert np.nanmax(errors.transition) < 0.5
    each = duration(seconds / (2 * fit.num_parameters))
    case = f"{family}, K = {states}, {fit.num_parameters} parameters, {length:,} steps"
    return Row("Standard errors", case, seconds, first, note=f"{each} a float64 gradient")


def run(peers):
    yield from (time_errors(*case) for case in CASES)
