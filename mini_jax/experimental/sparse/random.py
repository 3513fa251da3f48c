"""Random sparse arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax, random
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._staged.fused import fused
from mini_jax._transforms.vmap import vmap
from mini_jax.experimental.sparse._base import checked_index_dtype, checked_shape
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import unravel
from mini_jax.experimental.sparse._layout import checked_layout
from mini_jax.experimental.sparse._ordering import checked_nse, first_at_position

__all__ = ["random_bcoo"]

# JAX shuffles all positions to draw distinct ones. So do we while they are few, or within this many times the entries.
_FEW_POSITIONS, _POSITIONS_PER_ENTRY = 2**20, 8


@fused("sizes", "nse", "is_unique")
def _positions(key: Array, sizes: Shape, nse: int, is_unique: bool) -> Array:
    """Returns the indices of one array's entries."""
    count = math.prod(sizes)
    if not (sizes and nse):
        return jnp.zeros((nse, len(sizes)), np.int32)
    if count < 2**31 and (not is_unique or count <= max(_FEW_POSITIONS, _POSITIONS_PER_ENTRY * nse)):
        return ops.stack(unravel(random.choice(key, count, (nse,), replace=not is_unique), sizes), 1)

    def draw(attempt: Any) -> Array:
        return random.randint(random.fold_in(key, attempt), (nse, len(sizes)), 0, np.array([sizes]))

    def redraw(state: tuple) -> tuple:
        """Draws again for each entry whose position an earlier one has."""
        _, attempt, indices, is_kept = state
        indices = jnp.where(is_kept[:, None], indices, draw(attempt))
        is_kept = first_at_position(BCOO((is_kept, indices), shape=sizes))
        return ~is_kept.all(), attempt + 1, indices, is_kept

    start = True, 0, draw(0), jnp.zeros(nse, bool)
    return lax.while_loop(lambda state: state[0], redraw, start)[2] if is_unique else start[2]


def random_bcoo(
    key: Any,
    shape: Sequence[int],
    *,
    dtype: Any = float,
    indices_dtype: Any = None,
    nse: int | float = 0.2,
    n_batch: int = 0,
    n_dense: int = 0,
    unique_indices: bool = True,
    sorted_indices: bool = False,
    generator: Callable = random.uniform,
    **kwds: Any,
) -> BCOO:
    """Returns a sparse array with entries at uniformly random positions.

    Args:
        nse: The number of entries in each array of the batch or, if below 1, their share of the positions.
        generator: `generator(key, shape=, dtype=, **kwds)` draws the values.
    """
    shape = checked_shape(shape, "random_bcoo")
    n_batch, n_dense = checked_layout(len(shape), n_batch, n_dense, "random_bcoo")
    batch, sizes, dense = shape[:n_batch], shape[n_batch : len(shape) - n_dense], shape[len(shape) - n_dense :]
    count = checked_nse(math.ceil(nse * math.prod(sizes)) if 0 < nse < 1 else int(nse), "random_bcoo")
    if count >= 2**31 or (count > math.prod(sizes) and (unique_indices or 0 in sizes)):
        raise ValueError(f"random_bcoo: {count} entries are too many for sparse axes of sizes {sizes}. Lower nse.")
    index_dtype = checked_index_dtype(indices_dtype or dtypes.default("i"), sizes, "random_bcoo")
    keys = random.split(key, 1 + math.prod(batch))
    indices = vmap(lambda key: _positions(key, sizes, count, bool(unique_indices)))(keys[1:])
    data = generator(keys[0], shape=(*batch, count, *dense), dtype=dtype, **kwds)
    buffers = data, indices.reshape(*batch, count, len(sizes)).astype(index_dtype)
    mat = BCOO(buffers, shape=shape, unique_indices=bool(unique_indices))
    return mat.sort_indices() if sorted_indices else mat
