"""Immutable pytrees: defining one, and copying one with changes."""

import dataclasses
from typing import TypeVar, dataclass_transform

import jax

Record = TypeVar("Record")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(cls: type[Record]) -> type[Record]:
    """Makes a frozen dataclass that is a pytree.

    It serves for what is built on every call, where an equinox module is ten times slower.
    """
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def assemble(cls: type[Record], /, **fields: object) -> Record:
    """An instance with these fields. Its constructor does not run."""
    new = object.__new__(cls)
    vars(new).update(fields)
    return new


def replace(part: Record, /, **fields: object) -> Record:
    """`part` with other values in the named fields. Its constructor does not run."""
    return assemble(type(part), **vars(part) | fields)
