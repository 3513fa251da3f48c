"""Lowering a whole program to a StableHLO module."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Module, is_ordered
from mini_jax._backend.sites import Site, argument_sharding, committed_sharding
from mini_jax._backend.workspace import with_slots
from mini_jax._base import errors, events
from mini_jax._base.hooks import hooks
from mini_jax._base.util import pick, rarer_collections
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Target
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.shardings import DEFAULT_MEMORY

_DONOR = "jax.buffer_donor = true"


def _aliases(program: ClosedJaxpr, donated: Sequence[bool], ins: Sequence[str], outs: Sequence[str]) -> dict[int, str]:
    """Pairs each donated input with an output that can take over its memory. Both must lie in the same kind."""
    free = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
    for index, aval in enumerate(program.out_avals):
        free[syntax.tensor_type(aval), outs[index]].append(index)
    attributes, unpaired = {}, []
    for index, aval in pick(donated, enumerate(program.in_avals)):
        if outputs := free[syntax.tensor_type(aval), ins[index]]:
            attributes[index] = f"tf.aliasing_output = {outputs.popleft()} : i32"
        else:
            unpaired.append((index, aval))
    # XLA can still reuse an input for an output of another shape with as many bytes.
    sizes = collections.Counter(
        (program.out_avals[i].size * program.out_avals[i].dtype.itemsize, outs[i])
        for outputs in free.values()
        for i in outputs
    )
    wasted = []
    for index, aval in unpaired:
        size = aval.size * aval.dtype.itemsize, ins[index]
        sizes[size] -= 1
        if sizes[size] >= 0:
            attributes[index] = _DONOR
        else:
            wasted.append(str(aval))
    if wasted:
        errors.warn(f"Some donated buffers were not usable, as no result has their size: {', '.join(wasted)}.")
    return attributes


class Lowering:
    """A program as text, with what is needed to call it: `main` takes `constants`, then the `kept` inputs."""

    def __init__(
        self,
        program: ClosedJaxpr,
        name: str,
        platform: str,
        donated: Sequence[bool] = (),
        keep_unused: bool = False,
        with_lines: bool = False,
        emitter: type[Emitter] = Emitter,
        has_solvers: bool = True,
        site: Site | None = None,
    ) -> None:
        self._given = program, name, platform, donated, keep_unused, with_lines, emitter, has_solvers
        self.site: Any = site
        self.in_avals = program.in_avals
        program, self.kept = dce_jaxpr(program, None, (True,) * len(program.in_avals) if keep_unused else None)
        module = Module(platform, with_lines, site)
        takes = site and site._replace(
            inputs=tuple(pick(self.kept, site.inputs)), memories=tuple(pick(self.kept, site.memories))
        )

        def annotate(constants: Sequence[Any]) -> tuple[list[list[str]], list[list[str]]]:
            ins = (takes and takes.memories) or [DEFAULT_MEMORY] * len(program.in_avals)
            outs = self.result_memories or [DEFAULT_MEMORY] * len(program.out_avals)
            parameters, results = lay_out(
                constants, _aliases(program, pick(self.kept, donated), ins, outs) if any(donated) else {}
            )
            for attributes, kind in zip(parameters[len(constants) :] + results, [*ins, *outs]):
                if kind != DEFAULT_MEMORY:
                    attributes.append(f"mhlo.memory_kind = {syntax.string(kind)}")
            return parameters, results

        def lay_out(constants: Sequence[Any], aliases: dict[int, str]) -> tuple[list[list[str]], list[list[str]]]:
            donations = [None] * len(constants) + [aliases.get(i) for i in range(len(program.in_avals))]
            if not module.partitioned:
                return [[text] if text else [] for text in donations], [[] for _ in program.out_avals]

            def stated(sharding: Any, aval: Any) -> list[str]:
                return [f"sdy.sharding = #sdy.sharding{module.meshes.sharding(sharding, aval)}"] if sharding else []

            shardings = [argument_sharding(committed_sharding(x), self.site.mesh) for x in constants]
            avals = [x.aval for x in constants] + program.in_avals
            inputs = map(stated, shardings + pick(self.kept, self.site.inputs), avals)
            # Only XLA knows which results will be split as a donated argument is.
            parameters = [[*own, _DONOR] if text else own for own, text in zip(inputs, donations)]
            return parameters, list(map(stated, self.site.outputs, program.out_avals))

        main = emitter(module)
        with rarer_collections(), events.timed("/jax/core/compile/jaxpr_to_mlir_module_duration", fun_name=name):
            printable, self.result_memories = hooks.run_passes(program, Target(platform, has_solvers), takes)
            function = main.define("public @main", printable)
        self.constants = [array for array, _ in main.hidden.values()]
        parameters, results = (dict(enumerate(attributes)) for attributes in annotate(self.constants))
        self._main = function._replace(arg_attributes=parameters, result_attributes=results)
        self._module, self.printable, self.text = module, printable, module.text(name, self._main)
        self.name, self.program, self.inspectors = name, program, module.inspectors
        self.callbacks, self.platform = module.callbacks, platform
        self.out_avals, self.ordered = program.out_avals, is_ordered(printable)
        self.has_effects = bool(printable.effects)

    def text_with(self, slots: Sequence[ShapedArray]) -> str:
        """Returns the text of a `main` that also takes and returns the slots of a workspace."""
        module = copy.copy(self._module)
        module.functions = list(module.functions)
        return module.text(self.name, with_slots(self._main, slots, module))

    def at(self, site: Site) -> "Lowering":
        """Returns the same program lowered for another site."""
        return Lowering(*self._given, site)
