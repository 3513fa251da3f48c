"""Operations that tell the compiler something: barriers, tokens, forced rounding and named composites."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base import errors
from mini_jax._base.util import like
from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.equivalence import reused
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Target
from mini_jax._core.staging import lift_tracers
from mini_jax._core.tracing import Tracer, concrete, untraced
from mini_jax._core.types import ShapedArray, canonicalize_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.barriers import optimization_barrier_p, reduce_precision_p
from mini_jax._ops.families import Dims
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.call import CallPrimitive, checked_as_plain_call, fused_p
from mini_jax._transforms.batching import Axis, batch
from mini_jax._transforms.jvp import jvp

__all__ = [
    "after_all", "composite", "create_token", "optimization_barrier", "optimization_barrier_p", "reduce_precision",
    "reduce_precision_p",
]  # fmt: skip

TOKEN_TYPE = ShapedArray((0,), bool)


def optimization_barrier(operand: Any, /) -> Any:
    """Returns a pytree of arrays unchanged. XLA computes all of them before it uses any, and merges nothing across."""
    leaves, structure = tree.flatten(operand)
    return structure.unflatten(ops.optimization_barrier(as_arrays("optimization_barrier", *leaves)))


def create_token(_: Any = None) -> Array:
    """Returns a token: an empty array that orders operations by passing through `optimization_barrier` with them."""
    return ops.zeros(TOKEN_TYPE)


def after_all(*operands: Array) -> Array:
    """Returns a token that is ready once all of the given tokens are."""
    tokens = as_arrays("after_all", *operands)
    if not all(token.aval.matches(TOKEN_TYPE) for token in tokens):
        raise TypeError(f"after_all takes tokens from create_token, not {', '.join(str(x.aval) for x in tokens)}.")
    return ops.optimization_barrier(tokens)[0] if tokens else create_token()


def reduce_precision(operand: ArrayLike, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to a float format with so many bits and no subnormals, keeping the dtype. XLA never leaves this out."""
    why = "The numbers of bits in reduce_precision are static."
    exponent, mantissa = (canonicalize_dim(concrete(bits, why)) for bits in (exponent_bits, mantissa_bits))
    x = as_array(operand, "reduce_precision")
    return reduce_precision_p.bind(x, exponent_bits=exponent, mantissa_bits=mantissa)


class _Composite(CallPrimitive):
    """A call that keeps its name in the program. A transformed one is another operation, so it loses that name."""

    partial_eval = dce = discharge = None  # type: ignore[assignment]
    checked = checked_as_plain_call
    mask_role = None  # type: ignore[assignment]

    def inlined(self, target: Target, **params: Any) -> None:
        return None

    def lower(self, emit: Emitter, out: Any, *operands: Value, jaxpr: ClosedJaxpr, name: str, attributes: tuple) -> Any:
        return emit.call(jaxpr, operands, name, dict(attributes))

    def jvp(self, primals: Any, tangents: Any, *, jaxpr: ClosedJaxpr, **params: Any) -> tuple[Any, Any]:
        return jvp(jaxpr, primals, tangents)

    def batch_over(self, axis: Axis, args: Any, dims: Dims, *, jaxpr: ClosedJaxpr, **params: Any) -> tuple[Any, Any]:
        return batch(jaxpr, axis, args, dims)

    def transpose(self, cotangents: Any, *args: Any, jaxpr: ClosedJaxpr, name: str, attributes: tuple) -> Any:
        return fused_p.transpose(cotangents, *args, jaxpr=jaxpr, name=name)


_composite_p = _Composite("composite")


def _attribute(value: Any) -> str:
    """Returns a keyword argument of a composite as StableHLO."""
    if isinstance(value := untraced(value), Tracer):
        raise errors.UnexpectedTracerError(
            f"A composite's keyword arguments are written into the program, so the traced {value.aval} cannot be one. "
            "Pass it by position, or as a NumPy array."
        )
    if isinstance(value, str):
        return syntax.string(value)
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | np.integer):
        return f"{value} : i64"
    if isinstance(value, float | np.floating):
        return f"0x{np.float64(value).view(np.uint64):016X} : f64"
    if isinstance(value, np.ndarray | Array):
        return f"{syntax.dense(np.asarray(value))} : {syntax.tensor_type(ShapedArray(value.shape, value.dtype))}"
    if isinstance(value, np.dtype | type):
        return syntax.element_type(np.dtype(value))
    if isinstance(value, list | tuple):
        return syntax.ints(map(_attribute, value))
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{syntax.string(k)} = {_attribute(v)}' for k, v in value.items() if v is not None)}}}"
    raise TypeError(
        f"A composite's keyword arguments are numbers, strings, dtypes, arrays or lists, not {value!r:.60}."
    )


def composite(decomposition: Callable, name: str, version: int = 0) -> Callable:
    """Returns a function that computes `decomposition`, and appears in compiled programs as one operation, `name`.

    A compiler that knows the name, such as "my.tangent", may use a kernel of its own. Positional arguments are the
    operands, and keyword arguments are static attributes. `grad` and `vmap` go through the decomposition.
    """
    check_callable(decomposition, "composite")
    if not isinstance(name, str) or "." not in name.strip("."):
        raise ValueError(f"composite: the name needs a namespace, as in 'my.tangent', but is {name!r}.")
    heading = ("name", syntax.string(name)), ("version", f"{canonicalize_dim(version, 'composite: version')} : i32")

    @like(decomposition)
    def operation(*args: Any, **kwargs: Any) -> Any:
        attributes = (*heading, ("composite_attributes", _attribute(kwargs)))
        call = Call("composite", functools.partial(decomposition, **kwargs) if kwargs else decomposition, args)
        arrays = call.arrays()
        program, closed_over = lift_tracers(call.trace([x.aval for x in arrays]))
        program = reused(decomposition, program, closed_over)
        return call.out_tree.unflatten(
            _composite_p.bind(*closed_over, *arrays, jaxpr=program, name=name, attributes=attributes)
        )

    return operation
