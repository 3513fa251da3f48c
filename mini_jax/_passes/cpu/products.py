"""Products in the forms that XLA's CPU backend runs without copies."""

import functools
import itertools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, ShapedArray, is_static, reaches, replaced, without
from mini_jax._ops.contraction import DimensionNumbers, both_roles, multiplied_in
from mini_jax._ops.precision import has_algorithm, is_tensorfloat, spelled_out
from mini_jax._ops.windows import index_dtype
from mini_jax._passes.cpu.tables import FASTER_FORMS, WORKAROUNDS
from mini_jax._passes.driver import Apply, Node
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._xla import JAXLIB_RELEASE


@functools.lru_cache(1024)
def _merge_plan(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> tuple[tuple, tuple, Any, list[set[int]]]:
    """Returns the shapes and dimension numbers once neighbouring axes of one role are joined, and the axes that go."""
    joined: list[set[int]] = [set(), set()]  # For each operand, the axes that join the one before them.
    for (i, j), (next_i, next_j) in itertools.pairwise(zip(*numbers[0])):
        if (next_i, next_j) == (i + 1, j + 1):
            joined[0].add(next_i)
            joined[1].add(next_j)
    shapes = []
    for aval, (_, free, _), axes in zip((x, y), both_roles(x, y, numbers), joined):
        axes.update(axis for axis in free if axis - 1 in free)
        bounds = itertools.pairwise(without(range(aval.ndim + 1), axes))
        shapes.append(tuple(math.prod(aval.shape[start:end]) for start, end in bounds))

    def renumbered(axes: tuple, gone: set[int]) -> tuple:
        return tuple(axis - sum(other < axis for other in gone) for axis in axes if axis not in gone)

    return shapes[0], shapes[1], tuple(tuple(map(renumbered, pair, joined)) for pair in numbers), joined


@FASTER_FORMS.rule(ops.dot_general_p)
def move_batch_to_front(node: Node) -> Any:
    """Moves only the batch axes, so that a product and its gradients share one copy of each operand.

    XLA would also order the other axes, for each product in its own way.
    """
    contracted, batch = node.params["dimension_numbers"]
    front = tuple(range(len(batch[0])))
    if batch == (front, front):
        return None
    orders = [axes + without(range(aval.ndim), axes) for aval, axes in zip(node.avals, batch)]
    numbers = tuple([tuple(map(order.index, axes)) for order, axes in zip(orders, contracted)]), (front, front)
    return lambda *operands: node.again(*map(ops.transpose, operands, orders), dimension_numbers=numbers)


@FASTER_FORMS.rule(ops.dot_general_p)
def merge_axes(node: Node) -> Any:
    """Turns `[B,T,D] @ [D,E]` and its gradients into matrix products. Otherwise XLA copies, slowly."""
    x, y = node.avals
    *shapes, numbers, joined = _merge_plan(x, y, node.params["dimension_numbers"])
    if shapes == [x.shape, y.shape] or any(node.split(side)[axis] for side in (0, 1) for axis in joined[side]):
        return None
    return lambda *xs: ops.reshape(node.again(*map(ops.reshape, xs, shapes), dimension_numbers=numbers), node.out.shape)


def _sides(node: Node) -> list[int] | None:
    """Returns the count, rows, terms and columns of a stack of products that needs no special algorithm."""
    x, y = node.avals
    if (
        x.dtype != y.dtype
        or not is_static(*x.shape, *y.shape)
        or has_algorithm(node.params["precision"], node.out.dtype)
    ):
        return None
    (batch, rows, terms), (_, columns, _) = both_roles(x, y, node.params["dimension_numbers"])
    return [
        math.prod([aval.shape[axis] for axis in axes])
        for aval, axes in zip((x, x, x, y), (batch, rows, terms, columns))
    ]


_FEWEST_ROWS = 4  # With so many rows and columns, XLA calls a library that adds in blocks.
_LEAST_NARROW_WORK = 2**18  # Multiplications. Fewer take only microseconds either way.


@FASTER_FORMS.rule(ops.dot_general_p)
def multiply_bfloat16_as_it_is(node: Node) -> Any:
    """YNNPACK takes bfloat16 only for a float32 result. Otherwise XLA copies both operands to float32."""
    dtype = node.out.dtype
    if dtype.itemsize != 2 or dtype.name != "bfloat16" or node.avals[0].dtype != dtype or not (sides := _sides(node)):
        return None
    if min(sides[1:]) < _FEWEST_ROWS or math.prod(sides) < _LEAST_NARROW_WORK:
        return None
    return lambda x, y: ops.convert(node.again(x, y, preferred_element_type=dtypes.float32), node.out.dtype)


# Multiplications, and the shortest side, from which the faster library makes up for a copy of one operand.
_LEAST_TURNED_WORK, _LEAST_TURNED_SIDE = 2**25, 32
_TURNED_DTYPES = ("bfloat16", "float32") if JAXLIB_RELEASE < (0, 12) else ("bfloat16",)  # Later ones take float32.


def _turned(x: Array) -> Array:
    return ops.moveaxis(x, x.ndim - 1, x.ndim - 2)


def _by_rows(x: Array, y: Array, y_axis: int, params: tuple) -> Array:
    """Returns `x.mT @ y`, summing over `y_axis`, by way of a transposed copy of the smaller operand."""
    batch = tuple(range(rows := x.ndim - 2))
    is_swapped = y_axis == rows and y.size < x.size
    x, y = (y, x) if is_swapped else (x, y)
    # XLA would fold the transposition into the product, and fuse what makes its operand into a slow copy.
    copy, numbers = ops.fence(_turned(ops.fence(x))), (((rows + 1,), (y_axis,)), (batch, batch))
    product = ops.dot_general_p.bind(copy, y, **dict(params) | {"dimension_numbers": numbers})
    return _turned(product) if is_swapped else product


@FASTER_FORMS.rule(ops.dot_general_p)
def sum_along_rows(node: Node) -> Any:
    """YNNPACK refuses `x.mT @ y`, as in the gradient of weights, and Eigen takes up to five times as long."""
    (x, y), (summed, (batch, _)) = node.avals, node.params["dimension_numbers"]
    if not reaches(x.size * y.size, _LEAST_TURNED_WORK * _LEAST_TURNED_SIDE) or node.out.dtype != dtypes.float32:
        return None
    if not x.ndim == y.ndim == len(batch) + 2 or len(summed[0]) != 1 or (sides := _sides(node)) is None:
        return None
    if (
        math.prod(sides) < _LEAST_TURNED_WORK
        or min(sides[1:]) < _LEAST_TURNED_SIDE
        or x.dtype.name not in _TURNED_DTYPES
    ):
        return None
    left, is_turned = node.operands[0], summed[0] == (len(batch),)
    earlier = node.producer(0)
    if (
        earlier
        and earlier.primitive is ops.transpose_p
        and earlier.params["permutation"] == (*batch, x.ndim - 1, x.ndim - 2)
    ):
        if is_turned:
            return None
        left, is_turned = earlier.operands[0], True
    return Apply(_by_rows, [left, node.operands[1]], (summed[1][0], tuple(node.params.items()))) if is_turned else None


_LEAST_CACHE = 2**18  # Elements. For fewer, the two kernels take up to twice as long as a copy and a product.


def _with_vectors(cache: Array, vectors: Array, roles: tuple, vector_roles: tuple, shape: Shape) -> Array:
    """Multiplies each matrix in `cache` by its own vector. Their axes have these `roles`: batch, free and summed."""
    (batch, free, summed), shared = roles, roles[0] + roles[2]
    vectors = ops.reshape(ops.transpose(vectors, sum(vector_roles, ())), [cache.shape[axis] for axis in shared])
    vectors = ops.expand_dims(ops.transpose(vectors, map(shared.index, sorted(shared))), free)
    # YNNPACK would take over the multiplication too, and is ten times slower at broadcasting.
    sums = ops.reduce_sum(ops.fence(ops.mul(ops.fence(vectors), cache)), sorted(summed))
    return ops.reshape(ops.transpose(sums, map(sorted(batch + free).index, batch + free)), shape)


@FASTER_FORMS.rule(ops.dot_general_p)
def multiply_cache_where_it_lies(node: Node) -> Any:
    """In decoding, a cache that was just updated meets a vector for each head. A product would transpose all of it."""
    for side in (0, 1):
        moved = node.producer(side)
        if not (moved and moved.primitive is ops.transpose_p and (update := moved.producer(0))):
            continue
        if (
            update.primitive is not ops.dynamic_update_slice_p
            or not moved.out.dtype == node.out.dtype == dtypes.float32
        ):
            continue
        if (sides := _sides(node)) and sides[0] > 1 == sides[1 if side else 3] and moved.out.size >= _LEAST_CACHE:
            roles = both_roles(node.avals[0], node.avals[1], node.params["dimension_numbers"])
            own = tuple([tuple([moved.params["permutation"][axis] for axis in axes]) for axes in roles[side]])
            return Apply(
                _with_vectors, [*moved.operands, node.operands[1 - side]], (own, roles[1 - side], node.out.shape)
            )
    return None


def _is_many_small(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> bool:
    """Whether it is a batch of products with such short sums that calling a library for each costs more than they."""
    if not numbers[1][0]:
        return False
    (x_batch, x_free, summed), (_, y_free, _) = both_roles(x, y, numbers)
    if len(x_free) != 1 or len(y_free) != 1 or len(summed) != 1 or not is_static(*x.shape, *y.shape):
        return False
    is_plain = x.dtype == y.dtype and x.dtype in (dtypes.float32, dtypes.float64)
    return is_plain and math.prod([x.shape[axis] for axis in x_batch]) >= 1024 and 0 < x.shape[summed[0]] <= 8


def _term_by_term(x: Array, y: Array, numbers: DimensionNumbers) -> Array:
    """Such a batch as elementwise operations. The batch axes come first."""
    ((i,), (j,)), last = numbers[0], x.ndim - 1
    terms = [
        ops.mul(ops.expand_dims(ops.index_axis(x, k, i), [last]), ops.expand_dims(ops.index_axis(y, k, j), [last - 1]))
        for k in range(x.shape[i])
    ]
    return functools.reduce(ops.add, terms)


@FASTER_FORMS.rule(ops.dot_general_p)
def multiply_term_by_term(node: Node) -> Any:
    (x, y), numbers = node.avals, node.params["dimension_numbers"]
    if node.scope.is_partitioned or x.dtype != node.out.dtype or has_algorithm(node.params["precision"], x.dtype):
        return None
    return functools.partial(_term_by_term, numbers=numbers) if _is_many_small(x, y, numbers) else None


_LONGEST_SUM = 65536  # Of float32 terms that may be added one after another, which loses up to 0.1%.
_BLOCK = 4096
_LANES = 8  # Along the last axis, so many sums run side by side.


@WORKAROUNDS.rule(ops.dot_general_p)
def add_long_products_in_blocks(node: Node) -> Any:
    """In every jaxlib from 0.10.2 to 0.12, a thin product adds its terms in turn, and loses 1% of a million."""
    (x, y), numbers = node.avals, node.params["dimension_numbers"]
    if node.out.dtype not in (dtypes.float32, dtypes.complex64) or not is_static(*x.shape, *y.shape):
        return None
    if (terms := math.prod([x.shape[axis] for axis in numbers[0][0]])) <= _LONGEST_SUM:
        return None
    axes = max(zip(*numbers[0]), key=lambda pair: x.shape[pair[0]])
    sides = [math.prod([a.shape[axis] for axis in roles[1]]) for a, roles in zip((x, y), both_roles(x, y, numbers))]
    is_last = all(math.prod(aval.shape[axis + 1 :]) == 1 for aval, axis in zip((x, y), axes))
    if min(sides) >= _FEWEST_ROWS or max(sides) == 1 or (is_last and terms <= _LANES * _LONGEST_SUM):
        return None
    if node.split(0)[axes[0]] or node.split(1)[axes[1]]:  # Each block would have to reach every device.
        return None
    length = x.shape[axes[0]]
    size = max(1, _BLOCK * length // terms)

    def product(*operands: Array) -> Array:
        def block(operand: Array, start: Array, axis: int) -> Array:
            corner = replaced([ops.full_like(start, 0)] * operand.ndim, axis, start)
            return ops.dynamic_slice(operand, corner, replaced(operand.shape, axis, size))

        def step(start: Array, total: Array) -> list[Array]:
            blocks = [block(operand, start, axis) for operand, axis in zip(operands, axes)]
            return [ops.add(start, size), ops.add(total, node.again(*blocks))]

        rest = node.again(*[ops.slice_axis(a, 0, length % size, axis) for a, axis in zip(operands, axes)])
        return scan_flat(step, [ops.scalar(length % size, index_dtype(length)), rest], [], length // size)[1]

    return product


@WORKAROUNDS.rule(ops.dot_general_p)
def follow_any_algorithm(node: Node) -> Any:
    """The CPU has no such units. Rounded operands multiplied in the sum's type are at least as exact."""
    (x, y), out, given = node.avals, node.out, node.params["precision"]
    if not has_algorithm(given, out.dtype):
        return None
    *stored, total = multiplied_in(x, y, out, given)
    is_whole = set(spelled_out(given, x.dtype, y.dtype, out.dtype)[:3]) in ({dtypes.float32}, {dtypes.float64})
    if is_whole and not is_tensorfloat(given):
        return None
    params = node.params | {"precision": None}
    return lambda *xs: node.primitive.in_dtypes([total] * 3, out, *map(ops.convert, xs, stored), **params)
