"""The information of a fit by samples: how the exact gradient responds to a move.

Each row is a difference of two gradients, whose chains share their noise so that most of it
cancels. Laplace's curvature is no substitute: where samples were needed, it is wrong too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.fitting.fisher import BATCH, FisherProblem, FisherState, Point, scores
from jaxhmm.fitting.information import Information
from jaxhmm.fitting.parameterisation import Coordinates, flatten
from jaxhmm.runtime.executor import parallel_map
from jaxhmm.runtime.programs import compiled_for

# A first move is this many spreads of the parameter given the path, and a second this many standard
# errors. Each has a limit in natural steps, within which the gradient is nearly linear.
_SPREADS, _FIRST_LIMIT = 8, 0.1
_ERRORS, _SECOND_LIMIT = 2, 0.25
# Chains run until a direction's own curvature is known this well, in rounds of this many batches.
_PRECISION, _BATCHES = 0.04, 8
_FIRST_ROUNDS, _SECOND_ROUNDS = 2, 12


def information(
    problem: FisherProblem, state: FisherState, coordinates: Coordinates
) -> Information:
    """The information at the state's model. It gives standard errors to about 5%.

    Its weak directions decide the errors, and are lost in the noise of a move along each axis. So
    a rough first measurement finds those directions, and a second moves far along them.
    """
    free = coordinates.free
    # The ascent has natural steps of its own, from the model at its start.
    units = coordinates.units[free] / flatten(jax.tree.leaves(problem.units))[free]
    columns, origin = _columns(problem, state, free), np.asarray(state.point)

    def slopes(state: FisherState, move: Float[np.ndarray, " P"]) -> tuple[FisherState, np.ndarray]:
        point = np.array(origin)
        point[free] += move * units
        state, estimates = scores(problem, state, point, _BATCHES)
        return state, estimates[:, free] * units

    def measure(moves: Float[np.ndarray, "P P"], rounds: int) -> tuple[np.ndarray, np.ndarray]:
        """The information in the basis of the rows of `moves`, and the error of its diagonal."""

        def respond(group: Bool[np.ndarray, " P"]) -> tuple[np.ndarray, np.ndarray]:
            back, forth, move, gaps = state, state, group @ moves, np.zeros((0, len(moves)))
            while True:
                (back, below), (forth, above) = slopes(back, -move), slopes(forth, move)
                gaps = np.vstack([gaps, (below - above) @ moves.T / 2])
                mean, error = gaps.mean(0), gaps.std(0, ddof=1) / len(gaps) ** 0.5
                if len(gaps) == rounds * _BATCHES or np.all(
                    (error <= _PRECISION * abs(mean))[group]
                ):
                    return mean, error

        # Directions in independent columns are tried together, one from each column.
        linked = (columns[:, None] == columns) | (columns < 0)[:, None]
        turns = np.where(columns < 0, -1 - np.arange(len(moves)), np.tril(linked, -1).sum(1))
        names, turn = np.unique(turns, return_inverse=True)
        responses = parallel_map(respond, names[:, None] == turns, 1 if problem.data.mesh else None)
        rows, errors = np.array(responses)[turn].swapaxes(0, 1)
        # Most entries are measured from both sides, and the more precise counts for more.
        weights = linked / np.maximum(errors, 1e-100) ** 2
        total = np.where(linked | linked.T, weights + weights.T, np.inf)
        return (weights * rows + (weights * rows).T) / total, np.diagonal(errors)

    spread = slopes(state, 0 * units)[1].std(0) * BATCH**0.5
    steps = _SPREADS / np.maximum(spread, _SPREADS / _FIRST_LIMIT)
    moves = _principal_moves(measure(np.diag(steps), _FIRST_ROUNDS)[0], steps, columns)
    matrix, errors = measure(moves, _SECOND_ROUNDS)
    back = np.linalg.inv(moves)
    return Information(back @ matrix @ back.T, back * errors @ back.T)


def _principal_moves(
    rough: Float[np.ndarray, "P P"], steps: Float[np.ndarray, " P"], columns: np.ndarray
) -> Float[np.ndarray, "P P"]:
    """Moves along the eigenvectors of each column's `rough` information, measured in `steps`."""
    moves, scale = np.zeros_like(rough), np.maximum(abs(np.diagonal(rough)), 1e-12) ** -0.5
    for column in np.unique(columns):
        own = columns == column
        values, vectors = np.linalg.eigh((rough * np.outer(scale, scale))[np.ix_(own, own)])
        directions = vectors.T * (scale * steps)[own]
        shrink = np.maximum(abs(values) ** 0.5 / _ERRORS, abs(directions).max(1) / _SECOND_LIMIT)
        moves[np.ix_(own, own)] = directions / shrink[:, None]
    return moves


def _columns(
    problem: FisherProblem, state: FisherState, free: Bool[np.ndarray, " N"]
) -> np.ndarray:
    """For each parameter, the one independent column of the path that it affects, or else -1."""
    if problem.log_prior is not None or state.x.shape[1] == 1:
        return np.full(free.sum(), -1)
    program = compiled_for(_slopes_by_column, problem.data.entries, state.x.shape[1])
    affects = np.asarray(program(problem, state.point, state.x))[:, free] != 0
    return np.where((affects.sum(0) == 1) & (len(affects) > 1), affects.argmax(0), -1)


def _slopes_by_column(problem: FisherProblem, point: Point, x: Array) -> Float[Array, "#d N"]:
    """The gradient of each column's energy. Columns that interact have one energy between them."""
    energies, pull_back = jax.vjp(lambda p: problem.window(p).terms(x).sum(0), point)
    return jax.lax.map(pull_back, jnp.eye(len(energies), dtype=energies.dtype))[0]
