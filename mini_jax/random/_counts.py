"""Distributions of counts: Poisson, binomial, multinomial and geometric."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax.random._keys import split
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

__all__ = ["binomial", "geometric", "multinomial", "poisson"]


def _any(flags: Array) -> Array:
    return ops.reduce_or(flags, range(flags.ndim))


def _as_float(caller: str, name: str, value: Any) -> Array:
    """Returns a parameter as floats of at least 32 bits. A count has no derivative in it."""
    value = ops.stop_gradient(real_parameter(caller, name, value))
    return ops.convert(value, dtypes.float64 if dtypes.bits(value.dtype) == 64 else dtypes.float32)


def _arrivals(key: Array, like: Array, wait: Callable, in_time: Callable) -> Array:
    """Counts the events that happen while `in_time(clock)`. `wait(key)` returns the next key and the next gap."""

    def step(state: tuple) -> tuple:
        key, clock, count = state
        key, gap = wait(key)
        return key, clock + gap, count + ops.convert(in_time(clock), count.dtype)

    start = key, ops.full(like.shape, 0, like.dtype), ops.full(like.shape, -1, like.dtype)
    return lax.while_loop(lambda state: _any(in_time(state[1])), step, start)[2]


def _transformed_rejection(key: Array, a: Array, b: Array, sure: Array, judge: Callable, needed: Array) -> Array:
    """Hörmann's method (1993), for a hat with the constants `a` and `b`, under which heights up to `sure` are accepted.

    `judge(offset, margin, height, slope)` returns a proposal and whether it is accepted. As in JAX, each element keeps
    its latest accepted proposal until all have one. Nothing is drawn if no element is `needed`.
    """

    def attempt(state: tuple) -> tuple:
        key, for_place, for_height = subkeys(state[0], 3)
        u, height = unit(for_place, a.shape, a.dtype) - 0.5, unit(for_height, a.shape, a.dtype)
        margin = 0.5 - ops.abs(u)
        proposal, accepted = judge((2 * a / margin + b) * u, margin, height, a / (margin * margin) + b)
        accepted = accepted | ((margin >= 0.07) & (height <= sure))
        return key, ops.select(accepted, proposal, state[1]), state[2] & ~accepted

    start = key, ops.full(a.shape, 0, a.dtype), ops.broadcast_to(_any(needed), a.shape)
    return lax.while_loop(lambda state: _any(state[2]), attempt, start)[1]


def _log_poisson(mean: Array, k: Array, excess: Array, is_large: Array) -> Array:
    """Returns the log probability of the count `k = mean + excess`.

    Where the mean `is_large` the usual terms cancel, and Loader's expansion in `excess` (2000) takes their place.
    """
    v = excess / (2 * mean + excess)
    deviance = excess * v + 2 * k * v**3 * (1 / 3 + v * v * (1 / 5 + v * v / 7))
    stirling = 0.5 * ops.log(2 * math.pi * ops.max(k, 1)) + 1 / (12 * ops.max(k, 1))
    return ops.select(is_large, -deviance - stirling, -mean + k * ops.log(mean) - lax.lgamma(k + 1))


def _poisson_by_rejection(key: Array, mean: Array, fraction: Array, is_large: Array, needed: Array) -> Array:
    """Returns samples for means of 10 or more; where `is_large`, less the mean's whole part, which keeps them exact."""
    b = 0.931 + 2.53 * ops.sqrt(mean)
    hat = 1.1239 + 1.1328 / (b - 3.4)

    def judge(offset: Array, margin: Array, height: Array, slope: Array) -> tuple[Array, Array]:
        proposal = ops.floor(offset + ops.select(is_large, fraction, mean) + 0.43)
        excess = proposal - fraction
        k = ops.select(is_large, mean + excess, proposal)
        possible = (k >= 0) & ((margin >= 0.013) | (height <= margin))
        return proposal, possible & (ops.log(height * hat / slope) <= _log_poisson(mean, k, excess, is_large))

    return _transformed_rejection(key, -0.059 + 0.02483 * b, b, 0.9277 - 3.6224 / (b - 2), judge, needed)


@sampler("method")
def poisson(
    key: Any,
    lam: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: Any = None,
) -> Array:
    """Returns Poisson counts with the mean `lam`, or -1 where that is negative or NaN.

    A count that is too large for the dtype becomes its largest value.
    """
    check_choice("poisson", "method", method, "exact", "approximate")
    dtype, exact = sample_dtype("poisson", dtype, dtypes.REAL), _as_float("poisson", "lam", lam)
    exact = ops.broadcast_to(ops.min(exact, 1e30), sample_shape("poisson", shape, exact.shape))
    mean, whole = ops.convert(exact, dtypes.float32), ops.floor(exact)
    is_small, is_large = ~(mean >= 10), mean > 2**15

    def wait(key: Array) -> tuple[Array, Array]:
        key, for_gap = subkeys(key)
        return key, -ops.log(unit(for_gap, mean.shape, mean.dtype))

    few = _arrivals(key, mean, wait, lambda clock: clock < ops.select(is_small, mean, 0))
    fraction = ops.convert(exact - whole, mean.dtype)
    many = _poisson_by_rejection(key, ops.select(is_small, 1e5, mean), fraction, is_large, ~is_small)
    counted, base = ops.select(is_small, ops.select(mean == 0, 0, few), many), ops.select(is_large, whole, 0)
    # Integers add the two parts exactly; the sum of floats tells whether they have room.
    rounded = base + ops.convert(counted, base.dtype)
    if dtypes.kind(dtype) == "f":
        return ops.convert(rounded, dtype)
    total = ops.convert(base, dtype) + ops.convert(ops.convert(counted, dtypes.default("i")), dtype)
    room = float(dtypes.extreme(dtype, True))
    return ops.select((base < room) & (rounded < room), total, ops.convert(rounded, dtype))


# log(k!) less Stirling's formula at k + 1, for k up to 9. JAX's stream uses the last for every larger k too.
_STIRLING_ERRORS = [
    math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + (k + 1) - math.log(2 * math.pi) / 2 for k in range(10)
]


def _log_binomial_ratio(n: Array, p: Array, k: Array, mode: Array) -> Array:
    """Returns the logarithm of the probability of `k` successes over that of `mode` successes."""
    odds, table = p / (1 - p), np.array(_STIRLING_ERRORS, p.dtype)

    def error(count: Array) -> Array:
        return jnp.take(table, ops.convert(count, dtypes.int32), mode="clip")

    moderate = (
        (mode + 0.5) * ops.log((mode + 1) / (odds * (n - mode + 1)))
        + (n + 1) * ops.log((n - mode + 1) / (n - k + 1))
        + (k + 0.5) * ops.log(odds * (n - k + 1) / (k + 1))
        + (error(mode) + error(n - mode) - error(k) - error(n - k))
    )

    def log_weight(count: Array) -> Array:
        """Successes and failures are independent Poisson counts, given that their sum is `n`."""
        mean, rest = n * p, n * (1 - p)
        excess = count - mean
        return _log_poisson(mean, count, excess, mean > 1000) + _log_poisson(rest, n - count, -excess, rest > 1000)

    # The first form's rounding error grows in proportion to `n`.
    is_large = n * float(dtypes.finfo(n.dtype).eps) > 2**-6
    return lax.cond(
        _any(is_large), lambda: ops.select(is_large, log_weight(k) - log_weight(mode), moderate), lambda: moderate
    )


def _binomial_by_rejection(key: Array, n: Array, p: Array, needed: Array) -> Array:
    """Returns samples for `p` up to a half and `n * p` above 10."""
    spread, mode = ops.sqrt(n * p * (1 - p)), ops.floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    hat = (2.83 + 5.1 / b) * spread

    def judge(offset: Array, margin: Array, height: Array, slope: Array) -> tuple[Array, Array]:
        k = ops.floor(offset + (n * p + 0.5))
        return k, (k >= 0) & (k <= n) & (ops.log(height * hat / slope) <= _log_binomial_ratio(n, p, k, mode))

    return _transformed_rejection(key, -0.0873 + 0.0248 * b + 0.01 * p, b, 0.92 - 4.2 / b, judge, needed)


def _binomial(key: Array, n: Array, p: Array, shape: Shape) -> Array:
    n, p = ops.broadcast_to(ops.convert(n, p.dtype), shape), ops.broadcast_to(p, shape)
    valid, is_finite = (n >= 0) & (p >= 0) & (p <= 1), ops.is_finite(n)
    rarer = ops.select(valid, ops.abs(ops.min(p, 1 - p)), 0.01)  # The probability of the rarer outcome.
    is_small = ~(valid & is_finite) | (n * rarer <= 10)
    n = ops.floor(n)

    def wait(key: Array) -> tuple[Array, Array]:
        for_gap, key = subkeys(key)
        return key, ops.ceil(ops.log(unit(for_gap, shape, p.dtype)) / ops.log1p(-rarer))

    few = _arrivals(key, p, wait, lambda trials: trials <= ops.select(is_small & is_finite & valid, n, 0))
    many = _binomial_by_rejection(key, ops.select(is_small, 1e4, n), ops.select(is_small, 0.5, rarer), ~is_small)
    count = ops.select(is_small, few, many)
    count = ops.select(is_finite, ops.select(p < 0.5, count, n - count), n)
    return ops.select(valid, count, math.nan)


@sampler()
def binomial(
    key: Any, n: ArrayLike, p: ArrayLike, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Returns the number of successes in `n` trials of probability `p`, as floats. Invalid parameters give NaN."""
    dtype, n, p = sample_dtype("binomial", dtype), _as_float("binomial", "n", n), _as_float("binomial", "p", p)
    return ops.convert(_binomial(key, n, p, sample_shape("binomial", shape, n.shape, p.shape)), dtype)


@sampler("unroll")
def multinomial(
    key: Any,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    unroll: int | bool = 1,
) -> Array:
    """Returns how many of `n` trials fall into each category, by default as floats.

    The categories lie along the last axis of `p`, and of `shape`. `unroll` is passed to the `scan` over them.
    """
    dtype = sample_dtype("multinomial", dtype, "fiu")
    n, p = widened(real_parameter("multinomial", "n", n)), widened(real_parameter("multinomial", "p", p))
    n, p = promote_dtypes("multinomial", n, p, at_least=dtypes.INEXACT)
    n, p = _as_float("multinomial", "n", n), _as_float("multinomial", "p", p)
    if not p.ndim:
        raise ValueError("multinomial: p needs a last axis, with a probability for each category.")
    size = sample_shape("multinomial", shape, (*n.shape, 1), p.shape)
    p = ops.moveaxis(ops.broadcast_to(p, size), -1, 0)
    left = lax.cumsum(p, 0, reverse=True)
    shares = ops.clamp(0, p / ops.select(left == 0, 1, left), 1)  # Of the trials that no earlier category took.

    def take(trials: Array, category: tuple[Array, Array]) -> tuple[Array, Array]:
        count = _binomial(category[0], trials, category[1], size[:-1])
        return trials - count, count

    counts = lax.scan(take, ops.broadcast_to(n, size[:-1]), (split(key, size[-1]), shares), unroll=unroll)[1]
    return ops.convert(ops.moveaxis(counts, 0, -1), dtype)


@sampler()
def geometric(
    key: Any,
    p: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns the number of trials of probability `p` up to and including the first success.

    A count that is too large for the dtype becomes its largest value.
    """
    dtype, p = sample_dtype("geometric", dtype, dtypes.INTEGER), _as_float("geometric", "p", p)
    u = unit(key, sample_shape("geometric", shape, p.shape), p.dtype)
    failures = ops.floor(ops.div(ops.log(ops.select(u == 0, 1, u)), ops.log1p(-p)))
    return ops.convert(ops.select(p == 0, math.inf, failures + 1), dtype)
