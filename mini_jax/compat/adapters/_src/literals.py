"""Python scalars that carry a dtype. Libraries test for them; mini_jax itself makes none."""

from typing import Any

import numpy as np


class _Typed:
    dtype: np.dtype

    def __new__(cls, value: Any, dtype: Any) -> Any:
        self = super().__new__(cls, value)  # type: ignore[call-arg]
        self.dtype = np.dtype(dtype)
        return self

    def __jax_array__(self) -> np.ndarray:
        return np.array(self, self.dtype)


class TypedInt(_Typed, int):
    pass


class TypedFloat(_Typed, float):
    pass


class TypedComplex(_Typed, complex):
    pass


class TypedNdArray(np.ndarray):
    pass
