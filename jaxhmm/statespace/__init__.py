"""Models with a continuous hidden state."""

from jaxhmm.statespace import dynamics, observations, theory
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.laplace import Laplace, laplace
from jaxhmm.statespace.modes.path import map_path
from jaxhmm.statespace.modes.result import MapPath
from jaxhmm.statespace.sampling import ULA, BlockHMC, Draws, Samples, sample_paths
from jaxhmm.statespace.solvers import Accelerated, GradientDescent, Newton
from jaxhmm.statespace.spiking.binning import bin_spikes

__all__ = [
    "ULA",
    "Accelerated",
    "BlockHMC",
    "Draws",
    "GradientDescent",
    "Laplace",
    "MapPath",
    "Newton",
    "Samples",
    "StateSpaceModel",
    "bin_spikes",
    "dynamics",
    "laplace",
    "map_path",
    "observations",
    "sample_paths",
    "theory",
]
