"""Telling XLA's partitioner what it would not find by itself."""

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._ops.pooling import select_and_scatter_p
from mini_jax._ops.sliding import Window
from mini_jax._passes.driver import Apply, Node, Rules
from mini_jax._passes.simplification import reuse_result
from mini_jax._sharding.partition_spec import PartitionSpec, axes_in
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.spmd.manual import ManualRegion

PARTITIONING = Rules("partitioning")


def _about_to_move(program: ClosedJaxpr) -> set[Var]:
    """Returns the variables that are only rearranged and then resharded, so that their own sharding need not hold.

    That lets the operation that makes one put it straight where it is wanted.
    """
    uses = collections.Counter(itertools.chain(program.jaxpr.outvars, *[eqn.invars for eqn in program.eqns]))
    found = set()
    for eqn in reversed(program.eqns):
        rearranges = eqn.primitive in (ops.transpose_p, ops.reshape_p, ops.convert_element_type_p, ops.copy_p)
        if (eqn.primitive is ops.reshard_p or (rearranges and eqn.outvars[0] in found)) and uses[eqn.invars[0]] == 1:
            found.add(eqn.invars[0])
    return found


def _only_retypes(eqn: JaxprEqn) -> bool:
    """Whether a reshard speaks of explicit axes alone, and so leaves the automatic ones to the compiler."""
    sharding, before = eqn.params["sharding"], eqn.invars[0].aval.mesh_type.splitting
    auto = set(sharding.mesh.auto_axes)
    return bool(auto and (before or sharding.mesh.explicit_axes)) and (auto - before).isdisjoint(axes_in(sharding.spec))


def _stated(eqn: JaxprEqn, var: Var) -> NamedSharding | None:
    """Returns the sharding of a result's type, if it or an operand is split. Otherwise there is nothing to say."""
    if eqn.primitive is ops.reshard_p or var.aval.mesh_type.unreduced or type(var.aval) is not ShapedArray:
        return None
    if var.aval.explicit is not None:
        return var.aval.explicit
    split = next(filter(None, [atom.aval.explicit for atom in eqn.invars]), None)
    is_known = split is not None and eqn.primitive.propagates and not split.mesh.auto_axes
    return NamedSharding(split.mesh, PartitionSpec()) if split and is_known else None


def with_constraints(program: ClosedJaxpr, done: dict[ClosedJaxpr, ClosedJaxpr] | None = None) -> ClosedJaxpr:
    """Returns the program with a constraint after each value whose type has an explicit sharding."""
    if program in (done := {} if done is None else done):
        return done[program]
    exempt, eqns = _about_to_move(program), []
    for eqn in program.eqns:
        if eqn.primitive.map_programs is not None:
            eqn = eqn.replace(
                params=eqn.primitive.map_programs(lambda inner: with_constraints(inner, done), eqn.params)
            )
        if eqn.primitive is ops.reshard_p and _only_retypes(eqn):
            eqn = eqn.replace(params=eqn.params | {"is_open": True})
        stated = {var: s for var in eqn.outvars if var not in exempt and (s := _stated(eqn, var))}
        free = {var: Var(var.aval) for var in stated}
        eqns.append(eqn.replace(outvars=[free.get(var, var) for var in eqn.outvars]) if free else eqn)
        for var, raw in free.items():
            params = {"sharding": stated[var], "is_open": bool(stated[var].mesh.auto_axes)}
            eqns.append(JaxprEqn(ops.reshard_p, [raw], [var], params, source_info=eqn.source_info, scope=eqn.scope))
    return done.setdefault(program, program.with_parts(eqns=eqns))


def on_blocks(*args: Any) -> list[Array]:
    """Applies a primitive on each device, to its blocks of the operands."""
    *operands, primitive, params, mesh, in_specs, out_specs = args

    def run(*blocks: Array) -> Sequence[Array]:
        out = primitive.bind(*blocks, **dict(params))
        return out if primitive.multiple_results else [out]

    return ManualRegion(mesh, mesh.axis_names, False).apply(run, operands, in_specs, out_specs)


def per_device(node: Node, independent: Sequence[int]) -> Apply | None:
    """Has each device apply the operation to its own block, if the operands are split along `independent` axes.

    Those are axes of the first result. Other arrays have them at the same places, or are scalars.
    """
    outs = node.out if node.primitive.multiple_results else [node.out]
    mesh, arrays = node.rewriter.splits.mesh, [i for i, aval in enumerate(node.avals) if aval.ndim]
    if mesh is None or not is_static(*outs[0].shape) or not arrays:
        return None
    if any(node.avals[i].shape[axis : axis + 1] != (outs[0].shape[axis],) for i in arrays for axis in independent):
        return None
    splits = max(map(node.split, arrays), key=lambda splits: sum(map(len, splits)))
    kept = [names if axis in independent else () for axis, names in enumerate(splits)]
    if not any(kept):
        return None

    def spec(aval: ShapedArray) -> PartitionSpec:
        return PartitionSpec(*kept[: aval.ndim])

    specs = tuple(map(spec, node.avals)), tuple(map(spec, outs))
    return Apply(on_blocks, node.operands, (node.primitive, tuple(node.params.items()), mesh.abstract_mesh, *specs))


@PARTITIONING.rule(ops.reshape_p, ops.transpose_p)
def rearrange_once(node: Node) -> Any:
    """Other rules rearrange an operand for each product that takes it, and each copy would be gathered by itself."""
    earlier = reuse_result(node) if node.scope.is_partitioned else None
    return earlier if earlier and earlier[0] in node.rewriter.producers else None  # Unless another rule replaced it.


def _any_by_counting(x: Array, axes: tuple) -> Array:
    return ops.ne(ops.reduce_sum(ops.convert(x, dtypes.float32), axes), 0)


@PARTITIONING.rule(ops.reduce_or)
def join_the_sums(node: Node) -> Any:
    """Only sums of one dtype share an all-reduce. A gradient's mask would otherwise take one of its own."""
    axes = node.params["axes"]
    is_across = node.out.kind == "b" and any([node.split(0)[axis] for axis in axes])
    return Apply(_any_by_counting, node.operands, (axes,)) if is_across else None


@PARTITIONING.rule(ops.fft_p)
def transform_own_rows(node: Node) -> Any:
    """The partitioner would gather the whole array on each device."""
    return per_device(node, range(node.out.ndim - len(node.params["fft_lengths"])))


@PARTITIONING.rule(ops.sort_p, ops.top_k_p, ops.Cumulative)
def work_along_own_rows(node: Node) -> Any:
    axis = node.params["dimension" if node.primitive is ops.sort_p else "axis"]
    return None if node.split(0)[axis] else per_device(node, [i for i in range(node.avals[0].ndim) if i != axis])


@PARTITIONING.rule(select_and_scatter_p)
def pool_own_examples(node: Node) -> Any:
    window = zip(*[node.params[name] for name in Window._fields])
    return per_device(node, [axis for axis, fields in enumerate(window) if fields == (1, 1, (0, 0), 1, 1)])


@PARTITIONING.rule(ops.pad_p)
def cut_by_slicing(node: Node) -> Any:
    """In every jaxlib from 0.10.2 to 0.12, the partitioner can make an invalid program of negative padding."""
    config = node.params["padding_config"]
    if (
        not node.scope.is_partitioned
        or not is_static(*itertools.chain(*config))
        or min(map(min, config), default=0) >= 0
    ):
        return None

    def pad_then_cut(x: Array, fill: Array) -> Array:
        padded = ops.pad(x, fill, [(max(low, 0), max(high, 0), between) for low, high, between in config])
        starts = [max(-low, 0) for low, _, _ in config]
        return ops.slice(padded, starts, map(operator.add, starts, node.out.shape))

    return pad_then_cut if node.out.size != 0 else lambda *_: ops.zeros(node.out)


def _filled(fill: Array, out: ShapedArray) -> Array:
    return ops.broadcast_to(fill, out.shape)


@PARTITIONING.rule(ops.slice_p)
def slice_only_padding(node: Node) -> Any:
    """In every jaxlib from 0.10.2 to 0.12, the partitioner aborts on a slice that holds nothing but padding."""
    if not node.scope.is_partitioned or not is_static(*node.avals[0].shape, *node.out.shape):
        return None
    ends = np.array([[0] * node.out.ndim, node.out.shape]) - [[0], [1]]  # The first and the last element.
    earlier: Node | None = node
    while earlier is not None and earlier.primitive in (ops.slice_p, ops.copy_p, ops.reshard_p):
        if earlier.primitive is ops.slice_p:
            ends = ends * earlier.params["strides"] + earlier.params["start_indices"]
        earlier = earlier.producer(0)
    if earlier is None or earlier.primitive is not ops.pad_p or not is_static(*earlier.out.shape):
        return None
    bounds = zip(*ends, earlier.out.shape, earlier.params["padding_config"])
    misses = any(last < low or first >= size - high for first, last, size, (low, high, _) in bounds)
    return Apply(_filled, earlier.operands[1:], (node.out,)) if misses else None
