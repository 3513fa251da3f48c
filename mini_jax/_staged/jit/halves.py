"""Compiling a long CPU program as two executables at the same time.

Most of XLA's work on a long program is done by one thread, and grows faster than the length. A training step divides
well: its tail, the optimizer, is about half of the equations and shares few kernels with the model.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax._backend.executable import Executable, executable_for
from mini_jax._backend.sites import Site
from mini_jax._base import config
from mini_jax._base.util import merge, omit, pick
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program, subprograms, total_bytes
from mini_jax._ops.conversion import Identity, convert_element_type_p
from mini_jax._ops.families import Elementwise, Movement
from mini_jax._ops.reductions import Reduction
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.custom.custom_call import CustomCall

SHORTEST_HALF = 1000  # Equations, below which a second compilation costs what it saves.
# Two calls cost each array a few microseconds more than one. Writing this much takes some twenty times as long.
LEAST_BYTES_PER_ARRAY = 256 << 10


class Cut(NamedTuple):
    """Both halves take the program's inputs. The body's last results are the tail's further inputs."""

    body: ClosedJaxpr
    tail: ClosedJaxpr
    from_tail: list[bool]  # For each result of the whole.


def _is_light(eqn: JaxprEqn) -> bool:
    """Whether an equation is of the kind that optimizers are made of."""
    if isinstance(eqn.primitive, CallPrimitive | CustomCall):
        return all(map(_is_all_light, subprograms(eqn.params)))
    if isinstance(eqn.primitive, Reduction):
        return eqn.outvars[0].aval.size == 1
    return isinstance(eqn.primitive, Elementwise | Movement | Identity) or eqn.primitive is convert_element_type_p


@cached_on_program
def _is_all_light(program: ClosedJaxpr) -> bool:
    return all(map(_is_light, program.eqns))


def _cut(program: ClosedJaxpr) -> Cut | None:
    """Returns the equations that lead to a heavy one, and the rest, unless it does not pay to part them."""
    if program.effects or len(program.eqns) < 2 * SHORTEST_HALF:
        return None
    program, needed, in_body = without_dead_code(program)[0], set(), []  # type: ignore[var-annotated]
    for eqn in reversed(program.eqns):
        in_body.append(not needed.isdisjoint(eqn.outvars) or not _is_light(eqn))
        needed.update(eqn.invars if in_body[-1] else ())
    body, tail = pick(in_body[::-1], program.eqns), omit(in_body[::-1], program.eqns)
    made = dict.fromkeys(var for eqn in body for var in eqn.outvars)
    passed: list[Any] = list(dict.fromkeys(atom for eqn in tail for atom in eqn.invars if atom in made))
    inputs, outputs = program.jaxpr.invars, program.jaxpr.outvars
    if min(len(body), len(tail)) < SHORTEST_HALF or total_bytes(passed) > total_bytes(inputs):
        return None
    if total_bytes(list(made)) < LEAST_BYTES_PER_ARRAY * (len(inputs) + len(passed)):
        return None
    from_tail = [atom not in made for atom in outputs]
    return Cut(
        program.with_parts(eqns=body, outvars=omit(from_tail, outputs) + passed),
        program.with_parts(eqns=tail, invars=inputs + passed, outvars=pick(from_tail, outputs)),
        from_tail,
    )


def _donations(cut: Cut, donated: Sequence[bool]) -> tuple[tuple[bool, ...], tuple[bool, ...]] | None:
    """Returns what each half may overwrite, or None if a donated input has no result of its type in its last half."""

    def take(free: collections.Counter, var: Var) -> bool:
        free[kind := (var.aval.shape, var.aval.dtype)] -= 1
        return free[kind] >= 0

    own = cut.body.out_avals[: cut.from_tail.count(False)], cut.tail.out_avals
    free = [collections.Counter((aval.shape, aval.dtype) for aval in avals) for avals in own]
    inputs, in_tail = cut.body.jaxpr.invars, without_dead_code(cut.tail)[1]
    if not all(take(free[var in in_tail], var) for var in pick(donated, inputs)):
        return None
    flags = list(zip(donated or [False] * len(inputs), inputs))
    passed = [take(free[1], var) for var in cut.tail.jaxpr.invars[len(inputs) :]]
    return (
        tuple([flag and var not in in_tail for flag, var in flags]),
        (*[flag and var in in_tail for flag, var in flags], *passed),
    )


class CompiledHalves(NamedTuple):
    """Two executables that are called as one."""

    body: Executable
    tail: Executable
    from_tail: list[bool]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        results, count = self.body(args), self.from_tail.count(False)
        return merge(self.from_tail, results[:count], self.tail([*args, *results[count:]]))


def halves_for(
    program: ClosedJaxpr, name: str, site: Site, donated: tuple[bool, ...], options: tuple
) -> CompiledHalves | None:
    """Returns the program compiled in halves, or None if it is better left whole."""
    is_plain = site.home.platform == "cpu" and site.mesh is None and not any((*site.outputs, *site.memories))
    if (
        not is_plain
        or site.layouts
        or site.result_layouts
        or config.ambient_marks.value
        or not config.optional_passes.value
    ):
        return None
    if (halves := program.memo.get(key := (CompiledHalves, site, donated, options), False)) is False:
        halves = None
        if (cut := _cut(program)) and (flags := _donations(cut, donated)):
            compiled = functools.partial(executable_for, site=Site(site.home), options=options, keeps_memory=True)
            tail = functools.partial(compiled, cut.tail, f"{name}_tail", donated=flags[1])
            halves = CompiledHalves(compiled(cut.body, name, donated=flags[0], meanwhile=tail), tail(), cut.from_tail)
        program.memo.store(key, halves)
    return halves
