"""The inspection interface of the Python array API standard."""

from typing import Any

import numpy as np

from mini_jax._core import dtypes
from mini_jax._sharding import devices
from mini_jax.numpy._scalar_types import isdtype

__all__ = ["__array_api_version__", "__array_namespace_info__"]

__array_api_version__ = "2024.12"

_STANDARD_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128".split()


class __array_namespace_info__:
    """Tells code that is written against the array API standard what this library supports."""

    def capabilities(self) -> dict[str, Any]:
        """Returns the optional features. Shapes that depend on values work eagerly, but not under `jit`."""
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> None:
        """Returns None, which as `device=` leaves an array uncommitted."""

    def devices(self) -> list[Any]:
        """Returns what `device=` may be."""
        return [None, *devices.devices()]

    def default_dtypes(self, *, device: Any = None) -> dict[str, np.dtype]:
        """Returns the dtype that each kind of value gets when none is asked for."""
        kinds = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}
        return {name: dtypes.default(kind) for name, kind in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: str | tuple[str, ...] | None = None) -> dict[str, np.dtype]:
        """Returns the standard's dtypes of a kind, by name. The 64-bit ones are there only if they are enabled."""
        usable = [dtype for dtype in map(np.dtype, _STANDARD_DTYPES) if dtypes.narrow(dtype) == dtype]
        return {dtype.name: dtype for dtype in usable if kind is None or isdtype(dtype, kind)}
