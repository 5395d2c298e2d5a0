"""The laws of an HMM's observations: one class for each family."""

from jaxhmm.emissions.base import AbstractEmission
from jaxhmm.emissions.beta import Beta
from jaxhmm.emissions.binomial import Bernoulli, Binomial
from jaxhmm.emissions.categorical import Categorical
from jaxhmm.emissions.entrywise import AbstractEntrywise
from jaxhmm.emissions.gamma import Gamma
from jaxhmm.emissions.glm import GLM
from jaxhmm.emissions.log_normal import LogNormal
from jaxhmm.emissions.mixture import Mixture
from jaxhmm.emissions.multinomial import Multinomial
from jaxhmm.emissions.multivariate import MultivariateNormal
from jaxhmm.emissions.negative_binomial import NegativeBinomial
from jaxhmm.emissions.normal import Normal
from jaxhmm.emissions.poisson import Poisson
from jaxhmm.emissions.poisson_regression import PoissonRegression
from jaxhmm.emissions.product import Product
from jaxhmm.emissions.regression import Regression, lagged
from jaxhmm.emissions.student import StudentT
from jaxhmm.emissions.von_mises import VonMises
from jaxhmm.emissions.weibull import Weibull

__all__ = [
    "GLM",
    "AbstractEmission",
    "AbstractEntrywise",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Gamma",
    "LogNormal",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "PoissonRegression",
    "Product",
    "Regression",
    "StudentT",
    "VonMises",
    "Weibull",
    "lagged",
]
