"""Matrices laid out from the elements of vectors. The vectors lie along the last axis, and any others are a batch."""

from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax.linalg._matrices import as_column, as_row, cast, conj, offsets, over_batch

__all__ = [
    "block_diag", "circulant", "companion", "convolution_matrix", "fiedler", "fiedler_companion", "hankel", "leslie",
    "toeplitz",
]  # fmt: skip


def _vectors(caller: str, *args: ArrayLike, at_least: str = dtypes.ANY) -> list[Array]:
    return [x if x.ndim else x[None] for x in promote_dtypes(caller, *args, at_least=at_least)]


def _for_each(caller: str, build: Callable[..., Array], vectors: list[Array]) -> Array:
    return over_batch(caller, build, vectors, [1] * len(vectors))


def _zeros(like: Array, *shape: int) -> Array:
    return ops.zeros(like.aval.update(shape))


def _along_diagonals(values: Array, rows: int, columns: int) -> Array:
    """Returns the matrix whose diagonals hold `values`, from the bottom left corner to the top right."""
    if not rows * columns:
        return _zeros(values, rows, columns)
    return values[offsets(rows, columns) + (rows - 1)]


@fused()
def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Returns the matrix with constant diagonals whose first column is `c`, and whose first row goes on as `r[1:]`.

    By default `r` is the conjugate of `c`.
    """

    def build(c: Array, r: Array) -> Array:
        return _along_diagonals(ops.concatenate([c[::-1], r[1:]]), len(c), len(r))

    return _for_each("toeplitz", build, _vectors("toeplitz", c, conj(as_array(c, "toeplitz")) if r is None else r))


@fused()
def hankel(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Returns the matrix with constant antidiagonals whose first column is `c`, and whose last row goes on as `r[1:]`.

    By default `r` is zero.
    """

    def build(c: Array, r: Array) -> Array:
        return _along_diagonals(ops.concatenate([c, r[1:]]), len(c), len(r))[::-1]

    return _for_each("hankel", build, _vectors("hankel", c, ops.zeros(as_array(c, "hankel").aval) if r is None else r))


@fused()
def circulant(c: ArrayLike) -> Array:
    """Returns the square matrix whose columns are `c`, rolled down one more step each."""
    (c,) = _vectors("circulant", c)
    return toeplitz(c, jnp.roll(c[..., ::-1], 1, -1))


@fused("n", "mode")
def convolution_matrix(a: ArrayLike, n: int, mode: str = "full") -> Array:
    """Returns the matrix that takes a vector `v` of length `n` to `convolve(a, v, mode)`."""
    a, n = as_array(a, "convolution_matrix"), canonicalize_dim(n, "convolution_matrix: n")
    if not a.ndim or not a.shape[-1] or n < 1:
        raise ValueError(f"convolution_matrix needs a vector with elements and n > 0, but got {a.aval} and n={n}.")
    m = a.shape[-1]
    short, long = sorted((m, n))
    kept = {"full": (0, m + n - 1), "same": ((short - 1) // 2, long), "valid": (short - 1, long - short + 1)}
    if mode not in kept:
        raise ValueError(f"convolution_matrix: mode is 'full', 'same' or 'valid', not {mode!r}.")
    start, count = kept[mode]

    def build(a: Array) -> Array:
        return _along_diagonals(jnp.pad(a[::-1], n - 1), m + n - 1, n)[start : start + count]

    return _for_each("convolution_matrix", build, [a])


@fused()
def block_diag(*arrs: ArrayLike) -> Array:
    """Returns the matrix with these blocks along its diagonal and zeros elsewhere. A vector is a block of one row."""
    if not arrs:
        return ops.full((1, 0), 0, dtypes.default("f"))
    blocks = [jnp.atleast_2d(x) for x in promote_dtypes("block_diag", *arrs)]

    def build(*blocks: Array) -> Array:
        width, start, rows = sum(x.shape[1] for x in blocks), 0, []
        for x in blocks:
            rows.append(ops.pad(x, _zeros(x), [(0, 0, 0), (start, width - start - x.shape[1], 0)]))
            start += x.shape[1]
        return ops.concatenate(rows)

    return over_batch("block_diag", build, blocks, [2] * len(blocks))


def _leslie(top: Array, below: Array) -> Array:
    n = len(top)
    return ops.concatenate([top[None], ops.select(offsets(n - 1, n) == 0, below[:, None], _zeros(top))])


@fused()
def leslie(f: ArrayLike, s: ArrayLike) -> Array:
    """Returns a population model's matrix: fecundities `f` in the first row, survival rates `s` below the diagonal."""
    f, s = _vectors("leslie", f, s)
    if f.shape[-1] != s.shape[-1] + 1 or not s.shape[-1]:
        raise ValueError(f"leslie takes n fecundities and n - 1 survival rates, with n > 1, not {f.aval} and {s.aval}.")
    return _for_each("leslie", _leslie, [f, s])


@fused()
def companion(a: ArrayLike) -> Array:
    """Returns the matrix whose eigenvalues are the roots of the polynomial `a`, given highest power first."""
    (a,) = _vectors("companion", a, at_least=dtypes.INEXACT)
    if a.shape[-1] < 2:
        raise ValueError(f"companion needs at least two coefficients, but got {a.aval}.")
    return _for_each("companion", lambda a: _leslie(-a[1:] / a[0], ops.full_like(a[2:], 1)), [a])


@fused()
def fiedler(a: ArrayLike) -> Array:
    """Returns the matrix of the distances `abs(a[i] - a[j])`."""
    (a,) = _vectors("fiedler", a, at_least=dtypes.NUMBER)
    x, y = as_column(a), as_row(a)
    return ops.max(x, y) - ops.min(x, y) if a.aval.kind == "u" else ops.abs(x - y)


@fused()
def fiedler_companion(a: ArrayLike) -> Array:
    """Returns a pentadiagonal matrix with the same eigenvalues as `companion(a)`."""
    (a,) = _vectors("fiedler_companion", a, at_least=dtypes.INEXACT)
    if not a.shape[-1]:
        raise ValueError(f"fiedler_companion needs at least one coefficient, but got {a.aval}.")
    n = a.shape[-1] - 1
    i, j = (ops.iota(dtypes.int32, (n, n), axis) for axis in (0, 1))
    even, odd_column = (i & 1) == 0, (j & 1) == 1
    # Even rows hold two coefficients and a one. Odd rows hold a one two places left of the diagonal, or at the edge.
    holds_coefficient = even & ((j == ops.max(i - 1, 0)) | (odd_column & (j == i + 1)))
    holds_one = ops.select(even, j == i + 2, j == ops.max(i - 2, 0))
    coefficient = ops.min(ops.select(j > i, i + 2, i + 1), n)

    def build(a: Array) -> Array:
        return ops.select(holds_coefficient, -a[coefficient] / a[0], cast(holds_one, a))

    return _for_each("fiedler_companion", build, [a])
