"""The search for the largest elements that a TPU may do approximately: it keeps one winner from each of many bins."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.primitive import Op, Target
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import ShapedArray, is_padded, is_static
from mini_jax._core.zeros import zero_for


class Search(NamedTuple):
    """What a user asked for, under XLA's names."""

    top_k: int
    recall_target: float
    reduction_input_size_override: int
    aggregate_to_topk: bool


def candidate_count(size: int, rank: int, k: int, recall: float, whole_size: int) -> int:
    """Returns how many winners XLA's approximate search keeps: one for each bin, in whole tiles of a TPU."""
    tile = 1024 if rank == 1 else 128
    if is_padded(size) or is_padded(k):
        size, k = int(size), int(k)
    if not is_static(size, k):
        return size
    if size <= tile or k == 1:
        return min(size, tile)
    if recall == 1:
        return size
    bins = min(max(int((1 - k) / math.log(recall)), tile), size)
    halvings = min((whole_size // bins).bit_length() - 1, (size // tile - 1).bit_length())
    return -(-size // (tile << halvings)) * tile if halvings else size


class _ApproximateTop(Op):
    """`top_k`, whose `k` is the number of candidates unless the search aggregates them."""

    multiple_results = True

    def infer(self, x: ShapedArray, *, k: int, axis: int, search: Search) -> list[ShapedArray]:
        return ops.top_k_p.infer(x, k=k, axis=axis)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return ops.top_k_p.map_dims(position, avals, out, k=params["k"], axis=params["axis"])

    def legalizer(
        self, target: Target, out: Any, x: ShapedArray, *, k: int, axis: int, search: Search
    ) -> Callable | None:
        wanted, recall, whole_size, aggregates = search
        if target.platform == "tpu" and x.dtype.name in ("float32", "bfloat16") and is_static(*x.shape) and x.size:
            size = x.shape[axis]  # `vmap` changes the rank, and with it the number of candidates that XLA would give.
            if aggregates or k == candidate_count(size, x.ndim, wanted, recall, max(whole_size, size)):
                return None
        return lambda out, x, **params: ops.top_k(x, k, axis)

    def lower(self, emit: Emitter, out: Any, x: Value, *, k: int, axis: int, search: Search) -> list[Value]:
        def is_greater(first: Value, second: Value, *positions: Value) -> list[Value]:
            direction = {"comparison_direction": "#stablehlo<comparison_direction GT>"}
            return [emit.op("stablehlo.compare", [first, second], ShapedArray((), dtypes.bool_), direction)]

        scalars = [ShapedArray((), result.dtype) for result in out for _ in range(2)]
        comparator = emit.module.add_function("is_greater", emit.block(scalars, is_greater))
        config = (
            f"{{aggregate_to_topk = {str(search.aggregate_to_topk).lower()}, top_k = {search.top_k} : i64, "
            f"recall_target = {search.recall_target:.9e} : f32, reduction_dim = {axis} : i64, "
            f"reduction_input_size_override = {search.reduction_input_size_override} : i64}}"
        )
        attributes = {
            "call_target_name": '"ApproxTopK"',
            "called_computations": f"[{comparator}]",
            "mhlo.backend_config": config,
        }
        positions = emit.op("stablehlo.iota", [], out[1].update(x.aval.shape), {"iota_dimension": axis})
        starts = emit.constant(-math.inf, x.aval.dtype), emit.constant(-1, dtypes.int32)
        return emit.op("stablehlo.custom_call", [x, positions, *starts], out, attributes)

    def host(self, x: np.ndarray, *, k: int, axis: int, search: Search) -> list[np.ndarray]:
        return ops.top_k_p.host(x, k=k, axis=axis)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        values, order = self.bind(*primals, **params)
        return [values, order], [ops.take_along(tangents[0], order, params["axis"]), zero_for(order)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, axis: int, **params: Any) -> tuple[Any, Any]:
        return self.bind(ops.moveaxis(args[0], dims[0], 0), axis=axis + 1, **params), [0, 0]


approx_top_k_p = _ApproximateTop("approx_top_k")
