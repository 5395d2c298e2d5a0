"""Finite Markov chains whose states are observed."""

from jaxhmm.chain.elimination import stationary_distribution as stationary_distribution
from jaxhmm.chain.model import MarkovChain, fit_chain
from jaxhmm.chain.simulation import sample_states as sample_states

__all__ = ["MarkovChain", "fit_chain"]
