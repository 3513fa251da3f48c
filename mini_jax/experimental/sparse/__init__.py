"""Sparse arrays in coordinate form."""

from mini_jax.experimental.sparse._bcoo import BCOO

__all__ = ["BCOO"]
