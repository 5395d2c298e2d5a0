"""Gradient ascent with any optax optimiser, for any model."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.arrays import float_dtype
from jaxhmm.core.transforms import compiled
from jaxhmm.fitting import freedom
from jaxhmm.fitting.runs import BLOCK, History, Run, block_size

Objective = Callable[[Any, PyTree, PyTree], tuple[Float[Array, ""], PyTree]]
"""(model, data, carry) -> (log-likelihood, carry). The carry is a warm start for the next call."""

# An optimiser has settled when this many steps have stayed within the tolerance of each other.
_PATIENCE = 20
# It has stalled instead if the mean log-likelihood still has this slope, in natural steps.
_STEEP = 0.01


class Ascent(NamedTuple):
    """The best model that an ascent met, and its log-likelihood without the prior."""

    model: Any
    log_likelihood: float
    history: Float[np.ndarray, " steps+1"]
    converged: bool
    carry: PyTree
    stuck: bool = False  # the start has no finite value or gradient


class _Problem(eqx.Module):
    """The loss of a `point`: the free leaves, measured in natural steps."""

    objective: Objective
    log_prior: Callable | None
    fixed: PyTree
    units: PyTree
    size: Float[Array, ""]
    tol: Float[Array, ""]

    def model(self, point: PyTree) -> Any:
        return eqx.combine(jax.tree.map(jnp.multiply, point, self.units), self.fixed)

    def loss(self, point: PyTree, data: PyTree, carry: PyTree, batches: int = 1) -> tuple:
        model = self.model(point)
        log_likelihood, carry = self.objective(model, data, carry)
        value = batches * log_likelihood + (0 if self.log_prior is None else self.log_prior(model))
        return -value / self.size, (value, log_likelihood, carry)


class _State(NamedTuple):
    point: PyTree
    memory: optax.OptState
    carry: PyTree
    best: tuple[Array, Array, PyTree]  # the value, the log-likelihood and the point
    mark: Array
    idle: Array
    steps: Array
    converged: Array
    broken: Array


def ascend(
    objective: Objective,
    model: Any,
    data: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    max_steps: int,
    tol: float,
    size: int,
    carry: PyTree = None,
    frozen: frozenset[str] = frozenset(),
    log_prior: Callable | None = None,
    units: PyTree = None,
    shuffle: Array | None = None,
    progress: bool | None = None,
    checkpoint: Any = None,
) -> Ascent:
    """Maximises `objective` plus `log_prior`. The optimiser sees their mean over `size` steps.

    With a key to `shuffle` by, the leaves of `data` are stacks of minibatches, and a step is one
    pass over them.
    """
    real: Any = float_dtype().type
    zero, no = cast(Array, np.int32(0)), cast(Array, np.False_)
    free, fixed = freedom.split(model, frozen)
    units = freedom.units(model) if units is None else units
    units = jax.tree.map(
        lambda x, u: None if x is None else u, free, units, is_leaf=lambda x: x is None
    )
    # Powers of two, so that a parameter that does not move comes back exactly.
    units = jax.tree.map(lambda unit: 2 ** np.round(np.log2(unit)), units)
    point = jax.tree.map(lambda x, unit: np.asarray(x) / unit, free, units)
    problem = _Problem(objective, log_prior, fixed, units, real(max(size, 1)), real(tol))
    low = real(-np.inf)
    state = _State(
        point, _init(optimizer, point), carry, (low, low, point), low, zero, zero, no, no
    )

    identity = model, data, log_prior, shuffle, sorted(frozen), tol
    with Run("Fitting", max_steps + 1, progress, checkpoint, identity) as run:
        state, history = run.resume((state, History.empty(max_steps)))
        while history.room and not (state.converged or state.broken):
            count = min(block_size(4 * size), history.room)
            state, values = _advance(state, problem, data, optimizer, shuffle, np.int32(count))
            history = history.extended(np.asarray(values)[: int(state.steps) - history.size])
            run.reach(history.size, (state, history))
    if state.broken and history.size > 1:
        raise ValueError(
            f"The optimiser diverged: the log-likelihood or its gradient is not finite at step "
            f"{history.size - 1}. Lower its learning rate."
        )
    _, log_likelihood, point = jax.device_get(state.best)
    fitted = eqx.combine(jax.device_put(jax.tree.map(np.multiply, point, units)), fixed)
    summary = fitted, float(log_likelihood), history.values, bool(state.converged)
    return Ascent(*summary, state.carry, bool(state.broken))


@compiled
def _init(optimizer: optax.GradientTransformation, point: PyTree) -> optax.OptState:
    # Weakly typed entries would change type in the first step, and compile the loop twice.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer.init(point))


@compiled
def _advance(
    state: _State,
    problem: _Problem,
    data: PyTree,
    optimizer: optax.GradientTransformation,
    shuffle: Array | None,
    count: Array | np.int32,
) -> tuple[_State, Float[Array, " BLOCK"]]:
    """At most `count` steps, and the value before each."""
    optimizer = optax.with_extra_args_support(optimizer)

    def update(state: _State, data: PyTree, batches: int) -> tuple[_State, Array, Array, Array]:
        evaluate = jax.value_and_grad(problem.loss, has_aux=True)
        (loss, (value, log_likelihood, carry)), slope = evaluate(
            state.point, data, state.carry, batches
        )
        change, memory = optimizer.update(
            slope,
            state.memory,
            state.point,
            value=loss,  # pyright: ignore[reportCallIssue]
            grad=slope,  # pyright: ignore[reportCallIssue]
            value_fn=lambda point: problem.loss(point, data, carry, batches)[0],  # pyright: ignore
        )
        point = optax.apply_updates(state.point, change)
        steepness = optax.tree.norm(slope, ord="inf") if jax.tree.leaves(slope) else 0 * loss
        return (
            state._replace(point=point, memory=memory, carry=carry),
            value,
            log_likelihood,
            steepness,
        )

    def epoch(state: _State) -> tuple[_State, Array, Array, Array]:
        batches = len(jax.tree.leaves(data)[0])
        values, terms, _ = jax.lax.map(
            lambda x: problem.loss(state.point, x, state.carry, batches)[1], data
        )

        def visit(state: _State, index: Array) -> tuple[_State, None]:
            return update(state, jax.tree.map(lambda x: x[index], data), batches)[0], None

        order = jax.random.permutation(jax.random.fold_in(shuffle, state.steps), batches)  # pyright: ignore
        return jax.lax.scan(visit, state, order)[0], values.mean(), terms.sum(), 0 * values[0]

    def turn(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        old, values = carry
        new, value, log_likelihood, steepness = (
            update(old, data, 1) if shuffle is None else epoch(old)
        )
        better = (value > old.best[0]) | (old.steps == 0)
        best = optax.tree.where(better, (value, log_likelihood, old.point), old.best)
        band = jnp.maximum(_PATIENCE * problem.tol, 4 * jnp.finfo(value.dtype).eps)
        # Minibatches never come to rest, so there it is the best value that must.
        level = value if shuffle is None else best[0]
        moved = ~(jnp.abs(level - old.mark) <= band * jnp.maximum(jnp.abs(value), problem.size))
        idle = jnp.where(moved, 0, old.idle + 1)
        return new._replace(
            best=best,
            mark=jnp.where(moved, level, old.mark),
            idle=idle,
            steps=old.steps + 1,
            converged=(problem.tol > 0) & (idle >= _PATIENCE) & (steepness < _STEEP),
            broken=~jnp.isfinite(value + steepness),
        ), values.at[old.steps - state.steps].set(value)

    def going(carry: tuple[_State, Array]) -> Array:
        return (carry[0].steps < state.steps + count) & ~carry[0].converged & ~carry[0].broken

    return jax.lax.while_loop(going, turn, (state, jnp.zeros(BLOCK, state.mark.dtype)))
