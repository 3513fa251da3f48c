"""Comparing elements, and choosing between them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._core.primitive import Target
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_linear
from mini_jax._ops.families import Elementwise, Movement, unary, unbroadcast, with_scalars_adopted

__all__ = ["clamp", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "ordered", "select", "select_n", "select_n_p"]


class _Compare(Elementwise):
    def __init__(self, name: str, host: np.ufunc, kinds: str = dtypes.ANY) -> None:
        super().__init__(name, kinds, hlo="stablehlo.compare", host=host, result=lambda dtype: dtypes.bool_)

    def attributes(self, aval: ShapedArray) -> dict[str, Any]:
        return {"comparison_direction": f"#stablehlo<comparison_direction {self.name.upper()}>"}


class _Order(_Compare):
    def __init__(self, name: str, host: np.ufunc) -> None:
        super().__init__(name, host, dtypes.BOOL + dtypes.REAL)


class _Equality(_Compare):
    def __init__(self, name: str, host: np.ufunc) -> None:
        super().__init__(name, host, dtypes.ANY + "x")

    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        return self._on_storage if avals[0].kind == "x" else None

    def _on_storage(self, x: Array, y: Array) -> Array:
        parts = self(ops.to_storage(x), ops.to_storage(y))
        trailing = tuple(range(parts.ndim - len(x.dtype.storage_shape), parts.ndim))
        return (ops.reduce_and if self is eq else ops.reduce_or)(parts, trailing)


eq, ne = _Equality("eq", np.equal), _Equality("ne", np.not_equal)
lt: _Order = _Order("lt", np.less)
le: _Order = _Order("le", np.less_equal)
gt, ge = _Order("gt", np.greater), _Order("ge", np.greater_equal)
is_finite = unary("is_finite", dtypes.FLOAT, hlo="stablehlo.is_finite", host=np.isfinite, result=lambda _: dtypes.bool_)


def ordered(compare: Elementwise, x: Array, y: Array) -> Array:
    """Applies `lt`, `le`, `gt` or `ge`. Complex numbers go by real part, and then by imaginary part."""
    if x.aval.kind != "c":
        return compare(x, y)
    a, b = ops.real(x), ops.real(y)
    return select(eq(a, b), compare(ops.imag(x), ops.imag(y)), compare(a, b))


class _SelectN(Elementwise, Movement):
    mask_role = "narrows"

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [range(1, len(avals))]

    def infer(self, which: ShapedArray, *cases: ShapedArray) -> ShapedArray:
        if which.kind not in dtypes.BITS or (which.kind == "b" and len(cases) > 2):
            raise TypeError(f"select: a choice among {len(cases)} cases cannot be made by {which}.")
        self.require(self.kinds, *cases)
        return ShapedArray(self.joint_shape([which, *cases]), cases[0].dtype, all(case.weak_type for case in cases))

    def legalizer(self, target: Target, out: ShapedArray, which: ShapedArray, *cases: ShapedArray) -> Callable | None:
        return None if which.kind == "b" else lambda out, *operands: _by_halves(*operands)

    def lower(self, emit: Emitter, out: ShapedArray, which: Value, *cases: Value) -> Value:
        operands = [emit.broadcast(x, out.shape) for x in (which, cases[-1], cases[0])]
        return emit.op("stablehlo.select", operands, out)

    def host(self, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
        if which.dtype.kind == "b":
            return np.where(which, cases[-1], cases[0])
        result = np.broadcast_arrays(cases[0], which)[0]
        for index, case in enumerate(cases[1:], 1):
            result = np.where(which.astype(np.float64) >= index, case, result)
        return result

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        out = select_n(*primals)
        cases = [ops.zeros(t.aval.update(shape=())) if type(t) is Zero else t for t in tangents[1:]]
        return out, ops.broadcast_to(select_n(primals[0], *cases), out.shape)

    def transpose(self, cotangent: Any, which: Any, *cases: Any) -> list[Any]:
        zero, count = ops.zeros(cotangent.aval.update(shape=())), len(cases)
        return [None] + [
            unbroadcast(select_n(which, *[cotangent if j == i else zero for j in range(count)]), case.aval)
            if is_linear(case)
            else None
            for i, case in enumerate(cases)
        ]


def _by_halves(which: Array, *cases: Array, first: int = 0) -> Array:
    if len(cases) == 1 or first + 1 > dtypes.extreme(which.dtype, True):
        return select_n(ops.full(which.shape, False, bool), cases[0], cases[0])
    half = min(len(cases) // 2, dtypes.extreme(which.dtype, True) - first)
    halves = functools.partial(_by_halves, which)
    return select(
        lt(which, first + half), halves(*cases[:half], first=first), halves(*cases[half:], first=first + half)
    )


select_n_p = _SelectN("select_n", dtypes.ANY + "x0")


def select_n(which: Any, *cases: Any) -> Array:
    """Takes each element from the case that `which` numbers, False being 0. An index out of range is clamped."""
    operands = [to_array(which, "select: the condition"), *with_scalars_adopted(cases, "select")]
    return state.trace.process(select_n_p, operands, {})


def select(condition: Any, if_true: Any, if_false: Any) -> Array:
    """`where`, for cases of one dtype. One of them may be a Python scalar."""
    return select_n(condition, if_false, if_true)


def _clamp_partial(applies: Callable) -> Callable:
    return lambda t, low, x, high, out: select(applies(low, x, high), t, 0)


# `clamp(low, x, high)`. At a bound the derivative is zero, as in JAX.
clamp = Elementwise(
    "clamp",
    dtypes.ANY,
    expand=lambda low, x, high: ops.min(ops.max(low, x), high),
    partials=[
        _clamp_partial(lambda low, x, high: ops.and_(gt(low, x), lt(low, high))),
        _clamp_partial(lambda low, x, high: ops.and_(lt(low, x), lt(x, high))),
        _clamp_partial(lambda low, x, high: lt(high, ops.max(low, x))),
    ],
)
