"""What the eigenvalue and singular value decompositions share."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim
from mini_jax._ops.families import LinearElementwise
from mini_jax.lax.linalg._matrices import all_finite, as_column, as_row, cast, is_finite, nan_unless, on_diagonal

# Division in which 0 / 0 is 0, so that equal eigenvalues spoil only derivatives that involve their own vectors.
over: LinearElementwise = LinearElementwise(
    "divide_nonzero",
    dtypes.INEXACT,
    expand=lambda x, y: ops.select(ops.eq(x, 0), x, ops.div(x, y)),
    partials=[lambda t, x, y, z: over(t, y), lambda t, x, y, z: over(ops.mul(t, ops.neg(z)), y)],
    adjoints=[lambda cotangent, x, y: over(cotangent, y), None],
    mask_role=None,
)


def over_gaps(coupling: Array, values: Array) -> Array:
    """Returns `coupling[i, j] / (values[j] - values[i])` with a zero diagonal: how far vector `j` turns towards `i`."""
    same = on_diagonal(coupling)
    gaps = ops.select(same, 1, as_row(values) - as_column(values))
    return ops.select(same, 0, over(coupling, cast(gaps, coupling)))


def guarded(decompose: Callable[[Array], Sequence[Array]], a: Array) -> list[Array]:
    """Runs a decomposition whose last result is a status. It gives NaN where that fails, or `a` is not finite.

    Such elements never reach the kernel, which might loop for ever or return ordinary numbers.
    """
    # The barrier lets a GPU test and replace the elements in one kernel, apart from any change of layout.
    *results, status = decompose(*ops.optimization_barrier([ops.select(is_finite(a), a, 0)]))
    finite = all_finite(a)
    return [nan_unless(finite & (status == 0), x) for x in results]


def index_range(caller: str, subset_by_index: Any, count: int) -> slice:
    """Returns the slice of `count` values that a user's `subset_by_index` asks for."""
    if subset_by_index is None:
        return slice(None)
    bounds = [canonicalize_dim(bound, f"{caller}: Each end of subset_by_index") for bound in subset_by_index]
    if len(bounds) != 2 or not (0 <= bounds[0] < bounds[1] <= count or bounds == [0, count]):
        raise ValueError(f"{caller}: subset_by_index is (start, stop) with 0 <= start < stop <= {count}, not {bounds}.")
    return slice(*bounds)
