"""Reductions over axes or windows with a user's function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.host import program_kernel
from mini_jax._base.util import cut
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, cached_on_program
from mini_jax._core.primitive import REGISTRY, Target
from mini_jax._core.propagation import Correspondence, Types, surviving
from mini_jax._core.staging import trace_rule
from mini_jax._core.tracing import Tracer, untraced
from mini_jax._core.types import Shape, ShapedArray, canonicalize_axes, without
from mini_jax._ops.families import Dims, all_to_front
from mini_jax._ops.pooling import reduce_window_max, reduce_window_min, reduce_window_sum
from mini_jax._ops.promotion import as_arrays
from mini_jax._ops.sliding import Window, offset_axes
from mini_jax._passes.padding import interpreter as padding
from mini_jax._passes.padding.windows import sliding_over_all
from mini_jax._staged.call import Staged
from mini_jax._transforms.batching import Axis, batch
from mini_jax._transforms.jvp import jvp
from mini_jax.lax._windows import Padding, window_over

__all__ = [
    "reduce", "reduce_p", "reduce_window", "reduce_window_max_p", "reduce_window_min_p", "reduce_window_p",
    "reduce_window_sum_p",
]  # fmt: skip

reduce_window_sum_p, reduce_window_max_p, reduce_window_min_p = reduce_window_sum, reduce_window_max, reduce_window_min

_REDUCTIONS = {
    op.combine: op for op in REGISTRY.values() if isinstance(op, ops.Reduction) and op is not ops.reduce_peak
}
_POOLS = {pool.reduction: pool for pool in (reduce_window_sum, reduce_window_max, reduce_window_min)}

# Up to this many elements are folded one after another, as XLA's CPU backend does. More are first paired up.
_LONGEST_CHAIN = 9


def _on_arrays(program: ClosedJaxpr, *args: Array) -> list[Array]:
    """Applies a program of scalars to the corresponding elements of arrays of one shape."""
    shape, size = args[0].shape, args[0].size
    outputs, dims = batch(program, Axis(None, size), [ops.reshape(x, [size]) for x in args], [0] * len(args))
    return [ops.broadcast_to(x, shape) if dim is None else ops.reshape(x, shape) for x, dim in zip(outputs, dims)]


def _fold(combine: Callable, operands: Sequence[Array], starts: Sequence[Array], axes: tuple) -> list[Array]:
    """Reduces over axes with ordinary operations. `combine` takes arrays, and meets the elements in their order."""
    kept = without(range(operands[0].ndim), axes)
    count, shape = math.prod(operands[0].shape[axis] for axis in axes), without(operands[0].shape, axes)
    rows = [ops.reshape(ops.transpose(x, axes + kept), (count, *shape)) for x in operands]
    while count > _LONGEST_CHAIN:
        even = count - count % 2
        pairs = combine(*[ops.slice_axis(x, first, even, 0, 2) for first in (0, 1) for x in rows])
        rows = (
            pairs
            if even == count
            else [ops.concatenate([p, ops.slice_axis(x, even, count)]) for p, x in zip(pairs, rows)]
        )
        count -= even // 2
    totals = [ops.broadcast_to(start, shape) for start in starts]
    for i in range(count):
        totals = combine(*totals, *[ops.index_axis(x, i) for x in rows])
    return totals


class _Fold(Staged):
    """Takes arrays and then as many scalars, and folds the program `jaxpr` over parts of the arrays.

    XLA's own operation is used where the result is all that is needed. Derivatives go through `unrolled`.
    """

    def out_shape(self, shape: Shape, **params: Any) -> Shape:
        raise NotImplementedError

    def attributes(self, **params: Any) -> dict[str, Any]:
        raise NotImplementedError

    def with_leading_axis(self, **params: Any) -> dict[str, Any]:
        raise NotImplementedError

    def fold(self, combine: Callable, operands: list[Array], starts: list[Array], **params: Any) -> list[Array]:
        raise NotImplementedError

    def unrolled(self, *args: Array, jaxpr: ClosedJaxpr, **params: Any) -> list[Array]:
        operands, starts = cut(args, len(args) // 2)
        totals = self.fold(functools.partial(_on_arrays, jaxpr), operands, starts, **params)
        if operands[0].aval.explicit is not None:
            totals = list(map(ops.typed_like, totals, self.result_type(args, {"jaxpr": jaxpr, **params})))
        return [
            ops.convert(z, x.dtype, x.weak_type and y.weak_type) if x.aval.kind in dtypes.NUMBER else z
            for x, y, z in zip(operands, starts, totals)
        ]

    def infer(self, *avals: ShapedArray, jaxpr: ClosedJaxpr, **params: Any) -> list[ShapedArray]:
        shape = self.out_shape(avals[0].shape, **params)
        return [x.update(shape, weak_type=x.weak_type and y.weak_type) for x, y in zip(*cut(avals, len(avals) // 2))]

    def legalizer(
        self, target: Target, out: list[ShapedArray], x: ShapedArray, *others: Any, **params: Any
    ) -> Callable:
        # Only XLA's CPU and TPU backends slide a window over several arrays at once.
        is_lacking = self is reduce_window_p and len(out) > 1 and target.platform not in ("cpu", "tpu")
        if is_lacking or not x.ndim or 0 in (x.size, out[0].size):
            return lambda out, *operands, **params: self.unrolled(*operands, **params)
        return lambda out, *operands, jaxpr, **params: ops.stablehlo(
            self.name, operands, out, jaxpr, **self.attributes(**params)
        )

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
        return program_kernel(trace_rule(functools.partial(self.unrolled, **params), avals))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return jvp(functools.partial(self.unrolled, **params), primals, tangents)

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, jaxpr: ClosedJaxpr, **params: Any
    ) -> tuple[Any, Any]:
        count = len(args) // 2
        if any(dim is not None for dim in dims[count:]) or self.uses_axis(axis.name, {"jaxpr": jaxpr}):
            return batch(functools.partial(self.unrolled, jaxpr=jaxpr, **params), axis, args, dims)
        operands = all_to_front(args[:count], dims[:count])
        return self.bind(*operands, *args[count:], jaxpr=jaxpr, **self.with_leading_axis(**params)), [0] * count

    def __call__(self, operands: list[Array], starts: list[Array], program: ClosedJaxpr, **params: Any) -> list[Array]:
        """Applies the primitive, unless the program is one that XLA cannot run inside it."""
        needs_more = program.effects or any(isinstance(const, Tracer) for const in program.consts)
        apply = self.unrolled if needs_more or any(x.aval.kind == "x" for x in operands) else self.bind
        return apply(*operands, *starts, jaxpr=program, **params)


class _Reduce(_Fold):
    def out_shape(self, shape: Shape, *, dimensions: tuple[int, ...]) -> Shape:
        return without(shape, dimensions)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return surviving(avals[position].ndim, params["dimensions"])

    def attributes(self, *, dimensions: tuple[int, ...]) -> dict[str, Any]:
        return {"dimensions": dimensions}

    def with_leading_axis(self, *, dimensions: tuple[int, ...]) -> dict[str, Any]:
        return {"dimensions": tuple(axis + 1 for axis in dimensions)}

    def fold(self, combine: Callable, operands: list[Array], starts: list[Array], *, dimensions: tuple) -> list[Array]:
        return _fold(combine, operands, starts, dimensions)


class _ReduceWindow(_Fold):
    def out_shape(self, shape: Shape, **params: Any) -> Shape:
        return Window(**params).out_shape(shape)

    def attributes(self, **params: Any) -> dict[str, Any]:
        return Window(**params).attributes()

    def with_leading_axis(self, **params: Any) -> dict[str, Any]:
        return Window(**params).with_axis(0)._asdict()

    def fold(self, combine: Callable, operands: list[Array], starts: list[Array], **params: Any) -> list[Array]:
        window, axes = Window(**params), offset_axes(operands[0].ndim)
        is_shared = (
            window.size > _LONGEST_CHAIN and not window.is_tiling and 0 not in window.out_shape(operands[0].shape)
        )

        def over_windows(combine: Callable, arrays: list[Array], starts: list[Array], fills: list[Any]) -> list[Array]:
            if not is_shared:
                return _fold(combine, list(map(window.patches, arrays, fills)), starts, axes)
            totals = window.folded(combine, arrays, fills)
            return combine(*[ops.broadcast_to(start, totals[0].shape) for start in starts], *totals)

        if all(max(edges) <= 0 for edges in window.pad_config):
            return over_windows(combine, operands, starts, starts)

        def skipping_padding(*args: Array) -> list[Array]:
            (has_left, *left), (has_right, *right) = cut(args, len(args) // 2)
            values = zip(combine(*left, *right), left, right)
            return [
                ops.or_(has_left, has_right),
                *(ops.select(has_right, ops.select(has_left, z, y), x) for z, x, y in values),
            ]

        present, found = ops.full(operands[0].shape, True, bool), ops.scalar(True, dtypes.bool_)
        return over_windows(skipping_padding, [present, *operands], [found, *starts], [False, *starts])[1:]


reduce_p, reduce_window_p = _Reduce("reduce"), _ReduceWindow("reduce_window")


@padding.rule(_Fold)
def pad_with_the_starts(padder: padding.Padding, eqn: JaxprEqn, *args: padding.Padded) -> list[Array]:
    """As XLA does, this takes the starts to be identities."""
    (operands, starts), params = cut(args, len(args) // 2), eqn.params
    if padder.varies(params["jaxpr"]):
        raise padding.refusal(eqn, " if its function uses a size")
    fills = [start.array for start in starts]
    if eqn.primitive is reduce_p:
        return reduce_p.bind(
            *[padder.masked(x, params["dimensions"], y) for x, y in zip(operands, fills)], *fills, **params
        )
    arrays, fixed = zip(*[sliding_over_all(padder, eqn, x, fill) for x, fill in zip(operands, fills)])
    return reduce_window_p.bind(*arrays, *fills, **fixed[0])


@cached_on_program
def _fixed_reduction(program: ClosedJaxpr) -> ops.Reduction | None:
    """Returns the built-in reduction, if the program is nothing but its operation."""
    jaxpr = without_dead_code(program)[0].jaxpr
    if len(jaxpr.eqns) != 1 or set(jaxpr.eqns[0].invars) != set(jaxpr.invars) or jaxpr.eqns[0].outvars != jaxpr.outvars:
        return None
    return _REDUCTIONS.get(jaxpr.eqns[0].primitive)  # type: ignore[call-overload]


def _as_start(start: Array, x: Array, caller: str) -> Array:
    """Gives an initial value its operand's dtype. A Python scalar adapts, and so do 0, 1 and the infinities."""
    if start.dtype == x.dtype:
        return start
    adapts = start.weak_type and x.aval.kind in (dtypes.NUMBER if start.aval.kind in dtypes.INTEGER else dtypes.INEXACT)
    if adapts or (not isinstance(untraced(start), Tracer) and np.asarray(start).item() in (0, 1, math.inf, -math.inf)):
        return ops.convert(start, x.dtype, start.weak_type)
    raise TypeError(f"{caller}: the initial value is {start.aval}, but its operand is {x.aval}. Give both one dtype.")


def _prepare(
    caller: str, operands: Any, init_values: Any, computation: Callable, shape_error: type[Exception]
) -> tuple[list[Array], list[Array], ClosedJaxpr, Any]:
    """Returns the flat operands, their initial values, the function's program, and the operands' structure."""
    check_callable(computation, caller)
    (leaves, structure), (scalars, start_structure) = tree.flatten(operands), tree.flatten(init_values)
    if structure != start_structure or not leaves:
        raise ValueError(
            f"{caller} needs arrays and an initial value for each, but got {structure} and {start_structure}."
        )
    arrays, starts = as_arrays(caller, *leaves), as_arrays(caller, *scalars)
    if any(start.ndim for start in starts):
        raise shape_error(f"{caller}: initial values are scalars, not {', '.join(str(x.aval) for x in starts)}.")
    if len({x.shape for x in arrays}) > 1:
        raise shape_error(
            f"{caller}: the operands must have one shape, but are {', '.join(str(x.aval) for x in arrays)}."
        )
    avals = [ShapedArray((), x.dtype) for x in arrays]
    program = (call := Call(caller, computation, (operands, operands))).trace(avals * 2)
    if call.out_tree != structure:
        raise ValueError(f"{call.title} must return the operands' structure, {structure}, but returns {call.out_tree}.")
    if not all(map(ShapedArray.matches, program.out_avals, avals)):
        given, returned = (", ".join(map(str, types)) for types in (avals, program.out_avals))
        raise TypeError(f"{call.title} must return the types that it is given, {given}, but returns {returned}.")
    return arrays, [_as_start(start, x, caller) for start, x in zip(starts, arrays)], program, structure


def _with_start(fixed: ops.Reduction, result: Array, start: Array) -> Array:
    """Brings the initial value into the result of a built-in reduction."""
    identity = np.array(fixed.identity(start.dtype)).astype(start.dtype)
    if isinstance(untraced(start), Tracer) or np.asarray(start) != identity:
        return fixed.combine(start, result)
    return ops.convert(result, result.dtype, result.weak_type and start.weak_type)


def reduce(
    operands: Any, init_values: Any, computation: Callable, dimensions: Sequence[int], out_sharding: Any = None
) -> Any:
    """Reduces an array, or a pytree of arrays of one shape, over `dimensions` with `computation(left, right)`.

    The function takes and returns scalars in the operands' structure. XLA chooses the order, so it should be
    associative and commutative, and `init_values` its identity.
    """
    arrays, starts, program, structure = _prepare("reduce", operands, init_values, computation, ValueError)
    axes = tuple(sorted(canonicalize_axes(tuple(dimensions), arrays[0].ndim, "reduce")))
    if (fixed := _fixed_reduction(program)) is not None and arrays[0].size != 0:
        results = [_with_start(fixed, fixed(arrays[0], axes), starts[0])]
    else:
        results = reduce_p(arrays, starts, program, dimensions=axes)
    return structure.unflatten([ops.place(x, out_sharding, "reduce") for x in results])


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """Reduces each window of an array, or of a pytree of arrays, as `reduce` does. With `lax.max` it is max pooling.

    The window has a size for every axis. `padding` is "VALID", "SAME", "SAME_LOWER" or a `(before, after)` for each.
    `base_dilation` spreads the operand's elements apart, and `window_dilation` the window's.
    """
    arrays, starts, program, structure = _prepare("reduce_window", operand, init_value, computation, TypeError)
    x = arrays[0]
    window = window_over(x.shape, window_dimensions, window_strides, padding, base_dilation, window_dilation)
    window.check(x.shape, "reduce_window")
    pool = _POOLS.get(_fixed_reduction(program))  # type: ignore[arg-type]
    if pool is not None and x.aval.kind in pool.kinds:
        return structure.unflatten([_with_start(pool.reduction, pool(x, window), starts[0])])
    return structure.unflatten(reduce_window_p(arrays, starts, program, **window._asdict()))
