"""Reductions over segments: the rows of an array that share a label."""

from mini_jax.ops._segments import segment_max, segment_min, segment_prod, segment_sum

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]
