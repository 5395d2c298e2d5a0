"""How the hidden state moves: x_t = A(x_{t-1}) + w_t."""

from jaxhmm.statespace.dynamics.components import (
    AbstractComponents,
    Autoregression,
    Level,
    Season,
    Sum,
    Trend,
)
from jaxhmm.statespace.dynamics.families import (
    AbstractDynamics,
    LinearGaussian,
    Nonlinear,
    RandomWalk,
)
from jaxhmm.statespace.dynamics.laws import Density, Gaussian, StudentT

__all__ = [
    "AbstractComponents",
    "AbstractDynamics",
    "Autoregression",
    "Density",
    "Gaussian",
    "Level",
    "LinearGaussian",
    "Nonlinear",
    "RandomWalk",
    "Season",
    "StudentT",
    "Sum",
    "Trend",
]
