"""Choosing the number of states."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.reader import read_aligned
from jaxhmm.core.sequences import Sequences, read_sequences
from jaxhmm.core.types import Numbers, Series
from jaxhmm.fitting.problem import read_weights
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.search import Family, fit
from jaxhmm.hmm.model import HMM
from jaxhmm.runtime.precision import float64
from jaxhmm.runtime.settings import entry_point

# A fold leaves out up to so many stretches, each of at least so many steps.
_STRETCHES, _SHORTEST = 8, 20


@dataclass(frozen=True, repr=False)
class Comparison:
    """Fits with different numbers of states. It prints as a table, and `fits[K]` is one of them.

    Attributes:
        fits: the fit to all the data, for each number of states.
        held_out: after cross-validation, each one's log-likelihood of the data that it did not see.

    >>> import jax
    >>> import jaxhmm as jh
    >>> y = [1, 0, 2, 1, 30, 32, 28, 0, 2]
    >>> table = jh.compare_states(y, jh.emissions.Poisson, [1, 2], jax.random.key(0))
    >>> table.fits[2].bic < table.fits[1].bic
    True
    """

    fits: dict[int, Fit]
    held_out: dict[int, float] | None = None

    @property
    def best(self) -> Fit:
        """The fit of highest `held_out`, or else of lowest BIC. A collapsed fit comes last."""
        scores = self.held_out or dict.fromkeys(self.fits, 0.0)
        ranks = {k: (one.collapsed, -scores[k], one.bic) for k, one in self.fits.items()}
        return self.fits[min(ranks, key=ranks.__getitem__)]

    def __repr__(self) -> str:
        lines = [f"states  parameters  {'log-likelihood':>14}  {'AIC':>12}  {'BIC':>12}"]
        lines[0] += f"  {'held out':>14}" if self.held_out else ""
        for size, one in self.fits.items():
            remarks = {
                "best": one is self.best,
                "collapsed": one.collapsed,
                "not converged": not one.converged,
            }
            score = f"{self.held_out[size]:14.3f}  " if self.held_out else ""
            lines.append(
                f"{size:6}  {one.num_parameters:10}  {one.log_likelihood:14.3f}  {one.aic:12.2f}  "
                f"{one.bic:12.2f}  {score}{', '.join(filter(remarks.get, remarks))}".rstrip()
            )
        return "\n".join(lines)


@entry_point
def compare_states(
    y: Series,
    family: Family | Mapping[int, Family],
    num_states: Iterable[int],
    key: PRNGKeyArray,
    *,
    folds: int | None = None,
    **options: Any,
) -> Comparison:
    """Runs `fit` for each number of states, and sets AIC and BIC side by side.

    Args:
        y, key, options: as for `fit`.
        family: as for `fit`, or a dictionary with one for each number of states, as patterns need.
        folds: to cross-validate, the parts of the data that are left out in turn. They are whole
            sequences if there are so many, and otherwise stretches, scored given the rest.
        num_states: the numbers to try, such as `range(1, 6)`.

    Returns:
        A `Comparison`.

    Raises:
        ValueError: as for `fit`, or if `num_states` is empty.

    >>> from jaxhmm import emissions
    >>> y = [1, 0, 2, 1, 30, 32, 28, 0, 2]
    >>> compare_states(y, emissions.Poisson, [1, 2], jax.random.key(0)).best.model.num_states
    2
    """
    sizes = list(num_states) if isinstance(num_states, Iterable) else []
    if not sizes:
        raise ValueError(f"num_states is {num_states!r}, but it must be like range(1, 6).")
    families = family if isinstance(family, Mapping) else dict.fromkeys(sizes, family)
    if absent := [k for k in sizes if k not in families]:
        raise ValueError(f"family has no entry for {absent[0]} states.")
    path = options.pop("checkpoint", None)
    data = None if folds is None else read_aligned(y, labels=options.get("labels"))[0]
    parts = [] if data is None or folds is None else _folds(data["y"], folds, key)

    def fitted(y: Series, k: int, tag: str = "", **changes: Any) -> Fit:
        checkpoint = path and f"{path}.{k}{tag}"
        return fit(y, families[k], k, key, checkpoint=checkpoint, **options | changes)

    def held_out(k: int, fold: int) -> float:
        assert data is not None
        rest = {name: _without(part, parts[fold]) for name, part in data.items()}
        found = fitted(rest["y"], k, f".{fold}", labels=rest.get("labels"))
        same = {
            name: options.get(name)
            for name in ("inputs", "times", "labels", "weights", "schedule", "mesh")
        }
        return _log_likelihood(found.model, y, **same) - found.log_likelihood

    fits = {k: fitted(y, k) for k in sizes}
    scores = {k: sum(held_out(k, fold) for fold in range(len(parts))) for k in sizes}
    return Comparison(fits, scores if parts else None)


def _folds(y: Sequences, count: int, key: PRNGKeyArray) -> list[Bool[np.ndarray, " N"]]:
    """The steps that each fold leaves out."""
    check_whole(count, "folds", 2)
    lengths, size = np.asarray(y.lengths), len(y.values)
    if count > size:
        raise ValueError(f"folds is {count}, but y has only {size} steps.")
    if np.count_nonzero(lengths) >= count:
        order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(
            np.count_nonzero(lengths)
        )
        owner = np.repeat(order % count, lengths[lengths > 0])
    else:
        # Several stretches each, so that no fold takes all of a state that lasts long.
        stretches = count * int(np.clip(size // (count * _SHORTEST), 1, _STRETCHES))
        owner = np.arange(size) * stretches // size % count
    return [owner == fold for fold in range(count)]


def _without(data: Sequences, steps: Bool[np.ndarray, " N"]) -> Sequences:
    values = np.array(data.values, float)
    values[steps] = np.nan
    return data.with_values(values)


def _log_likelihood(hmm: HMM, y: Series, weights: Numbers | None, **options: Any) -> float:
    """In float64, since it is to be compared with a fit's."""
    with float64():
        each = np.atleast_1d(hmm.log_likelihood(y, **options))
        return float(
            each.sum() if weights is None else each @ read_weights(weights, read_sequences(y)[0])
        )
