"""Names for annotations."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from mini_jax._core.array import Array


@runtime_checkable
class SupportsDType(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


ArrayLike = Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex
DTypeLike = str | type[Any] | np.dtype | SupportsDType
