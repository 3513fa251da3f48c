"""Scatters in the forms that a GPU runs in parallel."""

import functools
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._ops.scattering import depth, total_dtype
from mini_jax._passes.accumulation import as_rows, combined_first, is_sparse
from mini_jax._passes.driver import Node
from mini_jax._passes.gpu.tables import FASTER_FORMS

_SPARSE = 2  # An operand with over this many times the updates' elements is not widened: sorting indices is quick.
# By estimate, a GPU does this many additions in the time that it takes to launch the five kernels that sorting adds.
_MOST_PAIRED_TERMS = 2**24


def _combined_by_comparing(node: Node, dtype: Any, x: Array, indices: Array, updates: Array) -> Array:
    """`combined_first` for a sum of few updates: the first with each start finds the others, and takes theirs."""
    table, updates, params = as_rows(node, indices, updates)
    pairs, starts = (len(table),) * 2, ops.unstack(table, 1)
    same = functools.reduce(
        ops.and_, [ops.eq(*[ops.broadcast_in_dim(at, pairs, [i]) for i in (0, 1)]) for at in starts]
    )
    is_first = ops.eq(ops.argmax(same, 1, dtypes.int32), ops.iota(dtypes.int32, pairs[:1]))
    shape = (len(table), *updates.shape)
    taken = ops.and_(ops.broadcast_in_dim(same, shape, [0, 1]), ops.broadcast_in_dim(is_first, shape, [1]))
    terms = ops.broadcast_in_dim(ops.convert(updates, dtype), shape, [0, *range(2, len(shape))])
    totals = ops.reduce_sum(ops.select(taken, terms, 0), [0])
    return node.primitive.folding(node.primitive.combine, x, table, ops.convert(totals, x.dtype), **params)


@FASTER_FORMS.rule(ops.scatter_add, ops.scatter_sub, ops.scatter_mul)
def widen_only_the_updates(node: Node) -> Any:
    """A wide copy of an embedding table may not fit. Devices would have to exchange split updates to sort them."""
    dtype = total_dtype(node.out.dtype, count := depth(node.avals[1], node.params))
    if dtype == node.out.dtype or not is_sparse(node, _SPARSE) or node.scope.is_partitioned:
        return None
    are_few = node.primitive is not ops.scatter_mul and count * node.avals[2].size <= _MOST_PAIRED_TERMS
    return functools.partial(_combined_by_comparing if are_few else combined_first, node, dtype)


@FASTER_FORMS.rule(ops.scatter_add, ops.scatter_sub)
def add_real_and_imaginary_parts(node: Node) -> Any:
    """No atomic operation is 128 bits wide, so XLA would apply the updates one after another."""
    if node.out.dtype != dtypes.complex128 or node.params["unique_indices"]:
        return None

    def by_parts(x: Array, indices: Array, updates: Array) -> Array:
        return ops.complex(*[node.again(part(x), indices, part(updates)) for part in (ops.real, ops.imag)])

    return by_parts
