"""Communication between the devices along the manual axes of a mesh."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._core.primitive import Primitive, linear_in_first
from mini_jax._core.propagation import joined
from mini_jax._core.types import ShapedArray, replaced
from mini_jax._ops.families import past
from mini_jax._sharding.mesh import AbstractMesh, get_abstract_mesh
from mini_jax._sharding.mesh_types import typed_axes

__all__ = ["added_up", "as_cotangent_of"]

_CHANNEL = {"channel_handle": "#stablehlo.channel_handle<handle = 1, type = 1>"}
_GLOBAL_IDS = {"use_global_device_ids": "unit"}


class Peers(NamedTuple):
    """The devices that take part in a collective together."""

    axes: tuple[Any, ...]
    size: int  # Of the largest group.
    groups: tuple[tuple[int, ...], ...] | None = None  # Positions along `axes`, if those are divided further.
    checked: bool = True  # Whether types record varying axes.

    def rows(self, mesh: AbstractMesh) -> np.ndarray:
        """Returns the number of each device, with a row for each group."""
        positions = [mesh.axis_names.index(name) for name in self.axes]
        grid = np.moveaxis(np.arange(mesh.size).reshape(mesh.axis_sizes), positions, range(-len(positions), 0))
        rows = grid.reshape(-1, mesh._count(self.axes))
        if self.groups is None:
            return rows
        filled = np.array([group + (-1,) * (self.size - len(group)) for group in self.groups])  # XLA skips -1.
        return np.where(filled < 0, -1, rows[:, filled]).reshape(-1, self.size)

    def index(self) -> Array:
        """Returns this device's position in its group."""
        position = axis_index_p.bind(peers=self._replace(groups=None))
        if self.groups is None:
            return position
        return ops.take_row(to_array((np.argsort(np.ravel(self.groups)) % self.size).astype(np.int32)), position)

    def __repr__(self) -> str:
        return str(self.axes) + (f" in groups {self.groups}" if self.groups else "")


@functools.lru_cache(64)
def _group_table(peers: Peers, mesh: AbstractMesh, perm: tuple = ()) -> str:
    """Spells a row of devices for each group, or for each pair of `perm` in each group."""
    rows = peers.rows(mesh)[:, perm].reshape(-1, 2) if perm else peers.rows(mesh)
    return f"{syntax.dense(rows.astype(np.int64))} : tensor<{len(rows)}x{rows.shape[1]}xi64>"


class _MeshCollective(Primitive):
    """A linear collective. Its other parameters are dimensions of the operand, named in `dimensions`."""

    propagates, linear_in = False, linear_in_first
    adds_terms = False  # Whether it takes an operand that is unreduced over its own axes.
    dimensions: tuple[str, ...] = ()

    def impl(self, *args: Any, peers: Peers, **params: Any) -> Any:
        raise NameError(f"{self.name} over {peers} can run only inside the shard_map or pmap that names those axes.")

    def typed(self, x: ShapedArray, peers: Peers, shape: Any = None, agreed: bool = False) -> ShapedArray:
        """Returns the result's type. `agreed` says that all the peers get the same result."""
        terms = x.mat.unreduced.intersection(peers.axes)
        if terms and not (self.adds_terms and peers.groups is None):
            raise TypeError(
                f"{self.name} over {peers} cannot take {x}, of which those devices hold terms. Only psum and "
                "psum_scatter over whole axes add them up."
            )
        varies = peers.checked and not (agreed and peers.groups is None)
        out = joined(ShapedArray(x.shape if shape is None else shape, x.dtype, x.weak_type), x)
        vma = x.vma | typed_axes(get_abstract_mesh(), peers.axes) if varies else x.vma.difference(peers.axes)
        return out.update(mesh_type=out.mesh_type.without_sums(frozenset(peers.axes)), vma=vma)

    def write(
        self, emit: Emitter, op: str, out: Any, x: Any, peers: Peers, more: dict[str, Any], combine: str = ""
    ) -> Any:
        if peers.size == 1:
            return x
        if not out.size:
            return emit.zeros(out)
        scalar = ShapedArray((), out.dtype)
        regions = [emit.block([scalar] * 2, lambda *pair: [emit.op(combine, pair, scalar)])] if combine else []
        # Naming the axes takes no longer on a large mesh. Accelerators, where that is untried, get a table of devices.
        is_tried = emit.platform == "cpu" or isinstance(emit.module.site.mesh, AbstractMesh)
        by_name = peers.groups is None and emit.can_name_axes and is_tried
        groups = emit.module.meshes.groups(emit.mesh, peers.axes) if by_name else _group_table(peers, emit.mesh)
        return emit.op(f"stablehlo.{op}", [x], out, {**_CHANNEL, "replica_groups": groups, **more}, regions)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(*tangents, **params)

    def batch(self, args: Sequence[Any], dims: Any, **params: Any) -> tuple[Any, Any]:
        return self.bind(*args, **params | {name: past(params[name], dims[0]) for name in self.dimensions}), dims[0]


class _AllReduce(_MeshCollective):
    def __init__(self, name: str, of_numbers: str, of_flags: str = "") -> None:
        super().__init__(name)
        self.of_numbers, self.of_flags = of_numbers, of_flags

    def infer(self, x: ShapedArray, *, peers: Peers) -> ShapedArray:
        if x.kind not in (dtypes.NUMBER if self is psum_p else dtypes.BOOL + dtypes.REAL):
            raise TypeError(f"{self.name} cannot combine values of type {x}.")
        return self.typed(x, peers, agreed=True)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, peers: Peers) -> Value:
        combine = self.of_flags if out.kind == "b" else self.of_numbers
        return self.write(emit, "all_reduce", out, x, peers, _GLOBAL_IDS, f"stablehlo.{combine}")


class _Sum(_AllReduce):
    adds_terms = True

    def transpose(self, cotangent: Any, x: Any, *, peers: Peers) -> list[Any]:
        if peers.checked and peers.groups is None:
            return [ops.pvary(cotangent, set(peers.axes) - x.aval.mat.unreduced)]
        return [self.bind(cotangent, peers=peers)]


class _Extreme(_AllReduce):
    linear_in = Primitive.linear_in  # type: ignore[assignment]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return extreme_jvp(self, psum_p, primals[0], tangents[0], params)


def extreme_jvp(extreme: Primitive, total: Primitive, x: Array, tangent: Array, params: Any) -> tuple[Array, Array]:
    """The derivative of a maximum or minimum over an axis: the mean of the winners' tangents."""
    out = extreme.bind(x, **params)
    winner = ops.convert(ops.eq(x, out), out.dtype)
    return out, ops.div(total.bind(ops.mul(tangent, winner), **params), total.bind(winner, **params))


class _AllGather(_MeshCollective):
    """If `invariant`, the result's type says that all the peers have it; and if `reduced` too, that it is reduced."""

    dimensions = ("axis",)

    def infer(self, x: ShapedArray, *, peers: Peers, axis: int, invariant: bool, reduced: bool = False) -> ShapedArray:
        out = self.typed(x, peers, replaced(x.shape, axis, x.shape[axis] * peers.size), invariant)
        return out.update(manual_axis_type=out.mat.update(reduced={*out.mat.reduced, *peers.axes})) if reduced else out

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, peers: Peers, axis: int, **typing: bool) -> Value:
        return self.write(emit, "all_gather", out, x, peers, {**_GLOBAL_IDS, "all_gather_dim": axis})

    def transpose(
        self, cotangent: Any, x: Any, *, peers: Peers, axis: int, invariant: bool, reduced: bool = False
    ) -> list[Any]:
        if reduced or not (invariant and peers.checked and peers.groups is None):
            return [reduce_scatter_p.bind(cotangent, peers=peers, axis=axis)]
        start = ops.mul(peers.index(), x.aval.shape[axis])
        starts = replaced([ops.scalar(0, start.dtype)] * cotangent.ndim, axis, start)
        return [ops.dynamic_slice(cotangent, starts, x.aval.shape)]


class _ReduceScatter(_MeshCollective):
    dimensions, adds_terms = ("axis",), True

    def infer(self, x: ShapedArray, *, peers: Peers, axis: int) -> ShapedArray:
        return self.typed(psum_p.infer(x, peers=peers), peers, replaced(x.shape, axis, x.shape[axis] // peers.size))

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, peers: Peers, axis: int) -> Value:
        more = {**_GLOBAL_IDS, "scatter_dimension": axis}
        return self.write(emit, "reduce_scatter", out, x, peers, more, "stablehlo.add")

    def transpose(self, cotangent: Any, x: Any, *, peers: Peers, axis: int) -> list[Any]:
        if x.aval.mat.unreduced.isdisjoint(peers.axes):
            return [all_gather_p.bind(cotangent, peers=peers, axis=axis, invariant=False)]
        return [all_gather_p.bind(cotangent, peers=peers, axis=axis, invariant=True, reduced=True)]


class _AllToAll(_MeshCollective):
    dimensions = ("split_axis", "concat_axis")

    def infer(self, x: ShapedArray, *, peers: Peers, split_axis: int, concat_axis: int) -> ShapedArray:
        part = replaced(x.shape, split_axis, x.shape[split_axis] // peers.size)
        return self.typed(x, peers, replaced(part, concat_axis, part[concat_axis] * peers.size))

    def lower(
        self, emit: Emitter, out: ShapedArray, x: Value, *, peers: Peers, split_axis: int, concat_axis: int
    ) -> Value:
        more = {"split_dimension": split_axis, "concat_dimension": concat_axis, "split_count": peers.size}
        return self.write(emit, "all_to_all", out, x, peers, more)

    def transpose(self, cotangent: Any, x: Any, *, peers: Peers, split_axis: int, concat_axis: int) -> list[Any]:
        return [self.bind(cotangent, peers=peers, split_axis=concat_axis, concat_axis=split_axis)]


class _Permute(_MeshCollective):
    def infer(self, x: ShapedArray, *, peers: Peers, perm: tuple) -> ShapedArray:
        return self.typed(x, peers)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, peers: Peers, perm: tuple) -> Value:
        if not perm or not out.size:
            return emit.zeros(out)
        if peers.size == 1:
            return x
        pairs = _group_table(peers, emit.mesh, perm)
        return emit.op("stablehlo.collective_permute", [x], out, {**_CHANNEL, "source_target_pairs": pairs})

    def transpose(self, cotangent: Any, x: Any, *, peers: Peers, perm: tuple) -> list[Any]:
        return [self.bind(cotangent, peers=peers, perm=tuple(pair[::-1] for pair in perm))]


class _AxisIndex(_MeshCollective):
    linear_in = Primitive.linear_in  # type: ignore[assignment]

    def infer(self, *, peers: Peers) -> ShapedArray:
        return self.typed(ShapedArray((), dtypes.int32), peers)

    def lower(self, emit: Emitter, out: ShapedArray, *, peers: Peers) -> Value:
        mesh = emit.mesh

        def write(inner: Emitter) -> list[Any]:
            def combined(name: str, x: Any, number: int) -> Any:
                return inner.op(f"stablehlo.{name}", [x, inner.constant(number, out.dtype)], out)

            device = inner.convert(inner.op("stablehlo.partition_id", [], ShapedArray((), dtypes.uint32)), out.dtype)
            index = inner.constant(0, out.dtype)
            for name in peers.axes:
                stride, size = mesh._count(mesh.axis_names[mesh.axis_names.index(name) + 1 :]), mesh.shape[name]
                digit = combined("remainder", combined("divide", device, stride), size)
                index = inner.op("stablehlo.add", [combined("multiply", index, size), digit], out)
            return [index]

        return emit.constant(0, dtypes.int32) if mesh.size == 1 else emit.on_each_device(write, [], [out])[0]


psum_p, pmax_p, pmin_p = _Sum("psum", "add"), _Extreme("pmax", "maximum", "or"), _Extreme("pmin", "minimum", "and")
all_gather_p, reduce_scatter_p = _AllGather("all_gather"), _ReduceScatter("reduce_scatter")
all_to_all_p, ppermute_p, axis_index_p = _AllToAll("all_to_all"), _Permute("ppermute"), _AxisIndex("axis_index")


def as_cotangent_of(cotangent: Array, aval: ShapedArray) -> Array:
    """Gives a cotangent its variable's type. Where one value served many devices, their shares are summed."""
    if cotangent.aval.kind not in dtypes.NUMBER:
        return ops.typed_like(cotangent, aval.update(mesh_type=aval.mesh_type.without_sums()))
    mesh, given, wanted = get_abstract_mesh(), cotangent.aval.mesh_type, aval.mesh_type.cotangent()
    if extra := mesh._in_order((given.beyond(wanted) | given.manual.unreduced) - wanted.unreduced):
        cotangent = psum_p.bind(cotangent, peers=Peers(extra, mesh._count(extra)))
    return ops.typed_like(cotangent, aval.update(dtype=cotangent.dtype, mesh_type=wanted))


def added_up(x: Array) -> Array:
    """Returns the value of `x`, neither unreduced nor reduced."""
    lies = x.aval.mesh_type
    return as_cotangent_of(x, x.aval.update(mesh_type=lies.without_sums())) if lies.unreduced or lies.reduced else x
