"""Products of a sparse array and a dense one."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, without
from mini_jax.experimental.sparse._base import JAXSparse, as_indices, is_sparse
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import add_up, as_one_program, multiply, ravel, result_type, take, total
from mini_jax.experimental.sparse._layout import spread_entries
from mini_jax.experimental.sparse._ordering import checked_nse
from mini_jax.experimental.sparse._segments import sparse_product
from mini_jax.experimental.sparse._shapes import refuse_sharding
from mini_jax.experimental.sparse._sparse_products import sparse_dot_general, summing_dtype
from mini_jax.lax._products import canonical_numbers


def _sizes(x: Any, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple([x.shape[axis] for axis in axes])


def _rows_along(x: Array, axes: Sequence[int], others: Sequence[int]) -> Array:
    """Returns an array whose first axis runs over some of the axes of `x`, and whose others are `others`."""
    return ops.reshape(ops.transpose(x, (*axes, *others)), (math.prod(_sizes(x, axes)), *_sizes(x, others)))


def _by_entries(mat: BCOO, x: Array, numbers: Any, precision: Any) -> Array:
    """Batch axes count as sparse ones here, so that a batch of matrices is one that is block diagonal."""
    (summed, x_summed), (paired, x_paired) = numbers
    data, columns, stored = spread_entries(mat, 0, mat.n_dense)
    data, partner = ops.convert(data, x.dtype), dict(zip(paired + summed, x_paired + x_summed))

    def parted(axes: Iterable[int]) -> tuple[list[int], list[int]]:
        """Returns those of some axes that are sparse, and those that are dense."""
        return [axis for axis in axes if axis < len(columns)], [axis for axis in axes if axis >= len(columns)]

    kept = (*paired, *without(range(mat.ndim), paired + summed))
    (written, dense_written), (read, dense_read) = parted(kept), parted(partner)
    targets, sources = (ravel([columns[i] for i in axes], _sizes(mat, axes), stored) for axes in (written, read))
    x_free, height = without(range(x.ndim), x_summed + x_paired), math.prod(_sizes(mat, written))
    rows = _rows_along(x, [partner[axis] for axis in read], [*[partner[axis] for axis in dense_read], *x_free])
    if mat.n_dense:  # Each entry is a block, which meets a block of `x`.
        roles = parted(summed)[1], parted(paired)[1]
        own = [tuple([axis - len(columns) + 1 for axis in axes]) for axes in roles]
        theirs = [tuple([dense_read.index(axis) + 1 for axis in axes]) for axes in roles]
        per_entry = (own[0], theirs[0]), ((0, *own[1]), (0, *theirs[1]))
        totals = add_up(ops.dot_general(data, take(rows, sources), per_entry, precision), targets, height)
    else:
        totals = sparse_product(data, targets, sources, rows, height)
    totals, axes = ops.reshape(totals, _sizes(mat, written) + totals.shape[1:]), written + dense_written
    return ops.transpose(totals, (*map(axes.index, kept), *range(len(kept), totals.ndim)))


def _sparse_times_dense(mat: JAXSparse, x: Array, numbers: Any, precision: Any) -> Array:
    """Returns the product in the dtype of `x`."""
    (summed, x_summed), (paired, _) = numbers
    if mat.ndim != 2 or summed != (1,) or paired or (compressed := mat._compressed_rows()) is None:
        return _by_entries(mat.to_bcoo(), x, numbers, precision)
    (starts, columns), rows = compressed, ops.moveaxis(x, x_summed[0], 0)
    return sparse_product(ops.convert(mat.data, x.dtype), starts, columns, rows, len(mat), compressed=True)


@as_one_program
def _with_dense(lhs: Any, rhs: Any, *, numbers: Any, dtype: Any, precision: Any) -> Array:
    wide = summing_dtype(lhs, rhs, dtype)
    if is_sparse(lhs):
        return ops.convert(_sparse_times_dense(lhs, ops.convert(rhs, wide), numbers, precision), dtype)
    flipped = _with_dense(rhs, lhs, numbers=tuple([pair[::-1] for pair in numbers]), dtype=dtype, precision=precision)
    first, last = len(numbers[1][0]), rhs.ndim - len(numbers[0][0])
    return ops.transpose(flipped, (*range(first), *range(last, flipped.ndim), *range(first, last)))


def dot_general(lhs: Any, rhs: Any, numbers: Any, out: ShapedArray, precision: Any, nse: int | None = None) -> Any:
    """Returns a product whose type is known, of arrays in any format. It is sparse if both are."""
    if is_sparse(lhs) and is_sparse(rhs):
        return sparse_dot_general(lhs.to_bcoo(), rhs.to_bcoo(), numbers, out.dtype, nse)
    return _with_dense(lhs, rhs, numbers=numbers, dtype=out.dtype, precision=precision)


def bcoo_dot_general(
    lhs: Any,
    rhs: Any,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    nse: int | None = None,
) -> Any:
    """`lax.dot_general` for sparse operands. The result is sparse if both are, and an ordinary array otherwise.

    Args:
        precision: It applies along dense axes. Other products always have the full precision of their dtype.
        nse: For two sparse operands, the most products of two entries that one array of the batch may take.
    """
    lhs, rhs = (x if is_sparse(x) else jnp.asarray(x) for x in (lhs, rhs))
    numbers, options = canonical_numbers(dimension_numbers, "dot_general"), (precision, preferred_element_type)
    if is_sparse(lhs) and is_sparse(rhs):
        refuse_sharding(out_sharding, "dot_general")
    elif nse is not None:
        raise ValueError("bcoo_dot_general: nse is for a product of two sparse arrays, but this one is dense.")
    elif not (is_sparse(lhs) or is_sparse(rhs)):
        return lax.dot_general(lhs, rhs, numbers, *options, out_sharding=out_sharding)
    out = result_type(lambda x, y: lax.dot_general(x, y, numbers, *options), lhs, rhs)
    room = None if nse is None else checked_nse(nse, "bcoo_dot_general")
    product = dot_general(lhs, rhs, numbers, out, ops.canonical_precision(precision), room)
    return product if is_sparse(product) else ops.place(product, out_sharding, "dot_general")


@as_one_program
def _sampled(a: Array, b: Array, indices: Array, *, numbers: Any) -> Array:
    out, (n_batch, n_sparse) = (
        result_type(lambda x, y: lax.dot_general(x, y, numbers), a, b),
        (indices.ndim - 2, indices.shape[-1]),
    )
    shape = (*out.shape[:n_batch], indices.shape[-2], *out.shape[n_batch + n_sparse :])
    _, columns, stored = spread_entries(BCOO((ops.full(shape, False, dtypes.bool_), indices), shape=out.shape))
    n_paired, factors = len(numbers[1][0]), []
    cut = a.ndim - len(numbers[0][0])
    for x, summed, paired, own in zip((a, b), *numbers, (columns[n_paired:cut], columns[cut:])):
        axes = (*paired, *without(range(x.ndim), summed + paired))
        places = ravel([*columns[:n_paired], *own], _sizes(x, axes), stored)
        factors.append(take(_rows_along(ops.convert(x, summing_dtype(a, b, out.dtype)), axes, summed), places))
    return ops.convert(ops.reshape(total(multiply(*factors), range(1, factors[0].ndim)), shape), out.dtype)


def bcoo_dot_general_sampled(A: Any, B: Any, indices: Any, *, dimension_numbers: Any) -> Array:
    """Returns the elements of a product of dense arrays at a `BCOO`'s indices, without computing the others."""
    indices = as_indices(indices, "bcoo_dot_general_sampled")
    if indices.ndim < 2:
        raise ValueError(
            f"bcoo_dot_general_sampled: indices have the shape (*batch, nse, n_sparse), not {indices.shape}."
        )
    numbers = canonical_numbers(dimension_numbers, "bcoo_dot_general_sampled")
    return _sampled(jnp.asarray(A), jnp.asarray(B), indices, numbers=numbers)
