"""The names that portable GPU kernels use: masked loads and stores, and atomics."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._ops import ref_access, ref_paths
from mini_jax._staged import refs
from mini_jax.experimental.pallas import _specs
from mini_jax.experimental.pallas._helpers import dot

__all__ = [
    "CompilerParams", "approx_tanh", "atomic_add", "atomic_and", "atomic_cas", "atomic_max", "atomic_min", "atomic_or",
    "atomic_xchg", "atomic_xor", "debug_barrier", "dot", "load", "max_contiguous", "store",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class CompilerParams(_specs.CompilerParams):
    """Options for a Triton kernel. Passing them promises that the order of the grid's steps does not matter.

    Args:
        num_warps: How many groups of 32 threads work on a step.
        num_stages: How many steps of a loop inside the kernel are loaded at a time, if shared memory holds them.
    """

    num_warps: int | None = None
    num_stages: int | None = None

    def __post_init__(self) -> None:
        if self.num_warps not in (None, 1, 2, 4, 8, 16, 32):
            raise ValueError(f"num_warps must be a power of two up to 32, not {self.num_warps!r}.")
        if self.num_stages is not None and operator.index(self.num_stages) < 0:
            raise ValueError(f"num_stages cannot be {self.num_stages}.")


def load(
    ref: Any,
    *,
    mask: Any = None,
    other: Any = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> Array:
    """Returns a view's elements, with `other` (by default zero) where `mask` is false. Those need not exist."""
    return refs.read(refs.view(ref), mask, other)


def store(ref: Any, val: Any, *, mask: Any = None, eviction_policy: str | None = None) -> None:
    """Writes to a view where `mask` is true. The other elements need not exist."""
    refs.write(refs.view(ref), val, mask)


_SCATTERED = {
    "add": ref_access.addupdate_p,
    "max": ref_access.maxupdate_p,
    "min": ref_access.minupdate_p,
    "xchg": ref_access.set_p,
}
_BITWISE = {"and": jnp.bitwise_and, "or": jnp.bitwise_or, "xor": jnp.bitwise_xor}


def _read_and_update(part: refs.TransformedRef, val: Array, mask: Any = None, *, op: str) -> Array:
    old = refs.read(part, mask)
    if op in _SCATTERED:
        refs.write(part, val, mask, _SCATTERED[op])
    elif all(step.layout.unique for step in part._path if type(step) is ref_paths.Indexed):
        refs.write(part, _BITWISE[op](old, val), mask)
    else:  # XLA has no such scatter, so elements that may be named twice are updated one at a time.
        wanted, positions = True if mask is None else mask, jnp.arange(val.size).reshape(val.shape)

        def one(i: Array, _: None) -> None:
            only = wanted & (positions == i)
            refs.write(part, _BITWISE[op](refs.read(part, only), val), only)

        lax.fori_loop(0, val.size, one, None)
    return old


def _compare_and_swap(part: refs.TransformedRef, expected: Array, val: Array) -> Array:
    old = refs.read(part)
    refs.write(part, val, old == expected)
    return old


atomic_rmw_p, atomic_cas_p = (
    refs.CompoundAccess("atomic_rmw", _read_and_update),
    refs.CompoundAccess("atomic_cas", _compare_and_swap),
)


def _atomic(op: str, does: str) -> Callable:
    def atomic(x_ref_or_view: Any, idx: Any, val: Any, *, mask: Any = None) -> Array:
        part = refs.view_at(x_ref_or_view, idx)
        return atomic_rmw_p(part, refs.stored_value(part, val), *refs.in_bounds_or_masked(part, mask), op=op)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{op}"
    atomic.__doc__ = f"{does} where `mask` is true, and returns what `ref[idx]` held before the whole call."
    return atomic


atomic_add, atomic_xchg = _atomic("add", "Adds `val` to `ref[idx]`"), _atomic("xchg", "Does `ref[idx] = val`")
atomic_max = _atomic("max", "Raises `ref[idx]` to at least `val`")
atomic_min = _atomic("min", "Lowers `ref[idx]` to at most `val`")
atomic_and, atomic_or = _atomic("and", "Does `ref[idx] &= val`"), _atomic("or", "Does `ref[idx] |= val`")
atomic_xor = _atomic("xor", "Does `ref[idx] ^= val`")


def atomic_cas(ref: Any, cmp: Any, val: Any) -> Array:
    """Writes `val` where the ref equals `cmp`, and returns what it held."""
    part = refs.view(ref)
    part._check_bounds()
    return atomic_cas_p(part, jnp.broadcast_to(cmp, part.shape), refs.stored_value(part, val))


def approx_tanh(x: Any) -> Array:
    """Returns `tanh(x)`, at full precision."""
    return jnp.tanh(x)


def debug_barrier() -> None:
    """Does nothing: a step's operations already take effect in order."""


def max_contiguous(x: Any, values: Any) -> Any:
    """Returns `x`. That it has contiguous runs of `values` is a hint for native code generation."""
    return x


def __getattr__(name: str) -> Any:
    return _specs.refusal(__name__, name, "elementwise_inline_asm")
