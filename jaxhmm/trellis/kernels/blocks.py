"""Reading a block of steps from the lanes, and writing one back."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxhmm.core.types import constant
from jaxhmm.runtime.fusion import select, stored, transposed
from jaxhmm.trellis.kernels.plan import Plan
from jaxhmm.trellis.kernels.potentials import AbstractPotentials, Columns, Steps
from jaxhmm.trellis.kernels.semirings import AbstractSemiring, finite_maximum
from jaxhmm.trellis.kernels.structures import AbstractStructure

Flag = Bool[Array, ""] | bool
"""A flag that is a Python bool where the plan decides it."""


class Lanes:
    """A chain and its data, as the plan lays them out on one device."""

    def __init__(self, potentials: AbstractPotentials, steps: Steps, plan: Plan) -> None:
        self.potentials, self.steps, self.plan = potentials, steps, plan
        self.layout = layout = plan.layout
        self.states, self.dtype = potentials.num_states, steps.rows["y"].dtype
        self.blocks = layout.blocks if steps.blocks is None else steps.blocks
        self.start = 0 if layout.axis is None else jax.lax.axis_index(layout.axis) * layout.size
        self.message_size = plan.ages.message_size(self.states) if plan.ages else self.states
        self.columns: Columns = {}
        if plan.ages:
            self.columns["ages"] = constant(np.arange(plan.ages.counts[0])[None], self.dtype)
        # These are computed here, so that no loop repeats them.
        self.log_initial = None if potentials.initial_varies else potentials.log_initial({})
        self.constant = None if potentials.varies else potentials.log_transition(self.columns)


@dataclass(frozen=True)
class Block:
    """One run of steps from each lane, or if `in_turn`, as many consecutive runs.

    Its parts are computed when first asked for, which must not be inside a branch or a loop.
    """

    lanes: Lanes
    index: Int[Array, ""] | int
    in_turn: Flag

    @cached_property
    def runs(self) -> Int[Array, " L"]:
        """Which runs of the data it holds."""
        count = self.lanes.layout.lanes
        lane = constant(np.arange(count), np.int32)
        across, along = lane * self.lanes.blocks + self.index, self.index * count + lane
        if isinstance(self.in_turn, bool):
            return along if self.in_turn else across
        return select(self.in_turn, along, across)

    @cached_property
    def times(self) -> Int[Array, " T"]:
        """The row of each column."""
        steps = self.lanes.layout.steps
        first = self.lanes.start + self.runs * steps
        return (constant(np.arange(steps), np.int32)[:, None] + first[None]).ravel()

    @cached_property
    def blank(self) -> Bool[Array, " T"]:
        return self.times >= self.lanes.steps.size

    @cached_property
    def first(self) -> Bool[Array, " T"]:
        """Whether the message restarts. A blank step is a sequence of its own."""
        first = self.lanes.steps.first
        if np.ndim(first) == 0:
            return self.blank | ((self.times == 0) & first)
        return self.blank | self._rows["first"][0]

    @cached_property
    def uncounted(self) -> Bool[Array, " T"]:
        """Whether the step adds nothing to the sums."""
        bounds = self.lanes.steps.counted
        if bounds is None:
            return self.blank
        return (self.times < bounds[0]) | (self.times >= bounds[1])

    @cached_property
    def columns(self) -> Columns:
        return {name: self._rows[name] for name in self.lanes.steps.rows} | self.lanes.columns

    @cached_property
    def log_initial(self) -> Float[Array, "K #T"]:
        fixed = self.lanes.log_initial
        return self.lanes.potentials.log_initial(self.columns) if fixed is None else fixed

    @cached_property
    def transitions(self) -> AbstractStructure:
        return self.lanes.constant or self.lanes.potentials.log_transition(self.columns)

    @cached_property
    def scores(self) -> tuple[Float[Array, "K T"], Float[Array, " T"]]:
        """The log-likelihoods, and the largest of each step."""
        potentials = self.lanes.potentials
        scores = potentials.log_likelihoods(self.columns)
        if scores.shape != (shape := (potentials.num_states, self.lanes.layout.columns)):
            raise ValueError(f"log_density gave shape {scores.shape}, but it must be {shape}.")
        scores = stored(scores + self.columns["tilt"] if "tilt" in self.columns else scores)
        top = finite_maximum(scores)
        return scores, top

    def column_of(self, row: Int[Array, ""]) -> Int[Array, ""]:
        """The column that a row has in the block that holds it."""
        layout = self.lanes.layout
        run, step = jnp.divmod(row - self.lanes.start, layout.steps)
        return step * layout.lanes + jnp.where(
            self.in_turn, run % layout.lanes, run // self.lanes.blocks
        )

    def weights(self, semiring: AbstractSemiring) -> Float[Array, "K T"]:
        """The likelihoods over the largest of each step."""
        return semiring.from_log(self.scores[0] - self.scores[1][None])

    def split(self, transitions: AbstractStructure) -> tuple[AbstractStructure | None, ...]:
        """The pair (constant transitions, varying ones), of which one is `None`."""
        return (None, transitions) if self.lanes.potentials.varies else (transitions, None)

    def prepare(self) -> None:
        """Computes the parts that every sweep reads, before any branch does."""
        _ = self.first, self.uncounted, self.log_initial, self.transitions

    def write(self, whole: Shaped[Array, "runs _"], columns: Shaped[Array, "... T"]) -> Array:
        """`whole`, which has a row for each run, with this block's runs replaced."""
        layout = self.lanes.layout
        runs = transposed(columns, (-1, layout.steps, layout.lanes), self.index)
        return whole.at[self.runs].set(runs, unique_indices=True, mode="promise_in_bounds")

    @cached_property
    def _rows(self) -> PyTree:
        layout, steps = self.lanes.layout, self.lanes.steps
        rows = steps.rows | ({"first": steps.first[:, None]} if np.ndim(steps.first) else {})
        if layout.size == layout.steps:
            return {name: x.T for name, x in rows.items()}

        def gather(x: Array) -> Array:
            runs = jnp.reshape(x, (layout.lanes * layout.blocks, -1))
            return runs.at[self.runs].get(mode="promise_in_bounds", wrap_negative_indices=False)

        return transposed(jax.tree.map(gather, rows), (layout.lanes, layout.steps, -1), self.index)
