"""The warm start: Newton's method on a long window, in forms that fill the vector units.

Elimination runs along time, one small row after another. Separate coordinates avoid that by
folding time into more columns, and coupled ones by assuming that the curvature never changes.
Neither need succeed: the search measures the error, and goes on by exact elimination.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.core.iterate import Count, Iterate, Scalar, StoppingRule
from jaxhmm.statespace.algebra.matrices import Path, earlier, later
from jaxhmm.statespace.energy.hessian import solve_steadily
from jaxhmm.statespace.energy.window import Shared, WindowEnergy
from jaxhmm.statespace.observations import AbstractLinked, Data
from jaxhmm.statespace.solvers.base import SolverState
from jaxhmm.statespace.solvers.newton import AbstractNewton, Newton

# Up to so many steps, elimination is quick, and a second method would only add compilation.
_FEW_SEPARATE, _FEW_COUPLED = 2048, 256
# Beyond so many states, the few d × d factorisations of a step outweigh the rows of a window.
_MOST_COUPLED = 128


def suits_warm_start(shared: Shared, steps: int) -> bool:
    if not (shared.convex and isinstance(shared.observation, AbstractLinked)):
        return False
    if shared.separable:
        return steps > _FEW_SEPARATE
    return steps > _FEW_COUPLED and shared.prior.dim <= _MOST_COUPLED


def warm_start(
    window: WindowEnergy, x: Path, args: tuple[StoppingRule, int], index: Array
) -> tuple[Path, tuple[Count, Array]]:
    """The path, the steps taken, and 1 if it gave up. An edge is forgotten in `overlap` rows."""
    rule, overlap = args
    folds = min(window.shared.plan.fold_columns // x.shape[1], len(x) // (4 * overlap + 4))
    if folds >= 4 and window.prior.separable and window.observation.separable:
        x, loop = _solve_folded(window, x, rule, folds, overlap + 1)
    else:
        solver = Newton() if window.separable else SteadyNewton(rule.tol)
        loop = solver.minimise(window, x, rule)
        x = loop.state[0]
    return x, (loop.steps, jnp.isnan(loop.error).astype(jnp.int32))


class SteadyNewton(AbstractNewton):
    """Newton's steps by `solve_steadily`, each only as accurate as it can use."""

    tol: Scalar | float

    def direction(
        self, window: WindowEnergy, state: SolverState, gradient: Path
    ) -> tuple[Path, Array]:
        x, last, expected = state
        expected = jnp.where(last > 0, expected, 1)
        # A step's own error is about its square, unless the energy is quadratic.
        useful = 10 * jnp.finfo(x.dtype).eps if window.observation.quadratic else expected / 4
        accuracy = jnp.minimum(jnp.maximum(self.tol / (2 * expected), useful), 0.1)
        step, exact = solve_steadily(window, x, gradient, accuracy)
        # Where the curvature varies too much, the path stays, and an unknown error ends the pass.
        return jnp.where(exact, step, 0), jnp.where(exact, accuracy, jnp.nan)


def _solve_folded(
    window: WindowEnergy, x: Path, rule: StoppingRule, folds: int, halo: int
) -> tuple[Path, Iterate]:
    """Solves stretches of time side by side, as further coordinates with masks of their own.

    `vmap` would do the same, but transposes the stretches at every step.
    """
    (total, dim), observation = x.shape, window.observation
    assert isinstance(observation, AbstractLinked)
    length = -(-total // folds) | 1  # Even strides make a transpose slow.

    def fold(values: ArrayLike) -> Array:
        values = jnp.reshape(values, (np.shape(values)[0], -1))
        if len(values) == 1:
            return values if values.size == 1 else jnp.tile(values, folds)
        cores = jnp.pad(values, ((0, folds * length - total), (0, 0))).reshape(folds, length, -1)
        rows = jnp.concatenate([earlier(cores[:, -halo:]), cores, later(cores[:, :halo])], 1)
        rows = jnp.broadcast_to(rows.swapaxes(0, 1), (length + 2 * halo, folds, dim))
        return rows.reshape(-1, folds * dim)

    y, inputs, tables = window.data
    if inputs is not None:
        tables = tables | {"offset": observation.predictor(jnp.zeros_like(x), window.data)}
    # The masks are folded together, as the bits of one array.
    masks = window.free, window.linked, *(mask for mask, _ in window.starts)
    bits = fold(sum(mask.astype(jnp.uint8) << bit for bit, mask in enumerate(masks)))
    free, linked, *firsts = ((bits & (1 << bit)) > 0 for bit in range(len(masks)))
    row = jnp.arange(len(bits))[:, None]
    free, linked = free & (row > 0) & (row < len(bits) - 1), linked & (row > 0)
    data = Data(jnp.where(free, fold(y), jnp.nan), None, jax.tree.map(fold, tables))
    prior, laws = jax.tree.map(
        lambda part: jnp.tile(part, folds), (window.prior, [law for _, law in window.starts])
    )
    starts = tuple(zip(firsts, laws, strict=True))
    shared = window.shared._replace(prior=prior)
    folded = WindowEnergy(shared, data, fold(window.times), linked, starts, free, free)
    loop = Newton().minimise(folded, fold(x), rule)
    cores = loop.state[0][halo:-halo].reshape(length, folds, dim)
    return cores.swapaxes(0, 1).reshape(-1, dim)[:total], loop
