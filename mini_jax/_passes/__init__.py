"""Rewriting a program, from Jaxpr to Jaxpr, before it is printed."""

from mini_jax._backend.lowering import Passes
from mini_jax._passes.pipeline import run_passes

Passes.run = staticmethod(run_passes)
