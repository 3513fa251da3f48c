"""Applying a function of scalars, or of smaller arrays, across larger arrays."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import like
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.types import ShapeDtypeStruct, broadcast_shapes, canonicalize_axis, without
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, check_ranks
from mini_jax._transforms.vmap import vmap
from mini_jax.numpy._conversion import asarray

__all__ = ["apply_along_axis", "apply_over_axes", "vectorize"]

CoreDims = list[tuple[str, ...]]  # For each array, the names of its last axes.

_ARRAY = r"\((?:\w+(?:,\w+)*)?\)"
_ARRAYS = rf"{_ARRAY}(?:,{_ARRAY})*"


def _parse(signature: str) -> list[CoreDims]:
    compact = "".join(signature.split()) if isinstance(signature, str) else ""
    # Without its space, "(m n)" would pass as one name.
    if not re.fullmatch(f"{_ARRAYS}->{_ARRAYS}", compact) or re.search(r"\w\s+\w|-\s", signature):
        raise ValueError(f"vectorize: {signature!r:.100} is not a signature of the form '(m,n),(n)->(m)'.")
    return [[tuple(re.findall(r"\w+", dims)) for dims in re.findall(_ARRAY, side)] for side in compact.split("->")]


def _record_sizes(sizes: dict[str, Any], names: tuple[str, ...], x: Array) -> None:
    for name, size in zip(names, x.shape[len(x.shape) - len(names) :]):
        if sizes.setdefault(name, size) != size:
            raise ValueError(f"vectorize: the dimension {name!r} has size {sizes[name]}, but {size} in {x.shape}.")


def _checked(result: Any, outputs: CoreDims, sizes: dict[str, Any]) -> Any:
    """Returns a function's result as arrays, or pytrees with a `shape`, if it has the signature's core dimensions."""
    arrays: list[Any] = [
        to_array(y, "vectorize: each result") if is_array_like(y) or not hasattr(y, "shape") else y
        for y in (result if isinstance(result, tuple) else [result])
    ]
    if len(outputs) != len(arrays):
        raise TypeError(f"vectorize: the signature has {len(outputs)} results, but the function gave {len(arrays)}.")
    for names, y in zip(outputs, arrays):
        if len(y.shape) != len(names):
            raise ValueError(f"vectorize: a result should have the axes ({','.join(names)}), but has {y.shape}.")
        _record_sizes(sizes, names, y)
    return tuple(arrays) if isinstance(result, tuple) else arrays[0]


def _broadcast_call(function: Callable, arrays: Sequence[Array], core_ranks: Sequence[int]) -> Any:
    """Maps a function over all but the given number of last axes of each array. Nothing is copied to broadcast."""
    outer = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, core_ranks)]
    shape = broadcast_shapes(outer, "vectorize")
    check_ranks("vectorize", [ShapeDtypeStruct(dims, bool) for dims in outer])
    # An array is mapped only along the axes where it has the full size; its other ones, of size 1, are dropped.
    mapped = [[-axis <= len(dims) and dims[axis] == shape[axis] for axis in range(-len(shape), 0)] for dims in outer]
    for flags in reversed(list(zip(*mapped))):
        function = vmap(function, tuple(0 if flag else None for flag in flags))
    dropped = [
        [i for i, flag in enumerate(flags[len(shape) - len(dims) :]) if not flag] for flags, dims in zip(mapped, outer)
    ]
    return function(*map(ops.squeeze, arrays, dropped))


def vectorize(pyfunc: Callable, *, excluded: Collection[int | str] = frozenset(), signature: str | None = None) -> Any:
    """Returns a function that broadcasts `pyfunc` over arrays, by `vmap` rather than by a loop.

    `pyfunc` takes scalars, or the last axes that a `signature` such as "(m,n),(n)->(m)" names. Keyword arguments,
    None and the `excluded` positions reach it as they are.
    """
    for key in excluded:
        if not isinstance(key, int | str):
            raise TypeError(f"vectorize: excluded holds positions and keywords, not {key!r}.")
        if isinstance(key, int) and key < 0:
            raise ValueError(f"vectorize: excluded positions count from 0, so cannot be {key}.")
    inputs, outputs = (None, None) if signature is None else _parse(signature)

    @like(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        included = [i for i in range(len(args)) if i not in excluded]
        if inputs is not None and len(inputs) != len(included):
            raise TypeError(f"vectorize: {signature!r} has {len(inputs)} positional arguments, not {len(included)}.")
        core = dict(zip(included, inputs or [()] * len(included)))
        if any(args[i] is None and names for i, names in core.items()):
            raise ValueError(f"vectorize: an argument to which {signature!r} gives axes cannot be None.")
        arrays, sizes = {i: asarray(args[i]) for i in included if args[i] is not None}, dict[str, Any]()
        for i, x in arrays.items():
            if x.ndim < len(core[i]):
                raise ValueError(
                    f"vectorize: argument {i + 1} should end in the axes ({','.join(core[i])}), but is {x.aval}."
                )
            _record_sizes(sizes, core[i], x)

        def on_cores(*cores: Array) -> Any:
            given = dict(enumerate(args)) | dict(zip(arrays, cores))
            result = pyfunc(*given.values(), **kwargs)
            return result if outputs is None else _checked(result, outputs, sizes)

        return _broadcast_call(on_cores, list(arrays.values()), [len(core[i]) for i in arrays])

    return vectorized


def apply_along_axis(func1d: Callable, axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """Applies a function to each vector along `axis`, by `vmap`. The axes of its result take that axis's place."""
    x = as_array(arr, "apply_along_axis", 2)
    axis = canonicalize_axis(axis, x.ndim, "apply_along_axis")

    def function(vector: Array) -> Any:
        return func1d(vector, *args, **kwargs)

    for other in without(range(x.ndim), range(axis + 1)):
        function = vmap(function, other - axis, -1)
    for _ in range(axis):
        function = vmap(function)
    return function(x)


def apply_over_axes(func: Callable[[Array, int], Array], a: ArrayLike, axes: int | Sequence[int]) -> Array:
    """Applies `func(a, axis)` for each axis in turn. An axis that it removes is put back with size 1."""
    x = as_array(a, "apply_over_axes", 1)
    for axis in [axes] if isinstance(axes, int) else axes:
        axis = canonicalize_axis(axis, x.ndim, "apply_over_axes")
        result = asarray(func(x, axis))
        if x.ndim - result.ndim not in (0, 1):
            raise ValueError(
                f"apply_over_axes: the function must keep or remove one axis of {x.aval}, but gave {result.aval}."
            )
        x = result if result.ndim == x.ndim else ops.expand_dims(result, [axis])
    return x
