"""The methods that a ref and its views have in common."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax._base.hooks import hooks
from mini_jax._core import dtypes
from mini_jax._core.types import AnyRef, Shape, canonicalize_axes, canonicalize_dim


class _At:
    def __init__(self, ref: Any) -> None:
        self._ref = ref

    def __getitem__(self, index: Any) -> Any:
        return hooks.view_of(self._ref, index)


class RefMethods(AnyRef):
    """What refs and their views have in common."""

    __slots__ = ()
    shape: Shape
    dtype: Any

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def at(self) -> _At:
        """`ref.at[index]` is a view of those elements, which reads and writes the same memory."""
        return _At(self)

    @property
    def T(self) -> Any:
        """A view with the axes in reverse order."""
        return self.transpose(range(self.ndim)[::-1])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d ref has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("A ref is not an array; read it with ref[...].")

    def __getitem__(self, index: Any) -> Any:
        return self.at[index]._read()

    def __setitem__(self, index: Any, value: Any) -> None:
        self.at[index]._write(value)

    def get(self, idx: Any = None) -> Any:
        """Returns `ref[idx]`, or the whole array."""
        return self[... if idx is None else idx]

    def set(self, value: Any, idx: Any = None) -> None:
        """Does `ref[idx] = value`."""
        self[... if idx is None else idx] = value

    def swap(self, value: Any, idx: Any = None) -> Any:
        """Does `ref[idx] = value`, and returns what was there."""
        old = (part := self.at[... if idx is None else idx])._read()
        part._write(value)
        return old

    def addupdate(self, x: Any, idx: Any = None) -> None:
        """Adds `x` to `ref[idx]`."""
        self.at[... if idx is None else idx]._write(x, accumulate=True)

    def reshape(self, *shape: Any) -> Any:
        """Returns a view of another shape, in which one size may be -1."""
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        dims = [canonicalize_dim(dim, "reshape: each size") for dim in given]
        if dims.count(-1) == 1 and (others := -math.prod(dims)) > 0:
            dims[dims.index(-1)] = self.size // others
        if math.prod(dims) != self.size or min(dims, default=0) < 0:
            raise ValueError(f"A ref of shape {self.shape} cannot be viewed with the shape {tuple(given)}.")
        return self.at[...]._reshaped(tuple(dims))

    def transpose(self, permutation: Sequence[int]) -> Any:
        """Returns a view with the axes in another order."""
        if len(order := canonicalize_axes(permutation, self.ndim, "transpose")) != self.ndim:
            raise ValueError(f"transpose: {order} is not an order for the axes of a ref of shape {self.shape}.")
        return self.at[...]._transposed(order)

    def bitcast(self, dtype: Any) -> Any:
        """Returns a view of the same bits as another dtype. A change of width scales the second-to-last axis."""
        return self.at[...]._reinterpreted(dtypes.permitted(dtypes.as_dtype(dtype)))
