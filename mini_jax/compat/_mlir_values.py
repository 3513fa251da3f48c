"""Types, constants, attributes and calls as objects of jaxlib's MLIR bindings, for lowering rules to build with.

All but `make_ir_context` need a current MLIR context, which a rule has.
"""

import functools
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import to_array
from mini_jax._core.types import ShapedArray
from mini_jax._xla import bindings, compiler

_constant_handlers: dict[type, Callable] = {}


def _ir() -> Any:
    return bindings.module("mlir.ir")


def make_ir_context() -> Any:
    """Returns a new context that knows the dialects of XLA's programs."""
    return compiler.new_mlir_context()


def dtype_to_ir_type(dtype: Any) -> Any:
    return _ir().Type.parse(syntax.element_type(ShapedArray((), dtype).storage.dtype))


def aval_to_ir_type(*args: Any) -> Any:
    """Returns the type of the last argument, a `ShapedArray`. Since JAX 0.10 a module context comes before it."""
    return _ir().Type.parse(syntax.tensor_type(args[-1]))


def aval_to_ir_types(*args: Any) -> tuple[Any]:
    return (aval_to_ir_type(*args),)


def token_type() -> Any:
    return _ir().Type.parse(syntax.TOKEN)


@functools.cache
def _dtypes_by_spelling() -> dict[str, np.dtype]:
    scalars = [*np.sctypeDict.values(), *vars(dtypes.ml_dtypes()).values()]
    found = [np.dtype(kind) for kind in scalars if isinstance(kind, type) and issubclass(kind, np.generic)]
    return {syntax.element_type(dtype): dtype for dtype in found if dtypes.is_supported(dtype)}


def aval_of(value: Any) -> ShapedArray:
    """Returns the type of an MLIR value that is an array."""
    tensor = _ir().RankedTensorType(value.type)
    return ShapedArray(tensor.shape, _dtypes_by_spelling()[str(tensor.element_type)])


def _dense(value: np.ndarray) -> Any:
    return _ir().Attribute.parse(syntax.typed_dense(value))


def i32_attr(i: int) -> Any:
    return ir_attribute(np.int32(i))


def i64_attr(i: int) -> Any:
    return ir_attribute(np.int64(i))


def dense_int_elements(xs: Any) -> Any:
    return _dense(np.asarray(xs, np.int64))


def dense_int_array(xs: Iterable[int]) -> Any:
    return _ir().DenseI64ArrayAttr.get(list(map(int, xs)))


def ir_attribute(val: Any) -> Any:
    """Returns the attribute for a number, a string, a NumPy array, or a list or dictionary of those."""
    ir = _ir()
    if isinstance(val, ir.Attribute):
        return val
    if isinstance(val, ir.Type):
        return ir.TypeAttr.get(val)
    if isinstance(val, str | bytes):
        return ir.StringAttr.get(val)
    if isinstance(val, Mapping):
        return ir.DictAttr.get({name: ir_attribute(item) for name, item in val.items()})
    if isinstance(val, list | tuple):
        return ir.ArrayAttr.get(list(map(ir_attribute, val)))
    if not dtypes.is_supported((value := np.asarray(val)).dtype):
        raise TypeError(f"No MLIR attribute stands for the {type(val).__name__} {val!r:.60}.")
    if isinstance(val, np.ndarray) or (kind := dtypes.kind(value.dtype)) == "c":
        return _dense(value)
    if kind == "f":
        return ir.FloatAttr.get(dtype_to_ir_type(value.dtype), float(value))
    return ir.Attribute.parse(f"{int(value)} : {syntax.element_type(value.dtype)}")


def register_constant_handler(type_: type, handler_fun: Callable) -> None:
    """Has `ir_constant` return `handler_fun(value, aval)` for the values of a class."""
    _constant_handlers[type_] = handler_fun


def ir_constant(val: Any, *, aval: ShapedArray | None = None) -> Any:
    """Builds the constant for an array or a scalar. Without `aval` it has the dtype that `jnp.asarray` gives."""
    for kind in type(val).__mro__:
        if kind in _constant_handlers:
            return _constant_handlers[kind](val, aval)
    is_plain = aval is not None and aval.kind != "x"
    attribute = _dense(np.asarray(val, aval and aval.dtype) if is_plain else to_array(val, "A constant")._stored())
    return _ir().Operation.create("stablehlo.constant", [attribute.type], attributes={"value": attribute}).result


def ir_constants(val: Any, *, aval: ShapedArray | None = None) -> tuple[Any, ...]:
    return tuple(flatten_ir_values([ir_constant(val, aval=aval)]))


def flatten_ir_values(xs: Iterable[Any]) -> list[Any]:
    """Returns the values, or the types, in a sequence of them, of operations and of further sequences."""
    flat = []
    for x in xs:
        if isinstance(x, _ir().Value | _ir().Type):
            flat.append(x)
        elif isinstance(x, _ir().Operation | _ir().OpView):
            flat.extend(x.results)
        elif isinstance(x, list | tuple | _ir().OpResultList):
            flat.extend(flatten_ir_values(x))
        else:
            raise TypeError(f"A lowering rule works with MLIR values, not the {type(x).__name__} {x!r:.60}.")
    return flat


def unflatten_ir_values_like_types(xs: Iterable[Any], ys: Sequence[Any]) -> list[Any]:
    """Groups values as `ys`, which are types and tuples of types, are grouped."""
    values = iter(xs)
    return [next(values) if isinstance(y, _ir().Type) else tuple(next(values) for _ in y) for y in ys]


def custom_call(
    call_target_name: str,
    *,
    result_types: Sequence[Any],
    operands: Sequence[Any],
    backend_config: str | bytes | Mapping[str, Any] = "",
    has_side_effect: bool = False,
    api_version: int = 2,
    operand_output_aliases: Mapping[int, int] | None = None,
    operand_layouts: Sequence[Sequence[int]] | None = None,
    result_layouts: Sequence[Sequence[int]] | None = None,
    extra_attributes: Mapping[str, Any] | None = None,
) -> Any:
    """Builds the call of a kernel, which is a typed one if its configuration is a dictionary. Returns the operation."""

    def row_major(types: Iterable[Any]) -> list[range]:
        return [range(getattr(each, "rank", 0))[::-1] for each in types]

    spelled = syntax.custom_call(
        call_target_name,
        str(ir_attribute(backend_config)),
        operand_layouts or row_major(x.type for x in operands),
        result_layouts or row_major(result_types),
        (operand_output_aliases or {}).items(),
        has_side_effect,
        4 if isinstance(backend_config, Mapping) else api_version,
    )
    attributes = {name: _ir().Attribute.parse(syntax.attribute(value)) for name, value in spelled.items()}
    attributes |= {name: ir_attribute(value) for name, value in (extra_attributes or {}).items()}
    return _ir().Operation.create("stablehlo.custom_call", list(result_types), list(operands), attributes)


def module_to_string(module: Any, enable_debug_info: bool | None = None) -> str:
    return module.operation.get_asm(enable_debug_info=bool(enable_debug_info))


def module_to_bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(code := io.BytesIO())
    return code.getvalue()
