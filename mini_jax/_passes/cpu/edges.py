"""Adding many rows into an array, as a graph network does along its edges, in one loop that stores none of them.

XLA would store all the gathered rows, and then all of them again in the wider dtype that a long sum needs.
"""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._ops import windows
from mini_jax._ops.scattering import MANY_UPDATES, depth, total_dtype
from mini_jax._passes.accumulation import is_sparse
from mini_jax._passes.cpu.buffers import add_window
from mini_jax._passes.cpu.tables import PATTERNS
from mini_jax._passes.cpu.write_order import SMALLEST_BUFFER
from mini_jax._passes.driver import Apply, Node
from mini_jax._staged.control_flow.scan import scan_flat

_SHORTEST_ROW = 48  # Elements. XLA vectorises only longer rows, and below this the loop gains nothing on its scatter.
_FEWEST_ELEMENTS = 1 << 17  # Of all rows. Fewer stay in the cache.
_LARGEST_TARGET = 8  # In multiples of all rows, where the sums are long. Beyond it, copying it costs the most.
_MOST_STEPS = 12  # Operations that are done row by row.

_CHEAP = ops.add, ops.sub, ops.mul, ops.steep_mul, ops.div, ops.neg, ops.max, ops.select_n_p, ops.gt, ops.lt


def _takes_whole_rows(numbers: windows.Numbers, x: Any, indices: Any, rows: Any) -> bool:
    """Whether a gather or a scatter is `x[indices]`."""
    is_first_axis = tuple(numbers) == (tuple(range(indices.ndim - 1, rows.ndim)), (0,), (0,), (), ())
    return is_first_axis and rows.shape[indices.ndim - 1 :] == x.shape[1:]


class _Recipe:
    """How to compute one row of an array: its leaves, and steps that each refer to leaves and earlier steps."""

    def __init__(self) -> None:
        self.leaves: dict[tuple[Any, bool], int] = {}  # Each value, with whether one row of it is taken.
        self.steps: list[tuple] = []
        self.room = _MOST_STEPS

    def leaf(self, atom: Any, by_row: bool) -> int:
        """Leaves are numbered downwards from -1, and steps upwards from 0."""
        return self.leaves.setdefault((atom, by_row), -1 - len(self.leaves))

    def row_of(self, node: Node, position: int, size: int) -> int:
        """Returns the number of an operand's row. What has fewer than `size` elements is computed outside the loop."""
        inner, atom = node.producer(position), node.operands[position]
        is_open = inner is not None and self.room and is_static(atom.aval.size) and atom.aval.size == size
        self.room -= bool(is_open)
        if not is_open or (step := self._step(inner, size)) is None:  # type: ignore[arg-type]
            return self.leaf(atom, True)
        self.steps.append(step)
        return len(self.steps) - 1

    def _step(self, node: Node, size: int) -> tuple | None:
        primitive, params, avals = node.primitive, node.params, node.avals
        if primitive.multiple_results or not is_static(*[aval.size for aval in avals]):
            return None
        count, *row = node.out.shape
        if primitive is ops.gather_p and avals[1].shape == (count, 1):
            if not _takes_whole_rows(params["dimension_numbers"], avals[0], avals[1], node.out):
                return None
            operands = [self.leaf(node.operands[0], False), self.leaf(node.operands[1], True)]
        elif primitive is ops.reshape_p and avals[0].shape[0] == count:
            operands, params = [self.row_of(node, 0, size)], params | {"new_sizes": (1, *row)}
        elif primitive is ops.broadcast_in_dim_p:
            by_row = params["broadcast_dimensions"][:1] == (0,) and avals[0].shape[0] == count
            operands, params = [self.leaf(node.operands[0], by_row)], params | {"shape": (1, *row)}
        elif primitive in _CHEAP:
            operands = [
                self.row_of(node, i, size) if x.shape[:1] == (count,) and x.ndim > len(row) else self.leaf(atom, False)
                for i, (atom, x) in enumerate(zip(node.operands, avals))
            ]
        else:
            return None
        return primitive, tuple(params.items()), tuple(operands)


def _row(leaves: Sequence[Array], by_row: Sequence[bool], steps: Sequence[tuple], index: Array) -> Array:
    values = [ops.expand_dims(ops.take_row(x, index), [0]) if flag else x for x, flag in zip(leaves, by_row)]
    results: list[Array] = []
    for primitive, params, operands in steps:
        results.append(primitive.bind(*[values[-1 - i] if i < 0 else results[i] for i in operands], **dict(params)))
    return (results or values)[-1]


def _spread(places: Array, size: int) -> tuple[Array, Array]:
    """Returns places of which none comes more than `MANY_UPDATES` times, and the old place of each from `size` on."""
    count, dtype = len(places), places.dtype

    def step(states: Array, owners: Array, taken: Array, place: Array) -> list[Array]:
        """A state is the current place times `MANY_UPDATES`, plus how often that has come."""
        state = ops.take_row(states, place)
        is_full = ops.eq(ops.rem(state, MANY_UPDATES), MANY_UPDATES - 1)
        fresh = ops.mul(ops.convert(ops.add(taken, size), state.dtype), MANY_UPDATES)
        return [
            ops.put_row(states, place, ops.select(is_full, fresh, ops.add(state, 1))),
            ops.put_row(owners, taken, place),
            ops.add(taken, ops.convert(is_full, dtype)),
            ops.convert(ops.div(state, MANY_UPDATES), dtype),
        ]

    states = ops.mul(ops.iota(dtypes.int64, [max(size, SMALLEST_BUFFER)]), MANY_UPDATES)
    start = [states, ops.full([count // MANY_UPDATES + 1], 0, dtype), ops.scalar(0, dtype)]
    _, owners, _, new_places = scan_flat(step, start, [places], count)
    return new_places, owners


def _add_rows(x: Array, indices: Array, *args: Any) -> Array:
    """Adds the rows in turn. Spare rows take what is dropped, and keep each sum short enough for its dtype."""
    *leaves, by_row, steps, mode, is_long = args
    count, size, shape = indices.size, len(x), x.shape[1:]
    leaves = leaves if steps else [ops.reshape(leaves[0], (count, *shape))]
    given = ops.reshape(windows.as_wide_indices(indices, x.shape), (count,))
    places = ops.min(ops.max(given, 0), size - 1)
    places = places if mode is ops.Mode.CLIP else ops.select(ops.eq(places, given), places, size)
    places, owners = _spread(places, size + 1) if is_long else (places, None)
    spare, zero = 1 if owners is None else 1 + len(owners), ops.scalar(0, places.dtype)

    def step(index: Array, totals: Array, place: Array) -> list[Array]:
        row = _row(leaves, by_row, steps, index)
        return [ops.add(index, 1), add_window(totals, row, [place, *[zero] * len(shape)])]

    totals = ops.pad(x, -0.0, [(0, spare, 0), *[(0, 0, 0)] * len(shape)])
    _, totals = scan_flat(step, [zero, totals], [places], count)
    if owners is not None:
        parts = ops.fence(ops.slice_axis(totals, size + 1, size + spare))
        numbers = ops.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
        totals = ops.scatter_add(totals, ops.expand_dims(owners, [1]), parts, numbers)
    return ops.slice_axis(totals, 0, size)


@PATTERNS.rule(ops.scatter_add)
def add_rows_in_turn(node: Node) -> Any:
    (x, indices, rows), params = node.avals, node.params
    if node.scope.is_partitioned or x.dtype not in (dtypes.float32, dtypes.float64) or not is_static(x.size, rows.size):
        return None
    if (
        not (x.size and _FEWEST_ELEMENTS <= rows.size and indices.size + x.shape[0] < 2**30)
        or math.prod(x.shape[1:]) < _SHORTEST_ROW
    ):
        return None
    if not _takes_whole_rows(params["dimension_numbers"], x, indices, rows):
        return None
    recipe = _Recipe()
    recipe.row_of(node, 2, rows.size) if indices.ndim == 2 else recipe.leaf(node.operands[2], True)
    is_widened = total_dtype(x.dtype, depth(indices, params)) != x.dtype
    if not is_widened and not any([step[0] is ops.gather_p for step in recipe.steps]):
        return None
    if is_sparse(node, _LARGEST_TARGET if is_widened else 1):  # The loop works on a copy.
        return None
    leaves, by_row = zip(*recipe.leaves)
    return Apply(_add_rows, [*node.operands[:2], *leaves], (by_row, tuple(recipe.steps), params["mode"], is_widened))
