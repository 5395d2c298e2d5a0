"""Choosing the number of states."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxtyping import PRNGKeyArray

from jaxhmm.core.types import Series
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.search import Family, fit
from jaxhmm.runtime.settings import entry_point


@dataclass(frozen=True, repr=False)
class Comparison:
    """Fits with different numbers of states. It prints as a table, and `fits[K]` is one of them.

    >>> import jax
    >>> import jaxhmm as jh
    >>> y = [1, 0, 2, 1, 30, 32, 28, 0, 2]
    >>> table = jh.compare_states(y, jh.emissions.Poisson, [1, 2], jax.random.key(0))
    >>> table.fits[2].bic < table.fits[1].bic
    True
    """

    fits: dict[int, Fit]

    @property
    def best(self) -> Fit:
        """The fit of lowest BIC. A collapsed fit, whose BIC means nothing, comes last."""
        return min(self.fits.values(), key=lambda one: (one.collapsed, one.bic))

    def __repr__(self) -> str:
        lines = [f"states  parameters  {'log-likelihood':>14}  {'AIC':>12}  {'BIC':>12}"]
        for size, one in self.fits.items():
            remarks = {
                "best": one is self.best,
                "collapsed": one.collapsed,
                "not converged": not one.converged,
            }
            lines.append(
                f"{size:6}  {one.num_parameters:10}  {one.log_likelihood:14.3f}  {one.aic:12.2f}  "
                f"{one.bic:12.2f}  {', '.join(filter(remarks.get, remarks))}".rstrip()
            )
        return "\n".join(lines)


@entry_point
def compare_states(
    y: Series, family: Family, num_states: Iterable[int], key: PRNGKeyArray, **options: Any
) -> Comparison:
    """Runs `fit` for each number of states, and sets AIC and BIC side by side.

    Args:
        y, family, key, options: as for `fit`.
        num_states: the numbers to try, such as `range(1, 6)`.

    Returns:
        A `Comparison`.

    Raises:
        ValueError: as for `fit`, or if `num_states` is empty.

    >>> import jax
    >>> from jaxhmm import emissions
    >>> y = [1, 0, 2, 1, 30, 32, 28, 0, 2]
    >>> compare_states(y, emissions.Poisson, [1, 2], jax.random.key(0)).best.model.num_states
    2
    """
    sizes = list(num_states) if isinstance(num_states, Iterable) else []
    if not sizes:
        raise ValueError(f"num_states is {num_states!r}, but it must be like range(1, 6).")
    path = options.pop("checkpoint", None)
    return Comparison(
        {k: fit(y, family, k, key, checkpoint=path and f"{path}.{k}", **options) for k in sizes}
    )
