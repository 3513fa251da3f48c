"""Where in memory the elements of a view of a ref are. Indices out of range go where the loop sends them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base.util import cut
from mini_jax._core import dtypes
from mini_jax._core.refs import AbstractRef
from mini_jax._core.types import Shape, ShapedArray
from mini_jax._ops import ref_paths
from mini_jax.experimental.pallas._launch import Block
from mini_jax.experimental.pallas._triton.bounds import Bounds
from mini_jax.experimental.pallas._triton.rules import apply
from mini_jax.experimental.pallas._triton.shapes import (
    broadcast,
    clamped,
    convert,
    counting,
    long_axes,
    renumbered,
    reshape,
)
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Value, Writer, element_type, shaped_type

LONGEST_AXIS = 2**31 - 2**20  # Positions along an axis are int32, and a slice may start at its end.


class Access(NamedTuple):
    """What one line of a kernel does to an array."""

    kind: str  # "read", "write", an atomic operation's name, or "narrow" for a store that stands in for one.
    returns: bool  # Whether the kernel uses what the elements held.
    box: list[Bounds]  # The positions that it can touch along each axis, at each step.
    reach: Bounds  # Whether each step does it.
    is_dense: bool  # Whether it touches all of the box that is inside the array.
    overhangs: bool  # Whether it can touch the part of a block that is beyond the array.
    loops: tuple[int, ...]
    time: int

    @property
    def is_atomic(self) -> bool:
        return self.kind not in ("read", "write", "narrow")


@dataclasses.dataclass
class Memory:
    """An array, as a kernel's argument."""

    pointer: str
    block: Block
    is_constant: bool  # Whether the kernel only reads it, so that equal loads are one.
    batch: Sequence[tuple[Value, int]] = ()  # The step's index along each axis that `vmap` added, and its size.
    corner: Sequence[Value] = ()  # Where the step's block starts.
    is_fenced: bool = False  # Whether threads wait for each other before each access.
    ordering: str = "relaxed"  # Of atomic operations.
    accesses: list[Access] = dataclasses.field(default_factory=list)

    @property
    def aval(self) -> AbstractRef:
        return AbstractRef(ShapedArray(self.block.shape, self.block.array.dtype))


def stored_dtype(dtype: Any) -> Any:
    return dtypes.integer(8, True) if dtype == dtypes.bool_ else dtype


def pointer_type(dtype: Any) -> str:
    return f"!tt.ptr<{element_type(stored_dtype(dtype))}>"


def all_of(w: Writer, masks: Sequence[Value]) -> Value:
    needed = [mask for mask in masks if mask.bounds.constant != 1] or [w.constant(True, dtypes.bool_)]
    return functools.reduce(functools.partial(apply, w, ops.and_), needed)


def inside(w: Writer, position: Value, size: int) -> list[Value]:
    """Returns the two tests that a position is in `range(size)`. Triton loads in runs under `<`, but not under `<=`."""
    return [apply(w, ops.ge, position, 0), apply(w, ops.lt, position, size)]


def _aligned(entries: Sequence[Any], old: Shape, new: Shape, default: Any) -> tuple:
    """Returns an entry for each axis of a shape, given those for one that differs only in axes of size 1."""
    found = dict(zip(long_axes(new), [entries[axis] for axis in long_axes(old)]))
    return tuple([found.get(axis, default) for axis in range(len(new))])


def _as_int32(w: Writer, position: Value) -> Value:
    """Converts a position so that what is outside an axis stays so."""
    if position.dtype.itemsize >= 4 and position.dtype != dtypes.int32:
        position = apply(w, ops.clamp, -LONGEST_AXIS * (position.aval.kind == "i"), position, LONGEST_AXIS)
    return convert(w, position, dtypes.int32)


def _unindexed(
    w: Writer, positions: Sequence[Value], step: ref_paths.Indexed, starts: Sequence[Value], dims: Shape, mode: str
) -> tuple[list[Value], list[Value]]:
    """Returns the positions in what a step indexes, and the tests that they must pass.

    In the modes "read" and "write" a window is moved inside as a whole. In "each", nothing is moved.
    """
    layout, tests, zero = step.layout, [], w.constant(0, dtypes.int32)
    sizes, at, count = [span.size for span in layout.spans if span], layout.picked_at, len(layout.picked)
    plain = (*sizes[:at], *layout.picked, *sizes[at:])
    before, _, after = cut(_aligned(positions, layout.shape, plain, zero), at, count)
    offsets, found, drops = iter(before + after), [], mode == "write" and count > 0
    for span, start, dim in zip(layout.spans, step.all_starts(starts), dims):
        start = _as_int32(w, start) if start else zero
        if start.shape:  # Its axes are the last of the picked ones.
            own = (1,) * (at + count - len(start.shape)) + start.shape + (1,) * len(after)
            start = reshape(w, start, _aligned(own, plain, layout.shape, 1))
        reach = (span.size - 1) * span.step if span else 0
        as_whole = mode != "each" and span and (span.step == 1 or (mode == "read" and layout.unique and not count))
        if as_whole and drops:
            tests += inside(w, start, dim - reach)
        elif as_whole:
            start = apply(w, ops.clamp, max(-reach, 0), start, dim - 1 - max(reach, 0))
        position = apply(w, ops.add, start, apply(w, ops.mul, next(offsets), span.step)) if span else start
        if drops and not as_whole:
            tests += inside(w, position, dim)
        found.append(position if as_whole or drops or mode == "each" else clamped(w, position, dim - 1))
    return found, tests


def is_loose(path: ref_paths.Path) -> bool:
    """Whether, under a mask, the path's last index may hang over the edge."""
    return bool(path) and type(path[-1]) is ref_paths.Indexed and not path[-1].layout.known and bool(path[-1].given)


def locate(
    w: Writer, ref: Memory, path: ref_paths.Path, starts: Sequence[Value], mode: str, loose: str | None
) -> tuple[Sequence[Value], list[Value]]:
    """Returns the position of each of a view's elements along each axis of the array, and the tests for keeping it.

    With `loose`, each element of the last index that is outside is on its own: to "drop" or to "move".
    """
    shapes = [ref.block.shape, *[step.shape for step in path]]
    positions, tests = [counting(w, shapes[-1], axis) for axis in range(len(shapes[-1]))], []
    for depth, step in reversed(list(enumerate(path))):
        dims, is_last = shapes[depth], depth == len(path) - 1
        if type(step) is ref_paths.Transposed:
            positions = [positions[step.order.index(axis)] for axis in range(len(dims))]
        elif type(step) is ref_paths.Reshaped:
            positions = renumbered(w, positions, step.shape, dims)
        elif type(step) is not ref_paths.Indexed or (step.layout.picked and not is_last):
            raise NeedsLoop("It has a view of a ref as another dtype, or a view of what integer arrays picked.")
        else:
            starts, own = cut(starts, len(starts) - sum(step.given))
            positions, more = _unindexed(w, positions, step, own, dims, "each" if loose and is_last else mode)
            tests += more
            if is_last and loose == "move":
                positions = [clamped(w, position, dim - 1) for position, dim in zip(positions, dims)]
            elif is_last and loose:
                tests += [test for position, dim in zip(positions, dims) for test in inside(w, position, dim)]
    return _aligned(positions, ref.block.shape, ref.block.sizes, w.constant(0, dtypes.int32)), tests


def pointers(w: Writer, ref: Memory, positions: Sequence[Value], shape: Shape) -> tuple[str, str]:
    """Returns the name and the type of the addresses of the elements at some positions in a block."""
    dims = (*[size for _, size in ref.batch], *ref.block.array.shape)
    dtype = dtypes.int32 if math.prod(dims) < 2**31 else dtypes.int64
    strides = [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
    corner = [index for index, _ in ref.batch] + list(ref.corner)
    totals = [w.constant(0, dtype)] * 2  # What all elements share, and the rest.
    for position, stride in [*zip(corner, strides), *zip(positions, strides[len(ref.batch) :])]:
        term = apply(w, ops.mul, convert(w, position, dtype), stride)
        totals[bool(term.shape)] = apply(w, ops.add, totals[bool(term.shape)], term)
    scalar = pointer_type(ref.block.array.dtype)
    first = w.define(f"tt.addptr {ref.pointer}, {totals[0].name} : {scalar}, {totals[0].type}")
    whole = shaped_type(shape, scalar)
    if not shape:
        return first, whole
    offsets, repeated = broadcast(w, totals[1], shape), w.define(f"tt.splat {first} : {scalar} -> {whole}")
    return w.define(f"tt.addptr {repeated}, {offsets.name} : {whole}, {offsets.type}"), whole
