"""What is seen of the hidden state: p(y_t | x_t)."""

from jaxhmm.statespace.observations.base import AbstractObservation, Data
from jaxhmm.statespace.observations.coupled import CoupledSpiking
from jaxhmm.statespace.observations.custom import Custom
from jaxhmm.statespace.observations.families import (
    Bernoulli,
    Binomial,
    NegativeBinomial,
    Normal,
    Poisson,
)
from jaxhmm.statespace.observations.linked import AbstractLinked

__all__ = [
    "AbstractLinked",
    "AbstractObservation",
    "Bernoulli",
    "Binomial",
    "CoupledSpiking",
    "Custom",
    "Data",
    "NegativeBinomial",
    "Normal",
    "Poisson",
]
