"""The static description of how a kernel runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Time is cut into lanes, and each lane into at most `blocks` runs of `steps` steps.

    A block is one such run from every lane, and is sized to stay in the cache. Its column s·L + l
    is step s of lane l.

    Attributes:
        axis: the name of a mesh axis, if each device along it has so many lanes.
        elastic: whether the data says how many blocks and steps to visit.
    """

    lanes: int
    blocks: int
    steps: int
    axis: str | None = None
    elastic: bool = False

    @property
    def columns(self) -> int:
        return self.lanes * self.steps

    @property
    def size(self) -> int:
        return self.columns * self.blocks

    @property
    def windowed(self) -> bool:
        return self.lanes > 1 or self.axis is not None


@dataclass(frozen=True)
class Repair:
    """How hard to work at the seams.

    Attributes:
        exchange: whether to close them at all.
        warm_up: the blocks that a lane runs before its own.
        rounds: the rounds after which the lanes give way to one sequential sweep, if they ever do.
        patient: whether to go on when a whole round has closed few seams.
        long: whether a sequence may span many lanes.
    """

    exchange: bool = True
    warm_up: int = 0
    rounds: int | None = 1
    patient: bool = False
    long: bool = False


@dataclass(frozen=True)
class Ages:
    """The ages of a stay that a semi-Markov chain's message holds.

    Attributes:
        counts: their number, and those that the program goes on to if the stays outgrow it.
        laws: 2 if a sequence's first stay has a law of its own, and otherwise 1.
        enough: a number that no stay can outgrow.
    """

    counts: tuple[int, ...]
    laws: int
    enough: int

    def message_size(self, states: int) -> int:
        return self.laws * states * (self.counts[0] + 1)


@dataclass(frozen=True)
class Plan:
    """One way to run an algorithm.

    Attributes:
        fallback: whether the program has the sweeps that take over if plain numbers underflow or
            the lanes give way. Without them it reports that instead.
        scaled: whether a block tries plain numbers before logarithms.
        scaled_in_turn: whether it does so too once the lanes have given way.
        logs_in_lanes: whether logarithms have a sweep over all lanes at once. If they are seldom
            needed, the sweep that takes one step at a time serves instead.
        kept_arrays: the K×T arrays of the filter that may wait for the backward pass. If it
            needs more, it computes them again.
        associative: whether a sequential sweep is an associative scan.
        differentiable: whether to use only loops that have a reverse mode.
        members_as_lanes: whether `vmap` may turn its members into lanes. JAX cannot map such a
            sweep once it is in forward mode.
        ages: for a semi-Markov chain.
    """

    layout: Layout
    repair: Repair = Repair()
    scaled: bool = False
    scaled_in_turn: bool = False
    logs_in_lanes: bool = True
    kept_arrays: int = 0
    associative: bool = False
    differentiable: bool = False
    members_as_lanes: bool = True
    fallback: bool = True
    ages: Ages | None = None

    @property
    def slack(self) -> float:
        """The roundings by which equal messages may differ. A stay gathers one at every age."""
        return self.ages.counts[0] ** 0.5 if self.ages else 1
