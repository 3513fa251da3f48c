"""Functions for use inside kernels, and the arithmetic of sizing their blocks."""

import dataclasses
import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import debug, lax
from mini_jax import numpy as jnp
from mini_jax._base import config
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.refs import Ref
from mini_jax._staged import refs
from mini_jax._staged.jit.dispatch import jit
from mini_jax.experimental.pallas._launch import unwritten
from mini_jax.experimental.pallas._specs import hardware_only, ref_type

enable_debug_checks = config.pallas_enable_debug_checks


def load(
    x_ref_or_view: Any,
    idx: Any,
    *,
    mask: Any = None,
    other: Any = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> Array:
    """Returns `ref[idx]`, with `other` (by default zero) where `mask` is false. Those elements need not exist."""
    return refs.read(refs.view_at(x_ref_or_view, idx), mask, other)


def store(x_ref_or_view: Any, idx: Any, val: Any, *, mask: Any = None, eviction_policy: str | None = None) -> None:
    """Does `ref[idx] = val` where `mask` is true. The other elements need not exist."""
    refs.write(refs.view_at(x_ref_or_view, idx), val, mask)


def swap(x_ref_or_view: Any, idx: Any, val: Any, *, mask: Any = None, eviction_policy: str | None = None) -> Array:
    """`store`, which returns the elements that it replaced, and `val` where `mask` is false."""
    part = refs.view_at(x_ref_or_view, idx)
    old = refs.read(part, mask, None if mask is None else refs.stored_value(part, val))
    refs.write(part, val, mask)
    return old


def when(condition: Any, /) -> Callable[[Callable[[], Any]], None]:
    """Returns a decorator that calls its function at once, if the condition holds."""

    def decorate(f: Callable[[], Any]) -> None:
        if not isinstance(condition, bool):
            lax.cond(condition, f, lambda: None)
        elif condition:
            f()

    return decorate


def loop(
    lower: Any, upper: Any, *, init_carry: Any = None, step: Any = 1, unroll: int | bool | None = None
) -> Callable:
    """Returns a decorator that at once calls `f(i)`, or `carry = f(i, carry)`, over `range(lower, upper, step)`."""
    if isinstance(step, int) and step == 0:
        raise ValueError("loop: step cannot be zero.")

    def decorate(f: Callable) -> Any:
        def body(count: Any, carry: Any) -> Any:
            return f(lower + count * step) if init_carry is None else f(lower + count * step, carry)

        return lax.fori_loop(0, -((lower - upper) // step), body, init_carry, unroll=unroll)

    return decorate


def dot(
    a: Any, b: Any, trans_a: bool = False, trans_b: bool = False, allow_tf32: bool | None = None, precision: Any = None
) -> Array:
    """Returns the product of two matrices, accumulated in at least 32 bits."""
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"dot takes two matrices, not arrays of shapes {a.shape} and {b.shape}.")
    if allow_tf32 is not None:
        if precision is not None:
            raise ValueError("dot takes allow_tf32 or precision, but not both.")
        precision = "high" if allow_tf32 else "highest"
    dtype = jnp.promote_types(a.dtype, b.dtype)
    if dtypes.bits(dtype) < 32:
        dtype = dtypes.float32 if dtypes.kind(dtype) == "f" else dtypes.int32
    numbers = ((0 if trans_a else 1,), (1 if trans_b else 0,)), ((), ())
    return lax.dot_general(a, b, numbers, precision=precision, preferred_element_type=dtype)


def empty(shape: Sequence[int], dtype: Any, *, out_sharding: Any = None) -> Array:
    """Returns an array whose values are not to be relied on."""
    return lax.empty(shape, dtype, out_sharding=out_sharding)


def empty_like(x: Any) -> Any:
    """`empty`, for each array in a pytree."""
    return tree.map(lambda leaf: empty(leaf.shape, leaf.dtype), x)


def empty_ref_like(x: Any) -> Ref:
    """Returns a new ref with the shape, dtype and memory space of `x`, which has not been written yet."""
    aval = ref_type(x, "The type of a new ref")
    return refs.new_ref(unwritten(aval.inner_aval), memory_space=aval.memory_space)


def run_scoped(f: Callable, *types: Any, collective_axes: Any = (), **kw_types: Any) -> Any:
    """Returns `f` of new refs of the given types, such as `VMEM(shape, dtype)`, which last for that call."""
    if collective_axes:
        raise hardware_only("Sharing an allocation between the programs along collective_axes")
    args, kwargs = tree.map(empty_ref_like, (types, kw_types))
    result = f(*args, **kwargs)
    tree.map(refs.free_ref, (args, kwargs))
    return result


def with_scoped(*types: Any, collective_axes: Any = (), **kw_types: Any) -> Callable:
    """Returns a decorator that gives its function new refs, as `run_scoped` does, after its own arguments."""

    def decorate(f: Callable) -> Callable:
        @functools.wraps(f)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(f, *args, **kwargs)
            return run_scoped(bound, *types, collective_axes=collective_axes, **kw_types)

        return scoped

    return decorate


def run_state(f: Callable) -> Callable:
    """Returns the function that calls `f` with a pytree of refs to its argument, and returns what they then hold."""

    def run(args: Any) -> Any:
        f(held := tree.map(refs.new_ref, args))
        return tree.map(refs.freeze, held)

    return run


def debug_print(fmt: str, *args: Any) -> None:
    """Prints from a kernel, in the order of its steps. The values fill the format's `{}`, or else follow it."""
    if not any(field is not None for _, field, _, _ in string.Formatter().parse(fmt)):
        fmt += " {}" * len(args)
    debug.print(fmt, *args, ordered=True)


def debug_check(condition: Any, message: str) -> None:
    """Under `enable_debug_checks`, makes the kernel fail with `message` unless the condition holds."""

    def check(holds: Any) -> None:
        if not holds:
            raise RuntimeError(message)

    if enable_debug_checks.value:
        debug.callback(check, condition)


def broadcast_to(a: Any, shape: Sequence[int]) -> Array:
    """The same as `jnp.broadcast_to`."""
    return jnp.broadcast_to(a, shape)


def multiple_of(x: Any, values: Any) -> Any:
    """Returns `x`. That it is a multiple of `values` is a hint for native code generation."""
    return x


def reciprocal(x: Any, *, approx: bool = False, full_range: bool = True) -> Array:
    """Returns `1 / x`, at full precision whatever the options allow."""
    return jnp.reciprocal(x)


def cdiv(a: Any, b: Any) -> Any:
    """Returns `a / b` rounded up: the number of blocks of size `b` that cover `a`."""
    return (a + b - 1) // b


def align_to(a: Any, alignment: Any) -> Any:
    """Returns `a` rounded up to a multiple of `alignment`."""
    return cdiv(a, alignment) * alignment


def next_power_of_2(x: int) -> int:
    """Returns the smallest power of two that is at least `x`."""
    if x < 0:
        raise ValueError(f"next_power_of_2 takes a non-negative integer, not {x}.")
    return 1 << max(int(x) - 1, 0).bit_length()


def strides_from_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the distance in elements between neighbours along each axis, in row-major order."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@dataclasses.dataclass(frozen=True)
class CostEstimate:
    """What a kernel is expected to cost: a hint for the compiler's scheduler."""

    flops: int
    transcendentals: int
    bytes_accessed: int
    remote_bytes_transferred: int = 0


def estimate_cost(fun: Callable, *args: Any, **kwargs: Any) -> CostEstimate:
    """Returns XLA's count of a function's operations, a loop's body once, and the bytes that go in and out."""
    traced = jit(functools.partial(fun, **kwargs)).trace(*args)
    counts, program = traced.lower().cost_analysis(), traced._spec.program
    size = sum(aval.storage.size * aval.storage.dtype.itemsize for aval in program.in_avals + program.out_avals)
    return CostEstimate(int(counts.get("flops", 0)), int(counts.get("transcendentals", 0)), size)
