"""Means, variances and covariances."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import is_static
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.conversion import convert_with_warning
from mini_jax._ops.promotion import as_array, promote_dtypes, widened
from mini_jax._staged.fused import fused
from mini_jax.lax._length import length, yardstick
from mini_jax.numpy._mixed_integers import difference
from mini_jax.numpy._reductions import Axis, axes_of, fold, masked, operand, reduction

__all__ = ["average", "corrcoef", "cov", "mean", "nanmean", "nanstd", "nanvar", "std", "var"]


def _count(x: Array, axes: Sequence[int], mask: Array | None, keepdims: bool, dtype: Any) -> Array:
    """Returns how many elements a reduction meets."""
    if mask is None:
        count = math.prod(x.shape[axis] for axis in axes)
        return ops.scalar(float(count) if is_static(count) else count, dtype)

    return ops.convert(fold(ops.reduce_sum, ops.convert(mask, ops.index_dtype(x.size)), axes, None, keepdims), dtype)


def _mean_of(x: Array, axes: Sequence[int], mask: Array | None, keepdims: bool) -> Array:
    return ops.div(fold(ops.reduce_sum, x, axes, mask, keepdims), _count(x, axes, mask, keepdims, x.dtype))


def _mean(caller: str, x: Array, axis: Axis, dtype: Any, keepdims: bool, where: ArrayLike | None) -> Array:
    axes = axes_of(caller, x, axis)
    x, mask = masked(caller, x, where, caller == "nanmean")
    result_dtype = dtypes.to_inexact(x.dtype) if dtype is None else dtypes.requested(dtype, caller)
    working = ops.accumulator(result_dtype)
    if dtypes.kind(working) in dtypes.INTEGER:  # The count must fit.
        x, working = convert_with_warning(x, working), dtypes.default("u" if dtypes.kind(working) == "u" else "i")
    elif dtype is not None and dtypes.bits(result_dtype) == 16 and x.size <= 256:
        working = result_dtype  # It was asked for, and it counts this far exactly.
    return ops.convert(_mean_of(convert_with_warning(x, working), axes, mask, keepdims), result_dtype)


@reduction
def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Returns the mean over `axis`. Floats of 16 bits are summed in 32."""
    return _mean("mean", operand("mean", a, out), axis, dtype, keepdims, where)


@reduction
def nanmean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Returns the mean over `axis` of the elements that are not NaN."""
    return _mean("nanmean", operand("nanmean", a, out), axis, dtype, keepdims, where)


def _near_zero(x: Array, average: Callable[[Array], Array]) -> Array:
    """Returns floats that differ from `x` by a constant. Integers are moved first, while they have all their digits."""
    rough = widened(ops.convert(x, dtypes.to_inexact(x.dtype), x.weak_type))
    if x.aval.kind not in dtypes.INTEGER or dtypes.bits(x.dtype) < 32:
        return rough
    return difference(x, ops.convert(average(rough), x.dtype), rough.dtype)


def centred(x: Array, average: Callable[[Array], Array]) -> Array:
    """Returns `x` less its average, in at least 32 bits. A second pass removes what the first left by rounding."""
    x = _near_zero(x, average)
    x = ops.sub(x, average(x))
    return ops.sub(x, average(x))


def _squared_magnitude(x: Array) -> Array:
    return ops.add(ops.square(ops.real(x)), ops.square(ops.imag(x))) if x.aval.kind == "c" else ops.square(x)


@fused("caller", "axis", "dtype", "out", "keepdims")
def _spread(
    caller: str, a: ArrayLike, axis: Axis, dtype: Any, out: None, ddof: Any, keepdims: bool, where: Any, centre: Any
) -> Array:
    """The variance or the standard deviation, with or without NaN, as the name `caller` says."""
    x = operand(caller, a, out)
    axes, own, is_root = axes_of(caller, x, axis), dtypes.to_inexact(x.dtype), caller.endswith("std")
    result_dtype = dtypes.to_real(own) if dtype is None else dtypes.requested(dtype, caller)
    if dtype is not None and dtypes.kind(result_dtype) not in (
        "c" if x.aval.kind == "c" else INEXACT if is_root else dtypes.ANY
    ):
        raise ValueError(f"{caller}: {x.aval} cannot be worked on in dtype={result_dtype}; convert the result instead.")
    working = dtypes.float64 if dtypes.float64 in map(dtypes.to_real, (own, result_dtype)) else dtypes.float32
    x, mask = masked(caller, x, where, caller.startswith("nan"))
    if centre is None and x.aval.kind in dtypes.INTEGER and working == own:
        x = _near_zero(x, lambda y: _mean_of(y, axes, mask, True))
    x = ops.convert(x, dtypes.to_complex(working) if x.aval.kind == "c" else working)
    centre = (
        _mean_of(x, axes, mask, True) if centre is None else convert_with_warning(as_array(centre, caller), x.dtype)
    )
    deviations = ops.sub(x, centre) if mask is None else ops.select(mask, ops.sub(x, centre), 0)
    freedom = ops.sub(_count(x, axes, mask, keepdims, working), ops.convert(as_array(ddof, caller), working))
    freedom = ops.select(ops.gt(freedom, 0), freedom, math.nan)
    if is_root:  # The variance itself may be out of range.
        root = ops.expand_dims(length(deviations, sorted(axes)), axes if keepdims else ())
        return ops.convert(ops.div(root, ops.sqrt(freedom)), result_dtype)
    total = fold(ops.reduce_sum, _squared_magnitude(deviations), axes, None, keepdims)
    return ops.convert(ops.div(total, freedom), result_dtype)


def _one_ddof(caller: str, ddof: Any, correction: Any) -> Any:
    ddof = 0 if ddof is None else ddof
    if correction is not None and concrete_value(ddof) != 0:
        raise ValueError(f"{caller}: ddof and correction are two names for one thing; give only one.")
    return ddof if correction is None else correction


def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
) -> Array:
    """Returns the variance over `axis`. It is NaN unless there are more elements than `ddof`, alias `correction`."""
    return _spread("var", a, axis, dtype, out, _one_ddof("var", ddof, correction), keepdims, where, mean)


def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
) -> Array:
    """Returns the standard deviation over `axis`, which is the square root of `var`."""
    return _spread("std", a, axis, dtype, out, _one_ddof("std", ddof, correction), keepdims, where, mean)


def nanvar(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    *,
    correction: int | float | None = None,
) -> Array:
    """Returns the variance over `axis` of the elements that are not NaN."""
    return _spread("nanvar", a, axis, dtype, out, _one_ddof("nanvar", ddof, correction), keepdims, where, mean)


def nanstd(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    *,
    correction: int | float | None = None,
) -> Array:
    """Returns the standard deviation over `axis` of the elements that are not NaN."""
    return _spread("nanstd", a, axis, dtype, out, _one_ddof("nanstd", ddof, correction), keepdims, where, mean)


def spread_weights(caller: str, weights: Array, x: Array, axis: Axis) -> Array:
    """Returns weights in the shape of `x`, given them in that shape or in the shape of its axes `axis`."""
    if weights.shape == x.shape:
        return weights
    axes = axes_of(caller, x, axis)
    if axis is None or weights.shape != tuple(x.shape[dim] for dim in axes):
        raise ValueError(
            f"{caller}: weights of shape {weights.shape} fit neither {x.aval} nor its lengths along axis={axis}."
        )
    return ops.broadcast_in_dim(ops.transpose(weights, map(axes.index, sorted(axes))), x.shape, sorted(axes))


@fused("axis", "returned", "keepdims")
def average(
    a: ArrayLike, axis: Axis = None, weights: ArrayLike | None = None, returned: bool = False, keepdims: bool = False
) -> Any:
    """Returns the weighted mean over `axis`, and if `returned` the sum of the weights too."""
    x, *given = promote_dtypes("average", a, *([] if weights is None else [weights]), at_least=INEXACT)
    axes, dtype, wide = axes_of("average", x, axis), x.dtype, ops.accumulator(x.dtype)
    x = ops.convert(x, wide)
    if given:
        shares = spread_weights("average", ops.convert(given[0], wide), x, axis)
        x, total = ops.mul(x, shares), fold(ops.reduce_sum, shares, axes, None, keepdims)
    else:
        total = _count(x, axes, None, keepdims, wide)
    result = ops.convert(ops.div(fold(ops.reduce_sum, x, axes, None, keepdims), total), dtype)
    return (result, ops.broadcast_to(ops.convert(total, dtype), result.shape)) if returned else result


def _variables(caller: str, x: Array, rowvar: bool) -> Array:
    """Returns observations as a matrix with one variable in each row."""
    if x.ndim > 2:
        raise ValueError(f"{caller} takes a vector or a matrix of observations, not {x.aval}.")
    return ops.reshape(x, (1, x.size)) if x.ndim < 2 else x if rowvar else ops.transpose(x, (1, 0))


def _observation_weights(name: str, weights: ArrayLike, x: Array) -> Array:
    weights = as_array(weights, "cov")
    if weights.shape != x.shape[1:]:
        raise RuntimeError(f"cov: {name} needs one entry for each of {x.shape[1]} observations, but is {weights.aval}.")
    if name == "fweights" and weights.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"cov: fweights count repetitions, so they must be integers, not {weights.aval}.")
    return ops.convert(ops.abs(weights) if weights.aval.kind in "ifc" else weights, x.dtype)


def _covariance(
    caller: str, m: Any, y: Any, rowvar: bool, ddof: Any, fweights: Any, aweights: Any, dtype: Any
) -> tuple[Array, Any]:
    """Returns the matrix in at least 32 bits, and the dtype that the result is to have."""
    parts = promote_dtypes(caller, m, *([] if y is None else [y]), at_least=INEXACT)
    dtype = parts[0].dtype if dtype is None else dtypes.requested(dtype, caller)
    if dtypes.kind(dtype) not in INEXACT:
        raise ValueError(f"{caller}: dtype= must be a floating-point or complex type, not {dtype}.")
    given = [as_array(part, caller) for part in (m, y) if part is not None]
    rows = [_near_zero(_variables(caller, part, rowvar), lambda x: _mean_of(x, [1], None, True)) for part in given]
    x = ops.concatenate([ops.convert(row, widened(parts[0]).dtype) for row in rows])
    x = convert_with_warning(x, ops.accumulator(dtype))
    repeats, trust = (
        ops.full(x.shape[1:], 1, x.dtype) if weights is None else _observation_weights(name, weights, x)
        for name, weights in (("fweights", fweights), ("aweights", aweights))
    )
    weights = ops.mul(repeats, trust)
    total = ops.reduce_sum(weights, [0])
    x = centred(x, lambda x: ops.div(fold(ops.reduce_sum, ops.mul(x, weights), [1], None, True), total))
    if caller == "corrcoef":  # Its result has no unit, so choose one in which the products are in range.
        x = ops.div(x, ops.convert(ops.expand_dims(yardstick(length(ops.stop_gradient(x), [1])), [1]), x.dtype))
    lost = ops.mul(
        ops.convert(as_array(ddof, caller), x.dtype), ops.div(ops.reduce_sum(ops.mul(weights, trust), [0]), total)
    )
    weighted = ops.mul(ops.conj(x) if x.aval.kind == "c" else x, weights)
    return ops.div(ops.dot_general(x, weighted, (((1,), (1,)), ((), ()))), ops.max(ops.sub(total, lost), 0)), dtype


@fused("rowvar", "bias", "dtype")
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Returns the covariance matrix of the rows of `m` and `y`, or of their columns without `rowvar`.

    The signs of the weights are ignored.
    """
    ddof = int(not bias) if ddof is None else ddof
    matrix, dtype = _covariance("cov", m, y, rowvar, ddof, fweights, aweights, dtype)
    return ops.convert(ops.reshape(matrix, ()) if matrix.size == 1 else matrix, dtype)


@fused("rowvar", "dtype")
def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, dtype: DTypeLike | None = None) -> Array:
    """Returns Pearson's correlations between the rows of `x` and `y`, or between their columns without `rowvar`."""
    matrix, dtype = _covariance("corrcoef", x, y, rowvar, 1, None, None, dtype)
    on_diagonal = ops.eq(*[ops.iota(dtypes.int32, matrix.shape, axis) for axis in (0, 1)])
    scales = ops.sqrt(fold(ops.reduce_sum, matrix, [0], on_diagonal, False))
    matrix = ops.div(ops.div(matrix, scales), ops.expand_dims(scales, [1]))
    parts = [ops.real(matrix), ops.imag(matrix)] if matrix.aval.kind == "c" else [matrix]
    parts = [ops.min(ops.max(part, -1), 1) for part in parts]
    matrix = ops.complex(*parts) if len(parts) == 2 else parts[0]
    return ops.convert(ops.reshape(matrix, ()) if matrix.size == 1 else matrix, dtype)
