"""When float32's rounding can add up along a sequence, so that a plain call needs float64.

Each step rounds the odds between states by about ε. A chain that forgets loses those errors as fast
as it makes them, but one with a long memory keeps them.
"""

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.runtime.devices import local_parts
from jaxhmm.trellis.kernels.solve import Solution
from jaxhmm.trellis.model import AbstractTrellis

# Over so many steps, the errors add up to about 1e-4 at worst.
SHORT = 2048
_CERTAIN = 1 - 1e-4


def remembers(model: AbstractTrellis) -> bool:
    """Whether the chain may remember for long, as far as its transition alone can tell."""
    return model.mixing_rate() < 1 / SHORT


def is_possible(model: AbstractTrellis, steps: int, solution: Solution) -> bool:
    """Windows whose seams have closed show that the chain forgets."""
    windowed = solution.in_turn is not None
    return steps > SHORT and remembers(model) and (not windowed or bool(solution.in_turn))


def undecided(probs: Float[Array, "T K"], steps: int) -> bool:
    """Whether smoothed `probs` leave the state open for long. Only then do old odds matter."""
    rows = np.concatenate(
        [part[: max(steps - first, 0) : SHORT // 16] for first, part in local_parts(probs)]
    )
    settled = np.flatnonzero(rows.max(1) > _CERTAIN)
    return bool(np.diff(settled, prepend=-1, append=len(rows)).max() > 16)


def too_sticky(
    laws: Float[np.ndarray, "... K W"], steps: int, stays: Bool[np.ndarray, "..."]
) -> bool:
    """Whether a state is left so seldom that float32 rounds away each step's change, but not all.

    Windows would then agree although the chain has forgotten nothing. `stays` marks the entries
    that lead from a state to itself.
    """
    leaving = np.sum(laws, -1, where=~stays)
    return bool(np.any((leaving * steps > 1e-4) & (leaving < 1e-6)))
