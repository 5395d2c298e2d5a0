"""What every whole model shares."""

import equinox as eqx

from jaxhmm.core.summary import describe


class AbstractModel(eqx.Module):
    def __repr__(self) -> str:
        return describe(self)

    def __hash__(self) -> int:
        # `jax.jit(model.method)` hashes the model, and equinox would try to hash its arrays.
        return id(self)
