"""The generators behind keys: how each turns a seed into a key, and a key into more keys or into bits.

Here a key is its raw uint32 words. Which counter yields which bits follows JAX, so that seeds give the same numbers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import uint32
from mini_jax._core.types import Shape, reaches

__all__ = ["GENERATORS", "Generator", "bit_streams"]

_UINT64 = dtypes.integer(64, signed=False)


class Generator(NamedTuple):
    """A family of keys. Its functions take and return one raw key of `key_shape`."""

    key_shape: tuple[int, ...]
    seed: Callable[[Array], Array]
    split: Callable[[Array, Shape], Array]
    random_bits: Callable[[Array, int, Shape], Array]  # Takes the key, the bits in each element, and their shape.
    fold_in: Callable[[Array, Array], Array]
    name: str = "<unnamed>"
    tag: str = "?"

    def __str__(self) -> str:
        return self.tag


def _zero() -> Array:
    return ops.scalar(0, uint32)


def _halves(x: Array) -> list[Array]:
    """Returns the high and the low word of integers."""
    high = ops.convert(ops.shift_right_logical(x, 32), uint32) if dtypes.bits(x.dtype) == 64 else _zero()
    return [high, ops.convert(x, uint32)]


def _joined(high: Array, low: Array) -> Array:
    return ops.or_(ops.shift_left(ops.convert(high, _UINT64), 32), ops.convert(low, _UINT64))


def _positions(shape: Shape) -> list[Array]:
    """Returns the two words of each element's row-major position, built by axis so that each shard makes its own."""
    size = math.prod(shape)
    dtype = _UINT64 if isinstance(size, int) and size >= 2**32 else uint32
    position = ops.iota(dtype, shape, 0) if shape else _zero()
    for axis in range(1, len(shape)):
        position = ops.add(ops.mul(position, shape[axis]), ops.iota(dtype, shape, axis))
    return _halves(position)


def _encrypt(cipher: Any, key: Array, block: Sequence[Array]) -> list[Array]:
    """Encrypts a block, which is filled up with zeros in front."""
    words = [ops.index_axis(key, i) for i in range(cipher.key_width)]
    return cipher.bind(*words, *[_zero()] * (cipher.width - len(block)), *block)


def _derive(cipher: Any, key: Array, block: Sequence[Array]) -> Array:
    """Returns a new key for each block."""
    words = _encrypt(cipher, key, block)[: cipher.key_width]
    return ops.stack(words, words[0].ndim)


def _counter_mode(cipher: Any, tag: str, seed: Callable, to_64_bits: Callable) -> Generator:
    """Returns the generator in which each element, and each new key, is its own position, encrypted."""

    def random_bits(key: Array, width: int, shape: Shape) -> Array:
        words = _encrypt(cipher, key, _positions(shape) + [_zero()] * (cipher.width - 2))
        if width == 64:
            return _joined(*to_64_bits(words))
        return ops.convert(functools.reduce(ops.xor, words), dtypes.integer(width, signed=False))

    return Generator(
        (cipher.key_width,),
        seed,
        lambda key, shape: _derive(cipher, key, _positions(shape)),
        random_bits,
        lambda key, data: _derive(cipher, key, [data]),
        cipher.name,
        tag,
    )


def _encrypted_seed(cipher: Any, first: int) -> Callable[[Array], Array]:
    """Returns the seeding that encrypts zeros, but for the seed's words at `first` among the cipher's operands."""

    def seed(value: Array) -> Array:
        operands = [_zero()] * (cipher.key_width + cipher.width)
        operands[first : first + 2] = _halves(value)
        return ops.stack(cipher.bind(*operands)[: cipher.key_width])

    return seed


# Threefry, and the stream that it gives when `jax_threefry_partitionable` is off.

_PARTITIONABLE = _counter_mode(ops.threefry2x32_p, "fry", lambda seed: ops.stack(_halves(seed)), lambda words: words)


def _sequential_words(key: Array, count: int) -> Array:
    """Encrypts the numbers below `count`, pairing those of the first half with those of the second."""
    if reaches(count, longest := 2**32 - 1):
        keys = _threefry_split(key, (count // longest + 1,))
        sizes = [longest] * (count // longest) + [count % longest]
        return ops.concatenate([_sequential_run(ops.index_axis(keys, i), size) for i, size in enumerate(sizes)])
    return _sequential_run(key, count)


def _sequential_run(key: Array, count: int) -> Array:
    half = (count + 1) // 2
    first = ops.iota(uint32, (half,))
    second = ops.add(first, half)
    second = ops.select(ops.lt(second, count), second, 0)
    return ops.slice_axis(ops.concatenate(_encrypt(ops.threefry2x32_p, key, [first, second])), 0, count)


def _threefry_split(key: Array, shape: Shape) -> Array:
    if config.threefry_partitionable.value:
        return _PARTITIONABLE.split(key, shape)
    return ops.reshape(_sequential_run(key, 2 * math.prod(shape)), (*shape, 2))


def _threefry_bits(key: Array, width: int, shape: Shape) -> Array:
    if config.threefry_partitionable.value:
        return _PARTITIONABLE.random_bits(key, width, shape)
    size = math.prod(shape)
    words = _sequential_words(key, (size * width + 31) // 32)
    if width == 64:
        return ops.reshape(_joined(*ops.split(words, [size, size])), shape)
    pieces = ops.bitcast(words, dtypes.integer(width, signed=False))
    return ops.reshape(ops.slice_axis(ops.reshape(pieces, (pieces.size,)), 0, size), shape)


_THREEFRY = _PARTITIONABLE._replace(split=_threefry_split, random_bits=_threefry_bits)


# XLA's bit generator. A key of "rbg" is two Threefry keys; "unsafe_rbg" derives keys with XLA's generator too.


def _rbg_seed(seed: Array) -> Array:
    return ops.stack(_halves(seed) * 2)


def _rbg_bits(key: Array, width: int, shape: Shape) -> Array:
    return lax.rng_bit_generator(key, shape, dtypes.integer(width, signed=False))[1]


def _on_both_halves(derive: Callable) -> Callable:
    def both(key: Array, argument: Any) -> Array:
        halves = [derive(half, argument) for half in ops.split(key, [2, 2])]
        return ops.concatenate(halves, halves[0].ndim - 1)

    return both


def _unsafe_split(key: Array, shape: Shape) -> Array:
    rows = 10 * math.prod(shape)
    return ops.reshape(ops.slice_axis(_rbg_bits(key, 32, (rows, 4)), 0, rows, stride=10), (*shape, 4))


def _unsafe_fold_in(key: Array, data: Array) -> Array:
    return ops.xor(key, ops.index_axis(_rbg_bits(_rbg_seed(data), 32, (10, 4)), 9))


_RBG = Generator(
    (4,), _rbg_seed, _on_both_halves(_THREEFRY.split), _rbg_bits, _on_both_halves(_THREEFRY.fold_in), "rbg", "rbg"
)

GENERATORS = {
    generator.name: generator
    for generator in (
        _THREEFRY,
        _RBG,
        _RBG._replace(split=_unsafe_split, fold_in=_unsafe_fold_in, name="unsafe_rbg", tag="urbg"),
        _counter_mode(
            ops.threefry4x32_p,
            "fry4",
            _encrypted_seed(ops.threefry4x32_p, 0),
            lambda words: map(ops.xor, words[:2], words[2:]),
        ),
        _counter_mode(ops.philox2x32_p, "phx2", _encrypted_seed(ops.philox2x32_p, 1), lambda words: words),
        _counter_mode(ops.philox4x32_p, "phx4", _encrypted_seed(ops.philox4x32_p, 2), lambda words: words[:2]),
    )
}


_CIPHERS = {each.name: each for each in (ops.threefry2x32_p, ops.threefry4x32_p, ops.philox2x32_p, ops.philox4x32_p)}


def bit_streams(generator: Generator, key: Array, width: int, shape: Shape, count: int) -> list[Array]:
    """Returns independent arrays of bits. A cipher gives as many as its block holds; more take further keys."""
    is_sequential = generator is _THREEFRY and not config.threefry_partitionable.value
    cipher: Any = _CIPHERS.get(generator.name) if generator in GENERATORS.values() and not is_sequential else None
    words_each = 2 if width == 64 else 1
    at_once = 1 if cipher is None else cipher.width // words_each
    if count == 1:
        return [generator.random_bits(key, width, shape)]
    if count > at_once:
        keys = ops.unstack(generator.split(key, (count // at_once,)))
        return [stream for each in keys for stream in bit_streams(generator, each, width, shape, at_once)]
    block = _encrypt(cipher, key, _positions(shape) + [_zero()] * (cipher.width - 2))
    step = cipher.width // (count * words_each)
    words = [functools.reduce(ops.xor, block[i : i + step]) for i in range(0, cipher.width, step)]
    if width == 64:
        return list(map(_joined, words[::2], words[1::2]))
    return [ops.convert(word, dtypes.integer(width, signed=False)) for word in words]
