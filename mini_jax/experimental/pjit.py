"""The older name of `jit` with shardings."""

from collections.abc import Callable
from typing import Any

from mini_jax._staged.jit.dispatch import jit

__all__ = ["pjit"]


def pjit(
    fun: Callable, in_shardings: Any = None, out_shardings: Any = None, static_argnums: Any = None, **rest: Any
) -> Any:
    """`jit`, with its shardings also taken by position. Within `with mesh:` they may be bare `PartitionSpec`s."""
    return jit(fun, in_shardings=in_shardings, out_shardings=out_shardings, static_argnums=static_argnums, **rest)
