"""Attention on the CPU, a block of one head's scores at a time, so that memory is linear in the length.

Forwards, each block of queries runs over blocks of keys with a running largest score. Backwards, the weights are
computed again. A block in which nothing is seen is skipped, unless that could change a result.
"""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import pick
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._passes.cpu.score_regions import are_long
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax.nn._attention.grid import Grid
from mini_jax.nn._attention.plain import Flags, Form, Operands, cropped
from mini_jax.nn._attention.primitives import attention_p, gradient_p
from mini_jax.nn._logsumexp import kept_sum

_LEAST_SCORES = 2**22  # Of all heads. For fewer the plain form is as fast, and compiles in half the time.


def may_serve(x: Operands) -> bool:
    """Whether each head has many scores. How many heads there are is known only after every `vmap`."""
    sizes = (*x.query.shape, *x.value.shape)
    return is_static(*sizes) and all(sizes) and x.query.aval.kind == "f" and are_long(*x.shape[-2:])


def _all_finite(*arrays: Array) -> Array:
    """It is false too if their sum overflows, which only costs time."""
    return ops.is_finite(ops.reduce_sum(ops.stack([ops.reduce_sum(x, range(x.ndim)) for x in arrays], 0), [0]))


def _finite_below(peak: Array) -> Array:
    return ops.select(ops.eq(peak, -math.inf), 0, peak)


def _terms(scores: Array, peak: Array) -> Array:
    """As in `softmax`, scores of +inf share all of the weight."""
    return ops.exp(ops.select(ops.eq(scores, math.inf), 0, ops.sub(scores, peak)))


def _added(blocks: Array, index: Array, block: Array) -> Array:
    return ops.put_row(blocks, index, ops.add(ops.take_row(blocks, index), block))


def _attend(x: Operands, form: Form, out: Sequence[Any]) -> list[Array]:
    grid = Grid(x, form)
    is_finite = _all_finite(grid.value)

    def row_of_blocks(step: Array, query: Array) -> list[Array]:
        def visit(column: Array, sums: Array, old: Array, total: Array) -> list[Array]:
            key, value = (ops.take_row(y, grid.key_index(step, column)) for y in (grid.key, grid.value))
            scores = grid.scores(grid.product(query, key, 1, 1), step, column)[0]
            peak = ops.max(old, ops.expand_dims(ops.reduce_peak(scores, [1]), [1]))
            kept = ops.select(ops.eq(old, peak), 1, ops.exp(ops.sub(old, peak)))
            terms = _terms(scores, _finite_below(peak))
            sums = ops.add(ops.mul(sums, kept), grid.product(terms, value, 1, 0))
            return [sums, peak, ops.add(ops.mul(total, kept), kept_sum(terms, (1,)))]

        widths = [(x.value.shape[-1], 0), (1, -math.inf), (1, 0)]
        start = [ops.full((grid.height, width), fill, x.wide) for width, fill in widths]
        sums, peak, total = grid.sweep(step, visit, start, lambda *state: state[1], is_finite)
        total = ops.select(ops.and_(grid.is_idle(step), ops.eq(total, 0)), 1, total)
        return [ops.div(sums, total), _finite_below(peak), total]

    return list(map(grid.joined, scan_flat(row_of_blocks, [], [grid.steps(), grid.query], len(grid.query)), out))


def _pull_back(x: Operands, form: Form, varied: Flags, saved: Sequence[Array]) -> list[Array]:
    grid, wanted, (out, peak, total, cotangent) = Grid(x, form), form.split(varied)[0], saved
    wanted_terms = wanted.scale, wanted.bias
    # The weights' common divisor goes into the cotangent, which is smaller than they are.
    cotangent = ops.div(ops.convert(cotangent, x.wide), total)
    mean = kept_sum(ops.mul(cotangent, ops.convert(out, x.wide)), (out.ndim - 1,))
    is_finite = _all_finite(grid.query, grid.key, mean)

    def row_of_blocks(*args: Array) -> list[Array]:
        *sums, step, query, cotangent, peak, mean = args
        # The gradients of keys and values are added up transposed, which makes for the fastest products.
        query_t, cotangent_t = ops.transpose(query, (1, 0)), ops.transpose(cotangent, (1, 0))

        def visit(column: Array, of_query: Array, of_keys: Array, of_values: Array, *of_terms: Array) -> list[Array]:
            index = grid.key_index(step, column)
            key, value = ops.take_row(grid.key, index), ops.take_row(grid.value, index)
            products = grid.product(query, key, 1, 1)
            scores, seen = grid.scores(products, step, column)
            terms = _terms(scores, peak)
            slopes = ops.mul(terms, ops.sub(grid.product(cotangent, value, 1, 1), mean))
            shares = [y if seen is None else ops.select(seen, y, 0) for y in (ops.mul(slopes, products), slopes)]
            scaled = ops.mul(shares[1], grid.block_of(grid.terms.scale, step, column))
            return [
                ops.add(of_query, grid.product(scaled, key, 1, 0)),
                _added(of_keys, index, grid.product(query_t, scaled, 1, 0)),
                _added(of_values, index, grid.product(cotangent_t, terms, 1, 0)),
                *[grid.with_share(y, step, column, share) for y, share in zip(of_terms, pick(wanted_terms, shares))],
            ]

        of_query, *sums = grid.sweep(step, visit, [ops.full_like(query, 0), *sums], lambda *_: peak, is_finite)
        return [*sums, of_query]

    start = [ops.full((len(y), y.shape[2], y.shape[1]), 0, x.wide) for y in (grid.key, grid.value)]
    start += [ops.full(y.shape, 0, x.wide) for y in pick(wanted_terms, (grid.terms.scale, grid.terms.bias))]
    rows = [grid.steps(), grid.query, *map(grid.by_row, (cotangent, peak, mean))]
    of_keys, of_values, *of_terms, of_query = scan_flat(row_of_blocks, start, rows, len(grid.query))
    found = pick(wanted, map(grid.joined, [of_query, *[ops.transpose(y, (0, 2, 1)) for y in (of_keys, of_values)]], x))
    terms = pick(wanted_terms, (x.scale, x.bias))
    return found + [ops.convert(cropped(y, term.shape), term.dtype) for y, term in zip(of_terms, terms)]


@FASTER_FORMS.rule(attention_p, gradient_p)
def attend_in_blocks(node: Node) -> Any:
    form = node.params["form"]
    x = form.split(node.avals)[0]
    if form.cudnn_scale is not None or node.scope.is_partitioned:
        return None
    if not is_static(*x.shape) or math.prod(x.shape) < _LEAST_SCORES:
        return None
    if node.primitive is attention_p:
        return lambda *args: _attend(form.split(args)[0], form, node.out)
    return lambda *args: _pull_back(form.split(args)[0], form, node.params["varied"], form.split(args)[1])
