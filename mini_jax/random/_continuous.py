"""Continuous distributions that are a formula of uniform or normal samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax, scipy
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax.random._integers import rademacher
from mini_jax.random._keys import random_bits, random_streams
from mini_jax.random._sampler import (
    between,
    check_choice,
    coarse_unit,
    off_zero,
    open_unit,
    prepare,
    sample_dtype,
    sample_shape,
    sampler,
    subkeys,
    unit,
)

__all__ = [
    "cauchy", "double_sided_maxwell", "exponential", "gumbel", "laplace", "logistic", "lognormal", "maxwell", "normal",
    "pareto", "rayleigh", "triangular", "uniform", "wald", "weibull_min",
]  # fmt: skip


@sampler()
def uniform(
    key: Any,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns floats spread evenly over `[minval, maxval)`."""
    if shape == () and {*np.shape(minval), *np.shape(maxval)} == {1}:
        shape = max(np.shape(minval), np.shape(maxval))  # As in JAX, bounds of one element shape a single sample.
    size, dtype, low, high = prepare("uniform", shape, dtype, minval=minval, maxval=maxval)
    u, low, high = coarse_unit(key, size, dtype), ops.convert(low, dtype), ops.convert(high, dtype)
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return u
    if dtypes.bits(dtype) < 16:
        return ops.max(low, between(u, low, high))
    scale = ops.select(ops.is_finite(ops.sub(high, low)), ops.scalar(1, dtype), 2)  # In case the width overflows.
    x = ops.mul(between(u, ops.div(low, scale), ops.div(high, scale)), scale)
    return ops.max(low, ops.min(x, ops.nextafter(high, low)))


def _symmetric_unit(key: Array, shape: Shape, dtype: Any) -> Array:
    """Returns uniform floats strictly between -1 and 1."""
    return between(unit(key, shape, dtype), float(dtypes.finfo(ops.accumulator(dtype)).epsneg) - 1, 1.0)


def signed_unit(key: Array, shape: Shape, dtype: Any, words: int) -> tuple[Array, Array, Array]:
    """Returns a uniform sample from (-1, 1) as whether it is negative, its size, and 1 less that size.

    It is the middle of the interval that all the bits of one or two words choose, so both tails are finely resolved.
    """
    dtype = ops.accumulator(dtype)
    width = dtypes.bits(dtype)
    first, *others = random_streams(key, width, shape, words)

    def fraction(leading: Array, *rest: Array) -> Array:
        below = (ops.convert(rest[0], dtype) + 0.5) * 2.0**-width if rest else 0.5
        return (ops.convert(leading << 1 >> 1, dtype) + below) * 2.0 ** (1 - width)

    return first >> (width - 1) == 1, fraction(first, *others), fraction(~first, *map(ops.not_, others))


def unrounded_normal(key: Array, shape: Shape, dtype: Any, mode: str = "low") -> Array:
    """Returns the samples of `normal`, in at least 32 bits."""
    if dtypes.kind(dtype) == "c":
        parts = (unrounded_normal(part, shape, dtypes.to_real(dtype), mode) for part in subkeys(key))
        return ops.complex(*[ops.div(part, math.sqrt(2)) for part in parts])
    if mode == "low":
        return ops.mul(math.sqrt(2), lax.erf_inv(_symmetric_unit(key, shape, dtype)))
    is_negative, size, rest = signed_unit(key, shape, dtype, 2 if mode == "highest" else 1)
    x = ops.select(size < 0.5, math.sqrt(2) * lax.erf_inv(size), -scipy.special.ndtri(rest / 2))
    return ops.select(is_negative, -x, x)


def unrounded_exponential(key: Array, shape: Shape, dtype: Any) -> Array:
    """Returns the samples of `exponential`, in at least 32 bits."""
    return -ops.log1p(-unit(key, shape, dtype))


@sampler("mode")
def normal(
    key: Any,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    *,
    mode: str | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns samples of the standard normal distribution. In complex ones, each part has variance 1/2.

    In float32, `mode="low"` reaches 5.4 deviations from the mean, "high" 6.3, and "highest" 9.1. The default is the
    option `jax_random_normal_mode`.
    """
    mode = config.random_normal_mode.value if mode is None else mode
    check_choice("normal", "mode", mode, "low", "high", "highest")
    dtype = sample_dtype("normal", dtype, dtypes.INEXACT)
    return ops.convert(unrounded_normal(key, sample_shape("normal", shape), dtype, mode), dtype)


@sampler()
def lognormal(
    key: Any,
    sigma: ArrayLike = np.float32(1),  # noqa: B008
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples whose logarithm is normal, with mean 0 and standard deviation `sigma`."""
    dtype = sample_dtype("lognormal", dtype, dtypes.INEXACT)
    size, _, spread = prepare("lognormal", shape, dtypes.to_real(dtype), sigma=sigma)
    x = unrounded_normal(key, size, dtype)
    return ops.convert(ops.exp(x * ops.convert(spread, x.dtype)), dtype)


@sampler()
def exponential(
    key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None
) -> Array:
    """Returns samples of the exponential distribution with mean 1."""
    size, dtype = prepare("exponential", shape, dtype)
    return ops.convert(unrounded_exponential(key, size, dtype), dtype)


@sampler()
def cauchy(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples of the standard Cauchy distribution."""
    size, dtype = prepare("cauchy", shape, dtype)
    u, largest = unit(key, size, dtype), float(dtypes.finfo(dtype).max)
    x = ops.tan(math.pi * (between(u, float(dtypes.finfo(u.dtype).eps), 1.0) - 0.5))
    return x if x.dtype == dtype else ops.convert(ops.clamp(-largest, x, largest), dtype)


@sampler()
def laplace(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples with the density `exp(-|x|) / 2`."""
    size, dtype = prepare("laplace", shape, dtype)
    u = _symmetric_unit(key, size, dtype)
    return ops.convert(ops.sign(u) * ops.log1p(-ops.abs(u)), dtype)


@sampler()
def logistic(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples of the standard logistic distribution."""
    size, dtype = prepare("logistic", shape, dtype)
    u = open_unit(key, size, dtype)
    return ops.convert(ops.log(u) - ops.log1p(-u), dtype)


def _exponential_from_64_bits(key: Array, shape: Shape) -> Array:
    """Returns float32 exponential samples that are finely spaced in both tails."""
    words = random_bits(key, 32, (2, *shape))
    in_lower_half = ops.lt(ops.index_axis(words, 0), ops.scalar(2**31, dtypes.uint32))
    distance = ops.convert(ops.select(in_lower_half, words, ops.not_(words)), dtypes.float32)  # From 0 or from 1.
    u = ops.index_axis(distance, 0) * 2.0**-32 + (ops.index_axis(distance, 1) + 0.5) * 2.0**-64
    return -ops.select(in_lower_half, ops.log1p(-u), ops.log(u))


@sampler("mode")
def gumbel(
    key: Any,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    mode: str | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples of the standard Gumbel distribution.

    With `mode="low"` float32 samples stay below 16, so events rarer than 1e-7 are missed. "high" draws twice the bits
    to lengthen that tail, and "highest" refines the other too. The default follows `jax_high_dynamic_range_gumbel`.
    """
    size, dtype = prepare("gumbel", shape, dtype)
    return ops.convert(unrounded_gumbel(key, size, dtype, gumbel_mode(mode)), dtype)


def gumbel_mode(mode: str | None) -> str:
    if mode is None:
        mode = "high" if config.high_dynamic_range_gumbel.value else "low"
    if mode not in ("low", "high", "highest"):
        raise ValueError(f"gumbel: mode must be 'low', 'high' or 'highest', not {mode!r}.")
    return mode


def unrounded_gumbel(key: Array, size: Shape, dtype: Any, mode: str) -> Array:
    """Returns the samples of `gumbel`, in at least 32 bits."""
    info = dtypes.finfo(ops.accumulator(dtype))
    eps, tiny = float(info.eps), float(info.tiny)
    if mode == "low":
        return -ops.log(-ops.log(ops.max(unit(key, size, dtype), tiny)))
    if mode == "highest" and info.bits == 32:
        return -ops.log(_exponential_from_64_bits(key, size))
    coarse, fine = unit(key, (2, *size), dtype)
    return -ops.log(-ops.log1p(-ops.select(coarse < 0.5, coarse + eps * fine + tiny, coarse)))


@sampler()
def pareto(
    key: Any,
    b: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples with the density `b / x**(b + 1)` for `x >= 1`."""
    size, dtype, index = prepare("pareto", shape, dtype, b=b)
    return ops.convert(ops.exp(unrounded_exponential(key, size, dtype) / index), dtype)


@sampler()
def weibull_min(
    key: Any, scale: ArrayLike, concentration: ArrayLike, shape: Sequence[int] = (), dtype: DTypeLike | None = None
) -> Array:
    """Returns samples that exceed `x` with probability `exp(-(x / scale)**concentration)`.

    One value is drawn for each element of `shape`, and the parameters are then broadcast against those.
    """
    _, dtype, size, power = prepare("weibull_min", None, dtype, scale=scale, concentration=concentration)
    x = unrounded_exponential(key, sample_shape("weibull_min", shape), dtype)
    return ops.convert(ops.mul(ops.pow(x, 1 / off_zero(power)), size), dtype)


@sampler()
def rayleigh(
    key: Any,
    scale: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns the lengths of vectors of two normal samples with standard deviation `scale`."""
    size, dtype, spread = prepare("rayleigh", shape, dtype, scale=scale)
    return ops.convert(spread * ops.sqrt(-2 * ops.log(open_unit(key, size, dtype))), dtype)


def _unrounded_maxwell(key: Array, shape: Shape, dtype: Any) -> Array:
    return ops.sqrt(ops.reduce_sum(ops.square(unrounded_normal(key, (*shape, 3), dtype)), [len(shape)]))


@sampler()
def maxwell(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns the lengths of vectors of three standard normal samples."""
    size, dtype = prepare("maxwell", shape, dtype)
    return ops.convert(_unrounded_maxwell(key, size, dtype), dtype)


@sampler()
def double_sided_maxwell(
    key: Any, loc: ArrayLike, scale: ArrayLike, shape: Sequence[int] = (), dtype: DTypeLike | None = None
) -> Array:
    """Returns `loc + scale * x`, where `x` is a Maxwell sample with a random sign.

    The result's shape is `shape` followed by that of the parameters, which also stands in for an empty `shape`.
    """
    own, dtype, centre, spread = prepare("double_sided_maxwell", None, dtype, loc=loc, scale=scale)
    whole = (prepare("double_sided_maxwell", shape, dtype)[0] or own) + own
    for_length, for_sign = subkeys(key)
    x = rademacher(for_sign, whole, spread.dtype) * _unrounded_maxwell(for_length, whole, dtype)
    return ops.convert(ops.add(ops.mul(x, spread), centre), dtype)


@sampler()
def wald(
    key: Any,
    mean: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples of the inverse Gaussian distribution with the given mean and a shape parameter of 1."""
    size, dtype, centre = prepare("wald", shape, dtype, mean=mean)
    for_roots, for_choice = subkeys(key)
    # Michael, Schucany and Haas (1976) choose between two roots, which are the mean times and over this ratio.
    half = ops.sqrt(centre) * ops.abs(unrounded_normal(for_roots, size, dtype)) / 2
    ratio = ops.square(half + ops.sqrt(1 + ops.square(half)))
    is_lesser = unit(for_choice, size, dtype) <= 1 / (1 + 1 / ratio)
    return ops.convert(ops.select(is_lesser, centre / ratio, centre * ratio), dtype)


@sampler()
def triangular(
    key: Any,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples whose density rises in a line from `left` to `mode`, and falls in a line to `right`."""
    size, dtype, low, peak, high = prepare("triangular", shape, dtype, left=left, mode=mode, right=right)
    u, width = unit(key, size, dtype), high - low
    rising = u * width < peak - low
    share = ops.select(rising, u, 1 - u)
    reach = ops.sqrt(share) * ops.sqrt(width) * ops.sqrt(ops.select(rising, peak - low, high - peak))
    return ops.convert(ops.select(rising, low + reach, high - reach), dtype)
