"""Memory for a CPU program's temporaries, kept from one call to the next.

XLA allocates all temporaries as one block for each call. From 32 MiB on, glibc maps that block afresh every time, and
faulting its pages in takes up to a sixth of the call. But XLA also lets temporaries borrow the memory of a donated
argument until the result that takes it over is written. A workspace is a set of such arguments, its slots, which
nothing reads, and whose results come last from a kernel that does nothing.

A slot holds one temporary at a time, and XLA chooses which. One that it has no use for is never touched, and so takes
addresses but no memory.
"""

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.emitter import Emitter, Function, Module
from mini_jax._base import memory
from mini_jax._core.jaxpr import ClosedJaxpr, subprograms
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.devices import Placement
from mini_jax._xla import buffers, compiler, forks

LEAST_BYTES = 32 << 20  # glibc keeps a smaller block for the next call by itself.
_SMALLEST_SLOT = 128 << 10
_MOST_SLOTS = 1024
_SHARE_OF_MEMORY = 1 / 8  # The most that all kept workspaces together may take.


def _limit() -> float:
    """Off Linux the capacity is not known, and nor is it known that a workspace helps."""
    return 0 if memory.capacity() == np.inf else memory.capacity() * _SHARE_OF_MEMORY


def _changes(program: ClosedJaxpr) -> Iterator[int]:
    """Yields the bytes of each large temporary when it is made, and their negative after its last use."""
    last_uses, results, alive = program.jaxpr.last_uses(), set(program.jaxpr.outvars), {}
    for eqn in program.eqns:
        for var in eqn.outvars:
            if (size := var.aval.size * var.aval.dtype.itemsize) >= _SMALLEST_SLOT and var not in results:
                alive[var] = size
                yield size
        if eqn.primitive.map_programs is not None:
            for inner in subprograms(eqn.params):
                yield from _changes(inner)
        for var in last_uses.get(eqn, ()):
            if var in alive:
                yield -alive.pop(var)


def slots_for(program: ClosedJaxpr) -> list[ShapedArray]:
    """Returns slots that could hold a program's large temporaries if none were fused away, or none if those are few."""
    changes, sizes = np.fromiter(_changes(program), np.float64), []  # type: ignore[var-annotated]
    if not changes.size or changes.cumsum().max() < LEAST_BYTES:
        return []
    for size in np.unique(np.abs(changes))[::-1]:
        most_at_once = int(np.sign(changes[np.abs(changes) >= size]).cumsum().max())
        sizes += [int(size)] * (most_at_once - len(sizes))
    slots, room = [], _limit()
    for size in sizes[:_MOST_SLOTS]:
        if size <= room:
            slots.append(ShapedArray((size,), np.uint8))
            room -= size
    return slots


def with_slots(main: Function, slots: Sequence[ShapedArray], module: Module) -> Function:
    """Returns `main` with a further parameter and result for each slot."""
    emit = Emitter(module)

    def after(*values: Any) -> list:
        return emit.custom_call("dce_sink", [emit.constant(False)], slots)

    # XLA may start a kernel as soon as it has its operands. A call that it cannot inline waits for every result.
    ending = module.add_function("workspace", emit.block([x.aval for x in main.results], after))
    kept = emit.block([], lambda: emit.opaque_call(ending, main.results, list(slots)))
    aliases = [[f"tf.aliasing_output = {len(main.results) + i} : i32"] for i in range(len(slots))]
    return main._replace(
        args=[*main.args, *map(emit.fresh, slots)],
        lines=[*main.lines, *kept.lines],
        results=[*main.results, *kept.results],
        arg_attributes=main.arg_attributes | dict(enumerate(aliases, len(main.args))),
    )


_lock = threading.RLock()
forks.hold(_lock)
_kept: weakref.WeakKeyDictionary["Workspace", list] = weakref.WeakKeyDictionary()  # The least recently used first.


class Workspace:
    """One executable's slots. A call takes them and gives them back, so two threads never hold the same."""

    def __init__(self, slots: Sequence[ShapedArray], home: Placement) -> None:
        self.size, self._calls = sum(slot.size for slot in slots), itertools.count()
        self.handlers = [buffers.result_handler(slot, home.xla_for(slot), home.committed) for slot in slots]
        module = Module("cpu", False)
        main = with_slots(Function("public @main", [], [], [], {}, {}), slots, module)
        text = module.text("workspace", main._replace(args=[], arg_attributes={}))
        self._allocate = compiler.compile_text(text, home.devices, {}, (), 0)

    def take(self) -> list[Any]:
        with _lock:
            slots = _kept.pop(self, None)
        if slots is None or buffers.has_failed(slots[0]):
            return compiler.execute(self._allocate, [], self.handlers)
        return slots

    def give_back(self, slots: list[Any]) -> None:
        if next(self._calls):  # A function that is called only once holds nothing.
            with _lock:
                _kept[self] = slots
                while sum(workspace.size for workspace in _kept) > _limit():
                    del _kept[next(iter(_kept))]
