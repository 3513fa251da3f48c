"""`JAXSparse`: what the sparse formats have in common."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from mini_jax import numpy as jnp
from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.tree_nodes import register_pytree_node_class
from mini_jax._core.types import Shape, ShapedArray, canonicalize_axis, canonicalize_shape
from mini_jax._transforms.vmappable import register_vmappable
from mini_jax.experimental import sparse

if TYPE_CHECKING:
    from mini_jax.experimental.sparse._bcoo import BCOO

B = TypeVar("B", bound=type)


def is_sparse(x: Any) -> bool:
    return isinstance(x, JAXSparse)


def dense_type(x: Any) -> ShapedArray:
    """Returns the type of an array, or of the one that a sparse array stands for."""
    return ShapedArray(x.shape, dtypes.narrow(x.dtype), getattr(x.data, "weak_type", False)) if is_sparse(x) else x.aval


def with_own_buffers(values: Any) -> Any:
    """Returns a pytree whose sparse arrays hold our arrays, where `device_get` or a checkpoint has left NumPy's."""
    if not any(isinstance(x, np.ndarray) for x in tree.leaves(values)):
        return values
    return tree.map(lambda x: tree.map(to_array, x) if is_sparse(x) else x, values, is_leaf=is_sparse)


def checked_shape(shape: Sequence[int], caller: str) -> Shape:
    shape = canonicalize_shape(shape, caller)
    if any(type(size) is int and size >= 2**31 for size in shape) and dtypes.narrow(dtypes.int64) != np.int64:
        raise ValueError(f"{caller}: positions in the shape {shape} need 64-bit indices. Set jax_enable_x64.")
    return shape


def checked_index_dtype(dtype: Any, sizes: Sequence[int], caller: str) -> np.dtype:
    """Returns the dtype that a user chose for indices, which must hold each of `sizes`."""
    dtype = dtypes.canonicalize_dtype(dtype)
    if dtypes.kind(dtype) not in dtypes.INTEGER:
        raise TypeError(f"{caller}: indices are integers, not {dtype}.")
    if max(sizes, default=0) > dtypes.extreme(dtype, True):
        raise ValueError(f"{caller}: indices up to {max(sizes)} do not fit in {dtype}.")
    return dtype


def as_indices(indices: Any, caller: str) -> Array:
    """Returns a user's indices as an array. One that is too large for its dtype stays out of range."""
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu":
        if (dtype := dtypes.narrow(indices.dtype)) != indices.dtype:
            indices = indices.clip(dtypes.extreme(dtype, False), dtypes.extreme(dtype, True)).astype(dtype)
    indices = jnp.asarray(indices)
    if indices.aval.kind not in dtypes.INTEGER:
        raise ValueError(f"{caller}: indices must be integers, not {indices.aval}.")
    return indices


def _sparsely(fun: Callable, *args: Any) -> Any:
    return sparse.sparsify(fun, use_tracer=True)(*args)


def _operator(fun: Callable, is_reflected: bool = False) -> Callable:
    def method(self: "JAXSparse", other: Any) -> Any:
        if not (is_sparse(other) or is_array_like(other)):
            return NotImplemented
        return _sparsely(fun, other, self) if is_reflected else _sparsely(fun, self, other)

    return method


class JAXSparse:
    """The base of the sparse arrays. An operator or a method does what `sparsify` makes of the ordinary one."""

    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.
    __hash__ = None  # type: ignore[assignment]
    data: Array
    shape: Any

    def __init__(self, args: tuple, *, shape: Sequence[int]) -> None:
        self.shape = checked_shape(shape, type(self).__name__)

    def to_bcoo(self) -> "BCOO":
        """Returns the same array as a `BCOO`."""
        raise NotImplementedError(f"{type(self).__name__} does not say how it becomes a BCOO.")

    @classmethod
    def _holding(cls, mat: "BCOO") -> "JAXSparse":
        """Returns an array in this format, or as it is if the format cannot hold it."""
        return mat

    def _compressed_rows(self) -> tuple[Array, Array] | None:
        """Returns `indptr` and `indices` in signed dtypes of 32 bits or more, if the format has them."""
        return None

    def _with_data(self, data: Array) -> Self:
        """Returns the array with other values at the same positions."""
        other = copy.copy(self)
        other.data = data
        return other

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: self.data.dtype)
    nse = property(lambda self: self.data.shape[0], doc="The number of stored entries, padding included.")
    T = property(lambda self: self.transpose())

    def _details(self) -> str:
        return ""

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({self.dtype}{list(self.shape)}, nse={self.nse}{self._details()})"
        except (AttributeError, IndexError, ValueError):  # A function of pytrees has put something else in it.
            return f"{type(self).__name__}(<invalid>)"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(f"{self!r} does not become dense by itself. Call .todense() or .to_scipy_sparse().")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no axes, and so no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._holding(sparse._indexing.getitem(self.to_bcoo(), index))

    def todense(self) -> Array:
        """Returns the ordinary array."""
        return sparse.bcoo_todense(self.to_bcoo())

    def to_scipy_sparse(self) -> Any:
        """Returns a copy as SciPy's sparse array of the same format, without padding."""
        return sparse._conversion.to_scipy(self.to_bcoo())

    def block_until_ready(self) -> Self:
        """Waits until the array has been computed, and returns it."""
        for leaf in tree.leaves(self):
            leaf.block_until_ready()
        return self

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the array with another dtype."""
        return _sparsely(lambda x: x.astype(*args, **kwargs), self)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the same elements in another shape."""
        return _sparsely(lambda x: x.reshape(*args, **kwargs), self)

    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """Returns the array with its axes in another order, by default reversed."""
        return _sparsely(lambda x: jnp.transpose(x, axes), self)

    def sum(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the sum over some axes, which is an ordinary array only if no axis remains."""
        return _sparsely(lambda x: x.sum(*args, **kwargs), self)

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Any:
        return _sparsely(jnp.negative, self)

    def __abs__(self) -> Any:
        return _sparsely(jnp.abs, self)

    __add__, __radd__ = _operator(jnp.add), _operator(jnp.add, True)
    __sub__, __rsub__ = _operator(jnp.subtract), _operator(jnp.subtract, True)
    __mul__, __rmul__ = _operator(jnp.multiply), _operator(jnp.multiply, True)
    __matmul__, __rmatmul__ = _operator(jnp.matmul), _operator(jnp.matmul, True)
    __truediv__, __rtruediv__ = _operator(jnp.divide), _operator(jnp.divide, True)
    __pow__, __rpow__ = _operator(jnp.power), _operator(jnp.power, True)


class Batched(JAXSparse):
    """A format whose axes are batch axes, then sparse ones, then dense ones.

    The sizes of the batch axes are read from the buffers, so that `vmap`, `scan` and stacking can add and remove them.
    A buffer that has size 1 along such an axis is shared.
    """

    _buffers: tuple[str, ...]
    _sparse_shape: Shape  # Of all axes behind the batch.
    indices: Array
    n_batch: Any
    n_sparse: Any

    def _settle(self, shape: Shape, own_shapes: Sequence[Shape], indices_sorted: bool, unique_indices: bool) -> None:
        """Finishes construction, given the shape that each buffer must have behind its batch axes."""
        buffers, batch = [getattr(self, name) for name in self._buffers], shape[: self.n_batch]
        for x, own in zip(buffers, own_shapes):
            fits = x.ndim == self.n_batch + len(own) and all(have in (1, want) for have, want in zip(x.shape, batch))
            if not fits or x.shape[self.n_batch :] != own or len(shape) < self.n_batch + self.n_sparse:
                given = " and ".join(f"{name} {x.aval}" for name, x in zip(self._buffers, buffers))
                raise ValueError(f"{type(self).__name__}: {given} do not describe an array of shape {shape}.")
        self._sparse_shape = shape[self.n_batch :]
        self.indices_sorted, self.unique_indices = indices_sorted, unique_indices
        if self.shape != shape:
            self.data = jnp.broadcast_to(self.data, batch + own_shapes[0])

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "shape" not in state:
            vars(self).update(state)
        else:  # JAX wrote it.
            flags = {name: state.get(name, False) for name in ("indices_sorted", "unique_indices")}
            type(self).__init__(self, tuple([state[name] for name in self._buffers]), shape=state["shape"], **flags)

    def tree_flatten(self) -> tuple[list, tuple]:
        buffers = [getattr(self, name) for name in self._buffers]
        return buffers, (self._sparse_shape, self.indices_sorted, self.unique_indices)

    @classmethod
    def tree_unflatten(cls, aux_data: tuple, children: Sequence[Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(cls._buffers, children))
        self._sparse_shape, self.indices_sorted, self.unique_indices = aux_data
        return self

    @property
    def shape(self) -> Shape:
        batches = [getattr(self, name).shape[: self.n_batch] for name in self._buffers]
        return (*[next((size for size in sizes if size != 1), 1) for sizes in zip(*batches)], *self._sparse_shape)

    n_dense = property(lambda self: len(self._sparse_shape) - self.n_sparse)
    nse = property(lambda self: self.indices.shape[self.n_batch], doc="The number of entries in each of the batch.")

    def _details(self) -> str:
        return "".join(f", {name}={count}" for name in ("n_batch", "n_dense") if (count := getattr(self, name)))


def _element(take: Callable, _: Callable, mat: Batched, axis: int | None) -> Batched:
    if axis is None:
        return mat
    if (axis := canonicalize_axis(axis, mat.ndim, "vmap")) >= mat.n_batch:
        raise ValueError(
            f"vmap: axis {axis} of {mat!r} is not a batch axis. Make it one with n_batch= or update_layout."
        )
    if mat.shape[axis] != (size := state.trace.axis.size):
        raise ValueError(
            f"vmap: the mapped axes must have one size, but it is {size}, and axis {axis} of {mat!r} differs."
        )
    with context.using(state.trace.parent):
        buffers = [(x, axis) if x.shape[axis] == size else (jnp.squeeze(x, axis), None) for x in tree.leaves(mat)]
    return mat.tree_unflatten(mat.tree_flatten()[1], [take(*pair) for pair in buffers])


def _stacked(stack: Callable, size: int, mat: Batched, axis: int | None) -> Batched:
    if axis is not None and (axis := canonicalize_axis(axis, mat.ndim + 1, "vmap")) > mat.n_batch:
        raise ValueError(f"vmap: out_axes is {axis}, but the batch axes of {mat!r} must stay in front of its others.")
    return tree.map(lambda x: stack(size, x, axis), mat)


def register_batched(cls: B) -> B:
    """Makes a format a pytree, which `vmap` maps only along batch axes."""
    register_vmappable(cls, int, int, _element, _stacked, None)
    return register_pytree_node_class(cls)
