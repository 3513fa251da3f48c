"""Sources of random bits: the Threefry and Philox block ciphers, and XLA's own generators.

The ciphers are those of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types, trailing
from mini_jax._core.types import Shape, ShapedArray, broadcast_shapes
from mini_jax._ops.families import Dims, Elementwise, all_to_front

__all__ = [
    "multiply_add", "philox2x32_p", "philox4x32_p", "rng_bit_generator_p", "rng_uniform_p", "threefry2x32_p",
    "threefry4x32_p",
]  # fmt: skip

_UINT64 = np.dtype("uint64")
# Up to this many blocks, one long Python integer is quicker than NumPy.
_MOST_PACKED = 128


class _Words(NamedTuple):
    """Arithmetic modulo 2³² on one representation of an array of words, so that each cipher is written once."""

    constant: Callable[[int], Any]
    add: Callable[[Any, Any], Any]
    xor: Callable[[Any, Any], Any]
    rotate: Callable[[Any, int], Any]
    multiply: Callable[[Any, int], tuple[Any, Any]]  # Gives the high and the low word.


def _staged_product(x: Array, factor: int) -> tuple[Array, Array]:
    product = ops.mul(ops.convert(x, _UINT64), factor)
    return ops.convert(ops.shift_right_logical(product, 32), x.dtype), ops.convert(product, x.dtype)


_STAGED = _Words(
    lambda value: ops.scalar(value, dtypes.uint32),
    lambda x, y: ops.add(x, y),
    lambda x, y: ops.xor(x, y),
    lambda x, by: ops.or_(ops.shift_left(x, by), ops.shift_right_logical(x, 32 - by)),
    _staged_product,
)
_NUMPY = _Words(
    np.uint32,
    np.add,
    np.bitwise_xor,
    lambda x, by: (x << by) | (x >> (32 - by)),
    lambda x, factor: (((x.astype(_UINT64) * factor) >> 32).astype(x.dtype), x * factor),
)


@functools.cache
def _packed(count: int) -> _Words:
    """Words that lie 64 bits apart in one Python integer. The gaps catch what overflows, and are then cleared."""
    ones = sum(1 << (64 * lane) for lane in range(count))
    mask = ones * 0xFFFFFFFF
    return _Words(
        lambda value: value * ones,
        lambda x, y: (x + y) & mask,
        operator.xor,
        lambda x, by: (x << by | x >> (32 - by)) & mask,
        lambda x, factor: ((x * factor >> 32) & mask, x * factor & mask),
    )


def _threefry(rotations: Sequence[Sequence[int]], words: _Words, *operands: Any) -> list[Any]:
    """Twenty rounds of Threefry. `rotations` has, for each of eight rounds, a distance for each pair of words."""
    constant, add, xor, rotate, _ = words
    width = len(operands) // 2
    schedule = [*operands[:width], functools.reduce(xor, operands[:width], constant(0x1BD11BDA))]
    x = list(map(add, operands[width:], schedule))
    for step in range(20):
        for pair, distance in enumerate(rotations[step % 8]):
            i, j = 2 * pair, (2 * (pair + step) + 1) % width
            x[i] = add(x[i], x[j])
            x[j] = xor(rotate(x[j], distance), x[i])
        if step % 4 == 3:
            injection = step // 4 + 1
            subkey = [schedule[(injection + i) % (width + 1)] for i in range(width)]
            subkey[-1] = add(subkey[-1], constant(injection))
            x = list(map(add, x, subkey))
    return x


def _philox(multipliers: Sequence[int], words: _Words, *operands: Any) -> list[Any]:
    """Ten rounds of Philox, with a multiplier and a word of the key for each pair of words."""
    constant, add, xor, _, multiply = words
    key, x = operands[: len(multipliers)], list(operands[len(multipliers) :])
    for _round in range(10):
        products = list(map(multiply, x[::2], multipliers))[::-1]
        x = [word for (high, low), odd, k in zip(products, x[1::2], key) for word in (xor(xor(high, odd), k), low)]
        key = tuple(map(add, key, map(constant, (0x9E3779B9, 0xBB67AE85))))
    return x


class _Cipher(Op):
    """Encrypts blocks of `width` words. The operands, which broadcast, are the key's words and then the block's."""

    multiple_results = True

    def __init__(self, name: str, key_width: int, width: int, rounds: Callable[..., list[Any]]) -> None:
        super().__init__(name)
        self.key_width, self.width, self.rounds = key_width, width, rounds

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return trailing(avals[position], out)

    def infer(self, *avals: ShapedArray) -> list[ShapedArray]:
        if len(avals) != self.key_width + self.width or any(aval.dtype != dtypes.uint32 for aval in avals):
            raise TypeError(
                f"{self.name} takes {self.key_width + self.width} uint32 arrays, not {', '.join(map(str, avals))}."
            )
        return [ShapedArray(broadcast_shapes([aval.shape for aval in avals], self.name), dtypes.uint32)] * self.width

    def expand(self, *operands: Array) -> list[Array]:
        # Unrolled, the rounds become one pass over memory.
        return self.rounds(_STAGED, *operands)

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable:
        shape, count = out[0].shape, out[0].size
        if count > _MOST_PACKED:
            return functools.partial(self.rounds, _NUMPY)
        words = _packed(count)

        def pack(x: np.ndarray) -> int:
            if not x.ndim:
                return words.constant(x.item())
            lanes = np.empty(shape, "<u8")
            lanes[...] = x
            return int.from_bytes(lanes.tobytes(), "little")

        return lambda *operands: [
            np.ndarray(shape, "<u8", x.to_bytes(8 * count, "little")) for x in self.rounds(words, *map(pack, operands))
        ]

    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, list[int]]:
        outputs, dim = Elementwise.batch(self, args, dims)  # type: ignore[arg-type]
        return outputs, [dim] * self.width


_ROTATIONS_OF_TWO = [(13,), (15,), (26,), (6,), (17,), (29,), (16,), (24,)]
_ROTATIONS_OF_FOUR = [(10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)]
threefry2x32_p = _Cipher("threefry2x32", 2, 2, functools.partial(_threefry, _ROTATIONS_OF_TWO))
threefry4x32_p = _Cipher("threefry4x32", 4, 4, functools.partial(_threefry, _ROTATIONS_OF_FOUR))
philox2x32_p = _Cipher("philox2x32", 1, 2, functools.partial(_philox, [0xD256D193]))
philox4x32_p = _Cipher("philox4x32", 2, 4, functools.partial(_philox, [0xD2511F53, 0xCD9E8D57]))


class _RngBitGenerator(Op):
    multiple_results = True

    def infer(self, state: ShapedArray, *, shape: Shape, dtype: Any, algorithm: str) -> list[ShapedArray]:
        if state.kind != "u" or (state.shape, state.dtype.itemsize) not in (((4,), 4), ((2,), 8)):
            raise TypeError(f"rng_bit_generator: the key must be uint32[4] or uint64[2], not {state}.")
        if dtypes.kind(dtype) != "u" or dtypes.bits(dtype) < 8:
            raise TypeError(f"rng_bit_generator makes unsigned integers of 8 to 64 bits, not {dtype}.")
        return [state, ShapedArray(shape, dtype)]

    def legalize(self, out: Any, state: Array, *, shape: Shape, dtype: Any, algorithm: str) -> list[Array]:
        wide = state if state.dtype == _UINT64 else ops.bitcast(ops.reshape(state, (2, 2)), _UINT64)
        kind = f"#stablehlo<rng_algorithm {algorithm}>"
        wide, bits = ops.stablehlo("rng_bit_generator", [wide], [wide.aval, out[1]], rng_algorithm=kind)
        return [ops.reshape(ops.bitcast(wide, state.dtype), state.shape), bits]

    def batch(self, args: Sequence[Any], dims: Dims, *, shape: Shape, **params: Any) -> tuple[Any, list[int]]:
        # XLA's generator has no batched form, so, as in JAX, the first key draws for the whole batch.
        (states,) = all_to_front(args, dims)
        size = states.shape[0]
        if size == 0:
            return [states, ops.full((0, *shape), 0, params["dtype"])], [0, 0]
        first, bits = self.bind(ops.index_axis(states, 0), shape=(size, *shape), **params)
        return [ops.concatenate([ops.expand_dims(first, [0]), ops.slice_axis(states, 1, size)]), bits], [0, 0]


class _RngUniform(Op):
    is_deterministic = False

    def infer(self, low: ShapedArray, high: ShapedArray, *, shape: Shape) -> ShapedArray:
        if low.ndim or high.ndim or low.dtype != high.dtype:
            raise ValueError(f"rng_uniform: the bounds must be scalars of one dtype, but are {low} and {high}.")
        self.require(dtypes.REAL, low)
        return ShapedArray(shape, low.dtype, low.weak_type and high.weak_type)

    def lower(self, emit: Emitter, out: ShapedArray, low: Value, high: Value, *, shape: Shape) -> Value:
        operands = [low, high, emit.constant(shape, dtypes.int64)]
        return emit.op("stablehlo.rng", operands, out, {"rng_distribution": "#stablehlo<rng_distribution UNIFORM>"})

    def batch(self, args: Sequence[Any], dims: Dims, *, shape: Shape) -> tuple[Any, int]:
        low, high = (ops.reshape(x, x.shape + (1,) * len(shape)) for x in all_to_front(args, dims))
        whole, width = (low.shape[0], *shape), ops.sub(high, low)
        top = 1 if low.aval.kind == "f" else dtypes.extreme(low.dtype, True)
        draws = self.bind(ops.full_like(low, 0, ()), ops.full_like(low, top, ()), shape=whole)
        return ops.add(low, ops.mul(draws, width) if low.aval.kind == "f" else ops.rem(draws, width)), 0


rng_bit_generator_p, rng_uniform_p = _RngBitGenerator("rng_bit_generator"), _RngUniform("rng_uniform")

# `x * y + z`. XLA rounds that once, so the host does too, and a uniform sample is the same with and without `jit`.
multiply_add = Elementwise(
    "multiply_add",
    dtypes.FLOAT,
    expand=lambda x, y, z: ops.add(ops.mul(x, y), z),
    host=lambda x, y, z: x.astype(np.longdouble if x.itemsize == 8 else np.float64) * y + z,
    partials=[lambda t, x, y, z, out: ops.mul(t, y), lambda t, x, y, z, out: ops.mul(x, t), lambda t, x, y, z, out: t],
)
