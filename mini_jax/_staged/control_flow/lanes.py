"""Letting one program serve the lanes of a `vmap` that disagree about a branch or a loop's end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base.util import pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.primitive import Primitive, any_unreduced
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_nonzero, zero_for
from mini_jax._ops.families import Dims
from mini_jax._transforms.partial_eval import PartialTrace


class _AnyLane(Primitive):
    def impl(self, flag: Array) -> Array:
        return flag

    def infer(self, flag: ShapedArray) -> ShapedArray:
        return flag

    def lower(self, emit: Emitter, out: ShapedArray, flag: Value) -> Value:
        return flag

    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, None]:
        return any_lane(ops.reduce_or(args[0], [0])), None


class _Borrow(Primitive):
    """Returns the `x` of each pair `active, x`. `active` has an axis for each `vmap` over `x`; those lead `x`."""

    multiple_results, propagates, linear_in = True, False, any_unreduced

    def impl(self, *pairs: Any) -> list[Any]:
        return list(pairs[1::2])

    expand = impl

    def infer(self, *pairs: ShapedArray) -> list[ShapedArray]:
        return self.impl(*pairs)

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Any:
        return self.impl

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> tuple[Any, list[int | None]]:
        pairs, out_dims = [], []
        for active, x, active_dim, dim in zip(args[::2], args[1::2], dims[::2], dims[1::2]):
            out_dims.append(None if dim is None else active.ndim if active_dim is None else 0)
            if active_dim is not None:
                active = ops.reduce_or(active, [active_dim]) if dim is None else ops.moveaxis(active, active_dim, 0)
            pairs += [active, x if dim is None else ops.moveaxis(x, dim, out_dims[-1] or 0)]
        return self.bind(*pairs), out_dims

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        pairs, out_tangents = [], []
        for active, x, tangent in zip(primals[::2], primals[1::2], tangents[1::2]):
            wide = ops.expand_dims(active, range(active.ndim, x.ndim))
            if active.size not in (0, 1):
                lanes = ops.reshape(ops.stop_gradient(x), (active.size, *x.shape[active.ndim :]))
                x = ops.select(
                    wide, x, ops.take_row(lanes, ops.argmax(ops.reshape(active, (active.size,)), 0, np.int32))
                )
            if is_nonzero(tangent):
                tangent = ops.select(wide, tangent, ops.zeros(tangent.aval.update(shape=())))
            pairs += [active, x]
            out_tangents.append(tangent)
        return self.bind(*pairs), out_tangents

    def partial_eval(self, trace: PartialTrace, args: Sequence[Any]) -> list[Any] | None:
        return self.impl(*args) if any(trace.unknowns(args)) and not trace.hoisting else None

    def dce(self, eqn: JaxprEqn, used_outputs: tuple[bool, ...]) -> JaxprEqn:
        if all(used_outputs):
            return eqn
        invars = [atom for i, atom in enumerate(eqn.invars) if used_outputs[i // 2]]
        return eqn.replace(invars=invars, outvars=pick(used_outputs, eqn.outvars))


class _Coarsen(Primitive):
    """Returns its first operand. The others only say which `vmap`s it stays batched by."""

    def expand(self, active: Array, *others: Array) -> Array:
        return active

    impl, propagates = expand, False

    def infer(self, active: ShapedArray, *others: ShapedArray) -> ShapedArray:
        return active

    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, int | None]:
        if dims[0] is not None and dims.count(None) == len(dims) - 1:
            return self.bind(ops.reduce_or(args[0], [dims[0]]), *args[1:]), None
        return self.bind(*args), dims[0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return self.bind(*primals), zero_for(primals[0])

    def partial_eval(self, trace: PartialTrace, args: Sequence[Any]) -> Any:
        return args[0] if any(trace.unknowns(args)) and not trace.hoisting else None


any_lane_p, borrow_p, coarsen_p = _AnyLane("any_lane"), _Borrow("borrow"), _Coarsen("coarsen")


def active_for(active: Array, values: Sequence[Array]) -> Array:
    """Returns whether any lane is `active` that shares these values, so that it is batched only where they are."""
    return coarsen_p.bind(active, *values)


def any_lane(flag: Array) -> Array:
    """Returns whether a scalar is true in any lane of the enclosing `vmap`s. The result is never batched."""
    return any_lane_p.bind(flag)


def borrow(active: Array, values: Sequence[Array]) -> list[Array]:
    """Returns `values`, for a computation whose result will be discarded where the scalar `active` is false.

    Under differentiation an inactive lane gets an active lane's values and no tangent. Its own could lie outside the
    computation's domain, and zero times the resulting NaN would spoil the gradients that the lanes share.
    """
    return borrow_p.bind(*[operand for x in values for operand in (active, x)]) if values else []
