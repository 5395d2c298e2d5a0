"""Sums over the posterior, with no array for all the steps: EM's counts, and the gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.block import LIFT, Posterior, lift
from jaxhmm.trellis.driver import Algorithm, run
from jaxhmm.trellis.passes import FORWARD, posterior_pass
from jaxhmm.trellis.problem import AbstractScores, Columns, Steps, for_each_step
from jaxhmm.trellis.schedules import Schedule
from jaxhmm.trellis.seams import Yield


class Counts(NamedTuple):
    """Expected counts of first states and of moves (if the transition is constant), and more."""

    first: Float[Array, " K"]
    pairs: Any  # (K, K), or None
    statistics: PyTree


def counting(statistics: Callable[[Posterior], Yield], lifted: bool = False) -> Algorithm:
    """The algorithm that sums `Counts`, with whatever `statistics` finds in each block."""
    return Partial(posterior_pass, report=Partial(_count, statistics=statistics, lifted=lifted))


def _count(posterior: Posterior, statistics: Callable[[Posterior], Yield], lifted: bool) -> Yield:
    sums, per_step = statistics(posterior)
    pairs = None if posterior.block.model.varies else posterior.pair_counts(lifted)
    return Yield(Counts(posterior.first_counts(), pairs, sums), per_step)


def log_likelihood(
    model: AbstractScores, steps: Steps, schedule: Schedule, mesh: Mesh | None
) -> Float[Array, " B"]:
    """log p(y) for each padded sequence. Its derivative is an expectation, by Fisher's identity."""
    # One number's derivative serves both modes. Many need the weight that reverse mode gives each.
    differentiable = _one if len(steps.lengths) == 1 else _many
    return differentiable((model, steps), schedule=schedule, mesh=mesh)


def _value(problem: tuple, schedule: Schedule, mesh: Mesh | None) -> Float[Array, " B"]:
    return run(FORWARD, *problem, schedule=schedule, mesh=mesh).log_likelihood


_one = eqx.filter_custom_jvp(_value)
_many = eqx.filter_custom_vjp(_value)


@_one.def_jvp
def _one_jvp(primals: tuple, tangents: tuple, **options: Any) -> tuple[Array, Array]:
    (model, steps), (d_model, d_steps) = primals[0], tangents[0]
    d_rows = {name: tangent for name, tangent in d_steps.rows.items() if tangent is not None}
    value, gradient = value_and_gradient(model, steps, tuple(d_rows), **options)
    products = jax.tree.map(
        lambda tangent, slope: None if tangent is None else jnp.sum(tangent * slope),
        (d_model, d_rows),
        gradient,
        is_leaf=lambda leaf: leaf is None,
    )
    return value, sum(jax.tree.leaves(products), jnp.zeros_like(value))


@_many.def_fwd
def _many_forward(perturbed: Any, problem: tuple, **options: Any) -> tuple[Array, None]:
    return _value(problem, **options), None


@_many.def_bwd
def _many_backward(
    residuals: None, weights: Array, perturbed: Any, problem: tuple, **options: Any
) -> tuple:
    model, steps = problem
    wanted = tuple(name for name, moved in perturbed[1].rows.items() if moved)
    weights = for_each_step(weights, steps.lengths, steps.size)[:, None]
    weighted = Steps(steps.rows | {"weight": weights}, steps.lengths)
    _, (d_model, d_rows) = value_and_gradient(model, weighted, wanted, **options)
    return d_model, Steps({name: d_rows.get(name) for name in steps.rows}, None)  # pyright: ignore


def value_and_gradient(
    model: AbstractScores,
    steps: Steps,
    wanted: tuple[str, ...],
    schedule: Schedule,
    mesh: Mesh | None,
) -> tuple[Float[Array, " B"], tuple[AbstractScores, Columns]]:
    """The gradient by the model, and by the rows named in `wanted`."""
    algorithm = counting(Partial(_block_gradient, wanted=wanted), lifted=True)
    found = run(algorithm, model, steps, schedule, mesh)
    return found.log_likelihood, (_add_chain_gradient(model, found.sums), found.per_step)


def _block_gradient(posterior: Posterior, wanted: tuple[str, ...]) -> Yield:
    block = posterior.block
    varies = block.model.varies

    def scores(model: AbstractScores, moved: Columns) -> tuple:
        columns = block.columns | moved
        return model.log_likelihoods(columns), model.log_transition(columns) if varies else None

    _, pull_back = eqx.filter_vjp(scores, block.model, {n: block.columns[n] for n in wanted})
    return Yield(*pull_back((posterior.probs, posterior.pair_probs() if varies else None)))


@compiled
def _add_chain_gradient(model: AbstractScores, counts: Counts) -> AbstractScores:
    def scores(model: AbstractScores) -> tuple:
        return model.log_initial, None if model.varies else model.log_transition({})

    (_, log_matrix), pull_back = eqx.filter_vjp(scores, model)
    if log_matrix is None:
        return jax.tree.map(jnp.add, pull_back((counts.first, None))[0], counts.statistics)
    # A count too small for float32 stays lifted until it has been divided by its probability.
    lifts = lift(log_matrix)
    tiny = (lifts > 0) & (counts.pairs < 1)
    (common,) = pull_back((counts.first, jnp.where(tiny, 0, counts.pairs * jnp.exp(-lifts))))
    (rare,) = pull_back((0 * counts.first, jnp.where(tiny, counts.pairs, 0)))
    return jax.tree.map(
        lambda a, b, c: a + b * math.exp(-LIFT) + c, common, rare, counts.statistics
    )
