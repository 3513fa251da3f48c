"""The truncated normal distribution, by inverting its distribution function."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax, scipy
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._staged.fused import fused
from mini_jax.random._continuous import signed_unit
from mini_jax.random._sampler import between, check_choice, prepare, sampler, unit

__all__ = ["truncated_normal"]

# Beyond this, erf is so near ±1 that few floats lie between its values at the bounds.
_TAIL = 2.5


def _central_quantile(u: Array, lower: Array, upper: Array) -> Array:
    # erf is ±1 long before 30, and an infinite bound would make the derivative NaN.
    ends = [lax.erf(ops.div(ops.clamp(-30, bound, 30), math.sqrt(2))) for bound in (lower, upper)]
    limit = 1 - float(dtypes.finfo(u.dtype).epsneg)
    return ops.mul(math.sqrt(2), lax.erf_inv(ops.clamp(-limit, between(u, *ends), limit)))


def _mills_ratio(x: Array) -> Array:
    """Returns the probability beyond `x` over the density at `x`, for positive `x`."""
    near, far = ops.min(x, 8), ops.max(x, 8)
    fraction = far
    for term in range(16 if x.dtype == dtypes.float64 else 5, 0, -1):  # Laplace's continued fraction.
        fraction = far + term / fraction
    direct = math.sqrt(math.pi / 2) * lax.erfc(near / math.sqrt(2)) * ops.exp(near * near / 2)
    return ops.select(x < 8, direct, 1 / fraction)


def _tail_quantile(u: Array, start: Array, end: Array) -> Array:
    """Returns the quantile for `_TAIL <= start <= end`, working with the distance from `start`."""
    first = _mills_ratio(start)

    def decay(distance: Array, ratio: Array) -> Array:
        """Minus the logarithm of the share of the tail that lies further out. Its slope is `1 / ratio`."""
        return distance * (start + distance / 2) - ops.log(ratio / first)

    width = ops.min(end - start, 80 / start)  # What lies beyond is less than exp(-80) of the whole.
    target = -ops.log((1 - u) + u * ops.exp(-decay(width, _mills_ratio(start + width))))
    distance = 2 * (target / start) / (1 + ops.sqrt(1 + 2 * (target / start) / start))
    for _ in range(4 if u.dtype == dtypes.float64 else 2):  # Newton's method.
        ratio = _mills_ratio(start + distance)
        distance = distance + (target - decay(distance, ratio)) * ratio
    return start + distance


def _with_tails(central: Array, u: Array, lower: Array, upper: Array) -> Array:
    """Replaces the quantiles of the intervals that lie wholly in a tail."""
    mirrored, in_tail = upper < -_TAIL, (upper < -_TAIL) | (lower > _TAIL)
    u = ops.max(u, float(dtypes.finfo(u.dtype).eps) / 2)
    start = ops.select(in_tail, ops.select(mirrored, -upper, lower), _TAIL)
    end = ops.select(in_tail, ops.select(mirrored, -lower, upper), _TAIL + 1)
    x = _tail_quantile(ops.select(mirrored, 1 - u, u), start, end)
    return ops.select(in_tail, ops.select(mirrored, -x, x), central)


def _fine_quantile(key: Array, shape: Any, dtype: Any, lower: Array, upper: Array) -> Array:
    """Returns the quantile at a uniform sample that is as fine near 1 as near 0, measured from the nearer bound."""
    is_negative, _, rest = signed_unit(key, shape, dtype, 1)
    sign = ops.select(is_negative == (lower < -upper), ops.full_like(rest, 1), -1)
    ends = sign * lower, sign * upper
    return sign * scipy.stats.truncnorm.ppf(rest / 2, ops.select(sign > 0, *ends), ops.select(sign < 0, *ends))


@fused("shape", "dtype", "is_central", "mode")
def _truncated_normal(key: Array, lower: Any, upper: Any, shape: Any, dtype: Any, is_central: bool, mode: str) -> Array:
    shape, dtype, lower, upper = prepare("truncated_normal", shape, dtype, lower=lower, upper=upper)
    if mode == "high":
        x = _fine_quantile(key, shape, dtype, lower, upper)
    else:
        x = _central_quantile(u := unit(key, shape, dtype), lower, upper)
        x = x if is_central else _with_tails(x, u, lower, upper)
    least, most = (
        ops.nextafter(ops.convert(lower, dtype), math.inf),
        ops.nextafter(ops.convert(upper, dtype), -math.inf),
    )
    return ops.min(ops.max(ops.convert(x, dtype), least), most)


@sampler(fuse=False)
def truncated_normal(
    key: Any,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    mode: str = "low",
    out_sharding: Any = None,
) -> Array:
    """Returns standard normal samples that lie strictly between `lower` and `upper`, however far out those are.

    `mode="high"` uses all the bits of each word, and computes the quantile as `scipy.stats.truncnorm` does.
    """
    check_choice("truncated_normal", "mode", mode, "low", "high")
    is_central = isinstance(lower, int | float) and isinstance(upper, int | float) and lower <= _TAIL >= -upper
    return _truncated_normal(key, lower, upper, shape, dtype, bool(is_central), mode)
