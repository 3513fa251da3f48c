"""XLA's own random number generators. `mini_jax.random` is the usual way to draw samples."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_shape
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.families import with_scalars_adopted
from mini_jax._ops.promotion import as_array
from mini_jax._ops.random_bits import rng_bit_generator_p, rng_uniform_p

__all__ = ["RandomAlgorithm", "rng_bit_generator", "rng_bit_generator_p", "rng_uniform", "rng_uniform_p"]


class RandomAlgorithm(enum.IntEnum):
    """The generators that `rng_bit_generator` offers. The default is whichever suits the platform."""

    RNG_DEFAULT = 0
    RNG_THREE_FRY = 1
    RNG_PHILOX = 2

    def __str__(self) -> str:
        return self.name


def rng_bit_generator(
    key: ArrayLike,
    shape: Sequence[int],
    dtype: DTypeLike = np.uint32,
    algorithm: RandomAlgorithm = RandomAlgorithm.RNG_DEFAULT,
    *,
    out_sharding: Any = None,
) -> tuple[Array, Array]:
    """Returns the next key and random unsigned integers, from a raw `uint32[4]` or `uint64[2]` key.

    The bits may differ between platforms. Under `vmap`, the first key draws for the whole batch.
    """
    key, bits = rng_bit_generator_p.bind(
        as_array(key, "rng_bit_generator"),
        shape=canonicalize_shape(shape, "rng_bit_generator"),
        dtype=dtypes.requested(dtype, "rng_bit_generator"),
        algorithm=RandomAlgorithm(algorithm).name.removeprefix("RNG_"),
    )
    return key, ops.place(bits, out_sharding, "rng_bit_generator")


def rng_uniform(a: ArrayLike, b: ArrayLike, shape: Sequence[int]) -> Array:
    """Returns uniform samples from `[a, b)`, drawn from XLA's hidden state, so that they cannot be reproduced."""
    bounds = with_scalars_adopted([a, b], "rng_uniform")
    return rng_uniform_p.bind(*bounds, shape=canonicalize_shape(shape, "rng_uniform"))
