"""Lowering a whole program to a StableHLO module."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Module, is_ordered
from mini_jax._backend.sites import Site, argument_sharding, committed_sharding, is_settled
from mini_jax._backend.workspace import with_slots
from mini_jax._base import config, errors, events
from mini_jax._base.hooks import hooks
from mini_jax._base.util import pick, rarer_collections
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Target
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.layouts import AUTO, Layout, layout_mode
from mini_jax._sharding.shardings import DEFAULT_MEMORY

_DONOR = "jax.buffer_donor = true"


def _aliases(
    program: ClosedJaxpr, donated: Sequence[bool], ins: Sequence[str], outs: Sequence[str]
) -> dict[int, int | None]:
    """Pairs each donated input with an output that can take over its memory, or with None to let XLA find one.

    Both must lie in the same kind of memory.
    """
    free = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
    for index, aval in enumerate(program.out_avals):
        free[syntax.tensor_type(aval), outs[index]].append(index)
    pairs: dict[int, int | None] = {}
    unpaired = []
    for index, aval in pick(donated, enumerate(program.in_avals)):
        if outputs := free[syntax.tensor_type(aval), ins[index]]:
            pairs[index] = outputs.popleft()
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
            pairs[index] = None
        else:
            wasted.append(str(aval))
    if wasted:
        errors.warn(f"Some donated buffers were not usable, as no result has their size: {', '.join(wasted)}.")
    return pairs


def _lie_alike(site: Site | None, argument: int, result: int, ndim: int) -> bool:
    """Whether an input and an output of one type are known to have the same blocks, in the same layout."""
    if site is None:
        return True
    usual = None if site.home.platform == "tpu" else Layout(tuple(range(ndim)))
    given, wanted = (
        (each and each[i]) or usual for each, i in ((site.layouts, argument), (site.result_layouts, result))
    )
    if AUTO in (given, wanted) or (given != wanted and not (given and wanted and given._allows(wanted))):
        return False
    if site.size == 1:
        return True
    source, target = site.inputs[argument], site.outputs[result]
    return is_settled(source) and is_settled(target) and source._tiles(ndim) == target._tiles(ndim)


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
        program = program.in_own_form()
        self._given = program, name, platform, donated, keep_unused, with_lines, emitter, has_solvers
        self.site: Any = site
        self.in_avals = program.in_avals
        program, self.kept = dce_jaxpr(program, None, (True,) * len(program.in_avals) if keep_unused else None)
        module = Module(platform, with_lines, site)
        takes = site and site._replace(
            inputs=tuple(pick(self.kept, site.inputs)),
            memories=tuple(pick(self.kept, site.memories)),
            layouts=tuple(pick(self.kept, site.layouts)),
        )

        def annotate(constants: Sequence[Any]) -> tuple[list[list[str]], list[list[str]]]:
            ins = (takes and takes.memories) or [DEFAULT_MEMORY] * len(program.in_avals)
            outs = self.result_memories or [DEFAULT_MEMORY] * len(program.out_avals)
            parameters, results = lay_out(constants)
            own = parameters[len(constants) :]
            for i, j in _aliases(program, pick(self.kept, donated), ins, outs).items() if any(donated) else ():
                is_paired = j is not None and _lie_alike(takes, i, j, program.out_avals[j].ndim)
                own[i].append(f"tf.aliasing_output = {j} : i32" if is_paired else _DONOR)
            if takes:
                stated = (
                    *zip(own, takes.layouts, program.in_avals),
                    *zip(results, takes.result_layouts, program.out_avals),
                )
                for attributes, layout, aval in stated:
                    if layout and not (layout is AUTO and is_ordered(program)):
                        attributes.append(f'mhlo.layout_mode = "{layout_mode(layout, aval)}"')
            for attributes, kind in zip(own + results, [*ins, *outs]):
                if kind != DEFAULT_MEMORY:
                    attributes.append(f"mhlo.memory_kind = {syntax.string(kind)}")
            return parameters, results

        def lay_out(constants: Sequence[Any]) -> tuple[list[list[str]], list[list[str]]]:
            if not module.partitioned:
                return [[] for _ in (*constants, *program.in_avals)], [[] for _ in program.out_avals]

            def stated(sharding: Any, aval: Any) -> list[str]:
                return [f"sdy.sharding = #sdy.sharding{module.meshes.sharding(sharding, aval)}"] if sharding else []

            shardings = [argument_sharding(committed_sharding(x), self.site.mesh) for x in constants]
            avals = [x.aval for x in constants] + program.in_avals
            inputs = map(stated, shardings + pick(self.kept, self.site.inputs), avals)
            return list(inputs), list(map(stated, self.site.outputs, program.out_avals))

        main = emitter(module)
        main.marks = dict(config.ambient_marks.value)
        with rarer_collections(), events.timed("/jax/core/compile/jaxpr_to_mlir_module_duration", fun_name=name):
            target = Target(platform, has_solvers, is_portable=emitter is not Emitter)
            printable, self.result_memories = hooks.run_passes(program, target, takes)
            function = main.define("public @main", printable)
        self.constants = [array for array, _ in main.hidden.values()]
        parameters, results = (dict(enumerate(attributes)) for attributes in annotate(self.constants))
        self._main = function._replace(arg_attributes=parameters, result_attributes=results)
        self._module, self.printable, self.text = module, printable, module.text(name, self._main)
        self.name, self.program, self.inspectors = name, program, module.inspectors
        self.callbacks, self.failures, self.platform = module.callbacks, module.failures, platform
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
