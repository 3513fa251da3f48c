"""Sorting floats in the one spelling that XLA hands to CUB's radix sort."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._passes.driver import Node
from mini_jax._passes.gpu.tables import FASTER_FORMS


def _canonical(x: Array) -> Array:
    """Leaves one zero and one NaN, so that the order of the bits ties what `ops.precedes` ties."""
    return ops.select(ops.ne(x, x), math.nan, ops.select(ops.eq(x, 0), 0, x))


def _is_before(x: Array, y: Array, *carried: Array) -> list[Array]:
    return ops.stablehlo(
        "compare",
        [_canonical(x), _canonical(y)],
        [ShapedArray((), dtypes.bool_)],
        comparison_direction="#stablehlo<comparison_direction LT>",
        compare_type="#stablehlo<comparison_type TOTALORDER>",
    )


@FASTER_FORMS.rule(ops.sort_p)
def sort_by_radix(node: Node) -> Any:
    """XLA decides from the sizes whether CUB is the quicker. Integer keys have the right spelling already."""
    key, out, params = node.avals[0], node.out, node.params
    if params["num_keys"] > 1 or key.kind != "f" or key.dtype.itemsize < 2:
        return None

    def sort(*operands: Array) -> list[Array]:
        region = ops.scalar_region(_is_before, *[x.dtype for x in operands for _ in range(2)])
        return ops.stablehlo(
            "sort", operands, out, region, dimension=params["dimension"], is_stable=params["is_stable"]
        )

    return sort
