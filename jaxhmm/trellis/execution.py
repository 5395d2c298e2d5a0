"""Runs an algorithm on known data: as one program, or in chunks."""

import math

import jax.core
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxhmm.core.reader import Data
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import AnyArray, float_dtype
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches, chunks
from jaxhmm.trellis.ages import doubled, first_ages
from jaxhmm.trellis.kernels.forward import Filtering, Forward
from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.kernels.solve import Solution
from jaxhmm.trellis.model import AbstractTrellis
from jaxhmm.trellis.schedules import Schedule, Sequential

# A chain that forgets this share of its past at each step is sure to suit windows.
_MIXES_QUICKLY = 0.01


def execute(
    algorithm: Forward,
    model: AbstractTrellis,
    data: Data,
    schedule: Schedule = None,
    mesh: Mesh | None = None,
    entry: Float[AnyArray, " K"] | None = None,
) -> Solution:
    """The solution, whose rows may be padded. For many sequences, its terms are the sum of each."""
    ages = first_ages(model, data["y"].max_length)
    while True:
        solution = _execute(algorithm, model, data, schedule, mesh, entry, ages)
        if ages is None:
            return solution
        if not solution.outgrown:
            return solution._replace(ages=ages.counts[0])
        ages = doubled(ages)


def _execute(
    algorithm: Forward,
    model: AbstractTrellis,
    data: Data,
    schedule: Schedule,
    mesh: Mesh | None,
    entry: Float[AnyArray, " K"] | None,
    ages: Ages | None,
) -> Solution:
    size, many, cpu = len(data["y"].values), len(data["y"]) != 1, tuning().cpu and mesh is None
    # Nothing here is traced, but an enclosing `jit` would stage it all the same.
    with jax.core.eval_context():
        if size >= tuning().thread_steps:
            if cpu and schedule is None and ages is None and _remembers(model, data):
                schedule = Sequential()
            work = model, data, schedule, mesh, ages
            if chunks.count_threads(*work) > 1 or size > chunks.longest_chunk(*work):
                return chunks.Chunks(algorithm, *work, entry).run()
        batch = batches.prepare(model, data, schedule, mesh, "once", many and not cpu, entry, ages)
        if not cpu:
            return batches.run_known(algorithm, model, batch)
        # The host adds up the sequences, so that their number does not decide the program.
        layout = batch.plan.layout
        batch = replace(batch, each_step=many or layout.size == layout.steps)
        solution = batches.run_known(algorithm, model, batch)
    if not many:
        return solution._replace(terms=None)
    sums = chunks.sum_by_sequence(np.asarray(solution.terms)[:size], batches.find_starts(data))
    return solution._replace(terms=chunks.join_sums([sums], data))


def _remembers(model: AbstractTrellis, data: Data) -> bool:
    """Whether a filter depends on data that is further back than a lane is long.

    This only saves the time of trying windows. Seams are checked whatever it says.
    """
    y = data["y"]
    span = max(4 * math.isqrt(len(y.values)), tuning().chunk_overlap)
    if y.max_length < 2 * span or model.mixing_rate() > _MIXES_QUICKLY:
        return False
    lengths = np.asarray(y.lengths)
    stop = int(np.sum(lengths[: np.argmax(lengths)])) + y.max_length // 2

    def log_filter(steps: int) -> Float[np.ndarray, " K"]:
        piece = {
            name: Sequences.packed(np.asarray(part.values)[stop - steps : stop], np.array([steps]))
            for name, part in data.items()
        }
        uniform = np.full(model.num_states, -math.log(model.num_states), float_dtype())
        batch = batches.prepare(model, piece, Sequential(), None, "once", entry=uniform)
        return np.asarray(batches.run_known(Filtering(), model, batch).sums)

    return chunks.disagree(log_filter(span), log_filter(span * 3 // 4))
