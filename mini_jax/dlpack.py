"""Exchanging arrays with other libraries without a copy."""

from mini_jax.numpy._dlpack import import_array as from_dlpack
from mini_jax.numpy._dlpack import is_supported_dtype

__all__ = ["from_dlpack", "is_supported_dtype"]
