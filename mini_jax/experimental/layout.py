"""Choosing the order in which an array's elements lie in memory."""

from mini_jax._ops.layouts import with_layout_constraint
from mini_jax._sharding.layouts import Format, Layout

__all__ = ["Format", "Layout", "with_layout_constraint"]
