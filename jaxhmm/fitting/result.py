"""What a fit returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxhmm.core.notices import warn
from jaxhmm.core.summary import describe
from jaxhmm.fitting import parameterisation
from jaxhmm.runtime.settings import entry_point

# Printing a fit works out its standard errors only below this many parameters times steps.
_QUICK_WORK, _QUICK_PARAMETERS = 5 * 10**6, 150


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model, and how the fit went. It prints as a table of estimates.

    Attributes:
        model: the fitted model.
        log_likelihood: that of `model`, summed over the sequences, without any prior.
        converged: whether less than `tol` is left to gain. Reaching the step limit is not that.
        history: the log-likelihood plus any log prior, at the start and after each step.
        num_observations: the steps at which something was observed.
        frozen: the names of the parameters that were not fitted.
        notes: what went wrong on the way, if anything. Each is also a warning.
        collapsed: whether a state's spread is held at a floor, which inflates the likelihood.

    >>> import jax
    >>> import jaxhmm as jh
    >>> y = [1, 0, 2, 1, 30, 32, 28, 0, 2]
    >>> fit = jh.fit(y, jh.emissions.Poisson, 2, jax.random.key(0))
    >>> fit.converged, fit.num_parameters
    (True, 5)
    """

    model: Any
    log_likelihood: float
    converged: bool
    history: Float[np.ndarray, " steps+1"]
    num_observations: int
    frozen: frozenset[str]
    # Works out the standard errors.
    _errors: Callable[[], SimpleNamespace]
    notes: tuple[str, ...] = ()
    collapsed: bool = False
    # Whether standard errors take too long to be worked out just for printing.
    _costly_errors: bool = False
    # Why it stopped short, if that was not for the step limit.
    _obstacle: str = ""
    # The steps that were taken, if `history` does not have an entry for each.
    _steps: int | None = None

    @property
    def num_parameters(self) -> int:
        """The degrees of freedom: frozen parameters and structural zeros do not count."""
        return sum(
            int(mask.sum()) for mask in parameterisation.free_entries(self.model, self.frozen)
        )

    @property
    def aic(self) -> float:
        """-2 log_likelihood + 2 num_parameters. Lower is better."""
        return 2 * (self.num_parameters - float(self.log_likelihood))

    @property
    def bic(self) -> float:
        """-2 log_likelihood + num_parameters · log num_observations. Lower is better."""
        penalty = self.num_parameters * math.log(max(self.num_observations, 1))
        return penalty - 2 * float(self.log_likelihood)

    def standard_errors(self) -> SimpleNamespace:
        """Standard errors in natural units, read like the model: `.emission.mean`, for one.

        They come from the observed information, at two gradients for each parameter, or two short
        chains after a fit by samples.

        Returns:
            An array for each parameter, in its shape. A fixed parameter has 0. NaN marks an
            estimate on a boundary, or one that the data leaves open.

        Raises:
            ValueError: beyond 5,000 parameters, or if data too large to copy has changed.
        """
        return self._standard_errors

    def report(self, limit: bool = True) -> Self:
        # Warns of the notes, and of reaching the step `limit` unless that was the intention.
        for note in self._cautions if limit else self.notes:
            warn(note)
        return self

    def __repr__(self) -> str:
        size = self.num_parameters
        quick = size <= _QUICK_PARAMETERS and size * self.num_observations <= _QUICK_WORK
        quick = quick and not self._costly_errors
        ready = "_standard_errors" in vars(self) or (quick and self.converged)
        table = describe(self.model, self._standard_errors if ready else None)
        lines = [
            f"Fit of {size} parameters to {self.num_observations:,} observations, "
            f"{'converged' if self.converged else 'stopped'} after {self._num_steps} steps",
            f"log-likelihood {self.log_likelihood:.3f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}",
            table,
        ]
        if " *" in table:
            lines.append("* on a boundary, or not determined by the data")
        if not ready and self.converged:
            lines.append("Call standard_errors() to add them to this table.")
        return "\n".join([*lines, *self._cautions])

    @cached_property
    def _standard_errors(self) -> SimpleNamespace:
        return entry_point(self._errors)()

    @property
    def _num_steps(self) -> int:
        return len(self.history) - 1 if self._steps is None else self._steps

    @property
    def _cautions(self) -> tuple[str, ...]:
        advice = self._obstacle or "Raise max_steps, or go on from fit.model."
        stopped = f"The fit did not converge in {self._num_steps} steps. {advice}"
        return self.notes if self.converged else (stopped, *self.notes)
