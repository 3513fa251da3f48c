"""How the mesh parts of types pass from an operation's operands to its results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._core.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._core.shardings import NamedSharding
from mini_jax._core.types import Shape, ShapedArray

Types = Sequence[ShapedArray]
Splits = list[tuple[Any, ...]]  # For each dimension, the mesh axes that split it.
# For each dimension of an operand, the dimension of the result that it becomes. None, or no entry, says that it ends.
Correspondence = Sequence[int | None]
# Stands for the correspondence of an operation that keeps the elements in order, and may cut and join dimensions.
ROW_MAJOR: Correspondence = [None]


def aligned(x: ShapedArray, out: ShapedArray) -> Correspondence:
    """The usual correspondence: every dimension if the ranks agree, and otherwise the leading ones that do."""
    return [dim if x.ndim == out.ndim or x.shape[: dim + 1] == out.shape[: dim + 1] else None for dim in range(x.ndim)]


def trailing(x: ShapedArray, out: ShapedArray) -> Correspondence:
    """The correspondence of NumPy's broadcasting."""
    return range(out.ndim - x.ndim, out.ndim)


def surviving(ndim: int, removed: Sequence[int]) -> Correspondence:
    """The correspondence of an operation that removes some dimensions."""
    return [None if dim in removed else dim - sum(axis < dim for axis in removed) for dim in range(ndim)]


def picked(ndim: int, sources: Sequence[int | None]) -> Correspondence:
    """The correspondence in which each of the result's first dimensions is the operand's at `sources`."""
    return [sources.index(dim) if dim in sources else None for dim in range(ndim)]


def _reshaped(x: ShapedArray, shape: Shape) -> Splits:
    """Gives each mesh axis the dimension at which it cuts the flattened elements just as it did before."""
    mesh = x.explicit.mesh
    splits: Splits = [()] * len(shape)
    for dim, names in enumerate(axes_by_dim(x.explicit.spec, x.ndim)):
        for i, name in enumerate(names):
            pieces = math.prod(x.shape[:dim]) * mesh._count(names[:i])
            fitting = [
                to
                for to, size in enumerate(shape)
                if math.prod(shape[:to]) * mesh._count(splits[to]) == pieces
                and size % mesh._count((*splits[to], name)) == 0
                and (size == 1) == (x.shape[dim] == 1)
            ]
            for to in fitting[-1:]:
                splits[to] += (name,)
    return splits


def propagated(out: ShapedArray, avals: Types, becomes: Callable[[int], Correspondence]) -> ShapedArray:
    """Returns a result's type, varying as any operand does, and split as the operands' corresponding dimensions are.

    Where operands disagree, the first wins. A dimension that its axes no longer divide is left whole.
    """
    splits: Splits = [()] * out.ndim
    mesh = None
    for i, aval in enumerate(avals):
        if aval.explicit is None or mesh not in (None, aval.explicit.mesh):
            continue
        mesh, given, targets = aval.explicit.mesh, axes_by_dim(aval.explicit.spec, aval.ndim), becomes(i)
        if targets is ROW_MAJOR:
            given, targets = _reshaped(aval, out.shape), range(out.ndim)
        for names, dim in zip(given, targets):
            is_free = not any(name in taken for name in names for taken in splits)
            if dim is not None and not splits[dim] and is_free and out.shape[dim] % mesh._count(names) == 0:
                splits[dim] = names
    sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(*splits))
    return out.update(sharding=sharding, vma=out.vma.union(*[aval.vma for aval in avals]))


def joined(aval: ShapedArray, *others: ShapedArray) -> ShapedArray:
    """Returns a type that can stand for values of all these types, which have one shape."""
    return propagated(aval, [aval, *others], lambda _: range(aval.ndim))
