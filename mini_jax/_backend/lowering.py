"""Lowering a whole program to a StableHLO module."""

import collections
from collections.abc import Sequence

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Module, is_ordered
from mini_jax._core import errors
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.prune import prune
from mini_jax._core.util import pick


def _aliases(program: ClosedJaxpr, donated: Sequence[bool]) -> dict[int, str]:
    """Pairs each donated input with an output that can take over its memory."""
    free = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
    for index, aval in enumerate(program.out_avals):
        free[syntax.tensor_type(aval)].append(index)
    attributes, unpaired = {}, []
    for index, aval in pick(donated, enumerate(program.in_avals)):
        if outputs := free[syntax.tensor_type(aval)]:
            attributes[index] = f" {{tf.aliasing_output = {outputs.popleft()} : i32}}"
        else:
            unpaired.append((index, aval))
    # XLA can still reuse an input for an output of another shape with as many bytes.
    sizes = collections.Counter(
        program.out_avals[i].size * program.out_avals[i].dtype.itemsize for outputs in free.values() for i in outputs
    )
    wasted = []
    for index, aval in unpaired:
        size = aval.size * aval.dtype.itemsize
        sizes[size] -= 1
        if sizes[size] >= 0:
            attributes[index] = " {jax.buffer_donor = true}"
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
    ) -> None:
        program, self.kept = prune(program, None, (True,) * len(program.in_avals) if keep_unused else None)
        module = Module(platform, with_lines)
        main = emitter(module)
        main.define("public @main", program, _aliases(program, pick(self.kept, donated)) if any(donated) else None)
        self.text = "\n".join([f"module @{syntax.symbol(name)} {{", *reversed(module.functions), "}", ""])
        self.constants = [array for array, _ in main.hidden.values()]
        self.callbacks, self.platform = module.callbacks, platform
        self.out_avals, self.has_effects, self.ordered = program.out_avals, bool(program.effects), is_ordered(program)
