"""Draws from the posterior of the hidden path."""

from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.sampling.hamiltonian import BlockHMC
from jaxhmm.statespace.sampling.langevin import ULA
from jaxhmm.statespace.sampling.paths import sample_paths

__all__ = ["ULA", "BlockHMC", "Draws", "sample_paths"]
