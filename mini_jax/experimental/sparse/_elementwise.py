"""Operations on corresponding elements of sparse arrays. A zero that is not stored stays zero, whatever it meets."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.types import broadcast_shapes, without
from mini_jax._core.zeros import zero_for
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._transforms.derivatives import for_user
from mini_jax.experimental.sparse._base import JAXSparse, dense_type, is_sparse
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._conversion import bcoo_extract, dense_at_entries
from mini_jax.experimental.sparse._entries import (
    as_one_program,
    assemble,
    entries_of,
    masked,
    multiply,
    rearranges,
    split_shape,
)
from mini_jax.experimental.sparse._layout import in_one_layout
from mini_jax.experimental.sparse._matching import sparse_at_entries
from mini_jax.experimental.sparse._ordering import first_at_position, without_duplicates
from mini_jax.experimental.sparse._shapes import bcoo_squeeze, bcoo_transpose, broadcast_to, joined
from mini_jax.experimental.sparse._sparse_products import sparse_dot_general


def have_one_pattern(mats: Sequence[Any]) -> bool:
    """Whether arrays hold the very same indices."""
    (buffers, _), *others = [mat.tree_flatten() for mat in mats]
    is_alike = all(type(mat) is type(mats[0]) and mat.shape == mats[0].shape for mat in mats)
    return is_alike and all(x is y for own, _ in others for x, y in zip(buffers[1:], own[1:]))


def _in_one_shape(mats: Sequence[BCOO]) -> list[BCOO]:
    shape = broadcast_shapes([mat.shape for mat in mats])
    return in_one_layout([broadcast_to(mat, shape) for mat in mats])


@rearranges
def add(*mats: BCOO) -> BCOO:
    """Returns the sum of arrays of one dtype, which has the entries of all."""
    first, *_ = alike = _in_one_shape(mats)
    return assemble(joined(list(map(entries_of, alike)), first.n_batch), split_shape(first)[1], first.indices.dtype)


def on_one_pattern(mats: Sequence[BCOO]) -> tuple[BCOO, list[Array]]:
    """Returns a pattern without duplicates that has the positions of all the arrays, and the values of each there."""
    if have_one_pattern(mats):
        unique = list(map(without_duplicates, mats))
        return unique[0], [_stored_values(mat) for mat in unique]
    mats = _in_one_shape(mats)
    union = without_duplicates(add(*[mat._with_data(jnp.zeros_like(mat.data, bool)) for mat in mats]))
    return union, [sparse_at_entries(mat, union) for mat in mats]


@as_one_program
def _stored_values(mat: BCOO) -> Array:
    return entries_of(mat).data


def values_like(tangent: Any, primal: Any) -> Any:
    """Returns a tangent, sparse or not, in the form that a derivative rule gives for this result."""
    if not is_sparse(primal):
        return tangent.todense() if is_sparse(tangent) else tangent
    zeros = tree.map(lambda x: for_user(zero_for(x)), primal)
    if dense_type(primal).kind not in dtypes.INEXACT:
        return zeros
    if not is_sparse(tangent):
        return zeros._with_data(bcoo_extract(primal.to_bcoo(), tangent).data)
    source, mat = in_one_layout([tangent.to_bcoo(), primal.to_bcoo()])
    values = masked(sparse_at_entries(source, mat), first_at_position(mat))
    return zeros._with_data(ops.reshape(values, primal.data.shape))


@as_one_program
def combined_with_dense(mat: JAXSparse, x: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Returns the data that multiplying or dividing by an array gives. That must broadcast to `mat`."""
    mat = mat.to_bcoo()
    return combine(*promote_dtypes("multiply", entries_of(mat).data, dense_at_entries(x, mat, 1)))


def bcoo_multiply_dense(sp_mat: BCOO, v: Any) -> Array:
    """Returns the data of `sp_mat * v`, whose indices are those of `sp_mat`."""
    x = jnp.asarray(v)
    if broadcast_shapes([sp_mat.shape, x.shape], "bcoo_multiply_dense") != sp_mat.shape:
        raise ValueError(f"bcoo_multiply_dense: {x.aval} does not broadcast to the shape of {sp_mat!r}.")
    return combined_with_dense(sp_mat, x, multiply)


def bcoo_multiply_sparse(lhs: BCOO, rhs: BCOO) -> BCOO:
    """Returns the product of corresponding elements of two sparse arrays, which broadcast."""
    shape = broadcast_shapes([lhs.shape, rhs.shape], "multiply")
    lhs, rhs = map(BCOO._with_data, (lhs, rhs), promote_dtypes("multiply", lhs.data, rhs.data))
    if lhs.shape == rhs.shape:
        few, many = sorted(in_one_layout([lhs, rhs]), key=lambda mat: mat.nse)
        return few._with_data(multiply(_stored_values(few), sparse_at_entries(many, few)))
    # Nothing is broadcast: the axes that both have are the batch of a product that sums over none.
    lhs, rhs = (broadcast_to(mat, (1,) * (len(shape) - mat.ndim) + mat.shape) for mat in (lhs, rhs))
    left, right = ([axis for axis, size in enumerate(shape) if mat.shape[axis] == size] for mat in (lhs, rhs))
    both = [axis for axis in left if axis in right]
    lhs, rhs = (bcoo_squeeze(x, dimensions=without(range(len(shape)), own)) for x, own in ((lhs, left), (rhs, right)))
    batch = tuple(map(left.index, both)), tuple(map(right.index, both))
    axes = [*both, *[axis for axis in left + right if axis not in both]]
    product = sparse_dot_general(lhs, rhs, (((), ()), batch), lhs.dtype)
    return bcoo_transpose(product, permutation=tuple(map(axes.index, range(len(shape)))))
