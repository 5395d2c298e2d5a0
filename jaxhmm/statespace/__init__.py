"""Models with a continuous hidden state."""

from jaxhmm.statespace import dynamics, observations, theory
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.laplace import laplace
from jaxhmm.statespace.modes.path import map_path
from jaxhmm.statespace.modes.stream import PathStream
from jaxhmm.statespace.sampling import ULA, BlockHMC, Draws, sample_paths
from jaxhmm.statespace.solvers import Accelerated, GradientDescent, Newton
from jaxhmm.statespace.spiking.binning import bin_spikes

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
