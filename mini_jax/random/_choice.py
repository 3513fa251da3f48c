"""Shuffling, and choosing among given items or categories."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, Target
from mini_jax._core.propagation import Correspondence, Types, surviving
from mini_jax._core.tracing import concrete
from mini_jax._core.types import (
    Shape,
    ShapedArray,
    canonicalize_axis,
    canonicalize_shape,
    depends_on_data,
    inserted,
    is_padded,
    is_static,
    reaches,
    without,
)
from mini_jax._core.typing import ArrayLike
from mini_jax._core.zeros import zero_for
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax._ops.sizes.rooms import fixed_bound
from mini_jax._passes.cpu.ynnpack import SMALLEST_LIBRARY_REDUCTION
from mini_jax._passes.padding import interpreter as padding
from mini_jax._staged.fused import fused
from mini_jax.random._continuous import gumbel_mode, unrounded_gumbel
from mini_jax.random._integers import randint
from mini_jax.random._keys import random_bits
from mini_jax.random._sampler import real_parameter, sample_shape, sampler, subkeys, unit, widened

__all__ = ["categorical", "choice", "permutation"]

# A float32 uniform has 2**23 values. Among this many items, it would give each a share that is percents off.
_MANY = 2**19
# For how many items no sort, one sort, two and so on are enough: the cube of their number is below that of the keys.
_ENOUGH_FOR = [1, 1625, 2_642_245, 2**32 - 1]


@fused("axis")
def _shuffled(key: Array, x: Array, axis: int) -> Array:
    """Sorts by random words, often enough that ties are unlikely to survive."""
    most = fixed_bound(x.size) if is_padded(x.size) or is_static(x.size) else 2**32 - 1
    for enough in _ENOUGH_FOR:
        if most in (0, 1) or (enough > 1 and most <= enough):
            break
        key, for_order = subkeys(key)
        shuffled = lax.sort_key_val(random_bits(for_order, 32, x.shape), x, axis)[1]
        x = ops.select(ops.gt(x.size, enough), shuffled, x) if depends_on_data(x.size) else shuffled
    return x


@fused("count")
def _random_order(key: Array, count: int) -> Array:
    return _shuffled(key, ops.iota(dtypes.default("i"), (count,)), 0)


def _count(caller: str, x: Array) -> int:
    count = np.asarray(concrete(x, f"{caller} needs the number of items.")).item()
    if count != int(count) or count < 0:
        raise ValueError(f"{caller}: the number of items must be a whole number and not negative, but is {count}.")
    return int(count)


@sampler(fuse=False)
def permutation(key: Any, x: ArrayLike, axis: int = 0, independent: bool = False, *, out_sharding: Any = None) -> Array:
    """Returns `x` shuffled along an axis, or a shuffled `arange(x)` for an integer.

    With `independent`, each vector along the axis gets an order of its own.
    """
    if is_padded(x):
        return _random_order(key, x)  # type: ignore[arg-type]
    items = as_array(x, "permutation")
    axis = canonicalize_axis(axis, items.ndim or 1, "permutation")
    if not items.ndim:
        if items.aval.kind not in dtypes.INTEGER:
            raise TypeError(f"permutation takes an integer, or an array with at least one axis, not {items.aval}.")
        return _random_order(key, _count("permutation", items))
    if items.aval.kind != "x" and (independent or items.ndim == 1):
        return _shuffled(key, items, axis)
    if independent:
        return jnp.take_along_axis(items, _shuffled(key, ops.iota(dtypes.int32, items.shape, axis), axis), axis)
    return jnp.take(items, _random_order(key, items.shape[axis]), axis, unique_indices=True)


def _refined_unit(key: Array, shape: Shape, dtype: Any) -> Array:
    """`unit` with twice the digits, in float64."""
    coarse, fine = unit(key, shape, dtype), unit(subkeys(key)[1], shape, dtypes.float32)
    step = float(dtypes.finfo(coarse.dtype).eps)
    return ops.add(ops.convert(coarse, dtypes.float64), ops.mul(ops.convert(fine, dtypes.float64), step))


def _needs_refining(count: int, dtype: Any) -> bool:
    return dtype != dtypes.float64 and (is_static(count) or is_padded(count)) and count >= _MANY


def _noise(key: Array, shape: Shape, dtype: Any, mode: str | None, count: int) -> Array:
    """Returns Gumbel noise that is fine enough to find the largest of `count` scores without ties."""
    mode = gumbel_mode(mode)
    if mode == "low" and _needs_refining(count, dtype):
        return ops.convert(-ops.log(-ops.log(_refined_unit(key, shape, dtype))), dtypes.float32)
    return unrounded_gumbel(key, shape, dtype, mode)


@fused("shape", "replace", "mode")
def _weighted_positions(key: Array, p: Array, shape: tuple, replace: bool, mode: str | None) -> Array:
    if replace:
        u = (_refined_unit if _needs_refining(p.size, p.dtype) else unit)(key, shape, p.dtype)
        with config.enable_x64(True):
            totals = lax.cumsum(ops.convert(p, u.dtype))
            positions = jnp.searchsorted(totals, totals[-1] * (1 - u))
    else:  # The largest of the log weights plus Gumbel noise are a sample without replacement.
        positions = lax.top_k(_noise(key, p.shape, p.dtype, mode, p.size) + ops.log(widened(p)), math.prod(shape))[1]
    return ops.reshape(ops.convert(positions, dtypes.default("i")), shape)


@sampler(fuse=False)
def choice(
    key: Any,
    a: ArrayLike,
    shape: Sequence[int] = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    mode: str | None = None,
) -> Array:
    """Returns items drawn along an axis of `a`, or from `arange(a)` for an integer. `shape` takes that axis's place.

    The weights `p` need not sum to 1. `mode` is passed to `gumbel`, which serves weighted draws without replacement.
    """
    items, shape = as_array(a, "choice"), canonicalize_shape(shape, "choice")
    axis = canonicalize_axis(axis, items.ndim, "choice") if items.ndim else 0
    count, draws = items.shape[axis] if items.ndim else _count("choice", items), math.prod(shape)
    if draws == 0:
        return ops.zeros(items.aval.update((*items.shape[:axis], *shape, *items.shape[axis + 1 :]), weak_type=False))
    if count == 0 or (not replace and draws > count):
        raise ValueError(f"choice cannot draw {draws} of {count} items{'' if replace else ' with replace=False'}.")
    if p is not None:
        (weights,) = promote_dtypes("choice", real_parameter("choice", "p", p), at_least=dtypes.INEXACT)
        if weights.shape != (count,):
            raise ValueError(
                f"choice: p needs one weight for each of the {count} items, but has shape {weights.shape}."
            )
        positions = _weighted_positions(key, weights, shape, bool(replace), mode)
    elif replace:
        positions = randint(key, shape, 0, count)
    else:
        positions = ops.reshape(ops.slice_axis(_random_order(key, count), 0, draws), shape)
    return jnp.take(items, positions, axis, mode="fill") if items.ndim else positions


class _Winner(Op):
    """`argmax` of scores that have just been drawn."""

    def infer(self, scores: ShapedArray, *, axis: int, dtype: Any) -> ShapedArray:
        return ShapedArray(without(scores.shape, [axis]), dtype)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return surviving(avals[0].ndim, [params["axis"]])

    def legalizer(self, target: Target, out: ShapedArray, scores: ShapedArray, *, axis: int, dtype: Any) -> Callable:
        is_large = reaches(scores.size, SMALLEST_LIBRARY_REDUCTION) and reaches(scores.shape[axis], 8)

        def winner(out: ShapedArray, scores: Array, **params: Any) -> Array:
            # A second reader makes the CPU store the scores, instead of drawing them in a loop that cannot vectorise.
            if is_large and target.platform == "cpu":
                top = ops.expand_dims(ops.reduce_peak(scores, [axis]), [axis])
                scores = ops.select(ops.lt(scores, top), -math.inf, scores)
            return ops.argmax(scores, axis, dtype)

        return winner

    def host(self, scores: np.ndarray, *, axis: int, dtype: Any) -> np.ndarray:
        return scores.argmax(axis)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return (out := self.bind(*primals, **params)), zero_for(out)

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, axis: int, dtype: Any) -> tuple[Any, int]:
        return self.bind(ops.moveaxis(args[0], dims[0], 0), axis=axis + 1, dtype=dtype), 0


winner_p = _Winner("winner")
padding.rule(winner_p)(padding.by_legalizing)


def _recentred(logits: Array, axis: int) -> Array:
    """Subtracts the largest logit where it is so far from 0 that noise added to it would be rounded away."""
    top = ops.expand_dims(ops.reduce_max(ops.stop_gradient(logits), [axis]), [axis])
    limit = max(64.0, 1e-3 / float(dtypes.finfo(logits.dtype).eps))
    return logits - ops.select(ops.is_finite(top) & (ops.abs(top) > limit), top, 0)


@sampler("axis", "replace", "mode")
def categorical(
    key: Any,
    logits: ArrayLike,
    axis: int = -1,
    shape: Sequence[int] | None = None,
    replace: bool = True,
    mode: str | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns positions along `axis`, drawn with the probabilities `softmax(logits, axis)`.

    `shape` must end with the other axes of `logits`; with `replace=False`, the draws along its leading axes are
    distinct. For `mode`, see `gumbel`.
    """
    (scores,) = promote_dtypes("categorical", real_parameter("categorical", "logits", logits), at_least=dtypes.INEXACT)
    axis = canonicalize_axis(axis, scores.ndim, "categorical")
    count, batch = scores.shape[axis], without(scores.shape, [axis])
    size = sample_shape("categorical", shape, batch)
    extra = len(size) - len(batch)
    draws = math.prod(size[:extra])
    if count == 0 or (not replace and draws > count):
        raise ValueError(
            f"categorical cannot draw {draws} of {count} categories{'' if replace else ' with replace=False'}."
        )
    noise = _noise(key, inserted(size, extra + axis, count)[0 if replace else extra :], scores.dtype, mode, count)
    scores = _recentred(widened(scores), axis)
    if replace:
        return winner_p.bind(ops.add(noise, scores), axis=extra + axis, dtype=dtypes.default("i"))
    best = lax.top_k(ops.moveaxis(noise + scores, axis, -1), draws)[1]
    return ops.reshape(ops.moveaxis(best, -1, 0), size)
