"""Arrays that are unreduced over explicit axes, held as ordinary arrays of their terms.

Each such mesh axis becomes one more trailing dimension, which it splits. So a device still holds only its own term.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import int32
from mini_jax._core.types import ShapedArray, inserted, replaced
from mini_jax._ops.families import batch_at
from mini_jax._ops.mesh_collectives import Peers, psum_p, reduce_scatter_p
from mini_jax._sharding.mesh import AbstractMesh
from mini_jax._sharding.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.spmd.manual import ManualRegion
from mini_jax._transforms.batching import Axis, batch


def term_axes(aval: ShapedArray) -> tuple[Any, ...]:
    """Returns the explicit axes that a type is unreduced over, in the mesh's order."""
    return () if aval.explicit is None else aval.explicit.mesh._in_order(aval.explicit.spec.unreduced)


def stacked_spec(spec: PartitionSpec, ndim: int, axes: Sequence[Any]) -> PartitionSpec:
    """Returns the spec of the terms along `axes`, of an array that is otherwise split by `spec`."""
    splits = [[name for name in names if name not in axes] for names in axes_by_dim(spec, ndim)]
    return PartitionSpec(*splits, *axes)


def stacked_type(aval: ShapedArray) -> ShapedArray:
    """Returns the type that stands for `aval`, in which no axis is unreduced or reduced. Manual terms simply vary."""
    lies = aval.mesh_type
    plain = aval.update(mesh_type=lies.without_sums().varying_also(lies.manual.unreduced))
    if not (axes := term_axes(aval)):
        return plain
    mesh = lies.explicit.mesh
    sharding = NamedSharding(mesh, stacked_spec(lies.explicit.spec, aval.ndim, axes))
    return ShapedArray(
        (*aval.shape, *map(mesh.shape.get, axes)), aval.dtype, aval.weak_type, sharding=sharding, vma=plain.vma
    )


def _on_blocks(fun: Callable, x: Array, mesh: AbstractMesh, taken: PartitionSpec, given: PartitionSpec) -> Array:
    region = ManualRegion(mesh, tuple([name for name in mesh.axis_names if name not in mesh.manual_axes]), False)
    return region.apply(lambda block: [fun(block)], [x], (taken,), (given,))[0]


class Terms(NamedTuple):
    """An array whose last dimensions run over the terms of a sum, one for each of `axes`. There may be none."""

    array: Array
    axes: tuple[Any, ...] = ()

    @classmethod
    def of(cls, x: Array, sharding: NamedSharding) -> "Terms":
        """Takes an unreduced array as programs pass it to each other, with no data moving.

        Its sharding tells XLA that the terms are copies, since jaxlib 0.12 aborts on an unreduced argument.
        """
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec.update(reduced=None)
        axes = mesh._in_order(spec.unreduced)
        peers = Peers(axes, mesh._count(axes), None, False)

        def stack(term: Array) -> Array:
            # The test always holds. It hides that claim from XLA, which would turn a sum of copies into a product.
            term = ops.select(ops.ne(peers.index(), peers.size), term, 0)
            return ops.expand_dims(term, range(x.ndim, x.ndim + len(axes)))

        return cls(_on_blocks(stack, x, mesh, spec, stacked_spec(spec, x.ndim, axes)), axes)

    def unreduced(self, sharding: NamedSharding) -> Array:
        """Undoes `of`."""
        spec = PartitionSpec(*axes_by_dim(sharding.spec, self.ndim), unreduced=set(self.axes))
        stacked, last = stacked_spec(spec, self.ndim, self.axes), range(self.ndim, self.array.ndim)
        return _on_blocks(lambda y: ops.squeeze(y, last), self.array, sharding.mesh.abstract_mesh, stacked, spec)

    @property
    def ndim(self) -> int:
        return self.array.ndim - len(self.axes)

    @property
    def splits(self) -> list[tuple[Any, ...]]:
        return axes_by_dim(self.array.aval.sharding.spec, self.ndim)

    def split_as(self, spec: PartitionSpec, mesh: AbstractMesh) -> "Terms":
        """Returns the same terms, in the mesh's order and each on its own devices."""
        axes = mesh._in_order(self.axes)
        x = ops.transpose(self.array, [*range(self.ndim), *[self.ndim + self.axes.index(name) for name in axes]])
        sharding = NamedSharding(mesh, stacked_spec(spec, self.ndim, axes))
        return Terms(ops.typed_like(x, x.aval.update(sharding=sharding)), axes)

    def cut(self, dim: int, name: Any, before: int, mesh: AbstractMesh) -> "Terms":
        """Makes terms of the blocks into which the axis `name` splits a dimension that is in `before` parts so far."""
        shape, count = self.array.shape, mesh.shape[name]
        length = shape[dim] // count
        x = ops.reshape(self.array, (*shape[:dim], before, count, length // before, *shape[dim + 1 :]))
        x = ops.reshape(ops.moveaxis(x, dim + 1, x.ndim - 1), (*replaced(shape, dim, length), count))
        rest = [axis for axis in self.splits[dim] if axis != name]
        splits = replaced(self.splits, dim, rest if length % mesh._count(rest) == 0 else ())
        return Terms(x, (*self.axes, name)).split_as(PartitionSpec(*splits), mesh)

    def spread(self, name: Any, mesh: AbstractMesh) -> "Terms":
        """Returns the same value as terms along one more axis, with zeros for all that a device does not hold."""
        shape, count, splits = self.array.shape, mesh.shape[name], self.splits
        dim = next((dim for dim, names in enumerate(splits) if name in names), None)
        if dim is None:
            is_own = ops.eq(ops.iota(int32, (count,)), 0)
            x = ops.select(is_own, ops.expand_dims(self.array, [len(shape)]), 0)
            return Terms(x, (*self.axes, name)).split_as(PartitionSpec(*splits), mesh)
        before = mesh._count(splits[dim][: splits[dim].index(name)])
        blocks = self.cut(dim, name, before, mesh)
        x, place = blocks.array, self.ndim + blocks.axes.index(name)
        x = ops.reshape(x, (*x.shape[:dim], before, 1, x.shape[dim] // before, *x.shape[dim + 1 :]))
        ones = (1,) * (x.ndim - 1)
        block, term = (ops.iota(int32, inserted(ones, axis, count), axis) for axis in (dim + 1, place + 2))
        x = ops.reshape(ops.select(ops.eq(block, term), x, 0), replaced(blocks.array.shape, dim, shape[dim]))
        return Terms(x, blocks.axes).split_as(PartitionSpec(*splits), mesh)

    def summed(self, names: tuple[Any, ...], mesh: AbstractMesh, wanted: PartitionSpec) -> "Terms":
        """Adds up the terms along some axes. Those that `wanted` splits a dimension over scatter the sum."""
        dims, kept = (
            [self.ndim + self.axes.index(name) for name in names],
            tuple([a for a in self.axes if a not in names]),
        )
        if mesh.auto_axes:  # A collective of our own would tie the compiler's hands along those.
            return Terms(ops.reduce_sum(self.array, dims), kept)
        splits, scattered = self.splits, {}
        for dim, (own, new) in enumerate(zip(self.splits, axes_by_dim(wanted, self.ndim))):
            if new[: len(own)] == own and (more := new[len(own) :]) and set(more) <= set(names):
                splits[dim], scattered[dim] = new, more

        def add_up(x: Array) -> Array:
            x = ops.squeeze(x, dims)
            for dim, axes in scattered.items():
                x = reduce_scatter_p.bind(x, peers=Peers(axes, mesh._count(axes), None, False), axis=dim)
            rest = mesh._in_order(set(names).difference(*scattered.values()))
            return psum_p.bind(x, peers=Peers(rest, mesh._count(rest), None, False)) if rest else x

        specs = PartitionSpec(*self.splits, *self.axes), PartitionSpec(*splits, *kept)
        return Terms(_on_blocks(add_up, self.array, mesh, *specs), kept)


def on_each_term(
    fun: Callable[..., Sequence[Array]], operands: Sequence[Terms], axes: Sequence[Any], mesh: Any
) -> list:
    """Applies a function to the corresponding terms along `axes`. An operand that lacks an axis serves all of them."""
    if not axes:
        return list(fun(*[x.array for x in operands]))
    *others, name = axes
    dims = [x.ndim + x.axes.index(name) if name in x.axes else None for x in operands]
    rest = [tuple([axis for axis in x.axes if axis != name]) for x in operands]

    def one(*arrays: Array) -> list[Array]:
        return on_each_term(fun, list(map(Terms, arrays, rest)), others, mesh)

    size = mesh.shape[name]
    results, out_dims = batch(one, Axis(None, size), [x.array for x in operands], dims)
    return [batch_at(x, dim, size, x.ndim - (dim is not None)) for x, dim in zip(results, out_dims)]


def on_each_device(fun: Callable, operands: Sequence[Terms], axes: tuple[Any, ...], mesh: Any, ndim: int) -> list:
    """`on_each_term` by `shard_map`, for a function that has one result, of this rank."""

    def one(*blocks: Array) -> list[Array]:
        (result,) = fun(*[ops.squeeze(block, range(x.ndim, block.ndim)) for block, x in zip(blocks, operands)])
        return [ops.expand_dims(result, range(ndim, ndim + len(axes)))]

    specs = tuple([stacked_spec(PartitionSpec(), x.ndim, x.axes) for x in operands])
    given = stacked_spec(PartitionSpec(), ndim, axes)
    return ManualRegion(mesh, axes, False).apply(one, [x.array for x in operands], specs, (given,))
