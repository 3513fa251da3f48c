"""Looking at a function without running it, and naming its parts."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mini_jax._base import context
from mini_jax._base.context import changing
from mini_jax._base.hooks import hooks
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.functions import Call, as_argnums, check_callable
from mini_jax._core.jaxpr import join_scopes
from mini_jax._core.refs import AbstractRef, is_ref
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.mesh_types import MeshType
from mini_jax._staged.jit.stages import JittedFunction, describe_outputs


def _described_by(x: Any) -> Any:
    if type(x) is AbstractRef:
        return x
    aval = ShapedArray(x.shape, *dtypes.type_of(x), MeshType.of(x))
    return AbstractRef(aval) if getattr(x, "is_ref", False) else aval


def abstract_leaves(call: Call) -> list[ShapedArray]:
    """Returns the types of a call's leaves, any of which may be a stand-in that has only a shape and a dtype."""
    given = call.leaves
    is_typed = [not (isinstance(x, Array) or is_ref(x)) and hasattr(x, "shape") and hasattr(x, "dtype") for x in given]
    call.leaves = [
        0 if typed and getattr(x.dtype, "kind", "f") not in "OSU" else x for x, typed in zip(given, is_typed)
    ]
    arrays, call.leaves = call.arrays(), given
    return [_described_by(x) if typed else array.aval for x, typed, array in zip(given, is_typed, arrays)]


def make_jaxpr(
    fun: Callable,
    static_argnums: int | Sequence[int] = (),
    axis_env: Sequence[tuple[Hashable, int]] | None = None,
    return_shape: bool = False,
) -> Callable:
    """Returns a function that takes `fun`'s arguments and returns its program, a `ClosedJaxpr` in JAX's primitives.

    `axis_env` gives named axes and their sizes. With `return_shape`, the result of `eval_shape` comes second.
    """
    check_callable(fun, "make_jaxpr")
    static = as_argnums(static_argnums, "make_jaxpr: static_argnums")

    @like(fun, "The program of {name}.")
    @api_boundary
    def program_of(*args: Any, **kwargs: Any) -> Any:
        call = Call("make_jaxpr", fun, args, kwargs, static)
        with contextlib.ExitStack() as axes:
            for name, size in axis_env or ():
                axes.enter_context(context.named_axis(name, size))
            program = call.trace(abstract_leaves(call))
        shown = hooks.jax_forms().shown_for(program, call)
        return (shown, describe_outputs(program, call.out_tree)) if return_shape else shown

    return program_of


@api_boundary
def eval_shape(fun: Callable, *args: Any, **kwargs: Any) -> Any:
    """Returns the result of `fun` with a `ShapeDtypeStruct` for each array, computing nothing."""
    check_callable(fun, "eval_shape")
    if isinstance(fun, JittedFunction):  # It knows its static arguments and its results' shardings.
        return fun.eval_shape(*args, **kwargs)
    call = Call("eval_shape", fun, args, kwargs)
    return describe_outputs(call.trace(abstract_leaves(call)), call.out_tree)


def named_scope(name: str) -> changing:
    """Labels the operations made within it, in compiled programs and profiles. It is a decorator too."""
    if not isinstance(name, str):
        raise TypeError(f"named_scope takes a string, not {name!r}.")
    return changing("scope", lambda outer: join_scopes(outer, name))


def named_call(fun: Callable, *, name: str | None = None) -> Callable:
    """Returns `fun` in a `named_scope`, by default of its own name."""
    check_callable(fun, "named_call")
    return named_scope(function_name(fun) if name is None else name)(fun)
