"""Continuous distributions that are a formula of uniform or normal samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import config, dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax.random._integers import rademacher
from mini_jax.random._keys import random_bits
from mini_jax.random._sampler import between, open_unit, prepare, sample_dtype, sampler, subkeys, unit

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
    size, dtype, low, high = prepare("uniform", shape, dtype, minval=minval, maxval=maxval)
    u = unit(key, size, dtype)
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return u
    if dtypes.bits(dtype) < 16:
        return ops.max(low, between(u, low, high))
    scale = ops.select(ops.is_finite(ops.sub(high, low)), ops.scalar(1, dtype), 2)  # In case the width overflows.
    x = ops.mul(between(u, ops.div(low, scale), ops.div(high, scale)), scale)
    return ops.max(low, ops.min(x, ops.nextafter(high, low)))


def _symmetric_unit(key: Array, shape: Shape, dtype: Any) -> Array:
    """Returns uniform floats strictly between -1 and 1."""
    return between(unit(key, shape, dtype), float(dtypes.finfo(dtype).epsneg) - 1, 1.0)


@sampler()
def normal(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples of the standard normal distribution. In complex ones, each part has variance 1/2."""
    dtype = sample_dtype("normal", dtype, dtypes.INEXACT)
    size, real = prepare("normal", shape, dtypes.to_real(dtype))
    if real != dtype:
        return ops.complex(*[ops.div(normal(part, size, real), math.sqrt(2)) for part in subkeys(key)])
    return ops.mul(math.sqrt(2), lax.erf_inv(_symmetric_unit(key, size, real)))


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
    shape, _, spread = prepare("lognormal", shape, dtypes.to_real(dtype), sigma=sigma)
    return ops.exp(normal(key, shape, dtype) * ops.convert(spread, dtype))


@sampler()
def exponential(
    key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None
) -> Array:
    """Returns samples of the exponential distribution with mean 1."""
    return -ops.log1p(-unit(key, *prepare("exponential", shape, dtype)))


@sampler()
def cauchy(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples of the standard Cauchy distribution."""
    u = unit(key, *prepare("cauchy", shape, dtype))
    return ops.tan(math.pi * (between(u, float(dtypes.finfo(u.dtype).eps), 1.0) - 0.5))


@sampler()
def laplace(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples with the density `exp(-|x|) / 2`."""
    u = _symmetric_unit(key, *prepare("laplace", shape, dtype))
    return ops.sign(u) * ops.log1p(-ops.abs(u))


@sampler()
def logistic(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns samples of the standard logistic distribution."""
    u = open_unit(key, *prepare("logistic", shape, dtype))
    return ops.log(u) - ops.log1p(-u)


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
    if mode is None:
        mode = "high" if config.high_dynamic_range_gumbel.value else "low"
    if mode not in ("low", "high", "highest"):
        raise ValueError(f"gumbel: mode must be 'low', 'high' or 'highest', not {mode!r}.")
    eps, tiny = float(dtypes.finfo(dtype).eps), float(dtypes.finfo(dtype).tiny)
    if mode == "low":
        return -ops.log(-ops.log(ops.max(unit(key, size, dtype), tiny)))
    if mode == "highest" and dtype == dtypes.float32:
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
    shape, dtype, index = prepare("pareto", shape, dtype, b=b)
    return ops.exp(exponential(key, shape, dtype) / index)


@sampler()
def weibull_min(
    key: Any, scale: ArrayLike, concentration: ArrayLike, shape: Sequence[int] = (), dtype: DTypeLike | None = None
) -> Array:
    """Returns samples that exceed `x` with probability `exp(-(x / scale)**concentration)`.

    One value is drawn for each element of `shape`, and the parameters are then broadcast against those.
    """
    _, dtype, size, power = prepare("weibull_min", None, dtype, scale=scale, concentration=concentration)
    return ops.mul(ops.pow(exponential(key, shape, dtype), 1 / power), size)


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
    return spread * ops.sqrt(-2 * ops.log(open_unit(key, size, dtype)))


@sampler()
def maxwell(key: Any, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None) -> Array:
    """Returns the lengths of vectors of three standard normal samples."""
    size, dtype = prepare("maxwell", shape, dtype)
    return ops.sqrt(ops.reduce_sum(ops.square(normal(key, (*size, 3), dtype)), [len(size)]))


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
    x = rademacher(for_sign, whole, dtype) * maxwell(for_length, whole, dtype)
    return ops.add(ops.mul(x, spread), centre)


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
    half = ops.sqrt(centre) * ops.abs(normal(for_roots, size, dtype)) / 2
    ratio = ops.square(half + ops.sqrt(1 + ops.square(half)))
    return ops.select(unit(for_choice, size, dtype) <= 1 / (1 + 1 / ratio), centre / ratio, centre * ratio)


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
    return ops.select(rising, low + reach, high - reach)
