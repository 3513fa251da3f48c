"""What each first-order primitive does to sparse operands.

A rule takes the result's type, the operands and the parameters. An operand is sparse, dense or a `Uniform`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.eager import ensure_compile_time_eval
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray, replaced, without
from mini_jax._ops.families import Elementwise
from mini_jax._staged.checkpoint import name_p
from mini_jax.experimental.sparse import _elementwise, _indexing, _shapes
from mini_jax.experimental.sparse._base import JAXSparse, dense_type, is_sparse
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._conversion import dense_at_entries
from mini_jax.experimental.sparse._entries import entries_of
from mini_jax.experimental.sparse._layout import as_one_entry
from mini_jax.experimental.sparse._ordering import without_duplicates
from mini_jax.experimental.sparse._products import dot_general
from mini_jax.experimental.sparse._sparse_products import convolve
from mini_jax.experimental.sparse.api import todense_p
from mini_jax.lax._length import length, length_p

RULES: dict[Primitive, Callable] = {}


class Uniform(NamedTuple):
    """A scalar that a program has broadcast. Beside a sparse array it stays a scalar."""

    value: Array
    aval: ShapedArray


def as_dense(x: Any) -> Any:
    """Spells out a `Uniform`."""
    return ops.broadcast_to(x.value, x.aval.shape) if isinstance(x, Uniform) else x


def compact(x: Any) -> Any:
    """Returns the scalar of a `Uniform`."""
    return x.value if isinstance(x, Uniform) else x


def _as_bcoo(x: Any) -> BCOO:
    return x.to_bcoo() if is_sparse(x) else as_one_entry(as_dense(x))


def _rule(*primitives: Primitive) -> Callable:
    """Registers a rule, which also receives the primitive."""

    def register(rule: Callable) -> Callable:
        RULES.update({primitive: functools.partial(rule, primitive) for primitive in primitives})
        return rule

    return register


def rule_for(primitive: Primitive) -> Callable:
    if primitive not in RULES and isinstance(primitive, Elementwise):
        return functools.partial(_on_stored_values, primitive)
    if primitive not in RULES:
        raise NotImplementedError(
            f"{primitive} has no rule for sparse arrays. Call sparse.todense on its operand first."
        )
    return RULES[primitive]


def _would_be_dense(primitive: Primitive, operands: Sequence[Any]) -> NotImplementedError:
    given = " and ".join(repr(x) if is_sparse(x) else str(x.aval) for x in operands)
    return NotImplementedError(
        f"{primitive} of {given} may not keep zeros zero, so it has no sparse result. Call sparse.todense first."
    )


def _is_constant(x: Any) -> bool:
    return isinstance(x, Array) and not isinstance(x, Tracer) and not x.ndim


def _is_zero(x: Any) -> bool:
    return _is_constant(compact(x)) and not np.asarray(compact(x))


def _grown(mat: JAXSparse, out: ShapedArray) -> JAXSparse:
    return mat if mat.shape == out.shape else _shapes.broadcast_to(mat.to_bcoo(), out.shape)


# Elementwise operations.


def _keeps_zeros(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> bool:
    is_choice = primitive is ops.select_n_p and all(is_sparse(x) or _is_zero(x) for x in operands[1:])
    if is_choice or primitive is ops.and_:
        return True
    if not all(is_sparse(x) or _is_constant(x) for x in operands):
        return False
    with ensure_compile_time_eval():
        return _is_zero(primitive.bind(*[ops.scalar(0, x.dtype) if is_sparse(x) else x for x in operands], **params))


def _on_stored_values(primitive: Primitive, out: ShapedArray, *given: Any, **params: Any) -> JAXSparse:
    """Applies an operation that gives zero where all its sparse operands are zero."""
    if not _keeps_zeros(primitive, operands := list(map(compact, given)), params):
        raise _would_be_dense(primitive, given)
    pattern, found = _elementwise.on_one_pattern([_grown(x, out).to_bcoo() for x in operands if is_sparse(x)])
    values = [found.pop(0) if is_sparse(x) else dense_at_entries(x, pattern) if x.ndim else x for x in operands]
    return pattern._with_data(primitive.bind(*values, **params))


@_rule(ops.neg, ops.real, ops.imag, ops.conj, ops.copy_p, ops.stop_gradient_p, name_p)
def _linear(primitive: Primitive, out: ShapedArray, mat: JAXSparse, **params: Any) -> JAXSparse:
    return mat._with_data(primitive.bind(mat.data, **params))


@_rule(ops.convert_element_type_p)
def _convert(primitive: Primitive, out: ShapedArray, mat: JAXSparse, **params: Any) -> JAXSparse:
    """Duplicates are added up first where rounding each would give another sum."""
    kind = dense_type(mat).kind
    is_linear = mat.dtype == out.dtype or (kind != "b" and out.kind in dtypes.INEXACT)
    return (_linear if is_linear else _on_stored_values)(primitive, out, mat, **params)


@_rule(ops.add, ops.sub)
def _add(primitive: Primitive, out: ShapedArray, x: Any, y: Any) -> Any:
    if is_sparse(x) and is_sparse(y):
        if _elementwise.have_one_pattern([x, y]):
            return x._with_data(primitive.bind(x.data, y.data))
        return _elementwise.add(x.to_bcoo(), (y if primitive is ops.add else y._with_data(ops.neg(y.data))).to_bcoo())
    mat, other = (x, y) if is_sparse(x) else (y, x)
    if _is_zero(other):
        return _grown(mat._with_data(ops.neg(mat.data)) if primitive is ops.sub and mat is y else mat, out)
    if other.aval.shape != out.shape:  # The result would be larger than any operand.
        raise _would_be_dense(primitive, (x, y))
    return primitive.bind(*[z.todense() if is_sparse(z) else as_dense(z) for z in (x, y)])


def _scaled(primitive: Primitive, out: ShapedArray, mat: JAXSparse, x: Array, is_first: bool) -> JAXSparse:
    mat = _grown(mat, out)
    combine = primitive.bind if is_first else _SWAPPED[primitive]
    return mat._with_data(_elementwise.combined_with_dense(mat, x, combine))


_SWAPPED: dict[Primitive, Callable] = {ops.mul: ops.mul.bind, ops.steep_mul: lambda x, y: ops.steep_mul(y, x)}


@_rule(ops.mul, ops.steep_mul)
def _multiply(primitive: Primitive, out: ShapedArray, x: Any, y: Any) -> JAXSparse:
    if is_sparse(x) and is_sparse(y):
        if primitive is ops.steep_mul or _elementwise.have_one_pattern([x, y]):
            return _on_stored_values(primitive, out, x, y)
        return _elementwise.bcoo_multiply_sparse(x.to_bcoo(), y.to_bcoo())
    return _scaled(primitive, out, *((x, compact(y), True) if is_sparse(x) else (y, compact(x), False)))


@_rule(ops.div)
def _divide(primitive: Primitive, out: ShapedArray, x: Any, y: Any) -> JAXSparse:
    if is_sparse(y):
        raise _would_be_dense(primitive, (x, y))
    x = x if out.kind in dtypes.INEXACT else without_duplicates(x.to_bcoo())
    return _scaled(primitive, out, x, compact(y), True)


# Products and sums.


@_rule(ops.dot_general_p)
def _dot_general(primitive: Primitive, out: ShapedArray, x: Any, y: Any, **params: Any) -> Any:
    return dot_general(as_dense(x), as_dense(y), params["dimension_numbers"], out, params["precision"])


@_rule(ops.conv_general_dilated_p)
def _convolve(primitive: Primitive, out: ShapedArray, x: Any, kernel: Any, **params: Any) -> BCOO:
    return convolve(_as_bcoo(x), _as_bcoo(kernel), out, **params)


@_rule(ops.reduce_sum)
def _sum(primitive: Primitive, out: ShapedArray, mat: JAXSparse, *, axes: tuple) -> Any:
    total = _shapes.bcoo_reduce_sum(mat.to_bcoo(), axes=axes)
    return total if out.ndim else total.todense()


@_rule(length_p)
def _length(primitive: Primitive, out: ShapedArray, mat: JAXSparse, *, axes: tuple) -> Any:
    unique = without_duplicates(mat.to_bcoo())
    data = entries_of(unique).data
    if not out.ndim:
        return length(data, range(data.ndim))
    squares = _shapes.bcoo_reduce_sum(unique._with_data(ops.square(ops.abs(data))), axes=axes)
    return _on_stored_values(ops.sqrt, out, squares)


# Moving entries.


def _moves(primitive: Primitive, move: Callable) -> None:
    """Registers a function of one `BCOO`, dense operands and parameters."""
    RULES[primitive] = lambda out, mat, *others, **params: move(mat.to_bcoo(), *map(as_dense, others), **params)


def _split(mat: BCOO, *, sizes: Sequence[int], axis: int) -> list[BCOO]:
    edges = np.cumsum([0, *sizes]).tolist()
    return [_indexing.getitem(mat, (*[slice(None)] * axis, slice(*ends))) for ends in zip(edges, edges[1:])]


def _unstack(mat: BCOO, *, axis: int) -> list[BCOO]:
    return [_indexing.getitem(mat, (*[slice(None)] * axis, i)) for i in range(mat.shape[axis])]


_moves(todense_p, BCOO.todense)
_moves(ops.broadcast_in_dim_p, _shapes.bcoo_broadcast_in_dim)
_moves(ops.reshape_p, _shapes.bcoo_reshape)
_moves(ops.rev_p, _shapes.bcoo_rev)
_moves(ops.squeeze_p, _shapes.bcoo_squeeze)
_moves(ops.transpose_p, _shapes.bcoo_transpose)
_moves(ops.slice_p, _indexing.bcoo_slice)
_moves(ops.split_p, _split)
_moves(ops.unstack_p, _unstack)
_moves(ops.dynamic_slice_p, lambda mat, *starts, slice_sizes: _indexing.dynamic_slice(mat, starts, slice_sizes, False))


@_rule(ops.concatenate_p)
def _concatenate(primitive: Primitive, out: ShapedArray, *operands: Any, dimension: int) -> BCOO:
    return _shapes.bcoo_concatenate(list(map(_as_bcoo, operands)), dimension=dimension)


@_rule(ops.stack_p)
def _stack(primitive: Primitive, out: ShapedArray, *operands: Any, axis: int) -> BCOO:
    options = {"shape": replaced(out.shape, axis, 1), "broadcast_dimensions": without(range(out.ndim), [axis])}
    parts = [_shapes.bcoo_broadcast_in_dim(_as_bcoo(x), **options) for x in operands]
    return _shapes.bcoo_concatenate(parts, dimension=axis)


@_rule(ops.gather_p)
def _gather(primitive: Primitive, out: ShapedArray, mat: Any, table: Any, **params: Any) -> BCOO:
    clips = params["mode"] is not ops.Mode.FILL_OR_DROP
    if is_sparse(table):
        raise NotImplementedError(f"{table!r} cannot serve as indices. Call sparse.todense on it first.")
    if not clips and params["fill_value"] != 0:
        raise NotImplementedError(
            f"What is read outside {mat!r} must be zero for the result to be sparse. Give mode='clip' or fill_value=0."
        )
    window = params["dimension_numbers"], params["slice_sizes"]
    return _indexing.gather(mat.to_bcoo(), as_dense(table), *window, clips, params["unique_indices"])
