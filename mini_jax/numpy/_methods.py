"""Attaches `Array`'s operators and methods: the one place where the core reaches up to this layer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax.numpy._operators import OPERATORS

# Methods that are the function of the same name, with the array as its first argument.
_FUNCTIONS = """all any argmax argmin argpartition argsort choose clip conj conjugate copy cumprod cumsum diagonal dot max
    mean min nonzero prod ptp ravel repeat round searchsorted sort squeeze std sum swapaxes take trace var""".split()


def _late(name: str) -> Callable:
    return lambda self, *args, **kwargs: getattr(jnp, name)(self, *args, **kwargs)


def _one_or_many(args: tuple) -> Any:
    """Reads `f(2, 3)` and `f((2, 3))` alike."""
    return args[0] if len(args) == 1 else args


class _Methods:
    """The methods and properties that are more than a function under another name."""

    def __getitem__(self: Any, index: Any) -> Array:
        return jnp._indexing.getitem(self, index)

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        raise TypeError("Arrays are immutable, so `x[i] = y` cannot work. Write `x = x.at[i].set(y)` instead.")

    def __iter__(self: Any) -> Iterator[Array]:
        if not self.ndim:
            raise TypeError("A 0-d array cannot be iterated over.")
        return (ops.index_axis(self, i, 0) for i in range(self.shape[0]))

    def __reversed__(self: Any) -> Iterator[Array]:
        return iter(ops.rev(self, range(min(self.ndim, 1))))

    def __contains__(self: Any, value: Any) -> bool:
        return bool(jnp.any(self == value))

    def __round__(self: Any, ndigits: int | None = None) -> Array:
        rounded = jnp.round(self, ndigits or 0)
        return rounded.astype(int) if ndigits is None else rounded

    @property
    def at(self: Any) -> Any:
        """Indexed reads and updates that return a new array, as in `x.at[i].set(y)` and `x.at[i].add(y)`."""
        return jnp._indexing.At(self)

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
        if not args:
            raise TypeError("reshape needs a shape; that of a 0-d array is ().")
        return jnp.reshape(self, _one_or_many(args), order, out_sharding=out_sharding)

    def transpose(self: Any, *args: Any) -> Array:
        """Returns the array with its axes in the given order, or else reversed."""
        axes = _one_or_many(args) if args else None
        return jnp.transpose(self, (axes,) if isinstance(axes, int | np.integer) else axes)

    def to_device(self: Any, device: Any, *, stream: Any = None) -> Array:
        """Returns the array on a device or sharding."""
        if stream is not None:
            raise NotImplementedError("to_device: XLA chooses the stream, so stream= must be None.")
        return ops.device_put(self, device)

    def view(self: Any, dtype: DTypeLike | None = None, type: None = None) -> Array:
        """Returns the same bytes read as another dtype. If the width changes, so does the size of the last axis."""
        if type is not None:
            raise NotImplementedError("view: there is only one class of array, so type= must be None.")
        return self if dtype is None else jnp._conversion.reinterpret(self, dtypes.requested(dtype, "view"))

    def byteswap(self: Any) -> Array:
        """Returns the array with the bytes of each element, or of each part of a complex one, reversed."""
        width = dtypes.to_real(self.dtype).itemsize
        if width == 1:
            return self
        octets = ops.reshape(self.ravel().view(np.uint8), (self.nbytes // width, width))
        return ops.reshape(ops.rev(octets, [1]).ravel().view(self.dtype), self.shape)


def _attach() -> None:
    written = {name: value for name, value in vars(_Methods).items() if callable(value) or isinstance(value, property)}
    for name, value in (OPERATORS | {name: _late(name) for name in _FUNCTIONS} | written).items():
        setattr(Array, name, value)


_attach()
