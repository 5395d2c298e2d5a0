"""The trellis under JAX's transformations, differentiable to any order."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.records import replace
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.kernels.forward import Forward
from jaxhmm.trellis.kernels.gradient import Gradient
from jaxhmm.trellis.kernels.potentials import AbstractPotentials
from jaxhmm.trellis.kernels.segments import for_each_step
from jaxhmm.trellis.kernels.solve import Solution
from jaxhmm.trellis.planning import differentiable_plan

Chain = tuple[AbstractPotentials, Batch]


@eqx.filter_custom_jvp
def run(work: tuple[Forward, AbstractPotentials, Batch]) -> Solution:
    """`batches.run`. Its loops have no reverse mode, so derivatives take another plan."""
    return _comparable(batches.run(*work))


@run.def_jvp
def _run_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    def differentiable(work: tuple[Forward, AbstractPotentials, Batch]) -> Solution:
        algorithm, potentials, batch = work
        steps, states = len(batch.steps.rows["y"]), potentials.num_states
        width = states ** (1 + potentials.varies)
        plan, steps = (
            differentiable_plan(steps, states, width, tuning()),
            replace(batch.steps, blocks=None),
        )
        batch = replace(batch, steps=steps, plan=plan, mesh=None)
        return _comparable(batches.run(algorithm, potentials, batch))

    return eqx.filter_jvp(differentiable, primals, tangents)


def _comparable(solution: Solution) -> Solution:
    """With the same fields under every plan."""
    error = solution.seam_error
    error = jnp.zeros_like(solution.total) if error is None else error
    return solution._replace(seam_error=error, in_turn=None)


def log_likelihood(potentials: AbstractPotentials, batch: Batch) -> Float[Array, "*B"]:
    """log p(y), for each sequence if the batch has lengths. Its derivative is Fisher's identity."""
    # One number's derivative serves both modes. Many need the weight that reverse mode gives each.
    return (_total if batch.lengths is None else _by_sequence)((potentials, batch))


@eqx.filter_custom_jvp
def _total(chain: Chain) -> Float[Array, ""]:
    return run((Forward(), *chain)).total


@_total.def_jvp
def _total_jvp(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    d_potentials, d_batch = tangents[0]
    d_rows = {name: rows for name, rows in d_batch.steps.rows.items() if rows is not None}
    solution = run((Gradient(tuple(d_rows)), *primals[0]))
    products = jax.tree.map(
        lambda tangent, slope: None if tangent is None else jnp.sum(tangent * slope),
        (d_potentials, d_rows),
        (solution.sums, solution.per_step),
        is_leaf=lambda leaf: leaf is None,
    )
    return solution.total, sum(jax.tree.leaves(products), jnp.zeros_like(solution.total))


@eqx.filter_custom_vjp
def _by_sequence(chain: Chain) -> Float[Array, " B"]:
    return run((Forward(), *chain)).terms


@_by_sequence.def_fwd
def _by_sequence_forward(perturbed: Chain, chain: Chain) -> tuple[Float[Array, " B"], None]:
    return run((Forward(), *chain)).terms, None


@_by_sequence.def_bwd
def _by_sequence_backward(
    residuals: None, weights: Float[Array, " B"], perturbed: Chain, chain: Chain
) -> PyTree:
    potentials, batch = chain
    rows = batch.steps.rows
    assert batch.lengths is not None
    wanted = tuple(name for name, moved in perturbed[1].steps.rows.items() if moved)
    weights = for_each_step(weights, batch.lengths, len(rows["y"]))[:, None]
    weighted = replace(batch, steps=replace(batch.steps, rows=rows | {"weight": weights}))
    solution = run((Gradient(wanted), potentials, weighted))
    d_batch = jax.tree.map(lambda _: None, batch)
    d_rows = {name: solution.per_step.get(name) for name in rows}
    return solution.sums, replace(d_batch, steps=replace(d_batch.steps, rows=d_rows))
