"""The state in which chains begin."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.statespace.algebra.matrices import Path, where_rows
from jaxhmm.statespace.energy.problem import Rows, Shared
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain
from jaxhmm.statespace.sampling.moments import Batches, Moments
from jaxhmm.statespace.sampling.store import Store
from jaxhmm.statespace.windows.driver import Driver


def blank_chain(driver: Driver, sampler: AbstractSampler, diagnosed: bool) -> Chain:
    """The shapes of a chain's arrays. Only their axes after time have meaning."""
    problem = driver.problem
    path, rows = _zeros(problem.dim), jax.tree.map(_two_rows, problem.rows)
    tuning = _tuning.eval_shape(sampler, problem.shared, rows, path)
    acceptance = _zeros(problem.dim if problem.separable else 1) if sampler.adjusted else None
    batches = Batches(path, path, path) if diagnosed else None
    return Chain(path, tuning, Moments(path, path), batches, acceptance)


def start(
    driver: Driver,
    store: Store,
    sampler: AbstractSampler,
    sources: tuple[Chain, ...],
    mode: AnyArray | None,
    num_draws: int,
) -> tuple[tuple[Chain, ...], tuple]:
    """The chains where the driver wants them, tuned at any `mode`, and the strain of each."""
    dim, extra = driver.problem.dim, {}
    if not driver.layout.cut.frozen:
        extra = {"beyond": _zeros(dim), "draws": _zeros(num_draws, dim) if num_draws else None}
    placed = (
        store.place(driver, f"chain{i}", one._replace(**extra)) for i, one in enumerate(sources)
    )
    chains, strains = zip(*(_tuned(driver, sampler, chain, mode) for chain in placed), strict=True)
    return chains, strains


def _tuned(
    driver: Driver, sampler: AbstractSampler, chain: Chain, mode: AnyArray | None
) -> tuple[Chain, Any]:
    if chain.tuning is None or mode is None:
        return chain, driver.sweep(_strain, chain.x, cut=narrowest(driver))[1].max
    mode = driver.place(mode) if driver.layout.resident else jax.device_get(mode)
    state = (chain.tuning, chain.x, mode)
    (tuning, *_), totals = driver.sweep(_tune, state, sampler, cut=narrowest(driver))
    return chain._replace(tuning=tuning), totals.max


def strain(window: Window, x: Path, stiffness: Array) -> Float[Array, ""]:
    """The largest squared gradient in units of the curvature: some tens at a typical path."""
    ratio = window.gradient(x) ** 2 / stiffness
    return jnp.max(where_rows(window.core, jnp.where(jnp.isnan(ratio + 0 * x), jnp.inf, ratio)))


def narrowest(driver: Driver) -> Any:
    """Windows that see one neighbour on each side, which is all that a gradient needs."""
    return driver.layout.cut._replace(overlap=0, frozen=True)


def _strain(window: Window, x: Path, args: None, index: Array) -> tuple[None, Array]:
    return None, strain(window, x, window.stiffness(x))


def _tune(window: Window, state: tuple, sampler: Any, index: Array) -> tuple[tuple, Array]:
    _, x, mode = state
    return (sampler.init(window, mode), None, None), strain(window, x, window.stiffness(x))


@jax.jit
def _tuning(sampler: AbstractSampler, shared: Shared, rows: Rows, mode: Path) -> PyTree:
    return sampler.init(Window.whole(shared, rows), mode)


def _zeros(*shape: int) -> Any:
    return jax.ShapeDtypeStruct((2, *shape), float_dtype())


def _two_rows(part: AnyArray) -> Any:
    return jax.ShapeDtypeStruct((2, *part.shape[1:]), jax.dtypes.canonicalize_dtype(part.dtype))
