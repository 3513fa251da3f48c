"""`jit`, and the stages between a function and machine code."""

from mini_jax._staged.jit.dispatch import jit

__all__ = ["jit"]
