"""Logits and log rates that are linear in covariates: what the parts that have them share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Shaped

from jaxhmm.core.basis import Basis, dot
from jaxhmm.core.checks import finite_array
from jaxhmm.core.contrasts import Contrasts
from jaxhmm.core.covariates import read_columns, read_origin, select_inputs
from jaxhmm.core.linalg import einsum
from jaxhmm.core.logspace import logsumexp
from jaxhmm.core.parameters import AbstractParameter, Anchor, Probabilities
from jaxhmm.core.parts import AbstractPart
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import AnyArray, namespace
from jaxhmm.runtime.devices import sample_rows, spans_processes

Rows = Float[AnyArray, "N F"]
# A baseline whose logits had to move further than this would round to zeros and ones.
_FARTHEST_BASELINE = 80
_SAMPLE = 4096


class AbstractLogLinear(AbstractPart):
    """Weights in proportion to baseline · exp(coefficients · (inputs - origin))."""

    _coefficients: eqx.AbstractVar[Any]
    columns: eqx.AbstractVar[tuple[int, ...] | None]
    _origin: eqx.AbstractVar[Anchor | None]
    # The name of the baseline, whose `raw` holds logarithms.
    _BASELINE: eqx.AbstractClassVar[str]

    @property
    def origin(self) -> Float[Array, " F"] | None:
        return None if self._origin is None else self._origin.value

    @property
    def num_states(self) -> int:
        return self._level.shape[-1]

    def units(self, spread: np.ndarray) -> dict[str, AnyArray]:
        # The natural size of a step in each parameter, given the spread of each input.
        return {"coefficients": 1 / self._select(spread)} if self._coefficients else {}

    def condition(self, inputs: Rows) -> float:
        sizes = self._select(precision.magnitudes(inputs))
        return precision.condition_number(abs(np.asarray(self._coefficients.raw)) @ sizes, 1)

    @property
    def _level(self) -> AbstractParameter:
        return getattr(self, f"_{self._BASELINE}")

    def _effects(self, inputs: Float[Array, "_ T"]) -> Float[Array, "*rows K T"]:
        return einsum("...f,ft->...t", self._coefficients.entries, self._regressors(inputs))

    def _standardised(
        self, inputs: Rows, frozen: frozenset[str], diagonal: bool
    ) -> tuple[Self, Rows, Callable[[Self], Callable]] | None:
        sample = np.asarray(self._select(sample_rows(inputs, _SAMPLE).T)).T
        origin = np.zeros(sample.shape[1]) if self.origin is None else np.asarray(self.origin)
        basis = Basis.of(sample, origin if self._BASELINE in frozen else None, diagonal)
        if basis is None:
            return None

        restored = _Restored(self.columns)

        def way_back(fitted: Self) -> Callable:
            restore = Partial(restored, basis.reversed(), self.origin)
            moved = np.asarray(restore(fitted)._level.raw) - np.asarray(fitted._level.raw)
            if abs(moved).max() < _FARTHEST_BASELINE:
                return restore
            return Partial(restored, basis.reversed(), basis.origin)

        rows = self._select((inputs if spans_processes(inputs) else np.asarray(inputs)).T).T
        return replace(self._rebased(basis), columns=None), basis.apply(rows), way_back

    def _rebased(self, basis: Basis) -> Self:
        """The same law as a function of other covariates, with its baseline at their centre."""
        moved, slopes = self._about(basis.origin), basis.slopes(self._coefficients.raw)
        slopes = replace(self._coefficients, raw=slopes)
        return replace(moved, _coefficients=slopes, _origin=Anchor(basis.centre))

    def _about(self, origin: Float[AnyArray, " F"] | None) -> Self:
        """The same law, with its baseline at another origin."""
        xp = namespace(self, origin)
        old, new = (0 if x is None else xp.asarray(x) for x in (self.origin, origin))
        change = dot(self._coefficients.entries, new - old + xp.zeros(self._coefficients.shape[-1]))
        level = {
            f"_{self._BASELINE}": replace(self._level, raw=xp.asarray(self._level.raw) + change)
        }
        return replace(self, **level, _origin=None if origin is None else Anchor(origin))

    def _select(self, inputs: Shaped[AnyArray, "_ ..."]) -> Shaped[AnyArray, "F ..."]:
        if self._coefficients is None:
            return inputs[:0]
        return select_inputs(inputs, self.columns, self._coefficients.shape[-1], type(self))

    def _regressors(self, inputs: Float[Array, "_ T"]) -> Float[Array, "F T"]:
        """What the coefficients multiply."""
        inputs = jnp.asarray(self._select(inputs))
        return (
            inputs if self.origin is None else inputs - jax.lax.stop_gradient(self.origin)[:, None]
        )


class AbstractLogits(AbstractLogLinear):
    """Such weights, scaled to be laws."""

    _baseline: eqx.AbstractVar[Probabilities]
    _coefficients: eqx.AbstractVar[Contrasts]
    _BASELINE: ClassVar[str] = "baseline"

    @property
    def baseline(self) -> Float[Array, "*rows K"]:
        return self._baseline.value

    @property
    def coefficients(self) -> Float[Array, "*rows K F"]:
        return self._coefficients.value

    def _log_probs(self, inputs: Float[Array, "_ T"]) -> Float[Array, "*rows K T"]:
        logits = self._baseline.log_value[..., None] + self._effects(inputs)
        return logits - logsumexp(logits, -2, keepdims=True)

    def _laws(self) -> Probabilities:
        return self._baseline

    def _reordered(self, order: Int[np.ndarray, " K"]) -> Self:
        slopes = self._coefficients.entries[np.ix_(*[order] * len(self._baseline.shape))]
        return replace(self, _coefficients=self._coefficients.with_entries(slopes))


def read_logits(
    baseline: Numbers,
    coefficients: Numbers,
    columns: Iterable[int] | None,
    origin: Numbers | None,
    rank: int,
) -> tuple[Probabilities, Contrasts, tuple[int, ...] | None, Anchor | None]:
    """The fields of `AbstractLogits`, for a baseline of this `rank`."""
    laws, slopes = Probabilities(baseline, "baseline"), finite_array(coefficients, "coefficients")
    slopes, shape = slopes[..., None] if slopes.ndim == rank else slopes, laws.shape[-1:] * rank
    if laws.shape != shape or slopes.shape[:-1] != shape:
        raise ValueError(
            f"baseline has shape {laws.shape} and coefficients {slopes.shape}, but they must be "
            f"{'(K, K) and (K, K, F)' if rank == 2 else '(K,) and (K, F)'}."
        )
    return laws, Contrasts(slopes, rank == 2), read_columns(columns), read_origin(origin, slopes)


@dataclass(frozen=True)
class _Restored:
    """The way back to the user's covariates. Equal ones share their compiled programs."""

    columns: tuple[int, ...] | None

    def __call__(
        self, basis: Basis, origin: AnyArray | None, fitted: AbstractLogLinear
    ) -> AbstractLogLinear:
        return replace(fitted._rebased(basis)._about(origin), columns=self.columns)
