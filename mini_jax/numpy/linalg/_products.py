"""Products and powers, and the array API's forms of functions that `numpy` itself has."""

import functools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axis, canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.fused import fused
from mini_jax.lax.linalg._matrices import check_matrix, identity
from mini_jax.numpy import matmul, matrix_transpose, vecdot
from mini_jax.numpy.linalg._systems import inv

__all__ = [
    "cross", "diagonal", "matmul", "matrix_power", "matrix_transpose", "multi_dot", "outer", "tensordot", "trace",
    "vecdot",
]  # fmt: skip


@fused("n")
def _power(a: Array, n: int) -> Array:
    if n == 0:
        return identity(a)
    base = inv(a) if n < 0 else a
    result = base
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, base)
    return result


def matrix_power(a: ArrayLike, n: int) -> Array:
    """Returns a square matrix to a whole power, which may be negative, by repeated squaring."""
    a = as_array(a, "matrix_power")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise TypeError(f"matrix_power takes a square matrix, of shape (..., n, n), but got the shape {a.shape}.")
    return _power(a, canonicalize_dim(n, "matrix_power: The exponent"))


def _cheapest_cuts(sizes: Sequence[int]) -> dict[tuple[int, int], int]:
    """For each run of matrices `i:j` in a chain, where its cheapest product splits. Matrix `i` is `sizes[i:i+2]`."""
    count = len(sizes) - 1
    costs, cuts = {(i, i + 1): 0 for i in range(count)}, {}
    for width in range(2, count + 1):
        for i in range(count - width + 1):
            j = i + width
            choices = [(costs[i, k] + costs[k, j] + sizes[i] * sizes[k] * sizes[j], k) for k in range(i + 1, j)]
            costs[i, j], cuts[i, j] = min(choices)
    return cuts


def multi_dot(arrays: Sequence[ArrayLike], *, precision: Any = None) -> Array:
    """Returns the product of matrices, taken in the cheapest order. The first and the last may be vectors."""
    factors = as_arrays("multi_dot", *arrays)
    if len(factors) < 2 or any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        raise ValueError(
            "multi_dot takes two or more matrices, of which the first and the last may be vectors, "
            f"but got the shapes {[x.shape for x in factors]}."
        )
    rows, columns = (*factors[0].shape[:-1], 1)[0], (*factors[-1].shape[1:], 1)[0]
    cuts = _cheapest_cuts([rows, *(x.shape[-1] for x in factors[:-1]), columns])
    multiply = functools.partial(matmul, precision=precision)

    def run(i: int, j: int) -> Array:
        return factors[i] if j == i + 1 else multiply(run(i, cuts[i, j]), run(cuts[i, j], j))

    return run(0, len(factors))


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """Returns the cross products of the 3-vectors along an axis."""
    x1, x2 = as_arrays("cross", x1, x2)
    if any(x.shape[canonicalize_axis(axis, x.ndim, "cross")] != 3 for x in (x1, x2)):
        raise ValueError(f"linalg.cross needs size 3 along axis {axis}, but got the shapes {x1.shape} and {x2.shape}.")
    return jnp.cross(x1, x2, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns the outer product of two vectors."""
    x1, x2 = as_arrays("outer", x1, x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"linalg.outer takes vectors, not the shapes {x1.shape} and {x2.shape}; jnp.outer flattens.")
    return jnp.multiply(ops.expand_dims(x1, [1]), ops.expand_dims(x2, [0]))


def tensordot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axes: Any = 2,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns the sum of products over `axes`: a count of trailing and leading axes, or a list for each array."""
    return jnp.tensordot(
        x1, x2, axes, precision=precision, preferred_element_type=preferred_element_type, out_sharding=out_sharding
    )


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """Returns a diagonal of each matrix along the last two axes."""
    check_matrix("diagonal", x := as_array(x, "diagonal"))
    return jnp.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Returns the sum of a diagonal of each matrix along the last two axes."""
    check_matrix("trace", x := as_array(x, "trace"))
    return jnp.trace(x, offset, -2, -1, dtype)
