"""What lies beyond the ends of an axis."""

from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array


def _folded(index: Array, period: int, turn: int) -> Array:
    index = index % period
    return ops.min(index, turn - index)


# For each mode, the position along an axis of some size that any index stands for.
INSIDE: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda index, size: ops.clamp(0, index, size - 1),
    "nearest": lambda index, size: ops.clamp(0, index, size - 1),
    "wrap": lambda index, size: index % size,
    "mirror": lambda index, size: _folded(index, max(2 * size - 2, 1), 2 * size - 2),
    "reflect": lambda index, size: _folded(index, 2 * size, 2 * size - 1),
}
_SYNONYMS = {"grid-constant": "constant", "grid-wrap": "wrap", "grid-mirror": "reflect"}


def extension_of(mode: str, caller: str, error: type[Exception] = ValueError) -> str:
    """Returns the key of `INSIDE` that one of SciPy's modes stands for."""
    if mode not in (modes := [*INSIDE, *_SYNONYMS]):
        raise error(f"{caller} has no mode {mode!r}. Its modes are {', '.join(modes)}.")
    return _SYNONYMS.get(mode, mode)


def extended(x: Array, axis: int, reach: int, extension: str, cval: Array | float = 0.0) -> Array:
    """Returns `x` with `reach` more elements at both ends of an axis."""
    if extension == "constant":
        fill = ops.convert(cval, x.dtype) if isinstance(cval, Array) else cval
        return ops.pad(x, fill, [(reach, reach, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])
    size, steps = x.shape[axis], ops.iota(dtypes.int32, (reach,))
    before, after = (
        x.at[(slice(None),) * axis + (INSIDE[extension](steps + start, size),)].get(mode="promise_in_bounds")
        for start in (-reach, size)
    )
    return ops.concatenate([before, x, after], axis)
