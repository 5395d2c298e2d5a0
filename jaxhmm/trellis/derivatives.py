"""The trellis under JAX's transformations, differentiable to any order.

The log-likelihood is a cumulant generating function. Its gradient is the posterior's expected
counts, which is Fisher's identity, and smoothed probabilities are its gradient by the scores. So
their derivatives are products with its Hessian. That is symmetric, and both modes come down to
running the forward-backward pass in forward mode.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxhmm.core.records import replace
from jaxhmm.runtime.linear import LinearMap, apply_linear
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis import batches
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.kernels.backward import Halfway
from jaxhmm.trellis.kernels.forward import Forward
from jaxhmm.trellis.kernels.forward_backward import Smoothing
from jaxhmm.trellis.kernels.gradient import FirstHalf, Gradient
from jaxhmm.trellis.kernels.potentials import AbstractPotentials
from jaxhmm.trellis.kernels.solve import Solution


class Work(NamedTuple):
    """What to run. The same form holds its tangents, with `None` for all that stands still."""

    algorithm: Forward
    potentials: AbstractPotentials
    batch: Batch


class Results(NamedTuple):
    """The parts of a `Solution` that have derivatives."""

    total: Float[Array, ""] | None
    terms: Float[Array, " B"] | None
    sums: PyTree
    per_step: PyTree


class _Point(NamedTuple):
    """Where a derivative is taken, and by what."""

    work: Work
    gradient: Gradient
    by_weights: bool
    halfway: Halfway | None


def log_likelihood(potentials: AbstractPotentials, batch: Batch) -> Float[Array, "*B"]:
    """log p(y), for each sequence if the batch asks for terms."""
    solution = run(Work(Forward(), potentials, batch))
    return solution.total if solution.terms is None else solution.terms


@eqx.filter_custom_jvp
def run(work: Work) -> Solution:
    """`batches.run`, whose loops JAX could not differentiate in reverse."""
    solution, weights = batches.comparable(batches.run(*work)), work.batch.weights
    if weights is None:
        return solution
    # JAX needs a result to be mapped if its tangent is, and a mapped weight maps every tangent.
    total, terms = jax.tree.map(lambda x: x + 0 * weights.sum(), solution[:2])
    return solution._replace(total=total, terms=terms)


@run.def_jvp
def _run_jvp(primals: tuple[Work], tangents: tuple[Work]) -> tuple[Solution, Solution]:
    (work,), (moved,) = primals, tangents
    kind, moved = type(work.algorithm), _from_the_start(moved)
    gradient = _gradient_by(work, moved)
    if kind is Forward and not work.batch.each_step:
        # One number's gradient serves both modes.
        found = run(work._replace(algorithm=gradient))
        solution = found._replace(sums=(), per_step=())
        changes = Results(_inner_product(found, moved), None, (), ())
    elif kind in (Forward, FirstHalf, Gradient) or (kind is Smoothing and not _has_pairs(work)):
        solution = run(work._replace(algorithm=FirstHalf((), ())) if kind is Forward else work)
        point = _Point(work, gradient, moved.batch.weights is not None, solution.halfway)
        changes = apply_linear(_DERIVATIVE, point, moved, Results(*solution[:4]))
        solution = solution._replace(halfway=None) if kind is Forward else solution
    else:
        solution, changes = eqx.filter_jvp(_sequential, (work,), (moved,))
    return solution, Solution._make((*changes[:4], *_nothing(solution)[4:]))


def _push_forward(solve: Callable[[Work], Solution], point: _Point, moved: Work) -> Results:
    work = _from_the_start(point.work)
    if work.algorithm.pauses:
        work, moved = work._replace(algorithm=Forward()), moved._replace(algorithm=Forward())
    return eqx.filter_jvp(lambda work: Results(*solve(work)[:4]), (work,), (moved,))[1]


@compiled
def _pull_back(point: _Point, cotangents: Results) -> Work:
    """The gradient of Σ cotangents · results.

    The log-likelihoods' cotangents are weights on the sequences. Any others are a direction in
    which the gradient is differentiated, and the weights then move along with it.
    """
    (algorithm, potentials, batch), nothing = point.work, _nothing(_from_the_start(point.work))
    if not jax.tree.leaves(cotangents):
        return nothing
    dtype = jax.tree.leaves(cotangents)[0].dtype
    ones = jnp.ones(() if batch.lengths is None else batch.lengths.shape, dtype)
    given = jax.tree.leaves(cotangents[:2])
    weights = ones * sum(given) if given else None
    batch = replace(batch, each_step=point.by_weights and batch.lengths is not None, halfway=None)
    if not jax.tree.leaves(cotangents[2:]):
        batch = replace(batch, weights=weights, halfway=point.halfway, each_step=False)
        found, by_weights = run(Work(point.gradient, potentials, batch)), None
    else:
        d_potentials, d_rows = cotangents.sums, cotangents.per_step
        if isinstance(algorithm, Smoothing):
            d_potentials, d_rows = nothing.potentials, {"tilt": cotangents.per_step[0]}
            batch = _with_rows(batch, batch.steps.rows | {"tilt": jnp.zeros_like(d_rows["tilt"])})
        if weights is not None and batch.weights is None:
            batch = replace(batch, weights=ones)
        d_batch = _with_rows(_nothing(batch), _nothing(batch.steps.rows) | d_rows)
        direction = Work(point.gradient, d_potentials, replace(d_batch, weights=weights))
        _, found = eqx.filter_jvp(run, (Work(point.gradient, potentials, batch),), (direction,))
        by_weights = (
            (found.total if found.terms is None else found.terms) if point.by_weights else None
        )
    d_batch = _with_rows(nothing.batch, nothing.batch.steps.rows | found.per_step)
    return Work(nothing.algorithm, found.sums, replace(d_batch, weights=by_weights))


def _in_forward_mode(work: Work) -> Solution:
    """The solution by its own plan, whose loops JAX can differentiate in forward mode."""
    plan = dataclasses.replace(work.batch.plan, members_as_lanes=False)
    return batches.run(work.algorithm, work.potentials, replace(work.batch, plan=plan))


def _sequential(work: Work) -> Solution:
    """The same solution, by loops that JAX can differentiate in any way."""
    algorithm, potentials, batch = work
    batch = batches.in_one_lane(batch, potentials, True, batch.plan.ages)
    return batches.comparable(batches.run(algorithm, potentials, batch))


_DERIVATIVE = LinearMap(
    functools.partial(_push_forward, _in_forward_mode),
    _pull_back,
    functools.partial(_push_forward, _sequential),
)


def _gradient_by(work: Work, moved: Work) -> Gradient:
    """The gradient by all that has a tangent."""
    leaves = jax.tree.structure(work.potentials).flatten_up_to(moved.potentials)
    rows = (name for name, part in moved.batch.steps.rows.items() if part is not None)
    return Gradient(tuple(leaf is not None for leaf in leaves), tuple(rows))


def _inner_product(gradient: Solution, moved: Work) -> Float[Array, ""]:
    slopes = jax.tree.leaves((gradient.sums, gradient.per_step))
    tangents = jax.tree.leaves((moved.potentials, moved.batch.steps.rows))
    products = (jnp.sum(a * b) for a, b in zip(tangents, slopes, strict=True))
    return sum(products, jnp.zeros_like(gradient.total))


def _has_pairs(work: Work) -> bool:
    return cast(Smoothing, work.algorithm).pairs


def _from_the_start(work: Work) -> Work:
    return work._replace(batch=replace(work.batch, halfway=None))


def _with_rows(batch: Batch, rows: dict) -> Batch:
    return replace(batch, steps=replace(batch.steps, rows=rows))


def _nothing(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda _: None, tree)
