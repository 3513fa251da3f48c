"""Attaches `Array`'s operators and methods: the one place where the core reaches up to this layer."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._base.hooks import hooks
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl, from_numpy, is_array_like
from mini_jax._core.shards import Shard, make_array_from_single_device_arrays, shards_of
from mini_jax._core.sharing import distinct
from mini_jax._core.tracing import untraced
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax.numpy import (
    _arithmetic,
    _array_api,
    _conversion,
    _cumulative,
    _diagonals,
    _dlpack,
    _indexing,
    _moments,
    _products,
    _rearranging,
    _reductions,
    _rounding,
    _selecting,
    _shapes,
    _sorting,
    _take,
    _where,
)  # fmt: skip
from mini_jax.numpy._operators import OPERATORS

# Methods that are the function of the same name, with the array as its first argument.
_FUNCTIONS = {
    _arithmetic: "conj conjugate",
    _conversion: "copy",
    _cumulative: "cumprod cumsum",
    _diagonals: "diagonal trace",
    _moments: "mean std var",
    _products: "dot",
    _rearranging: "repeat",
    _reductions: "all any argmax argmin max min prod ptp sum",
    _rounding: "round",
    _selecting: "nonzero",
    _shapes: "ravel squeeze swapaxes",
    _sorting: "argpartition argsort searchsorted sort",
    _take: "choose take",
    _where: "clip",
}

# Iteration takes this many rows at a time, so that neither a long array nor an early exit is costly.
_ROWS_AT_ONCE = 100


def _rows(x: Array) -> Iterator[Array]:
    if type(x := untraced(x)) is ArrayImpl and x._placement.on_host and x.aval.kind in dtypes.ANY:
        for i in range(len(x)):
            yield from_numpy(x._stored()[i], x.dtype, x.weak_type, x._placement)
    else:
        for start in range(0, len(x), _ROWS_AT_ONCE):
            yield from ops.unstack(ops.slice_axis(x, start, min(start + _ROWS_AT_ONCE, len(x)), 0))


def _one_or_many(args: tuple) -> Any:
    """Reads `f(2, 3)` and `f((2, 3))` alike."""
    return args[0] if len(args) == 1 else args


class _Methods:
    """The methods and properties that are more than a function under another name."""

    __getitem__ = _indexing.getitem

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        raise TypeError("Arrays are immutable, so `x[i] = y` cannot work. Write `x = x.at[i].set(y)` instead.")

    def __iter__(self: Any) -> Iterator[Array]:
        if not self.ndim:
            raise TypeError("A 0-d array cannot be iterated over.")
        return _rows(self)

    def __reversed__(self: Any) -> Iterator[Array]:
        return iter(ops.rev(self, range(min(self.ndim, 1))))

    def __contains__(self: Any, value: Any) -> bool:
        if not is_array_like(value):
            raise TypeError(f"`in` looks for a number in an array, not for {value!r:.60}.")
        if jnp.ndim(value) or not self.ndim:
            raise ValueError("`in` looks for one number in an array that has axes. jnp.isin looks for several.")
        return bool(jnp.any(self == value))

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> Any:
        if api_version not in (None, supported := _array_api.__array_api_version__):
            raise ValueError(f"Only version {supported} of the array API is supported, not {api_version}.")
        return importlib.import_module(hooks.array_namespace)

    def __array_module__(self: Any, types: Any) -> Any:
        known = all(issubclass(cls, Array | np.ndarray) for cls in types)
        return self.__array_namespace__() if known else NotImplemented

    def __round__(self: Any, ndigits: int | None = None) -> Array:
        rounded = jnp.round(self, ndigits or 0)
        return rounded.astype(int) if ndigits is None else rounded

    @property
    def at(self: Any) -> Any:
        """Indexed reads and updates that return a new array, as in `x.at[i].set(y)` and `x.at[i].add(y)`."""
        return _indexing.At(self)

    @property
    def T(self: Any) -> Array:
        """The array with its axes reversed."""
        return ops.transpose(self, range(self.aval.ndim - 1, -1, -1))

    @property
    def mT(self: Any) -> Array:
        """The array with its last two axes swapped."""
        return jnp.matrix_transpose(self)

    @property
    def real(self: Any) -> Array:
        """The real part of each element."""
        return jnp.real(self)

    @property
    def imag(self: Any) -> Array:
        """The imaginary part of each element."""
        return jnp.imag(self)

    @property
    def itemsize(self: Any) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> int:
        """The bytes in all elements."""
        return self.size * self.dtype.itemsize

    @property
    def flat(self: Any) -> Any:
        """Not supported, because in NumPy it is a writable view. Use `flatten()`."""
        raise NotImplementedError("An Array has no .flat, which is a writable view in NumPy. Use .flatten().")

    def astype(self: Any, dtype: DTypeLike | None, copy: bool = False, device: Any = None) -> Array:
        """Returns the array with another dtype; see `jnp.astype`."""
        return jnp.astype(self, dtype, copy=copy, device=device)

    def compress(
        self: Any,
        condition: ArrayLike,
        axis: int | None = None,
        *,
        out: None = None,
        size: int | None = None,
        fill_value: ArrayLike = 0,
    ) -> Array:
        """Returns the slices along `axis` for which the condition holds; see `jnp.compress`."""
        return jnp.compress(condition, self, axis, out=out, size=size, fill_value=fill_value)

    def flatten(self: Any, order: str = "C", *, out_sharding: Any = None) -> Array:
        """Returns the elements as a 1-d array."""
        return jnp.ravel(self, order, out_sharding=out_sharding)

    def reshape(self: Any, *args: Any, order: str = "C", out_sharding: Any = None) -> Array:
        """Returns the elements in a new shape, given as a tuple or as separate sizes. One size may be -1."""
        return jnp.reshape(self, _one_or_many(args), order, out_sharding=out_sharding)

    def transpose(self: Any, *args: Any) -> Array:
        """Returns the array with its axes in the given order, or else reversed."""
        axes: Any = _one_or_many(args) if args else None
        return jnp.transpose(self, (int(axes),) if isinstance(axes, int | np.integer) else axes)

    def to_device(self: Any, device: Any, *, stream: Any = None) -> Array:
        """Returns the array on a device or sharding."""
        if stream is not None:
            raise NotImplementedError("to_device: XLA chooses the stream, so stream= must be None.")
        return ops.device_put(self, device)

    def view(self: Any, dtype: DTypeLike | None = None, type: None = None) -> Array:
        """Returns the same bytes read as another dtype. If the width changes, so does the size of the last axis."""
        if type is not None:
            raise NotImplementedError("view: there is only one class of array, so type= must be None.")
        return self if dtype is None else _conversion.reinterpret(self, dtypes.requested(dtype, "view"))

    def byteswap(self: Any) -> Array:
        """Returns the array with the bytes of each element, or of each part of a complex one, reversed."""
        width = dtypes.to_real(self.dtype).itemsize
        if width == 1:
            return distinct(self)
        octets = ops.reshape(self.ravel().view(np.uint8), (self.nbytes // width, width))
        return ops.reshape(ops.rev(octets, [1]).ravel().view(self.dtype), self.shape)


class _ConcreteMethods:
    """What only an array with a value has."""

    __dlpack__, __dlpack_device__ = _dlpack.export_array, _dlpack.dlpack_device
    __cuda_array_interface__ = property(_dlpack.cuda_array_interface)

    def __init__(self: Any, aval: Any, sharding: Any, arrays: Any, committed: bool = True) -> None:
        """`make_array_from_single_device_arrays`, as libraries spell it with the class of an array."""
        if not committed and sharding.num_devices > 1:
            raise NotImplementedError("An array that is made of several devices' blocks is always committed to them.")
        whole: Any = make_array_from_single_device_arrays(aval.shape, sharding, arrays, dtype=aval.dtype)
        self.aval, self._buf, self._host, self._keeper = whole.aval, whole._buf, None, None
        self._placement = whole._placement

    def __buffer__(self: Any, flags: int) -> memoryview:
        """The buffer protocol, which Python uses from version 3.12."""
        if not self._placement.on_host or self.aval.kind not in dtypes.ANY or self.dtype.isbuiltin != 1:
            raise BufferError(f"A {self.aval} array on {self.device} has no Python buffer; use np.asarray.")
        return memoryview(self._stored())

    @property
    def addressable_shards(self: Any) -> list[Shard]:
        """The parts of the array that lie on this process's devices."""
        return shards_of(self)

    @property
    def global_shards(self: Any) -> list[Shard]:
        """The parts of the array on all devices."""
        return shards_of(self, everywhere=True)

    @property
    def is_fully_addressable(self: Any) -> bool:
        """Whether all of the array lies on this process's devices."""
        return self.sharding.is_fully_addressable

    @property
    def is_fully_replicated(self: Any) -> bool:
        """Whether each of the array's devices holds all of it."""
        return self.sharding.is_fully_replicated

    def addressable_data(self: Any, index: int) -> Array:
        """Returns the data of one of `addressable_shards`."""
        return self.addressable_shards[index].data


def _members(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if callable(value) or isinstance(value, property)}


def _attach() -> None:
    functions = {name: getattr(module, name) for module, names in _FUNCTIONS.items() for name in names.split()}
    for cls, members in (Array, OPERATORS | functions | _members(_Methods)), (ArrayImpl, _members(_ConcreteMethods)):
        for name, member in members.items():
            setattr(cls, name, member)


_attach()
