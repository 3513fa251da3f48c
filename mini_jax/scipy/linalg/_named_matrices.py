"""Classical matrices that depend only on their size. Each element is computed exactly and rounded once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim
from mini_jax._core.typing import DTypeLike
from mini_jax._staged.fused import fused

__all__ = ["dft", "hadamard", "helmert", "hilbert", "invhilbert", "invpascal", "pascal"]


def _size(caller: str, n: int, least: int = 0) -> int:
    n = canonicalize_dim(n, f"{caller}: The size")
    if n < least:
        raise ValueError(f"{caller}: the size must be at least {least}, but is {n}.")
    return n


def _grid(n: int, dtype: Any) -> tuple[Array, Array]:
    return ops.iota(dtype, (n, n), 0), ops.iota(dtype, (n, n), 1)


def _on_host(build: Callable[[], np.ndarray]) -> Array:
    """Returns a table of 64-bit floats as an array of the default width. What does not fit becomes infinite."""
    with np.errstate(over="ignore"):
        return jnp.asarray(build().astype(dtypes.default("f")))


def _binomials(n: int) -> np.ndarray:
    """Returns the table of "row choose column"."""
    table = np.eye(n)
    table[:, :1] = 1
    for row in range(2, n):
        table[row, 1:row] = table[row - 1, : row - 1] + table[row - 1, 1:row]
    return table


def _checkered(table: np.ndarray) -> np.ndarray:
    return np.where(np.indices(table.shape).sum(0) % 2, 0 - table, table)


def _pascal_kind(caller: str, kind: str | None) -> str:
    if kind not in (None, "symmetric", "lower", "upper"):
        raise ValueError(f"{caller}: kind is 'symmetric', 'lower' or 'upper', not {kind!r}.")
    return kind or "symmetric"


def pascal(n: int, kind: str | None = None) -> Array:
    """Returns, as floats, Pascal's triangle for "lower" or "upper", and by default the product of the two."""
    n, kind = _size("pascal", n), _pascal_kind("pascal", kind)

    def build() -> np.ndarray:
        if kind != "symmetric":
            return _binomials(n) if kind == "lower" else _binomials(n).T
        table = np.ones((n, n))
        for row in range(1, n):
            table[row] = np.cumsum(table[row - 1])
        return table

    return _on_host(build)


def invpascal(n: int, kind: str | None = None) -> Array:
    """Returns the inverse of `pascal(n, kind)`."""
    n, kind = _size("invpascal", n), _pascal_kind("invpascal", kind)

    def build() -> np.ndarray:
        lower = _binomials(n)
        if kind != "symmetric":
            return _checkered(lower if kind == "lower" else lower.T)
        finite = np.minimum(lower, np.finfo(float).max)  # Or an infinity would meet a zero.
        return _checkered(finite.T @ finite)

    return _on_host(build)


@fused("n")
def hilbert(n: int) -> Array:
    """Returns the matrix of `1 / (i + j + 1)`."""
    i, j = _grid(_size("hilbert", n), dtypes.default("f"))
    return 1 / (i + j + 1)


def invhilbert(n: int) -> Array:
    """Returns the inverse of `hilbert(n)`, from its closed form."""
    n = _size("invhilbert", n)

    def build() -> np.ndarray:
        # The inverse of a Cauchy matrix is that matrix, scaled along its rows and its columns.
        scales, k = np.empty(n), np.arange(n)
        for i in range(n):
            scales[i] = (scales[i - 1] * (n * n - i * i) / (i * i)) if i else n
        return _checkered(np.outer(scales, scales) / (k[:, None] + k + 1))

    return _on_host(build)


@fused("n", "dtype")
def hadamard(n: int, dtype: DTypeLike = int) -> Array:
    """Returns Sylvester's matrix of ones and minus ones with orthogonal rows. `n` must be a power of two."""
    n = _size("hadamard", n, 1)
    if n & (n - 1):
        raise ValueError(f"hadamard: the size must be a power of two, but is {n}.")
    parity = ops.population_count(ops.and_(*_grid(n, dtypes.int32))) & 1
    return ops.convert(1 - 2 * parity, dtypes.requested(dtype, "hadamard"))


@fused("n", "full")
def helmert(n: int, full: bool = False) -> Array:
    """Returns orthonormal contrasts: each row sets an element against those before. `full` adds a constant row."""
    n = _size("helmert", n, 1)
    i, j = _grid(n, dtypes.default("f"))
    rows = (ops.select(j == i, -i, ops.convert(j < i, i.dtype)) / ops.sqrt(i * (i + 1)))[1:]
    return ops.concatenate([ops.full((1, n), n**-0.5, i.dtype), rows]) if full else rows


def dft(n: int, scale: str | None = None, *, dtype: DTypeLike | None = None) -> Array:
    """Returns the matrix of the discrete Fourier transform, divided by `n` or its root if `scale` is "n" or "sqrtn"."""
    n, dtype = _size("dft", n), dtypes.requested(complex if dtype is None else dtype, "dft")
    powers = {None: 0, "sqrtn": 0.5, "n": 1}
    if scale not in powers or dtypes.kind(dtype) != "c":
        raise ValueError(f"dft: scale is None, 'sqrtn' or 'n' and dtype is complex, not {scale!r} and {dtype}.")
    k = np.arange(n)
    roots = np.exp(-2j * np.pi * k / max(n, 1)) / max(n, 1) ** powers[scale]
    return jnp.asarray(roots.astype(dtype)[np.outer(k, k) % max(n, 1)])
