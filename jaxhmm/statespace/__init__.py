"""Models with a continuous hidden state."""

from jaxhmm.statespace import dynamics, observations, theory
from jaxhmm.statespace.approximation import laplace
from jaxhmm.statespace.estimate import map_path
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.sampling import ULA, BlockHMC, Draws, sample_paths
from jaxhmm.statespace.solvers import Accelerated, GradientDescent, Newton
from jaxhmm.statespace.spiking.binning import bin_spikes
from jaxhmm.statespace.stream import PathStream

__all__ = [
    "ULA",
    "Accelerated",
    "BlockHMC",
    "Draws",
    "GradientDescent",
    "Newton",
    "PathStream",
    "StateSpaceModel",
    "bin_spikes",
    "dynamics",
    "laplace",
    "map_path",
    "observations",
    "sample_paths",
    "theory",
]
