"""`JAXSparse`: what the sparse formats have in common."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, canonicalize_shape

if TYPE_CHECKING:
    from mini_jax.experimental.sparse._bcoo import BCOO


class JAXSparse:
    """The base of the sparse arrays. Each format says how it becomes a `BCOO`, in which most work is done."""

    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.
    data: Array
    shape: Shape

    def __init__(self, args: tuple, *, shape: Sequence[int]) -> None:
        self.shape = canonicalize_shape(shape, type(self).__name__)

    def to_bcoo(self) -> "BCOO":
        """Returns the same array as a `BCOO`."""
        raise NotImplementedError(f"{type(self).__name__} does not say how it becomes a BCOO.")

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: self.data.dtype)
    T = property(lambda self: self.transpose())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no axes, and so no length.")
        return self.shape[0]

    def todense(self) -> Array:
        """Returns the ordinary array."""
        return self.to_bcoo().todense()

    def block_until_ready(self) -> Self:
        """Waits until the array has been computed, and returns it."""
        for leaf in tree.leaves(self):
            leaf.block_until_ready()
        return self

    def __matmul__(self, other: Any) -> Any:
        return self.to_bcoo() @ other

    def __rmatmul__(self, other: Any) -> Any:
        return other @ self.to_bcoo()
