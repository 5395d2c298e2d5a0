"""Sampling the hidden path given the data."""

import functools
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxhmm.core.windows import Windows
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype, is_traced, known
from jaxhmm.runtime.checkpoint import Checkpoint
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.problem import Problem, Rows, Shared
from jaxhmm.statespace.energy.window import Window
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.modes.path import map_path
from jaxhmm.statespace.sampling.base import AbstractSampler
from jaxhmm.statespace.sampling.conclusion import conclude
from jaxhmm.statespace.sampling.draws import Draws, require_count
from jaxhmm.statespace.sampling.hamiltonian import BlockHMC
from jaxhmm.statespace.sampling.noise import Noise
from jaxhmm.statespace.sampling.planning import lay_out, prepare, require_room, schedule
from jaxhmm.statespace.sampling.run import Run, State
from jaxhmm.statespace.sampling.samples import (
    FEWEST_DRAWS,
    Samples,
    Tally,
    report,
)
from jaxhmm.statespace.sampling.start import blank_chain, start
from jaxhmm.statespace.sampling.store import Store
from jaxhmm.statespace.windows.driver import Driver

_AUTOMATIC = Windows()
_BURN_IN = 200
# Monte Carlo error hides more rounding than a solver's tolerance does.
_WELL_CONDITIONED = 1e4


@entry_point
def sample_paths(
    model: StateSpaceModel,
    y: Any,
    key: PRNGKeyArray,
    num_steps: int = 1000,
    *,
    sampler: AbstractSampler | None = None,
    burn_in: int | None = None,
    num_chains: int | None = None,
    keep: Draws | None = None,
    windows: Windows | None = _AUTOMATIC,
    inputs: Any = None,
    init: Any = None,
    mesh: Mesh | None = None,
    memory: float | None = None,
    out: str | os.PathLike | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Samples:
    """Markov chain Monte Carlo on p(x | y) ∝ exp(-U(x)), streamed into running moments.

    Time and memory are linear in the length of the path. Noise depends only on the key, the chain,
    the iteration and the time, so windows and devices do not change the result. It works under
    `jit` and `vmap`. `inputs`, `mesh`, `memory`, `checkpoint` and `progress` are as for `map_path`.

    Args:
        num_steps: the iterations of each chain that count, after the burn-in.
        sampler: `BlockHMC()` by default, which is exact and tunes itself, or `ULA()`.
        burn_in: by default 200, but at most `num_steps` and at least a tenth of it.
        keep: `Draws(...)` to keep thinned paths, or a function of them.
        init: the path to start from, by default the MAP path. An earlier result carries on instead,
            with its sampler, its chains and its moments.
        out: a new folder. The results and the chains' state become memory maps of files in it.

    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Poisson())
    >>> samples = sample_paths(model, [0, 1, 3, 0, 2], jax.random.key(0), num_steps=4000)
    >>> print(f"{samples.mean[2, 0]:.1f}", samples.converged)
    0.2 True
    """
    problem, earlier = model.problem(y, inputs), init if isinstance(init, Samples) else None
    if not is_traced(key, sampler, init) and needs_float64(model, problem, _WELL_CONDITIONED):
        with precision.float64():
            samples = sample_paths(
                model, y, key, num_steps, sampler=precision.cast(sampler), burn_in=burn_in,
                num_chains=num_chains, keep=keep, windows=windows, inputs=inputs, init=init,
                mesh=mesh, memory=memory, out=out, checkpoint=checkpoint, progress=progress,
            )  # fmt: skip
        return precision.on_host(samples)
    sampler, before, num_chains = _read_settings(sampler, num_steps, burn_in, num_chains, earlier)
    init = None if earlier or init is None else problem.read_path(init, "init")
    if earlier is not None:
        problem.read_path(earlier.chains[0].x, "init")
    if not isinstance(keep, Draws | None):
        raise ValueError(f"keep must be jaxhmm.Draws(every=..., function=...), not {keep!r}.")
    seeds = read_key(key, num_chains)
    traced = is_traced(problem, sampler, seeds, init, earlier)
    spread = getattr(mesh, "is_multi_process", False)
    if (traced or spread) and (out or checkpoint):
        raise ValueError("out and checkpoint serve one process, outside jit and vmap.")
    if spread and keep and keep.function is None:
        raise ValueError("No process holds a whole path: keep a summary, with Draws(function=...).")
    draws = keep and keep.allocate(problem, num_chains, num_steps)
    if out is None:
        require_room(problem, sampler, num_chains, num_steps, mesh)
    times, after = schedule(before, num_steps, keep.every if keep else 1)
    file, mode = None, None
    if checkpoint is not None:
        run = (
            model,
            problem.shared,
            problem.rows,
            seeds,
            sampler,
            init,
            earlier,
            times,
            windows,
            memory,
        )
        code = _program(problem, sampler, keep, prepared=earlier is not None)
        file = Checkpoint(checkpoint, (*run, num_chains, getattr(mesh, "size", 1), code))
    store = Store(out, problem.steps, reuse=file is not None and file.found)

    if earlier is None:
        if init is None or sampler.needs_mode:
            room = {"mesh": mesh, "memory": memory, "out": store.scratch((problem.dim,))}
            mode = find_mode(model, y, inputs, init, progress=progress, **room)
        sampler = prepare(sampler, problem, mode, mesh, memory)
    driver = Driver(problem, lay_out(sampler, problem, windows, mesh, memory, traced, bool(out)))
    if earlier is None:
        blank = blank_chain(driver, sampler, driver.layout.resident or num_steps >= FEWEST_DRAWS)
        sources = (blank._replace(x=mode if init is None else init),) * num_chains
    else:
        sources = earlier.chains
    num_draws = num_steps // keep.every if keep else 0
    chains, strains = start(driver, store, sampler, sources, mode, num_draws)
    del mode, sources

    run = Run(driver, seeds, times, keep)
    state = State(np.int32(0 if earlier is None else times.first), sampler, chains, draws)
    state = run.finish_traced(state) if traced else run.finish(state, file, progress)
    samples = conclude(driver, store, state, after, strains, keep)
    report(samples)
    return samples


def _program(
    problem: Problem, sampler: AbstractSampler, keep: Draws | None, prepared: bool
) -> tuple:
    """What identifies the user's functions: the model's, the sampler's step, and what is kept."""
    rows = problem.first_rows()
    x, seed = np.zeros((len(rows.position), problem.dim), float_dtype()), np.zeros(2, np.uint32)

    def one_step(
        sampler: AbstractSampler, shared: Shared, rows: Rows, x: Array, seed: Array
    ) -> tuple:
        window = Window.whole(shared, rows)
        if not prepared:
            sampler = sampler.prepared(problem, lambda measure, args: measure(window, x, args))
        noise = Noise(seed, 0, window.times)
        return window.terms(x), sampler.step(window, x, sampler.init(window, x), noise, x[0, 0])

    def kept(seed: Array) -> Any:
        # Traced, so that the path is a broadcast in the text and not a constant.
        path = jnp.broadcast_to(seed[0].astype(x.dtype), (problem.steps, problem.dim))
        return keep and (keep.every * seed, keep.of(problem, path))

    return program(one_step, sampler, problem.shared, rows, x, seed), program(kept, seed)


def find_mode(model: StateSpaceModel, y: Any, inputs: Any, init: Any, **options: Any) -> Any:
    """The MAP path as one array. A chain need not start exactly there, so a miss is no news."""
    # Near enough that how the search was spread over devices hardly shows in the draws.
    tol = 1e-4 if float_dtype() == np.float32 else 1e-8
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "map_path stopped", RuntimeWarning)
        path = map_path(model, y, tol, inputs=inputs, init=init, **options).path
    return getattr(path, "values", path)


def _read_settings(
    sampler: Any, num_steps: Any, burn_in: Any, num_chains: Any, earlier: Samples | None
) -> tuple[AbstractSampler, Tally, int]:
    require_count(num_steps, "num_steps", 1)
    if earlier is not None:
        if sampler is not None or burn_in or num_chains not in (None, len(earlier.chains)):
            raise ValueError(
                "init is an earlier result, which carries on as it was: leave out sampler, burn_in "
                "and num_chains. To start afresh from where it ended, pass its .last as init."
            )
        return earlier.sampler, earlier.tally, len(earlier.chains)
    if not isinstance(sampler, AbstractSampler | None):
        raise ValueError(f"sampler must be jaxhmm.BlockHMC() or jaxhmm.ULA(), not {sampler!r}.")
    burn_in = max(min(num_steps, _BURN_IN), num_steps // 10) if burn_in is None else burn_in
    num_chains = 1 if num_chains is None else num_chains
    require_count(burn_in, "burn_in", 0)
    require_count(num_chains, "num_chains", 1)
    return BlockHMC() if sampler is None else sampler, Tally(int(burn_in)), int(num_chains)


def read_key(key: Any, chains: int) -> UInt32[Any, "chains 2"]:
    try:
        return known(_seeds(key, chains))
    except (TypeError, ValueError):
        raise ValueError(f"key must be one key, like jax.random.key(0), not {key!r}.") from None


@functools.partial(jax.jit, static_argnums=1)
def _seeds(key: PRNGKeyArray, chains: int) -> UInt32[Array, "chains 2"]:
    """Each chain's seed, which does not depend on how many there are."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(chains))
    return jax.vmap(lambda one: jax.random.bits(one, (2,), jnp.uint32))(keys)
