"""The pattern of a first-order operation's results. Each operand is a `Pattern` if it is a tangent, or else `Facts`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.host import on_numpy
from mini_jax._base.util import merge, omit, pick
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import Shape, without
from mini_jax._ops import pooling, windows
from mini_jax._ops.contraction import both_roles
from mini_jax._ops.convolution import Convolution, in_order, inverse
from mini_jax._ops.families import Elementwise, Movement
from mini_jax._ops.sliding import Window
from mini_jax._ops.sorting import RowQueries
from mini_jax.experimental.sparse._derivatives.facts import PRODUCTS, Facts, data_flags
from mini_jax.experimental.sparse._derivatives.patterns import (
    Pattern,
    check_entries,
    most_entries,
    union,
    with_common_sets,
)
from mini_jax.lax.linalg._family import MatrixOp, Solver

Operands = Sequence[Any]
Rule = Callable[[JaxprEqn, Operands], Sequence[Pattern]]


def tangents_among(operands: Operands) -> list[Pattern]:
    return [x for x in operands if isinstance(x, Pattern)]


def _shape(eqn: JaxprEqn) -> Shape:
    return eqn.outvars[0].aval.shape


def _value(x: Any) -> np.ndarray | None:
    return x.value.numpy() if isinstance(x, Facts) and x.value is not None else None


def _data(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    """Returns the operands that are not indices as patterns on common sets. One that is no tangent has no inputs."""
    flags, model = data_flags(eqn.primitive, len(operands)), tangents_among(operands)[0]
    pairs = list(zip(pick(flags, operands), pick(flags, eqn.invars)))
    found = iter(with_common_sets(tangents_among(pick(flags, operands)) or [model]))
    patterns = [next(found) if isinstance(x, Pattern) else None for x, _ in pairs]
    model = next(filter(None, patterns), model)
    return [x or model.at(np.broadcast_to(np.int32(0), atom.aval.shape)) for x, (_, atom) in zip(patterns, pairs)]


def dense(eqn: JaxprEqn, operands: Operands, batch: int = 0) -> list[Pattern]:
    """Every result depends on all of every operand, within one element of the leading `batch` axes."""
    tangents = [x.reduced(range(batch, x.rows.ndim)) for x in tangents_among(operands)]
    total = union(tangents, tangents[0].rows.shape)
    shapes = [var.aval.shape for var in eqn.outvars]
    return [total.reshaped(shape[:batch] + (1,) * (len(shape) - batch)).broadcast(shape) for shape in shapes]


def _elementwise(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    total = union(tangents_among(operands), _shape(eqn))
    for x, atom in zip(operands, eqn.invars) if eqn.primitive in PRODUCTS else ():
        if isinstance(x, Facts) and atom.aval.ndim and (support := x.zeros()) is not None:
            total = total.at(total.rows * support)
    return [total]


def _moved(eqn: JaxprEqn, data: Sequence[Pattern], indices: Sequence[Any]) -> list[Pattern] | None:
    """Applies an operation to the numbers of the rows."""
    values = merge(data_flags(eqn.primitive, len(eqn.invars)), indices, [x.rows for x in data])
    params = eqn.params | {"fill_value": 0} if eqn.primitive is ops.gather_p else eqn.params
    results = on_numpy(eqn.primitive, values, params)
    return None if results is None else list(map(data[0].at, results))


def _move(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    indices = list(map(_value, omit(data_flags(eqn.primitive, len(operands)), operands)))
    otherwise = _elementwise if eqn.primitive is ops.select_n_p else dense
    return _moved(eqn, _data(eqn, operands), indices) or otherwise(eqn, operands)


def _starts(eqn: JaxprEqn, operands: Operands, window: Shape) -> tuple[list[np.ndarray], list[int]]:
    """Returns a dynamic window's starts, with 0 for the unknown ones, and the axes along which it may lie anywhere."""
    shape = eqn.invars[0].aval.shape
    given = operands[len(operands) - len(shape) :]
    starts = [0 if size == whole else _value(x) for x, size, whole in zip(given, window, shape)]
    return [np.array(min(int(x or 0), 2**62)) for x in starts], [i for i, x in enumerate(starts) if x is None]


def _dynamic_slice(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    starts, free = _starts(eqn, operands, _shape(eqn))
    return _moved(eqn, [_data(eqn, operands)[0].smeared(free)], starts) or dense(eqn, operands)


def _dynamic_update_slice(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    x, update = _data(eqn, operands)
    starts, free = _starts(eqn, operands, update.rows.shape)
    base = x.at(np.zeros_like(x.rows)) if free else x
    (written,) = _moved(eqn, [base, update], starts) or dense(eqn, operands)
    return [union([x, written.smeared(free)], _shape(eqn)) if free else written]


def _table(eqn: JaxprEqn, operands: Operands) -> tuple[np.ndarray, Sequence[int]]:
    """`_starts` for a gather or a scatter."""
    if (indices := _value(operands[1])) is not None:
        return indices, ()
    return np.zeros(eqn.invars[1].aval.shape, np.int32), eqn.params["dimension_numbers"][2]


def _gather(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    indices, free = _table(eqn, operands)
    return _moved(eqn, [_data(eqn, operands)[0].smeared(free)], [indices]) or dense(eqn, operands)


def _scatter(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    """Of several updates that are written to one element any may remain, so all count."""
    (x, updates), (indices, free) = _data(eqn, operands), _table(eqn, operands)
    if not updates.rows.size:
        return [x]
    shape, numbers = _shape(eqn), eqn.params["dimension_numbers"]
    sizes = windows.window_sizes(shape, updates.rows.shape, numbers)
    targets, inside = windows.locator(shape, indices.shape[:-1], numbers, sizes)(indices)
    lands = np.broadcast_to(True if inside is None or eqn.params["mode"] is ops.Mode.CLIP else inside, targets.shape)
    touched, slots = np.unique(targets[lands], return_inverse=True)
    rows = updates.rows[lands]
    if eqn.primitive is not ops.scatter and not free:
        slots, rows = np.append(slots, np.arange(len(touched))), np.append(rows, x.rows.flat[touched])
    x, new = with_common_sets([x, updates.collected(slots, rows, touched.shape)])
    written = x.at(np.zeros(shape, np.int32) if free else x.rows.copy())
    written.rows.flat[touched] = new.rows
    return [union([x, written.smeared(free)], shape) if free else written]


def _reduce(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    return [operands[0].reduced(eqn.params["axes"])]


def _cumulative(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    (x,), axis, order = operands, eqn.params["axis"], -1 if eqn.params["reverse"] else 1
    rows = np.moveaxis(x.rows, axis, -1)[..., ::order]
    # Each element that has inputs reaches all those from it to the end of its line.
    sources = np.flatnonzero(rows)
    reach = rows.shape[-1] - sources % rows.shape[-1]
    check_entries(reach.sum())
    targets = np.repeat(sources - (np.cumsum(reach) - reach), reach) + np.arange(reach.sum())
    sums = x.collected(targets, np.repeat(rows.ravel()[sources], reach), rows.shape)
    return [sums.at(np.moveaxis(sums.rows[..., ::order], -1, axis))]


def _patches(x: np.ndarray, window: Window) -> np.ndarray:
    check_entries(math.prod(window.out_shape(x.shape)) * window.size)
    return window.view(x, np.zeros((), x.dtype))


def _window(eqn: JaxprEqn) -> Window:
    return Window(*[eqn.params[name] for name in Window._fields])


def _pool(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    if not isinstance(x := operands[0], Pattern):
        return dense(eqn, operands)
    return [x.at(_patches(x.rows, _window(eqn))).reduced(range(x.rows.ndim, 2 * x.rows.ndim))]


def _unpool(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    if not isinstance(x := operands[0], Pattern):
        return dense(eqn, operands)
    shape = _shape(eqn)
    places = _patches(np.arange(1, math.prod(shape) + 1).reshape(shape), _window(eqn))  # 0 is the padding.
    return [x.collected(places - 1, x.rows.reshape(x.rows.shape + (1,) * len(shape)) * (places > 0), shape)]


def _times_matrices(x: Pattern, weights: np.ndarray | None, width: int) -> Pattern:
    """Returns the pattern of a stack of matrix products, given the support of the right factors if it is known."""
    groups, height, _ = x.rows.shape
    if weights is None or weights.all() or height * np.count_nonzero(weights) > most_entries():
        return x.merged([2]).broadcast((groups, height, width))
    group, inner, column = np.nonzero(weights)
    targets = (group[:, None] * height + np.arange(height)) * width + column[:, None]
    return x.collected(targets, x.rows[group, :, inner], (groups, height, width))


def _contraction(eqn: JaxprEqn, operands: Operands, as_matrices: Sequence[Callable], sizes: Shape) -> Pattern:
    """Returns a stack of matrices. `as_matrices` give each operand the axes (stack, free, contracted) of `sizes`."""
    terms = []
    for i in [i for i, x in enumerate(operands) if isinstance(x, Pattern)]:
        other = operands[1 - i]
        support = other.zeros() if isinstance(other, Facts) else None
        if support is None and i == 1 and eqn.primitive is not ops.dot_general_p:  # Its padding is zero.
            support = np.ones(eqn.invars[0].aval.shape, bool)
        weights = None if support is None else as_matrices[1 - i](support).swapaxes(1, 2)
        term = _times_matrices(operands[i].at(as_matrices[i](operands[i].rows)), weights, sizes[2 - i])
        terms.append(term.at(term.rows.swapaxes(1, 2)) if i else term)
    return union(terms, sizes)


def _dot(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    avals = [x.aval for x in eqn.invars]
    roles = both_roles(avals[0], avals[1], eqn.params["dimension_numbers"])
    sizes = [[math.prod(in_order(x.shape, axes)) for axes in own] for x, own in zip(avals, roles)]
    as_matrices = [lambda x, i=i: x.transpose(sum(roles[i], ())).reshape(sizes[i]) for i in range(2)]
    return [_contraction(eqn, operands, as_matrices, (*sizes[0][:2], sizes[1][1])).reshaped(_shape(eqn))]


def _convolution(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    conv, kernel_shape = Convolution(**eqn.params), eqn.invars[1].aval.shape
    (lhs, rhs, out), groups = conv.dimension_numbers, conv.groups
    batch, features, *spatial = in_order(_shape(eqn), out)
    inputs, window, positions = kernel_shape[rhs[1]], conv.window(kernel_shape), math.prod(spatial)

    def image_matrices(x: np.ndarray) -> np.ndarray:
        patches = _patches(x.transpose(lhs), window.with_axis(0).with_axis(0))
        if conv.batch_group_count > 1:
            grouped = patches.reshape(groups, batch, inputs, positions, window.size)
        else:
            grouped = patches.reshape(batch, groups, inputs, positions, window.size).swapaxes(0, 1)
        return grouped.swapaxes(2, 3).reshape(groups, batch * positions, inputs * window.size)

    def kernel_matrices(kernel: np.ndarray) -> np.ndarray:
        return kernel.transpose(rhs).reshape(groups, features // groups, inputs * window.size)

    total = _contraction(
        eqn, operands, [image_matrices, kernel_matrices], (groups, batch * positions, features // groups)
    )
    rows = total.rows.reshape(groups, batch, positions, features // groups).transpose(1, 0, 3, 2)
    return [total.at(rows.reshape(batch, features, *spatial).transpose(inverse(out)))]


def _fft(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    return dense(eqn, operands, len(_shape(eqn)) - len(eqn.params["fft_lengths"]))


def _along_rows(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    return dense(eqn, operands, len(_shape(eqn)) - 1)


def _matrices(eqn: JaxprEqn, operands: Operands) -> list[Pattern]:
    primitive: Any = eqn.primitive
    if isinstance(primitive, Solver) and not tangents_among(operands[:-1]):
        axes = range(len(_shape(eqn)) - 2, len(_shape(eqn)))
        return [operands[-1].smeared(without(axes, [primitive.side_by_side(**eqn.params) + 2]))]
    return dense(eqn, operands, eqn.invars[0].aval.ndim - primitive.ranks[0])


_BY_PRIMITIVE: dict[Primitive, Rule] = {
    ops.convert_element_type_p: _elementwise,
    ops.dynamic_slice_p: _dynamic_slice,
    ops.dynamic_update_slice_p: _dynamic_update_slice,
    ops.gather_p: _gather,
    ops.dot_general_p: _dot,
    ops.conv_general_dilated_p: _convolution,
    ops.fft_p: _fft,
    pooling.select_and_gather_p: _pool,
    pooling.select_and_scatter_p: _unpool,
}
_BY_FAMILY: dict[type, Rule] = {
    ops.Scatter: _scatter,
    Movement: _move,
    Elementwise: _elementwise,
    ops.Reduction: _reduce,
    ops.Cumulative: _cumulative,
    pooling.Pool: _pool,
    RowQueries: _along_rows,
    MatrixOp: _matrices,
}


def rule_for(primitive: Primitive) -> Rule | None:
    families = (rule for family, rule in _BY_FAMILY.items() if isinstance(primitive, family))
    return _BY_PRIMITIVE.get(primitive) or next(families, None)
