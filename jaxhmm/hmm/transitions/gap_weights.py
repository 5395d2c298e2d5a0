"""The weight of each move across a gap, where some states' entry is seen to the instant.

A step that enters the exact state k has the density Σ_j exp(QΔt)[i, j] · Q[j, k].
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.hmm.transitions.exponential import log_exponential
from jaxhmm.runtime.fusion import select
from jaxhmm.trellis.kernels.semirings import LOG

# What is known of the exact states at the end of a gap: nothing; that none has been entered, since
# the step is missing but the record goes on; or that one was entered just then, if at all.
UNWATCHED, MISSING, SEEN = 0, 1, 2


def log_weights(
    exact_states: tuple[int, ...],
    final: bool,
    log_rates: Float[Array, "K K #T"],
    gaps: Float[Array, "2 T"],
    exponential: Callable = log_exponential,
) -> Float[Array, "K K T"]:
    """For `gaps` above their kinds. If `final`, the exact states are known to be absorbing."""
    gaps, kinds, states = gaps[0], gaps[1], np.arange(size := len(log_rates))
    watched, exact = kinds > UNWATCHED, np.isin(states, exact_states)[None, :, None]
    # While the exact states are watched, an entry within the gap would have been seen.
    if final or not exact_states:
        logs = exponential(log_rates[None], gaps, watched)
        logs = select(
            exact & ~np.eye(size, dtype=bool)[..., None] & watched[None, None], -np.inf, logs
        )
    else:
        # A path may go on from there, so such an entry leads to a further state instead.
        lost = LOG.add_all([log_rates[:, k, None] for k in exact_states])
        both = (
            [log_rates, jnp.full_like(lost, -np.inf)],
            [select(exact, -np.inf, log_rates), lost],
        )
        both = jnp.stack([jnp.concatenate(parts, 1) for parts in both])
        both = jnp.pad(both, [(0, 0), (0, 1), (0, 0), (0, 0)], constant_values=-np.inf)
        logs = exponential(both, gaps, watched)[:size, :size]
    weights = logs
    for k in exact_states:
        entry = LOG.add(jnp.swapaxes(logs, 0, 1) + log_rates[:, k, None])
        enters = np.outer(states != k, states == k)[..., None] & (kinds == SEEN)[None, None]
        weights = jnp.where(enters, entry[:, None], weights)
    return weights
