"""The checks that every fit makes of its arguments."""

import math
import numbers
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from jaxhmm.core.checks import check_whole
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.identity import fingerprint

# The most bytes of data that a fit copies, for its standard errors.
_MOST_COPIED = 2**28


def check_limits(max_steps: int, tol: float) -> None:
    check_whole(max_steps, "max_steps", 0)
    if not (isinstance(tol, numbers.Real) and 0 <= float(tol) < math.inf):
        raise ValueError(f"tol is {tol!r}, but it must be a number of at least 0.")


def require_known(*trees: PyTree) -> None:
    """Refuses to fit inside a transformation."""
    if is_traced(trees):
        raise ValueError(
            "This fit cannot run under jit, vmap or grad: only fit_em and fit_gradient can, for "
            "an HMM. Call it in a Python loop."
        )


def retained(data: PyTree) -> Callable[[], PyTree]:
    """Gives `data` as it is now, whatever the caller later does to its arrays.

    Data too large to copy is checked instead.
    """
    arrays = [leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, np.ndarray)]
    if sum(array.nbytes for array in arrays) <= _MOST_COPIED:
        kept = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, data)
        return lambda: kept
    before = fingerprint(arrays)

    def checked() -> PyTree:
        if fingerprint(arrays) != before:
            raise ValueError(
                "The data has changed since the fit, which was too large to copy it. Ask for the "
                "standard errors before you change the data."
            )
        return data

    return checked
