"""Inference on the trellis of a hidden chain: arrays in, arrays out."""

from jaxhmm.trellis.arrays import filter, log_likelihood, smooth, viterbi
from jaxhmm.trellis.banded import Banded
from jaxhmm.trellis.results import Decoded, Filtered, Smoothed
from jaxhmm.trellis.schedules import Associative, Sequential

__all__ = [
    "Associative",
    "Banded",
    "Decoded",
    "Filtered",
    "Sequential",
    "Smoothed",
    "filter",
    "log_likelihood",
    "smooth",
    "viterbi",
]
