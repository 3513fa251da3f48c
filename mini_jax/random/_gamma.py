"""The gamma distribution, and those that are built from it. Their samples can be differentiated in the parameters."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._transforms.vmap import vmap
from mini_jax.random._continuous import unrounded_exponential, unrounded_normal
from mini_jax.random._integers import rademacher
from mini_jax.random._keys import key_impl, split
from mini_jax.random._sampler import check_choice, is_minute, off_zero, prepare, sample_shape, sampler, subkeys, unit

__all__ = ["ball", "beta", "chisquare", "dirichlet", "f", "gamma", "generalized_normal", "loggamma", "t"]


def _cubed_normal(key: Array, d: Array) -> Array:
    """Returns `v` such that `d * v` is a gamma sample of shape `d + 1/3`, by Marsaglia and Tsang's method (2000)."""
    dtype, c = d.dtype, (1 / 3) / ops.sqrt(d)
    # For such shapes no proposal is truly rejected, and the test would only measure rounding.
    is_huge = d > max(1e4, 1 / float(dtypes.finfo(dtype).eps))

    def propose(state: tuple) -> tuple:
        key, for_x = subkeys(state[0])
        return key, unrounded_normal(for_x, (), dtype), ops.scalar(True, bool)

    def attempt(state: tuple) -> tuple:
        key, for_x, for_u = subkeys(state[0], 3)
        start = for_x, ops.scalar(0, dtype), ops.scalar(False, bool)
        x = lax.while_loop(lambda inner: ~inner[2] | (1 + inner[1] * c <= 0), propose, start)[1]
        root, square, u = 1 + x * c, x * x, unit(for_u, (), dtype)
        v = root * root * root
        rejected = (u >= 1 - 0.0331 * (square * square)) & (ops.log(u) >= square * 0.5 + d * (1 - v + ops.log(v)))
        return key, v, rejected & ~is_huge

    return lax.while_loop(lambda state: state[2], attempt, (key, ops.scalar(1, dtype), ops.scalar(True, bool)))[1]


def _one_sample(in_logs: bool, key: Array, a: Array) -> Array:
    for_cube, for_boost = subkeys(key)
    # A shape below 1 is raised by 1, and the sample then scaled down by a power of a uniform one.
    boosted = a < 1
    d = ops.select(boosted, a + 1, a) - 1 / 3
    v, u = _cubed_normal(for_cube, d), unit(for_boost, (), a.dtype)
    if in_logs:
        sample = ops.log(d) + ops.log(v) + ops.select(boosted & (u != 0), ops.log1p(-u) * (1 / a), 0)
    else:
        sample = d * v * ops.select(boosted, ops.pow(1 - u, 1 / a), 1)
    return ops.select(a < 0, float("nan"), sample)


@self_contained
@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _samples(in_logs: bool, key: Array, a: Array) -> Array:
    """Returns a sample, or its logarithm, for each element of `a`. Each has a key of its own."""
    operands, draw = (split(key, a.size), ops.reshape(a, (a.size,))), functools.partial(_one_sample, in_logs)
    if key_impl(key) in ("rbg", "unsafe_rbg"):  # Under vmap these would draw from the first key alone.
        return ops.reshape(lax.map(lambda pair: draw(*pair), operands), a.shape)
    return ops.reshape(vmap(draw)(*operands), a.shape)


@_samples.defjvp
def _samples_jvp(in_logs: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiates a sample as the quantile that it is, at a fixed probability."""
    key, a = primals
    sample = _samples(in_logs, key, a)
    if not in_logs:
        return sample, tangents[1] * ops.select(sample == 0, 0, lax.random_gamma_grad(a, sample))
    # Near 0 the distribution function is x**a / gamma(a + 1), which serves where x itself would underflow.
    is_tiny = sample < (-40 if a.dtype == dtypes.float64 else -20)
    x = ops.exp(ops.select(is_tiny, 0, sample))
    rise = ops.select(is_tiny, lax.digamma(a + 1) - sample, lax.random_gamma_grad(a, x))
    # The slope itself may overflow, so its two factors are applied in turn: a tangent of 0 then stays 0.
    rise, run = ops.select(sample == -math.inf, 0, rise), ops.select(is_tiny, a, x)
    return sample, tangents[1] * rise / ops.select(run == 0, 1, run)


def _log_samples(key: Array, a: Array, shape: Shape) -> Array:
    """Returns logarithms that will be exponentiated, where an overflowing slope would meet a result that is flat."""
    return _samples(True, key, ops.broadcast_to(ops.select(is_minute(a), ops.stop_gradient(a), a), shape))


def _exp(x: Array) -> Array:
    """`exp`, with no slope where it overflows. Infinite ones would cancel to NaN."""
    overflows = x > math.log(float(dtypes.finfo(x.dtype).max))
    return ops.select(overflows, math.inf, ops.exp(ops.select(overflows, 0, x)))


@sampler("method")
def gamma(
    key: Any,
    a: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: Any = None,
) -> Array:
    """Returns samples with a density in proportion to `x**(a - 1) * exp(-x)`.

    For small `a` many of them round to 0; `loggamma` keeps those apart.
    """
    check_choice("gamma", "method", method, "exact", "approximate")
    size, dtype, order = prepare("gamma", shape, dtype, a=a)
    return ops.convert(_samples(False, key, ops.broadcast_to(order, size)), dtype)


@sampler("method")
def loggamma(
    key: Any,
    a: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: Any = None,
) -> Array:
    """Returns the logarithms of the samples that `gamma` gives, computed without underflow."""
    check_choice("loggamma", "method", method, "exact", "approximate")
    size, dtype, order = prepare("loggamma", shape, dtype, a=a)
    return ops.convert(_samples(True, key, ops.broadcast_to(order, size)), dtype)


@sampler("method")
def chisquare(
    key: Any,
    df: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: Any = None,
) -> Array:
    """Returns samples of the chi-squared distribution with `df` degrees of freedom."""
    check_choice("chisquare", "method", method, "exact", "approximate")
    shape, dtype, degrees = prepare("chisquare", shape, dtype, df=df)
    return ops.convert(2 * gamma(key, degrees / 2, shape, degrees.dtype), dtype)


@sampler("method")
def beta(
    key: Any,
    a: ArrayLike,
    b: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: Any = None,
) -> Array:
    """Returns samples from [0, 1] with a density in proportion to `x**(a - 1) * (1 - x)**(b - 1)`."""
    check_choice("beta", "method", method, "exact", "approximate")
    size, dtype, *orders = prepare("beta", shape, dtype, a=a, b=b)
    first, second = (_log_samples(part, order, size) for part, order in zip(subkeys(key), orders))
    return ops.convert(ops.logistic(first - second), dtype)


@sampler()
def dirichlet(
    key: Any,
    alpha: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns vectors that sum to 1, given concentrations along the last axis of `alpha`, which `shape` omits."""
    own, dtype, orders = prepare("dirichlet", None, dtype, alpha=alpha)
    if not own:
        raise ValueError("dirichlet: alpha needs a last axis, with a concentration for each category.")
    size = sample_shape("dirichlet", shape, own[:-1])
    logs, last = _log_samples(key, orders, (*size, own[-1])), [len(size)]
    weights = ops.exp(logs - ops.expand_dims(ops.reduce_max(ops.stop_gradient(logs), last), last))
    return ops.convert(weights / ops.expand_dims(ops.reduce_sum(weights, last), last), dtype)


def _log_mean_square(key: Array, df: Array, shape: Shape) -> Array:
    """Returns the logarithm of a chi-squared sample over its degrees of freedom, which is 0 for infinitely many."""
    is_infinite = df == float("inf")
    half = ops.select(is_infinite, 1, df / 2)
    return ops.select(is_infinite, 0, _log_samples(key, half, shape) - ops.log(half))


@sampler()
def t(
    key: Any,
    df: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples of Student's t distribution with `df` degrees of freedom."""
    size, dtype, degrees = prepare("t", shape, dtype, df=df)
    for_normal, for_scale = subkeys(key)
    scale = _exp(-0.5 * _log_mean_square(for_scale, degrees, size))
    return ops.convert(unrounded_normal(for_normal, size, dtype) * scale, dtype)


@sampler()
def f(
    key: Any,
    dfnum: ArrayLike,
    dfden: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns samples of the F distribution, given the degrees of freedom of its numerator and denominator."""
    size, dtype, above, below = prepare("f", shape, dtype, dfnum=dfnum, dfden=dfden)
    for_below, for_above = subkeys(key)
    logs = _log_mean_square(for_above, above, size) - _log_mean_square(for_below, below, size)
    return ops.convert(_exp(logs), dtype)


def _sign_and_log_power(key: Array, p: Array, shape: Shape) -> tuple[Array, Array]:
    """Returns the sign of a generalized normal sample `x`, and `log(|x|**p)`."""
    for_size, for_sign = subkeys(key)
    return rademacher(for_sign, shape, p.dtype), _log_samples(for_size, 1 / p, shape)


@sampler()
def generalized_normal(
    key: Any, p: ArrayLike, shape: Sequence[int] = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None
) -> Array:
    """Returns samples with a density in proportion to `exp(-|x|**p)`."""
    size, dtype, power = prepare("generalized_normal", shape, dtype, p=p)
    power = off_zero(power)
    sign, logs = _sign_and_log_power(key, power, size)
    return ops.convert(sign * _exp(logs / power), dtype)


@sampler("d")
def ball(
    key: Any,
    d: int,
    p: ArrayLike = 2,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns points spread evenly inside the unit ball of the `p`-norm, along a last axis of size `d`."""
    if as_array(p, "ball").ndim:
        raise ValueError("ball: p must be a scalar; map over several with vmap.")
    size, dtype, power = prepare("ball", shape, dtype, p=p)
    whole, last = sample_shape("ball", (*size, canonicalize_dim(d, "ball: d"))), [len(size)]
    # Barthe, Guédon, Mendelson and Naor (2005): normalise generalized normal samples, with an exponential one as slack.
    for_point, for_slack = subkeys(key)
    power = off_zero(power)
    sign, logs = _sign_and_log_power(for_point, power, whole)
    total = ops.reduce_sum(ops.exp(logs), last) + unrounded_exponential(for_slack, size, dtype)
    return ops.convert(sign * ops.exp((logs - ops.expand_dims(ops.log(total), last)) / power), dtype)
