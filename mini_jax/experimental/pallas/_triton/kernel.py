"""A whole kernel: its grid, its arguments, and the call through which XLA runs it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._base.util import cut, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, is_static, replaced
from mini_jax.experimental.pallas._launch import Launch, unwritten
from mini_jax.experimental.pallas._triton.accesses import View, read
from mini_jax.experimental.pallas._triton.addresses import LONGEST_AXIS, Memory, pointer_type
from mini_jax.experimental.pallas._triton.bounds import Bounds
from mini_jax.experimental.pallas._triton.plan import Use, is_shown_independent, uses_of
from mini_jax.experimental.pallas._triton.resources import launch_options
from mini_jax.experimental.pallas._triton.rules import apply, run
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Value, Writer

# The analysis holds a number for each step. A larger grid, not counting `vmap`'s axes, needs the user's promise.
MOST_STEPS_ANALYSED = 2**22


class NativeKernel(NamedTuple):
    """A kernel in Triton's IR."""

    launch: Launch
    uses: Sequence[Use]
    tables: Sequence[Array]
    symbol: str
    text: str
    options: dict[str, int]
    reason: str

    def call(self, *operands: Array) -> list[Array]:
        """Returns the outputs, given the operands of `pallas_call`."""
        launch, (inputs, results) = self.launch, _arguments(self.launch, self.uses)
        starts = [*range(len(operands)), *launch.aliases, *[None] * len(launch.blocks)]

        def contents(i: int) -> Array:
            block, start = launch.blocks[i], starts[i]
            x = unwritten(block.whole_type(launch.grid)) if start is None else operands[start]
            return block.padded(x) if self.uses[i].is_padded else x

        def result_type(i: int) -> ShapedArray:
            block = launch.blocks[i]
            return (block.with_room() if self.uses[i].is_padded else block).whole_type(launch.grid)

        args, out = [*map(contents, inputs), *self.tables], list(map(result_type, results))
        aliases = [(inputs.index(i), position) for position, i in enumerate(results) if i in inputs]
        numbers = {"grid_x": math.prod(launch.grid), "grid_y": 1, "grid_z": 1, **self.options}  # type: ignore[arg-type]
        fields = {"name": syntax.string(self.symbol), "ir": syntax.string(self.text), "debug": False}
        config = syntax.attributes(fields | {name: f"{number} : i32" for name, number in numbers.items()})
        layouts = [[tuple(range(x.ndim))[::-1] for x in group] for group in (args, out)]
        attributes = syntax.custom_call("__gpu$xla.gpu.triton", config, layouts[0], layouts[1], aliases, False)
        found = dict(zip(results, ops.stablehlo("custom_call", args, out, **attributes)))
        return [launch.blocks[i].trimmed(found[i]) if self.uses[i].is_padded else found[i] for i in launch.outputs]


def _arguments(launch: Launch, uses: Sequence[Use]) -> tuple[list[int], list[int]]:
    """Returns the arrays that are the call's operands, and those that are its results. An array may be both."""
    inputs = [i for i, use in enumerate(uses) if not use.is_filled and use.becomes is None]
    return inputs, [i for i, use in enumerate(uses) if use.is_written or i in launch.outputs]


def _step_indices(w: Writer, launch: Launch) -> list[Value]:
    """Takes the step's number apart. The user's first axis changes fastest, as on a GPU, and those of `vmap` last."""
    grid: Any = launch.grid
    own, ids = grid[launch.num_batched :], {}
    number = w.op("tt.get_program_id x : i32", (), dtypes.int32, Bounds(0.0, math.prod(grid) - 1.0))
    for axis in [*range(launch.num_batched, len(grid)), *reversed(range(launch.num_batched))]:
        size = grid[axis]
        ids[axis] = number if number.bounds.within(0, size - 1) else apply(w, ops.rem, number, size)
        number = apply(w, ops.div, number, size)
        if axis >= launch.num_batched and math.prod(own) <= MOST_STEPS_ANALYSED:
            along = replaced((1,) * len(own), axis - launch.num_batched, size)
            ids[axis] = ids[axis].replace(bounds=Bounds.exactly(np.arange(size).reshape(along)))
    return [ids[axis] for axis in range(len(grid))]


def _write_body(launch: Launch, uses: Sequence[Use], ordering: str) -> tuple[Writer, list[Memory]]:
    w, (num_consts, num_scalars, _, _) = Writer(), launch.counts
    batch_ids, ids = cut(_step_indices(w, launch), launch.num_batched)
    refs: list[Memory] = []

    def operands(count: int) -> list[Any]:
        consts = [functools.partial(read, w, View(ref, (), ())) for ref in refs[:num_consts]]
        return [*consts, *ids, *refs[num_consts:][:count]]

    for i, (block, use, is_written) in enumerate(zip(launch.blocks, uses, launch.written())):
        block = block.with_room() if use.is_padded else block
        corner = [w.constant(0, dtypes.int32)] * len(block.sizes)
        corner = run(w, block.corner, operands(num_scalars)) if block.corner else corner
        limits = zip(corner, block.last_corner, block.padding)
        corner = [apply(w, ops.sub, apply(w, ops.clamp, 0, start, last), low) for start, last, (low, _) in limits]
        batch: Any = pick(block.batched, zip(batch_ids, launch.grid))
        pointer = f"%array{i if use.becomes is None else use.becomes}"
        refs.append(Memory(pointer, block, not is_written, batch, corner, use.is_fenced, ordering))
    run(w, launch.kernel, operands(len(refs)))
    return w, refs


def _check_launch(launch: Launch) -> None:
    if None in launch.grid or not is_static(*launch.grid):
        raise NeedsLoop("The size of its grid is not known while compiling.")
    if not 0 < math.prod(launch.grid) < 2**31:  # type: ignore[arg-type]
        raise NeedsLoop("Its grid has no steps, or 2**31 or more.")
    for block in launch.blocks:
        pointer_type(block.array.dtype)
        if not is_static(*block.array.shape) or not all(0 < dim < LONGEST_AXIS for dim in block.array.shape):
            raise NeedsLoop(f"It takes an array of shape {block.array.shape}, which is empty, symbolic or too long.")
    if not launch.counts[3]:
        raise NeedsLoop("It has no output.")


def _module(symbol: str, launch: Launch, uses: Sequence[Use], w: Writer) -> str:
    inputs, results = _arguments(launch, uses)
    dtype_of = [block.array.dtype for block in launch.blocks]
    pointers = [(f"%{'start' if i in results else 'array'}{i}", dtype_of[i]) for i in inputs]
    pointers += [(name, table.dtype) for name, table in w.tables] + [(f"%array{i}", dtype_of[i]) for i in results]
    args = ", ".join([f"{name}: {pointer_type(dtype)} {{tt.divisibility = 16 : i32}}" for name, dtype in pointers])
    return "\n".join(["module {", f"  tt.func public @{symbol}({args}) {{", *w.body(), "    tt.return", "  }", "}", ""])


def native_kernel(launch: Launch, name: str) -> NativeKernel:
    """Returns a kernel whose steps run at once and give the loop's results, or raises `NeedsLoop`.

    A first draft shows what each step touches. That decides where the final text needs barriers and padding.
    """
    _check_launch(launch)
    grid: Any = launch.grid[launch.num_batched :]
    grid = grid if math.prod(grid) <= MOST_STEPS_ANALYSED else None
    w, refs = _write_body(launch, [Use()] * len(launch.blocks), "relaxed")
    is_shown = is_shown_independent(launch, refs, grid)
    uses = uses_of(launch, refs, grid, is_shown)
    if not is_shown or any(use.is_padded or use.is_fenced or use.becomes is not None for use in uses):
        w, _ = _write_body(launch, uses, "relaxed" if is_shown else "acq_rel")
    symbol = f"pallas_{syntax.symbol(name)}"
    reason = "Its steps are independent." if is_shown else "Triton's parameters say that its steps may run at once."
    tables, options = [table for _, table in w.tables], launch_options(w, launch.triton)
    return NativeKernel(launch, uses, tables, symbol, _module(symbol, launch, uses, w), options, reason)
