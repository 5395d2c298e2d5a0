"""A series as the sum of a level or a trend, seasons and an autoregression."""

import abc
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxhmm.core.checks import check_whole, finite_array, require
from jaxhmm.core.frames import Table, to_frame
from jaxhmm.core.parameters import AbstractParameter
from jaxhmm.core.types import Numbers
from jaxhmm.runtime.arrays import is_traced, namespace, to_device
from jaxhmm.statespace.algebra.matrices import gram_sum
from jaxhmm.statespace.algebra.roots import semidefinite_factor
from jaxhmm.statespace.dynamics.families import AbstractDynamics
from jaxhmm.statespace.dynamics.laws import Quadratic, normal_potential
from jaxhmm.statespace.dynamics.prior import PathPrior
from jaxhmm.statespace.parameters import FOREVER
from jaxhmm.statespace.semidefinite import Variances, noise_variances


class Block(NamedTuple):
    """A component's states. The first is its value. Unless `flat`, they start stationary."""

    transition: Float[Array | np.ndarray, "d d"]
    scales: Float[Array, " d"]
    flat: bool


class AbstractComponents(AbstractDynamics):
    """Dynamics for one series, whose linear predictor is the sum of the components' values.

    They add with `+`, and need no `loading` in the observations. A simulation starts their flat
    states at zero.

    >>> (Trend(0.1, 0.01) + Season(4)).columns
    {'trend': 0, 'season': 2}
    """

    @property
    @abc.abstractmethod
    def _members(self) -> tuple["AbstractComponent", ...]: ...

    def __add__(self, other: "AbstractComponents") -> "Sum":
        if not isinstance(other, AbstractComponents):
            return NotImplemented
        return Sum(self._members + other._members)

    @property
    def columns(self) -> dict[str, int]:
        """For each component's name, the column of the states that holds its value."""
        starts = itertools.accumulate((part._size for part in self._members), initial=0)
        return {part.name: start for part, start in zip(self._members, starts, strict=False)}

    @property
    def state_dim(self) -> int:
        return sum(part._size for part in self._members)

    @property
    def _loading(self) -> Float[np.ndarray, "1 d"]:
        return np.isin(np.arange(self.state_dim), list(self.columns.values()))[None].astype(float)

    def to_frame(self, result: Table) -> Table:
        """The components in a result, by name.

        Args:
            result: that of `laplace` or of `filter`.

        Returns:
            A pandas table with the columns of each mean, such as "season", and of each standard
            deviation, such as "season_std". For pandas data it has that data's rows.
        """
        table = to_frame(result, {"mean": result.mean, "std": result.std})
        pairs = itertools.product(self.columns.items(), enumerate(["", "_std"]))
        places = {name + end: which * self.state_dim + k for (name, k), (which, end) in pairs}
        return table.iloc[:, list(places.values())].set_axis(list(places), axis=1)

    def prior(self, dim: int) -> PathPrior:
        blocks = [part._block() for part in self._members]

        def start(block: Block) -> Float[Array, "d d"]:
            if block.flat:
                return jnp.zeros_like(block.transition, float)
            stationary = gram_sum(jnp.asarray(block.transition), block.scales**2, FOREVER)[1]
            return semidefinite_factor(stationary)

        first = Quadratic.singular(block_diag(*map(start, blocks)))
        return PathPrior(
            block_diag(*(block.transition for block in blocks)).astype(float),
            Quadratic.singular(jnp.concatenate([block.scales for block in blocks])),
            first,
            first.spread,
            starts_flat=any(block.flat for block in blocks),
            singular=True,
            proper=tuple(not block.flat for block in blocks for _ in range(len(block.scales))),
        )


class AbstractComponent(AbstractComponents):
    name: eqx.AbstractVar[str]
    _variance: eqx.AbstractVar[Variances]

    @property
    def variance(self) -> Float[Array, ""]:
        return self._variance.value

    @property
    @abc.abstractmethod
    def _size(self) -> int: ...

    @abc.abstractmethod
    def _block(self) -> Block: ...

    @property
    def _members(self) -> tuple["AbstractComponent", ...]:
        return (self,)

    @property
    def _scales(self) -> Float[Array, " d"]:
        """Those of a noise in the first state alone."""
        return jnp.pad(normal_potential(self._variance, None, 1).factor, (0, self._size - 1))


class Level(AbstractComponent):
    """A random walk from a flat start.

    Args:
        variance: that of a move. Zero makes the level constant, and stays zero in a fit.
        name: the component's name in results.

    Raises:
        ValueError: unless `variance` is one number of at least 0.

    >>> Level(2.0).state_dim
    1
    """

    _variance: Variances
    name: str = eqx.field(static=True)

    def __init__(self, variance: Numbers = 1.0, name: str = "level") -> None:
        self._variance, self.name = _one_variance(variance, "variance"), str(name)

    @property
    def _size(self) -> int:
        return 1

    def _block(self) -> Block:
        return Block(np.eye(1), self._scales, flat=True)


class Trend(AbstractComponent):
    """A level that moves by a slope and a noise, where the slope is a random walk. Both start flat.

    Args:
        variance: that of the level's own move. Zero makes the trend smooth.
        slope_variance: that of the slope's move. Zero makes the slope constant.
        name: the component's name in results. The slope is the state after its column.

    Raises:
        ValueError: unless each variance is one number of at least 0.

    >>> Trend(0.0, 1 / 1600).state_dim
    2
    """

    _variance: Variances
    _slope_variance: Variances
    name: str = eqx.field(static=True)

    def __init__(
        self, variance: Numbers = 1.0, slope_variance: Numbers = 0.01, name: str = "trend"
    ) -> None:
        self._variance, self.name = _one_variance(variance, "variance"), str(name)
        self._slope_variance = _one_variance(slope_variance, "slope_variance")

    @property
    def slope_variance(self) -> Float[Array, ""]:
        return self._slope_variance.value

    @property
    def _size(self) -> int:
        return 2

    def _block(self) -> Block:
        slope = normal_potential(self._slope_variance, None, 1).factor
        return Block(
            np.triu(np.ones((2, 2))), jnp.concatenate([self._scales[:1], slope]), flat=True
        )


class Season(AbstractComponent):
    """Effects that sum to a noise over any `period` steps, from a flat start.

    Args:
        period: the steps in a cycle. It takes one state fewer.
        variance: that of the sum. Zero, the default, makes every cycle the same.
        name: the component's name in results.

    Raises:
        ValueError: unless `period` is a whole number from 2 to 366, and `variance` is at least 0.

    >>> Season(12).state_dim
    11
    """

    period: int = eqx.field(static=True)
    _variance: Variances
    name: str = eqx.field(static=True)

    def __init__(self, period: int, variance: Numbers = 0.0, name: str = "season") -> None:
        check_whole(period, "period", 2)
        require(np.array(period <= 366), np.array(period), "period", "it can be at most 366")
        self.period, self.name = int(period), str(name)
        self._variance = _one_variance(variance, "variance")

    @property
    def _size(self) -> int:
        return self.period - 1

    def _block(self) -> Block:
        return Block(_companion(-jnp.ones(self._size)), self._scales, flat=True)


class PartialCorrelations(AbstractParameter):
    """The coefficients of a stationary autoregression, by Durbin and Levinson's recursion.

    They are stored as the inverse hyperbolic tangents of its partial autocorrelations.
    """

    raw: Float[Array, " p"]

    def __init__(self, value: Numbers, name: str) -> None:
        rest = finite_array(value, name)
        if rest.ndim > 1 or rest.size == 0:
            raise ValueError(f"{name} must have shape (p,), but has shape {rest.shape}.")
        rest, partial = rest.reshape(-1), []
        while len(rest):
            partial.insert(0, last := rest[-1])
            if not (is_traced(last) or abs(last) < 1):
                raise ValueError(
                    f"{name} is {value}, which is not stationary. Use a Level or a Trend."
                )
            rest = (rest[:-1] + last * rest[-2::-1][: len(rest) - 1]) / (1 - last**2)
        xp = namespace(partial)
        self.raw = to_device(xp.arctanh(xp.stack(partial)))

    @property
    def value(self) -> Float[Array, " p"]:
        coefficients = jnp.zeros(0, self.raw.dtype)
        for last in jnp.tanh(self.raw):
            coefficients = jnp.append(coefficients - last * coefficients[::-1], last)
        return coefficients


class Autoregression(AbstractComponent):
    """u_t = Σ_j coefficients[j] · u_{t-1-j} + noise. It is stationary, and stays so in any fit.

    Args:
        coefficients: shape (p,), or one number.
        variance: that of the noise.
        name: the component's name in results.

    Raises:
        ValueError: if the coefficients are not stationary, or `variance` is negative.

    >>> print(Autoregression([0.5, -0.25]).coefficients.round(3))
    [ 0.5  -0.25]
    """

    _coefficients: PartialCorrelations
    _variance: Variances
    name: str = eqx.field(static=True)

    def __init__(
        self, coefficients: Numbers, variance: Numbers = 1.0, name: str = "autoregression"
    ) -> None:
        self._coefficients = PartialCorrelations(coefficients, "coefficients")
        self._variance, self.name = _one_variance(variance, "variance"), str(name)

    @property
    def coefficients(self) -> Float[Array, " p"]:
        return self._coefficients.value

    @property
    def _size(self) -> int:
        return self._coefficients.shape[-1]

    def _block(self) -> Block:
        return Block(_companion(self.coefficients), self._scales, flat=False)


class Sum(AbstractComponents):
    """Components side by side, as `+` makes them.

    Args:
        parts: the components.

    Raises:
        ValueError: if two have the same name.

    >>> Sum([Level(), Season(7, name="week")]).columns
    {'level': 0, 'week': 1}
    """

    parts: tuple[AbstractComponent, ...]

    def __init__(self, parts: Iterable[AbstractComponent]) -> None:
        self.parts = tuple(parts)
        if not (self.parts and all(isinstance(part, AbstractComponent) for part in self.parts)):
            raise ValueError("parts must be components, such as dynamics.Level() or Season(12).")
        if len(set(names := [part.name for part in self.parts])) < len(names):
            raise ValueError(f"The components are named {names}. Give each its own name=.")

    @property
    def _members(self) -> tuple[AbstractComponent, ...]:
        return self.parts


def _one_variance(value: Numbers, name: str) -> Variances:
    variance = noise_variances(value, name)
    if variance.shape != ():
        raise ValueError(f"{name} must be one number, but has shape {variance.shape}.")
    return variance


def _companion(coefficients: Float[Array, " p"]) -> Float[Array, "p p"]:
    return jnp.vstack([coefficients[None], jnp.eye(len(coefficients) - 1, len(coefficients))])
