"""The table of formulas, and the loop that evaluates one at each element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Primitive, Target
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray, reaches
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node, Rules, Run, Scope
from mini_jax._passes.expansion import EXPANSION, LEGALIZATION
from mini_jax._passes.splits import Splits
from mini_jax.lax._special_primitive import Kernel

LEAST_SIZE = 2**14  # A formula takes some 10 ms longer to compile, and from this size saves 50 µs a call.
FORMULAS: dict[tuple[Primitive, Any], Kernel] = {}  # By primitive and dtype.
_WRITTEN_OUT = Rules("functions as arithmetic")


def formula(primitive: Primitive, *dtypes: Any) -> Callable[[Kernel], Kernel]:
    """Makes a function of scalars the primitive's form for these dtypes. Float32's serves narrower floats too."""

    def add(kernel: Kernel) -> Kernel:
        FORMULAS.update({(primitive, dtype): kernel for dtype in dtypes})
        return kernel

    return add


def _has_formula(primitive: Primitive) -> bool:
    return any(primitive is known for known, _ in FORMULAS)


@_WRITTEN_OUT.rule(_has_formula)
def write_out(node: Node) -> Any:
    return FORMULAS.get((node.primitive, node.out.dtype))


@functools.cache
def _program(kernel: Kernel, dtype: Any, count: int) -> ClosedJaxpr:
    return trace_rule(kernel, [ShapedArray((), dtype)] * count)


def _spread(operands: Sequence[Array], dtype: Any, out: ShapedArray) -> list[Array]:
    return [ops.broadcast_to(ops.convert(x, dtype), out.shape) for x in operands]


def in_one_loop(body: Kernel | ClosedJaxpr, operands: Sequence[Array], out: ShapedArray) -> Array:
    """Applies a function of scalars as a `map`, which XLA fuses with its neighbours but keeps whole.

    Otherwise it would store each quotient that is used twice, and repeat the rest for every consumer.
    """
    if not isinstance(body, ClosedJaxpr):
        body = _program(body, ops.accumulator(out.dtype), len(operands))
    region, _ = Run([_WRITTEN_OUT, EXPANSION, LEGALIZATION], Target("cpu")).rewrite(body, Scope(False), Splits())
    dtype = body.in_avals[0].dtype
    wide = _spread(operands, dtype, out)
    (result,) = ops.stablehlo("map", wide, [out.update(dtype=dtype)], region, dimensions=tuple(range(out.ndim)))
    return ops.convert(result, out.dtype)


def is_worth_a_formula(node: Node) -> bool:
    """An operation that asks for an accuracy stays the compiler's."""
    return node.out.kind == "f" and reaches(node.out.size, LEAST_SIZE) and not node.params


def _is_plain_power(node: Node) -> bool:
    """Whether XLA turns it into products or a root."""
    exponent = node.literal(1) if node.primitive is ops.pow else None
    return exponent is not None and float(exponent) in (-1, 0, 0.5, 1, 2, 3)


@FASTER_FORMS.rule(_has_formula)
def evaluate_by_formula(node: Node) -> Any:
    if not is_worth_a_formula(node) or _is_plain_power(node):
        return None
    out, dtype = node.out, ops.accumulator(node.out.dtype)
    if (kernel := FORMULAS.get((node.primitive, dtype))) is None:
        return None
    if node.scope.is_partitioned:  # The partitioner would gather a map's operands.
        return lambda *operands: ops.convert(kernel(*_spread(operands, dtype, out)), out.dtype)
    return lambda *operands: in_one_loop(kernel, operands, out)
