"""The older signature of `shard_map`."""

from collections.abc import Callable
from typing import Any

from mini_jax._staged.spmd import shard_map as _current

__all__ = ["shard_map"]


def shard_map(f: Callable, mesh: Any, in_specs: Any, out_specs: Any, check_rep: bool = True) -> Callable:
    """`mini_jax.shard_map`, whose `check_vma` was `check_rep`."""
    return _current.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_rep)
