"""Transitions whose logits are linear in covariates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Shaped

from jaxhmm.core.basis import Basis, dot
from jaxhmm.core.checks import finite_array
from jaxhmm.core.linalg import einsum
from jaxhmm.core.logspace import logsumexp
from jaxhmm.core.parameters import Anchor, Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import numerical
from jaxhmm.emissions.entrywise import sum_columns, under_ones
from jaxhmm.hmm.transitions.base import AbstractTransition, Inputs, Restore, Rows
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace, to_device, to_jax
from jaxhmm.runtime.devices import sample_rows, spans_processes
from jaxhmm.trellis.kernels.structures import AbstractStructure

# The curvature gains this many observations. Where the covariates separate the transitions, the
# coefficients then stop growing once there is no likelihood left to gain.
_DAMPING = 1e-4
# A baseline whose logits had to move further than this would round to zeros and ones.
_FARTHEST_BASELINE = 80
_SAMPLE = 4096


class Logistic(AbstractTransition):
    """P_t(i, j) ∝ baseline[i, j] · exp(coefficients[i, j] · (inputs_t - origin)), at O(K²F) a step.

    Staying is the reference move: `coefficients[i, i]` is subtracted from row i, and reads back
    as zero. A zero of `baseline` is a zero at every step.

    Args:
        baseline: shape (K, K), the transition where the inputs are at `origin`.
        coefficients: shape (K, K, F), or (K, K) for one input.
        columns: the columns of `inputs` to read; by default all.
        origin: shape (F,); by default zero. A fit sets it if the inputs lie so far from zero, as
            years do, that the baseline there would round to zeros and ones.

    Raises:
        ValueError: if the shapes disagree, or a row of `baseline` is not a law.

    >>> rising = Logistic([[0.5, 0.5], [0.5, 0.5]], [[0, np.log(3)], [0, 0]])
    >>> [round(float(p), 2) for p in rising.matrices([1.0])[0, 0]]
    [0.25, 0.75]
    """

    _baseline: Probabilities
    _coefficients: Float[Array, "K K-1 F"]
    columns: tuple[int, ...] | None = eqx.field(static=True)
    _origin: Anchor | None

    def __init__(
        self,
        baseline: Numbers,
        coefficients: Numbers,
        columns: Iterable[int] | None = None,
        origin: Numbers | None = None,
    ) -> None:
        self._baseline = Probabilities(baseline, "baseline")
        self.columns = None if columns is None else tuple(int(column) for column in columns)
        slopes = finite_array(coefficients, "coefficients")
        slopes = slopes[..., None] if slopes.ndim == 2 else slopes
        size = self._baseline.shape[-1]
        if self._baseline.shape != (size, size) or slopes.shape[:-1] != (size, size):
            raise ValueError(
                f"baseline has shape {self._baseline.shape} and coefficients {slopes.shape}, but "
                "they must be (K, K) and (K, K, F)."
            )
        slopes = slopes - slopes[np.arange(size), np.arange(size)][:, None]
        moving = slopes[~np.eye(size, dtype=bool)]
        self._coefficients = to_device(moving.reshape(size, size - 1, slopes.shape[-1]))
        self._origin = None
        if origin is not None:
            origin = finite_array(origin, "origin").reshape(-1)
            if origin.shape != slopes.shape[-1:]:
                raise ValueError(
                    f"origin has {len(origin)} entries, but there are coefficients for "
                    f"{slopes.shape[-1]} inputs."
                )
            effects = abs(slopes) * abs(origin)[None, None]
            self._origin = Anchor(precision.stored(origin, precision.condition_number(effects, 1)))

    @property
    def origin(self) -> Float[Array, " F"] | None:
        return None if self._origin is None else self._origin.value

    @property
    def baseline(self) -> Float[Array, "K K"]:
        return self._baseline.value

    @property
    def coefficients(self) -> Float[Array, "K K F"]:
        return self._with_diagonal(jnp) if is_traced(self) else to_jax(self._with_diagonal(np))

    @property
    def num_states(self) -> int:
        return self._baseline.shape[0]

    def units(self, spread: np.ndarray) -> dict[str, AnyArray]:
        # The natural size of a step in each parameter, given the spread of each input.
        return {"coefficients": 1 / self._select(spread)}

    def condition(self, inputs: Float[AnyArray, "N F"]) -> float:
        sizes = self._select(precision.magnitudes(inputs))
        return precision.condition_number(abs(np.asarray(self._coefficients)) @ sizes, 1)

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        effects = einsum("ijf,ft->ijt", self.coefficients, self._regressors(inputs))
        logits = self._baseline.log_value[..., None] + effects
        return logits - logsumexp(logits, 1, keepdims=True)

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> tuple[Array, Array]:
        # Each row is a logistic regression, whose derivatives are far cheaper written out.
        assert inputs is not None
        pairs, probs = counts.dense(0), jnp.exp(self.log_matrices(inputs))
        x, visits = under_ones(self._regressors(inputs)), sum_columns(pairs)[:, None]
        expected, same = visits * probs, jnp.eye(self.num_states, dtype=x.dtype)[None, :, :, None]
        terms = [
            (pairs - expected)[:, :, None],
            (pairs * (1 - probs) ** 2 + (visits - pairs) * probs**2)[:, :, None],
            expected[:, :, None] * (same - probs[:, None]),
        ]
        sums = einsum("ijkt,fgt->ijfkg", jnp.concatenate(terms, 2), x[:, None] * x[None])
        return sums, einsum("it,ft->if", visits[:, 0], x * x)

    def m_step(self, statistics: tuple[Array, Array], frozen: frozenset[str] = frozenset()) -> Self:
        sums, power = statistics
        size, width = power.shape
        moving, is_slope = ~np.eye(size, dtype=bool), np.arange(width)[None, None] > 0
        free = (
            moving & ("coefficients" not in frozen),
            self._baseline.support & ("baseline" not in frozen),
        )
        free = jnp.where(is_slope, free[0][..., None], free[1][..., None])

        def row(sums: Float[Array, "K F K+2 F"], power: Array, free: Array) -> Float[Array, "K F"]:
            damping = jnp.tile(_DAMPING * power / jnp.maximum(power[0], 1e-20), size)
            hessian = -sums[:, :, 2:].reshape(free.size, free.size) - jnp.diag(damping)
            squares = jnp.diagonal(sums[:, :, 1], axis1=1, axis2=2)
            derivatives = sums[:, :, 0, 0].ravel(), hessian, squares.ravel()
            return numerical.newton_change(derivatives, free.ravel()).reshape(free.shape)

        change = jax.vmap(row)(sums, power, free)
        slopes = self._coefficients + change[..., 1:][moving].reshape(self._coefficients.shape)
        baseline = replace(self._baseline, raw=self._baseline.raw + change[..., 0])
        return replace(self, _baseline=baseline, _coefficients=slopes)

    def _laws(self) -> Probabilities:
        return self._baseline

    def _reordered(self, order: Int[np.ndarray, " K"]) -> Self:
        slopes = self._with_diagonal(np)[np.ix_(order, order)][~np.eye(len(order), dtype=bool)]
        return replace(self, _coefficients=slopes.reshape(self._coefficients.shape))

    def _standardised(
        self, inputs: Rows, frozen: frozenset[str]
    ) -> tuple[Self, Rows, Callable[[Self], Restore]] | None:
        sample = np.asarray(self._select(sample_rows(inputs, _SAMPLE).T)).T
        origin = np.zeros(sample.shape[1]) if self.origin is None else np.asarray(self.origin)
        basis = Basis.of(sample, origin if "baseline" in frozen else None)
        if basis is None:
            return None

        restored = _Restored(self.columns)

        def way_back(fitted: Logistic) -> Restore:
            restore = Partial(restored, basis.reversed(), self.origin)
            moved = np.asarray(restore(fitted)._baseline.raw) - np.asarray(fitted._baseline.raw)
            if abs(moved).max() < _FARTHEST_BASELINE:
                return restore
            return Partial(restored, basis.reversed(), basis.origin)

        rows = self._select((inputs if spans_processes(inputs) else np.asarray(inputs)).T).T
        return replace(self._rebased(basis), columns=None), basis.apply(rows), way_back

    def _rebased(self, basis: Basis) -> Self:
        """The same law as a function of other covariates, with its baseline at their centre."""
        moved, slopes = self._about(basis.origin), basis.slopes(self._coefficients)
        return replace(moved, _coefficients=slopes, _origin=Anchor(basis.centre))

    def _about(self, origin: Float[AnyArray, " F"] | None) -> Self:
        """The same law, with its baseline at another origin."""
        xp = namespace(self, origin)
        old, new = (0 if x is None else xp.asarray(x) for x in (self.origin, origin))
        change = dot(self._with_diagonal(xp), new - old + xp.zeros(self._coefficients.shape[-1]))
        baseline = replace(self._baseline, raw=xp.asarray(self._baseline.raw) + change)
        return replace(self, _baseline=baseline, _origin=None if origin is None else Anchor(origin))

    def _select(self, inputs: Shaped[AnyArray, "_ ..."]) -> Shaped[AnyArray, "F ..."]:
        """The rows of `inputs`, which has its columns first, that the transition reads."""
        if self.columns is not None:
            if not all(-len(inputs) <= column < len(inputs) for column in self.columns):
                raise ValueError(
                    f"columns is {self.columns}, but inputs has {len(inputs)} columns."
                )
            inputs = inputs[np.array(self.columns)]
        if len(inputs) != self._coefficients.shape[-1]:
            raise ValueError(
                f"The transition reads {len(inputs)} columns of inputs, but has coefficients for "
                f"{self._coefficients.shape[-1]}. Choose some with columns=."
            )
        return inputs

    def _regressors(self, inputs: Float[Array, "_ T"]) -> Float[Array, "F T"]:
        """What the coefficients multiply."""
        inputs = jnp.asarray(self._select(inputs))
        return (
            inputs if self.origin is None else inputs - jax.lax.stop_gradient(self.origin)[:, None]
        )

    def _with_diagonal(self, xp: ModuleType) -> Float[Array, "K K F"]:
        """The coefficients, with zeros for staying."""
        size = self.num_states
        padded = xp.pad(xp.asarray(self._coefficients), ((0, 0), (0, 1), (0, 0)))
        source, target = np.indices((size, size))
        return padded[source, np.where(source == target, size - 1, target - (target > source))]


@dataclass(frozen=True)
class _Restored:
    """The way back to the user's covariates. Equal ones share their compiled programs."""

    columns: tuple[int, ...] | None

    def __call__(self, basis: Basis, origin: AnyArray | None, fitted: Logistic) -> Logistic:
        return replace(fitted._rebased(basis)._about(origin), columns=self.columns)
