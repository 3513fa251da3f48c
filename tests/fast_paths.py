"""Every operation that changes its form at some size, with its meaning in NumPy.

`differential/test_thresholds.py` checks each on both sides of that size, and `benchmarks/scaling.py` far above it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import sparse
from mini_jax.scipy import special

FLOATS = ("float32", "float64", "bfloat16", "float16")
REALS = (*FLOATS, "int32", "uint8")
NUMBERS = (*REALS, "complex64")
STORED = (*NUMBERS, "float8_e4m3fn", "float8_e5m2")
_FEATURES_LAST = "NHWC", "HWIO", "NHWC"


class FastPath(NamedTuple):
    name: str
    thresholds: tuple[int, ...]  # Values of `n` at which the form changes.
    shape: Callable[[int], tuple]  # Of the operand. Its first axis is a multiple of 4, and its rows are independent.
    fun: Callable
    reference: Callable  # Of the operand in 64 bits.
    dtypes: tuple[str, ...] = FLOATS
    slack: float = 1  # How many times the usual rounding error is allowed.
    centre: float = 100  # Of the data, whose spread is 1.


def rows(n):
    return 4, n


def columns(n):
    return 4, n, 2


def both(name, thresholds, shape, use, *more, **options):
    return FastPath(name, thresholds, shape, lambda x: use(jnp, x), lambda x: use(np, x), *more, **options)


def _windows(x, size, stride=1):
    return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]


def _pool(x, size, stride=1, combine=lax.max, start=-np.inf, dilation=1):
    sizes, strides, gaps = ((1, k, k) for k in (size, stride, dilation))
    return lax.reduce_window(x, np.array(start, x.dtype), combine, sizes, strides, "VALID", None, gaps)


def _winners(x, size, stride=1, dilation=1):
    """Returns the flat position of the first largest element of each window."""
    span = (size - 1) * dilation + 1
    values, places = (
        _windows(y, span, stride)[..., ::dilation, ::dilation].reshape(-1, size * size)
        for y in (x, np.arange(x.size).reshape(x.shape))
    )
    return places[np.arange(len(places)), values.argmax(1)]


def _pool_gradient(size, stride, dilation=1):
    return (
        lambda x: jax.grad(lambda x: _pool(x, size, stride, dilation=dilation).astype("float32").sum())(x),
        lambda x: np.bincount(_winners(x, size, stride, dilation), minlength=x.size).reshape(x.shape),
    )


def _depthwise(x):
    kernel = jnp.full((3, 3, 1, x.shape[-1]), 1 / 8, x.dtype)
    return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, _FEATURES_LAST, x.shape[-1])


def _patch_gradient(x):
    """Of the sum of one example's embedded patches, with respect to the kernel's first output."""

    def total(kernel):
        return lax.conv_general_dilated(x[None], kernel, (2, 2), "VALID", None, None, _FEATURES_LAST).sum()

    return jax.grad(total)(jnp.ones((2, 2, x.shape[-1], 16), x.dtype))[..., 0]


def _banded_product(x):
    """Adds to each column the next, in a ring, by a sparse matrix."""
    size = x.shape[1]
    columns = (np.arange(size)[:, None] + [0, 1]).ravel() % size
    return (sparse.CSR((jnp.ones(2 * size, x.dtype), columns, 2 * np.arange(size + 1)), shape=(size, size)) @ x.T).T


def _banded_in_numpy(x):
    return x + np.roll(x, -1, 1)


def _filled_by_loop(x, write):
    return lax.fori_loop(0, x.shape[1], lambda i, y: write(y, i, x[:, i]), jnp.zeros_like(x))


def _set_if_even(y, i, column):
    return lax.cond(i % 2 == 0, lambda y: y.at[:, i].set(column), lambda y: y, y)


def _totals(xp, x, length):
    """Adds each row's elements into two of many bins."""
    if xp is np:
        return np.pad(np.stack([x[:, ::2].sum(1), x[:, 1::2].sum(1)], 1), [(0, 0), (0, length - 2)]) / 1024
    bins = jnp.arange(x.shape[1]) % 2
    return jnp.broadcast_to(0 * x[:, :1], (len(x), length)).at[:, bins].add(x / 1024)


def _decoded(xp, cache):
    weights = xp.einsum("bqhd,bkhd->bhqk", cache[:, 2:3], cache) / 2**26
    return xp.einsum("bkhd,bhqk->bqhd", cache, weights)


def _systems(xp, x):
    """Returns symmetric matrices with a heavy diagonal."""
    return (x + x.mT) / 200 + 8 * xp.eye(x.shape[-1], dtype=x.dtype)


def _repeated(xp, step, x):
    return (
        functools.reduce(lambda x, _: step(x), range(5), x)
        if xp is np
        else lax.fori_loop(0, 5, lambda _, x: step(x), x)
    )


def _diffused(xp, x):
    x = (xp.roll(x, 1, 2) + xp.roll(x, -1, 1)) / 2
    return (x + xp.roll(x, 1, 1) + xp.roll(x, 2, 2)) / 3


def _relaxed(x):
    return x.at[:, 1:-1].set((x[:, 2:] + x[:, :-2]) / 2)


def _relaxed_in_numpy(x):
    return np.concatenate([x[:, :1], (x[:, 2:] + x[:, :-2]) / 2, x[:, -1:]], 1)


def _reads_of_first_columns(x):
    return lax.fori_loop(0, 8, lambda i, total: total + (x[:, i] ** 2 / 2).sum(), jnp.zeros((), x.dtype))


def _recurrence(x):
    weights = jnp.eye(x.shape[2], dtype=x.dtype)[::-1]
    return lax.scan(lambda h, row: ((jnp.inner(h, weights) + row @ weights) / 2,) * 2, x[:, 0], x.swapaxes(0, 1))[0]


def _recurrence_in_numpy(x):
    return functools.reduce(lambda h, row: (h + row)[:, ::-1] / 2, x.swapaxes(0, 1), x[:, 0])


def _along_edges(x):
    """Sends half of each row to itself twice, in a graph for each device."""

    def send(x):
        rows, edges = x.reshape(-1, x.shape[2]), jnp.arange(2 * x.shape[0] * x.shape[1]) // 2
        return jax.ops.segment_sum(rows[edges] / 2, edges, len(rows)).reshape(x.shape)

    is_sharded = not jax.sharding.get_abstract_mesh().empty
    return jax.shard_map(send, in_specs=jax.P("i"), out_specs=jax.P("i"))(x) if is_sharded else send(x)


WIDE = ("float32", "float64")
# fmt: off
PATHS = [
    both("mean of rows", (1024, 4096), rows, lambda xp, x: x.mean(1), NUMBERS),
    both("mean of columns", (32, 512, 2048), columns, lambda xp, x: x.mean(1), NUMBERS),
    both("deviation of columns", (32, 512, 2048), columns, lambda xp, x: x.std(1), slack=30),
    both("maximum", (1024, 4096), rows, lambda xp, x: xp.maximum(x, 100).min(1) + x.max(1) / 2),
    both("position of the maximum", (1024, 4096), rows, lambda xp, x: x.argmax(1), REALS),
    both("sum over one of seven axes", (32,), lambda n: (4, 2, n, 2, 2, 2, 2), lambda xp, x: (x * x / 512).sum(3)),
    both("length", (4096,), rows, lambda xp, x: xp.linalg.norm(x, axis=1), (*FLOATS, "complex64")),
    both("length of long rows", (2**16,), rows, lambda xp, x: xp.linalg.norm(x, axis=1) + x.std(1), WIDE),
    both("sum of a rectifier", (2**16,), rows, lambda xp, x: xp.maximum(x, 100).sum(1), WIDE),
    both("folds across wide rows", (8192, 16384), lambda n: (4, 19, n), lambda xp, x: x.sum(1) / 16 + x.max(1)),
    both("many determinants", (910,), lambda n: (4, n, 3, 3), lambda xp, x: xp.linalg.det(_systems(xp, x)), WIDE),
    both("quotients", (1024, 4096), rows, lambda xp, x: x / 41 / x[:, :1] * 3 * 5 + 7 - 2),
    both("running sum of rows", (32, 4096), rows, lambda xp, x: xp.cumsum(x / 64, 1), (*FLOATS, "complex64")),
    both("running sum of many rows", (8, 512), lambda n: (4, n, 256), lambda xp, x: xp.cumsum(x / 64, 2)),
    both("running sum of long rows", (32,), lambda n: (4, n, 2200), lambda xp, x: xp.cumsum(x / 64, 2)),
    both("running sum of a large array", (1024,), lambda n: (4, 64, n), lambda xp, x: xp.cumsum(x / 64, 2)),
    both("running sum of columns", (32, 2048), columns, lambda xp, x: xp.cumsum(x / 64, 1)),
    FastPath("running maximum", (32, 1024), rows, lambda x: lax.cummax(x, 1), lambda x: np.maximum.accumulate(x, 1), REALS),
    both("sort", (512, 4096), rows, lambda xp, x: xp.sort(x), STORED),
    both("argsort", (512, 4096), rows, lambda xp, x: xp.argsort(x, stable=True), NUMBERS),
    both("sort of long rows", (2**14,), rows, lambda xp, x: xp.sort(x), NUMBERS),
    both("sort of many rows", (3277,), lambda n: (4, n, 5), lambda xp, x: xp.sort(x), REALS),
    both("median", (8192,), rows, lambda xp, x: xp.median(x, 1)),
    both("extremes of long rows", (8192,), rows, lambda xp, x: x.max(1) - x.min(1), REALS, slack=50),
    both("position in long rows", (8192, 16385), rows, lambda xp, x: x.argmin(1), REALS),
    both("position in long columns", (4096,), columns, lambda xp, x: x.argmax(1), REALS),
    both("count", (8192,), rows, lambda xp, x: (x > 100).sum(1)),
    FastPath("top three", (4096, 8192), rows, lambda x: lax.top_k(x, 3)[0], lambda x: np.sort(x)[:, :-4:-1], REALS),
    both("Fourier transform", (4096,), rows, lambda xp, x: xp.fft.ifft(xp.fft.fft(x)), (*WIDE, "complex64"), slack=4),
    FastPath("special function", (1024, 4096), rows, special.log_ndtr, scipy.special.log_ndtr, centre=-20),
    both("sine", (4096,), rows, lambda xp, x: xp.sin(x), ("float64", "float32", "bfloat16", "float16")),
    both("power", (4096,), rows, lambda xp, x: x**1.5),
    both("lengths of mapped points", (342, 8192), lambda n: (4, n, 3),
         lambda xp, x: ((x @ xp.asarray(np.arange(9).reshape(3, 3) / 64, x.dtype)) ** 2).sum(2), slack=2),
    FastPath("attention", (1024,), lambda n: (4, n, 8), lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, scale=0.25)[:, :, 0],
             lambda x: scipy.special.softmax(x @ x.mT / 4, -1) @ x, ("float32",), slack=4, centre=1),
    FastPath("attention written out", (1024,), lambda n: (8, n, 8), lambda x: jax.nn.softmax(x @ x.mT / 4) @ x,
             lambda x: scipy.special.softmax(x @ x.mT / 4, -1) @ x, ("float32",), slack=4, centre=1),
    both("product of columns", (2048,), lambda n: (4, n, 128), lambda xp, x: xp.einsum("bki,bkj->bij", x, x[..., :32] / 1024), ("float32", "bfloat16")),
    both("product with a transpose", (2048,), lambda n: (4, n, 64), lambda xp, x: x.mT @ (x / 1024), ("bfloat16", "float32")),
    both("product of bfloat16", (256,), lambda n: (4, n, 16), lambda xp, x: x @ (x[:, :16] / 1024), ("bfloat16",)),
    FastPath("products with a cache", (1024,), lambda n: (4, n, 4, 16),
             lambda x: _decoded(jnp, lax.dynamic_update_slice_in_dim(x, x[:, 1:2], 0, 1)),
             lambda x: _decoded(np, np.concatenate([x[:, 1:2], x[:, 1:]], 1)), ("float32",)),
    both("many small products", (256,), lambda n: (4, n, 3, 3), lambda xp, x: x @ (x.mT / 64), (*FLOATS, "complex64")),
    both("complex products", (64,), lambda n: (4, n, 64), lambda xp, x: x @ (x.mT / 64), ("complex64", "complex128")),
    both("products of eight axes", (32,), lambda n: (4, n, 1, 2, 1, 2, 8, 4), lambda xp, x: x @ (x.mT / 64)),
    both("product with batch axes inside", (64,), lambda n: (4, n, 2, 8), lambda xp, x: xp.einsum("abcd,abcd->ac", x, x / 1024 / x.shape[1])),
    both("product with eight axes", (8,), lambda n: (4, 2, 1, 2, 1, 2, n, 40), lambda xp, x: x @ xp.ones((40, 24), x.dtype)),
    both("long thin product", (65536,), lambda n: (4, n, 3), lambda xp, x: xp.ones((1, x.shape[1]), x.dtype) @ x, ("float32", "complex64"), slack=1000),
    FastPath("product by a named algorithm", (128,), lambda n: (4, n, 8),
             lambda x: jnp.matmul(x, jnp.ones((8, 2), x.dtype), precision="TF32_TF32_F32"), lambda x: x @ np.ones((8, 2)), ("float32",)),
    both("small solves", (64,), lambda n: (4, n, 3, 3), lambda xp, x: xp.linalg.solve(_systems(xp, x), x), WIDE, slack=4),
    both("small Cholesky factors", (64,), lambda n: (4, n, 3, 3), lambda xp, x: xp.linalg.cholesky(_systems(xp, x)), WIDE),
    FastPath("depthwise convolution", (59,), lambda n: (4, n, 10, 8), _depthwise, lambda x: _windows(x, 3).sum((4, 5)) / 8),
    FastPath("convolution of one channel", (262,), lambda n: (4, n, 16),
             lambda x: lax.conv(x[:, None], jnp.full((1, 1, 3, 3), 1 / 8, x.dtype), (1, 1), "VALID")[:, 0],
             lambda x: _windows(x, 3).sum((3, 4)) / 8, ("float32",)),
    FastPath("convolution with two outputs", (66,), lambda n: (4, n, 16, 32),
             lambda x: lax.conv_general_dilated(x, jnp.full((3, 3, 32, 2), 1 / 256, x.dtype), (1, 1), "VALID", None, None, _FEATURES_LAST)[..., 1],
             lambda x: _windows(x, 3).sum((3, 4, 5)) / 256, ("float32",)),
    FastPath("gradient of a convolution's kernel", (128,), lambda n: (4, n, 16, 16), jax.vmap(_patch_gradient),
             lambda x: _windows(x, 2, 2).sum((1, 2)).transpose(0, 2, 3, 1), ("float32",)),
    FastPath("convolution with features first", (64,), lambda n: (4, 1, n, 16),
             lambda x: lax.conv(x, jnp.full((1, 1, 3, 3), 1 / 8, x.dtype), (1, 1), "VALID")[:, 0],
             lambda x: _windows(x[:, 0], 3).sum((3, 4)) / 8),
    *[FastPath(f"max pool of {k}x{k}", (64,), lambda n: (4, n, 16), lambda x, k=k: _pool(x, k),
               lambda x, k=k: _windows(x, k).max((3, 4))) for k in (3, 4)],
    FastPath("sum pool", (64,), lambda n: (4, n, 16), lambda x: _pool(x, 9, 2, lax.add, 0), lambda x: _windows(x, 9, 2).sum((3, 4))),
    *[FastPath(f"tangent of a {k}x{k} max pool", (64,), lambda n: (4, n, 16),
               lambda x, k=k: jax.jvp(lambda x: _pool(x, k), (x,), (x[:, ::-1],))[1].ravel(),
               lambda x, k=k: x[:, ::-1].ravel()[_winners(x, k)]) for k in (3, 9)],
    FastPath("tangent of a pool by any function", (64,), lambda n: (4, n, 16),
             lambda x: jax.jvp(lambda x: _pool(x, 7, 2, lambda a, b: 2 * (a / 2 + b / 2), 0), (x,), (x,))[1],
             lambda x: _windows(x, 7, 2).sum((3, 4)), slack=2),
    FastPath("gradient of a tiled pool", (64,), lambda n: (4, n, 16), *_pool_gradient(2, 2)),
    FastPath("gradient of an overlapping pool", (64,), lambda n: (4, n, 16), *_pool_gradient(5, 1)),
    FastPath("small pools", (522,), lambda n: (4, n, 16), lambda x: _pool(_pool(x, 3, 1, lax.add, 0), 3),
             lambda x: _windows(_windows(x, 3).sum((3, 4)), 3).max((3, 4)), ("float32", "bfloat16")),
    FastPath("gradient of a small pool", (2083,), lambda n: (4, n, 16), *_pool_gradient(3, 2), ("float32",)),
    FastPath("gradient of a tiled sum pool", (256,), lambda n: (4, n, 16),
             lambda x: jax.vjp(lambda y: _pool(y, 2, 2, lax.add, 0), x.repeat(2, 1).repeat(2, 2))[1](x)[0],
             lambda x: x.repeat(2, 1).repeat(2, 2), ("float32",)),
    both("short rows", (5462,), lambda n: (4, n, 3), lambda xp, x: x.sum(2) / 4 + x.max(2) / 2, ("float32", "bfloat16")),
    both("sums of groups", (512,), lambda n: (4, n, 8, 2), lambda xp, x: (x / 64).sum((1, 3)), ("float32",)),
    both("flags of columns", (512,), lambda n: (4, n, 16), lambda xp, x: (x > 103).any(1) ^ (x > 97).all(1), ("float32",)),
    FastPath("gradient of a dilated pool", (64,), lambda n: (4, n, 16), *_pool_gradient(5, 1, 2)),
    both("scatter into few bins", (16, 4096), rows, lambda xp, x: _totals(xp, x, 2), (*FLOATS, "complex64"), slack=8),
    both("scatter of many updates", (2**17,), rows, lambda xp, x: _totals(xp, x, 2), ("float32",)),
    both("scatter into many bins", (16, 4096), rows, lambda xp, x: _totals(xp, x, 65 * x.shape[1]), slack=8),
    FastPath("loop that sets", (1024,), rows, lambda x: _filled_by_loop(x, lambda y, i, v: y.at[:, i].set(v)), lambda x: x, STORED),
    FastPath("loop that adds", (1024,), rows, lambda x: _filled_by_loop(x, lambda y, i, v: y.at[:, i].add(v)), lambda x: x, STORED),
    FastPath("loop that scatters", (1024,), rows,
             lambda x: _filled_by_loop(x, lambda y, i, v: y.at[:, i[None]].add(v[:, None])), lambda x: x, STORED),
    FastPath("loop that may set", (1024,), rows, lambda x: _filled_by_loop(x, _set_if_even),
             lambda x: x * (np.arange(x.shape[1]) % 2 == 0), STORED),
    FastPath("loop that sets where", (64,), rows,
             lambda x: _filled_by_loop(x, lambda y, i, v: jnp.where(i % 2 == 0, y.at[:, i].set(v), y)),
             lambda x: x * (np.arange(x.shape[1]) % 2 == 0), ("float32", "uint8")),
    FastPath("gradient of a loop that reads", (64,), rows, jax.grad(_reads_of_first_columns), lambda x: x * (np.arange(x.shape[1]) < 8), ("float32", "float16")),
    FastPath("recurrence", (16,), lambda n: (4, n, 16), _recurrence, _recurrence_in_numpy, ("float32", "bfloat16"), slack=2),
    both("stencil", (128,), lambda n: (4, n, 32), lambda xp, x: _repeated(xp, lambda x: _diffused(xp, x), x), WIDE),
    FastPath("stencil with a traced count", (128,), lambda n: (4, n, 32),
             lambda x: jax.jit(lambda x, n: lax.fori_loop(0, n, lambda _, x: _relaxed(x), x))(x, lax.optimization_barrier(5)),
             lambda x: _repeated(np, _relaxed_in_numpy, x), ("float32",)),
    FastPath("loop that reads what it overwrites", (64,), rows,
             lambda x: lax.fori_loop(1, x.shape[1], lambda i, y: y.at[:, i].set(y[:, 0]).at[:, 0].set(y[:, i]), x),
             lambda x: np.roll(x, 1, 1), ("float32", "bfloat16")),
    FastPath("stencil under differentiation", (128,), lambda n: (4, n, 32),
             lambda x: jax.vjp(lambda x: _repeated(jnp, _relaxed, x), x)[0], lambda x: _repeated(np, _relaxed_in_numpy, x), WIDE),
    FastPath("sparse product", (2**15,), rows, _banded_product, _banded_in_numpy, (*WIDE, "complex64")),
    FastPath("sum along edges", (512,), lambda n: (4, n, 64), _along_edges, lambda x: x, WIDE),
    FastPath("scan", (1024,), rows, lambda x: lax.scan(lambda c, r: (r, c), x[:, -1], x.T)[1].T, lambda x: np.roll(x, 1, 1), STORED),
    both("residual block", (256,), lambda n: (4, n, 16), lambda xp, x: (y := x / 2 + x[:, ::-1]) @ xp.eye(16, dtype=x.dtype) + y, ("float32", "bfloat16")),
    both("many parts", (16,), rows, lambda xp, x: xp.concatenate(xp.split(x, x.shape[1], 1)[::-1], 1), ("float32",)),
]
# fmt: on


def operand(path, n, dtype):
    """Returns seeded data that lies far from zero."""
    rng, shape = np.random.default_rng(n), path.shape(n)
    x = path.centre + rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if "complex" in dtype else x).astype(jnp.dtype(dtype))
