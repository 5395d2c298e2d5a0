"""What every whole model shares."""

from collections.abc import Callable
from types import MethodType

from jax.tree_util import register_pytree_node_class

from jaxhmm.core.parts import AbstractReplaceable
from jaxhmm.core.summary import describe


class AbstractModel(AbstractReplaceable):
    def __getattribute__(self, name: str) -> object:
        value = object.__getattribute__(self, name)
        public = type(value) is MethodType and name[0] != "_"
        return _Method(value.__func__, value.__self__) if public else value

    def __repr__(self) -> str:
        return describe(self)

    def __hash__(self) -> int:
        # `jax.jit(model.method)` hashes the model, and equinox would try to hash its arrays.
        return id(self)


@register_pytree_node_class
class _Method:
    """A bound method that is a pytree, as `equinox.filter_jit` needs.

    Equinox's own takes as long to build as a hundred steps take to decode.
    """

    def __init__(self, function: Callable, model: object) -> None:
        self.__func__, self.__self__ = function, model
        self.__name__, self.__doc__ = function.__name__, function.__doc__

    @property
    def __wrapped__(self) -> MethodType:
        return MethodType(self.__func__, self.__self__)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__func__(self.__self__, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Method) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple:
        return getattr, (self.__self__, self.__name__)

    def tree_flatten(self) -> tuple[tuple[object], Callable]:
        return (self.__self__,), self.__func__

    @classmethod
    def tree_unflatten(cls, function: Callable, children: tuple[object]) -> "_Method":
        return cls(function, *children)
