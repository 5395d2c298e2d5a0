"""Warnings that point at the user's own line."""

import inspect
import itertools
import warnings

_LIBRARIES = {"jaxhmm", "equinox", "jax"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Python shows a warning once for each line, so a line of the library's would hide the rest."""
    packages = (call.frame.f_globals.get("__package__") or "" for call in inspect.stack(0))
    inside = itertools.takewhile(lambda name: name.partition(".")[0] in _LIBRARIES, packages)
    warnings.warn(message, category, stacklevel=len(list(inside)) + 1)
