"""The compiled loop of any optax optimiser, for any model."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.loop import MOST_STEPS_PER_VISIT
from jaxhmm.runtime.programs import compiled

Objective = Callable[[Any, PyTree, PyTree], tuple[Float[Array, ""], PyTree]]
"""(model, data, carry) -> (log-likelihood, carry). The carry is a warm start for the next call."""


class Loss(eqx.Module):
    """Minus the mean log posterior of a `point`: the free leaves, measured in natural steps."""

    objective: Objective
    log_prior: Callable | None
    fixed: PyTree
    units: PyTree
    size: Float[Array, ""]

    def model(self, point: PyTree) -> Any:
        return eqx.combine(jax.tree.map(lambda x, unit: x * unit, point, self.units), self.fixed)

    def __call__(self, point: PyTree, data: PyTree, carry: PyTree, batches: int = 1) -> tuple:
        model = self.model(point)
        log_likelihood, carry = self.objective(model, data, carry)
        value = batches * log_likelihood + (0 if self.log_prior is None else self.log_prior(model))
        return -value / self.size, (value, log_likelihood, carry)


class State(NamedTuple):
    """An optimiser under way. It is at rest once `idle` is long enough."""

    point: PyTree
    memory: optax.OptState
    carry: PyTree
    slope: PyTree  # of the loss, at the last point that was evaluated
    best: tuple[Array, Array, PyTree]  # the value, the log-likelihood and the point
    mark: Array  # the value when it last changed by more than the band
    idle: Array  # the steps since then
    steps: Array
    broken: Array  # whether the value or the slope is not finite

    @classmethod
    def at(cls, point: PyTree, memory: optax.OptState, carry: PyTree, steps: Any = 0) -> "State":
        low, zero, count = float_dtype().type(-np.inf), np.int32(0), np.int32(steps)
        fields: Any = (point, memory, carry, point, (low, low, point), low, zero, count, np.False_)
        return cls(*fields)


class Limits(NamedTuple):
    """At most `count` steps, and no more once `patience` have stayed within `band` nats.

    Unless `moving`, a step only evaluates the point.
    """

    count: Any
    band: Any
    patience: Any
    moving: Any = np.True_


@compiled
def initial_memory(optimizer: optax.GradientTransformation, point: PyTree) -> optax.OptState:
    # Weakly typed entries would change type in the first step, and compile the loop twice.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer.init(point))


@compiled
def advance(
    state: State,
    loss: Loss,
    data: PyTree,
    optimizer: optax.GradientTransformation,
    shuffle: Array | None,
    limits: Limits,
) -> tuple[State, Float[Array, " most"]]:
    """The state after some steps, and the value before each.

    With a key to `shuffle` by, the leaves of `data` are stacks of minibatches, and a step is one
    pass over them.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def update(state: State, data: PyTree, batches: int) -> tuple[State, tuple[Array, Array]]:
        evaluate = jax.value_and_grad(loss, has_aux=True)
        (mean, (*values, carry)), slope = evaluate(state.point, data, state.carry, batches)

        def move() -> tuple[PyTree, optax.OptState]:
            def value_fn(point: PyTree) -> Array:
                return loss(point, data, carry, batches)[0]

            extra = {"value": mean, "grad": slope, "value_fn": value_fn}
            change, memory = cast(Any, optimizer).update(slope, state.memory, state.point, **extra)
            return optax.apply_updates(state.point, change), memory

        point, memory = jax.lax.cond(limits.moving, move, lambda: state[:2])
        return state._replace(point=point, memory=memory, carry=carry, slope=slope), tuple(values)

    def epoch(state: State) -> tuple[State, tuple[Array, Array]]:
        batches = len(jax.tree.leaves(data)[0])
        values, terms, _ = jax.lax.map(
            lambda x: loss(state.point, x, state.carry, batches)[1], data
        )

        def visit(old: State, index: Array) -> tuple[State, None]:
            new = update(old, jax.tree.map(lambda x: x[index], data), batches)[0]
            return new._replace(slope=optax.tree.add_scale(old.slope, 1 / batches, new.slope)), None

        order = jax.random.permutation(jax.random.fold_in(shuffle, state.steps), batches)  # pyright: ignore
        state = state._replace(slope=optax.tree.zeros_like(state.slope))
        return jax.lax.scan(visit, state, order)[0], (values.mean(), terms.sum())

    def turn(carry: tuple[State, Array]) -> tuple[State, Array]:
        old, values = carry
        new, (value, log_likelihood) = update(old, data, 1) if shuffle is None else epoch(old)
        better = (value > old.best[0]) | (old.best[0] == -jnp.inf)
        best = optax.tree.where(better, (value, log_likelihood, old.point), old.best)
        rounding = 4 * jnp.finfo(value.dtype).eps * jnp.maximum(jnp.abs(value), loss.size)
        # Minibatches never come to rest, so there it is the best value that must.
        level = value if shuffle is None else best[0]
        moved = ~(jnp.abs(level - old.mark) <= jnp.maximum(limits.band, rounding))
        # Entry by entry, since a maximum over a large array can drop a NaN.
        finite = [jnp.isfinite(part).all() for part in (value, *jax.tree.leaves(new.slope))]
        return new._replace(
            best=best,
            mark=jnp.where(moved, level, old.mark),
            idle=jnp.where(moved, 0, old.idle + 1),
            steps=old.steps + 1,
            broken=~jnp.stack(finite).all(),
        ), values.at[old.steps - state.steps].set(value)

    def going(carry: tuple[State, Array]) -> Array:
        now = carry[0]
        return (now.steps < state.steps + limits.count) & (now.idle < limits.patience) & ~now.broken

    return jax.lax.while_loop(
        going, turn, (state, jnp.zeros(MOST_STEPS_PER_VISIT, state.mark.dtype))
    )
