"""Running the body of a `shard_map` as it is called, so that Python can look at its blocks.

Operations are recorded, and those recorded so far run as one program as soon as a value is asked for or has an
effect. A body that asks for nothing is therefore still a single program.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, Var
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import REF_EFFECT
from mini_jax._core.shards import shards_of
from mini_jax._core.staging import StagedTracer, StagingTrace, trace_to_jaxpr
from mini_jax._core.tracing import concrete_value
from mini_jax._sharding.mesh import ambient, ambient_with
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._staged.spmd.manual import ManualRegion

# Runs a body on operands: `(program, operands, in_specs, out_specs) -> results`.
Runner = Callable[[ClosedJaxpr, Sequence[Any], Sequence[PartitionSpec], Sequence[PartitionSpec]], list[Array]]


class BlockTracer(StagedTracer):
    """The blocks that the devices of an eager `shard_map` have of one value."""

    __slots__ = ()

    def _is_common(self) -> bool:
        return self._trace.region.checked and not (self.aval.vma or self.aval.mat.unreduced)

    def _known(self) -> Array | None:
        return self._trace.value_of(self._var) if self._is_common() and not self._trace.dead else None

    def _origin(self) -> str:
        if self._is_common():
            return f"It is a block of {self._trace.name}. Python can print it, or take it as a bool or an int."
        why = "may differ between devices" if self._trace.region.checked else "is not known to be the same everywhere"
        return f"{self._made_at()} It {why}; with check_vma=True, the result of psum or pmax is."

    def __repr__(self) -> str:
        title, region = f"Traced<{self.aval}>", self._trace.region
        if self._trace.dead or type(value := concrete_value(self._trace.value_of(self._var))) is not ArrayImpl:
            return title
        if not (spec := region.spec_for(self.aval)):
            return f"{title}({value.__array__() if spec.unreduced else value})"
        names = spec[0] if isinstance(spec[0], tuple) else (spec[0],)
        places = list(itertools.product(*[range(region.outer.shape[name]) for name in names]))
        if value.sharding.is_fully_addressable:
            blocks = dict(enumerate(value._stored()))
        else:
            blocks = {shard.index[0].start or 0: shard.data._stored()[0] for shard in shards_of(value)}
        lines = [f"{title} has a block"]
        for row, block in sorted(blocks.items()):
            place = ", ".join([f"{name}={i}" for name, i in zip(names, places[row])])
            lines += [f"at mesh coordinates {place}:", str(np.asarray(block))]
        return "\n".join(lines)


class EagerBody:
    """One eager call, made outside its region. After tracing, `operands` and `specs` are the last program's."""

    def __init__(
        self, region: ManualRegion, operands: Sequence[Any], specs: Sequence[PartitionSpec], run: Runner
    ) -> None:
        self.region, self.run, self.outer, self.axes = region, run, ambient(), state.axes
        self.operands, self.specs = list(operands), list(specs)


class EagerBlocks(StagingTrace):
    """Records a body, and runs it piece by piece. `finish` returns the last piece."""

    def __init__(self, body: EagerBody, name: str, input_names: Callable[[], Sequence[str]] | None) -> None:
        super().__init__(name, input_names)
        self.body, self.region, self.arguments = body, body.region, (body.operands, body.specs)
        self.done = 0  # The number of equations that have run.
        self.computed: dict[Var, Array] = {}  # Their results that are still held, laid out as `spec_for` says.
        self.held: weakref.WeakValueDictionary[Var, BlockTracer] = weakref.WeakValueDictionary()

    def records_refs(self) -> bool:
        return True

    def tracer(self, var: Var) -> BlockTracer:
        tracer = self.held[var] = object.__new__(BlockTracer)
        tracer.aval, tracer._trace, tracer._var = var.aval, self, var
        return tracer

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        out = self.stage(primitive, args, params)
        if self.done < len(self.eqns) and self.eqns[-1].effects - {REF_EFFECT}:
            self._catch_up([])
        return out

    def value_of(self, var: Var) -> Array:
        """Returns a variable's blocks as one array, along a new leading axis if they may differ."""
        if var not in self.computed:
            self._catch_up([var] if var in self.invars else [])
        return self.computed[var]

    def _rest(self, outputs: Sequence[Any], stacks: bool) -> tuple[ClosedJaxpr, list[Any], list[PartitionSpec]]:
        """Returns the program of the equations that have yet to run, with its operands and their specs."""
        eqns = self.eqns[self.done :]
        read = dict.fromkeys(itertools.chain(*[eqn.invars for eqn in eqns], outputs))
        earlier = [var for var in read if var in self.computed and var not in self.invars]
        consts = {var: x for var, x in self.consts.items() if var in read}
        plain = ClosedJaxpr(Jaxpr(list(consts), earlier + self.invars, list(outputs), eqns), list(consts.values()))
        specs = [self.region.spec_for(var.aval) for var in earlier]

        def run(*blocks: Any) -> list[Array]:
            taken = [ops.squeeze(x, [0]) if spec else x for x, spec in zip(blocks, specs)]
            results = plain(*taken, *blocks[len(taken) :])
            stacked = [stacks and self.region.spec_for(atom.aval) for atom in outputs]
            return [ops.expand_dims(x, [0]) if flag else x for x, flag in zip(results, stacked)]

        operands = [self.computed[var] for var in earlier]
        avals = [*map(self.region.block, [x.aval for x in operands], specs), *[var.aval for var in self.invars]]
        with context.using(self.parent), self.region.entered():
            return trace_to_jaxpr(run, avals), operands + self.arguments[0], specs + self.arguments[1]

    def _catch_up(self, inputs: list[Var]) -> None:
        outputs = [var for eqn in self.eqns[self.done :] for var in eqn.outvars if var in self.held] + inputs
        program, operands, specs = self._rest(outputs, True)
        self.done, body = len(self.eqns), self.body
        with context.using(self.parent), ambient_with(**body.outer._asdict()):
            with context.changing("axes", lambda _: body.axes):
                results = body.run(program, operands, specs, [self.region.spec_for(var.aval) for var in outputs])
        self.computed = {var: x for var, x in self.computed.items() if var in self.held} | dict(zip(outputs, results))

    def finish(self, outputs: Sequence[Any]) -> ClosedJaxpr:
        if not self.done:
            return super().finish(outputs)
        program, self.body.operands, self.body.specs = self._rest(list(map(self.atom, outputs)), False)
        return program
