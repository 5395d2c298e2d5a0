"""The law of a sequence's first state: fixed, a function of its covariates, or stationary."""

import abc
from collections.abc import Callable, Iterable
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.core.contrasts import Contrasts
from jaxhmm.core.parameters import Anchor, Probabilities
from jaxhmm.core.parts import AbstractPart
from jaxhmm.core.summary import describe
from jaxhmm.core.types import Numbers
from jaxhmm.hmm.logits import AbstractLogits, Rows, read_logits

Inputs = Float[Array, "F T"] | None
# Gives the log stationary law of the transition at each step.
LongRun = Callable[[], Float[Array, "K T"]]


class AbstractInitial(AbstractPart):
    """The law of the first state, given the inputs of the first step."""

    @abc.abstractmethod
    def _log_laws(self, inputs: Inputs, long_run: LongRun) -> Float[Array, "K #T"]:
        """The law of each step, were it the first."""

    @property
    def _varies(self) -> bool:
        return True

    @property
    def _reads_inputs(self) -> bool:
        return False

    @property
    def _stationary(self) -> bool:
        return False

    @property
    def _argument(self) -> "AbstractInitial | Array | str":
        """What `HMM` was given."""
        return self

    def _laws(self) -> Probabilities | None:
        """The law that a starting value sets, if any."""
        return None

    def _from_counts(self, counts: Float[Array, " K"]) -> Self:
        """The M-step, if it has a closed form. Otherwise EM takes a Newton step."""
        return self

    def _reordered(self, order: Int[np.ndarray, " K"]) -> Self:
        """With the old state `order[k]` as state k, in all but its `_laws`."""
        return self

    def _standardised(self, inputs: Rows, frozen: frozenset[str], diagonal: bool) -> tuple | None:
        """As for a transition."""
        return None

    def __repr__(self) -> str:
        return describe(self)


class Fixed(AbstractInitial):
    """The law is stored as `raw`, so that its name in a model is "initial"."""

    raw: Probabilities

    def _log_laws(self, inputs: Inputs, long_run: LongRun) -> Float[Array, "K 1"]:
        return self.raw.log_value[:, None]

    @property
    def _varies(self) -> bool:
        return False

    @property
    def _argument(self) -> Float[Array, " K"]:
        return self.raw.value

    def _laws(self) -> Probabilities:
        return self.raw

    def _from_counts(self, counts: Float[Array, " K"]) -> "Fixed":
        return Fixed(self.raw.from_counts(counts))


class Stationary(AbstractInitial):
    """The stationary law of a transition that is not one matrix, at the first step if it varies."""

    def _log_laws(self, inputs: Inputs, long_run: LongRun) -> Float[Array, "K T"]:
        return long_run()

    @property
    def _stationary(self) -> bool:
        return True

    @property
    def _argument(self) -> str:
        return "stationary"


class LogisticInitial(AbstractLogits, AbstractInitial):
    """An initial law ∝ baseline[k] · exp(coefficients[k] · (inputs_0 - origin)).

    It reads the first row of each sequence's inputs. State 0 is the reference: `coefficients[0]` is
    subtracted from the others, and reads back as zero.

    Args:
        baseline: shape (K,), the law where the inputs are at `origin`.
        coefficients: shape (K, F), or (K,) for one input.
        columns, origin: as for `Logistic`.

    Raises:
        ValueError: if the shapes disagree, or `baseline` is not a law.

    >>> import jaxhmm as jh
    >>> start = LogisticInitial([0.5, 0.5], [0, np.log(3)])
    >>> hmm = jh.HMM(start, np.eye(2), jh.emissions.Normal([0.0, 1.0], 1.0))
    >>> [round(float(p), 2) for p in hmm.filter([np.nan], inputs=[1.0]).probs[0]]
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
        parts = read_logits(baseline, coefficients, columns, origin, rank=1)
        self._baseline, self._coefficients, self.columns, self._origin = parts

    def _log_laws(self, inputs: Inputs, long_run: LongRun) -> Float[Array, "K T"]:
        assert inputs is not None
        return self._log_probs(inputs)

    @property
    def _reads_inputs(self) -> bool:
        return True


def fixed(law: Numbers) -> Fixed:
    return Fixed(Probabilities(law, "initial"))
