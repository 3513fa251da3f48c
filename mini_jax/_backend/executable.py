"""Compiled programs, and the checks that stand between arrays and jaxlib."""

import atexit
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.compilation import machine_code
from mini_jax._backend.lowering import Lowering
from mini_jax._backend.reordering import can_reorder, reordered
from mini_jax._backend.sites import (
    Site,
    argument_sharding,
    committed_sharding,
    is_settled,
    meshes_in,
    sharding_with_tiles,
    site_for,
)
from mini_jax._backend.spreading import can_spread, spread
from mini_jax._backend.workspace import Workspace, slots_for
from mini_jax._base import config, errors, memory
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import transfers
from mini_jax._core.array import ArrayImpl, from_blocks, from_buffer, from_numpy, moved, typed_at
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var, contains
from mini_jax._core.sharing import for_donation
from mini_jax._core.types import ShapedArray, reaches
from mini_jax._sharding.devices import Placement, are_equivalent, placement_for
from mini_jax._sharding.layouts import AUTO, Layout, reported
from mini_jax._sharding.mesh import AbstractMesh
from mini_jax._sharding.shardings import keeping_type
from mini_jax._xla import buffers, compiler, described, forks, pacing

_TOKEN_STORAGE = ShapedArray((0,), bool)


class _PendingEffects(threading.local):
    """The side effects that this thread has started and not yet waited for."""

    def __init__(self) -> None:
        self.token: ArrayImpl | None = None  # What the next ordered effect follows.
        self.unfinished: dict[Any, Any] = {}  # The latest execution with effects, by device.


_pending = _PendingEffects()
forks.in_child(lambda: vars(_pending).update(token=None, unfinished={}))  # The parent waits for its own.


@atexit.register
def effects_barrier() -> None:
    """Waits for the prints and callbacks that this thread has started, and raises if one failed."""
    unfinished, _pending.unfinished, _pending.token = _pending.unfinished, {}, None
    for execution in unfinished.values():
        execution.block_until_ready()


def wait_for_ordered_effects() -> None:
    """Waiting, rather than chaining the tokens, keeps one failed callback from failing all later ones."""
    previous, _pending.token = _pending.token, None
    if previous is not None:
        previous.block_until_ready()


@functools.lru_cache(256)
def _identity(aval: ShapedArray) -> ClosedJaxpr:
    var = Var(aval)
    return ClosedJaxpr(Jaxpr([], [var], [var], []), ())


def _with_layout(x: ArrayImpl, layout: Layout | None) -> ArrayImpl:
    if (source := x._placement).layout == layout:
        return x
    program, shardings = _identity(x.aval), (source.sharding,)
    site = site_for(program, placement_for(source.sharding).whole, shardings, shardings)
    return executable_for(program, "relayout", site._replace(layouts=(source.layout,), result_layouts=(layout,)))([x])[
        0
    ]


def resharded(x: Any, placement: Placement) -> ArrayImpl:
    """Returns `x` at a placement. Between shardings on the same devices, only the blocks that must move do."""
    source, target = x._placement, placement.sharding
    if source is placement:
        return x
    if source.layout is not None or placement.layout is not None:
        if source.sharding is not placement.sharding:
            x = resharded(_with_layout(x, None), placement.with_layout(None))
        return _with_layout(x, placement.layout)
    if can_reorder(source, placement):
        return moved(x, placement) if x._buf is None else resharded(reordered(x, placement.devices), placement)
    # A scalar that is still on the host was made for the operation that now takes it, and has not been anywhere yet.
    if source.devices != placement.devices and (x.ndim or x._buf is not None):
        transfers.check("device_to_device", x.aval)
    if x._buf is not None and source.devices != placement.devices and can_spread(source, placement):
        return spread(x.aval, x._buffer, source, placement)
    if x._buf is None or source.devices != placement.devices or source.sharding.memory_kind != target.memory_kind:
        return moved(x, placement)
    if are_equivalent(source, placement, x.ndim) and (source.mesh or placement.mesh):
        return from_blocks(x.aval, buffers.parts(x._buffer), placement, copy=False)
    # A CPU's devices share its memory, so one copy does it. XLA makes about four.
    is_recut = (
        source.platform == "cpu" and source.local == list(source.devices) and not source.sharding.is_fully_replicated
    )
    if len(source.devices) == 1 or (is_recut and not (x.aval.mesh_type.unreduced or target.spec.unreduced)):
        return moved(x, placement)
    program = _identity(x.aval)
    return executable_for(program, "reshard", site_for(program, placement.whole, (source.sharding,), (target,)))([x])[0]


def _lying_at(x: Any, placement: Placement) -> Any:
    source = x._placement
    return x if source.sharding is placement.sharding and source.layout == placement.layout else resharded(x, placement)


def _to_donate(x: ArrayImpl) -> ArrayImpl:
    if x._placement.layout is None or not x._is_shared():
        return for_donation(x)
    copy = _with_layout(x, None)
    x.delete()
    return copy


def _layouts(executable: Any, lowering: Lowering) -> tuple[list[Any], list[Any]]:
    """Returns the layout of each input that is kept, and of each result."""
    site, kept = lowering.site, lowering.kept
    if lowering.ordered:  # XLA reports none for a program with a token, so it has been left no choice.
        stated = pick(kept, site.layouts), site.result_layouts
        ins, outs = ([None if layout is AUTO else layout for layout in side] for side in stated)
        return ins, outs
    parameters = executable.get_parameter_layouts()[len(lowering.constants) :]
    return (
        list(map(reported, parameters, pick(kept, lowering.in_avals))),
        list(map(reported, executable.get_output_layouts(), lowering.out_avals)),
    )


def _result_shardings(executable: Any, lowering: Lowering) -> tuple[list[Any], bool]:
    """Returns how each result lies, and whether the compiler has them so.

    It may have chosen what no `PartitionSpec` can say, or what contradicts a result's type.
    """
    site, avals = lowering.site, lowering.out_avals
    if site.mesh is None:
        return [s or site.home.sharding for s in site.outputs or [None] * len(avals)], True
    shardings, is_exact, meshes = [], True, meshes_in(lowering.program)
    layouts = executable.get_output_shardings() if site.size > 1 else [None] * len(avals)
    for sharding, layout, aval in zip(site.outputs, layouts or (), avals):
        if not is_settled(sharding):
            tiles = buffers.tiles_of(layout, site.size, aval.ndim)
            alike = [given for given, x in zip(site.inputs, lowering.in_avals) if x.shape == aval.shape]
            sharding = keeping_type(sharding_with_tiles(tiles, site, meshes, alike) or site.home.sharding, aval)
            is_exact = is_exact and sharding._tiles(aval.ndim) == tiles
        shardings.append(sharding)
    return shardings, is_exact


def _has_large_result(eqn: JaxprEqn) -> bool:
    return any([reaches(getattr(var.aval, "size", 0), memory.LARGE) for var in eqn.outvars])


class Executable:
    """A program compiled for its site.

    If `keeps_memory`, it may hold a workspace between calls. `meanwhile` is work for this thread while XLA compiles.
    """

    def __init__(
        self,
        lowering: Lowering,
        options: Mapping[str, Any] | None = None,
        donated: Sequence[bool] = (),
        keeps_memory: bool = False,
        meanwhile: Callable[[], Any] | None = None,
    ) -> None:
        site, home = lowering.site, lowering.site.home
        if isinstance(site.mesh, AbstractMesh):
            raise RuntimeError(f"A program on {site.mesh} has no devices to run on. Give compile a device_assignment.")
        start = time.perf_counter()
        may_keep = keeps_memory and home.platform == "cpu" and site.size == 1 and config.optional_passes.value
        slots = slots_for(lowering.printable) if may_keep else []
        self.xla, self.was_loaded = machine_code(
            lowering, lowering.text_with(slots) if slots else lowering.text, options or {}, meanwhile
        )
        self.workspace = Workspace(slots, home) if slots else None
        if config.log_compiles.value:
            types = ", ".join(map(str, lowering.program.in_avals[:12])) + (", ..." if len(lowering.kept) > 12 else "")
            errors.log(f"Compiling {lowering.name} for ({types}) took {time.perf_counter() - start:.3f} s.")
        shardings, is_exact = _result_shardings(self.xla, lowering)
        if not is_exact:
            lowering = lowering.at(site._replace(outputs=tuple(shardings)))
            self.xla, self.was_loaded = machine_code(lowering, lowering.text, options or {})
        may_not_fit = home.platform == "cpu" and contains(lowering.program, _has_large_result)  # Asking XLA is slow.
        self._host_bytes = compiler.bytes_allocated(self.xla) * len(home.local) if may_not_fit else 0
        if lowering.result_memories:
            shardings = [s.with_memory_kind(kind) for s, kind in zip(shardings, lowering.result_memories)]
        self.has_effects, self.ordered, self.calls_python = (
            lowering.has_effects,
            lowering.ordered,
            bool(lowering.callbacks),
        )
        inputs, kept = list(map(placement_for, site.inputs)) or [home] * len(lowering.kept), lowering.kept
        if site.memories:
            inputs = list(map(Placement.in_memory, inputs, site.memories))
        in_layouts, out_layouts = _layouts(self.xla, lowering) if site.layouts or site.result_layouts else ((), ())
        if site.layouts:
            taken = map(Placement.laid_out, pick(kept, inputs), pick(kept, lowering.in_avals), in_layouts)
            inputs = merge(kept, omit(kept, inputs), list(taken))
        constants = [
            (x, placement_for(argument_sharding(committed_sharding(x), site.mesh)) if site.mesh else home)
            for x in lowering.constants
        ]
        places = [home if s is home.sharding else placement_for(s) for s in shardings]
        if site.result_layouts:
            places = list(map(Placement.laid_out, places, lowering.out_avals, out_layouts))
        self._connect(home, constants, inputs, kept, donated, list(zip(lowering.out_avals, places)))

    @classmethod
    def loaded(cls, xla: Any, *interface: Any) -> "Executable":
        """Returns stored machine code that has no effects, given the arguments of `_connect`."""
        self = object.__new__(cls)
        self.xla, self.was_loaded, self.workspace, self._host_bytes = xla, True, None, 0
        self.has_effects = self.ordered = self.calls_python = False
        self._connect(*interface)
        return self

    def _connect(
        self,
        home: Placement,
        constants: Sequence[tuple[ArrayImpl, Placement]],
        inputs: list[Placement],
        kept: Sequence[bool],
        donated: Sequence[bool],
        outputs: Sequence[tuple[ShapedArray, Placement]],
    ) -> None:
        """Notes where the machine code takes its constants and its `kept` inputs, and where it leaves its outputs."""
        self.placement, self.inputs, self.kept = home, inputs, kept
        self.is_paced = home.platform == "cpu" and len(home.local) > 1
        self.donated = [i for i, flags in enumerate(zip(donated, kept)) if all(flags)]
        self.keepers = [x for x, _ in constants]  # While they live, the buffers of `constants` cannot be donated.
        self.constant_places = [place for _, place in constants]
        self.constants = [] if home.is_described else [_lying_at(x, place) for x, place in constants]
        self.outputs = [(typed_at(aval, place), place) for aval, place in outputs]
        self._results = self.outputs + [(_TOKEN_STORAGE, home)] * self.ordered
        self._handlers = [buffers.result_handler(a.storage, p.xla_for(a), p.committed) for a, p in self._results]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """Runs on concrete arrays, whose types the caller has matched to the program's."""
        if self.placement.is_described:
            raise described.refusal(self.placement.device)
        if forks.inherited:
            forks.require_compiler(self.placement.device)
        if self._host_bytes and self._host_bytes > memory.capacity():
            raise memory.exhausted("This computation", self._host_bytes)
        if self.donated:
            args = list(args)
            for i in self.donated:
                args[i] = _to_donate(args[i])
        operands = [x._buffer for x in self.constants]
        operands += [_lying_at(x, place)._buffer for x, place, kept in zip(args, self.inputs, self.kept) if kept]
        if self.ordered:
            wait_for_ordered_effects()
            operands.append(from_numpy(np.zeros(0, bool), bool, placement=self.placement)._buffer)
        handlers, workspace = self._handlers, self.workspace
        if workspace:
            operands, handlers = operands + workspace.take(), handlers + workspace.handlers
        if self.has_effects:
            results, execution = compiler.execute_with_effects(self.xla, operands, handlers)
            _pending.unfinished[self.placement.devices] = execution
        else:
            results = compiler.execute(self.xla, operands, handlers)
        if self.is_paced:
            pacing.keep_pace(results)
        if workspace:
            workspace.give_back(results[len(self._results) :])
        outputs = [from_buffer(aval, result, place) for (aval, place), result in zip(self._results, results)]
        if self.ordered:
            _pending.token = outputs.pop()
        return outputs


def _explain(program: ClosedJaxpr, name: str, key: tuple) -> None:
    """Logs why a function's program, which has been compiled before, is compiled again."""

    def settings(key: Any) -> dict[str, Any]:
        _, site, donated, keep_unused, options, *_ = key
        return {
            "Its devices were": list(site.home.devices),
            "Whether an argument is committed to them was": site.home.committed,
            **{f"The sharding of its array argument {i} was": s.spec for i, s in enumerate(site.inputs)},
            "The layouts of its arguments were": site.layouts,
            "Its mesh was": site.mesh,
            "out_shardings were": [s for s in site.outputs if s is not None],
            "The donated arrays were": [i for i, flag in enumerate(donated) if flag],
            "keep_unused was": keep_unused,
            "compiler_options were": dict(options),
        }

    earlier = [settings(old) for old in list(program.memo) if type(old) is tuple and old[:1] == (Executable,)]
    if earlier and name.startswith("jit_"):
        now = settings(key)
        changes = [[f"\n  {k} {old[k]}; now {now[k]}." for k in now if old.get(k, now[k]) != now[k]] for old in earlier]
        fewest = min(changes, key=len)
        errors.log(f"Compiling {name} again.{''.join(fewest)}")


def executable_for(
    program: ClosedJaxpr,
    name: str,
    site: Site,
    donated: tuple[bool, ...] = (),
    keep_unused: bool = False,
    options: tuple[tuple[str, Any], ...] = (),
    keeps_memory: bool = False,
    meanwhile: Callable[[], Any] | None = None,
) -> Executable:
    """Returns the program compiled for a site. It is kept for as long as the program is."""
    key = (Executable, site, donated, keep_unused, options, config.optional_passes.value, config.ambient_marks.value)
    if (found := program.memo.get(key)) is None:
        if isinstance(site.mesh, AbstractMesh):
            raise ValueError(f"A program on {site.mesh} has no devices to run on. Shard an argument, or call set_mesh.")
        if config.explain_cache_misses.value:
            _explain(program, name, key)
        lowering = Lowering(program, name, site.home.platform, donated, keep_unused, site=site)
        found = program.memo.store(key, Executable(lowering, dict(options), donated, keeps_memory, meanwhile))
    return found
