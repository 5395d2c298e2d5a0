"""What the kernels read: a chain's potentials, and sequences laid end to end."""

import abc

from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.records import record
from jaxhmm.trellis.kernels.structures import AbstractStructure

Columns = dict[str, Float[Array, "_ T"]]
"""A block of the data, with time last. The observations are named "y".

A "weight" multiplies each step's part of the log-likelihood and of the posterior's sums, and a
"factor" only the latter. A "tilt" adds to its scores. A semi-Markov chain is also given its "ages".
"""


class AbstractPotentials(abc.ABC):
    """A hidden chain's log-probabilities, computed from the data a block at a time."""

    @property
    @abc.abstractmethod
    def num_states(self) -> int: ...

    @property
    @abc.abstractmethod
    def varies(self) -> bool:
        """Whether the transitions depend on the step."""

    @property
    def initial_varies(self) -> bool:
        """Whether the initial law depends on the data of the first step."""
        return False

    @property
    def log_ongoing(self) -> Float[Array, "B C K A"] | None:
        """A semi-Markov chain's filters by age. A first step "resumes" the one that it numbers."""
        return None

    @abc.abstractmethod
    def log_initial(self, columns: Columns) -> Float[Array, "K #T"]:
        """The law of each step, were it the first. A constant one is given no columns."""

    @abc.abstractmethod
    def log_transition(self, columns: Columns) -> AbstractStructure:
        """The transitions into each step. Constant ones are given no columns."""

    @abc.abstractmethod
    def log_likelihoods(self, columns: Columns) -> Float[Array, "K T"]:
        """NaN for an invalid observation."""

    def log_scale(self, columns: Columns, first: Bool[Array, " T"]) -> Float[Array, " T"] | None:
        """A constant factor of each step, if one was taken out to keep the weights below 1."""
        return None

    def differentiated(self, columns: Columns) -> tuple[AbstractStructure, AbstractStructure]:
        """Weights that decide the transitions P, and the logarithm of dP / d weights.

        The gradient by the weights is the expected counts with that derivative in place of P.
        """
        logs = self.log_transition(columns)
        return logs, logs


@record
class Steps:
    """Sequences end to end, followed by blank rows. The message restarts at each first step.

    Blank rows are copies of a real one, so that the model sees nothing but data.

    Attributes:
        rows: the data, a row for each step.
        size: the rows before the blank ones. It exceeds those of a chunk that is not the last.
        first: whether each row begins a sequence. For one sequence it may be only row 0's flag.
        blocks: the blocks to visit, if not all. It is data, so one program serves many lengths.
        entry, exit: for a chunk, the log messages that reach it from either side.
        counted: for a chunk, the start and stop of the rows that add to the sums.
        offset: for a chunk, the place of row 0 in the whole data.
    """

    rows: dict[str, Float[Array, "N _"]]
    size: Int[Array, ""]
    first: Bool[Array, "*N"]
    blocks: Int[Array, ""] | None = None
    entry: Float[Array, " K"] | None = None
    exit: Float[Array, " K"] | None = None
    counted: Int[Array, " 2"] | None = None
    offset: Int[Array, ""] | None = None
