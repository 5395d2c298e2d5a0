"""Transitions whose logits are linear in covariates."""

from collections.abc import Iterable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.contrasts import Contrasts
from jaxhmm.core.linalg import einsum
from jaxhmm.core.parameters import Anchor, Probabilities
from jaxhmm.core.records import replace
from jaxhmm.core.types import Numbers
from jaxhmm.emissions import numerical
from jaxhmm.emissions.entrywise import sum_columns, under_ones
from jaxhmm.hmm.logits import AbstractLogits, read_logits
from jaxhmm.hmm.transitions.base import AbstractTransition, Inputs
from jaxhmm.trellis.kernels.structures import AbstractStructure

# The curvature gains this many observations. Where the covariates separate the transitions, the
# coefficients then stop growing once there is no likelihood left to gain.
_DAMPING = 1e-4


class Logistic(AbstractLogits, AbstractTransition):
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
    _coefficients: Contrasts
    columns: tuple[int, ...] | None = eqx.field(static=True)
    _origin: Anchor | None

    def __init__(
        self,
        baseline: Numbers,
        coefficients: Numbers,
        columns: Iterable[int] | None = None,
        origin: Numbers | None = None,
    ) -> None:
        parts = read_logits(baseline, coefficients, columns, origin, rank=2)
        self._baseline, self._coefficients, self.columns, self._origin = parts

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        return self._log_probs(inputs)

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
        slopes = self._coefficients.raw + change[..., 1:][moving].reshape(self._coefficients.shape)
        baseline = replace(self._baseline, raw=self._baseline.raw + change[..., 0])
        return replace(
            self, _baseline=baseline, _coefficients=replace(self._coefficients, raw=slopes)
        )
