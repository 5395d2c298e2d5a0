"""Runs Baum-Welch on one data set: in a compiled loop, or chunk by chunk if it is too long."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.sequences import Sequences
from jaxhmm.hmm.baum_welch import E_STEP, Climb, Rules, step, trial_model
from jaxhmm.runtime.devices import flatten_mesh
from jaxhmm.runtime.programs import compiled
from jaxhmm.trellis.driver import attempt, candidates, futile, marked_rows
from jaxhmm.trellis.passes import Plan
from jaxhmm.trellis.problem import Steps, pad_steps
from jaxhmm.trellis.schedules import Schedule
from jaxhmm.trellis.streaming import Stream

_MOST_STEPS = 256
# The steps times states from which threads gain more than a visit to the host at each step costs.
_THREADED_WORK = 2**20


class Climber:
    """The data of a fit, read once, and the rules that its climbs follow."""

    def __init__(
        self, rules: Rules, data: dict[str, Sequences], schedule: Schedule, mesh: Mesh | None
    ) -> None:
        self.rules, self.mesh, self.data = rules, flatten_mesh(mesh), data
        size = rules.template.num_states
        # Roughly, the numbers that one step handles.
        self.work = len(data["y"].values) * size * (1 + size // 16)
        self._stream = functools.partial(Stream, data=data, schedule=schedule, mesh=self.mesh)
        self._steps = None
        stream = self._stream(rules.template.scores)
        if stream.rounds == 1 and (stream.threads == 1 or stream.size * size < _THREADED_WORK):
            padded = pad_steps(data, self.mesh)
            self._steps = jax.device_put(padded) if mesh is None else padded
            self._plans = candidates(rules.template.scores, self._steps, schedule, self.mesh)

    def advance(self, climb: Climb, count: int) -> tuple[Climb, Float[np.ndarray, " steps"]]:
        """From one to `count` more steps, and the best value after each."""
        if self._steps is None:
            hmm = _trial_model(climb, self.rules)
            found = self._stream(hmm.scores).run(E_STEP)
            climb = jax.device_get(_step(climb, self.rules, hmm, found.total, found.sums))
            return climb, np.reshape(climb.value, 1)
        history, seen, left = [], np.zeros(2, bool), min(count, _MOST_STEPS)
        for plan in self._plans:
            if futile(plan, seen):
                continue
            advance = _ADVANCE[plan.one_core]
            results = advance(climb, self.rules, self._steps, np.int32(left), plan, self.mesh)
            climb, values, done, faults = jax.tree.map(np.asarray, results)
            history.append(values[:done])
            if not faults.any():
                break
            seen, left = seen | faults, left - done
        return climb, np.concatenate(history)


_trial_model, _step = compiled(trial_model), compiled(step)


def _advance(
    climb: Climb, rules: Rules, steps: Steps, count: Any, plan: Plan, mesh: Mesh | None
) -> tuple[Climb, Float[Array, " most"], Int[Array, ""], Bool[Array, " 2"]]:
    """Steps by one plan, until it fails. Its fallbacks are compiled only if they are needed."""
    layout, fetch = plan.layout, None
    if not layout.spread:
        fetch = layout.rereader(marked_rows(rules.template.scores, steps, layout.size))

    def going(carry: tuple) -> Bool[Array, ""]:
        climb, _, done, faults = carry
        return (done < count) & ~(climb.converged | climb.failed | faults.any())

    def turn(carry: tuple) -> tuple:
        old, values, done, _ = carry
        hmm = trial_model(old, rules)
        found, faults = attempt(E_STEP, hmm.scores, steps, plan, mesh, fetch)
        new = step(old, rules, hmm, found.total, found.sums)
        new = jax.tree.map(functools.partial(jnp.where, faults.any()), old, new)
        return new, values.at[done].set(new.value), done + ~faults.any(), faults

    values = jnp.zeros(_MOST_STEPS, climb.value.dtype)
    return jax.lax.while_loop(going, turn, (climb, values, 0 * count, jnp.zeros(2, bool)))


_ADVANCE = {one_core: compiled(_advance, one_core) for one_core in (False, True)}
