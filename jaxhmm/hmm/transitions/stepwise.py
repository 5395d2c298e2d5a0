"""A given matrix for each step. The matrices travel with the data, and no fit moves them."""

from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.logspace import safe_log
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences
from jaxhmm.hmm.transitions.base import AbstractTransition, Inputs, Rows
from jaxhmm.runtime.arrays import AnyArray
from jaxhmm.trellis.kernels.structures import AbstractStructure
from jaxhmm.trellis.model import matrices_by_step


class Stepwise(AbstractTransition):
    """The matrices are stored as `raw`, so that their name in a model is "transition"."""

    raw: Probabilities
    size: int = eqx.field(static=True)

    @property
    def num_states(self) -> int:
        return self.size

    def log_matrices(self, inputs: Float[Array, "KK T"]) -> Float[Array, "K K T"]:
        return safe_log(inputs.reshape(self.size, self.size, -1))

    def statistics(self, counts: AbstractStructure, inputs: Inputs) -> None:
        return None

    def m_step(self, statistics: None, frozen: frozenset[str] = frozenset()) -> Self:
        return self

    def condition(self, inputs: Rows) -> float:
        return 0.0

    @property
    def _input_name(self) -> str:
        return "matrices"

    @property
    def _argument(self) -> Float[Array, "T K K"]:
        return self.raw.value

    def _step_data(self, y: Sequences) -> Data:
        return {"matrices": matrices_by_step(self.raw.value, y)}

    def _without_step_data(self) -> Self:
        return replace(self, raw=None)

    def _matrices_for(self, num_steps: int, inputs: Rows | None) -> Float[AnyArray, "T K K"]:
        steps = Sequences.packed(np.empty(num_steps), np.array([num_steps]))
        return self._step_data(steps)["matrices"].values.reshape(-1, self.size, self.size)
