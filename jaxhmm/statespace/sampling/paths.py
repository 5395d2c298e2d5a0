"""Sampling the hidden path given the data."""

import os
from pathlib import Path
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.core.reader import keeps_labels
from jaxhmm.core.types import Series
from jaxhmm.core.windows import Windows
from jaxhmm.runtime import precision
from jaxhmm.runtime.arrays import float_dtype, is_traced
from jaxhmm.runtime.identity import program
from jaxhmm.runtime.loop import Loop
from jaxhmm.runtime.settings import entry_point
from jaxhmm.statespace.energy.conditioning import needs_float64
from jaxhmm.statespace.energy.problem import Problem
from jaxhmm.statespace.energy.window import Rows, Shared, WindowEnergy
from jaxhmm.statespace.model import StateSpaceModel
from jaxhmm.statespace.sampling.base import AbstractSampler, Measure, Survey, require_count
from jaxhmm.statespace.sampling.diagnostics import FEWEST_DRAWS, DrawCounts
from jaxhmm.statespace.sampling.draws import Draws
from jaxhmm.statespace.sampling.hamiltonian import BlockHMC
from jaxhmm.statespace.sampling.noise import Noise
from jaxhmm.statespace.sampling.planning import plan_chains, prepare, require_room, schedule_draws
from jaxhmm.statespace.sampling.run import ChainRunner, RunState
from jaxhmm.statespace.sampling.samples import Samples, collect_samples, report
from jaxhmm.statespace.sampling.start import blank_chain, find_mode, read_key, start_chains
from jaxhmm.statespace.sampling.store import Store
from jaxhmm.statespace.windows.driver import Driver
from jaxhmm.statespace.windows.plan import AUTOMATIC

_BURN_IN = 200
# Monte Carlo error hides more rounding than a solver's tolerance does.
_WELL_CONDITIONED = 1e4


@entry_point
@keeps_labels
def sample_paths(
    model: StateSpaceModel,
    y: Series,
    key: PRNGKeyArray,
    num_steps: int = 1000,
    *,
    sampler: AbstractSampler | None = None,
    burn_in: int | None = None,
    num_chains: int | None = None,
    keep: Draws | None = None,
    windows: Windows | None = AUTOMATIC,
    inputs: Series | None = None,
    init: "Series | Samples | None" = None,
    mesh: Mesh | None = None,
    memory: float | None = None,
    out: str | os.PathLike | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Samples:
    """Markov chain Monte Carlo on p(x | y) ∝ exp(-U(x)), streamed into running moments.

    Time and memory are linear in the length of the path. Noise depends only on the key, the chain,
    the iteration and the time, so windows and devices do not change the result. It works under
    `jit` and `vmap`.

    Args:
        model, y, inputs, windows, mesh, memory, checkpoint, progress: as for `map_path`.
        key: the source of randomness.
        num_steps: the iterations of each chain that count, after the burn-in.
        sampler: `BlockHMC()` by default, which is exact and tunes itself, or `ULA()`.
        burn_in: by default 200, but at most `num_steps` and at least a tenth of it.
        num_chains: 1 by default. All start from the same path.
        keep: `Draws(...)` to keep thinned paths, or a function of them.
        init: the path to start from, by default the MAP path. An earlier result carries on instead,
            with its sampler, its chains and its moments.
        out: a new folder. The results and the chains' state become memory maps of files in it.

    Returns:
        `Samples`, whose `mean` and `std` have shape (n, d). If the chains have not mixed,
        `converged` is false, and a plain call gives a `RuntimeWarning`.

    Raises:
        ValueError: if the data or an option does not fit the model or the memory, if the
            checkpoint is another run's, or if a chain diverges in a plain call.

    >>> import jax
    >>> from jaxhmm import dynamics, observations
    >>> model = StateSpaceModel(dynamics.LinearGaussian(0.9, 0.19), observations.Poisson())
    >>> samples = sample_paths(model, [0, 1, 3, 0, 2], jax.random.key(0), num_steps=4000)
    >>> print(f"{np.asarray(samples.mean)[2, 0]:.1f}", samples.converged)
    0.2 True
    """
    problem, earlier = model.problem(y, inputs), init if isinstance(init, Samples) else None
    problem.shared.require_density("sample_paths")
    given, before, num_chains = _read_settings(sampler, num_steps, burn_in, num_chains, earlier)
    if isinstance(init, Samples):
        problem.read_path(init.chains[0].x, "init")
    path = None if isinstance(init, Samples | None) else problem.read_path(init, "init")
    seeds = read_key(key, num_chains)
    traced = is_traced(problem, given, seeds, init)
    _check_outputs(keep, traced, mesh, bool(out or checkpoint))
    schedule, after = schedule_draws(before, num_steps, keep.every if keep else 1)

    def identity() -> tuple:
        code = _program(problem, given, keep, prepared=earlier is not None)
        settings = schedule, windows, memory, num_chains, getattr(mesh, "size", 1)
        return model, problem.shared, problem.rows, seeds, given, path, earlier, settings, code

    widened = not traced and needs_float64(model, problem, _WELL_CONDITIONED)
    with precision.float64(widened):
        problem = problem.joined(model.dynamics, model.observation) if widened else problem
        sampler = cast(AbstractSampler, precision.cast(given))
        draws = keep and keep.allocate(problem, num_chains, num_steps)
        if out is None:
            require_room(problem, sampler, num_chains, num_steps, mesh)
        host, mode = Loop(progress, checkpoint, identity), None
        store = Store(out, problem.steps, checkpoint is not None and Path(checkpoint).exists())
        if earlier is None:
            if path is None or sampler.needs_mode:
                room = {"mesh": mesh, "memory": memory, "out": store.scratch((problem.dim,))}
                mode = find_mode(model, problem, init=path, progress=progress, **room)
            sampler = prepare(sampler, problem, mode, mesh, memory)
        plan = plan_chains(sampler, problem, windows, mesh, memory, traced, bool(out))
        if earlier is None:
            blank = blank_chain(problem, sampler, plan.resident or num_steps >= FEWEST_DRAWS)
            sources = (blank._replace(x=mode if path is None else path),) * num_chains
        else:
            sources = earlier.chains
        driver, num_draws = Driver.of(problem, plan), num_steps // keep.every if keep else 0
        chains, sizes = start_chains(driver, store, sampler, sources, mode, num_draws)
        del mode, sources

        runner = ChainRunner(problem, driver, seeds, schedule, keep)
        state = RunState(np.int32(0 if earlier is None else schedule.first), sampler, chains, draws)
        state = runner.finish_traced(state) if traced else runner.finish(state, host)
        samples = collect_samples(runner, store, state, after, sizes)
    report(samples)
    return precision.on_host(samples) if widened else samples


def _check_outputs(keep: Draws | None, traced: bool, mesh: Mesh | None, files: bool) -> None:
    spread = getattr(mesh, "is_multi_process", False)
    if not isinstance(keep, Draws | None):
        raise ValueError(f"keep must be jaxhmm.Draws(every=..., function=...), not {keep!r}.")
    if (traced or spread) and files:
        raise ValueError("out and checkpoint serve one process, outside jit and vmap.")
    if spread and keep and keep.function is None:
        raise ValueError("No process holds a whole path: keep a summary, with Draws(function=...).")


def _program(
    problem: Problem, sampler: AbstractSampler, keep: Draws | None, prepared: bool
) -> tuple:
    """What identifies the user's functions: the model's, the sampler's step, and what is kept."""
    rows = problem.first_rows()
    x, seed = np.zeros((len(rows.position), problem.dim), float_dtype()), np.zeros(2, np.uint32)

    def one_step(
        sampler: AbstractSampler, shared: Shared, rows: Rows, x: Array, seed: Array
    ) -> tuple:
        window = WindowEnergy.whole(shared, rows)

        def largest(measure: Measure, args: PyTree) -> PyTree:
            return measure(window, x, args)

        if not prepared:
            sizes = problem.steps, problem.max_length, problem.dim
            sampler = sampler.prepared(Survey(*sizes, largest, readable=False))
        noise = Noise(seed, 0, window.times)
        return window.terms(x), sampler.step(window, x, sampler.init(window, x), noise, x[0, 0])

    def kept(seed: Array) -> PyTree:
        # Traced, so that the path is a broadcast in the text and not a constant.
        path = jnp.broadcast_to(seed[0].astype(x.dtype), (problem.steps, problem.dim))
        return keep and (keep.every * seed, keep.of(problem, path))

    return program(one_step, sampler, problem.shared, rows, x, seed), program(kept, seed)


def _read_settings(
    sampler: AbstractSampler | None,
    num_steps: int,
    burn_in: int | None,
    num_chains: int | None,
    earlier: Samples | None,
) -> tuple[AbstractSampler, DrawCounts, int]:
    require_count(num_steps, "num_steps", 1)
    if earlier is not None:
        if sampler is not None or burn_in or num_chains not in (None, len(earlier.chains)):
            raise ValueError(
                "init is an earlier result, which carries on as it was: leave out sampler, burn_in "
                "and num_chains. To start afresh from where it ended, pass its .last as init."
            )
        return earlier.sampler, earlier.counts, len(earlier.chains)
    if not isinstance(sampler, AbstractSampler | None):
        raise ValueError(f"sampler must be jaxhmm.BlockHMC() or jaxhmm.ULA(), not {sampler!r}.")
    burn_in = max(min(num_steps, _BURN_IN), num_steps // 10) if burn_in is None else burn_in
    num_chains = 1 if num_chains is None else num_chains
    require_count(burn_in, "burn_in", 0)
    require_count(num_chains, "num_chains", 1)
    return BlockHMC() if sampler is None else sampler, DrawCounts(int(burn_in)), int(num_chains)
