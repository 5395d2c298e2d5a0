"""The laws of an HMM's observations: one class for each family."""

from jaxhmm.emissions.base import AbstractEmission
from jaxhmm.emissions.categorical import Categorical
from jaxhmm.emissions.entrywise import AbstractEntrywise
from jaxhmm.emissions.multivariate import MultivariateNormal
from jaxhmm.emissions.normal import Normal
from jaxhmm.emissions.poisson import Poisson

__all__ = [
    "AbstractEmission",
    "AbstractEntrywise",
    "Categorical",
    "MultivariateNormal",
    "Normal",
    "Poisson",
]
