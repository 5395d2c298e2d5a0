"""Long-run behaviour: by LAPACK where a check shows it to be accurate, and else by elimination.

An LU factorisation of I - P takes the very steps of `elimination.py`, except that it finds each
pivot by subtracting. Where every pivot equals the sum that GTH would take, the two agree.
"""

import functools
from collections.abc import Callable

import jax
import jax.core
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.chain import elimination
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced
from jaxhmm.runtime.programs import compiled

Matrix = Float[AnyArray, "K K"]


def stationary_distribution(transition: Matrix) -> Float[AnyArray, " K"]:
    """The law π with πP = π, or NaN if there are several."""
    # Any recurrent state serves as a root, and the most entered one is seldom transient.
    root = np.arange(len(transition)) == transition.sum(0).argmax()
    laws = _laws_of_returns(transition, root)
    return (
        _by_elimination(elimination.stationary_distribution, transition)
        if laws is None
        else laws[0]
    )


def class_laws(transition: Matrix, members: Bool[np.ndarray, "C K"]) -> Float[AnyArray, "C K"]:
    """The stationary law of each recurrent class, in the order of their lowest states."""
    laws = _laws_of_returns(transition, np.isin(np.arange(len(transition)), members.argmax(1)))
    return _by_elimination(elimination.class_laws, transition, members) if laws is None else laws


def absorption(transition: Matrix, members: Bool[AnyArray, "C K"]) -> Float[AnyArray, "K C"]:
    """From each state, the chance of entering each of C disjoint sets before the others."""
    chances = _solve(transition, members.sum(0) > 0, members.T)
    return (
        _by_elimination(elimination.absorption, transition, members) if chances is None else chances
    )


def hitting_times(transition: Matrix, target: Bool[AnyArray, " K"]) -> Float[AnyArray, " K"]:
    """From each state, the expected steps to `target`: infinite if it may never be reached."""
    times = _solve(transition, target, ~target[:, None])
    return (
        _by_elimination(elimination.hitting_times, transition, target)
        if times is None
        else times.T[0]
    )


def precisely(function: Callable[..., AnyArray], *arguments: AnyArray) -> AnyArray:
    """Calls in float64 unless traced: products of rare events leave float32 before answers do."""
    if is_traced(arguments):
        return function(*arguments)
    # A user's jit would otherwise stage even a call on known values.
    with jax.enable_x64(True), jax.core.eval_context():
        return np.asarray(function(*arguments))


def _by_elimination(kernel: Callable[..., Array], *arguments: AnyArray) -> AnyArray:
    return precisely(compiled(kernel), *arguments)


def _laws_of_returns(transition: Matrix, roots: Bool[AnyArray, " K"]) -> np.ndarray | None:
    """For each root, the shares of the visits that are paid between two visits to a root."""
    if is_traced(transition):
        return None
    visits = _solve(transition, roots, transition[roots].T, forwards=True)
    return None if visits is None else visits.T / visits.sum(0)[:, None]


def _solve(
    transition: Matrix, stops: Bool[AnyArray, " K"], sources: AnyArray, forwards: bool = False
) -> Float[np.ndarray, "K C"] | None:
    """x = sources + Q x, or Qᵀ x if `forwards`, for the chain Q that ends after the `stops`.

    It is `None` for traced values, and wherever LAPACK's answer might have lost digits.
    """
    if is_traced(transition, stops):
        return None
    getrf, getrs, trmv = _routines()
    size = len(transition)
    # LAPACK would exchange rows where a lone exit rounds above its pivot. Falling scales stop it.
    scales = 1 - np.arange(size + 1) / (2 * size)
    # One more state takes what leaves the stops, so that every other row sums to zero.
    balance = np.zeros((size + 1, size + 1))
    np.multiply(transition, -scales[:-1], out=balance[:-1, :-1])
    balance[:-1][stops] = 0
    balance[:-1, -1] = -scales[-1] * stops
    diagonal = balance.ravel()[:: size + 2]
    diagonal[:] = 0
    diagonal[:] = np.einsum("ij,j->i", balance, -1 / scales) * scales
    diagonal[-1] = 1
    # The transpose lies in Fortran's order, and its columns hold the transitions out of each state.
    factors, order, singular = getrf(balance.T, overwrite_a=True)
    # A column of L holds the law of the next state, which sums to one if its pivot is right.
    defects = trmv(factors, 1 / scales, lower=True, trans=True, diag=True)[:-1]
    allowed = max(size * 1e-14, 1e-9 * (float_dtype() == np.float32))
    if singular or (order != np.arange(size + 1)).any() or not abs(defects).sum() <= allowed:
        return None
    right, scales = np.zeros((size + 1, sources.shape[1])), scales[:-1, None]
    right[:-1] = sources * scales if forwards else sources
    solution = getrs(factors, order, right, trans=not forwards)[0][:-1]
    if not solution.max() < 1e300:
        return None
    return solution if forwards else solution * scales


@functools.cache
def _routines() -> tuple[Callable, ...]:
    """Called directly: SciPy's wrappers are slower than a small chain, and warn of a zero pivot."""
    from scipy.linalg import get_blas_funcs, get_lapack_funcs

    return *get_lapack_funcs(("getrf", "getrs")), *get_blas_funcs(("trmv",))
