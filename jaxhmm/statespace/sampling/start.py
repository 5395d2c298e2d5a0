"""The state in which chains begin."""

import jax
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from jaxhmm.core.iterate import Scalar, Status
from jaxhmm.runtime.arrays import AnyArray, float_dtype, is_traced, known
from jaxhmm.runtime.programs import compiled_for
from jaxhmm.statespace.algebra.matrices import Path
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.problem import Problem, values_of
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.path import find_path, first_sweep, read_request
from jaxhmm.statespace.modes.result import reported
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.chain import Chain
from jaxhmm.statespace.sampling.diagnostics import gradient_size
from jaxhmm.statespace.sampling.moments import Batches, Moments
from jaxhmm.statespace.sampling.noise import chain_seeds
from jaxhmm.statespace.sampling.store import Store
from jaxhmm.statespace.windows.driver import Driver


def read_key(key: Array, chains: int) -> UInt32[AnyArray, "chains 2"]:
    try:
        return known(compiled_for(chain_seeds, chains)(key, chains))
    except (TypeError, ValueError):
        raise ValueError(f"key must be one key, like jax.random.key(0), not {key!r}.") from None


def find_mode(model: StateSpaceModel, problem: Problem, **options: object) -> AnyArray:
    """The MAP path, with `options` as for `map_path`. A chain need not start exactly there."""
    # Near enough that how the search was spread over devices hardly shows in the draws.
    tol = 1e-4 if float_dtype() == np.float32 else 1e-8
    request = read_request(problem, tol, None)._replace(**options)
    if not needs_float64(model, problem):
        # With no seams to mend, Newton's own test of convergence is enough.
        path = first_sweep(problem, request, whole=True)
        if path is not None and (is_traced(path) or np.isfinite(path).all()):
            return path
    result = find_path(model, problem, request)
    if not is_traced(result.status) and result.status == Status.DIVERGED:
        reported(result, tol)
    return values_of(result.path)


def blank_chain(problem: Problem, sampler: AbstractSampler, diagnosed: bool) -> Chain:
    """The shapes of a chain's arrays. Only their axes after time have meaning."""

    def two_rows(part: AnyArray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, *part.shape[1:]), jax.dtypes.canonicalize_dtype(part.dtype))

    path, rows = _zeros(problem.dim), jax.tree.map(two_rows, problem.rows)
    adaptation = jax.eval_shape(_first_adaptation, sampler, problem.shared, rows, path)
    acceptance = _zeros(problem.dim if problem.shared.separable else 1)
    batches = Batches(path, path, path) if diagnosed else None
    moments = Moments(path, path)
    return Chain(path, adaptation, moments, batches, acceptance if sampler.adjusted else None)


def start_chains(
    driver: Driver,
    store: Store,
    sampler: AbstractSampler,
    sources: tuple[Chain, ...],
    mode: AnyArray | None,
    num_draws: int,
) -> tuple[tuple[Chain, ...], list[Scalar]]:
    """The chains where the driver wants them, adapted at any `mode`, and their `gradient_size`."""
    dim, extra, chains, sizes = driver.shared.prior.dim, {}, [], []
    if not driver.plan.cut.frozen:
        extra = {"beyond": _zeros(dim), "draws": _zeros(num_draws, dim) if num_draws else None}
    if mode is not None and sources[0].adaptation is not None:
        mode = driver.place(mode) if driver.plan.resident else jax.device_get(mode)
    else:
        mode = None
    for index, source in enumerate(sources):
        chain = store.place(driver, f"chain{index}", source._replace(**extra))
        state = None if mode is None else chain.adaptation, chain.x, mode
        (adaptation, *_), totals = driver.sweep(_begin, state, sampler, cut=driver.plan.narrowest)
        chains.append(chain if mode is None else chain._replace(adaptation=adaptation))
        sizes.append(totals.max)
    return tuple(chains), sizes


def _begin(
    window: WindowEnergy, state: tuple, sampler: AbstractSampler, index: Array
) -> tuple[tuple, Array]:
    _, x, mode = state
    adaptation = None if mode is None else sampler.init(window, mode)
    return (adaptation, None, None), gradient_size(window, x, window.stiffness(x))


def _first_adaptation(sampler: AbstractSampler, shared: Shared, rows: Rows, mode: Path) -> PyTree:
    return sampler.init(WindowEnergy.whole(shared, rows), mode)


def _zeros(*shape: int) -> PyTree:
    return jax.ShapeDtypeStruct((2, *shape), float_dtype())
