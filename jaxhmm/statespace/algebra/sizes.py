"""The sizes that kernels work with: fixed limits, and those that a planner sets for a machine."""

from dataclasses import dataclass

import jax

# Up to this many states, a d × d matrix for each step is affordable.
DENSE_LIMIT = 32


@jax.tree_util.register_static
@dataclass(frozen=True)
class KernelPlan:
    """How the kernels lay out their loops. It is static, and changes no result beyond rounding.

    Attributes:
        unroll: the rows that one turn of a scalar recursion takes.
        tile_entries: the entries of a tile that stays in the cache for many steps, or 0 for none.
        fold_columns: the columns that the warm start folds a long, narrow path into.
    """

    unroll: int
    tile_entries: int
    fold_columns: int
