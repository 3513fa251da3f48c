"""Results that are large constants of the program, such as a sparse matrix's indices. XLA would copy them each call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mini_jax._backend.sites import Site
from mini_jax._base.util import merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.sharing import distinct


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    """Stands for a result's treedef, and takes only the leaves that are computed."""

    whole: Any
    is_constant: tuple[bool, ...]
    constants: list[Array]

    def node_data(self) -> Any:
        return type(self), None

    def unflatten(self, arrays: Sequence[Array]) -> Any:
        return self.whole.unflatten(merge(self.is_constant, arrays, map(distinct, self.constants)))


@cached_on_program
def _without(program: ClosedJaxpr, flags: tuple[bool, ...]) -> ClosedJaxpr:
    return program.with_parts(outvars=omit(flags, program.jaxpr.outvars))


def set_aside(program: ClosedJaxpr, site: Site, out_tree: Any) -> tuple[ClosedJaxpr, Site, Any]:
    """Returns the program and site that compute the other results, and what adds those that share a constant."""
    if site.mesh is not None or any((*site.outputs, *site.result_layouts)):
        return program, site, out_tree
    pairs = zip(program.jaxpr.constvars, program.consts)
    large = {var: x for var, x in pairs if not x.aval.small and x._placement is site.home}
    if not any(flags := tuple([atom in large for atom in program.jaxpr.outvars])) or all(flags):
        return program, site, out_tree
    structure = _Structure(out_tree, flags, [large[var] for var in pick(flags, program.jaxpr.outvars)])
    return _without(program, flags), site._replace(outputs=(), result_memories=()), structure
