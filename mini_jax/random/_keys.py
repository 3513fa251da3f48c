"""Keys: their dtype, making them from seeds and from each other, and their raw form."""

import functools
from collections.abc import Sequence
from typing import Any, NewType

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import config, errors
from mini_jax._core import dtypes
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.types import Shape, canonicalize_shape
from mini_jax._core.typing import ArrayLike
from mini_jax._debug.keys.reuse import using_key
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.random._generators import GENERATORS, Generator, bit_streams

__all__ = ["Key", "PRNGKey", "clone", "fold_in", "key", "key_data", "key_dtype", "key_impl", "split", "wrap_key_data"]

Key = NewType("Key", Array)  # For annotations.


class KeyType(dtypes.ExtendedDType):
    """The dtype of one generator's keys. There is one instance for each generator."""

    type = dtypes.prng_key
    storage_dtype = dtypes.uint32

    def __init__(self, generator: Generator) -> None:
        self._impl, self.name, self.storage_shape = generator, f"key<{generator.tag}>", generator.key_shape

    @property
    def spec(self) -> Any:
        """What `key_dtype` takes to give this dtype."""
        return self._impl.name if GENERATORS.get(self._impl.name) == self._impl else self._impl

    def __reduce__(self) -> tuple:
        return key_dtype, (self.spec,)


_key_type = functools.cache(KeyType)


def key_dtype(impl_spec: Any = None) -> Any:
    """Returns the dtype of a generator's keys, by default that of `jax_default_prng_impl`.

    The generators are "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg" and "unsafe_rbg".
    """
    spec = config.default_prng_impl.value if impl_spec is None else impl_spec
    if isinstance(spec, KeyType):
        return spec
    if isinstance(spec, Generator):
        return _key_type(spec)
    if isinstance(spec, str) and spec in GENERATORS:
        return _key_type(GENERATORS[spec])
    raise (ValueError if isinstance(spec, str) else TypeError)(
        f"{spec!r} names no random generator. Give a key's dtype, or one of {', '.join(map(repr, GENERATORS))}."
    )


key_dtype.__module__ = "mini_jax.random"  # Pickled keys name it, so they must not depend on this file's name.


def _chosen_dtype(caller: str, impl: Any, dtype: Any) -> KeyType:
    if impl is not None and dtype is not None:
        raise ValueError(f"{caller}: impl and dtype both choose the generator, so give only one of them.")
    return key_dtype(dtype if impl is None else impl)


def is_typed(x: Any) -> bool:
    return isinstance(x, Array) and isinstance(x.aval.dtype, KeyType)


def _wrapped(caller: str, raw: Any, dtype: KeyType) -> Array:
    if not is_array_like(raw):
        raise TypeError(f"{caller} needs a key from random.key(seed), not {raw!r:.60}.")
    aval = (raw := to_array(raw, f"{caller}: the key")).aval
    if aval.dtype == dtypes.uint32 and aval.shape[aval.ndim - len(dtype.storage_shape) :] == dtype.storage_shape:
        return ops.from_storage(raw, dtype)
    if not aval.ndim and aval.kind in dtypes.INTEGER:
        raise TypeError(f"{caller} needs a key, not an integer. Make a key from a seed with random.key(seed).")
    raise TypeError(
        f"{caller} needs a key from random.key(seed), or the uint32{list(dtype.storage_shape)} data of a "
        f"{dtype._impl.name} key, but got {aval}."
    )


def as_keys(caller: str, keys: Any) -> Array:
    """Returns typed or raw keys of any shape as typed ones."""
    if is_typed(keys):
        return keys
    keys = _wrapped(caller, keys, key_dtype())
    if (mode := config.legacy_prng_key.value) != "allow":
        message = f"{caller} was given a raw uint32 key, and jax_legacy_prng_key is {mode!r}. Use random.key(seed)."
        if mode == "error":
            raise ValueError(message)
        errors.warn(message)
    return keys


def as_key(caller: str, key: Any) -> Array:
    """Returns one typed or raw key as a typed one."""
    key = as_keys(caller, key)
    if key.aval.ndim:
        raise ValueError(
            f"{caller} takes a single key, but got an array of keys of shape {key.shape}. "
            "Pick one, as in keys[0], or map over them with vmap."
        )
    return key


def _scalar_argument(caller: str, name: str, value: Any) -> Array:
    value = as_array(value, caller)
    if value.aval.kind not in dtypes.BOOL + dtypes.REAL or value.ndim:
        advice = " For many keys, map over it with vmap." if value.ndim else ""
        raise TypeError(f"{caller}: the {name} must be one integer, not {value.aval}.{advice}")
    return value


@fused("dtype")
def _seeded(seed: Array, dtype: KeyType) -> Array:
    if offset := config.random_seed_offset.value:
        seed = ops.add(seed, offset)
    return ops.from_storage(to_array(dtype._impl.seed(seed)), dtype)


def _new_key(caller: str, seed: Any, dtype: KeyType) -> Array:
    if isinstance(seed, int):
        if not -(2**63) <= seed < 2**63:
            raise OverflowError(f"{caller}: the seed {seed} does not fit in a signed 64-bit integer.")
        seed = np.int64(seed)
    if isinstance(seed, np.integer):  # Only its low bits are promised to count, so losing the others is no mistake.
        seed = seed.astype(dtypes.narrow(seed.dtype))
    seed = _scalar_argument(caller, "seed", seed)
    if seed.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"{caller}: the seed must be an integer, not {seed.aval}.")
    return _seeded(seed, dtype)


def key(seed: int | ArrayLike, *, impl: Any = None, dtype: Any = None) -> Array:
    """Returns the key for an integer seed, as a 0-d array. Unless x64 is enabled, only the seed's low 32 bits count.

    `impl` or `dtype` chooses the generator; see `key_dtype`.
    """
    return _new_key("key", seed, _chosen_dtype("key", impl, dtype))


def PRNGKey(seed: int | ArrayLike, *, impl: Any = None) -> Array:
    """Returns `key(seed)` in its raw form, a uint32 array. Functions take that for a key of the default generator."""
    return ops.to_storage(_new_key("PRNGKey", seed, key_dtype(impl)))


def _derived(raw: Any, dtype: KeyType, typed: bool) -> Array:
    # Without the barrier, XLA copies a key's whole derivation into each of its users, and runs it for every element.
    (raw,) = ops.optimization_barrier([to_array(raw)])
    return ops.from_storage(raw, dtype) if typed else raw


@fused("shape", "typed")
def _split(key: Array, shape: Any, typed: bool) -> Array:
    return _derived(key.dtype._impl.split(ops.to_storage(key), canonicalize_shape(shape, "split")), key.dtype, typed)


def split(key: ArrayLike, num: int | Sequence[int] = 2) -> Array:
    """Returns `num` independent keys, or an array of keys of that shape. They are raw if `key` is."""
    if config.debug_key_reuse.value:
        return using_key(split, key, num)
    return _split(as_key("split", key), num, is_typed(key))


@fused("typed")
def _fold_in(key: Array, data: Array, typed: bool) -> Array:
    return _derived(key.dtype._impl.fold_in(ops.to_storage(key), ops.convert(data, dtypes.uint32)), key.dtype, typed)


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """Returns a new key, different for each 32-bit integer `data`. It is raw if `key` is."""
    if isinstance(data, int):
        if not 0 <= data < 2**32:
            raise OverflowError(f"fold_in: the data must be from 0 to 2**32 - 1, not {data}.")
        data = ops.scalar(data, dtypes.uint32)
    return _fold_in(as_key("fold_in", key), _scalar_argument("fold_in", "data", data), is_typed(key))


def random_bits(key: Array, width: int, shape: Shape) -> Array:
    """Returns unsigned integers of `width` bits from one typed key."""
    return to_array(key.dtype._impl.random_bits(ops.to_storage(key), width, shape))


def random_streams(key: Array, width: int, shape: Shape, count: int) -> list[Array]:
    """Returns `count` independent results of `random_bits` from one key."""
    return list(map(to_array, bit_streams(key.dtype._impl, ops.to_storage(key), width, shape, count)))


def key_data(keys: ArrayLike) -> Array:
    """Returns the uint32 words of keys, along a new last axis."""
    return ops.to_storage(as_keys("key_data", keys))


def wrap_key_data(key_bits_array: ArrayLike, *, impl: Any = None, dtype: Any = None) -> Array:
    """Returns the keys whose `key_data` is given, for the generator that `impl` or `dtype` chooses."""
    return _wrapped("wrap_key_data", key_bits_array, _chosen_dtype("wrap_key_data", impl, dtype))


def key_impl(keys: ArrayLike) -> Any:
    """Returns the name of the keys' generator."""
    return as_keys("key_impl", keys).dtype.spec


def clone(key: ArrayLike) -> Array:
    """Returns an equal key, which `debug_key_reuse` takes for a new one. It marks a second use as meant."""
    key = as_array(key, "clone")
    return ops.from_storage(ops.copy(ops.to_storage(key)), key.dtype) if is_typed(key) else ops.copy(key)
