"""What a call of a kernel consists of, and the loop over the grid as which any backend can run it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.types import Shape, ShapedArray
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._staged.control_flow.while_loop import while_flat
from mini_jax._transforms.discharge import discharge


def unwritten_value(dtype: Any) -> Any:
    """Returns what memory holds before it is written: NaN or the lowest integer, so that using it shows."""
    return math.nan if dtypes.kind(dtype) in dtypes.INEXACT else dtypes.extreme(dtype, False)


def unwritten(aval: ShapedArray) -> Array:
    return (
        ops.full(aval.shape, unwritten_value(aval.dtype), aval.dtype) if aval.kind in dtypes.NUMBER else ops.zeros(aval)
    )


class Block(NamedTuple):
    """How the kernel sees one array."""

    array: ShapedArray  # Without the axes that `vmap` added.
    sizes: Shape  # Along each of those axes.
    shape: Shape  # The same, without the squeezed ones.
    padding: tuple[tuple[int, int], ...]  # What the array needs around it for every block to lie inside.
    corner: ClosedJaxpr | None = None  # (constants, grid indices, scalar refs) -> where the block starts, if not at 0.
    batched: tuple[bool, ...] = ()  # For each grid axis that `vmap` added, whether the array has it in front.

    @classmethod
    def whole(cls, aval: ShapedArray) -> "Block":
        return cls(aval, aval.shape, aval.shape, ((0, 0),) * aval.ndim)

    def whole_type(self, grid: Sequence[Any]) -> ShapedArray:
        """Returns the array's type with the axes that `vmap` added."""
        return self.array.update((*pick(self.batched, grid), *self.array.shape))

    def with_room(self) -> "Block":
        """Returns the same block of the array once that is `padded`."""
        shape = [low + dim + high for dim, (low, high) in zip(self.array.shape, self.padding)]
        return self._replace(array=self.array.update(shape), padding=((0, 0),) * len(shape))

    @property
    def last_corner(self) -> list[int]:
        """The furthest that a block can start in the padded array."""
        return [dim - size for dim, size in zip(self.with_room().array.shape, self.sizes)]

    def _edges(self) -> tuple[tuple[int, int], ...]:
        return ((0, 0),) * sum(self.batched) + self.padding

    def padded(self, x: Array) -> Array:
        if not any(map(any, self.padding)):
            return x
        room = x.aval.update([low + dim + high for dim, (low, high) in zip(x.shape, self._edges())])
        return ops.dynamic_update_slice(unwritten(room), x, [ops.scalar(low, dtypes.int32) for low, _ in self._edges()])

    def trimmed(self, x: Array) -> Array:
        limits = [dim - high for dim, (_, high) in zip(x.shape, self._edges())]
        return ops.slice(x, [low for low, _ in self._edges()], limits, [1] * x.ndim)

    def starts(self, batch_ids: Sequence[Array], map_args: Sequence[Array]) -> list[Array]:
        corner = [ops.scalar(0, dtypes.int32)] * len(self.sizes)
        if self.corner:  # Before jaxlib 0.12, XLA forgets to move a window inside if another is taken from it.
            found = discharge(self.corner)[0](*map_args)
            corner = [ops.min(ops.max(start, 0), last) for start, last in zip(found, self.last_corner)]
        return pick(self.batched, batch_ids) + corner

    def read(self, x: Array, starts: Sequence[Array]) -> Array:
        sizes = (1,) * sum(self.batched) + self.sizes
        return ops.reshape(x if sizes == x.shape else ops.dynamic_slice(x, starts, sizes), self.shape)

    def write(self, x: Array, starts: Sequence[Array], block: Array) -> Array:
        block = ops.reshape(block, (1,) * sum(self.batched) + self.sizes)
        return block if block.shape == x.shape else ops.dynamic_update_slice(x, block, starts)


class Launch(NamedTuple):
    """All that a backend needs to run a kernel. The operands are the traced grid sizes, and then the first arrays."""

    kernel: ClosedJaxpr  # Takes constants, grid indices, and refs to the blocks of the other arrays.
    grid: tuple[int | None, ...]  # None for a size that is traced. The first axes are those that `vmap` added.
    blocks: tuple[Block, ...]  # For the constants, prefetched scalars, inputs, outputs and scratch.
    counts: tuple[int, int, int, int]  # Of the first four of those.
    aliases: tuple[int | None, ...]  # For each output, the array that it starts as.
    names: tuple[str, ...]  # Of the arrays, for messages.
    interpret: bool  # Whether the user asks for the loop.
    triton: Any  # Triton's parameters, if the user gives them.
    num_batched: int = 0

    @property
    def outputs(self) -> range:
        """The positions of the outputs among the arrays."""
        return range(sum(self.counts[:3]), sum(self.counts))

    def written(self) -> tuple[bool, ...]:
        """Returns which arrays the kernel writes to."""
        consts, _, refs = cut(discharge(self.kernel)[1], self.counts[0], len(self.grid) - self.num_batched)
        return (*consts, *refs)

    def fetched(self) -> tuple[bool, ...]:
        """Returns which arrays have their block read at the end of the previous step: those that change in part.

        Read within the step, a block could still be needed after the write, and XLA would copy the whole array.
        """
        once = all(size == 1 for size in self.grid[self.num_batched :])  # Each element of a batch has one step.
        parts = [block.sizes != block.array.shape or (once and any(block.batched)) for block in self.blocks]
        return tuple([written and part for written, part in zip(self.written(), parts)])

    def __repr__(self) -> str:
        return f"Launch(grid={self.grid}, blocks={[block.shape for block in self.blocks]})"


def _locate(launch: Launch, ids: Sequence[Array], arrays: Sequence[Array]) -> list[tuple[Block, Array, list[Array]]]:
    """Returns each array with its block, and where that starts at one step."""
    (batch_ids, ids), (num_consts, num_scalars, _, _) = cut(ids, launch.num_batched), launch.counts
    shared = [
        block.read(x, block.starts(batch_ids, ()))
        for block, x in zip(launch.blocks[: num_consts + num_scalars], arrays)
    ]
    map_args = [*shared[:num_consts], *ids, *shared[num_consts:]]
    return [(block, x, block.starts(batch_ids, map_args)) for block, x in zip(launch.blocks, arrays)]


def _fetch(launch: Launch, ids: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    """Returns a step's blocks of the arrays that are `fetched`."""
    return [block.read(x, at) for block, x, at in pick(launch.fetched(), _locate(launch, ids, arrays))]


def _grid_step(launch: Launch, ids: Sequence[Array], arrays: Sequence[Array], fetched: Sequence[Array]) -> list[Array]:
    """Runs the kernel on one step's blocks. Returns the new values of the arrays that it writes."""
    places = _locate(launch, ids, arrays)
    others = [block.read(x, at) for block, x, at in omit(launch.fetched(), places)]
    consts, values = cut(merge(launch.fetched(), others, fetched), launch.counts[0])
    results = discharge(launch.kernel)[0](*consts, *ids[launch.num_batched :], *values)
    return [block.write(x, at, new) for (block, x, at), new in zip(pick(launch.written(), places), results)]


def _next_ids(ids: Sequence[Array], grid: Sequence[Any]) -> list[Array]:
    """Counts on in row-major order, like an odometer."""
    following, carries = [], ops.scalar(True, dtypes.bool_)
    for index, size in reversed(list(zip(ids, grid))):
        index = ops.add(index, ops.convert(carries, dtypes.int32))
        carries = ops.eq(index, size)
        following.append(ops.select(carries, ops.scalar(0, dtypes.int32), index))
    return following[::-1]


def grid_loop(launch: Launch, *args: Array) -> list[Array]:
    sizes, operands = cut(args, launch.grid.count(None))
    grid = merge([size is None for size in launch.grid], [size for size in launch.grid if size is not None], sizes)
    made, arrays = launch.blocks[len(operands) :], operands
    for block, source in zip(made, (*launch.aliases, *[None] * len(made))):
        arrays = [*arrays, unwritten(block.whole_type(grid)) if source is None else operands[source]]
    arrays, written = list(map(Block.padded, launch.blocks, arrays)), launch.written()

    def step(*state: Array) -> list[Array]:
        ids, changing, fetched = cut(state, len(grid), sum(written))
        changing, ids = _grid_step(launch, ids, merge(written, fixed, changing), fetched), _next_ids(ids, grid)
        return ids + changing + _fetch(launch, ids, merge(written, fixed, changing))

    zero = ops.scalar(0, dtypes.int32)
    fixed, first = omit(written, arrays), [zero] * len(grid)
    state = first + pick(written, arrays) + _fetch(launch, first, arrays)
    if sizes:
        total = functools.reduce(ops.mul, [ops.max(zero, size) for size in grid])
        _, *state = while_flat(lambda i, *_: ops.lt(i, total), lambda i, *x: [ops.add(i, 1), *step(*x)], [zero, *state])
    else:
        state = step(*state) if math.prod(grid) == 1 else scan_flat(step, state, [], math.prod(grid))
    last = merge(written, fixed, state[len(grid) :][: sum(written)])
    return list(map(Block.trimmed, made[: launch.counts[3]], last[len(operands) :]))
