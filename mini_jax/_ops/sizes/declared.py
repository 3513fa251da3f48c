"""Sizes that depend on the data. Each is a symbol until the trace that computes it ends, and is then padded away."""

import itertools
import os
from collections.abc import Hashable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import errors, source
from mini_jax._base.hooks import hooks
from mini_jax._core import dtypes, tree_nodes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Var
from mini_jax._core.staging import StagingTrace
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import Shape, ShapeDtypeStruct, canonicalize_dim, is_static, max_dim, min_dim
from mini_jax._ops.sizes import integers
from mini_jax._ops.sizes.dimensions import NO_SCOPE, Dimension, terms_of
from mini_jax._ops.sizes.polynomials import Factor, product_of
from mini_jax._ops.sizes.programs import mentions
from mini_jax._ops.sizes.rooms import extremes, resized, widen_p

_serials = itertools.count(1)


class _Returned:
    """A result whose size depends on the data, as `jit` returns it: a pytree of its room and its true sizes."""

    def __init__(self, shape: Shape, parts: Sequence[Any]) -> None:
        self.shape, self.parts = shape, parts  # In the shape, None stands for the next of the sizes.

    @staticmethod
    def rebuild(shape: Shape, parts: Sequence[Any]) -> Any:
        room, *counts = parts
        if isinstance(room, ShapeDtypeStruct):
            return room.update(
                shape=[_symbol(0, most) if size is None else most for size, most in zip(shape, room.shape)]
            )
        if not all(isinstance(part, Array) for part in parts):
            return _Returned(shape, parts)
        sizes = [most if size is not None else size_from(counts.pop(0), most) for size, most in zip(shape, room.shape)]
        return resized(room, tuple(sizes))


tree_nodes.register_pytree_node(_Returned, lambda node: (node.parts, node.shape), _Returned.rebuild)


class DeclaredSizes:
    """The sizes that one trace has computed."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Dimension] = {}  # By the identity of their values.
        self.counts: dict[str, Var] = {}
        self.lines: dict[str, source.Source | None] = {}

    @property
    def names(self) -> dict[str, None]:
        return dict.fromkeys(self.counts)

    def declare(self, trace: StagingTrace, count: Array, least: int, most: Any) -> Dimension:
        if (key := (integers.identity(count), least, most)) not in self.known:
            self.known[key] = size = _symbol(least, most)
            self.counts[str(size)], self.lines[str(size)] = trace.atom(count), source.current()  # type: ignore[assignment]
        return self.known[key]

    def _origins(self, names: Sequence[str]) -> str:
        return "".join(f"\n  {name} comes from {source.describe(self.lines[name])}." for name in names)

    def explain(self, error: Exception) -> None:
        """Adds to an error what the sizes in its message are."""
        if isinstance(error, TypeError | ValueError) and (names := [x for x in self.counts if x in str(error)]):
            error.add_note(
                "Sizes that depend on the data are equal only if they are computed in the same way from the same "
                "values, and never equal a fixed size. For a window of fixed size, write x[jax.ds(start, size)]."
                + self._origins(names)
            )

    def returned(self, x: Array) -> Any:
        """Returns a result of `jit` as arrays of fixed shapes, in a pytree that turns back into it."""
        if not mentions(x.aval, self.counts):
            return x
        varies = [mentions(size, self.counts) for size in x.shape]
        room = tuple([max_dim(extremes(n, self.names)[1], 1) if flag else n for n, flag in zip(x.shape, varies)])
        counts = [ops.scalar(size, dtypes.int32) for size, flag in zip(x.shape, varies) if flag]
        return _Returned(tuple([None if flag else ... for flag in varies]), [widen_p.bind(x, shape=room), *counts])

    def removed_from(self, program: ClosedJaxpr, title: str) -> ClosedJaxpr:
        """Returns the trace's program with these sizes padded to their bounds."""
        for aval in program.out_avals:
            if names := [name for name in self.counts if mentions(aval, [name])]:
                raise errors.DataDependentSizeError(
                    f"{title} returns {aval}, whose size depends on the data. Only jit can return such an array; "
                    f"here, reduce it to a fixed shape first, or give size=.{self._origins(names)}"
                )
        outvars = program.jaxpr.outvars
        alive = without_dead_code(program.with_parts(outvars=[*outvars, *self.counts.values()]))[0]
        return hooks.padded(alive.with_parts(outvars=outvars), self.names, self.counts)


def _symbol(least: int, most: Any) -> Dimension:
    line = source.current()
    filename, number = source.position(line) if line else ("", 0)
    name = f"<size {next(_serials)}" + (f", {os.path.basename(filename)}:{number}>" if line else ">")
    return getattr(most, "scope", NO_SCOPE)._size(product_of(Factor(name, (terms_of(least), terms_of(most)))))


def size_from(count: Any, most: Any) -> Any:
    """Returns an integer scalar, which the caller knows to lie between 0 and `most`, as a size."""
    if (value := concrete_value(count)) is not None:
        return int(value)
    least, greatest = integers.value_range(count)
    least, most = max(least, 0), min(most, greatest) if is_static(most) else most
    if least == most:
        return least
    if (trace := count._trace.recorder()) is None:
        raise errors.ConcretizationTypeError(count, "It is the size of an array; give a fixed one.")
    if trace.sizes is None:
        trace.sizes = count._trace.sizes = DeclaredSizes()
    return trace.sizes.declare(trace, count, least, most)


def count_of(mask: Array) -> Any:
    """Returns how many elements of a mask are true, as a size."""
    return size_from(ops.reduce_sum(ops.convert(mask, dtypes.default("i")), range(mask.ndim)), mask.size)


def first_true(mask: Array, size: Any) -> Array:
    """Returns the first `size` flat positions where a mask is true, and then the mask's own size."""
    flat, dtype = ops.reshape(mask, [mask.size]), ops.index_dtype(mask.size, size + 1)
    result = ops.full([size + 1], flat.size, dtype)  # The last takes all that is not wanted.
    if flat.size != 0:
        slots = ops.min(ops.select(flat, ops.sub(ops.cumsum(ops.convert(flat, dtype), 0), 1), size), size)
        numbers = ops.ScatterDimensionNumbers((), (0,), (0,))
        result = ops.scatter(result, ops.expand_dims(slots, [1]), ops.iota(dtype, flat.shape), numbers)
    return ops.slice_axis(result, 0, size)


def true_positions(mask: Array) -> list[Array]:
    """Returns where a traced mask is true, as an array for each axis."""
    flat = first_true(mask, count_of(mask))
    positions: list[Array] = []
    for size in reversed(mask.shape[1:]):
        flat, positions = ops.div(flat, size), [ops.rem(flat, size), *positions]
    return [flat, *positions]


def _as_bound(bound: Any) -> Array:
    if not isinstance(bound, Array):
        bound = canonicalize_dim(bound, "The bound of a slice")
        return ops.scalar(max(1 - 2**31, min(bound, 2**31 - 1)) if is_static(bound) else bound, dtypes.int32)
    if bound.ndim or bound.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"The bound of a slice must be an integer scalar, not {bound.aval}.")
    return bound


def _clamped(bound: Array, dim: Any, low: int, high: Any) -> Array:
    """Returns a slice's bound as a position between `low` and `high`, with as few operations as its range allows."""
    least, greatest = integers.value_range(bound)
    bound = ops.as_positions(bound, dim, wraps=least < 0)
    bound = ops.max(bound, low) if least < 0 else bound
    return bound if is_static(high) and greatest <= high else ops.min(bound, high)


def traced_span(start: Any, stop: Any, step: int, dim: Any) -> tuple[Any, Any]:
    """Returns the size and the first position of a slice of which a bound is traced. A bound may be None."""
    low, high = (0, dim) if step > 0 else (-1, dim - 1)
    given: list[Any] = [None if x is None else _as_bound(x) for x in (start, stop)]
    first, last = [None if x is None else _clamped(x, dim, low, high) for x in given]
    near, far = (first, last) if step > 0 else (last, first)
    if near is None:
        reach = ops.sub(far, low) if low else far
    else:
        dtype = ops.index_dtype(dim, starts=[near, far])
        far = ops.scalar(high, dtype) if far is None else ops.convert(far, dtype)
        reach = ops.max(ops.sub(far, ops.convert(near, dtype)), 0)
    most, stride = dim, abs(step)
    if start is not None and stop is not None:
        apart = integers.distance(*given[:: 1 if step > 0 else -1])
        if apart is not None and apart >= 0:
            ranges = list(map(integers.value_range, given))
            if is_static(dim) and all(0 <= least and greatest <= high for least, greatest in ranges):
                return -(-apart // stride), first
            most = min_dim(apart, dim)
    count = reach if stride == 1 else ops.div(ops.add(reach, stride - 1), stride)
    return size_from(count, -(-most // stride)), (low if step > 0 else high) if first is None else first
