"""Keeping a library's lines out of error messages."""

from mini_jax._core.source import register_exclusion
