"""How hard XLA optimises a program on the CPU, given the work that one run of it does.

A kernel takes over 10 ms to compile in full, and on a short series it runs for a microsecond. The
choice rests on shapes alone, so the same call always rounds in the same way.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

import equinox as eqx
import jax
import jax.core
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jaxhmm.runtime.programs import compiled
from jaxhmm.runtime.tuning import OVERRIDE, tuning

R = TypeVar("R")

# Later versions of XLA have only the newer code generator, which takes twice as long.
_OLD_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Loops are vectorised from level 1 on, and the higher levels make these kernels no faster.
_VECTORISED = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
_OPTIONS = {
    "least": _OLD_GENERATOR | {"xla_backend_optimization_level": 0},
    "light": _OLD_GENERATOR | _VECTORISED,
    "full": _VECTORISED,
}
# The older generator's loops are up to a third slower, which does not show in so few passes.
_FEW_PASSES = 2
_lock = threading.Lock()
with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def compiled_for(function: Callable[..., R], entries: float, passes: float = 1) -> Callable[..., R]:
    """`compiled(function)`, for a run that makes so many `passes` over so many `entries`."""

    def call(*args: PyTree, **kwargs: PyTree) -> R:
        # Inside a transformation the program is part of the caller's, and takes its options.
        if jax.default_backend() != "cpu" or get_opaque_trace_state() != _TOP_LEVEL:
            return compiled(function)(*args, **kwargs)
        light = passes <= _FEW_PASSES or entries <= tuning().light_compile_entries
        effort = "light" if light else "full"
        effort = "least" if entries * passes <= tuning().least_compile_work else effort
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays, signature = [], []
        for leaf in leaves:
            if eqx.is_array(leaf):
                arrays.append(leaf)
                signature.append((None, leaf.shape, leaf.dtype))
            else:
                signature.append((type(leaf), leaf))
        settings = jax.enable_x64.value, OVERRIDE.value
        # Threads that made a jitted function each would compile a program each.
        with _lock:
            jitted = _jitted(function, structure, tuple(signature), effort, settings)
        return jitted(*arrays)

    return call


@functools.lru_cache(maxsize=128)
def _jitted(
    function: Callable, structure: PyTree, signature: tuple, effort: str, settings: Hashable
) -> Callable:
    """A jitted function for one signature, whose program is freed when it leaves this cache."""

    def flat(*arrays: jax.Array) -> object:
        remaining = iter(arrays)
        leaves = [next(remaining) if entry[0] is None else entry[1] for entry in signature]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)

    flat.__name__ = function.__name__
    return jax.jit(flat, compiler_options=_OPTIONS[effort])
