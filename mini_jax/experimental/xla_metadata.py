"""Giving operations frontend attributes, which XLA's passes and profiles read."""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax._core import tree
from mini_jax.experimental import _annotations

__all__ = ["set_xla_metadata", "xla_metadata_call"]


def set_xla_metadata(x: Any = None, **kwargs: Any) -> Any:
    """Returns a context manager, or decorator, that gives these attributes to each operation within it.

    Given a pytree, it instead returns that, with the attributes on the operation that makes each leaf under `jit`.
    """
    marks = _annotations.as_marks(kwargs)
    if x is None:
        return _annotations.marking(marks)
    return tree.map(functools.partial(_annotations.mark_value_p.bind, marks=marks), x)


def xla_metadata_call(f: Callable | None = None, /, **meta: Any) -> Callable:
    """Returns `f` as one call that has these attributes. Without `f`, it returns a decorator."""
    if f is None:
        return functools.partial(xla_metadata_call, **meta)
    return _annotations.marked_function(f, _annotations.as_marks(meta), "xla_metadata_call")
