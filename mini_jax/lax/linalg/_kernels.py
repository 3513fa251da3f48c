"""Calls of native kernels, as functions of arrays. Only the rules that lower for one platform use them."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._xla import kernels

# A result's shape without the batch, and its dtype. A shape of None is one scalar for the whole batch.
Result = tuple[Any, Any]
STATUS: Result = ((), dtypes.int32)  # LAPACK's `info`, which is 0 on success.

_PREFIXES = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}


class _Kernel(Primitive):
    multiple_results, propagates = True, False

    def infer(self, *avals: ShapedArray, results: tuple, **params: Any) -> list[ShapedArray]:
        return list(results)

    def lower(
        self, emit: Emitter, out: Any, *operands: Value, results: tuple, target: str, config: str, **how: Any
    ) -> Any:
        return emit.custom_call(target, operands, out, config, **how)


_kernel_p = _Kernel("kernel")


def _typed(first: Array, results: Sequence[Result], rank: int = 2) -> tuple[ShapedArray, ...]:
    """Returns the results' types, given an operand that has `rank` axes after its batch."""
    batch = first.shape[: first.ndim - rank]
    return tuple(ShapedArray(() if shape is None else (*batch, *shape), dtype) for shape, dtype in results)


def like(x: Array | ShapedArray, rank: int = 2) -> Result:
    return x.shape[x.ndim - rank :], x.dtype


def _attribute(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):  # LAPACK's one-letter options, and other enumerations.
        return f"{ord(value)} : ui8"
    return syntax.string(value) if isinstance(value, str) else f"{value} : i32"


def native(
    target: str,
    operands: Sequence[Array],
    results: Sequence[Result],
    *,
    rank: int = 2,
    in_place: Sequence[int] = (0,),
    by_rows: bool = False,
    **options: Any,
) -> list[Array]:
    """Calls a kernel of jaxlib, whose matrices are stored by columns. A `?` in `target` is LAPACK's type letter."""
    first = operands[0]
    if first.aval.kind in dtypes.INEXACT and first.dtype not in _PREFIXES:
        raise NotImplementedError(f"Linear algebra on this device takes no {first.dtype}; use .astype('float32').")
    kernels.prepare(target)
    name = target.replace("?", _PREFIXES.get(first.dtype, ""))
    config = ", ".join(f"{key} = {_attribute(value)}" for key, value in options.items())
    matrix_ndim = first.ndim - rank + 2

    def layout(ndim: int) -> list[int]:
        order = list(range(ndim))[::-1]
        return [order[1], order[0], *order[2:]] if ndim == matrix_ndim and not by_rows else order

    how = {"layout": layout, "in_place": in_place, "batch": first.ndim - rank}
    return _kernel_p.bind(*operands, results=_typed(first, results, rank), target=name, config=config, **how)


def rewritten(target: str, operands: Sequence[Array], results: Sequence[Result], config: str = "") -> list[Array]:
    """Calls no kernel, but names a blocked algorithm that XLA writes out in the call's place."""
    attributes = {"call_target_name": syntax.string(target), "backend_config": syntax.string(config)}
    return ops.stablehlo("custom_call", operands, _typed(operands[0], results), **attributes)


def triangle(lower: bool) -> bytes:
    return b"L" if lower else b"U"


def vectors_mode(wanted: bool) -> bytes:
    return b"V" if wanted else b"N"


def magma_mode(use_magma: bool | None) -> str:
    return "auto" if use_magma is None else "on" if use_magma else "off"
