"""Hidden Markov models with finitely many states."""

from jaxhmm.hmm import transitions
from jaxhmm.hmm.model import HMM
from jaxhmm.hmm.prediction import Forecast
from jaxhmm.hmm.segmentation import segments

__all__ = ["HMM", "Forecast", "segments", "transitions"]
