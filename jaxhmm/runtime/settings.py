"""JAX's settings: those that a call must set aside, and carrying the rest to other threads."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

import jax

from jaxhmm.runtime.tuning import OVERRIDE

P = ParamSpec("P")
R = TypeVar("R")

_SETTINGS: list = [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]
_SETTINGS.append(OVERRIDE)
# These checks are for the user's own code. The library marks gaps with NaN and zeros with -inf,
# mixes integers with floats, and moves small arrays to and from the host, all on purpose.
_UNCHECKED = [
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
]


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a public function work under JAX's debugging checks, and inside `jax.set_mesh`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        checks = [(name, off) for name, off in _UNCHECKED if name.value not in (None, off)]
        own_mesh = kwargs.get("mesh") is not None and not jax.sharding.get_abstract_mesh().empty
        if not (checks or own_mesh):
            return function(*args, **kwargs)
        with _applied(checks) as stack:
            if own_mesh:
                stack.enter_context(_without_mesh())
            return function(*args, **kwargs)

    return call


def with_settings(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, to be run on another thread with the settings that hold on this one now."""
    settings = [(setting, setting.value) for setting in _SETTINGS]

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _applied([(name, value) for name, value in settings if name.value != value]):
            return function(*args, **kwargs)

    return call


def _applied(settings: list[tuple[Any, Any]]) -> ExitStack:
    stack = ExitStack()
    for setting, value in settings:
        stack.enter_context(setting(value))
    return stack


def _without_mesh() -> Any:
    try:
        return jax.set_mesh(None)
    except ValueError:  # Inside a transformation only the abstract mesh can change.
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
