"""How the mesh parts of types pass from an operation's operands to its results."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._core.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._core.shardings import NamedSharding
from mini_jax._core.types import ShapedArray

# For each dimension of an operand, the dimension of the result that it becomes, or None.
Correspondence = Sequence[int | None]


def aligned(x: ShapedArray, out: ShapedArray) -> Correspondence:
    """The usual correspondence: every dimension if the ranks agree, and otherwise the leading ones that do."""
    return [dim if x.ndim == out.ndim or x.shape[: dim + 1] == out.shape[: dim + 1] else None for dim in range(x.ndim)]


def surviving(ndim: int, removed: Sequence[int]) -> Correspondence:
    """The correspondence of an operation that removes some dimensions."""
    return [None if dim in removed else dim - sum(axis < dim for axis in removed) for dim in range(ndim)]


def propagated(out: ShapedArray, avals: Sequence[ShapedArray], becomes: Callable[[int], Correspondence]) -> ShapedArray:
    """Returns a result's type, varying as any operand does, and split as the operands' corresponding dimensions are.

    Where operands disagree, the first wins. A dimension that its axes no longer divide is left whole.
    """
    splits: list[tuple[Any, ...]] = [()] * out.ndim
    mesh = None
    for i, aval in enumerate(avals):
        if aval.explicit is None or mesh not in (None, aval.explicit.mesh):
            continue
        mesh = aval.explicit.mesh
        for names, dim in zip(axes_by_dim(aval.explicit.spec, aval.ndim), becomes(i)):
            is_free = not any(name in taken for name in names for taken in splits)
            if dim is not None and not splits[dim] and is_free and out.shape[dim] % mesh._count(names) == 0:
                splits[dim] = names
    sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(*splits))
    return out.update(sharding=sharding, vma=out.vma.union(*[aval.vma for aval in avals]))


def joined(aval: ShapedArray, *others: ShapedArray) -> ShapedArray:
    """Returns a type that can stand for values of all these types, which have one shape."""
    return propagated(aval, [aval, *others], lambda _: range(aval.ndim))
