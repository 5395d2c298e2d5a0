"""Models with a continuous hidden state."""

from jaxhmm.statespace import dynamics, observations
from jaxhmm.statespace.model import StateSpaceModel

__all__ = ["StateSpaceModel", "dynamics", "observations"]
