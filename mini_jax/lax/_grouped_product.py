"""The ragged product of matrices, which a TPU computes without multiplying each row once for every group."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, Target
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._core.zeros import is_linear, is_nonzero, zero_for
from mini_jax._ops.contraction import host_dtype, product_dtype
from mini_jax._ops.families import Dims
from mini_jax._transforms.vmap import vmap


def by_group(x: Array, sizes: Array, axis: int, outer: tuple[int, ...]) -> Array:
    """Returns, along a new first axis, a copy of `x` for each group that is zero outside that group."""
    sizes = ops.convert(sizes, dtypes.default("i"))
    shape, axes = (sizes.shape[-1], *x.shape), (*(i + 1 for i in outer[: sizes.ndim - 1]), 0)
    order = sorted(range(sizes.ndim), key=axes.__getitem__)
    ends = ops.cumsum(sizes, sizes.ndim - 1)
    start, end = (
        ops.broadcast_in_dim(ops.transpose(v, order), shape, sorted(axes)) for v in (ops.sub(ends, sizes), ends)
    )
    position = ops.iota(sizes.dtype, shape, axis + 1)
    return ops.select(ops.and_(ops.le(start, position), ops.lt(position, end)), x, ops.zeros(x.aval.update(shape=())))


def _masked(x: Array, y: Array, sizes: Array, precision: Any, dtype: Any) -> Array:
    summed = ((0, 2), (0, 1)) if y.ndim == 3 else ((1,), (0,))
    return ops.dot_general(by_group(x, sizes, 0, ()), y, (summed, ((), ())), precision, dtype)


def _native(out: ShapedArray, x: Array, y: Array, sizes: Array, *, precision: Any, dtype: Any) -> Array:
    summed, group = (1, ", rhs_group_dimensions = [0]") if y.ndim == 3 else (0, "")
    numbers = f"lhs_contracting_dimensions = [{summed}], rhs_contracting_dimensions = [{summed}]"
    levels = [level.name for level in precision] if precision else ["DEFAULT"] * 2
    (product,) = ops.stablehlo(
        "chlo.ragged_dot",
        [x, y, sizes := ops.convert(sizes, dtypes.int32)],
        [out],
        ragged_dot_dimension_numbers=f"#chlo.ragged_dot<{numbers}, lhs_ragged_dimensions = [0]{group}>",
        precision_config=syntax.ints(f"#chlo<precision {level}>" for level in levels),
    )
    if y.ndim == 2:
        return product
    # XLA does not say what the rows past the last group hold.
    return ops.select(ops.lt(ops.iota(dtypes.int32, out.shape), ops.reduce_sum(sizes, [0])), product, 0)


class _GroupedProduct(Op):
    """The rows of `x` [m, k] are cut into groups. With `y` [groups, k, n], each is multiplied by its own matrix.

    With `y` [m, n], each group's rows of both are summed apart, which gives [groups, k, n].
    """

    def infer(self, x: ShapedArray, y: ShapedArray, sizes: ShapedArray, *, precision: Any, dtype: Any) -> ShapedArray:
        shape = (x.shape[0], y.shape[2]) if y.ndim == 3 else (*sizes.shape, x.shape[1], y.shape[1])
        return ShapedArray(shape, product_dtype("ragged_dot", x, y, dtype), x.weak_type and y.weak_type)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return (([0, None], [None, None, 1], [None]) if out.ndim == 2 else ([None, 1], [None, 2], [0]))[position]

    def legalizer(self, target: Target, out: ShapedArray, *avals: ShapedArray, precision: Any, dtype: Any) -> Callable:
        is_plain = all(x.dtype.name in ("float32", "bfloat16") for x in (*avals[:2], out))
        has_elements = all(is_static(x.size) and x.size for x in avals)
        if target.platform == "tpu" and is_plain and has_elements and isinstance(precision, tuple | None):
            return _native
        return lambda out, *operands, **params: _masked(*operands, **params)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        if (dtype := host_dtype(avals[:2], out)) is None or type(params["precision"]) not in (tuple, type(None)):
            return None

        def product(x: np.ndarray, y: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            rows, ends = np.arange(len(x))[:, None], np.cumsum(sizes)[:, None, None]
            copies = np.where((ends - sizes[:, None, None] <= rows) & (rows < ends), x.astype(dtype), dtype.type(0))
            return np.tensordot(copies, y.astype(dtype), ((0, 2), (0, 1)) if y.ndim == 3 else (1, 0))

        return product

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (x, y, sizes), (tx, ty, _), out = primals, tangents, self.bind(*primals, **params)
        terms = [self.bind(*pair, sizes, **params) for pair, t in (((tx, y), tx), ((x, ty), ty)) if is_nonzero(t)]
        if out.aval.kind not in dtypes.INEXACT or not terms:
            return out, zero_for(out)
        return out, ops.add(*terms) if len(terms) == 2 else terms[0]

    def transpose(self, cotangent: Any, x: Any, y: Any, sizes: Any, *, precision: Any, dtype: Any) -> list[Any]:
        if is_linear(x) and is_linear(y):
            raise NotImplementedError("ragged_dot is not linear in both operands at once, so it cannot be transposed.")
        if is_linear(x):
            rows, matrices = (cotangent, y) if cotangent.ndim == 2 else (y, cotangent)
            pair, target = (rows, ops.moveaxis(matrices, 1, 2)), x.aval
        else:
            pair, target = (x, cotangent), y.aval
        ct = grouped_product(*pair, sizes, precision, None if dtype is None else cotangent.dtype)
        ct = ops.convert(ct, target.dtype, target.weak_type)
        return [ct, None, None] if is_linear(x) else [None, ct, None]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        return vmap(lambda *operands: _masked(*operands, **params), tuple(dims))(*args), 0


grouped_product_p = _GroupedProduct("ragged_dot")


def grouped_product(x: Array, y: Array, sizes: Array, precision: Any, dtype: Any) -> Array:
    return grouped_product_p.bind(x, y, sizes, precision=precision, dtype=dtype)
