"""Padding the operations that hold programs or Python functions. Each takes the sizes as its first operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core.array import Array, part_of
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn
from mini_jax._core.staging import trace_rule, trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_nonzero
from mini_jax._ops.sizes.polynomials import unknowns
from mini_jax._ops.sizes.programs import sizes_in, substituted
from mini_jax._passes.expansion import counted_loop
from mini_jax._passes.padding.interpreter import SIZE, Padded, Padding, refusal, rule
from mini_jax._staged import callbacks
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.custom import solves
from mini_jax._staged.custom.custom_call import CustomCall
from mini_jax._staged.custom.custom_vjp import custom_lin_p


def _after_sizes(padding: Padding, operands: Sequence[Padded]) -> list[Array]:
    return [*padding.scalars.values(), *[x.array for x in operands]]


def _padded_programs(padding: Padding, eqn: JaxprEqn) -> dict[str, Any]:
    params = eqn.primitive.map_programs(padding.program, eqn.params)
    return params | {"num_consts": params["num_consts"] + len(padding.scalars)} if "num_consts" in params else params


@rule(CallPrimitive, while_p, solves._LinearCall)
def _with_padded_programs(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Array]:
    return eqn.primitive.bind(*_after_sizes(padding, operands), **_padded_programs(padding, eqn))


@rule(cond_p)
def _cond(padding: Padding, eqn: JaxprEqn, index: Padded, *operands: Padded) -> list[Array]:
    return cond_p.bind(index.array, *_after_sizes(padding, operands), **_padded_programs(padding, eqn))


def _resting_beyond(body: ClosedJaxpr, num_consts: int, num_carry: int) -> ClosedJaxpr:
    """Returns a scan's body that takes one more row, a flag, and does nothing where that is 0."""
    outputs = body.out_avals[num_carry:]
    rest = trace_rule(lambda *xs: [*xs[num_consts : num_consts + num_carry], *map(ops.zeros, outputs)], body.in_avals)
    return trace_rule(lambda *xs: cond_p.bind(xs[-1], *xs[:-1], branches=(rest, body)), [*body.in_avals, SIZE])


@rule(scan_p)
def _scan(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Array]:
    if not padding.varies(length := eqn.params["length"]):
        return _with_padded_programs(padding, eqn, *operands)
    if "progress" in eqn.params:
        raise refusal(eqn, " if it has a progress bar")
    if not padding.careful:  # A `while` takes only the true steps, but is slower to differentiate in reverse.
        return padding.call(functools.partial(counted_loop, [x.aval for x in eqn.outvars], **eqn.params), operands)
    params = _padded_programs(padding, eqn)
    body = _resting_beyond(params["jaxpr"], params["num_consts"], params["num_carry"])
    flags = ops.convert(ops.lt(ops.iota(SIZE.dtype, [padding.room(length)]), padding.value(length)), SIZE.dtype)
    return scan_p.bind(
        *_after_sizes(padding, operands), flags, **params | {"jaxpr": body, "length": padding.room(length)}
    )


def _call_with_zeros(padding: Padding, fun: Callable, values: Sequence[Any], avals: Sequence[ShapedArray]) -> list[Any]:
    """Runs a derivative's rule, written for the true types `avals`. Any of its operands and results may be `Zero`."""
    nonzero, results = list(map(is_nonzero, values)), []

    def flat(*arrays: Array) -> list[Array]:
        results.extend(fun(merge(nonzero, map(Zero, omit(nonzero, avals)), arrays)))
        return list(filter(is_nonzero, results))

    true_avals = [x.aval.update(aval.shape) for x, aval in pick(nonzero, zip(values, avals))]
    arrays = padding.run(trace_to_jaxpr(flat, true_avals, "a custom derivative rule"), pick(nonzero, values))
    zeros = [Zero(padding.type(x.aval)) for x in results if not is_nonzero(x)]
    return merge(list(map(is_nonzero, results)), zeros, arrays)


@rule(CustomCall)
def _custom_call(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Array]:
    outer, original, avals = padding.frozen(), eqn.params["rule"], [x.aval for x in eqn.invars]

    def padded_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        inner, primals = outer.within(primals)
        values = [*primals, *tangents[len(inner.scalars) :]]
        flat = lambda values: [x for half in original(*cut(values, len(avals))) for x in half]  # noqa: E731
        results = _call_with_zeros(inner, flat, values, [*avals, *[aval.to_tangent_aval() for aval in avals]])
        return results[: len(results) // 2], results[len(results) // 2 :]

    return eqn.primitive.bind(
        *_after_sizes(padding, operands), **_padded_programs(padding, eqn) | {"rule": padded_rule}
    )


@rule(custom_lin_p)
def _custom_linear(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Array]:
    outer = padding.frozen()
    backward, count, results = (eqn.params[name] for name in ("backward", "num_residuals", "results"))
    avals = [*[x.aval for x in eqn.invars[:count]], *results]

    def padded_backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        inner, residuals = outer.within(residuals)
        return _call_with_zeros(inner, lambda values: backward(*cut(values, count)), [*residuals, *cotangents], avals)

    return custom_lin_p.bind(
        *_after_sizes(padding, operands),
        backward=padded_backward,
        num_residuals=count + len(padding.scalars),
        results=tuple(map(padding.type, results)),
    )


class _OnTrueSizes:
    """A callback that takes its operands' and results' true sizes first, and hides the padding from the user's."""

    def __init__(self, inner: Any, avals: Sequence[ShapedArray], names: Sequence[str]) -> None:
        self.inner, self.avals, self.names, self.__name__ = inner, avals, names, inner.__name__

    def __call__(self, values: Sequence[np.ndarray], out_avals: Sequence[ShapedArray]) -> list[np.ndarray]:
        sizes, values = cut(values, len(self.names))
        inputs, outputs = cut(substituted(self.avals, dict(zip(self.names, map(int, sizes)))), len(values))
        found = self.inner([part_of(x, map(slice, aval.shape)) for x, aval in zip(values, inputs)], outputs)
        results = [np.zeros(aval.storage.shape, aval.storage.dtype) for aval in out_avals]
        for result, x in zip(results, found):
            part_of(result, map(slice, x.shape))[...] = x
        return results


@rule(callbacks._Callback)
def _callback(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Array]:
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    sizes = {factor.name: padding.variable(factor, size) for size in sizes_in(avals) for factor in unknowns(size.terms)}
    if eqn.params.get("partitioned") or eqn.params["vmap_method"] not in (None, "sequential") and padding.careful:
        raise refusal(eqn, " unless it is called for one whole array at a time")
    changes = {
        "callback": _OnTrueSizes(eqn.params["callback"], avals, list(sizes)),
        "results": tuple(map(padding.type, eqn.params["results"])),
    }
    return eqn.primitive.bind(*sizes.values(), *[x.array for x in operands], **eqn.params | changes)
