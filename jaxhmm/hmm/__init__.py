"""Hidden Markov models with finitely many states."""

from jaxhmm.hmm import transitions
from jaxhmm.hmm.model import HMM

__all__ = ["HMM", "transitions"]
