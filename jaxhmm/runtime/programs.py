"""Compiled programs, in a cache of bounded size.

JAX keeps every program of a jitted function for as long as the function lives. On the CPU each
holds a few memory maps for each of its kernels, and Linux ends a process that has 65,530. So each
signature gets a jitted function of its own, and those used least recently are dropped.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.core
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state, subjaxprs
from jaxtyping import PyTree

from jaxhmm.runtime.effort import OPTIONS, Effort, effort_for
from jaxhmm.runtime.tuning import OVERRIDE

R = TypeVar("R")

# The operations of all cached programs. They hold about one memory map for every five.
CAPACITY = 80_000
# What even the smallest program counts for.
_LEAST_SIZE = 50
_ARRAYS = (np.ndarray, np.generic, jax.core.Tracer, jax.Array)
with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


@dataclass
class _Program:
    run: jax.stages.Wrapped
    size: int
    last_use: float = math.inf


_cache: dict[Hashable, _Program] = {}
_lock, _clock = threading.Lock(), itertools.count()


def compiled(function: Callable[..., R], effort: Effort = None) -> Callable[..., R]:
    """`jax.jit` with every leaf static that is not an array, and with a bounded cache.

    The `effort` counts on the CPU, unless the program is part of the caller's.
    """

    @functools.wraps(function)
    def call(*args: PyTree, **kwargs: PyTree) -> R:
        leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
        arrays, signature = [], []
        for leaf in leaves:
            if isinstance(leaf, _ARRAYS):
                arrays.append(leaf)
                signature.append((None, leaf.shape, leaf.dtype))
            else:
                signature.append((type(leaf), leaf))
        own = get_opaque_trace_state() == _TOP_LEVEL and jax.default_backend() == "cpu"
        level = effort if own else None
        key = function, structure, tuple(signature), level, jax.enable_x64.value, OVERRIDE.value
        program = _cache.get(key)
        if program is None:
            # Tracing runs the user's code, which may wait for other threads, so it holds no lock.
            program = _traced(function, structure, signature, arrays, level)
            with _lock:
                _evict(CAPACITY - program.size)
                program = _cache.setdefault(key, program)
        program.last_use = next(_clock)
        return program.run(*arrays)

    return call


def compiled_for(function: Callable[..., R], entries: float, passes: float = 1) -> Callable[..., R]:
    """`compiled`, for a run that makes so many `passes` over so many `entries`."""
    return compiled(function, effort_for(entries, passes))


def _traced(
    function: Callable, structure: PyTree, signature: list[tuple], arrays: list, effort: Effort
) -> _Program:
    def flat(*arrays: jax.Array) -> object:
        remaining = iter(arrays)
        leaves = [next(remaining) if entry[0] is None else entry[1] for entry in signature]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)

    flat.__name__ = function.__name__
    run = jax.jit(flat, compiler_options=OPTIONS[effort])
    return _Program(run, max(_count_operations(run.trace(*arrays).jaxpr), _LEAST_SIZE))


def _evict(room: int) -> None:
    total = sum(program.size for program in _cache.values())
    for key in sorted(_cache, key=lambda key: _cache[key].last_use):
        if total <= room:
            break
        total -= _cache.pop(key).size


def _count_operations(jaxpr: Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_count_operations, subjaxprs(jaxpr)))
