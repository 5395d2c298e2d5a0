"""The linear predictors of a GLM, and its base family evaluated at them."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.contrasts import Contrasts
from jaxhmm.core.covariates import select_inputs
from jaxhmm.core.names import (
    as_parameter,
    map_parameters,
    parameters,
    unconstrained,
)
from jaxhmm.core.parameters import (
    AbstractParameter,
    Anchor,
    Plain,
    Positive,
)
from jaxhmm.core.records import assemble, replace
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Inputs,
)
from jaxhmm.emissions.entrywise import (
    AbstractEntrywise,
    multiply,
)
from jaxhmm.runtime.arrays import AnyArray, known, namespace

# The predictors of each state, for each of U independent columns. M of them act together.
Predictors = Float[Array, "K U M T"]


class AbstractLinear(AbstractEmission):
    """A `base` family whose parameters named by `on` are linear in the inputs."""

    base: eqx.AbstractVar[AbstractEmission]
    _coefficients: eqx.AbstractVar[Plain | Contrasts]
    on: eqx.AbstractVar[tuple[str, ...]]
    columns: eqx.AbstractVar[tuple[int, ...] | None]
    exposure: eqx.AbstractVar[int | None]
    _origin: eqx.AbstractVar[Anchor]

    @property
    def _named_parts(self) -> list[tuple[str, AbstractParameter]]:
        parts = dict(parameters(self.base))
        return [(name, as_parameter(parts[name])) for name in self.on]

    @property
    def _parts(self) -> list[AbstractParameter]:
        return [part for _, part in self._named_parts]

    @property
    def _others(self) -> dict[str, Array]:
        return {name: x for name, x in unconstrained(self.base).items() if name not in self.on}

    @property
    def _is_first(self) -> Bool[np.ndarray, "K U M"]:
        return self._grouped([np.full(x.shape, i == 0) for i, x in enumerate(self._parts)])

    def _chosen(self, width: int) -> tuple[int, ...] | None:
        taken = [self.exposure, *(getattr(self.base, "trials_from", None) or ())]
        taken = {column % width for column in taken if column is not None}
        rest = tuple(column for column in range(width) if column not in taken)
        return self.columns if self.columns is not None or not taken else rest

    def _select(self, inputs: AnyArray | None) -> AnyArray:
        columns = None if inputs is None else self._chosen(len(inputs))
        return select_inputs(inputs, columns, self._coefficients.shape[-1], type(self))

    def _regressors(self, inputs: Inputs) -> Float[Array, "F T"]:
        return (
            jnp.asarray(self._select(inputs)) - jax.lax.stop_gradient(self._origin.value)[:, None]
        )

    def _by_name(self, array: AnyArray) -> list[AnyArray]:
        """An array that begins like `coefficients`, as one for each parameter."""
        return [array] if len(self.on) == 1 else [array[:, i] for i in range(len(self.on))]

    def _grouped(self, arrays: list) -> Any:
        """One array for each parameter, as one that begins like `Predictors`."""
        shape, entrywise = self._parts[0].shape, isinstance(self.base, AbstractEntrywise)
        size = math.prod(shape) // self.num_states
        start = (self.num_states, size, 1) if entrywise else (self.num_states, 1, size)
        return namespace(arrays).concatenate(
            [known(x).reshape(*start, *x.shape[len(shape) :]) for x in arrays], 2
        )

    def _ungrouped(self, array: Any) -> list:
        shape = (*self._parts[0].shape, *array.shape[3:])
        return [x.reshape(shape) for x in namespace(array).split(array, len(self.on), 2)]

    def _levels(self) -> Float[Array, "K U M"]:
        return self._grouped([part.predictor for part in self._parts])

    def _with_levels(self, levels: Float[Array, "K U M"]) -> Self:
        given = dict(zip(self.on, self._ungrouped(levels), strict=True))
        base = map_parameters(lambda name, part: part.with_predictor(given[name]), self.base, given)
        return replace(self, base=base)

    def _with_slopes(self, slopes: Float[AnyArray, "K U M F"]) -> Self:
        parts = self._ungrouped(slopes)
        whole = parts[0] if len(parts) == 1 else namespace(parts).stack(parts, 1)
        return replace(
            self, _coefficients=self._coefficients.with_entries(whole, np.zeros((), bool))
        )

    def _predictors(self, inputs: Inputs) -> Predictors:
        slopes, x = (
            self._grouped(self._by_name(self._coefficients.entries)),
            self._regressors(inputs),
        )
        effects = multiply(jnp.asarray(slopes).reshape(self.num_states, -1, len(x)), x[None])
        predictors = self._levels()[..., None] + effects.reshape(*slopes.shape[:3], -1)
        if self.exposure is None:
            return predictors
        # No time at risk gives a rate of zero, to within the smallest float.
        amounts = jnp.asarray(select_inputs(inputs, (self.exposure,), None, type(self)))
        logs = jnp.log(jnp.where(amounts == 0, jnp.finfo(x.dtype).tiny, amounts))
        return predictors + jnp.where(self._is_first[..., None], logs[None, None], 0)

    def _at(self, base: AbstractEmission, predictors: list[Array]) -> Any:
        """`base` with other values for its linear parameters."""
        given = dict(zip(self.on, predictors, strict=True))

        def change(name: str, part: AbstractParameter) -> AbstractParameter:
            logarithm = part.link == "log"
            return (
                assemble(Positive, raw=given[name])
                if logarithm
                else part.with_predictor(given[name])
            )

        return map_parameters(change, base, given)

    def _by_step(
        self, function: Callable, predictors: Predictors, *columns: Array | None
    ) -> PyTree:
        """`function(base, *columns)` for each step alone. Time comes last in its results."""

        def one(predictors: Array, *columns: Any) -> PyTree:
            base = self._at(self.base, self._ungrouped(predictors))
            return function(base, *(x[..., None] for x in columns))

        return jax.vmap(one, -1, -1)(predictors, *columns)

    def _terms(self, predictors: Predictors, y: Block, inputs: Inputs) -> Float[Array, "K U T"]:
        # Where y is missing the inputs may be anything, even enough to overflow.
        entrywise = isinstance(self.base, AbstractEntrywise)
        gaps = jnp.isnan(y) if entrywise else jnp.isnan(y).all(0, keepdims=True)
        predictors = jnp.where(gaps[None, :, None], 0, predictors)
        if not isinstance(self.base, AbstractEntrywise):
            return self._by_step(lambda base, x, y: base.log_density(y, x), predictors, inputs, y)
        copy = self._at(self.base._broadcast(), [predictors[:, :, i] for i in range(len(self.on))])
        return self.base._terms(copy, y, inputs)
