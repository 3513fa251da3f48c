"""The layouts of a jitted function's arguments and results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._backend.sites import Site
from mini_jax._core import tree
from mini_jax._core.array import ArrayImpl
from mini_jax._core.functions import Call
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.types import ShapeDtypeStruct
from mini_jax._sharding.layouts import AUTO, Layout, check_layout, parted
from mini_jax._sharding.mesh import AbstractMesh


def apart_from_layouts(targets: Any) -> tuple[Any, Any]:
    """Returns `in_shardings` or `out_shardings` as a tree of shardings, and one of layouts or else None."""
    leaves, treedef = tree.flatten(targets)
    pairs = list(map(parted, leaves))
    if all(sharding is leaf for (sharding, _), leaf in zip(pairs, leaves)):
        return targets, None
    shardings, layouts = map(treedef.unflatten, zip(*pairs))
    return shardings, layouts


@cached_on_program
def _constrained_results(program: ClosedJaxpr) -> tuple[Layout | None, ...]:
    stated = {eqn.outvars[0]: eqn.params["layout"] for eqn in program.eqns if eqn.primitive is ops.layout_constraint_p}
    return tuple(map(stated.get, program.jaxpr.outvars))


def _own_layout(x: Any) -> Layout | None:
    """Returns the layout of an array or a stand-in, unless it is the usual one."""
    return x._placement.layout if type(x) is ArrayImpl else x._layout if isinstance(x, ShapeDtypeStruct) else None


def check_layouts(call: Call, leaves: Sequence[Any], expected: Sequence[Any]) -> None:
    """Raises if a committed argument has another layout than the one that is expected of it, if any is."""
    for i, (x, layout) in enumerate(zip(leaves, expected)):
        is_fixed = x.committed if type(x) is ArrayImpl else _own_layout(x) is not None
        if is_fixed and isinstance(layout, Layout) and not layout._allows(x.format.layout):
            raise ValueError(
                f"{call.title} takes {call.leaf_names()[i]} in {layout}, but it has {x.format.layout}. "
                "Give device_put that Format first."
            )


class StatedLayouts(NamedTuple):
    """The layouts in `in_shardings` and `out_shardings`, as prefix trees."""

    arguments: Any
    results: Any

    def of_leaves(self, call: Call, program: ClosedJaxpr, platform: str = "tpu") -> tuple[list[Any], list[Any]]:
        """Returns a layout or None for each argument and each result of a call that has been traced."""

        def spread(given: Any, treedef: Any, avals: Sequence[Any], what: str) -> list[Any]:
            if given is None:
                return [None] * treedef.num_leaves
            layouts = tree.broadcast_prefix(
                given, treedef, lambda node: node is None, (f"{what}_shardings", call.title)
            )
            names = call.leaf_names() if what == "in" else tree.leaf_paths(treedef, "result")
            for layout, aval, name in zip(layouts, avals[len(avals) - len(layouts) :], names):
                check_layout(layout, aval.shape, f"{call.title}: {name}", platform)
            return layouts

        arguments = call.in_tree if self.arguments is None else call.in_tree.children()[0]
        return (
            spread(self.arguments, arguments, program.in_avals, "in"),
            spread(self.results, call.out_tree, program.out_avals, "out"),
        )

    def at(self, site: Site, call: Call, program: ClosedJaxpr, leaves: Sequence[Any]) -> Site:
        """Returns a call's site with its layouts. An argument for which none is stated is taken as it lies."""
        own, constrained = tuple(map(_own_layout, leaves)), _constrained_results(program)
        if not any((*own, *constrained)) and self.arguments is None and self.results is None:
            return site
        ins, outs = self.of_leaves(call, program, "tpu" if isinstance(site.mesh, AbstractMesh) else site.home.platform)
        check_layouts(call, leaves, ins)
        # XLA's choice could cost a copy in each call, so a committed array keeps its layout.
        ins = [x.format.layout if s is AUTO and getattr(x, "committed", False) else s for x, s in zip(leaves, ins)]
        layouts = tuple([found or stated for found, stated in zip(own, ins)])
        results = tuple([stated or found for stated, found in zip(outs, constrained)])
        return site._replace(layouts=layouts if any(layouts) else (), result_layouts=results if any(results) else ())


def constrained_to(arrays: Sequence[Any], layouts: Sequence[Any]) -> list[Any]:
    """Applies stated layouts inside another transformation, where the compiler chooses freely in any case."""
    return [x if layout is AUTO else ops.in_layout(x, layout, "jit") for x, layout in zip(arrays, layouts)]
