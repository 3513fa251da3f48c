"""Whole Jacobians and Hessians, as derivatives batched over a basis."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.functions import as_argnums, check_callable
from mini_jax._ops.families import batch_at
from mini_jax._transforms.batching import Axis, batch
from mini_jax._transforms.derivatives import Differentiated, WithAux, for_user
from mini_jax._transforms.jvp import jvp
from mini_jax._transforms.partial_eval import linearize
from mini_jax._transforms.transpose import backward_pass


def _basis(values: Sequence[Array]) -> tuple[int, list[Array]]:
    """Returns the number of elements in all `values`, and for each value its columns of that identity matrix."""
    starts = list(itertools.accumulate((x.size for x in values), initial=0))
    columns = []
    for x, start in zip(values, starts):
        rows, cols = (ops.iota(dtypes.int32, (starts[-1], x.size), axis) for axis in (0, 1))
        ones = ops.convert(ops.eq(rows, ops.add(cols, start)), x.dtype, x.weak_type)
        columns.append(ops.reshape(ones, (starts[-1], *x.shape)))
    return starts[-1], columns


def _blocks(x: Array, axis: int, values: Sequence[Array]) -> list[Array]:
    """Cuts the basis axis of `x` into a block for each value, in that value's shape."""
    pieces = ops.split(x, [value.size for value in values], axis) if len(values) > 1 else [x]
    return [ops.reshape(p, x.shape[:axis] + value.shape + x.shape[axis + 1 :]) for p, value in zip(pieces, values)]


def _jacobian(kind: str, fun: Callable, argnums: Any, has_aux: bool, compute: Callable) -> Callable:
    check_callable(fun, kind)
    as_argnums(argnums, f"{kind}: argnums")

    @like(fun, "The Jacobian of {name}.")
    @api_boundary
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated(kind, fun, args, kwargs, argnums)
        flat = WithAux(call, has_aux)
        rows = compute(call, flat)
        result = call.out_tree.unflatten([call.arrange(list(map(for_user, row))) for row in rows])
        return (result, *flat.aux) if has_aux else result

    return jacobian


def jacfwd(
    fun: Callable, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable:
    """Returns the function that computes the Jacobian of `fun` by columns, which suits few inputs.

    Each block has the axes of an output and then those of an input; the result is the output's pytree of the input's.
    """

    def by_columns(call: Differentiated, flat: WithAux) -> list[list[Array]]:
        advice = "Complex arguments go with holomorphic=True, or with jvp."
        inputs = call.inputs(dtypes.COMPLEX if holomorphic else dtypes.FLOAT, advice)
        size, basis = _basis(inputs)

        def push(*tangents: Array) -> list[Array]:
            outputs, out_tangents = jvp(flat, inputs, tangents, call.title)
            if holomorphic:
                for x in outputs:
                    call.check_reverse_output(x.aval, True)
            return list(map(ops.instantiate, out_tangents))

        columns, dims = batch(push, Axis(None, size), basis, [0] * len(basis), call.title)
        last = [x.ndim - (dim is not None) for x, dim in zip(columns, dims)]
        return [_blocks(batch_at(x, dim, size, axis), axis, inputs) for x, dim, axis in zip(columns, dims, last)]

    return _jacobian("jacfwd", fun, argnums, has_aux, by_columns)


def jacrev(
    fun: Callable,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable:
    """Like `jacfwd`, but computes the Jacobian by rows, which suits few outputs."""

    def by_rows(call: Differentiated, flat: WithAux) -> list[list[Array]]:
        outputs, nonzero, linear = linearize(flat, call.reverse_inputs(holomorphic, allow_int), call.title)
        for x in outputs:
            call.check_reverse_output(x.aval, holomorphic)
        size, basis = _basis(outputs)

        def pull(*cotangents: Array) -> list[Array]:
            return list(map(ops.instantiate, backward_pass(linear.jaxpr, linear.consts, pick(nonzero, cotangents))[0]))

        rows, dims = batch(pull, Axis(None, size), basis, [0] * len(basis), call.title)
        by_input = [_blocks(batch_at(x, dim, size), 0, outputs) for x, dim in zip(rows, dims)]
        return [[blocks[i] for blocks in by_input] for i in range(len(outputs))]

    return _jacobian("jacrev", fun, argnums, has_aux, by_rows)


jacobian = jacrev


def hessian(
    fun: Callable, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable:
    """Returns the function that computes the second derivatives of `fun`, as `jacfwd(jacrev(fun))`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
