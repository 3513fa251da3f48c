"""Random bits, booleans and evenly spread integers."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.random._keys import random_bits, random_streams
from mini_jax.random._sampler import (
    check_choice,
    real_parameter,
    sample_dtype,
    sample_shape,
    sampler,
    subkeys,
    unit,
    widened,
)

__all__ = ["bernoulli", "bits", "rademacher", "randint"]


@sampler("num_streams", "order")
def bits(
    key: Any,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    *,
    num_streams: int | None = None,
    out_sharding: Any = None,
    order: str | None = None,
) -> Any:
    """Returns unsigned integers whose bits are all random, or with `num_streams` a tuple of 1, 2 or 4 such arrays."""
    check_choice("bits", "num_streams", num_streams, None, 1, 2, 4)
    check_choice("bits", "order", order, None, "unordered")
    dtype = sample_dtype("bits", dtype, "u")
    width, shape = max(8, dtypes.bits(dtype)), sample_shape("bits", shape)
    if num_streams is None:
        return ops.convert(random_bits(key, width, shape), dtype)
    return tuple(ops.convert(stream, dtype) for stream in random_streams(key, width, shape, num_streams))


@sampler("mode")
def bernoulli(
    key: Any, p: ArrayLike = 0.5, shape: Sequence[int] | None = None, mode: str = "low", *, out_sharding: Any = None
) -> Array:
    """Returns booleans that are true with probability `p`.

    `p` is resolved to 1e-7, or to 2e-16 if it is float64. `mode="high"` squares that, at twice the cost.
    """
    if mode not in ("low", "high"):
        raise ValueError(f"bernoulli: mode must be 'low' or 'high', not {mode!r}.")
    p = as_array(p, "bernoulli")
    if p.aval.kind != "f":
        raise TypeError(f"bernoulli: p must be a floating-point probability, not {p.aval}.")
    size = sample_shape("bernoulli", shape, p.shape)
    if mode == "low":
        return ops.lt(unit(key, size, p.dtype), widened(p))
    coarse, fine = unit(key, (2, *size), p.dtype)
    return ops.lt(ops.mul(fine, float(dtypes.finfo(fine.dtype).eps)), ops.sub(widened(p), coarse))


@sampler()
def rademacher(
    key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None
) -> Array:
    """Returns -1 or 1 with equal probability, by default as integers."""
    dtype = sample_dtype("rademacher", dtype, dtypes.NUMBER)
    heads = bernoulli(key, 0.5, sample_shape("rademacher", shape))
    return ops.select(heads, ops.scalar(1, dtype), ops.scalar(-1, dtype))


def _saturated(x: Array, dtype: Any, limits: Any) -> Array:
    """Converts integers to `dtype`, stopping at the limits."""
    own = dtypes.iinfo(x.dtype)
    if own.min < limits.min:
        x = ops.max(x, ops.scalar(limits.min, x.dtype))
    if own.max > limits.max:
        x = ops.min(x, ops.scalar(limits.max, x.dtype))
    return ops.convert(x, dtype)


def _below(span: Array, high: Array, low: Array, may_be_wide: bool) -> Array:
    """Returns an integer below `span` from two random words. A span of 0 stands for the whole range."""
    width = dtypes.bits(span.dtype)
    # What the high word is worth modulo the span. It overflows to 0 for a span of more than half a word, as in JAX.
    worth = ops.rem(ops.square(ops.rem(ops.scalar(1 << width // 2, span.dtype), span)), span)
    result = ops.rem(ops.add(ops.mul(ops.rem(high, span), worth), ops.rem(low, span)), span)
    if not may_be_wide:
        return result
    # So the low word decides alone, and its last, partial run of `span` values favours small results. Where that bias
    # could pass 1.6%, the draws from that run are spread evenly with the high word's help.
    in_last_run = ops.gt(ops.sub(low, result), ops.neg(span))
    redraw = ops.and_(ops.gt(span, ops.scalar(1 << width - 6, span.dtype)), in_last_run)
    if width == 64:
        return ops.select(redraw, ops.mulhi(high, span), result)
    high, low, wide_span = (ops.convert(x, dtypes.integer(64, signed=False)) for x in (high, low, span))
    return ops.select(
        redraw, ops.convert(ops.rem(ops.or_(ops.shift_left(high, 32), low), wide_span), span.dtype), result
    )


@fused("shape", "dtype", "is_narrow", "to_the_top")
def _randint(key: Array, shape: Any, minval: Any, maxval: Any, dtype: Any, is_narrow: bool, to_the_top: bool) -> Array:
    bounds = [real_parameter("randint", "minval", minval), real_parameter("randint", "maxval", maxval)]
    bounds = [x if x.aval.kind in dtypes.INTEGER else ops.convert(x, dtypes.default("i")) for x in bounds]
    shape, limits = sample_shape("randint", shape, *[x.shape for x in bounds]), dtypes.iinfo(dtype)
    working = dtype if limits.bits >= 32 else dtypes.int32
    unsigned = dtypes.integer(dtypes.bits(working), signed=False)
    low, high = (_saturated(x, working, limits) for x in bounds)
    # A `maxval` beyond the dtype makes the dtype's largest value possible too.
    beyond = ops.scalar(to_the_top, dtypes.bool_)
    if dtypes.iinfo(bounds[1].dtype).max > limits.max:
        beyond = ops.or_(beyond, ops.gt(bounds[1], ops.scalar(limits.max, bounds[1].dtype)))
    span = ops.add(ops.convert(ops.sub(high, low), unsigned), ops.convert(beyond, unsigned))
    first, second = (random_bits(part, dtypes.bits(unsigned), shape) for part in subkeys(key))
    offset = _below(ops.select(ops.gt(high, low), span, 1), first, second, limits.bits >= 32 and not is_narrow)
    return ops.convert(ops.add(low, ops.convert(offset, working)), dtype)


@sampler(fuse=False)
def randint(
    key: Any,
    shape: Sequence[int],
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns integers spread evenly over `[minval, maxval)`, cut to the range of the dtype.

    Where that interval is empty, the result is `minval`.
    """
    dtype = sample_dtype("randint", dtype, dtypes.INTEGER, TypeError)
    is_narrow = type(minval) is int and type(maxval) is int and maxval - minval <= 2**26
    lowest, highest = dtypes.extreme(dtype, False), dtypes.extreme(dtype, True)
    for bound in (minval, maxval) if dtypes.bits(dtype) >= dtypes.bits(dtypes.default("i")) else ():
        if type(bound) is int and not min(lowest, dtypes.extreme(dtypes.default("i"), False)) <= bound <= highest + 1:
            raise OverflowError(f"randint: the bound {bound} lies outside the range of {dtype}.")
    to_the_top = type(maxval) is int and maxval > highest
    low, high = (ops.scalar(min(max(x, lowest), highest), dtype) if type(x) is int else x for x in (minval, maxval))
    return _randint(key, shape, low, high, dtype, is_narrow, to_the_top)
