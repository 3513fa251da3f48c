"""Types that say for themselves how `vmap` takes them apart and puts them together."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.util import like, merge, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import to_array
from mini_jax._core.types import canonicalize_axis
from mini_jax._ops.families import batch_at
from mini_jax._transforms.batching import BatchTrace


class _Handlers(NamedTuple):
    spec_type: type
    to_elt: Callable
    from_elt: Callable
    make_iota: Callable | None


VMAPPABLE: dict[type, _Handlers] = {}


def register_vmappable(
    data_type: type,
    spec_type: type,
    axis_size_type: type,
    to_elt: Callable,
    from_elt: Callable,
    make_iota: Callable | None,
) -> None:
    """Makes `vmap` hand values of `data_type` whole to two functions. Its axes may then be of `spec_type`.

    Args:
        to_elt: `to_elt(cont, get_index, batch, spec)` returns one element, given that `cont(array, axis)` does so for
            an array and `get_index()` is the element's position.
        from_elt: `from_elt(cont, size, element, spec)` returns the batch, as `cont(size, array, axis)` does.
        make_iota: Returns the positions for a size, if they are not `arange(size)`.
    """
    if axis_size_type is not int:
        raise NotImplementedError(f"register_vmappable: the size of a mapped axis is an int, not a {axis_size_type}.")
    VMAPPABLE[data_type] = _Handlers(spec_type, to_elt, from_elt, make_iota)


def unregister_vmappable(data_type: type) -> None:
    """Undoes `register_vmappable`."""
    del VMAPPABLE[data_type]


def is_spec(node: Any) -> bool:
    """Whether a part of `in_axes` or `out_axes` is None or of a registered kind."""
    return node is None or any(type(node) is handlers.spec_type for handlers in VMAPPABLE.values())


def _element(trace: BatchTrace, x: Any, spec: Any) -> Any:
    if (handlers := VMAPPABLE.get(type(x))) is None:
        return x if spec is None else trace.wrap(x := to_array(x), canonicalize_axis(spec, x.ndim, "vmap"))

    def get_index() -> Any:
        with context.using(trace.parent):
            size = trace.axis.size
            return _element(
                trace, handlers.make_iota(size) if handlers.make_iota else ops.iota(dtypes.int32, (size,)), 0
            )

    return handlers.to_elt(functools.partial(_element, trace), get_index, x, spec)


def _batch(trace: BatchTrace, size: Any, x: Any, spec: Any) -> Any:
    if (handlers := VMAPPABLE.get(type(x))) is not None:
        return handlers.from_elt(functools.partial(_batch, trace), size, x, spec)
    (value,), (dim,) = trace.unwrap([x])
    if spec is None:
        if dim is not None:
            raise ValueError(f"vmap: the output axis is None for a {x.aval} that differs across the batch.")
        return x
    value = to_array(value)
    return batch_at(value, dim, size, canonicalize_axis(spec, value.ndim + (dim is None), "vmap"))


class _SetAside:
    """A pytree whose registered values are taken out, with their specs. `rest` has None in their places."""

    def __init__(self, value: Any, axes: Any, names: tuple[str, str]) -> None:
        leaves, self._tree = tree.flatten(value, lambda node: type(node) in VMAPPABLE)
        self._flags = [type(leaf) in VMAPPABLE for leaf in leaves]
        self.values, self.specs, self.rest = pick(self._flags, leaves), [], value
        if self.values:
            specs = tree.broadcast_prefix(
                axes, self._tree, lambda node: is_spec(node) or type(node) in VMAPPABLE, names
            )
            # Axes that are given leaf by leaf, as libraries make them with `tree.map`, treat a value as a pytree.
            self._flags = [flag and type(spec) is not type(x) for flag, spec, x in zip(self._flags, specs, leaves)]
            self.values, self.specs = pick(self._flags, leaves), pick(self._flags, specs)
            self.rest = self._tree.unflatten([None if flag else leaf for flag, leaf in zip(self._flags, leaves)])

    def put_back(self, rest: Any, values: list[Any]) -> Any:
        if not values:
            return rest
        others = [leaf for flag, leaf in zip(self._flags, self._tree.flatten_up_to(rest)) if not flag]
        return self._tree.unflatten(merge(self._flags, others, values))


def map_with_handlers(
    map_arrays: Callable, fun: Callable, args: tuple, kwargs: dict, in_axes: Any, out_axes: Any, size: Any
) -> Any:
    """Returns `map_arrays(fun, args, kwargs, size)`, with registered values passed in and out by their handlers."""
    given = _SetAside((args, kwargs), (in_axes, 0), ("in_axes", "the arguments of vmap"))
    returned: list[Any] = []
    for x, spec in zip(given.values, given.specs):
        if size is None and type(spec) is int and hasattr(x, "shape"):
            size = x.shape[spec]

    @like(fun)
    def on_element(*args: Any, **kwargs: Any) -> Any:
        trace = context.state.trace
        elements = [_element(trace, x, spec) for x, spec in zip(given.values, given.specs)]
        args, kwargs = given.put_back((args, kwargs), elements)
        out = _SetAside(fun(*args, **kwargs), out_axes, ("out_axes", "the result of vmap"))
        with context.using(trace.parent):
            returned[:] = out, [_batch(trace, trace.axis.size, x, spec) for x, spec in zip(out.values, out.specs)]
        return out.rest

    rest = map_arrays(on_element, *given.rest, size)
    return returned[0].put_back(rest, returned[1])
