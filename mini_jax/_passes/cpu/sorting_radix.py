"""A radix sort of long rows, whose passes are loops over the elements. XLA makes one kernel of such a loop."""

from collections.abc import Callable, Sequence

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._staged.control_flow.while_loop import while_flat

_LONG_ROW = 2**14  # From this length, fewer passes repay more bins.
_UNROLL = 4  # Saves a third of the time.
_ELEMENTS = ops.ScatterDimensionNumbers((), (0,), (0,))


def moved_to_bins(bins: Array, count: int, arrays: Sequence[Array]) -> tuple[Array, list[Array]]:
    """Returns where each of `count` bins starts, and vectors reordered stably by the bins of their elements."""
    sizes = ops.scatter_add(
        ops.full([count], 0, bins.dtype),
        ops.expand_dims(bins, [1]),
        ops.full_like(bins, 1),
        _ELEMENTS,
        mode=ops.Mode.PROMISE_IN_BOUNDS,
    )

    def steps(i: Array, cursors: Array, *results: Array) -> list[Array]:
        for _ in range(_UNROLL):
            # Past the end, `take_row` gives the last element again, which then goes to the same place.
            own, is_repeat = ops.take_row(bins, i), ops.convert(ops.ge(i, bins.size), i.dtype)
            place = ops.fence(ops.sub(ops.take_row(cursors, own), is_repeat))  # Or XLA would copy the cursors.
            cursors = ops.put_row(cursors, own, ops.add(place, 1))
            results = tuple([ops.put_row(result, place, ops.take_row(x, i)) for result, x in zip(results, arrays)])
            i = ops.add(i, 1)
        return [i, cursors, *results]

    starts = ops.sub(ops.cumsum(sizes, 0), sizes)
    state = [ops.scalar(0, bins.dtype), starts, *[ops.zeros(x.aval) for x in arrays]]
    return starts, while_flat(lambda i, *_: ops.lt(i, bins.size), steps, state)[2:]


def sort_rows(arrays: Sequence[Array], key: Callable[[Sequence[Array]], Array]) -> list[Array]:
    """Sorts the rows of matrices together and stably, by the unsigned integers `key(arrays)`."""
    shape, keys = arrays[0].shape, key(arrays)
    dtype = np.promote_types(keys.dtype, np.uint32)
    digit = 11 if shape[1] >= _LONG_ROW else 8
    # Digits above the highest in which the keys differ need no pass.
    differences = ops.convert(ops.xor(ops.reduce_or(keys, (0, 1)), ops.reduce_and(keys, (0, 1))), dtype)

    def one_pass(shift: Array, *state: Array) -> list[Array]:
        digits = ops.and_(ops.shift_right_logical(ops.convert(key(state), dtype), shift), (1 << digit) - 1)
        bins = ops.add(ops.convert(digits, dtypes.int32), ops.shift_left(ops.iota(dtypes.int32, shape, 0), digit))
        flat, *vectors = (ops.reshape(x, [x.size]) for x in (bins, *state))
        _, moved = moved_to_bins(flat, shape[0] << digit, vectors)
        return [ops.add(shift, digit), *[ops.reshape(x, shape) for x in moved]]

    def is_unfinished(shift: Array, *_: Array) -> Array:
        return ops.ne(ops.shift_right_logical(differences, shift), 0)

    return while_flat(is_unfinished, one_pass, [ops.scalar(0, dtype), *arrays])[1:]
