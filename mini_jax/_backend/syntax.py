"""StableHLO's spelling of types, constants, strings and attributes."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax._core import dtypes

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


def array(values: Iterable[Any]) -> str:
    """Returns a list-of-integers attribute."""
    items = ", ".join(map(str, values))
    return f"array<i64: {items}>" if items else "array<i64>"


def layouts(orders: Iterable[Iterable[int]]) -> str:
    """Returns the layouts attribute of a custom call, given each value's axes from minor to major."""
    lists = [list(order) for order in orders]
    return ints(f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in lists)


def custom_call(
    target: str,
    config: str,
    operand_layouts: Iterable[Iterable[int]],
    result_layouts: Sequence[Iterable[int]],
    aliases: Iterable[tuple[int, int]],
    has_side_effect: bool,
    api_version: int = 4,
) -> str:
    """Returns the attributes of a kernel's call. Each alias is an operand, and the result that may overwrite it."""
    # A typed kernel's attributes are spelled as in JAX's programs, which are what plugins are tested with.
    setting = "mhlo.backend_config" if api_version == 4 else f"api_version = {api_version} : i32, backend_config"
    text = (
        f"call_target_name = {string(target)}, {setting} = {config}, "
        f"has_side_effect = {str(has_side_effect).lower()}, "
        f"operand_layouts = {layouts(operand_layouts)}, result_layouts = {layouts(result_layouts)}"
    )
    spelled = [
        f"#stablehlo.output_operand_alias<output_tuple_indices = {[result] * (len(result_layouts) > 1)}, "
        f"operand_index = {operand}, operand_tuple_indices = []>"
        for operand, result in aliases
    ]
    return f"{text}, output_operand_aliases = {ints(spelled)}" if spelled else text
