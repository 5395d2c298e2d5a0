"""One matrix for every step."""

from typing import Self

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
from jaxhmm.trellis.kernels.structures import AbstractStructure, Dense, Pattern
from jaxhmm.trellis.model import doeblin

# A transition that is never made stops fading here, so that float32 can still multiply by it.
_LEAST = 1e-19


class Constant(AbstractTransition):
    """The matrix is stored as `raw`, so that its name in a model is "transition"."""

    raw: Probabilities

    @property
    def num_states(self) -> int:
        return self.raw.shape[-1]

    def log_matrices(self, inputs: Float[Array, "F T"]) -> Float[Array, "K K T"]:
        return jnp.repeat(self.raw.log_value[..., None], inputs.shape[1], -1)

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> AbstractStructure:
        return counts

    def m_step(self, statistics: AbstractStructure, frozen: frozenset[str] = frozenset()) -> Self:
        least = jnp.minimum(self.raw.log_value, np.log(_LEAST))
        laws = self.raw.from_counts(statistics.dense(0)[..., 0])
        return replace(self, raw=replace(laws, raw=jnp.maximum(laws.raw, least)))

    def condition(self, inputs: Rows) -> float:
        return 0.0

    @property
    def _varies(self) -> bool:
        return False

    @property
    def _input_name(self) -> None:
        return None

    @property
    def _pattern(self) -> Pattern | None:
        zeros = self.raw.zeros
        return None if zeros is None else Pattern(self.num_states, zeros)

    @property
    def _argument(self) -> Float[Array, "K K"]:
        return self.raw.value

    def _structure(self, inputs: Inputs) -> AbstractStructure:
        pattern, logs = self._pattern, self.raw.log_value
        return Dense(logs) if pattern is None else pattern.structure(logs)

    def _matrices_for(self, num_steps: int, inputs: Rows | None) -> Float[Array, "K K"]:
        return self.raw.value

    def _mixing_rate(self) -> float:
        return doeblin(self.raw.exact)

    def _too_sticky(self, steps: int) -> bool:
        return steps > drift.SHORT and drift.too_sticky(self.raw.exact, steps)

    def _laws(self) -> Probabilities:
        return self.raw

    def _tied_to_start(self, statistics: AbstractStructure, first: Float[Array, " K"]) -> Dense:
        # The start's gradient in the logits is split by sign, which keeps the counts positive.
        # The fixed points are those of the exact M-step.
        def start(laws: Probabilities) -> Array:
            law = stationary_distribution(laws.value)
            return jnp.sum(first * jnp.where(first > 0, safe_log(law), 0))

        pull, matrix = jnp.nan_to_num(jax.grad(start)(self.raw).raw), self.raw.value
        damped = statistics.dense(0)[..., 0] + first.sum() * matrix
        against = damped.sum(1, keepdims=True) * matrix + jnp.maximum(-pull, 0)
        return Dense(matrix * jnp.where(against > 0, (damped + jnp.maximum(pull, 0)) / against, 0))
