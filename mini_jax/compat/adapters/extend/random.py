"""Random generators of one's own, and the built-in ones to build them from."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from mini_jax import _ops
from mini_jax import numpy as _jnp
from mini_jax._ops import threefry2x32_p
from mini_jax._transforms.vmap import vmap as _vmap
from mini_jax.random import _keys
from mini_jax.random._generators import GENERATORS as _GENERATORS
from mini_jax.random._generators import Generator as _Generator

threefry_prng_impl, rbg_prng_impl, unsafe_rbg_prng_impl = map(_GENERATORS.get, ("threefry2x32", "rbg", "unsafe_rbg"))


def define_prng_impl(
    *,
    key_shape: tuple[int, ...],
    seed: _Callable,
    split: _Callable,
    random_bits: _Callable,
    fold_in: _Callable,
    name: str = "<unnamed>",
    tag: str = "?",
) -> _Any:
    """Returns a generator, for the `impl` of `random.key`. A key of it is a uint32 array of `key_shape`.

    Its functions are `seed(integer)`, `split(key, shape)`, `random_bits(key, bit_width, shape)` and
    `fold_in(key, integer)`. Its keys' dtype prints as `key<tag>`.
    """
    return _Generator(tuple(key_shape), seed, split, random_bits, fold_in, name, tag)


def seed_with_impl(impl: _Any, seed: _Any) -> _Any:
    """Returns a generator's key for one seed."""
    return _keys.key(seed, impl=impl)


def random_seed(seeds: _Any, impl: _Any) -> _Any:
    """Returns a generator's key for each seed of an array."""
    return _vmap(lambda row: random_seed(row, impl))(seeds) if _jnp.ndim(seeds) else seed_with_impl(impl, seeds)


def threefry_2x32(keypair: _Any, count: _Any) -> _Any:
    """Returns the uint32 array `count` encrypted with two uint32 words. Its two halves make the blocks."""
    (first, second), count = _jnp.asarray(keypair), _jnp.asarray(count)
    if not first.dtype == count.dtype == _jnp.uint32:
        raise TypeError(f"threefry_2x32 takes uint32 arrays, not {first.dtype} and {count.dtype}.")
    halves = _jnp.pad(count.ravel(), (0, count.size % 2)).reshape(2, (count.size + 1) // 2)
    return _ops.concatenate(threefry2x32_p.bind(first, second, *halves))[: count.size].reshape(count.shape)
