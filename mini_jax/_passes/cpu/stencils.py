"""Stencils as one kernel a step.

XLA stores a concatenation, and is slow to read shifted slices of a padded array. But a roll, a slice of any kind of
padding and an array with a new interior are each a few shifted arrays and a choice among them, which it fuses.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var
from mini_jax._core.types import ShapedArray, is_static, reaches, replaced
from mini_jax._ops.families import Elementwise
from mini_jax._passes.cpu.tables import PATTERNS
from mini_jax._passes.driver import Apply, Node
from mini_jax._passes.uses import makers, users
from mini_jax._staged.control_flow.scan import scan_p

_SMALLEST_GRID = 16384  # Elements. A smaller one is copied within the nearest caches.
_SHORTEST_ROW = 32  # Along a shorter last axis, the tests of the position are not vectorised.
_LEAST_SHARE = 3 / 4  # Of an array, that a shifted copy holds.
_MOST_PIECES = 3  # Beyond them, as at a diagonal's corner, it is quicker to store the inner concatenation.
_DEEPEST = 6  # Slices, pads and concatenations of each other that are followed.

_SHIFTING = ops.slice_p, ops.pad_p, ops.concatenate_p, ops.rev_p


def is_grid(aval: ShapedArray) -> bool:
    """Elements of fewer than 32 bits have no vector loads that stop at an edge."""
    is_large = reaches(aval.size, _SMALLEST_GRID) and aval.shape[-1] >= _SHORTEST_ROW
    return is_large and aval.kind in "iufc" and aval.dtype.itemsize >= 4


def _are_alike(x: ShapedArray, y: ShapedArray) -> bool:
    return is_static(x.size, y.size) and min(x.size, y.size) >= _LEAST_SHARE * max(x.size, y.size)


class _Piece(NamedTuple):
    """Part of an array: a box, which holds a scalar or the elements of another array."""

    source: Any
    shift: tuple[int, ...]  # Where the source's first element would lie.
    box: tuple[range, ...]

    def moved(self, shift: Sequence[int], shape: Sequence[int]) -> "_Piece":
        box = [range(max(r.start + by, 0), min(r.stop + by, size)) for r, by, size in zip(self.box, shift, shape)]
        return _Piece(self.source, tuple([own + by for own, by in zip(self.shift, shift)]), tuple(box))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))


def _whole(atom: Any, shape: Sequence[int]) -> _Piece:
    return _Piece(atom, (0,) * len(shape), tuple(map(range, shape)))


def _parts(node: Node) -> list[tuple[int, Sequence[int]]] | None:
    """Returns the operands that an operation only places in its result, each with its shift. Later ones lie on top."""
    params, still = node.params, [0] * node.out.ndim
    if node.primitive is ops.slice_p and set(params["strides"]) == {1}:
        return [(0, [-start for start in params["start_indices"]])]
    if node.primitive is ops.pad_p and not any([gap for _, _, gap in params["padding_config"]]):
        return [(1, still), (0, [low for low, _, _ in params["padding_config"]])]
    if node.primitive is ops.rev_p and all([node.out.shape[axis] == 1 for axis in params["dimensions"]]):
        return [(0, still)]
    if node.primitive is ops.concatenate_p:
        starts = itertools.accumulate([aval.shape[params["dimension"]] for aval in node.avals[:-1]], initial=0)
        return [(i, replaced(still, params["dimension"], start)) for i, start in enumerate(starts)]
    return None


def _pieces(node: Node, depth: int) -> list[_Piece] | None:
    """Returns the result of slicing, padding and concatenating as pieces, of which later ones hide earlier ones."""
    if not depth or node.primitive not in _SHIFTING or len(node.operands) > 2 * _MOST_PIECES:
        return None
    if not is_static(*[aval.size for aval in node.avals]) or (parts := _parts(node)) is None:
        return None
    found, shape = [], node.out.shape
    for position, shift in parts:
        atom, inner = node.operands[position], node.producer(position)
        own = (inner and _pieces(inner, depth - 1)) or [_whole(atom, atom.aval.shape or shape)]
        found += [moved for piece in own if (moved := piece.moved(shift, shape)).size]
    return found


def _assembled(*args: Any) -> Array:
    *sources, pieces, shape = args

    def placed(x: Array, shift: Sequence[int], box: Sequence[range]) -> Array:
        if not x.ndim:
            return ops.broadcast_to(x, shape)
        if 2 * math.prod(map(len, box)) > math.prod(shape):  # A thin piece is quicker if it is cut after the padding.
            x = ops.slice(x, [r.start - by for r, by in zip(box, shift)], [r.stop - by for r, by in zip(box, shift)])
            shift = [r.start for r in box]
        edges = [(by, size - own - by, 0) for by, own, size in zip(shift, x.shape, shape)]
        return ops.pad(x, ops.zeros(x.aval.update(())), edges)

    result = placed(sources[0], *pieces[0])
    for x, (shift, box) in zip(sources[1:], pieces[1:]):
        inside = ops.scalar(True, bool)
        for axis, (span, size) in enumerate(zip(box, shape)):
            index = ops.iota(ops.index_dtype(size), shape, axis)
            inside = ops.and_(inside, ops.ge(index, span.start)) if span.start else inside
            inside = ops.and_(inside, ops.lt(index, span.stop)) if span.stop < size else inside
        result = ops.select(inside, placed(x, shift, box), result)
    return result


def _assembly(pieces: Sequence[_Piece], shape: tuple) -> Apply:
    return Apply(_assembled, [piece.source for piece in pieces], (tuple([piece[1:] for piece in pieces]), shape))


def _is_elementwise(eqn: JaxprEqn | Node | None) -> bool:
    return eqn is not None and isinstance(eqn.primitive, Elementwise)


def shifted_reads(program: ClosedJaxpr, var: Any, depth: int = _DEEPEST) -> int:
    """Returns how many shifted copies of a value are operands of elementwise operations."""
    count = 0
    for eqn in users(program).get(var, ()) if depth else ():
        if eqn is not None and eqn.primitive in _SHIFTING and _are_alike(var.aval, (out := eqn.outvars[0]).aval):
            count += any(map(_is_elementwise, users(program).get(out, ()))) + shifted_reads(program, out, depth - 1)
    return count


class _Kernels(NamedTuple):
    stored: set[Var]  # Elementwise results that are read at several shifts, or hold shifts and serve several kernels.
    fused: set[Var]  # Values that hold shifts and serve only one elementwise kernel.


def _is_shift(eqn: JaxprEqn) -> bool:
    avals = [(x.aval, eqn.outvars[0].aval) for x in eqn.invars] if eqn.primitive in _SHIFTING else []
    return any([_are_alike(x, out) and (is_grid(x) or is_grid(out)) for x, out in avals])


def _kernels(program: ClosedJaxpr) -> _Kernels:
    if not any(map(_is_shift, program.eqns)):
        return _Kernels(set(), set())
    eqns = [eqn for eqn in program.eqns if eqn.primitive in _SHIFTING or _is_elementwise(eqn)]
    eqns = [eqn for eqn in eqns if is_grid(eqn.outvars[0].aval)]
    shifted: set[Var] = set()  # What holds a padding, or a slice and a concatenation of each other.
    made = makers(program)
    for eqn in eqns:
        if _is_elementwise(eqn):
            is_shifted = not shifted.isdisjoint(eqn.invars)
        else:
            sources = [made.get(atom) for atom in eqn.invars if _are_alike(atom.aval, eqn.outvars[0].aval)]
            is_shifted = any([eqn.primitive is ops.pad_p or (x and x.primitive in _SHIFTING) for x in sources])
        shifted.update(eqn.outvars if is_shifted else ())
    found = _Kernels(set(), set())
    roots: dict[JaxprEqn, JaxprEqn] = {}  # For each fused equation, the last of its kernel.
    for eqn in reversed(eqns):
        uses = users(program).get(out := eqn.outvars[0], [])
        ends = {roots.get(user, user) for user in uses}
        if _is_elementwise(eqn) and ((len(ends) > 1 and out in shifted) or shifted_reads(program, out) > 1):
            found.stored.add(out)
        elif len(ends) == 1 and all(map(_is_elementwise, uses)):
            found.fused.update([out] if out in shifted else ())
            roots[eqn] = ends.pop()
    return found


@PATTERNS.rule(ops.slice_p, ops.concatenate_p)
def choose_among_shifts(node: Node) -> Any:
    if node.scope.is_partitioned or not is_grid(node.out):
        return None
    if node.eqn.outvars[0] not in node.analysed(_kernels).fused:  # XLA would store each piece.
        return None
    if node.out.ndim == 1 and node.primitive is ops.concatenate_p:  # That is only a quick copy.
        return None
    attempts = (_pieces(node, depth) for depth in range(_DEEPEST, 0, -1))
    pieces = next((found for found in attempts if found is None or len(found) <= _MOST_PIECES), None)
    if not pieces or (len(pieces) == 1 and pieces[0].source is node.operands[0]):
        return None
    is_stencil = any([p.size >= _LEAST_SHARE * node.out.size and _are_alike(p.source.aval, node.out) for p in pieces])
    return _assembly(pieces, node.out.shape) if is_stencil else None


def _is_made_of_slices(node: Node, position: int, x: Any) -> bool:
    """Whether an operand is an elementwise function of slices of `x`."""
    pending, seen = [node.producer(position)], set()
    while pending:
        if (inner := pending.pop()) is not None and inner.eqn not in seen:
            seen.add(inner.eqn)
            if inner.primitive is ops.slice_p and inner.operands[0] is x:
                return True
            pending += map(inner.producer, range(len(inner.operands) * _is_elementwise(inner)))
    return False


@PATTERNS.rule(ops.dynamic_update_slice_p)
def choose_new_interior(node: Node) -> Any:
    if node.scope.is_partitioned or not (is_grid(node.out) and _are_alike(node.avals[1], node.out)):
        return None
    (x, new), shape = node.operands[:2], node.out.shape
    starts: list[Any] = [node.literal(i) for i in range(2, len(node.operands))]
    if any([start is None for start in starts]) or not _is_made_of_slices(node, 1, x):
        return None
    shift = [min(max(int(start), 0), size - own) for start, size, own in zip(starts, shape, new.aval.shape)]
    return _assembly([_whole(x, shape), _whole(new, new.aval.shape).moved(shift, shape)], shape)


@PATTERNS.rule(scan_p)
def show_known_positions(node: Node) -> Any:
    """Differentiation makes constants of the starts that a loop's body writes at."""
    body, positions = node.params["jaxpr"], range(node.params["num_consts"])
    known = {body.jaxpr.invars[i]: node.operands[i] for i in positions if node.literal(i) is not None}
    writes = [eqn for eqn in body.eqns if eqn.primitive is ops.dynamic_update_slice_p and is_grid(eqn.invars[0].aval)]
    if not (writes := [eqn for eqn in writes if not known.keys().isdisjoint(eqn.invars)]):
        return None
    eqns = [eqn.replace(invars=[known.get(x, x) for x in eqn.invars]) if eqn in writes else eqn for eqn in body.eqns]
    return functools.partial(node.again, jaxpr=body.with_parts(eqns=eqns))


@PATTERNS.rule(Elementwise)
def store_between_stencils(node: Node) -> Any:
    """XLA would compute a value again for each shift that reads it, and so a chain of stencils in exponential time."""
    is_stored = not node.scope.is_partitioned and node.eqn.outvars[0] in node.analysed(_kernels).stored
    return (lambda *xs: ops.fence(node.again(*xs))) if is_stored else None
