"""Any family, with some of its parameters linear in the inputs on their link scale."""

import math
from collections.abc import Iterable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.core.basis import Basis, dot
from jaxhmm.core.checks import finite_array
from jaxhmm.core.contrasts import Contrasts
from jaxhmm.core.covariates import read_columns, read_origin, select_inputs
from jaxhmm.core.names import (
    as_parameter,
    is_fitted,
    parameters,
    with_unconstrained,
    within,
)
from jaxhmm.core.parameters import (
    Anchor,
    Covariance,
    Plain,
    Probabilities,
)
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import gaussian, numerical
from jaxhmm.emissions.base import (
    AbstractEmission,
    Block,
    Family,
    Floored,
    Frozen,
    HostRows,
    Imaginary,
    InputRows,
    Inputs,
    PerColumn,
    Rows,
    Rules,
    States,
    Units,
    Weights,
    make_template,
)
from jaxhmm.emissions.entrywise import (
    sum_columns,
    under_ones,
)
from jaxhmm.emissions.linear import AbstractLinear
from jaxhmm.emissions.parameters import pooled
from jaxhmm.emissions.poisson import AbstractCounts
from jaxhmm.runtime.arrays import is_traced, namespace, to_device
from jaxhmm.runtime.precision import has_float64, magnitudes, stored
from jaxhmm.runtime.programs import compiled

# A baseline moves to where the inputs are zero only if its logit or logarithm stays below this.
_FARTHEST = 30


class GLM(AbstractLinear):
    """link(parameter_t) = link(its value in `base`) + coefficients[k] @ (inputs_t - origin).

    The link is the logit for probabilities, the logarithm for positive numbers, and otherwise the
    identity. A step costs O(KDF), and EM takes Newton steps.

    Args:
        base: any emission. It holds the parameters where the inputs are at `origin`.
        coefficients: the shape of the parameter, and then F. With several parameters the shape is
            (K, parameters, ..., F). Among categorical outcomes the first is the reference: its
            coefficients are subtracted from the others, and read back as zero.
        on: the name of the parameter, or several names; by default the family's first.
        columns: the columns of `inputs` to read; by default all but those of exposure and trials.
        exposure: a column of `inputs` that multiplies the first parameter, such as time at risk.
        origin: shape (F,); by default zero. A fit sets it if the inputs lie far from zero.
        intercept: whether a fit moves the parameter in `base`. `family` turns it off if the inputs
            have a constant column.

    Raises:
        ValueError: if `base` has no such parameter for each state, or a shape does not fit.

    >>> from jaxhmm.emissions import Bernoulli
    >>> choices = GLM(Bernoulli([0.5, 0.5]), [[np.log(3)], [0.0]])
    >>> print(choices.moments(np.array([[0.0, 1.0]]))[0][:, 0].round(2))
    [[0.5  0.75]
     [0.5  0.5 ]]
    """

    base: AbstractEmission
    _coefficients: Plain | Contrasts
    on: tuple[str, ...] = eqx.field(static=True)
    columns: tuple[int, ...] | None = eqx.field(static=True)
    exposure: int | None = eqx.field(static=True)
    _origin: Anchor
    intercept: bool = eqx.field(static=True)

    def __init__(
        self,
        base: AbstractEmission,
        coefficients: Numbers,
        on: str | Iterable[str] | None = None,
        columns: Iterable[int] | None = None,
        exposure: int | None = None,
        origin: Numbers | None = None,
        intercept: bool = True,
    ) -> None:
        self.base, self.columns, self.intercept = base, read_columns(columns), bool(intercept)
        self.on, shape = _read_on(base, on)
        self.exposure = None if exposure is None else (read_columns(exposure, "exposure") or [0])[0]
        first, slopes = self._parts[0], finite_array(coefficients, "coefficients")
        if exposure is not None and first.link != "log":
            raise ValueError(
                f"An exposure multiplies a rate or an amount, and {self.on[0]} is none."
            )
        if slopes.shape[:-1] != shape:
            raise ValueError(
                f"coefficients must have the shape {shape} and then an axis of features, but has "
                f"shape {slopes.shape}."
            )
        exact = stored(slopes, math.inf if has_float64(base) else 0)
        self._coefficients = Contrasts(slopes) if isinstance(first, Probabilities) else Plain(exact)
        self._origin = read_origin(origin, slopes) or Anchor(to_device(np.zeros(slopes.shape[-1])))

    @property
    def coefficients(self) -> Float[Array, "K *shape F"]:
        return self._coefficients.value

    @property
    def origin(self) -> Float[Array, " F"] | None:
        values = self._origin.value
        return values if is_traced(values) or np.any(np.asarray(values)) else None

    @property
    def num_states(self) -> int:
        return self.base.num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.base.event_shape

    def log_density(self, y: Block, inputs: Inputs = None) -> Float[Array, "K T"]:
        return sum_columns(self._terms(self._predictors(inputs), y, inputs))

    def rules(self, y: Float[np.ndarray, "N D"]) -> Rules:
        return self.base.rules(y)

    @compiled
    def sample(self, key: PRNGKeyArray, states: States, inputs: InputRows = None) -> Array:
        def draw(base: AbstractEmission, x: Array, key: Array, state: Array) -> Array:
            return base.sample(key[0], state, x.T)[0]

        columns, keys = None if inputs is None else inputs.T, jax.random.split(key, len(states))
        draws = self._by_step(draw, self._predictors(columns), columns, keys, states)
        return jnp.moveaxis(draws, -1, 0)

    def cdf(self, y: Block, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        ends = self._by_step(lambda base, x, y: base.cdf(y, x), self._predictors(inputs), inputs, y)
        return ends[0][:, :, 0], ends[1][:, :, 0]

    def moments(self, inputs: Inputs = None) -> tuple[PerColumn, PerColumn]:
        both = self._by_step(lambda base, x: base.moments(x), self._predictors(inputs), inputs)
        return both[0][:, :, 0], both[1][:, :, 0]

    def statistics(self, y: Block, weights: Weights, inputs: Inputs = None) -> PyTree:
        predictors, x = self._predictors(inputs), under_ones(self._regressors(inputs))
        linear = numerical.linear_derivatives(
            lambda p: self._terms(p, y, inputs), predictors, weights, x
        )
        if not (others := self._others):
            return linear, None

        def terms(arrays: dict[str, Array]) -> Array:
            moved = replace(self, base=with_unconstrained(self.base, arrays))
            return sum_columns(moved._terms(predictors, y, inputs))

        rest = numerical.derivatives(others, terms, weights)
        return linear, Floored.of(y, *rest, jnp.sum(weights, 1))

    def m_step(self, statistics: PyTree, frozen: Frozen = frozenset()) -> Self:
        (linear, rest), held = statistics, within(frozen, "base")
        levels, slopes = self._levels(), self._grouped(self._by_name(self._coefficients.entries))
        moves = [np.full(x.shape, self.intercept and n not in held) for n, x in self._named_parts]
        free = np.full((*slopes.shape[2:3], 1 + slopes.shape[-1]), "coefficients" not in frozen)
        free[:, 0] = self._grouped(moves)[0, 0]
        free[0] &= not isinstance(self._coefficients, Contrasts)
        step = jax.vmap(jax.vmap(lambda one: numerical.newton_change(one, free.ravel())))
        change = step(linear).reshape(*levels.shape, -1)
        new = self._with_levels(levels + change[..., 0])._with_slopes(slopes + change[..., 1:])
        if rest is None:
            return new
        others = numerical.newton_step(self._others, rest.sums[:3], held)
        # A collapsed state's spread stays where it is.
        stuck, size = self.collapsed(statistics), self.num_states
        for name, old in self._others.items():
            keep = (
                stuck.reshape(-1, *[1] * (old.ndim - 1))
                if old.shape[:1] == (size,)
                else stuck.all()
            )
            others[name] = jnp.where(keep, old, others[name])
        return replace(new, base=with_unconstrained(new.base, others))

    def collapsed(self, statistics: PyTree) -> Bool[Array, " K"]:
        if statistics[1] is None or self.base.reads_inputs or isinstance(self.base, AbstractCounts):
            return jnp.zeros(self.num_states, bool)
        (*_, visits), floor = statistics[1]
        try:
            mean, variance = (x[..., 0] for x in self.base.moments())
        except NotImplementedError:
            return jnp.zeros(self.num_states, bool)
        return jnp.any(variance < gaussian.scale_floor(floor, mean) ** 2, 1) & (visits > 0)

    def condition(self, y: Rows, inputs: Rows | None) -> float:
        sizes = self._select(None if inputs is None else magnitudes(inputs))
        effects = self._by_name(abs(np.asarray(self._coefficients.entries)) @ sizes)
        worst = plain = self.base.condition(y, inputs)
        if isinstance(self.base, AbstractCounts):
            plain = float(magnitudes(y).max(initial=1)) ** 0.5
        for (name, part), effect in zip(self._named_parts, effects, strict=True):
            if part.link == "identity":
                reach = with_unconstrained(self.base, {name: abs(np.asarray(part.raw)) + effect})
                worst = max(worst, reach.condition(y, inputs))
            else:
                level = np.minimum(abs(np.asarray(part.predictor)), _FARTHEST)
                worst = max(worst, float(np.max(level + effect)) * plain)
        return worst

    def rebased(self, basis: Basis) -> Self | None:
        if (
            self.columns
            or self.exposure is not None
            or self.base.reads_inputs
            or not self.intercept
        ):
            return None
        xp, origin = namespace(self, basis), basis.apply(self._origin.value[None])[0]
        slopes = basis.slopes(self._grouped(self._by_name(self._coefficients.entries)))
        levels, shift = self._levels(), dot(slopes, origin)
        bounded = self._grouped([np.full(x.shape, x.link != "identity") for x in self._parts])
        near = xp.all(~bounded | (abs(levels - shift) <= xp.maximum(abs(levels), _FARTHEST)))
        moved = self._with_levels(levels - near * shift)._with_slopes(slopes)
        return replace(moved, _origin=Anchor(origin * ~near))

    def imaginary(self, sample: Imaginary) -> Imaginary:
        return self.base.imaginary(sample)

    def embed(self, y: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N E"]:
        return self.base.embed(y)

    def sort_keys(self) -> Float[np.ndarray, "K N"]:
        slopes = np.asarray(self._coefficients.raw).reshape(self.num_states, -1)
        return np.hstack([self.base.sort_keys(), slopes])

    def reorder(self, order: Int[np.ndarray, " K"]) -> Self:
        raw = np.asarray(self._coefficients.raw)
        raw = jax.device_put(raw.reshape(self.num_states, -1)[order].reshape(raw.shape))
        return replace(
            self, base=self.base.reorder(order), _coefficients=replace(self._coefficients, raw=raw)
        )

    def units(self, spread: Float[np.ndarray, " F"]) -> Units:
        own = getattr(self.base, "units", lambda _: {})(spread)
        xp, spreads = namespace(own, spread), self._select(spread)
        sizes = [
            xp.broadcast_to(own.get(n, 1.0) if x.link == "identity" else 1.0, x.shape)
            for n, x in self._named_parts
        ]
        size = sizes[0] if len(sizes) == 1 else xp.stack(sizes, 1)
        size = size[..., 1:] if isinstance(self._coefficients, Contrasts) else size
        slopes = size[..., None] / spreads.reshape(*[1] * size.ndim, -1)
        return {f"base.{name}": unit for name, unit in own.items()} | {"coefficients": slopes}

    @classmethod
    def template(
        cls,
        y: HostRows,
        num_states: int,
        inputs: HostRows | None,
        of: "Family | None" = None,
        on: str | Iterable[str] | None = None,
        columns: Iterable[int] | None = None,
        exposure: int | None = None,
    ) -> Self:
        if of is None:
            raise ValueError("Name the family, as in emissions.GLM.family(emissions.Bernoulli).")
        base = make_template(of, y, num_states, inputs)
        shape = _read_on(base, on)[1]
        rows = select_inputs(
            None if inputs is None else inputs.reshape(len(inputs), -1).T, None, None, cls
        )
        empty = cls(base, np.zeros((*shape, 0)), on, columns, exposure)
        x = np.asarray(select_inputs(rows, empty._chosen(len(rows)), None, cls)).T
        (mean,), (spread,) = pooled(x, 1)
        constant = np.nanmin(x, 0) == np.nanmax(x, 0)
        if intercept := not np.any(constant & (mean != 0)):
            # The parameter of `base` describes typical inputs, and a typical exposure.
            origin, levels = np.where(abs(mean) > 3 * spread, mean, 0), empty._levels()
            if exposure is not None:
                levels = levels - empty._is_first * np.log(max(np.nanmean(rows[exposure]), 1e-300))
        else:
            origin, levels = None, 0 * empty._levels()
        slopes = np.zeros((*shape, x.shape[1]))
        return cls(
            empty._with_levels(levels).base, slopes, on, columns, exposure, origin, intercept
        )


def _read_on(
    base: AbstractEmission, on: str | Iterable[str] | None
) -> tuple[tuple[str, ...], tuple]:
    """The names of the linear parameters, and the shape of their coefficients without F."""
    if not isinstance(base, AbstractEmission):
        raise ValueError(f"base is {base!r}, but it must be an emission, such as Bernoulli([0.5]).")
    parts = {name: as_parameter(x) for name, x in parameters(base) if is_fitted(x)}
    names = tuple(parts)[:1] if on is None else (on,) if isinstance(on, str) else tuple(on)
    for name in names or [None]:
        if name not in parts or isinstance(parts[name], Covariance):
            choices = ", ".join(n for n, part in parts.items() if not isinstance(part, Covariance))
            raise ValueError(f"on names {name!r}, but it must be among: {choices}.")
    shapes = {parts[name].shape for name in names}
    (first, *rest), laws = (
        parts[names[0]].shape or (1,),
        any(isinstance(parts[n], Probabilities) for n in names),
    )
    if (
        len(shapes) > 1
        or first % base.num_states
        or (laws and len(names) > 1)
        or len(set(names)) < len(names)
    ):
        raise ValueError(
            f"on names {names}, of shapes {sorted(shapes)}, but they must have one shape, with an "
            "entry for each state. Categorical probabilities must be named alone."
        )
    return names, (first, *[len(names)] * (len(names) > 1), *rest)
