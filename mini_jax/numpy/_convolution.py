"""Convolution and correlation of two sequences."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_arrays, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax._convolution import conv_with_general_padding
from mini_jax.lax._products import PrecisionLike

__all__ = ["convolve", "correlate"]


def _slide(caller: str, a: ArrayLike, v: ArrayLike, mode: str, precision: Any, preferred: Any) -> Array:
    if preferred is None:
        x, y = promote_dtypes(caller, a, v, at_least=dtypes.INEXACT)
    else:
        x, y = (ops.convert(z, dtypes.requested(preferred, caller)) for z in as_arrays(caller, a, v))
    if x.ndim != 1 or y.ndim != 1 or 0 in (x.size, y.size):
        raise ValueError(
            f"{caller} takes two non-empty 1-d arrays, not {x.aval} and {y.aval}; see scipy.signal.{caller}."
        )
    swapped, correlates = x.size < y.size, caller == "correlate"
    if correlates:
        y = ops.rev(ops.conj(y) if y.aval.kind == "c" else y, [0])
    signal, kernel = (y, x) if swapped else (x, y)
    edge = kernel.size - 1
    before = edge // 2 if correlates and swapped else edge - edge // 2  # As in NumPy, for a kernel of even length.
    paddings = {"valid": (0, 0), "same": (before, edge - before), "full": (edge, edge)}
    if mode not in paddings:
        raise ValueError(f"{caller}: mode is 'full', 'same' or 'valid', not {mode!r}.")
    signal, kernel = (ops.expand_dims(z, [0, 1]) for z in (signal, ops.rev(kernel, [0])))
    return ops.squeeze(conv_with_general_padding(signal, kernel, [1], [paddings[mode]], None, None, precision), [0, 1])


@fused("mode", "precision", "preferred_element_type")
def convolve(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "full",
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Returns the discrete convolution of two vectors. Integers give floats, unless `preferred_element_type` is set."""
    return _slide("convolve", a, v, mode, precision, preferred_element_type)


@fused("mode", "precision", "preferred_element_type")
def correlate(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "valid",
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Returns the sum of `a[n + k] * conj(v[n])` for each shift `k`. The result's dtype is as in `convolve`."""
    return _slide("correlate", a, v, mode, precision, preferred_element_type)
