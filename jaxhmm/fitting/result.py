"""What a fit returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float

from jaxhmm.core.notices import warn
from jaxhmm.core.summary import describe
from jaxhmm.runtime.arrays import AnyArray, is_traced, namespace
from jaxhmm.runtime.settings import entry_point

# Printing a fit works out its standard errors only below this many parameters times steps.
_QUICK_WORK, _QUICK_PARAMETERS = 5 * 10**6, 150
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model, and how the fit went. It prints as a table of estimates.

    It is a pytree, so `vmap` returns one whose numbers all have a further axis.

    Attributes:
        model: the fitted model.
        log_likelihood: that of `model`, summed over the sequences, without any prior.
        converged: whether less than `tol` is left to gain. Reaching the step limit is not that.
        history: the log-likelihood plus any log prior, at the start and after each step. Under
            `jit` or `vmap` it has `max_steps` + 1 entries, and repeats the last.
        num_steps: the steps that were taken.
        num_parameters: the degrees of freedom. Frozen parameters and structural zeros do not count.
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
    num_steps: int
    num_parameters: int
    num_observations: int
    frozen: frozenset[str] = field(metadata=_STATIC)
    collapsed: bool = False
    notes: tuple[str, ...] = field(default=(), metadata=_STATIC)
    # Works out the standard errors. A traced fit keeps no data to do so.
    _errors: Callable[[], SimpleNamespace] | None = field(default=None, metadata=_STATIC)
    # Whether standard errors take too long to be worked out just for printing.
    _costly_errors: bool = field(default=False, metadata=_STATIC)
    # Why it stopped short, if that was not for the step limit.
    _obstacle: str = field(default="", metadata=_STATIC)

    @property
    def aic(self) -> float:
        """-2 log_likelihood + 2 num_parameters. Lower is better."""
        return 2 * (self.num_parameters - self.log_likelihood)

    @property
    def bic(self) -> float:
        """-2 log_likelihood + num_parameters · log num_observations. Lower is better."""
        xp = namespace(self.num_observations)
        penalty = self.num_parameters * xp.log(xp.maximum(self.num_observations, 1))
        penalty = float(penalty) if isinstance(penalty, np.floating) else penalty
        return penalty - 2 * self.log_likelihood

    def standard_errors(self) -> SimpleNamespace:
        """Standard errors in natural units, read like the model: `.emission.mean`, for one.

        They come from the observed information, at two gradients for each parameter, or two short
        chains after a fit by samples.

        Returns:
            An array for each parameter, in its shape. A fixed parameter has 0. NaN marks an
            estimate on a boundary, or one that the data leaves open.

        Raises:
            ValueError: beyond 5,000 parameters, if data too large to copy has changed, or if
                the fit was traced.
        """
        return self._standard_errors

    def report(self, limit: bool = True) -> Self:
        # Warns of the notes, and of reaching the step `limit` unless that was the intention.
        for note in self._cautions if limit else self.notes:
            warn(note)
        return self

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.converged, bool | np.generic | AnyArray):
            return "Fit(...)"
        if shape := np.shape(self.converged):
            return f"Fits of shape {shape}, of which {np.sum(self.converged)} converged"
        size = self.num_parameters
        quick = size <= _QUICK_PARAMETERS and size * self.num_observations <= _QUICK_WORK
        quick = quick and self._errors is not None and not self._costly_errors
        ready = "_standard_errors" in vars(self) or (quick and self.converged)
        table = describe(self.model, self._standard_errors if ready else None)
        lines = [
            f"Fit of {size} parameters to {self.num_observations:,} observations, "
            f"{'converged' if self.converged else 'stopped'} after {self.num_steps} steps",
            f"log-likelihood {self.log_likelihood:.3f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}",
            table,
        ]
        if " *" in table:
            lines.append("* on a boundary, or not determined by the data")
        if not ready and self.converged and self._errors is not None:
            lines.append("Call standard_errors() to add them to this table.")
        return "\n".join([*lines, *self._cautions])

    @cached_property
    def _standard_errors(self) -> SimpleNamespace:
        if self._errors is None:
            raise ValueError(
                "A fit under jit or vmap keeps no data for standard errors. Go on from its model "
                "in a plain call, which then takes only a few steps."
            )
        return entry_point(self._errors)()

    @property
    def _cautions(self) -> tuple[str, ...]:
        advice = self._obstacle or "Raise max_steps, or go on from fit.model."
        stopped = f"The fit did not converge in {self.num_steps} steps. {advice}"
        return self.notes if self.converged else (stopped, *self.notes)
