"""The placeholders that differentiation passes to rules in place of arrays."""

from typing import Any

from mini_jax._core.array import typeof
from mini_jax._core.types import ShapedArray
from mini_jax._xla import trees


class _Placeholder:
    __slots__ = ("aval",)

    def __init__(self, aval: ShapedArray) -> None:
        self.aval = aval

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.aval})"


class Zero(_Placeholder):
    """A tangent or cotangent that is known to be zero, and is never computed with."""

    __slots__ = ()

    @classmethod
    def from_primal_value(cls, value: Any) -> "Zero":
        return cls(typeof(value).to_tangent_aval())


class UndefinedPrimal(_Placeholder):
    """An operand that an operation is linear in, whose cotangent a transpose rule must return."""

    __slots__ = ()


def zero_for(x: Any) -> Zero:
    """Returns the zero tangent of an array."""
    return Zero(x.aval.to_tangent_aval())


def is_linear(x: Any) -> bool:
    return type(x) is UndefinedPrimal


def is_nonzero(tangent: Any) -> bool:
    return type(tangent) is not Zero


# As nodes without leaves, they pass through `vmap` and `jit` in other libraries' rules.
trees.register_node(Zero, lambda zero: ((), zero.aval), lambda aval, _: Zero(aval), None)
trees.register_node(UndefinedPrimal, lambda x: ((), x.aval), lambda aval, _: UndefinedPrimal(aval), None)
