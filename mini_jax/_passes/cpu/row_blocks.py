"""Reductions of large elementwise expressions, a block of rows at a time.

XLA would store each operand of a reduction whole, which for all pairs of some points takes memory quadratic in their
number. A block stays in the cache.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal, Var, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray, is_static, replaced
from mini_jax._ops.families import Elementwise
from mini_jax._staged.control_flow.scan import scan_flat

_BLOCK_SIZE = 2**18  # Elements. A smaller block is not shared between threads.
_LEAST_SIZE = 8 * _BLOCK_SIZE
_MOST_REPEATS = 3  # A value that more loops need is stored instead.
_COMPARISONS = {ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge}


def is_elementwise(primitive: Primitive) -> bool:
    return isinstance(primitive, Elementwise) or primitive is ops.convert_element_type_p


def compared_with_extremes(program: ClosedJaxpr) -> set:
    """Returns the floats whose extreme is taken and which are compared, as in that extreme's gradient.

    They must be computed only once. A second kernel may fuse other multiplications and additions, and then find no tie.
    """
    reduced, compared = set(), set()
    for eqn in program.eqns:
        if isinstance(eqn.primitive, ops.Reduction) and not eqn.primitive.accumulates:
            reduced.add(eqn.invars[0])
        elif eqn.primitive in _COMPARISONS:
            compared.update(eqn.invars)
    return {atom for atom in reduced & compared if atom.aval.kind == "f"}


def _is_large(aval: ShapedArray) -> bool:
    return aval.ndim > 1 and is_static(*aval.shape) and aval.size >= _LEAST_SIZE and aval.shape[0] > 1


def _is_reduction(eqn: JaxprEqn) -> bool:
    if eqn.primitive in (ops.argmax, ops.argmin):
        return eqn.params["axes"] != (0,) and _is_large(eqn.invars[0].aval)
    if not isinstance(eqn.primitive, ops.Reduction) or not _is_large(aval := eqn.invars[0].aval):
        return False
    return ops.accumulator(aval.dtype) == aval.dtype or 0 not in eqn.params["axes"]  # Blocks' sums would be rounded.


def _is_by_rows(eqn: JaxprEqn) -> bool:
    """Whether it makes a large array, each row by itself."""
    if eqn.primitive.multiple_results or not _is_large(out := eqn.outvars[0].aval):
        return False
    if eqn.primitive in (ops.reshape_p, ops.fence_p):
        return bool(out.shape[0] == eqn.invars[0].aval.shape[0])
    if eqn.primitive is ops.iota_p:
        return out.kind in dtypes.INTEGER
    return eqn.primitive is ops.broadcast_in_dim_p or is_elementwise(eqn.primitive)


def _has_rows(eqn: JaxprEqn, atom: Any) -> bool:
    """Whether an operand's rows are those of the equation, rather than the same for each."""
    shape, out = atom.aval.shape, eqn.outvars[0].aval
    if eqn.primitive is ops.broadcast_in_dim_p:
        return eqn.params["broadcast_dimensions"][:1] == (0,) and shape[0] > 1
    return not is_elementwise(eqn.primitive) or (len(shape) == out.ndim and shape[0] > 1)


def _depths(eqns: Sequence[JaxprEqn]) -> dict[JaxprEqn, int]:
    """Counts the large reductions on the longest path to each equation. Those of one depth can share a loop."""
    after: dict[Any, int] = {}
    depths = {}
    for eqn in eqns:
        order = [None] * bool(eqn.effects)  # Effects keep theirs, as if each used the one before.
        depths[eqn] = max([after.get(atom, 0) for atom in (*eqn.invars, *order)], default=0)
        after.update(dict.fromkeys([*eqn.outvars, *order], depths[eqn] + _is_reduction(eqn)))
    return depths


def _loops(program: ClosedJaxpr, depths: dict[JaxprEqn, int]) -> dict[tuple, list[JaxprEqn]]:
    """Returns the equations of each loop, by its depth and its operands' first sizes. Several may compute one value."""
    stored = compared_with_extremes(program).union(program.jaxpr.outvars)
    wanted: dict[Any, set] = collections.defaultdict(set)
    loops = collections.defaultdict(list)
    for eqn in reversed(program.eqns):
        if _is_reduction(eqn):
            keys = {(depths[eqn], eqn.invars[0].aval.shape[:2])}
        elif _is_by_rows(eqn):
            keys = wanted[eqn.outvars[0]]
            if eqn.outvars[0] in stored or len(keys) > _MOST_REPEATS:
                continue
        else:
            stored.update(eqn.invars)
            continue
        for key in keys:
            loops[key].append(eqn)
        for atom in eqn.invars:
            if _has_rows(eqn, atom):
                wanted[atom] |= keys
            else:
                stored.add(atom)
    return {key: eqns[::-1] for key, eqns in loops.items() if any(map(_is_growing, eqns))}


def _is_growing(eqn: JaxprEqn) -> bool:
    """Whether it combines small arrays into a large one. Arrays that exist already gain nothing from a loop."""
    sizes = [atom.aval.size for atom in eqn.invars]
    return is_elementwise(eqn.primitive) and max(sizes) < eqn.outvars[0].aval.size


def _on_block(eqns: Sequence[JaxprEqn], inputs: dict[Any, Array], start: Array, rows: int) -> list[Array]:
    """Returns the results of the reductions for some rows."""
    blocks: dict[Any, Array] = {}

    def read(eqn: JaxprEqn, atom: Any) -> Array:
        if not _has_rows(eqn, atom):
            return atom.array() if type(atom) is Literal else inputs[atom]
        if atom not in blocks:
            blocks[atom] = ops.take_block(inputs[atom], start, rows)
        return blocks[atom]

    for eqn in eqns:
        shapes = {name: replaced(eqn.params[name], 0, rows) for name in eqn.params.keys() & {"shape", "new_sizes"}}
        result = eqn.primitive.bind(*[read(eqn, atom) for atom in eqn.invars], **eqn.params | shapes)
        is_row_number = eqn.primitive is ops.iota_p and eqn.params["dimension"] == 0
        blocks[eqn.outvars[0]] = ops.add(result, ops.convert(start, result.dtype)) if is_row_number else result
    return [blocks[eqn.outvars[0]] for eqn in eqns if _is_reduction(eqn)]


def _in_blocks(eqns: Sequence[JaxprEqn], inputs: dict[Any, Array]) -> list[Array]:
    ends = list(filter(_is_reduction, eqns))
    length, size = ends[0].invars[0].aval.shape[0], max(eqn.invars[0].aval.size for eqn in ends)
    best = max(1, min(length // 2, _BLOCK_SIZE * length // size))
    rows = next((n for n in range(best, min(2 * best, length)) if length % n == 0), best)
    across = [0 in eqn.params["axes"] for eqn in ends]
    folds: list[Any] = [eqn.primitive for eqn in pick(across, ends)]

    def step(start: Array, *totals: Array) -> list[Array]:
        results = _on_block(eqns, inputs, start, rows)
        folded = [fold.combine(*pair) for fold, pair in zip(folds, zip(totals, pick(across, results)))]
        return [ops.add(start, rows), *folded, *omit(across, results)]

    start = ops.scalar(length % rows, ops.index_dtype(length))
    if length % rows:
        head = _on_block(eqns, inputs, ops.full_like(start, 0), length % rows)
        totals, heads = pick(across, head), [[x] for x in omit(across, head)]
    else:
        avals = [eqn.outvars[0].aval for eqn in pick(across, ends)]
        totals = [ops.broadcast_to(fold.start(aval.dtype), aval.shape) for fold, aval in zip(folds, avals)]
        heads = [[]] * across.count(False)
    results = scan_flat(step, [start, *totals], [], length // rows)[1:]
    stacks = [ops.reshape(x, (len(x) * rows, *x.shape[2:])) for x in results[len(folds) :]]
    return merge(across, [ops.concatenate([*first, x]) for first, x in zip(heads, stacks)], results[: len(folds)])


def _as_loop(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    made = {eqn.outvars[0] for eqn in eqns}
    used = [atom for eqn in eqns for atom in eqn.invars if atom not in made or not _has_rows(eqn, atom)]
    inputs = [atom for atom in dict.fromkeys(used) if type(atom) is Var]
    loop = trace_rule(lambda *xs: _in_blocks(eqns, dict(zip(inputs, xs))), [var.aval for var in inputs]).jaxpr
    renamed, place = dict(zip(loop.invars, inputs)), {"source_info": eqns[-1].source_info, "scope": eqns[-1].scope}
    return [eqn.replace(invars=[renamed.get(atom, atom) for atom in eqn.invars], **place) for eqn in loop.eqns] + [
        JaxprEqn(ops.copy_p, [atom], eqn.outvars, {}) for atom, eqn in zip(loop.outvars, filter(_is_reduction, eqns))
    ]


@cached_on_program
def with_row_blocks(program: ClosedJaxpr) -> ClosedJaxpr:
    eqns = list(program.eqns)
    for i, eqn in enumerate(eqns):
        if (visit := eqn.primitive.map_programs) and (params := visit(with_row_blocks, eqn.params)) is not eqn.params:
            eqns[i] = eqn.replace(params=params)
    program = program if eqns == program.eqns else program.with_parts(eqns=eqns)
    depths = _depths(eqns)
    if not (loops := _loops(program, depths)):
        return program
    looped = set(filter(_is_reduction, itertools.chain(*loops.values())))
    levels: dict[int, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in eqns:
        levels[depths[eqn]] += [] if eqn in looped else [eqn]
    for (depth, _), members in loops.items():
        levels[depth] += _as_loop(members)
    return without_dead_code(program.with_parts(eqns=[eqn for depth in sorted(levels) for eqn in levels[depth]]))[0]
