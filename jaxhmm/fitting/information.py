"""The observed information, from differences of the gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxhmm.fitting.parameterisation import Coordinates
from jaxhmm.runtime.executor import parallel_map

# A difference is this many natural steps, and must come to between these many standard errors.
_DIFFERENCE, _SHORTEST, _LONGEST = 1e-5, 1e-9, 0.1


class Information(NamedTuple):
    """Minus the Hessian of the log posterior, and its Monte Carlo error as a quadratic form."""

    matrix: Float[np.ndarray, "P P"]
    noise: Float[np.ndarray, "P P"]


def differenced(
    score: Callable[[PyTree], PyTree], coordinates: Coordinates, alone: bool
) -> Information:
    """The information by central differences of the gradient, `score(model)`, in float64."""
    size, least = coordinates.size, 1e-12 * abs(coordinates.position)

    def row(index: int) -> Float[np.ndarray, " P"]:
        length = max(_DIFFERENCE, least[index])
        # A parameter of the user's own may be in any units, which only its curvature can tell.
        for _ in range(6):
            step = length * (np.arange(size) == index)
            below, above = (coordinates.slope(score(coordinates.moved(x))) for x in (-step, step))
            found = (below - above) / (2 * length)
            errors = length * abs(found[index]) ** 0.5
            if not errors <= _LONGEST and length > least[index]:
                length = max(length / 1e4, least[index])
            elif errors < _SHORTEST and length < 1e4 and not coordinates.measured[index]:
                length *= 1e4
            else:
                break
        return found  # pyright: ignore[reportPossiblyUnbound]

    with jax.enable_x64(True):
        # The first row compiles the program that the others share.
        rows = [row(0), *parallel_map(row, range(1, size), 1 if alone else None)]
    return Information((np.array(rows) + np.transpose(rows)) / 2, np.zeros((size, size)))
