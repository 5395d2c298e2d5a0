"""Decides how data meets the driver: whole, or in chunks that bound memory and use every core."""

import math
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.buckets import bucket
from jaxhmm.runtime.devices import count_devices, on_cpu
from jaxhmm.runtime.executor import available_cores
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis import driver
from jaxhmm.trellis.chunks import Chunks
from jaxhmm.trellis.driver import Algorithm, Found
from jaxhmm.trellis.problem import AbstractScores, pad_steps
from jaxhmm.trellis.schedules import Associative, Schedule, Sequential

# The most numbers of the data in one device's chunk.
CHUNK_NUMBERS = {"cpu": 2**22, "accelerator": 2**27}
# The fewest steps, and the fewest steps times states, that repay a thread.
THREAD_STEPS, THREAD_WORK = 2**14, 2**18
# The steps in which a chain that mixes quickly forgets.
OVERLAP = 512


class Stream:
    """A model, and aligned sequences that may lie in a memory map.

    With an `entry`, row 0 is blank and stands for earlier data, whose last log filter that is.
    """

    def __init__(
        self,
        model: AbstractScores,
        data: dict[str, Sequences],
        schedule: Schedule,
        mesh: Mesh | None,
        entry: Float[Array, " K"] | None = None,
    ) -> None:
        self.model, self.data, self.schedule, self.mesh = model, data, schedule, mesh
        self.entry, self.size = entry, len(data["y"].values)
        self.traced = is_traced(model, data, entry)
        # Long work on the CPU is arranged here, unless the caller has arranged it.
        self._free = self.size >= THREAD_STEPS and schedule is None and mesh is None and on_cpu()

    @property
    def threads(self) -> int:
        """XLA runs a loop on one core, so the default schedule gives each core a chunk."""
        if not self._free:
            return 1
        worth = min(self.size // THREAD_STEPS, self.size * self.model.num_states // THREAD_WORK)
        return max(1, min(worth, available_cores()))

    @property
    def rounds(self) -> int:
        """The chunks that each thread must take, to keep within memory."""
        width = sum(math.prod(part.values.shape[1:]) for part in self.data.values())
        most = CHUNK_NUMBERS["cpu" if on_cpu() else "accelerator"] * count_devices(self.mesh)
        if isinstance(self.schedule, Associative):
            return 1
        return max(1, math.ceil(self.size * max(width, 4) / (most * self.threads)))

    def run(self, algorithm: Any, maximise: bool = False) -> Found:
        if self.traced or is_traced(algorithm):
            steps = pad_steps(self.data, self.mesh, self.entry)
            return driver.run(algorithm, self.model, steps, self.schedule, self.mesh, maximise)
        # Nothing here is traced, but an enclosing `jit` would stage it all the same.
        with jax.core.eval_context():
            if not self._free and self.rounds == 1:
                return self._whole(algorithm, self.schedule, maximise)
            return self._long(algorithm, maximise)

    def _long(self, algorithm: Algorithm, maximise: bool) -> Found:
        schedule, threads, rounds = self.schedule, self.threads, self.rounds
        problem = algorithm, self.model, self.data, self.mesh, maximise, self.entry
        chunks = Chunks(*problem, count=min(threads * rounds, self.size))
        overlap = self._memory(chunks) if self._free else OVERLAP
        if overlap is None:
            schedule, overlap = Sequential(), 0
        if threads * rounds > 1 and (found := chunks.side_by_side(schedule, threads, overlap)):
            return found
        return (
            chunks.in_turn(schedule) if rounds > 1 else self._whole(algorithm, schedule, maximise)
        )

    def _memory(self, chunks: Chunks) -> int | None:
        """The steps in which the chain seems to forget, or None if a window is too short for that.

        This only saves time: seams are checked whatever it says.
        """
        y = self.data["y"]
        span = bucket(4 * math.isqrt(self.size), OVERLAP)
        if y.max_length < 2 * span:
            return OVERLAP
        if not self.model.varies and float(mixing_rate(self.model)) > 0.01:
            return OVERLAP
        middle = int(np.sum(y.lengths[: np.argmax(y.lengths)])) + y.max_length // 2
        return span if chunks.forgets(middle, span) else None

    def _whole(self, algorithm: Algorithm, schedule: Schedule, maximise: bool) -> Found:
        steps = pad_steps(self.data, self.mesh, self.entry)
        return driver.first_sound(algorithm, self.model, steps, schedule, self.mesh, maximise)


@compiled
def mixing_rate(model: AbstractScores) -> Float[Array, ""]:
    """Doeblin's coefficient: the share of each move that does not depend on where it starts."""
    return jnp.sum(jnp.exp(jnp.min(model.log_transition({}), 0)))
