"""Loads, stores and atomic operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.syntax import names, types
from mini_jax._base.util import cut
from mini_jax._core import dtypes
from mini_jax._core.refs import is_ref
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import Shape
from mini_jax._ops import ref_access, ref_paths
from mini_jax._staged.refs import masked_get_p, masked_set_p
from mini_jax.experimental.pallas._launch import Block, unwritten_value
from mini_jax.experimental.pallas._triton import addresses, forms
from mini_jax.experimental.pallas._triton.addresses import Access, Memory, all_of, inside, stored_dtype
from mini_jax.experimental.pallas._triton.bounds import Bounds
from mini_jax.experimental.pallas._triton.elementwise import bitcast
from mini_jax.experimental.pallas._triton.rules import CONSTANT, apply, rule
from mini_jax.experimental.pallas._triton.shapes import broadcast, convert, real_lanes
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Value, Writer, shaped_type
from mini_jax.experimental.pallas.triton import atomic_cas_p, atomic_rmw_p

_UPDATES = {ref_access.addupdate_p: "add", ref_access.maxupdate_p: "max", ref_access.minupdate_p: "min"}
_COMBINE = {"add": ops.add, "max": ops.max, "min": ops.min, "and": ops.and_, "or": ops.or_, "xor": ops.xor}


class View(NamedTuple):
    """Some elements of a ref, less those that a user's mask leaves out."""

    ref: Memory
    path: ref_paths.Path
    starts: Sequence[Value]
    mask: Value | None = None

    @property
    def shape(self) -> Shape:
        return self.path[-1].shape if self.path else self.ref.block.shape

    @property
    def dtype(self) -> Any:
        return self.ref.block.array.dtype

    @property
    def is_unique(self) -> bool:
        return all(step.layout.unique for step in self.path if type(step) is ref_paths.Indexed)


class Place(NamedTuple):
    """A view's addresses, and which of them to use."""

    name: str
    type: str
    wanted: Value  # The elements that the mask and the index keep.
    active: Value  # Those of them that are in the array, and not in a spare lane.
    overhangs: bool

    def masks(self, w: Writer, shape: Shape) -> list[Value]:
        return [] if self.active.bounds.constant == 1 else [broadcast(w, self.active, shape)]


def _place(w: Writer, view: View, kind: str, returns: bool, outside: str = "drop") -> Place:
    """Finds a view's addresses and notes the access. Writes the barrier that must come before it, if any."""
    ref, block, masks = view.ref, view.ref.block, [] if view.mask is None else [view.mask]
    if not view.is_unique or any(type(step) is not ref_paths.Indexed for step in view.path):
        w.demand("exchange", w.fresh(view))
    loose = outside if masks and addresses.is_loose(view.path) else None
    positions, tests = addresses.locate(w, ref, view.path, view.starts, "read" if kind == "read" else "write", loose)
    box, in_block, in_array = [], [], []
    for start, position, length, dim in zip(ref.corner, positions, block.sizes, block.array.shape):
        low, high = np.maximum(position.bounds.low, 0), np.minimum(position.bounds.high, length - 1)  # As tested.
        box.append(Bounds(start.bounds.low + low, start.bounds.high + high))
        in_block += inside(w, position, length)
        in_array += [] if box[-1].within(0, dim - 1) else inside(w, apply(w, ops.add, start, position), dim)
    tests, edges = ([test for test in group if not forms.imply(masks, test)] for group in (tests, in_array))
    wanted = all_of(w, masks + tests)
    is_dense = forms.imply(in_block + in_array, wanted) and forms.leave_no_gaps(positions)
    is_dense = is_dense and all(start.bounds.is_exact for start in ref.corner)
    reach = Bounds(w.reach.low, w.reach.high * wanted.bounds.high)
    ref.accesses.append(Access(kind, returns, box, reach, is_dense, bool(edges), w.loops, w.now()))
    active = all_of(w, [wanted, *edges, real_lanes(w, view.shape, range(len(view.shape)))])
    place = Place(*addresses.pointers(w, ref, positions, view.shape), wanted, active, bool(edges))
    if ref.is_fenced:
        w.line("gpu.barrier")
    return place


def _load(w: Writer, view: View, place: Place, other: Value) -> Value:
    """Returns the elements, with `other` for those that are not wanted."""
    if place.overhangs:
        other = apply(w, ops.select_n_p, place.wanted, other, w.constant(unwritten_value(view.dtype), view.dtype))
    stored = other.replace(shape=view.shape, dtype=stored_dtype(view.dtype))
    if operands := place.masks(w, view.shape):
        operands.append(broadcast(w, convert(w, other, stored.dtype), view.shape))
    text = f"tt.load {', '.join([place.name, *[x.name for x in operands]])} : {place.type}"
    value = w.op(text, stored.shape, stored.dtype) if view.ref.is_constant else w.results(text, [stored])[0]
    w.demand("load", value)
    return convert(w, value, view.dtype)


def read(w: Writer, view: View, other: Value | None = None) -> Value:
    place = _place(w, view, "read", True)
    value = _load(w, view, place, other or w.constant(0, view.dtype))
    if view.mask is None or forms.imply([view.mask], place.wanted):
        return value
    # An element that the mask keeps may be outside. Moving all inside would stop the others from being read in runs.
    strays = view._replace(mask=apply(w, ops.and_, view.mask, apply(w, ops.not_, place.wanted)))
    return _load(w, strays, _place(w, strays, "read", True, "move"), value)


def _store(w: Writer, view: View, value: Value) -> None:
    value, place = convert(w, value, stored_dtype(view.dtype)), _place(w, view, "write", False)
    w.line(f"tt.store {place.name}, {names([value, *place.masks(w, view.shape)])} : {place.type}")


def _atomic(w: Writer, name: str, ref: Memory, pointers: tuple[str, str], value: Value, mask: Value) -> Value:
    operands = [value, broadcast(w, mask, value.shape)]
    text = f"tt.atomic_rmw {name}, {ref.ordering}, gpu, {pointers[0]}, {names(operands)}"
    return w.results(f"{text} : ({pointers[1]}, {types(operands)}) -> {value.type}", [value])[0]


def _atomic_extreme(w: Writer, op: str, view: View, place: Place, value: Value) -> Value:
    """Floats that are positive order as signed integers do, and negative ones against unsigned integers."""
    dtype = dtypes.integer(dtypes.bits(value.dtype), True)
    held = _load(w, view, place, w.constant(0, value.dtype))
    active = all_of(w, [place.active, apply(w, ops.eq, held, held)])  # A NaN stays, whatever its sign.
    winning_nan = dtypes.extreme(dtype, True) if op == "max" else -1
    bits = apply(w, ops.select_n_p, apply(w, ops.ne, value, value), bitcast(w, value, dtype), winning_nan)
    negative, as_integers = apply(w, ops.lt, bits, 0), shaped_type(view.shape, addresses.pointer_type(dtype))
    pointers = w.define(f"tt.bitcast {place.name} : {place.type} -> {as_integers}"), as_integers
    w.line("gpu.barrier")
    cases = [
        _atomic(w, name, view.ref, pointers, bits, all_of(w, [active, sign]))
        for name, sign in ((op, apply(w, ops.not_, negative)), ("umin" if op == "max" else "umax", negative))
    ]
    return apply(w, ops.select_n_p, active, held, bitcast(w, apply(w, ops.select_n_p, negative, *cases), value.dtype))


def _update(w: Writer, op: str, view: View, value: Value, returns: bool) -> Value:
    """Combines a value into the elements, and returns what they held."""
    kind = value.aval.kind
    if not view.is_unique and (returns or value.dtype.itemsize < 4):
        raise NeedsLoop("It updates elements that may repeat, and uses the result or has fewer than 32 bits in them.")
    if value.dtype.itemsize < 4 and (op, kind) != ("add", "f"):  # No such atomic exists, so the steps must not meet.
        old = read(w, view)
        _store(w, view, value if op == "xchg" else apply(w, _COMBINE[op], old, value))
        view.ref.accesses[-1] = view.ref.accesses[-1]._replace(kind="narrow")
        return old
    # For what the mask leaves out, or keeps although it is outside, the result is that of a load.
    before = read(w, view) if returns and view.mask is not None and addresses.is_loose(view.path) else None
    place = _place(w, view, op, returns)
    if kind == "f" and op in ("max", "min"):
        old = _atomic_extreme(w, op, view, place, value)
    else:
        name = {("add", "f"): "fadd", ("max", "u"): "umax", ("min", "u"): "umin"}.get((op, kind), op)
        old = _atomic(w, "exch" if op == "xchg" else name, view.ref, place[:2], value, place.active)
    return apply(w, ops.select_n_p, place.wanted, before or 0, old) if returns else old


@rule(CONSTANT)
def _constant(w: Writer, array: Any) -> Value:
    if isinstance(array, Tracer) or is_ref(array):
        raise NeedsLoop("A function inside it closes over a ref or a traced value.")
    if not array.ndim:
        return w.constant(array, array.dtype)
    w.tables.append((pointer := w.name(), array))
    table = Memory(pointer, Block.whole(array.aval), True, corner=[w.constant(0, dtypes.int32)] * array.ndim)
    return read(w, View(table, (), ()))


@rule(ref_access.get_p)
def _get(w: Writer, _: Any, out: Any, ref: Memory, *starts: Value, path: ref_paths.Path) -> Value | None:
    return None if out is None else read(w, View(ref, path, starts))


@rule(masked_get_p)
def _masked_get(w: Writer, _: Any, out: Any, ref: Memory, mask: Value, other: Value, *starts: Value, **how: Any) -> Any:
    return None if out is None else read(w, View(ref, how["path"], starts, mask), other)


@rule(ref_access.set_p, *_UPDATES)
def _set(w: Writer, primitive: Any, out: Any, ref: Memory, value: Value, *starts: Value, path: ref_paths.Path) -> list:
    if primitive in _UPDATES:
        _update(w, _UPDATES[primitive], View(ref, path, starts), value, False)
    else:
        _store(w, View(ref, path, starts), value)
    return []


@rule(masked_set_p)
def _masked_set(
    w: Writer, _: Any, out: Any, ref: Memory, mask: Value, value: Value, *starts: Value, **how: Any
) -> list:
    _store(w, View(ref, how["path"], starts, mask), value)
    return []


@rule(atomic_rmw_p)
def _atomic_rmw(w: Writer, _: Any, out: Any, ref: Memory, *args: Value, path: Any, num_arrays: int, op: str) -> Value:
    (value, *mask), starts = cut(args, num_arrays)
    return _update(w, op, View(ref, path, starts, *mask), value, out is not None)


@rule(atomic_cas_p)
def _atomic_cas(
    w: Writer, _: Any, out: Any, ref: Memory, expected: Value, value: Value, *starts: Value, **how: Any
) -> Value:
    place = _place(w, View(ref, how["path"], starts), "cas", out is not None)
    if value.aval.kind not in dtypes.INTEGER or value.dtype.itemsize < 4 or place.active.bounds.constant != 1:
        raise NeedsLoop("Its atomic_cas is not on 32-bit or 64-bit integers, or would need a mask.")
    operands = [convert(w, expected, value.dtype), value]
    text = f"tt.atomic_cas acq_rel, gpu, {place.name}, {names(operands)} : ({place.type}, {types(operands)})"
    return w.results(f"{text} -> {value.type}", [value])[0]
