"""Operations that keep the values, or the bits, and change the type or nothing at all."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base import errors
from mini_jax._base.context import QUIET, state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.primitive import Op, Target, is_exotic
from mini_jax._core.tracing import untraced
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, zero_for
from mini_jax._ops.families import Dims, Linear

__all__ = [
    "Identity",
    "bitcast",
    "bitcast_convert_type_p",
    "convert",
    "convert_element_type_p",
    "convert_with_warning",
    "copy",
    "copy_p",
    "from_storage",
    "stop_gradient",
    "stop_gradient_p",
    "to_storage",
]


class _KeepsAxes(Op):
    """An operation on one array that touches at most its last axis."""

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        return self.bind(ops.moveaxis(args[0], dims[0], 0), **params), 0

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        return out, zero_for(out)


def _saturate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts floats to integers as XLA does: NaN gives 0, and the rest stop at the type's limits."""
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    if ((wide > limits.min - 1) & (wide < limits.max)).all():
        return wide.astype(dtype)
    high, low = np.array(limits.max, dtype), np.array(limits.min, dtype)
    inside = np.where(np.isnan(wide), 0, wide).astype(dtype)
    return np.where(wide >= limits.max, high, np.where(wide <= limits.min, low, inside))


def _relabels(x: ShapedArray, stored: ShapedArray) -> bool:
    return x.kind == "x" and x.dtype.convertible and x.dtype.storage_dtype == stored.dtype


class _Convert(Op):
    mask_role = "carries"

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        rounds = avals[0].kind in dtypes.INEXACT and dtypes.kind(params["new_dtype"]) not in dtypes.INEXACT
        return [] if rounds else [(0,)]

    def infer(self, x: ShapedArray, *, new_dtype: Any, weak_type: bool) -> ShapedArray:
        out = x.update(dtype=new_dtype, weak_type=weak_type)
        if _relabels(x, out) or _relabels(out, x):
            return out
        if x.kind not in dtypes.ANY or out.kind not in dtypes.ANY:
            raise (TypeError if "0" in (x.kind, out.kind) else ValueError)(f"{x} cannot be converted to {new_dtype}.")
        return out

    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray, **params: Any) -> Callable | None:
        return self._from_complex if x.kind == "c" and out.kind not in "cx" else None

    def _from_complex(self, out: ShapedArray, z: Array, **params: Any) -> Array:
        return ops.ne(z, 0) if out.kind == "b" else self.bind(ops.real(z), **params)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, **params: Any) -> Value:
        return x if "x" in (x.aval.kind, out.kind) else emit.convert(x, out.dtype)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        (aval,) = avals
        if "x" in (aval.kind, out.kind):
            return np.asarray
        if is_exotic(out) and aval.dtype != out.dtype:
            return None
        if out.kind in dtypes.INTEGER and aval.kind in dtypes.INEXACT:
            return lambda x: _saturate(x.real if aval.kind == "c" else x, out.dtype)
        if aval.kind == "c" and out.kind == "f":
            return np.real
        return (lambda x: x.astype(np.float32)) if is_exotic(aval) and aval.dtype != out.dtype else np.asarray

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        aval = out.aval.to_tangent_aval()
        return out, Zero(aval) if aval.kind == "0" else convert(tangents[0], aval.dtype, aval.weak_type)

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        if x.aval.kind in dtypes.BITS and cotangent.aval.kind in dtypes.INEXACT:
            return [Zero(x.aval.to_tangent_aval())]
        return [convert(cotangent, x.aval.dtype, x.aval.weak_type)]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        return self.bind(*args, **params), dims[0]


convert_element_type_p = _Convert("convert_element_type")


def convert(x: Array, dtype: Any, weak_type: bool = False) -> Array:
    """Returns `x` with exactly this dtype and weakness. Complex to real keeps the real part."""
    aval = x.aval
    if aval.dtype == dtype and aval.weak_type == weak_type:
        return x
    params = {"new_dtype": dtypes.as_dtype(dtype), "weak_type": weak_type}
    if not aval.ndim and type(x := untraced(x)) is ArrayImpl and x._buf is None and not x.committed:
        # A constant is converted now, so that programs get a literal rather than an equation.
        out = convert_element_type_p.result_type([x], params)
        if out.kind != "x" and (kernel := convert_element_type_p.host_kernel([aval], out, params)) is not None:
            return ops.scalar(QUIET.copy().run(kernel, x._host), out.dtype, weak_type)
    return state.trace.process(convert_element_type_p, (x,), params)


def convert_with_warning(x: Array, dtype: Any, weak_type: bool = False) -> Array:
    """`convert`, with NumPy's warning when imaginary parts are lost."""
    if x.aval.kind == "c" and dtypes.kind(dtype) in dtypes.REAL:
        errors.warn(f"Converting {x.aval} to {dtype} drops the imaginary parts.", np.exceptions.ComplexWarning)
    return convert(x, dtype, weak_type)


class _Bitcast(_KeepsAxes):
    def infer(self, x: ShapedArray, *, new_dtype: Any) -> ShapedArray:
        if x.dtype != new_dtype and not (x.kind in dtypes.REAL and dtypes.kind(new_dtype) in dtypes.REAL):
            raise TypeError(f"bitcast_convert_type works between integers and floats, not from {x} to {new_dtype}.")
        old, new = dtypes.bits(x.dtype), dtypes.bits(new_dtype)
        if old >= new:
            return ShapedArray(x.shape + (old // new,) * (old > new), new_dtype)
        if x.shape[-1:] != (new // old,):
            raise ValueError(
                f"bitcast_convert_type: to become {new_dtype}, {x} needs a last axis of size {new // old}."
            )
        return ShapedArray(x.shape[:-1], new_dtype)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, new_dtype: Any) -> Value:
        return x if x.aval.dtype == new_dtype else emit.op("stablehlo.bitcast_convert", [x], out)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        if min(dtypes.bits(avals[0].dtype), dtypes.bits(out.dtype)) < 8:
            return None
        return lambda x: x.reshape(-1).view(out.dtype).reshape(out.shape)


bitcast_convert_type_p = _Bitcast("bitcast_convert_type")


def bitcast(x: Array, dtype: Any) -> Array:
    """Reads the bits of `x` as `dtype`. A change of width adds or removes a last axis."""
    return bitcast_convert_type_p.bind(x, new_dtype=dtypes.as_dtype(dtype))


class Identity(Linear):
    """An operation that returns its operand, and matters only to transformations."""

    moves_data = True
    mask_role: str | None = "carries"

    def infer(self, x: ShapedArray, **params: Any) -> ShapedArray:
        return x

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, **params: Any) -> Value:
        return x

    def host(self, x: np.ndarray, **params: Any) -> np.ndarray:
        return x

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        return [cotangent]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        return self.bind(*args, **params), dims[0]


class _StopGradient(Identity):
    def impl(self, x: Array) -> Array:
        return x

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return stop_gradient(primals[0]), zero_for(primals[0])


class _Copy(Identity):
    def transpose(self, cotangent: Any, x: Any) -> list[Any]:
        return [copy(cotangent)]


copy_p, stop_gradient_p = _Copy("copy"), _StopGradient("stop_gradient")
copy, stop_gradient = copy_p.bind, stop_gradient_p.bind


class _Reinterpret(_KeepsAxes):
    """Passes between an extended dtype and its storage, which is the same data."""

    moves_data = True
    lower, host = Identity.lower, Identity.host  # type: ignore[assignment]

    def infer(self, x: ShapedArray, *, dtype: Any) -> ShapedArray:
        if dtype is None:
            return x.storage
        out = ShapedArray(x.shape[: x.ndim - len(dtype.storage_shape)], dtype)
        if not out.storage.matches(x):
            stored = ShapedArray(dtype.storage_shape, dtype.storage_dtype)
            raise TypeError(f"Each {dtype} is stored as {stored}, so {x} cannot hold them.")
        return out


_reinterpret_p = _Reinterpret("reinterpret")


def to_storage(x: Array) -> Array:
    """Returns the ordinary array that holds an array of an extended dtype."""
    return _reinterpret_p.bind(x, dtype=None)


def from_storage(x: Array, dtype: dtypes.ExtendedDType) -> Array:
    """Undoes `to_storage`."""
    return _reinterpret_p.bind(x, dtype=dtype)
