"""`Array`'s operators. They are the hottest path, so operands that need no promotion go straight to the primitive."""

from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.config import numpy_rank_promotion
from mini_jax._base.context import state
from mini_jax._core.array import Array, is_array_like
from mini_jax._core.dtypes import ANY, BITS, BOOL, INEXACT, INTEGER, NUMBER, REAL, float16
from mini_jax._core.sharing import distinct
from mini_jax.numpy._arithmetic import (
    absolute,
    add,
    divmod,
    floor_divide,
    multiply,
    power,
    remainder,
    subtract,
    true_divide,
)
from mini_jax.numpy._logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    invert,
    left_shift,
    less,
    less_equal,
    not_equal,
    right_shift,
)
from mini_jax.numpy._products import matmul
from mini_jax.numpy._tables import escapes_float16, is_beyond

# The kinds of array whose dtype a Python scalar takes on.
_YIELDS_TO: dict[type, str] = {int: NUMBER, float: INEXACT}


def _binary(symbol: str, function: Callable, op: Any = None, kinds: str = "", reflected: bool = False) -> Callable:
    """Returns a method that calls `function`, or binds `op` itself for like operands of one of `kinds`."""
    compares, scalar = op is not None and op.result is not None, ops.scalar

    def method(self: Array, other: Any) -> Any:
        aval = self.aval
        if aval.kind in kinds:
            if isinstance(other, Array):
                rank = other.aval.ndim
                if other.aval.dtype is aval.dtype and (rank == aval.ndim or numpy_rank_promotion.value == "allow"):
                    return state.trace.process(op, (other, self) if reflected else (self, other), {})
            elif aval.kind in _YIELDS_TO.get(type(other), "") and not aval.weak_type:
                if not (is_beyond(other, self) if compares else aval.dtype is float16 and escapes_float16(other, self)):
                    other = scalar(other, aval.dtype, True)
                    return state.trace.process(op, (other, self) if reflected else (self, other), {})
        if is_array_like(other):
            return function(other, self) if reflected else function(self, other)
        if type(other) in (list, tuple, set, dict):  # Or `==` would be False, and `*` would repeat a list.
            raise TypeError(
                f"unsupported operand for {symbol}: an Array and a {type(other).__name__}. Convert it with jnp.asarray."
            )
        return NotImplemented

    return method


_ARITHMETIC: dict[str, tuple] = {
    "add": ("+", add, ops.add, NUMBER),
    "sub": ("-", subtract, ops.sub, NUMBER),
    "mul": ("*", multiply, ops.mul, NUMBER),
    "truediv": ("/", true_divide, ops.div, INEXACT),
    "floordiv": ("//", floor_divide),
    "mod": ("%", remainder),
    "divmod": ("divmod()", divmod),
    "pow": ("**", power),
    "matmul": ("@", matmul),
    "and": ("&", bitwise_and, ops.and_, BITS),
    "or": ("|", bitwise_or, ops.or_, BITS),
    "xor": ("^", bitwise_xor, ops.xor, BITS),
    "lshift": ("<<", left_shift, ops.shift_left, INTEGER),
    "rshift": (">>", right_shift),
}
_COMPARISONS: dict[str, tuple] = {
    "eq": ("==", equal, ops.eq, ANY),
    "ne": ("!=", not_equal, ops.ne, ANY),
    "lt": ("<", less, ops.lt, BOOL + REAL),
    "le": ("<=", less_equal, ops.le, BOOL + REAL),
    "gt": (">", greater, ops.gt, BOOL + REAL),
    "ge": (">=", greater_equal, ops.ge, BOOL + REAL),
}

OPERATORS: dict[str, Callable] = {
    **{f"__{name}__": _binary(*row) for name, row in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _binary(*row, reflected=True) for name, row in _ARITHMETIC.items()},  # type: ignore[misc]
    "__neg__": lambda self: state.trace.process(ops.neg, (self,), {}),
    "__pos__": lambda self: distinct(self),
    "__abs__": absolute,
    "__invert__": invert,
}
