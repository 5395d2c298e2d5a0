"""What the algorithms that go forward and then back have in common."""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.trellis.kernels.blocks import Block, Flag, Lanes
from jaxhmm.trellis.kernels.forward import BestScore, Filter, Forward, filter_block
from jaxhmm.trellis.kernels.seams import Outputs, Pass, run_lanes
from jaxhmm.trellis.kernels.semirings import MAX_PLUS, AbstractSemiring
from jaxhmm.trellis.kernels.stays_backward import Replay
from jaxhmm.trellis.kernels.structures import Message


class AbstractTwoWay(Forward, abc.ABC):
    """An algorithm that visits each block again, last to first, with that block's filter."""

    two_way: ClassVar[bool] = True
    # Whether open seams would make the result meaningless, and not merely approximate.
    needs_exchange: ClassVar[bool] = False

    def read(self, block: Block, semiring: AbstractSemiring, recorded: dict[str, Array]) -> PyTree:
        return {name: recorded[name] for name in self.records}

    def report(self, block: Block, filter: Filter) -> Outputs:
        scaled = filter.scaled if block.lanes.plan.scaled and block.lanes.plan.fallback else None
        return Outputs(kept=(filter.laws, scaled) if self.keeps(block.lanes) else ())

    def keeps(self, lanes: Lanes) -> bool:
        return len(self.records) <= lanes.plan.kept_arrays

    def one_way(self) -> Forward:
        return BestScore() if self.semiring == MAX_PLUS else Forward()

    def ending(self, lanes: Lanes, log_filter: Float[Array, " K"]) -> Float[Array, " K"]:
        """The log message of the last step, for data that has no blank step after it."""
        return log_filter

    def finish(self, lanes: Lanes, sums: PyTree) -> PyTree:
        """A linear function of the sums over all blocks, which is too dear to apply to each."""
        return sums

    @abc.abstractmethod
    def revisit(
        self, block: Block, laws: PyTree, scaled: Flag, message: Message
    ) -> tuple[Message, Outputs]:
        """Takes the log message of each lane's last step to that of the step before its first."""


class Halfway(NamedTuple):
    """What the forward pass leaves for the backward one. Each array has blocks first."""

    kept: PyTree
    entered: Float[Array, "blocks K L"]
    last: Float[Array, "1 K"]  # the log filter at the last step of all
    in_turn: Bool[Array, "1"]

    @classmethod
    def after(cls, forward: Pass) -> "Halfway":
        last = forward.leaving[:, -1][None]
        return cls(forward.outputs.kept, forward.entered, last, jnp.reshape(forward.in_turn, 1))


def backward_pass(algorithm: AbstractTwoWay, lanes: Lanes, forward: Halfway) -> Pass:
    def visit(block: Block, message: Message) -> tuple[Message, Outputs]:
        def own(x: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(x, block.index, 0, False)

        if algorithm.keeps(lanes):
            laws, scaled = jax.tree.map(own, forward.kept)
        else:
            laws, scaled = filter_block(algorithm, block, own(forward.entered))[2:4]
        laws = Replay(laws, own(forward.entered)) if lanes.plan.ages else laws
        block.prepare()
        return algorithm.revisit(block, laws, scaled, message)

    exit = lanes.steps.exit
    exit = algorithm.ending(lanes, forward.last[0]) if exit is None else exit
    # The first guess is that later data says nothing, so that the filter stands.
    guess, in_turn = forward.entered[0], forward.in_turn[0]
    return run_lanes(visit, lanes, guess, exit, in_turn, algorithm.needs_exchange)
