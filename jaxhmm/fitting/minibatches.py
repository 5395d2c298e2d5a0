"""Sequences dealt into minibatches."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxhmm.core.checks import check_whole
from jaxhmm.core.sequences import Sequences
from jaxhmm.fitting.task import Task
from jaxhmm.runtime.tuning import tuning
from jaxhmm.trellis import batches
from jaxhmm.trellis.batches import Batch
from jaxhmm.trellis.kernels.plan import Ages
from jaxhmm.trellis.planning import choose_plan


def minibatches(task: Task, size: int, key: PRNGKeyArray, ages: Ages | None) -> Batch:
    """A stack of batches, each of at most `size` sequences, and all of about the same length."""
    check_whole(size, "batch_size", 1)
    lengths = np.asarray(task.data["y"].lengths)
    count = -(-len(lengths) // size)
    # Dealt by length, so that the batches need little padding, and otherwise at random.
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(lengths))
    order = order[np.argsort(lengths[order], kind="stable")]
    owner = np.empty(len(lengths), int)
    owner[order] = np.arange(len(lengths)) % count
    sizes = np.bincount(owner, lengths).astype(int)
    groups = np.split(np.argsort(np.repeat(owner, lengths), kind="stable"), np.cumsum(sizes)[:-1])
    problem = batches.describe(
        task.start._potentials, task.data, None, "repeated", sizes.max(), ages
    )
    plan = choose_plan(task.schedule, problem, tuning())

    def batch(index: int) -> Batch:
        # An empty sequence is added, so that every batch takes the form for many.
        rows, own = groups[index], np.pad(lengths[owner == index], (0, 1))
        data = {n: Sequences.packed(np.asarray(x.values)[rows], own) for n, x in task.data.items()}
        return Batch(
            batches.cut(data, batches.find_starts(data), 0, plan, None, brief=False),
            None,
            plan,
            None,
        )

    return jax.tree.map(lambda *parts: np.stack(parts), *map(batch, range(count)))
