"""Running a compiled program on the buffers of the refs that it uses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax._backend.sites import Site
from mini_jax._base.util import cut, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.refs import AbstractRef, has_refs, is_ref
from mini_jax._core.staging import lift_tracers
from mini_jax._ops.ref_access import hold, route
from mini_jax._transforms.discharge import Flags, discharge


class InPlace(NamedTuple):
    """A program that uses refs, as it is compiled."""

    pure: ClosedJaxpr  # The values of `held` and of the arguments -> those of the written refs, and the results.
    held: list[Any]  # The refs that it closes over.
    written: Flags

    @classmethod
    def of(cls, program: ClosedJaxpr) -> "InPlace | None":
        if not has_refs(program.consts) and not any(type(aval) is AbstractRef for aval in program.in_avals):
            return None
        program, held = lift_tracers(program)
        pure, written = discharge(program)
        return cls(pure, held, written)


def staying(site: Site, written: Flags) -> Site:
    """Returns a discharged program's site, at which each written ref comes back as it lay."""
    if site.memories:
        site = site._replace(result_memories=(*pick(written, site.memories), *site.result_memories[sum(written) :]))
    return site._replace(outputs=(*pick(written, site.inputs), *site.outputs[sum(written) :])) if site.mesh else site


def run_in_place(run: Callable[[list[Array]], Sequence[Array]], args: Sequence[Any], written: Flags) -> list[Array]:
    """Runs an executable on the refs' own buffers. It takes over those that are written, and gives them back first."""
    if any(is_ref(x) and route(x)[0] is not None for x in args):
        raise TypeError("Machine code cannot take a ref that is being traced; transform the jitted function instead.")
    new, outputs = cut(run([x._value if is_ref(x) else x for x in args]), sum(written))
    for ref, value in zip(pick(written, args), new):
        hold(ref, value)
    return outputs
