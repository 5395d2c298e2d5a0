"""Models as text: each part's constructor arguments, in natural units."""

import dataclasses
import inspect
import textwrap
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxhmm.core.frames import axis_names
from jaxhmm.core.names import parameters, unconstrained
from jaxhmm.core.parameters import AbstractParameter, Probabilities
from jaxhmm.runtime.arrays import is_traced

# A larger array shows only its first rows and columns.
_MOST_ROWS, _MOST_COLUMNS = 12, 10


def arguments(part: PyTree) -> dict[str, PyTree]:
    """The arguments that rebuild `part`, or its fields if it does not keep them."""
    names = _parameter_names(part) if keeps_arguments(part) else _field_names(part)
    values = {name.lstrip("_"): getattr(part, name) for name in names}
    return {n: v.value if isinstance(v, AbstractParameter) else v for n, v in values.items()}


def keeps_arguments(part: PyTree) -> bool:
    """Whether each argument of its constructor is an attribute too."""
    fields = _field_names(part)
    return all(name in fields or hasattr(type(part), name) for name in _parameter_names(part))


def describe(part: PyTree, errors: PyTree = None) -> str:
    """A short table of `part`. Its standard `errors`, if given, are read by the same names."""
    if is_traced(part):
        return eqx.tree_pformat(part)
    try:
        if _is_gradient(part):
            leaves = (
                _entry(name, leaf, None, {}, name) for name, leaf in unconstrained(part).items()
            )
            return "\n".join(["A gradient or an update, by unconstrained leaves", *leaves])
        return _entry(None, part, errors, axis_names(part), "")
    except (AttributeError, TypeError, ValueError, IndexError):
        # Gradients and stacks of models share a model's class, but need not have its values.
        return eqx.tree_pformat(part)


def _parameter_names(part: PyTree) -> list[str]:
    return list(inspect.signature(type(part).__init__).parameters)[1:]


def _field_names(part: PyTree) -> list[str]:
    return [field.name for field in dataclasses.fields(part)]


def _is_gradient(part: PyTree) -> bool:
    """Laws that allow nothing are no model's, and their natural values would mislead."""
    laws = (held for _, held in parameters(part) if isinstance(held, Probabilities))
    return any(not one.support.any() for one in laws)


def _entry(name: str | None, value: PyTree, errors: PyTree, headings: dict, path: str) -> str:
    label, inside = "" if name is None else f"{name}: ", f"{path}." if path else ""
    if isinstance(value, eqx.Module | dict) or (name is None and hasattr(value, "_asdict")):
        module = isinstance(value, eqx.Module)
        given: PyTree = arguments(value) if module else getattr(value, "_asdict", lambda: value)()
        lines = [
            _entry(n, v, getattr(errors, str(n), None), headings, f"{inside}{n}")
            for n, v in given.items()
            if v is not None and v is not False
        ]
        own = f" ({', '.join(headings[path])})" if path in headings else ""
        title = label + (type(value).__name__ + own if module else "" if label else "Parameters")
        return "\n".join([title.rstrip(), *(textwrap.indent(x, "  ") for x in lines)])
    if isinstance(value, tuple | list) and any(map(eqx.is_array, jax.tree.leaves(value))):
        errors = vars(errors).values() if isinstance(errors, SimpleNamespace) else errors
        pairs = enumerate(zip(value, errors or [None] * len(value), strict=True))
        return "\n".join(
            _entry(f"{name or ''}[{i}]", *x, headings, f"{inside}{i}") for i, x in pairs
        )
    if eqx.is_array(value):
        table = _table(np.asarray(value), errors, headings.get(path))
        return label + table.replace("\n", "\n" + " " * len(label))
    return label + str(getattr(value, "__name__", value))


def _table(values: np.ndarray, errors: ArrayLike | None, heading: tuple | None = None) -> str:
    if values.size == 0:
        return f"empty, of shape {values.shape}"
    shown = np.s_[:_MOST_ROWS, :_MOST_COLUMNS]
    errors = np.zeros(values.shape) if errors is None else np.asarray(errors)
    if values.ndim == 1 and _MOST_COLUMNS < len(values) <= _MOST_COLUMNS * _MOST_ROWS:
        # A vector goes on over several lines.
        parts = (np.s_[i : i + _MOST_COLUMNS] for i in range(0, len(values), _MOST_COLUMNS))
        return "\n".join(_table(values[part], errors[part]) for part in parts)
    width = values.shape[-1] if values.ndim else 1
    numbers = values.reshape(-1, width)[shown], errors.reshape(-1, width)[shown]
    cells = np.vectorize(_cell, otypes=[object])(*numbers)
    rows = [heading[:_MOST_COLUMNS], *cells] if heading else list(cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if values.ndim > 2:
        # A stack of matrices: each starts with its index.
        height = values.shape[-2]
        tags = [str(list(index)) for index in np.ndindex(values.shape[:-2])]
        starts = [tags[row // height] * (row % height == 0) for row in range(len(cells))]
        starts = [""] * bool(heading) + starts
        lines = [f"{tag:{len(tags[-1])}} {line}" for tag, line in zip(starts, lines, strict=True)]
    if cells.size < values.size:
        lines.append(f"... of shape {values.shape}")
    return "\n".join(lines)


def _cell(value: float, error: float) -> str:
    if np.isnan(error):
        return f"{0 if abs(value) < 1e-10 else value:.4g} *"
    # Enough digits to show the error's first two.
    digits = np.log10(abs(value) / error) + 2.5 if 0 < error < abs(value) < np.inf else 0
    # A level such as 101325 keeps its units digit, which may be all that tells two states apart.
    digits = max(digits, np.log10(abs(value)) + 1 if 1e4 <= abs(value) < 1e12 else 0)
    return f"{value:.{int(np.clip(digits, 4, 12))}g}" + (f" ± {error:.2g}" if error else "")
