"""Foreseeing how XLA's partitioner will split each value, by following the arguments' shardings forwards.

Rules use this only to choose between forms that give the same result, so a wrong guess costs time and nothing else.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax._core.jaxpr import Atom, ClosedJaxpr, JaxprEqn, Var
from mini_jax._core.propagation import propagated
from mini_jax._core.types import ShapedArray
from mini_jax._ops import reshard_p, sharding_constraint_p
from mini_jax._sharding.mesh import AxisType
from mini_jax._sharding.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.spmd.manual import shard_map_p


class Splits:
    """The values of one program that are split, each with the type that it would have if every axis were explicit."""

    def __init__(self, mesh: Any = None) -> None:
        self.mesh = mesh  # The program's, or None if nothing is followed.
        self._types: dict[Any, ShapedArray] = {}

    def state(self, var: Var, mesh: Any, spec: PartitionSpec) -> None:
        self._types.pop(var, None)
        if mesh.shape_tuple == self.mesh.shape_tuple and any(splits := axes_by_dim(spec, var.aval.ndim)):
            explicit = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Explicit))
            self._types[var] = var.aval.update(sharding=NamedSharding(explicit, PartitionSpec(*splits)))

    def of(self, atom: Atom) -> Sequence[tuple]:
        sharding = self._types[atom].explicit if atom in self._types else None
        return axes_by_dim(sharding.spec, atom.aval.ndim) if sharding else [()] * atom.aval.ndim

    def key(self, inputs: Iterable[Var]) -> tuple:
        return tuple(map(self._types.get, inputs)) if self._types else ()

    def inherit(self, new: Atom, old: Var) -> None:
        if old in self._types:
            self._types[new] = self._types[old]

    def follow(self, eqn: JaxprEqn) -> None:
        primitive, params = eqn.primitive, eqn.params
        if primitive in (reshard_p, sharding_constraint_p) and not params.get("is_open"):
            self.state(eqn.outvars[0], params["sharding"].mesh, params["sharding"].spec)
        elif primitive is shard_map_p:
            for var, spec in zip(eqn.outvars, params["out_specs"]):
                self.state(var, params["mesh"], spec)
        elif not self._types.keys().isdisjoint(eqn.invars):
            avals = [self._types.get(atom) or atom.aval.update(sharding=None) for atom in eqn.invars]
            for index, var in enumerate(eqn.outvars):
                # A barrier's results, like a sort's, go with its operands one by one.
                own = avals[index : index + 1] if not primitive.propagates and len(avals) == len(eqn.outvars) else avals
                out = var.aval.update(sharding=None)
                out = propagated(out, own, lambda i: primitive.map_dims(i, own, out, **params))  # noqa: B023
                if out.explicit is not None:
                    self._types[var] = out

    def entering(self, eqn: JaxprEqn, program: ClosedJaxpr) -> "Splits":
        """Returns what is known inside a program that takes the equation's last operands."""
        inner = Splits(self.mesh)
        inner._take(program.jaxpr.invars, self, eqn.invars)
        return inner

    def leaving(self, eqn: JaxprEqn, program: ClosedJaxpr, inner: "Splits") -> None:
        self._take(eqn.outvars, inner, program.jaxpr.outvars)

    def _take(self, variables: Sequence[Var], other: "Splits", atoms: Sequence[Atom]) -> None:
        for var, atom in zip(reversed(variables), reversed(atoms)) if other._types else ():
            if atom in other._types and atom.aval.matches(var.aval):
                self._types[var] = other._types[atom]
