"""Rewriting a program, from Jaxpr to Jaxpr, before it is printed."""

from mini_jax._base.hooks import hooks
from mini_jax._passes.pipeline import run_passes

hooks.run_passes = run_passes
