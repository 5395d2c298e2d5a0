"""An HMM in the form that the trellis reads."""

from collections.abc import Mapping
from typing import TypeVar, cast

import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.reader import Data
from jaxhmm.core.records import record
from jaxhmm.core.sequences import require_entries
from jaxhmm.emissions import AbstractEmission
from jaxhmm.hmm.initial import AbstractInitial
from jaxhmm.hmm.logits import AbstractLogits
from jaxhmm.hmm.transitions import AbstractTransition
from jaxhmm.runtime import precision
from jaxhmm.runtime.devices import spans_processes
from jaxhmm.trellis.kernels.potentials import Columns
from jaxhmm.trellis.kernels.structures import AbstractStructure
from jaxhmm.trellis.model import AbstractTrellis, StayLengths, Zeros

Part = TypeVar("Part")


@record
class Potentials(AbstractTrellis):
    """The parts of an HMM."""

    initial: AbstractInitial
    transition: AbstractTransition
    emission: AbstractEmission

    @property
    def num_states(self) -> int:
        return self.transition.num_states

    @property
    def varies(self) -> bool:
        return self.transition._varies

    def zeros(self) -> Zeros:
        return self.transition._zeros()

    def stay_lengths(self) -> StayLengths | None:
        stays = self.transition._stay_lengths()
        return stays and stays._replace(laws=1 + self.initial._stationary)

    @property
    def initial_varies(self) -> bool:
        return self.initial._varies

    def log_initial(self, columns: Columns) -> Float[Array, "K #T"]:
        def long_run() -> Float[Array, "K T"]:
            laws = self.transition._log_stationary(self.transition_inputs(columns))
            return jnp.broadcast_to(laws, (len(laws), columns["y"].shape[1]))

        return self.initial._log_laws(self.start_inputs(columns), long_run)

    def log_transition(self, columns: Columns) -> AbstractStructure:
        return self.transition._structure(self.transition_inputs(columns), self.initial._stationary)

    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        scores = self.emission.log_density(columns["y"], columns.get("inputs"))
        # The user's family may insist on float32, even where the call has turned to float64.
        scores = scores.astype(columns["y"].dtype)
        if "labels" not in columns:
            return scores
        labels = columns["labels"]
        matches = labels == jnp.arange(self.num_states)[:, None]
        unknown = jnp.isnan(labels) | (labels == -1)
        excluded = jnp.where(jnp.any(matches, 0, keepdims=True), -jnp.inf, jnp.nan)
        return scores + jnp.where(matches | unknown, 0, excluded)

    def drivers(self, data: Mapping[str, Part]) -> Part | None:
        """The covariates that the transition reads."""
        return data.get("drivers", data.get(self.transition._input_name or ""))

    def transition_inputs(self, columns: Columns) -> Float[Array, "F T"] | None:
        return self.transition._read(columns, self.drivers(columns))

    def start_inputs(self, data: Mapping[str, Part]) -> Part | None:
        """The part of the data that the initial law reads."""
        return data.get("start_inputs", data.get("inputs")) if self.initial._reads_inputs else None

    def condition(self, data: Data) -> float:
        """The condition number of a known model on its data, as `runtime.precision` defines it."""
        rows = {name: part.values for name, part in data.items()}
        worst, drivers = self.emission.condition(rows["y"], rows.get("inputs")), self.drivers(rows)
        if (first := self.start_inputs(rows)) is not None:
            worst = max(worst, cast(AbstractLogits, self.initial).condition(first))
        return worst if drivers is None else max(worst, self.transition.condition(drivers))

    def mixing_rate(self) -> float:
        return self.transition._mixing_rate()

    def needs_float64(self, data: Data) -> bool:
        coarse = precision.needs_float64(self, self.condition(data))
        return coarse or self.transition._too_sticky(data["y"].max_length)

    def check(self, data: Data) -> None:
        self.emission.check(data["y"], "y")
        if "labels" in data:
            labels, size = np.asarray(data["labels"].values), self.num_states
            valid = np.isin(labels, np.arange(-1, size)) | np.isnan(labels)
            rule = f"a label must be a state from 0 to {size - 1}, or -1 or NaN if unknown"
            require_entries(valid, data["labels"], "labels", rule)

    def why_impossible(self, data: Data) -> str:
        if spans_processes(data["y"].values):
            return ""
        with jax.core.eval_context():
            return self.emission.why_impossible(data["y"], data.get("inputs"))
