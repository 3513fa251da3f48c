"""Taylor mode: many derivatives along one curve, at a cost that is polynomial in their number."""

from mini_jax.experimental.jet._interface import fact, jet, zero_series

__all__ = ["fact", "jet", "zero_series"]
