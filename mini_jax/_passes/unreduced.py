"""Rewriting a program with unreduced values as one that computes with their terms, which no later pass need know of.

A type says only what the terms add up to. Where a value becomes unreduced, this pass looks for the sum that made it,
and leaves that unfinished; if there is none, one device takes the value and the others zeros.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.executable import resharded
from mini_jax._backend.sites import Site
from mini_jax._base.context import state
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import Atom, ClosedJaxpr, JaxprEqn, Literal, contains, join_scopes, subprograms
from mini_jax._core.primitive import any_unreduced
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray, without
from mini_jax._ops.mesh_collectives import Peers, all_gather_p
from mini_jax._passes.driver import Rules
from mini_jax._passes.expansion import expand, inline
from mini_jax._passes.terms import Terms, on_each_device, on_each_term, stacked_spec, stacked_type, term_axes
from mini_jax._sharding.devices import placement_for
from mini_jax._sharding.mesh import get_abstract_mesh
from mini_jax._sharding.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.call import Staged
from mini_jax._staged.spmd.manual import ManualRegion, shard_map_p

_FARTHEST = 100  # A sum further back is finished, so that looking for it cannot exhaust the stack.
_NO_SUMS: tuple[frozenset, int] = frozenset(), 0
_ANNOTATIONS = ops.reshard_p, ops.sharding_constraint_p
_KEEP_ZERO = *_ANNOTATIONS, ops.broadcast_in_dim_p, ops.convert_element_type_p, ops.copy_p, ops.pvary_p, ops.pcast_p


INLINING = Rules("inlining")  # So that a sum and what takes its terms stand in one program.
INLINING.rule(Staged)(inline)
INLINING.rule(lambda p: p.expand is not None and type(p).linear_in is any_unreduced)(expand)


def _is_marked(lies: Any) -> bool:
    """Whether a spec or a `MeshType` has unreduced or reduced axes."""
    return bool(lies.unreduced or lies.reduced)


def _has_marks(eqn: JaxprEqn) -> bool:
    specs = (*eqn.params["in_specs"], *eqn.params["out_specs"]) if eqn.primitive is shard_map_p else ()
    return any(map(_is_marked, [*[atom.aval.mesh_type for atom in (*eqn.invars, *eqn.outvars)], *specs]))


def _holds_marks(program: ClosedJaxpr) -> bool:
    ends = program.in_avals + program.out_avals
    return any([_is_marked(aval.mesh_type) for aval in ends]) or contains(program, _has_marks)


def _unreduced(sharding: Any) -> frozenset:
    return sharding.spec.unreduced if isinstance(sharding, NamedSharding) else frozenset()


def has_unreduced(program: ClosedJaxpr, site: Site | None) -> bool:
    """Whether anything is unreduced, or reduced: a later pass could make terms of that, by differentiating."""
    if site is None or site.mesh is None:
        return False
    return any(map(_unreduced, site.inputs + site.outputs)) or _holds_marks(program)


def _groups(eqn: JaxprEqn) -> Sequence[Sequence[int]]:
    return eqn.primitive.linear_in([atom.aval for atom in eqn.invars], **eqn.params) or ()


def _summed_dims(eqn: JaxprEqn) -> list[dict[int, int]]:
    """Returns each dimension that an operation sums over, as the one that it is in each operand that has it."""
    primitive, params = eqn.primitive, eqn.params
    if primitive is ops.reduce_sum:
        return [{0: dim} for dim in params["axes"]]
    if primitive is ops.dot_general_p:
        return [dict(enumerate(pair)) for pair in zip(*params["dimension_numbers"][0])]
    if primitive is ops.conv_general_dilated_p and params["feature_group_count"] == 1:
        return [{i: spec[1] for i, spec in enumerate(params["dimension_numbers"][:2])}]
    if primitive in (ops.scatter_add, ops.scatter_sub):
        numbers = params["dimension_numbers"]
        rows = enumerate(without(range(eqn.invars[2].aval.ndim), numbers.update_window_dims))
        return [{1: dim, 2: other} for dim, other in rows if dim not in numbers.scatter_indices_batching_dims]
    return []


def _split_sums(eqn: JaxprEqn) -> dict[Any, tuple[dict[int, int], tuple]]:
    """Returns, for each mesh axis that splits a summed dimension, that dimension and the axes that split it first."""
    found: dict[Any, tuple] = {}
    for dims in _summed_dims(eqn):
        avals = [(eqn.invars[i].aval, dim) for i, dim in dims.items()]
        splits = [axes_by_dim(aval.explicit.spec, aval.ndim)[dim] for aval, dim in avals if aval.explicit]
        names = next(filter(None, splits), ())
        found |= {name: (dims, names[:i]) for i, name in enumerate(names)}
    return found


class _Rewriter:
    """Evaluates one program on terms, under the trace that records the new one."""

    def __init__(self, program: ClosedJaxpr, args: Sequence[Terms]) -> None:
        jaxpr = self.jaxpr = program.jaxpr
        self.producers: dict[Atom, JaxprEqn] = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.uses = collections.Counter(itertools.chain(jaxpr.outvars, *[eqn.invars for eqn in jaxpr.eqns]))
        self.values: dict[Atom, Terms] = dict(zip(jaxpr.invars, args))
        self.sums: dict[Atom, tuple[frozenset, int]] = {}  # See `_note_sums`.
        for var, const in zip(jaxpr.constvars, program.consts):
            if _is_marked(const.aval.mesh_type):
                whole = const.sharding.update(spec=tuple(const.sharding.spec))
                const = resharded(const, placement_for(whole))
            self.values[var] = Terms(const)

    def run(self) -> "_Rewriter":
        line, scope = state.source, state.scope
        try:
            for eqn in self.jaxpr.eqns:
                state.source, state.scope = eqn.source_info or line, join_scopes(scope, eqn.scope)
                self.values.update(zip(eqn.outvars, self._evaluate(eqn)))
                self._note_sums(eqn)
        finally:
            state.source, state.scope = line, scope
        return self

    def _is_zero(self, atom: Atom) -> bool:
        if type(atom) is Literal:
            return not atom.val.any()
        eqn = self.producers.get(atom)
        return eqn is not None and eqn.primitive in _KEEP_ZERO and self._is_zero(eqn.invars[0])

    def _note_sums(self, eqn: JaxprEqn) -> None:
        """Records the mesh axes over which a sum lies linearly behind a value, and how many equations behind.

        That is of use only if one equation takes the value, as otherwise the sum must be finished anyway.
        """
        if len(eqn.outvars) != 1 or self.uses[var := eqn.outvars[0]] > 1 or isinstance(eqn.primitive, Staged):
            return
        if var.aval.mat.unreduced or var.aval.mat.reduced:
            return
        earlier = [self.sums.get(eqn.invars[i], _NO_SUMS) for group in _groups(eqn) for i in group]
        axes = frozenset(_split_sums(eqn)).union(*[names for names, _ in earlier]) - var.aval.mesh_type.splitting
        if axes and (depth := 1 + max([steps for _, steps in earlier])) <= _FARTHEST:
            self.sums[var] = axes, depth

    def _comes_from_sum(self, atom: Atom, name: Any) -> bool:
        return name in self.sums.get(atom, _NO_SUMS)[0]

    def read(self, atom: Atom, axes: Iterable[Any], mesh: Any, spec: PartitionSpec | None = None) -> Terms:
        """Returns a value as terms along exactly these explicit axes. `spec` is how it is about to be split."""
        axes, held = set(axes), term_axes(atom.aval)
        if (eqn := self.producers.get(atom)) and eqn.primitive is ops.reshard_p and not axes.issuperset(held):
            if axes.issuperset(term_axes(eqn.invars[0].aval)) and eqn.invars[0] not in self.sums:
                return self.read(eqn.invars[0], axes, mesh, spec)  # What was made into terms need not be added up.
        if early := [name for name in axes.difference(held) if self._comes_from_sum(atom, name)]:
            (x,) = self._linear(self.producers[atom], {*held, *early}, mesh)
        else:
            x = Terms(atom.array()) if type(atom) is Literal else self.values[atom]
        if extra := tuple([name for name in x.axes if name not in axes]):
            x = x.summed(extra, x.array.aval.explicit.mesh, spec or PartitionSpec())
        for name in mesh._in_order(axes.difference(x.axes)) if axes else ():
            x = x.spread(name, mesh)
        return x

    def _own_term(self, atom: Atom, x: Array, axes: frozenset) -> Array:
        """Returns a block as a term along these manual axes too. Of equal blocks, only the first device's counts."""
        if (more := axes - atom.aval.mat.unreduced) and not self._is_zero(atom):
            mesh = get_abstract_mesh()
            position = Peers(mesh._in_order(more), mesh._count(more)).index()
            x = ops.select(ops.eq(position, 0), x, 0)
        return ops.pvary(x, axes)

    def as_type(self, atom: Atom, aval: ShapedArray) -> Array:
        """Returns the array that stands for a value where a type is expected, as far as that is unreduced."""
        x = self.read(atom, term_axes(aval), aval.explicit and aval.explicit.mesh).array
        return self._own_term(atom, x, aval.mat.unreduced)

    def _linear(self, eqn: JaxprEqn, axes: set, mesh: Any) -> list[Terms]:
        """Applies a linear operation to each term along `axes`, and along the manual axes of its result."""
        atoms, groups, manual = eqn.invars, _groups(eqn), eqn.outvars[0].aval.mat.unreduced
        wanted: list[set] = [set() for _ in atoms]
        sums, cuts = _split_sums(eqn), []
        for name in (*axes, *manual):
            holds = [name in atom.aval.mesh_type.unreduced for atom in atoms]
            if not any(holds) and name in axes and name in sums:
                cuts.append(name)
                group: Sequence[int] = [i for i in groups[0] if i not in sums[name][0]]  # What the sum is added to.
            else:
                holds = holds if any(holds) else [self._comes_from_sum(atom, name) for atom in atoms]
                group = next((group for group in groups if any([holds[i] for i in group])), groups[0])
            for i in group:
                wanted[i].add(name)
        operands = []
        for atom, own in zip(atoms, wanted):
            # One zero can serve as every term.
            x = self.read(atom, own & axes.intersection(term_axes(atom.aval) if self._is_zero(atom) else own), mesh)
            operands.append(Terms(self._own_term(atom, x.array, manual & own), x.axes))
        for name in filter(cuts.__contains__, sums):  # From major to minor.
            dims, before = sums[name]
            for i, dim in dims.items():
                operands[i] = operands[i].cut(dim, name, mesh._count(set(before).difference(cuts)), mesh)
        order = mesh._in_order(axes) if axes else ()
        fun = (lambda x: [x]) if eqn.primitive in _ANNOTATIONS else functools.partial(_bind, eqn)
        # The CPU's rules must see each device's own product. And a batch of convolutions is a grouped one, for which
        # the partitioner gathers the operands, or aborts.
        if axes and eqn.primitive in (ops.dot_general_p, ops.conv_general_dilated_p):
            results = on_each_device(fun, operands, order, mesh, eqn.outvars[0].aval.ndim)
        else:
            results = on_each_term(fun, operands, order, mesh)
        if not axes:
            return list(map(Terms, results))
        return [Terms(x, order).split_as(var.aval.sharding.spec, mesh) for x, var in zip(results, eqn.outvars)]

    def _evaluate(self, eqn: JaxprEqn) -> list[Terms]:
        primitive, atoms, outs = eqn.primitive, eqn.invars, [var.aval for var in eqn.outvars]
        if not (_has_marks(eqn) or any(map(_holds_marks, subprograms(eqn.params)))):
            return list(map(Terms, _bind(eqn, *[self.read(atom, (), None).array for atom in atoms])))
        if primitive is shard_map_p:
            return self._mapped(eqn)
        if primitive is ops.pcast_p:
            x = self.read(atoms[0], term_axes(outs[0]), outs[0].sharding.mesh)
            return [Terms(ops.pvary(x.array, eqn.params["unreduced"]), x.axes)]
        if primitive in _ANNOTATIONS:
            sharding = eqn.params["sharding"]
            x = self.read(atoms[0], sharding.spec.unreduced, sharding.mesh.abstract_mesh, sharding.spec)
            spec = stacked_spec(sharding.spec, x.ndim, x.axes) if x.axes else tuple(sharding.spec)
            return [Terms(primitive.bind(x.array, **eqn.params | {"sharding": sharding.update(spec=spec)}), x.axes)]
        if "reduced" in eqn.params and primitive is all_gather_p:
            eqn = eqn.replace(params=eqn.params | {"reduced": False})
        if primitive.linear_in([atom.aval for atom in atoms], **eqn.params) is None or isinstance(primitive, Staged):
            return self._passed_on(eqn)
        if not any([aval.mesh_type.unreduced for aval in outs]):
            return list(map(Terms, _bind(eqn, *[self.read(atom, (), None).array for atom in atoms])))
        return self._linear(eqn, set(term_axes(outs[0])), outs[0].sharding.mesh)

    def _passed_on(self, eqn: JaxprEqn) -> list[Terms]:
        """Applies an operation whose operands reach its programs, which take the last of them, or its results."""
        expected, outs = [atom.aval for atom in eqn.invars], [var.aval for var in eqn.outvars]
        if (exported := eqn.params.get("exported")) is not None:
            args = [self.unreduced(atom, aval.explicit) for atom, aval in zip(eqn.invars, exported.in_avals)]
            return [_taken(ops.typed_like(x, _not_reduced(x.aval)), x.aval.explicit) for x in _bind(eqn, *args)]
        programs = list(subprograms(eqn.params))
        if not programs:
            expected = outs
        elif any(map(_holds_marks, programs)):
            if not eqn.primitive.propagates:
                expected[len(expected) - len(programs[0].in_avals) :] = programs[0].in_avals
            eqn = eqn.replace(params=eqn.primitive.map_programs(_rewritten, eqn.params))
        return list(map(Terms, _bind(eqn, *map(self.as_type, eqn.invars, expected)), map(term_axes, outs)))

    def _mapped(self, eqn: JaxprEqn) -> list[Terms]:
        """Has each device of a `shard_map` take and give its own terms."""
        region, params = ManualRegion.of(eqn.params), eqn.params
        body, mesh = params["jaxpr"], region.outer

        def layouts(avals: Sequence[ShapedArray], specs: Sequence[PartitionSpec]) -> Iterable[tuple]:
            """Gives each array's term axes outside, the dimensions of those that are mapped, and its new spec."""
            for aval, spec in zip(avals, specs):
                axes = mesh._in_order(spec.unreduced.union(term_axes(aval)))
                mapped = [name if name in spec.unreduced else None for name in axes]
                dims = [aval.ndim + i for i, name in enumerate(axes) if name in spec.unreduced]
                yield axes, dims, PartitionSpec(*axes_by_dim(spec, aval.ndim), *mapped)

        ins, outs = list(layouts(body.in_avals, params["in_specs"])), list(layouts(body.out_avals, params["out_specs"]))
        args = [
            self._own_term(atom, self.read(atom, axes, mesh, spec).array, aval.mat.unreduced.difference(region.axes))
            for atom, aval, (axes, _, spec) in zip(eqn.invars, body.in_avals, ins)
        ]

        def run(*blocks: Array) -> list[Array]:
            taken = [ops.squeeze(x, dims) for x, (_, dims, _) in zip(blocks, ins)]
            return [ops.expand_dims(x, dims) for x, (_, dims, _) in zip(_results(body, *taken), outs)]

        in_specs, out_specs = (tuple([spec for _, _, spec in side]) for side in (ins, outs))
        results = region.apply(run, args, in_specs, out_specs)
        return [Terms(x, axes) for x, (axes, _, _) in zip(results, outs)]

    def unreduced(self, atom: Atom, sharding: Any) -> Array:
        """Returns a value as another program takes it, which may be unreduced."""
        if not (axes := _unreduced(sharding)):
            return self.read(atom, (), None, getattr(sharding, "spec", None)).array
        return self.read(atom, axes, sharding.mesh.abstract_mesh, sharding.spec).unreduced(sharding)


def _bind(eqn: JaxprEqn, *operands: Array) -> list[Array]:
    out = state.trace.process(eqn.primitive, operands, eqn.params)
    return out if eqn.primitive.multiple_results else [out]


def _not_reduced(aval: ShapedArray) -> ShapedArray:
    return aval.update(mesh_type=aval.mesh_type.without_sums(aval.mesh_type.reduced))


def _taken(x: Array, sharding: Any) -> Terms:
    """Returns what another program has passed, which may be unreduced."""
    return Terms.of(x, sharding) if _unreduced(sharding) else Terms(x)


def _results(program: ClosedJaxpr, *args: Array) -> list[Array]:
    rewriter = _Rewriter(program, list(map(Terms, args, map(term_axes, program.in_avals)))).run()
    return [rewriter.as_type(atom, atom.aval) for atom in program.jaxpr.outvars]


def _rewritten(program: ClosedJaxpr) -> ClosedJaxpr:
    return trace_to_jaxpr(functools.partial(_results, program), list(map(stacked_type, program.in_avals)))


def with_terms(program: ClosedJaxpr, site: Site) -> ClosedJaxpr:
    """Returns the program in which only arguments and results are unreduced, as the site says that they are."""
    program = without_dead_code(program)[0]
    inputs = [s or aval.explicit for s, aval in zip(site.inputs, program.in_avals)]
    outputs = [s or aval.explicit for s, aval in zip(site.outputs, program.out_avals)]

    def run(*args: Array) -> list[Array]:
        rewriter = _Rewriter(program, list(map(_taken, args, inputs))).run()
        return list(map(rewriter.unreduced, program.jaxpr.outvars, outputs))

    return without_dead_code(trace_to_jaxpr(run, list(map(_not_reduced, program.in_avals))))[0]
