"""One matrix for every step."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.chain import stationary_distribution
from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.records import replace
from jaxhmm.hmm.transitions.base import AbstractTransition, Inputs, Rows
from jaxhmm.trellis import drift
from jaxhmm.trellis.kernels import sparse
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense
from jaxhmm.trellis.model import Zeros, doeblin

# A transition that is never made stops fading here, so that float32 can still multiply by it.
_LEAST = 1e-19


class Constant(AbstractTransition):
    """The matrix is stored as `raw`, so that its name in a model is "transition".

    A sparse one has a `width`: no state has more sources or targets.
    """

    raw: Probabilities
    width: int | None = eqx.field(static=True)

    @property
    def num_states(self) -> int:
        return self.raw.shape[-1]

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        return jnp.repeat(self.raw.log_value[..., None], inputs.shape[1], -1)

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> AbstractStructure:
        return counts.floats()

    def m_step(self, statistics: AbstractStructure, frozen: frozenset[str] = frozenset()) -> Self:
        return replace(self, raw=laws_from_counts(self.raw, self._matrix(statistics)))

    def condition(self, inputs: Rows) -> float:
        return 0.0

    @property
    def _varies(self) -> bool:
        return False

    @property
    def _is_matrix(self) -> bool:
        return True

    @property
    def _input_name(self) -> None:
        return None

    @property
    def _argument(self) -> Float[Array, "K K"]:
        return self.raw.value

    def _zeros(self) -> Zeros:
        return Zeros.of(self.raw.support, self.width is not None)

    def _structure(self, inputs: Inputs, stationary: bool = False) -> AbstractStructure:
        return sparse.structure(self.raw.log_value, self.raw.allowed != 0, self.width, -np.inf)

    def _matrices_for(self, num_steps: int, inputs: Rows | None) -> Float[Array, "K K"]:
        return self.raw.value

    def _mixing_rate(self) -> float:
        return doeblin(self.raw.exact)

    def _too_sticky(self, steps: int) -> bool:
        if steps <= drift.SHORT:
            return False
        return drift.too_sticky(self.raw.exact, steps, np.eye(self.num_states, dtype=bool))

    def _laws(self) -> Probabilities:
        return self.raw

    def _tied_to_start(self, statistics: AbstractStructure, first: Float[Array, " K"]) -> Dense:
        # The start's gradient in the logits is split by sign, which keeps the counts positive.
        # The fixed points are those of the exact M-step.
        def start(laws: Probabilities) -> Array:
            law = stationary_distribution(laws.value)
            return jnp.sum(first * jnp.where(first > 0, safe_log(law), 0))

        pull, matrix = jnp.nan_to_num(jax.grad(start)(self.raw).raw), self.raw.value
        damped = self._matrix(statistics) + first.sum() * matrix
        against = damped.sum(1, keepdims=True) * matrix + jnp.maximum(-pull, 0)
        return Dense(matrix * jnp.where(against > 0, (damped + jnp.maximum(pull, 0)) / against, 0))

    def _matrix(self, statistics: AbstractStructure) -> Float[Array, "K K"]:
        """The expected counts. Sparse ones have left their indices behind."""
        if not isinstance(statistics, Dense):
            statistics = eqx.combine(statistics, self._structure(None))
        return statistics.dense(0)[..., 0]


def laws_from_counts(laws: Probabilities, counts: Float[Array, "K K"]) -> Probabilities:
    """The M-step of a transition matrix."""
    new, least = laws.from_counts(counts), jnp.minimum(laws.log_value, np.log(_LEAST))
    return replace(new, raw=jnp.maximum(new.raw, least))
