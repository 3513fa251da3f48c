"""Keeping a library's lines out of error messages."""

from mini_jax._base.source import register_exclusion
