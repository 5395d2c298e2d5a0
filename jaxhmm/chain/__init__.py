"""Finite Markov chains whose states are observed."""

from jaxhmm.chain.elimination import stationary_distribution as stationary_distribution
from jaxhmm.chain.simulation import sample_states as sample_states

__all__ = []
