"""Annotations: `ArrayLike` is an array or a scalar but not a list, and `DTypeLike` anything that names a dtype."""

from mini_jax._core.typing import ArrayLike, DTypeLike
