"""Small operations on stacks of matrices, and the checks of users' matrices."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import broadcast_shapes, min_dim
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._transforms.vmap import vmap


def transposed(x: Array) -> Array:
    return ops.moveaxis(x, x.ndim - 1, x.ndim - 2)


def conj(x: Array) -> Array:
    return ops.conj(x) if x.aval.kind == "c" else x


def real(x: Array) -> Array:
    return ops.real(x) if x.aval.kind == "c" else x


def adjoint(x: Array) -> Array:
    return conj(transposed(x))


def cast(x: Array, like: Array) -> Array:
    return ops.convert(x, like.dtype)


def epsilon(x: Array) -> float:
    return float(dtypes.finfo(x.dtype).eps)


def phase(x: Array) -> Array:
    """Returns `x / |x|`, which is 1 at 0."""
    return ops.select(x == 0, 1, ops.sign(x))


def product(x: Array, *others: Array) -> Array:
    """Multiplies matrices with one batch shape from left to right, at full precision on every device."""
    batch = tuple(range(x.ndim - 2))
    for y in others:
        numbers = ((x.ndim - 1,), (x.ndim - 2,)), (batch, batch)
        x = ops.dot_general(x, y, numbers, (lax.Precision.HIGHEST,) * 2)
    return x


def offsets(rows: Any, columns: Any) -> Array:
    """Returns, for each position of a matrix, how far it lies above the diagonal."""
    return ops.sub(*(ops.iota(dtypes.int32, (rows, columns), axis) for axis in (1, 0)))


def on_diagonal(x: Array) -> Array:
    return offsets(*x.shape[-2:]) == 0


def identity(like: Any, *shape: Any) -> Array:
    """Returns identity matrices with the dtype and batch of `like`, and by default its rows and columns."""
    shape = shape or like.shape[-2:]
    return ops.broadcast_to(ops.convert(offsets(*shape) == 0, like.dtype), (*like.shape[:-2], *shape))


def tril(x: Array, k: int = 0) -> Array:
    return ops.select(offsets(*x.shape[-2:]) <= k, x, 0)


def triu(x: Array, k: int = 0) -> Array:
    return ops.select(offsets(*x.shape[-2:]) >= k, x, 0)


def block(x: Array, rows: Any, columns: Any) -> Array:
    """Returns the top left corner, padded with zeros where `x` is smaller."""
    return ops.pad(x, 0, [(0, 0, 0)] * (x.ndim - 2) + [(0, rows - x.shape[-2], 0), (0, columns - x.shape[-1], 0)])


def diagonal(x: Array) -> Array:
    *batch, m, n = x.shape
    return ops.slice_axis(ops.reshape(x, (*batch, m * n)), 0, min_dim(m, n) * n, len(batch), n + 1)


def as_row(v: Array) -> Array:
    return ops.expand_dims(v, [v.ndim - 1])


def as_column(v: Array) -> Array:
    return ops.expand_dims(v, [v.ndim])


def per_matrix(scalars: Array) -> Array:
    return as_column(as_column(scalars))


def from_diagonal(v: Array) -> Array:
    return ops.select(offsets(v.shape[-1], v.shape[-1]) == 0, as_row(v), 0)


def matrix_axes(x: Array) -> tuple[int, int]:
    return x.ndim - 2, x.ndim - 1


def hermitian_part(x: Array) -> Array:
    return (x + adjoint(x)) * 0.5


def mirrored(x: Array, lower: bool = True) -> Array:
    """Returns the Hermitian matrix that one triangle of `x` stands for."""
    above = offsets(*x.shape[-2:])
    return ops.select(above == 0, cast(real(x), x), ops.select(above < 0 if lower else above > 0, x, adjoint(x)))


def is_finite(x: Array) -> Array:
    return ops.is_finite(real(x)) & ops.is_finite(ops.imag(x)) if x.aval.kind == "c" else ops.is_finite(x)


def all_finite(x: Array) -> Array:
    """Returns whether each matrix is free of NaNs and infinities."""
    return ops.reduce_and(is_finite(x), matrix_axes(x))


def nan_unless(ok: Array, x: Array) -> Array:
    """Fills with NaN the elements of the batch for which `ok` is false."""
    nan = float("nan")
    keep = ops.broadcast_in_dim(ok, x.shape, range(ok.ndim))
    return ops.select(keep, x, complex(nan, nan) if x.aval.kind == "c" else nan)


def for_each(count: int, step: Callable, start: Any) -> Any:
    """Applies `step(k, state)` for each int32 `k` below `count`, in one compiled loop."""
    if count <= 0:
        return start
    return lax.scan(lambda state, k: (step(k, state), None), start, ops.iota(dtypes.int32, (count,)))[0]


def over_batch(caller: str, fun: Callable, arrays: Sequence[Array], ranks: Sequence[int]) -> Any:
    """Maps a function of arrays of the given ranks over their leading axes, which broadcast."""
    batches = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks)]
    joint = broadcast_shapes(batches, f"{caller}, in its batch axes")
    # An operand that is broadcast is not mapped, so that work on it alone is done once.
    mapped = [[size == whole for size, whole in zip(batch[::-1], joint[::-1])] for batch in batches]
    for depth in range(len(joint)):
        fun = vmap(fun, tuple(0 if flags[depth : depth + 1] == [True] else None for flags in mapped))
    unmapped = [[len(flags) - 1 - i for i, flag in enumerate(flags) if not flag] for flags in mapped]
    return fun(*map(ops.squeeze, arrays, unmapped))


def check_matrix(caller: str, x: Any, square: bool = False) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        wanted = "a square matrix, of shape (..., n, n)" if square else "a matrix, of shape (..., m, n)"
        raise ValueError(f"{caller} takes {wanted}, but got the shape {x.shape}.")


def inexact_matrices(caller: str, a: Any, *others: Any, square: bool = False) -> list[Array]:
    """Returns the arguments as arrays of one inexact dtype, having checked that the first is a stack of matrices."""
    arrays = promote_dtypes(caller, a, *others, at_least=dtypes.INEXACT)
    check_matrix(caller, arrays[0], square)
    return [ops.convert(x, x.dtype) for x in arrays]
