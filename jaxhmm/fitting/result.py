"""What a fit returns."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxhmm.core.frames import Table
from jaxhmm.core.notices import warn
from jaxhmm.core.summary import describe
from jaxhmm.core.types import Numbers
from jaxhmm.fitting import tables
from jaxhmm.fitting.parameterisation import flatten
from jaxhmm.fitting.tables import Estimate
from jaxhmm.fitting.uncertainty import Uncertainty, estimates, linearise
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
        params: after a fit with `build`, the parameters that build it; otherwise `None`.
        log_likelihood: that of `model`, summed over the sequences, without any prior.
        converged: whether less than `tol` is left to gain. Reaching the step limit is not that.
        history: the log-likelihood plus any log prior, at the start and after each step. Under
            `jit` or `vmap` it has `max_steps` + 1 entries, and repeats the last.
        num_steps: the steps that were taken.
        num_parameters: the degrees of freedom. Frozen parameters and structural zeros do not count.
        num_observations: the steps at which something was observed, counted by their weights.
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
    num_observations: float
    frozen: frozenset[str] = field(metadata=_STATIC)
    collapsed: bool = False
    notes: tuple[str, ...] = field(default=(), metadata=_STATIC)
    params: Any = None
    # Measures the information. A traced fit keeps no data to do so.
    _errors: Callable[[], Uncertainty] | None = field(default=None, metadata=_STATIC)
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
        return tables.namespace(
            jax.tree.map(self._uncertainty.error, self._uncertainty.of_model[1])
        )

    def intervals(self, level: float = 0.95) -> tuple[SimpleNamespace, SimpleNamespace]:
        """Confidence intervals, symmetric in logits and logarithms so that each stays in its range.

        Args:
            level: the coverage.

        Returns:
            The low ends and the high ends, which each read like the model. They are NaN where the
            standard error is.

        Raises:
            ValueError: as for `standard_errors`, or if `level` is not between 0 and 1.

        >>> import jaxhmm as jh
        >>> fit = jh.fit_em(jh.HMM([1.0], [[1.0]], jh.emissions.Poisson([1.0])), [2, 6, 3, 5])
        >>> [round(float(end.emission.rate[0]), 2) for end in fit.intervals()]
        [2.45, 6.53]
        """
        values, slopes = self._uncertainty.of_model
        errors = jax.tree.map(self._uncertainty.error, slopes)
        low, high = tables.intervals(self.model, values, errors, level)
        return tables.namespace(low), tables.namespace(high)

    @entry_point
    def estimate(self, function: Callable[[Any], Numbers], level: float = 0.95) -> Estimate:
        """Any function of the model, with its standard error and interval by the delta method.

        Each end of an interval is a value that the function takes, so a probability's lies between
        0 and 1. Beyond 4,096 entries the ends are simply the value ± a multiple of the error.

        Args:
            function: from a model to a number or an array. JAX must be able to trace it.
            level: the coverage.

        Returns:
            An `Estimate`.

        Raises:
            ValueError: as for `intervals`.
        """
        reach = tables.quantile(level)
        return Estimate(*self._uncertainty.estimate(function, reach))

    @property
    def covariance(self) -> Float[np.ndarray, "P P"]:
        """That of the free parameters in natural units, in the order of `parameter_names`.

        After a fit with `build`, they are the entries of `params`.
        """
        size = self._uncertainty.coordinates.size
        parts = (x.slopes.reshape(size, len(x.free))[:, x.free] for x in self._columns)
        return self._uncertainty.covariance(np.hstack([np.zeros((size, 0)), *parts]))

    @property
    def parameter_names(self) -> list[str]:
        """The rows of `covariance`. Each law leaves out its largest entry, which the others fix."""
        return [label for x in self._columns for label in itertools.compress(x.labels, x.free)]

    def to_frame(self, level: float = 0.95) -> Table:
        """The estimates as a pandas table. After a fit with `build`, they are those of `params`.

        Args:
            level: the coverage of the intervals.

        Returns:
            A row for each entry, such as "emission.mean[0]", with the columns estimate,
            standard_error, low and high.

        Raises:
            ValueError: as for `intervals`.
        """
        import pandas as pd

        values = {x.name: x.values for x in self._columns}
        errors = {x.name: self._uncertainty.error(x.slopes) for x in self._columns}
        parts = values, errors, *tables.intervals(self._fitted, values, errors, level)
        table = {
            heading: flatten([part[x.name] for x in self._columns])
            for heading, part in zip(("estimate", *Estimate._fields[1:]), parts, strict=True)
        }
        labels = [label for x in self._columns for label in x.labels]
        return pd.DataFrame(table, pd.Index(labels, name="parameter"))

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
        ready = "_uncertainty" in vars(self) or (quick and self.converged)
        errors = jax.tree.map(self._uncertainty.error, self._linearised[1]) if ready else None
        table = describe(self._fitted, tables.namespace(errors))
        lines = [
            f"Fit of {size} parameters to {self.num_observations:,.15g} observations, "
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
    def _uncertainty(self) -> Uncertainty:
        if self._errors is None:
            raise ValueError(
                "A fit under jit or vmap keeps no data for standard errors. Go on from its model "
                "in a plain call, which then takes only a few steps."
            )
        return entry_point(self._errors)()

    @property
    def _fitted(self) -> PyTree:
        return self.model if self.params is None else self.params

    @cached_property
    def _linearised(self) -> tuple[PyTree, PyTree]:
        """The values of what was fitted, and their derivatives by the coordinates."""
        found = self._uncertainty
        if self.params is None:
            return found.of_model
        return linearise(found.near, found.coordinates, found.form.restriction, estimates)

    @cached_property
    def _columns(self) -> list[tables.Column]:
        free = self._uncertainty.form.free(self._fitted)
        return list(tables.columns(self._fitted, *self._linearised, free))

    @property
    def _cautions(self) -> tuple[str, ...]:
        advice = self._obstacle or "Raise max_steps, or go on from fit.model."
        stopped = f"The fit did not converge in {self.num_steps} steps. {advice}"
        return self.notes if self.converged else (stopped, *self.notes)
