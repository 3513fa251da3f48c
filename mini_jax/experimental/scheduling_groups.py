"""Asking XLA to schedule some operations together."""

from collections.abc import Callable

from mini_jax.experimental.xla_metadata import xla_metadata_call

__all__ = ["scheduling_group", "xla_metadata_call"]


def scheduling_group(name: str) -> Callable:
    """Returns a decorator that makes a function one call, in the group of that name."""
    return xla_metadata_call(scheduling_group=name)
