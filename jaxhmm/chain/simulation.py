"""Exact simulation of a path of states.

A transition is a walk down a binary tree over the next states. Each fork draws its own uniform
number and compares it with the chance of the rarer branch, so that a probability of 1e-12 is as
accurate in float32 as any other. A cumulative sum would round it away.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxhmm.core.checks import check_whole
from jaxhmm.core.threefry import threefry
from jaxhmm.runtime.arrays import AnyArray, float_dtype, namespace
from jaxhmm.runtime.buckets import bucket, pad_rows, trim_rows
from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import tuning

# Steps whose random numbers are drawn together: few enough to stay in the cache.
_BLOCK = 2**14


def sample_states(
    key: PRNGKeyArray,
    initial: Float[AnyArray, " K"],
    transition: Float[AnyArray, "K K"] | Float[AnyArray, "T K K"],
    num_steps: int,
) -> Int[Array, " T"]:
    """Draws `num_steps` states, at O(log K) a step. A transition of probability 0 is never taken.

    With a matrix for each step, `transition[t]` drives the step into t, and `transition[0]` is
    not used. A longer path from the same key starts with the shorter one.

    >>> flip = np.array([[0.0, 1.0], [1.0, 0.0]])
    >>> sample_states(jax.random.key(0), flip[1], flip, 5).tolist()
    [0, 1, 0, 1, 0]
    """
    check_whole(num_steps, "num_steps", 0)
    square = (len(initial), len(initial))
    if transition.shape not in (square, (num_steps, *square)):
        raise ValueError(
            f"transition has shape {transition.shape}, but it must have shape {square}, or "
            f"{(num_steps, *square)} for a matrix at each step."
        )
    rows = bucket(int(num_steps))
    block = min(rows, _BLOCK)
    rows += -rows % block
    if transition.ndim == 3:
        padded = pad_rows(namespace(transition).asarray(transition)[1:], rows, float_dtype())
        transition = padded.reshape(-1, block, *square)
    path = _simulate(key, initial, transition, rows // block, block, not tuning().cpu)
    return trim_rows(path, num_steps)


@compiled
def _simulate(
    key: PRNGKeyArray,
    initial: AnyArray,
    transition: AnyArray,
    num_blocks: int,
    block: int,
    parallel: bool,
) -> Int[Array, " T"]:
    initial, transition = jax.lax.stop_gradient((initial, transition))
    size = len(initial)
    depth = max(size - 1, 1).bit_length()
    varying = transition.ndim > 2
    fixed_forks = None if varying else _forks(transition, depth)
    seed = jax.random.bits(key, (2,), np.uint32)

    def run_block(state: Array, index: Array) -> tuple[Array, Array]:
        forks = _forks(transition[index], depth) if fixed_forks is None else fixed_forks
        draws = _uniform(seed, index + 1, block * depth).reshape(block, depth)

        def step(state: Array, t: Array) -> Array:
            return _descend(forks, t * size + state if varying else state, draws[t])

        steps = jnp.arange(block, dtype=np.int32)
        if not parallel:
            return jax.lax.scan(lambda state, t: (step(state, t), state), state, steps)
        # An accelerator takes each step from every state at once, and composes the maps.
        every_state = jnp.arange(size, dtype=np.int32)
        maps = jax.vmap(jax.vmap(step, (0, None)), (None, 0))(every_state, steps)
        path = jax.lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, 1), maps)[:, state]
        return path[-1], jnp.append(state, path[:-1])

    first = _descend(_forks(initial, depth), jnp.int32(0), _uniform(seed, jnp.int32(0), depth))
    return jax.lax.scan(run_block, first, jnp.arange(num_blocks))[1].ravel()


def _forks(laws: Float[AnyArray, "... K"], depth: int) -> Float[Array, "rows nodes"]:
    """A heap for each law: the rarer branch's chance, with a minus sign if that is the left."""
    mass = laws.reshape(-1, laws.shape[-1]).astype(float_dtype())
    mass = jnp.pad(mass, ((0, 0), (0, 2**depth - laws.shape[-1])))
    levels = []
    for _ in range(depth):
        left, right = mass[:, ::2], mass[:, 1::2]
        mass = left + right
        rarer = jnp.minimum(left, right) / jnp.where(mass > 0, mass, 1)
        levels.append(jnp.copysign(rarer, left - right))
    return jnp.concatenate(levels[::-1], axis=1)


def _descend(forks: Array, row: Int[Array, ""], draws: Float[Array, " depth"]) -> Int[Array, ""]:
    def branch(node: Array, draw: Array) -> tuple[Array, None]:
        fork = forks.at[row, node].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return 2 * node + 1 + ((draw < abs(fork)) ^ jnp.signbit(fork)), None

    # A loop, since XLA on the CPU compiles a scan into one kernel only while its body is tiny.
    return jax.lax.scan(branch, jnp.int32(0), draws)[0] - forks.shape[1]


def _uniform(seed: UInt32[Array, "2"], stream: Int[Array, ""], count: int) -> Array:
    """Uniform numbers from 64 random bits: JAX's own float32 draws are multiples of 1e-7."""
    counter = stream.astype(np.uint32), jnp.arange(count, dtype=np.uint32)
    high, low = (word.astype(float_dtype()) for word in threefry((seed[0], seed[1]), counter))
    return (high + low * 2.0**-32) * 2.0**-32
