"""The information of a fit by samples: how the exact gradient responds to a move.

Each row is a difference of two gradients, whose chains share their noise so that most of it
cancels. Laplace's curvature is no substitute: where samples were needed, it is wrong too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.core.arrays import float_dtype
from jaxhmm.core.transforms import compiled
from jaxhmm.fitting.fisher import LEG, Point, Walk, Walker, scores
from jaxhmm.fitting.freedom import Coordinates, flatten
from jaxhmm.fitting.runs import side_by_side
from jaxhmm.fitting.uncertainty import Information

# A move is this many spreads of the parameter given the path, which is about its standard error,
# but at most this share of a natural step.
_SPREADS, _LONGEST = 8, 0.2
# Chains run until a parameter's own curvature is known this well, in rounds of this many legs.
_PRECISION, _LEGS, _MOST_ROUNDS = 0.015, 8, 12


def information(walk: Walk, walker: Walker, coordinates: Coordinates) -> Information:
    """The information at the walker's model. It gives standard errors to about 5%."""
    free, size = coordinates.free, coordinates.size
    # The walk has natural steps of its own, from the model at its start.
    units = coordinates.units[free] / flatten(jax.tree.leaves(walk.units))[free]
    spread = scores(walk, walker, walker.point)[1][:, free].std(0) * units * LEG**0.5
    steps = _SPREADS / np.maximum(spread, _SPREADS / _LONGEST)
    columns = _columns(walk, walker, free)
    shared = columns < 0
    linked = (columns[:, None] == columns) | shared[:, None]

    def respond(group: Bool[np.ndarray, " P"]) -> tuple[np.ndarray, np.ndarray]:
        move = np.zeros(len(free))
        move[free] = group * steps * units
        points = [np.asarray(walker.point + x, float_dtype()) for x in (-move, move)]
        walkers, gaps = [walker, walker], np.zeros((0, size))
        for _ in range(_MOST_ROUNDS):
            ends = [scores(walk, *pair, _LEGS) for pair in zip(walkers, points, strict=True)]
            walkers, (below, above) = zip(*ends, strict=True)
            gaps = np.vstack([gaps, (below - above)[:, free] * units])
            mean, error = gaps.mean(0), gaps.std(0, ddof=1) / len(gaps) ** 0.5
            if np.all((error <= _PRECISION * np.abs(mean))[group]):
                break
        return mean, error  # pyright: ignore[reportPossiblyUnbound]

    # Parameters of independent columns move together, one from each column.
    turns = np.where(shared, -1 - np.arange(size), np.tril(linked, -1)[:, ~shared].sum(1))
    names, group_of = np.unique(turns, return_inverse=True)
    found = np.array(side_by_side(respond, names[:, None] == turns, walk.data.mesh is not None))
    rows, errors = (found[group_of, i] / (2 * steps[:, None]) for i in range(2))

    # Most entries are measured from both sides, and the more precise counts for more.
    weights = linked / np.maximum(errors, 1e-100) ** 2
    total = np.where(linked | linked.T, weights + weights.T, np.inf)
    noise = total**-0.5 * np.sqrt(1 + np.eye(size))
    return Information((weights * rows + (weights * rows).T) / total, noise)


def _columns(walk: Walk, walker: Walker, free: Bool[np.ndarray, " N"]) -> np.ndarray:
    """For each parameter, the one independent column of the path that it affects, or else -1."""
    if walk.log_prior is not None or walker.x.shape[1] == 1:
        return np.full(free.sum(), -1)
    affects = np.asarray(_slopes_by_column(walk, walker.point, walker.x))[:, free] != 0
    return np.where((affects.sum(0) == 1) & (len(affects) > 1), affects.argmax(0), -1)


@compiled
def _slopes_by_column(walk: Walk, point: Point, x: Array) -> Float[Array, "#d N"]:
    """The gradient of each column's energy. Columns that interact have one energy between them."""
    energies, pull_back = jax.vjp(lambda p: walk.data.window(walk.model(p)).terms(x).sum(0), point)
    return jax.lax.map(pull_back, jnp.eye(len(energies), dtype=energies.dtype))[0]
