"""What samplers share: checking their arguments, and uniform floats.

Samples of fewer than 32 bits are drawn and computed in float32, and rounded once at the end. A bfloat16 uniform has
only 128 values, so anything that is built from it has no tails and many ties.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import config, errors
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, broadcast_shapes, canonicalize_shape
from mini_jax._debug.keys.reuse import using_key
from mini_jax._ops.promotion import as_array
from mini_jax._sharding.shardings import NamedSharding, as_sharding, unless_meshless
from mini_jax._staged.fused import fused
from mini_jax.random._keys import as_key, key_impl, random_bits, split

__all__ = [
    "between", "check_choice", "coarse_unit", "is_minute", "off_zero", "open_unit", "prepare", "sample_dtype",
    "sample_shape", "sampler", "subkeys", "unit", "widened",
]  # fmt: skip

F = TypeVar("F", bound=Callable)


def sampler(*static: str, fuse: bool = True) -> Callable[[F], F]:
    """Decorates a sampler, which then receives one typed key, is fused, and has its result put at `out_sharding`.

    `static` names its parameters, besides `shape` and `dtype`, that are not arrays.
    """

    def decorate(fun: F) -> F:
        def placed(result: Any, out_sharding: Any) -> Any:
            if type(result) is tuple:
                return tuple(ops.place(each, out_sharding, name) for each in result)
            return ops.place(result, out_sharding, name)

        @functools.wraps(fun)
        def in_blocks(*args: Any, out_sharding: Any, **kwargs: Any) -> Array:
            return placed(fun(*args, **kwargs), out_sharding)  # Fused, each device draws only its own.

        name, as_one = fun.__name__, fused("shape", "dtype", "out_sharding", *static)
        draw, draw_blocks = (as_one(fun), as_one(in_blocks)) if fuse else (fun, in_blocks)

        @functools.wraps(fun)
        def call(key: Any, *args: Any, out_sharding: Any = None, **kwargs: Any) -> Array:
            if config.debug_key_reuse.value:
                return using_key(call, key, *args, out_sharding=out_sharding, **kwargs)
            try:
                key = as_key(name, key)
            except (TypeError, ValueError) as error:
                raise errors.located(error) from None
            if unless_meshless(out_sharding) is not None and isinstance(as_sharding(out_sharding, name), NamedSharding):
                return draw_blocks(key, *args, out_sharding=out_sharding, **kwargs)
            return placed(draw(key, *args, **kwargs), out_sharding)

        return cast(F, call)

    return decorate


def sample_dtype(caller: str, dtype: Any, kinds: str = dtypes.FLOAT, error: type[Exception] = ValueError) -> Any:
    """Returns the dtype that was asked for, or the default of the first of `kinds`."""
    dtype = dtypes.default(kinds[0]) if dtype is None else dtypes.requested(dtype, caller)
    if dtypes.kind(dtype) not in kinds:
        raise error(f"{caller} draws {dtypes.describe_kinds(kinds)} values, so its dtype cannot be {dtype}.")
    return dtype


def check_choice(caller: str, name: str, value: Any, *choices: Any) -> None:
    """Raises unless an option has one of the given values."""
    if value not in choices:
        raise ValueError(f"{caller}: {name} is one of {', '.join(map(repr, choices))}, not {value!r}.")


def sample_shape(caller: str, shape: Any, *parameter_shapes: Shape) -> Shape:
    """Returns the shape that was asked for, to which the parameters must broadcast, or else their joint shape."""
    joint = broadcast_shapes(parameter_shapes, caller)
    if shape is None:
        return joint
    shape = canonicalize_shape(shape, caller)
    if len(joint) > len(shape) or any(dim != 1 and dim != size for dim, size in zip(joint[::-1], shape[::-1])):
        raise ValueError(
            f"{caller}: parameters of shape {joint} do not broadcast to shape={shape}. "
            "That is the shape of the whole result, so it must end with the parameters' own."
        )
    return shape


def real_parameter(caller: str, name: str, value: Any) -> Array:
    value = as_array(value, caller)
    if value.aval.kind not in dtypes.BOOL + dtypes.REAL:
        raise TypeError(f"{caller}: {name} must be real, not {value.aval}.")
    return value


def aligned(x: Array, ndim: int) -> Array:
    """Returns a parameter as a scalar or with `ndim` axes, either of which combines with a sample in any mode."""
    return ops.expand_dims(x, range(ndim - x.ndim)) if x.ndim else x


def widened(x: Array) -> Array:
    """Returns floats of fewer than 32 bits as float32, and anything else as it is."""
    return ops.convert(x, ops.accumulator(x.dtype), x.weak_type)


def is_minute(x: Array) -> Array:
    """Whether a positive parameter is so small that a sample to the power `1 / x` is 0 or infinite, with no slope."""
    return (x > 0) & (x < _minute(x))


def off_zero(x: Array) -> Array:
    """Raises a minute parameter to a constant that gives the same samples, and whose reciprocal has a finite slope."""
    return ops.select(is_minute(x), _minute(x), x)


def _minute(x: Array) -> float:
    return float(dtypes.finfo(x.dtype).tiny) ** (1 / 3)


def prepare(caller: str, shape: Any, dtype: Any, **parameters: Any) -> tuple[Any, ...]:
    """Returns the shape and float dtype of a sample, and then its parameters, aligned and in at least 32 bits."""
    dtype = sample_dtype(caller, dtype)
    values = [real_parameter(caller, name, value) for name, value in parameters.items()]
    shape = sample_shape(caller, shape, *[value.shape for value in values])
    return shape, dtype, *[aligned(ops.convert(value, ops.accumulator(dtype)), len(shape)) for value in values]


def subkeys(key: Array, count: int = 2) -> list[Array]:
    keys = split(key, count)
    return [ops.index_axis(keys, i) for i in range(count)]


def _bits_drawn(dtype: Any) -> int:
    if dtypes.bits(dtype) < 8:
        raise TypeError(f"Random floats need a dtype of at least 8 bits, not {dtype}.")
    return 8 if dtypes.finfo(dtype).nmant < 8 else dtypes.bits(dtype)


def _as_fraction(words: Array, dtype: Any) -> Array:
    """Takes the leading bits of words as the fraction of a number from [1, 2), and subtracts 1."""
    unsigned, drawn = dtypes.integer(dtypes.bits(dtype), signed=False), dtypes.bits(words.dtype)
    fraction = ops.shift_right_logical(ops.convert(words, unsigned), drawn - dtypes.finfo(dtype).nmant)
    one = ops.scalar(np.ones((), dtype).view(unsigned), unsigned)
    return ops.sub(ops.bitcast(ops.or_(fraction, one), dtype), 1)


def coarse_unit(key: Array, shape: Shape, dtype: Any) -> Array:
    """Returns uniform floats from [0, 1) in `dtype`, which are multiples of its epsilon."""
    return _as_fraction(random_bits(key, _bits_drawn(dtype), shape), dtype)


def unit(key: Array, shape: Shape, dtype: Any) -> Array:
    """Returns uniform floats from [0, 1), in at least 32 bits, whose leading digits are those of `coarse_unit`."""
    drawn, impl = _bits_drawn(dtype), key_impl(key)
    if drawn >= 32:
        return coarse_unit(key, shape, dtype)
    if impl in ("rbg", "unsafe_rbg") or (impl == "threefry2x32" and not config.threefry_partitionable.value):
        leading = ops.convert(random_bits(key, drawn, shape), dtypes.uint32)
        rest = random_bits(subkeys(key)[1], 32, shape)
    else:  # The narrow draw of any other generator is the low end of its wide one.
        leading = rest = random_bits(key, 32, shape)
    words = ops.or_(ops.shift_left(leading, 32 - drawn), ops.shift_right_logical(rest, drawn))
    return _as_fraction(words, dtypes.float32)


def open_unit(key: Array, shape: Shape, dtype: Any) -> Array:
    """`unit`, with 0 moved to the middle of the interval that it stands for, so that its logarithm is typical."""
    return ops.max(unit(key, shape, dtype), float(dtypes.finfo(ops.accumulator(dtype)).eps) / 2)


def between(u: Array, low: Any, high: Any) -> Array:
    """Maps `unit`'s floats to the interval from `low` to `high`, which are arrays or Python floats."""
    if not isinstance(low, Array):
        low, width = ops.scalar(low, u.dtype), ops.scalar(high - low, u.dtype)
    else:
        width = ops.sub(high, low)
    return ops.multiply_add(u, width, low) if dtypes.bits(u.dtype) >= 32 else ops.add(ops.mul(u, width), low)
