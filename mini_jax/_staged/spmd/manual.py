"""The `shard_map` primitive: a program that each device runs on its own block of the operands."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value, is_ordered
from mini_jax._backend.syntax import TOKEN
from mini_jax._base import context
from mini_jax._base.util import cut, omit, pick
from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, cached_on_program, contains
from mini_jax._core.primitive import any_unreduced
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.mesh_collectives import Peers, psum_p
from mini_jax._sharding.mesh import AbstractMesh, AxisType, ambient_with, as_names
from mini_jax._sharding.mesh_types import ManualAxisType, typed_axes
from mini_jax._sharding.partition_spec import (
    PartitionSpec,
    axes_by_dim,
    axes_in,
    axes_named,
    for_cotangent,
    restricted,
    with_entry,
)
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged import retyping
from mini_jax._staged.call import Checked, Staged, or_none
from mini_jax._transforms.batching import Axis, batch_jaxpr
from mini_jax._transforms.jvp import jvp_jaxpr, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace, Policy, partial_eval_jaxpr
from mini_jax._transforms.transpose import transpose_jaxpr

Specs = tuple[PartitionSpec, ...]
Flags = tuple[bool, ...]


class ManualRegion(NamedTuple):
    """The inside of one `shard_map`."""

    outer: AbstractMesh
    axes: tuple[Any, ...]  # Those that become manual, in the mesh's order.
    checked: bool

    @classmethod
    def of(cls, params: dict[str, Any]) -> "ManualRegion":
        return cls(params["mesh"].abstract_mesh, params["manual_axes"], params["check_vma"])

    @property
    def inner(self) -> AbstractMesh:
        return self.outer.update_axis_types(dict.fromkeys(self.axes, AxisType.Manual))

    def entered(self) -> contextlib.ExitStack:
        axes = [context.named_axis(name, self.outer.shape[name], on_mesh=True) for name in self.inner.manual_axes]
        return context.all_of(ambient_with(abstract=self.inner, checked=self.checked), *axes)

    def varying(self, aval: ShapedArray, spec: PartitionSpec) -> ShapedArray:
        """Returns the type of a block, with what its `spec` says about the manual axes."""
        if not self.checked:
            return aval
        lies = aval.mesh_type.varying_also(typed_axes(self.outer, axes_in(spec)))
        return aval.update(mesh_type=lies.cast(spec.unreduced, lies.manual.reduced | spec.reduced))

    def block(self, aval: ShapedArray, spec: PartitionSpec) -> ShapedArray:
        """Returns the type inside, of an array that is split by `spec`."""
        shape = [size // self.outer._count(names) for size, names in zip(aval.shape, axes_by_dim(spec, aval.ndim))]
        sharding = aval.explicit and NamedSharding(self.inner, aval.explicit.spec)
        return self.varying(aval.update(shape, sharding=sharding), spec)

    def whole(self, aval: ShapedArray, spec: PartitionSpec) -> ShapedArray:
        """Returns the type outside, of blocks that are joined by `spec`."""
        inside = restricted(aval.sharding.spec, set(self.outer.axis_names).difference(self.axes), aval.ndim)
        splits, rest = axes_by_dim(spec, aval.ndim), axes_by_dim(inside, aval.ndim)
        shape = [size * self.outer._count(names) for size, names in zip(aval.shape, splits)]
        entries = [names + more for names, more in zip(splits, rest)]
        outside = PartitionSpec(
            *entries, unreduced=spec.unreduced | inside.unreduced, reduced=spec.reduced | inside.reduced
        )
        manual = ManualAxisType(*[axes.difference(self.axes) for axes in aval.mat])
        return aval.update(shape, sharding=NamedSharding(self.outer, outside), manual_axis_type=manual)

    def apply(self, fun: Callable, operands: Sequence[Array], in_specs: Specs, out_specs: Specs) -> list[Array]:
        """Maps library code, from blocks to a list of blocks, over the region."""
        with self.entered():
            program = trace_to_jaxpr(fun, list(map(self.block, [x.aval for x in operands], in_specs)))
        how = {"mesh": self.outer, "manual_axes": self.axes, "check_vma": self.checked}
        return shard_map_p.bind(*operands, jaxpr=program, in_specs=in_specs, out_specs=out_specs, **how)

    def unnamed(self, spec: PartitionSpec) -> tuple[Any, ...]:
        """Returns the axes along which a spec says that the devices have the same block."""
        return tuple([name for name in self.axes if name not in axes_in(spec) and name not in spec.unreduced])

    def spec_for(self, aval: ShapedArray) -> PartitionSpec:
        """Returns the spec that takes any block out and in again. Those that differ must have a leading axis of 1."""
        names = [name for name in self.axes if name in aval.vma or not self.checked]
        unreduced, reduced = aval.mat.unreduced.intersection(self.axes), aval.mat.reduced.intersection(self.axes)
        reduced = reduced.intersection(self.outer.explicit_axes)
        return PartitionSpec(*[names] if names else [], unreduced=unreduced, reduced=reduced)


@cached_on_program
def _halves(program: ClosedJaxpr, unknown: Flags, policy: Policy, hoisting: bool, region: ManualRegion) -> tuple:
    """Returns the halves, in which residuals that differ between devices are stacked along a new first axis."""
    halves = partial_eval_jaxpr(program, unknown, policy, None, None, hoisting)
    count, avals = halves.num_known, halves.known.out_avals[halves.num_known :]
    specs = tuple(map(region.spec_for, avals))

    def known(*args: Array) -> list[Array]:
        outputs, residuals = cut(halves.known(*args), count)
        return outputs + [ops.expand_dims(x, [0]) if spec else x for x, spec in zip(residuals, specs)]

    def staged(*args: Array) -> list[Array]:
        return halves.staged(*[ops.reshape(x, aval.shape) for x, aval in zip(args, avals)], *args[len(avals) :])

    first = trace_to_jaxpr(known, halves.known.in_avals)
    second = trace_to_jaxpr(staged, first.out_avals[count:] + program.in_avals)
    return first, second, specs, halves.unknown_outputs


@cached_on_program
def _summing_copies(back: ClosedJaxpr, region: ManualRegion, in_specs: Specs, out_specs: Specs) -> ClosedJaxpr:
    """Completes a transposed program whose types do not say what varies: the specs say it instead.

    An output that is copied over some axes gives each copy a share of its cotangent, and such an input sums theirs.
    The specs are those of the cotangents.
    """

    def shared(x: Array, spec: PartitionSpec) -> Array:
        copies = region.outer._count(set(region.unnamed(spec)) - spec.reduced)
        return x if copies == 1 else ops.div(x, copies)

    def summed(x: Array, spec: PartitionSpec) -> Array:
        if axes := region.unnamed(spec):
            x = psum_p.bind(x, peers=Peers(axes, region.outer._count(axes), None, False))
        # Each term has all of its sum's cotangent. Nothing here says that they agree, so they are averaged.
        return ops.div(x, region.outer._count(spec.reduced)) if spec.reduced else x

    def run(*args: Array) -> list[Array]:
        known, cotangents = cut(args, len(args) - len(out_specs))
        return list(map(summed, back(*known, *map(shared, cotangents, out_specs)), in_specs))

    return trace_to_jaxpr(run, back.in_avals)


@cached_on_program
def _checked_body(program: ClosedJaxpr, checker: Any) -> Any:
    def stacked(*args: Array) -> Checked:
        error, outputs = checker.instrument(program).run(*args)
        return tree.map(lambda x: ops.expand_dims(x, [0]), error), outputs

    return checker.trace(stacked, program.in_avals)


class _ShardMap(Staged):
    propagates, linear_in = False, any_unreduced

    def retype_programs(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> dict[str, Any]:
        region, program = ManualRegion.of(params), params["jaxpr"]
        with region.entered():
            blocks = map(region.block, avals, params["in_specs"])
            program = retyping.taking(program, retyping.joined_types(program.in_avals, blocks))
            program = retyping.giving(program, tuple(map(region.varying, program.out_avals, params["out_specs"])))
        return params | {"jaxpr": program}

    def infer(self, *avals: ShapedArray, jaxpr: ClosedJaxpr, in_specs: Specs, out_specs: Specs, **how: Any) -> Any:
        region = ManualRegion.of(how)
        self.check_operands(list(map(region.block, avals, in_specs)), jaxpr.in_avals)
        return list(map(region.whole, jaxpr.out_avals, out_specs))

    def lower(
        self,
        emit: Emitter,
        out: Any,
        *operands: Value,
        jaxpr: ClosedJaxpr,
        in_specs: Specs,
        out_specs: Specs,
        **how: Any,
    ) -> Any:
        region = ManualRegion.of(how)
        inputs, outputs = list(zip(operands, in_specs, jaxpr.in_avals)), list(zip(out, out_specs))
        if ordered := is_ordered(jaxpr):  # Each device keeps its own effects in order.
            inputs.append((emit.token, PartitionSpec(), TOKEN))
            outputs.append((TOKEN, PartitionSpec()))

        def write(inner: Emitter, *args: Any) -> list[Any]:
            return inner.with_token(inner.inline(jaxpr, inner.take_token(args, ordered)), ordered)

        return emit.take_token(emit.manual(region.inner, region.axes, write, inputs, outputs), ordered)

    def jvp(
        self, primals: Any, tangents: Any, *, jaxpr: ClosedJaxpr, in_specs: Specs, out_specs: Specs, **how: Any
    ) -> tuple[Any, Any]:
        nonzero = tuple(map(is_nonzero, tangents))
        with ManualRegion.of(how).entered():
            program, nonzero_out = jvp_jaxpr(jaxpr, nonzero)
        in_specs, out_specs = (*in_specs, *pick(nonzero, in_specs)), (*out_specs, *pick(nonzero_out, out_specs))
        args = [*primals, *pick(nonzero, tangents)]
        results = self.bind(*args, jaxpr=program, in_specs=in_specs, out_specs=out_specs, **how)
        outputs, out_tangents = cut(results, len(nonzero_out))
        return outputs, with_zeros(nonzero_out, out_tangents, outputs)

    def partial_eval(
        self, trace: PartialTrace, args: Any, *, jaxpr: ClosedJaxpr, in_specs: Specs, out_specs: Specs, **how: Any
    ) -> list[Any]:
        region, unknown = ManualRegion.of(how), trace.unknowns(args)
        with region.entered():
            first, second, saved, unknown_outputs = _halves(jaxpr, unknown, trace.policy, trace.hoisting, region)
        specs = {"in_specs": tuple(omit(unknown, in_specs)), "out_specs": (*omit(unknown_outputs, out_specs), *saved)}
        is_needed = first.out_avals or first.effects
        results = trace.compute(self, omit(unknown, args), {"jaxpr": first, **specs, **how}) if is_needed else []
        known, residuals = cut(results, unknown_outputs.count(False))
        later = out_specs if trace.policy is not None else tuple(pick(unknown_outputs, out_specs))
        params = {"jaxpr": second, "in_specs": saved + in_specs, "out_specs": later, **how}
        return trace.join(unknown_outputs, known, trace.stage(self, [*residuals, *args], params))

    def transpose(
        self, cotangents: Any, *args: Any, jaxpr: ClosedJaxpr, in_specs: Specs, out_specs: Specs, **how: Any
    ) -> list[Any]:
        region, linear, nonzero = ManualRegion.of(how), tuple(map(is_linear, args)), tuple(map(is_nonzero, cotangents))
        with region.entered():
            program, gets_share, _ = transpose_jaxpr(jaxpr, linear, nonzero)
            given = tuple(map(for_cotangent, pick(nonzero, out_specs)))
            wanted = tuple(map(for_cotangent, pick(gets_share, pick(linear, in_specs))))
            if not region.checked:
                program = _summing_copies(program, region, wanted, given)
        operands, specs = [*omit(linear, args), *pick(nonzero, cotangents)], (*omit(linear, in_specs), *given)
        cts = self.bind(*operands, jaxpr=program, in_specs=specs, out_specs=wanted, **how)
        return or_none(linear, or_none(gets_share, cts))

    def batch_over(
        self, axis: Axis, args: Any, dims: Any, /, *, jaxpr: ClosedJaxpr, in_specs: Specs, out_specs: Specs, **how: Any
    ) -> tuple[Any, Any]:
        region, named = ManualRegion.of(how), {name for spec in in_specs + out_specs for name in axes_named(spec)}
        if region.checked and (clash := named.intersection(as_names(axis.spmd_name), region.outer.auto_axes)):
            raise ValueError(f"vmap's spmd_axis_name takes the axes {clash}, so shard_map's specs cannot use them too.")
        typed = [x.aval.sharding.spec[dim] for x, dim in zip(args, dims) if dim is not None]
        asked = as_names(axis.spmd_name or next(filter(None, typed), None))
        # Each device can take its own part of the batch, unless the program communicates along those axes.
        names = tuple([name for name in asked if name in region.axes and name not in named])
        if axis.size % region.outer._count(names) or contains(jaxpr, _Communicates(frozenset(names))):
            names = ()
        if self.uses_axis(axis.name, {"jaxpr": jaxpr}):
            names = ()
        rest = tuple([name for name in as_names(axis.spmd_name) if name not in region.axes]) or None
        with region.entered():
            program, out_dims = batch_jaxpr(jaxpr, Axis(axis.name, axis.size // region.outer._count(names), rest), dims)

        def batched(specs: Specs, positions: Sequence[int | None]) -> Specs:
            return tuple([s if dim is None else with_entry(s, dim, names) for s, dim in zip(specs, positions)])

        specs = {"in_specs": batched(in_specs, dims), "out_specs": batched(out_specs, out_dims)}
        return self.bind(
            *args, **self.retype_programs([x.aval for x in args], {"jaxpr": program, **specs, **how})
        ), out_dims

    def checked(self, checker: Any, *args: Any, jaxpr: ClosedJaxpr, out_specs: Specs, **how: Any) -> Checked:
        region = ManualRegion.of(how)
        with region.entered():
            inner = _checked_body(jaxpr, checker)
        specs = (PartitionSpec(region.axes or None),) * inner.error_tree.num_leaves + out_specs
        errors, outputs = inner.unpack(self.bind(*args, jaxpr=inner.program, out_specs=specs, **how))
        return checker.first_of(errors, "shard {} of a shard_map"), outputs

    def dce(self, eqn: JaxprEqn, used_outputs: Flags) -> JaxprEqn:
        program, used = dce_jaxpr(eqn.params["jaxpr"], used_outputs)
        if program is eqn.params["jaxpr"]:
            return eqn
        in_specs, out_specs = pick(used, eqn.params["in_specs"]), pick(used_outputs, eqn.params["out_specs"])
        params = eqn.params | {"jaxpr": program, "in_specs": tuple(in_specs), "out_specs": tuple(out_specs)}
        return eqn.replace(invars=pick(used, eqn.invars), outvars=pick(used_outputs, eqn.outvars), params=params)


@dataclasses.dataclass(frozen=True)
class _Communicates:
    """Tests whether an equation depends on a device's position along any of some axes."""

    axes: frozenset

    def __call__(self, eqn: JaxprEqn) -> bool:
        return "peers" in eqn.params and not self.axes.isdisjoint(eqn.params["peers"].axes)


shard_map_p = _ShardMap("shard_map")
