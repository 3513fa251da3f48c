"""The Euclidean length, which neither overflows nor underflows unless its result does."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types, surviving
from mini_jax._core.types import ShapedArray, reaches, without
from mini_jax._ops.families import past
from mini_jax._passes import cpu, gpu
from mini_jax._passes.cpu import short_axes
from mini_jax._passes.cpu.integer_folds import fold_last
from mini_jax._passes.driver import Apply, Node
from mini_jax._passes.padding import interpreter as padding

__all__ = ["length", "yardstick"]

_LARGE = 2**14  # From this many elements, it pays to try the plain sum of squares first.
# In float32 the careful way costs only twice the plain one. A short vector is often zero, which needs both.
_LARGE_FLOAT32, _SHORTEST_PLAIN = 2**18, 64
_LONG_ON_GPUS = 2**16  # A shorter sum is one kernel, and fuses with its neighbours only if it has one operand.


def yardstick(size: Array) -> Array:
    """Returns a constant to divide by that brings `size` near 1: itself, or 1 where it is 0 or not finite."""
    size = ops.stop_gradient(size)
    limit = 1 / float(dtypes.finfo(size.dtype).tiny)  # XLA may multiply by the reciprocal, which must be normal.
    return ops.select(ops.and_(ops.gt(size, 0), ops.is_finite(size)), ops.min(size, limit), 1)


def _parts(x: Array) -> list[Array]:
    return [ops.real(x), ops.imag(x)] if x.aval.kind == "c" else [x]


def _products(xs: Sequence[Array], ys: Sequence[Array]) -> Array:
    return functools.reduce(ops.add, map(ops.mul, xs, ys))


def _plain(x: Array, axes: tuple) -> Array:
    return ops.sqrt(ops.reduce_sum(_products(_parts(x), _parts(x)), axes))


def _sums_apart(terms: list[Array], axes: tuple) -> list[Array]:
    return [ops.reduce_sum(x, axes) for x in terms]


def _sums_together(terms: list[Array], axes: tuple) -> list[Array]:
    count, aval = len(terms), terms[0].aval
    region = ops.scalar_region(lambda *xs: list(map(ops.add, xs[:count], xs[count:])), *[aval.dtype] * (2 * count))
    starts, out = [ops.scalar(0, aval.dtype)] * count, [aval.update(without(aval.shape, axes))] * count
    return ops.stablehlo("reduce", terms + starts, out, region, dimensions=axes)


def _scaled(x: Array, axes: tuple, add_up: Callable = _sums_apart) -> Array:
    """Adds up the squares in three units and then picks one sum, so that no pass must find the scale first."""
    parts = _parts(ops.convert(x, ops.accumulator(x.dtype)))
    info = dtypes.finfo(parts[0].dtype)
    step, least = 2.0 ** (info.maxexp * 3 // 4), 2.0 ** (-info.maxexp // 4 - 4)  # Powers of two round nothing.
    # The bound changes no result, but keeps XLA from squaring the factor by itself.
    down, up = ([ops.min(ops.mul(ops.abs(p), factor), float(info.max)) for p in parts] for factor in (1 / step, step))
    plain, large, small = map(ops.sqrt, add_up([_products(each, each) for each in (parts, down, up)], axes))
    finite = ops.select(ops.lt(plain, least), ops.mul(small, 1 / step), plain)
    return ops.select(ops.eq(plain, math.inf), ops.mul(large, step), finite)


def _widened(x: Array, axes: tuple) -> Array:
    """Squares fit in a type twice as wide, so one sum is enough."""
    return _plain(ops.convert(x, dtypes.complex128 if x.aval.kind == "c" else dtypes.float64), axes)


def _plain_if_safe(*args: Any) -> Array:
    """The length of one array, or of the difference of two, which then need not be stored. The axes come last."""
    *terms, axes = args
    x = functools.reduce(ops.sub, terms)
    result = _plain(x, axes)
    info = dtypes.finfo(result.dtype)
    least = math.sqrt(x.size * float(info.tiny / info.eps))  # Above this, the squares that underflow do not matter.

    def is_safe() -> Array:
        return ops.and_(ops.gt(result, least), ops.is_finite(result))

    def careful() -> Array:
        again = functools.reduce(ops.sub, terms)
        exact = _scaled(again, axes) if result.dtype == dtypes.float64 else _widened(again, axes)
        return ops.select(is_safe(), result, ops.convert(exact, result.dtype))

    rows = fold_last(ops.reduce_and, is_safe()) if result.ndim else is_safe()  # XLA's tree would take more kernels.
    return lax.cond(ops.reduce_and(rows, range(rows.ndim)), lambda: result, careful)


class _Length(Op):
    def infer(self, x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
        self.require(dtypes.INEXACT, x)
        return x.update(without(x.shape, axes), dtypes.to_real(x.dtype))

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return surviving(avals[0].ndim, params["axes"])

    def legalize(self, out: ShapedArray, x: Array, *, axes: tuple) -> Array:
        return ops.convert(_scaled(x, axes), out.dtype)

    def host(self, x: np.ndarray, *, axes: tuple) -> np.ndarray:
        sizes = np.abs(x).astype(np.float64, copy=False)
        result = np.sqrt(np.add.reduce(sizes * sizes, axes))
        if np.finfo(x.dtype).bits < 64 or np.all((result > 1e-140) & (result < np.inf)):
            return result
        unit = np.ldexp(1.0, np.frexp(sizes.max(axes, keepdims=True, initial=0))[1] - 1)
        return np.sqrt(np.add.reduce(np.square(sizes / unit), axes)) * unit.squeeze(axes)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, axes: tuple) -> tuple[Any, Any]:
        (x,), (t,) = primals, tangents
        out = self.bind(x, axes=axes)
        # At the origin the divisor is infinite: the slope is then 0, the least subgradient, and the curvature NaN.
        divisor = ops.expand_dims(ops.select(ops.eq(out, 0), ops.rsqrt(out), out), axes)
        return out, ops.reduce_sum(_products(_parts(t), [ops.div(part, divisor) for part in _parts(x)]), axes)

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, axes: tuple) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        return length(x, [past(axis, dim) for axis in axes]), dim - sum(axis < dim for axis in axes)


length_p = _Length("euclidean_length")


@padding.rule(length_p)
def over_true_elements(padder: padding.Padding, eqn: JaxprEqn, x: padding.Padded) -> Array:
    return length(padder.masked(x, eqn.params["axes"]), eqn.params["axes"])


@cpu.FASTER_FORMS.rule(length_p)
def skip_the_scale(node: Node) -> Any:
    (aval,), dtype, axes = node.avals, node.out.dtype, node.params["axes"]
    if any([node.split(0)[axis] for axis in axes]):  # A wider sum, or a second try, would take another all-reduce.
        return None
    earlier = node.producer(0)
    terms = earlier.operands if earlier and earlier.primitive is ops.sub else node.operands
    if dtype == dtypes.float64:
        return Apply(_plain_if_safe, terms, (axes,)) if reaches(aval.size, _LARGE) else None
    is_long = reaches(aval.size, _LARGE_FLOAT32) and reaches(math.prod([aval.shape[a] for a in axes]), _SHORTEST_PLAIN)
    if dtype == dtypes.float32 and is_long and not node.scope.is_partitioned:
        return Apply(_plain_if_safe, terms, (axes,))
    return lambda x: ops.convert(_widened(x, axes), dtype)


@short_axes.PREPARATION.rule(length_p)
def square_each_component(node: Node) -> Any:
    (aval,), dtype, axes = node.avals, node.out.dtype, node.params["axes"]
    if axes != (aval.ndim - 1,) or not short_axes.has_short_axis(aval):
        return None
    return lambda x: ops.convert((_scaled if dtype == dtypes.float64 else _widened)(x, axes), dtype)


@gpu.FASTER_FORMS.rule(length_p)
def add_up_in_one_reduction(node: Node) -> Any:
    """Apart, the sums share the kernel that reads the operand, but not those that finish a long sum."""
    (aval,), axes = node.avals, node.params["axes"]
    if node.scope.is_partitioned or not reaches(math.prod([aval.shape[axis] for axis in axes]), _LONG_ON_GPUS):
        return None
    return lambda x: ops.convert(_scaled(x, axes, _sums_together), node.out.dtype)


def length(x: Array, axes: Iterable[int]) -> Array:
    """Returns the root of the sum of squared magnitudes over some non-negative axes."""
    axes = tuple(axes)
    return length_p.bind(x, axes=axes) if axes else ops.abs(x)
