"""Flattening a wrapped function's arguments and results."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from mini_jax._base.source import function_name as _function_name
from mini_jax._core import tree as _tree
from mini_jax._core.array import typeof as _typeof
from mini_jax.compat._wrapped import WrappedFun as _WrappedFun


def debug_info(traced_for: str, fun: _Callable, args: _Any, kwargs: _Any, **details: _Any) -> str:
    """Returns the name that errors give to this use of `fun`."""
    return f"{traced_for}({_function_name(fun)})"


def _flattened(fun: _WrappedFun, call: _Callable) -> tuple[_WrappedFun, _Callable[[], _Any]]:
    trees = []

    def flat(*leaves: _Any) -> list[_Any]:
        outputs, out_tree = _tree.flatten(call(leaves))
        trees.append(out_tree)
        return outputs

    return _WrappedFun(flat, fun.debug_info), lambda: trees[-1]


def flatten_fun(fun: _WrappedFun, in_tree: _Any) -> tuple[_WrappedFun, _Callable[[], _Any]]:
    """Returns `fun` from the leaves of `(args, kwargs)` to leaves, and a getter for its result's structure."""

    def call(leaves: _Any) -> _Any:
        args, kwargs = in_tree.unflatten(leaves)
        return fun.call_wrapped(*args, **kwargs)

    return _flattened(fun, call)


def flatten_fun_nokwargs(fun: _WrappedFun, in_tree: _Any) -> tuple[_WrappedFun, _Callable[[], _Any]]:
    """Like `flatten_fun`, for the leaves of `args` alone."""
    return _flattened(fun, lambda leaves: fun.call_wrapped(*in_tree.unflatten(leaves)))


def shaped_abstractify(x: _Any) -> _Any:
    """Returns the `ShapedArray` of an array, a scalar or a `ShapeDtypeStruct`."""
    return _typeof(x)
