"""StableHLO's spelling of types, constants, strings and attributes."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mini_jax._base import errors
from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray, is_padded

# An operation's attributes by name, with values as `attribute` takes them.
Attributes = Mapping[str, Any]
# Stands where a type would, for the value that orders side effects.
TOKEN: Any = "!stablehlo.token"

# XLA aborts the process when a size overflows 64 bits. This leaves room for its sums, and is far beyond any memory.
_MOST_BYTES = 2**56


@functools.cache
def element_type(dtype: np.dtype) -> str:
    kind, bits = dtypes.kind(dtype), dtypes.bits(dtype)
    if kind == "c":
        return f"complex<f{bits // 2}>"
    if kind == "f":
        return "bf16" if dtype.name == "bfloat16" else f"f{bits}{dtype.name.partition('_')[2].upper()}"
    return {"b": "i1", "i": f"i{bits}", "u": f"ui{bits}"}[kind]


@functools.lru_cache(4096)
def tensor_type(aval: Any) -> str:
    if aval is TOKEN:
        return TOKEN
    stored = aval.storage
    if math.prod([dim for dim in stored.shape if type(dim) is int and dim]) * stored.dtype.itemsize >= _MOST_BYTES:
        raise ValueError(f"An array of type {aval} is too large: the limit is 2**56 bytes.")
    if type(stored.size) is not int and is_padded(stored.size):
        message = f"The size of {aval} has a value only inside the jitted function that it comes from."
        raise errors.UnexpectedTracerError(f"{message} Return it from there, instead of keeping it.")
    dims = "".join([f"{dim}x" if type(dim) is int else "?x" for dim in stored.shape])
    return f"tensor<{dims}{element_type(stored.dtype)}>"


def dense(value: np.ndarray) -> str:
    """Returns a constant's elements, exactly."""
    kind = dtypes.kind(value.dtype)
    if not value.size:
        return "dense<>"
    if kind == "b":
        return f"dense<{str(value.tolist()).lower()}>"
    if kind in dtypes.INTEGER and (not value.ndim or dtypes.bits(value.dtype) < 8):
        return f"dense<{value.tolist()}>"
    if kind == "f" and not value.ndim:
        return f"dense<0x{value.tobytes()[::-1].hex().upper()}>"
    return f'dense<"0x{value.tobytes().hex().upper()}">'


def typed_dense(value: np.ndarray) -> str:
    """Returns an array as an attribute."""
    return f"{dense(value)} : {tensor_type(ShapedArray(value.shape, value.dtype))}"


def string(text: str | bytes) -> str:
    """Returns any text as a string literal."""
    data = text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace")
    return '"' + re.sub(rb"[^ !#-\[\]-~]", lambda byte: b"\\%02X" % byte[0][0], data).decode() + '"'


def symbol(name: str) -> str:
    """Returns a readable identifier made from any text."""
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", name)[:80] or "_"


def ints(values: Iterable[Any]) -> str:
    """Returns `[1, 2]`, as the fields of dimension-number attributes are written."""
    return f"[{', '.join(map(str, values))}]"


def names(values: Sequence[Any]) -> str:
    return ", ".join([x.name for x in values])


def types(values: Sequence[Any]) -> str:
    return ", ".join([x.type for x in values])


def declared(values: Sequence[Any]) -> str:
    return ", ".join([f"{x.name}: {x.type}" for x in values])


class Padding(tuple):
    """The attribute with a `(before, after)` for each axis."""


class Layouts(tuple):
    """The attribute with each of a kernel's operands' or results' axes, from minor to major."""


def attribute(value: Any) -> str:
    """Returns an attribute's value: a tuple of sizes, a flag, a 64-bit integer, or text that is spelled already."""
    if isinstance(value, Padding):
        return f"dense<{ints(map(ints, value)) if value else ''}> : tensor<{len(value)}x2xi64>"
    if isinstance(value, Layouts):
        return ints(f"dense<{list(order) or ''}> : tensor<{len(order)}xindex>" for order in value)
    if isinstance(value, tuple):
        return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else f"{value} : i64"


def attributes(values: Attributes) -> str:
    return f"{{{', '.join([f'{name} = {attribute(value)}' for name, value in values.items()])}}}"


def with_frontend_attributes(values: Attributes, more: Mapping[str, str]) -> Attributes:
    """Returns an operation's attributes with more frontend attributes, unless it has its own of the same names."""
    own = values.get("mhlo.frontend_attributes", "{}")[1:-1]
    names = {key: key if key.isidentifier() and key.isascii() else string(key) for key in sorted(more)}
    added = [f"{name} = {string(more[key])}" for key, name in names.items() if f", {name} = " not in f", {own}"]
    return {**values, "mhlo.frontend_attributes": f"{{{', '.join(filter(None, [own, *added]))}}}"}


def custom_call(
    target: str,
    config: str,
    operand_layouts: Iterable[Sequence[int]],
    result_layouts: Sequence[Sequence[int]],
    aliases: Iterable[tuple[int, int]],
    has_side_effect: bool,
    api_version: int = 4,
) -> dict[str, Any]:
    """Returns the attributes of a kernel's call. Each alias is an operand, and the result that may overwrite it."""
    # A typed kernel's attributes are spelled as in JAX's programs, which are what plugins are tested with.
    untyped = {"api_version": f"{api_version} : i32", "backend_config": config}
    found = {
        "call_target_name": string(target),
        **({"mhlo.backend_config": config} if api_version == 4 else untyped),
        "has_side_effect": has_side_effect,
        "operand_layouts": Layouts(operand_layouts),
        "result_layouts": Layouts(result_layouts),
    }
    spelled = [
        f"#stablehlo.output_operand_alias<output_tuple_indices = {[result] if len(result_layouts) > 1 else []}, "
        f"operand_index = {operand}, operand_tuple_indices = []>"
        for operand, result in aliases
    ]
    return found | {"output_operand_aliases": ints(spelled)} if spelled else found
