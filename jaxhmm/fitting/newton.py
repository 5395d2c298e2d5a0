"""What is left to gain near a maximum, by the curvature there, and a step that gains it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from jaxhmm.fitting.information import differenced
from jaxhmm.fitting.parameterisation import Coordinates

# Of the information with a unit diagonal: the least eigenvalue that differences can measure, and
# one that shows the log-likelihood to curve upward.
_FLAT, _UPWARD = 1e-9, -1e-3
_MOST_ESCAPES = 4


class Outlook(NamedTuple):
    """The log-likelihood that is `left` to gain, and a `better` model if one was found."""

    left: float
    better: PyTree


def look_ahead(
    evaluate: Callable[[PyTree], tuple[float, PyTree]],
    coordinates: Coordinates,
    tol: float,
    alone: bool,
) -> Outlook:
    """Newton's decrement and step, where `evaluate` gives a model's value and gradient.

    At a saddle, or where a variance has sunk too far to matter, the gradient vanishes although
    much is left. So each direction that curves upward is followed too.
    """
    value, gradient = evaluate(coordinates.model)
    information = differenced(lambda model: evaluate(model)[1], coordinates, alone).matrix
    if not np.isfinite(information).all():
        return Outlook(np.inf, None)
    diagonal = abs(np.diagonal(information))
    scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
    values, vectors = np.linalg.eigh(information * np.outer(scale, scale))
    directions = vectors.T * scale
    slopes = directions @ coordinates.slope(gradient)
    lengths = slopes / np.maximum(abs(values), _FLAT)
    left = float(slopes @ lengths / 2)

    def gains(steps: Iterator[Float[np.ndarray, " P"]]) -> Iterator[tuple[float, PyTree]]:
        for step in steps:
            model = coordinates.moved(step)
            yield np.nan_to_num(evaluate(model)[0] - value, nan=-np.inf), model

    if left >= tol:
        for gain, model in gains(lengths @ directions / 4**index for index in range(10)):
            if gain > min(tol, left / 100):
                return Outlook(max(left, gain), model)
    for index in np.flatnonzero(values < _UPWARD)[:_MOST_ESCAPES]:
        way = np.copysign(1, slopes[index]) * directions[index] / abs(directions[index]).max()
        gain, model = max(gains(way * 2.0**power for power in range(-2, 6)), key=lambda x: x[0])
        if gain > tol:
            return Outlook(max(left, gain), model)
    return Outlook(left, None)
