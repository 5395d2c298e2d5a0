"""The laws of an HMM's observations: one class for each family."""

from jaxhmm.emissions.base import AbstractEmission
from jaxhmm.emissions.binomial import Bernoulli, Binomial
from jaxhmm.emissions.categorical import Categorical
from jaxhmm.emissions.entrywise import AbstractEntrywise
from jaxhmm.emissions.gamma import Gamma
from jaxhmm.emissions.mixture import Mixture
from jaxhmm.emissions.multivariate import MultivariateNormal
from jaxhmm.emissions.negative_binomial import NegativeBinomial
from jaxhmm.emissions.normal import Normal
from jaxhmm.emissions.poisson import Poisson
from jaxhmm.emissions.poisson_regression import PoissonRegression
from jaxhmm.emissions.product import Product
from jaxhmm.emissions.regression import Regression, lagged
from jaxhmm.emissions.student import StudentT
from jaxhmm.emissions.von_mises import VonMises

__all__ = [
    "AbstractEmission",
    "AbstractEntrywise",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gamma",
    "Mixture",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "PoissonRegression",
    "Product",
    "Regression",
    "StudentT",
    "VonMises",
    "lagged",
]
