"""Equations as users read and write them: with JAX's constructor, parameters and source information."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mini_jax._base import source
from mini_jax._core import jaxpr
from mini_jax._core.jaxpr import Var
from mini_jax._core.primitive import Effect, Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax.compat._source_info import SourceInfo, new_source_info

# Printing leaves these out, since they follow from the rest or are the same in nearly every equation.
_UNPRINTED = {
    "jit": "ctx_mesh donated_invars in_layouts in_shardings inline keep_unused out_layouts out_shardings".split(),
    "custom_jvp_call": ["jvp_jaxpr_fun", "num_consts"],
    "custom_vjp_call": ["bwd", "fwd_jaxpr_thunk", "num_consts", "out_trees"],
}


class DropVar(Var):
    """A result that nothing reads."""

    __slots__ = ()
    name = "_"

    def __repr__(self) -> str:
        return self.name


class JaxprEqnContext:
    """The settings under which an equation is bound again. mini_jax keeps those in types and parameters instead."""

    manager = contextlib.nullcontext()


_CONTEXT = JaxprEqnContext()


class JaxprEqn:
    """One application of a primitive. `primitive.bind(*values, **params)` repeats it."""

    __slots__ = ("ctx", "effects", "invars", "outvars", "params", "primitive", "source_info")

    def __init__(
        self,
        invars: Sequence[Any],
        outvars: Sequence[Var],
        primitive: Primitive,
        params: dict[str, Any],
        effs: Iterable[Effect],
        source_info: SourceInfo | None = None,
        ctx: JaxprEqnContext | None = None,
    ) -> None:
        self.invars, self.outvars, self.primitive, self.params = list(invars), list(outvars), primitive, params
        self.effects, self.source_info, self.ctx = frozenset(effs), source_info or new_source_info(), ctx or _CONTEXT

    def replace(
        self,
        invars: Sequence[Any] | None = None,
        outvars: Sequence[Var] | None = None,
        primitive: Primitive | None = None,
        params: dict[str, Any] | None = None,
        effects: Iterable[Effect] | None = None,
        source_info: SourceInfo | None = None,
        ctx: JaxprEqnContext | None = None,
    ) -> "JaxprEqn":
        """Returns the equation with the given parts replaced."""
        old = self.invars, self.outvars, self.primitive, self.params, self.effects, self.source_info, self.ctx
        new = invars, outvars, primitive, params, effects, source_info, ctx
        parts: list[Any] = [kept if given is None else given for kept, given in zip(old, new)]
        return JaxprEqn(*parts)

    @property
    def line(self) -> source.Source | None:
        return self.source_info.traceback.line if self.source_info.traceback else None

    @property
    def scope(self) -> str:
        return self.source_info.name_stack.as_scope()

    def printed_params(self) -> dict[str, Any]:
        hidden = _UNPRINTED.get(self.primitive.name, ())
        return {
            name: value
            for name, value in self.params.items()
            if not (value is None or name in hidden or name == "update_jaxpr")
            and not (name in ("compiler_options_kvs", "update_consts") and not value)
        }

    def result_types(self) -> list[Any]:
        """Returns the types that the primitive gives for the operands."""
        return trace_to_jaxpr(self.bound_to, [atom.aval for atom in self.invars]).out_avals

    def bound_to(self, *values: Any) -> list[Any]:
        """Applies the equation to other operands, and returns the list of its results."""
        params = self.params if self.primitive.is_jax_spelling else self.primitive.get_bind_params(self.params)
        out = self.primitive.bind(*values, **params)
        return out if self.primitive.multiple_results else [out]

    __repr__: Any = jaxpr.JaxprEqn.__repr__


def new_jaxpr_eqn(
    invars: Sequence[Any],
    outvars: Sequence[Var],
    primitive: Primitive,
    params: dict[str, Any],
    effects: Iterable[Effect],
    source_info: SourceInfo | None = None,
    ctx: JaxprEqnContext | None = None,
) -> JaxprEqn:
    """Returns an equation for a `Jaxpr` of one's own."""
    return JaxprEqn(invars, outvars, primitive, params, effects, source_info, ctx)


def gensym() -> Callable[[Any], Var]:
    """Returns a function that makes a new variable of a given type."""
    return Var
