"""Finite Markov chains whose states are observed."""

from jaxhmm.chain import elimination
from jaxhmm.chain.model import MarkovChain, fit_chain
from jaxhmm.chain.simulation import sample_states as sample_states
from jaxhmm.runtime.programs import compiled

stationary_distribution = compiled(elimination.stationary_distribution)

__all__ = ["MarkovChain", "fit_chain"]
