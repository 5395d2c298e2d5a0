"""The compiled loop of any optax optimiser, for any model."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxhmm.core.types import Optimizer, with_extra_arguments
from jaxhmm.fitting.parameterisation import Parameterisation
from jaxhmm.runtime.arrays import float_dtype
from jaxhmm.runtime.loop import MOST_STEPS_PER_VISIT

Objective = Callable[[PyTree, PyTree, PyTree], tuple[Float[Array, ""], PyTree]]
"""(model, data, carry) -> (log-likelihood, carry). The carry is a warm start for the next call."""


class Loss(eqx.Module):
    """Minus the mean log posterior of a `point`: the free leaves, measured in natural steps."""

    objective: Objective
    log_prior: Callable | None
    form: Parameterisation
    fixed: PyTree
    units: PyTree
    size: Float[Array, ""]

    def params(self, point: PyTree) -> PyTree:
        return eqx.combine(jax.tree.map(lambda x, unit: x * unit, point, self.units), self.fixed)

    def __call__(self, point: PyTree, data: PyTree, carry: PyTree, batches: int = 1) -> tuple:
        model = self.form(self.params(point))
        log_likelihood, carry = self.objective(model, data, carry)
        value = batches * log_likelihood + (0 if self.log_prior is None else self.log_prior(model))
        return -value / self.size, (value, log_likelihood, carry)


class OptimiserState(NamedTuple):
    """An optimiser under way. It is at rest once `idle` is long enough."""

    point: PyTree
    opt_state: PyTree
    carry: PyTree
    slope: PyTree  # of the loss, at the last point that was evaluated
    best: tuple[Array, Array, PyTree]  # the value, the log-likelihood and the point
    level: Array  # the value when it last changed by more than the band
    idle: Array  # the steps since then
    steps: Array
    broken: Array  # whether the value or the slope is not finite

    @classmethod
    def at(
        cls, point: PyTree, opt_state: PyTree, carry: PyTree, steps: Array | int = 0
    ) -> "OptimiserState":
        low, zero, count = float_dtype().type(-np.inf), np.int32(0), np.int32(steps)
        fields: tuple = (
            point,
            opt_state,
            carry,
            point,
            (low, low, point),
            low,
            zero,
            count,
            np.False_,
        )
        return cls(*fields)


class StepLimits(NamedTuple):
    """At most `count` steps, and no more once `patience` have stayed within `band` nats.

    Unless `moving`, a step only evaluates the point.
    """

    count: Int[ArrayLike, ""]
    band: Float[ArrayLike, ""]
    patience: Int[ArrayLike, ""]
    moving: Bool[ArrayLike, ""] = np.True_


def initial_state(optimizer: Optimizer, point: PyTree) -> PyTree:
    # Weakly typed entries would change type in the first step, and compile the loop twice.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer.init(point))


def advance(
    state: OptimiserState,
    loss: Loss,
    data: PyTree,
    optimizer: Optimizer,
    shuffle: Array | None,
    limits: StepLimits,
    most: int = MOST_STEPS_PER_VISIT,
) -> tuple[OptimiserState, Float[Array, " most"]]:
    """The state after some steps, and the value before each.

    With a key to `shuffle` by, the leaves of `data` are stacks of minibatches, and a step is one
    pass over them.
    """
    import optax

    optimizer = with_extra_arguments(optimizer)

    def update(
        state: OptimiserState, data: PyTree, batches: int
    ) -> tuple[OptimiserState, tuple[Array, Array]]:
        evaluate = jax.value_and_grad(loss, has_aux=True)
        (mean, (*values, carry)), slope = evaluate(state.point, data, state.carry, batches)

        def move() -> tuple[PyTree, PyTree]:
            def value_fn(point: PyTree) -> Array:
                return loss(point, data, carry, batches)[0]

            extra = {"value": mean, "grad": slope, "value_fn": value_fn}
            change, opt_state = optimizer.update(slope, state.opt_state, state.point, **extra)
            return optax.apply_updates(state.point, change), opt_state

        point, opt_state = jax.lax.cond(limits.moving, move, lambda: state[:2])
        return state._replace(point=point, opt_state=opt_state, carry=carry, slope=slope), tuple(
            values
        )

    def epoch(state: OptimiserState) -> tuple[OptimiserState, tuple[Array, Array]]:
        batches = len(jax.tree.leaves(data)[0])
        values, terms, _ = jax.lax.map(
            lambda x: loss(state.point, x, state.carry, batches)[1], data
        )

        def visit(old: OptimiserState, index: Array) -> tuple[OptimiserState, None]:
            new = update(old, jax.tree.map(lambda x: x[index], data), batches)[0]
            return new._replace(slope=optax.tree.add_scale(old.slope, 1 / batches, new.slope)), None

        order = jax.random.permutation(jax.random.fold_in(shuffle, state.steps), batches)  # pyright: ignore
        state = state._replace(slope=optax.tree.zeros_like(state.slope))
        return jax.lax.scan(visit, state, order)[0], (values.mean(), terms.sum())

    def turn(carry: tuple[OptimiserState, Array]) -> tuple[OptimiserState, Array]:
        old, values = carry
        new, (value, log_likelihood) = update(old, data, 1) if shuffle is None else epoch(old)
        better = (value > old.best[0]) | (old.best[0] == -jnp.inf)
        best = optax.tree.where(better, (value, log_likelihood, old.point), old.best)
        rounding = 4 * jnp.finfo(value.dtype).eps * jnp.maximum(jnp.abs(value), loss.size)
        # Minibatches never come to rest, so there it is the best value that must.
        now = value if shuffle is None else best[0]
        moved = ~(jnp.abs(now - old.level) <= jnp.maximum(limits.band, rounding))
        # Entry by entry, since a maximum over a large array can drop a NaN.
        finite = [jnp.isfinite(part).all() for part in (value, *jax.tree.leaves(new.slope))]
        return new._replace(
            best=best,
            level=jnp.where(moved, now, old.level),
            idle=jnp.where(moved, 0, old.idle + 1),
            steps=old.steps + 1,
            broken=~jnp.stack(finite).all(),
        ), values.at[old.steps - state.steps].set(value)

    def going(carry: tuple[OptimiserState, Array]) -> Array:
        now = carry[0]
        return (now.steps < state.steps + limits.count) & (now.idle < limits.patience) & ~now.broken

    return jax.lax.while_loop(going, turn, (state, jnp.zeros(most, state.level.dtype)))
