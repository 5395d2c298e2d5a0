"""Models with a continuous hidden state."""

from jaxhmm.statespace import dynamics, observations
from jaxhmm.statespace.estimate import map_path
from jaxhmm.statespace.approximation import laplace
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.solvers import Accelerated, GradientDescent, Newton

__all__ = [
    "Accelerated",
    "GradientDescent",
    "Newton",
    "StateSpaceModel",
    "dynamics",
    "laplace",
    "map_path",
    "observations",
]
