"""Loops over a grid of tiles, and reading and writing one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_shape
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._dynamic_slices import dynamic_slice, dynamic_update_slice
from mini_jax.lax._loops import fori_loop

__all__ = ["block_slice", "block_update", "nd_loop"]


def block_slice(
    src: ArrayLike, block_shape: Sequence[int], index: Sequence[ArrayLike], *, revisits_tile: bool = True
) -> Array:
    """Returns the tile of `src` whose first element is at `index`. `revisits_tile` is a hint that changes no result."""
    return dynamic_slice(src, index, block_shape)


def block_update(dst: ArrayLike, tile: ArrayLike, index: Sequence[ArrayLike], *, disjoint: bool = True) -> Array:
    """Returns `dst` with `tile` written from `index` on. `disjoint` is a hint that changes no result."""
    return dynamic_update_slice(dst, tile, index)


def nd_loop(
    grid: int | Sequence[int], body_fun: Callable | None = None, init: Any = None, *, compiler_params: Any = None
) -> Any:
    """Calls `carry = body_fun(*position, carry)` for each position in `grid`, the last axis fastest. Returns the carry.

    Without `init`, the body takes no carry and writes to refs. Without `body_fun`, this is a decorator.
    """
    if compiler_params is not None:
        raise NotImplementedError("nd_loop: compiler_params tune JAX's TPU pipelines, which mini_jax does not have.")
    if body_fun is None:
        return functools.partial(nd_loop, grid, init=init)
    sizes = canonicalize_shape(grid, "nd_loop")

    def from_here(position: tuple, carry: Any) -> Any:
        if len(position) == len(sizes):
            return body_fun(*position) if init is None else body_fun(*position, carry)
        return fori_loop(0, sizes[len(position)], lambda i, carry: from_here((*position, i), carry), carry)

    return from_here((), init)
