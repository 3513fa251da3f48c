"""Integration of sampled functions."""

from mini_jax.numpy import trapezoid

__all__ = ["trapezoid"]
