"""The built-in families. `AbstractLinked` describes their shared arguments."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core import densities
from jaxhmm.core.checks import finite_array, require
from jaxhmm.core.draws import draw_binomial, draw_poisson
from jaxhmm.core.linalg import einsum
from jaxhmm.core.parameters import Positive
from jaxhmm.core.tails import beta_cdf, gamma_cdf
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.runtime.precision import host_exp
from jaxhmm.statespace.observations.base import Data
from jaxhmm.statespace.observations.linked import AbstractLinked, Entries
from jaxhmm.statespace.parameters import Known

_COUNT = "a count must be a whole number of at least 0, or NaN if missing"


class Normal(AbstractLinked):
    """y ~ N(η, scale²), with η = offset + loading x + weights inputs.

    Args:
        scale: the noise's standard deviation, in any of the shapes of `offset`.
        offset, loading, weights: as for `AbstractLinked`.

    Raises:
        ValueError: if `scale` is not positive, or a parameter has the wrong shape.

    >>> Normal(scale=2.0, loading=[[1.0, 0.0], [0.5, 1.0], [0.0, 1.0]]).state_dim(3)
    2
    """

    _scale: Positive = eqx.field(kw_only=True)
    entrywise: ClassVar[tuple[str, ...]] = ("scale",)
    stand_in: ClassVar[float] = 0.0

    def __init__(
        self,
        scale: Numbers,
        offset: Numbers | None = None,
        loading: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> None:
        self._scale = Positive(scale, "scale")
        super().__init__(offset, loading, weights)

    @property
    def scale(self) -> Array:
        return self._scale.value

    @property
    def _least_noise(self) -> Array | float:
        return host_exp(self._scale.raw).min()

    @property
    def quadratic(self) -> bool:
        return True

    def log_density(self, eta: Entries, y: Entries, *tables: Array) -> Entries:
        return densities.normal(y, eta, *tables)

    def derivatives(self, eta: Entries, y: Entries, *tables: Array) -> tuple[Entries, Entries]:
        precision = self.steepest(eta, y, *tables)
        return (eta - y) * precision, precision

    def steepest(self, eta: Entries, y: Entries, *tables: Array) -> Array:
        return 1 / tables[0] ** 2

    def draw(self, key: PRNGKeyArray, eta: Entries, *tables: Array) -> Array:
        return eta + tables[0] * jax.random.normal(key, eta.shape, eta.dtype)

    def predictive_moments(self, x: Array, spread: Entries, data: Data) -> tuple[Entries, Entries]:
        return self.predictor(x, data), spread + data.tables["scale"] ** 2

    def normal_scores(
        self, eta: Entries, spread: Entries, data: Data, place: Entries | float
    ) -> Entries:
        return (jnp.nan_to_num(data.y) - eta) / jnp.sqrt(spread + data.tables["scale"] ** 2)

    def least_curvature(self, complete: Bool[Array, " N"]) -> Float[Array, " #d"]:
        precision = jnp.where(complete, self.curvature_range(len(complete))[0], 0)
        if self.loading is None:
            return precision
        spectrum = jnp.linalg.eigvalsh(einsum("i,ij,ik->jk", precision, self.loading, self.loading))
        rounding = sum(self.loading.shape) * jnp.finfo(spectrum.dtype).eps * spectrum[-1]
        return jnp.maximum(spectrum[:1] - rounding, 0)


class Poisson(AbstractLinked):
    """y ~ Poisson(exp η), with η = offset + loading x + weights inputs.

    Args:
        offset, loading, weights: as for `AbstractLinked`.

    Raises:
        ValueError: if a parameter is not finite or has the wrong shape.

    >>> print(Poisson(offset=-2.0).offset)
    -2.0
    """

    gentle: ClassVar[bool] = True
    stand_in: ClassVar[float] = 0.0

    def log_density(self, eta: Entries, y: Entries, *tables: Array) -> Entries:
        return densities.poisson_log(y, eta)

    def derivatives(self, eta: Entries, y: Entries, *tables: Array) -> tuple[Entries, Entries]:
        rate = jnp.exp(eta)
        return rate - y, rate

    def steepest(self, eta: Entries, y: Entries, *tables: Array) -> Array:
        return jnp.maximum(jnp.exp(eta), y)

    def draw(self, key: PRNGKeyArray, eta: Entries, *tables: Array) -> Array:
        return draw_poisson(key, jnp.exp(eta)).astype(int)

    def moments(self, eta: Entries, *tables: Array) -> tuple[Entries, Entries]:
        return jnp.exp(eta), jnp.exp(eta)

    def chance_below(self, eta: Entries, count: Entries, *tables: Array) -> Entries:
        return gamma_cdf(count, jnp.exp(eta), upper=True)

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        return _counts_up_to(data.y, np.inf), _COUNT


class Bernoulli(AbstractLinked):
    """y is 1 with probability sigmoid(η) and else 0, with η = offset + loading x + weights inputs.

    Args:
        offset, loading, weights: as for `AbstractLinked`.

    Raises:
        ValueError: if a parameter is not finite or has the wrong shape.

    >>> Bernoulli(offset=-3.0).separable
    True
    """

    gentle: ClassVar[bool] = True
    stand_in: ClassVar[float] = 0.0

    def log_density(self, eta: Entries, y: Entries, *tables: Array) -> Entries:
        return densities.bernoulli_logit(y, eta)

    def derivatives(self, eta: Entries, y: Entries, *tables: Array) -> tuple[Entries, Entries]:
        return _logistic(eta, y, 1)

    def steepest(self, eta: Entries, y: Entries, *tables: Array) -> Array:
        return jnp.full((1, 1), 0.25, eta.dtype)

    def draw(self, key: PRNGKeyArray, eta: Entries, *tables: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(eta), mode="high")

    def moments(self, eta: Entries, *tables: Array) -> tuple[Entries, Entries]:
        return _logistic(eta, 0 * eta, 1)

    def chance_below(self, eta: Entries, count: Entries, *tables: Array) -> Entries:
        return jnp.where(count > 1, 1, jax.nn.sigmoid(-eta))

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        y, rule = np.asarray(data.y), "it must be 0 or 1, or NaN if missing"
        return y.dtype == bool or (y == 0) | (y == 1) | (y != y), rule


class Binomial(AbstractLinked):
    """y successes in `trials`, each of probability sigmoid(η). Fitting leaves `trials` alone.

    Args:
        trials: whole numbers, in any of the shapes of `offset`.
        offset, loading, weights: as for `AbstractLinked`.

    Raises:
        ValueError: if `trials` is traced or is not whole, or a parameter has the wrong shape.

    >>> Binomial(trials=[2, 2, 1]).trials.tolist()
    [2.0, 2.0, 1.0]
    """

    _trials: Known = eqx.field(kw_only=True)
    entrywise: ClassVar[tuple[str, ...]] = ("trials",)
    gentle: ClassVar[bool] = True
    stand_in: ClassVar[float] = 0.0

    def __init__(
        self,
        trials: Numbers,
        offset: Numbers | None = 0.0,
        loading: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> None:
        self._trials = Known(finite_array(trials, "trials"), "trials")
        whole = (self.trials >= 0) & (self.trials % 1 == 0)
        require(whole, self.trials, "trials", "it must be a whole number of at least 0")
        super().__init__(offset, loading, weights)

    @property
    def trials(self) -> np.ndarray:
        return self._trials.value

    def log_density(self, eta: Entries, y: Entries, *tables: Array) -> Entries:
        return densities.binomial_logit(y, tables[0], eta)

    def derivatives(self, eta: Entries, y: Entries, *tables: Array) -> tuple[Entries, Entries]:
        return _logistic(eta, y, tables[0])

    def steepest(self, eta: Entries, y: Entries, *tables: Array) -> Array:
        return tables[0] / 4

    def draw(self, key: PRNGKeyArray, eta: Entries, *tables: Array) -> Array:
        return draw_binomial(key, tables[0], jax.nn.sigmoid(eta)).astype(int)

    def moments(self, eta: Entries, *tables: Array) -> tuple[Entries, Entries]:
        return _logistic(eta, 0 * eta, tables[0])

    def chance_below(self, eta: Entries, count: Entries, *tables: Array) -> Entries:
        rest, chances = tables[0] + 1 - count, (jax.nn.sigmoid(-eta), jax.nn.sigmoid(eta))
        return jnp.where(rest > 0, beta_cdf(rest.clip(1), count, *chances), 1)

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        rule = "it must be a whole number from 0 to the number of trials, or NaN if missing"
        return _counts_up_to(data.y, data.tables["trials"]), rule


class NegativeBinomial(AbstractLinked):
    """Counts of mean m = exp η and variance m + m² / shape.

    Args:
        shape: the inverse of the overdispersion, in any of the shapes of `offset`.
        offset, loading, weights: as for `AbstractLinked`.

    Raises:
        ValueError: if `shape` is not positive, or a parameter has the wrong shape.

    >>> print(NegativeBinomial(shape=1.0, offset=-1.0).shape)
    1.0
    """

    _shape: Positive = eqx.field(kw_only=True)
    entrywise: ClassVar[tuple[str, ...]] = ("shape",)
    gentle: ClassVar[bool] = True
    stand_in: ClassVar[float] = 0.0

    def __init__(
        self,
        shape: Numbers,
        offset: Numbers | None = 0.0,
        loading: Numbers | None = None,
        weights: Numbers | None = None,
    ) -> None:
        self._shape = Positive(shape, "shape")
        super().__init__(offset, loading, weights)

    @property
    def shape(self) -> Array:
        return self._shape.value

    def log_density(self, eta: Entries, y: Entries, *tables: Array) -> Entries:
        return densities.negative_binomial_log(y, eta, *tables)

    def derivatives(self, eta: Entries, y: Entries, *tables: Array) -> tuple[Entries, Entries]:
        logit = eta - jnp.log(tables[0])
        share, rest = jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)
        return tables[0] * share - y * rest, (y + tables[0]) * share * rest

    def steepest(self, eta: Entries, y: Entries, *tables: Array) -> Array:
        most = jnp.maximum(jnp.exp(eta), y)
        return (y + tables[0]) * jnp.minimum(most / tables[0], 0.25)

    def draw(self, key: PRNGKeyArray, eta: Entries, *tables: Array) -> Array:
        rate_key, count_key = jax.random.split(key)
        mixing = jax.random.gamma(rate_key, tables[0], dtype=eta.dtype) / tables[0]
        return draw_poisson(count_key, mixing * jnp.exp(eta)).astype(int)

    def moments(self, eta: Entries, *tables: Array) -> tuple[Entries, Entries]:
        return jnp.exp(eta), jnp.exp(eta) * (1 + jnp.exp(eta) / tables[0])

    def chance_below(self, eta: Entries, count: Entries, *tables: Array) -> Entries:
        logit = eta - jnp.log(tables[0])
        return beta_cdf(tables[0], count, jax.nn.sigmoid(-logit), jax.nn.sigmoid(logit))

    def check(self, data: Data, dim: int) -> tuple[Bool[np.ndarray, "T N"] | bool, str]:
        return _counts_up_to(data.y, np.inf), _COUNT


def _logistic(eta: Entries, y: Entries, trials: Array | int) -> tuple[Entries, Entries]:
    probability = jax.nn.sigmoid(eta)
    return trials * probability - y, trials * probability * (1 - probability)


def _counts_up_to(y: AnyArray, most: AnyArray | float) -> Bool[np.ndarray, "T N"]:
    y, most = np.asarray(y), np.asarray(most)
    if y.dtype.kind != "f":
        return (y >= 0) & (y <= most)
    return (np.asarray(densities.is_count(y)) & (y <= most)) | np.isnan(y)
