"""JAX's user-defined types and their primitives, which mini_jax does not support. Flax declares some on import."""

import collections as _collections

from mini_jax._core.primitive import Primitive as _Primitive
from mini_jax._core.types import AbstractValue, ShapedArray
from mini_jax._ops import instantiate as _instantiate
from mini_jax.compat._effects import control_flow_allowed_effects
from mini_jax.compat._unsupported import unsupported as _unsupported

_INSTEAD = "In flax, leave hijax variables off. Elsewhere, use a pytree and custom_jvp or custom_vjp."

instantiate_zeros = _instantiate
aval_method = _collections.namedtuple("aval_method", "fun")
aval_property = _collections.namedtuple("aval_property", "fget")


def register_hitype(value_class: type, typeof: object) -> None:
    """Accepts the declaration. It is making a value of such a type that fails."""


class HiPrimitive(_Primitive):
    bind = _unsupported("hijax primitives", _INSTEAD)


class HiPrim:
    __new__ = _unsupported("hijax primitives", _INSTEAD)


class HiType(AbstractValue):
    __new__ = _unsupported("hijax types", _INSTEAD)


class MutableHiType(HiType):
    pass


VJPHiPrimitive = HiPrim  # Its name until JAX 0.11.1.
