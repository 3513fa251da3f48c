"""How the mesh parts of types pass from an operation's operands to its results."""

from collections.abc import Callable, Sequence

from mini_jax._core.types import ShapedArray
from mini_jax._sharding.mesh_types import MeshType

Types = Sequence[ShapedArray]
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


def propagated(out: ShapedArray, avals: Types, map_dims: Callable[[int], Correspondence]) -> ShapedArray:
    """Returns a result's type, varying as any operand does, and split as the operands' corresponding dimensions are."""
    result = MeshType(None, out.mesh_type.manual)
    for i, aval in enumerate(avals):
        if (part := aval.mesh_type).explicit is not None:
            targets = map_dims(i)
            part = part.reshaped(aval.shape, out.shape) if targets is ROW_MAJOR else part.moved(targets, out.shape)
        result = result.join(part, out.ndim)
    if result.reduced:  # What is computed from each device's own block has a cotangent that is whole.
        result = result.without_sums(result.reduced & frozenset().union(*[x.mesh_type.splitting for x in avals]))
    return out.update(mesh_type=result)


def joined(aval: ShapedArray, *others: ShapedArray) -> ShapedArray:
    """Returns a type that can stand for values of all these types, which have one shape."""
    return propagated(aval, [aval, *others], lambda _: range(aval.ndim))
