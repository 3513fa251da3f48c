"""Segment reductions, as scatters into an array of the operation's identity."""

from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_dim, max_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_arrays
from mini_jax._ops.reductions import Reduction

_DOC = """Returns, for each label below `num_segments`, the {} of the rows of `data` that have it, or {} if none does.

Under `jit` it needs `num_segments`, which is otherwise the highest label plus one. Rows with any other label, negative
ones included, are left out, unless `mode` is "clip". With a `bucket_size`, that many rows are reduced at a time and
then the buckets are, which rounds less. `indices_are_sorted` and `unique_indices` are promises that allow faster code.
"""


def _count(name: str, labels: Array, num_segments: Any) -> Any:
    if num_segments is None:
        values = concrete(labels, f"The size of {name}'s result depends on the labels; give num_segments=.")
        return max(int(values.max()) + 1, 0) if values.size else 0
    count = canonicalize_dim(concrete(num_segments, f"{name} needs num_segments to be known."), "num_segments")
    if count < 0:
        raise ValueError(f"{name}: num_segments cannot be negative, but is {count}.")
    return count


def _segmented(name: str, method: str, reduction: Reduction, doc: str) -> Callable[..., Array]:
    def function(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: str | ops.Mode | None = None,
        out_sharding: Any = None,
    ) -> Array:
        x, labels = as_arrays(name, data, segment_ids)
        if labels.aval.kind not in dtypes.INTEGER:
            raise TypeError(f"{name}: segment_ids must be integers, not {labels.aval}.")
        if x.aval.kind not in reduction.combine.kinds:
            raise TypeError(f"{name} takes numbers, not {x.aval}. Convert with .astype().")
        shape = (_count(name, labels, num_segments), *x.shape[1:])
        index: tuple[Array, ...] = (labels,)
        if bucket_size is not None:
            if (size := canonicalize_dim(bucket_size, f"{name}: bucket_size")) < 1:
                raise ValueError(f"{name}: bucket_size must be positive, not {size}.")
            buckets = ops.div(ops.iota(ops.index_dtype(labels.size), [labels.size]), size)
            shape, index = (max_dim(-(-labels.size // size), 1), *shape), (ops.reshape(buckets, labels.shape), *index)
        start = ops.full(shape, reduction.identity(x.dtype), x.dtype)
        result = getattr(start.at[index], method)(
            x,
            indices_are_sorted=indices_are_sorted,
            unique_indices=unique_indices,
            mode="drop" if mode is None else mode,
            wrap_negative_indices=False,
        )
        return ops.place(result if bucket_size is None else reduction(result, [0]), out_sharding, name)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


segment_sum = _segmented("segment_sum", "add", ops.reduce_sum, _DOC.format("sum", "0"))
segment_prod = _segmented("segment_prod", "multiply", ops.reduce_prod, _DOC.format("product", "1"))
segment_max = _segmented("segment_max", "max", ops.reduce_max, _DOC.format("maximum", "the dtype's lowest value"))
segment_min = _segmented("segment_min", "min", ops.reduce_min, _DOC.format("minimum", "the dtype's highest value"))
