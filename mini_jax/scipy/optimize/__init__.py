"""Minimising a function of many variables."""

from mini_jax.scipy.optimize._minimize import OptimizeResults, minimize

__all__ = ["OptimizeResults", "minimize"]
