"""What every model and every part of one can do: be copied with changes."""

from typing import Self

import equinox as eqx

from jaxhmm.core import records
from jaxhmm.core.parameters import Probabilities
from jaxhmm.core.summary import arguments, keeps_arguments
from jaxhmm.runtime.settings import entry_point


class AbstractReplaceable(eqx.Module):
    """A model or a part, whose constructor's arguments can be read back by their names."""

    @entry_point
    def replace(self, **changes: object) -> Self:
        """A copy with other values for some of the constructor's arguments.

        Args:
            **changes: the new values, in natural units. They may be traced.

        Returns:
            The copy, which has passed the constructor's checks.

        Raises:
            ValueError: if a name is not an argument, or the constructor refuses a value.
        """
        given = arguments(self)
        if unknown := sorted(changes.keys() - given.keys()):
            raise ValueError(
                f"{type(self).__name__} has no argument {unknown[0]!r}. It takes "
                f"{', '.join(given)}; to change what lies inside a part, replace that part."
            )
        if not keeps_arguments(self):
            fields = {name.lstrip("_"): name for name in vars(self)}
            return records.replace(self, **{fields[name]: x for name, x in changes.items()})
        # Read back as probabilities, the smallest would round to zeros, and become structural.
        laws = {
            name: field
            for name, field in vars(self).items()
            if isinstance(field, Probabilities)
            and name.lstrip("_") in given.keys() - changes.keys()
        }
        return records.replace(type(self)(**given | changes), **laws)


class AbstractPart(AbstractReplaceable):
    """A part of a hidden Markov model, whose bound methods are plain ones.

    Equinox would make a pytree of each, which takes longer than a short call's work.
    """

    __getattribute__ = object.__getattribute__
