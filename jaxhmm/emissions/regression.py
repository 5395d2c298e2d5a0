"""Normal emissions whose means are linear in inputs, which also gives autoregressive HMMs."""

from types import ModuleType
from typing import Self, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxhmm.core.basis import Basis
from jaxhmm.core.checks import check_whole, finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.parameters import Anchor, Covariance
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences, read_sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.emissions import gaussian
from jaxhmm.emissions.base import (
    Block,
    Floored,
    Frozen,
    HostRows,
    Inputs,
    PerColumn,
    Rows,
    States,
    Units,
    Weights,
)
from jaxhmm.emissions.entrywise import multiply, ratio
from jaxhmm.emissions.multivariate import AbstractGaussian
from jaxhmm.emissions.parameters import per_state, pooled
from jaxhmm.runtime.arrays import AnyArray, is_traced, known, namespace, to_device
from jaxhmm.runtime.precision import (
    cast,
    exact_namespace,
    float64,
    has_float64,
    magnitudes,
    on_host,
    stored,
)
from jaxhmm.runtime.programs import compiled

Given = TypeVar("Given", bound=AnyArray)


class Regression(AbstractGaussian):
    """y_t ~ N(intercept[k] + coefficients[k] @ inputs_t, covariance[k]), at O(KD(D + F)) a step.

    Args:
        intercept: shape (K,) or (K, D).
        coefficients: shape (K, F) or (K, D, F).
        covariance: the variances, of shape (K,), or matrices of shape (K, D, D). Without the
            axis K, the states share it.

    Raises:
        ValueError: if an entry is not finite, a covariance is not symmetric and positive definite,
            or a shape does not fit.

    >>> lines = Regression([0.0, 1.0], [[0.5], [-0.5]], [1.0, 4.0])
    >>> lines.moments(np.array([[0.0, 1.0]]))[0][:, 0].tolist()
    [[0.0, 0.5], [1.0, 0.5]]
    """

    # The mean at `_origin`. EM moves the origin into the data, where float32 can see the slopes.
    _intercept: Float[Array, "K *event"]
    coefficients: Float[Array, "K *event F"]
    _covariance: Covariance
    _origin: Anchor

    def __init__(self, intercept: Numbers, coefficients: Numbers, covariance: Numbers) -> None:
        intercept = per_state(intercept, "intercept")
        shape, covariance = intercept.shape, finite_array(covariance, "covariance")
        coefficients = read_coefficients(coefficients, shape)
        if covariance.shape not in (shape + shape[1:], shape[1:] * 2):
            raise ValueError(
                f"covariance must have shape {shape + shape[1:]}, or {shape[1:] * 2} if tied, but "
                f"has shape {covariance.shape}."
            )
        matrices = covariance if shape[1:] else covariance[..., None, None]
        self._covariance = Covariance(matrices, "covariance")
        condition = self._condition(intercept)
        self._intercept, self.coefficients = (
            stored(x, condition) for x in (intercept, coefficients)
        )
        self._origin = Anchor(to_device(np.zeros((shape[0], coefficients.shape[-1]))))

    @property
    def intercept(self) -> Float[Array, "K *event"]:
        return self._mean_at(np.zeros(self.coefficients.shape[-1]), exact_namespace(self))

    @property
    def covariance(self) -> Float[Array, "..."]:
        return self._covariance.value if self.event_shape else self._covariance.value[..., 0, 0]

    @property
    def scale(self) -> Float[Array, "K *event"]:
        """The standard deviation of the noise, of shape (K,) or (K, D)."""
        return jnp.linalg.norm(self._cholesky, axis=-1).reshape(self._intercept.shape)

    @property
    def num_states(self) -> int:
        return self._intercept.shape[0]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._intercept.shape[1:]

    def centres(self, inputs: Inputs) -> PerColumn:
        level = self._intercept.reshape(self.num_states, -1, 1)
        return level + multiply(self._slopes, self._centred(inputs))

    def simulate(
        self, key: PRNGKeyArray, states: States, start: Float[Array, " F"] | None = None
    ) -> Float[Array, "T *event"]:
        """Draws an autoregressive series: each step's inputs are the last outputs, as in `lagged`.

        Args:
            key: a JAX random key.
            states: the state at each step, of shape (T,).
            start: the inputs of the first step, of shape (F,). By default, zeros.

        Returns:
            Shape (T,) or (T, D).

        Raises:
            ValueError: if F is not a multiple of D.

        >>> halving = Regression([0.0], [[0.5]], 1e-12)
        >>> print(np.round(halving.simulate(jax.random.key(0), [0, 0, 0], start=[8.0]), 3))
        [4. 2. 1.]
        """
        columns, features = self._slopes.shape[1:]
        if features % columns:
            raise ValueError(f"{features} inputs cannot be the lags of {columns} columns.")
        first = np.zeros(features) if start is None else namespace(start).asarray(start, float)
        states = namespace(states).asarray(states)
        if is_traced(self, key, states, first) or not has_float64(self):
            return cast(self)._feed_back(key, states, first)
        with jax.core.eval_context(), float64():
            return on_host(cast(self)._feed_back(key, states, first))

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> Floored:
        centres, centred = self.centres(inputs), self._centred(inputs)
        return Floored.of(y, *gaussian.sums(y, centres, self._cholesky, weights, centred))

    def m_step(self, statistics: Floored, frozen: Frozen = frozenset()) -> Self:
        return self._estimates(statistics, frozen)[0]

    def collapsed(self, statistics: Floored) -> Bool[Array, " K"]:
        return self._estimates(statistics, frozenset())[1]

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        level = abs(np.asarray(self._intercept))
        return self._condition(level + largest_effects(self.coefficients, inputs))

    def rebased(self, basis: Basis) -> Self:
        return replace(
            self,
            _intercept=self._mean_at(basis.origin, namespace(self, basis)),
            coefficients=basis.slopes(self.coefficients),
            _origin=Anchor(namespace(basis).tile(basis.centre, (self.num_states, 1))),
        )

    def whitened(self, basis: Basis) -> Self:
        return replace(
            self,
            _intercept=basis.apply(self._intercept),
            coefficients=einsum("de,kef->kdf", basis.inverse, self.coefficients),
            _covariance=self._covariance.mapped(basis.inverse),
        )

    def pinned(self, frozen: Frozen) -> Self:
        if "intercept" not in frozen:
            return self
        return replace(self, _intercept=self.intercept, _origin=Anchor(0 * self._origin.value))

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        scale = known(self.scale)
        return {"intercept": scale, "coefficients": scale[..., None] / spread}

    @classmethod
    def template(
        cls, y: HostRows, num_states: int, inputs: HostRows | None, tied: bool = False
    ) -> Self:
        inputs = require_inputs(inputs)
        mean, scale = pooled(y, num_states)
        covariance = scale**2 if y.ndim == 1 else scale[:, None] ** 2 * np.eye(y.shape[1])
        origin = pooled(inputs.reshape(len(inputs), -1), num_states)[0]
        slopes = np.zeros((*mean.shape, origin.shape[1]))
        self = cls(mean, slopes, covariance[0] if tied else covariance)
        return replace(self, _origin=Anchor(to_device(origin)))

    @property
    def _slopes(self) -> Float[Array, "K D F"]:
        return self.coefficients.reshape(self.num_states, -1, self.coefficients.shape[-1])

    def _mean_at(self, x: Float[AnyArray, " F"], xp: ModuleType) -> Float[Array, "K *event"]:
        distance = xp.asarray(x)[None] - xp.asarray(self._origin.value)
        effects = xp.sum(xp.asarray(self._slopes) * distance[:, None], -1)
        return xp.asarray(self._intercept) + effects.reshape(self._intercept.shape)

    @compiled
    def _feed_back(
        self, key: PRNGKeyArray, states: States, first: AnyArray
    ) -> Float[Array, "T *event"]:
        shocks = self.sample(key, states, jnp.zeros((len(states), len(first))))

        def step(past: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            y = now[1].ravel() + einsum("df,f->d", self._slopes[now[0]], past)
            return jnp.concatenate([y, past])[: len(first)], y

        return jax.lax.scan(step, jnp.asarray(first), (states, shocks))[1].reshape(shocks.shape)

    def _centred(self, inputs: Inputs) -> Float[Array, "K F T"]:
        return require_inputs(inputs, self.coefficients)[None] - self._origin.value[..., None]

    def _estimates(self, statistics: Floored, frozen: Frozen) -> tuple[Self, Array]:
        """Regresses the old residuals on the inputs, so that each step refines the last."""
        (weight, first, second), floor = statistics
        d = self._slopes.shape[1]
        first = ratio(first, weight[:, None], 0) * ("intercept" not in frozen)
        second = ratio(second, weight[:, None, None], 0)
        outer = first[:, :, None] * first[:, None]
        gram, cross = (second - outer)[:, d:, d:], (second - outer)[:, :d, d:]
        # Directions that rounding could explain are left alone: collinear or constant inputs.
        unit = ratio(1.0, jnp.sqrt(gaussian.diagonals(second)[:, d:]), 0)
        values, vectors = jnp.linalg.eigh(gram * unit[:, None] * unit[:, :, None])
        inverse = jnp.where(values > 30 * jnp.finfo(values.dtype).eps, 1 / values, 0)
        vectors, inverse = vectors * unit[:, :, None], inverse * ("coefficients" not in frozen)
        change = einsum("kdf,kfe,ke,kge->kdg", cross, vectors, inverse, vectors)
        level = self._intercept.reshape(-1, d) + first[:, :d]
        level += einsum("kdf,kf->kd", self._slopes, first[:, d:])
        explained = outer[:, :d, :d] + einsum("kdf,kef->kde", change, cross)
        effects = einsum("kdf,kf->kd", jnp.abs(self._slopes), ratio(1.0, unit, 0))
        floor = gaussian.scale_floor(floor, jnp.abs(level) + effects)
        covariance, low = self._noise(weight, floor, second[:, :d, :d], explained)
        return replace(
            self,
            _intercept=level.reshape(self._intercept.shape),
            coefficients=self.coefficients + change.reshape(self.coefficients.shape),
            _covariance=covariance,
            _origin=Anchor(self._origin.value + first[:, d:]),
        ), low


def read_coefficients(
    coefficients: Numbers, shape: tuple[int, ...]
) -> Float[AnyArray, "K *event F"]:
    """A regression's coefficients, checked against the `shape` of its intercept."""
    coefficients = finite_array(coefficients, "coefficients")
    if coefficients.shape[:-1] != shape:
        raise ValueError(
            f"coefficients must have the shape of intercept, {shape}, and then an axis of "
            f"features, but has shape {coefficients.shape}."
        )
    return coefficients


def largest_effects(coefficients: Array, inputs: Rows | None) -> Float[np.ndarray, "..."]:
    """The size of the terms that known `inputs` add to a linear predictor."""
    sizes = require_inputs(None if inputs is None else magnitudes(inputs), coefficients)
    return abs(np.asarray(coefficients)) @ sizes


def require_inputs(inputs: Given | None, coefficients: Array | None = None) -> Given:
    """`inputs`, which must be given, with a row for each of any `coefficients`."""
    if inputs is None:
        raise ValueError(
            "A regression needs inputs=, of shape (steps, features); see also emissions.lagged."
        )
    if coefficients is not None and len(inputs) != coefficients.shape[-1]:
        raise ValueError(
            f"inputs has {len(inputs)} columns, but there are coefficients for "
            f"{coefficients.shape[-1]}."
        )
    return inputs


def lagged(y: Series, order: int = 1) -> tuple[AnyArray, AnyArray] | tuple[Sequences, Sequences]:
    """Makes the inputs of an autoregressive HMM with `Regression` emissions.

    The likelihood is conditional on the past, so a step whose past is not all known becomes
    missing. That includes the first `order` steps of each sequence.

    Args:
        y: one sequence, of shape (T,) or (T, D), or many.
        order: the number of lags.

    Returns:
        `y` with NaN at those steps, and inputs of shape (T, order · D), whose row t is y[t - 1],
        ..., y[t - order] side by side. For many sequences both are `Sequences`.

    Raises:
        ValueError: if `order` is not 1, 2, 3, ..., or `y` cannot be read as sequences of numbers.

    >>> y, inputs = lagged([1.0, 2.0, 3.0])
    >>> y.tolist(), inputs.tolist()
    ([nan, 2.0, 3.0], [[0.0], [1.0], [2.0]])
    """
    check_whole(order, "order", 1)
    data, many = read_sequences(y)
    xp, lengths = namespace(data), np.asarray(data.lengths)
    values = 1.0 * xp.asarray(data.values).reshape(len(data.values), -1)
    rows = np.arange(len(values))
    past = xp.hstack([values[np.maximum(rows - lag, 0)] for lag in range(1, order + 1)])
    early = rows - np.repeat(np.cumsum(lengths) - lengths, lengths) < order
    unknown = (early | xp.isnan(past).any(1))[:, None]
    results = (
        xp.where(unknown, np.nan, values).reshape(data.values.shape),
        xp.where(unknown, 0, past),
    )
    return (data.with_values(results[0]), data.with_values(results[1])) if many else results
