"""Initializers: functions `(key, shape, dtype=None, out_sharding=None)` that return a parameter's first value.

`zeros` and `ones` are initializers; the other functions here return one, whose default dtype is their `dtype`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax import random
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, canonicalize_axes, canonicalize_axis, canonicalize_shape, without
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._sharding.shardings import NamedSharding, as_sharding, unless_meshless
from mini_jax._staged.fused import fused

__all__ = [
    "Initializer", "constant", "delta_orthogonal", "glorot_normal", "glorot_uniform", "he_normal", "he_uniform",
    "kaiming_normal", "kaiming_uniform", "lecun_normal", "lecun_uniform", "normal", "ones", "orthogonal",
    "truncated_normal", "uniform", "variance_scaling", "xavier_normal", "xavier_uniform", "zeros",
]  # fmt: skip

Axis = int | Sequence[int]


@runtime_checkable
class Initializer(Protocol):
    """The type of an initializer, for annotations."""

    def __call__(
        self, key: Any, shape: Sequence[int], dtype: DTypeLike | None = None, out_sharding: Any = None
    ) -> Array: ...


def _placed(key: Any, make: Callable, shape: Shape, dtype: Any, sharding: Any, name: str) -> Array:
    return ops.place(make(key, shape, dtype), sharding, name)


_placed_in_blocks = fused("make", "shape", "dtype", "sharding", "name")(_placed)  # No device holds the whole.


def _initializer(name: str, default: DTypeLike | None, make: Callable[[Any, Shape, Any], Array]) -> Initializer:
    """Returns the initializer that calls `make(key, shape, dtype)` with a checked shape and dtype."""

    def init(key: Any, shape: Sequence[int], dtype: DTypeLike | None = default, out_sharding: Any = None) -> Array:
        dtype = dtypes.requested(float if dtype is None else dtype, name)
        is_split = unless_meshless(out_sharding) is not None and isinstance(
            as_sharding(out_sharding, name), NamedSharding
        )
        run = _placed_in_blocks if is_split and state.trace is state.eager else _placed
        return run(key, make, canonicalize_shape(shape, name), dtype, out_sharding, name)

    return init


def _scaled(x: Array, factor: ArrayLike) -> Array:
    return ops.mul(x, jnp.asarray(factor, x.dtype))


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Initializer:
    """Returns an initializer that broadcasts `value` and ignores its key."""
    return _initializer("constant", dtype, lambda key, shape, dtype: ops.broadcast_to(jnp.asarray(value, dtype), shape))


def zeros(key: Any, shape: Sequence[int], dtype: DTypeLike | None = None, out_sharding: Any = None) -> Array:
    """Returns zeros, and ignores the key."""
    return constant(0)(key, shape, dtype, out_sharding)


def ones(key: Any, shape: Sequence[int], dtype: DTypeLike | None = None, out_sharding: Any = None) -> Array:
    """Returns ones, and ignores the key."""
    return constant(1)(key, shape, dtype, out_sharding)


def uniform(scale: ArrayLike = 1e-2, dtype: DTypeLike | None = None) -> Initializer:
    """Returns an initializer that draws evenly from `[0, scale)`."""
    return _initializer("uniform", dtype, lambda *args: _scaled(random.uniform(*args), scale))


def normal(stddev: ArrayLike = 1e-2, dtype: DTypeLike | None = None) -> Initializer:
    """Returns an initializer that draws from the normal distribution with mean 0."""
    return _initializer("normal", dtype, lambda *args: _scaled(random.normal(*args), stddev))


def truncated_normal(
    stddev: ArrayLike = 1e-2, dtype: DTypeLike | None = None, lower: ArrayLike = -2.0, upper: ArrayLike = 2.0
) -> Initializer:
    """Returns an initializer that draws `stddev` times a standard normal sample between `lower` and `upper`.

    `stddev` is that before truncation, so the result's is smaller.
    """
    return _initializer(
        "truncated_normal", dtype, lambda key, *args: _scaled(random.truncated_normal(key, lower, upper, *args), stddev)
    )


def _in_the_plane(key: Any, shape: Shape, dtype: Any, squared_radius: Callable[[Array], Array]) -> Array:
    """Returns complex samples of any phase, given the quantile function of their squared magnitude."""
    size, turns = (random.uniform(part, shape, dtypes.to_real(dtype)) for part in random.split(key))
    radius, angle = ops.sqrt(squared_radius(size)), 2 * math.pi * turns
    return ops.complex(radius * ops.cos(angle), radius * ops.sin(angle))


def _truncated(key: Any, shape: Shape, dtype: Any) -> tuple[Array, float]:
    if dtypes.kind(dtype) == "c":
        # This variance is 2% below the true one. It is JAX's, so that a key gives the same weights.
        return _in_the_plane(key, shape, dtype, lambda u: -ops.log1p(math.expm1(-4) * u)), 1 - 5 * math.exp(-4)
    variance = 1 - 4 * math.exp(-2) / (math.sqrt(2 * math.pi) * math.erf(math.sqrt(2)))
    return random.truncated_normal(key, -2.0, 2.0, shape, dtype), variance


def _even(key: Any, shape: Shape, dtype: Any) -> tuple[Array, float]:
    if dtypes.kind(dtype) == "c":
        return _in_the_plane(key, shape, dtype, lambda u: 2 * u), 1
    return random.uniform(key, shape, dtype, -1.0), 1 / 3


# Each returns samples of mean 0, and their variance.
_DISTRIBUTIONS: dict[str, Callable[[Any, Shape, Any], tuple[Array, float]]] = {
    "truncated_normal": _truncated,
    "normal": lambda *args: (random.normal(*args), 1),
    "uniform": _even,
}
_FANS: dict[str, Callable[[float, float], float]] = {
    "fan_in": lambda fan_in, fan_out: fan_in,
    "fan_out": lambda fan_in, fan_out: fan_out,
    "fan_avg": lambda fan_in, fan_out: (fan_in + fan_out) / 2,
    "fan_geo_avg": lambda fan_in, fan_out: math.sqrt(fan_in * fan_out),
}


def _fans(shape: Shape, in_axis: Axis = -2, out_axis: Axis = -1, batch_axis: Axis = ()) -> tuple[float, float]:
    """Returns how many inputs feed each output, and how many outputs each input feeds."""
    if len(shape) < 2 and in_axis == -2:
        raise ValueError(
            f"variance_scaling: weights of shape {shape} have no separate input and output axes. "
            "Name the axes with in_axis and out_axis, or use another initializer."
        )
    if 0 in shape:
        return 1, 1
    inputs, outputs, batch = (
        math.prod(shape[axis] for axis in canonicalize_axes(axes, len(shape), "variance_scaling"))
        for axes in (in_axis, out_axis, batch_axis)
    )
    return math.prod(shape) / (outputs * batch), math.prod(shape) / (inputs * batch)


def variance_scaling(
    scale: ArrayLike,
    mode: str,
    distribution: str,
    in_axis: Axis = -2,
    out_axis: Axis = -1,
    batch_axis: Axis = (),
    dtype: DTypeLike | None = None,
) -> Initializer:
    """Returns an initializer whose samples have mean 0 and variance `scale / n`.

    Args:
        mode: `n` is the inputs to each output ("fan_in"), the outputs of each input ("fan_out"), or the arithmetic
            ("fan_avg") or geometric ("fan_geo_avg") mean of the two.
        distribution: "truncated_normal" (cut at two standard deviations), "normal" or "uniform".
        batch_axis: Axes that count towards neither fan. All others not named are a convolution's window.
    """
    for name, value, table in (("mode", mode, _FANS), ("distribution", distribution, _DISTRIBUTIONS)):
        if value not in table:
            raise ValueError(f"variance_scaling: {name} must be one of {', '.join(map(repr, table))}, not {value!r}.")

    def make(key: Any, shape: Shape, dtype: Any) -> Array:
        fan = _FANS[mode](*_fans(shape, in_axis, out_axis, batch_axis))
        samples, variance = _DISTRIBUTIONS[distribution](key, shape, dtype)
        return _scaled(samples, (scale / (fan * variance)) ** 0.5)

    return _initializer("variance_scaling", dtype, make)


def _preset(name: str, scale: float, mode: str, distribution: str) -> Callable[..., Initializer]:
    def preset(
        in_axis: Axis = -2, out_axis: Axis = -1, batch_axis: Axis = (), dtype: DTypeLike | None = None
    ) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    preset.__name__ = preset.__qualname__ = name
    preset.__doc__ = f"Returns the initializer `variance_scaling({scale}, {mode!r}, {distribution!r})`."
    return preset


glorot_normal = xavier_normal = _preset("glorot_normal", 1.0, "fan_avg", "truncated_normal")
glorot_uniform = xavier_uniform = _preset("glorot_uniform", 1.0, "fan_avg", "uniform")
he_normal = kaiming_normal = _preset("he_normal", 2.0, "fan_in", "truncated_normal")
he_uniform = kaiming_uniform = _preset("he_uniform", 2.0, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1.0, "fan_in", "truncated_normal")
lecun_uniform = _preset("lecun_uniform", 1.0, "fan_in", "uniform")


def orthogonal(scale: ArrayLike = 1.0, column_axis: int = -1, dtype: DTypeLike | None = None) -> Initializer:
    """Returns an initializer that draws `scale` times an orthogonal matrix, whose rows are all the other axes."""

    def make(key: Any, shape: Shape, dtype: Any) -> Array:
        if len(shape) < 2:
            raise ValueError(f"orthogonal needs a shape with at least two axes, not {shape}.")
        if 0 in shape:
            return ops.full(shape, 0, dtype)
        axis = canonicalize_axis(column_axis, len(shape), "orthogonal")
        rows = without(shape, [axis])
        matrix = random.orthogonal(key, math.prod(rows), (), dtype, shape[axis])
        return _scaled(ops.moveaxis(ops.reshape(matrix, (*rows, shape[axis])), -1, axis), scale)

    return _initializer("orthogonal", dtype, make)


def delta_orthogonal(scale: ArrayLike = 1.0, column_axis: int = -1, dtype: DTypeLike | None = None) -> Initializer:
    """Returns an initializer for convolution kernels `(*window, inputs, outputs)`: orthogonal at the centre, else 0."""

    def make(key: Any, shape: Shape, dtype: Any) -> Array:
        if not 3 <= len(shape) <= 5 or shape[-2] > shape[-1]:
            raise ValueError(
                "delta_orthogonal needs a shape (*window, inputs, outputs), with one to three window axes and "
                f"no more inputs than outputs, not {shape}."
            )
        centre = ops.expand_dims(orthogonal(scale, column_axis)(key, shape[-2:], dtype), range(len(shape) - 2))
        return ops.pad(centre, 0, [((size - 1) // 2, size // 2, 0) for size in shape[:-2]] + [(0, 0, 0)] * 2)

    return _initializer("delta_orthogonal", dtype, make)
