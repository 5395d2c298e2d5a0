"""Draws from the posterior of the hidden path."""

from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.sampling.hamiltonian import BlockHMC
from jaxhmm.statespace.sampling.langevin import ULA
from jaxhmm.statespace.sampling.paths import sample_paths
from jaxhmm.statespace.sampling.samples import Samples

__all__ = ["ULA", "AbstractSampler", "BlockHMC", "Draws", "Samples", "sample_paths"]
