"""Ties between states, and single entries that are held: a map onto the models that obey them."""

import ast
from collections.abc import Iterable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jaxhmm.core.contrasts import Contrasts
from jaxhmm.core.names import as_parameter, dotted, map_parameters, named_parameters, parameters
from jaxhmm.core.parameters import AbstractParameter, Covariance, Probabilities
from jaxhmm.core.types import constant
from jaxhmm.runtime.arrays import is_traced
from jaxhmm.runtime.programs import compiled

Names = str | Iterable[str] | None
Chosen = Bool[np.ndarray, "..."]


class Rule(NamedTuple):
    """For one parameter's entries: those that keep their `values`, and whose copy each one is."""

    frozen: Chosen
    values: Array
    leaders: Int[np.ndarray, "..."]

    @property
    def followers(self) -> Chosen:
        return self.leaders != np.arange(self.leaders.size).reshape(self.leaders.shape)


class Restriction(eqx.Module):
    """Calling it gives a model that obeys the `rules`, and leaves alone one that does."""

    rules: dict[str, Rule]

    def __call__(self, model: PyTree) -> PyTree:
        def obey(name: str, part: AbstractParameter) -> AbstractParameter:
            rule = self.rules[name]
            part = part.with_entries(jnp.where(rule.frozen, rule.values, part.entries), rule.frozen)
            copies = jnp.ravel(part.entries)[rule.leaders]
            return part.with_entries(copies, rule.frozen | rule.followers)

        return map_parameters(obey, model, self.rules) if self.rules else model

    def known(self, model: PyTree) -> PyTree:
        """The same as a program of its own, with its result on the host."""
        return (
            jax.device_get(compiled(Restriction.__call__, "least")(self, model))
            if self.rules
            else model
        )

    def nearest(self, model: PyTree) -> PyTree:
        """The same, but tied entries take their mean. It serves for a start."""
        return compiled(_nearest, "least")(self, model) if self.rules else model

    def held(self, name: str) -> Chosen | None:
        """The entries of a parameter that are not free, if it has any."""
        rule = self.rules.get(name)
        return None if rule is None else rule.frozen | rule.followers

    def at(self, model: PyTree) -> Self:
        """The same rules, which hold entries at their values in `model`."""
        values = _entries(model, tuple(self.rules)) if self.rules else {}
        return type(self)({n: rule._replace(values=values[n]) for n, rule in self.rules.items()})


class Constraints(NamedTuple):
    """What `frozen=` and `tied=` ask for.

    Attributes:
        frozen: the parameters that are held whole.
        singles: whether anything applies to only some states or some entries.
    """

    frozen: frozenset[str]
    restriction: Restriction
    singles: bool


UNRESTRICTED = Restriction({})


def read_constraints(model: PyTree, frozen: Names, tied: Names) -> Constraints:
    """The user's names, such as "emission.scale", "transition[0, 1]" or "emission.mean[:, 0]"."""
    parts = {name: as_parameter(part) for name, part in parameters(model)}
    held, shared = _choices(model, parts, frozen, "frozen"), _choices(model, parts, tied, "tied")
    shared = [(name, chosen) for name, chosen in shared if name not in _shared_already(model)]
    whole, rules = frozenset(name for name, chosen in held if chosen.all()), {}
    for name in sorted({name for name, _ in held} - whole | {name for name, _ in shared}):
        shape = _shape(parts[name])
        fixed = np.any([np.zeros(shape, bool), *(x for n, x in held if n == name)], 0)
        leaders = np.arange(fixed.size, dtype=np.int32).reshape(shape)
        for chosen in (x for n, x in shared if n == name):
            # Each column of this view is one tie.
            chosen = parts[name].for_ties(chosen)
            _check_tie(name, parts[name], chosen, fixed.reshape(chosen.shape))
            view = leaders.reshape(chosen.shape)
            first = np.take_along_axis(view, chosen.argmax(0)[None], 0)
            # A tie joins the whole groups that its entries already belong to.
            joined = np.arange(leaders.size, dtype=np.int32)
            joined[view[chosen]] = np.broadcast_to(first, view.shape)[chosen]
            leaders = joined[leaders]
        rules[name] = Rule(fixed, constant(0), leaders)
    singles = not all(chosen.all() for _, chosen in held + shared)
    return Constraints(whole, Restriction(rules).at(model), singles)


def listed_names(names: Names) -> list[str]:
    """One name, several or none, as a list."""
    one = isinstance(names, str) or not isinstance(names, Iterable | None)
    return [str(names)] if one else list(map(str, names or ()))


def _choices(model: PyTree, parts: dict, names: Names, argument: str) -> list[tuple[str, Chosen]]:
    """Each parameter that is named, with the entries that are meant."""
    choices = []
    for text in listed_names(names):
        name, _, index = text.removesuffix("]").rpartition("[")
        name = name.replace("[", ".").replace("]", "")
        if not (text.endswith("]") and name in parts):
            whole = named_parameters(model, [text], argument)
            choices += [(name, np.ones(_shape(parts[name]), bool)) for name in sorted(whole)]
            continue
        chosen = np.zeros(_shape(parts[name]), bool)
        try:
            chosen[_index(ast.parse(f"x[{index}]", mode="eval").body.slice)] = True  # pyright: ignore
        except (AttributeError, IndexError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(
                f"{argument} names {text!r}, but {name} has shape {chosen.shape} ({error})."
            ) from None
        if not chosen.any():
            raise ValueError(f"{argument} names {text!r}, which picks no entry.")
        if isinstance(parts[name], Covariance) and np.ptp(1 * chosen, (-2, -1)).any():
            raise ValueError(
                f"{argument} names {text!r}, but a covariance is held or shared a whole matrix at "
                "a time. For other patterns, use fit_gradient with build=."
            )
        choices.append((name, chosen))
    return choices


def _shared_already(model: PyTree) -> set[str]:
    """The spreads of emissions that are built `tied`. Their first axis is not the states."""

    def is_tied(part: PyTree) -> bool:
        return isinstance(part, eqx.Module) and getattr(part, "tied", False) is True

    paths = (path for path, x in jax.tree.leaves_with_path(model, is_leaf=is_tied) if is_tied(x))
    return {f"{dotted(path)}.{name}" for path in paths for name in ("scale", "covariance")}


def _index(node: ast.expr | None) -> object:
    """What is written between square brackets. It runs no code."""
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    if isinstance(node, ast.Slice):
        return slice(*map(_index, (node.lower, node.upper, node.step)))
    return None if node is None else ast.literal_eval(node)


def _check_tie(name: str, part: AbstractParameter, chosen: Chosen, frozen: Chosen) -> None:
    start = f"tied names {name}, but"
    if chosen.ndim == 0 or (chosen.sum(0).max() < 2 and len(chosen) > 1):
        raise ValueError(f"{start} picks it for only one state. States come first, as in [:, 0].")
    if np.any(chosen & frozen):
        raise ValueError(f"{start} frozen holds the same entries. Name them in only one.")
    if isinstance(part, Contrasts) and part.diagonal and np.ptp(1 * chosen, (0, 1)).any():
        raise ValueError(f"{start} the rows share all of a covariate's slopes, as in [..., 0].")
    if isinstance(part, Probabilities) and not is_traced(part):
        if part.raw.ndim == 1:
            raise ValueError(f"{start} it is one law. To keep it uniform, name it in frozen.")
        if np.any((chosen & part.support).any(0) & (chosen & ~part.support).any(0)):
            raise ValueError(f"{start} its states differ in their zeros.")


def _shape(part: AbstractParameter) -> tuple[int, ...]:
    return part.laid_out(np.ones(np.shape(part.raw), bool)).shape


@compiled
def _entries(model: PyTree, names: tuple[str, ...]) -> dict[str, Array]:
    return {name: as_parameter(x).entries for name, x in parameters(model) if name in names}


def _nearest(restriction: Restriction, model: PyTree) -> PyTree:
    def average(name: str, part: AbstractParameter) -> AbstractParameter:
        groups, entries = restriction.rules[name].leaders, jnp.asarray(part.entries)
        sums, counts = (
            jax.ops.segment_sum(x.ravel(), groups.ravel(), groups.size)
            for x in (entries, jnp.ones_like(entries))
        )
        return part.with_entries(sums[groups] / counts[groups], np.zeros(groups.shape, bool))

    return restriction(map_parameters(average, model, restriction.rules))
