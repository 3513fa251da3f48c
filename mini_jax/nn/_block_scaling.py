"""Matrix products of narrow floats that share a scale in each block: the MXFP8 and NVFP4 formats.

The operands are widened and multiplied in float32, so every device gives the same result.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import without
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_arrays
from mini_jax._staged.custom.custom_vjp import custom_vjp
from mini_jax._staged.jit.inspection import eval_shape
from mini_jax.lax._products import DotDimensionNumbers, canonical_numbers

__all__ = ["get_scaled_dot_general_config", "scaled_dot_general", "scaled_matmul"]

_ROWS_BY_ROWS = ((2,), (2,)), ((0,), (0,))


@dataclasses.dataclass
class BlockScaleConfig:
    mode: str
    block_size: int
    data_type: DTypeLike
    scale_type: DTypeLike
    global_scale: Array | None
    infer_only: bool = False


def get_scaled_dot_general_config(mode: str, global_scale: Array | None = None) -> BlockScaleConfig:
    """Returns the format "mxfp8" or "nvfp4". The latter multiplies all its blocks' scales by `global_scale`."""
    if mode == "mxfp8":
        return BlockScaleConfig(mode, 32, dtypes.ml_dtypes().float8_e4m3fn, dtypes.ml_dtypes().float8_e8m0fnu, None)
    if mode != "nvfp4":
        raise ValueError(f"get_scaled_dot_general_config: mode is 'mxfp8' or 'nvfp4', not {mode!r}.")
    overall = jnp.ones(1, np.float32) if global_scale is None else global_scale
    return BlockScaleConfig(mode, 16, dtypes.ml_dtypes().float4_e2m1fn, dtypes.ml_dtypes().float8_e4m3fn, overall)


def scaled_matmul(
    lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array, preferred_element_type: DTypeLike = np.float32
) -> Array:
    """Returns `lhs @ rhs.mT` for shapes (B, M, K) and (B, N, K), after each block along K is multiplied by its scale.

    The scales have their operand's shape, but for a last axis that divides K.
    """
    arrays = lhs, rhs, lhs_scales, rhs_scales = as_arrays("scaled_matmul", lhs, rhs, lhs_scales, rhs_scales)
    if any(x.ndim != 3 for x in arrays) or lhs.shape[::2] != rhs.shape[::2]:
        raise ValueError(
            "scaled_matmul takes operands (B, M, K) and (B, N, K), and scales of three axes, "
            f"but got the shapes {', '.join(str(x.shape) for x in arrays)}."
        )
    return lax.scaled_dot(
        lhs,
        rhs,
        lhs_scale=lhs_scales,
        rhs_scale=rhs_scales,
        dimension_numbers=_ROWS_BY_ROWS,
        preferred_element_type=preferred_element_type,
    )


def _largest(dtype: DTypeLike) -> float:
    return float(dtypes.finfo(dtype).max)


def _rounded(x: Array, dtype: DTypeLike) -> Array:
    """Returns in float32 the nearest number that `dtype` holds. The barrier keeps XLA from skipping the two casts."""
    narrow = jnp.clip(x, -_largest(dtype), _largest(dtype)).astype(dtype)
    return jnp.where(x == x, lax.optimization_barrier(narrow).astype(np.float32), math.nan)


def _quantized(x: Array, config: BlockScaleConfig) -> Array:
    """Returns in float32 what is left of `x` once it is stored in blocks along its last axis."""
    *rows, width = x.shape
    count = -(-width // config.block_size)
    padded = ops.pad(x.astype(np.float32), 0, [(0, 0, 0), (0, 0, 0), (0, count * config.block_size - width, 0)])
    blocks = padded.reshape(*rows, count, config.block_size)
    needed = abs(blocks).max(-1, keepdims=True) / _largest(config.data_type)
    if config.global_scale is None:  # The next power of two, so that nothing is clipped.
        fraction, exponent = jnp.frexp(needed)
        scale = jnp.ldexp(np.float32(1), jnp.maximum(jnp.where(fraction == 0.5, exponent - 1, exponent), -126))
    else:
        overall = jnp.asarray(config.global_scale, np.float32)
        scale = _rounded(needed / overall, config.scale_type) * overall
    stored = _rounded(blocks / jnp.where(scale == 0, 1, scale), config.data_type)
    return (stored * scale).reshape(padded.shape)[..., :width]


def _quantized_product(x: Array, y: Array, x_config: BlockScaleConfig, y_config: BlockScaleConfig) -> Array:
    return lax.dot_general(_quantized(x, x_config), _quantized(y, y_config), _ROWS_BY_ROWS, "highest")


def _unless_clipped(gradient: Array, x: Array, config: BlockScaleConfig) -> Array:
    if config.global_scale is not None:
        limit = _largest(config.data_type) * _largest(config.scale_type) * jnp.reshape(config.global_scale, ())
        gradient = jnp.where(abs(x.astype(np.float32)) > limit, 0, gradient)
    return gradient.astype(x.dtype)


def _as_rows(x: Array, summed: tuple[int, ...], batch: tuple[int, ...]) -> Array:
    groups = batch, without(range(x.ndim), batch + summed), summed
    return x.transpose(sum(groups, ())).reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def scaled_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    preferred_element_type: DTypeLike = np.float32,
    configs: Sequence[BlockScaleConfig] | None = None,
    implementation: str | None = None,
) -> Array:
    """Returns `lax.dot_general` of operands that are first rounded to a block format along the axes that are summed.

    `configs` holds three results of `get_scaled_dot_general_config`: for `lhs`, for `rhs`, and for the cotangent in the
    two products of the gradient. Without it nothing is rounded. `implementation` changes nothing.
    """
    if configs is None:
        return lax.dot_general(lhs, rhs, dimension_numbers, preferred_element_type=preferred_element_type)
    if not isinstance(configs, Sequence) or [type(config) for config in configs] != [BlockScaleConfig] * 3:
        raise ValueError("scaled_dot_general: configs is a list of three results of get_scaled_dot_general_config.")
    x, y = as_arrays("scaled_dot_general", lhs, rhs)
    if {x.aval.kind, y.aval.kind} != {"f"}:
        raise TypeError(f"scaled_dot_general rounds real floats, but got {x.dtype} and {y.dtype}.")
    (x_sum, y_sum), (x_batch, y_batch) = numbers = canonical_numbers(dimension_numbers, "scaled_dot_general")
    shape, (x_config, y_config, back) = eval_shape(lambda x, y: lax.dot_general(x, y, numbers), x, y).shape, configs

    def pull_back(operands: tuple[Array, Array], cotangent: Array) -> tuple[Any, Any]:
        x, y = operands
        return (
            _unless_clipped(_quantized_product(cotangent, y.mT, back, y_config), x, x_config),
            _unless_clipped(_quantized_product(cotangent.mT, x.mT, back, x_config), y, y_config),
        )

    product = custom_vjp(lambda x, y: _quantized_product(x, y, x_config, y_config))
    product.defvjp(lambda x, y: (product(x, y), (x, y)), pull_back)
    out = product(_as_rows(x, x_sum, x_batch), _as_rows(y, y_sum, y_batch))
    return out.reshape(shape).astype(preferred_element_type)
