"""How hard XLA optimises a program on the CPU, given the work that one run of it does.

A kernel takes about 10 ms to compile in full, and on a short series it runs for a microsecond. The
choice rests on shapes alone, so the same call always rounds in the same way.
"""

from typing import Literal

import jax

from jaxhmm.runtime.tuning import tuning

Effort = Literal["least", "light", "full", "one core"] | None

# Later versions of XLA have only the newer code generator, which takes nearly twice as long.
_OLD_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Loops are vectorised from level 1 on, and the higher levels make a path's kernels no faster.
_VECTORISED = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
# XLA shares out operations so small that waking a thread takes longer than the work.
_ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# XLA would use only half of a vector of 512 bits, where the processor has them.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
OPTIONS: dict[Effort, dict | None] = {
    None: None,
    "least": _OLD_GENERATOR | {"xla_backend_optimization_level": 0},
    "light": _OLD_GENERATOR | _VECTORISED,
    "full": _VECTORISED,
    "one core": _OLD_GENERATOR | _ONE_THREAD | _WIDE_VECTORS,
}
# The older generator's loops over a path are up to a third slower, which so few passes hide.
_FEW_PASSES = 2


def effort_for(entries: float, passes: float = 1) -> Effort:
    """For a run that makes so many `passes` over so many `entries`."""
    if entries * passes <= tuning().least_compile_work:
        return "least"
    return "light" if passes <= _FEW_PASSES or entries <= tuning().light_compile_entries else "full"
