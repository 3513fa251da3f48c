"""Rewriting a program, from Jaxpr to Jaxpr, before it is printed."""

from mini_jax._base.hooks import hooks
from mini_jax._passes.padding import padded
from mini_jax._passes.pipeline import run_passes

hooks.run_passes, hooks.padded = run_passes, padded
