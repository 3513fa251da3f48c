"""Operations whose purpose is that the compiler may not simplify them away."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, any_unreduced
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.conversion import Identity
from mini_jax._ops.families import Dims

__all__ = ["fence", "fence_p", "joint_fence_p", "optimization_barrier", "optimization_barrier_p", "reduce_precision_p"]


def _barrier_on_nonzero(tangents: Sequence[Any]) -> list[Any]:
    nonzero = list(map(is_nonzero, tangents))
    return merge(nonzero, omit(nonzero, tangents), optimization_barrier(pick(nonzero, tangents)))


class _OptimizationBarrier(Op):
    propagates, linear_in = False, any_unreduced
    multiple_results = moves_data = True
    mask_role = "carries"

    def infer(self, *avals: ShapedArray) -> list[ShapedArray]:
        return list(avals)

    def lower(self, emit: Emitter, out: list[ShapedArray], *operands: Value) -> Any:
        return emit.op("stablehlo.optimization_barrier", operands, out)

    def host(self, *values: np.ndarray) -> Sequence[np.ndarray]:
        return values

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return self.bind(*primals), _barrier_on_nonzero(tangents)

    def transpose(self, cotangents: Sequence[Any], *args: Any) -> list[Any]:
        return [cotangent if is_linear(x) else None for cotangent, x in zip(_barrier_on_nonzero(cotangents), args)]

    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, Any]:
        return self.bind(*args), dims


optimization_barrier_p = _OptimizationBarrier("optimization_barrier")


def optimization_barrier(arrays: Sequence[Array]) -> list[Array]:
    """Returns the arrays, all computed before any is used. XLA moves and merges nothing across this point."""
    return optimization_barrier_p.bind(*arrays) if arrays else []


class _Fence(Identity):
    """Keeps what makes a value and what uses it in separate kernels. XLA removes a barrier before it fuses."""

    def lower(self, emit: Emitter, out: ShapedArray, x: Value) -> Value:
        return emit.fence(x)[0]


fence_p = _Fence("fence")
fence = fence_p.bind


class _JointFence(_OptimizationBarrier):
    """A fence for several values, all of which are computed before any is used."""

    def lower(self, emit: Emitter, out: list[ShapedArray], *operands: Value) -> Any:
        return emit.fence(*operands)


joint_fence_p = _JointFence("joint_fence")


class _ReducePrecision(Identity):
    """Rounds to a narrower float format. As in a conversion, tangents are rounded too."""

    moves_data = False

    def infer(self, x: ShapedArray, *, exponent_bits: int, mantissa_bits: int) -> ShapedArray:
        self.require(dtypes.FLOAT, x)
        if exponent_bits < 1 or mantissa_bits < 0:
            raise ValueError(
                f"reduce_precision needs exponent_bits >= 1 and mantissa_bits >= 0, not {exponent_bits, mantissa_bits}."
            )
        return x

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, **params: int) -> Value:
        return emit.op("stablehlo.reduce_precision", [x], out, {k: f"{v} : i32" for k, v in params.items()})

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return None if out.dtype == np.float16 else super().host_kernel(avals, out, params)  # Its subnormals matter.

    def host(self, x: np.ndarray, *, exponent_bits: int, mantissa_bits: int) -> np.ndarray:
        info, rounded = np.finfo(x.dtype), x
        if (dropped := info.nmant - mantissa_bits) > 0:  # To nearest, and ties to even.
            bits = x.view(f"u{x.itemsize}")
            rounded = ((bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped << dropped).view(x.dtype)
        if exponent_bits < info.nexp:
            top, size = 2 ** (exponent_bits - 1), np.abs(rounded)
            rounded = np.copysign(np.where(size >= 2.0**top, np.inf, np.where(size < 2.0 ** (2 - top), 0, size)), x)
        return np.where(np.isnan(x), x, rounded)

    def transpose(self, cotangent: Any, x: Any, **params: int) -> list[Any]:
        return [self.bind(cotangent, **params)]


reduce_precision_p = _ReducePrecision("reduce_precision")
