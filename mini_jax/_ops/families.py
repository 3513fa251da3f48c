"""What families of primitives have in common, so that the usual primitive is one line of a table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types, trailing
from mini_jax._core.types import ShapedArray, SymbolicDim, broadcast_shapes, without
from mini_jax._core.zeros import Zero, is_linear, zero_for

Dims = Sequence[int | None]

# The kinds of array whose dtype a Python scalar may take on.
_ADOPTS = {bool: dtypes.ANY, int: dtypes.NUMBER, float: dtypes.INEXACT, complex: dtypes.COMPLEX}


def batch_size(args: Sequence[Any], dims: Dims) -> Any:
    return next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)


def batch_at(x: Any, dim: int | None, size: Any, target: int = 0) -> Any:
    """Returns `x` with its batch dimension at `target`, broadcasting it if it has none."""
    if dim is not None:
        return ops.moveaxis(x, dim, target)
    shape = (*x.shape[:target], size, *x.shape[target:])
    return ops.broadcast_in_dim(x, shape, without(range(len(shape)), [target]))


def all_to_front(args: Sequence[Any], dims: Dims) -> list[Any]:
    """Returns the operands, each with a leading batch dimension."""
    size = batch_size(args, dims)
    return [batch_at(x, dim, size) for x, dim in zip(args, dims)]


def past(axis: int, dim: int) -> int:
    """Returns where `axis` lies once a batch dimension is inserted at `dim`."""
    return axis + (axis >= dim)


def unbroadcast(cotangent: Any, aval: ShapedArray) -> Any:
    """Sums over the axes along which an operand of type `aval` was broadcast."""
    shape = cotangent.aval.shape
    if shape == aval.shape:
        return cotangent
    extra = len(shape) - aval.ndim
    axes = [axis for axis, dim in enumerate(shape) if axis < extra or aval.shape[axis - extra] != dim]
    return ops.reshape(ops.reduce_sum(cotangent, tuple(axes)), aval.shape)


def with_scalars_adopted(args: Sequence[Any], caller: str) -> list[Any]:
    """Returns operands as arrays. A Python scalar takes the dtype of the first array, if that can hold its kind."""
    like = next((x.aval for x in args if isinstance(x, Array)), None)
    return [
        x
        if isinstance(x, Array)
        else ops.scalar(x, like.dtype, True)
        if like is not None and like.kind in _ADOPTS.get(int if isinstance(x, SymbolicDim) else type(x), "")
        else to_array(x, f"{caller}: each operand")
        for x in args
    ]


class Elementwise(Op):
    """An operation on corresponding elements of operands of one dtype, which broadcast as in NumPy.

    Args:
        kinds: The kinds of dtype that it takes.
        hlo: Its StableHLO or CHLO operation; or give `expand`, a function of other operations.
        host: Its NumPy function.
        partials: For each operand, `(tangent, *operands, result) -> its share of the result's tangent`, or None
            where that is zero.
        result: Maps the operands' dtype to the result's, if they differ.
    """

    def __init__(
        self,
        name: str,
        kinds: str,
        *,
        hlo: str = "",
        host: Callable | None = None,
        expand: Callable | None = None,
        partials: Sequence[Callable | None] = (),
        result: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(name)
        self.kinds, self.hlo, self.partials, self.result = kinds, hlo, partials, result
        if host is not None:
            self.host = host
        if expand is not None:
            self.expand = expand

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return trailing(avals[position], out)

    def __call__(self, *args: Any, **params: Any) -> Any:
        for arg in args:
            if not isinstance(arg, Array):
                return state.trace.process(self, with_scalars_adopted(args, self.name), params)
        return state.trace.process(self, args, params)

    def joint_shape(self, avals: Sequence[ShapedArray]) -> tuple:
        try:
            return broadcast_shapes([aval.shape for aval in avals], self.name)
        except ValueError as error:
            one_rank = len({aval.ndim for aval in avals} - {0}) == 1
            raise (TypeError(*error.args) if one_rank else error) from None  # The classes that JAX raises.

    def infer(self, *avals: ShapedArray, **params: Any) -> ShapedArray:
        self.require(self.kinds, *avals)
        dtype = self.result(avals[0].dtype) if self.result else avals[0].dtype
        return ShapedArray(self.joint_shape(avals), dtype, all(aval.weak_type for aval in avals))

    def attributes(self, *avals: ShapedArray, **params: Any) -> dict[str, Any] | None:
        return None

    def lower(self, emit: Emitter, out: ShapedArray, *operands: Value, **params: Any) -> Value:
        attributes = self.attributes(operands[0].aval, **params)
        whole = [x if x.aval.shape == out.shape else emit.broadcast(x, out.shape) for x in operands]
        return emit.op(self.hlo, whole, out, attributes)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out, total = state.trace.process(self, primals, params), None
        for partial, tangent in zip(self.partials, tangents):
            if partial is not None and type(tangent) is not Zero:
                term = partial(tangent, *primals, out)
                total = term if total is None else ops.add(total, term)
        return out, zero_for(out) if total is None else ops.broadcast_to(total, out.aval.shape)

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        ranks = [x.ndim - (dim is not None) for x, dim in zip(args, dims)]
        rank, dim = max(ranks), next(dim for dim in dims if dim is not None)
        # An unbatched operand lines up by itself if it lies wholly behind the batch dimension.
        if all(own <= rank - dim if d is None else d == dim and own == rank for d, own in zip(dims, ranks)):
            return self.bind(*args, **params), dim
        aligned = [
            x if d is None else ops.expand_dims(ops.moveaxis(x, d, 0), range(1, 1 + rank - own))
            for x, d, own in zip(args, dims, ranks)
        ]
        return self.bind(*aligned, **params), 0


class LinearElementwise(Elementwise):
    """An elementwise operation that is linear in some operands.

    `adjoints` has, for each operand, `(cotangent, *operands) -> its cotangent`, or None where it is not linear.
    One whose `mask_role` is "scales" is a product: linear in each operand, but not in both at once.
    """

    def __init__(
        self, name: str, kinds: str, *, adjoints: Sequence[Callable | None], mask_role: str | None, **rules: Any
    ) -> None:
        super().__init__(name, kinds, **rules)
        self.adjoints, self.mask_role = adjoints, mask_role

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        positions = [i for i, rule in enumerate(self.adjoints) if rule is not None]
        if self.mask_role != "scales":
            return [positions]
        rounds = len(positions) < len(avals) and avals[0].kind not in dtypes.INEXACT  # A quotient of integers.
        return [] if rounds else [(i,) for i in positions]

    def transpose(self, cotangent: Any, *args: Any) -> list[Any]:
        linear = list(map(is_linear, args))
        if (self.mask_role == "scales" and all(linear)) or any(
            flag and not rule for flag, rule in zip(linear, self.adjoints)
        ):
            raise NotImplementedError(f"{self.name} is not linear in these operands, so it cannot be transposed.")
        return [
            unbroadcast(rule(cotangent, *args), x.aval) if flag and rule else None
            for flag, rule, x in zip(linear, self.adjoints, args)
        ]


def times_slope(slope: Callable, bounded: bool = False) -> Callable:
    """Returns the partial derivative that multiplies a tangent by `slope`, which may be infinite unless `bounded`."""
    return lambda t, *values: (ops.mul if bounded else ops.steep_mul)(t, slope(*values))


def unary(name: str, kinds: str, *, slope: Callable | None = None, bounded: bool = False, **rules: Any) -> Elementwise:
    """Returns a function of one operand, given its derivative `slope(x, y)` at `y = f(x)`. None means zero."""
    return Elementwise(name, kinds, partials=[slope and times_slope(slope, bounded)], **rules)


def binary(name: str, kinds: str, *, slopes: Sequence[Callable | None] = (), **rules: Any) -> Elementwise:
    """Returns a function of two operands, given its derivatives `slope(x, y, z)` at `z = f(x, y)`."""
    return Elementwise(name, kinds, partials=[slope and times_slope(slope) for slope in slopes], **rules)


class Linear(Op):
    """An operation that is linear in all of its operands together, and so is its own derivative."""

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [range(len(avals))]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(*map(ops.instantiate, tangents), **params)


class Movement(Linear):
    """An operation that only rearranges elements. It works on keys through its own batching rule."""

    moves_data = True
    mask_role: str | None = "carries"

    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        for aval in avals:
            if aval.kind == "x":
                return self._on_storage
        return self.expand

    def _on_storage(self, *args: Any, **params: Any) -> Any:
        dtype = next(x.dtype for x in args if x.aval.kind == "x")
        stored = [ops.to_storage(x) if x.aval.kind == "x" else x for x in args]
        if words := dtype.storage_shape:
            if len(words) > 1:  # The batching rule maps over one axis.
                flat = (math.prod(words),)
                stored = [ops.reshape(y, x.shape + flat) if x.aval.kind == "x" else x for x, y in zip(args, stored)]
            out, dim = self.batch(stored, [x.ndim if x.aval.kind == "x" else None for x in args], **params)
            outs = (
                map(ops.moveaxis, out, dim, [-1] * len(out)) if self.multiple_results else [ops.moveaxis(out, dim, -1)]
            )
            if len(words) > 1:
                outs = [ops.reshape(x, x.shape[:-1] + words) for x in outs]
        else:
            out = self.bind(*stored, **params)
            outs = out if self.multiple_results else [out]
        results = [ops.from_storage(x, dtype) for x in outs]
        return results if self.multiple_results else results[0]
