"""Many steps of reach one on a long window, a cache-sized tile at a time.

A tile that reads h more rows on each side gives exactly the next h steps of its middle. So the
path passes through main memory once in h steps, and not at every step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxhmm.statespace.energy.window import WindowEnergy

_HALO = 32

# (window, state, first step, number of steps) -> state
Steps = Callable[[WindowEnergy, PyTree, Array, Array], PyTree]


def run_in_tiles(
    run: Steps, window: WindowEnergy, state: PyTree, first: Array, count: Array
) -> PyTree:
    """`run(window, state, first, count)`, for a state of arrays with time first."""
    total, width = len(window.free), max(window.prior.dim, window.data.y.shape[1])
    entries = window.shared.plan.tile_entries
    core = max(entries // width, 8 * _HALO)
    rows = core + 2 * _HALO
    if total < 4 * rows or entries == 0:
        return run(window, state, first, count)

    def take(tree: PyTree, start: Array, size: int) -> PyTree:
        return jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, size), tree)

    def one_round(index: Array, state: PyTree) -> PyTree:
        steps = (first + index * _HALO, jnp.minimum(_HALO, count - index * _HALO))

        def one_tile(tile: Array, new: PyTree) -> PyTree:
            at = jnp.minimum(tile * core, total - core)
            start = jnp.clip(at - _HALO, 0, total - rows)
            part = window.map_rows(lambda values: take(values, start, rows))
            moved = take(run(part, take(state, start, rows), *steps), at - start, core)
            write = jax.lax.dynamic_update_slice_in_dim
            return jax.tree.map(lambda whole, part: write(whole, part, at, 0), new, moved)

        return jax.lax.fori_loop(0, -(-total // core), one_tile, state)

    return jax.lax.fori_loop(jnp.int32(0), -(-count // _HALO), one_round, state)
