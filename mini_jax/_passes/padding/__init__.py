"""Padding: a program with symbolic sizes becomes one of fixed sizes, whose arrays hold their elements at the front."""

from mini_jax._passes.padding import control_flow, movement, reductions, windows
from mini_jax._passes.padding.interpreter import padded

__all__ = ["control_flow", "movement", "padded", "reductions", "windows"]
