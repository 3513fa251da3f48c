"""Following which values lie in the host's memory, and fetching each one where an operation needs it.

XLA can only move, slice and stack values there. Anything else it would compute on the host, or refuse.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._backend.sites import Site, memory_for
from mini_jax._base.util import cut
from mini_jax._core.jaxpr import Atom, ClosedJaxpr, JaxprEqn, Var, cached_on_program, subprograms
from mini_jax._sharding.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._sharding.shardings import DEFAULT_MEMORY, NamedSharding
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.checkpoint import name_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.spmd.manual import shard_map_p

_CARRIERS = ops.optimization_barrier_p, ops.copy_p, ops.stop_gradient_p, ops.pvary_p, name_p
_ON_HOST = "_xla_compute_type", "host"  # The mark of `compute_on("device_host")`.
PLACERS = {ops.to_memory_p, ops.device_put_p, ops.reshard_p, ops.sharding_constraint_p}


class _Place(NamedTuple):
    kind: str
    splits: tuple | None = None  # The mesh axes that split each dimension, if they are known.
    is_sent: bool = False  # Whether it has just come from the device. Only then can XLA stack it on the host.

    def is_split(self, dim: int) -> bool:
        return bool(self.splits and self.splits[dim])


_DEVICE = _Place(DEFAULT_MEMORY)


def _splits(atom: Atom, spec: PartitionSpec) -> tuple:
    return tuple(axes_by_dim(spec, atom.aval.ndim))


def _destination(eqn: JaxprEqn) -> str:
    """Returns the memory that one of `PLACERS` asks for."""
    params = eqn.params
    if eqn.primitive is ops.to_memory_p:
        return params["kind"]
    return (params["placement"].sharding if eqn.primitive is ops.device_put_p else params["sharding"]).memory_kind


@cached_on_program
def _names_a_memory(program: ClosedJaxpr) -> bool:
    """Every program is asked this, and `contains` would look through the parameters of all its equations."""
    for eqn in program.eqns:
        if eqn.primitive in PLACERS:
            if eqn.primitive is ops.to_memory_p or _destination(eqn) != DEFAULT_MEMORY:
                return True
        elif eqn.primitive.map_programs is not None and any(map(_names_a_memory, subprograms(eqn.params))):
            return True
    return False


def _only_changes_unit_axes(eqn: JaxprEqn) -> bool:
    if eqn.primitive not in (ops.reshape_p, ops.squeeze_p, ops.broadcast_in_dim_p):
        return False
    before, after = ([size for size in atom.aval.shape if size != 1] for atom in (eqn.invars[0], eqn.outvars[0]))
    return before == after


def _cuts_within_blocks(eqn: JaxprEqn, place: _Place) -> bool:
    if eqn.primitive not in (ops.slice_p, ops.dynamic_slice_p):
        return False
    sizes = zip(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)
    return not any(before != after and place.is_split(dim) for dim, (before, after) in enumerate(sizes))


class _Follower:
    """Builds the new form of one program, an equation at a time."""

    def __init__(self, program: ClosedJaxpr, places: Sequence[_Place]) -> None:
        self.program, self.eqns = program, list[JaxprEqn]()
        self.places: dict[Atom, _Place] = dict(zip(program.jaxpr.invars, places))
        self.fetched: dict[Atom, Atom] = {}
        self.bound_for: dict[Atom, tuple] = {}  # For a result that nothing else uses: its memory, and a row's layout.

    def place_of(self, atom: Atom) -> _Place:
        place = self.places.get(atom, _DEVICE)
        return _DEVICE if place.kind == DEFAULT_MEMORY else place

    def add(self, eqn: JaxprEqn, places: Sequence[_Place] = ()) -> None:
        self.eqns.append(eqn)
        self.places.update(zip(eqn.outvars, places))

    def moved(self, atom: Atom, kind: str, result: Var | None = None) -> Atom:
        """Returns a value in a memory, under the name `result` if one is given."""
        place, kind = self.place_of(atom), memory_for(atom.aval, kind)
        if place.kind == kind:
            if result is not None:
                self.add(JaxprEqn(ops.copy_p, [atom], [result], {}), [place])
            return result or atom
        source, result = atom if kind == DEFAULT_MEMORY else self.on_device(atom), result or Var(atom.aval)
        self.add(JaxprEqn(ops.to_memory_p, [source], [result], {"kind": kind}), [_Place(kind, is_sent=True)])
        return result

    def on_device(self, atom: Atom) -> Atom:
        if atom not in self.fetched:
            self.fetched[atom] = self.moved(atom, DEFAULT_MEMORY)
        return self.fetched[atom]

    def ready_for(self, atom: Atom, spec: PartitionSpec) -> Atom:
        """Returns a value that can be laid out so. Only devices exchange blocks."""
        return atom if self.place_of(atom).splits in (None, _splits(atom, spec)) else self.on_device(atom)

    def sent(self, atom: Atom, kind: str, layout: NamedSharding | None) -> Atom:
        """`moved`, for a result that is to lie so on a mesh."""
        atom = atom if layout is None else self.ready_for(atom, layout.spec)
        if layout is not None and self.place_of(atom) == _DEVICE and kind != DEFAULT_MEMORY:
            laid_out = Var(atom.aval.update(sharding=None))  # An explicit type would be restated on the host.
            self.add(JaxprEqn(ops.sharding_constraint_p, [atom], [laid_out], {"sharding": layout}))
            atom = laid_out
        return self.moved(atom, kind)

    def add_then_move(self, eqn: JaxprEqn, place: _Place, kind: str) -> None:
        self.add(eqn.replace(outvars=[raw := Var(eqn.outvars[0].aval)]), [place])
        self.moved(raw, kind, eqn.outvars[0])

    def walk(self) -> "_Follower":
        for eqn in self.program.eqns:
            primitive, places = eqn.primitive, list(map(self.place_of, eqn.invars))
            if primitive in PLACERS:
                self.visit_placer(eqn)
            elif primitive in _CARRIERS or (_only_changes_unit_axes(eqn) and places[0].splits is None):
                self.add(eqn, places)
            elif places and places[0] != _DEVICE and _cuts_within_blocks(eqn, places[0]):
                operands = [eqn.invars[0], *map(self.on_device, eqn.invars[1:])]
                self.add_then_move(eqn.replace(invars=operands), places[0], DEFAULT_MEMORY)
            elif primitive is scan_p:
                self.visit_scan(eqn)
            elif primitive is while_p:
                operands, inside = self.entering_loop(eqn, len(eqn.outvars))
                params = primitive.map_programs(functools.partial(_ending_on_device, places=inside), eqn.params)
                self.add(eqn.replace(invars=operands, params=params))
            elif primitive is shard_map_p:
                operands = list(map(self.ready_for, eqn.invars, eqn.params["in_specs"]))
                self.visit_call(eqn, operands, [self.place_of(x)._replace(splits=None) for x in operands])
            elif _ON_HOST in eqn.params.get("marks", ()):  # XLA brings such a call its operands, and takes its results.
                self.add(eqn)
            elif isinstance(primitive, CallPrimitive):
                self.visit_call(eqn, eqn.invars, places)
            else:
                params = primitive.map_programs(_as_branch, eqn.params) if primitive.map_programs else eqn.params
                self.add(eqn.replace(invars=list(map(self.on_device, eqn.invars)), params=params))
        return self

    def visit_placer(self, eqn: JaxprEqn) -> None:
        (x,), kind = eqn.invars, _destination(eqn)
        if eqn.primitive is ops.to_memory_p:
            self.moved(x, kind, eqn.outvars[0])
            return
        x = x if eqn.primitive is ops.device_put_p else self.ready_for(x, eqn.params["sharding"].spec)
        x = x if self.place_of(x).kind == kind else self.on_device(x)
        self.add_then_move(eqn.replace(invars=[x]), self.place_of(x), kind)

    def visit_call(self, eqn: JaxprEqn, operands: list[Atom], places: Sequence[_Place]) -> None:
        program, results = _Follower(eqn.params["jaxpr"], places).walk().finish()
        self.add(eqn.replace(invars=operands, params=eqn.params | {"jaxpr": program}), results)

    def entering_loop(self, eqn: JaxprEqn, num_carry: int) -> tuple[list[Atom], list[_Place]]:
        """Returns a loop's operands and their places. The carry lies on the device, as do rows that are spread out."""
        consts, carry, xs = cut(eqn.invars, eqn.params["num_consts"], num_carry)
        xs = [self.on_device(x) if self.place_of(x).is_split(0) else x for x in xs]
        operands = [*consts, *map(self.on_device, carry), *xs]
        return operands, [self.place_of(x)._replace(is_sent=False) for x in operands]

    def visit_scan(self, eqn: JaxprEqn) -> None:
        """Each step fetches its rows, and sends those that are stacked on the host."""
        program, num_carry = eqn.params["jaxpr"], eqn.params["num_carry"]
        operands, inside = self.entering_loop(eqn, num_carry)
        others, rows = cut(program.jaxpr.invars, eqn.params["num_consts"] + num_carry)
        given = [Var(row.aval) for row in rows]
        body = _Follower(program.with_parts(invars=others + given), inside)
        for source, row in zip(given, rows):
            body.moved(source, DEFAULT_MEMORY, row)
        carry, ys = cut(body.walk().program.jaxpr.outvars, num_carry)
        outputs = list(map(body.on_device, carry))
        for y, place, stack in zip(ys, map(body.place_of, ys), eqn.outvars[num_carry:]):
            kind, layout = self.bound_for.get(stack, (place.kind, None))
            outputs.append(body.sent(y if place.is_sent else body.on_device(y), memory_for(stack.aval, kind), layout))
        program, results = body.finish(outputs)
        self.add(
            eqn.replace(invars=operands, params=eqn.params | {"jaxpr": program}), [_Place(x.kind) for x in results]
        )

    def finish(self, outputs: list[Any] | None = None) -> tuple[ClosedJaxpr, list[_Place]]:
        outputs = self.program.jaxpr.outvars if outputs is None else outputs
        return self.program.with_parts(eqns=self.eqns, outvars=outputs), list(map(self.place_of, outputs))


def _ending_on_device(program: ClosedJaxpr, places: Sequence[_Place]) -> ClosedJaxpr:
    follower = _Follower(program, places).walk()
    return follower.finish(list(map(follower.on_device, program.jaxpr.outvars)))[0]


def _as_branch(program: ClosedJaxpr) -> ClosedJaxpr:
    """A branch takes and gives values on the device. XLA refuses one that ends with a move, but not with a barrier."""
    if not _names_a_memory(program):
        return program
    program, results = _ending_on_device(program, ()), list(map(Var, program.out_avals))
    barrier = JaxprEqn(ops.optimization_barrier_p, program.jaxpr.outvars, results, {})
    return program.with_parts(eqns=program.eqns + [barrier] * bool(results), outvars=results)


def _can_be_streamed(result: Atom, layout: NamedSharding | None) -> bool:
    """Whether a scan can write each row of a result straight to where it is to lie."""
    if layout is None:
        return True
    typed = result.aval.explicit or layout
    return not any(layout.spec[:1]) and _splits(result, typed.spec) == _splits(result, layout.spec)


def with_moves(program: ClosedJaxpr, site: Site | None) -> tuple[ClosedJaxpr, list[str]]:
    """Returns a program in which `to_memory` is every move, and the memory of each result unless none is used."""
    given, wanted = (site.memories, site.result_memories) if site else ((), ())
    if not given and set(wanted) <= {None, DEFAULT_MEMORY} and not _names_a_memory(program):
        return program, []
    inputs, outputs = program.jaxpr.invars, list(program.jaxpr.outvars)
    ins, outs = (site.inputs, site.outputs) if site and site.size > 1 else ([None] * len(inputs), [None] * len(outputs))
    follower = _Follower(program, [_Place(kind, s and _splits(x, s.spec)) for x, kind, s in zip(inputs, given, ins)])
    operands = {atom for eqn in program.eqns for atom in eqn.invars}
    for atom, kind, layout in zip(outputs, wanted, outs):
        if kind and atom not in operands and _can_be_streamed(atom, layout):
            follower.bound_for[atom] = kind, layout and layout.update(spec=layout.spec[1:])
    follower.walk()
    for i, (atom, kind, layout) in enumerate(zip(outputs, wanted, outs)):
        outputs[i] = atom if kind is None else follower.sent(atom, kind, layout)
    program, places = follower.finish(outputs)
    return program, [place.kind for place in places]
