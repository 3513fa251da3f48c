"""Compiled programs, and the checks that stand between arrays and jaxlib."""

import atexit
import contextlib
import importlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.lowering import Lowering
from mini_jax._core import config, errors
from mini_jax._core.array import ArrayImpl, from_buffer, from_numpy, moved
from mini_jax._core.devices import Placement, default_placement
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.tracing import escaped
from mini_jax._core.types import ShapedArray
from mini_jax._xla import JaxRuntimeError, buffers, compiler

_TOKEN_STORAGE = ShapedArray((0,), bool)


def common_placement(args: Sequence[Any], chosen: Placement | None = None) -> Placement:
    """Returns where an operation on these arrays runs: with the committed ones, or else at the default."""
    for arg in args:
        if type(arg) is not ArrayImpl:
            raise escaped(arg)
        if arg._placement.committed:
            if chosen is not None and arg._placement is not chosen:
                message = (
                    f"One computation cannot run on both {chosen.device} and {arg.device}, where its "
                    f"{arg.aval} operand is. Bring the arrays together with device_put."
                )
                raise errors.located(ValueError(message))
            chosen = arg._placement
    return chosen or default_placement()


class _PendingEffects(threading.local):
    """The side effects that this thread has started and not yet waited for."""

    def __init__(self) -> None:
        self.token: ArrayImpl | None = None  # What the next ordered effect follows.
        self.unfinished: dict[Any, Any] = {}  # The latest execution with effects, by device.


_pending = _PendingEffects()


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


def _compile(lowering: Lowering, device: Any, options: Mapping[str, Any]) -> Any:
    # Imported late: a session that stays on the host never pays for hashing and file handling.
    disk_cache = importlib.import_module("mini_jax._backend.disk_cache")
    key = disk_cache.key_for(lowering.text, device, options)
    if (stored := disk_cache.load(key)) is not None:
        with contextlib.suppress(JaxRuntimeError):
            return compiler.deserialize(stored, device, options, lowering.callbacks)
    start = time.perf_counter()
    executable = compiler.compile_text(lowering.text, device, options, lowering.callbacks)
    worth_storing = time.perf_counter() - start >= config.persistent_cache_min_compile_time_secs.value
    if worth_storing and config.enable_compilation_cache.value:
        with contextlib.suppress(JaxRuntimeError):
            disk_cache.store(key, compiler.serialize(executable, device))
    return executable


def _buffer_at(x: Any, placement: Placement) -> Any:
    return (x if x._placement.device is placement.device else moved(x, placement))._buffer


class Executable:
    """A program compiled for one placement."""

    def __init__(self, lowering: Lowering, placement: Placement, options: Mapping[str, Any] | None = None) -> None:
        self.xla = _compile(lowering, placement.device, options or {})
        self.placement, self.kept, self.out_avals = placement, lowering.kept, lowering.out_avals
        self.has_effects, self.ordered = lowering.has_effects, lowering.ordered
        self.constants = [x if x.device is placement.device else moved(x, placement) for x in lowering.constants]
        self._result_avals = self.out_avals + [_TOKEN_STORAGE] * self.ordered
        self._handlers = [
            buffers.result_handler(aval.storage, placement.xla_sharding, placement.committed)
            for aval in self._result_avals
        ]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """Runs on concrete arrays, whose types the caller has matched to the program's."""
        placement = self.placement
        operands = [x._buffer for x in self.constants]
        operands += [_buffer_at(x, placement) for x, kept in zip(args, self.kept) if kept]
        if not self.has_effects:
            results = compiler.execute(self.xla, operands, self._handlers)
            return [from_buffer(aval, result, placement) for aval, result in zip(self.out_avals, results)]
        if self.ordered:
            wait_for_ordered_effects()
            operands.append(from_numpy(np.zeros(0, bool), bool, placement=placement)._buffer)
        results, _pending.unfinished[placement.device] = compiler.execute_with_effects(
            self.xla, operands, self._handlers
        )
        outputs = [from_buffer(aval, result, placement) for aval, result in zip(self._result_avals, results)]
        if self.ordered:
            _pending.token = outputs.pop()
        return outputs


def executable_for(
    program: ClosedJaxpr,
    name: str,
    placement: Placement,
    donated: tuple[bool, ...] = (),
    keep_unused: bool = False,
    options: tuple[tuple[str, Any], ...] = (),
) -> Executable:
    """Returns the program compiled for a placement. It is kept for as long as the program is."""
    key = (Executable, placement, donated, keep_unused, options)
    if (found := program.memo.get(key)) is None:
        lowering = Lowering(program, name, placement.platform, donated, keep_unused)
        found = program.memo.store(key, Executable(lowering, placement, dict(options)))
    return found
