"""Long-run behaviour by the elimination of Grassmann, Taksar and Heyman (GTH).

States are removed one by one, and the paths through each are added to the transitions between the
rest. The chance of leaving a state is summed from its row and never taken as 1 - P[k, k], so
nothing is subtracted and even the smallest results keep their relative accuracy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.core.linalg import einsum

# States removed between two updates of the whole matrix, which are then matrix products.
_PANEL = 32


class _Elimination(NamedTuple):
    """Row k describes state k in the chain that is left when its turn comes."""

    arrivals: Float[Array, "K K"]  # the chance of moving to k from each other state
    exits: Float[Array, "K K"]  # the law of the state that follows k, once it is left
    leaving: Float[Array, " K"]  # the chance of leaving k

    @property
    def kept(self) -> Bool[Array, " K"]:
        """The states that could not be left: the last one of each recurrent class."""
        return self.leaving == 0


def stationary_distribution(transition: Float[Array, "K K"]) -> Float[Array, " K"]:
    """The law π with πP = π, in O(K³), differentiable to any order.

    Transient states get exactly 0. With several recurrent classes no law is the stationary one,
    and the result is NaN.
    """
    steps = _eliminate(transition)
    law = _restore(steps, steps.kept.astype(transition.dtype))
    return jnp.where(steps.kept.sum() == 1, law, jnp.nan)


def class_laws(transition: Float[Array, "K K"], members: Bool[Array, "C K"]) -> Float[Array, "C K"]:
    """The stationary law of each recurrent class, given its `members`."""
    steps = _eliminate(transition)
    roots = (members & steps.kept[None]).astype(transition.dtype)
    laws = jax.vmap(lambda root: _restore(steps, root))(roots)
    return jnp.where(roots.sum(1, keepdims=True) == 1, laws, jnp.nan)


def absorption(transition: Float[Array, "K K"], members: Bool[Array, "C K"]) -> Float[Array, "K C"]:
    """From each state, the chance of entering each of C disjoint sets before the others."""
    steps = _eliminate(jnp.where(members.any(0)[:, None], 0, transition))
    return _expect(steps, members.T.astype(transition.dtype))


def hitting_times(transition: Float[Array, "K K"], target: Bool[Array, " K"]) -> Float[Array, " K"]:
    """From each state, the expected steps to `target`: infinite if it may never be reached."""
    steps = _eliminate(jnp.where(target[:, None], 0, transition))
    # A stay in k includes its excursions through the states that were removed before it.
    excursions = jnp.where(steps.kept[:, None], 0, jnp.triu(steps.arrivals, 1)).T
    balance = jnp.diag(jnp.where(steps.kept, 1, steps.leaving)) - excursions
    stays = jax.scipy.linalg.solve_triangular(balance, jnp.ones_like(steps.leaving), lower=True)
    gains = jnp.stack([jnp.where(steps.kept, 0, stays), steps.kept & ~target], axis=1)
    time, trapped = _expect(steps, gains).T
    return jnp.where(trapped > 0, jnp.inf, time)


def _eliminate(transition: Float[Array, "K K"]) -> _Elimination:
    size = len(transition)
    width = min(size, _PANEL)
    padded = jnp.pad(transition, (0, -size % width))
    states = jnp.arange(len(padded))

    @jax.checkpoint
    def remove_panel(carry: tuple, panel: Array) -> tuple:
        matrix, present = carry

        def remove_state(carry: tuple, k: Array) -> tuple:
            arrivals, exits, present = carry
            others = present & (states != k)
            row = jnp.where(others, matrix[k] + einsum("p,pj->j", arrivals[:, k], exits), 0)
            column = jnp.where(others, matrix[:, k] + einsum("p,pi->i", exits[:, k], arrivals), 0)
            leaving = row.sum()
            arrivals = arrivals.at[k % width].set(column)
            exits = exits.at[k % width].set(_normalise(row))
            return (arrivals, exits, jnp.where(leaving > 0, others, present)), leaving

        empty = jnp.zeros_like(matrix[:width])
        (arrivals, exits, present), leaving = jax.lax.scan(
            remove_state, (empty, empty, present), panel
        )
        matrix += einsum("pi,pj->ij", arrivals, exits)
        return (matrix, present), (arrivals, exits, leaving)

    start = padded, jnp.ones_like(padded[0], bool)
    _, (arrivals, exits, leaving) = jax.lax.scan(remove_panel, start, states.reshape(-1, width))
    arrivals, exits = (part.reshape(padded.shape)[:size, :size] for part in (arrivals, exits))
    return _Elimination(arrivals, exits, leaving.ravel()[:size])


def _restore(steps: _Elimination, law: Float[Array, " K"]) -> Float[Array, " K"]:
    """Puts the removed states back into a law of the kept ones, balancing each one's flows."""
    states = jnp.arange(len(law))

    def restore_state(law: Array, k: Array) -> tuple[Array, None]:
        inflow = einsum("i,i->", law, steps.arrivals[k])
        # Normalised at each step, since ratios to the first state can overflow.
        restored = _normalise(jnp.where(states == k, inflow, law * steps.leaving[k]))
        return jnp.where(steps.kept[k], law, restored), None

    return jax.lax.scan(restore_state, law, states, reverse=True)[0]


def _expect(steps: _Elimination, gains: Float[Array, "K C"]) -> Float[Array, "K C"]:
    """Solves x = gains + exits x. An exit leads to a later state, or to a kept one."""
    known = gains + einsum("ij,jc->ic", jnp.tril(steps.exits), gains)
    return jax.scipy.linalg.solve_triangular(-steps.exits, known, unit_diagonal=True)


def _normalise(weights: Float[Array, " K"]) -> Float[Array, " K"]:
    """`weights` over their sum, or zeros."""
    total = jax.lax.stop_gradient(weights.sum())
    # Scaled first, because a quotient's derivative squares the divisor, which may be tiny.
    weights = weights / jnp.where(total > 0, total, 1)
    return jnp.where(total > 0, weights / jnp.where(total > 0, weights.sum(), 1), 0)
